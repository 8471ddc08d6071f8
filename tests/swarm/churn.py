"""Kills, starts and cuts off real members of swarms of 3 to 8: churn.py SWARM_MEMBER EVENTS [SEED]

Each member has a host of its own, which is a network namespace that is made here. It fails if a swarm stands still
for a minute, if a member ends by itself, or if two members print different weights for one step.
"""

import contextlib
import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

HOSTS = 8
COURSES = (("none", 0), ("topk:0.1", 0), ("two-bit", 10), ("quantize:4", 4))


def on(host, *commands):
    subprocess.run(["ip", "netns", "exec", host, "sh", "-ec", "\n".join(commands)], check=True)


class Member:
    def __init__(self, swarm, number):
        self.number, self.size, self.time = number, 0, 0.0
        others = [f"10.77.0.{other + 1}:29500" for other in swarm.members]
        self.process = subprocess.Popen(["ip", "netns", "exec", swarm.hosts[number], swarm.program, *map(str, swarm.course), "5000", "3", "1", *others],
                                        stdout=subprocess.PIPE, stderr=swarm.errors, text=True, env={**os.environ, "GRADWIRE_SECRET": swarm.secret})
        self.reader = threading.Thread(target=self.read, args=(swarm,))
        self.reader.start()

    def read(self, swarm):
        with self.process.stdout as lines:
            for line in lines:
                when, step, size, weights = line.split()
                if weights != "0" and swarm.results.setdefault(step, weights) != weights:
                    swarm.faults.append(f"two results for step {step}")
                self.size, self.time = int(size), float(when)

    def end(self):
        self.process.kill()
        self.process.wait()
        self.reader.join()


class Swarm:
    def __init__(self, stack, program, course, seed):
        self.program, self.course, self.random = program, course, random.Random(seed)
        self.secret, self.errors = secrets.token_hex(16), stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self.members, self.results, self.faults, self.counts = {}, {}, [], Counter()
        switch, *self.hosts = (f"churn{os.getpid()}s{seed}h{number}" for number in range(HOSTS + 1))
        for host in switch, *self.hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "del", host], check=True)
        stack.callback(lambda: [member.end() for member in self.members.values()])
        on(switch, "ip link add wire type bridge", "ip link set wire up")
        for number, host in enumerate(self.hosts):
            on(switch, f"ip link add port{number} type veth peer name wire netns {host}", f"ip link set port{number} master wire up")
            on(host, f"ip addr add 10.77.0.{number + 1}/24 dev wire", "ip link set wire up", "ip link set lo up")

    def settle(self, members=None):
        """Waits until these members step together."""
        members, since = members or list(self.members.values()), time.monotonic()
        while not self.faults and not all(member.time > since and member.size == len(members) for member in members):
            self.faults += [f"member {member.number} has ended with {member.process.returncode}" for member in self.members.values() if member.process.poll() is not None]
            if time.monotonic() > since + 60:
                self.faults.append(f"it hangs, with the sizes {[member.size for member in members]}")
            time.sleep(0.005)
        if self.faults:
            self.errors.seek(0)
            raise AssertionError(f"{self.course}, after {dict(self.counts)}: {self.faults[0]}\n{''.join(self.errors.readlines()[-20:])}")

    def join(self):
        number = self.random.choice([number for number in range(HOSTS) if number not in self.members])
        self.members[number] = Member(self, number)
        self.counts["joins"] += 1

    def kill(self):
        time.sleep(self.random.uniform(0, 0.06))
        self.members.pop(self.random.choice(list(self.members))).end()
        self.counts["kills"] += 1

    def leave(self):
        member = self.members.pop(self.random.choice(list(self.members)))
        member.process.terminate()
        if member.process.wait(60) != 0:
            self.faults.append("a member has failed to leave")
        member.end()
        self.counts["leaves"] += 1

    def partition(self):
        members = self.random.sample(list(self.members.values()), len(self.members))
        few = self.random.randint(1, (len(members) - 1) // 2)
        minority, majority = members[:few], members[few:]
        verdict = self.random.choice(("drop", "reject with tcp reset"))
        others = ", ".join(f"10.77.0.{member.number + 1}" for member in majority)
        rules = (f"chain in {{ type filter hook input priority 0; ip saddr {{ {others} }} ip protocol tcp {verdict}; }};"
                 f"chain out {{ type filter hook output priority 0; ip daddr {{ {others} }} tcp flags & rst == 0 {verdict}; }};")
        for member in minority:
            on(self.hosts[member.number], f"nft 'table ip cut {{ {rules} }}'")
        self.settle(majority)
        for member in minority:
            on(self.hosts[member.number], "nft delete table ip cut")
        self.counts[f"partitions that {verdict.split()[0]}"] += 1

    def run(self, events):
        while len(self.members) < 4:
            self.join()
            self.settle()
        while self.counts["kills"] + self.counts["joins"] < events:
            size = len(self.members)
            choices = [(self.partition,)]
            choices += 4 * [(self.join,), (self.join, self.kill)] if size < HOSTS else []
            choices += [(self.leave,)] + 3 * [(self.kill,)] if size > 3 else []
            choices += 2 * [(self.kill, self.kill)] if size > 4 else []
            for event in self.random.choice(choices):
                event()
            self.settle()
        return self.counts + Counter({"steps compared": len(self.results)})


def churn(program, course, events, seed):
    with contextlib.ExitStack() as stack:
        return Swarm(stack, program, course, seed).run(events)


def main():
    program, events, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 0
    if not (shutil.which("ip") and shutil.which("nft")) or subprocess.run(["unshare", "--net", "true"], check=False).returncode != 0:
        print("it needs root, iproute2 and nftables")
        sys.exit(77)
    with ThreadPoolExecutor(len(COURSES)) as pool:
        runs = [pool.submit(churn, program, course, events / len(COURSES), seed + number) for number, course in enumerate(COURSES)]
        print(dict(sum((run.result() for run in runs), Counter())))


if __name__ == "__main__":
    main()
