"""gradwire-lm, with a tiny model on a text made here."""

import gzip
import math
import struct
import unittest
from pathlib import Path

from support import EXAMPLES, needs_mpi, run
from training import FilesCase

LINES = [f"{a} and {b} make {a + b}." for a in range(30) for b in range(30)]
TEXT = "\n".join(LINES).encode()
DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")


class Lm(FilesCase):
    program = EXAMPLES / "gradwire-lm"

    def setUp(self):
        super().setUp()
        self.text = Path(self.data, "text")
        self.text.write_bytes(TEXT)

    def command(self, *flags):
        defaults = {"--data": self.text, "--layers": 1, "--width": 32, "--context": 16, "--ranks": 2, "--steps": 12, "--sample-bytes": 0,
                    "--schedule": "constant"}
        return [self.program, "--out", self.out, *flags, *(word for pair in defaults.items() if pair[0] not in flags for word in pair)]

    def summary(self, *flags, processes=None):
        self.call("--no-checkpoints", *flags, processes=processes)
        return self.read("summary.json")

    def fails(self, flags, *words):
        status, output = run(*self.command(*flags))
        self.assertIn(status, (1, 2), output)
        for word in words:
            self.assertIn(word, output)

    def test_it_learns_in_either_precision_and_goes_on_from_a_prompt(self):
        for precision in "fp32", "bf16":
            output = self.call("--optimizer", "muon", "--precision", precision, "--steps", 120, "--lr", 0.02, "--prompt", "\x1b7 and", "--sample-bytes", 60)
            self.assertLess(self.read("summary.json")["loss"], 1)
            self.assertRegex(output, r"\n\?7 and[^\x1b]* make \d")

    def test_diloco_sends_a_fifteenth_of_dense_at_each_average_and_resumes_with_one_under_way(self):
        dense = self.summary("--steps", 1)
        flags = ["--strategy", "diloco", "--optimizer", "muon", "--period", 4, "--delay", 2]
        whole = self.summary(*flags)
        self.assertEqual((whole["compress"], len(set(whole["weights_hash"]))), ("two-bit", 1))
        self.assertAlmostEqual(dense["bytes_sent"] / (whole["bytes_sent"] / 3), 14.5, delta=0.6)
        self.call(*flags, "--steps", 5, "--prompt", "it's \"odd\"\n")
        self.assertEqual(run(self.program, "--out", self.out, "--resume", "--steps", 12)[0], 0)
        self.assertEqual([self.read("summary.json")[key] for key in ("weights_hash", "bytes_sent")], [whole["weights_hash"], whole["bytes_sent"]])
        self.assertEqual(run(self.program, "--out", self.out, "--mode", "validate")[0], 0)
        self.assertAlmostEqual(self.read("validate.json")["loss"], whole["loss"], places=5)

    @needs_mpi
    def test_processes_get_the_bits_of_threads(self):
        flags = ["--optimizer", "muon", "--overlap"]
        expected = self.summary(*flags)["weights_hash"]
        for backend in "mpi", "tcp":
            self.assertEqual(self.summary(*flags, "--backend", backend, processes=2)["weights_hash"], expected)

    def test_a_text_is_the_same_however_it_was_saved(self):
        expected = self.summary("--steps", 2)["weights_hash"]
        for saved in gzip.compress(TEXT), b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"), TEXT.replace(b"\n", b"\r"):
            self.text.write_bytes(saved)
            self.assertEqual(self.summary("--steps", 2)["weights_hash"], expected)

    def test_the_shortest_text_trains_and_bad_input_is_named(self):
        self.text.write_bytes(TEXT[:340])
        self.assertEqual(self.summary("--steps", 2)["steps"], 2)
        for content, words in (TEXT[:339], "needs 340"), (b"", "has 0 bytes"), (TEXT.decode().encode("utf-16"), "UTF-16"):
            self.text.write_bytes(content)
            self.fails([], words)
        self.fails(["--data", self.data], "cannot be read")
        self.fails(["--data", self.out / "none"], "cannot be opened")
        self.fails(["--width", 40], "multiple of 32")
        self.fails(["--precision", "fp16"], "fp32 or bf16")
        self.fails(["--delay", 2], "local-sgd or diloco")

    def test_token_ids_train_alike_in_each_format_and_bad_ones_are_named(self):
        expected = self.summary("--steps", 2)["weights_hash"]
        ids, flags = Path(self.data, "ids.BIN"), ["--vocabulary", 256, "--steps", 2]
        narrow, wide = (struct.pack(f"<{len(TEXT)}{code}", *TEXT) for code in "HI")
        header = struct.pack("<256i", 20240520, 1, len(TEXT), *[0] * 253)
        for content, more in (narrow, []), (gzip.compress(header + narrow), []), (wide, ["--data-format", "uint32"]):
            ids.write_bytes(content)
            self.assertEqual(self.summary("--data", ids, *flags, *more)["weights_hash"], expected)
        for content, words in ((wide, "uint32"), (narrow[:-1], "within an id"), (header + narrow[:-2], "its header says"), (b"\x93NUMPY" + narrow, "tofile"),
                               (b"\0\1" + narrow, "the id 256 at place 0"), (b"", "has 0 ids")):
            ids.write_bytes(content)
            self.fails(["--data", ids, *flags], words)
        self.fails(["--vocabulary", 300], "text has 256 tokens")

    def test_the_layout_of_gpt2_starts_from_the_model_that_it_has_written(self):
        flags = ["--layout", "gpt2", "--width", 64, "--positions", 20]
        trained = self.summary(*flags)
        self.assertEqual([self.read("model/config.json")[key] for key in ("n_head", "n_positions")], [1, 20])
        self.call(*flags, "--mode", "validate", "--weights", self.out / "model")
        self.assertAlmostEqual(self.read("validate.json")["loss"], trained["loss"], places=5)
        self.fails(["--layout", "gpt2"], "multiple of 64")

    def test_a_warm_up_takes_the_place_of_the_default_schedules(self):
        def weights(*flags):
            return self.summary("--schedule", *flags, "--warm-up", 4)["weights_hash"]

        self.assertEqual(weights("warmup:100*cosine"), weights("cosine"))

    @unittest.skipUnless(DICTIONARY.is_file(), "dict-gcide is not installed")
    def test_the_default_is_the_reference_job(self):
        status, output = run(self.program, "--out", self.out, "--steps", 1, "--sample-bytes", 0)
        self.assertEqual(status, 0, output)
        self.assertIn("363840 parameters", output)
        summary = self.read("summary.json")
        self.assertEqual([summary[key] for key in ("ranks", "batch_size", "optimizer")], [4, 8, "adamw"])
        self.assertAlmostEqual(summary["loss"], math.log(256), delta=0.2)


if __name__ == "__main__":
    unittest.main()
