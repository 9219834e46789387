"""DeepEP's callers turn a shape into bytes, and make a buffer of those. ferry needs the shape."""

from typing import NamedTuple

import ferry
from ferry import _checks

#: A call of more tokens runs in rounds, and needs no more of a window.
DECODE_TOKENS = 1024
PAGE_BYTES = 2 << 20


class Expected(NamedTuple):
    max_tokens: int = 0
    hidden: int = 0


_hinted: dict[int, Expected] = {}


def size_hint(ranks: int, max_tokens: int, hidden: int) -> int:
    """More than the window of such a group, in nodes of four ranks or more, and without masks."""
    shape = Expected(
        _checks.whole("the most tokens of a rank", max_tokens), _checks.whole("hidden", hidden)
    )
    default = ferry.window_bytes(ranks)
    if not all(shape):
        return default
    rows = ranks * (min(shape.max_tokens, DECODE_TOKENS) + 128)
    size = (
        default + (2 * rows * (2 * shape.hidden + 512) + PAGE_BYTES - 1) // PAGE_BYTES * PAGE_BYTES
    )
    _hinted[size] = Expected(*map(max, shape, hinted(size)))
    return size


def hinted(size: int) -> Expected:
    """The shape that a hint of this size was for, if any."""
    return _hinted.get(size, Expected())
