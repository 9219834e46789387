"""torch.compile, with Inductor. Each rank compiles for its own sizes, so these differ."""

import contextlib
import functools
import sys
from unittest import mock

import torch
import torch._inductor.config
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import deep_ep
import ferry
from buffers import answer_experts, prefill
from ferry._compiler import frame_hook
from ferry._library import lib
from layer import EXPERTS, LOCAL, MOST, Layer, same
from ranks import needs_gpu, on_ranks
from test_ferry import check_gradients, shared

BOUNDED = {"max_tokens": MOST}


def compiled(function, **options):
    torch.compiler.reset()
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    # Vector code for the CPU takes several times as long to build.
    torch._inductor.config.cpp.vec_isa_ok = False
    return torch.compile(function, **{"fullgraph": True} | options)


@contextlib.contextmanager
def calls_of_each_kind(count):
    enqueue, made = ferry.Group.enqueue, []

    def spy(group, function, *args):
        made.append(function)
        return enqueue(group, function, *args)

    with mock.patch.object(ferry.Group, "enqueue", spy):
        yield
    assert made.count(lib.ferry_dispatch) == made.count(lib.ferry_combine) == count


def moe(group, x, ids, weights, **sizing):
    got = ferry.dispatch(group, x, ids, weights, experts=EXPERTS, **sizing)
    gains = torch.where(got.ids < 0, 0, (group.rank * LOCAL + got.ids) % 3 + 1)
    return ferry.combine(got.x * gains[:, None], got, weighted=True)


def inputs_of(layer):
    return layer.x, layer.ids, layer.weights


@on_ranks({}, BOUNDED)
def test_a_layer_compiles_whole_for_any_tokens(rank, **sizing):
    run = compiled(functools.partial(moe, shared(), **sizing))
    for seed, tokens in enumerate([(9, 8, 7, 6), (20, 30, 10, MOST), (5, 5, 5, 5)]):
        check_gradients(Layer(rank, seed, tokens=tokens), run)


@on_ranks({"training": False}, {"training": True})
def test_two_towers_keep_their_order_whichever_is_larger(rank, training):
    group = shared()
    text, image = Layer(rank, 1, tokens=(8, 40, 8, 40)), Layer(rank, 2, tokens=(40, 8, 40, 8))
    eye = torch.eye(256).bfloat16()

    def tower(x, ids, weight):
        got = ferry.dispatch(group, x, ids, experts=EXPERTS, **BOUNDED)
        return ferry.combine(got.x @ weight, got)

    model = compiled(lambda a, b: (tower(*a, eye), tower(*b, 2 * eye)))
    with torch.set_grad_enabled(training):
        ys = model(*((each.x.requires_grad_(training), each.ids) for each in (text, image)))
    if training:
        (ys[0].sum() + 3 * ys[1].sum()).backward()
    for layer, y, gain, grad in zip((text, image), ys, (1, 2), (1, 6), strict=True):
        slots = (layer.ids >= 0).sum(1, keepdim=True).bfloat16()
        assert torch.equal(y, layer.x * slots * gain)
        assert not training or torch.equal(layer.x.grad, (slots * grad).expand_as(y))


@on_ranks({}, BOUNDED)
def test_a_rank_with_no_tokens_makes_its_calls(rank, **sizing):
    group = shared()
    run = compiled(lambda x, *rest: moe(group, x * 1, *rest, **sizing) + x - x)
    for seed, tokens in enumerate([(5, 0, 5, 0), (5, 5, 5, 5)]):
        check_gradients(Layer(rank, seed, tokens=tokens), run)


@on_ranks()
def test_a_rank_that_ignores_the_result_makes_its_calls(rank):
    group = shared()

    def model(x, ids, weights):
        y = moe(group, x, ids, weights, **BOUNDED)
        return x + 0 if rank == 1 else y

    model = compiled(model)
    for seed in range(2):
        layer = Layer(rank, seed, tokens=(5, 6, 7, 8))
        same(model(*inputs_of(layer)), layer.x if rank == 1 else layer.result())


@on_ranks({}, BOUNDED)
def test_a_checkpointed_layer_has_exact_gradients(rank, **sizing):
    layer = functools.partial(moe, shared(), **sizing)
    run = compiled(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False))
    with calls_of_each_kind(2):
        check_gradients(Layer(rank, tokens=(MOST, 3, 7, 33)), run)


@on_ranks()
def test_a_graph_may_break_between_a_dispatch_and_its_combine(rank):
    group = shared()

    def layer(x, ids, weights):
        got = ferry.dispatch(group, x, ids, weights, experts=EXPERTS, **BOUNDED)
        torch._dynamo.graph_break()
        gains = torch.where(got.ids < 0, 0, (rank * LOCAL + got.ids) % 3 + 1)
        return ferry.combine(got.x * gains[:, None], got, weighted=True)

    check_gradients(Layer(rank), compiled(layer, fullgraph=False))


@needs_gpu
@on_ranks()
def test_inductor_replays_a_layer_as_a_cuda_graph(rank):
    run = compiled(functools.partial(moe, shared(), **BOUNDED), mode="reduce-overhead")
    with torch.no_grad():
        for seed in range(4):
            layer = Layer(rank, seed, tokens=(9, 8, 7, 6))
            with calls_of_each_kind(int(seed < 2)):
                same(run(*inputs_of(layer)), layer.result())


@on_ranks({"budget": 0.5}, {"budget": 0.0})
def test_a_memory_budget_repeats_no_call(rank, budget):
    group, layer = shared(), Layer(rank, hidden=128, tokens=(100, 512, 100, 512))
    turns = [torch.eye(128).roll(by, 0).bfloat16().requires_grad_() for by in range(6)]
    x, ids = layer.x.requires_grad_(), layer.ids[:, :1].contiguous()

    def model(x):
        for before, inside in zip(turns[:3], turns[3:], strict=True):
            got = ferry.dispatch(group, x @ before, ids, experts=EXPERTS, rows=512)
            x = ferry.combine(got.x @ inside, got)
        return x

    def gradients(run):
        return torch.autograd.grad(run(x)[:, 5].sum(), [x, *turns])

    wanted = gradients(model)
    with torch._functorch.config.patch(activation_memory_budget=budget), calls_of_each_kind(6):
        for got, want in zip(gradients(compiled(model)), wanted, strict=True):
            assert torch.equal(got, want) and want.any()


def decode_with_hooks(buffer, layer):
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        layer.x * 1, layer.ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    hook()
    y, _, hook = buffer.low_latency_combine(
        answer_experts(layer, rows), layer.ids, layer.weights, handle, return_recv_hook=True
    )
    hook()
    return counts.tolist(), y + 0


def elastic(buffer, layer):
    x, ids, weights, handle, _ = buffer.dispatch(
        layer.x * 1, layer.ids, layer.weights, num_experts=EXPERTS, num_max_tokens_per_rank=MOST
    )
    y = buffer.combine(layer.answer_tokens(x, ids, weights), handle)[0]
    return handle.num_recv_tokens_per_expert_list, y + 0


@on_ranks({"step": prefill}, {"step": decode_with_hooks}, {"step": elastic})
def test_deep_ep_works_inside_a_compiled_function(rank, step):
    buffer = (deep_ep.ElasticBuffer if step is elastic else deep_ep.Buffer)(dist.group.WORLD)
    run = compiled(step, fullgraph=False)
    for seed in range(2):
        layer = Layer(rank, seed)
        counts, y = run(buffer, layer)
        assert counts == layer.counts
        same(y, layer.result())
    buffer.destroy()


def test_asking_for_the_compilers_hook_leaves_its_references_alone():
    before = sys.getrefcount(None)
    for _ in range(1000):
        frame_hook()
    assert abs(sys.getrefcount(None) - before) < 500
