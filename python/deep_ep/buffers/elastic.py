"""V2's `ElasticBuffer`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._bootstrap import ranks_of, refusal_shared
from ferry._shape import Shape
from ferry._transfer import Plan, Sending

from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .base import Base, Event, Rows, arrivals, rows_of
from .handles import EPHandle
from .making import Making
from .relayout import unexpand

__all__ = ["EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap"]

#: The SMs of a call that is to overlap others.
OVERLAP_SMS = 24
CPU_TIMEOUT_SECS, GPU_TIMEOUT_SECS = 300, 100


def _domains(core: ferry.Group) -> tuple[int, int]:
    """DeepEP's nodes are equal runs of ranks. Any others are reported as one."""
    each = core.ranks // core.nodes
    regular = core.node_of == [rank // each for rank in range(core.ranks)]
    return (core.nodes, each) if regular else (1, core.ranks)


@uncompiled
def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Collective: the nodes, and the ranks of each."""
    with ferry.Group(group) as core:
        return _domains(core)


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    return get_physical_domain_size(group) if allow_hybrid_mode else (1, ranks_of(group))


def _deadline(cpu_secs: int, gpu_secs: int) -> int:
    """ferry has one for the host and the GPU: the longer of those that the caller has changed."""
    cpu = _checks.whole("num_cpu_timeout_secs", cpu_secs, most=4_000_000)
    gpu = _checks.whole("num_gpu_timeout_secs", gpu_secs, most=4_000_000)
    if cpu == CPU_TIMEOUT_SECS:
        return gpu
    return cpu if gpu == GPU_TIMEOUT_SECS else max(cpu, gpu)


def _absent(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"ferry has no ElasticBuffer.{name}: only dispatch and combine")

    return staticmethod(refuse)


class ElasticBuffer(Base):
    """One ferry group. It serves any shape, with rows in one order. Creating it is collective."""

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
        self.group = group
        with refusal_shared(group):
            self.num_max_tokens_per_rank = _checks.whole(
                "num_max_tokens_per_rank", num_max_tokens_per_rank
            )
            hint = ferry.window_bytes(ranks_of(group))
            self.num_bytes = (
                hint if num_bytes is None else _checks.whole("num_bytes", num_bytes, most=1 << 40)
            )
            timeout_ms = 1000 * _deadline(num_cpu_timeout_secs, num_gpu_timeout_secs)
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self.num_allocated_qps = num_allocated_qps or 1
        super().__init__(group, self.num_bytes, timeout_ms)
        self.rank_idx, self.num_ranks = self.core.rank, self.core.ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )
        self._most_sms = self.core.stats().sms

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """ferry's window does not depend on the shape: larger calls run in rounds."""
        return ferry.window_bytes(ranks_of(group))

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return _domains(self.core)

    def get_logical_domain_size(self) -> tuple[int, int]:
        return _domains(self.core) if self.allow_hybrid_mode else (1, self.core.ranks)

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        return OVERLAP_SMS if self.prefer_overlap_with_compute else max(4, self._most_sms // 2 * 2)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 1

    @uncompiled
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        self.core.barrier()
        if with_cpu_sync and self._stream:
            torch.cuda.synchronize(self._device)
            self.core.check()

    def _shape(self, ids: Tensor, experts: Any, most: Any, align: Any, expand: bool) -> Shape:
        self._local_experts("num_experts", experts)
        most = self.num_max_tokens_per_rank if most is None else most
        tokens, topk = ids.shape
        most = _checks.whole("num_max_tokens_per_rank", most, tokens, _library.MAX_TOKENS)
        layout, align = (_library.PER_EXPERT, align) if expand else (_library.PER_RANK, 1)
        return Shape(tokens, most, experts, topk, ids.element_size(), layout, align)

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
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Returns rows, their local ids (None if expanded) and weights, a handle and an event."""
        device, stats = self._device, cumulative_local_expert_recv_stats
        align = _checks.whole(
            "expert_alignment", 1 if expert_alignment is None else expert_alignment, 1
        )
        if handle is not None:
            plan = self._plan_of(handle, EPHandle, "dispatch")
            if topk_idx is not None or do_cpu_sync:
                raise ValueError("topk_idx and do_cpu_sync cannot be given with a handle")
            if do_expand and not handle.do_expand:
                raise ValueError("do_expand needs a handle that was made with it")
            rows, scales, _ = self._rows(x, plan.shape.tokens)
            ids, shape = handle.topk_idx, plan.shape
        else:
            rows, scales, tokens = self._rows(x)
            _checks.ids("topk_idx", topk_idx, device, tokens)
            assert topk_idx is not None
            ids = topk_idx
            shape = self._shape(ids, num_experts, num_max_tokens_per_rank, align, do_expand)
            plan = Plan(self.core, shape)
        _checks.optional(
            "topk_weights", topk_weights, device, _checks.FLOAT, (shape.tokens, shape.topk)
        )
        local = shape.experts // self.num_ranks
        _checks.optional("cumulative_local_expert_recv_stats", stats, device, _checks.INT, (local,))
        sms = _checks.whole("num_sms", num_sms) or (
            handle.num_sms if handle else self.get_theoretical_num_sms(shape.experts, shape.topk)
        )
        waits = do_cpu_sync is None or do_cpu_sync
        routing = ids if handle is None and not waits else None
        flags = _library.ZERO_PAD if do_zero_padding else 0
        with_ids, by_column = shape.layout == _library.PER_RANK, use_tma_aligned_col_major_sf
        when = async_with_compute_stream, previous_event, allocate_on_comm_stream

        with self._call(*when, previous_event_before_epilogue) as call:
            sending, making = Sending(rows, scales, routing, topk_weights, flags, sms), None
            with plan:
                if handle is None:
                    kept = torch.empty_like(ids) if do_handle_copy else ids
                    plan.give(expert_totals=stats, ids_copy=kept if do_handle_copy else None)
                    making = Making(plan, ids, sending, align, waits, self.num_scaleup_ranks)
                out = arrivals(plan, rows, scales, with_ids, topk_weights, by_column)
                plan.dispatch(sending, out)
            if making:
                handle = making.handle(kept, sms)
            assert handle is not None
            if handle.do_expand and not do_expand:
                out = unexpand(handle, out, by_column)
            overlap = call.end(rows, scales, ids, topk_weights, stats, *out, *handle.tensors())
        if making:
            handle.overlap = overlap
        return rows_of(out), out[2], out[3], handle, overlap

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
        plan = self._plan_of(handle, EPHandle, "dispatch")
        sms = _checks.whole("num_sms", num_sms) or handle.num_sms
        flags = 0 if self.allow_hybrid_mode else _library.NO_NODE_SUM
        flags = flags if self.allow_multiple_reduction else _library.SUM_AT_HOME
        when = async_with_compute_stream, previous_event, allocate_on_comm_stream
        return self._combine(
            plan, x, topk_weights, bias, flags, sms, (*when, previous_event_before_epilogue)
        )


_ABSENT = """
    engram_write engram_fetch get_engram_storage_size_hint
    pp_set_config pp_send pp_recv get_pp_buffer_size_hint
    create_agrs_session destroy_agrs_session agrs_new_session agrs_set_config
    agrs_get_inplace_tensor all_gather get_agrs_num_max_session_bytes get_agrs_buffer_size_hint
"""
for _name in _ABSENT.split():
    setattr(ElasticBuffer, _name, _absent(_name))
