"""The programs that the wheel carries. A package of its own, so that they need no torch."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
#: For NCCL_PROFILER_PLUGIN.
PLUGIN = _HERE / "libnccl-profiler-ferry.so"
#: Has `lib` and `include`, as NCCL_EP_HOME must.
HOME = _HERE.parent / "ferry"
#: The modules that stand in for other libraries'.
DROP_INS = HOME / "drop-ins"


class Refusal(Exception):
    """Ends a program with these words, and no traceback."""


def ferry_info() -> None:
    os.execv(_HERE / "ferry_info", ["ferry_info", *sys.argv[1:]])


def info_of(option: str) -> Any:
    """What ferry_info says: the wheel's, or for a checkout the one on the path."""
    bundled = _HERE / "ferry_info"
    command = [bundled if bundled.exists() else "ferry_info", "--json", option]
    try:
        done = subprocess.run(command, capture_output=True)
    except OSError as problem:
        raise Refusal(f"cannot run ferry_info: {problem.strerror}") from None
    if done.returncode:
        raise Refusal(done.stderr.decode(errors="replace").strip())
    return json.loads(done.stdout)
