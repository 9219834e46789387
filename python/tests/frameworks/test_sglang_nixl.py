"""SGLang's dispatcher for `--moe-a2a-backend nixl`."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

os.environ["SGLANG_NIXL_EP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = "16"

import torch
import torch.distributed as dist
from sglang.srt.layers.moe.token_dispatcher import nixl

from layer import EXPERTS, LOCAL
from ranks import RANKS, on_ranks, shared_store
from reference import HIDDEN, MOST, TOPK, Batch, any_device
from test_sglang import answers_to


@contextlib.contextmanager
def server(offset, store, reuses_graphs):
    """What a server would have around it. Ranks that join are a world of their own."""
    resources = SimpleNamespace(buffers={})
    moe = SimpleNamespace(elastic_ep_reuse_cuda_graph=reuses_graphs)
    around = {
        "ElasticEPStateManager": SimpleNamespace(
            instance=lambda: None, get_ep_join_rank_offset=lambda: offset
        ),
        "deep_gemm_wrapper": SimpleNamespace(ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_BLACKWELL=False),
        "get_exec": lambda: SimpleNamespace(moe=moe),
        "get_global_expert_distribution_recorder": mock.Mock(),
        "get_global_tcp_store": lambda: store,
        "get_is_extend_in_batch": lambda: False,
        "get_parallel": lambda: SimpleNamespace(max_ep_size=RANKS),
        "get_resources": lambda: resources,
        "is_device_stream_capturing": lambda _: False,
        "nixl_wired_barrier_via_store": lambda _: None,
    }
    with mock.patch.multiple(nixl, **around), any_device(), torch.inference_mode():
        yield


def step(dispatcher, rank, width, live, may_be_lost=False):
    """Its router knows of `width` ranks."""
    batch = Batch(rank, MOST - rank)
    batch.ids[batch.ids >= width * LOCAL] = -1
    got = dispatcher.dispatch(
        batch.x, SimpleNamespace(topk_weights=batch.weights, topk_ids=batch.ids)
    )
    y = dispatcher.combine((answers_to(got, rank), got.topk_ids, got.topk_weights))
    batch.ids[~torch.isin(batch.ids // LOCAL, torch.tensor(live))] = -1
    if y.any() or not may_be_lost:
        batch.check(y, fp8=True)


@on_ranks({"hooks": False, "reuses_graphs": False}, {"hooks": True, "reuses_graphs": True})
def test_a_server_scales_up_loses_a_rank_and_retires_it(rank, hooks, reuses_graphs):
    store, worlds = shared_store(), [dist.new_group([0, 1]), dist.new_group([2, 3])]
    shape = TOPK, True, EXPERTS, LOCAL, HIDDEN, torch.bfloat16, nixl.DeepEPMode.LOW_LATENCY
    with server(rank // 2 * 2, store, reuses_graphs):
        dispatcher = nixl.NixlEPDispatcher(worlds[rank // 2], *shape, True, hooks)
        if rank < 2:
            step(dispatcher, rank, 2, [0, 1])
            nixl.NixlEPBuffer.on_scale(2, RANKS)
        step(dispatcher, rank, RANKS, range(RANKS))
        buffer = nixl.NixlEPBuffer._state().buffer
        nixl.NixlEPBuffer._clear_marks(buffer, RANKS, None)
        step(dispatcher, rank, RANKS, range(RANKS))
        dist.barrier()
        if rank != 3:
            step(dispatcher, rank, RANKS, [0, 1, 2], may_be_lost=hooks)
            step(dispatcher, rank, RANKS, [0, 1, 2])
            assert buffer.core.masked().tolist() == [0, 0, 0, 1]
            nixl.NixlEPBuffer.on_retire([3])
            step(dispatcher, rank, 3, [0, 1, 2])
        buffer.destroy()
