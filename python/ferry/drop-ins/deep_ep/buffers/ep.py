"""`EPBuffer`, of DeepEP 2.5."""

from typing import Any

from torch import Tensor

from ferry import _checks
from ferry._bootstrap import refusal_shared

from ..utils.absent import methods_refuse, refusal
from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .base import Rows
from .handles import EPHandle
from .overlap import Event
from .unified import CPU_TIMEOUT_SECS, GPU_TIMEOUT_SECS, Dispatched, Unified

__all__ = ["EPBuffer", "EPHandle"]

_NO_REPLICAS = "turn off the redundant experts whose weights DeepEP moves"
BufferAllocator = refusal("BufferAllocator", _NO_REPLICAS)


def _deferral_check(defers: bool, asynchronous: bool) -> None:
    if defers and not asynchronous:
        raise ValueError("defer_epilogue needs async_with_compute_stream=True")


def _deferred(*results: Any) -> EventOverlap:
    """A call's event, which is last. Its wait returns the rest."""
    overlap: EventOverlap = results[-1]
    # The handle has the call's own, which must not lead back to it.
    deferred, rest = EventOverlap(overlap.event), results[:-1]
    deferred.register_hook_after_wait(lambda: rest)
    return deferred


class EPBuffer(Unified):
    """ferry's calls have no epilogue: one that defers it runs whole, beside the caller's work."""

    num_lb_bytes = 0

    @uncompiled
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = CPU_TIMEOUT_SECS,
        num_gpu_timeout_secs: int = GPU_TIMEOUT_SECS,
        explicitly_destroy: bool = False,
    ) -> None:
        with refusal_shared(group):
            if lb_allocation_plan_or_num_bytes:
                refusal("region for lb_allocation_plan_or_num_bytes", _NO_REPLICAS)()
        shape = num_bytes, num_max_tokens_per_rank, hidden
        ways = (
            deterministic,
            allow_hybrid_mode,
            allow_multiple_reduction,
            prefer_overlap_with_compute,
        )
        timeouts = num_cpu_timeout_secs, num_gpu_timeout_secs
        super().__init__(group, *shape, *ways, num_allocated_qps, *timeouts, explicitly_destroy)

    @uncompiled
    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        self._barrier(with_cpu_sync)

    @uncompiled
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Dispatched | EventOverlap:
        """As `ElasticBuffer`'s. If it defers, it returns an event, whose wait returns the rest."""
        _deferral_check(defer_epilogue, async_with_compute_stream)
        tensors = x, topk_idx, topk_weights, cumulative_local_expert_recv_stats
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment, num_sms
        when = async_with_compute_stream, previous_event, allocate_on_comm_stream, None
        layout = do_expand, do_zero_padding, use_tma_aligned_col_major_sf
        out = self._dispatch(*tensors, *sizes, when, handle, do_handle_copy, do_cpu_sync, *layout)
        return _deferred(*out) if defer_epilogue else out

    @uncompiled
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap] | EventOverlap:
        """The caller may still write a deferred combine's bias, so with one it runs at the wait."""
        _deferral_check(defer_epilogue, async_with_compute_stream)
        args = x, handle, topk_weights, bias, num_sms
        if defer_epilogue and any(each is not None for each in _checks.biases(bias)):
            late, when = EventOverlap(EventHandle()), (False, None, False, previous_event)
            late.register_hook_after_wait(lambda: self._add(*args, when)[:-1])
            return late
        out = self._add(
            *args, (async_with_compute_stream, previous_event, allocate_on_comm_stream, None)
        )
        return _deferred(*out) if defer_epilogue else out


methods_refuse(
    EPBuffer, "lb_prefetch_weights lb_reduce_grads lb_get_theoretical_num_sms", _NO_REPLICAS
)
