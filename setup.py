"""Builds the C parts with autotools, and puts them into the Python packages."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

TOP = Path(__file__).resolve().parent
SOURCES = "configure.ac Makefile.am README m4 include src check perf test".split()
SOURCES += ["ferry.pc.in", "ferry-nccl-ep.pc.in"]
OPTIONS = "--prefix=/usr --libdir=/usr/lib --disable-static --without-criterion".split()
TARGETS = "ferry_info install-libLTLIBRARIES install-nccl_eplibLTLIBRARIES".split()
PACKAGES = "gcc make autoconf automake libtool pkg-config libfabric-dev libhwloc-dev libjson-c-dev"


def run(folder: Path, *command: str) -> None:
    try:
        subprocess.run(command, cwd=folder, check=True)
    except (OSError, subprocess.CalledProcessError) as problem:
        raise SystemExit(
            f"cannot build libferry: {problem}\nOn Debian or Ubuntu it needs: {PACKAGES}"
        ) from None


def products_copy(folder: Path, packages: Path) -> None:
    """A wheel has no links, so a library that is sought by two names is there twice."""
    installed, lib = folder / "usr/lib", packages / "ferry/lib"
    lib.mkdir(exist_ok=True)
    shutil.copy(installed / "libferry.so.0", lib)
    shutil.copy(installed / "libnccl-profiler-ferry.so", packages / "ferry_tools")
    shutil.copy(folder / "ferry_info", packages / "ferry_tools")
    shutil.copytree(folder / "include", packages / "ferry/include", dirs_exist_ok=True)
    if (installed / "ferry/nccl_ep").exists():
        for name in "libnccl_ep.so", "libnccl_ep.so.0":
            shutil.copy(installed / "ferry/nccl_ep/lib" / name, lib)
        headers = folder / "src/nccl_ep/include"
        shutil.copytree(headers, packages / "ferry/include", dirs_exist_ok=True)


class BuildWithLibrary(build_py):
    """Builds in a copy, so that the checkout is left alone and may be read-only or configured."""

    def run(self) -> None:
        super().run()
        packages = TOP / "python" if self.editable_mode else Path(self.build_lib)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            built = shutil.ignore_patterns("*.o", "*.lo", ".libs", ".deps", ".dirstamp")
            for name in SOURCES:
                if (TOP / name).is_dir():
                    shutil.copytree(TOP / name, folder / name, ignore=built)
                else:
                    shutil.copy(TOP / name, folder)
            flags = shlex.split(os.environ.get("CONFIGURE_FLAGS", ""))
            run(folder, "autoreconf", "--install")
            run(folder, "./configure", *OPTIONS, *flags)
            jobs = f"-j{min(len(os.sched_getaffinity(0)), 16)}"
            run(folder, "make", jobs, f"DESTDIR={folder}", *TARGETS)
            products_copy(folder, packages)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r"AC_INIT\(\[ferry\], \[(.*)\]\)", (TOP / "configure.ac").read_text())[0],
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": "build/python"}},
)
