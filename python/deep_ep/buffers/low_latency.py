"""V1's low-latency mode: a row for each token and expert, at a fixed stride, with no host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferry import _checks, _library
from ferry._transfer import Arrivals, Finish, Plan, Shape

from ..utils.event import EventOverlap
from .base import Base, Call, Rows, rows_of
from .handles import LowLatencyHandle


class LowLatency(Base):
    enable_shrink: bool

    def __init__(self, group: Any, asked_bytes: int) -> None:
        super().__init__(group, asked_bytes)
        # The last is the rank of the id -1.
        self._masked = torch.zeros(self.core.ranks + 1, dtype=torch.bool, device=self._device)
        self._combine_area: Tensor | None = None

    def _hook(self, finish: Finish | None, then: Callable[[], Any]) -> Finish | None:
        """Runs `then` once the call is whole. A hook enqueues once, on its call's stream."""
        if finish is None:
            then()
            return None
        stream = torch.cuda.current_stream(self._device) if self._stream else None
        steps = [finish, then]

        def hook() -> None:
            with torch.cuda.stream(stream):
                while steps:
                    steps.pop(0)()

        return hook

    def _costs(self, name: str, costs: Any) -> Tensor | None:
        """DeepEP takes [ranks], and documents [ranks, ranks]: of that, this rank has its row."""
        square = getattr(costs, "ndim", 1) == 2
        found = _checks.optional(
            name, costs, self._device, (torch.int64,), [self.core.ranks] * (1 + square)
        )
        return found[self.core.rank] if square and found is not None else found

    def _start(self, async_finish: bool, return_recv_hook: bool) -> Call:
        if async_finish and return_recv_hook:
            raise ValueError("async_finish and return_recv_hook cannot both be set")
        return self._call(async_finish)

    def _without_masked(self, ids: Tensor, local: int) -> Tensor:
        owners = ids.floor_divide(local).clamp_(-1, self.core.ranks)
        return ids.masked_fill(self._masked[owners] | self._masked[self.core.rank], -1)

    def _fp8_arrivals(self, local: int, stride: int, hidden: int, ue8m0: bool) -> Arrivals:
        """An expert's scales are column-major, as TMA wants them."""
        columns = (hidden + 511) // 512 if ue8m0 else (hidden + 127) // 128
        scales = self._empty(torch.int32 if ue8m0 else torch.float32, local, columns, stride)
        return Arrivals(
            self._empty(torch.float8_e4m3fn, local, stride, hidden), scales.transpose(1, 2)
        )

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, Tensor, Any, EventOverlap, Finish | None]:
        """Returns rows [local experts, ranks * M, hidden], counts, a handle, an event, a hook."""
        device, local = self._device, self._local_experts("num_experts", num_experts)
        tokens, hidden = _checks.tensor("x", x, device, _checks.BF16, (None, None), "rows").shape
        ids, stats = self._ids(topk_idx, tokens), cumulative_local_expert_recv_stats
        most = _checks.whole(
            "num_max_dispatch_tokens_per_rank",
            num_max_dispatch_tokens_per_rank,
            max(tokens, 1),
            (2**31 - 1) // num_experts,
        )
        _checks.optional("cumulative_local_expert_recv_stats", stats, device, _checks.INT, (local,))
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0 needs round_scale")
        costs = self._costs("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats)
        quantise = _library.FP8 + bool(round_scale) + bool(use_ue8m0) if use_fp8 else _library.BYTES
        stride = self.core.ranks * most
        shape = Shape(
            tokens,
            most,
            num_experts,
            ids.shape[1],
            ids.element_size(),
            _library.PER_EXPERT,
            1,
            stride,
        )

        with self._start(async_finish, return_recv_hook) as call:
            plan = Plan(self.core, shape)
            counts, source_rows = plan.want("expert_rows"), plan.want("source_rows")
            plan.hold(local * stride)
            if use_fp8:
                out = self._fp8_arrivals(local, stride, hidden, use_ue8m0)
            else:
                out = Arrivals(self._empty(torch.bfloat16, local, stride, hidden))
            out.sources = self._empty(torch.int32, local, stride, 2)
            sent = self._without_masked(ids, local) if self.enable_shrink else ids
            finish = plan.dispatch(
                x, out, ids=sent, quantise=quantise, wait_ns=costs, halves=return_recv_hook
            )
            hook = self._hook(finish, lambda: None if stats is None else stats.add_(counts))
            call.tensors += x, ids, stats, costs, *out.tensors(), *plan.tensors()
        handle = LowLatencyHandle(plan, source_rows, out.sources, hidden, call.overlap)
        return rows_of(out.x, out.scales), counts, handle, call.overlap, hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """Where to put the experts' answers for a combine with `zero_copy`."""
        plan = self._plan_of(handle, LowLatencyHandle, "low_latency_dispatch")
        size = plan.rows // plan.shape.stride, plan.shape.stride, handle.hidden
        if self._combine_area is None or self._combine_area.shape != size:
            self._combine_area = self._empty(torch.bfloat16, *size)
        return self._combine_area

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Finish | None]:
        """Adds each token's rows, times their weights."""
        plan, device = self._plan_of(handle, LowLatencyHandle, "low_latency_dispatch"), self._device
        tokens, topk, stride = plan.shape.tokens, plan.shape.topk, plan.shape.stride
        if zero_copy and self._combine_area is None:
            raise ValueError("zero_copy needs get_next_low_latency_combine_buffer() first")
        rows = self._combine_area if zero_copy else x
        rows = _checks.tensor(
            "x", rows, device, _checks.BF16, (plan.rows // stride, stride, None), "rows"
        )
        _checks.tensor("topk_idx", topk_idx, device, _checks.ID_TYPES, (tokens, topk), "any")
        _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT, (tokens, topk))
        _checks.optional("out", out, device, _checks.BF16, (tokens, rows.shape[2]), "rows")
        costs = self._costs("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
        with self._start(async_finish, return_recv_hook) as call:
            out = self._empty(torch.bfloat16, tokens, rows.shape[2]) if out is None else out
            finish = plan.combine(
                rows, out, weights=topk_weights, wait_ns=costs, halves=return_recv_hook
            )
            hook = self._hook(finish, lambda: None)
            call.tensors += rows, topk_weights, out, costs, *plan.tensors()
        # The next area must be another, since this call may read its rows until its hook.
        self._combine_area = None if zero_copy else self._combine_area
        return out, call.overlap, hook

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Both modes are one protocol here, and nothing in a window is ever cleared."""
        self.core.check()

    def _masks(self) -> Tensor:
        if not self.enable_shrink:
            raise ValueError("masks need a Buffer that was made with enable_shrink=True")
        return self._masked[:-1]

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """No token goes to a masked rank, and one that has masked itself sends none."""
        self._masks()[_checks.whole("rank_to_mask", rank_to_mask, 0, self.core.ranks - 1)].fill_(
            mask
        )

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        _checks.tensor("mask_status", mask_status, self._device, _checks.INT, (self.core.ranks,))
        mask_status.copy_(self._masks())

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks().zero_()
