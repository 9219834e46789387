"""V1's `Buffer`."""

from typing import Any

import torch
from torch import Tensor

from ferry import _checks
from ferry._bootstrap import refusal_shared

from ..config import Config
from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .base import core_of
from .hints import hinted, size_hint
from .low_latency import LowLatency
from .normal import Normal
from .scratch import Untouched

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap"]


class Buffer(Normal, LowLatency):
    """One ferry group, which serves both modes at any time. Creating it is collective."""

    num_sms: int = 20

    @uncompiled
    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("either group or comm must be given")
        self.group = comm if group is None else group
        with refusal_shared(self.group):
            self.num_nvl_bytes = _checks.whole("num_nvl_bytes", num_nvl_bytes, most=1 << 39)
            self.num_rdma_bytes = _checks.whole("num_rdma_bytes", num_rdma_bytes, most=1 << 39)
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        asked = self.num_nvl_bytes + self.num_rdma_bytes
        core = core_of(self.group, asked, hinted(self.num_rdma_bytes), masks=enable_shrink)
        super().__init__(core, enable_shrink)
        self.rank, self.group_size = self.core.rank, self.core.ranks
        self._scratch: dict[bool, Tensor] = {}

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask in order to learn whether there is FP8, which ferry has everywhere."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = _checks.whole("new_num_sms", new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """A buffer that is made with these bytes gets a window for this shape."""
        return size_hint(num_ranks, num_max_dispatch_tokens_per_rank, hidden)

    @uncompiled
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Memory of the size asked for at creation. Not the window, which must not be reset.

        It is allocated at its first use other than `zero_()`.
        """
        asked = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        first = _checks.whole("offset", offset, most=asked // dtype.itemsize)
        rest = asked // dtype.itemsize - first
        sizes = torch.Size([rest] if size is None else size)
        count = _checks.whole("size", sizes.numel(), most=rest)

        def view() -> Tensor:
            if use_rdma_buffer not in self._scratch:
                self._scratch[use_rdma_buffer] = self._empty(torch.uint8, asked).zero_()
            part = self._scratch[use_rdma_buffer][first * dtype.itemsize :]
            return part[: count * dtype.itemsize].view(dtype).view(sizes)

        if size is not None or use_rdma_buffer in self._scratch:
            return view()
        return Untouched.of(self._empty(dtype, 1).zero_()[0], sizes, view)
