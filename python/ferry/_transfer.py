"""The library's calls on tensors that have been checked. Both front ends are built on these.

A struct is packed anew for each call, from its addresses and from runs of bytes that were packed
when the call was described. That is several times as fast as setting the members of a ctypes one.
"""

import ctypes
import errno
import functools
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from . import _library
from ._formats import SUMMED
from ._library import lib
from .group import Group

#: Finishes a call that stopped after its send half, on that call's stream.
Finish = Callable[[], None]
#: Where a dispatch puts rows, scales, ids and weights. With a stride, sections may be a dimension.
Arrivals = Sequence[Any]

_DISPATCH = Struct("32s 4P 32s 2P 8x 3N 5P 16s 2P 8x")
_COMBINE = Struct("16s P N 5P N 2P 8s 2P 8s P 8s P")
_TWO_WORDS, _FOUR_WORDS, _EIGHT_WORDS = Struct("2I"), Struct("4I"), Struct("8I")
_STEPS = Struct("4Q")


def _row_step(rows: Tensor) -> int:
    """A dimension of one element may have any stride, so a dense tensor's is not used."""
    return 0 if rows.is_contiguous() else rows.stride(-2) * rows.element_size()


@functools.cache
def _tag(dtype: torch.dtype) -> int:
    """Four letters for the ranks to compare: bf16, f32, u8, e4m3, and E4M3 for its `fnuz`."""
    name = str(dtype).removeprefix("torch.")
    if small := re.search(r"e\dm\d", name):
        name = small[0].upper() if name.endswith("fnuz") else small[0]
    for word, letter in ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"):
        name = name.replace(word, letter)
    return int.from_bytes(name.encode()[:4], sys.byteorder)


def _send(group: Group, function: Any, structs: tuple[bytes, bytes], *in_use: object) -> Finish:
    call, kept = ctypes.c_uint32(), [in_use]
    stream = group.enqueue(function, structs, ctypes.byref(call))

    def finish() -> None:
        if kept:
            group.enqueue_on(stream, lib.ferry_complete, (call,))
            kept.clear()

    return finish


class Sending:
    """`struct ferry_dispatch` for tensors like these. With `halves` a call only sends."""

    def __init__(
        self,
        x: Tensor,
        scales: Tensor | None = None,
        flags: int = 0,
        sms: int = 0,
        quantise: int = _library.BYTES,
        halves: bool = False,
        vote: bool = False,
    ) -> None:
        hidden, tag = x.shape[1], 0
        if quantise == _library.BYTES:
            hidden, tag = hidden * x.element_size(), _tag(x.dtype)
        columns = width = scale_tag = row = column = 0
        if scales is not None:
            columns, width, scale_tag = scales.shape[1], scales.element_size(), _tag(scales.dtype)
            row, column = scales.stride()
        # Both zero mean row-major to the library, not one value for all.
        self._spreads = scales is not None and not row and not column and scales.numel() > 1
        self._halves, self._tiles = halves, flags & _library.TILED_SCALES
        self._head = _EIGHT_WORDS.pack(
            _DISPATCH.size, flags, quantise, hidden, columns, width, sms, 0
        )
        self._steps = _STEPS.pack(_row_step(x), row, column, 0)
        self._tail = _FOUR_WORDS.pack(tag, scale_tag, halves, vote)

    def announcement(self) -> bytes:
        """The struct without its arrays."""
        return _DISPATCH.pack(self._head, *(0,) * 4, self._steps, *(0,) * 10, self._tail, 0, 0)

    def dispatch(
        self,
        group: Group,
        route: bytes,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        out: Arrivals,
        sources: int = 0,
        places: int = 0,
        wait_ns: Tensor | None = None,
        votes: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> Finish | None:
        """`ids` go with NEW_ROUTE. `sources` and `places` are addresses."""
        if self._spreads and scales is not None:
            scales = scales.contiguous()
        out_x, out_scales, out_ids, out_weights = out
        steps = (0, 0) if out_scales is None or self._tiles else out_scales.stride()
        args = _DISPATCH.pack(
            self._head,
            0 if ids is None else ids.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            x.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            self._steps,
            out_x.data_ptr(),
            0 if out_scales is None else out_scales.data_ptr(),
            steps[-2],
            steps[-1],
            steps[0] if len(steps) == 3 else 0,
            0 if out_ids is None else out_ids.data_ptr(),
            0 if out_weights is None else out_weights.data_ptr(),
            sources,
            places,
            0 if wait_ns is None else wait_ns.data_ptr(),
            self._tail,
            0 if votes is None else votes.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(),
        )
        if self._halves:
            in_use = x, scales, ids, weights, out, global_scale
            return _send(group, lib.ferry_dispatch, (route, args), in_use)
        group.enqueue(lib.ferry_dispatch, (route, args), None)
        return None


class Summing:
    """`struct ferry_combine` for tensors like these. With `halves` a call only sends."""

    def __init__(
        self,
        x: Tensor,
        out: Tensor | None = None,
        flags: int = 0,
        sms: int = 0,
        missing_rows: int = 0,
        halves: bool = False,
        vote: bool = False,
        ready_rows: int = 0,
        ready_value: int = 0,
    ) -> None:
        self._gate = _TWO_WORDS.pack(ready_rows, ready_value)
        self._halves, self._end = halves, _TWO_WORDS.pack(missing_rows, SUMMED[x.dtype])
        self._head = _FOUR_WORDS.pack(_COMBINE.size, flags, x.shape[-1], sms)
        self._x_step, self._out_step = _row_step(x), 0 if out is None else _row_step(out)
        self._tail = _TWO_WORDS.pack(halves, vote)

    def combine(
        self,
        group: Group,
        route: bytes,
        x: Tensor,
        out: Tensor,
        weights: Tensor | None = None,
        ids: Tensor | None = None,
        wait_ns: Tensor | None = None,
        biases: Sequence[Tensor | None] = (None, None),
        grads: Tensor | None = None,
        out_grads: Tensor | None = None,
        votes: Tensor | None = None,
        ready: Tensor | None = None,
        lost: Tensor | None = None,
    ) -> Finish | None:
        first, second = biases
        args = _COMBINE.pack(
            self._head,
            x.data_ptr(),
            self._x_step,
            0 if first is None else first.data_ptr(),
            0 if second is None else second.data_ptr(),
            0 if grads is None else grads.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            out.data_ptr(),
            self._out_step,
            0 if out_grads is None else out_grads.data_ptr(),
            0 if wait_ns is None else wait_ns.data_ptr(),
            self._tail,
            0 if votes is None else votes.data_ptr(),
            0 if ids is None else ids.data_ptr(),
            self._end,
            0 if ready is None else ready.data_ptr(),
            self._gate,
            0 if lost is None else lost.data_ptr(),
        )
        if self._halves:
            in_use = x, out, weights, ids, biases, grads, out_grads, ready, lost
            return _send(group, lib.ferry_combine, (route, args), in_use)
        group.enqueue(lib.ferry_combine, (route, args), None)
        return None


class Counting:
    """A block that begins with `count` and ends with its dispatch: one call to the other ranks.

    The GPU idles between the two, so only what needs the number of rows belongs there.
    """

    _counted = False

    def __init__(self, group: Group) -> None:
        self._group = group

    def __enter__(self) -> "Counting":
        self._group.exclusive().acquire()
        return self

    def __exit__(self, _kind: object, problem: object, _trace: object) -> None:
        self._group.exclusive().release()
        excluded = isinstance(problem, _library.Error) and problem.errno == errno.ENOTCONN
        # Unless they have masked this rank, the others wait for rows that will now never come.
        if problem is not None and self._counted and not excluded:
            self._group.abort()

    def count(
        self, route: bytes, ids: Tensor, local_experts: int, sending: Sending
    ) -> tuple[int, "array[int]", "array[int]"]:
        """Makes the route and waits. Returns the rows needed, and the counts by rank and expert."""
        by_rank, by_expert = array("i", (0,)) * self._group.ranks, array("i", (0,)) * local_experts
        counts = _library.Counts()
        counts.size, counts.rank_tokens = ctypes.sizeof(counts), by_rank.buffer_info()[0]
        counts.expert_rows, counts.dispatch = by_expert.buffer_info()[0], sending.announcement()
        self._group.enqueue(lib.ferry_route, (route, ids.data_ptr(), counts))
        self._counted = True
        return counts.rows, by_rank, by_expert
