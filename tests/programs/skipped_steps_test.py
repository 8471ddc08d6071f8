"""The example that users copy, with a NaN put into its gradient."""

import os
import re
import tempfile
import unittest
from pathlib import Path

from support import run

ROOT = Path(__file__).resolve().parents[2]


class PlainTrainer(unittest.TestCase):
    def test_it_leaves_out_a_skipped_step_and_fails_once_it_has_diverged(self):
        line = "grad[1] = error * x1;"
        source = (ROOT / "examples/plain_trainer.cpp").read_text(encoding="utf-8")
        self.assertIn(line, source)
        spoil = 'if (world.rank() == 1 && step >= 5 && step <= std::atoi(std::getenv("LAST"))) grad[1] = std::nanf("");'
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "spoilt")
            program.with_suffix(".cpp").write_text(source.replace(line, line + spoil), encoding="utf-8")
            status, output = run(os.environ.get("CXX", "c++"), "-std=c++20", "-pthread", f"-I{ROOT}/include", f"{program}.cpp", "-o", program)
            self.assertEqual(status, 0, output)
            status, output = run(program, LAST="5")
            self.assertEqual((status, [round(float(number), 2) for number in re.findall(r"-?[\d.]+", output.split("w =")[-1])]), (0, [2, -3]), output)
            self.assertEqual(run(program, LAST="999")[0], 1)


if __name__ == "__main__":
    unittest.main()
