"""SGLang's dispatchers for `--moe-a2a-backend deepep` and `deepep_v2`."""

import contextlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

os.environ |= {f"SGLANG_DEEPEP{v}_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "16" for v in ("", "_V2")}

import torch
import torch.distributed as dist
from sglang.srt.batch_overlap.single_batch_overlap import CombineOverlapArgs
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2

from late_answers import THRESHOLD, late, signal_words
from layer import EXPERTS, LOCAL
from ranks import RANKS, on_ranks
from reference import (
    BATCHES,
    HIDDEN,
    TOPK,
    Batch,
    any_device,
    dequantised,
    gain,
    own_gains,
    quantised,
)

TUNING = '{"normal_dispatch": {"num_sms": 96}, "normal_combine": {"num_sms": 96}}'


@contextlib.contextmanager
def server(dtype="BF16", blackwell=False):
    """What a server would have around a dispatcher. The test sets the state that it gives."""
    state = SimpleNamespace(is_prefill=False)
    both = {
        "get_is_extend_in_batch": lambda: state.is_prefill,
        "sglang_per_token_group_quant_fp8": quantised,
    }
    first = {
        "get_deepep_output_dtype": lambda _: deepep.DispatcherOutputDtype[dtype],
        "get_deepep_config": lambda: TUNING,
        "get_global_expert_distribution_recorder": mock.Mock(),
        "is_tbo_enabled": lambda: True,
        "is_blackwell": lambda: blackwell,
        "_is_mnnvl_fabric_supported": lambda: False,
        "deep_gemm_wrapper": SimpleNamespace(
            ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_SCALE_UE8M0=False, DEEPGEMM_BLACKWELL=blackwell
        ),
    }
    second = {
        "get_deepep_v2_fp8_scale_format": lambda: SimpleNamespace(tma_aligned=True, ue8m0=False),
        "get_parallel": lambda: SimpleNamespace(attn_dp_size=RANKS),
        "_get_allow_hybrid_mode": lambda: True,
    }
    with (
        mock.patch.multiple(deepep, **both, **first),
        mock.patch.multiple(deepep_v2, **both, **second),
        mock.patch.multiple(torch.cuda, stream=contextlib.nullcontext, current_stream=mock.Mock()),
        any_device(),
        torch.inference_mode(),
    ):
        yield state


def dispatcher_of(hooks=True):
    shape = TOPK, True, EXPERTS, LOCAL, HIDDEN, torch.bfloat16
    return deepep.DeepEPDispatcher(dist.group.WORLD, *shape, deepep.DeepEPMode.AUTO, True, hooks)


def answers_to(got, rank):
    rows = dequantised(got.hidden_states, got.hidden_states_scale)
    if rows.dim() == 3:
        return (rows * own_gains(rank)[:, None, None]).bfloat16()
    if got.topk_ids is None:
        next_starts = (got.psum_num_recv_tokens_per_expert + 127) // 128 * 128
        experts = torch.searchsorted(next_starts, torch.arange(len(rows)), right=True)
        factors = got.topk_weights * gain(rank * LOCAL + experts)
    else:
        slots = got.topk_weights * gain(rank * LOCAL + got.topk_ids)
        factors = torch.where(got.topk_ids < 0, 0, slots).sum(1)
    return (rows * factors[:, None]).bfloat16()


def step(dispatchers, rank, tokens, fp8=False):
    """With two, in the order of two-batch overlap."""
    pairs = [(each, Batch(rank + RANKS * i, tokens)) for i, each in enumerate(dispatchers)]
    for dispatcher, batch in pairs:
        dispatcher.dispatch_a(
            batch.x, SimpleNamespace(topk_weights=batch.weights, topk_ids=batch.ids.int())
        )
    for dispatcher in dispatchers:
        got = dispatcher.dispatch_b()
        dispatcher.combine_a((answers_to(got, rank), got.topk_ids, got.topk_weights))
    for dispatcher, batch in pairs:
        batch.check(dispatcher.combine_b(), fp8)


@on_ranks({"dtype": "BF16"}, {"dtype": "FP8"}, {"dtype": "FP8", "blackwell": True})
def test_prefill_and_decode_in_turn(rank, dtype, blackwell=False):
    with server(dtype, blackwell) as state:
        for dispatchers in [dispatcher_of(hooks=False)], [dispatcher_of(), dispatcher_of()]:
            for tokens, state.is_prefill in itertools.product(BATCHES, (True, False)):
                step(dispatchers, rank, tokens[rank], dtype == "FP8")


@on_ranks({"blackwell": False}, {"blackwell": True})
def test_single_batch_overlap(rank, blackwell):
    with server(blackwell=blackwell):
        dispatcher, sizes = dispatcher_of(), {"block_m": 64, "threshold": THRESHOLD}
        dispatcher.set_overlap_args(mock.Mock(overlap=False), sizes)
        step([dispatcher], rank, 5)
        for tokens in BATCHES:
            batch, block_m = Batch(rank, tokens[rank]), None if blackwell else 64
            choices = SimpleNamespace(topk_weights=batch.weights, topk_ids=batch.ids.int())
            got = dispatcher.dispatch(batch.x, choices)
            words = signal_words(*got.hidden_states.shape[:2], block_m)
            args = CombineOverlapArgs(True, mock.Mock(), None, 3, words, threshold=THRESHOLD)
            dispatcher.set_overlap_args(args, sizes)
            with late(answers_to(got, rank), got.masked_m, words, block_m) as x:
                batch.check(dispatcher.combine((x, got.topk_ids, got.topk_weights)))


@on_ranks(*({"fp8": fp8, "expand": expand} for fp8 in (False, True) for expand in (False, True)))
def test_v2(rank, fp8, expand):
    with server() as state:
        shape = TOPK, EXPERTS, LOCAL, HIDDEN, torch.bfloat16
        dispatcher = deepep_v2.DeepEPv2Dispatcher(dist.group.WORLD, *shape, fp8)
        dispatcher._impl._prefill_expand_enabled = expand
        for tokens, state.is_prefill in itertools.product(BATCHES, (True, False)):
            batch = Batch(rank, tokens[rank])
            got = dispatcher.dispatch(
                batch.x, SimpleNamespace(topk_weights=batch.weights, topk_ids=batch.ids)
            )
            answers = deepep_v2.DeepEPv2CombineInput(answers_to(got, rank), None)
            batch.check(dispatcher.combine(answers), fp8)
