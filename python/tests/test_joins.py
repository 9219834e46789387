"""Ranks that come and go, through `import ferry` and through nixl_ep."""

import errno
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferry
import nixl_ep
from layer import EXPERTS, LOCAL, MOST, Layer, same
from ranks import RANKS, on_ranks, shared_store

SECRET = "known to these tests only"


def layer_check(group, absent=()):
    layer = Layer(group.rank)
    lost = torch.full((len(layer.x),), -1, dtype=torch.int32)
    with torch.no_grad():
        got = ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS, max_tokens=MOST)
        y = ferry.combine(torch.ones_like(got.x), got, out_lost=lost)
    lacks = torch.isin(layer.ids // LOCAL, torch.tensor(absent, dtype=torch.int64))
    assert lost.tolist() == (lacks << torch.arange(lacks.shape[1])).sum(1).tolist()
    assert y[:, 0].tolist() == ((layer.ids >= 0) & ~lacks).sum(1).tolist()
    assert group.masked().nonzero().flatten().tolist() == list(absent)


@on_ranks()
def test_a_group_grows_loses_a_rank_and_takes_another(rank):
    store, founders = shared_store(), dist.new_group([0, 1, 2])
    if rank < 3:
        group = ferry.Group(founders, masks=True, capacity=RANKS, secret=SECRET, max_tokens=MOST)
        layer_check(group, [3])
    for place in 3, 0:
        if rank == place:
            group = ferry.Group.join(store, rank, SECRET)
        else:
            group.admit(store, [place])
            group.clear_masks()
        assert (group.ranks, group.max_tokens, group.node_of) == (RANKS, MOST, [0, 0, 1, 1])
        layer_check(group)
        if place == 3:
            layer_check(group, [0]) if rank else group.destroy()
    assert group.stats().lost_calls == 0
    group.destroy()


@on_ranks()
def test_a_join_that_cannot_be_says_why_and_leaves_the_group_usable(rank):
    store, founders = shared_store(), dist.new_group([0, 1, 2])
    if rank == 3:
        with pytest.raises(ferry.Error, match="secret") as raised:
            ferry.Group.join(store, rank, SECRET + "?")
        assert raised.value.errno == errno.EACCES
        with pytest.raises(TypeError, match="store is dict"):
            ferry.Group.join({}, rank, SECRET)
    else:
        with ferry.Group(founders, masks=True, capacity=RANKS, secret=SECRET) as group:
            with pytest.raises(ferry.Error, match="rank 3 did not connect in time"):
                group.admit(store, [3], wait_ms=200)
            with pytest.raises(OSError, match="the store is down"):
                group.admit(mock.Mock(set=mock.Mock(side_effect=OSError("the store is down"))), [3])
            layer_check(group, [3])
    dist.barrier()


def decode_check(buffer, width, absent=()):
    layer = Layer(buffer.rank)
    ids = torch.where(layer.ids < width * LOCAL, layer.ids, -1)
    rows, _, handle, _, hook = buffer.dispatch(
        layer.x, ids, MOST, width * LOCAL, use_fp8=False, return_recv_hook=True
    )
    hook()
    assert rows.shape[:2] == (LOCAL, width * MOST)
    weights = torch.eye(ids.shape[1])[0].repeat(len(ids), 1)
    y, _, _ = buffer.combine(rows, ids, weights, handle)
    owners = ids[:, :1] // LOCAL
    answers = (owners >= 0) & ~torch.isin(owners, torch.tensor(absent, dtype=torch.int64))
    same(y + 0, torch.where(answers, layer.x, 0) + 0)


def buffer_of(rank, store, width):
    buffer = nixl_ep.Buffer(rank=rank, tcp_store_group=store)
    hint = buffer.get_rdma_size_hint(MOST, Layer(rank).x.shape[1], RANKS, EXPERTS)
    buffer.update_memory_buffers(RANKS, LOCAL, hint)
    with pytest.raises(RuntimeError, match="call connect_ranks first"):
        buffer.barrier()
    buffer.connect_ranks(range(width))
    return buffer


@on_ranks()
def test_nixl_ep_scales_up_beside_its_calls_and_down_again(rank):
    first, second = shared_store(), shared_store()
    if rank < 2:
        buffer = buffer_of(rank, first, 2)
        buffer.set_tcp_store_group(second)
        staging = threading.Thread(target=buffer.connect_ranks, args=([2, 3], False))
        staging.start()
        for _ in range(5):
            decode_check(buffer, 2)
        staging.join()
        decode_check(buffer, RANKS, [2, 3])
        for new in 2, 3:
            buffer.update_mask_buffer(new, False)
    else:
        buffer = buffer_of(rank, second, RANKS)
    dist.barrier()
    decode_check(buffer, RANKS)
    buffer.disconnect_ranks([3])
    if rank < 3:
        with pytest.raises(ValueError, match="has not connected it"):
            buffer.update_mask_buffer(3, False)
        buffer.clean_mask_buffer()
        decode_check(buffer, 3)
    buffer.destroy()
