"""The reference job, five epochs on two ranks, with each backend and codec, and the convnet."""

import unittest

from support import needs_fashion, needs_mpi, train

LEAST_ACCURACY = {"none": 0.883, "fp16": 0.883, "quantize:8": 0.883,
                  "topk:0.01": 0.878, "threshold:0.01": 0.878, "topk:0.01+fp16": 0.878}


@needs_fashion
class Accuracy(unittest.TestCase):
    def check(self, backend, processes=None):
        runs = {spec: train("--backend", backend, "--compress", spec, processes=processes) for spec in LEAST_ACCURACY}
        for spec, run in runs.items():
            print(f"{backend:8}{spec:16}{run['accuracy']:.2%}{run['bytes_sent'] / 1e6:9.1f} MB{run['train_seconds']:6.1f} s")
            with self.subTest(spec):
                self.assertGreaterEqual(run["accuracy"], LEAST_ACCURACY[spec])
                self.assertEqual(run["weights_hash"], run["weights_hash"][:1] * 2)
        self.assertGreaterEqual(runs["none"]["bytes_sent"], 45 * runs["topk:0.01"]["bytes_sent"])

    def test_threads(self):
        self.check("threads")

    def test_ring(self):
        self.check("ring")

    def test_the_strongest_codecs(self):
        for spec in "sign", "powersgd:4", "dgc:0.001":
            run = train("--compress", spec)
            print(f"threads {spec:16}{run['accuracy']:.2%}{run['bytes_sent'] / 1e6:9.1f} MB{run['train_seconds']:6.1f} s")
            self.assertGreaterEqual(run["accuracy"], 0.875, spec)

    def test_convnet(self):
        self.assertGreaterEqual(train("--model", "convnet")["accuracy"], 0.90)

    @needs_mpi
    def test_mpi(self):
        self.check("mpi", processes=2)


if __name__ == "__main__":
    unittest.main()
