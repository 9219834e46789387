"""Handles: a ferry route, and what DeepEP's callers may read of it.

What no framework reads is worked out when it is read, so that a call launches nothing for it.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ferry._transfer import Plan

from ..utils.compiler import uncompiled
from ..utils.event import EventOverlap


class _Handle:
    overlap: EventOverlap

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Its tensors are whole only after its call, and the copies then need no event."""
        self.overlap.settle()
        twin = memo[id(self)] = copy.copy(self)
        memo[id(self.overlap)] = EventOverlap()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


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
    rank_tokens: Tensor | Sequence[int]
    is_token_in_rank: Tensor | None
    overlap: EventOverlap

    def __len__(self) -> int:
        return 6 if self.plan.group.nodes == 1 else 10

    def _item(self, index: int) -> Any:
        group = self.plan.group
        if index == (4 if group.nodes == 1 else 0):
            return self.is_token_in_rank
        if index == 1:
            return self._number(0)
        self.overlap.settle()
        sums = torch.as_tensor(self.rank_tokens, device=group.device).cumsum(0, dtype=torch.int32)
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
            shape = self.plan.shape
            return self._number((shape.max_tokens, self.hidden, shape.experts)[index - 2])
        self.overlap.settle()
        if index == 0:
            return self.plan.sources()[:, 1].view(self.plan.local, -1)
        counts = self.plan.source_rows().long()
        return (counts.cumsum(1) - counts) << 32 | counts


@dataclass(eq=False, repr=False)
class EPHandle(_Handle):
    """V2's. Without the host's wait, the two numbers of tokens are the outputs' bounds."""

    plan: Plan
    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    #: Private to DeepEP, and a tensor for callers that move a handle's tensors about.
    dst_buffer_slot_idx: Tensor
    places: Tensor | None
    overlap: EventOverlap = field(init=False)
    token_metadata_at_forward: None = None
    channel_linked_list: None = None
    _metadata: Tensor | None = field(default=None, init=False)

    @property
    @uncompiled
    def recv_src_metadata(self) -> Tensor:
        """For each token: source rank * M + source token; 0; each slot's expanded row, or -1."""
        if self._metadata is not None:
            return self._metadata
        self.overlap.settle()
        sources, places = self.plan.sources(), self.places
        if places is None:
            places = sources.new_full((len(sources), self.plan.shape.topk), -1)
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
        return self.places.amax(1).clamp(0, max(self.plan.rows - 1, 0)).long()

    def tensors(self) -> list[Tensor | None]:
        sums = self.psum_num_recv_tokens_per_scaleup_rank, self.psum_num_recv_tokens_per_expert
        return [self.topk_idx, self.places, *sums, *self.plan.memory]
