"""V1's low-latency mode: a row for each token and expert, at a fixed stride, with no host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._shape import Shape
from ferry._transfer import Finish, Sending

from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .areas import Area, Areas
from .base import Base, Rows, handle_of, rows_of
from .combining import Weighing
from .dispatching import Arriving, Dispatching
from .handles import LowLatencyHandle
from .hints import Expected
from .overlap import Arguments, Result, placed
from .plan import Front

#: DeepEP's limit. Each rank has its own top-K, so every route has room for this many slots.
MOST_TOPK = 11


class _Hook:
    """Finishes a call, and until then keeps what that still writes or reads."""

    #: Runs once, after that.
    then: Finish | None = None

    def __init__(self, finish: Finish, *in_use: object) -> None:
        self._finish, self._in_use = finish, in_use

    @uncompiled
    def __call__(self) -> None:
        self._finish()
        if self.then is not None:
            self.then()
        self._in_use, self.then = (), None


def _busy_until_end(area: Area, hook: _Hook | None, event: EventHandle | None) -> None:
    area.stream_note()
    if hook is not None:
        area.busy, hook.then = True, area.release
    elif event is not None:
        area.busy, event.on_wait = True, area.release_here


class LowLatency(Base):
    def __init__(
        self, group: Any, asked_bytes: int, expected: Expected, enable_shrink: bool
    ) -> None:
        super().__init__(group, asked_bytes, expected, masks=enable_shrink)
        self.enable_shrink = enable_shrink
        self._areas = Areas(self.core)
        #: What the next combine with `zero_copy` reads.
        self._area: Area | None = None

    @uncompiled
    def destroy(self) -> None:
        self._areas, self._area = Areas(self.core), None
        super().destroy()

    def _costs(self, name: str, costs: Any) -> Tensor:
        """DeepEP takes [ranks], and documents [ranks, ranks]: of that, this rank has its row."""
        square = getattr(costs, "ndim", 1) == 2
        _checks.tensor(name, costs, self._device, (torch.int64,), [self.core.ranks] * (1 + square))
        row: Tensor = costs[self.core.rank] if square else costs
        return row

    def _aside(
        self, work: Callable[Arguments, Result], overlap: EventOverlap, return_recv_hook: bool
    ) -> Callable[Arguments, Result]:
        if return_recv_hook:
            raise ValueError("async_finish and return_recv_hook cannot both be set")
        return placed(work, self._stream, overlap, True)

    def _low_latency_dispatching(
        self,
        most: int,
        experts: int,
        use_fp8: bool,
        round_scale: bool,
        use_ue8m0: bool,
        halves: bool,
        x: Tensor,
        ids: Tensor,
        stats: Tensor | None,
    ) -> tuple[Dispatching, int]:
        """Also returns the hidden size."""
        core, device, local = self.core, self._device, self._local_experts("num_experts", experts)
        experts = local * core.ranks
        tokens, hidden = _checks.tensor("x", x, device, _checks.BF16, (None, None), "rows")
        _, topk = _checks.ids("topk_idx", ids, device, tokens)
        limits = tokens or 1, (2**31 - 1) // experts
        most = _checks.whole("num_max_dispatch_tokens_per_rank", most, *limits)
        _checks.optional("cumulative_local_expert_recv_stats", stats, device, _checks.INT, (local,))
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0 needs round_scale")

        quantise, arriving = _library.BYTES, Arriving(hidden, x.dtype)
        if use_fp8:
            quantise = _library.FP8 + bool(round_scale) + bool(use_ue8m0)
            block, scale_dtype = (512, torch.int32) if use_ue8m0 else (128, torch.float32)
            columns = (hidden + block - 1) // block
            arriving = Arriving(hidden, torch.float8_e4m3fn, columns, scale_dtype)
        stride, slots = core.ranks * most, topk if core.ranks == 1 else max(topk, MOST_TOPK)
        shape = Shape(
            tokens, most, experts, slots, ids.element_size(), _library.PER_EXPERT, 1, stride, topk
        )
        front = Front(core, shape, ["source_rows"])
        sending = Sending(x, None, _library.NEW_ROUTE, 0, quantise, bool(halves))
        return Dispatching(core, front, sending, arriving, local * stride), hidden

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
        stats, costs = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        most, describe = num_max_dispatch_tokens_per_rank, LowLatency._low_latency_dispatching
        options = most, num_experts, use_fp8, round_scale, use_ue8m0, return_recv_hook
        form, hidden = self._forms.of(describe, self, options, x, topk_idx, stats)
        if costs is not None:
            costs = self._costs("dispatch_wait_recv_cost_stats", costs)
        overlap = EventOverlap()
        run = self._aside(form.run, overlap, return_recv_hook) if async_finish else form.run
        plan, out, counts, finish = run(self.core, x, None, topk_idx, None, stats, costs)
        assert counts is not None
        hook = finish and _Hook(finish, plan, costs)
        return rows_of(out), counts, LowLatencyHandle(plan, hidden, overlap), overlap, hook

    @uncompiled
    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """Where to put the experts' answers for a combine with `zero_copy`, which reads in place.

        The first call, and any for more rows than before, is collective.
        """
        whole = handle_of(handle, LowLatencyHandle, "low_latency_dispatch")
        size = whole.plan.front.local, whole.plan.front.shape.stride, whole.hidden
        if self._area is None or self._area.rows.shape != size:
            self._area = self._areas.next(size)
        return self._area.rows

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
        plan = handle_of(handle, LowLatencyHandle, "low_latency_dispatch").plan
        core, costs = self.core, combine_wait_recv_cost_stats
        area = self._area if zero_copy else None
        if zero_copy:
            if area is None:
                raise ValueError("zero_copy needs get_next_low_latency_combine_buffer() first")
            x = area.rows
        options = plan.front.shape, return_recv_hook
        form = self._forms.of(Weighing, core, options, x, topk_idx, topk_weights, out)
        if costs is not None:
            costs = self._costs("combine_wait_recv_cost_stats", costs)
        overlap = EventOverlap()
        run = self._aside(form.run, overlap, return_recv_hook) if async_finish else form.run
        out, finish = run(core, plan, x, topk_idx, topk_weights, out, costs)
        hook = None if finish is None else _Hook(finish, plan, costs)
        if area is not None:
            self._area = None
            _busy_until_end(area, hook, overlap.event)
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
