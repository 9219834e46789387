"""Usage: python -m ferry JOB [ARGUMENT]...

  run COMMAND   runs a command with ferry as its deep_ep and NCCL EP; also `ferry-run`
  selftest      proves a job's ranks and network, under torchrun or srun
  metrics       this machine's ranks for Prometheus, or a liveness probe; also `ferry-metrics`

Each takes --help.
"""

import sys

from ferry_tools import metrics, run

from . import selftest

JOBS = {"run": run.main, "selftest": selftest.main, "metrics": metrics.main}


def main() -> int:
    job, *arguments = sys.argv[1:] or [""]
    if job in JOBS:
        return JOBS[job](arguments)
    if job in ("-h", "--help"):
        print(__doc__, end="")
        return 0
    print(f"ferry: expected one of {', '.join(JOBS)}, and not {job!r}", file=sys.stderr)
    return 2


sys.exit(main())
