"""What ranks must agree on is checked. What DeepEP leaves to each rank is each rank's own."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import answer_experts, decode, normal_dispatch
from layer import EXPERTS, MOST, Layer, same
from ranks import on_ranks


@on_ranks({"differs": "weighted"}, {"differs": "dtype"}, {"differs": "hidden"})
def test_ranks_that_disagree_get_an_error_that_names_the_difference(rank, differs):
    layer, odd = Layer(rank), rank == 1
    words = {
        "weighted": "FERRY_WEIGHTED on rank 1, but not on rank",
        "dtype": "dtype is b?f16 on rank ., but b?f16 on rank",
        "hidden": "hidden, in bytes, is (256|512) on rank",
    }
    x = layer.x.half() if differs == "dtype" and odd else layer.x
    x = x[:, :128] if differs == "hidden" and odd else x
    with ferry.Group() as group:
        with pytest.raises(ferry.Error, match=words[differs]):
            got = ferry.dispatch(group, x, layer.ids, layer.weights, experts=EXPERTS)
            ferry.combine(got.x, got, weighted=odd).sum().item()
            group.check()
        dist.barrier()


@on_ranks(traps=True)
def test_handles_of_two_buffers_are_not_taken_for_one(rank):
    layer = Layer(rank)
    old, new = (deep_ep.Buffer(dist.group.WORLD) for _ in range(2))
    both = [
        b.low_latency_dispatch(layer.x, layer.ids, MOST, EXPERTS, use_fp8=False) for b in (old, new)
    ]
    rows, _, handle, *_ = both[0]
    y = new.low_latency_combine(answer_experts(layer, rows), layer.ids, layer.weights, handle)[0]
    same(y, layer.result())
    dist.barrier()
    rows, _, handle, *_ = both[rank % 2]
    with pytest.raises(RuntimeError):
        new.low_latency_combine(rows, layer.ids, layer.weights, handle)[0].sum().item()
    with pytest.raises(ferry.Error, match="routes from different calls or groups"):
        new.core.check()
    dist.barrier()


@on_ranks()
def test_one_rank_alone_may_do_without_the_hosts_wait(rank):
    layer, odd, count = Layer(rank), rank == 1, len(Layer(rank).arrivals)
    buffer = deep_ep.Buffer(dist.group.WORLD)
    x, ids, weights, _, handle, _ = normal_dispatch(buffer, layer, num_worst_tokens=99 * odd)
    same(buffer.combine(layer.answer_tokens(x, ids, weights), handle)[0], layer.result())
    x = normal_dispatch(buffer, layer, with_ids=False, num_worst_tokens=99 * odd)[0]
    same(x[:count], layer.all_x[layer.arrivals])
    buffer.destroy()

    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MOST)
    x, ids, weights, handle, _ = buffer.dispatch(
        layer.x, layer.ids, layer.weights, num_experts=EXPERTS, do_cpu_sync=not odd
    )
    same(buffer.combine(layer.answer_tokens(x, ids, weights), handle)[0], layer.result())
    got = ferry.dispatch(
        buffer.core, layer.x, layer.ids, layer.weights, experts=EXPERTS, rows=200 if odd else None
    )
    y = ferry.combine(got.x * layer.gain(got.ids)[:, None], got, weighted=True)
    same(y, layer.result())
    buffer.destroy()


@on_ranks()
def test_a_rank_that_cannot_allocate_for_its_counts_leaves_nobody_waiting(rank):
    layer = Layer(rank)
    with ferry.Group(timeout_ms=600_000) as group:
        no_memory = mock.patch("ferry._operators._arrivals", side_effect=MemoryError)
        with pytest.raises(MemoryError if rank == 2 else ferry.Error):
            with no_memory if rank == 2 else mock.patch.dict(os.environ):
                ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS).x.sum().item()
            group.check()
        dist.barrier()


@on_ranks()
def test_in_low_latency_mode_each_rank_has_its_own_topk(rank):
    buffer, layer, widths = deep_ep.Buffer(dist.group.WORLD), Layer(rank), (3, 2, 1, 11)
    own = min(widths[rank], 3)
    layer.ids[:, own:] = -1
    want = layer.result()
    layer.ids = torch.nn.functional.pad(layer.ids[:, :own], (0, widths[rank] - own), value=-1)
    layer.weights = torch.nn.functional.pad(layer.weights[:, :own], (0, widths[rank] - own))
    layer.ids, layer.weights = layer.ids.contiguous(), layer.weights.contiguous()
    same(decode(buffer, layer)[1], want)
    buffer.destroy()


@on_ranks({"make": "Group"}, {"make": "Buffer"}, {"make": "ElasticBuffer"})
def test_one_ranks_bad_option_fails_create_on_all(rank, make):
    kind, name = {
        "Group": (ferry.Group, "sms"),
        "Buffer": (deep_ep.Buffer, "num_nvl_bytes"),
        "ElasticBuffer": (deep_ep.ElasticBuffer, "num_gpu_timeout_secs"),
    }[make]
    with pytest.raises(ValueError if rank == 2 else ferry.Error, match=f"{name} is -1"):
        kind(dist.group.WORLD, **{name: -1 if rank == 2 else 1})
    kind(dist.group.WORLD).destroy()
