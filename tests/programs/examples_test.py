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

    def apex(self, *arguments):
        """The learner's steps, and the mean return of its best weights."""
        status, output = run(EXAMPLES / "apex", *arguments)
        self.assertEqual(status, 0, output)
        steps, score = re.fullmatch(r"the learner made (\d+) steps\nmean return over 100 new episodes = (.*)\n", output).groups()
        return int(steps), float(score)

    def test_apex_balances_the_pole(self):
        # CartPole counts as solved at 475. A seed does not repeat an asynchronous run, so one of three may fall short.
        scores = []
        for seed in range(3):
            if sum(score >= 475 for score in scores) < 2:
                scores.append(self.apex(seed)[1])
        self.assertEqual(sum(score >= 475 for score in scores), 2, scores)

    def test_apex_learns_only_for_as_long_as_it_is_told(self):
        self.assertLessEqual(self.apex(0, 200)[0], 200)
        self.assertEqual(run(EXAMPLES / "apex", "1x")[0], 2)


if __name__ == "__main__":
    unittest.main()
