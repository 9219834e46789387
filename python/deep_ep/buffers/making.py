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

    def __init__(
        self, plan: Plan, ids: Tensor, sending: Sending, align: int, waits: bool, period: int
    ) -> None:
        self.plan, core, shape = plan, plan.group, plan.shape
        self.align, self.expand = align, shape.layout == _library.PER_EXPERT
        self.by_expert = plan.want("expert_rows")
        self.sums, self.ends = self.by_expert.new_empty(period), torch.empty_like(self.by_expert)
        plan.give(
            rank_sums=self.sums, rank_period=period, expert_ends=self.ends, expert_align=align
        )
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
            self.places = self.sums.new_empty(self.tokens, shape.topk)
            sending.out_places = self.places.data_ptr()

    def _aligned(self, n: Any) -> Any:
        return n if self.align == 1 else (n + (self.align - 1)) // self.align * self.align

    def handle(self, ids: Tensor, sms: int) -> EPHandle:
        shape = self.plan.shape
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
            psum_num_recv_tokens_per_scaleup_rank=self.sums,
            psum_num_recv_tokens_per_expert=self.ends,
            dst_buffer_slot_idx=self.sums.new_empty(0),
            places=self.places,
        )
