"""The two ways to the library's group: founding one, and joining one that runs."""

import ctypes

import torch

from . import _checks, _library
from ._bootstrap import Peers, job_rank, largest_of, refusals_hear
from ._library import lib
from ._store import Store, secret_of, store_of

_MOST = {"window_bytes": 1 << 40, "timeout_ms": 2**32 - 1, "signals": _library.MAX_SIGNALS}


def device_of(asked: torch.device | str | int | None) -> torch.device:
    device = torch.device(
        ("cuda" if torch.cuda.is_available() else "cpu") if asked is None else asked
    )
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is {device}: expected cuda or cpu")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def opts_of(
    device: torch.device, poll: object, provider: str | None, secret: str | None, **numbers: int
) -> _library.Opts:
    return _library.Opts(
        size=ctypes.sizeof(_library.Opts),
        device=_library.DEVICE_CPU if device.type == "cpu" else device.index + 1,
        provider=provider.encode() if provider else None,
        secret=secret_of(secret),
        job_rank=0 if (rank := job_rank()) is None else rank + 1,
        poll=poll,
        **{
            name: _checks.whole(name, number, most=_MOST.get(name, 2**31 - 1))
            for name, number in numbers.items()
        },
    )


def create(opts: _library.Opts, peers: Peers, raised: list[BaseException]) -> ctypes.c_void_p:
    def allgather(mine: int, everyone: int, size: int, _context: int) -> int:
        try:
            ctypes.memmove(everyone, peers.gather(ctypes.string_at(mine, size)), size * peers.ranks)
        except BaseException as problem:  # It cannot pass through C.
            raised.append(problem)
        return len(raised)

    refusals_hear(peers)
    opts.max_tokens, opts.hidden = largest_of(peers, opts.max_tokens, opts.hidden)
    opts.rank, opts.ranks, opts.allgather = peers.rank, peers.ranks, _library.AllGather(allgather)
    handle = ctypes.c_void_p()
    if result := lib.ferry_group_create(opts, handle):
        raise raised[0] if raised else _library.failure(result)
    return handle


def join(
    opts: _library.Opts, store: Store, wait_ms: int, raised: list[BaseException]
) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    if result := lib.ferry_group_join(opts, store_of(store, wait_ms, raised), handle):
        raise raised[0] if raised else _library.failure(result)
    return handle
