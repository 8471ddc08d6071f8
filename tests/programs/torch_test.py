"""The LibTorch examples, and the same training as under Python's DistributedDataParallel."""

import os
import random
import re
import unittest
from pathlib import Path

from support import EXAMPLES, needs_fashion, run
from training import TrainCase, idx

PYTHON = Path(os.environ["TORCH_PYTHON"])


def bars():
    """16 x 16 images of noise, with a bright bar that lies for label 0 and stands for label 1."""
    noise = random.Random(1)
    files = {}
    for part, count in (("train", 1001), ("t10k", 101)):
        labels = [noise.randrange(2) for _ in range(count)]
        pixels = [255 if (row, column)[label] in (7, 8) else noise.randrange(60) for label in labels for row in range(16) for column in range(16)]
        files[f"{part}-images-idx3-ubyte"] = idx((count, 16, 16), pixels)
        files[f"{part}-labels-idx1-ubyte"] = idx((count,), labels)
    return files


class Examples(TrainCase):
    def scores(self, program, metric, *flags):
        status, output = run(EXAMPLES / program, *flags, processes=2, timeout=1500)
        self.assertEqual(status, 0, output)
        print(program, *flags, "\n  " + output.splitlines()[-1])
        return [float(score) for score in re.findall(metric + r" (\S+)", output)]

    def test_each_network_learns(self):
        flags = ("--data", self.folder(bars()), "--batch-size", 16, "--lr", 0.01, "--network")
        for network in "ResNet --blocks 2", "wide-resnet --ghost 6", "alexnet", "inception":
            self.assertGreater(self.scores("torch_classifier", "accuracy", *flags, *network.split())[-1], 0.9, network)

    @needs_fashion
    def test_the_resnet_reaches_90_percent(self):
        for spec in "none", "topk:0.01":
            self.assertGreaterEqual(self.scores("torch_classifier", "accuracy", "--compress", spec)[-1], 0.9, spec)

    def test_the_lstm_finds_the_events_and_stops_early(self):
        areas = self.scores("torch_events", "auc")
        self.assertGreater(areas[-1], 0.95)
        self.assertLess(len(areas), 50)


@unittest.skipUnless(PYTHON.exists(), "this LibTorch comes without a Python")
class AgainstDdp(unittest.TestCase):
    def test_the_weights_agree_after_50_steps(self):
        race = Path(__file__).resolve().parents[2] / "bench/race_torch"
        status, output = run(PYTHON, race, "--program", EXAMPLES.parent / "bench/torch_steps", "--rounds", 1, timeout=900)
        self.assertEqual(status, 0, output)
        self.assertEqual(output.count("from DDP's weights"), 6, output)


if __name__ == "__main__":
    unittest.main()
