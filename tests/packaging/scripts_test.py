"""The scripts notice a package that arrives after a build was configured, and fail when an install does."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Scripts(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)
        self.checkout = self.scratch / "checkout"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(("GRADWIRE_", "PIP_"))}
        self.environment["PATH"] = f"{self.scratch}{os.pathsep}{os.environ['PATH']}"

    def call(self, *command):
        return subprocess.run(command, cwd=self.checkout, env=self.environment, stdin=subprocess.DEVNULL,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)

    def program(self, name, code):
        path = self.scratch / name
        path.write_text(f"#!/bin/sh\n{code}\n")
        path.chmod(0o755)
        return path

    def test_the_readme_commands_in_their_order_on_a_machine_whose_downloads_fail(self):
        shutil.copytree(ROOT, self.checkout, ignore=shutil.ignore_patterns(".git", "build"))
        # The compiler finds doctest only after `scripts/setup test`. Nothing is built or downloaded.
        installed = self.scratch / "doctest-is-installed"
        self.program("checkout/scripts/setup", f'[ "$1" != test ] || touch {installed}')
        hiding = f'[ ! -e {installed} ] && grep -qs doctest/doctest.h -- "$@" </dev/null && exit 1\nexec c++ "$@"'
        self.environment |= {"CXX": str(self.program("compiler", hiding)), "PIP_NO_INDEX": "1"}
        self.program("ninja", f'case "$*" in --version | *"-t "*) exec {shutil.which("ninja")} "$@" ;; esac\nexit 1')
        self.program("micromamba", "exit 1")

        def configured_tests():
            return [test["name"] for test in json.loads(self.call("meson", "introspect", "--tests", "build/main").stdout)]

        self.call("scripts/demo")
        self.assertEqual(configured_tests(), [])
        output = self.call("scripts/test").stdout
        with self.subTest("doctest is found"):
            self.assertIn("threads", configured_tests(), output)
        for name in "libtorch", "readers":
            with self.subTest(name):
                self.assertIn(f"failed: install-{name}", output)

    def test_configuring_again_finds_what_has_arrived_and_keeps_options_and_objects(self):
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        (self.checkout / "meson_options.txt").write_text("option('data', type: 'string')")
        (self.checkout / "main.cpp").write_text("int main() {}")
        (self.checkout / "meson.build").write_text("""project('late', 'cpp')
            cpp = meson.get_compiler('cpp')
            configure_file(output: 'found.json', input: 'found.in', configuration: {
              'header': cpp.has_header('late.h').to_int(),
              'library': cpp.find_library('late', required: false).found().to_int(),
              'module': dependency('late', method: 'pkg-config', required: false).found().to_int(),
              'program': find_program('late', required: false).found().to_int()})
            executable('main', 'main.cpp')""")
        (self.checkout / "found.in").write_text("[@header@, @library@, @module@, @program@]")
        self.environment |= dict.fromkeys(("CPATH", "LIBRARY_PATH", "PKG_CONFIG_PATH"), str(self.scratch))

        def build(*options):
            done = self.call("bash", "-c", 'source scripts/common.sh && configure out "$@" && ninja -C out', "bash", *options)
            self.assertEqual(done.returncode, 0, done.stdout)
            return json.loads((self.checkout / "out/found.json").read_text()), (self.checkout / "out/main").stat().st_mtime_ns

        found, built_at = build("-Dwerror=true")
        self.assertEqual(found, [0, 0, 0, 0])
        (self.scratch / "late.h").touch()
        (self.scratch / "liblate.a").write_text("!<arch>\n")
        (self.scratch / "late.pc").write_text("Name: late\nDescription: late\nVersion: 1\n")
        self.program("late", "")
        self.assertEqual(build(), ([1, 1, 1, 1], built_at))


if __name__ == "__main__":
    unittest.main()
