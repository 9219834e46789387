"""deep_ep's calls leave all work on the device to the library's kernels."""

import contextlib
import ctypes
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import ferry
from layer import EXPERTS, LOCAL, MOST, Layer, same, to_fp8
from ranks import ON_GPU, RANKS, on_ranks


class Operators(TorchDispatchMode):
    """Notes every operator that is neither an allocation nor a view."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        idle = "empty" in name or name in ("record_stream", "unsafe_split_with_sizes")
        if not idle and not operator.is_view:
            self.seen.append(name)
        return operator(*args, **kwargs or {})


@contextlib.contextmanager
def no_kernels():
    with Operators() as operators:
        yield
    assert operators.seen == []


def test_a_kernel_would_be_seen():
    with pytest.raises(AssertionError, match="clone"), no_kernels():
        torch.empty(3).clone()


@on_ranks({"do_expand": False}, {"do_expand": True})
def test_v2_runs_no_operator(rank, do_expand):
    layer, stats = Layer(rank), torch.zeros(LOCAL, dtype=torch.int32)
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MOST)
    modes = list(itertools.product((layer.x, to_fp8(layer.x)), *[(False, True)] * 3))
    for x, wait, copy, overlap in modes:
        options = {"do_expand": do_expand, "async_with_compute_stream": overlap}
        options["use_tma_aligned_col_major_sf"] = True
        new = {"do_cpu_sync": wait, "do_handle_copy": copy, "expert_alignment": 8}
        with no_kernels():
            rows, _, weights, handle, event = buffer.dispatch(
                x, layer.ids, layer.weights, stats, EXPERTS, **options, **new
            )
            with event, buffer.dispatch(x, handle=handle, **options)[4]:
                answers = torch.empty(len(weights), 256, dtype=torch.bfloat16)
            buffer.combine(answers, handle, weights, layer.x)
            assert len(handle.psum_num_recv_tokens_per_expert) == LOCAL
            assert len(handle.psum_num_recv_tokens_per_scaleup_rank) == 2
        same(handle.topk_idx, layer.ids)
        assert (handle.topk_idx is layer.ids) != copy
    assert stats.tolist() == [len(modes) * count for count in layer.counts]
    buffer.destroy()


@on_ranks()
def test_low_latency_mode_runs_no_operator(rank):
    layer, stats = Layer(rank), torch.zeros(LOCAL, dtype=torch.int32)
    buffer = deep_ep.Buffer(dist.group.WORLD)
    answers = torch.zeros(LOCAL, RANKS * MOST, 256, dtype=torch.bfloat16)
    for fp8, hooks in itertools.product((False, True), repeat=2):
        with no_kernels():
            _, _, handle, _, hook = buffer.low_latency_dispatch(
                layer.x, layer.ids, MOST, EXPERTS, stats, use_fp8=fp8, return_recv_hook=hooks
            )
            hook and hook()
            _, _, hook = buffer.low_latency_combine(
                answers, layer.ids, layer.weights, handle, return_recv_hook=hooks
            )
            hook and hook()
    assert stats.tolist() == [4 * count for count in layer.counts]
    buffer.destroy()


@on_ranks({"hybrid": True}, {"hybrid": False})
def test_the_kernels_sums_are_those_of_the_counts(rank, hybrid):
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, allow_hybrid_mode=hybrid)
    sizes = itertools.product((1, 15, 16, 17, 256, 700), (1, 7), (False, True))
    for local, align, expand in sizes:
        generator = torch.Generator(torch.get_default_device()).manual_seed(local)
        all_ids = torch.rand(RANKS, 300, RANKS * local, generator=generator).topk(3).indices
        ids = all_ids[rank].to(torch.int32 if expand else torch.int64)
        x = torch.zeros(300, 8, dtype=torch.bfloat16)
        handle = buffer.dispatch(x, ids, None, None, RANKS * local, 300, align, do_expand=expand)[3]
        counts = all_ids.flatten().bincount(minlength=RANKS * local).view(RANKS, -1)[rank]
        padded = (counts + align - 1) // align * align
        ends = padded.cumsum(0) - (padded - counts) * expand
        tokens = (all_ids // local == rank).any(2).sum(1).view(2 if hybrid else 1, -1)
        same(handle.psum_num_recv_tokens_per_expert, ends.int())
        same(handle.psum_num_recv_tokens_per_scaleup_rank, tokens.sum(0).cumsum(0).int())
        same(handle.topk_idx, ids)
    buffer.destroy()


@on_ranks()
def test_a_call_that_fails_after_its_counts_leaves_no_sums_and_adds_nothing(rank):
    """Rank 0 waits for its counts and then sends no rows, so the others' routes are made."""
    layer, library = Layer(rank), ferry._library
    sums, ends, totals = torch.ones(3, 4, dtype=torch.int32)
    copy, out = torch.zeros_like(layer.ids), layer.x.new_empty(RANKS * MOST, 256)
    parts = torch.empty(2, 1 << 16, dtype=torch.uint8)
    routing = ferry._shape.Routing(ferry._shape.Shape(len(copy), MOST, EXPERTS, copy.shape[1]))
    outputs = map(torch.Tensor.data_ptr, (sums, ends, totals, copy))
    route = routing.new(len(out), *map(torch.Tensor.data_ptr, parts), 0, 0, 0, 0, *outputs)
    args = library.Dispatch(ctypes.sizeof(library.Dispatch), hidden=256)
    args.x, args.out = layer.x.data_ptr(), out.data_ptr()
    with ferry.Group(timeout_ms=2000) as group:
        if rank:
            args.flags, args.ids = library.NEW_ROUTE, layer.ids.data_ptr()
            with pytest.raises(ferry.Error):
                group.enqueue(ferry.lib.ferry_dispatch, (route, bytes(args)), None)
                ON_GPU and torch.cuda.synchronize()
                group.check()
            assert not sums.any() and not ends.any() and (copy == -1).all()
        else:
            counts = library.Counts(ctypes.sizeof(library.Counts), dispatch=bytes(args))
            group.ask(ferry.lib.ferry_route, route, layer.ids.data_ptr(), counts, group.stream())
            assert sums[-1] == len(layer.arrivals)
        dist.barrier()
    assert totals.tolist() == [1] * LOCAL
