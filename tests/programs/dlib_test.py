"""examples/dlib on Fashion-MNIST, over TCP."""

import array
import gzip
import json
import struct
import unittest

from ranks import RanksCase
from support import EXAMPLES, FASHION, needs_fashion, run
from training import idx

TRAINER = EXAMPLES / "dlib_trainer"


@needs_fashion
class Dlib(RanksCase):
    def first_images(self, count):
        folder = self.folder()
        for part in "train", "t10k":
            for name, header, shape in ("images-idx3", 16, (28, 28)), ("labels-idx1", 8, ()):
                path = next(FASHION.glob(f"{part}-{name}-ubyte*"))
                with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                    values = file.read(header + count * (784 if shape else 1))[header:]
                (folder / f"{part}-{name}-ubyte").write_bytes(idx((count, *shape), values))
        return folder

    def train(self, ranks, *arguments):
        """The accuracy, and all weights."""
        folder = self.folder()
        printed = self.outputs(ranks, folder, TRAINER, "model.safetensors", *arguments)
        content = (folder / "model.safetensors").read_bytes()
        start = 8 + struct.unpack_from("<Q", content)[0]
        self.assertEqual(len([name for name in json.loads(content[8:start]) if name.startswith("layer")]), 4)
        return float(printed[0].split("=")[-1]), array.array("f", content[start:])

    def test_two_ranks_equal_one_with_twice_the_batch(self):
        # The last step has 5 images, which all go to rank 0.
        data = self.first_images(20 * 32 + 5)
        one, two, smaller = (self.train(ranks, 1, batch, "none", data)[1] for ranks, batch in ((1, 32), (2, 16), (1, 16)))
        gap, control = (max(abs(a - b) for a, b in zip(one, other, strict=True)) for other in (two, smaller))
        print(f"the largest difference of a weight is {gap:.2g}, and with half the batch {control:.2g}")
        self.assertLess(gap, 1e-5)
        self.assertGreater(control, 1e-2)

    def test_two_ranks_learn_through_a_codec(self):
        self.assertGreater(self.train(2, 1, 32, "topk:0.1+fp16", FASHION)[0], 0.8)

    def test_bad_arguments(self):
        for arguments, cause in ((), "usage"), (("out", "1x"), "usage"), (("out", 1, 32, "zip"), '"zip"'):
            status, output = run(TRAINER, *arguments)
            self.assertEqual(status, 1)
            self.assertIn(cause, output)


if __name__ == "__main__":
    unittest.main()
