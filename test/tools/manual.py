#!/usr/bin/env python3
"""Runs the fenced blocks of the README and the manual as they stand. See CONTRIBUTING.md."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TOP = Path(__file__).resolve().parents[2]
FIRST = ["docs/install.md", "README.md"]  # The others need what these install.
NEVER_HERE = {"slurm", "efa", "cray", "root", "framework"}
HAS_GPU = subprocess.getoutput("nvidia-smi -L").startswith("GPU")


class Block(NamedTuple):
    place: str
    language: str
    options: dict
    text: str


def pages():
    found = {str(path.relative_to(TOP)) for path in [*TOP.glob("*.md"), *TOP.glob("docs/*.md")]}
    return FIRST + sorted(found - set(FIRST))


def blocks_of(page):
    text = (TOP / page).read_text()
    for fence in re.finditer(r"^ *```(\S*)(.*)\n((?:.*\n)*?) *```$", text, re.MULTILINE):
        line = text.count("\n", 0, fence.start()) + 1
        options = dict(word.split("=") for word in fence[2].split())
        yield Block(f"{page}:{line}", fence[1], options, fence[3])


def checkout_copy(to):
    made = shutil.ignore_patterns(".*", "build", "autom4te.cache", "*.egg-info", "*.so")
    shutil.copytree(TOP, to, ignore=made)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def variables_for(home):
    """A user's whose home is new. The build is quick, and all traffic stays on this machine."""
    (home / "config.site").write_text("" if HAS_GPU else "with_cuda=no\n")
    return os.environ | {
        "HOME": str(home),
        "PATH": f"{home}/ferry/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{home}/ferry/lib:{os.environ.get('LD_LIBRARY_PATH', '')}",
        "CONFIG_SITE": str(home / "config.site"),
        "CFLAGS": "-O0",
        "PIP_PREFIX": str(home / "site"),
        "PIP_IGNORE_INSTALLED": "1",
        "PIP_NO_DEPS": "1",
        "PYTHONPATH": sysconfig.get_path("platlib", vars={"platbase": home / "site"}),
        "PET_MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "FERRY_SOCKET_IFNAME": "lo",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_plm_rsh_agent": "false",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }


def commands_run(block, checkout, variables):
    need = block.options.get("needs")
    assert need in {None, "gpu", *NEVER_HERE}, f"{block.place}: nobody knows what {need} is"
    skipped = need in NEVER_HERE or (need == "gpu" and not HAS_GPU)
    began = time.monotonic()
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-nc" if skipped else "-c", block.text],
        cwd=checkout,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}\n{block.place} failed:\n{block.text}")
    if skipped:
        print(f"  SKIP {block.place}, but for its syntax: it needs {need}", flush=True)
    else:
        print(f"  {block.place} ran in {time.monotonic() - began:.0f} s", flush=True)


def page_run(page, checkout, variables):
    blocks = [block for block in blocks_of(page) if block.language != "text"]
    commands = [block for block in blocks if block.language == "sh"]
    for block in blocks:
        if block in commands:
            continue
        name = block.options.get("file")
        assert name and any(name in c.text for c in commands), f"nothing runs {block.place}"
        (checkout / name).write_text(block.text)
    for block in commands:
        commands_run(block, checkout, variables)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        checkout_copy(home / "checkout")
        variables = variables_for(home)
        for page in pages():
            page_run(page, home / "checkout", variables)
    print("The manual's examples work.")


if __name__ == "__main__":
    main()
