"""The reference job, five epochs on two ranks, with each backend, codec and strategy; the convnet; and Ape-X."""

import unittest

from support import EXAMPLES, needs_fashion, needs_mpi, run, train

LEAST_ACCURACY = {"none": 0.883, "fp16": 0.883, "quantize:8": 0.883,
                  "topk:0.01": 0.878, "threshold:0.01": 0.878, "topk:0.01+fp16": 0.878}


def shown(*flags, processes=None):
    summary = train(*flags, processes=processes)
    print(f"{summary['accuracy']:.2%}{summary['bytes_sent'] / 1e6:9.1f} MB{summary['train_seconds']:6.1f} s ", *flags)
    return summary


@needs_fashion
class Accuracy(unittest.TestCase):
    def check(self, backend, processes=None):
        runs = {spec: shown("--backend", backend, "--compress", spec, processes=processes) for spec in LEAST_ACCURACY}
        for spec, summary in runs.items():
            with self.subTest(spec):
                self.assertGreaterEqual(summary["accuracy"], LEAST_ACCURACY[spec])
                self.assertEqual(summary["weights_hash"], summary["weights_hash"][:1] * 2)
        self.assertGreaterEqual(runs["none"]["bytes_sent"], 45 * runs["topk:0.01"]["bytes_sent"])

    def test_threads(self):
        self.check("threads")

    def test_ring(self):
        self.check("ring")

    def test_the_strongest_codecs(self):
        for spec in "sign", "powersgd:4", "dgc:0.001":
            self.assertGreaterEqual(shown("--compress", spec)["accuracy"], 0.875, spec)

    def test_convnet(self):
        self.assertGreaterEqual(train("--model", "convnet")["accuracy"], 0.90)

    @needs_mpi
    def test_mpi(self):
        self.check("mpi", processes=2)


@needs_fashion
class Strategies(unittest.TestCase):
    def test_each_is_within_a_point_of_dense_on_four_workers(self):
        for flags in "ps-sync", "ps-sync --backup-workers 1", "ps-async", "elastic", "elastic-async", "local-sgd":
            self.assertGreaterEqual(shown("--ranks", 4, "--strategy", *flags.split())["accuracy"], 0.876, flags)

    def test_local_sgd_sends_500_times_fewer_bytes(self):
        dense, local = shown("--ranks", 4), shown("--ranks", 4, "--strategy", "local-sgd", "--period", 98, "--compress", "quantize:4")
        self.assertGreaterEqual(dense["bytes_sent"], 500 * local["bytes_sent"])
        self.assertGreaterEqual(local["accuracy"], dense["accuracy"] - 0.007)

    def test_dana_and_gap_aware_beat_plain_sgd_at_16_workers(self):
        def accuracy(staleness, *rate):
            return shown("--strategy", "ps-async", "--simulate", 16, "--staleness", staleness, *rate)["accuracy"]

        plain = accuracy("none")  # At the whole rate it diverges.
        self.assertGreaterEqual(accuracy("dana"), plain + 0.01)
        self.assertGreaterEqual(accuracy("gap-aware", "--whole-rate"), plain + 0.01)


class ApeX(unittest.TestCase):
    def test_four_of_five_seeds_balance_the_pole(self):
        returns = [float(run(EXAMPLES / "apex", seed)[1].split("=")[-1]) for seed in range(5)]
        print("Ape-X:", *returns)
        self.assertGreaterEqual(sorted(returns)[1], 475)


if __name__ == "__main__":
    unittest.main()
