"""Turns a torch.distributed group or an mpi4py communicator into an all-gather for create."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Peers:
    rank: int
    ranks: int
    gather: Callable[[bytes], bytes]


def peers_of(communicator: Any, device: torch.device) -> Peers:
    if hasattr(communicator, "Get_rank"):
        return Peers(
            communicator.Get_rank(),
            communicator.Get_size(),
            lambda mine: b"".join(communicator.allgather(mine)),
        )
    if communicator is None and not dist.is_initialized():
        raise ValueError("group is None, and torch.distributed has not been initialised")
    group = dist.group.WORLD if communicator is None else communicator
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is {group!r}: expected a torch.distributed group that this rank is in, "
            "or an mpi4py communicator"
        )
    on_cpu = "cpu:" in dist.get_backend_config(group)
    if not on_cpu and device.type == "cpu":
        raise ValueError("group has no CPU backend, which CPU ranks need: use gloo")

    def gather(mine: bytes) -> bytes:
        part = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to("cpu" if on_cpu else device)
        parts = part.new_empty(group.size(), len(mine))
        dist.all_gather(list(parts), part, group=group)
        everyone = bytearray(parts.numel())
        torch.frombuffer(everyone, dtype=torch.uint8).copy_(parts.flatten())
        return bytes(everyone)

    return Peers(group.rank(), group.size(), gather)


def ranks_of(communicator: Any) -> int:
    size = getattr(communicator, "Get_size", None)
    return int(size() if size else dist.get_world_size(communicator))
