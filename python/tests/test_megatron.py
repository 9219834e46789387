"""megatron-core's own DeepEP dispatcher, on ferry, against its all-to-all dispatcher."""

import importlib.util
import os

import pytest
import torch

from ranks import RANKS, needs_gpu, on_ranks

EXPERTS, TOPK, HIDDEN, TOKENS = 16, 4, 512, 300


def layer_run(kind, rank, overlap=False):
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.moe import token_dispatcher
    from megatron.core.transformer.transformer_config import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type=kind,
        expert_model_parallel_size=RANKS,
        add_bias_linear=False,
        bf16=True,
    )
    local = EXPERTS // RANKS
    flex = token_dispatcher.MoEFlexTokenDispatcher
    dispatcher = (flex if kind == "flex" else token_dispatcher.MoEAlltoAllTokenDispatcher)(
        local,
        list(range(rank * local, (rank + 1) * local)),
        config=config,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    torch.manual_seed(rank)
    x = torch.randn(TOKENS, 1, HIDDEN).bfloat16().requires_grad_()
    logits = torch.randn(TOKENS, EXPERTS).requires_grad_()
    experts = (torch.randn(local, HIDDEN, HIDDEN) / HIDDEN**0.5).bfloat16().requires_grad_()
    scores, ids = logits.topk(TOPK)
    probs = torch.zeros_like(logits).scatter(1, ids, scores.softmax(1))

    options = (
        {"async_finish": overlap, "allocate_on_comm_stream": overlap} if kind == "flex" else {}
    )
    rows, probs = dispatcher.dispatch_preprocess(x, probs > 0, probs)
    rows, counts, probs = dispatcher.dispatch_postprocess(
        *dispatcher.token_dispatch(rows, probs, **options)
    )
    answers = torch.cat(
        [own @ w for own, w in zip(rows.split(counts.tolist()), experts, strict=True)]
    )
    answers = dispatcher.combine_preprocess((answers * probs[:, None]).bfloat16())
    y = dispatcher.combine_postprocess(dispatcher.token_combine(answers, **options))
    y.backward(torch.randn_like(y))
    return {"y": y.detach(), "x": x.grad, "logits": logits.grad, "experts": experts.grad}


@needs_gpu
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
@on_ranks()
def test_forward_and_backward_agree_with_all_to_all(rank):
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import fused_a2a

    os.environ["NCCL_HOSTID"] = f"host{rank}"
    # The world is gloo's, and Megatron's groups take the world's backend unless told otherwise.
    make = torch.distributed.new_group
    with pytest.MonkeyPatch.context() as patch, torch.device("cpu"):
        patch.setattr(
            torch.distributed,
            "new_group",
            lambda **k: make(**k | {"backend": k["backend"] or "nccl"}),
        )
        parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)
    want = layer_run("alltoall", rank)
    for overlap in False, True:
        for name, got in layer_run("flex", rank, overlap).items():
            error = (got.float() - want[name].float()).norm() / want[name].float().norm()
            print(f"rank {rank}, {name}: off by {error:.5f}")
            assert error < 2**-7, name
    assert fused_a2a._buffer.core.nodes == 2 and fused_a2a._buffer.core.stats().wire_bytes > 0
