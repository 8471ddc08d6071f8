"""gradwire-perf and its plot, as a user runs them. No test looks at how fast anything is."""

import json
import subprocess
import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from support import EXAMPLES, needs_mpi, run

PLOT = Path(__file__).resolve().parents[2] / "bench/perf/plot"
COLLECTIVES = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "all_to_all": 2 / 3, "broadcast": 1, "sendrecv": 1}


class PerfCase(unittest.TestCase):
    program = os.environ.get("PERF")

    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.json = self.folder / "out.json"

    def perf(self, *flags, processes=None):
        """The rows that it printed, split into columns, and its JSON."""
        status, output = run(self.program, *flags, "-J", self.json, processes=processes)
        self.assertEqual(status, 0, output)
        self.output = output
        return [line.split() for line in output.splitlines() if not line.startswith(("#", "gradwire: "))], json.loads(self.json.read_text())

    def sweep(self, *flags, processes=None):
        rows, document = self.perf(*flags, "-n", 2, processes=processes)
        self.assertIn("# Out of bounds values : 0 OK", self.output)
        self.assertEqual([len(row) for row in rows], [13] * len(document["results"]))
        for row in document["results"]:
            self.assertEqual({half["wrong"] for half in (row["out_of_place"], row["in_place"]) if half}, {0})
        return document["results"]


class OnTheHost(PerfCase):
    def test_every_collective_type_and_op_is_right_on_three_ranks(self):
        for backend in "threads", "Ring":
            for name, bus_factor in COLLECTIVES.items():
                rows = self.sweep(name, "--backend", backend, "-t", 3, "-b", 0, "-e", "6K", "-i", "3K", "-d", "all", "-o", "all", "-r", 2)
                self.assertEqual(len(rows), 3 * 10 * (4 if "reduce" in name else 1))
                timing = rows[-1]["in_place"] or rows[-1]["out_of_place"]
                self.assertAlmostEqual(timing["algbw"], 6144 / timing["time_us"] / 1e3)
                self.assertAlmostEqual(timing["busbw"] / timing["algbw"], bus_factor)

    def test_sizes_follow_the_flags_of_nccl_tests(self):
        rows = self.sweep("all_gather", "-b", "8", "-e", "1m", "-f", 64, "-g", 1, "-d", "HALF")
        self.assertEqual([(row["size"], row["count"]) for row in rows], [(8, 2), (512, 128), (32768, 8192)])
        rows, _ = self.perf("-b", "1K", "-e", "1K", "-c", 0)
        self.assertEqual(rows[0][:9] + rows[0][12:], ["1024", "256", "float", "sum", "-1"] + ["N/A"] * 5)

    def test_numbers_are_decimal(self):
        self.assertEqual([row["size"] for row in self.sweep("-b", "0100", "-e", "0100")], [100])
        self.assertEqual([row["size"] for row in self.sweep("-b", "1.5KiB", "-e", "010k", "-f", "04")], [1536, 6144])
        _, advice = self.perf("advise", "--parameters", "12.345678M", "--step-ms", 1, "--ranks", "010", "--codec", "fp16")
        self.assertEqual((advice["parameters"], advice["ranks"]), (12_345_678, 10))
        for flags in (["-b", "0x10"], ["-b", "K"], ["-b", "-1"], ["-b", "1.1K"], ["-n", "0x2"], ["-z", ""], ["-T", "nan"],
                      ["advise", "--step-ms", "nan", "--parameters", 9], ["advise", "--step-ms", 1, "--parameters", 9.5]):
            self.assertEqual(run(self.program, *flags)[0], 2, flags)

    def test_every_codec_is_checked(self):
        self.assertEqual(len({row["redop"] for row in self.sweep("average", "-t", 3, "-e", "300K")}), 10)
        rows = self.sweep("--codec", "TopK:.5,threshold:0.01+bf16", "-b", 0, "-e", 4, "-i", 4)
        self.assertEqual([row["redop"] for row in rows], ["topk:0.5"] * 2 + ["threshold:0.01+bf16"] * 2)

    @needs_mpi
    def test_mpi(self):
        for name in "all_reduce", "sendrecv", "average":
            self.sweep(name, "-b", "1K", "-e", "1M", "-f", 32, processes=3)
        self.assertIn("on mpi, 3 ranks", self.output)

    def test_compress_makes_all_reduce_an_average_and_json_may_go_to_standard_output(self):
        flags = "all_reduce -b 1K -e 2K -f 2 --backend ring --compress quantize:8 --json".split()
        results = json.loads(subprocess.run([self.program, *flags], capture_output=True, check=True, timeout=60).stdout)["results"]
        self.assertEqual([(row["size"], row["redop"]) for row in results], [(1024, "quantize:8"), (2048, "quantize:8")])

    def test_advise_ranks_the_codecs_with_dense_among_them(self):
        rows, advice = self.perf("advise", "--parameters", "0.25M", "--step-ms", 1e6, "--codec", "fp16,sign")
        self.assertEqual(sorted(row[0] for row in rows), ["fp16", "none", "sign"])
        times = [row["step_ms"] for row in advice["results"]]
        self.assertEqual(times, sorted(times))
        self.assertEqual({row["codec"]: row["bytes_sent"] for row in advice["results"]}["none"], 1_000_080)
        self.assertIn("does not pay", self.output)
        self.assertNotIn("MODEL", self.output)
        self.assertIn("Advised: --strategy data-parallel --compress none\n", self.output)

    def test_where_no_codec_keeps_up_advise_names_a_period_and_a_delay_that_hide_the_average(self):
        step_ms = 0.02
        _, advice = self.perf("advise", "--parameters", "1M", "--step-ms", step_ms, "--codec", "two-bit")
        exchange_ms = next(row["exchange_ms"] for row in advice["results"] if row["codec"] == "two-bit")
        period, delay, fragments = (advice["advice"][key] for key in ("period", "delay", "fragments"))
        self.assertIn(f"--strategy diloco --compress two-bit --period {period} --delay {delay} --fragments {fragments}", self.output)
        self.assertGreater(delay * fragments * step_ms, exchange_ms)
        self.assertLessEqual(delay * max(fragments, 3), period)

    def test_advice_for_more_ranks_is_called_a_model(self):
        _, advice = self.perf("advise", "--parameters", 250_000, "--step-ms", 0, "--ranks", 1024)
        self.assertIsNone(advice["advice"])
        self.assertIn("A MODEL, not a measurement, of 1024 ranks", self.output)
        self.assertEqual((advice["model"], advice["ranks"], advice["measured_ranks"]), (True, 1024, 2))
        self.assertAlmostEqual({row["codec"]: row["bytes_sent"] for row in advice["results"]}["none"], 1023 * (2e6 / 1024 + 80))

    def test_bad_input_is_named_and_leaves_an_old_file(self):
        self.json.write_text("old")
        for flags, words in [(["-o", "prod"], "prod"), (["-b", "2M", "-e", "1M"], "above --maxbytes"), (["-b", "lots"], "minbytes"),
                             (["-i", 0], "stepbytes"), (["-n", 0], "iters"), (["-g", 8], "ngpus"), (["gather"], "gather"),
                             (["broadcast", "-r", 2], "names rank 2"), (["--codec", "zip"], 'unknown codec spec "zip"'),
                             (["broadcast", "--codec", "fp16"], "not for broadcast"), (["advise", "--step-ms", 1], "--parameters"),
                             (["advise", "--parameters", 9, "--step-ms", 1, "-n", 5], "no use for --iters"),
                             (["advise", "--parameters", 9, "--step-ms", 1, "-t", 1], "two ranks or more")]:
            status, output = run(self.program, *flags, "-J", self.json)
            self.assertNotEqual(status, 0, output)
            self.assertIn(words, output)
        self.assertEqual(self.json.read_text(), "old")
        status, output = run(self.program, "-J", self.folder / "missing/out.json")
        self.assertEqual((status, output.count("\n"), "cannot write" in output), (1, 1, True), output)

    def test_the_plot_keeps_labels_as_text(self):
        pythons = [python for python in (sys.executable, "/usr/bin/python3") if Path(python).exists() and run(python, "-c", "import matplotlib")[0] == 0]
        if not pythons:
            self.skipTest("it needs matplotlib")
        self.sweep("-b", "1K", "-e", "4K", "-f", 2)
        title, picture = "$a^2$ <b> & c", self.folder / "plot.svg"
        self.assertEqual(run(pythons[0], PLOT, self.json, "--title", title, "-o", picture)[0], 0)
        self.assertLessEqual({title, "all_reduce, threads, 2 ranks, float sum"}, set(ElementTree.parse(picture).getroot().itertext()))
        self.json.write_text("[]")
        self.assertIn("is not a sweep", run(pythons[0], PLOT, self.json)[1])


class OnTheEmulator(PerfCase):
    program = EXAMPLES.parent / "tests/cuda/gradwire-perf"

    def test_both_gpu_backends(self):
        for backend in "nccl", "staged":
            for name in COLLECTIVES:
                self.sweep(name, "--backend", backend, "-e", "1K", "-z", 1)
            self.sweep("--backend", backend, "-e", "4K", "--codec", "sign,dgc:0.1,powersgd:1")

    def test_too_few_gpus_are_named(self):
        self.assertIn("9 ranks, and finds 8", run(self.program, "--backend", "nccl", "-t", 9)[1])
        self.assertIn("there is no GPU", run(self.program, "--backend", "staged", CUDA_VISIBLE_DEVICES="")[1])


if __name__ == "__main__":
    unittest.main()
