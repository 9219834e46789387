"""V1's low-latency mode: a row for each token and expert, at a fixed stride, with no host wait."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._formats import QUANTISED, SUM_TYPES
from ferry._shape import Shape
from ferry._transfer import Finish, Sending

from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from . import fp4
from .areas import Area, Areas
from .base import Base, Rows, handle_of, rows_of
from .combining import Weighing
from .dispatching import Arriving, Dispatching
from .handles import LowLatencyHandle
from .overlap import Arguments, Result, placed
from .plan import Front
from .signals import OPEN, gate_of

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


def masks_lift(core: ferry.Group, ranks: Collection[int]) -> None:
    """The other masks stay, unless this rank is one of those: an excluded one has masked all."""
    kept = [] if core.rank in ranks else core.masked().nonzero().flatten().tolist()
    core.reset_masks()
    for other in set(kept).difference(ranks):
        core.mask(other)


class LowLatency(Base):
    def __init__(self, core: ferry.Group, enable_shrink: bool) -> None:
        super().__init__(core)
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

    def _low_latency_front(
        self, most: int, experts: int, tokens: int, ids: Tensor, stats: Tensor | None
    ) -> Front:
        core, device, local = self.core, self._device, self._local_experts("num_experts", experts)
        senders, experts = experts // local, local * core.ranks
        _, topk = _checks.ids("topk_idx", ids, device, tokens)
        limits = tokens or 1, (2**31 - 1) // experts
        most = _checks.whole("num_max_dispatch_tokens_per_rank", most, *limits)
        _checks.optional("cumulative_local_expert_recv_stats", stats, device, _checks.INT, (local,))
        stride, slots = senders * most, topk if core.ranks == 1 else max(topk, MOST_TOPK)
        shape = Shape(
            tokens, most, experts, slots, ids.element_size(), _library.PER_EXPERT, 1, stride, topk
        )
        return Front(core, shape, ["source_rows"])

    def _low_latency_dispatching(
        self,
        most: int,
        experts: int,
        use_fp8: bool,
        round_scale: bool,
        use_ue8m0: bool,
        use_nvfp4: bool,
        halves: bool,
        x: Tensor,
        ids: Tensor,
        stats: Tensor | None,
    ) -> tuple[Dispatching, int]:
        """Also returns the hidden size."""
        dtypes = _checks.BF16 if use_fp8 or use_nvfp4 else SUM_TYPES
        tokens, hidden = _checks.tensor("x", x, self._device, dtypes, (None, None), "rows")
        front = self._low_latency_front(most, experts, tokens, ids, stats)
        rows, flags = front.local * front.shape.stride, _library.NEW_ROUTE
        if use_nvfp4:
            fp4.hidden_check(hidden)
            quantise, flags = _library.NVFP4, flags | _library.TILED_SCALES
            blanks = fp4.quantised_blanks(front.local, front.shape.stride, hidden)
        elif use_fp8:
            if use_ue8m0 and not round_scale:
                raise ValueError("use_ue8m0 needs round_scale")
            f = QUANTISED["fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"]
            arriving = Arriving(hidden, f.dtype, f.scale_words(hidden), f.scale_dtype)
            quantise, blanks = f.number, arriving.blanks(front.shape, rows)
        else:
            quantise, blanks = _library.BYTES, Arriving(hidden, x.dtype).blanks(front.shape, rows)
        sending = Sending(x, None, flags, 0, quantise, bool(halves))
        return Dispatching(self.core, front, sending, blanks, rows), hidden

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
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
    ) -> tuple[Rows, Tensor, Any, EventOverlap, Finish | None]:
        """Returns rows [local experts, ranks * M, hidden], counts, a handle, an event, a hook.

        With `use_nvfp4` the rows are [ranks * M, hidden / 2, local experts], with tiled scales.
        """
        stats, costs = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        most, describe = num_max_dispatch_tokens_per_rank, LowLatency._low_latency_dispatching
        options = most, num_experts, use_fp8, round_scale, use_ue8m0, use_nvfp4, return_recv_hook
        form, hidden = self._forms.of(describe, self, options, x, topk_idx, stats)
        if costs is not None:
            costs = self._costs("dispatch_wait_recv_cost_stats", costs)
        scale = x_global_scale if use_nvfp4 else None
        if scale is not None:
            fp4.global_scale_check(scale, self._device)
        overlap = EventOverlap()
        run = self._aside(form.run, overlap, return_recv_hook) if async_finish else form.run
        plan, out, counts, finish = run(self.core, x, None, topk_idx, None, stats, costs, scale)
        assert counts is not None
        hook = finish and _Hook(finish, plan, costs)
        return rows_of(out), counts, LowLatencyHandle(plan, hidden, overlap), overlap, hook

    def _fp4_dispatching(
        self,
        most: int,
        experts: int,
        tiled: bool,
        halves: bool,
        x: Tensor,
        scales: Tensor,
        outer: Tensor | None,
        ids: Tensor,
    ) -> Dispatching:
        device, scale_types = self._device, (torch.uint8, torch.float8_e4m3fn)
        tokens, columns = _checks.tensor("x", x, device, (torch.uint8,), (None, None), "rows")
        hidden = 2 * columns
        fp4.hidden_check(hidden)
        _checks.tensor("x_sf", scales, device, scale_types, (tokens, hidden // fp4.NVFP4.block))
        _checks.optional("per_token_scale", outer, device, _checks.FLOAT, (tokens,), "any")
        front = self._low_latency_front(most, experts, tokens, ids, None)
        sizes = front.local, front.shape.stride, hidden
        blanks = fp4.forwarded_blanks(*sizes, scales.dtype, tiled, outer is not None)
        flags = _library.NEW_ROUTE | (_library.TILED_SCALES if tiled else 0)
        sending = Sending(x, scales.view(torch.int32), flags, halves=bool(halves))
        return Dispatching(self.core, front, sending, blanks, front.local * front.shape.stride)

    @uncompiled
    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_sf: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor, Any, EventOverlap, Finish | None]:
        """SGLang's, for rows that are NVFP4 already. They come with both kinds of their scales."""
        options = num_max_dispatch_tokens_per_rank, num_experts, swizzle_scales, return_recv_hook
        tensors = x, x_sf, per_token_scale, topk_idx
        form = self._forms.of(LowLatency._fp4_dispatching, self, options, *tensors)
        weights = None
        if per_token_scale is not None:
            weights = per_token_scale[:, None].expand(topk_idx.shape).contiguous()
        overlap = EventOverlap()
        run = self._aside(form.run, overlap, return_recv_hook) if async_finish else form.run
        plan, out, counts, finish = run(self.core, x, x_sf, topk_idx, weights)
        assert counts is not None
        rows = out[0], out[1].view(x_sf.dtype), out[3]
        handle = LowLatencyHandle(plan, 2 * x.shape[1], overlap)
        return rows, counts, handle, overlap, finish and _Hook(finish, plan)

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
        **signals: Any,
    ) -> tuple[Tensor, EventOverlap, Finish | None]:
        """Adds the rows of the experts that `topk_idx` names, times their weights."""
        gate, ready = gate_of(**signals) if signals else (OPEN, None)
        plan = handle_of(handle, LowLatencyHandle, "low_latency_dispatch").plan
        core, costs = self.core, combine_wait_recv_cost_stats
        area = self._area if zero_copy else None
        if zero_copy:
            if area is None:
                raise ValueError("zero_copy needs get_next_low_latency_combine_buffer() first")
            x = area.rows
        options = plan.front.shape, return_recv_hook, gate
        form = self._forms.of(Weighing, core, options, x, topk_idx, topk_weights, out, ready)
        if costs is not None:
            costs = self._costs("combine_wait_recv_cost_stats", costs)
        overlap = EventOverlap()
        run = self._aside(form.run, overlap, return_recv_hook) if async_finish else form.run
        out, finish = run(core, plan, x, topk_idx, topk_weights, out, costs, ready)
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
        else:
            masks_lift(core, [rank])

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
