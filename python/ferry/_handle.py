"""A group's life, and the order of its calls."""

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import _arrays, _library
from ._library import lib
from ._order import Order

_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


def destroyed() -> _library.Error:
    return _library.Error("the group has been destroyed")


def _destroy(
    handle: ctypes.c_void_p, locks: list[Any], lives: list[_arrays.Life], device: torch.device
) -> None:
    with locks[0], locks[1]:
        handle.value = None
    is_leased = weakref.ref(lives.pop())
    # The library would have waited. A GPU that has failed has nothing left to wait for.
    if is_leased() and device.type == "cuda":
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize(device)


def _locks_renew() -> None:
    """In a forked child, which gets the library's error, and must not wait for a lock before."""
    for handle in _handles:
        handle._locks[:] = threading.RLock(), threading.RLock()


os.register_at_fork(after_in_child=_locks_renew)


class Handle:
    """Owns a `struct ferry_group`, and lets threads and streams take turns at it."""

    device: torch.device
    #: What a signal's handler, or the all-gather, has raised inside the library.
    _raised: list[BaseException]

    def _hold(self, handle: ctypes.c_void_p, poll: object) -> None:
        self._handle = handle
        # A call holds the first while it waits, so whatever must not wait takes the second.
        self._locks: list[Any] = [threading.RLock(), threading.RLock()]
        self._order = Order(self.device)
        self._index: int | None = self.device.index
        #: The current stream's address. torch's public way builds an object, which is slow.
        self.stream: Callable[[], int | None] = lambda: None
        if self._index is not None:
            self.stream = partial(torch._C._cuda_getCurrentRawStream, self._index)
        #: A list, so that `_destroy` can drop it.
        self._lives = [_arrays.Life(self._handle.value, poll)]
        self._finalize = weakref.finalize(
            self, _destroy, self._handle, self._locks, self._lives, self.device
        )
        _handles.add(self)

    def destroy(self) -> None:
        """Waits for the GPU and frees the group, as garbage collection and exit also do.

        If tensors from `empty` are left, the group's memory and threads go with the last of them.
        """
        # A signal's handler may have interrupted a call, which still needs the group.
        if self._locks[0]._is_owned():
            self.abort()
            return
        self._finalize()
        if self._raised:
            raise self._raised.pop()

    @property
    def alive(self) -> bool:
        return self._finalize.alive

    def check(self) -> None:
        """Raises the group's first failure. On a GPU, synchronise before you ask."""
        self.ask(lib.ferry_group_error, at_once=True)

    def abort(self) -> None:
        """From any thread: ends this rank's waits. Its calls, and soon all ranks', raise."""
        with self._locks[1]:
            if self._handle:
                self.ask(lib.ferry_group_abort, at_once=True)

    @property
    def address(self) -> int:
        """Of the `struct ferry_group`, for an extension that includes ferry_device.cuh."""
        if not self._handle.value:
            raise destroyed()
        return self._handle.value

    def _unlocked(self, function: Any, *args: Any) -> None:
        """For a call that may block beside others. It holds only the group's life."""
        with self._locks[1]:
            address, _life = self.address, self._life()
        result = function(address, *args)
        if self._raised:
            raise self._raised.pop()
        if result:
            raise _library.failure(result)

    def _life(self) -> _arrays.Life:
        if not self._handle:
            raise destroyed()
        return self._lives[0]

    def ask(self, function: Any, *args: Any, at_once: bool = False) -> None:
        """Makes a call of the library. One `at_once` never blocks, and does not wait its turn."""
        with self._locks[at_once]:
            if not self._handle:
                raise destroyed()
            result = function(self._handle, *args)
            if self._raised and not at_once:
                raise self._raised.pop()
            if result:
                raise _library.failure(result)

    def exclusive(self) -> Any:
        """For `with`: no other thread's call comes between those of the block."""
        return self._locks[0]

    def enqueue(self, function: Any, args: tuple[Any, ...], *more: Any) -> torch.cuda.Stream | None:
        """Runs function(group, *args, stream, *more) after the last call, whatever its stream.

        Returns the stream, which is the current one.
        """
        with self._locks[0]:
            if not self._handle:
                raise destroyed()
            order = self._order
            if self.stream() != order.address:
                order.stream_change()
            result = function(self._handle, *args, order.pointer, *more)
            if order.stream is not None:
                order.call_end(order.stream)
            if self._raised:
                raise self._raised.pop()
            if result:
                raise _library.failure(result)
            return order.stream

    def enqueue_on(
        self, stream: torch.cuda.Stream | None, function: Any, args: tuple[Any, ...]
    ) -> None:
        if stream is None or stream.cuda_stream == self.stream():
            self.enqueue(function, args)
            return
        with torch.cuda.stream(stream):
            self.enqueue(function, args)
