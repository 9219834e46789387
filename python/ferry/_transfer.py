"""The library's calls on tensors that have been checked. Both front ends are built on these."""

import copy
import ctypes
import errno
import functools
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _library
from ._library import lib
from ._shape import Shape, local_experts, part_growth, route_of
from .group import Group

#: Finishes a call that stopped after its send half.
Finish = Callable[[], None]
#: Where a dispatch puts rows, scales, ids and weights. With a stride, sections may be a dimension.
Arrivals = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_POINTERS = [name for name, kind, *_ in _library.Route._fields_ if kind is ctypes.c_void_p]


def tally(group: Group, ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Local: the counts of ferry_tally(), and bool [tokens, ranks]."""
    tokens, topk = ids.shape
    counts = ids.new_empty(group.ranks + group.nodes + experts, dtype=torch.int32)
    in_rank: Any
    if torch.is_inference_mode_enabled():
        # Tensors of that mode do not count their changes.
        with torch.inference_mode(False):
            in_rank = torch.empty(tokens, group.ranks, dtype=torch.bool, device=group.device)
    else:
        in_rank = ids.new_empty(tokens, group.ranks, dtype=torch.bool)
    in_rank.tallied = True
    route = route_of(Shape(tokens, 0, experts, topk, ids.element_size()))
    stream = group.stream()
    group.ask(lib.ferry_tally, route, ids.data_ptr(), counts.data_ptr(), in_rank.data_ptr(), stream)
    return counts, in_rank


def is_as_tallied(in_rank: Tensor) -> bool:
    """Whether it came from `tally`, and has not been changed."""
    return getattr(in_rank, "tallied", False) and not in_rank._version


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
        if quantise == _library.BYTES:
            self.hidden, self.dtype = x.shape[1] * x.element_size(), _tag(x.dtype)
        else:
            self.hidden = x.shape[1]
        self.x, self.x_stride_bytes = x.data_ptr(), _row_step(x)
        if scales is not None:
            # Both zero would mean row-major, not one value for all.
            if scales.stride() == (0, 0) and scales.numel() > 1:
                scales = scales.contiguous()
            self.scales, self.scale_count = scales.data_ptr(), scales.shape[1]
            self.scale_bytes, self.scale_dtype = scales.element_size(), _tag(scales.dtype)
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
    belongs between them: make the `Sending` before, and read the counts after. The two are one
    call to the other ranks, so put them in a `with` block of the plan.
    """

    _counted = False

    def __init__(self, group: Group, shape: Shape) -> None:
        self.group, self.shape, self.rows = group, shape, 0
        self.local = local_experts(group, shape.experts)
        #: Every tensor that the route points into.
        self.memory: list[Tensor] = []
        self._route = route_of(shape)
        send, self._recv = part_growth(
            group.number, int(shape.experts), int(shape.topk), shape.layout
        )
        self._send_words = (send[0] + send[1] * shape.tokens + 3) // 4

    def __enter__(self) -> "Plan":
        self.group.exclusive().acquire()
        return self

    def __exit__(self, _kind: object, problem: object, _trace: object) -> None:
        self.group.exclusive().release()
        excluded = isinstance(problem, _library.Error) and problem.errno == errno.ENOTCONN
        # Unless they have masked this rank, the others wait for rows that will now never come.
        if self._counted and not excluded:
            self.group.abort()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        """The route's parts hold no pointers, so only its description has to follow them."""
        twin = copy.copy(self)
        twin.memory = copy.deepcopy(self.memory, memo)
        twin._held = copy.deepcopy(self._held, memo)
        twin._route = _library.Route.from_buffer_copy(self._route)
        for name in _POINTERS:
            address = getattr(self._route, name) or 0
            for old, new in zip(self.memory, twin.memory, strict=True):
                if 0 <= address - old.data_ptr() < old.nbytes:
                    setattr(twin._route, name, address - old.data_ptr() + new.data_ptr())
        return twin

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

    def give(self, **members: Tensor | int | None) -> None:
        """Sets members of the route, before it is made."""
        for name, value in members.items():
            setattr(self._route, name, value.data_ptr() if isinstance(value, Tensor) else value)

    def count(
        self, ids: Tensor, sending: Sending, send_part: Tensor | None = None
    ) -> tuple[int, "array[int]", "array[int]"]:
        """Makes the route and waits. Returns the rows needed, and the counts by rank and expert."""
        by_rank, by_expert = array("i", (0,)) * self.group.ranks, array("i", (0,)) * self.local
        counts = _library.Counts()
        counts.size, counts.rank_tokens = ctypes.sizeof(counts), by_rank.buffer_info()[0]
        counts.expert_rows, counts.dispatch = by_expert.buffer_info()[0], ctypes.addressof(sending)
        send_part = self._words(self._send_words) if send_part is None else send_part
        self._route.send_part, self._send_words = send_part.data_ptr(), 0
        self.group.enqueue(lib.ferry_route, (self._route, ids.data_ptr(), counts))
        self._counted = True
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
        self._counted = False
        return None

    def combine(
        self,
        x: Tensor,
        out: Tensor,
        *,
        biases: Sequence[Tensor] = (),
        weights: Tensor | None = None,
        ids: Tensor | None = None,
        grads: tuple[Tensor, Tensor] | None = None,
        missing_rows: int = 0,
        vote: tuple[bool, Tensor | None] | None = None,
        flags: int = 0,
        sms: int = 0,
        wait_ns: Tensor | None = None,
        halves: bool = False,
    ) -> Finish | None:
        """As `struct ferry_combine`. Each pair is what this rank gives, and where it gets."""
        args = _library.Combine()
        args.x, args.x_stride_bytes = x.data_ptr(), _row_step(x)
        args.out, args.out_stride_bytes = out.data_ptr(), _row_step(out)
        if biases:
            args.bias_0, args.bias_1, *_ = *map(Tensor.data_ptr, biases), None
        if weights is not None:
            args.weights = weights.data_ptr()
        if ids is not None:
            args.ids = ids.data_ptr()
        if missing_rows:
            args.missing_rows = missing_rows
        if vote is not None:
            args.vote, args.out_vote = vote[0], None if vote[1] is None else vote[1].data_ptr()
        if grads is not None:
            args.grads, args.out_grads = grads[0].data_ptr(), grads[1].data_ptr()
            flags |= _library.GRADS
        if wait_ns is not None:
            args.wait_ns = wait_ns.data_ptr()
        args.size, args.flags, args.hidden, args.sms = ctypes.sizeof(args), flags, x.shape[-1], sms
        if halves:
            return self._send(
                lib.ferry_combine, args, (x, out, biases, weights, ids, grads, wait_ns)
            )
        self.group.enqueue(lib.ferry_combine, (self._route, args), None)
        return None

    def _send(self, function: Any, args: Any, in_use: object) -> Finish:
        call, kept, args.send_all = ctypes.c_uint32(), [args, in_use], 1
        self.group.enqueue(function, (self._route, args), call)

        def finish() -> None:
            if kept:
                self.group.enqueue(lib.ferry_complete, (call,))
                kept.clear()

        return finish
