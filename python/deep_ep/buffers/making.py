"""How a V2 dispatch makes its route, and the handle that describes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferry import _checks, _library
from ferry._shape import worst_rows
from ferry._transfer import Plan, Sending

from .handles import EPHandle


class Making:
    """A new route, from before its dispatch until it has a handle."""

    def __init__(self, plan: Plan, ids: Tensor, sending: Sending, align: int, waits: bool) -> None:
        self.plan, core, shape = plan, plan.group, plan.shape
        self.align, self.expand = align, shape.layout == _library.PER_EXPERT
        self.by_rank, self.by_expert = plan.want("rank_tokens"), plan.want("expert_rows")
        self.starts = plan.want("starts") if self.expand else None
        self.counts: Sequence[int] = ()
        self.places: Tensor | None = None
        self.worst: int | None = None
        if waits:
            rows, by_rank, self.counts = plan.count(ids, sending)
            self.tokens = sum(by_rank)
        else:
            self.tokens = core.ranks * shape.max_tokens
            self.worst = worst_rows(core, shape._replace(layout=_library.PER_EXPERT, align=align))
            rows = self.worst if self.expand else self.tokens
            _checks.whole("the rows for num_max_tokens_per_rank", rows)
        plan.hold(rows, sending)
        if self.expand:
            self.places = self.by_rank.new_empty(self.tokens, shape.topk)
            sending.out_places = self.places.data_ptr()

    def _aligned(self, n: Any) -> Any:
        return n if self.align == 1 else (n + (self.align - 1)) // self.align * self.align

    def handle(self, ids: Tensor, sms: int, nodes: int) -> EPHandle:
        by_rank, shape = self.by_rank, self.plan.shape
        if nodes > 1:
            by_rank = by_rank.view(nodes, -1).sum(0, dtype=torch.int32)
        if self.starts is not None:
            ends = self.starts[:-1] + self.by_expert
        else:
            ends = self._aligned(self.by_expert).cumsum(0, dtype=torch.int32)
        counts = [*map(self._aligned, self.counts)] if self.align > 1 else [*self.counts]
        return EPHandle(
            plan=self.plan,
            do_expand=self.expand,
            num_experts=shape.experts,
            expert_alignment=self.align,
            num_max_tokens_per_rank=shape.max_tokens,
            num_sms=sms,
            topk_idx=ids,
            num_recv_tokens=self.tokens,
            num_expanded_tokens=sum(counts) if self.worst is None else self.worst,
            num_recv_tokens_per_expert_list=counts,
            num_unaligned_recv_tokens_per_expert=self.by_expert,
            psum_num_recv_tokens_per_scaleup_rank=by_rank.cumsum(0, dtype=torch.int32),
            psum_num_recv_tokens_per_expert=ends,
            dst_buffer_slot_idx=self.by_rank.new_empty(0),
            places=self.places,
        )
