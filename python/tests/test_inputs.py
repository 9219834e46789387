"""What a deep_ep call reads of its arguments, and until when."""

import copy
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
from buffers import answer_experts, normal_dispatch
from layer import EXPERTS, LOCAL, MOST, Layer, same, to_fp8
from ranks import ON_GPU, RANKS, on_ranks


@functools.cache
def v1():
    return deep_ep.Buffer(dist.group.WORLD)


@functools.cache
def v2():
    return deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MOST)


@on_ranks(
    {"tokens": 128, "hidden": 7168, "window": "9M"}, {"tokens": 4200, "hidden": 64, "window": ""}
)
def test_a_call_with_a_hook_has_finished_with_its_rows_at_any_size(rank, tokens, hidden, window):
    layer = Layer(rank, hidden=hidden, tokens=(tokens, 0, 7, tokens))
    with mock.patch.dict(os.environ, FERRY_WINDOW_BYTES=window):
        buffer = deep_ep.Buffer(dist.group.WORLD)
    x = layer.x.clone()
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, layer.ids, tokens, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    x.zero_()
    hook()
    answers = answer_experts(layer, rows)
    y, _, hook = buffer.low_latency_combine(
        answers, layer.ids, layer.weights, handle, return_recv_hook=True
    )
    answers.zero_()
    hook()
    same(y, layer.result())
    buffer.destroy()


@on_ranks()
def test_a_low_latency_combine_follows_its_own_topk_idx(rank):
    layer = Layer(rank)
    rows, _, handle, _, _ = v1().low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    answers = answer_experts(layer, rows)
    # The first expert of each rank gives nothing of use, and is left out.
    answers[0] = torch.nan
    layer.ids[layer.ids % LOCAL == 0] = -1
    ids, weights = layer.ids.flip(1).int(), layer.weights.flip(1)
    same(v1().low_latency_combine(answers, ids, weights, handle)[0], layer.result())


@on_ranks({"inference": False}, {"inference": True})
def test_a_dispatch_leaves_out_the_ranks_taken_from_is_token_in_rank(rank, inference):
    layer = Layer(rank)
    with torch.inference_mode(inference):
        per_rank, per_node, per_expert, in_rank, _ = v1().get_dispatch_layout(layer.ids, EXPERTS)
        in_rank[:, 3] = False
        x, ids, weights, _, handle, _ = v1().dispatch(
            layer.x, None, per_rank, per_node, in_rank, per_expert, layer.ids, layer.weights
        )
        y = v1().combine(layer.answer_tokens(x, ids, weights), handle)[0]
    layer.ids[layer.ids // LOCAL == 3] = -1
    same(y, layer.result())


def cloned(handle):
    return tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in handle)


def copied_items(handle):
    return copy.deepcopy(list(handle))


@on_ranks(*({"copier": copier} for copier in (tuple, cloned, copy.deepcopy, copied_items)))
def test_a_v1_handle_may_be_rebuilt_or_copied(rank, copier):
    layer = Layer(rank)
    x, ids, weights, _, handle, event = normal_dispatch(v1(), layer, async_finish=True)
    twin = copier(handle)
    event.current_stream_wait()
    if copier in (copy.deepcopy, copied_items):
        for part in handle.plan.memory:
            part.zero_()
    same(v1().combine(layer.answer_tokens(x, ids, weights), twin)[0], layer.result())
    same(v1().dispatch(layer.x, twin)[0], x)

    rows, _, handle, _, _ = v1().low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    twin = copier(handle)
    assert tuple(twin[2:]) == (MOST, 256, EXPERTS)
    assert v1().get_next_low_latency_combine_buffer(twin).shape == rows.shape
    answers = answer_experts(layer, rows)
    same(v1().low_latency_combine(answers, layer.ids, layer.weights, twin)[0], layer.result())
    with pytest.raises(TypeError, match="handle is"):
        v1().combine(x, twin)


def expanded(layer, **options):
    return v2().dispatch(
        layer.x, layer.ids, layer.weights, num_experts=EXPERTS, do_expand=True, **options
    )


@on_ranks()
def test_an_expanded_combine_takes_rows_that_end_with_the_last_token(rank):
    layer = Layer(rank)
    x, _, weights, handle, _ = expanded(layer, do_cpu_sync=False, expert_alignment=8)
    end = int(handle.psum_num_recv_tokens_per_expert[-1])
    assert end < len(x)
    y, back, _ = v2().combine(x[:end], copy.deepcopy(handle), weights[:end])
    same(y, layer.x * (layer.ids >= 0).sum(1, keepdim=True) + 0)
    same(back, layer.weights * (layer.ids >= 0))


@on_ranks({"wait": True}, {"wait": False})
def test_a_dispatch_with_a_handle_counts_nothing_and_has_the_layout_asked_for(rank, wait):
    layer, stats = Layer(rank), torch.zeros(LOCAL, dtype=torch.int32)
    counted = {"cumulative_local_expert_recv_stats": stats}
    handle = expanded(layer, do_cpu_sync=wait, expert_alignment=4, **counted)[3]
    rows, scales = to_fp8(layer.all_x)
    own = layer.own(rows.view(torch.uint8)).view(rows.dtype), layer.own(scales)
    (x, sf), ids, weights, _, _ = v2().dispatch(
        own, topk_weights=layer.weights, handle=handle, use_tma_aligned_col_major_sf=True, **counted
    )
    count = len(layer.arrivals)
    assert stats.tolist() == layer.counts
    assert len(x) == (count if wait else RANKS * MOST) and sf.stride(0) == 1
    same(x.view(torch.uint8)[:count], rows.view(torch.uint8)[layer.arrivals])
    same(sf[:count], scales[layer.arrivals])
    same(ids[:count], layer.local_ids)
    same(weights[:count], layer.local_weights)
    plain = v2().dispatch(layer.x, layer.ids, num_experts=EXPERTS)[3]
    with pytest.raises(ValueError, match="do_expand needs a handle that was made with it"):
        v2().dispatch(layer.x, handle=plain, do_expand=True)


@on_ranks()
def test_the_local_buffer_is_real_memory_once_it_is_used(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD, 4096, 1024)
    first, second = (buffer.get_local_buffer_tensor(torch.int32, offset=n) for n in (0, 2))
    assert first.zero_().shape == (1024,) and second.is_cuda == ON_GPU
    first[2:4] = torch.tensor([5, 6])
    assert torch.cat([second[:3]]).tolist() == [5, 6, 0] and second.is_contiguous()
    assert buffer.get_local_buffer_tensor(torch.int32, (2, 2)).tolist() == [[0, 0], [5, 6]]
    assert not buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).any()
    buffer.destroy()
