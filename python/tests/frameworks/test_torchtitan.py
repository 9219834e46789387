"""torchtitan's DeepEP and HybridEP dispatchers."""

import contextlib
import functools
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torchtitan.distributed.deepep import deepep, hybridep
from torchtitan.models.common.moe import token_dispatcher
from torchtitan.models.common.moe.token_dispatcher import (
    DeepEPTokenDispatcher,
    HybridEPTokenDispatcher,
)

from layer import EXPERTS
from ranks import RANKS, on_ranks
from reference import HIDDEN, TOPK, Batch, answers, any_device

TOKENS = 24


@functools.cache
def mesh():
    """Its operators are registered for CUDA alone, but are plain Python."""
    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    for name in "dispatch", "combine", "dispatch_bwd", "combine_bwd":
        operator = getattr(hybridep, f"_{name}_impl")
        operator.register_kernel("cpu", operator._init_fn)
    return init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ep",))


@contextlib.contextmanager
def layer_of(rank, kind, **options):
    shape = {"num_max_tokens_per_rank": 32, "hidden_dim": HIDDEN}
    dispatcher = kind(kind.Config(num_experts=EXPERTS, top_k=TOPK, **shape, **options))

    def layer(x, weights, ids):
        rows, counts, state = dispatcher.dispatch(x, weights, ids, None)
        return dispatcher.combine(answers(rows, counts, rank), state, x)

    with mock.patch.object(token_dispatcher, "spmd_sparse_mesh", return_value=mesh()), any_device():
        dispatcher.init_buffer()
        yield layer


@on_ranks(
    {"kind": DeepEPTokenDispatcher},
    {"kind": HybridEPTokenDispatcher},
    {"kind": HybridEPTokenDispatcher, "pad_multiple": 32},
    {"kind": HybridEPTokenDispatcher, "pad_multiple": 32, "non_blocking_capacity_factor": 1.0},
)
def test_training_with_and_without_checkpoints(rank, kind, **options):
    hybridep.reset_hybridep_over_budget()
    with layer_of(rank, kind, **options) as layer:
        for run in layer, functools.partial(checkpoint, layer, use_reentrant=False):
            batch = Batch(rank, TOKENS, trains=True)
            batch.check_gradients(run(batch.x, batch.weights, batch.ids))
    assert not hybridep.check_hybridep_over_budget()


@on_ranks()
def test_hybridep_reports_dropped_tokens(rank):
    batch = Batch(rank, TOKENS, trains=True)
    with layer_of(rank, HybridEPTokenDispatcher, non_blocking_capacity_factor=0.1) as layer:
        assert layer(batch.x, batch.weights, batch.ids).isfinite().all()
    assert hybridep.check_hybridep_over_budget()


@on_ranks()
def test_deepeps_inference_with_static_shapes(rank):
    batch = Batch(rank, TOKENS)
    with (
        layer_of(rank, DeepEPTokenDispatcher, cuda_graph_compatible=True) as layer,
        torch.no_grad(),
    ):
        batch.check(layer(batch.x, batch.weights, batch.ids))
