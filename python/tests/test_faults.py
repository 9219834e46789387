"""A rank that fails: an exception, or with masks a group that goes on."""

import errno
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import answer_experts, normal_dispatch
from layer import EXPERTS, LOCAL, MOST, Layer, same
from ranks import RANKS, on_ranks

LOST = 2


def impatient_buffer(**options):
    with mock.patch.dict(os.environ, FERRY_TIMEOUT_MS="2000"):
        return deep_ep.Buffer(dist.group.WORLD, **options)


def masked(buffer):
    status = torch.empty(RANKS, dtype=torch.int32)
    buffer.low_latency_query_mask_buffer(status)
    return status.nonzero().flatten().tolist()


def decode(buffer, layer):
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    answers = answer_experts(layer, rows)
    return counts.tolist(), buffer.low_latency_combine(answers, layer.ids, layer.weights, handle)[0]


def prefill(buffer, layer):
    x, ids, weights, counts, handle, _ = normal_dispatch(buffer, layer)
    return counts, buffer.combine(layer.answer_tokens(x, ids, weights), handle)[0]


def check(step, buffer, rank, lost=-2):
    layer = Layer(rank)
    counts, y = step(buffer, layer)
    assert counts == [int((layer.source[tokens] != lost).sum()) for tokens, _ in layer.by_expert]
    layer.ids[layer.ids // LOCAL == lost] = -1
    same(y, layer.result())


@on_ranks()
def test_a_silent_rank_is_named_by_the_next_call_at_the_latest(rank):
    buffer = impatient_buffer()
    if rank != LOST:
        with pytest.raises(ferry.Error, match=rf"^rank {LOST} \(host ") as raised:
            decode(buffer, Layer(rank))
            decode(buffer, Layer(rank))
        assert raised.value.errno == errno.ETIMEDOUT and buffer.core.stats().culprit == LOST
    dist.barrier()
    buffer.destroy()
    check(decode, buffer := impatient_buffer(), rank)
    buffer.destroy()


@on_ranks({"step": decode}, {"step": prefill})
def test_a_silent_rank_is_masked_and_then_readmitted(rank, step):
    buffer = impatient_buffer(enable_shrink=True)
    check(step, buffer, rank)
    for _ in range(2 * (rank != LOST)):
        check(step, buffer, rank, LOST)
        assert masked(buffer) == [LOST]
    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    assert masked(buffer) == []
    check(step, buffer, rank)
    buffer.destroy()


@on_ranks()
def test_a_mask_is_set_and_lifted_by_hand(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD, enable_shrink=True)
    buffer.low_latency_update_mask_buffer(LOST, True)
    assert masked(buffer) == [LOST]
    if rank != LOST:
        check(decode, buffer, rank, LOST)
        assert buffer.core.stats().lapses == 0
    time.sleep(0.1 * rank)
    buffer.low_latency_update_mask_buffer(LOST, False)
    assert masked(buffer) == []
    check(decode, buffer, rank)
    buffer.destroy()
