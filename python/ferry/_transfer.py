"""The library's calls on tensors that have been checked. Both front ends are built on these."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _library
from ._library import lib
from .group import Group, groups

#: Finishes a call that stopped after its send half.
Finish = Callable[[], None]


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


@dataclass
class Arrivals:
    """Where a dispatch puts what it receives. With a stride, sections may be a dimension."""

    x: Tensor
    scales: Tensor | None = None
    ids: Tensor | None = None
    weights: Tensor | None = None
    sources: Tensor | None = None
    places: Tensor | None = None

    def tensors(self) -> list[Tensor | None]:
        return [self.x, self.scales, self.ids, self.weights, self.sources, self.places]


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
def _send_growth(number: int, experts: int, topk: int, layout: int) -> tuple[int, int]:
    sizes = ctypes.c_size_t(), ctypes.c_size_t()
    for tokens, size in zip((1024, _library.MAX_TOKENS), sizes, strict=True):
        route = _route_of(Shape(tokens, 0, experts, topk, layout=layout))
        groups[number].ask(lib.ferry_route_bytes, route, size, None)
    return sizes[0].value, (sizes[1].value - sizes[0].value) // (_library.MAX_TOKENS - 1024) + 1


def send_bytes(group: Group, shape: Shape) -> int:
    """This and the next are linear bounds, which also serve for torch.compile's symbols."""
    fixed, each = _send_growth(group.number, int(shape.experts), int(shape.topk), shape.layout)
    return fixed + each * shape.tokens


def recv_bytes(shape: Shape, tokens: int) -> int:
    """A token's number, and a row and a weight for each slot: two arrays, each aligned."""
    return 256 + tokens * (4 + 8 * shape.topk)


def _route_of(shape: Shape) -> _library.Route:
    return _library.Route(ctypes.sizeof(_library.Route), *shape)


def tally(group: Group, ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Local: the counts of ferry_tally(), and bool [tokens, ranks]."""
    tokens, topk = ids.shape
    counts = ids.new_zeros(group.ranks + group.nodes + experts, dtype=torch.int32)
    in_rank = ids.new_empty(tokens, group.ranks, dtype=torch.bool)
    route = _route_of(Shape(tokens, 0, experts, topk, ids.element_size()))
    group.ask(
        lib.ferry_tally,
        route,
        ids.data_ptr(),
        counts.data_ptr(),
        in_rank.data_ptr(),
        group.stream(),
    )
    return counts, in_rank


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _row_step(rows: Tensor) -> int:
    """A dimension of one element may have any stride, so a dense tensor's is not used."""
    return 0 if rows.is_contiguous() else rows.stride(-2) * rows.element_size()


class Plan:
    """A route and the memory that holds it. `count`, or a dispatch with ids, makes it."""

    def __init__(self, group: Group, shape: Shape, send_part: Tensor | None = None) -> None:
        self.group, self.shape, self.rows = group, shape, 0
        self._route = _route_of(shape)
        self.send_part = self._bytes(send_bytes(group, shape)) if send_part is None else send_part
        self._route.send_part = self.send_part.data_ptr()
        self.recv_part: Tensor | None = None
        self._counts: list[Tensor] = []

    def _bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.group.device)

    def want(self, counts: str) -> Tensor:
        """Asks for one of the route's optional counts, before the route is made."""
        ranks, local = self.group.ranks, local_experts(self.group, self.shape.experts)
        sections = local if self.shape.layout == _library.PER_EXPERT else ranks
        size = {
            "rank_tokens": (ranks,),
            "expert_rows": (local,),
            "source_rows": (local, ranks),
            "starts": (sections + 1,),
        }[counts]
        self._counts.append(torch.empty(size, dtype=torch.int32, device=self.group.device))
        setattr(self._route, counts, self._counts[-1].data_ptr())
        return self._counts[-1]

    def tensors(self) -> list[Tensor | None]:
        return [self.send_part, self.recv_part, *self._counts]

    def count(self, ids: Tensor) -> tuple[int, list[int], list[int]]:
        """Makes the route and waits. Returns the rows needed, and the counts by rank and expert."""
        by_rank = (ctypes.c_int32 * self.group.ranks)()
        by_expert = (ctypes.c_int32 * local_experts(self.group, self.shape.experts))()
        counts = _library.Counts(ctypes.sizeof(_library.Counts), 0, by_rank, by_expert)
        self.group.enqueue(
            lambda handle, stream: lib.ferry_route(
                handle, self._route, ids.data_ptr(), counts, stream
            )
        )
        return counts.rows, by_rank[:], by_expert[:]

    def hold(self, rows: int, recv_part: Tensor | None = None) -> None:
        """Sets how many rows the received arrays have."""
        self._route.rows = self.rows = rows
        tokens = min(rows, self.group.ranks * self.shape.max_tokens or rows)
        self.recv_part = (
            self._bytes(recv_bytes(self.shape, tokens)) if recv_part is None else recv_part
        )
        self._route.recv_part = self.recv_part.data_ptr()

    def dispatch(
        self,
        x: Tensor,
        out: Arrivals,
        *,
        scales: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        quantise: int = _library.BYTES,
        flags: int = 0,
        sms: int = 0,
        wait_ns: Tensor | None = None,
        halves: bool = False,
    ) -> Finish | None:
        """With `ids` it also makes the route. With `halves` it only sends."""
        args = _library.Dispatch(
            size=ctypes.sizeof(_library.Dispatch),
            flags=flags | (0 if ids is None else _library.NEW_ROUTE),
            format=quantise,
            hidden=x.shape[1] * (x.element_size() if quantise == _library.BYTES else 1),
            sms=sms,
            wait_ns=_address(wait_ns),
            ids=_address(ids),
            weights=_address(weights),
            x=x.data_ptr(),
            x_stride_bytes=_row_step(x),
            out=out.x.data_ptr(),
            out_scales=_address(out.scales),
            out_ids=_address(out.ids),
            out_weights=_address(out.weights),
            out_sources=_address(out.sources),
            out_places=_address(out.places),
        )
        if scales is not None:
            args.scales, args.scale_count = scales.data_ptr(), scales.shape[1]
            args.scale_bytes = scales.element_size()
            # Both zero would mean row-major, not one value for all.
            if scales.numel() > 1 and not any(scales.stride()):
                scales = scales.contiguous()
                args.scales = scales.data_ptr()
            args.scale_row, args.scale_column = scales.stride()
        if out.scales is not None:
            *section, args.out_scale_row, args.out_scale_column = out.scales.stride()
            args.out_scale_section = section[0] if section else 0
        return self._run(lib.ferry_dispatch, args, halves, (x, out, scales, ids, weights, wait_ns))

    def combine(
        self,
        x: Tensor,
        out: Tensor,
        *,
        biases: Sequence[Tensor] = (),
        weights: Tensor | None = None,
        grads: Tensor | None = None,
        out_grads: Tensor | None = None,
        flags: int = 0,
        sms: int = 0,
        wait_ns: Tensor | None = None,
        halves: bool = False,
    ) -> Finish | None:
        """`weights` replace the route's, and are applied."""
        flags |= 0 if weights is None else _library.NEW_WEIGHTS | _library.WEIGHTED
        args = _library.Combine(
            size=ctypes.sizeof(_library.Combine),
            flags=flags | (0 if grads is None else _library.GRADS),
            hidden=x.shape[-1],
            sms=sms,
            wait_ns=_address(wait_ns),
            x=x.data_ptr(),
            x_stride_bytes=_row_step(x),
            grads=_address(grads),
            weights=_address(weights),
            out=out.data_ptr(),
            out_stride_bytes=_row_step(out),
            out_grads=_address(out_grads),
        )
        args.bias_0, args.bias_1, *_ = *map(_address, biases), None, None
        return self._run(
            lib.ferry_combine, args, halves, (x, out, biases, weights, grads, out_grads, wait_ns)
        )

    def _run(self, function: Any, args: Any, halves: bool, in_use: object) -> Finish | None:
        call = ctypes.c_uint32() if halves else None
        self.group.enqueue(lambda handle, stream: function(handle, self._route, args, stream, call))
        if call is None:
            return None
        kept = [in_use]

        def finish() -> None:
            if kept:
                self.group.enqueue(lambda handle, stream: lib.ferry_complete(handle, call, stream))
                kept.clear()

        return finish
