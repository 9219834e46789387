"""A rank's counters, as `struct ferry_profile` in ferry.h describes them."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from . import _library


@dataclass(frozen=True)
class Calls:
    """The calls of one operation, with `from_bytes` up to twice as many bytes each."""

    name: str
    from_bytes: int
    calls: int
    bytes: int
    ns: int
    wait_ns: int


@dataclass(frozen=True)
class Nic:
    name: str
    writes: int
    bytes: int
    retries: int
    busy_ns: int


@dataclass(frozen=True)
class Profile:
    elapsed_ns: int
    operations: list[Calls]
    #: By rank: the tokens that dispatches have brought from it.
    peer_rows: list[int]
    peer_bytes: list[int]
    #: For each of this rank's experts that has had any.
    expert_rows: dict[int, int]
    nics: list[Nic]


def read(fill: Callable[[_library.Profile], None], ranks: int, nics: list[str]) -> Profile:
    calls = (ctypes.c_uint64 * 4 * _library.SIZE_RANGES * len(_library.OPERATIONS))()
    rows, sizes, experts = ((ctypes.c_uint64 * n)() for n in (ranks, ranks, _library.MAX_EXPERTS))
    raw = _library.Profile(ctypes.sizeof(_library.Profile))
    raw.operations, raw.expert_rows = ctypes.addressof(calls), ctypes.addressof(experts)
    raw.peer_rows, raw.peer_bytes = ctypes.addressof(rows), ctypes.addressof(sizes)
    fill(raw)
    return Profile(
        raw.elapsed_ns,
        [
            Calls(name, 1 << size >> 1, *counts)
            for name, ranges in zip(_library.OPERATIONS, calls, strict=True)
            for size, counts in enumerate(ranges)
            if counts[0]
        ],
        list(rows),
        list(sizes),
        {expert: n for expert, n in enumerate(experts) if n},
        [Nic(name, *counts) for name, counts in zip(nics, raw.nic, strict=False)],
    )
