"""A rank of a Megatron trainer: its model, gradient buffers, optimizer and schedule.

Usage: megatron_gpt.py DISPATCHER. The layers are Megatron's own, not Transformer Engine's.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

import job
import text


def model_make(dispatcher: str) -> Any:
    choice = {"moe_token_dispatcher_type": dispatcher}
    if dispatcher not in ("alltoall", "allgather"):
        choice = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": dispatcher}
    config = TransformerConfig(
        num_layers=job.LAYERS,
        hidden_size=job.HIDDEN,
        num_attention_heads=job.HEADS,
        num_query_groups=job.KV_HEADS,
        kv_channels=job.HEAD_SIZE,
        num_moe_experts=job.EXPERTS,
        moe_router_topk=job.TOPK,
        moe_ffn_hidden_size=job.EXPERT_HIDDEN,
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=1e-3,
        expert_model_parallel_size=job.RANKS,
        gated_linear_unit=True,
        activation_func=F.silu,
        normalization="RMSNorm",
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
        **choice,
    )
    layer = get_gpt_layer_local_spec(num_experts=job.EXPERTS, normalization="RMSNorm")
    model = GPTModel(
        config, layer, job.VOCABULARY, job.SEQUENCE_TOKENS, position_embedding_type="rope"
    )
    return DistributedDataParallel(
        config, DistributedDataParallelConfig(), model.to("cuda", torch.bfloat16)
    )


def forward(
    batches: Iterator[tuple[Tensor, Tensor]], model: Any
) -> tuple[Tensor, Callable[[Tensor], object]]:
    tokens, labels = (each.cuda() for each in next(batches))
    losses = model(tokens, None, None, labels=labels)
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def main(dispatcher: str) -> None:
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=job.RANKS)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    model, batches = model_make(dispatcher), text.batches(dist.get_rank())
    settings = OptimizerConfig(lr=job.LEARNING_RATE, bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(settings, [model])
    for step in range(1, job.STEPS + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (result,) = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=batches,
            model=model,
            num_microbatches=1,
            seq_length=job.SEQUENCE_TOKENS,
            micro_batch_size=job.SEQUENCES,
        )
        _, norm, _ = optimizer.step()
        dist.all_reduce(result["loss"])
        print(f"step: {step} loss: {result['loss'].item() / job.RANKS:.5f} grad_norm: {norm:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
