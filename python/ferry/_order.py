"""Keeps a group's calls in their order on the GPU, whichever streams they are made on."""

import ctypes
import functools
from typing import Any

import torch


@functools.cache
def _capture_query() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2


def _capture_of(stream: torch.cuda.Stream) -> int:
    """The id of the capture that a stream is in, or 0. torch cannot tell two captures apart."""
    status, number = ctypes.c_int(), ctypes.c_uint64()
    pointer = ctypes.c_void_p(stream.cuda_stream)
    _capture_query()(pointer, ctypes.byref(status), ctypes.byref(number), None, None, None)
    return number.value if status.value else 0


def stream_follow(stream: torch.cuda.Stream, earlier: torch.cuda.Stream | None) -> None:
    """A capture can neither wait for work outside it, nor be waited for from there."""
    if earlier is not None and _capture_of(earlier) == _capture_of(stream):
        stream.wait_stream(earlier)


class Order:
    """A call on another stream waits for the last call, and not for the work after that.

    An event costs the host, so calls record one only once the stream has changed. The replays of a
    graph record none: once there is a graph, a call outside it waits for the whole last stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: The last call's stream, its address, and that as the library takes it.
        self.stream: torch.cuda.Stream | None = None
        self.address: int | None = None
        self.pointer = ctypes.c_void_p()
        self._has_graph = False
        self._end: torch.cuda.Event | None = None
        #: The capture in which `_end` was recorded, or 0. None if it is not the last call's.
        self._end_capture: int | None = None

    def stream_change(self) -> None:
        stream, last = torch.cuda.current_stream(self._device), self.stream
        self.stream = stream
        self.address = self.pointer.value = stream.cuda_stream
        if last is None:
            return
        self._end = self._end or torch.cuda.Event()
        if _capture_of(stream) == self._end_capture:
            stream.wait_event(self._end)
        else:
            stream_follow(stream, last)
        self._end_capture = None

    def call_end(self, stream: torch.cuda.Stream) -> None:
        is_captured = torch._C._cuda_isCurrentStreamCapturing()
        self._has_graph |= is_captured
        self._end_capture = None
        if self._end is not None and (is_captured or not self._has_graph):
            self._end.record(stream)
            self._end_capture = _capture_of(stream) if is_captured else 0
