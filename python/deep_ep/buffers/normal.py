"""V1's normal mode: a row for each token and rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferry import _checks, _library
from ferry._shape import Shape
from ferry._transfer import Plan, Sending, is_as_tallied, tally

from ..config import Config
from ..utils.compiler import uncompiled
from ..utils.event import EventOverlap
from .base import Base, Event, Rows, When, arrivals, rows_of
from .handles import NormalHandle


class Normal(Base):
    num_sms: int

    def _sms(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"config is {type(config).__name__}: expected a Config")
        return _checks.whole("config.num_sms", self.num_sms if config is None else config.num_sms)

    @uncompiled
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Local. Tokens for each rank, node (None on one) and expert, and each token's ranks."""
        core = self.core
        _checks.ids("topk_idx", topk_idx, self._device)
        self._local_experts("num_experts", num_experts)
        with self._call(async_finish, previous_event, allocate_on_comm_stream) as call:
            counts, in_rank = tally(core, topk_idx, num_experts)
            overlap = call.end(topk_idx, counts, in_rank)
        # Autograd need not track these as views, which is all that "unsafe" means.
        sizes = core.ranks, core.nodes, num_experts
        per_rank, per_node, per_expert = counts.unsafe_split_with_sizes(sizes)
        return per_rank, per_node if core.nodes > 1 else None, per_expert, in_rank, overlap

    def _ids_of_ranks(self, is_token_in_rank: Tensor) -> Tensor:
        """Each rank stands for an expert. A token with too many gets an id that is refused."""
        ranks, most = self.core.ranks, _library.MAX_TOPK
        ids = torch.where(is_token_in_rank, torch.arange(ranks, device=self._device), -1)
        if ranks <= most:
            return ids
        ids = ids.topk(most + 1).values
        return torch.where(ids[:, most:] < 0, ids[:, :most], ranks)

    def _ids_within(self, ids: Tensor, in_rank: Tensor, experts: int) -> Tensor:
        """DeepEP follows `is_token_in_rank`, from which a caller may have taken ranks."""
        if is_as_tallied(in_rank):
            return ids
        known = ids.clamp(0, experts - 1)
        wanted = in_rank.gather(1, known.long() // (experts // self.core.ranks))
        # An id that is out of range stays, to be refused.
        return torch.where(wanted | (ids != known), ids, -1)

    def _experts_count(self, per_expert: Tensor) -> Tensor:
        """Without ids the route knows no experts, so each rank is sent the counts of its own."""
        ranks = self.core.ranks
        plan = Plan(self.core, Shape(ranks, ranks, ranks, 1))
        counts = torch.empty_like(per_expert).view(ranks, -1)
        ids = torch.arange(ranks, device=self._device)[:, None]
        sending = Sending(per_expert.view(ranks, -1), ids=ids, sms=1)
        plan.hold(ranks, sending)
        plan.dispatch(sending, (counts, None, None, None))
        return counts.sum(0)

    @uncompiled
    def dispatch(
        self,
        x: Rows,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        """Returns rows, their local ids and weights, each expert's count, a handle and an event."""
        sms, when = self._sms(config), (async_finish, previous_event, allocate_on_comm_stream, None)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("topk_idx and topk_weights must be None with a handle")
            return self._redispatch(x, self._plan_of(handle, NormalHandle, "dispatch"), sms, when)
        rows, scales, tokens = self._rows(x)
        device, ranks = self._device, self.core.ranks
        align = _checks.whole("expert_alignment", expert_alignment, 1)
        worst = _checks.whole("num_worst_tokens", num_worst_tokens)
        _checks.optional("num_tokens_per_rank", num_tokens_per_rank, device, _checks.INT, (ranks,))
        _checks.optional(
            "num_tokens_per_rdma_rank", num_tokens_per_rdma_rank, device, _checks.INT, (None,)
        )
        per_expert, in_rank = num_tokens_per_expert, is_token_in_rank
        (experts,) = _checks.tensor(
            "num_tokens_per_expert", per_expert, device, _checks.INT, (None,)
        )
        self._local_experts("the length of num_tokens_per_expert", experts)
        _checks.tensor("is_token_in_rank", in_rank, device, (torch.bool,), (tokens, ranks))
        assert per_expert is not None and in_rank is not None
        if topk_idx is not None:
            slots = _checks.ids("topk_idx", topk_idx, device, tokens)
            _checks.optional("topk_weights", topk_weights, device, _checks.FLOAT, slots)
        elif topk_weights is not None:
            raise ValueError("topk_weights is given without topk_idx")

        with self._call(*when) as call:
            by_expert: Sequence[int]
            if topk_idx is None:
                ids, experts = self._ids_of_ranks(in_rank), ranks
                # Every rank takes part, whether or not it waits for the answer.
                own_counts = self._experts_count(per_expert)
            else:
                ids = self._ids_within(topk_idx, in_rank, experts)
            sending = Sending(rows, scales, ids if worst else None, topk_weights, 0, sms)
            shape = Shape(tokens, 0, experts, ids.shape[1], ids.element_size())
            with Plan(self.core, shape) as plan:
                held, by_rank, by_expert = (
                    (worst, plan.want("rank_tokens"), ()) if worst else plan.count(ids, sending)
                )
                plan.hold(held, sending)
                out = arrivals(plan, rows, scales, topk_idx is not None, topk_weights)
                plan.dispatch(sending, out)
            if topk_idx is None and not worst:
                by_expert = own_counts.tolist()
            overlap = call.end(
                rows, scales, topk_idx, ids, topk_weights, in_rank, per_expert, *out, *plan.memory
            )
        counts = list(by_expert)
        if align > 1:
            counts = [(count + align - 1) // align * align for count in counts]
        handle = NormalHandle(plan, by_rank, in_rank, overlap)
        return rows_of(out), out[2], out[3], counts, handle, overlap

    def _redispatch(
        self, x: Rows, plan: Plan, sms: int, when: When
    ) -> tuple[Rows, None, None, None, None, EventOverlap]:
        rows, scales, _ = self._rows(x, plan.shape.tokens)
        with self._call(*when) as call:
            out = arrivals(plan, rows, scales)
            plan.dispatch(Sending(rows, scales, sms=sms), out)
            return rows_of(out), None, None, None, None, call.end(rows, scales, *out, *plan.memory)

    @uncompiled
    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Adds each token's rows, unweighted. `topk_weights` is a second payload, also added."""
        plan = self._plan_of(handle, NormalHandle, "dispatch")
        flags = 0 if topk_weights is None else _library.SUM_GRADS
        when = async_finish, previous_event, allocate_on_comm_stream, None
        return self._combine(plan, x, topk_weights, bias, flags, self._sms(config), when)

    internode_dispatch = dispatch
    internode_combine = combine
