"""A rank that fails: an exception, or with masks a group that goes on."""

import contextlib
import errno
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import decode, normal_dispatch, prefill
from layer import EXPERTS, LOCAL, Layer, same
from ranks import ON_GPU, RANKS, on_ranks

LOST = 2


def impatient_buffer(**options):
    with mock.patch.dict(os.environ, FERRY_TIMEOUT_MS="2000"):
        return deep_ep.Buffer(dist.group.WORLD, **options)


def masked(buffer):
    status = torch.empty(RANKS, dtype=torch.int32)
    buffer.low_latency_query_mask_buffer(status)
    return status.nonzero().flatten().tolist()


def check(step, buffer, rank, lost=-2):
    layer = Layer(rank)
    counts, y = step(buffer, layer)
    assert counts == [int((layer.source[tokens] != lost).sum()) for tokens, _ in layer.by_expert]
    layer.ids[layer.ids // LOCAL == lost] = -1
    same(y, layer.result())


def errors_logged(path):
    return [line for line in path.read_text().splitlines() if "FERRY ERROR" in line]


@contextlib.contextmanager
def log_kept():
    with tempfile.NamedTemporaryFile() as log:
        with mock.patch.dict(os.environ, FERRY_DEBUG_FILE=log.name):
            yield Path(log.name)


@on_ranks({"step": "replay"}, {"step": "gradient"}, traps=True)
def test_through_deep_ep_a_failure_stops_the_caller_after_its_line_in_the_log(rank, step):
    layer = Layer(rank, tokens=(9, 8, 7, 6))
    with log_kept() as log:
        buffer = impatient_buffer()
        x, _, _, _, handle, _ = normal_dispatch(buffer, layer)
        if step == "replay" and ON_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = buffer.combine(x, handle)[0]
            graph.replay()
            y.sum().item()
        dist.barrier()
        if rank != LOST:
            with pytest.raises(RuntimeError):
                if step == "replay" and ON_GPU:
                    graph.replay()
                else:
                    y = buffer.combine(x, handle)[0]
                y.sum().item()
            (line,) = errors_logged(log)
            assert f"ERROR rank {LOST} (host " in line and f"job rank {LOST}, process " in line
            with pytest.raises(ferry.Error, match=rf"^rank {LOST} \(host ") as raised:
                buffer.core.check()
            assert raised.value.errno == errno.ETIMEDOUT and buffer.core.stats().culprit == LOST
    dist.barrier()
    buffer.destroy()


@on_ranks()
def test_a_gradient_that_failed_is_never_finite_and_a_new_group_is_exact(rank):
    layer = Layer(rank, tokens=(9, 8, 7, 6))
    with ferry.Group(timeout_ms=2000) as group:
        got = ferry.dispatch(group, layer.x.requires_grad_(), layer.ids, experts=EXPERTS)
        dist.barrier()
        if rank != LOST:
            with pytest.raises(ferry.Error, match=rf"^rank {LOST} \(host "):
                got.x.sum().backward()
                assert layer.x.grad.isnan().all()
                group.check()
        dist.barrier()
    check(decode, buffer := impatient_buffer(), rank)
    buffer.destroy()


@on_ranks()
def test_a_culprit_in_a_subgroup_is_named_by_its_rank_in_the_job_too(rank):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    pids = [None] * RANKS
    dist.all_gather_object(pids, os.getpid())
    with ferry.Group(pairs[rank % 2]) as group:
        if group.rank == 1:
            group.abort()
        words = f"job rank {2 + rank % 2}, process {pids[2 + rank % 2]}, "
        with pytest.raises(ferry.Error, match=rf"^rank 1 \(host .*{words}(GPU 0 at|no GPU)"):
            group.barrier()
            torch.ones(1).item()
            group.check()
        dist.barrier()


@on_ranks({"step": decode}, {"step": prefill})
def test_a_silent_rank_is_masked_has_no_results_and_is_then_readmitted(rank, step):
    buffer = impatient_buffer(enable_shrink=True)
    check(step, buffer, rank)
    for _ in range(2 * (rank != LOST)):
        check(step, buffer, rank, LOST)
        assert masked(buffer) == [LOST]
    dist.barrier()
    if rank == LOST:
        with pytest.raises(ferry.Error, match="has been masked by") as raised:
            assert step(buffer, Layer(rank))[1].isnan().all()
            buffer.core.check()
        assert raised.value.errno == errno.ENOTCONN and masked(buffer) == [0, 1, 3]
    buffer.low_latency_clean_mask_buffer()
    dist.barrier()
    assert masked(buffer) == []
    check(step, buffer, rank)
    buffer.destroy()


@on_ranks()
def test_a_mask_is_set_and_lifted_by_hand(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD, enable_shrink=True)
    buffer.low_latency_update_mask_buffer(LOST, True)
    if rank != LOST:
        assert masked(buffer) == [LOST]
        check(decode, buffer, rank, LOST)
        assert buffer.core.stats().lapses == 0
    time.sleep(0.1 * rank)
    buffer.low_latency_update_mask_buffer(LOST, False)
    dist.barrier()
    assert masked(buffer) == []
    check(decode, buffer, rank)
    buffer.destroy()


@on_ranks()
def test_a_clear_waits_for_a_masked_rank_and_readmits_it(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD, enable_shrink=True)
    buffer.low_latency_update_mask_buffer(LOST, True)
    if rank != LOST:
        check(decode, buffer, rank, LOST)
    dist.barrier()
    buffer.core.clear_masks()
    assert not buffer.core.masked().any()
    check(decode, buffer, rank)
    buffer.destroy()


def clean_buffers(buffer):
    """As vLLM does it, before its ranks meet."""
    scratch = buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True)
    assert len(scratch.zero_()) == buffer.num_rdma_bytes
    with torch._C.DisableTorchFunctionSubclass():
        assert scratch.untyped_storage().nbytes() < 1024
    buffer.low_latency_clean_mask_buffer()


@on_ranks({"returns": True}, {"returns": False})
def test_vllms_recovery_parts_no_healthy_ranks_however_far_apart_they_are(rank, returns):
    buffer = impatient_buffer(num_rdma_bytes=64 << 20, enable_shrink=True)
    if rank != LOST:
        check(decode, buffer, rank, LOST)
    dist.barrier()
    time.sleep(3 * (rank == 1))
    if returns or rank != LOST:
        clean_buffers(buffer)
    dist.barrier()
    if not returns and rank != LOST:
        buffer.low_latency_update_mask_buffer(LOST, True)
    for _ in range(2 * (returns or rank != LOST)):
        check(decode, buffer, rank, -2 if returns else LOST)
        assert masked(buffer) == ([] if returns else [LOST])
    dist.barrier()
    buffer.destroy()


@on_ranks()
def test_the_masks_can_be_read_while_a_call_is_stuck(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD, enable_shrink=True)
    aside = torch.cuda.Stream() if ON_GPU else None
    with torch.cuda.stream(aside):
        masked(buffer)
    dist.barrier()
    stuck = threading.Thread(target=buffer.core.barrier)
    if not rank:
        stuck.start()
        time.sleep(0.2)
        with torch.cuda.stream(aside):
            assert masked(buffer) == []
    dist.barrier()
    stuck.join() if not rank else buffer.core.barrier()
    buffer.destroy()


@on_ranks()
def test_v2s_deadline_is_the_longer_of_the_timeouts_that_were_changed(rank):
    for cpu, gpu, seconds in (300, 100, 100), (900, 100, 900), (300, 5, 5), (7, 9, 9), (7, 100, 7):
        with (
            mock.patch.dict(os.environ, FERRY_TIMEOUT_MS=""),
            mock.patch("ferry.Group", side_effect=InterruptedError) as made,
            pytest.raises(InterruptedError),
        ):
            deep_ep.ElasticBuffer(
                dist.group.WORLD, num_cpu_timeout_secs=cpu, num_gpu_timeout_secs=gpu
            )
        assert made.call_args.kwargs["timeout_ms"] == 1000 * seconds
