"""A group's statistics."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from . import _library


@dataclass(frozen=True)
class Stats:
    """What a group chose, and what this rank has given to libfabric."""

    provider: str
    nics: list[str]
    signal: str
    gpudirect: bool
    sms: int
    window_bytes: int
    wire_bytes: int
    writes: int
    #: The rank at fault, once the group has failed.
    culprit: int | None
    #: How often this rank has masked another unasked.
    lapses: int
    #: The calls that have had no results, for a loss.
    lost_calls: int


def stats_of(fill: Callable[[_library.Stats], None]) -> Stats:
    s = _library.Stats(ctypes.sizeof(_library.Stats))
    fill(s)
    nics = s.nics.decode(errors="replace")
    return Stats(
        s.provider.decode(),
        nics.split(",") if nics else [],
        s.signal.decode(),
        bool(s.gpudirect),
        *(s.sms, s.window_bytes, s.wire_bytes, s.writes),
        None if s.culprit < 0 else s.culprit,
        s.lapses,
        s.lost_calls,
    )
