"""`ElasticBuffer`, of DeepEP 2.0 to 2.1."""

from typing import Any

from torch import Tensor

from ..utils.absent import methods_refuse
from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .base import Rows
from .handles import EPHandle
from .overlap import Event
from .unified import CPU_TIMEOUT_SECS, GPU_TIMEOUT_SECS, Dispatched, Unified

__all__ = ["EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap"]


class ElasticBuffer(Unified):
    """Serves any shape, with rows in one order. Creating it is collective."""

    @uncompiled
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = CPU_TIMEOUT_SECS,
        num_gpu_timeout_secs: int = GPU_TIMEOUT_SECS,
        explicitly_destroy: bool = False,
    ) -> None:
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
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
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
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Dispatched:
        """Returns rows, their local ids (None if expanded) and weights, a handle and an event."""
        tensors = x, topk_idx, topk_weights, cumulative_local_expert_recv_stats
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment, num_sms
        aside, also = allocate_on_comm_stream, previous_event_before_epilogue
        when = async_with_compute_stream, previous_event, aside, also
        layout = do_expand, do_zero_padding, use_tma_aligned_col_major_sf
        return self._dispatch(*tensors, *sizes, when, handle, do_handle_copy, do_cpu_sync, *layout)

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
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Adds each token's rows, unweighted. A slot of `topk_weights` comes from its own rank."""
        aside, also = allocate_on_comm_stream, previous_event_before_epilogue
        when = async_with_compute_stream, previous_event, aside, also
        return self._add(x, handle, topk_weights, bias, num_sms, when)


methods_refuse(
    ElasticBuffer,
    """
    engram_write engram_fetch get_engram_storage_size_hint
    pp_set_config pp_send pp_recv get_pp_buffer_size_hint
    create_agrs_session destroy_agrs_session agrs_new_session agrs_set_config
    agrs_get_inplace_tensor all_gather get_agrs_num_max_session_bytes get_agrs_buffer_size_hint
    """,
    "only dispatch and combine",
)
