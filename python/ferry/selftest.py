"""Proves ferry as a training job meets it: a rank on each GPU, with NCCL started first.

Start it with your job's own torchrun or srun line. Each line is PASS, SKIP or FAIL. The exit status
is 0 if all is well, 1 if something fails, and 2 for bad input. To find the cause of a failure in
the network, use `ferry_info --selftest`.
"""

import argparse
import datetime
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._launchers import Place, place_of
from .calls import combine, dispatch
from .group import Group

HIDDEN, LOCAL_EXPERTS, TOPK = 2048, 8, 8
DECODE_TOKENS, PREFILL_TOKENS = 32, 1024


class Skip(Exception):
    """Why a line does not apply."""


def _gathered(own: Any) -> list[Any]:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones


def _expect(name: str, got: Tensor | None, want: Tensor) -> None:
    if got is None or not torch.equal(got.float(), want):
        raise RuntimeError(f"wrong {name}")


class Layer:
    """Expert e multiplies its rows by e % 3 + 1. Small whole numbers make every sum exact."""

    def __init__(self, group: Group, tokens: int) -> None:
        self._group, self._experts = group, group.ranks * LOCAL_EXPERTS
        self.x = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device=group.device)
        self._ids = self.x.new_empty(tokens, TOPK, dtype=torch.int64)
        self._weights = self.x.new_empty(tokens, TOPK, dtype=torch.float32)
        self.renew()

    def renew(self) -> None:
        self.x.random_(-3, 4)
        self._weights.random_(1, 3)
        self._ids.copy_(torch.rand(len(self.x), self._experts).topk(TOPK).indices)

    def run(self, max_tokens: int = 0) -> Tensor:
        sent = self.x, self._ids, self._weights
        got = dispatch(self._group, *sent, experts=self._experts, max_tokens=max_tokens)
        gains = (got.ids + self._group.rank * LOCAL_EXPERTS) % 3 + 1
        return combine(got.x * gains[:, None], got, weighted=True)

    def factors(self) -> Tensor:
        return ((self._ids % 3 + 1) * self._weights).sum(1, keepdim=True)

    def check(self, y: Tensor) -> None:
        if y.is_cuda:
            torch.cuda.synchronize()
        self._group.check()
        _expect("sums", y.detach(), self.x.detach() * self.factors())


class Lines:
    """Each method is a line, and returns its words."""

    ORDER = "launch", "nccl", "group", "network", "decode", "prefill", "graph"
    _group: Group

    def __init__(self, place: Place, device: torch.device, deadline: datetime.timedelta) -> None:
        self._place, self._device, self._deadline = place, device, deadline

    def launch(self) -> str:
        machines = len(set(_gathered(socket.gethostname())))
        if self._place.ranks == 1:
            raise Skip("this is the only process: use torchrun or srun")
        return f"{self._place.ranks} ranks on {machines} machine(s), by {self._place.launcher}"

    def nccl(self) -> str:
        on_gpu, ranks = self._device.type == "cuda", self._place.ranks
        gpus = _gathered(str(torch.cuda.get_device_properties(self._device).uuid) if on_gpu else "")
        if not all(gpus) or len(set(gpus)) < ranks:
            raise Skip("it needs a GPU for each rank")
        ones = torch.ones(1 << 20, device=self._device)
        dist.all_reduce(ones, group=dist.new_group(backend="nccl", timeout=self._deadline))
        _expect("all-reduce", ones, torch.full_like(ones, ranks))
        return "an all-reduce is exact"

    def group(self) -> str:
        timeout_ms = 0 if os.environ.get("FERRY_TIMEOUT_MS") else self._deadline.seconds * 250
        self._group = Group(None, self._device, timeout_ms=timeout_ms)
        return f"{self._group.nodes} node(s), on {self._device.type}"

    def network(self) -> str:
        if self._group.nodes == 1:
            raise Skip("one node uses none, so no line says anything about it")
        self._group.barrier()
        s = self._group.stats()
        memory = "GPUDirect" if s.gpudirect else "host memory"
        return f"{s.provider} on {', '.join(s.nics)}, with {memory} and signals by {s.signal}"

    def decode(self) -> str:
        layer = Layer(self._group, DECODE_TOKENS - self._place.rank % 4)
        with torch.no_grad():
            layer.check(layer.run(DECODE_TOKENS))
        return f"{DECODE_TOKENS} tokens are exact"

    def prefill(self) -> str:
        layer = Layer(self._group, PREFILL_TOKENS - self._place.rank % 4)
        layer.x.requires_grad_()
        y = layer.run()
        y.backward(layer.x.detach())
        layer.check(y)
        _expect("gradient", layer.x.grad, layer.x.detach() * layer.factors())
        return f"{PREFILL_TOKENS} tokens and their gradient are exact"

    def graph(self) -> str:
        if self._device.type == "cpu":
            raise Skip("it needs a GPU")
        layer, graph = Layer(self._group, DECODE_TOKENS), torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            y = layer.run(DECODE_TOKENS)
        for _ in range(3):
            layer.renew()
            graph.replay()
            layer.check(y)
        return "replays with new tokens are exact"


def _verdict(lines: Lines, name: str) -> tuple[str, str]:
    """Of all ranks: the first that fails, or else rank 0's."""
    try:
        own = "PASS", getattr(lines, name)()
    except Skip as reason:
        own = "SKIP", str(reason)
    except (RuntimeError, ValueError) as problem:
        own = "FAIL", f"rank {dist.get_rank()} on {socket.gethostname()}: {problem}"
    everyones: list[tuple[str, str]] = _gathered(own)
    return next((each for each in everyones if each[0] == "FAIL"), everyones[0])


def _job_test(place: Place, on_cpu: bool, deadline: datetime.timedelta) -> bool:
    device = torch.device("cpu")
    if not on_cpu and torch.cuda.is_available():
        device = torch.device("cuda", place.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    os.environ |= {"MASTER_ADDR": place.host, "MASTER_PORT": str(place.port)}
    store = torch._C._distributed_c10d.HashStore() if place.ranks == 1 else None
    dist.init_process_group("gloo", None, deadline, place.ranks, place.rank, store)
    torch.manual_seed(place.rank)
    lines, word = Lines(place, device, deadline), ""
    for name in Lines.ORDER:
        word, text = _verdict(lines, name)
        if place.rank == 0:
            print(f"{word}  {name}: {text}", flush=True)
        if word == "FAIL":
            break
    dist.barrier()
    dist.destroy_process_group()
    return word != "FAIL"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m ferry selftest", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="test CPU ranks, even with a GPU")
    parser.add_argument("--seconds", type=int, default=120, help="to wait for a process (120)")
    options = parser.parse_args(arguments)
    if not 1 <= options.seconds <= 3600:
        parser.error(f"--seconds is {options.seconds}: the limits are 1 and 3600")
    try:
        place = place_of(os.environ)
    except ValueError as problem:
        parser.error(str(problem))
    try:
        return int(not _job_test(place, options.cpu, datetime.timedelta(seconds=options.seconds)))
    except RuntimeError as problem:
        print(f"FAIL  rank {place.rank} has no word from the others: {problem}", file=sys.stderr)
        return 1
