"""Starts the ranks of a job over TCP, on loopback and with no launcher."""

import os
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path


class RanksCase(unittest.TestCase):
    def folder(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        return Path(scratch.name)

    def start(self, ranks, folder, *command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]),
                   "GRADWIRE_TIMEOUT_S": "60", "OMP_NUM_THREADS": "1"}
        processes = [subprocess.Popen([str(word) for word in command], cwd=folder, env={**os.environ, **job, "RANK": str(rank)},
                                      stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                     for rank in range(ranks)]
        for process in processes:
            self.addCleanup(process.__exit__, None, None, None)
            self.addCleanup(process.kill)
        return processes

    def outputs(self, ranks, folder, *command):
        """What each rank of a job that must succeed has printed."""
        processes = self.start(ranks, folder, *command)
        printed = [process.communicate(timeout=600)[0] for process in processes]
        self.assertEqual([process.returncode for process in processes], [0] * ranks, printed)
        return printed
