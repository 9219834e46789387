"""What a trainer needs of `import ferry`: overlap, bounded memory, and its own kinds of input."""

import contextlib
import ctypes
import functools
import time
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import ferry
from ferry import _library
from layer import EXPERTS, MOST, Layer, same
from ranks import RANKS, needs_gpu, on_ranks

shared = functools.cache(ferry.Group)


def answers(layer, got):
    return got.x * layer.gain(got.ids)[:, None]


def check_gradients(layer, y, x, weights, kept):
    gains = layer.gains() * kept
    factor = (gains * weights).sum(1, keepdim=True).detach().float()
    same(y.detach(), (x.detach() * factor + 0).bfloat16())
    y[:, 5].sum().backward()
    assert torch.equal(x.grad[:, 5:6].float(), factor)
    assert torch.equal(weights.grad.float(), x[:, 5:6].float() * gains)


@on_ranks(
    {"compiled": False, "max_tokens": 0},
    *({"compiled": c, "max_tokens": MOST} for c in (False, True)),
)
def test_asynchronous_calls_and_their_gradients(rank, compiled, max_tokens):
    layers, group = [Layer(rank, seed, tokens=(MOST, 2, 7, 33)) for seed in range(2)], shared()

    def both(*inputs):
        sent = [
            ferry.dispatch_async(
                group, x, layer.ids, weights, experts=EXPERTS, max_tokens=max_tokens
            )
            for layer, (x, weights) in zip(layers, inputs, strict=True)
        ]
        sums = []
        for layer, pending in zip(layers, sent, strict=True):
            got = pending.wait()
            sums.append(ferry.combine_async(answers(layer, got), got, weighted=True))
        return [pending.wait() for pending in sums]

    inputs = [(layer.x.requires_grad_(), layer.weights.requires_grad_()) for layer in layers]
    ys = (torch.compile(both, backend="aot_eager", fullgraph=True) if compiled else both)(*inputs)
    sum(y[:, 5].sum() for y in ys).backward()
    for layer, y in zip(layers, ys, strict=True):
        same(y.detach(), layer.result().detach())
        assert torch.equal(layer.weights.grad, layer.x[:, 5:6].float() * layer.gains())


@contextlib.contextmanager
def held_streams():
    """Gives a function that stops a stream until the block ends."""
    word = torch.zeros(1, dtype=torch.int32, device="cpu").pin_memory()
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    wait.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32
    try:
        yield lambda stream: wait(stream.cuda_stream, word.data_ptr(), 1, 0)
    finally:
        word[0] = 1
        torch.cuda.synchronize()


@needs_gpu
@on_ranks({"asynchronous": False}, {"asynchronous": True})
def test_a_call_does_not_wait_for_work_after_the_last_call(rank, asynchronous):
    """That work ends only when the test lets it, so a call that waited for it would not end."""
    layer, (busy, free) = Layer(rank), (torch.cuda.Stream(), torch.cuda.Stream())
    with ferry.Group() as group, held_streams() as hold:
        args, options = (group, layer.x, layer.ids), {"experts": EXPERTS, "max_tokens": MOST}
        for stream in free, busy:
            with torch.cuda.stream(stream):
                ferry.dispatch(*args, **options)
                ferry.dispatch_async(*args, **options).wait()
        with torch.cuda.stream(busy):
            pending = (ferry.dispatch_async if asynchronous else ferry.dispatch)(*args, **options)
            hold(busy)
        with torch.cuda.stream(free):
            got = pending.wait() if asynchronous else ferry.dispatch(*args, **options)
            end = free.record_event()
        for _ in range(1000):
            end.query() or time.sleep(0.01)
        assert end.query() and not busy.query()
    assert got.expert_rows.tolist() == layer.counts


@needs_gpu
@on_ranks()
def test_graphs_take_asynchronous_calls_and_replays_keep_their_place(rank):
    layer, group, graph = Layer(rank), shared(), torch.cuda.CUDAGraph()

    def step():
        sent = group, layer.x, layer.ids, layer.weights
        got = ferry.dispatch_async(*sent, experts=EXPERTS, max_tokens=MOST).wait()
        return ferry.combine(answers(layer, got), got, weighted=True)

    step()
    with torch.cuda.graph(graph):
        y = step()
    for _ in range(3):
        layer.x.neg_()
        eager = step()
        graph.replay()
        with torch.cuda.stream(group.comm_stream):
            group.barrier()
        torch.cuda.synchronize()
        same(y, layer.result())
        same(eager, y)


@on_ranks({"align": 1}, {"align": 8})
def test_dropped_rows_add_nothing_to_a_sum_or_a_gradient(rank, align):
    layer, room = Layer(rank), (40, 160, 16, 0)
    x, weights = layer.x.requires_grad_(), layer.weights.requires_grad_()
    options = {"experts": EXPERTS, "align": align, "max_tokens": MOST, "drop": True}
    with pytest.raises(ValueError, match="drop needs both rows and max_tokens"):
        ferry.dispatch(shared(), x, layer.ids, **options)
    got = ferry.dispatch(shared(), x, layer.ids, weights, rows=room[rank], **options)
    needed = sum(n + -n % align for n in layer.counts)
    assert (got.rows_needed, got.starts[-1]) == (needed, min(needed, room[rank]))
    assert got.expert_rows.tolist() == [(got.ids == e).sum() for e in range(len(layer.counts))]
    y = ferry.combine(answers(layer, got), got, weighted=True)
    check_gradients(layer, y, x, weights, layer.own(layer.kept(room, align)))


@on_ranks()
def test_a_mesh_and_a_routers_own_ids_and_weights(rank):
    mesh = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("dp", "ep"))
    with pytest.raises(ValueError, match="DeviceMesh of 2 dimensions.*'ep'"):
        ferry.Group(mesh)
    layer = Layer(rank)
    x, weights = layer.x.requires_grad_(), layer.weights.bfloat16().requires_grad_()
    sliced = torch.cat([layer.ids, layer.ids], 1)[:, : layer.ids.shape[1]]
    with ferry.Group(mesh["ep"]) as group:
        got = ferry.dispatch(group, x, sliced, weights, experts=EXPERTS)
        check_gradients(
            layer, ferry.combine(answers(layer, got), got, weighted=True), x, weights, True
        )


@on_ranks()
def test_a_calls_sms_reach_the_library_forward_and_backward(rank):
    layer, group, seen = Layer(rank), shared(), []
    kinds = {"ferry_dispatch": _library.Dispatch, "ferry_combine": _library.Combine}

    def spy(function, args, *more, enqueue=group.enqueue):
        if kind := kinds.get(function.__name__):
            seen.append(kind.from_buffer_copy(args[1]).sms)
        return enqueue(function, args, *more)

    with mock.patch.object(group, "enqueue", spy):
        got = ferry.dispatch(group, layer.x.requires_grad_(), layer.ids, experts=EXPERTS, sms=3)
        ferry.combine(got.x, got)
        ferry.combine(got.x, got, sms=2).sum().backward()
    assert seen == [3, 3, 2, 2, 3]


class Sizes(TorchDispatchMode):
    """Notes the bytes of each new tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and not (operator.is_view or operator._schema.is_mutable):
            self.seen.append(out.nbytes)
        return out


@on_ranks()
def test_a_weighted_backward_makes_no_copy_of_the_rows(rank):
    layer = Layer(rank, hidden=2048, tokens=(MOST,) * RANKS)
    got = ferry.dispatch(shared(), layer.x, layer.ids, layer.weights, experts=EXPERTS)
    inputs = got.x.requires_grad_(), got.weights.requires_grad_()
    y = ferry.combine(got.x, got, weighted=True)
    with Sizes() as sizes:
        rows, weights = torch.autograd.grad(y, inputs, layer.x)
    assert max(sizes.seen) < got.x.nbytes / 4
    assert torch.equal(rows, got.x * got.weights[:, None])
    same(weights, got.x.float().square().sum(1))
