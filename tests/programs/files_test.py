"""The checkpoints, logs and reports of gradwire-train, with their real readers, which scripts/test installs."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import time
import unittest
from datetime import datetime
from html.parser import HTMLParser
from pathlib import Path

from support import MPIEXEC, needs_mpi, run
from training import FilesCase, idx

REPORT = Path(__file__).resolve().parents[2] / "tools/gradwire-report"
RICH = ("--compress", "topk:0.1+fp16", "--optimizer", "lamb", "--precision", "fp16", "--mixup", 0.2, "--prefetch", 2)


class Resume(FilesCase):
    def test_a_run_in_parts_equals_an_unbroken_one_and_needs_only_its_settings(self):
        unbroken = self.fit(*RICH, "--schedule", "multistep:1,2.5:0.5 * Cosine", "--freeze", "fc1.b*", "fc2.bias")
        self.call(*RICH, "--schedule", "multistep:1,2.5:0.5 * Cosine", "--freeze", "fc1.b*", "fc2.bias", "--epochs", 3, "--epochs-per-run", 1)
        for epoch, flags in (2, ["--config", self.out / "settings.toml"]), (3, ["--out", self.out]), (3, ["--out", self.out]):
            status, output = run(self.program, "--resume", *flags)
            self.assertEqual((status, self.read("summary.json")["epochs"]), (0, epoch), output)
        for key in "weights_hash", "bytes_sent", "accuracy", "skipped_steps":
            self.assertEqual(self.read("summary.json")[key], unbroken[key], key)
        self.assertEqual(sorted(path.name for path in (self.out / "checkpoints").iterdir()), ["best", "step-000000064", "step-000000096"])

    def test_defaults_that_follow_from_other_flags_follow_them_again(self):
        self.call("--steps-per-epoch", 1)
        other = Path(self.folder({}), "run #2")
        flags = ("--optimizer", "adam", "--precision", "fp16", "--watch", "validation/loss", "--steps", 7)
        self.assertEqual(run(self.program, "--config", self.out / "settings.toml", "--out", other, *flags)[0], 0)
        self.assertLessEqual({"# lr=0.001", '# goal="lower"', '# loss-scale="dynamic"'}, set((other / "settings.toml").read_text().splitlines()))
        self.assertIn(f"wrote {other}", run(self.program, "--config", other / "settings.toml", "--steps", 8)[1])
        self.assertEqual(json.loads((other / "summary.json").read_text())["steps"], 8)

    def test_a_resumed_run_takes_what_neither_flags_nor_config_give_and_keeps_the_unit_of_its_schedule(self):
        config = Path(self.folder({"base.toml": b"seed = 3"}), "base.toml")
        self.call("--config", config, "--lr", 0.01, "--backend", "ring", "--epochs", 1, "--warm-up", 0.5)
        self.assertRegex(self.call("--config", config, "--resume", "--epochs", 2, "--ranks", 3), r"backend ring, .* ranks 3, .* lr 0.01\n")
        status, output = run(*self.command("--resume", "--steps", 90))
        self.assertEqual(status, 2)
        self.assertIn("--warm-up: the run's counts epochs", output)
        self.call("--resume", "--steps", 90, "--warm-up", 16)

    def test_a_new_run_keeps_the_results_of_the_last_and_validation_takes_its_model_and_data(self):
        self.call("--epochs", 1, "--seed", 1)
        self.call("--epochs", 1, "--model", "convnet")
        self.assertEqual(self.read("summary.json.before-1")["seed"], 1)
        self.assertIn("seed=1", (self.out / "settings.toml.before-1").read_text())
        self.assertEqual(run(self.program, "--mode", "validate", "--out", self.out)[0], 0)
        self.assertEqual(self.read("validate.json")["accuracy"], self.read("summary.json")["accuracy"])
        self.assertIn("would pass for this run's", run(*self.command("--no-checkpoints"))[1])

    def test_another_number_of_ranks_goes_on_and_another_model_is_refused(self):
        self.assertIn("no checkpoint to resume", self.call("--steps", 40, "--resume"))
        self.assertIn("resumed from", self.call("--epochs", 3, "--resume", "--ranks", 3))
        self.assertGreater(self.read("summary.json")["accuracy"], 0.95)
        status, output = run(*self.command("--resume", "--model", "convnet"))
        self.assertEqual(status, 1)
        self.assertIn('no tensor "conv1.weight"', output)
        self.assertIn('model="mlp"', (self.out / "settings.toml").read_text())

    def test_another_strategy_and_codec_go_on_with_a_layer_thawed(self):
        self.call("--epochs", 1, "--strategy", "local-sgd", "--period", 5, "--compress", "topk:0.1", "--residual-decay", 0.9, "--freeze", "fc1.*")
        output = self.call("--epochs", 2, "--resume", "--strategy", "data-parallel", "--compress", "none", "--freeze", "none")
        self.assertRegex(output, r'(?s)another strategy.*"momentum/fc1.weight"')
        self.assertNotIn("frozen\n", output)
        self.assertGreater(self.read("summary.json")["accuracy"], 0.95)

    def test_a_resume_keeps_what_a_repeated_flag_goes_with_and_derives_the_codec_again(self):
        self.call("--epochs", 1, "--backend", "ring", "--ranks", 3)
        self.call("--epochs", 2, "--resume", "--backend", "ring", "--strategy", "diloco", "--residual-decay", 0.9)
        self.assertEqual([self.read("summary.json")[key] for key in ("ranks", "compress")], [3, "two-bit"])
        self.call("--epochs", 3, "--resume", "--strategy", "data-parallel")
        self.assertEqual(self.read("summary.json")["compress"], "none")

    def test_a_swarms_run_resumes_on_another_backend(self):
        self.call("--epochs", 1, "--backend", "swarm", "--listen", "127.0.0.1:0", "--strategy", "local-sgd", "--silence", 9, "--period-time", 0.01)
        self.call("--epochs", 2, "--resume", "--backend", "threads")
        self.assertEqual(self.read("summary.json")["backend"], "threads")

    @needs_mpi
    def test_hosts_with_folders_of_their_own_resume_from_their_settings_and_without_any_one_folder(self):
        def on_three(*flags):
            script = f'exec "$@" --out {self.out}/${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}}'
            status, output = run("sh", "-c", script, "-", self.program, *flags, processes=3)
            self.assertEqual(status, 0, output)
            return output

        flags = ("--data", self.data, "--batch-size", 16, "--optimizer", "adam", "--schedule", "constant")
        on_three(*flags, "--epochs", 1)
        on_three("--resume", "--epochs", 2)
        for lost in range(3):
            shutil.rmtree(self.out / str(lost))
            self.assertIn(f"step-{21 * (2 + lost):09}", on_three(*flags, "--resume", "--epochs", 3 + lost))
        self.assertEqual(self.read("0/summary.json")["weights_hash"], self.fit(*flags[4:], "--ranks", 3, epochs=5)["weights_hash"])

    def interrupt(self, number, victim, launcher=()):
        flags = (*RICH, "--schedule", "exponential:0.99", "--log-every", 1)
        with subprocess.Popen([str(word) for word in (*launcher, *self.command(*flags, "--steps", 30_000))], stdin=subprocess.DEVNULL,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
            log = self.out / "log.jsonl"
            while job.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.002)
            victim(job, number)
            output = job.communicate(timeout=120)[0]
        self.assertIn("stopped and saved at step", output)
        self.assertEqual(job.returncode, 128 + number)
        self.assertFalse((self.out / "summary.json").exists())
        flags += ("--steps", int(re.search(r"at step (\d+)", output)[1]) + 40)
        self.assertIn("resumed from", self.call(*flags, "--resume"))
        self.assertEqual(self.read("summary.json")["weights_hash"], self.fit(*flags, epochs=None)["weights_hash"])

    def test_ctrl_c_saves_at_the_next_step(self):
        self.interrupt(signal.SIGINT, lambda job, number: job.send_signal(number))

    @needs_mpi
    def test_sigterm_to_one_rank_saves_all(self):
        note_pid = ["sh", "-c", f'echo $$ >{self.out}/pid${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}}; exec "$@"', "-"]
        self.interrupt(signal.SIGTERM, lambda _, number: os.kill(int((self.out / "pid1").read_text()), number), [MPIEXEC, "-n", 2, *note_pid])


class Modes(FilesCase):
    def test_validate_and_predict_use_the_latest_checkpoint_and_leave_the_training_alone(self):
        self.call("--mode", "train", "--epochs", 3)
        summary = self.read("summary.json")
        self.assertNotIn("accuracy", summary)
        self.call("--mode", "validate", "--ranks", 3, "--eval-batch-size", 7, "--auc-class", 4)
        scores = self.read("validate.json")
        self.assertEqual((scores["samples"], scores["top5"]), (101, 1))
        self.assertGreater(min(scores["accuracy"], scores["auc"]), 0.95)
        inputs = self.out / "inputs"
        inputs.write_bytes(idx((2, 4, 4), [255 if pixel == label else 30 for label in (7, 2) for pixel in range(16)]))
        self.assertRegex(self.call("--mode", "predict", "--inputs", inputs, "--top", 2), r"inputs 0:  7 \(")
        self.assertEqual([(len(row["top"]), row["top"][0]["class"]) for row in self.read("predict.json")], [(2, 7), (2, 2)])
        self.assertEqual(self.read("summary.json"), summary)
        self.refuses(["--mode", "validate"], "needs --weights")

    def test_the_benchmarks(self):
        for mode, flags in ("synthetic", ["--data", "/no/data"]), ("input", ["--data", self.data, "--cutout", 2, "--prefetch", 1]):
            status, output = run(self.program, "--mode", mode, "--steps", 8, "--batch-size", 4, "--out", self.out, *flags)
            self.assertEqual(status, 0, output)
            values = self.read(mode + ".json")
            self.assertTrue(0 < values["latency_ms_p50"] <= values["latency_ms_max"] and values["samples_per_second"] > 0)


class Safetensors(FilesCase):
    def test_python_opens_a_checkpoint_and_computes_the_same_accuracy(self):
        import numpy
        from safetensors.numpy import load_file
        self.call("--steps", 3, "--compress", "topk:0.5", "--optimizer", "adam", "--lr", 1e-4)
        weights, state, own = (load_file(self.out / f"checkpoints/step-000000003/{name}.safetensors") for name in ("model", "state", "rank-00001"))
        x = (numpy.frombuffer(self.files["t10k-images-idx3-ubyte"], numpy.uint8, offset=16).reshape(-1, 16) / 255 - 0.286) / 0.353
        for layer in 1, 2, 3:
            x = (x if layer == 1 else x.clip(0)) @ weights[f"fc{layer}.weight"].T + weights[f"fc{layer}.bias"]
        labels = numpy.frombuffer(self.files["t10k-labels-idx1-ubyte"], numpy.uint8, offset=8)
        self.assertAlmostEqual((x.argmax(1) == labels).mean(), self.read("summary.json")["accuracy"])
        self.assertEqual((state["exp_avg/fc2.weight"].shape, own["residual/fc3.bias"].shape), ((256, 512), (10,)))

    def test_a_file_of_pythons_is_fine_tuned_in_part_with_a_frozen_layer(self):
        import numpy
        from safetensors.numpy import load_file, save_file
        given = {"fc1.weight": numpy.linspace(-1, 1, 512 * 16).astype(numpy.float16).reshape(512, 16), "fc3.bias": numpy.zeros(7)}
        save_file(given, self.out / "given")
        self.refuses(["--weights", self.out / "given", "--partial"], '"fc3.bias" as [7]')
        self.refuses(["--weights", self.out / "given", "--pad", "fc3.bias"], 'no tensor "fc1.bias"')
        output = self.call("--weights", self.out / "given", "--partial", "--ignore", "fc3.*", "--freeze", "fc1.*", "--lr-scale", "fc3.*=0.5", "--steps", 2)
        self.assertRegex(output, r"(?s)fc1.weight +512 x 16 +8192  frozen.*lr x 0.5.*fc3.bias is not loaded")
        self.assertTrue((load_file(self.out / "checkpoints/best/model.safetensors")["fc1.weight"] == given["fc1.weight"]).all())


class Logs(FilesCase):
    STEPS = list(range(8, 97, 8))

    def setUp(self):
        """A run that is resumed from an earlier point than it had reached."""
        super().setUp()
        flags = ("--epochs", 3, "--log", "csv,jsonl,dllogger,tensorboard,timeline", "--log-every", 8, "--keep", 0)
        self.call(*flags, "--epochs-per-run", 2)
        shutil.rmtree(self.out / "checkpoints/step-000000064")
        self.call(*flags, "--resume")
        self.records = [json.loads(line) for line in (self.out / "log.jsonl").read_text().splitlines()]

    def series(self, name):
        return [(record["step"], record["values"][name]) for record in self.records if name in record["values"]]

    def test_text_logs_have_each_step_once_and_the_timeline_nests(self):
        self.assertEqual([step for step, _ in self.series("step/loss")], self.STEPS)
        self.assertEqual([step for step, _ in self.series("validation/top5")], [32, 64, 96])
        with open(self.out / "log.csv", newline="", encoding="utf-8") as file:
            rows = [(int(row["step"]), float(row["value"])) for row in csv.DictReader(file) if row["name"] == "step/loss"]
        self.assertEqual(rows, self.series("step/loss"))
        lines = [json.loads(line.removeprefix("DLLL ")) for line in (self.out / "dllogger.json").read_text().splitlines() if line.startswith("DLLL {")]
        self.assertEqual([line["step"] for line in lines], [[record["epoch"], record["step"]] for record in self.records])
        self.assertAlmostEqual(datetime.fromisoformat(lines[0]["datetime"]).timestamp(), float(lines[0]["timestamp"]), places=5)

        for rank in 0, 1:
            spans = [event for event in self.read("timeline.json")["traceEvents"] if event["pid"] == rank and event["ph"] == "X"]
            self.assertEqual([span["args"]["step"] for span in spans if span["name"] == "step"], list(range(33, 97)))
            parts = [span for span in spans if span["name"] != "step"]
            self.assertTrue(all(a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in zip(parts, parts[1:])))

    def test_tensorboard_has_each_step_once(self):
        from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
        for module, read in (event_accumulator, "Scalars"), (plugin_event_accumulator, "Tensors"):
            events = module.EventAccumulator(str(self.out / "tensorboard"), size_guidance={"scalars": 0, "tensors": 0}).Reload()
            self.assertEqual([event.step for event in getattr(events, read)("step/loss")], self.STEPS)
        found = event_accumulator.EventAccumulator(str(self.out / "tensorboard")).Reload().Scalars("validation/loss")
        for event, (_, loss) in zip(found, self.series("validation/loss"), strict=True):
            self.assertAlmostEqual(event.value, loss, places=6)

    def test_the_report_stands_alone_and_names_stay_text(self):
        name = '<img src=x onerror="alert(1)">&amp;'
        (self.out / name).mkdir()
        log = (self.out / "log.jsonl").read_text()
        (self.out / name / "log.jsonl").write_text("\n" + log + '{"epoch": 4, "va', encoding="utf-8-sig", newline="\r\n")
        self.assertEqual(run(REPORT, self.out / name, self.out / "log.jsonl", "-o", self.out / "page")[0], 0)
        parser, tags, texts = HTMLParser(), [], []
        parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
        parser.feed((self.out / "page").read_text(encoding="utf-8"))
        self.assertEqual((tags.count("polyline"), {"img", "script", "link"} & set(tags)), (12, set()))
        self.assertIn(name, texts)
        self.assertEqual(texts.count(f"{self.series('validation/accuracy')[-1][1]:.2%}"), 2)
        (self.out / "log.jsonl").write_text("oops\n" + log)
        for folder, words in (self.out, "line 1 of"), (self.data, "log.jsonl"):
            status, output = run(REPORT, folder, "-o", self.out / "page")
            self.assertEqual((status, words in output, "Traceback" in output), (1, True, False), output)


if __name__ == "__main__":
    unittest.main()
