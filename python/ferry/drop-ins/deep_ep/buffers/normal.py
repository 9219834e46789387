"""V1's normal mode: a row for each token and rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferry import _checks, _library
from ferry._shape import Shape
from ferry._tally import Tallying, is_as_tallied
from ferry._transfer import Arrivals, Sending

from ..config import Config
from ..utils.compiler import uncompiled
from ..utils.event import EventOverlap
from .base import Base, Rows, When, handle_of, pair_of, rows_of
from .dispatching import Arriving, Dispatching, Redispatching, Waiting, dispatching_of
from .handles import NormalHandle, counts_aligned
from .overlap import Event, placed
from .plan import Front, Plan


class Normal(Base):
    num_sms: int

    def _sms(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"config is {type(config).__name__}: expected a Config")
        return _checks.whole("config.num_sms", self.num_sms if config is None else config.num_sms)

    def _tallying(self, experts: int, ids: Tensor) -> Tallying:
        _checks.ids("topk_idx", ids, self._device)
        experts = self._local_experts("num_experts", experts) * self.core.ranks
        return Tallying(self.core, ids, experts)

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
        core, overlap = self.core, EventOverlap()
        form = self._forms.of(Normal._tallying, self, (num_experts,), topk_idx)
        when = async_finish, previous_event, allocate_on_comm_stream
        counts, in_rank = placed(form.run, self._stream, overlap, *when)(core, topk_idx)
        per_rank, per_node, per_expert = counts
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

    def _counting(self, x: Tensor) -> Dispatching | Waiting:
        core, ranks = self.core, self.core.ranks
        front = Front(core, Shape(ranks, ranks, ranks, 1))
        return dispatching_of(core, front, x, None, 0, 1, Arriving.like(x, None), ranks)

    def _experts_count(self, per_expert: Tensor) -> Tensor:
        """Without ids the route knows no experts, so each rank is sent the counts of its own."""
        core, ranks = self.core, self.core.ranks
        x, ids = per_expert.view(ranks, -1), torch.arange(ranks, device=self._device)[:, None]
        form = self._forms.of(Normal._counting, self, (), x)
        counts: Tensor = form.run(core, x, None, ids, None)[1][0]
        return counts.sum(0)

    def _dispatching(
        self,
        sms: int,
        align: int,
        worst: int,
        x: Tensor,
        scales: Tensor | None,
        per_rank: Tensor | None,
        per_node: Tensor | None,
        in_rank: Tensor,
        per_expert: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
    ) -> tuple[Dispatching | Waiting, int]:
        """Also returns the alignment."""
        core, device, ranks = self.core, self._device, self.core.ranks
        tokens = self._rows_check(x, scales)
        align = _checks.whole("expert_alignment", align, 1)
        worst = _checks.whole("num_worst_tokens", worst)
        _checks.optional("num_tokens_per_rank", per_rank, device, _checks.INT, (ranks,))
        _checks.optional("num_tokens_per_rdma_rank", per_node, device, _checks.INT, (None,))
        (experts,) = _checks.tensor(
            "num_tokens_per_expert", per_expert, device, _checks.INT, (None,)
        )
        self._local_experts("the length of num_tokens_per_expert", experts)
        _checks.tensor("is_token_in_rank", in_rank, device, (torch.bool,), (tokens, ranks))
        if ids is not None:
            slots = _checks.ids("topk_idx", ids, device, tokens)
            _checks.optional("topk_weights", weights, device, _checks.FLOAT, slots)
            shape = Shape(tokens, 0, experts, slots[1], ids.element_size())
        elif weights is not None:
            raise ValueError("topk_weights is given without topk_idx")
        else:
            shape = Shape(tokens, 0, ranks, min(ranks, _library.MAX_TOPK))
        front = Front(core, shape, ["rank_tokens"] if worst else [])
        arriving = Arriving.like(x, scales, False, ids is not None, weights is not None)
        return dispatching_of(core, front, x, scales, 0, sms, arriving, worst or None), align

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
            return self._redispatch(x, handle_of(handle, NormalHandle, "dispatch").plan, sms, when)
        (rows, scales), per_expert, in_rank = pair_of(x), num_tokens_per_expert, is_token_in_rank
        layout = num_tokens_per_rank, num_tokens_per_rdma_rank, in_rank, per_expert
        form, align = self._forms.of(
            Normal._dispatching,
            self,
            (sms, expert_alignment, num_worst_tokens),
            *(rows, scales, *layout, topk_idx, topk_weights),
        )
        assert per_expert is not None and in_rank is not None
        overlap = EventOverlap()
        run = placed(self._dispatch, self._stream, overlap, *when)
        plan, out, counts = run(form, rows, scales, in_rank, per_expert, topk_idx, topk_weights)
        handle = NormalHandle(plan, self.core, in_rank, overlap)
        return rows_of(out), out[2], out[3], counts_aligned(counts, align), handle, overlap

    def _dispatch(
        self,
        form: Dispatching | Waiting,
        x: Tensor,
        scales: Tensor | None,
        in_rank: Tensor,
        per_expert: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
    ) -> tuple[Plan, Arrivals, Sequence[int]]:
        """The last has each local expert's rows, if the host has waited for them."""
        own_counts = None
        if ids is None:
            # Every rank takes part, whether or not it waits for the answer.
            ids, own_counts = self._ids_of_ranks(in_rank), self._experts_count(per_expert)
        else:
            ids = self._ids_within(ids, in_rank, form.front.shape.experts)
        plan, out, _, _ = form.run(self.core, x, scales, ids, weights)
        if plan.counts is None:
            return plan, out, ()
        return plan, out, plan.counts[1] if own_counts is None else own_counts.tolist()

    def _redispatching(
        self, shape: Shape, rows: int, sms: int, x: Tensor, scales: Tensor | None
    ) -> Redispatching:
        self._rows_check(x, scales, shape.tokens)
        return Redispatching(shape, rows, Sending(x, scales, sms=sms), Arriving.like(x, scales))

    def _redispatch(
        self, x: Rows, plan: Plan, sms: int, when: When
    ) -> tuple[Rows, None, None, None, None, EventOverlap]:
        (rows, scales), options = pair_of(x), (plan.front.shape, plan.back.rows, sms)
        form = self._forms.of(Normal._redispatching, self, options, rows, scales)
        overlap = EventOverlap()
        out = placed(form.run, self._stream, overlap, *when)(self.core, plan, rows, scales)
        return rows_of(out), None, None, None, None, overlap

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
        plan = handle_of(handle, NormalHandle, "dispatch").plan
        flags = 0 if topk_weights is None else _library.SUM_GRADS
        when = async_finish, previous_event, allocate_on_comm_stream, None
        return self._combine(plan, x, topk_weights, bias, flags, self._sms(config), when)

    internode_dispatch = dispatch
    internode_combine = combine
