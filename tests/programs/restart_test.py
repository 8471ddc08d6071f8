"""gradwire-train is killed, and goes on from its checkpoints."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

from support import MPIEXEC, needs_mpi, processes_with
from training import FilesCase

PAGE = Path(__file__).resolve().parents[2] / "docs/reliability.md"


def start(command, **options):
    return subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


class Kills(FilesCase):
    def test_each_of_100_resumes_to_the_weights_of_the_unbroken_run(self):
        flags = ("--compress", "topk:0.1+fp16", "--optimizer", "adam", "--precision", "fp16", "--steps", 40, "--save-every-steps", 1)
        began = time.monotonic()
        self.call(*flags)
        length, unbroken = time.monotonic() - began, self.read("summary.json")["weights_hash"]
        dice, kills, resumed = random.Random(1), 0, 0
        while kills < 100:
            shutil.rmtree(self.out, ignore_errors=True)
            with start(self.command(*flags)) as job:
                time.sleep(dice.uniform(0, length))
                job.kill()
            kills += job.returncode == -signal.SIGKILL
            output = self.call(*flags, "--resume")
            self.assertNotIn("damaged", output)
            self.assertEqual(self.read("summary.json")["weights_hash"], unbroken, output)
            resumed += job.returncode != 0 and "resumed from" in output
        print(f"{kills} kills, {resumed} of them after the first save")
        self.assertGreater(resumed, 50)


@needs_mpi
class Recipe(FilesCase):
    def test_the_manuals_script_goes_on_with_fewer_ranks(self):
        script = re.search(r"(?s)```sh\n(#!/bin/sh.*?)```", PAGE.read_text(encoding="utf-8"))[1]
        programs = Path(self.folder({"relaunch": script.encode()}))
        (programs / "mpiexec").write_text(f'#!/bin/sh\nexec "{MPIEXEC}" "$@"\n')
        (programs / "mpiexec").chmod(0o755)
        command = ["sh", programs / "relaunch", 3, *self.command("--resume", "--epochs", 40, "--save-every-steps", 20, "--keep", 0)]
        with start(command, env={**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", "PAUSE": "1"}) as job:
            for _ in range(2):
                saved = len(list(self.out.glob("checkpoints/step-*[0-9]")))
                while job.poll() is None and len(list(self.out.glob("checkpoints/step-*[0-9]"))) < saved + 3:
                    time.sleep(0.005)
                ranks = [pid for pid in processes_with(self.out) if Path(f"/proc/{pid}/comm").read_text().strip() == "gradwire-train"]
                os.kill(max(ranks), signal.SIGKILL)
                while set(ranks) & set(processes_with(self.out)):
                    time.sleep(0.005)
            output = job.communicate(timeout=120)[0]
        self.assertEqual((job.returncode, output.count("resumed from")), (0, 2), output)
        summary = self.read("summary.json")
        self.assertEqual((summary["ranks"], summary["epochs"]), (2, 40))
        self.assertGreater(summary["accuracy"], 0.95)


if __name__ == "__main__":
    unittest.main()
