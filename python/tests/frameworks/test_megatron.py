"""megatron-core's flex dispatcher, on each of its back ends that is DeepEP's."""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import fused_a2a
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
from megatron.core.transformer.transformer_config import TransformerConfig

from layer import EXPERTS, LOCAL
from ranks import RANKS, needs_gpu, on_ranks
from reference import HIDDEN, TOPK, Batch, answers, any_device

EVEN, UNEVEN = (64,) * RANKS, (24, 7, 1, 30)


@functools.cache
def groups():
    alone, everyone = dist.new_subgroups(1)[0], dist.group.WORLD
    return SimpleNamespace(ep=everyone, tp_ep=everyone, expt_tp=alone, tp=alone, cp=alone)


def dispatcher_for(rank, backend, **options):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        moe_flex_dispatcher_num_sms=8,
        expert_model_parallel_size=RANKS,
        add_bias_linear=False,
        bf16=True,
    )
    # The configuration's own checks would ask for Transformer Engine, whose experts are not used.
    vars(config).update(options)
    fused_a2a.reset_fused_a2a_buffers()
    own = list(range(rank * LOCAL, (rank + 1) * LOCAL))
    return MoEFlexTokenDispatcher(LOCAL, own, config=config, pg_collection=groups())


def layer_run(dispatcher, rank, batch, overlap=False):
    how = {"async_finish": overlap, "allocate_on_comm_stream": overlap}
    probs = torch.zeros_like(batch.logits).scatter(1, batch.ids, batch.weights)
    sent = dispatcher.dispatch_preprocess(batch.x[:, None], probs > 0, probs)
    rows, counts, probs = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sent, **how))
    rows = dispatcher.combine_preprocess(
        (answers(rows, counts, rank) * probs[:, None]).to(rows.dtype)
    )
    return dispatcher.combine_postprocess(dispatcher.token_combine(rows, **how))[:, 0]


def static(factor):
    return {"moe_expert_rank_capacity_factor": factor, "moe_use_grouped_tensor": True}


@on_ranks(
    {"backend": "deepep", "tokens": UNEVEN},
    {"backend": "deepep", "tokens": EVEN, "dtype": torch.float16},
    {"backend": "deepepv2", "tokens": EVEN},
    {"backend": "hybridep", "tokens": UNEVEN},
    {"backend": "hybridep", "tokens": EVEN, "moe_hybridep_routing_map_mode": "bool"},
    {"backend": "hybridep", "tokens": EVEN, "moe_permute_fusion_into_hybridep": True},
    {"backend": "hybridep", "tokens": EVEN, **static(4.0)},
    {
        "backend": "hybridep",
        "tokens": UNEVEN,
        "moe_hybridep_pad_uneven_dispatch_inputs": True,
        **static(4.0),
    },
)
def test_forward_and_backward(rank, backend, tokens, dtype=torch.bfloat16, **options):
    with any_device():
        dispatcher = dispatcher_for(rank, backend, **options)
        for growth, overlap in (1, False), (2, True):
            batch = Batch(rank, growth * tokens[rank], True, dtype)
            batch.check_gradients(layer_run(dispatcher, rank, batch, overlap))
    made = fused_a2a._buffer or fused_a2a._elastic_buffer or fused_a2a._hybrid_ep_buffer
    assert made.core.nodes == 2 and made.core.stats().wire_bytes > 0
    assert fused_a2a.HAVE_HYBRIDEP_DENSE_ROUTING
    assert backend != "hybridep" or not dispatcher._comm_manager.over_budget


@on_ranks()
def test_a_rank_that_is_over_its_budget_says_so(rank):
    with any_device():
        dispatcher, batch = dispatcher_for(rank, "hybridep", **static(1.0)), Batch(rank, 64, True)
        assert layer_run(dispatcher, rank, batch).isfinite().all()
    assert dispatcher._comm_manager.over_budget


@needs_gpu
@on_ranks()
def test_a_graph_holds_a_forward_and_its_backward(rank):
    dispatcher, graph = dispatcher_for(rank, "hybridep", **static(4.0)), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()

    def step():
        batch.route()
        y = layer_run(dispatcher, rank, batch)
        return y.detach(), *torch.autograd.grad(y, (batch.x, batch.logits), y.detach())

    with torch.cuda.stream(stream):
        batch = Batch(rank, 64, True)
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for _ in range(3):
            batch.x.data.normal_(), batch.logits.data.normal_()
            graph.replay()
            assert all(map(torch.equal, captured, step()))
            batch.check(captured[0])
        stream.synchronize()
