"""torchtitan's trainer, with recipes for a Qwen3-MoE that differ only in their dispatcher."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import TokenDispatcherTransform, apply_transforms
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.common.moe import token_dispatcher
from torchtitan.models.qwen3 import build_model_config, flavors
from torchtitan.train import main
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

import job
import text

TOKENS = job.SEQUENCES * job.SEQUENCE_TOKENS


class Batches(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config: Config, *, dp_rank: int, **_: object) -> None:
        self.rank = dp_rank

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        for tokens, labels in text.batches(self.rank):
            yield TokenizedTrainingMicrobatch(
                input=tokens.flatten(),
                labels=labels.flatten(),
                positions=torch.arange(job.SEQUENCE_TOKENS).repeat(job.SEQUENCES),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError("these runs keep no checkpoint")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError("these runs keep no checkpoint")


@dataclass
class NoTokenizer:
    """The batches are tokens already."""

    def build(self, **_: object) -> BaseTokenizer | None:
        return None


class CausalAttention(InnerAttention):
    """torchtitan's own needs FlashAttention 3, or a compiler's time."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, **_: object) -> Tensor:
        q, k, v = (
            each.unflatten(0, (job.SEQUENCES, -1)).transpose(1, 2) for each in (q_THK, k_THK, v_THV)
        )
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return seen.transpose(1, 2).flatten(0, 1)


def _model(parallelism: ParallelismConfig) -> Any:
    """Qwen3-30B-A3B, which has the same hidden size, with fewer layers and experts."""
    model = build_model_config("30B-A3B", seq_len=job.SEQUENCE_TOKENS, parallelism=parallelism)
    model.vocab_size = model.tok_embeddings.num_embeddings = job.VOCABULARY
    model.lm_head.out_features = job.VOCABULARY
    model.layers = flavors._build_qwen3_moe_layers(
        n_layers=job.LAYERS,
        dim=job.HIDDEN,
        n_heads=job.HEADS,
        n_kv_heads=job.KV_HEADS,
        head_dim=job.HEAD_SIZE,
        moe_hidden_dim=job.EXPERT_HIDDEN,
        num_experts=job.EXPERTS,
        top_k=job.TOPK,
        attn_backend="varlen",
        rope=model.layers[0].attention.rope,
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=True,
    )
    for layer in model.layers:
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = CausalAttention.Config(sharding_config=sharding)
    model.local_compile_regions = []
    return model


def alltoall() -> Any:
    parallelism = ParallelismConfig(expert_parallel_degree=job.RANKS)
    config = qwen3_moe_debug(job.SEQUENCE_TOKENS, parallelism=parallelism)
    config.model, config.activation_remat = _model(parallelism), None
    config.dataloader, config.tokenizer = Batches.Config(), NoTokenizer()
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    config.training.steps = job.STEPS
    config.optim.optimizer.optimizers[0].lr = job.LEARNING_RATE
    config.metrics.disable_color_printing = True
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    config.dump_folder = tempfile.gettempdir()
    return config


def _with(dispatcher: type, graphs: bool = False, **options: object) -> Any:
    config = alltoall()
    config.training.disable_cuda_graphs = not graphs
    swap = TokenDispatcherTransform(
        dispatcher=dispatcher, num_max_tokens_per_rank=TOKENS, kwargs=options
    )
    return apply_transforms(config, [swap])


def deepep() -> Any:
    return _with(token_dispatcher.DeepEPTokenDispatcher)


def hybridep() -> Any:
    return _with(token_dispatcher.HybridEPTokenDispatcher)


def hybridep_in_graphs() -> Any:
    return _with(token_dispatcher.HybridEPTokenDispatcher, True, non_blocking_capacity_factor=1.0)


if __name__ == "__main__":
    main()
