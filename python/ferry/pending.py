"""Calls that run on their group's own stream, beside the caller's work."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import calls
from .group import Group

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif dataclasses.is_dataclass(value):
            yield from _tensors_in(*vars(value).values())


class Pending(Generic[Result]):
    """A call under way. Its inputs must not be changed before `wait`."""

    def __init__(self, result: Result, end: torch.cuda.Event | None = None) -> None:
        self._result, self._end = result, end

    def wait(self) -> Result:
        """Makes the current stream wait for the call, but not the host. Returns its result."""
        if self._end is not None:
            for tensor in _tensors_in(self._result):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            self._end.wait(torch.cuda.current_stream(self._end.device))
        return self._result


def _aside(group: Group, call: Callable[..., Result], *args: Any, **more: Any) -> Pending[Result]:
    """Autograd runs a backward on its forward's stream, so that goes there too."""
    stream = group.comm_stream
    if stream is None or torch.compiler.is_compiling():
        return Pending(call(*args, **more))
    stream.wait_stream(torch.cuda.current_stream(group.device))
    with torch.cuda.stream(stream):
        result = call(*args, **more)
    for tensor in _tensors_in(*args, *more.values()):
        tensor.record_stream(stream)
    return Pending(result, stream.record_event())


def _dispatching(
    call: Callable[Concatenate[Group, Arguments], Result],
) -> Callable[Concatenate[Group, Arguments], Pending[Result]]:
    def dispatch_async(
        group: Group, /, *args: Arguments.args, **more: Arguments.kwargs
    ) -> Pending[Result]:
        """As `dispatch`, after the current stream's work so far and beside its later work.

        Without `max_tokens` or `rows`, the host still waits for the counts. Under torch.compile
        and on CPU ranks it is a plain call.
        """
        return _aside(group, call, group, *args, **more)

    return dispatch_async


def _combining(
    call: Callable[Concatenate[Tensor, calls.Received, Arguments], Tensor],
) -> Callable[Concatenate[Tensor, calls.Received, Arguments], Pending[Tensor]]:
    def combine_async(
        x: Tensor, received: calls.Received, /, *args: Arguments.args, **more: Arguments.kwargs
    ) -> Pending[Tensor]:
        """As `combine`, in the way of `dispatch_async`."""
        return _aside(calls.route_of(received).group, call, x, received, *args, **more)

    return combine_async


dispatch_async, combine_async = _dispatching(calls.dispatch), _combining(calls.combine)
