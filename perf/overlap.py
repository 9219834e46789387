"""Measures how much of a decode step's transfers a matrix multiply hides, through `deep_ep`.

    FERRY_RANKS_PER_NODE=1 torchrun --master-addr 127.0.0.1 --nproc-per-node 2 perf/overlap.py

A step is a dispatch and a combine, each in two halves. It is timed alone, with matrix multiplies
between the halves of each call, and those alone; on a GPU, in CUDA graphs. Results are checked, and
so is that no kernel stays between a call's halves. Prints one JSON line of the slowest rank's
medians. With STANDIN set, the link is emulated.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
from measuring import (
    EXPERTS,
    ON_GPU,
    TOPK,
    Work,
    from_fp8,
    graphed_us,
    hidden_size,
    nothing,
    positive,
    ranks_start,
    rows_compare,
    wait,
)

LATE_S = 0.3


class Layer:
    """Every expert returns its rows as they came, so a token comes back times its weights."""

    def __init__(self, buffer: deep_ep.Buffer, tokens: int, hidden: int) -> None:
        self.buffer = buffer
        self.x = torch.randn(tokens, hidden).bfloat16()
        self.weights, self.ids = torch.rand(tokens, EXPERTS).topk(TOPK)
        self.out = torch.empty_like(self.x)

    def dispatch(self) -> Work:
        self.rows, self.counts, self.handle, _, hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, len(self.x), EXPERTS, return_recv_hook=True
        )
        assert hook
        return hook

    def answer(self) -> None:
        values, scales = self.rows
        self.answers = torch.empty(values.shape, dtype=torch.bfloat16)
        for expert, n in enumerate(self.counts.tolist()):
            self.answers[expert, :n] = from_fp8(values[expert, :n], scales[expert, :n])

    def combine(self) -> Work:
        *_, hook = self.buffer.low_latency_combine(
            self.answers, self.ids, self.weights, self.handle, return_recv_hook=True, out=self.out
        )
        assert hook
        return hook

    def step(self, between: Work) -> None:
        for send in self.dispatch, self.combine:
            receive = send()
            between()
            receive()

    def check(self) -> None:
        """The last combine, and the last dispatch by a combine of its own rows."""
        want = self.x.float() * self.weights.sum(1, keepdim=True)
        self._compare(want)
        self.answer()
        self.combine()()
        self._compare(want)

    def _compare(self, want: Tensor) -> None:
        wait()
        self.buffer.core.check()
        rows_compare(self.out, want)
        self.out.zero_()


def halves_apart(layer: Layer, send: Callable[[], Work], late_s: float) -> bool:
    """Every stream drains between the halves: a kernel that stayed would fail at its deadline.

    The other ranks call late. Returns whether rank 0's had drained before they could have.
    """
    dist.barrier()
    began = time.perf_counter()
    dist.barrier()
    time.sleep(late_s if dist.get_rank() else 0)
    receive = send()
    wait()
    alone = time.perf_counter() - began < late_s
    dist.barrier()
    receive()
    wait()
    layer.buffer.core.check()
    return alone


def measure(buffer: deep_ep.Buffer, args: argparse.Namespace) -> dict[str, Any]:
    layer = Layer(buffer, args.tokens, args.hidden)
    weights = torch.randn(args.hidden, args.columns).bfloat16()
    product = layer.x @ weights
    halves_apart(layer, layer.dispatch, 0)
    layer.answer()
    halves_apart(layer, layer.combine, 0)
    layer.check()
    alone = {f.__name__: halves_apart(layer, f, LATE_S) for f in (layer.dispatch, layer.combine)}
    layer.check()

    def multiply(times: int) -> None:
        for _ in range(times):
            torch.mm(layer.x, weights, out=product)

    transfer = graphed_us(lambda: layer.step(nothing), args.repeats)
    layer.check()
    # Enough for the combine, which carries two thirds of the bytes.
    times = math.ceil(0.75 * transfer / (graphed_us(lambda: multiply(4), args.repeats) / 4))
    matmul = graphed_us(lambda: multiply(2 * times), args.repeats)
    both = graphed_us(lambda: layer.step(lambda: multiply(times)), args.repeats)
    layer.check()
    return {
        "multiplies_a_call": times,
        "transfer_us": round(transfer, 1),
        "matmul_us": round(matmul, 1),
        "both_us": round(both, 1),
        "hidden_share": round((transfer + matmul - both) / transfer, 3),
        "send_half_ends_before_peers_call": alone,
    }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", type=positive, default=128, help="of each rank (128)")
    parser.add_argument("--hidden", type=hidden_size, default=7168, help="a multiple of 128 (7168)")
    parser.add_argument(
        "--columns",
        type=positive,
        default=512,
        help="of the product; few, so that ranks on one GPU do not compete (512)",
    )
    parser.add_argument("--repeats", type=positive, default=20, help="timings of each case (20)")
    return parser.parse_args()


def buffer_open() -> deep_ep.Buffer:
    """Each rank leaves an SM to its paced NIC."""
    if ON_GPU and "STANDIN" in os.environ:
        sms = torch.cuda.get_device_properties().multi_processor_count // dist.get_world_size() - 1
        os.environ.setdefault("FERRY_SMS", str(sms))
    return deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True, explicitly_destroy=True)


def main() -> None:
    args = arguments()
    device = ranks_start()
    buffer = buffer_open()
    with torch.device(buffer.core.device):
        result = measure(buffer, args)
    stats = buffer.core.stats()
    case = {
        "device": device,
        "ranks": dist.get_world_size(),
        "nodes": buffer.core.nodes,
        "sms": stats.sms,
        "provider": stats.provider,
        "standin": os.environ.get("STANDIN"),
    }
    buffer.destroy()
    if not dist.get_rank():
        print(json.dumps(case | vars(args) | result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
