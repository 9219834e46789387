"""The forms of dispatches: what each allocates, and the library's calls that fill it."""

from typing import NamedTuple

import torch
from torch import Tensor

import ferry
from ferry import _library
from ferry._blanks import Allocator, Blank, Sizes, blank
from ferry._shape import Shape
from ferry._transfer import Arrivals, Counting, Finish, Sending

from .plan import Back, Front, Plan

#: Of rows, scales, ids and weights.
Blanks = tuple[Blank, Blank | None, Blank | None, Blank | None]


class Arriving(NamedTuple):
    """What a dispatch delivers, for any number of rows."""

    hidden: int
    dtype: torch.dtype
    scale_columns: int = 0
    scale_dtype: torch.dtype | None = None
    by_column: bool = False
    with_ids: bool = False
    with_weights: bool = False

    @staticmethod
    def like(
        x: Tensor,
        scales: Tensor | None,
        by_column: bool = False,
        with_ids: bool = False,
        with_weights: bool = False,
    ) -> "Arriving":
        columns, dtype = (0, None) if scales is None else (scales.shape[1], scales.dtype)
        return Arriving(x.shape[1], x.dtype, columns, dtype, by_column, with_ids, with_weights)

    def blanks(self, shape: Shape, rows: int) -> Blanks:
        """With a stride, sections are a dimension and their scales column-major, as TMA wants."""
        hidden, dtype, columns, scale_dtype, by_column, with_ids, with_weights = self
        size: Sizes
        steps: Sizes
        scale_steps: Sizes
        if stride := shape.stride:
            size = rows // stride, stride
            steps, scale_steps = (stride * hidden, hidden, 1), (columns * stride, 1, stride)
        else:
            size, steps = (rows,), (hidden, 1)
            scale_steps = (1, (rows + 3) // 4 * 4 or 1) if by_column else (columns or 1, 1)
        per_expert = shape.layout == _library.PER_EXPERT
        slots: tuple[Sizes, Sizes] = (
            ((rows,), (1,)) if per_expert else ((rows, shape.topk), (shape.topk, 1))
        )
        return (
            ((*size, hidden), steps, dtype),
            None if scale_dtype is None else ((*size, columns), scale_steps, scale_dtype),
            (*slots, shape.id_dtype) if with_ids else None,
            (*slots, torch.float32) if with_weights else None,
        )


def _arrivals(new: Allocator, blanks: Blanks) -> Arrivals:
    x, scales, ids, weights = blanks
    return new(*x), scales and new(*scales), ids and new(*ids), weights and new(*weights)


class Dispatching:
    """A dispatch that makes its route, into so many rows. `sending` has NEW_ROUTE."""

    def __init__(
        self, core: ferry.Group, front: Front, sending: Sending, blanks: Blanks, rows: int
    ) -> None:
        self.front, self._back = front, Back(core, front, rows, front.bytes)
        self._sending, self._blanks = sending, blanks
        # Low-latency mode returns each expert's rows, and a view costs more than an allocation.
        self._counts = blank(torch.int32, front.local) if front.shape.stride else None

    def run(
        self,
        core: ferry.Group,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
        totals: Tensor | None = None,
        wait_ns: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> tuple[Plan, Arrivals, Tensor | None, Finish | None]:
        front, back, new = self.front, self._back, core.allocator()
        block, out = new(*back.blank), _arrivals(new, self._blanks)
        at, counts = block.data_ptr(), new(*self._counts) if self._counts else None
        route = front.route(back.rows, at, at + back.recv, totals, counts)
        sources, places = back.traces_in(at)
        finish = self._sending.dispatch(
            core, route, x, scales, ids, weights, out, sources, places, wait_ns, None, global_scale
        )
        return Plan(front, back, (block,), route, (totals, counts)), out, counts, finish


class Waiting:
    """The same with the host's wait for the counts, so that the outputs just fit."""

    def __init__(self, front: Front, sending: Sending, arriving: Arriving) -> None:
        self.front, self._sending, self._arriving = front, sending, arriving

    def run(
        self,
        core: ferry.Group,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
        totals: Tensor | None = None,
    ) -> tuple[Plan, Arrivals, None, None]:
        front, sending, new = self.front, self._sending, core.allocator()
        first = new(*front.blank)
        send = first.data_ptr()
        with Counting(core) as counting:
            route = front.route(0, send, 0, totals)
            rows, by_rank, by_expert = counting.count(route, ids, front.local, sending)
            back = Back(core, front, rows, 0)
            second, out = new(*back.blank), _arrivals(new, self._arriving.blanks(front.shape, rows))
            at = second.data_ptr()
            route = front.route(rows, send, at, totals)
            sources, places = back.traces_in(at)
            sending.dispatch(core, route, x, scales, None, weights, out, sources, places)
        return (
            Plan(front, back, (first, second), route, totals, (by_rank, by_expert)),
            out,
            None,
            None,
        )


def dispatching_of(
    core: ferry.Group,
    front: Front,
    x: Tensor,
    scales: Tensor | None,
    flags: int,
    sms: int,
    arriving: Arriving,
    rows: int | None,
) -> Dispatching | Waiting:
    """For rows that travel as they are. Without `rows` the host waits."""
    if rows is None:
        return Waiting(front, Sending(x, scales, flags, sms), arriving)
    sending = Sending(x, scales, flags | _library.NEW_ROUTE, sms)
    return Dispatching(core, front, sending, arriving.blanks(front.shape, rows), rows)


class Redispatching:
    """A dispatch along a route that has been made."""

    def __init__(self, shape: Shape, rows: int, sending: Sending, arriving: Arriving) -> None:
        self._sending, self._blanks = sending, arriving.blanks(shape, rows)

    def run(
        self,
        core: ferry.Group,
        plan: Plan,
        x: Tensor,
        scales: Tensor | None,
        weights: Tensor | None = None,
    ) -> Arrivals:
        out = _arrivals(core.allocator(), self._blanks)
        self._sending.dispatch(core, plan.route, x, scales, None, weights, out)
        return out
