"""The short examples reach the answers that their comments give."""

import re
import unittest

from support import EXAMPLES, run


class ShortExamples(unittest.TestCase):
    def prints(self, name, expected):
        status, output = run(EXAMPLES / name)
        self.assertEqual(status, 0, output)
        numbers = re.findall(r"-?[\d.]+", output.split("=")[-1])
        self.assertEqual([round(float(number), 2) for number in numbers], expected)

    def test_plain_trainer(self):
        self.prints("plain_trainer", [2, -3])

    def test_own_codec(self):
        self.prints("own_codec", [1, 2, 3])

    def test_own_optimizer(self):
        self.prints("own_optimizer", [3])

    def test_own_backend(self):
        self.prints("own_backend", [6])


if __name__ == "__main__":
    unittest.main()
