"""However a rank misbehaves, the job ends, fails, and prints the cause."""

import contextlib
import os
import shlex
import signal
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import MPIEXEC, processes_with, run

JOB = os.environ["MPI_JOB"]
FROZEN_PEER = Path(JOB).with_name("frozen_peer")
# MPICH then takes each rank for a host, and joins them by TCP.
SEPARATE_HOSTS = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
TORCHRUN = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=3 MASTER_ADDR=127.0.0.1"
PLAIN = "RANK=4 WORLD_SIZE=5 MASTER_ADDR=127.0.0.1"
SRUN = "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6"
OTHER_MPI = "OMPI_COMM_WORLD_SIZE=9 OMPI_COMM_WORLD_RANK=8" if "mpich" in MPIEXEC else "MPI_LOCALNRANKS=9 PMI_SIZE=9 PMI_RANK=8"


def nested(launchers, *command):
    """From the outside in. A launcher is the real mpiexec, or a shell that starts a child with these variables."""
    for launcher in reversed(launchers):
        command = (MPIEXEC, "-n", "2", *command) if launcher == MPIEXEC else ("sh", "-c", f"{launcher} {shlex.join(command)}; exit $?")
    return command


def signal_all(argument, number):
    for process in processes_with(argument):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


class MpiJob(unittest.TestCase):
    def fails(self, fault, words, deadline="600"):
        status, output = run(JOB, fault, processes=3, timeout=60, GRADWIRE_TIMEOUT_S=deadline)
        self.assertNotEqual(status, 0, output)
        self.assertRegex(output, words)
        self.assertNotIn("finished", output)

    def test_a_sound_job_ends_cleanly(self):
        self.assertEqual(run(JOB, processes=3), (0, "finished on 3 ranks\n"))

    def test_no_launcher_gives_one_rank(self):
        self.assertEqual(run(JOB), (0, "finished on 1 ranks\n"))

    def test_a_rank_throws(self):
        self.fails("throw", "the data loader broke")

    def test_a_rank_returns_early(self):
        self.fails("return", "stopped in step because .*rank 1 has already ended")

    def test_a_rank_is_killed(self):
        self.fails("kill", "(?i)killed")

    def test_a_rank_stalls(self):
        self.fails("stall", "waited in step for rank 1 for 2 s", deadline="2")

    def test_a_rank_skips_a_step(self):
        self.fails("skip", "waited in step for rank 1|rank 1 waited in barrier", deadline="2")

    def test_workers_of_a_server_finish_without_one_that_has_left_or_is_stuck(self):
        self.assertEqual(run(JOB, "server", "return", processes=4), (0, "finished on 2 workers\n"))
        # The stuck worker sleeps past the timeout. MPICH's launcher kills it, but does not always report that in its status.
        _, output = run(JOB, "server", "stall", processes=4, timeout=60, GRADWIRE_TIMEOUT_S="4")
        self.assertIn("carry on without rank 1", output)
        self.assertIn("finished on 2 workers", output)

    def test_ranks_disagree(self):
        self.fails("disagree", 'rank 0 has "w" .* rank 1 has "other"')

    def test_overlap_names_the_thread_level_that_it_needs(self):
        self.fails("one-thread", "MPI_THREAD_MULTIPLE")

    def test_too_little_shared_memory_is_reported_and_the_job_goes_on(self):
        for megabytes, words in ("1", "use MPI messages, which are slower .* ulimit -f"), ("20", "rank 1 allocates private memory.* 80000000 bytes"):
            status, output = run(JOB, "small-files", megabytes, processes=3)
            self.assertEqual(status, 0, output)
            self.assertRegex(output, words)
            self.assertEqual(output.count("gradwire:"), 1, output)
            self.assertIn("finished on 3 ranks", output)

    def test_mpi_cannot_start_twice(self):
        status, output = run(JOB, "again")
        self.assertEqual(status, 1)
        self.assertIn("Keep one gradwire::Mpi", output)

    def test_the_other_mpis_launcher_is_named(self):
        # What a process sees when it is started by a launcher that its library does not speak to.
        outputs = [run(JOB, OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="0"), run(JOB, MPI_LOCALNRANKS="2", PMI_SIZE="2")]
        named = [status for status, output in outputs if "mpiexec started 2 ranks, but" in output]
        self.assertTrue(named and all(named), outputs)

    def test_the_innermost_launcher_counts(self):
        of_mpiexec = "mpiexec: [01] of 2"
        for launchers, found in (((MPIEXEC, TORCHRUN), "torchrun: 2 of 3"), ((TORCHRUN, MPIEXEC), of_mpiexec),
                                 ((SRUN, MPIEXEC, TORCHRUN), "torchrun: 2 of 3"), ((SRUN, TORCHRUN, MPIEXEC), of_mpiexec),
                                 ((OTHER_MPI, MPIEXEC), of_mpiexec), ((PLAIN, MPIEXEC), of_mpiexec), ((PLAIN, TORCHRUN), "torchrun: 2 of 3"),
                                 ((MPIEXEC, PLAIN), "WORLD_SIZE: 4 of 5"), ((SRUN, PLAIN), "WORLD_SIZE: 4 of 5"),
                                 ((PLAIN, SRUN), "srun: 6 of 7"), ((TORCHRUN, SRUN), "srun: 6 of 7")):
            with self.subTest(launchers=launchers):
                self.assertRegex(run(*nested(launchers, JOB, "launcher"))[1], f"^(.*{found}\n)+$")

    def test_mpi_joins_the_ranks_of_an_inner_mpiexec_and_refuses_those_of_another_launcher(self):
        for outer in TORCHRUN, PLAIN:
            self.assertEqual(run(*nested((outer, MPIEXEC), JOB)), (0, "finished on 2 ranks\n"))
        for launchers in (PLAIN,), (TORCHRUN,), (MPIEXEC, TORCHRUN), (MPIEXEC, PLAIN):
            with self.subTest(launchers=launchers):
                status, output = run(*nested(launchers, JOB), timeout=60)
                self.assertNotEqual(status, 0, output)
                self.assertRegex(output, "started [35] ranks, which Mpi cannot join")
                self.assertNotIn("finished", output)

    def test_a_job_that_is_stopped_for_longer_than_its_deadline_goes_on(self):
        def stop_and_continue(*moment):
            with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
                mark = Path(scratch, "pause")
                job = pool.submit(run, JOB, *moment, mark, processes=3, timeout=60, GRADWIRE_TIMEOUT_S="4", PAUSE=str(mark))
                while not mark.exists() and not job.done():
                    time.sleep(0.01)
                signal_all(mark, signal.SIGSTOP)
                try:
                    time.sleep(4.2)
                    mark.unlink(missing_ok=True)
                finally:
                    signal_all(mark, signal.SIGCONT)
                return job.result()

        moments = ("pause-start",), ("pause",), ("pause-end",), ("synchronous-server", "pause")
        with ThreadPoolExecutor(len(moments)) as pool:
            jobs = []
            for moment in moments:
                jobs.append(pool.submit(stop_and_continue, *moment))
                time.sleep(1)
            for moment, job in zip(moments, jobs, strict=True):
                with self.subTest(moment=moment):
                    status, output = job.result()
                    self.assertEqual(status, 0, output)
                    self.assertRegex(output, "finished on (3 ranks|2 workers)")
                    self.assertNotIn("gave up", output)

    def test_a_worker_in_a_collective_while_the_others_wait_for_their_server_is_named(self):
        status, output = run(JOB, "synchronous-server", "barrier", processes=3, timeout=60, GRADWIRE_TIMEOUT_S="4")
        self.assertNotEqual(status, 0, output)
        self.assertIn("rank 1 waited in barrier for rank 0, which may be a deadlock. Meanwhile rank 0 waited in step for rank 2.", output)
        self.assertIn("rank 0 waited in step for rank 2, which may be a deadlock. Meanwhile rank 2 waited in serve for rank 1.", output)

    def test_a_forked_child_that_ends_leaves_the_job_alone(self):
        # A child can free neither MPI's memory nor that of its parent's threads.
        settings = {"processes": 3, "timeout": 60, "LSAN_OPTIONS": "detect_leaks=0"}
        for hosts in {}, {"MPIR_CVAR_NOLOCAL": "1"}:
            with self.subTest(hosts=hosts):
                self.assertEqual(run(JOB, "fork", **settings, **hosts), (0, "finished on 3 ranks\n"))
                self.assertEqual(run(JOB, "server", "fork", **settings, **hosts), (0, "finished on 2 workers\n"))

    def test_a_forked_child_does_not_hide_its_parents_death(self):
        # The child would live for 40 s.
        status, output = run(JOB, "orphan", processes=3, timeout=30)
        self.assertNotEqual(status, 0, output)
        self.assertNotIn("finished", output)

    def test_two_threads_are_refused_by_an_mpi_that_takes_one_at_a_time(self):
        self.fails("two-threads", "barrier was called while another thread .* MPI_THREAD_MULTIPLE", deadline="2")

    def test_mpi_leaves_a_buffer_alone_once_its_call_has_thrown(self):
        for frozen in "sender", "receiver", "sender slow":
            with self.subTest(frozen=frozen):
                status, output = run(FROZEN_PEER, *frozen.split(), processes=2, timeout=60, **SEPARATE_HOSTS)
                self.assertEqual((status, output.count("untouched")), (0, 2), output)
                self.assertEqual("short pieces" in output, "slow" in frozen and "mpich" in MPIEXEC, output)


if __name__ == "__main__":
    unittest.main()
