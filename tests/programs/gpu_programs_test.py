"""The programs that use a GPU: built for the emulator and run, and built by nvcc and shown no GPU."""

import json
import os
import unittest
from pathlib import Path

from support import EXAMPLES, needs_mpi, run, train
from training import TrainCase

EMULATED = EXAMPLES.parent / "tests/cuda"
BY_NVCC = [Path(path) for path in os.environ.get("BY_NVCC", "").split(":") if path]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


class OnTheEmulator(TrainCase):
    program = EMULATED / "gradwire-train"

    def test_the_convnet_learns_on_nccl_as_on_the_host(self):
        flags = ("--model", "convnet", "--ranks", 3, "--optimizer", "adamw", "--lr", 0.01)
        on_gpus, on_host = self.fit(*flags, "--backend", "NCCL"), self.fit(*flags)
        self.assertEqual((on_gpus["device"], on_host["device"]), ("cuda", "cpu"))
        self.assertGreater(on_gpus["accuracy"], 0.9)
        self.assertAlmostEqual(on_gpus["loss"], on_host["loss"], delta=0.03)
        self.assertEqual(on_gpus["weights_hash"], on_gpus["weights_hash"][:1] * 3)

    @needs_mpi
    def test_gpus_under_mpi_give_the_bits_of_gpus_on_threads(self):
        flags = ("--model", "convnet", "--device", "cuda", "--compress", "topk:0.1+fp16")
        self.assertEqual(self.fit(*flags, processes=2, epochs=1)["weights_hash"], self.fit(*flags, epochs=1)["weights_hash"])
        self.assertEqual(self.fit(*flags, "--backend", "nccl", processes=1, epochs=0)["ranks"], 1)

    def test_a_run_on_gpus_resumes_to_the_same_bits_and_its_checkpoint_opens_on_the_host(self):
        flags = ("--model", "convnet", "--compress", "topk:0.1", "--optimizer", "lars", "--precision", "fp16", "--steps-per-epoch", 2,
                 "--accumulate", 2, "--local-clip-norm", 1, "--epochs", 2, "--batch-size", 16, "--data", self.folder())
        out = self.folder({})
        for more in (["--backend", "nccl", "--ranks", 2, "--epochs-per-run", 1], ["--backend", "nccl", "--ranks", 2], ["--ranks", 3]):
            status, output = run(self.program, *flags, *more, "--out", out, "--resume")
            self.assertEqual(status, 0, output)
        resumed = json.loads(Path(out, "summary.json").read_text(encoding="utf-8"))["weights_hash"]
        self.assertEqual(resumed, train(*flags, "--backend", "nccl", "--ranks", 2, program=self.program)["weights_hash"][:1] * 3)

    def test_nccl_takes_a_rank_for_each_gpu(self):
        self.assertEqual(self.fit("--backend", "nccl", epochs=0)["ranks"], 8)
        self.refuses(["--backend", "nccl", "--ranks", 9], "each of the 9 ranks, and finds 8")
        self.refuses(["--backend", "nccl", "--device", "cpu"], "nccl needs cuda")

    def test_the_example(self):
        self.assertEqual(run(EMULATED / "cuda_trainer"), (0, "w = 3\n"))

    def test_the_benchmark_runs_each_kernel(self):
        status, output = run(EMULATED / "gpu_kernels", 20001)
        self.assertEqual(status, 0, output)
        for name in ("copy", "convert/to_half", "encode/quantize:8", "with_residual/topk:0.01", "adamw/200"):
            self.assertRegex(output, rf"(?m)^{name} +20001 ")

    def test_the_benchmark_of_whole_steps_runs_each_codec(self):
        status, output = run(EMULATED / "gpu_steps", "small")
        self.assertEqual(status, 0, output)
        row = json.loads(output)
        self.assertEqual(sum(row["sizes"]), 85642)
        self.assertTrue(all(row[codec] > 0 for codec in ("none", "fp16", "topk:0.01")), row)


class InCpp17(unittest.TestCase):
    def test_the_trainer_with_its_own_communicator_learns_on_each_emulated_gpu(self):
        self.assertEqual(run(EXAMPLES.parent / "tests/c/cuda17_trainer"), (0, 8 * "w = 3\n"))


class WithNoGpu(unittest.TestCase):
    def says_so(self, program):
        flags = ["--backend", "nccl"] if program.name == "gradwire-train" else []
        status, output = run(program, *flags, **NO_GPU)
        self.assertEqual(status, 1, output)
        self.assertRegex(output, r"\A[^\n]*there is no GPU to use, or no driver for it[^\n]*\n\Z")

    def test_emulated_programs_say_so_in_one_line(self):
        for name in ("gradwire-train", "cuda_trainer", "gpu_kernels", "gpu_steps"):
            self.says_so(EMULATED / name)

    @unittest.skipUnless(BY_NVCC, "it needs nvcc and NCCL")
    def test_real_programs_and_gpu_check_say_so_in_one_line(self):
        for program in (*BY_NVCC, Path(__file__).resolve().parents[2] / "scripts/gpu-check"):
            self.says_so(program)


if __name__ == "__main__":
    unittest.main()
