"""DeepEP V2's ElasticBuffer."""

import functools

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import check_refusals
from layer import EXPERTS, LOCAL, MOST, TOPK, Layer, same, to_fp8
from ranks import RANKS, needs_gpu, on_ranks


@functools.cache
def shared():
    return deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MOST, hidden=256)


def aligned(n, align):
    return (n + align - 1) // align * align


def answer_rows(layer, x, weights, handle):
    """As a grouped matrix product finds each expert's rows: from the sums on the device."""
    ends = handle.psum_num_recv_tokens_per_expert
    experts = torch.searchsorted(ends, torch.arange(len(x), dtype=ends.dtype), right=True)
    return (x * (layer.gain(experts) * weights)[:, None]).bfloat16()


@on_ranks({"do_cpu_sync": True}, {"do_cpu_sync": False})
def test_the_plain_layout(rank, do_cpu_sync):
    layer, buffer, stats = Layer(rank), shared(), torch.zeros(LOCAL, dtype=torch.int32)
    n = len(layer.arrivals)
    x, ids, weights, handle, _ = buffer.dispatch(
        layer.x,
        layer.ids,
        layer.weights,
        stats,
        EXPERTS,
        expert_alignment=8,
        do_cpu_sync=do_cpu_sync,
    )
    assert len(x) == handle.num_recv_tokens == (n if do_cpu_sync else RANKS * MOST)
    same(x[:n], layer.all_x[layer.arrivals])
    same(ids[:n], layer.local_ids)
    counts = [aligned(count, 8) for count in layer.counts]
    assert stats.tolist() == layer.counts and handle.topk_idx is not layer.ids
    assert handle.num_recv_tokens_per_expert_list == (counts if do_cpu_sync else [])
    assert (
        handle.psum_num_recv_tokens_per_expert.tolist() == torch.tensor(counts).cumsum(0).tolist()
    )
    sources = layer.source[layer.arrivals]
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [(sources % 2 == 0).sum(), n]
    same(handle.recv_src_metadata[:n, 0], (sources * MOST + layer.index[layer.arrivals]).int())
    y, back, _ = buffer.combine(layer.answer_tokens(x, ids, weights), handle, weights + 1)
    same(y, layer.result())
    same(back, (layer.weights + 1) * (layer.ids >= 0))
    again, same_ids, no_weights, same_handle, _ = buffer.dispatch(-layer.x, handle=handle)
    assert same_handle is handle and no_weights is None
    same(again[:n], -x[:n])
    same(same_ids, ids)


@on_ranks({"do_cpu_sync": True}, {"do_cpu_sync": False})
def test_the_expanded_layout(rank, do_cpu_sync):
    layer, buffer = Layer(rank, real=True), shared()
    rows, scales = to_fp8(layer.all_x)
    packed = layer.own(rows.view(torch.uint8)), layer.own(scales)
    options = {"do_expand": True, "do_zero_padding": True, "use_tma_aligned_col_major_sf": True}
    (x, sf), ids, weights, handle, _ = buffer.dispatch(
        packed, layer.ids, layer.weights, None, EXPERTS, MOST, 7, do_cpu_sync=do_cpu_sync, **options
    )
    counts = [aligned(count, 7) for count in layer.counts]
    assert len(x) == (sum(counts) if do_cpu_sync else aligned(RANKS * MOST * TOPK + 6 * LOCAL, 7))
    assert ids is None and sf.stride() == (1, aligned(len(x), 4))
    places = torch.full((len(layer.all_x), TOPK), -1)
    for expert, (tokens, slots) in enumerate(layer.by_expert):
        first = sum(counts[:expert])
        end = first + len(tokens)
        assert handle.psum_num_recv_tokens_per_expert[expert] == end
        for got, want in (
            (x, rows.view(torch.uint8)[tokens]),
            (sf, scales[tokens]),
            (weights, layer.all_weights[tokens, slots]),
        ):
            same(got[first:end], want)
            assert not got[end : first + counts[expert]].any()
        places[tokens, slots] = torch.arange(first, end)
    metadata = handle.recv_src_metadata[: len(layer.arrivals)]
    same(metadata[:, 2:], places[layer.arrivals].int())
    same(metadata[:, 0], (layer.source * MOST + layer.index)[layer.arrivals].int())


def summed(rows, groups):
    """Each group's slots are added in order, rounded, and left at the last of them."""
    out = torch.zeros_like(rows)
    for last in range(TOPK):
        total = torch.zeros_like(rows[:, 0], dtype=torch.float32)
        for slot in range(last + 1):
            total += rows[:, slot] * (groups[:, slot] == groups[:, last])[:, None]
        is_last = (groups[:, last + 1 :] != groups[:, last, None]).all(1)
        out[:, last] = total * is_last[:, None]
    return out


@on_ranks({}, {"allow_hybrid_mode": False}, {"allow_multiple_reduction": False})
def test_sums_are_rounded_where_deepep_rounds_them(rank, **options):
    layer, buffer = Layer(rank, real=True), deep_ep.ElasticBuffer(dist.group.WORLD, **options)
    x, _, weights, handle, _ = buffer.dispatch(
        layer.x, layer.ids, layer.weights, None, EXPERTS, MOST, do_expand=True
    )
    y, _, _ = buffer.combine(answer_rows(layer, x, weights, handle), handle, bias=layer.x)
    rows = (layer.x[:, None] * (layer.gains() * layer.weights)[..., None]).bfloat16()
    if options.get("allow_multiple_reduction", True):
        rows = summed(rows, layer.ids // LOCAL)
    if not options:
        rows = summed(rows, layer.ids // (2 * LOCAL))
    assert torch.equal(y, sum(rows.unbind(1), layer.x.float()).bfloat16())
    assert buffer.get_physical_domain_size() == (2, 2)
    assert buffer.get_logical_domain_size() == ((2, 2) if buffer.allow_hybrid_mode else (1, 4))
    buffer.destroy()


@on_ranks()
def test_a_given_shape_is_announced_whatever_the_bytes(rank):
    with pytest.raises(ferry.Error, match="limit of 16 MiB"):
        deep_ep.ElasticBuffer(dist.group.WORLD, 1 << 20, num_max_tokens_per_rank=1, hidden=1 << 22)


@on_ranks()
def test_a_hint_covers_the_window_and_the_sms_are_even(rank):
    hint = deep_ep.ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, MOST, 256, num_topk=TOPK)
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, hint, prefer_overlap_with_compute=False)
    assert hint % (2 << 20) == 0 and buffer.core.stats().window_bytes <= hint == buffer.num_bytes
    sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    assert sms >= 4 and sms % 2 == 0
    assert buffer.get_theoretical_num_qps(sms) <= buffer.num_allocated_qps
    buffer.barrier(with_cpu_sync=True)


def step(buffer, layer, expand):
    x, ids, weights, handle, event = buffer.dispatch(
        layer.x,
        layer.ids,
        layer.weights,
        num_experts=EXPERTS,
        expert_alignment=128,
        do_expand=expand,
        do_cpu_sync=False,
        previous_event=buffer.capture(),
        async_with_compute_stream=True,
        allocate_on_comm_stream=True,
    )
    event.current_stream_wait()
    answers = (
        answer_rows(layer, x, weights, handle) if expand else layer.answer_tokens(x, ids, weights)
    )
    return buffer.combine(answers, handle)[0]


@needs_gpu
@on_ranks()
def test_decode_replays_in_a_graph(rank):
    layer, buffer, graph = Layer(rank), shared(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [step(buffer, layer, expand) for expand in (False, True)]
    for seed in 1, 2:
        new = Layer(rank, seed)
        layer.x.copy_(new.x), layer.ids.copy_(new.ids), layer.weights.copy_(new.weights)
        graph.replay()
        for y in results:
            same(y, new.result())


@on_ranks()
def test_a_wrong_argument_is_named_and_the_buffer_stays_usable(rank):
    layer, buffer = Layer(rank, tokens=(9, 9, 9, 9)), shared()
    good = {
        "x": layer.x,
        "topk_idx": layer.ids,
        "topk_weights": layer.weights,
        "num_experts": EXPERTS,
    }
    x, ids, weights, handle, _ = check_refusals(buffer.dispatch, good)
    answers = {"x": layer.answer_tokens(x, ids, weights), "handle": handle, "topk_weights": weights}
    same(check_refusals(buffer.combine, answers)[0], layer.result())
    for words, change in {
        "num_experts is None": {"num_experts": None},
        "num_max_tokens_per_rank is 8": {"num_max_tokens_per_rank": 8},
        "expert_alignment is 0": {"expert_alignment": 0},
        "topk_idx .* with a handle": {"handle": handle},
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            buffer.dispatch(**good | change)
    assert deep_ep.get_physical_domain_size(dist.group.WORLD) == (2, 2)
    for absent in (
        buffer.engram_write,
        buffer.pp_send,
        buffer.all_gather,
        type(buffer).get_agrs_buffer_size_hint,
    ):
        with pytest.raises(NotImplementedError, match="ferry has no ElasticBuffer"):
            absent()
