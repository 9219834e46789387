"""HybridEP's buffer. frameworks/ has its callers."""

import functools

import pytest
import torch
import torch.distributed as dist

import deep_ep
from deep_ep.hybrid_ep_buffer import indices_to_map
from layer import EXPERTS, LOCAL, MOST, Layer, same, to_fp8
from ranks import RANKS, needs_gpu, on_ranks
from test_launches import Operators, no_kernels


@functools.cache
def shared():
    """Each rank announces its own first batch, as in Megatron."""
    return deep_ep.HybridEPBuffer(dist.group.WORLD, 256, MOST - dist.get_rank(), LOCAL)


def dense(layer, slots):
    wide = slots.new_zeros(len(slots), EXPERTS + 1).scatter(1, layer.ids % (EXPERTS + 1), slots)
    return wide[:, :EXPERTS]


def routing(layer, form):
    probs = dense(layer, layer.weights)
    if form == "ids":
        return {"topk_idx": layer.ids.short(), "probs": probs, "num_of_experts": EXPERTS}
    if form == "ids and weights":
        return {"topk_idx": layer.ids, "topk_weights": layer.weights, "num_of_experts": EXPERTS}
    if form == "bare map":
        return {"routing_map": probs > 0, "probs": probs + 5 * (probs == 0)}
    with torch.inference_mode(form == "map for inference"):
        made, made_probs = indices_to_map(layer.ids, layer.weights, len(layer.ids), EXPERTS)
    same(made, probs > 0)
    same(made_probs, probs)
    return {"routing_map": made, "probs": made_probs}


def placed(layer, values, align):
    """`values` has something for each slot of every rank."""
    parts = [values[tokens, slots] for tokens, slots in layer.by_expert]
    return torch.cat(
        [p for own in parts for p in (own, own.new_zeros(-len(own) % align, *own.shape[1:]))]
    )


def slots_rows(layer, rows):
    return rows[:, None].expand(-1, layer.ids.shape[1], -1)


FORMS = "ids", "ids and weights", "map", "map for inference", "bare map"


@on_ranks(*({"form": form, "rows": rows} for form in FORMS for rows in (None, 160)))
def test_rows_probs_and_their_way_back(rank, form, rows):
    layer, buffer = Layer(rank), shared()
    size = {"pad_multiple": 8, "num_permuted_tokens": rows}
    x, probs, scales, counts, handle = buffer.dispatch_with_permute(
        hidden=layer.x, non_blocking=bool(rows), **routing(layer, form), **size
    )
    want = placed(layer, slots_rows(layer, layer.all_x), 8)
    assert len(x) == (rows or len(want)) and scales is None and handle[-1].tolist() == [0]
    same(x[: len(want)], want)
    same(probs[: len(want)], placed(layer, layer.all_weights, 8))
    same(counts, torch.tensor([n + -n % 8 for n in layer.counts], device=None if rows else "cpu"))

    y, back = buffer.combine_with_unpermute(hidden=x, probs=probs + 1, handle=tuple(handle))
    same(y, (layer.x * (layer.ids >= 0).sum(1, keepdim=True) + 0).bfloat16())
    same(back, dense(layer, layer.weights + 1))

    codes, factors = to_fp8(layer.all_x)
    size["num_permuted_tokens"] = rows or counts.sum()
    x, probs, scales, *_ = buffer.dispatch_with_permute(
        hidden=layer.own(codes.view(torch.uint8)),
        scaling_factor=layer.own(factors),
        probs=back,
        handle=handle,
        **size,
    )
    same(x[: len(want)], placed(layer, slots_rows(layer, codes.view(torch.uint8)), 8))
    same(scales[: len(want)], placed(layer, slots_rows(layer, factors), 8))
    same(probs[: len(want)], placed(layer, layer.all_weights + 1, 8))


@on_ranks()
def test_what_does_not_fit_is_dropped_and_flagged(rank):
    layer, buffer, room = Layer(rank), shared(), (40, 160, 16, 0)
    x, probs, _, counts, handle = buffer.dispatch_with_permute(
        hidden=layer.x,
        pad_multiple=8,
        num_permuted_tokens=room[rank],
        non_blocking=True,
        **routing(layer, "ids"),
    )
    want = placed(layer, slots_rows(layer, layer.all_x), 8)[: room[rank]]
    same(x[: len(want)], want)
    assert counts.sum() == len(want) and handle[-1].tolist() == [rank != 1]
    kept = layer.own(layer.kept(room, 8))
    y, back = buffer.combine_with_unpermute(hidden=x, probs=probs, handle=handle)
    same(y, (layer.x * kept.sum(1, keepdim=True) + 0).bfloat16())
    same(back, dense(layer, layer.weights * kept))
    same(buffer.dispatch_with_permute(hidden=layer.x, handle=handle)[0][: len(want)], want)


@on_ranks()
def test_a_map_that_was_changed_is_read_anew(rank):
    layer = Layer(rank)
    given = routing(layer, "map")
    given["routing_map"][:, ::LOCAL] = True
    counts = shared().dispatch_with_permute(hidden=layer.x, **given)[3]
    assert counts.tolist() == [sum(layer.tokens), *layer.counts[1:]]


@on_ranks()
def test_no_operator_touches_a_row(rank):
    layer, buffer = Layer(rank), shared()
    given = routing(layer, "map")
    with Operators() as operators:
        x, _, _, _, handle = buffer.dispatch_with_permute(
            hidden=layer.x, num_permuted_tokens=160, non_blocking=True, **given
        )
    assert operators.seen == ["gt"]
    with no_kernels():
        buffer.combine_with_unpermute(hidden=x, handle=handle)
        buffer.dispatch_with_permute(hidden=layer.x, handle=handle)


@needs_gpu
@on_ranks({"form": "ids"}, {"form": "bare map"})
def test_a_graph_follows_new_tokens(rank, form):
    buffer, graph = shared(), torch.cuda.CUDAGraph()
    layers = [Layer(rank, seed, tokens=(MOST,) * RANKS) for seed in range(3)]
    given = routing(layers[0], form) | {"hidden": layers[0].x.clone()}
    with torch.cuda.graph(graph):
        x, probs, _, _, handle = buffer.dispatch_with_permute(
            num_permuted_tokens=400, non_blocking=True, **given
        )
        y, _ = buffer.combine_with_unpermute(hidden=(x * probs[:, None]).bfloat16(), handle=handle)
    for layer in layers:
        for name, value in (routing(layer, form) | {"hidden": layer.x}).items():
            if isinstance(value, torch.Tensor):
                given[name].copy_(value)
        graph.replay()
        same(y, (layer.x * (layer.weights * (layer.ids >= 0)).sum(1, keepdim=True) + 0).bfloat16())


@on_ranks()
def test_bad_input_is_named_and_the_buffer_goes_on(rank):
    layer, buffer = Layer(rank, tokens=(5,) * RANKS), shared()
    good = routing(layer, "ids") | {"hidden": layer.x}
    handle = buffer.dispatch_with_permute(**good)[4]
    for bad, words in [
        ({"num_of_experts": None}, "give routing_map, or topk_idx and num_of_experts"),
        ({"routing_map": good["probs"]}, "routing_map has dtype"),
        ({"probs": layer.weights}, "probs has shape"),
        ({"topk_idx": layer.ids[1:]}, "topk_idx has shape"),
        ({"num_of_experts_per_rank": 3}, "num_of_experts_per_rank is 3"),
        ({"non_blocking": True}, "needs num_permuted_tokens"),
        ({"num_permuted_tokens": 100, "pad_multiple": 8}, "a multiple of 8"),
        ({"handle": ()}, "handle is tuple"),
        ({"handle": handle, "num_permuted_tokens": 999}, "but the handle has"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            buffer.dispatch_with_permute(**good | bad)
    with pytest.raises(NotImplementedError, match="HybridEPBuffer.combine: use"):
        buffer.combine(layer.x, handle)
    if not layer.x.is_cuda:
        with pytest.raises(RuntimeError, match="more than 32 experts"):
            buffer.dispatch_with_permute(hidden=layer.x, routing_map=torch.ones(5, 64).bool())
    assert buffer.dispatch_with_permute(**good)[3].tolist() == layer.counts
