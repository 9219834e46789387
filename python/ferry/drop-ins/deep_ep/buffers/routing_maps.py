"""HybridEP has a column for each expert, where ferry has one for each of a token's slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferry import _checks, _library


class Slots(NamedTuple):
    """[tokens, topk] each. `columns` is `ids` with 0 for -1, and so can index."""

    ids: Tensor
    columns: Tensor
    weights: Tensor | None


class _Origin(NamedTuple):
    """What `indices_to_map` made a map of. It holds while none of the tensors has changed."""

    slots: Slots
    probs: Tensor | None
    versions: list[int] | None


def _versions(*tensors: Tensor | None) -> list[int] | None:
    given = [each for each in tensors if each is not None]
    return None if any(map(Tensor.is_inference, given)) else [each._version for each in given]


def ids_check(ids: Any, weights: Any, device: torch.device, tokens: int) -> None:
    types = *_checks.ID_TYPES, torch.int16
    sizes = _checks.tensor("topk_idx", ids, device, types, (tokens, None), "any")
    _checks.optional("topk_weights", weights, device, _checks.FLOAT, sizes, "any")


def slots_of_ids(ids: Tensor, weights: Tensor | None, probs: Tensor | None) -> Slots:
    ids = ids.long().contiguous()
    columns = ids.clamp(min=0)
    if probs is not None:
        weights = probs.gather(1, columns)
    return Slots(ids, columns, None if weights is None else weights.contiguous())


def probs_of(columns: Tensor, weights: Tensor, experts: int) -> Tensor:
    """The weight of an empty slot must be 0."""
    return weights.new_zeros(len(columns), experts).scatter_add_(1, columns, weights)


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """A bool map and its probs, [tokens, experts]. A dispatch of these finds its way back here."""
    ids_check(topk_idx, topk_weights, topk_idx.device, num_of_tokens)
    slots = slots_of_ids(topk_idx, topk_weights, None)
    filled = slots.ids >= 0
    routing_map: Any = probs_of(slots.columns, filled, num_of_experts)
    probs = None
    if slots.weights is not None:
        probs = probs_of(slots.columns, torch.where(filled, slots.weights, 0), num_of_experts)
    routing_map.origin = _Origin(slots, probs, _versions(routing_map, probs, *slots))
    return routing_map, probs


def slots_of_map(routing_map: Tensor, probs: Tensor | None) -> Slots:
    """Ranks must agree on the slots with no exchange, so a bare map gets the most there can be."""
    origin: _Origin | None = getattr(routing_map, "origin", None)
    width = min(routing_map.shape[1], _library.MAX_TOPK)
    if origin is not None:
        slots, own_probs, versions = origin
        if versions and versions == _versions(routing_map, own_probs, *slots):
            return slots if probs is own_probs else slots_of_ids(slots.ids, None, probs)
        if versions is None:
            width = min(width, slots.ids.shape[1])
    if width < routing_map.shape[1]:
        torch._assert_async(
            (routing_map.sum(1) <= width).all(),
            f"routing_map gives a token more than {width} experts, which is the limit. Megatron's "
            "--moe-pad-expert-input-to-capacity can do that: use --moe-expert-rank-capacity-factor",
        )
    chosen, columns = routing_map.view(torch.uint8).topk(width)
    weights = None if probs is None else probs.gather(1, columns)
    return Slots(torch.where(chosen.view(torch.bool), columns, -1), columns, weights)
