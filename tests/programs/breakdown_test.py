"""A rank is killed, stopped, throws, returns early or loses its link, before or after MPI starts, in a step or in a save."""

import os
import shutil
import tempfile
import time
import unittest
from pathlib import Path

from support import EXAMPLES, MPIEXEC, processes_with, run

JOB = EXAMPLES.parent / "tests/breakdown"
TWO_HOSTS = Path(__file__).resolve().parents[2] / "bench/two-hosts"
DEADLINE_S, LAUNCHER_S = 2, 8
MOMENTS = "start", "step", "save"
# Before MPI has started, Open MPI sometimes tells of a SIGKILL only by its exit status.
CAUSES = {"kill": "(?i)killed|exit status 137$", "stop": "waited in .* for rank 1 for 2 s", "throw": "the data loader broke", "return": "because .*rank 1"}


def can_make_hosts():
    return MPIEXEC.endswith("mpiexec.mpich") and shutil.which("tc") and run("unshare", "--net", "true")[0] == 0


def shared_memory():
    return set(os.listdir("/dev/shm")) | set(Path("/proc/sysvipc/shm").read_text(encoding="ascii").splitlines())


class Breakdowns(unittest.TestCase):
    def check(self, fault, moment, cause, *launcher):
        with tempfile.TemporaryDirectory() as scratch:
            folder, before, start = Path(scratch, "latest"), shared_memory(), time.monotonic()
            status, output = run(*launcher, JOB, fault, moment, folder, timeout=60, GRADWIRE_TIMEOUT_S=str(DEADLINE_S), LIMIT_S="30")
            self.assertLess(time.monotonic() - start, DEADLINE_S + LAUNCHER_S, output)
            self.assertNotEqual(status, 0, output)
            self.assertRegex(f"{output}exit status {status}", cause)
            self.assertNotIn("finished", output)
            while processes_with(folder) and time.monotonic() - start < DEADLINE_S + LAUNCHER_S:
                time.sleep(0.05)
            self.assertEqual(processes_with(folder), [])
            self.assertEqual(shared_memory() - before, set())
            self.assertEqual(folder.exists(), moment in ("step", "save"))
            self.assertEqual(run(JOB, "none", "never", folder, processes=2), (0, "finished\n"))

    def test_the_job_fails_in_time_with_its_cause_leaves_nothing_and_resumes(self):
        for fault, cause in CAUSES.items():
            for moment in MOMENTS:
                with self.subTest(fault=fault, moment=moment):
                    self.check(fault, moment, cause, MPIEXEC, "-n", 3)

    def test_so_it_does_when_a_rank_never_starts_mpi(self):
        left_waiting = "waited in MPI_Init_thread for any rank for 2 s|without calling .init"
        for fault, cause in {**CAUSES, "stop": left_waiting, "return": left_waiting}.items():
            with self.subTest(fault=fault):
                self.check(fault, "launch", cause, MPIEXEC, "-n", 3)

    def test_a_save_on_rank_0_alone_is_named_by_both_sides(self):
        saving, stepping = "rank 0 waited in save for rank 1", "rank 1 waited in step for rank 0"
        for hosts in {}, {"MPIR_CVAR_NOLOCAL": "1"}:
            with self.subTest(hosts=hosts), tempfile.TemporaryDirectory() as scratch:
                status, output = run(JOB, "lone-save", "never", Path(scratch, "latest"), processes=2, timeout=60,
                                     GRADWIRE_TIMEOUT_S=str(DEADLINE_S), **hosts)
                self.assertNotEqual(status, 0, output)
                self.assertIn(f"{saving}, which may be a deadlock. Meanwhile {stepping}.", output)
                self.assertIn(f"{stepping}, which may be a deadlock. Meanwhile {saving}.", output)
                self.assertRegex(output, f"gave up. Meanwhile ({saving}|{stepping})")

    @unittest.skipUnless(can_make_hosts(), "it needs MPICH, iproute2 and the right to make network namespaces")
    def test_so_it_does_when_the_link_between_two_hosts_is_cut(self):
        for moment in MOMENTS:
            with self.subTest(moment=moment):
                self.check("cut", moment, "waited in .* for rank [01] for 2 s", TWO_HOSTS, "1gbit")


if __name__ == "__main__":
    unittest.main()
