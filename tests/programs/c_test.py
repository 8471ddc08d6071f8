"""Programs in C: examples/c_trainer over TCP, its twin in C++, and a job of MPI."""

import difflib
import os
import re
import time
import unittest
from pathlib import Path

from ranks import RanksCase
from support import EXAMPLES, needs_mpi, run

ROOT = Path(__file__).resolve().parents[2]
TRAINER = EXAMPLES / "c_trainer"
BUILT = EXAMPLES.parent / "tests/c"


def error_in(output):
    return float(output.split("=")[-1])


def added_lines():
    """Those of trainer.c that single.c lacks. A line that has changed counts too."""
    single, parallel = ((ROOT / "examples/c_trainer" / name).read_text().splitlines() for name in ("single.c", "trainer.c"))
    return [line[2:] for line in difflib.ndiff(single, parallel) if line.startswith("+ ")]


class Trainer(RanksCase):
    def test_it_has_at_most_15_lines_that_the_program_of_one_process_lacks(self):
        self.assertLessEqual(len(added_lines()), 15)
        self.assertLess(error_in(run(EXAMPLES / "c_single")[1]), 1e-3)

    def test_the_header_is_strict_c99_and_adds_only_prefixed_macros_to_three_standard_headers(self):
        def macros(*headers):
            includes = [word for header in headers for word in ("-include", header)]
            status, output = run(os.environ["CC"], "-std=c99", "-pedantic-errors", "-I", ROOT / "include", *includes, "-E", "-dM", "-x", "c", os.devnull)
            self.assertEqual(status, 0, output)
            return set(re.findall(r"#define (\w+)", output))

        added = macros("gradwire/gradwire.h") - macros("stdbool.h", "stddef.h", "stdint.h")
        self.assertIn("GRADWIRE_VERSION_MAJOR", added)
        self.assertEqual([name for name in added if not name.startswith("GRADWIRE_")], [])

    def test_the_library_defines_each_call_and_no_other_name_of_c(self):
        declared = set(re.findall(r"(?m)^\w[\w*]* (gradwire_\w+)\(", (ROOT / "include/gradwire/gradwire.h").read_text()))
        symbols = run("nm", "--defined-only", "--extern-only", EXAMPLES / "libquick_c.a")[1]
        self.assertEqual(set(re.findall(r"(?m) [TDB] ((?!_)\w+)$", symbols)), declared)
        manual = (ROOT / "docs/c.md").read_text()
        self.assertEqual([name for name in declared if not re.search(rf"\b{name}\b", manual)], [])

    def test_ranks_learn_together(self):
        first, *others = self.outputs(3, self.folder(), TRAINER)
        self.assertLess(error_in(first), 1e-3)
        self.assertEqual(others, [first, first])
        self.assertNotEqual(self.outputs(1, self.folder(), TRAINER), [first])

    def test_a_rank_that_is_killed_is_an_error_on_the_other_and_the_run_resumes_to_the_same_bits(self):
        folder = self.folder()
        survivor, victim = self.start(2, folder, TRAINER, 10**6)
        deadline = time.monotonic() + 60
        while not any(folder.glob("checkpoints/step-*0")) and time.monotonic() < deadline:
            time.sleep(0.01)
        victim.kill()
        output = survivor.communicate(timeout=30)[0]
        self.assertEqual(survivor.returncode, 1, output)
        self.assertRegex(output, r"(?m)^gradwire: .*rank 1")

        saved = max(int(path.name[5:]) for path in folder.glob("checkpoints/step-*0"))
        unbroken = self.outputs(2, self.folder(), TRAINER, saved + 50)
        self.assertEqual(self.outputs(2, folder, TRAINER, saved + 50), unbroken)
        # A run that ignored its checkpoints would make this one step.
        self.assertLess(error_in(self.outputs(2, folder, TRAINER, 1)[0]), 0.25)

    def test_a_bad_environment_is_one_line_and_a_status(self):
        status, output = run(TRAINER, RANK="5", WORLD_SIZE="2")
        self.assertEqual(status, 1)
        self.assertRegex(output, r"\Agradwire: .*RANK.*\n\Z")


class LikeCpp(RanksCase):
    def test_the_trainer_has_the_bits_of_its_twin_and_each_resumes_the_other(self):
        twin = BUILT / "trainer_in_cpp"
        expected = self.outputs(3, self.folder(), twin)
        self.assertEqual(self.outputs(3, self.folder(), TRAINER), expected)
        for first, second in (twin, TRAINER), (TRAINER, twin):
            folder = self.folder()
            self.assertNotEqual(self.outputs(3, folder, first, 250), expected)
            self.assertEqual(self.outputs(3, folder, second), expected)


@needs_mpi
class OnMpi(unittest.TestCase):
    def test_a_world_starts_mpi_or_takes_the_programs_communicator(self):
        for mode in "start", "adopt":
            self.assertEqual(run(BUILT / "mpi_job", mode, processes=3), (0, 3 * "6\n"))

    def test_a_rank_that_closes_with_an_error_ends_the_job(self):
        status, output = run(BUILT / "mpi_job", "fail", processes=3, timeout=60)
        self.assertNotEqual(status, 0)
        self.assertIn("gradwire_barrier got a null pointer", output)


if __name__ == "__main__":
    unittest.main()
