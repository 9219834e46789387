"""`HybridEPBuffer`, as Megatron and torchtitan use it: a row for each token and expert."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferry import _checks, _library
from ferry._bootstrap import refusal_shared
from ferry._shape import Shape
from ferry._transfer import Sending

from .buffers.base import Base, core_of
from .buffers.dispatching import Arriving, Dispatching, Redispatching, Waiting, dispatching_of
from .buffers.handles import counts_aligned
from .buffers.hints import Expected
from .buffers.plan import Front, Plan
from .buffers.routing_maps import (
    Slots,
    ids_check,
    indices_to_map,
    probs_of,
    slots_of_ids,
    slots_of_map,
)
from .buffers.unified import OVERLAP_SMS
from .utils.absent import methods_refuse
from .utils.compiler import uncompiled

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]


@dataclass
class HybridEpConfigInstance:
    """Megatron gives ids in place of a map only if this has `topk`."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    topk: int = 0


class Configurer(NamedTuple):
    buffer_config: HybridEpConfigInstance


class Handle(NamedTuple):
    """Callers read only the last: int32 [1], which is 1 if this rank has dropped a row."""

    plan: Plan
    columns: Tensor
    tokens_per_expert: Tensor
    overflow_flag: Tensor


def _handle_of(handle: Any) -> Handle:
    if not (isinstance(handle, tuple | list) and handle and isinstance(handle[0], Plan)):
        kind = type(handle).__name__
        raise TypeError(f"handle is {kind}: expected what dispatch_with_permute returned")
    return Handle(*handle)


def _sms(name: str, sms: int | None) -> int:
    return _checks.whole(name, sms or OVERLAP_SMS)


class HybridEPBuffer(Base):
    """One ferry group, which never needs to grow. Creating it is collective."""

    @uncompiled
    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        with refusal_shared(group):
            config = HybridEpConfigInstance(
                _checks.whole("hidden_dim", hidden_dim),
                _checks.whole("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank),
                _checks.whole("num_local_experts", num_local_experts, 1),
            )
            self._dispatch_sms = _sms("num_sms_dispatch_api", num_sms_dispatch_api)
            self._combine_sms = _sms("num_sms_combine_api", num_sms_combine_api)
        expected = Expected(config.max_num_of_tokens_per_rank, config.hidden_dim)
        super().__init__(core_of(group, 0, expected))
        self.group, self.rank, self.group_size = group, self.core.rank, self.core.ranks
        self.num_of_nodes, self.configurer = self.core.nodes, Configurer(config)
        self._no_overflow = torch.zeros(1, dtype=torch.int32, device=self._device)

    def _slots(
        self, tokens: int, ids: Any, weights: Any, routing_map: Any, probs: Any, experts: int | None
    ) -> tuple[Slots, int]:
        """Also returns the experts of all ranks."""
        device = self._device
        if routing_map is not None:
            sizes = tokens, None
            _, experts = _checks.tensor(
                "routing_map", routing_map, device, (torch.bool,), sizes, "any"
            )
        elif ids is None or experts is None:
            raise ValueError("give routing_map, or topk_idx and num_of_experts, or a handle")
        _checks.optional("probs", probs, device, _checks.FLOAT, (tokens, experts), "any")
        if routing_map is not None:
            return slots_of_map(routing_map, probs), experts
        ids_check(ids, weights, device, tokens)
        return slots_of_ids(ids, weights, probs), experts

    def _dispatching(
        self,
        experts: int,
        local: int | None,
        align: int | None,
        rows: int | None,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
    ) -> Dispatching | Waiting:
        core = self.core
        tokens, topk = _checks.ids("topk_idx", ids, self._device)
        if self._local_experts("num_of_experts", experts) != (local or experts // core.ranks):
            raise ValueError(
                f"num_of_experts_per_rank is {local}, but {core.ranks} ranks have {experts} experts"
            )
        align = _checks.whole("pad_multiple", align or 1)
        shape = Shape(tokens, 0, experts, topk, ids.element_size(), _library.PER_EXPERT, align)
        wanted = []
        if rows is not None:
            if _checks.whole("num_permuted_tokens", rows) % align:
                raise ValueError(f"num_permuted_tokens is {rows}: expected a multiple of {align}")
            shape = shape._replace(max_tokens=max(core.max_tokens, tokens, 1), flags=_library.DROP)
            wanted = ["section_sizes", "rows_needed"]
        front, flags = Front(core, shape, wanted, traces=False), shape.padding
        arriving = Arriving.like(x, scales, with_weights=weights is not None)
        return dispatching_of(core, front, x, scales, flags, self._dispatch_sms, arriving, rows)

    def _redispatching(
        self, shape: Shape, rows: int, x: Tensor, scales: Tensor | None, probs: Tensor | None
    ) -> Redispatching:
        self._rows_check(x, scales, shape.tokens)
        sizes = shape.tokens, shape.experts
        _checks.optional("probs", probs, self._device, _checks.FLOAT, sizes, "any")
        sending = Sending(x, scales, shape.padding, self._dispatch_sms)
        return Redispatching(
            shape, rows, sending, Arriving.like(x, scales, with_weights=probs is not None)
        )

    def _handle(self, plan: Plan, columns: Tensor, non_blocking: bool) -> Handle:
        if plan.counts:
            padded = counts_aligned(plan.counts[1], plan.front.shape.align)
            return Handle(plan, columns, torch.tensor(padded, device="cpu"), self._no_overflow)
        sizes, needed = (
            plan.table(name).view(torch.int64) for name in ("section_sizes", "rows_needed")
        )
        overflow = torch.gt(needed, plan.back.rows, out=self._empty(torch.int32, 1))
        return Handle(plan, columns, sizes if non_blocking else sizes.cpu(), overflow)

    @uncompiled
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: Any = None,
        pad_multiple: int | None = None,
        handle: Any = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Handle]:
        """Returns the rows, their probs and scales, each expert's rows with padding, and a handle.

        With `num_permuted_tokens` there are that many rows, and what does not fit is dropped.
        Without, the host waits for the counts. They are on the host unless `non_blocking`.
        """
        core, scales, x = self.core, scaling_factor, _dense(hidden)
        rows = None if num_permuted_tokens is None else operator.index(num_permuted_tokens)
        if handle is not None:
            kept = _handle_of(handle)
            route = kept.plan.front.shape, kept.plan.back.rows
            if rows not in (None, route[1]):
                raise ValueError(f"num_permuted_tokens is {rows}, but the handle has {route[1]}")
            again = self._forms.of(HybridEPBuffer._redispatching, self, route, x, scales, probs)
            weights = None if probs is None else probs.gather(1, kept.columns)
            out = again.run(core, kept.plan, x, scales, weights)
            return out[0], out[3], out[1], kept.tokens_per_expert, kept

        if non_blocking and rows is None:
            raise ValueError("non_blocking needs num_permuted_tokens")
        routing = topk_idx, topk_weights, routing_map, probs, num_of_experts
        (ids, columns, weights), experts = self._slots(self._rows_check(x, scales), *routing)
        options = experts, num_of_experts_per_rank, pad_multiple, rows
        form = self._forms.of(HybridEPBuffer._dispatching, self, options, x, scales, ids, weights)
        plan, out, _, _ = form.run(core, x, scales, ids, weights)
        made = self._handle(plan, columns, non_blocking)
        return out[0], out[3], out[1], made.tokens_per_expert, made

    @uncompiled
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Any = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        non_blocking: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Adds each token's rows, unweighted. `probs` [rows] go home as [tokens, experts]."""
        plan, columns, _, _ = _handle_of(handle)
        now = False, None, False, None
        out, back, _ = self._combine(
            plan, _dense(hidden), _dense(probs), None, 0, self._combine_sms, now
        )
        return out, None if back is None else probs_of(columns, back, plan.front.shape.experts)


def _dense(tensor: Any) -> Any:
    """The frameworks pass gradients as autograd gives them, which may be one value broadcast."""
    return tensor.contiguous() if isinstance(tensor, Tensor) else tensor


methods_refuse(
    HybridEPBuffer, "dispatch combine", "use dispatch_with_permute and combine_with_unpermute"
)
