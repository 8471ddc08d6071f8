"""Runs the programs that Meson names in the environment."""

import contextlib
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

EXAMPLES = Path(os.environ["EXAMPLES"])
FASHION = Path(os.environ["DATA"])
MPIEXEC = os.environ.get("MPIEXEC")

needs_mpi = unittest.skipUnless(MPIEXEC, "no MPI was found")
needs_fashion = unittest.skipUnless(FASHION.is_dir(), "Fashion-MNIST is not installed")


def run(*command, processes=None, timeout=300, **environment):
    """The exit status, and all that the command printed."""
    launcher = [MPIEXEC, "-n", processes] if processes else []
    done = subprocess.run([str(word) for word in (*launcher, *command)], env={**os.environ, **environment},
                          stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                          text=True, timeout=timeout, check=False)
    return done.returncode, done.stdout


def processes_with(argument):
    """The ids of the live processes that were given this argument, which a test has made its own."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] if os.fsencode(argument) in path.read_bytes().split(b"\0") else []
    return found


def train(*flags, processes=None, program=EXAMPLES / "gradwire-train"):
    """The summary of a run of gradwire-train that must succeed."""
    with tempfile.TemporaryDirectory() as out:
        status, output = run(program, "--out", out, *flags, processes=processes)
        if status != 0:
            raise AssertionError(output)
        return json.loads(Path(out, "summary.json").read_text(encoding="utf-8"))
