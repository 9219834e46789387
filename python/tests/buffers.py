"""Steps that the tests of deep_ep's buffers share."""

import pytest
import torch

from layer import EXPERTS, LOCAL, MOST


def normal_dispatch(buffer, layer, x=None, with_ids=True, **options):
    tail = {k: v for k, v in options.items() if k in ("previous_event", "async_finish")}
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        layer.ids, EXPERTS, **tail
    )
    return buffer.dispatch(
        layer.x if x is None else x,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        **({"topk_idx": layer.ids, "topk_weights": layer.weights} if with_ids else {}),
        **options | ({"previous_event": event} if event.event else {}),
    )


def answer_experts(layer, rows):
    return rows * layer.gain(torch.arange(LOCAL, device=rows.device))[:, None, None]


def decode(buffer, layer):
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    answers = answer_experts(layer, rows)
    return counts.tolist(), buffer.low_latency_combine(answers, layer.ids, layer.weights, handle)[0]


def prefill(buffer, layer):
    x, ids, weights, counts, handle, _ = normal_dispatch(buffer, layer)
    return counts, buffer.combine(layer.answer_tokens(x, ids, weights), handle)[0]


def check_refusals(call, good):
    """Spoils each tensor's dtype, shape, strides and device in turn."""
    for name, value in good.items():
        if not isinstance(value, torch.Tensor):
            continue
        spoilt = {"shape": value[None], "device": value.to("meta")}
        spoilt["strides"] = torch.stack([value, value], -1)[..., 0]
        spoilt["dtype"] = value.double()
        if name == "x" and call.__name__ == "dispatch":
            del spoilt["dtype"]  # Its bytes travel as they are.
        if name == "topk_idx" and call.__name__ == "low_latency_combine":
            del spoilt["strides"]  # Any will do.
        for fault, bad in spoilt.items():
            with pytest.raises((TypeError, ValueError), match=f"^{name} .*{fault}"):
                call(**good | {name: bad})
    return call(**good)
