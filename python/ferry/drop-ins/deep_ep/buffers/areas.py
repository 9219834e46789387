"""Where the experts put their answers for a low-latency combine with `zero_copy`."""

import math

import torch
from torch import Tensor

import ferry
from ferry._order import stream_follow


class Area:
    """A combine reads it in place, so it is busy until the caller's stream has that call's end."""

    def __init__(self, core: ferry.Group, memory: Tensor) -> None:
        self._core, self._memory, self.rows = core, memory, memory
        self.busy = False
        #: The last one to have written it, or to have seen its combine end.
        self._stream: torch.cuda.Stream | None = None

    def take(self, size: tuple[int, ...]) -> "Area":
        if self.rows.shape != size:
            with torch.inference_mode(False):
                self.rows = self._memory[: math.prod(size)].view(size)
        earlier = self._stream
        self.stream_note()
        if self._stream is not None and self._stream is not earlier:
            stream_follow(self._stream, earlier)
        return self

    def stream_note(self) -> None:
        address = self._core.stream()
        if address is not None and (self._stream is None or self._stream.cuda_stream != address):
            self._stream = torch.cuda.current_stream(self._core.device)

    def release(self) -> None:
        """After its combine's hook, which runs on that call's own stream."""
        self.busy = False

    def release_here(self) -> None:
        """After the current stream has waited for its combine."""
        self.stream_note()
        self.busy = False


class Areas:
    """Pairs of registered arrays. None is freed before its buffer, since a graph may use it."""

    def __init__(self, core: ferry.Group) -> None:
        self._core = core
        #: By their elements. The first of a pair is the one that has been used less lately.
        self._pairs: dict[int, list[Area]] = {}

    def next(self, size: tuple[int, ...]) -> Area:
        """Collective if no pair is large enough, which depends on the sizes alone."""
        core, needed = self._core, math.prod(size)
        pair = next((pair for room, pair in self._pairs.items() if room >= needed), None)
        if pair is None:
            pair = [Area(core, core.empty(needed, dtype=torch.bfloat16)) for _ in range(2)]
            self._pairs[needed] = pair
        for area in pair:
            if not area.busy:
                if area is pair[0]:
                    pair.reverse()
                return area.take(size)
        # Ordinary memory gives the same results, and no other rank need know.
        return Area(core, torch.empty(size, dtype=torch.bfloat16, device=core.device))
