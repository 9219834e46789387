"""vLLM's all-to-all managers and their prepare and finalize classes."""

import contextlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

# Its small Triton kernels then run on the CPU. It would put a placeholder in Triton's place.
os.environ |= {"TRITON_INTERPRET": "1", "EP_DISABLE_GIN": "1"}

import torch
import torch.distributed as dist
import triton
from vllm import triton_utils

from reference import (
    BATCHES,
    HIDDEN,
    MOST,
    TOPK,
    Batch,
    any_device,
    dequantised,
    gain,
    own_gains,
    quantised,
)

triton_utils.triton, triton_utils.tl = triton, triton.language

from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2

from layer import EXPERTS, LOCAL
from ranks import RANKS, on_ranks

PRECISIONS = {"fp8": False}, {"fp8": True}
LOW_LATENCY = {
    "max_num_tokens_per_dp_rank": MOST,
    "token_hidden_size": HIDDEN,
    "num_ep_ranks": RANKS,
    "num_global_experts": EXPERTS,
    "num_local_experts": LOCAL,
}


def quantised_if_asked(x, *_, quant_dtype, **__):
    return quantised(x) if quant_dtype else (x, None)


@contextlib.contextmanager
def manager_of(kind, tolerant=False):
    """With what an engine would have around it."""
    parallel = SimpleNamespace(enable_fault_tolerance=tolerant, all2all_timeout_seconds=None)
    group = SimpleNamespace(rank_in_group=0, world_size=RANKS)
    tokens = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(MOST))
    with contextlib.ExitStack() as stack:
        for owner, name, result in [
            (all2all, "get_current_vllm_config", SimpleNamespace(parallel_config=parallel)),
            (all2all, "has_deep_ep_v2", True),
            (parallel_state, "get_dp_group", group),
            (parallel_state, "get_tp_group", group),
            (deepep_v2, "is_forward_context_available", True),
            (deepep_v2, "get_forward_context", SimpleNamespace(dp_metadata=tokens)),
            (torch.accelerator, "synchronize", None),
        ]:
            stack.enter_context(mock.patch.object(owner, name, return_value=result))
        for owner in deepep_ht, deepep_v2:
            stack.enter_context(
                mock.patch.object(owner, "moe_kernel_quantize_input", quantised_if_asked)
            )
        stack.enter_context(any_device())
        stack.enter_context(torch.inference_mode())
        manager = kind(dist.group.WORLD)
        yield manager
        manager.destroy()


def layer_run(steps, rank, batch, fp8=False):
    quant = FusedMoEQuantConfig.make(
        *[torch.float8_e4m3fn] * fp8, block_shape=[128, 128] if fp8 else None
    )
    rows, scales, _, ids, weights = steps.prepare(
        batch.x, batch.weights, batch.ids, EXPERTS, None, False, quant
    )
    if rows.dim() == 3:
        factors, reducer = own_gains(rank)[:, None, None], reducers.TopKWeightAndReduceDelegate()
    else:
        factors = torch.where(ids // LOCAL == rank, weights * gain(ids), 0).sum(1, keepdim=True)
        reducer = reducers.TopKWeightAndReduceNoOP()
    y, answers = torch.empty_like(batch.x), (dequantised(rows, scales) * factors).bfloat16()
    ends = steps.finalize_async(y, answers, batch.weights, batch.ids, False, reducer)
    for end in ends if isinstance(ends, tuple) else [ends]:
        end()
    return y


def check_batches(steps, rank, fp8):
    for tokens in BATCHES:
        batch = Batch(rank, tokens[rank])
        batch.check(layer_run(steps, rank, batch, fp8), fp8)


@on_ranks(*PRECISIONS)
def test_high_throughput(rank, fp8):
    with manager_of(all2all.DeepEPHTAll2AllManager) as manager:
        steps = deepep_ht.DeepEPHTPrepareAndFinalize(
            manager.get_handle({}), RANKS, RANKS, rank * LOCAL
        )
        check_batches(steps, rank, fp8)


@on_ranks(*PRECISIONS, {"fp8": True, "ue8m0": True})
def test_low_latency(rank, fp8, ue8m0=False):
    with manager_of(all2all.DeepEPLLAll2AllManager) as manager:
        steps = deepep_ll.DeepEPLLPrepareAndFinalize(
            manager.get_handle(LOW_LATENCY), MOST, RANKS, fp8
        )
        steps.use_ue8m0_dispatch = ue8m0
        check_batches(steps, rank, fp8)


@on_ranks(*PRECISIONS)
def test_v2_in_each_layout_with_and_without_the_wait(rank, fp8):
    shape = {"num_max_tokens_per_rank": MOST, "hidden": HIDDEN, "num_topk": TOPK}
    with manager_of(all2all.DeepEPV2All2AllManager) as manager:
        buffer = manager.get_handle(shape | {"use_fp8_dispatch": fp8})
        for expand, wait in itertools.product((False, True), repeat=2):
            layout = {
                "do_expand": expand,
                "do_cpu_sync": wait,
                "expert_alignment": 128 if expand else 1,
            }
            sizes = RANKS, RANKS, rank * LOCAL, EXPERTS, TOPK
            check_batches(
                deepep_v2.DeepEPV2PrepareAndFinalize(buffer, *sizes, fp8, **layout), rank, fp8
            )


@on_ranks()
def test_fault_tolerance_goes_on_without_a_rank_and_takes_it_back(rank):
    with manager_of(all2all.DeepEPLLAll2AllManager, tolerant=True) as manager:
        steps = deepep_ll.DeepEPLLPrepareAndFinalize(manager.get_handle(LOW_LATENCY), MOST, RANKS)
        batch = Batch(rank, MOST)
        if rank != 3:
            manager.update_mask(3, True)
            y = layer_run(steps, rank, batch)
            batch.ids[batch.ids // LOCAL == 3] = -1
            batch.check(y)
            assert manager.query_active_mask().tolist() == [0, 0, 0, 1]
        dist.barrier()
        manager.clean_buffers()
        dist.barrier()
        check_batches(steps, rank, False)
        assert not manager.query_fault()
