"""The library's calls on tensors that have been checked. Both front ends are built on these."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _library
from ._library import lib
from .group import Group, groups

#: Finishes a call that stopped after its send half.
Finish = Callable[[], None]
#: Where a dispatch puts rows, scales, ids and weights. With a stride, sections may be a dimension.
Arrivals = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

#: A route's size, then a `Shape`, then zeros. This is faster than ctypes' constructor.
_ROUTE = struct.Struct(f"9I{ctypes.sizeof(_library.Route) - 36}x")


class Shape(NamedTuple):
    """A route's description, as in `struct ferry_route`."""

    tokens: int
    max_tokens: int
    experts: int
    topk: int
    id_bytes: int = 8
    layout: int = _library.PER_RANK
    align: int = 1
    stride: int = 0


def local_experts(group: Group, experts: int) -> int:
    return experts // group.ranks + (group.rank < experts % group.ranks)


def worst_rows(group: Group, shape: Shape) -> int:
    """The most rows that can arrive, if no token names an expert twice."""
    tokens, local = group.ranks * shape.max_tokens, local_experts(group, shape.experts)
    if shape.layout == _library.PER_RANK:
        return tokens
    rows = tokens * min(shape.topk, local) + (shape.align - 1) * local
    return (rows + shape.align - 1) // shape.align * shape.align


@functools.cache
def _growth(number: int, experts: int, topk: int, layout: int) -> list[tuple[int, int]]:
    """For the send part and the receive part: bytes to start with, and bytes for each token."""
    few, many = 1024, _library.MAX_TOKENS
    send, recv, sizes = ctypes.c_size_t(), ctypes.c_size_t(), []
    for tokens in few, many:
        route = _route_of(Shape(tokens, 0, experts, topk, layout=layout))
        route.rows = tokens
        groups[number].ask(lib.ferry_route_bytes, route, send, recv)
        sizes.append((send.value, recv.value))
    return [(low, (high - low) // (many - few) + 1) for low, high in zip(*sizes, strict=True)]


def part_bytes(group: Group, shape: Shape, received: int = 0) -> tuple[int, int]:
    """Bounds on a route's two parts. Being linear, they also serve for torch.compile's symbols."""
    send, recv = _growth(group.number, int(shape.experts), int(shape.topk), shape.layout)
    return send[0] + send[1] * shape.tokens, recv[0] + recv[1] * received


def _route_of(shape: Shape) -> _library.Route:
    return _library.Route.from_buffer_copy(_ROUTE.pack(_ROUTE.size, *shape))


def tally(group: Group, ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Local: the counts of ferry_tally(), and bool [tokens, ranks]."""
    tokens, topk = ids.shape
    counts = ids.new_empty(group.ranks + group.nodes + experts, dtype=torch.int32)
    in_rank = ids.new_empty(tokens, group.ranks, dtype=torch.bool)
    route = _route_of(Shape(tokens, 0, experts, topk, ids.element_size()))
    stream = group.stream()
    group.ask(lib.ferry_tally, route, ids.data_ptr(), counts.data_ptr(), in_rank.data_ptr(), stream)
    return counts, in_rank


def _row_step(rows: Tensor) -> int:
    """A dimension of one element may have any stride, so a dense tensor's is not used."""
    return 0 if rows.is_contiguous() else rows.stride(-2) * rows.element_size()


class Sending(_library.Dispatch):
    """What a dispatch sends. With `ids` it also makes the route."""

    def __init__(
        self,
        x: Tensor,
        scales: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        flags: int = 0,
        sms: int = 0,
        quantise: int = _library.BYTES,
        wait_ns: Tensor | None = None,
    ) -> None:
        self.size, self.flags, self.format, self.sms = ctypes.sizeof(self), flags, quantise, sms
        self.hidden = x.shape[1] * (x.element_size() if quantise == _library.BYTES else 1)
        self.x, self.x_stride_bytes = x.data_ptr(), _row_step(x)
        if scales is not None:
            # Both zero would mean row-major, not one value for all.
            if scales.stride() == (0, 0) and scales.numel() > 1:
                scales = scales.contiguous()
            self.scales, self.scale_count = scales.data_ptr(), scales.shape[1]
            self.scale_bytes = scales.element_size()
            self.scale_row, self.scale_column = scales.stride()
        if ids is not None:
            self.ids, self.flags = ids.data_ptr(), flags | _library.NEW_ROUTE
        if weights is not None:
            self.weights = weights.data_ptr()
        if wait_ns is not None:
            self.wait_ns = wait_ns.data_ptr()
        self._in_use = x, scales, ids, weights, wait_ns


class Plan:
    """A route and the memory that holds it. `count`, or a dispatch with ids, makes it.

    The GPU idles from the end of `count` until `dispatch`. Only what needs the number of rows
    belongs between them: make the `Sending` before, and read the counts after.
    """

    def __init__(self, group: Group, shape: Shape) -> None:
        self.group, self.shape, self.rows = group, shape, 0
        self.local = local_experts(group, shape.experts)
        #: Every tensor that the route points into.
        self.memory: list[Tensor] = []
        self._route = _route_of(shape)
        send, self._recv = _growth(group.number, int(shape.experts), int(shape.topk), shape.layout)
        self._send_words = (send[0] + send[1] * shape.tokens + 3) // 4

    def _words(self, count: int) -> Tensor:
        words = torch.empty(count, dtype=torch.int32, device=self.group.device)
        self.memory.append(words)
        return words

    def want(self, counts: str) -> Tensor:
        """Asks for the route's rank_tokens, expert_rows or starts, before the route is made."""
        per_expert = self.shape.layout == _library.PER_EXPERT
        by_expert = counts == "expert_rows" or (counts == "starts" and per_expert)
        found = self._words((self.local if by_expert else self.group.ranks) + (counts == "starts"))
        setattr(self._route, counts, found.data_ptr())
        return found

    def count(
        self, ids: Tensor, send_part: Tensor | None = None
    ) -> tuple[int, "array[int]", "array[int]"]:
        """Makes the route and waits. Returns the rows needed, and the counts by rank and expert."""
        by_rank, by_expert = array("i", (0,)) * self.group.ranks, array("i", (0,)) * self.local
        counts = _library.Counts()
        counts.size, counts.rank_tokens = ctypes.sizeof(counts), by_rank.buffer_info()[0]
        counts.expert_rows = by_expert.buffer_info()[0]
        send_part = self._words(self._send_words) if send_part is None else send_part
        self._route.send_part, self._send_words = send_part.data_ptr(), 0
        self.group.enqueue(lib.ferry_route, (self._route, ids.data_ptr(), counts))
        return counts.rows, by_rank, by_expert

    def lend(self, rows: int, send_part: Tensor, recv_part: Tensor) -> "Plan":
        """In place of `hold`, for a caller that keeps the parts itself."""
        self._route.rows = self.rows = rows
        self._route.send_part, self._route.recv_part = send_part.data_ptr(), recv_part.data_ptr()
        return self

    def hold(self, rows: int, sending: Sending) -> None:
        """Sets how many rows the received arrays have, and has `sending` record their sources.

        One allocation holds the sources, a strided route's source_rows, the receive part and,
        unless `count` has needed it, the send part. The parts start at multiples of 256 bytes.
        """
        route, shape, ranks, (fixed, each) = self._route, self.shape, self.group.ranks, self._recv
        recv = (8 * rows + (4 * self.local * ranks if shape.stride else 0) + 255) & -256
        tokens = min(rows, ranks * shape.max_tokens) if shape.max_tokens else rows
        send = (recv + fixed + each * tokens + 255) & -256
        self._held = self._words(send // 4 + self._send_words)
        sending.out_sources = start = self._held.data_ptr()
        route.rows = self.rows = rows
        route.recv_part = start + recv
        if self._send_words:
            route.send_part = start + send
        if shape.stride:
            route.source_rows = start + 8 * rows

    def sources(self) -> Tensor:
        """[rows, 2]: each row's source rank and token."""
        return self._held[: 2 * self.rows].view(self.rows, 2)

    def source_rows(self) -> Tensor:
        """[local experts, ranks] of a strided route."""
        return self._held[2 * self.rows :][: self.local * self.group.ranks].view(self.local, -1)

    def dispatch(self, args: Sending, out: Arrivals, halves: bool = False) -> Finish | None:
        """With `halves` it only sends."""
        x, scales, ids, weights = out
        args.out = x.data_ptr()
        if scales is not None:
            args.out_scales, steps = scales.data_ptr(), scales.stride()
            args.out_scale_row, args.out_scale_column = steps[-2:]
            if len(steps) == 3:
                args.out_scale_section = steps[0]
        if ids is not None:
            args.out_ids = ids.data_ptr()
        if weights is not None:
            args.out_weights = weights.data_ptr()
        if halves:
            return self._send(lib.ferry_dispatch, args, out)
        self.group.enqueue(lib.ferry_dispatch, (self._route, args), None)
        return None

    def combine(
        self,
        x: Tensor,
        out: Tensor,
        *,
        biases: Sequence[Tensor] = (),
        weights: Tensor | None = None,
        grads: tuple[Tensor, Tensor] | None = None,
        flags: int = 0,
        sms: int = 0,
        wait_ns: Tensor | None = None,
        halves: bool = False,
    ) -> Finish | None:
        """`weights` replace the route's, and are applied. `grads` go from one to the other."""
        args = _library.Combine()
        args.x, args.x_stride_bytes = x.data_ptr(), _row_step(x)
        args.out, args.out_stride_bytes = out.data_ptr(), _row_step(out)
        if biases:
            args.bias_0, args.bias_1, *_ = *map(Tensor.data_ptr, biases), None
        if weights is not None:
            args.weights = weights.data_ptr()
            flags |= _library.NEW_WEIGHTS | _library.WEIGHTED
        if grads is not None:
            args.grads, args.out_grads = grads[0].data_ptr(), grads[1].data_ptr()
            flags |= _library.GRADS
        if wait_ns is not None:
            args.wait_ns = wait_ns.data_ptr()
        args.size, args.flags, args.hidden, args.sms = ctypes.sizeof(args), flags, x.shape[-1], sms
        if halves:
            return self._send(lib.ferry_combine, args, (x, out, biases, weights, grads, wait_ns))
        self.group.enqueue(lib.ferry_combine, (self._route, args), None)
        return None

    def _send(self, function: Any, args: Any, in_use: object) -> Finish:
        call, kept = ctypes.c_uint32(), [args, in_use]
        self.group.enqueue(function, (self._route, args), call)

        def finish() -> None:
            if kept:
                self.group.enqueue(lib.ferry_complete, (call,))
                kept.clear()

        return finish
