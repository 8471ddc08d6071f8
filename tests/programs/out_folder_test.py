"""gradwire-train and an --out that is damaged, or that another job is using; and the signals that stop it."""

import contextlib
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import time
import unittest
import zlib
from pathlib import Path

from support import MPIEXEC, needs_mpi, run
from training import FilesCase

VERSION_1 = Path(__file__).resolve().parent / "fixtures/settings-version-1.toml"
SHORT = ("--epochs", 3, "--steps-per-epoch", 3)


class OutCase(FilesCase):
    def fails(self, flags, *words):
        status, output = run(*self.command(*flags))
        self.assertEqual(status, 1, output)
        for word in words:
            self.assertIn(word, output)

    def contents(self):
        return {path: path.is_file() and zlib.crc32(path.read_bytes()) for path in self.out.rglob("*")}

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.005)

    @contextlib.contextmanager
    def running(self, *flags, launcher=()):
        """A job that has made its first step."""
        command = [*launcher, *self.command("--steps", 1_000_000, "--log-every", 1, *flags)]
        with subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                              stderr=subprocess.STDOUT, text=True) as job:
            try:
                log = self.out / "log.jsonl"
                self.wait_until(lambda: log.exists() and log.stat().st_size > 0)
                yield job
            finally:
                job.kill()


class Resume(OutCase):
    FLAGS = (*SHORT, "--seed", 5, "--lr", 0.02)

    def begin(self):
        self.call(*self.FLAGS, "--epochs-per-run", 1)

    def test_lost_settings_are_an_error_until_the_flags_are_given(self):
        self.begin()
        settings = self.out / "settings.toml"
        whole = settings.read_text()
        for spoil, words in ((lambda: settings.write_text(""), "is empty"), (lambda: settings.write_text(whole[:whole.index("\nlr=") + 1]), "cut short"),
                             (lambda: settings.write_text(whole[:-2]), "cut short"), (lambda: settings.symlink_to(settings), "symbolic links"),
                             (lambda: settings.symlink_to("elsewhere"), "cannot be read"), (lambda: None, "is missing")):
            settings.unlink(missing_ok=True)
            spoil()
            before = self.contents()
            for flags in ["--resume"], ["--mode", "validate"], ["--mode", "predict", "--inputs", Path(self.data, "t10k-images-idx3-ubyte")]:
                with self.subTest(words=words, flags=flags):
                    self.fails(flags, "settings.toml", words, "--no-saved-settings")
            self.assertEqual(self.contents(), before)
        self.assertIn("resumed from", self.call(*self.FLAGS, "--resume", "--no-saved-settings"))
        self.assertEqual(self.read("summary.json")["weights_hash"], self.fit(*self.FLAGS, epochs=None)["weights_hash"])
        self.assertNotIn("no-saved-settings", settings.read_text())

    def test_checkpoints_that_are_out_of_reach_are_an_error(self):
        self.begin()
        folder = self.out / "checkpoints"
        for path in folder.glob("*/*.safetensors"):
            path.unlink()
        self.fails(["--resume"], "step-000000003", "no whole checkpoint")
        shutil.rmtree(folder)
        self.fails(["--resume"], "has made 3 steps")
        (self.out / "summary.json").unlink()
        for spoil, words in ((lambda: folder.symlink_to(folder), "symbolic links"), (lambda: folder.symlink_to("unmounted"), "unmounted"),
                             (folder.touch, "Not a directory")):
            spoil()
            for flags in ["--resume"], ["--mode", "validate"]:
                self.fails(flags, "checkpoints", words)
            folder.unlink()
        self.assertIn("this is a new run", self.call("--resume"))

    @needs_mpi
    def test_a_host_that_does_not_share_the_folder_must_be_given_the_same_flags(self):
        def on_two_hosts(*flags, data=self.data):
            second = [self.program, "--data", data, "--out", self.folder({}), "--batch-size", 16, "--resume", *flags]
            return run(MPIEXEC, "-n", 1, *self.command("--resume", *flags), ":", "-n", 1, *second)

        flags = (*self.FLAGS, "--mixup", 0.2)
        self.call(*flags, "--epochs-per-run", 1)
        status, output = on_two_hosts(*self.FLAGS)
        self.assertNotEqual(status, 0, output)
        self.assertIn('ranks disagree on --mixup: rank 0 has "0.2", rank 1 has "0"', output)
        name = "train-images-idx3-ubyte"
        status, output = on_two_hosts(*flags, data=self.folder({**self.files, name: self.files[name][:-1] + b"\x80"}))
        self.assertNotEqual(status, 0, output)
        self.assertIn("--data", output)
        status, output = on_two_hosts(*flags)
        self.assertEqual(status, 0, output)
        self.assertEqual(self.read("summary.json")["weights_hash"], self.fit(*flags, epochs=None)["weights_hash"])

    def test_settings_of_version_1_give_the_run_that_they_gave(self):
        same = ("--strategy", "ps-async", "--simulate", 4, "--staleness", "gap-aware", "--seed", 34, "--lr", 0.0123457,
                "--schedule", "constant", "--steps-per-epoch", 4)
        expected = self.fit(*same, "--whole-rate=false", epochs=2)["weights_hash"]
        self.assertEqual(self.fit("--config", VERSION_1, "--steps-per-epoch", 4, epochs=None)["weights_hash"], expected)
        shutil.copy(VERSION_1, self.out / "settings.toml")
        self.assertEqual(run(self.program, "--data", self.data, "--out", self.out, "--resume", "--steps-per-epoch", 4)[0], 0)
        self.assertEqual(self.read("summary.json")["weights_hash"], expected)
        self.assertEqual(self.fit("--config", self.out / "settings.toml", epochs=None)["weights_hash"], expected)
        today = self.fit(*same, epochs=2)["weights_hash"]
        self.assertEqual(today, self.fit(*same, "--whole-rate", epochs=2)["weights_hash"])
        self.assertNotEqual(today, expected)

    def test_a_huge_header_costs_little_memory_and_the_checkpoint_before_it_is_resumed(self):
        self.call(*self.FLAGS)
        if re.search(rb"__[amt]san_init", self.program.read_bytes()):
            self.skipTest("a sanitizer needs more address space")
        for opening, piece in (b'{"t":[', b"{},"), (b"", b"["), (b'{"t":{"shape":[', b"1,"), (b'{"__metadata__":{"a":"', b"a"), (b"{", b"\n"):
            header = opening + piece * (99_000_000 // len(piece))
            (self.out / "checkpoints/step-000000009/model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
            done = subprocess.run([str(word) for word in self.command("--resume")], capture_output=True, text=True, timeout=120, check=False,
                                  preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2_000_000 << 10,) * 2))
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertRegex(done.stdout, "resumed from .*step-000000006")


class TwoJobs(OutCase):
    def test_the_second_is_refused_and_a_killed_one_is_no_obstacle(self):
        with self.running("--steps-per-epoch", 2, "--keep", 1) as job:
            self.wait_until(lambda: list(self.out.glob("checkpoints/step-*[0-9]")))
            for _ in range(3):
                self.call("--mode", "validate")
            job.send_signal(signal.SIGSTOP)
            os.waitpid(job.pid, os.WUNTRACED)
            before = self.contents()
            for flags in ["--seed", 1], ["--resume"], ["--no-checkpoints", "--log", "none"]:
                self.fails([*flags, "--epochs", 1], "another job is writing to")
            self.assertEqual(self.contents(), before)
        self.assertIn("resumed from", self.call("--resume", "--epochs-per-run", 1))
        self.assertEqual(list(self.out.rglob("*lock")), [])


class Signals(OutCase):
    @needs_mpi
    def test_a_second_ctrl_c_ends_a_worker_or_a_server_whose_peer_is_stuck(self):
        note_pid = ["sh", "-c", f'echo $$ >{self.data}/pid${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}}; exec "$@"', "-"]
        for flags in [], ["--strategy", "ps-sync"]:
            self.out = Path(self.folder({}))
            with self.subTest(flags), self.running(*flags, launcher=[MPIEXEC, "-n", 2, *note_pid]) as job:
                stuck, victim = (int(Path(self.data, f"pid{rank}").read_text()) for rank in (0, 1))
                os.kill(stuck, signal.SIGSTOP)
                try:
                    os.kill(victim, signal.SIGINT)
                    time.sleep(0.5)
                    self.assertIsNone(job.poll())
                    os.kill(victim, signal.SIGINT)
                    self.assertIn("a second signal", job.communicate(timeout=20)[0])
                    self.assertNotEqual(job.returncode, 0)
                finally:
                    if job.poll() is None:
                        for pid in stuck, victim:
                            with contextlib.suppress(ProcessLookupError):
                                os.kill(pid, signal.SIGKILL)

    def test_a_signal_that_a_launcher_repeats_still_saves(self):
        with self.running() as job:
            job.send_signal(signal.SIGSTOP)  # So the two arrive together, however long this takes to send them.
            os.waitpid(job.pid, os.WUNTRACED)
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGCONT:
                job.send_signal(number)
            self.assertIn("stopped and saved", job.communicate(timeout=60)[0])

    def test_sigterm_early_in_a_long_period_saves_long_before_its_end(self):
        for strategy in "local-sgd", "elastic", "elastic-async":
            self.out = Path(self.folder({}))
            with self.subTest(strategy), self.running("--strategy", strategy, "--period", 500_000, "--min-steps-per-epoch", 1_000_000) as job:
                job.terminate()
                step = int(re.search(r"stopped and saved at step (\d+)", job.communicate(timeout=60)[0])[1])
                self.assertLess(step, 250_000)
                self.assertEqual(job.returncode, 128 + signal.SIGTERM)
                self.assertTrue((self.out / f"checkpoints/step-{step:09}").is_dir())


if __name__ == "__main__":
    unittest.main()
