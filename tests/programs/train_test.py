"""gradwire-train as its users call it."""

import gzip
import re
import unittest
from pathlib import Path

from support import EXAMPLES, FASHION, needs_fashion, needs_mpi, run, train
from training import TrainCase, idx

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


class Train(TrainCase):
    def test_every_codec_and_optimizer_learns_with_no_drift(self):
        for flags in ([], ["--compress", "Quantize:4"], ["--compress", "topk:0.05+fp16", "--backend", "RING"],
                      ["--optimizer", "adam"], ["--model", "ConvNet", "--optimizer", "adam", "--lr", 0.01],
                      ["--optimizer", "AdamW", "--clip-norm", 1]):
            summary = self.fit("--ranks", 3, *flags)
            self.assertGreater(summary["accuracy"], 0.95, flags)
            self.assertEqual(summary["weights_hash"], summary["weights_hash"][:1] * 3)
            self.assertGreater(summary["train_seconds"], 0)

    def test_the_other_optimizers_and_the_loops_options_learn(self):
        for flags in ("--optimizer nesterov --overlap --momentum-schedule warmup:1", "--optimizer rmsprop --precision bf16", "--optimizer nadam --warm-up 0.5",
                      "--optimizer adagrad --accumulate 2", "--optimizer lion --label-smoothing 0.1 --repeats 2",
                      "--optimizer signum --local-clip-norm 1", "--optimizer lamb --precision fp16 --overlap",
                      "--optimizer lars --replica-schedule warmup:0.5 --rate-scaling damped --rate-cap 1",
                      "--optimizer lbsgd --batch-schedule exponential:2 --momentum-schedule warmup:1:0.5"):
            summary = self.fit(*flags.split(), "--no-checkpoints", epochs=2)
            self.assertGreater(summary["accuracy"], 0.9, flags)
            self.assertEqual(summary["weights_hash"][0], summary["weights_hash"][1])

    def test_early_stopping_and_the_limits(self):
        self.assertEqual(self.fit("--patience", 1, "--min-delta", 1, epochs=9)["epochs"], 2)
        self.assertEqual(self.fit("--steps-per-epoch", 2)["steps"], 6)
        self.assertEqual(self.fit("--min-steps-per-epoch", 40, epochs=1)["steps"], 40)
        self.assertEqual(self.fit("--drop-last", epochs=1)["steps"], 1001 // 32)

    def test_a_config_file_gives_the_run_of_its_flags_however_it_was_saved(self):
        expected = self.fit("--optimizer", "adam", "--clip-norm", 0.5, "--overlap", epochs=1)["weights_hash"]
        config = Path(self.folder({}), "run.toml")
        text = '# A run\n\n  Optimizer = "Adam"  \nclip_norm=0.5\noverlap = true\nepochs = 7'
        config.write_text(text, encoding="utf-8-sig", newline="\r\n")
        self.assertEqual(self.fit("--config", config, epochs=1)["weights_hash"], expected)
        config.write_text("learning_rate = 1")
        self.refuses(["--config", config], "learning-rate")
        config.write_text(text, encoding="utf-16")
        self.refuses(["--config", config], "UTF-16")

    def test_cifar_10_and_100_are_read_with_their_three_planes(self):
        def records(coarse, classes):
            return b"".join(coarse + bytes([label]) + bytes(1024 * i) + b"\xff" * 1024 + bytes(2048 - 1024 * i) for i, label in enumerate(classes))

        ten = {f"{name}.bin": records(b"", (9, 0, 4)) for name in ("test_batch", *(f"data_batch_{i}" for i in range(1, 6)))}
        hundred = {"train.bin.gz": gzip.compress(records(b"\1", (99, 10, 50)) * 5), "test.bin": records(b"\1", (99, 10, 50))}
        for files in ten, hundred:
            summary = self.fit("--optimizer", "adam", "--drop-channels", 0.1, "--cutout", 4, "--no-checkpoints", files=files, epochs=6)
            self.assertEqual((summary["accuracy"], summary["validation"]["samples"]), (1, 3))
        for name, content, words in (("data_batch_3.bin", None, "cannot be opened"), ("test_batch.bin", bytes(3072), "is cut off"),
                                     ("data_batch_5.bin", records(b"", (10,)), "label 10")):
            self.refuses([], name, words, files={**ten, name: content})
        self.refuses([], "Python version", files={"batches.meta": b"pickle"})

    def test_bytes_sent_is_the_mean_per_rank(self):
        model_bytes, steps = 4 * (17 * 512 + 513 * 256 + 257 * 10), 3 * 32
        self.assertAlmostEqual(self.fit()["bytes_sent"] / (model_bytes * steps), 1, places=3)

    def test_a_seed_repeats_a_run(self):
        hashes = [self.fit("--compress", "quantize:8", "--seed", seed)["weights_hash"] for seed in (1, 1, 2)]
        self.assertEqual(hashes[0], hashes[1])
        self.assertNotEqual(hashes[0], hashes[2])

    @needs_mpi
    def test_processes_give_the_bits_that_threads_give(self):
        self.assertEqual(self.fit("--ranks", 5, processes=3)["weights_hash"], self.fit("--ranks", 3)["weights_hash"])
        ring = ("--backend", "ring", "--ranks", 3)
        self.assertEqual(self.fit(*ring, processes=3)["weights_hash"], self.fit(*ring)["weights_hash"])

    @needs_mpi
    def test_threads_under_a_launcher_are_refused(self):
        self.refuses(["--backend", "threads"], "each would train alone", processes=2)

    def test_gzipped_plain_and_renamed_files_give_the_same_run(self):
        expected = self.fit()["weights_hash"]
        for files in ({name + ".gz": gzip.compress(data) for name, data in self.files.items()},
                      {name + ".gz": data for name, data in self.files.items()},
                      {name.replace("-idx", ".idx"): data for name, data in self.files.items()}):
            self.assertEqual(self.fit(files=files)["weights_hash"], expected)

    def test_a_bad_data_file_is_named(self):
        images, packed = self.files[IMAGES], gzip.compress(self.files[IMAGES])
        for name, content, words in (
                (IMAGES, None, "is missing"), (IMAGES, b"", "is cut off"), (IMAGES, images[:10], "is cut off"),
                (IMAGES, images[:-1], "is cut off"), (IMAGES, packed[:500], "is cut off"),
                (IMAGES, packed[:-3], "is cut off"), (IMAGES, packed[:-8] + bytes(8), "is damaged"),
                (IMAGES, images + b"x", "goes on after"), (IMAGES, b"<html>404</html>", "not an IDX file"),
                (IMAGES, idx((2**17, 2**17, 1), []), "is cut off"), (IMAGES, idx((2**17, 2**17, 2), []), "more than 16 GiB"),
                (IMAGES, idx((2**31,) * 3, []), "is damaged"),
                (IMAGES, self.files[LABELS], "images need 3"), (IMAGES, idx((0, 4, 4), []), "no images"),
                (LABELS, idx((2,), [1, 2]), "2 labels for 1001 images"), (LABELS, idx((1001,), [10] * 1001), "label 10")):
            with self.subTest(words):
                self.refuses([], name, words, files={**self.files, name: content})

    def test_images_of_the_wrong_size_are_named(self):
        tests = "t10k-images-idx3-ubyte"
        flat = {**self.files, tests: idx((101, 2, 8), self.files[tests][16:])}
        self.refuses([], "4 x 4 pixels and test images 2 x 8", files=flat)
        flat[IMAGES] = idx((1001, 2, 8), self.files[IMAGES][16:])
        self.refuses(["--model", "convnet"], "2 x 8 pixels are too small", files=flat)

    def test_a_bad_flag_is_named(self):
        for flags, words in ((["--compress", "zip:3"], '"zip:3"'), (["--compress", "topk:1.5"], "ratio is 1.5"),
                             (["--lr", "-0.1"], "lr is -0.1"), (["--ranks", "0"], "--ranks"), (["--backend", "udp"], "udp"),
                             (["--batch-size", "0"], "--batch-size"), (["--optimizer", "newton"], "newton"),
                             (["--backend", "mpi", "--ranks", "2"], "mpiexec -n 2"), (["--mode", "predict"], "--inputs"),
                             (["--schedule", "cosine*linear"], '"linear"'), (["--schedule", "multistep:1,x"], '"x"'),
                             (["--freeze", "fc9.*"], "fits no tensor"), (["--loss-scale", "big"], '"big"'),
                             (["--optimizer", "adagrad", "--momentum", 0.5], "no momentum"), (["--mixup", "nan"], "--mixup"),
                             (["--drop-channels", 0.1], "one channel"), (["--watch", "loss"], "--watch"),
                             (["--config", "/no/such.toml"], "/no/such.toml"),
                             (["--out", "/dev/null/out"], "cannot write to /dev/null/out")):
            with self.subTest(words):
                self.refuses(flags, words)

    def test_numbers_are_decimal_and_keep_their_digits(self):
        config = Path(self.folder({"run.toml": b"seed = 042\rbatch-size = 064\rsteps = +010\rfreeze = []"}), "run.toml")
        for flags in ("--seed", "042", "--batch-size", "064", "--steps", "010"), ("--config", config):
            summary = train("--data", self.folder(), *flags)
            self.assertEqual((summary["seed"], summary["batch_size"], summary["steps"]), (42, 64, 10))
        self.assertNotEqual(*(self.fit("--lr", rate, "--steps", 2)["weights_hash"] for rate in ("0.1", "0.1000004")))

    def test_no_numeric_flag_takes_what_is_no_decimal_number_of_its_type(self):
        flags = re.findall(r"--([\w-]+) (INT|FLOAT)", run(self.program, "--help")[1])
        self.assertGreater(len(flags), 40)
        config, data, out = Path(self.folder({}), "run.toml"), self.folder(), self.folder({})
        for name, kind in flags:
            for value in ("", "0x1", "9" * 20) if kind == "INT" else ("", "0x1", "nan", "1e-60"):
                config.write_text(f'{name} = "{value}"')
                for given in [f"--{name}", value], ["--config", config]:
                    status, output = run(self.program, "--data", data, "--out", out, "--mode", "input", *given)
                    self.assertEqual(status, 2, (name, value, given))
                    self.assertRegex(output, rf"{name}\b.*(empty|decimal|too large)")

    def test_an_empty_or_a_second_value_is_an_error(self):
        for flag in "--loss-scale", "--schedule", "--weights", "--config":
            self.refuses([flag, ""], flag, "empty")
        for text, words in (b"overlap =", "empty"), (b"lr = []", "empty"), (b"seed = 1\nlr = 0.1\nSeed = 2", "seed twice"):
            self.refuses(["--config", Path(self.folder({"run.toml": text}), "run.toml")], words)

    def test_a_run_that_has_diverged_fails(self):
        for flags in [], ["--mode", "train"], ["--strategy", "ps-async"], ["--strategy", "local-sgd"]:
            with self.subTest(flags):
                self.refuses(["--lr", 1e30, "--steps", 5, *flags], "finite")

    def test_help_lists_the_flags(self):
        status, output = run(EXAMPLES / "gradwire-train", "--help")
        self.assertEqual(status, 0)
        for flag in "backend device ranks model compress optimizer strategy lr epochs batch-size seed data out".split():
            self.assertIn("--" + flag, output)

    @needs_fashion
    def test_one_epoch_of_fashion_mnist(self):
        self.assertGreater(train("--data", FASHION, "--epochs", 1, "--compress", "topk:0.01+fp16")["accuracy"], 0.83)


if __name__ == "__main__":
    unittest.main()
