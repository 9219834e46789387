"""V1's low-latency mode: a row for each token and expert, at a fixed stride, with no host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._shape import Shape
from ferry._transfer import Arrivals, Finish, Plan, Sending

from ..utils.compiler import uncompiled
from ..utils.event import EventOverlap
from .base import Base, Call, Rows, rows_of
from .handles import LowLatencyHandle

#: DeepEP's limit. Each rank has its own top-K, so every route has room for this many slots.
MOST_TOPK = 11
_REWEIGH = _library.WEIGHTED | _library.NEW_WEIGHTS


class _Hook:
    """Enqueues its steps once, on its call's stream."""

    def __init__(self, stream: torch.cuda.Stream | None, steps: list[Callable[[], Any]]) -> None:
        self._stream, self._steps = stream, steps

    @uncompiled
    def __call__(self) -> None:
        with torch.cuda.stream(self._stream):
            while self._steps:
                self._steps.pop(0)()


class LowLatency(Base):
    def __init__(self, group: Any, asked_bytes: int, enable_shrink: bool) -> None:
        super().__init__(group, asked_bytes, masks=enable_shrink)
        self.enable_shrink = enable_shrink
        self._combine_area: Tensor | None = None

    def _hook(self, finish: Finish, *then: Callable[[], Any]) -> Finish:
        stream = torch.cuda.current_stream(self._device) if self._stream else None
        return _Hook(stream, [finish, *then])

    def _costs(self, name: str, costs: Any) -> Tensor | None:
        """DeepEP takes [ranks], and documents [ranks, ranks]: of that, this rank has its row."""
        if costs is None:
            return None
        square = getattr(costs, "ndim", 1) == 2
        _checks.tensor(name, costs, self._device, (torch.int64,), [self.core.ranks] * (1 + square))
        row: Tensor = costs[self.core.rank] if square else costs
        return row

    def _start(self, async_finish: bool, return_recv_hook: bool) -> Call:
        if async_finish and return_recv_hook:
            raise ValueError("async_finish and return_recv_hook cannot both be set")
        return self._call(async_finish)

    def _fp8_arrivals(self, local: int, stride: int, hidden: int, ue8m0: bool) -> Arrivals:
        """An expert's scales are column-major, as TMA wants them."""
        columns = (hidden + 511) // 512 if ue8m0 else (hidden + 127) // 128
        scales = torch.empty_strided(
            (local, stride, columns),
            (columns * stride, 1, stride),
            dtype=torch.int32 if ue8m0 else torch.float32,
            device=self._device,
        )
        return self._empty(torch.float8_e4m3fn, local, stride, hidden), scales, None, None

    @uncompiled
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
        tokens, hidden = _checks.tensor("x", x, device, _checks.BF16, (None, None), "rows")
        ids, stats = topk_idx, cumulative_local_expert_recv_stats
        _, topk = _checks.ids("topk_idx", ids, device, tokens)
        most = _checks.whole(
            "num_max_dispatch_tokens_per_rank",
            num_max_dispatch_tokens_per_rank,
            tokens or 1,
            (2**31 - 1) // num_experts,
        )
        _checks.optional("cumulative_local_expert_recv_stats", stats, device, _checks.INT, (local,))
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0 needs round_scale")
        costs = self._costs("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats)
        quantise = _library.FP8 + bool(round_scale) + bool(use_ue8m0) if use_fp8 else _library.BYTES
        stride = self.core.ranks * most
        slots = topk if self.core.ranks == 1 else max(topk, MOST_TOPK)
        shape = Shape(
            tokens,
            most,
            num_experts,
            slots,
            ids.element_size(),
            _library.PER_EXPERT,
            1,
            stride,
            topk,
        )

        with self._start(async_finish, return_recv_hook) as call:
            plan = Plan(self.core, shape)
            counts = plan.want("expert_rows")
            plan.give(expert_totals=stats)
            sending = Sending(x, None, ids, None, 0, 0, quantise, costs)
            plan.hold(local * stride, sending)
            if use_fp8:
                out = self._fp8_arrivals(local, stride, hidden, use_ue8m0)
            else:
                out = x.new_empty(local, stride, hidden), None, None, None
            finish = plan.dispatch(sending, out, return_recv_hook)
            hook = None if finish is None else self._hook(finish, lambda: stats)
            overlap = call.end(x, ids, stats, costs, *out, *plan.memory)
        return rows_of(out), counts, LowLatencyHandle(plan, hidden, overlap), overlap, hook

    @uncompiled
    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """Where to put the experts' answers for a combine with `zero_copy`."""
        plan = self._plan_of(handle, LowLatencyHandle, "low_latency_dispatch")
        size = plan.local, plan.shape.stride, int(handle[3])
        if self._combine_area is None or self._combine_area.shape != size:
            self._combine_area = self._empty(torch.bfloat16, *size)
        return self._combine_area

    @uncompiled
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
        """Adds the rows of the experts that `topk_idx` names, times their weights."""
        plan, device = self._plan_of(handle, LowLatencyHandle, "low_latency_dispatch"), self._device
        tokens, topk, stride = plan.shape.tokens, plan.shape.own_topk, plan.shape.stride
        rows = self._combine_area if zero_copy else x
        if zero_copy and rows is None:
            raise ValueError("zero_copy needs get_next_low_latency_combine_buffer() first")
        sizes = plan.local, stride, None
        _, _, hidden = _checks.tensor("x", rows, device, _checks.BF16, sizes, "rows")
        assert rows is not None
        _checks.tensor("topk_idx", topk_idx, device, _checks.ID_TYPES, (tokens, topk), "any")
        _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT, (tokens, topk))
        _checks.optional("out", out, device, _checks.BF16, (tokens, hidden), "rows")
        costs = self._costs("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
        with self._start(async_finish, return_recv_hook) as call:
            out = rows.new_empty(tokens, hidden) if out is None else out
            ids = topk_idx
            if ids.element_size() != plan.shape.id_bytes or not ids.is_contiguous():
                ids = ids.to(torch.int64 if plan.shape.id_bytes == 8 else torch.int32).contiguous()
            finish = plan.combine(
                rows,
                out,
                weights=topk_weights,
                ids=ids,
                flags=_REWEIGH,
                wait_ns=costs,
                halves=return_recv_hook,
            )
            hook = None if finish is None else self._hook(finish)
            overlap = call.end(rows, topk_idx, topk_weights, out, costs, *plan.memory)
        # The next area must be another, since this call may read its rows until its hook.
        self._combine_area = None if zero_copy else self._combine_area
        return out, overlap, hook

    @uncompiled
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing in a window needs clearing. DeepEP's also masks the ranks that miss it."""
        if self.enable_shrink:
            self.core.barrier()
        self.core.check()

    def _masks(self) -> ferry.Group:
        if not self.enable_shrink:
            raise ValueError("masks need a Buffer that was made with enable_shrink=True")
        return self.core

    @uncompiled
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Local. To readmit a rank, all ranks call it before their next call, that rank too."""
        core = self._masks()
        rank = _checks.whole("rank_to_mask", rank_to_mask, 0, core.ranks - 1)
        if mask:
            core.mask(rank)
            return
        kept = [] if rank == core.rank else core.masked().nonzero().flatten().tolist()
        core.reset_masks()
        for other in set(kept) - {rank}:
            core.mask(other)

    @uncompiled
    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """It follows the current stream alone, and so answers while a call on another is stuck."""
        _checks.tensor("mask_status", mask_status, self._device, _checks.INT, (self.core.ranks,))
        core, query = self._masks(), _library.lib.ferry_mask_query
        core.ask(query, mask_status.data_ptr(), None, core.stream(), at_once=True)

    @uncompiled
    def low_latency_clean_mask_buffer(self) -> None:
        """Local. The next call admits the ranks that have made this one too."""
        self._masks().reset_masks()
