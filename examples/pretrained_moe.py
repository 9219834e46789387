"""Spreads a pretrained model's experts over the ranks, and gives its perplexity in each format.

    FERRY_RANKS_PER_NODE=1 torchrun --standalone --nproc-per-node 4 pretrained_moe.py

It needs transformers 5. Each rank reads its own part of the text, on a GPU if there is any.
"published" is the model as it comes, and the others name how rows go out and how sums come back.
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferry

CASES = ["published", "bf16/bf16", "fp8/bf16", "bf16/fp8", "fp8/fp8", "mxfp8/fp8", "nvfp4/fp8"]


def global_scale_of(x: Tensor) -> Tensor:
    """Puts the largest value of any rank at NVFP4's largest code and scale."""
    largest = x.abs().max().float().cpu()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return (6 * 448 / largest).to(x.device)


class SpreadExperts(nn.Module):
    """Takes the place of a layer's experts, and keeps only this rank's."""

    #: How rows go out, and how sums come back.
    formats = "bf16", "bf16"

    def __init__(self, group: ferry.Group, whole: Any) -> None:
        super().__init__()
        self.group, self.experts, self.activate = group, whole.num_experts, whole.act_fn
        self.gate_up = whole.gate_up_proj.tensor_split(group.ranks)[group.rank].clone()
        self.down = whole.down_proj.tensor_split(group.ranks)[group.rank].clone()

    def answer(self, rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = F.linear(rows, gate_up).chunk(2, 1)
        return F.linear(self.activate(gate) * up, down)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out, back = self.formats
        received = ferry.dispatch(
            self.group,
            x,
            ids,
            weights,
            experts=self.experts,
            quantise=None if out == "bf16" else out,
            global_scale=global_scale_of(x) if out == "nvfp4" else None,
            dequantise=out != "bf16",
        )
        rows = received.x.split(received.expert_rows.tolist())
        answers = torch.cat(list(map(self.answer, rows, self.gate_up, self.down)))
        return ferry.combine(answers, received, weighted=True, fp8=back == "fp8")


def spread(model: nn.Module, group: ferry.Group) -> None:
    for module in list(model.modules()):
        if isinstance(getattr(module, "experts", None), nn.Module):
            module.experts = SpreadExperts(group, module.experts)


def losses_of(model: nn.Module, passages: Tensor) -> Tensor:
    """Of every passage of every rank."""
    own = []
    for passage in passages[dist.get_rank() :: dist.get_world_size()]:
        logits = model(passage[None], use_cache=False).logits[0]
        own.append(F.cross_entropy(logits[:-1].float(), passage[1:]).item())
    losses = torch.empty(len(passages))
    dist.all_gather_into_tensor(losses, torch.tensor(own))
    return losses


def report(case: str, losses: Tensor, published: Tensor) -> None:
    changes = losses - published
    error = changes.std() / math.sqrt(len(changes))
    if dist.get_rank() == 0:
        line = f"{losses.mean().exp():.3f}  {changes.mean().expm1():+.2%} ± {error:.2%}"
        print(f"{case:10} {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, help="UTF-8; default: Python's language reference")
    parser.add_argument("--context", type=int, default=1024, help="tokens of a passage (1024)")
    parser.add_argument("--passages", type=int, default=13, help="of each rank (13)")
    parser.add_argument("--cases", nargs="+", choices=CASES[1:], default=CASES[1:])
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if args.context < 2 or args.passages < 1:
        parser.error("--context must be at least 2, and --passages at least 1")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as problem:
        parser.error(f"--text: {problem}")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    needed = args.context * args.passages * int(os.environ["WORLD_SIZE"])
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens)} tokens, but these passages need {needed}")

    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("gloo")
    with ferry.Group() as group, torch.no_grad():
        model: nn.Module = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        passages = tokens[:needed].view(-1, args.context).to(group.device)
        published = losses_of(model.to(group.device), passages)
        report("published", published, published)
        spread(model, group)
        for case in args.cases:
            SpreadExperts.formats = case.split("/")
            report(case, losses_of(model, passages), published)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
