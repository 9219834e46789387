"""Tensors on registered arrays: their lives, and the calls that use them in place."""

import errno
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import answer_experts
from layer import EXPERTS, LOCAL, MOST, Layer, same, to_fp8
from ranks import ON_GPU, RANKS, needs_gpu, on_ranks

shared = functools.cache(ferry.Group)
ROWS = 200


def is_registered(tensor):
    return hasattr(tensor.untyped_storage(), "ferry_lease")


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, rights, *_ = line.split()
            first, end = (int(number, 16) for number in span.split("-"))
            if first <= address < end:
                return rights.startswith("rw")
    return False


@on_ranks()
def test_an_array_is_an_ordinary_tensor_until_it_is_freed(rank):
    group = shared()
    with torch.inference_mode():
        tensor, nothing = group.empty(3, 5, dtype=torch.int32), group.empty((0, 7))
    assert type(tensor) is torch.Tensor and tensor.device == group.device
    assert tensor.is_contiguous() and (nothing.shape, nothing.dtype) == ((0, 7), torch.bfloat16)
    tensor.fill_(rank)
    dist.barrier()
    same(tensor.clone(), torch.full((3, 5), rank, dtype=torch.int32))
    address = tensor.data_ptr()
    assert ON_GPU or is_mapped(address)
    group.free(tensor), group.free(nothing)
    assert tensor.numel() == 0 and not is_registered(tensor)
    assert ON_GPU or not is_mapped(address)
    with pytest.raises(ValueError, match="has been freed"):
        group.free(tensor)


@on_ranks()
def test_one_ranks_view_or_bad_argument_is_refused_on_its_whole_node(rank):
    with ferry.Group(timeout_ms=600_000) as group:
        odd = rank % 2
        with pytest.raises(ValueError if odd else ferry.Error, match="size is -1" if odd else None):
            group.empty(-1 if odd else 4)
        tensor = group.empty(2, 4).fill_(7)
        view = tensor[1].detach() if odd else None
        with pytest.raises(ValueError if odd else ferry.Error, match="a view" if odd else None):
            group.free(tensor)
        assert tensor.shape == (2, 4) and (tensor == 7).all() and (not odd or (view == 7).all())
        with pytest.raises(ValueError, match="not from this group"):
            shared().free(tensor)
        del view
        group.free(tensor)
        with pytest.raises(ferry.Error) as raised:
            group.empty(1 << 38)
        assert raised.value.errno == errno.ENOMEM


@on_ranks()
def test_a_tensor_keeps_its_memory_after_its_group(rank):
    group = ferry.Group()
    view, life = group.empty(1 << 20)[5:].detach(), weakref.ref(group._lives[0])
    group.empty(16)
    group.destroy()
    with pytest.raises(ferry.Error, match="has been destroyed"):
        group.empty(1)
    del group
    gc.collect()
    dist.barrier()
    assert (view.fill_(rank) == rank).all() and life()
    address = view.data_ptr()
    del view
    assert not life() and (ON_GPU or not is_mapped(address))


@on_ranks({"per": "expert"}, {"per": "rank"}, {"per": "expert", "fp8": True})
def test_a_dispatch_delivers_into_out_and_a_combine_reads_an_array(rank, **options):
    group, layer, fp8 = shared(), Layer(rank), "fp8" in options
    out = group.empty(ROWS, 256, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16)
    out_scales = group.empty(ROWS, 2, dtype=torch.float32) if fp8 else None
    answers = group.empty(ROWS, 256)
    out.view(torch.uint8).fill_(9)
    args, options = (group, layer.x, layer.ids, layer.weights), options | {"experts": EXPERTS}
    want = ferry.dispatch(*args, **options)
    got, n = ferry.dispatch(*args, out=out, out_scales=out_scales, **options), len(want.x)
    assert got.x is out and got.scales is out_scales and (out[n:].view(torch.uint8) == 9).all()
    same(out[:n], want.x)
    same(got.weights[:n], want.weights)
    if fp8:
        same(out_scales[:n], want.scales)
    answers[:n] = torch.randn(n, 256)
    y = ferry.combine(answers, got, weighted=True)
    same(y, ferry.combine(answers[:n].clone(), want, weighted=True))
    for tensor in filter(torch.is_tensor, (out, out_scales, answers)):
        group.free(tensor)


@on_ranks()
def test_an_out_that_cannot_serve_is_refused(rank):
    group, layer = shared(), Layer(rank)
    out = torch.zeros(ROWS, 256, dtype=torch.bfloat16)
    send = functools.partial(ferry.dispatch, group, ids=layer.ids, experts=EXPERTS, out=out)
    rows, scales = to_fp8(layer.x)
    for words, change in {
        "out has dtype": {"fp8": True},
        "out has shape": {"rows": ROWS + 1},
        "out has strides": {"out": out[::2]},
        "out is NoneType": {"out": None, "out_scales": scales},
        "there are no scales": {"out_scales": scales},
        "out_scales has shape": {"scales": scales, "out_scales": scales},
        "requires a gradient": {"weights": layer.weights.clone().requires_grad_()},
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            send(layer.x, **change)
    for fullgraph in False, True:
        torch.compiler.reset()
        # With a full graph, old releases of torch put their own words in place of any error's.
        is_hidden = fullgraph and torch.__version__ < "2.8"
        words = "Observed exception" if is_hidden else "out cannot be given under torch.compile"
        with pytest.raises(RuntimeError, match=words):
            torch.compile(lambda x: send(x).x, backend="eager", fullgraph=fullgraph)(layer.x)

    gain = torch.ones(1, requires_grad=True)
    loss = (send(layer.x).x * gain).sum()
    send(layer.x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def answered(buffer, layer, most=MOST):
    """Dispatches, and answers in the next area. Returns that, and its combine."""
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, most, EXPERTS, use_fp8=False
    )
    area = buffer.get_next_low_latency_combine_buffer(handle)
    assert area is buffer.get_next_low_latency_combine_buffer(handle)
    area.copy_(answer_experts(layer, rows))
    args = rows, layer.ids, layer.weights, handle
    return area, functools.partial(buffer.low_latency_combine, *args, zero_copy=True)


@on_ranks({"enable_shrink": False}, {"enable_shrink": True})
def test_zero_copy_takes_two_arrays_in_turn_and_more_only_for_more_rows(rank, **options):
    buffer, addresses = deep_ep.Buffer(dist.group.WORLD, **options), []
    for seed, most in enumerate((64, 64, MOST, 64, 128, MOST)):
        layer = Layer(rank, seed)
        area, combine = answered(buffer, layer, most)
        assert is_registered(area) and area.shape == (LOCAL, RANKS * most, 256)
        addresses.append(area.data_ptr())
        same(combine()[0], layer.result())
    assert [addresses.index(address) for address in addresses] == [0, 1, 0, 1, 4, 0]
    life = weakref.ref(buffer.core._lives[0])
    del area
    buffer.destroy()
    assert not life()


@on_ranks({"ending": "return_recv_hook"}, {"ending": "async_finish"})
def test_the_area_of_an_open_combine_is_not_handed_out(rank, ending):
    buffer, layers = deep_ep.Buffer(dist.group.WORLD), [Layer(rank, seed) for seed in range(3)]
    first, combine = answered(buffer, layers[0])
    y, event, hook = combine(**{ending: True})
    for layer in layers[1:]:
        area, combine = answered(buffer, layer)
        assert is_registered(area) and area.data_ptr() != first.data_ptr()
        same(combine()[0], layer.result())
    hook() if hook else event.current_stream_wait()
    same(y, layers[0].result())
    assert answered(buffer, layers[0])[0].data_ptr() == first.data_ptr()
    buffer.destroy()


@on_ranks()
def test_with_both_areas_open_the_next_is_other_memory(rank):
    buffer, layers = deep_ep.Buffer(dist.group.WORLD), [Layer(rank, seed) for seed in range(3)]
    calls = [
        buffer.low_latency_dispatch(layer.x, layer.ids, MOST, EXPERTS, use_fp8=False)
        for layer in layers
    ]
    sums, hooks = [], []
    for layer, (rows, _, handle, _, _) in zip(layers, calls, strict=True):
        area = buffer.get_next_low_latency_combine_buffer(handle)
        area.copy_(answer_experts(layer, rows))
        assert is_registered(area) == (len(hooks) < 2)
        if len(hooks) == 2:
            hooks.pop(0)()
        y, _, hook = buffer.low_latency_combine(
            rows, layer.ids, layer.weights, handle, zero_copy=True, return_recv_hook=True
        )
        sums.append(y), hooks.append(hook)
    hooks[0](), hooks[1]()
    for layer, y in zip(layers, sums, strict=True):
        same(y, layer.result())
    buffer.destroy()


@needs_gpu
@on_ranks({"warm": False}, {"warm": True})
def test_zero_copy_replays_in_a_graph_between_eager_calls(rank, warm):
    buffer, layer, graph = deep_ep.Buffer(dist.group.WORLD), Layer(rank), torch.cuda.CUDAGraph()
    if warm:
        answered(buffer, layer)[1]()
    with torch.cuda.graph(graph):
        y = answered(buffer, layer)[1]()[0]
    for seed in 1, 2, 3:
        new = Layer(rank, seed)
        layer.x.copy_(new.x), layer.ids.copy_(new.ids), layer.weights.copy_(new.weights)
        graph.replay(), graph.replay()
        same(y, new.result())
        same(answered(buffer, new)[1]()[0], new.result())
    buffer.destroy()
