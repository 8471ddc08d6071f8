"""gradwire-train as a swarm, on loopback and on test hosts behind NAT."""

import json
import re
import signal
import sys
import time
import unittest
from pathlib import Path

from support import run
from tcp_test import HostsCase, TcpCase, free_ports

REPORT = Path(__file__).resolve().parents[2] / "tools/gradwire-report"
ENDLESS = ("--backend", "swarm", "--steps", 100_000, "--steps-per-epoch", 50, "--log-every", 10)


def members_in(folder):
    """Of each step that the log there has whole."""
    path = folder / "log.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [values["step/members"] for values in (json.loads(line)["values"] for line in lines) if "step/members" in values]


class SwarmCase(TcpCase):
    def await_members(self, folder, count):
        end, before = time.monotonic() + 60, len(members_in(folder))
        while members_in(folder)[before:][-6:] != 6 * [count]:
            self.assertLess(time.monotonic(), end, members_in(folder)[-10:])
            time.sleep(0.02)

    def leave(self, *jobs):
        for job in jobs:
            job.send_signal(signal.SIGTERM)
        outputs = [job.communicate(timeout=60)[0] for job in jobs]
        self.assertEqual([job.returncode for job in jobs], [143] * len(jobs), "\n".join(outputs))
        return [int(re.search(r"left the swarm at step (\d+)", output)[1]) for output in outputs]


class OnLoopback(SwarmCase):
    def member(self, number, *flags, founds=False):
        addresses = [f"127.0.0.1:{self.port + each}" for each in range(4)]
        join = [] if founds else ["--join", ",".join(addresses)]
        return self.start(self.program, "--data", self.data, "--out", self.out / str(number), "--listen", addresses[number], *join, *flags)

    def setUp(self):
        super().setUp()
        self.port = free_ports(4)

    def test_the_run_outlives_its_founder_and_resumes_from_a_newcomers_folder(self):
        flags = (*ENDLESS, "--strategy", "diloco", "--period", 10)
        founder = self.member(0, *flags, founds=True)
        jobs = []
        for number in 1, 2:
            jobs.append(self.member(number, *flags))
            self.await_members(self.out / "0", number + 1)
        misfit = self.member(3, *flags, "--batch-size", 7)
        self.assertIn("disagree on --batch-size", misfit.communicate(timeout=60)[0])
        founder.kill()
        self.await_members(self.out / "1", 2)
        self.leave(jobs[0])
        self.await_members(self.out / "2", 1)
        step, = self.leave(jobs[1])

        self.finish(self.member(2, "--resume", "--steps", step + 20, founds=True))
        summary = json.loads((self.out / "2/summary.json").read_text(encoding="utf-8"))
        self.assertEqual((summary["backend"], summary["steps"]), ("swarm", step + 20))
        self.assertGreater(summary["accuracy"], 0.95)
        self.assertEqual(run(sys.executable, REPORT, self.out / "0", self.out / "1", "-o", self.out / "report.html")[0], 0)
        self.assertIn("Step members against time", (self.out / "report.html").read_text(encoding="utf-8"))

    def test_founders_may_share_a_folder_and_all_leave_at_once(self):
        flags = ("--backend", "swarm", "--min-ranks", 3, "--compress", "topk:0.1")
        commands = [self.command(*flags, "--listen", f"127.0.0.1:{self.port + number}", *(["--join", f"127.0.0.1:{self.port}"] if number else []))
                    for number in range(3)]
        self.finish(*(self.start(*command, "--epochs", 2) for command in commands))
        summary = self.read("summary.json")
        self.assertEqual((summary["ranks"], len(set(summary["weights_hash"]))), (3, 1))
        self.assertGreater(summary["accuracy"], 0.95)
        jobs = [self.start(*command, "--resume", "--epochs", 10_000, "--log-every", 5) for command in commands]
        self.await_members(self.out, 3)
        self.assertLess(max(self.leave(*jobs)), 100_000)

    def test_a_keeper_that_was_left_behind_lets_the_next_have_their_folder(self):
        def member(number):
            join = ["--join", f"127.0.0.1:{self.port}"] if number else []
            return self.start(*self.command(*ENDLESS, "--silence", 1, "--listen", f"127.0.0.1:{self.port + number}", *join))

        jobs = []
        for number in range(3):
            jobs.append(member(number))
            self.await_members(self.out, number + 1)
        for order, count in (signal.SIGSTOP, 2), (signal.SIGCONT, 3):
            jobs[0].send_signal(order)
            self.await_members(self.out, count)
        for _ in range(3):
            self.await_members(self.out, 3)
        jobs[0].send_signal(signal.SIGSTOP)
        before = max((self.out / "checkpoints").glob("step-*")).name
        for _ in range(3):
            self.await_members(self.out, 2)
        self.assertGreater(max((self.out / "checkpoints").glob("step-*")).name, before)
        jobs[0].kill()
        self.leave(*jobs[1:])

    def test_what_is_missing_is_named(self):
        self.refuses(["--backend", "swarm"], "GRADWIRE_SECRET")
        self.refuses(["--join", "127.0.0.1:1"], "--backend swarm")
        self.refuses(["--backend", "swarm", "--ranks", 2], "--min-ranks")
        self.refuses(["--backend", "swarm", "--listen", "127.0.0.1:0", "--strategy", "ps-sync"], "ParameterServer needs ranks that stay")


class OnTestHosts(HostsCase, SwarmCase):
    def test_two_members_behind_nat_talk_through_a_third_and_then_through_a_fourth(self):
        def member(host, number, *join):
            return self.start_on(host, self.program, "--data", self.data, "--out", self.out / str(number), *ENDLESS, *join)

        founder = member(self.open, 0)
        hosts = self.host_behind_nat(2), self.host_behind_nat(3), self.public_host(4)
        jobs = []
        for number, host in enumerate(hosts, 1):
            jobs.append(member(host, number, "--join", "10.77.0.1"))
            self.await_members(self.out / "0", number + 1)
        time.sleep(2)  # Those behind NAT call the last one a second after they have heard of it.
        founder.kill()
        self.await_members(self.out / "1", 3)
        self.leave(*jobs)


if __name__ == "__main__":
    unittest.main()
