"""The `ferry` package."""

import ctypes
import errno
import functools
import gc
import itertools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ferry
from ferry import _shape
from layer import EXPERTS, MOST, Layer, same, to_fp8
from ranks import needs_gpu, on_ranks

shared = functools.cache(ferry.Group)
SIZINGS = [{}, {"max_tokens": MOST}, {"rows": 200}]


def moe(layer, x, ids, weights, group=None, at_home=False, **options):
    got = ferry.dispatch(group or shared(), x, ids, weights, experts=EXPERTS, **options)
    if options.get("per") == "rank":
        return ferry.combine(layer.answer_tokens(got.x, got.ids, got.weights), got, at_home=at_home)
    return ferry.combine(got.x * layer.gain(got.ids)[:, None], got, weighted=True, at_home=at_home)


@on_ranks(*SIZINGS)
def test_rows_per_expert_are_aligned_and_in_order(rank, **sizing):
    layer = Layer(rank, real=True)
    got = ferry.dispatch(
        shared(), layer.x, layer.ids, layer.weights, experts=EXPERTS, align=8, **sizing
    )
    assert got.expert_rows.tolist() == layer.counts and got.scales is None
    starts = got.starts.tolist()
    assert len(got.x) == (sizing.get("rows", 512) if sizing else starts[-1])
    for expert, (tokens, slots) in enumerate(layer.by_expert):
        first, end = starts[expert], starts[expert] + len(tokens)
        assert first % 8 == 0 and 0 <= starts[expert + 1] - end < 8
        same(got.x[first:end], layer.all_x[tokens])
        same(got.weights[first:end], layer.all_weights[tokens, slots])
        assert (got.ids[first:end] == expert).all()
    assert (got.ids >= 0).sum() == sum(layer.counts) and not got.x[got.ids < 0].any()


@on_ranks()
def test_rows_per_rank_may_be_of_any_dtype_and_have_scales(rank):
    layer = Layer(rank, real=True)
    rows, scales = to_fp8(layer.all_x)
    own = layer.own(rows.view(torch.uint8)).view(rows.dtype), layer.own(scales).T.contiguous().T
    got = ferry.dispatch(
        shared(), own[0], layer.ids.int(), experts=EXPERTS, per="rank", scales=own[1]
    )
    made = ferry.dispatch(shared(), layer.x, layer.ids, experts=EXPERTS, per="rank", fp8=True)
    for each in got, made:
        same(each.x.view(torch.uint8), rows.view(torch.uint8)[layer.arrivals])
        same(each.scales, scales[layer.arrivals])
    same(got.ids, layer.local_ids.int())
    strided = ferry.dispatch(
        shared(), layer.x.float()[:, 3:10], layer.ids, experts=EXPERTS, per="rank"
    )
    same(strided.x, layer.all_x.float()[layer.arrivals, 3:10])


def check_gradients(layer, run):
    x, weights = layer.x.requires_grad_(), layer.weights.requires_grad_()
    y = run(x, layer.ids, weights)
    same(y.detach(), layer.result().detach())
    # One column, so that the gradients too are exact in BF16.
    y[:, 5].sum().backward()
    gains = layer.gains()
    assert torch.equal(weights.grad, gains * x[:, 5:6].float())
    assert torch.equal(x.grad[:, 5].float(), (gains * weights).sum(1))
    assert x.grad.count_nonzero() == x.grad[:, 5].count_nonzero()


@on_ranks(*SIZINGS, {"per": "rank"}, {"per": "rank", "rows": 99}, {"align": 4, "at_home": True})
def test_gradients_reach_rows_and_weights(rank, **options):
    layer = Layer(rank)
    check_gradients(layer, functools.partial(moe, layer, **options))


@on_ranks()
def test_weights_have_gradients_beside_fp8_rows(rank):
    layer = Layer(rank)
    got = ferry.dispatch(
        shared(), layer.x, layer.ids, layer.weights.requires_grad_(), experts=EXPERTS, fp8=True
    )
    (got.weights * layer.gain(got.ids)).sum().backward()
    assert torch.equal(layer.weights.grad, layer.gains().float())


@needs_gpu
@on_ranks()
def test_a_graph_replays_with_new_tokens(rank):
    layer, graph = Layer(rank), torch.cuda.CUDAGraph()
    inputs = layer.x, layer.ids, layer.weights
    shared()
    with torch.no_grad(), torch.cuda.graph(graph):
        y = moe(layer, *inputs, max_tokens=MOST)
    for seed in range(1, 4):
        layer = Layer(rank, seed)
        for old, new in zip(inputs, (layer.x, layer.ids, layer.weights), strict=True):
            old.copy_(new)
        graph.replay()
        same(y, layer.result())
        same(moe(layer, *inputs), y)


@needs_gpu
@on_ranks()
def test_calls_on_different_streams_keep_their_order(rank):
    layer, streams = Layer(rank), [torch.cuda.Stream(), torch.cuda.Stream()]
    shared()
    torch.cuda.synchronize()
    results = []
    for step in range(6):
        with torch.cuda.stream(streams[step % 2]):
            torch.cuda._sleep(2_000_000 * ((step + rank) % 2))
            results.append(moe(layer, layer.x, layer.ids, layer.weights, max_tokens=MOST))
    torch.cuda.synchronize()
    for y in results:
        same(y, layer.result())


@needs_gpu
@on_ranks()
def test_a_group_may_come_from_nccl(rank):
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    layer = Layer(rank)
    with ferry.Group(dist.new_group(backend="nccl")) as group:
        same(moe(layer, layer.x, layer.ids, layer.weights, group), layer.result())


@on_ranks()
def test_sums_at_home_are_the_same_on_any_nodes(rank):
    layer = Layer(rank, real=True)
    rows = layer.x[:, None] * layer.gains()[..., None]
    want = torch.zeros_like(layer.x, dtype=torch.float32)
    for slot in range(rows.shape[1]):
        want += rows[:, slot].float() * layer.weights[:, slot, None]
    for each in 1, 3, 4:
        with ferry.Group(ranks_per_node=each) as group:
            assert group.node_of == [r // each for r in range(4)]
            same(
                moe(layer, layer.x, layer.ids, layer.weights, group, at_home=True), want.bfloat16()
            )


@on_ranks()
def test_a_subgroup_of_cpu_ranks_has_its_own_numbers(rank):
    pairs = [dist.new_group([0, 3]), dist.new_group([1, 2])]
    with pytest.raises(TypeError, match="group that this rank is in"):
        ferry.Group(pairs[rank in (0, 3)])
    with torch.device("cpu"), ferry.Group(pairs[rank in (1, 2)], "cpu") as group:
        x = torch.full((1, 8), rank)
        got = ferry.dispatch(group, x, torch.tensor([[1 - group.rank]]), experts=2)
        assert got.x.tolist() == [[3 - rank] * 8] and group.stats().provider == "none"


@on_ranks()
def test_the_gil_is_free_while_a_call_waits(rank):
    layer, group = Layer(rank), shared()
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(0.001):
            ticks.append(None)

    ticker = threading.Thread(target=tick)
    dist.barrier()
    time.sleep(0 if rank else 1)
    ticker.start()
    ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS)
    done.set()
    ticker.join()
    assert rank == 0 or len(ticks) > 20


@on_ranks()
def test_another_thread_aborts_a_wait(rank):
    with ferry.Group(timeout_ms=600_000) as group:
        watchdog = threading.Timer(0.1, group.abort if group.rank == 1 else int)
        watchdog.start()
        with pytest.raises(ferry.Error, match=r"rank 1 \(host .* aborted") as raised:
            if group.rank != 3:
                group.barrier()
            while True:
                group.check()
                time.sleep(0.01)
        assert raised.value.errno == errno.ECANCELED and group.stats().culprit == 1
        dist.barrier()
    group.abort()


@on_ranks()
def test_two_threads_share_a_group(rank):
    layer, group, results = Layer(rank), shared(), []

    def work():
        with torch.device(group.device):
            for _ in range(20):
                got = ferry.dispatch(
                    group, layer.x, layer.ids, experts=EXPERTS, per="rank", rows=99
                )
                results.append(got.x[: len(layer.arrivals)])
                group.stats()

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 40
    for rows in results:
        same(rows, layer.all_x[layer.arrivals])


@on_ranks()
def test_failures_are_exceptions_with_the_librarys_words(rank):
    layer = Layer(rank)
    with pytest.raises(ferry.Error, match="no usable provider 'pigeon'") as caught:
        ferry.Group(provider="pigeon")
    assert caught.value.errno == errno.ENODEV
    with ferry.Group() as group:
        with pytest.raises(ferry.Error, match="experts is 20000: the limits"):
            ferry.dispatch(group, layer.x, layer.ids, experts=20000)
        with pytest.raises(ferry.Error, match="experts is 1[67] on rank"):
            ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS + (rank == 2))
        with pytest.raises(ferry.Error, match="on rank"):
            group.check()
    with pytest.raises(ferry.Error, match="destroyed"):
        group.barrier()


@on_ranks()
def test_a_wrong_argument_is_named_and_the_group_stays_usable(rank):
    layer = Layer(rank, tokens=(6, 6, 6, 6))
    good = {"x": layer.x, "ids": layer.ids, "weights": layer.weights, "experts": EXPERTS}
    for name, value, words in [
        ("x", layer.x.tolist(), "x is list"),
        ("x", layer.x[0], r"x has shape \[256\]"),
        ("x", layer.x[:, ::2], "x has strides"),
        ("x", layer.x.to("meta"), "x is on device meta"),
        ("x", layer.x.double().requires_grad_(), r"x requires a gradient, .*: pass x\.bfloat16"),
        ("ids", layer.ids.short(), "ids has dtype torch.int16"),
        ("ids", layer.ids[:5], r"ids has shape \[5, 3\]: expected \[6, any\]"),
        ("weights", layer.weights.double(), "weights has dtype"),
        ("scales", layer.weights.double(), "scales has dtype"),
        ("scales", layer.weights.clone().requires_grad_(), "scales require a gradient"),
        ("experts", 2**32 + 16, "experts is 4294967312"),
        ("experts", 16.0, "experts is 16.0"),
        ("per", "node", "per is 'node'"),
        ("rows", -1, "rows is -1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            ferry.dispatch(shared(), **good | {name: value})
    got = ferry.dispatch(shared(), **good)
    with pytest.raises(TypeError, match="x has dtype torch.float64"):
        ferry.combine(got.x.double(), got)
    with pytest.raises(ValueError, match="x has shape"):
        ferry.combine(got.x[1:], got)
    same(moe(layer, layer.x, layer.ids, layer.weights), layer.result())


@on_ranks()
def test_the_bounds_on_a_routes_parts_hold(rank):
    group, sizes = shared(), (ctypes.c_size_t(), ctypes.c_size_t())
    for tokens, topk, experts in itertools.product((0, 1, 33, 1025, 99999), (1, 9, 32), (1, 16384)):
        shape = _shape.Shape(tokens, 0, experts, topk, layout=tokens % 2)
        route = _shape.Routing(shape).kept(tokens, 0, 0)
        group.ask(ferry.lib.ferry_route_bytes, route, *sizes)
        send, recv = _shape.part_bytes(group, shape, tokens)
        assert sizes[0].value <= send and sizes[1].value <= recv


@on_ranks()
def test_a_forgotten_group_is_destroyed(rank):
    group = ferry.Group()
    assert group.stats().window_bytes <= ferry.window_bytes(4) <= 256 << 20
    finalizer = group._finalize
    del group
    gc.collect()
    assert not finalizer.alive
