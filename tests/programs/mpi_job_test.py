"""However a rank misbehaves, the job ends, fails, and prints the cause."""

import os
import unittest

from support import run

JOB = os.environ["MPI_JOB"]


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
        status, output = run(JOB, "server", "stall", processes=4, timeout=60, GRADWIRE_TIMEOUT_S="4")
        self.assertNotEqual(status, 0)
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


if __name__ == "__main__":
    unittest.main()
