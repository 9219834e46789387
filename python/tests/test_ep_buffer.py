"""What DeepEP 2.5's EPBuffer adds to V2, and what the buffers refuse or warn of."""

import functools
import unittest

import pytest
import torch
import torch.distributed as dist

import deep_ep
from layer import EXPERTS, MOST, Layer, same
from ranks import on_ranks
from test_launches import no_kernels

DEFERRED = {"async_with_compute_stream": True, "defer_epilogue": True}


@functools.cache
def shared():
    return deep_ep.EPBuffer(dist.group.WORLD, None, MOST, 256)


@on_ranks({"do_cpu_sync": True}, {"do_cpu_sync": False})
def test_a_deferred_call_gives_its_results_at_the_wait(rank, do_cpu_sync):
    layer, buffer = Layer(rank), shared()
    args, n = (layer.x, layer.ids, layer.weights, None, EXPERTS), len(layer.arrivals)
    with no_kernels():
        event = buffer.dispatch(*args, do_cpu_sync=do_cpu_sync, **DEFERRED)
        x, ids, weights, handle = event.current_stream_wait(release_handle=True)
        again = buffer.dispatch(layer.x, handle=handle, **DEFERRED).wait()
    assert handle.topk_idx is layer.ids and again[3] is handle
    for rows in x, again[0], buffer.dispatch(*args, do_cpu_sync=do_cpu_sync)[0]:
        same(rows[:n], layer.all_x[layer.arrivals])
    answers = layer.answer_tokens(x, ids, weights)
    event = buffer.combine(answers, handle, weights, **DEFERRED)
    y, back = event.wait()
    same(y, layer.result())
    same(back, layer.weights * (layer.ids >= 0))
    same(buffer.combine(answers, handle)[0], y)
    assert event.wait() is None


@on_ranks()
def test_a_deferred_combines_bias_is_read_at_the_wait(rank):
    layer, buffer = Layer(rank), shared()
    x, ids, weights, handle, _ = buffer.dispatch(layer.x, layer.ids, layer.weights, None, EXPERTS)
    bias = torch.full_like(layer.x, torch.nan)
    event = buffer.combine(layer.answer_tokens(x, ids, weights), handle, bias=bias, **DEFERRED)
    bias.copy_(layer.x)
    same(event.wait()[0], layer.result() + layer.x)


@on_ranks()
def test_what_ferry_lacks_is_refused_by_name(rank):
    layer, buffer = Layer(rank), shared()
    with pytest.raises(ValueError, match="needs async_with_compute_stream"):
        buffer.dispatch(layer.x, layer.ids, num_experts=EXPERTS, defer_epilogue=True)
    for call in buffer.lb_prefetch_weights, buffer.lb_reduce_grads, deep_ep.BufferAllocator:
        with pytest.raises(NotImplementedError, match="ferry has no .*redundant experts"):
            call()
    with pytest.raises(RuntimeError, match="lb_allocation_plan_or_num_bytes"):
        deep_ep.EPBuffer(dist.group.WORLD, lb_allocation_plan_or_num_bytes=(rank == 2) << 21)

    old = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)
    x, _, handle, *_ = old.low_latency_dispatch(layer.x, layer.ids, MOST, EXPERTS, use_fp8=False)
    combine = functools.partial(old.low_latency_combine, x, layer.ids, layer.weights, handle)
    with pytest.raises(TypeError, match="async_finsh"):
        combine(async_finsh=True)
    same(combine(overlap=False, block_m=64)[0], combine()[0])


@on_ranks()
def test_a_setting_that_wastes_node_sums_is_named_once(rank):
    case = unittest.TestCase()
    for options, words in [
        ({"allow_multiple_reduction": False}, "VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION=1"),
        ({"allow_hybrid_mode": False}, "--deepep-v2-mode hybrid"),
        ({}, None),
    ]:
        speaks = words and rank == 0
        with (case.assertLogs if speaks else case.assertNoLogs)("ferry") as log:
            deep_ep.EPBuffer(dist.group.WORLD, **options).destroy()
        assert not speaks or words in log.output[0]
