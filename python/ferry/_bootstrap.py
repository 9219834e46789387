"""Turns a torch.distributed group or an mpi4py communicator into an all-gather for create."""

import errno
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._library import Error

#: The longest that a refusal's words may be.
_WORDS_BYTES = 256


@dataclass(frozen=True)
class Peers:
    rank: int
    ranks: int
    gather: Callable[[bytes], bytes]


def _group_of_mesh(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim != 1:
        raise ValueError(
            f"group is a DeviceMesh of {mesh.ndim} dimensions, {mesh.mesh_dim_names or 'unnamed'}: "
            "give the one that the experts are spread over, as mesh[name]"
        )
    return mesh.get_group()


def peers_of(communicator: Any, device: torch.device) -> Peers:
    if isinstance(communicator, Peers):
        return communicator
    if hasattr(communicator, "Get_rank"):
        return Peers(
            communicator.Get_rank(),
            communicator.Get_size(),
            lambda mine: b"".join(communicator.allgather(mine)),
        )
    if communicator is None and not dist.is_initialized():
        raise ValueError("group is None, and torch.distributed has not been initialised")
    group = dist.group.WORLD if communicator is None else communicator
    if isinstance(group, DeviceMesh):
        group = _group_of_mesh(group)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is {group!r}: expected a torch.distributed group that this rank is in, "
            "a DeviceMesh or an mpi4py communicator"
        )
    # torch's own tables do not list a group that was built by hand.
    on_cpu = any(kind.type == "cpu" for kind in group._device_types)
    if not on_cpu and device.type == "cpu":
        raise ValueError("group has no CPU backend, which CPU ranks need: use gloo")

    def gather(mine: bytes) -> bytes:
        part = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to("cpu" if on_cpu else device)
        parts = part.new_empty(group.size(), len(mine))
        work = dist.all_gather(list(parts), part, group=group, async_op=True)
        # Signals' handlers cannot run inside wait().
        while not work.is_completed():
            time.sleep(0.0005)
        work.wait()
        everyone = bytearray(parts.numel())
        torch.frombuffer(everyone, dtype=torch.uint8).copy_(parts.flatten())
        return bytes(everyone)

    return Peers(group.rank(), group.size(), gather)


def job_rank() -> int | None:
    """If this is None, the library asks the launcher's variables."""
    return dist.get_rank() if dist.is_initialized() else None


def refusals_hear(peers: Peers) -> None:
    """A group's first all-gather. Raises if any rank has come to it by `refusal_shared`."""
    heard = peers.gather(bytes(_WORDS_BYTES))
    for rank in range(peers.ranks):
        if words := heard[rank * _WORDS_BYTES :][:_WORDS_BYTES].rstrip(b"\0"):
            raise Error(f"rank {rank}: {words.decode(errors='replace')}", errno.EINVAL)


def largest_of(peers: Peers, *numbers: int) -> list[int]:
    """Collective: for each of these, the largest that any rank has."""
    heard = array("I", peers.gather(array("I", numbers).tobytes()))
    return [max(heard[nth :: len(numbers)]) for nth in range(len(numbers))]


@contextmanager
def refusal_shared(communicator: Any) -> Iterator[None]:
    """For the checks before a group is created: the other ranks must not be left waiting."""
    try:
        yield
    except Exception as problem:
        words = f"{type(problem).__name__}: {problem}".encode()[:_WORDS_BYTES]
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        peers_of(communicator, device).gather(words.ljust(_WORDS_BYTES, b"\0"))
        raise


def ranks_of(communicator: Any) -> int:
    size = getattr(communicator, "Get_size", None)
    return int(size() if size else dist.get_world_size(communicator))
