"""V1's normal mode: a row for each token and rank."""

from typing import Any

import torch
from torch import Tensor

from ferry import _checks, _library
from ferry._transfer import Arrivals, Plan, Shape, tally

from ..config import Config
from ..utils.event import EventOverlap
from .base import Base, Event, Rows, rows_of
from .handles import NormalHandle


class Normal(Base):
    num_sms: int

    def _sms(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"config is {type(config).__name__}: expected a Config")
        return _checks.whole("config.num_sms", self.num_sms if config is None else config.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Local. Tokens for each rank, node (None on one) and expert, and each token's ranks."""
        ids, core = self._ids(topk_idx), self.core
        self._local_experts("num_experts", num_experts)
        with self._call(async_finish, previous_event, allocate_on_comm_stream) as call:
            counts, in_rank = tally(core, ids, num_experts)
            call.tensors += ids, counts, in_rank
        per_rank, per_node, per_expert = counts.split_with_sizes(
            (core.ranks, core.nodes, num_experts)
        )
        return per_rank, per_node if core.nodes > 1 else None, per_expert, in_rank, call.overlap

    def _ids_of_ranks(self, is_token_in_rank: Tensor) -> Tensor:
        """Each rank stands for an expert. A token with too many gets an id that is refused."""
        ranks, most = self.core.ranks, _library.MAX_TOPK
        ids = torch.where(is_token_in_rank, torch.arange(ranks, device=self._device), -1)
        if ranks <= most:
            return ids
        ids = ids.topk(most + 1).values
        return torch.where(ids[:, most:] < 0, ids[:, :most], ranks)

    def _experts_count(self, per_expert: Tensor) -> list[int]:
        """Without ids the route knows no experts, so each rank is sent the counts of its own."""
        ranks = self.core.ranks
        plan = Plan(self.core, Shape(ranks, ranks, ranks, 1))
        plan.hold(ranks)
        counts = torch.empty_like(per_expert).view(ranks, -1)
        ids = torch.arange(ranks, device=self._device)[:, None]
        plan.dispatch(per_expert.view(ranks, -1), Arrivals(counts), ids=ids, sms=1)
        found: list[int] = counts.sum(0).tolist()
        self.core.check()
        return found

    def _arrivals(self, plan: Plan, x: Tensor, scales: Tensor | None) -> Arrivals:
        out = Arrivals(self._empty(x.dtype, plan.rows, x.shape[1]))
        if scales is not None:
            out.scales = self._empty(scales.dtype, plan.rows, scales.shape[1])
        return out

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
        sms, when = self._sms(config), (async_finish, previous_event, allocate_on_comm_stream)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("topk_idx and topk_weights must be None with a handle")
            return self._redispatch(x, self._plan_of(handle, NormalHandle, "dispatch"), sms, when)
        rows, scales = self._rows(x)
        device, ranks, tokens = self._device, self.core.ranks, rows.shape[0]
        align = _checks.whole("expert_alignment", expert_alignment, 1)
        worst = _checks.whole("num_worst_tokens", num_worst_tokens)
        _checks.optional("num_tokens_per_rank", num_tokens_per_rank, device, _checks.INT, (ranks,))
        if num_tokens_per_rdma_rank is not None:
            _checks.tensor(
                "num_tokens_per_rdma_rank", num_tokens_per_rdma_rank, device, _checks.INT, (None,)
            )
        per_expert = _checks.tensor(
            "num_tokens_per_expert", num_tokens_per_expert, device, _checks.INT, (None,)
        )
        self._local_experts("the length of num_tokens_per_expert", per_expert.shape[0])
        in_rank = _checks.tensor(
            "is_token_in_rank", is_token_in_rank, device, (torch.bool,), (tokens, ranks)
        )
        if topk_idx is not None:
            _checks.optional(
                "topk_weights",
                topk_weights,
                device,
                _checks.FLOAT,
                self._ids(topk_idx, tokens).shape,
            )
        elif topk_weights is not None:
            raise ValueError("topk_weights is given without topk_idx")

        with self._call(*when) as call:
            ids = self._ids_of_ranks(in_rank) if topk_idx is None else topk_idx
            experts = ranks if topk_idx is None else per_expert.shape[0]
            plan = Plan(self.core, Shape(tokens, 0, experts, ids.shape[1], ids.element_size()))
            held, by_rank, counts = (
                (worst, plan.want("rank_tokens"), []) if worst else plan.count(ids)
            )
            if topk_idx is None and not worst:
                counts = self._experts_count(per_expert)
            plan.hold(held)
            out = self._arrivals(plan, rows, scales)
            out.sources = self._empty(torch.int32, held, 2)
            if topk_idx is not None:
                out.ids = self._empty(ids.dtype, held, ids.shape[1])
            if topk_weights is not None:
                out.weights = self._empty(torch.float32, held, ids.shape[1])
            plan.dispatch(
                rows, out, scales=scales, ids=ids if worst else None, weights=topk_weights, sms=sms
            )
            call.tensors += rows, scales, ids, topk_weights, in_rank, per_expert
            call.tensors += out.tensors() + plan.tensors()
        handle = NormalHandle(plan, by_rank, out.sources, in_rank, call.overlap)
        if align > 1:
            counts = [(count + align - 1) // align * align for count in counts]
        return rows_of(out.x, out.scales), out.ids, out.weights, counts, handle, call.overlap

    def _redispatch(
        self, x: Rows, plan: Plan, sms: int, when: tuple[bool, Event, bool]
    ) -> tuple[Rows, None, None, None, None, EventOverlap]:
        rows, scales = self._rows(x, plan.shape.tokens)
        with self._call(*when) as call:
            out = self._arrivals(plan, rows, scales)
            plan.dispatch(rows, out, scales=scales, sms=sms)
            call.tensors += rows, scales, *out.tensors(), *plan.tensors()
        return rows_of(out.x, out.scales), None, None, None, None, call.overlap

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
        plan, device = self._plan_of(handle, NormalHandle, "dispatch"), self._device
        tokens, topk, sms = plan.shape.tokens, plan.shape.topk, self._sms(config)
        _checks.tensor("x", x, device, _checks.BF16, (plan.rows, None), "rows")
        _checks.optional("topk_weights", topk_weights, device, _checks.FLOAT, (plan.rows, topk))
        biases = _checks.biases(bias, device, (tokens, x.shape[1]))
        with self._call(async_finish, previous_event, allocate_on_comm_stream) as call:
            out = self._empty(torch.bfloat16, tokens, x.shape[1])
            sums = None if topk_weights is None else self._empty(torch.float32, tokens, topk)
            flags = 0 if sums is None else _library.SUM_GRADS
            plan.combine(
                x, out, biases=biases, grads=topk_weights, out_grads=sums, flags=flags, sms=sms
            )
            call.tensors += x, topk_weights, out, sums, *biases, *plan.tensors()
        return out, sums, call.overlap

    internode_dispatch = dispatch
    internode_combine = combine
