"""Dispatch and combine, under autograd, CUDA graphs and torch.compile."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import _checks, _library, _operators
from ._transfer import Shape, worst_rows
from .group import Group


@dataclass(frozen=True)
class Route:
    """Where a dispatch's tokens went. It can serve any number of combines."""

    group: Group
    _numbers: list[int]
    _send_part: Tensor
    _recv_part: Tensor
    _spare_rows: bool


@dataclass(frozen=True)
class Received:
    """What a dispatch brings. Rows are by expert (if per expert), source rank and token."""

    x: Tensor
    scales: Tensor | None
    #: Local expert numbers: [rows] per expert, or [rows, topk] per rank. -1 is none of this rank's.
    ids: Tensor
    #: In the same places, and 0 for another rank's slot.
    weights: Tensor
    #: int32 [local experts]: the slots that name each.
    expert_rows: Tensor
    #: int32: the first row of each expert, or of each source rank, and then the rows in use.
    starts: Tensor
    route: Route


def _shape_of(ids: Tensor, experts: int, per: str, align: int, max_tokens: int) -> Shape:
    if per not in ("expert", "rank"):
        raise ValueError(f"per is {per!r}: expected 'expert' or 'rank'")
    if per == "rank" and align != 1:
        raise ValueError(f"align is {align}, but only rows per expert are aligned")
    if not torch.compiler.is_compiling():
        _checks.whole("experts", experts, 1)
        _checks.whole("align", align, 1)
        _checks.whole("max_tokens", max_tokens)
    layout = _library.PER_EXPERT if per == "expert" else _library.PER_RANK
    return Shape(ids.shape[0], max_tokens, experts, ids.shape[1], ids.element_size(), layout, align)


def dispatch(
    group: Group,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None = None,
    *,
    experts: int,
    per: Literal["expert", "rank"] = "expert",
    align: int = 1,
    max_tokens: int = 0,
    rows: int | None = None,
    fp8: bool = False,
    scales: Tensor | None = None,
) -> Received:
    """Sends each token of x [tokens, hidden] to the ranks of its experts, ids [tokens, topk].

    Ranks hold consecutive experts, and -1 is none. `weights` is float32, shaped like `ids`. There
    is a row `per` token and expert, or per token and rank. Each expert's rows start at a multiple
    of `align`, and the padding is zero.

    By default the host waits for the counts, and the outputs just fit. A graph cannot wait: give
    `max_tokens`, a bound on every rank's tokens, for outputs that fit the worst case, or `rows` for
    that many. Spare rows have id -1. They are zero, or undefined under torch.no_grad().

    Rows of any dtype travel as they are, with their `scales` [tokens, n]. `fp8` turns BF16 rows
    into E4M3, with a float32 scale for each 128 columns. Gradients flow to `weights` and BF16 rows.
    """
    device = group.device
    tokens, _ = _checks.tensor("x", x, device, _checks.BF16 if fp8 else None, (None, None), "rows")
    slots = _checks.ids("ids", ids, device, tokens)
    _checks.optional("weights", weights, device, _checks.FLOAT, slots)
    _checks.scales("scales", scales, device, tokens)
    if torch.is_grad_enabled() and x.requires_grad and (fp8 or x.dtype != torch.bfloat16):
        raise TypeError("x requires a gradient, which only BF16 rows without fp8 have: detach it")
    shape = _shape_of(ids, experts, per, align, max_tokens)
    if rows is not None and not torch.compiler.is_compiling():
        _checks.whole("rows", rows)
    if rows is None and max_tokens:
        rows = worst_rows(group, shape)
    # An undefined row could hold a NaN, which would reach the gradient of an expert's weights.
    clear = rows is not None and torch.is_grad_enabled()
    numbers = [group.number, *shape]
    out = _operators.dispatch(x, scales, ids, weights, numbers, rows, fp8, clear)
    route = Route(group, numbers, out[6], out[7], rows is not None)
    scaled = fp8 or scales is not None
    return Received(out[0], out[1] if scaled else None, out[2], out[3], out[4], out[5], route)


def combine(
    x: Tensor, received: Received, *, weighted: bool = False, at_home: bool = False
) -> Tensor:
    """Sums the experts' answers x, BF16 [rows, any hidden], at each token's own rank.

    `weighted` first multiplies each by the weight that the dispatch carried. Sums are float32, and
    are rounded on each rank, on each node and at home. With `at_home` they are rounded only there,
    which gives the same bits on any nodes and sends more rows.
    """
    if not isinstance(received, Received):
        raise TypeError(f"received is {type(received).__name__}: expected what dispatch returned")
    route = received.route
    _checks.tensor("x", x, route.group.device, _checks.BF16, (received.x.shape[0], None), "any")
    flags = (_library.WEIGHTED if weighted else 0) | (_library.SUM_AT_HOME if at_home else 0)
    slots = (received.ids, received.weights) if weighted else (None, None)
    parts = route._send_part, route._recv_part
    out: Tensor = _operators.combine(
        x, None, *parts, route._numbers, flags, route._spare_rows, *slots
    )[0]
    return out
