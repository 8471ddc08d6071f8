"""Runs gradwire-train on a small data set made here."""

import json
import random
import struct
import tempfile
import unittest
from pathlib import Path

from support import EXAMPLES, run, train


def idx(shape, values):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(values)


def small_data_set():
    """4 x 4 images of noise, in which the label's pixel is bright."""
    noise = random.Random(1)
    files = {}
    for part, count in (("train", 1001), ("t10k", 101)):
        labels = [noise.randrange(10) for _ in range(count)]
        pixels = [255 if pixel == label else noise.randrange(60) for label in labels for pixel in range(16)]
        files[f"{part}-images-idx3-ubyte"] = idx((count, 4, 4), pixels)
        files[f"{part}-labels-idx1-ubyte"] = idx((count,), labels)
    return files


class TrainCase(unittest.TestCase):
    program = EXAMPLES / "gradwire-train"
    files = small_data_set()

    def folder(self, files=None):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        for name, content in (self.files if files is None else files).items():
            if content is not None:
                Path(scratch.name, name).write_bytes(content)
        return scratch.name

    def fit(self, *flags, files=None, processes=None, epochs=3):
        length = [] if epochs is None else ["--epochs", epochs]
        return train("--data", self.folder(files), "--batch-size", 16, *length, *flags,
                     processes=processes, program=self.program)

    def refuses(self, flags, *words, files=None, processes=None):
        out = self.folder({})
        flags = flags if "--out" in flags else [*flags, "--out", out]
        status, output = run(self.program, "--data", self.folder(files), *flags, processes=processes)
        self.assertIn(status, (1, 2), output)
        for word in words:
            self.assertIn(word, output)
        self.assertFalse(Path(out, "summary.json").exists())


class FilesCase(TrainCase):
    def setUp(self):
        self.data, self.out = self.folder(), Path(self.folder({}))

    def command(self, *flags):
        return [self.program, "--data", self.data, "--out", self.out, "--batch-size", 16, *flags]

    def call(self, *flags, processes=None):
        status, output = run(*self.command(*flags), processes=processes)
        self.assertEqual(status, 0, output)
        return output

    def read(self, name):
        return json.loads((self.out / name).read_text(encoding="utf-8"))
