"""What a loss and a join cost a loop of graph replays: python perf/churn.py [--loss kill|leave]

Four ranks in nodes of two lose rank 1, take in its replacement, and grow to six. Each captures one
graph, and checks every step's sums. On the CPU a step is plain calls. Do not kill under MPS.
"""

import argparse
import json
import os
import secrets
import signal
import statistics
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch._C._distributed_c10d import TCPStore

import ferry

FOUNDERS, CAPACITY, LOCAL, TOPK, VICTIM = 4, 6, 4, 4, 1
#: Steps of a stage before and after its event.
CALM = 20
DEADLINE_MS = 60000


class Loop:
    """Expert e multiplies its rows by 1 + e % 4, so that whole numbers stay exact."""

    def __init__(self, group: ferry.Group, tokens: int, hidden: int) -> None:
        self.group, device = group, group.device
        self.x = torch.zeros(tokens, hidden, dtype=torch.bfloat16, device=device)
        self.ids = torch.zeros(tokens, TOPK, dtype=torch.int64, device=device)
        self.lost = torch.zeros(tokens, dtype=torch.int32, device=device)
        self.y = torch.zeros_like(self.x)
        #: When each step has ended.
        self.ends: list[float] = []
        self.replay: Callable[[], None] = self.layer_run
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.layer_run()
            self.replay = graph.replay
        # torch loads a kernel at its first use, which must not count as a pause.
        self.inputs_draw()
        self.wanted()

    def layer_run(self) -> None:
        experts, tokens = CAPACITY * LOCAL, len(self.x)
        got = ferry.dispatch(self.group, self.x, self.ids, experts=experts, max_tokens=tokens)
        self.y.copy_(ferry.combine(got.x * (1 + got.ids[:, None]), got, out_lost=self.lost))

    def inputs_draw(self) -> None:
        self.x.random_(-7, 8)
        scores = torch.rand(len(self.x), CAPACITY * LOCAL, device=self.x.device)
        self.ids.copy_(scores.topk(TOPK).indices)

    def wanted(self) -> tuple[bool, set[int]]:
        """Whether each sum has just the answers that it says, and whose are missing."""
        lacks = (self.lost[:, None] >> torch.arange(TOPK, device=self.x.device) & 1).bool()
        gains = torch.where(lacks, 0, 1 + self.ids % LOCAL).sum(1, keepdim=True)
        return torch.equal(self.y, self.x * gains), set((self.ids[lacks] // LOCAL).tolist())

    def step(self) -> set[int]:
        """Returns the ranks that are masked."""
        lost_calls = self.group.stats().lost_calls
        self.inputs_draw()
        self.replay()
        is_right, missing = self.wanted()
        masked = set(self.group.masked().nonzero().flatten().tolist())
        self.group.check()
        if not is_right or (missing - masked and self.group.stats().lost_calls == lost_calls):
            raise AssertionError(f"rank {self.group.rank}: step {len(self.ends)} is wrong")
        self.ends.append(time.monotonic())
        return masked


def gaps_ms(ends: list[float]) -> list[float]:
    return [1000 * (later - earlier) for earlier, later in pairwise(ends)]


def loss_live(loop: Loop, store: Any, kills: bool) -> dict[str, float] | None:
    """None for the victim, whose kill comes in the middle of a step."""
    for _ in range(CALM):
        loop.step()
    usual_ms = statistics.median(gaps_ms(loop.ends))
    if loop.group.rank == VICTIM:
        if kills:
            threading.Thread(target=lambda: [loop.step() for _ in range(CALM)]).start()
            time.sleep(2.5 * usual_ms / 1000)
        store.set("loss", str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL) if kills else loop.group.destroy()
        return None
    masks = [VICTIM in loop.step() for _ in range(2 * CALM)]
    masked_at = loop.ends[CALM + masks.index(True)]
    return {"step_ms": usual_ms, "masked_after_ms": 1000 * (masked_at - float(store.get("loss")))}


def join_live(loop: Loop, store: Any, name: str, newcomers: list[int], ranks: int) -> float:
    """The longest step from the admission's start until after the clear. Rank 0 picks that step."""
    first = len(loop.ends)
    loop.ends.append(time.monotonic())

    def admit() -> None:
        loop.group.admit(store, newcomers)
        store.add(f"{name}/ready", 1)

    admission = threading.Thread(target=admit)
    admission.start()
    store.set(f"{name}/start", "")
    step, last = 0, -1
    while step != last:
        loop.step()
        step += 1
        if last < 0 and not loop.group.rank and store.add(f"{name}/ready", 0) == ranks:
            store.set(f"{name}/last", str(step + 2))
        if last < 0 and store.check([f"{name}/last"]):
            last = int(store.get(f"{name}/last"))
    admission.join()
    loop.group.clear_masks()
    steps_finish(loop, ranks)
    return max(gaps_ms(loop.ends[first:]))


def steps_finish(loop: Loop, ranks: int) -> None:
    for _ in range(CALM):
        if (masked := loop.step()) != set(range(ranks, CAPACITY)):
            raise AssertionError(f"rank {loop.group.rank} has masked {masked} after a join")


@torch.no_grad()
def process_live(index: int, port: int, secret: str, args: argparse.Namespace) -> None:
    """The last process is the victim's replacement."""
    torch.set_num_threads(1)
    rank, store = index if index < CAPACITY else VICTIM, TCPStore("127.0.0.1", port)
    torch.zeros(1, device=args.device)
    stages = [("replace", [VICTIM], FOUNDERS), ("grow", [4, 5], CAPACITY)]
    figures: dict[str, float] | None = {}
    if index < FOUNDERS:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=FOUNDERS)
        group = ferry.Group(
            device=args.device,
            ranks_per_node=2,
            timeout_ms=DEADLINE_MS,
            max_tokens=args.tokens,
            hidden=args.hidden,
            masks=True,
            capacity=CAPACITY,
            secret=secret,
        )
        loop = Loop(group, args.tokens, args.hidden)
        store.wait([f"idle/{each}" for each in range(FOUNDERS, CAPACITY + 1)])
        figures = loss_live(loop, store, args.loss == "kill")
    else:
        own = 0 if index == CAPACITY else 1
        (name, _, ranks), stages = stages[own], stages[own + 1 :]
        store.set(f"idle/{index}", "")
        store.wait([f"{name}/start"])
        group = ferry.Group.join(store, rank, secret, args.device, timeout_ms=DEADLINE_MS)
        loop = Loop(group, args.tokens, args.hidden)
        store.add(f"{name}/ready", 1)
        steps_finish(loop, ranks)
    if figures is None:
        return
    for name, newcomers, ranks in stages:
        figures[f"{name}_longest_step_ms"] = join_live(loop, store, name, newcomers, ranks)
    store.set(f"figures/{rank}", json.dumps(figures | {"lost_calls": group.stats().lost_calls}))
    group.destroy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", choices=["kill", "leave"], default="leave")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=7168)
    args, store = parser.parse_args(), TCPStore("127.0.0.1", 0, is_master=True)
    context, given = torch.multiprocessing.get_context("spawn"), (secrets.token_hex(16), args)
    processes = [
        context.Process(target=process_live, args=(index, store.port, *given))
        for index in range(CAPACITY + 1)
    ]
    for process in processes:
        process.start()
    for index, process in enumerate(processes):
        process.join()
        if process.exitcode and (index, process.exitcode) != (VICTIM, -signal.SIGKILL):
            raise SystemExit(f"churn.py: process {index} has failed")
    ranks = [json.loads(store.get(f"figures/{rank}")) for rank in range(CAPACITY)]
    worst = {name: round(max(each.get(name, 0) for each in ranks), 1) for name in ranks[0]}
    print(json.dumps({"loss": args.loss, "correct": True, **worst}))


if __name__ == "__main__":
    main()
