"""Builds and runs a program outside the checkout by each route, from the release archive and from an install that was moved."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIBRARY_ONLY = ("-Dtests=disabled", "-Dtrain=disabled", "-Dbenchmarks=disabled", "-Dcuda=disabled", "-Dexamples=disabled")
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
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

        call("meson", "setup", cls.scratch / "install", cls.release, *LIBRARY_ONLY, "--prefix", cls.scratch / "first")
        call("meson", "install", "-C", cls.scratch / "install")
        (cls.scratch / "first").rename(cls.prefix)

    def setUp(self):
        self.folder = self.scratch / self.id()
        shutil.copytree(HERE / "consumer", self.folder)

    def works(self, program="out/consumer"):
        self.assertEqual(call(self.folder / program), f"{self.version} 6\n")

    def configure(self, *options, status=0):
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        return call("cmake", "-B", "out", "-G", "Ninja", *options, cwd=self.folder, status=status)

    def works_with_cmake(self, *options):
        self.configure(*options)
        call("cmake", "--build", "out", cwd=self.folder)
        self.works()

    def test_a_meson_subproject_from_the_archive(self):
        shutil.copytree(self.release, self.folder / "subprojects/gradwire")
        call("meson", "setup", "out", "--wrap-mode=forcefallback", cwd=self.folder)
        call("meson", "install", "-C", "out", "--destdir", self.folder / "installed", cwd=self.folder)
        self.works()
        self.assertEqual([path for path in (self.folder / "installed").rglob("*") if path.is_file()], [])

    def test_pkg_config_from_the_install_and_two_units_that_include_everything(self):
        def flags(*packages):
            return call("pkg-config", "--cflags", "--libs", *packages, PKG_CONFIG_PATH=str(self.prefix / "share/pkgconfig")).split()

        self.assertEqual([flag for flag in flags("gradwire") if flag.startswith("-l")], [])
        self.assertLessEqual({"-lnccl", "-lcudart"}, set(flags("gradwire-nccl")))
        self.assertNotIn("-lssl", flags("gradwire-nccl"))
        call("c++", "-std=c++20", "main.cpp", "doors.cpp", "doors.cpp", *flags("gradwire-tcp", "gradwire-mpi", "gradwire-io", "gradwire-muon"), cwd=self.folder)
        self.works("a.out")

    def test_find_package_from_the_install(self):
        self.works_with_cmake(f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DWANTED={self.version}", "-DPARTS=tcp;mpi;io;muon")

    def test_find_package_from_the_archive_links_nothing_else(self):
        self.works_with_cmake(f"-Dgradwire_DIR={self.release}/cmake")
        self.assertNotIn("mpi", (self.folder / "out/build.ninja").read_text(encoding="utf-8").replace("ompil", ""))

    def test_find_package_refuses_a_later_version_and_an_unknown_part(self):
        prefix = f"-DCMAKE_PREFIX_PATH={self.prefix}"
        self.assertIn(f"version: {self.version}", self.configure(prefix, "-DWANTED=999", status=1))
        self.assertIn("component gloo", self.configure(prefix, "-DPARTS=gloo", status=1))

    @unittest.skipUnless(NVCC, "it needs nvcc")
    def test_find_package_for_a_cuda_file(self):
        (self.folder / "main.cu").write_text("#include <gradwire/core/dtype.hpp>\nint main() { int v = 0; return cudaRuntimeGetVersion(&v); }\n")
        (self.folder / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.18)
            project(consumer LANGUAGES CXX CUDA)
            find_package(gradwire REQUIRED COMPONENTS cuda)
            add_executable(consumer main.cu)
            target_link_libraries(consumer gradwire::cuda)""")
        self.configure(f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DCMAKE_CUDA_COMPILER={NVCC}", "-DCMAKE_CUDA_ARCHITECTURES=90")
        call("cmake", "--build", "out", cwd=self.folder)

    def test_fetch_content_from_a_git_url(self):
        self.works_with_cmake(f"-DREPOSITORY={self.repository.as_uri()}")
        self.configure(f"-DREPOSITORY={self.repository.as_uri()}", "-DPARTS=tcp;mpi;io;muon")


if __name__ == "__main__":
    unittest.main()
