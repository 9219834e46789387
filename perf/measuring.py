"""What the Python benchmarks share: their ranks, their clocks and their check of a result."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

TOPK, EXPERTS, FP8_BLOCK = 8, 256, 128
GRAPH_STEPS = 10
ON_GPU = torch.cuda.is_available()
#: Not torch's default device: setting one slows every call on a tensor, and so an eager step.
DEVICE = "cuda" if ON_GPU else "cpu"
Work = Callable[[], object]


def ranks_start() -> str:
    """Under torchrun. Returns the name of this rank's device."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    if not ON_GPU:
        return "cpu"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.cuda.get_device_name()


def wait() -> None:
    """For the stream only: a paced NIC's kernel outlasts it."""
    if ON_GPU:
        torch.cuda.current_stream().synchronize()


def nothing() -> None:
    pass


def eager_us(step: Work, repeats: int) -> float:
    """The slowest rank's median. The first run is not timed, so that the ranks fall into step."""
    marks: list[Any] = []
    if ON_GPU:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    dist.barrier()
    for nth in range(repeats + 1):
        step()
        if ON_GPU:
            marks[nth].record()
        else:
            marks.append(time.perf_counter())
    wait()
    seconds = [a.elapsed_time(b) / 1e3 if ON_GPU else b - a for a, b in pairwise(marks)]
    slowest = torch.tensor(statistics.median(seconds) * 1e6, device="cpu")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def graphed_us(step: Work, repeats: int) -> float:
    """The same without Python's time, if there is a GPU."""
    if not ON_GPU:
        return eager_us(step, repeats)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(GRAPH_STEPS):
            step()
    return eager_us(graph.replay, repeats) / GRAPH_STEPS


def from_fp8(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(FP8_BLOCK, -1)


def rows_compare(got: Tensor, want: Tensor) -> None:
    """Allows for FP8's rounding."""
    error = float(((got.float() - want).norm(dim=1) / want.norm(dim=1)).max())
    if not error < 0.05:
        raise SystemExit(f"wrong result: the worst token is off by {error:.3f}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def hidden_size(text: str) -> int:
    if positive(text) % FP8_BLOCK:
        raise argparse.ArgumentTypeError(f"expected a multiple of {FP8_BLOCK}")
    return int(text)
