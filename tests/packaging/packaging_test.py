"""Builds and runs a program outside the checkout by each route, from the release archive and from an install that was moved."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIBRARY_ONLY = ("-Dtests=disabled", "-Dtrain=disabled", "-Dbenchmarks=disabled", "-Dcuda=disabled", "-Dexamples=disabled")
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
WITH_CUDA = (f"-DCMAKE_CUDA_COMPILER={NVCC}", "-DCMAKE_CUDA_ARCHITECTURES=90") if NVCC else ()
TORCH = os.environ.get("TORCH", "")
HOST_PARTS = ("tcp", "mpi", "io", "muon")
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")


def call(*command, cwd=None, status=0, **environment):
    done = subprocess.run([str(word) for word in command], cwd=cwd, env={**os.environ, **environment}, stdin=subprocess.DEVNULL,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode != status:
        raise AssertionError(done.stdout)
    return done.stdout


@unittest.skipUnless(shutil.which("cmake") and shutil.which("git"), "it needs CMake and git")
class Packaging(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.scratch = Path(scratch.name)
        cls.repository, cls.prefix, build = cls.scratch / "repository", cls.scratch / "moved", cls.scratch / "build"

        # A repository of the files as they are now, committed or not.
        shutil.copytree(ROOT, cls.repository, ignore=shutil.ignore_patterns(".git", "build"))
        for command in ("init", "-b", "main"), ("add", "."), ("commit", "-m", "All"):
            call(*GIT, *command, cwd=cls.repository)
        call("meson", "setup", build, cls.repository, *LIBRARY_ONLY)
        call("meson", "dist", "-C", build, "--no-tests")
        cls.version = json.loads(call("meson", "introspect", "--projectinfo", build))["version"]
        shutil.unpack_archive(build / f"meson-dist/gradwire-{cls.version}.tar.xz", cls.scratch)
        cls.release = cls.scratch / f"gradwire-{cls.version}"

        call("meson", "setup", cls.scratch / "install", cls.release, *LIBRARY_ONLY, "--prefix", cls.scratch / "first",
             "-Doptimization=0", "-Dparts=" + ",".join(HOST_PARTS))
        call("meson", "install", "-C", cls.scratch / "install")
        (cls.scratch / "first").rename(cls.prefix)

    def consumer(self, name="consumer"):
        self.folder = self.scratch / self.id()
        shutil.copytree(HERE / name, self.folder)

    def prints(self, program, expected):
        self.assertEqual(call(self.folder / program, cwd=self.folder), expected + "\n")

    def doors_work(self):
        self.prints("out/consumer", f"{self.version} 6")
        for name, is_built in ("doors", True), ("gpu", NVCC), ("torch", TORCH):
            with self.subTest(name):
                if not is_built:
                    self.skipTest("it needs nvcc or LibTorch")
                self.prints(f"out/{name}", "6")

    def configure(self, *options, status=0):
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        return call("cmake", "-B", "out", "-G", "Ninja", *options, cwd=self.folder, status=status)

    def build_with_cmake(self, *options):
        self.configure(*options)
        call("cmake", "--build", "out", cwd=self.folder)

    def build_with_meson(self, *options):
        shutil.copytree(self.release, self.folder / "subprojects/gradwire")
        call("meson", "setup", "out", "--wrap-mode=forcefallback", *options, cwd=self.folder)
        call("meson", "install", "-C", "out", "--destdir", self.folder / "installed", cwd=self.folder)
        self.assertEqual([path for path in (self.folder / "installed").rglob("*") if path.is_file()], [])

    def flags(self, *packages):
        return call("pkg-config", "--cflags", "--libs", *packages, PKG_CONFIG_PATH=str(self.prefix / "share/pkgconfig")).split()

    def test_a_meson_subproject_from_the_archive(self):
        self.consumer()
        self.build_with_meson(f"-Dtorch={TORCH}")
        self.doors_work()
        self.assertEqual(list(self.folder.rglob("libgradwire-c.a")), [])

    def test_fetch_content_from_a_git_url(self):
        self.consumer()
        self.build_with_cmake(f"-DREPOSITORY={self.repository.as_uri()}", "-DPARTS=" + ";".join(HOST_PARTS), f"-DTORCH={TORCH}", *WITH_CUDA)
        self.doors_work()

    def test_pkg_config_from_the_install(self):
        self.consumer()
        self.assertEqual([flag for flag in self.flags("gradwire") if flag.startswith("-l")], [])
        self.assertNotIn("-lssl", self.flags("gradwire-nccl"))
        (self.folder / "out").mkdir()

        def build(program, *words, compiler="c++"):
            call(compiler, "-std=c++20", *words, "-o", f"out/{program}", cwd=self.folder)

        build("consumer", "main.cpp", *self.flags("gradwire"))
        build("doors", "doors.cpp", "twice.cpp", *self.flags(*(f"gradwire-{part}" for part in HOST_PARTS)))
        if NVCC:
            build("gpu", "gpu.cu", "--forward-unknown-to-host-compiler", *self.flags("gradwire-nccl"), compiler=NVCC)
        if TORCH:
            build("torch", "torch.cpp", *self.flags("gradwire"), f"-isystem{TORCH}/include", f"-isystem{TORCH}/include/torch/csrc/api/include",
                  f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10")
        self.doors_work()

    def test_find_package_from_the_install(self):
        self.consumer()
        self.build_with_cmake(f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DWANTED={self.version}", "-DPARTS=" + ";".join(HOST_PARTS))
        self.prints("out/doors", "6")

    def test_find_package_from_the_archive_links_nothing_else(self):
        self.consumer()
        self.build_with_cmake(f"-Dgradwire_DIR={self.release}/cmake")
        self.prints("out/consumer", f"{self.version} 6")
        self.assertNotIn("mpi", (self.folder / "out/build.ninja").read_text(encoding="utf-8").replace("ompil", ""))

    def test_find_package_refuses_a_later_version_and_an_unknown_part(self):
        self.consumer()
        prefix = f"-DCMAKE_PREFIX_PATH={self.prefix}"
        self.assertIn(f"version: {self.version}", self.configure(prefix, "-DWANTED=999", status=1))
        self.assertIn("component gloo", self.configure(prefix, "-DPARTS=gloo", status=1))

    def test_c_as_a_meson_subproject(self):
        self.consumer("c_consumer")
        self.build_with_meson()
        self.prints("out/consumer", "no mpi, no muon, -6")

    def test_c_from_a_git_url(self):
        self.consumer("c_consumer")
        self.build_with_cmake(f"-DREPOSITORY={self.repository.as_uri()}", "-DPARTS=" + ";".join(HOST_PARTS))
        self.prints("out/consumer", "-6")

    def test_c_by_pkg_config_and_by_meson_from_the_install(self):
        self.consumer("c_consumer")
        call("cc", "-std=c99", "main.c", *self.flags("gradwire-c"), cwd=self.folder)
        self.prints("a.out", "-6")
        call("meson", "setup", "out", f"-Dpkg_config_path={self.prefix}/share/pkgconfig", cwd=self.folder)
        call("ninja", "-C", "out", cwd=self.folder)
        self.prints("out/consumer", "-6")

    def test_c_with_no_part_by_find_package_which_asks_for_its_languages(self):
        self.consumer("c_consumer")
        prefix = f"-DCMAKE_PREFIX_PATH={self.prefix}"
        self.assertIn("Add CXX", self.configure(prefix, "-DLANGUAGES=C", status=1))
        if NVCC:
            self.assertRegex(self.configure(prefix, "-DPARTS=cuda", status=1), r"Add\s+CUDA")
        self.build_with_cmake(prefix)
        self.prints("out/consumer", "no tcp, no mpi, no io, no muon, -6")

    def test_c_with_no_build_system_as_the_manual_says(self):
        self.consumer("c_consumer")
        source, commands = re.search(r"(?s)```c\+\+\n(.*?)```\s*```sh\n(.*?)```", (ROOT / "docs/c.md").read_text(encoding="utf-8")).groups()
        (self.folder / "gradwire.cpp").write_text(source)
        (self.folder / "main.c").rename(self.folder / "trainer.c")
        (self.folder / "gradwire").symlink_to(self.release)
        call("sh", "-ec", commands, cwd=self.folder)
        self.prints("trainer", "no mpi, no muon, -6")

    @unittest.skipUnless(NVCC, "it needs nvcc")
    def test_c_with_nccl_is_given_to_nvcc(self):
        """The suite's C++17 trainer builds that file, which takes minutes."""
        self.consumer("c_consumer")
        self.configure(f"-DCMAKE_PREFIX_PATH={self.prefix}", "-DLANGUAGES=C;CXX;CUDA", "-DPARTS=nccl;muon", *WITH_CUDA)
        shutil.copytree(self.release, self.folder / "subprojects/gradwire")
        call("meson", "setup", "by_meson", "--wrap-mode=forcefallback", "-Dgradwire:parts=nccl,muon", cwd=self.folder)
        for build in "out", "by_meson":
            commands = call("ninja", "-C", build, "-t", "commands", "consumer", cwd=self.folder)
            command = re.search(r".*nvcc .*/gradwire\.cu .*", commands)[0]
            self.assertEqual(re.findall(r"-std=\S+", command), ["-std=c++20"])
            self.assertIn("-DGRADWIRE_WITH_NCCL", command)
            self.assertRegex(commands.splitlines()[-1], "nccl.*cublas|cublas.*nccl")


if __name__ == "__main__":
    unittest.main()
