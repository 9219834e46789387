"""Runs other programs."""

import os
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


def run(*command, status=0, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def tool(name):
    """As its script would start it, with no torch."""
    return sys.executable, "-c", f"import sys, ferry_tools.{name} as m; sys.exit(m.main())"
