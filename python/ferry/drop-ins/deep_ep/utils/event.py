"""Events. Without a GPU they do nothing, since a CPU rank's calls end before they return."""

from collections.abc import Callable
from typing import Any

import torch

from .compiler import uncompiled


class EventHandle:
    """A point in the current stream."""

    #: Runs once, when a stream first waits for it.
    on_wait: Callable[[], None] | None = None

    @uncompiled
    def __init__(self) -> None:
        self.event = (
            torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None
        )

    @uncompiled
    def current_stream_wait(self) -> None:
        if self.event is not None:
            torch.cuda.current_stream().wait_event(self.event)
        if self.on_wait is not None:
            self.on_wait()
            self.on_wait = None


class EventOverlap:
    """The end of an asynchronous call, or nothing. Leaving a `with` block waits for it."""

    _release_on_exit = False
    _hook: Callable[[], Any] | None = None

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns what the hook does, which for a deferred call is its results."""
        if self.event is None:
            raise RuntimeError("there is no event to wait for: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = self.extra_tensors = None
        return result

    wait = current_stream_wait

    def settle(self) -> None:
        """Orders the current stream after the call, and leaves the hook alone."""
        if self.event is not None:
            self.event.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        """It runs once, after the next wait."""
        if self._hook is not None:
            raise RuntimeError("hook_after_wait: this event has a hook already")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._release_on_exit)
        self._release_on_exit = False
