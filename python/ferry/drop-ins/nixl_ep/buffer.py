"""nixl_ep.Buffer. Its ferry group has a place for each rank that it may ever have."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

import ferry
from deep_ep.buffers.base import Runtime, timeout_of
from deep_ep.buffers.hints import Expected, hinted, size_hint
from deep_ep.buffers.low_latency import LowLatency, masks_lift
from deep_ep.utils.compiler import uncompiled
from ferry import _checks

from . import meeting


class _Calls(LowLatency):
    """Fewer experts than all places hold give shorter sections."""

    def __init__(self, core: ferry.Group, local: int) -> None:
        super().__init__(core, enable_shrink=True)
        self._local = local

    def _local_experts(self, name: str, experts: Any) -> int:
        if _checks.whole(name, experts, 1, self._local * self.core.ranks) % self._local:
            raise ValueError(f"{name} is {experts}: expected a multiple of {self._local} a rank")
        return self._local


def _forwarded(name: str) -> Any:
    return property(attrgetter(f"_calls.{name}"))


class Buffer:
    """It has a group from its first `connect_ranks` on."""

    def __init__(
        self,
        disable_ll_nvlink: bool = False,
        explicitly_destroy: bool = False,
        rank: int = 0,
        low_latency_mode: bool = True,
        group: Any = None,
        comm: Any = None,
        tcp_store_group: Any = None,
        timeout_ms: int = 0,
    ) -> None:
        if not low_latency_mode:
            raise NotImplementedError("nixl_ep on ferry has low-latency mode only: use deep_ep")
        if tcp_store_group is None and group is None:
            raise ValueError("tcp_store_group and group are both None: ranks meet by a store")
        self.rank, self.group_size = _checks.whole("rank", rank), 0
        self.tcp_store_group = tcp_store_group
        if tcp_store_group is None:
            self.tcp_store_group = PrefixStore("nixl_ep", group.get_group_store())
        self._made: _Calls | None = None
        self._timeout_ms = timeout_of(timeout_ms)
        self._local, self._expected, self._secret = 0, Expected(), ""
        #: The ranks that it has connected, and those of them that wait to be unmasked.
        self._connected: set[int] = set()
        self._staged: set[int] = set()

    @property
    def _calls(self) -> _Calls:
        if self._made is None:
            raise RuntimeError("the buffer has no ranks yet: call connect_ranks first")
        return self._made

    @property
    def core(self) -> ferry.Group:
        return self._calls.core

    @property
    def runtime(self) -> Runtime | None:
        return self._made.runtime if self._made else None

    dispatch, combine = _forwarded("low_latency_dispatch"), _forwarded("low_latency_combine")
    get_next_combine_buffer = _forwarded("get_next_low_latency_combine_buffer")
    query_mask_buffer = _forwarded("low_latency_query_mask_buffer")
    get_comm_stream = _forwarded("get_comm_stream")

    @staticmethod
    def get_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return size_hint(num_ranks, num_max_dispatch_tokens_per_rank, hidden)

    get_low_latency_buffer_size_hint = get_rdma_size_hint

    def update_memory_buffers(
        self, num_ranks: int, num_experts_per_rank: int, num_rdma_bytes: int
    ) -> None:
        if self._connected:
            raise RuntimeError("update_memory_buffers must come before connect_ranks")
        self.group_size = _checks.whole("num_ranks", num_ranks, self.rank + 1)
        self._local = _checks.whole("num_experts_per_rank", num_experts_per_rank, 1)
        self._expected = hinted(num_rdma_bytes)

    def set_tcp_store_group(self, tcp_store_group: Any) -> None:
        self.tcp_store_group = tcp_store_group

    def _ranks_of(self, ranks: Iterable[int]) -> set[int]:
        if not self.group_size:
            raise RuntimeError("update_memory_buffers must come first")
        return {_checks.whole("a rank", rank, 0, self.group_size - 1) for rank in ranks}

    def _group_make(self, store: Any, ranks: list[int]) -> ferry.Group:
        joins = meeting.is_running(store, self.rank, ranks)
        self._secret = meeting.secret_from(store)
        if joins:
            return ferry.Group.join(store, self.rank, self._secret, timeout_ms=self._timeout_ms)
        return ferry.Group(
            meeting.founders(store, self.rank, ranks),
            max_tokens=self._expected.max_tokens,
            hidden=self._expected.hidden,
            timeout_ms=self._timeout_ms,
            masks=True,
            capacity=self.group_size,
            secret=self._secret,
        )

    @uncompiled
    def connect_ranks(self, remote_ranks: Iterable[int], activate: bool = True) -> None:
        """Blocks until those ranks have made it too. Without `activate` they stay masked."""
        new, store = (
            self._ranks_of([*remote_ranks, self.rank]) - self._connected,
            self.tcp_store_group,
        )
        if not new:
            return
        if store is None:
            raise RuntimeError("the buffer has no store: call set_tcp_store_group first")
        if self._connected:
            meeting.running_tell(store, self._secret)
            self.core.admit(store, new)
            if activate:
                self._lift(new)
        else:
            self._made = _Calls(self._group_make(store, sorted(new)), self._local)
            meeting.running_tell(store, self._secret)
            for rank in () if activate else new - {self.rank}:
                self.core.mask(rank)
        self._connected |= new
        self._staged |= set() if activate else new - {self.rank}

    @uncompiled
    def disconnect_ranks(self, remote_ranks: Iterable[int]) -> None:
        """A rank that names itself leaves."""
        gone = self._ranks_of(remote_ranks)
        if self.rank in gone:
            self.destroy()
            return
        self._connected -= gone
        self._staged -= gone
        self._idle_mask()

    def _idle_mask(self) -> None:
        for rank in self._staged | set(range(self.group_size)) - self._connected:
            self.core.mask(rank)

    def _lift(self, ranks: set[int]) -> None:
        masks_lift(self.core, ranks)
        self._staged -= ranks

    @uncompiled
    def update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Local. To unmask a rank that is masked, all ranks call it between the same two calls."""
        (rank,) = self._ranks_of([rank_to_mask])
        if mask:
            self.core.mask(rank)
        elif rank not in self._connected or rank == self.rank:
            raise ValueError(f"rank {self.rank} cannot unmask rank {rank}: it has not connected it")
        elif self.core.masked()[rank]:
            self._lift({rank})

    @uncompiled
    def clean_mask_buffer(self) -> None:
        """Local. The next call admits the connected ranks that have made this one too."""
        self.core.reset_masks()
        self._idle_mask()

    @uncompiled
    def destroy(self) -> None:
        if self._made:
            self._made.destroy()

    def barrier(self) -> None:
        self.core.barrier()

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Callers zero it after a fault. ferry's window needs none of that, so this is not it."""
        return torch.empty(size or 0, dtype=dtype, device=self.core.device)

    def clean_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        self.core.check()
