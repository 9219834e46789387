"""Handles: a ferry route, and what DeepEP's callers may read of it.

What no framework reads is worked out when it is read, so that a call launches nothing for it.
Even a view takes time to make, so the kernel's own tables also get theirs when they are first read.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

import ferry

from ..utils.compiler import uncompiled
from ..utils.event import EventOverlap
from .plan import Plan

Value = TypeVar("Value")


class _lazy(Generic[Value]):
    """As functools.cached_property, without the lock that torch.compile cannot trace."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make, self._name, self.__doc__ = make, make.__name__, make.__doc__

    def __get__(self, handle: Any, _kind: object = None) -> Value:
        if handle is None:
            return self  # type: ignore[return-value]
        value = self._make(handle)
        setattr(handle, self._name, value)
        return value


class _Handle:
    overlap: EventOverlap

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Its tensors are whole only after its call, and the copies then need no event."""
        self.overlap.settle()
        twin = memo[id(self)] = copy.copy(self)
        memo[id(self.overlap)] = EventOverlap()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def counts_aligned(counts: Sequence[int], align: int) -> list[int]:
    if align == 1:
        return list(counts)
    return [(count + align - 1) // align * align for count in counts]


class _Number(int):
    """An item of a V1 handle that leads back to it, from any tuple that is made of its items."""

    origin: "_Items"


def origin_of(handle: Any) -> Any:
    items = handle if isinstance(handle, tuple | list) else ()
    return next((item.origin for item in items if isinstance(item, _Number)), None)


class _Items(_Handle, Sequence[Any]):
    """Reads like V1's tuple."""

    def _item(self, index: int) -> Any:
        raise NotImplementedError

    def _number(self, value: int) -> int:
        number = _Number(value)
        number.origin = self
        return number

    @uncompiled
    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        return tuple(map(self._item, places)) if isinstance(places, range) else self._item(places)


@dataclass(eq=False, repr=False)
class NormalHandle(_Items):
    plan: Plan
    group: ferry.Group
    is_token_in_rank: Tensor | None
    overlap: EventOverlap

    def __len__(self) -> int:
        return 6 if self.group.nodes == 1 else 10

    def _item(self, index: int) -> Any:
        group = self.group
        if index == (4 if group.nodes == 1 else 0):
            return self.is_token_in_rank
        if index == 1:
            return self._number(0)
        self.overlap.settle()
        counts = self.plan.counts[0] if self.plan.counts else self.plan.table("rank_tokens")
        sums = torch.as_tensor(counts, device=group.device).cumsum(0, dtype=torch.int32)
        if group.nodes > 1:
            return sums if index == 6 else None
        if index == 0:
            matrix = sums.new_full((group.ranks, group.ranks), -1)
            matrix[:, group.rank] = sums
            return matrix
        return self.plan.sources()[:, 1] if index == 3 else None


@dataclass(eq=False, repr=False)
class LowLatencyHandle(_Items):
    plan: Plan
    hidden: int
    overlap: EventOverlap

    def __len__(self) -> int:
        return 5

    def _item(self, index: int) -> Any:
        if index >= 2:
            shape = self.plan.front.shape
            return self._number((shape.max_tokens, self.hidden, shape.experts)[index - 2])
        self.overlap.settle()
        if index == 0:
            return self.plan.sources()[:, 1].view(self.plan.front.local, -1)
        counts = self.plan.table("source_rows").view(self.plan.front.local, -1).long()
        return (counts.cumsum(1) - counts) << 32 | counts


class Settings(NamedTuple):
    """What V2's handles of one form have in common. The last two are bounds."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    num_recv_tokens: int
    num_expanded_tokens: int


class EPHandle(_Handle):
    """V2's. Without the host's wait, the two numbers of tokens are the outputs' bounds."""

    token_metadata_at_forward = None
    channel_linked_list = None
    _metadata: Tensor | None = None

    def __init__(
        self, plan: Plan, settings: Settings, ids: Tensor | None, overlap: EventOverlap
    ) -> None:
        """`ids` is None if the plan has a copy."""
        self.plan, self._ids, self.overlap = plan, ids, overlap
        (
            self.do_expand,
            self.num_experts,
            self.expert_alignment,
            self.num_max_tokens_per_rank,
            self.num_sms,
            self.num_recv_tokens,
            self.num_expanded_tokens,
        ) = settings
        self.num_recv_tokens_per_expert_list: list[int] = []
        if counts := plan.counts:
            by_expert = counts_aligned(counts[1], self.expert_alignment)
            self.num_recv_tokens, self.num_expanded_tokens = sum(counts[0]), sum(by_expert)
            self.num_recv_tokens_per_expert_list = by_expert

    @_lazy
    def topk_idx(self) -> Tensor:
        if self._ids is not None:
            return self._ids
        shape, words = self.plan.front.shape, self.plan.table("ids_copy")
        ids = words.view(torch.int64) if shape.id_bytes == 8 else words
        return ids.view(shape.tokens, shape.topk)

    @_lazy
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self.plan.table("expert_rows")

    @_lazy
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self.plan.table("rank_sums")

    @_lazy
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        return self.plan.table("expert_ends")

    @_lazy
    def dst_buffer_slot_idx(self) -> Tensor:
        """Private to DeepEP, and a tensor for callers that move a handle's tensors about."""
        return self.plan.memory[0].new_empty(0)

    @_lazy
    def places(self) -> Tensor | None:
        return self.plan.places(self.num_recv_tokens) if self.do_expand else None

    @property
    @uncompiled
    def recv_src_metadata(self) -> Tensor:
        """For each token: source rank * M + source token; 0; each slot's expanded row, or -1."""
        if self._metadata is not None:
            return self._metadata
        self.overlap.settle()
        sources, places = self.plan.sources(), self.places
        if places is None:
            places = sources.new_full((len(sources), self.plan.front.shape.topk), -1)
        elif len(sources):
            sources = sources[self.token_rows()]
        else:
            sources = places.new_zeros(len(places), 2)
        token = sources[:, :1] * self.num_max_tokens_per_rank + sources[:, 1:]
        return torch.cat([token, torch.zeros_like(token), places], 1)

    @recv_src_metadata.setter
    def recv_src_metadata(self, metadata: Tensor) -> None:
        self._metadata = metadata

    def token_rows(self) -> Tensor:
        """Of an expanded handle: one row of each token. A spare token's is any."""
        assert self.places is not None
        return self.places.amax(1).clamp(0, max(self.plan.back.rows - 1, 0)).long()
