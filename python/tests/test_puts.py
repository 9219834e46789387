"""Puts from the host, and combines that follow a GEMM's signals."""

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import answer_experts
from late_answers import THRESHOLD, late, signal_words
from layer import EXPERTS, LOCAL, MOST, Layer, same
from ranks import ON_GPU, RANKS, needs_gpu, on_ranks


def weights_of(rank, expert):
    generator = torch.Generator(torch.get_default_device()).manual_seed(rank * 100 + expert)
    return torch.randn(301, 1021, generator=generator).bfloat16()


def meet(group):
    if ON_GPU:
        torch.cuda.synchronize()
    group.check()
    dist.barrier()


@on_ranks()
def test_experts_weights_move_to_any_rank(rank):
    with ferry.Group(signals=2) as group:
        weights, spare = (group.empty(RANKS + 1, 301, 1021).zero_() for _ in range(2))
        meet(group)
        for to in range(RANKS):
            weights[0] = weights_of(rank, to)
            group.put(to, spare[rank], weights[0], signal=1 if to % 2 else None)
            group.signal(to, 1)
        for source in range(RANKS):
            group.wait(source, 1, count=1 + rank % 2)
            same(spare[source], weights_of(source, rank))
        assert not spare[RANKS].any()
        meet(group)
        group.free(spare)


@needs_gpu
@on_ranks()
def test_a_graph_holds_a_put_and_its_wait(rank):
    with ferry.Group(signals=2) as group:
        both, graph, other = (
            group.empty(2, 999, dtype=torch.int32),
            torch.cuda.CUDAGraph(),
            rank ^ 3,
        )
        with torch.cuda.graph(graph):
            group.put(other, both[1], both[0], 0)
            group.wait(other, 0)
            got = both[1].clone()
            group.signal(other, 1)
            group.wait(other, 1)
        for turn in range(5):
            both[0] = rank + 10 * turn
            graph.replay()
            assert (got == other + 10 * turn).all()
        meet(group)


@on_ranks()
def test_a_bad_put_is_named(rank):
    with ferry.Group(signals=1) as group:
        array = group.empty(4, 8)
        for arguments, kind, words in [
            ((0, array[0], array[1, :4]), ValueError, r"source has shape \[4\]: expected \[8\]"),
            ((0, array[:, 0], array[:, 1]), ValueError, "to has strides"),
            ((0, array[0], array[1].float()), TypeError, "source has dtype"),
            ((0, None, array), TypeError, "to is NoneType"),
            ((0, array, array.clone()), ferry.Error, "source .* not within one registered array"),
            ((RANKS, array[0], array[1]), ferry.Error, "rank is 4, but the group has 4"),
            ((0, array[0], array[1], 1), ferry.Error, "signal is 1, but the group has 1"),
            ((0, array[0], array[1], -1), ValueError, "signal is -1"),
        ]:
            with pytest.raises(kind, match=words):
                group.put(*arguments)
        group.wait(rank, 0, count=0)
        meet(group)
    with pytest.raises(ferry.Error, match="destroyed"):
        group.signal(0, 0)


@on_ranks({"block_m": None, "hook": True}, {"block_m": 64, "hook": True}, {"block_m": 128})
def test_a_combine_reads_rows_as_their_signals_come(rank, block_m, hook=False):
    layer = Layer(rank, tokens=(MOST,) * RANKS)
    layer.all_ids[:, 0] = torch.where(layer.all_ids[:, 1:].eq(1).any(1), -1, 1)
    layer.ids = layer.own(layer.all_ids)
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)
    rows, counts, handle, *_ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    words = signal_words(LOCAL, RANKS * MOST, block_m)
    form = {"src_signals": words, "src_signal_expect_value": THRESHOLD}
    if block_m:
        form = {"comp_signal": words, "block_m": block_m, "threshold": THRESHOLD, "num_sms": 3}
        form["packed_recv_count"] = counts
    sums = layer.ids, layer.weights, handle
    with late(answer_experts(layer, rows), counts, words, block_m) as x:
        y, _, finish = buffer.low_latency_combine(
            x, *sums, return_recv_hook=hook, overlap=True, **form
        )
        finish and finish()
    same(y, layer.result())

    for changes, text in [
        ({"comp_signal": None, "src_signals": None}, "needs either"),
        ({name: words[:3] for name in form if "signal" in name and form[name] is words}, "3 words"),
        ({"threshold": 0, "src_signal_expect_value": 0}, "is 0"),
    ]:
        with pytest.raises(ValueError, match=text):
            buffer.low_latency_combine(x, *sums, overlap=True, **form | changes)
    buffer.destroy()
