"""Starts the programs that the wheel carries. A package of its own, so that they need no torch."""

import os
import sys
from pathlib import Path

#: For NCCL_PROFILER_PLUGIN.
PLUGIN = Path(__file__).with_name("libnccl-profiler-ferry.so")


def ferry_info() -> None:
    os.execv(Path(__file__).with_name("ferry_info"), ["ferry_info", *sys.argv[1:]])
