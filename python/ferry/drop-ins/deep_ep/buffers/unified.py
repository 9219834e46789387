"""The one dispatch and combine of V2, which `ElasticBuffer` and `EPBuffer` spell differently."""

import logging
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._bootstrap import ranks_of, refusal_shared
from ferry._shape import Shape, worst_rows
from ferry._transfer import Sending

from ..utils.compiler import uncompiled
from ..utils.event import EventHandle, EventOverlap
from .base import Base, Rows, When, core_of, handle_of, pair_of, rows_of
from .dispatching import Arriving, Dispatching, Redispatching, Waiting, dispatching_of
from .handles import EPHandle, Settings
from .hints import Expected, hinted, size_hint
from .overlap import placed
from .plan import Front
from .relayout import unexpanding

#: The SMs of a call that is to overlap others.
OVERLAP_SMS = 24
CPU_TIMEOUT_SECS, GPU_TIMEOUT_SECS = 300, 100

#: Rows, their local ids (None if expanded) and weights, a handle and an event.
Dispatched = tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]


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


def _waste_report(hybrid_mode: bool, multiple_reduction: bool) -> None:
    if not multiple_reduction:
        cause, cure = (
            "allow_multiple_reduction",
            "In vLLM, set VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION=1.",
        )
    elif not hybrid_mode:
        cause = "allow_hybrid_mode"
        cure = (
            "In vLLM, set VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE=1; in SGLang, --deepep-v2-mode hybrid."
        )
    else:
        return
    logging.getLogger("ferry").warning(
        "ferry: with %s=False a combine has no node sums, and sends far more bytes. %s",
        cause,
        cure,
    )


class Unified(Base):
    """One ferry group. It serves any shape, with rows in one order. Creating it is collective."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None,
        num_max_tokens_per_rank: int,
        hidden: int,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        num_cpu_timeout_secs: int,
        num_gpu_timeout_secs: int,
        explicitly_destroy: bool,
    ) -> None:
        self.group = group
        with refusal_shared(group):
            self.num_max_tokens_per_rank = _checks.whole(
                "num_max_tokens_per_rank", num_max_tokens_per_rank
            )
            hint = size_hint(ranks_of(group), num_max_tokens_per_rank, hidden)
            self.num_bytes = (
                hint if num_bytes is None else _checks.whole("num_bytes", num_bytes, most=1 << 40)
            )
            given = Expected(num_max_tokens_per_rank, hidden)
            expected = given if all(given) else hinted(self.num_bytes)
            timeout_ms = 1000 * _deadline(num_cpu_timeout_secs, num_gpu_timeout_secs)
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self.num_allocated_qps = num_allocated_qps or 1
        super().__init__(core_of(group, self.num_bytes, expected, timeout_ms))
        self.rank_idx, self.num_ranks = self.core.rank, self.core.ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )
        self._most_sms = self.core.stats().sms
        if self.rank_idx == 0 and 1 < self.core.nodes < self.num_ranks:
            _waste_report(allow_hybrid_mode, allow_multiple_reduction)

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
        """A buffer that is made with these bytes gets a window for this shape."""
        return size_hint(ranks_of(group), num_max_tokens_per_rank, hidden)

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

    def _barrier(self, with_cpu_sync: bool) -> None:
        self.core.barrier()
        if with_cpu_sync and self._stream:
            torch.cuda.synchronize(self._device)
            self.core.check()

    def _extras_check(self, shape: Shape, weights: Any, stats: Any, align: Any) -> int:
        """What a dispatch takes with or without a handle. Returns the alignment."""
        device, local = self._device, shape.experts // self.num_ranks
        _checks.optional("topk_weights", weights, device, _checks.FLOAT, (shape.tokens, shape.topk))
        _checks.optional("cumulative_local_expert_recv_stats", stats, device, _checks.INT, (local,))
        return _checks.whole("expert_alignment", 1 if align is None else align, 1)

    def _dispatching(
        self,
        experts: int,
        most: int,
        align: int | None,
        sms: int,
        cpu_sync: bool | None,
        expand: bool,
        copies: bool,
        pads: bool,
        by_column: bool,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
        stats: Tensor | None,
    ) -> tuple[Dispatching | Waiting, Settings]:
        core, expand = self.core, bool(expand)
        tokens = self._rows_check(x, scales)
        _, topk = _checks.ids("topk_idx", ids, self._device, tokens)
        experts = self._local_experts("num_experts", experts) * core.ranks
        most = _checks.whole("num_max_tokens_per_rank", most, tokens, _library.MAX_TOKENS)
        plain = Shape(tokens, most, experts, topk, ids.element_size())
        align = self._extras_check(plain, weights, stats, align)
        expanded = Shape(*plain[:5], _library.PER_EXPERT, align)
        bounds = worst_rows(core, plain), worst_rows(core, expanded)
        rows = None
        if cpu_sync is not None and not cpu_sync:
            rows = _checks.whole("the rows for num_max_tokens_per_rank", bounds[expand])
        wanted = ["expert_rows", "rank_sums", "expert_ends"]
        if copies:
            wanted.append("ids_copy")
        front = Front(core, expanded if expand else plain, wanted, self.num_scaleup_ranks, align)
        sms = _checks.whole("num_sms", sms) or self.get_theoretical_num_sms(experts, topk)
        flags = _library.ZERO_PAD if pads else 0
        arriving = Arriving.like(x, scales, by_column, not expand, weights is not None)
        form = dispatching_of(core, front, x, scales, flags, sms, arriving, rows)
        return form, Settings(expand, experts, align, most, sms, *bounds)

    def _redispatching(
        self,
        shape: Shape,
        rows: int,
        align: int | None,
        sms: int,
        pads: bool,
        by_column: bool,
        x: Tensor,
        scales: Tensor | None,
        weights: Tensor | None,
        stats: Tensor | None,
    ) -> Redispatching:
        self._rows_check(x, scales, shape.tokens)
        self._extras_check(shape, weights, stats, align)
        with_ids = shape.layout == _library.PER_RANK
        arriving = Arriving.like(x, scales, by_column, with_ids, weights is not None)
        sending = Sending(x, scales, _library.ZERO_PAD if pads else 0, sms)
        return Redispatching(shape, rows, sending, arriving)

    def _dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None,
        weights: Tensor | None,
        stats: Tensor | None,
        num_experts: int | None,
        num_max_tokens_per_rank: int | None,
        align: int | None,
        num_sms: int,
        when: When,
        handle: EPHandle | None,
        do_handle_copy: bool,
        do_cpu_sync: bool | None,
        do_expand: bool,
        pads: bool,
        by_column: bool,
    ) -> Dispatched:
        (rows, scales), overlap = pair_of(x), EventOverlap()

        if handle is not None:
            kept = handle_of(handle, EPHandle, "dispatch")
            if topk_idx is not None or do_cpu_sync:
                raise ValueError("topk_idx and do_cpu_sync cannot be given with a handle")
            if do_expand and not kept.do_expand:
                raise ValueError("do_expand needs a handle that was made with it")
            plan, sms = kept.plan, _checks.whole("num_sms", num_sms) or kept.num_sms
            route = plan.front.shape, plan.back.rows, align, sms, pads, by_column
            describe = Unified._redispatching
            again = self._forms.of(describe, self, route, rows, scales, weights, stats).run
            if kept.do_expand and not do_expand:
                again = unexpanding(again, kept, by_column)
            run = placed(again, self._stream, overlap, *when)
            out = run(self.core, plan, rows, scales, weights)
            return rows_of(out), out[2], out[3], kept, overlap

        ids: Any = topk_idx
        most = num_max_tokens_per_rank
        most = self.num_max_tokens_per_rank if most is None else most
        choices = do_cpu_sync, do_expand, do_handle_copy, pads, by_column
        options = num_experts, most, align, num_sms, *choices
        form, settings = self._forms.of(
            Unified._dispatching, self, options, rows, scales, ids, weights, stats
        )
        make = placed(form.run, self._stream, overlap, *when)
        plan, out, _, _ = make(self.core, rows, scales, ids, weights, stats)
        handle = EPHandle(plan, settings, None if do_handle_copy else ids, overlap)
        return rows_of(out), out[2], out[3], handle, overlap

    def _add(
        self, x: Tensor, handle: EPHandle, weights: Tensor | None, bias: Any, sms: int, when: When
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        plan = handle_of(handle, EPHandle, "dispatch").plan
        sms = _checks.whole("num_sms", sms) or handle.num_sms
        flags = 0 if self.allow_hybrid_mode else _library.NO_NODE_SUM
        flags = flags if self.allow_multiple_reduction else _library.SUM_AT_HOME
        return self._combine(plan, x, weights, bias, flags, sms, when)
