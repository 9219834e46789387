"""What both buffers are: a ferry group, and a stream on which its calls can overlap others."""

import copy
import os
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._bootstrap import refusal_shared
from ferry._transfer import Arrivals, Plan

from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .handles import origin_of

Rows = Tensor | tuple[Tensor, Tensor]
Event = EventOverlap | EventHandle | None
#: Whether a call is asynchronous, its previous event, whether it allocates aside, another event.
When = tuple[bool, Event, bool, Event]


class Runtime:
    """The little of DeepEP's compiled object that callers touch."""

    def __init__(self, core: ferry.Group) -> None:
        self._core = core

    def destroy(self) -> None:
        self._core.destroy()

    def is_available(self) -> bool:
        return self._core.alive

    def get_num_rdma_ranks(self) -> int:
        return self._core.nodes

    def get_rdma_rank(self) -> int:
        return self._core.node_of[self._core.rank]


class Call:
    """A block that nothing can overlap, and so stays on the current stream. It has no state."""

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        pass

    def end(self, *touched: Tensor | None) -> EventOverlap:
        """The block's last step. Returns its event."""
        return EventOverlap()


class Overlapped(Call):
    """A block that runs on `stream`, after `previous` or else after the current stream's work.

    It also allocates there: memory that the caller's stream has freed may still be in use.
    """

    def __init__(
        self,
        stream: torch.cuda.Stream | None,
        asynchronous: bool,
        previous: EventHandle | None,
        also: EventHandle | None,
    ) -> None:
        self._stream, self._asynchronous = stream, asynchronous
        self._previous, self._also = previous, also

    def __enter__(self) -> Call:
        if self._stream is not None:
            self._callers = torch.cuda.current_stream(self._stream.device)
            if self._previous is None:
                self._stream.wait_stream(self._callers)
            torch.cuda.set_stream(self._stream)
            for event in filter(None, (self._previous, self._also)):
                event.current_stream_wait()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self._stream is not None:
            torch.cuda.set_stream(self._callers)
            if not self._asynchronous:
                self._callers.wait_stream(self._stream)

    def end(self, *touched: Tensor | None) -> EventOverlap:
        overlap = EventOverlap(EventHandle() if self._asynchronous else None)
        for tensor in touched:
            if tensor is not None and self._stream is not None:
                tensor.record_stream(self._stream)
                tensor.record_stream(self._callers)
        return overlap


_IN_LINE = Call()


def _handle_of(name: str, event: Event) -> EventHandle | None:
    if event is None or isinstance(event, EventHandle):
        return event
    if not isinstance(event, EventOverlap):
        raise TypeError(f"{name} is {type(event).__name__}: expected what capture() returns")
    return event.event


class Base:
    def __init__(
        self, group: Any, asked_bytes: int, timeout_ms: int = 0, masks: bool = False
    ) -> None:
        """Variables win over arguments, which callers seldom mean for ferry.

        A caller that asks for more than the default window gets it, as far as ferry can use it.
        DeepEP's callers never ask whether a call has failed, so without masks a failure traps.
        """
        with refusal_shared(group):
            default = ferry.window_bytes(2048)
        larger = asked_bytes > default and not os.environ.get("FERRY_WINDOW_BYTES", "").strip()
        #: The ferry group, whose check() and stats() may be of use.
        self.core = ferry.Group(
            group,
            window_bytes=asked_bytes if larger else 0,
            timeout_ms=0 if os.environ.get("FERRY_TIMEOUT_MS", "").strip() else timeout_ms,
            masks=masks,
            traps=not masks,
        )
        self.runtime: Runtime | None = Runtime(self.core)
        self._device = self.core.device
        self._stream = torch.cuda.Stream(priority=-1) if self._device.type == "cuda" else None

    @uncompiled
    def destroy(self) -> None:
        self.core.destroy()
        self.runtime = None

    def get_comm_stream(self) -> Any:
        return self._stream or torch.cpu.current_stream()

    def _call(
        self, asynchronous: bool, previous: Event = None, aside: bool = False, also: Event = None
    ) -> Call:
        if previous is not None or also is not None:
            previous = _handle_of("previous_event", previous)
            also = _handle_of("previous_event_before_epilogue", also)
        if asynchronous or aside or previous or also:
            return Overlapped(self._stream, asynchronous, previous, also)
        return _IN_LINE

    def _empty(self, dtype: torch.dtype, *size: int) -> Tensor:
        """torch parses loose sizes much faster than a tuple of them."""
        return torch.empty(*size, dtype=dtype, device=self._device)

    def _rows(self, x: Any, tokens: int | None = None) -> tuple[Tensor, Tensor | None, int]:
        """`x` is rows, or a pair of rows and their scales. Returns both, and the tokens."""
        if not isinstance(x, (tuple, list)):
            x = x, None
        elif len(x) != 2:
            raise ValueError(f"x has {len(x)} parts: expected a tensor, or rows and their scales")
        tokens, _ = _checks.tensor("x", x[0], self._device, None, (tokens, None), "rows")
        _checks.scales("x[1], the scales,", x[1], self._device, tokens)
        return x[0], x[1], tokens

    def _local_experts(self, name: str, experts: Any) -> int:
        if _checks.whole(name, experts, 1) % self.core.ranks:
            raise ValueError(f"{name} is {experts}: expected a multiple of {self.core.ranks} ranks")
        return int(experts) // self.core.ranks

    def _plan_of(self, handle: Any, kind: type, source: str) -> Plan:
        """A route holds no pointers, so a buffer that has replaced another can use its handles."""
        whole = handle if isinstance(handle, kind) else origin_of(handle)
        if not isinstance(whole, kind):
            raise TypeError(f"handle is {type(handle).__name__}: expected what {source} returned")
        plan: Plan = whole.plan  # type: ignore[attr-defined]
        if plan.group is not self.core:
            plan = copy.copy(plan)
            plan.group = self.core
        return plan

    def _combine(
        self,
        plan: Plan,
        x: Tensor,
        weights: Tensor | None,
        bias: Any,
        flags: int,
        sms: int,
        when: When,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Adds each token's rows, unweighted. `weights` is a second payload."""
        device, tokens, topk = self._device, plan.shape.tokens, plan.shape.topk
        # Expanded rows may end with the last token's. The library checks that they do not before.
        expanded = plan.shape.layout == _library.PER_EXPERT
        sizes = None if expanded else plan.rows, None
        rows, hidden = _checks.tensor("x", x, device, _checks.BF16, sizes, "rows")
        if weights is not None:
            slots = (rows,) if expanded else (rows, topk)
            _checks.tensor("topk_weights", weights, device, _checks.FLOAT, slots)
        biases = _checks.biases(bias, device, (tokens, hidden))
        with self._call(*when) as call:
            out, back, grads = x.new_empty(tokens, hidden), None, None
            if weights is not None:
                back = weights.new_empty(tokens, topk)
                grads = weights, back
            missing = max(plan.rows - rows, 0)
            plan.combine(
                x, out, biases=biases, grads=grads, missing_rows=missing, flags=flags, sms=sms
            )
            return out, back, call.end(x, weights, out, back, *biases, *plan.memory)


def _slots(plan: Plan) -> tuple[int, ...]:
    """The sizes of the received ids and weights."""
    per_expert = plan.shape.layout == _library.PER_EXPERT
    return (plan.rows,) if per_expert else (plan.rows, plan.shape.topk)


def arrivals(
    plan: Plan,
    x: Tensor,
    scales: Tensor | None,
    with_ids: bool = False,
    weights: Tensor | None = None,
    by_column: bool = False,
) -> Arrivals:
    """Room to receive the like of each tensor that is given, and ids of the route's type."""
    rows, slots = plan.rows, _slots(plan)
    id_type = torch.int64 if plan.shape.id_bytes == 8 else torch.int32
    if scales is not None and by_column:
        scales = scales.new_empty(scales.shape[1], (rows + 3) // 4 * 4).t()[:rows]
    elif scales is not None:
        scales = scales.new_empty(rows, scales.shape[1])
    return (
        x.new_empty(rows, x.shape[1]),
        scales,
        x.new_empty(*slots, dtype=id_type) if with_ids else None,
        None if weights is None else weights.new_empty(*slots),
    )


def rows_of(out: Arrivals) -> Rows:
    return out[0] if out[1] is None else (out[0], out[1])
