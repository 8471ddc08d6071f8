"""gradwire-train --strategy."""

import json
import unittest

from support import needs_mpi
from training import FilesCase

IN_ROUNDS = ("ps-sync --servers 2 --compress topk:0.1 --pull-compress quantize:8", "elastic --compress quantize:8 --period 3",
             "local-sgd --period 5 --sync-steps 2 --compress quantize:4")


class Strategies(FilesCase):
    def test_each_learns_and_ends_with_the_same_weights_on_all_workers(self):
        for flags in (*IN_ROUNDS, "ps-sync --backup-workers 1", "PS-Async --max-delay 8 --pull-compress fp16",
                      "ps-async --staleness gap-aware --optimizer adam --precision bf16", "elastic-async --rho 5",
                      "local-sgd --period 4 --outer-optimizer none --optimizer adamw"):
            with self.subTest(flags):
                summary = self.fit("--ranks", 3, "--no-checkpoints", "--strategy", *flags.split())
                self.assertGreater(summary["accuracy"], 0.9)
                self.assertEqual(summary["weights_hash"], summary["weights_hash"][:1] * 3)

    def test_a_run_in_rounds_resumes_to_the_same_bits_from_its_settings(self):
        for flags in IN_ROUNDS:
            with self.subTest(flags):
                self.setUp()
                self.call("--strategy", *flags.split(), "--epochs", 2, "--epochs-per-run", 1)
                self.call("--resume")
                self.assertEqual(self.read("summary.json")["weights_hash"], self.fit("--strategy", *flags.split(), epochs=2)["weights_hash"])

    def test_a_resumed_run_takes_a_new_outer_rate_but_no_second_warm_up(self):
        hashes = []
        for flags in [], ["--outer-lr", 0.1], ["--sync-steps", 3]:
            self.setUp()
            self.call("--strategy", "local-sgd", "--period", 8, "--epochs", 2, "--steps-per-epoch", 12, "--epochs-per-run", 1)
            self.call("--resume", *flags)
            hashes += self.read("summary.json")["weights_hash"]
        self.assertEqual((hashes[::2], len(set(hashes))), (hashes[1::2], 2))

    def test_no_worker_goes_on_after_an_error_at_the_start(self):
        self.refuses(["--strategy", "ps-async", "--ranks", 3, "--weights", "/no/such"], "/no/such")
        self.refuses(["--strategy", "ps-async", "--mode", "validate"], "needs --weights")

    def test_weights_load_across_strategies(self):
        self.call("--strategy", "elastic", "--epochs", 1)
        trained, weights = self.read("summary.json")["weights_hash"], self.out / "checkpoints/best"
        for strategy in "data-parallel", "ps-async", "local-sgd":
            self.assertEqual(self.fit("--strategy", strategy, "--weights", weights, epochs=0)["weights_hash"], trained, strategy)
        self.assertIn("saved by another strategy", self.call("--resume", "--strategy", "local-sgd"))

    def test_the_log_has_delays_drops_and_distances(self):
        self.call("--strategy", "ps-async", "--simulate", 4, "--max-delay", 2, "--epochs", 1)
        values = json.loads((self.out / "log.jsonl").read_text(encoding="utf-8").splitlines()[-1])["values"]
        delays = {name: count for name, count in values.items() if name.startswith("train/delay/")}
        self.assertEqual(sum(delays.values()), values["train/steps"])
        self.assertEqual(values["train/dropped_gradients"], delays["train/delay/3"])
        self.assertGreater(values["train/distance_to_centre/2"], 0)
        self.call("--strategy", "elastic", "--epochs", 1)
        for name in "distance_to_centre/0", "distance_to_centre/1", "distance_to_mean/1":
            self.assertRegex((self.out / "log.csv").read_text(encoding="utf-8"), rf"train/{name}.,\d*\.\d*[1-9]")

    def test_a_simulation_of_64_workers_depends_on_its_seed_alone(self):
        flags = ("--strategy", "ps-async", "--simulate", 64, "--spread", 0.5, "--no-checkpoints", "--seed")
        first, again, other = (self.fit(*flags, seed, epochs=2)["weights_hash"] for seed in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)

    @needs_mpi
    def test_processes_give_the_bits_that_threads_give(self):
        for flags, processes in zip(IN_ROUNDS, (4, 3, 2)):
            self.assertEqual(self.fit("--strategy", *flags.split(), processes=processes, epochs=1)["weights_hash"],
                             self.fit("--strategy", *flags.split(), epochs=1)["weights_hash"], flags)
        self.assertGreater(self.fit("--strategy", "ps-async", processes=4)["accuracy"], 0.9)
        self.refuses(["--strategy", "ps-sync", "--servers", 2], "one more to work", processes=2)

    def test_flags_that_do_not_go_together_are_named(self):
        for flags, words in (("--period 4", "--period"), ("--strategy ps-sync --staleness dana", "ps-async"),
                             ("--strategy elastic --overlap", "--overlap"), ("--strategy ps-async --prefetch 1", "prefetch"),
                             ("--strategy ps-sync --backup-workers 2", "0 to 1 backup_workers"),
                             ("--strategy ps-sync --compress powersgd:2", "PowerSgd"), ("--strategy elastic --rho 100", "rho times the rate"),
                             ("--strategy ps-async --pull-compress zip", '"zip"'), ("--strategy ps-async --simulate 4 --ranks 2", "--ranks"),
                             ("--strategy local-sgd --outer-optimizer adagrad --outer-momentum 0.5", "momentum")):
            with self.subTest(flags):
                self.refuses(flags.split(), words)


if __name__ == "__main__":
    unittest.main()
