"""What the frameworks' benchmarks share: the model's shape, and four ranks on this machine."""

import argparse
import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

RANKS = 4
LAYERS, HIDDEN, EXPERTS, TOPK, EXPERT_HIDDEN = 4, 2048, 64, 8, 512
HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 8, 2, 128, 2048
#: Of a trainer, and each rank's batch. At ten times this rate, rounding alone makes runs part.
STEPS, SEQUENCES, SEQUENCE_TOKENS, LEARNING_RATE = 24, 4, 512, 5e-5
LOOPBACK = "127.0.0.1"
#: vLLM would otherwise look for this machine's address, and report its use.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "MASTER_ADDR": LOOPBACK,
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "FERRY_SOCKET_IFNAME"), "lo"),
}
Ranks = list[subprocess.Popen[bytes]]


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--per-node", type=int, choices=(1, 2), default=2, help="ranks of a node")
    parser.add_argument("--logs", type=Path, default=Path("build/results/logs"), help="a folder")
    return parser


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def loopback_bytes() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def _variables(rank: int, per_node: int, logs: Path) -> dict[str, str]:
    """ferry and NCCL see the same nodes, and each has one thread a rank on the sockets."""
    cores = sorted(os.sched_getaffinity(0))
    return OFFLINE | {
        "FERRY_PROVIDER": "tcp",
        "FERRY_GDR": "off",
        "FERRY_RANKS_PER_NODE": str(per_node),
        "FERRY_PROXY_CPUS": str(cores[-1 - rank % len(cores)]),
        "FERRY_PROFILE": str(logs / "profile"),
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_NTHREADS": "0",
        "NCCL_HOSTID": f"node{rank // per_node}",
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }


def _stop(ranks: Ranks) -> None:
    """Gently at first: MPS refuses new clients once one has been killed in a kernel."""
    family = [psutil.Process(rank.pid) for rank in ranks if rank.poll() is None]
    family += [child for each in family for child in each.children(recursive=True)]
    for rank in ranks:
        rank.terminate()
    for left in psutil.wait_procs(family, timeout=10)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            left.kill()


@contextlib.contextmanager
def started(command: Callable[[int], Sequence[str]], per_node: int, logs: Path) -> Iterator[Ranks]:
    """Runs each rank's command under ferry-run, with its output and profile under `logs`."""
    ranks: Ranks = []
    shutil.rmtree(logs / "profile", ignore_errors=True)
    logs.mkdir(parents=True, exist_ok=True)
    try:
        for rank in range(RANKS):
            with open(logs / f"{rank}.log", "wb") as log:
                process = subprocess.Popen(
                    ["ferry-run", *command(rank)],
                    env=os.environ | _variables(rank, per_node, logs),
                    stdout=log,
                    stderr=log,
                )
            ranks.append(process)
        yield ranks
    finally:
        _stop(ranks)


def failures_check(ranks: Ranks, logs: Path) -> None:
    for rank, process in enumerate(ranks):
        if process.poll():
            raise SystemExit(f"rank {rank} has failed: see {logs / f'{rank}.log'}")
