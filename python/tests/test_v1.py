"""DeepEP V1's Buffer."""

import functools
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
from buffers import answer_experts, check_refusals, normal_dispatch
from layer import EXPERTS, LOCAL, MOST, TOPK, Layer, same, to_fp8
from ranks import RANKS, on_ranks


@functools.cache
def shared():
    return deep_ep.Buffer(dist.group.WORLD)


def check_experts(layer, rows, counts, everyones):
    assert counts.tolist() == layer.counts
    for expert, (tokens, _) in enumerate(layer.by_expert):
        same(rows[expert, : len(tokens)], everyones[tokens])


@on_ranks()
def test_the_layout_counts_ranks_nodes_and_experts(rank):
    layer = Layer(rank, tokens=(3000, 0, 7, 513))
    per_rank, per_node, per_expert, in_rank, event = shared().get_dispatch_layout(
        layer.ids, EXPERTS
    )
    same(in_rank, layer.in_rank)
    same(per_rank, layer.in_rank.sum(0).int())
    same(per_node, layer.in_rank.unflatten(1, (2, 2)).any(2).sum(0).int())
    same(per_expert, layer.ids[layer.ids >= 0].bincount(minlength=EXPERTS).int())
    assert event.event is None


@on_ranks({}, {"num_worst_tokens": 100})
def test_a_normal_dispatch_and_combine(rank, **options):
    layer, buffer = Layer(rank), shared()
    n = len(layer.arrivals)
    x, ids, weights, counts, handle, _ = normal_dispatch(
        buffer, layer, expert_alignment=8, **options
    )
    assert len(x) == options.get("num_worst_tokens", n) and (ids[n:] == -1).all()
    assert counts == ([] if options else [(count + 7) // 8 * 8 for count in layer.counts])
    same(x[:n], layer.all_x[layer.arrivals])
    same(ids[:n], layer.local_ids)
    same(weights[:n], layer.local_weights)
    assert len(handle) == 10 and handle[0].shape == layer.in_rank.shape
    assert (
        handle[-4].tolist() == layer.source[layer.arrivals].bincount(minlength=4).cumsum(0).tolist()
    )

    bias = torch.ones_like(layer.x), layer.x
    y, sums, _ = buffer.combine(layer.answer_tokens(x, ids, weights), handle, weights + 1, bias)
    assert torch.equal(y, layer.result() + 1 + layer.x)
    assert torch.equal(sums, layer.weights * (layer.ids >= 0) + layer.in_rank.sum(1, keepdim=True))
    again = buffer.dispatch(-layer.x, handle)
    assert again[1:5] == (None,) * 4
    same(again[0][:n], -x[:n])


@on_ranks()
def test_a_dispatch_needs_no_ids(rank):
    layer = Layer(rank)
    x, ids, weights, counts, handle, _ = normal_dispatch(shared(), layer, with_ids=False)
    assert (ids, weights, counts) == (None, None, layer.counts)
    same(x, layer.all_x[layer.arrivals])
    assert torch.equal(shared().combine(x, handle)[0], layer.x * layer.in_rank.sum(1, keepdim=True))


@on_ranks()
def test_one_node_has_the_short_handle(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FERRY_RANKS_PER_NODE")
        buffer, layer = deep_ep.Buffer(dist.group.WORLD), Layer(rank)
    assert buffer.get_dispatch_layout(layer.ids, EXPERTS)[1] is None
    prefix, _, _, tokens, in_rank, _ = normal_dispatch(buffer, layer)[4]
    assert prefix[-1, rank] == len(layer.arrivals)
    same(tokens, layer.index[layer.arrivals].int())
    same(in_rank, layer.in_rank)
    buffer.destroy()


@on_ranks(
    {"use_fp8": False},
    {"use_fp8": True, "async_finish": True},
    {"round_scale": True, "return_recv_hook": True},
    {"round_scale": True, "use_ue8m0": True},
)
def test_a_low_latency_dispatch(rank, **options):
    layer, stats = Layer(rank, hidden=512, real=True), torch.ones(LOCAL, dtype=torch.int32)
    got, counts, handle, event, hook = shared().low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, stats, **options
    )
    with event:
        assert (hook is None) != options.get("return_recv_hook", False)
        hook and (hook(), hook())
    assert (stats - 1).tolist() == layer.counts
    rows, scales = to_fp8(layer.all_x, options.get("round_scale"))
    if options.get("use_ue8m0"):
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
    if options.get("use_fp8", True):
        assert got[1].stride()[1:] == (1, RANKS * MOST) and got[0].dtype == torch.float8_e4m3fn
        check_experts(layer, got[0].view(torch.uint8), counts, rows.view(torch.uint8))
        check_experts(layer, got[1], counts, scales)
    else:
        assert got.shape == (LOCAL, RANKS * MOST, 512)
        check_experts(layer, got, counts, layer.all_x)
    sources, spans, *shape = handle
    assert shape == [MOST, 512, EXPERTS]
    check_experts(layer, sources, counts, layer.index.int())
    for span, (tokens, _) in zip(spans, layer.by_expert, strict=True):
        each = layer.source[tokens].bincount(minlength=RANKS)
        same(span, (each.cumsum(0) - each) * 2**32 + each)


@on_ranks()
def test_a_low_latency_combine_may_send_its_own_buffer(rank):
    layer, buffer = Layer(rank), shared()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    buffer.get_next_low_latency_combine_buffer(handle)[:] = answer_experts(layer, rows)
    y, _, _ = buffer.low_latency_combine(
        rows, layer.ids, layer.weights, handle, True, zero_copy=True
    )
    same(y, layer.result())


@on_ranks()
def test_the_wait_statistics_name_a_late_rank(rank):
    layer, buffer = Layer(rank), shared()
    costs = torch.zeros(RANKS, dtype=torch.int64), torch.zeros(RANKS, RANKS, dtype=torch.int64)
    dist.barrier()
    time.sleep(rank == 3)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, None, costs[0], use_fp8=False
    )
    assert rank == 3 or (costs[0].argmax() == 3 and costs[0][3] > 3e8)
    time.sleep(rank == 0)
    buffer.low_latency_combine(
        rows, layer.ids, layer.weights, handle, combine_wait_recv_cost_stats=costs[1]
    )
    assert rank == 0 or (costs[1].argmax() == rank * RANKS and costs[1][rank, 0] > 3e8)


@on_ranks()
def test_a_wrong_argument_is_named_and_the_buffer_stays_usable(rank):
    layer, buffer = Layer(rank, tokens=(9, 9, 9, 9)), shared()
    routing = {"topk_idx": layer.ids, "topk_weights": layer.weights}
    per_rank, per_node, per_expert, in_rank, _ = check_refusals(
        buffer.get_dispatch_layout, {"topk_idx": layer.ids, "num_experts": EXPERTS}
    )
    layout = {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
    }
    x, _, weights, _, normal, _ = check_refusals(buffer.dispatch, {"x": layer.x} | routing | layout)
    check_refusals(
        buffer.combine, {"x": x, "handle": normal, "topk_weights": weights, "bias": layer.x}
    )
    sizes = {"num_max_dispatch_tokens_per_rank": 9, "num_experts": EXPERTS, "use_fp8": False}
    stats = {"cumulative_local_expert_recv_stats": torch.zeros(LOCAL, dtype=torch.int32)}
    rows, _, handle, _, _ = check_refusals(
        buffer.low_latency_dispatch, {"x": layer.x, "topk_idx": layer.ids} | sizes | stats
    )
    good = {
        "x": answer_experts(layer, rows),
        "handle": handle,
        "out": torch.empty_like(layer.x),
    } | routing
    same(check_refusals(buffer.low_latency_combine, good)[0], layer.result())
    for words, call in {
        "handle is LowLatencyHandle": lambda: buffer.combine(x, handle),
        "num_experts is 18": lambda: buffer.get_dispatch_layout(layer.ids, 18),
        "previous_event is int": lambda: buffer.combine(x, normal, previous_event=1),
        r"x\[1\], the scales, has shape": lambda: buffer.dispatch(
            (layer.x, layer.weights[1:]), normal
        ),
        "num_max_dispatch_tokens_per_rank is 8": lambda: buffer.low_latency_dispatch(
            layer.x, layer.ids, 8, EXPERTS
        ),
        f"topk_weights .*{TOPK}": lambda: buffer.combine(x, normal, weights[:, :1].contiguous()),
        "enable_shrink": buffer.low_latency_clean_mask_buffer,
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
