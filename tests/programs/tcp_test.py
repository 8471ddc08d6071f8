"""gradwire-train over TCP: under launchers, and on test hosts that are network namespaces made here."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import unittest
from pathlib import Path

from support import needs_mpi, run
from training import FilesCase

SECRET = "the-secret-of-this-test"
TORCHRUN = os.environ.get("TORCHRUN", "")
needs_torchrun = unittest.skipUnless(Path(TORCHRUN).is_file(), "it needs torchrun")

CAPTURE = """
import socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
with open(sys.argv[1], "wb", buffering=0) as file:
    print(flush=True)
    while True:
        file.write(wire.recv(1 << 17))
"""

LAST_PACKET = "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'the last packet', ('127.0.0.1', 9))"

STRAYS = """
import socket, time
def call():
    while True:
        try:
            return socket.create_connection(("10.77.0.1", 29500))
        except ConnectionRefusedError:
            time.sleep(0.02)
silent, stray = call(), call()
stray.sendall(b"GET / HTTP/1.1\\r\\n\\r\\n")
print(len(stray.recv(1000)), flush=True)
time.sleep(60)
"""


def free_ports(count):
    """The first of so many in a row, with nothing on those that torchrun's ranks then take either."""
    for first in range(21000 + os.getpid() % 500 * 8, 28000, 8):
        try:
            for port in range(first, first + count):
                for taken in port, port + 1111:
                    socket.create_server(("127.0.0.1", taken)).close()
            return first
        except OSError:
            continue
    raise AssertionError("no port is free")


def listens(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def end_job(job):
    """A launcher needs SIGTERM to end its ranks, and a job that a failed test has stopped needs more."""
    with job:
        job.terminate()
        job.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(timeout=10)
        job.kill()


class TcpCase(FilesCase):
    def start(self, *command, **environment):
        job = subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                               env={**os.environ, "GRADWIRE_TIMEOUT_S": "60", **environment}, text=True, pipesize=1 << 20)
        self.addCleanup(end_job, job)
        return job

    def finish(self, *jobs):
        outputs = [job.communicate(timeout=120)[0] for job in jobs]
        self.assertEqual([job.returncode for job in jobs], [0] * len(jobs), "\n".join(outputs))
        return "".join(outputs)

    def has_the_bits_of_threads(self, ranks, *flags):
        summary = self.read("summary.json")
        self.assertEqual((summary["backend"], summary["ranks"]), ("tcp", ranks))
        self.assertEqual(summary["weights_hash"], self.fit("--ranks", ranks, *flags, epochs=1)["weights_hash"])


class OnLoopback(TcpCase):
    def test_an_address_a_count_and_a_secret_are_enough_and_the_secret_is_written_nowhere(self):
        flags = ["--backend", "tcp", "--address", f"localhost:{free_ports(1)}", "--ranks", 3, "--epochs", 1]
        output = self.finish(*(self.start(*self.command(*flags), GRADWIRE_SECRET=SECRET) for _ in range(3)))
        self.has_the_bits_of_threads(3)
        self.assertNotIn(SECRET, output)
        self.assertEqual([file for file in self.out.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()], [])

    def test_one_signal_ends_a_process_that_waits_for_the_others(self):
        for flags in ["--ranks", 2, "--address"], ["--backend", "swarm", "--min-ranks", 2, "--listen"]:
            port = free_ports(1)
            with self.subTest(flags):
                job = self.start(*self.command(*flags, f"127.0.0.1:{port}"), GRADWIRE_SECRET=SECRET)
                while job.poll() is None and not listens(port):
                    time.sleep(0.02)
                job.terminate()
                self.assertEqual(job.wait(timeout=20), -signal.SIGTERM)

    def test_a_plain_environment_with_a_server_and_a_resume(self):
        world = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1))}
        for flags in ["--strategy", "ps-sync", "--epochs", 1, "--epochs-per-run", 0], ["--resume"]:
            self.finish(*(self.start(*self.command(*flags), RANK=str(rank), **world) for rank in (2, 1, 0)))
        self.assertEqual(self.read("summary.json")["weights_hash"], self.fit("--strategy", "ps-sync", epochs=1)["weights_hash"])

    @needs_mpi
    def test_mpiexec_needs_no_settings_on_one_host(self):
        self.call("--backend", "tcp", "--epochs", 1, "--compress", "topk:0.1", processes=2)
        self.has_the_bits_of_threads(2, "--compress", "topk:0.1")

    @needs_torchrun
    @unittest.skipUnless("PERF" in os.environ, "the benchmarks are not built")
    def test_two_jobs_of_torchrun_on_neighbouring_ports(self):
        port = free_ports(2)
        torchrun = [TORCHRUN, "--no-python", "--nproc-per-node", 2, "--master-port"]
        advise = [os.environ["PERF"], "advise", "--parameters", "1M", "--step-ms", 1, "--codec", "fp16", "-J", Path(self.data, "advice.json")]
        self.finish(self.start(*torchrun, port, *self.command("--epochs", 1)), self.start(*torchrun, port + 1, *advise))
        self.has_the_bits_of_threads(2)
        advice = json.loads(Path(self.data, "advice.json").read_text(encoding="utf-8"))
        self.assertEqual((advice["backend"], advice["ranks"]), ("tcp", 2))
        self.assertGreater(advice["round_trip_seconds"], 0)

    def test_what_is_missing_is_named(self):
        self.refuses(["--address", "a.example:1", "--ranks", 2], "GRADWIRE_SECRET", "openssl rand")
        self.refuses(["--address", "127.0.0.1:1"], "number of ranks")
        self.refuses(["--backend", "tcp", "--ranks", 2], "address")
        self.refuses(["--rank", 1], "--backend tcp")


class HostsCase(TcpCase):
    def setUp(self):
        super().setUp()
        if not (shutil.which("ip") and shutil.which("nft")) or run("unshare", "--net", "true")[0] != 0:
            self.skipTest("it needs root, iproute2 and nftables")
        self.open = self.host("open")
        self.on(self.open, "ip link add wire type bridge", "ip addr add 10.77.0.1/24 dev wire", "ip link set wire up")

    def host(self, name):
        name = f"gradwire{os.getpid()}{name}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        self.addCleanup(subprocess.run, ["ip", "netns", "del", name], check=True)
        self.on(name, "ip link set lo up")
        return name

    @staticmethod
    def on(host, *commands):
        subprocess.run(["ip", "netns", "exec", host, "sh", "-ec", "\n".join(commands)], check=True)

    def start_on(self, host, *command, **environment):
        return self.start("ip", "netns", "exec", host, *command, **{"GRADWIRE_SECRET": SECRET, **environment})

    def public_host(self, number):
        host = self.host(f"public{number}")
        self.on(self.open, f"ip link add port{number} type veth peer name wire netns {host}", f"ip link set port{number} master wire up")
        self.on(host, f"ip addr add 10.77.0.{number}/24 dev wire", "ip link set wire up")
        return host

    def host_behind_nat(self, number):
        """Its router drops calls from outside. All such hosts have the same private address."""
        router, host = self.public_host(number), self.host(f"private{number}")
        self.on(router, f"ip link add home type veth peer name home netns {host}", "ip addr add 192.168.1.1/24 dev home", "ip link set home up",
                "echo 1 >/proc/sys/net/ipv4/ip_forward",
                """nft 'table ip nat { chain out { type nat hook postrouting priority 100; oifname "wire" masquerade; };"""
                """ chain in { type filter hook input priority 0; iifname "wire" drop; }; }'""")
        self.on(host, "ip addr add 192.168.1.2/24 dev home", "ip link set home up", "ip route add default via 192.168.1.1")
        return host


class OnTestHosts(HostsCase):
    def final_weights(self):
        """Runs of 32 bytes from all over the largest tensor of the newest checkpoint."""
        file = max((self.out / "checkpoints").glob("step-*/model.safetensors")).read_bytes()
        length, = struct.unpack_from("<Q", file)
        tensors = [entry["data_offsets"] for name, entry in json.loads(file[8:8 + length]).items() if name != "__metadata__"]
        begin, end = (8 + length + offset for offset in max(tensors, key=lambda offsets: offsets[1] - offsets[0]))
        return [file[at:at + 32] for at in range(begin, end - 32, (end - begin) // 160 * 4)]

    def test_two_hosts_behind_nat_train_to_the_bits_of_threads_past_strangers_and_the_link_shows_no_weights(self):
        hosts, stranger = [self.host_behind_nat(2), self.host_behind_nat(3)], self.public_host(4)
        command = self.command("--address", "10.77.0.1:29500", "--ranks", 3, "--steps", 3)
        expected = self.fit("--ranks", 3, "--steps", 3, epochs=None)["weights_hash"]
        for encrypt in "1", "0":
            shutil.rmtree(self.out)
            link = Path(self.data, "link")
            capture = self.start_on(self.open, sys.executable, "-c", CAPTURE, link)
            capture.stdout.readline()
            first = self.start_on(self.open, *command, GRADWIRE_ENCRYPT=encrypt)
            self.assertLess(int(self.start_on(stranger, sys.executable, "-c", STRAYS).stdout.readline()), 20)
            wrong = self.start_on(stranger, *command, GRADWIRE_ENCRYPT=encrypt, GRADWIRE_SECRET=SECRET + "!")
            self.assertIn("turned away", wrong.communicate()[0])
            self.finish(first, *(self.start_on(host, *command, GRADWIRE_ENCRYPT=encrypt) for host in hosts))
            self.assertEqual(self.read("summary.json")["weights_hash"], expected)
            self.finish(self.start_on(self.open, sys.executable, "-c", LAST_PACKET))
            deadline = time.monotonic() + 60
            while b"the last packet" not in link.read_bytes():
                self.assertLess(time.monotonic(), deadline)
                time.sleep(0.02)
            capture.terminate()
            seen = link.read_bytes()
            found = sum(weights in seen for weights in self.final_weights())
            self.assertGreater(len(seen), self.read("summary.json")["bytes_sent"])
            self.assertTrue(found == 0 if encrypt == "1" else found > 30, found)
            self.assertNotIn(SECRET.encode(), seen)

    def test_a_host_that_is_given_its_routers_address_is_told_to_take_rank_0(self):
        command = self.command("--address", "192.168.1.1:29500", "--ranks", 2)
        output = self.start_on(self.host_behind_nat(2), *command, GRADWIRE_TIMEOUT_S="0.5").communicate()[0]
        self.assertIn("give the process on that host rank 0", output)

    def test_rank_0_knows_itself_as_127_0_1_1_and_its_peer_learns_late_of_its_ipv6_address(self):
        peer = self.public_host(2)
        if run("ip", "-n", peer, "addr", "add", "fd00::2/64", "dev", "wire", "nodad")[0] != 0:
            self.skipTest("it needs IPv6")
        self.on(self.open, "ip addr add fd00::1/64 dev wire nodad")
        jobs, names = [], [Path(self.data, f"hosts{rank}") for rank in (0, 1)]
        for host, file, content in (self.open, names[0], "127.0.1.1 alpha\n"), (peer, names[1], ""):
            file.write_text(content, encoding="utf-8")
            # `ip netns exec` gives the command mounts of its own.
            with_names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', file]
            jobs.append(self.start_on(host, *with_names, *self.command("--address", "alpha:29500", "--ranks", 2, "--epochs", 1)))
        time.sleep(0.5)
        names[1].write_text("fd00::1 alpha\n", encoding="utf-8")
        self.finish(*jobs)
        self.has_the_bits_of_threads(2)


if __name__ == "__main__":
    unittest.main()
