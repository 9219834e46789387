"""Times a whole trainer on four ranks of one GPU, with each dispatcher that is named.

    python3 perf/frameworks/train.py torchtitan alltoall hybridep hybridep_in_graphs
    python3 perf/frameworks/train.py megatron alltoall allgather hybridep deepep

The first is the reference. Its loss must fall, and the others' losses and gradients' norms must
follow it at every step. Prints a JSON line for each, with the median of the later steps.
"""

import json
import re
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import job

HERE = Path(__file__).resolve().parent
DISPATCHERS = {
    "torchtitan": ("alltoall", "deepep", "hybridep", "hybridep_in_graphs"),
    "megatron": ("alltoall", "allgather", "deepep", "deepepv2", "hybridep", "ncclep"),
}
STEP_LINE = re.compile(r"step: +\d+ .*?loss: +(\S+) +grad_norm: +(\S+)")
#: They compile kernels and capture graphs.
UNTIMED_STEPS = 5
LOSS_ERROR, NORM_ERROR, LIMIT_S = 0.01, 0.02, 600


class Step(NamedTuple):
    loss: float
    norm: float
    ended_s: float
    wire_bytes: int  # by its end


def command(trainer: str, dispatcher: str, port: int, rank: int) -> list[str]:
    """As on four machines with a GPU each."""
    line = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={job.RANKS}"]
    line += [f"--node-rank={rank}", f"--master-addr={job.LOOPBACK}", f"--master-port={port}"]
    if trainer == "megatron":
        return [*line, str(HERE / "megatron_gpt.py"), dispatcher]
    return [*line, str(HERE / "titan_qwen.py"), "--module=titan_qwen", f"--config={dispatcher}"]


def steps_run(trainer: str, dispatcher: str, per_node: int, logs: Path) -> list[Step]:
    """Follows the first rank's log as it grows."""
    steps: list[Step] = []
    line, deadline = "", time.perf_counter() + LIMIT_S
    commands = partial(command, trainer, dispatcher, job.free_port())
    with job.started(commands, per_node, logs) as ranks, open(logs / "0.log") as log:
        while len(steps) < job.STEPS or any(rank.poll() is None for rank in ranks):
            line += log.readline()
            if not line.endswith("\n"):
                job.failures_check(ranks, logs)
                if time.perf_counter() > deadline:
                    raise SystemExit(f"the trainer has not ended in {LIMIT_S} s: see {logs}")
                time.sleep(0.002)
                continue
            if found := STEP_LINE.search(line):
                loss, norm = map(float, found.groups())
                steps.append(Step(loss, norm, time.perf_counter(), job.loopback_bytes()))
            line = ""
        job.failures_check(ranks, logs)
    return steps


def figures_of(steps: list[Step], reference: list[Step]) -> dict[str, object]:
    pairs, timed = list(zip(steps, reference, strict=True)), list(pairwise(steps[UNTIMED_STEPS:]))
    loss_errors = [abs(a.loss / b.loss - 1) for a, b in pairs]
    norm_errors = [abs(a.norm / b.norm - 1) for a, b in pairs]
    learns = steps[-1].loss < (1 - 5 * LOSS_ERROR) * steps[0].loss
    follows = all(e < LOSS_ERROR for e in loss_errors) and all(e < NORM_ERROR for e in norm_errors)
    return {
        "correct": learns and follows,
        "step_ms": round(statistics.median(b.ended_s - a.ended_s for a, b in timed) * 1e3),
        "wire_bytes": round(statistics.median(b.wire_bytes - a.wire_bytes for a, b in timed)),
        "losses": [steps[0].loss, steps[-1].loss],
        "loss_error": round(max(loss_errors), 5),
        "norm_error": round(max(norm_errors), 5),
    }


def main() -> None:
    parser = job.parser_of(__doc__)
    trainers = parser.add_subparsers(dest="trainer", required=True)
    for trainer, names in DISPATCHERS.items():
        trainers.add_parser(trainer).add_argument("dispatchers", nargs="+", choices=names)
    args = parser.parse_args()
    reference: list[Step] = []
    wrong: list[str] = []
    for dispatcher in args.dispatchers:
        logs = args.logs / f"{args.trainer}-{dispatcher}-{args.per_node}"
        steps = steps_run(args.trainer, dispatcher, args.per_node, logs)
        reference = reference or steps
        case = {"framework": args.trainer, "dispatcher": dispatcher, "per_node": args.per_node}
        figures = figures_of(steps, reference)
        print(json.dumps(case | figures), flush=True)
        wrong += [] if figures["correct"] else [dispatcher]
    if wrong:
        raise SystemExit(f"wrong result with {', '.join(wrong)}")


if __name__ == "__main__":
    main()
