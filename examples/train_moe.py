"""Trains a small mixture-of-experts language model on the text of Python's own manual.

    FERRY_RANKS_PER_NODE=2 torchrun --standalone --nproc-per-node 4 train_moe.py
    torchrun --standalone --nproc-per-node 4 train_moe.py --dispatcher allgather

Each rank has its own batch and its share of the experts. It uses the GPUs if there are any.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import ferry

Experts = Callable[[Tensor, list[int]], Tensor]
Dispatcher = Callable[[Tensor, Tensor, Tensor, int, Experts], Tensor]


def ferry_dispatcher(group: ferry.Group, fp8: bool) -> Dispatcher:
    def run(x: Tensor, ids: Tensor, weights: Tensor, experts: int, answer: Experts) -> Tensor:
        received = ferry.dispatch(group, x, ids, weights, experts=experts, fp8=fp8, dequantise=fp8)
        answers = answer(received.x, received.expert_rows.tolist())
        return ferry.combine(answers, received, weighted=True, fp8=fp8)

    return run


def gather(x: Tensor) -> Tensor:
    everyone = x.new_empty(dist.get_world_size() * len(x), x.shape[1])
    dist.all_gather_into_tensor(everyone, x.contiguous())
    return everyone


def scatter(x: Tensor) -> Tensor:
    mine = x.new_empty(len(x) // dist.get_world_size(), x.shape[1])
    dist.reduce_scatter_tensor(mine, x.contiguous())
    return mine


class Exchange(torch.autograd.Function):
    """All-gather and reduce-scatter are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, outwards: bool) -> Tensor:
        ctx.outwards = outwards
        return gather(x) if outwards else scatter(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return scatter(grad) if ctx.outwards else gather(grad), None


exchange: Callable[[Tensor, bool], Tensor] = Exchange.apply


def allgather_dispatcher(
    x: Tensor, ids: Tensor, weights: Tensor, experts: int, answer: Experts
) -> Tensor:
    """Every rank gets every token, and picks those of its own experts."""
    local = experts // dist.get_world_size()
    x, weights = exchange(x, True), exchange(weights, True)
    ids = gather(ids).flatten() - dist.get_rank() * local
    slots = ((ids >= 0) & (ids < local)).nonzero().flatten()
    slots = slots[ids[slots].argsort(stable=True)]
    tokens = slots // weights.shape[1]
    rows = answer(x[tokens], ids[slots].bincount(minlength=local).tolist())
    sums = torch.zeros_like(x, dtype=torch.float32)
    sums = sums.index_add(0, tokens, rows * weights.flatten()[slots, None])
    return exchange(sums.bfloat16(), False)


class MoE(nn.Module):
    def __init__(self, args: argparse.Namespace, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.args, self.dispatcher = args, dispatcher
        self.router = nn.Linear(args.hidden, args.experts, bias=False)
        # Every rank draws all the experts, so that the model is the same on any number of ranks.
        up, down = torch.randn(2, args.experts, args.hidden, args.hidden) / args.hidden**0.5
        self.expert_up = nn.Parameter(up.chunk(dist.get_world_size())[dist.get_rank()].clone())
        self.expert_down = nn.Parameter(down.chunk(dist.get_world_size())[dist.get_rank()].clone())

    def answer(self, rows: Tensor, counts: list[int]) -> Tensor:
        each = zip(
            rows.split(counts), self.expert_up.bfloat16(), self.expert_down.bfloat16(), strict=True
        )
        return torch.cat([F.gelu(x @ up) @ down for x, up, down in each])

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, ids = self.router(tokens).softmax(1).topk(self.args.topk)
        return self.dispatcher(
            tokens.bfloat16(), ids, weights, self.args.experts, self.answer
        ).view_as(x)


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.qkv = nn.Linear(args.hidden, 3 * args.hidden)
        self.mix = nn.Linear(args.hidden, args.hidden)
        self.moe = MoE(args, dispatcher)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(F.rms_norm(x, x.shape[2:])).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        )
        x = x + self.mix(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return torch.add(x, self.moe(F.rms_norm(x, x.shape[2:])))


class Model(nn.Module):
    """It reads bytes, and predicts the next."""

    def __init__(self, args: argparse.Namespace, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, args.hidden)
        self.place = nn.Parameter(torch.randn(args.context, args.hidden))
        self.blocks = nn.Sequential(*(Block(args, dispatcher) for _ in range(args.layers)))
        self.head = nn.Linear(args.hidden, 256)

    def forward(self, text: Tensor) -> Tensor:
        x = self.blocks(self.embed(text[:, :-1]) + self.place)
        return F.cross_entropy(
            self.head(F.rms_norm(x, x.shape[2:])).flatten(0, 1), text[:, 1:].flatten()
        )


def train(args: argparse.Namespace, text: Tensor, dispatcher: Dispatcher) -> None:
    torch.manual_seed(args.seed)
    model = Model(args, dispatcher).to(text.device)
    shared = [p for name, p in model.named_parameters() if "expert_" not in name]
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
    torch.manual_seed(args.seed + 1 + dist.get_rank())
    losses, seconds = [], []
    for step in range(args.steps):
        began = time.perf_counter()
        starts = torch.randint(len(text) - args.context, (args.batch, 1))
        loss = model(text[starts + torch.arange(args.context + 1)].long()) / dist.get_world_size()
        loss.backward()
        # An expert's gradient has come from every rank already.
        grads = [p.grad for p in shared if p.grad is not None]
        summed = torch.cat([loss.detach().view(1), *(grad.flatten() for grad in grads)])
        dist.all_reduce(summed)
        for grad, total in zip(grads, summed[1:].split([g.numel() for g in grads]), strict=True):
            grad.copy_(total.view_as(grad))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(summed[0].item())
        seconds.append(time.perf_counter() - began)
        if dist.get_rank() == 0 and not args.json and (step % 20 == 0 or step + 1 == args.steps):
            print(f"step {step:4}  loss {losses[-1]:.4f}", flush=True)
    step_ms = round(1e3 * statistics.median(seconds), 2)
    if dist.get_rank() == 0:
        result = {"dispatcher": args.dispatcher, "step_ms": step_ms, "losses": losses}
        print(json.dumps(result) if args.json else f"{args.dispatcher}: {step_ms} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--dispatcher", choices=["ferry", "allgather"], default="ferry")
    parser.add_argument("--fp8", action="store_true", help="ferry sends FP8 both ways, forwards")
    parser.add_argument("--text", type=Path, help="a file to learn instead")
    parser.add_argument("--json", action="store_true", help="print every loss, as one line")
    sizes = dict(steps=200, batch=16, context=128, hidden=256, layers=2, experts=16, topk=2, seed=1)
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--rate", type=float, default=1e-3, help="the learning rate")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if args.fp8 and args.dispatcher != "ferry":
        parser.error("--fp8 needs --dispatcher ferry")
    if min(getattr(args, name) for name in sizes) < 1 or args.topk > args.experts:
        parser.error("sizes must be positive, and --topk at most --experts")
    if args.experts % int(os.environ["WORLD_SIZE"]) or args.hidden % 32:
        parser.error("--experts must be a multiple of the ranks, and --hidden of 32")
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as problem:
        parser.error(f"--text: {problem}")
    if len(text) <= args.context:
        parser.error(f"--text has {len(text)} bytes, which is no more than --context")

    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    if 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL refuses ranks of one host that share a GPU.
        os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
    dist.init_process_group("nccl" if gpus else "gloo")
    corpus = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    if args.dispatcher == "ferry":
        with ferry.Group() as group:
            train(args, corpus, ferry_dispatcher(group, args.fp8))
    else:
        train(args, corpus, allgather_dispatcher)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
