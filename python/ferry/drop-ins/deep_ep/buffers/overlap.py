"""Calls that run on the communication stream, beside the caller's work."""

from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..utils.event import EventHandle, EventOverlap
from .plan import Plan

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Event = EventOverlap | EventHandle | None


def _event_of(name: str, event: Event) -> EventHandle | None:
    if event is None or isinstance(event, EventHandle):
        return event
    if not isinstance(event, EventOverlap):
        raise TypeError(f"{name} is {type(event).__name__}: expected what capture() returns")
    return event.event


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """All that a call touches is among its arguments and results, or in their tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, Plan):
            found += value.memory
        elif isinstance(value, tuple):
            found += tensors_in(value)
    return found


def placed(
    work: Callable[Arguments, Result],
    stream: torch.cuda.Stream | None,
    overlap: EventOverlap,
    asynchronous: bool,
    previous: Event = None,
    aside: bool = False,
    also: Event = None,
) -> Callable[Arguments, Result]:
    """`work` itself if nothing can overlap it, so that it stays on the current stream.

    Otherwise it runs on `stream`, after `previous` or else after the current stream's work, and
    after `also`. It allocates there too: memory that the caller's stream has freed may still be in
    use. If it is asynchronous, `overlap` gets its event.
    """
    if previous is not None or also is not None:
        previous = _event_of("previous_event", previous)
        also = _event_of("previous_event_before_epilogue", also)
    if asynchronous or aside or previous or also:
        return _overlapped(work, stream, overlap if asynchronous else None, previous, also)
    return work


def _overlapped(
    work: Callable[Arguments, Result],
    stream: torch.cuda.Stream | None,
    overlap: EventOverlap | None,
    previous: EventHandle | None,
    also: EventHandle | None,
) -> Callable[Arguments, Result]:
    def and_event(*args: Arguments.args, **more: Arguments.kwargs) -> Result:
        result = work(*args, **more)
        if overlap is not None:
            overlap.event = EventHandle()
        return result

    if stream is None:
        return and_event

    def on_stream(*args: Arguments.args, **more: Arguments.kwargs) -> Result:
        callers = torch.cuda.current_stream(stream.device)
        if previous is None:
            stream.wait_stream(callers)
        torch.cuda.set_stream(stream)
        try:
            for event in filter(None, (previous, also)):
                event.current_stream_wait()
            result = and_event(*args, **more)
        finally:
            torch.cuda.set_stream(callers)
            if overlap is None:
                callers.wait_stream(stream)
        for tensor in tensors_in((*args, *more.values(), result)):
            tensor.record_stream(stream)
            tensor.record_stream(callers)
        return result

    return on_stream
