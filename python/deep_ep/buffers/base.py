"""What both buffers are: a ferry group, and a stream on which its calls can overlap others."""

import os
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _checks
from ferry._transfer import Plan

from ..utils.event import EventHandle, EventOverlap

Rows = Tensor | tuple[Tensor, Tensor]
Event = EventOverlap | EventHandle | None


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
    """A block that runs after `previous`, or else after the current stream's work.

    One that nothing can overlap stays on the current stream. Any other runs on `stream`, and also
    allocates there: memory that the caller's stream has freed may still be in use. The block lists
    the tensors that it touches, and finds its event in `overlap` afterwards.
    """

    def __init__(
        self,
        stream: torch.cuda.Stream | None,
        asynchronous: bool,
        previous: Event,
        aside: bool,
        also: Event,
    ) -> None:
        self.tensors: list[Tensor | None] = []
        self.overlap = EventOverlap()
        self._asynchronous = asynchronous
        self._previous = _handle_of("previous_event", previous)
        self._also = _handle_of("previous_event_before_epilogue", also)
        self._stream = stream if asynchronous or aside or self._previous or self._also else None

    def __enter__(self) -> "Call":
        if self._stream is not None:
            self._callers = torch.cuda.current_stream(self._stream.device)
            if self._previous is None:
                self._stream.wait_stream(self._callers)
            torch.cuda.set_stream(self._stream)
            for event in filter(None, (self._previous, self._also)):
                event.current_stream_wait()
        return self

    def __exit__(self, *_: object) -> None:
        if self._asynchronous:
            self.overlap.event = EventHandle()
        if self._stream is None:
            return
        torch.cuda.set_stream(self._callers)
        if not self._asynchronous:
            self._callers.wait_stream(self._stream)
        for tensor in self.tensors:
            if tensor is not None:
                tensor.record_stream(self._stream)
                tensor.record_stream(self._callers)


def _handle_of(name: str, event: Event) -> EventHandle | None:
    if event is None or isinstance(event, EventHandle):
        return event
    if not isinstance(event, EventOverlap):
        raise TypeError(f"{name} is {type(event).__name__}: expected what capture() returns")
    return event.event


class Base:
    def __init__(self, group: Any, asked_bytes: int, timeout_ms: int = 0) -> None:
        """Variables win over arguments, which callers seldom mean for ferry.

        A caller that asks for more than the default window gets it, as far as ferry can use it.
        """
        default = ferry.window_bytes(2048)
        larger = asked_bytes > default and not os.environ.get("FERRY_WINDOW_BYTES", "").strip()
        #: The ferry group, whose check() and stats() may be of use.
        self.core = ferry.Group(
            group,
            window_bytes=asked_bytes if larger else 0,
            timeout_ms=0 if os.environ.get("FERRY_TIMEOUT_MS", "").strip() else timeout_ms,
        )
        self.runtime: Runtime | None = Runtime(self.core)
        self._device = self.core.device
        self._stream = torch.cuda.Stream(priority=-1) if self._device.type == "cuda" else None

    def destroy(self) -> None:
        self.core.destroy()
        self.runtime = None

    def get_comm_stream(self) -> Any:
        return self._stream or torch.cpu.current_stream()

    def _call(
        self, asynchronous: bool, previous: Event = None, aside: bool = False, also: Event = None
    ) -> Call:
        return Call(self._stream, asynchronous, previous, aside, also)

    def _empty(self, dtype: torch.dtype, *size: int) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def _rows(self, x: Any, tokens: int | None = None) -> tuple[Tensor, Tensor | None]:
        """`x` is rows, or a pair of rows and their scales."""
        if isinstance(x, (tuple, list)) and len(x) != 2:
            raise ValueError(f"x has {len(x)} parts: expected a tensor, or rows and their scales")
        rows, scales = x if isinstance(x, (tuple, list)) else (x, None)
        _checks.tensor("x", rows, self._device, None, (tokens, None), "rows")
        return rows, _checks.scales("x[1], the scales,", scales, self._device, rows.shape[0])

    def _ids(self, topk_idx: Any, tokens: int | None = None) -> Tensor:
        ids = _checks.tensor("topk_idx", topk_idx, self._device, _checks.ID_TYPES, (tokens, None))
        if not 1 <= ids.shape[1] <= 32:
            raise ValueError(f"topk_idx has shape {list(ids.shape)}: a token has 1 to 32 experts")
        return ids

    def _local_experts(self, name: str, experts: Any) -> int:
        if _checks.whole(name, experts, 1) % self.core.ranks:
            raise ValueError(f"{name} is {experts}: expected a multiple of {self.core.ranks} ranks")
        return int(experts) // self.core.ranks

    def _plan_of(self, handle: Any, kind: type, source: str) -> Plan:
        """A route holds no pointers, so a buffer that has replaced another can use its handles."""
        if not isinstance(handle, kind):
            raise TypeError(f"handle is {type(handle).__name__}: expected what {source} returned")
        plan: Plan = handle.plan  # type: ignore[attr-defined]
        if plan.group is not self.core:
            moved = Plan(self.core, plan.shape, plan.send_part)
            moved.hold(plan.rows, plan.recv_part)
            return moved
        return plan


def rows_of(x: Tensor, scales: Tensor | None) -> Rows:
    return x if scales is None else (x, scales)
