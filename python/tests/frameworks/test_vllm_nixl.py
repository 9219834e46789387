"""vLLM's `nixl_ep` back end, in the order in which its elastic engine and its recovery call it."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.distributed.utils import StatelessProcessGroup
from vllm.model_executor.layers.fused_moe.prepare_finalize import nixl_ep

from layer import EXPERTS, LOCAL
from ranks import RANKS, on_ranks, shared_store
from reference import HIDDEN, MOST, Batch, any_device
from test_vllm import layer_run

SHAPE = {
    "max_num_tokens_per_dp_rank": MOST,
    "token_hidden_size": HIDDEN,
    "num_local_experts": LOCAL,
}
Manager = all2all.NixlEPAll2AllManager


@contextlib.contextmanager
def engine(size):
    parallel = SimpleNamespace(
        enable_elastic_ep=True,
        elastic_ep_max_dp_size=RANKS,
        data_parallel_size=size,
        all2all_timeout_seconds=None,
    )
    group = SimpleNamespace(rank_in_group=0, world_size=size)
    config = SimpleNamespace(parallel_config=parallel)
    with (
        mock.patch.object(all2all, "get_current_vllm_config", return_value=config),
        mock.patch.object(parallel_state, "get_dp_group", return_value=group),
        mock.patch.object(parallel_state, "get_tp_group", return_value=group),
        mock.patch.object(parallel_state, "in_the_same_node_as", return_value=[False]),
        mock.patch.object(torch.accelerator, "synchronize"),
        mock.patch.multiple(Manager, _buffer=None, _mask=None, _last_mask=None),
        any_device(),
        torch.inference_mode(),
    ):
        yield


def manager_of(rank, size, store):
    """Each size has a new manager and a new store. The buffer outlives them."""
    group = SimpleNamespace(rank=lambda: rank, size=lambda: size)
    return Manager(group, StatelessProcessGroup(rank=rank, world_size=size, store=store))


def step(steps, rank, live, fp8):
    batch = Batch(rank, MOST - rank)
    y = layer_run(steps, rank, batch, fp8)
    batch.ids[~torch.isin(batch.ids // LOCAL, torch.tensor(live))] = -1
    batch.check(y, fp8)


def steps_of(manager, fp8):
    return nixl_ep.NixlEPPrepareAndFinalize(manager.get_handle(SHAPE), MOST, RANKS, EXPERTS, fp8)


def scale_up(steps, rank, size, store, fp8):
    """The old ranks serve while they stage. The new one warms up alone, and then all commit."""
    manager = manager_of(rank, size, store)
    if rank < size - 1:
        staging = threading.Thread(target=manager.stage_ep_size)
        staging.start()
        for _ in range(3):
            step(steps, rank, range(size - 1), fp8)
        staging.join()
    else:
        steps = steps_of(manager, fp8)
        with manager.mask_remote_ranks():
            step(steps, rank, [rank], fp8)
    StatelessProcessGroup(rank=rank, world_size=size, store=store).barrier()
    manager.commit_ep_size()
    step(steps, rank, range(size), fp8)
    assert not manager.query_fault()
    return manager, steps


@on_ranks({"fp8": False}, {"fp8": True})
def test_a_server_scales_up_twice_and_recovers_from_a_loss(rank, fp8):
    stores, steps = {size: shared_store() for size in (2, 3, 4)}, None
    with engine(max(2, rank + 1)):
        if rank < 2:
            steps = steps_of(manager_of(rank, 2, stores[2]), fp8)
            step(steps, rank, [0, 1], fp8)
        for size in range(max(3, rank + 1), RANKS + 1):
            manager, steps = scale_up(steps, rank, size, stores[size], fp8)
        dist.barrier()
        if rank != 2:
            layer_run(steps, rank, Batch(rank, MOST), fp8)
            assert manager.query_fault() and manager.query_active_mask().tolist() == [0, 0, 1, 0]
            step(steps, rank, [0, 1, 3], fp8)
            manager.clean_buffers()
            manager.update_mask(2, True)
            manager.disconnect_failed_ranks([2])
            step(steps, rank, [0, 1, 3], fp8)
            assert not manager.query_fault()
        steps.buffer.destroy()
