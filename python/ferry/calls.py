"""Dispatch and combine, under autograd, CUDA graphs and torch.compile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from . import _checks, _formats, _gradients, _library, _operators
from ._arguments import gradients_check, in_place_check, needs_grad, numbers_of
from ._compiler import frame_hook
from ._shape import Shape
from .group import Group

_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}
_HALVES = torch.bfloat16, torch.float16

_gradients.register()


@dataclass(frozen=True)
class Route:
    """Where a dispatch's tokens went. It can serve any number of combines."""

    group: Group
    _numbers: list[int]
    _send_part: Tensor
    _recv_part: Tensor
    #: The sizes of the received ids and weights.
    _slots: torch.Size
    _spare_rows: bool
    _tie: Tensor
    #: Where the ids were not -1. The caller may change those, and the backward must not follow.
    _filled: Tensor | None


@dataclass(frozen=True)
class Received:
    """What a dispatch brings. Rows are by expert (if per expert), source rank and token.

    x, scales    The rows, and their scales if they have any.
    ids          Local expert numbers: [rows] per expert, or [rows, topk] per rank. -1 is none.
    weights      float32, in the same places, and 0 for another rank's slot.
    expert_rows  int32 [local experts]: the slots of each that have arrived.
    starts       int32: the first row of each expert, or of each source rank; then the rows in use.
    rows_needed  With `drop`, an int32 scalar: the `rows` with which nothing would be dropped.
    """

    x: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor
    expert_rows: Tensor
    starts: Tensor
    route: Route
    rows_needed: Tensor | None = None


def _is_traced(*tensors: Tensor | None) -> bool:
    """Whether anything but autograd needs to see the call as an operator."""
    if torch.compiler.is_compiling() or frame_hook() or torch._C._len_torch_dispatch_stack():
        return True
    return torch._C._is_tracing() or not _ORDINARY.issuperset(map(type, tensors))


def _may_poll(group: Group, spare_rows: bool) -> bool:
    """Whether a rank that needs no gradient itself can wait to learn if another does."""
    if spare_rows or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return group.device.type == "cpu" or not torch.cuda.is_current_stream_capturing()


def _tie(group: Group, given: Tensor | None, vote: bool, polls: bool) -> Tensor | None:
    if polls:
        return torch.empty(0, dtype=torch.float32, device=group.device, requires_grad=True)
    if not vote or not torch.compiler.is_compiling():
        return given
    return group._anchors.tie if given is None else torch.cat([given, group._anchors.tie])


def _in_order(
    group: Group, operator: Callable[..., Sequence[Tensor]], *args: Any
) -> Sequence[Tensor]:
    if not torch.compiler.is_compiling():
        return operator(*args, None)
    out = operator(*args, group._anchors.receipt)
    group._anchors.receipt.copy_(out[-1])
    return out


def _autocast(x: Tensor, quantises: bool = False) -> Tensor:
    """As a matrix multiply would."""
    if not isinstance(x, Tensor) or x.dtype != torch.float32 or x.is_meta:
        return x
    if not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.bfloat16 if quantises else torch.get_autocast_dtype(x.device.type))


def _slots_of(slots: Any) -> Any:
    """Routers give sliced ids, and weights in the model's dtype. The checks see to the rest."""
    if not isinstance(slots, Tensor):
        return slots
    return (slots.float() if slots.dtype in _HALVES else slots).contiguous()


def _dropped(received: Received, rows: int) -> Received:
    """The library's counts include what it has dropped."""
    starts = received.starts.clamp(max=rows)
    arrived = torch.minimum(received.expert_rows, rows - starts[:-1])
    return replace(received, expert_rows=arrived, starts=starts, rows_needed=received.starts[-1])


def route_of(received: Received) -> Route:
    if not isinstance(received, Received):
        raise TypeError(f"received is {type(received).__name__}: expected what dispatch returned")
    return received.route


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
    drop: bool = False,
    sms: int = 0,
    fp8: bool = False,
    quantise: str | None = None,
    global_scale: Tensor | None = None,
    tiled_scales: bool = False,
    dequantise: bool = False,
    scales: Tensor | None = None,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
) -> Received:
    """Sends each token of x [tokens, hidden] to the ranks of its experts, ids [tokens, topk].

    Ranks hold consecutive experts, the first `experts % ranks` one more than the rest, and -1 is
    none. `weights` is shaped like `ids`, and float32, BF16 or FP16. There is a row `per` token and
    expert, or per token and rank. Each expert's rows start at a multiple of `align`, and the
    padding is zero. `sms` lowers the group's SMs for the call, its combines and their backward.

    By default the host waits for the counts, and the outputs just fit. A graph cannot wait: give
    `max_tokens`, a bound on every rank's tokens, for outputs that fit the worst case, or `rows` for
    that many. Spare rows have id -1. They are zero, or undefined under torch.no_grad(). More rows
    than `rows` fail the group. With `drop`, which needs both numbers and is the same on all ranks,
    the last experts lose those rows instead, and they add nothing to a combine or a gradient.

    Rows of any dtype travel as they are, with their `scales` [tokens, n]. Gradients flow to
    `weights`, and to rows of BF16, FP16 or FP32. Under autocast, FP32 rows without `scales` or
    `out` are cast first.

    `quantise` names a format of docs/formats.md for BF16 rows, and `fp8` is short for "fp8": E4M3,
    with a float32 scale for each 128 columns. "nvfp4" takes a float32 scalar as `global_scale`.
    `tiled_scales` lays the scales out for a block-scaled GEMM. With `dequantise` the rows arrive
    as BF16 again, and their gradient goes back in BF16, as if they had lost nothing.

    `out` [rows, hidden] and `out_scales` take the rows and scales, and their spare rows stay as
    they are. The senders write straight into those from `group.empty`. Such a call does not wait,
    carries no gradient, and cannot be compiled.
    """
    if quantise is None:
        quantise = "fp8" if fp8 else ""
    elif fp8:
        raise ValueError("fp8 and quantise cannot both be given")
    if scales is None and out is None:
        x = _autocast(x, bool(quantise))
    options = experts, per, align, max_tokens, rows, drop, sms, quantise, tiled_scales, dequantise
    ids, weights = _slots_of(ids), _slots_of(weights)
    tensors = x, ids, weights, scales, out, out_scales, global_scale
    traced = _is_traced(*tensors)
    if traced:
        numbers, rows = numbers_of(group, *options, *tensors)
    else:
        numbers, rows = group.forms.of(numbers_of, group, options, *tensors)
    gradients_check(x, scales, bool(quantise) and not dequantise)
    if out is not None:
        in_place_check("out", traced, x, weights, out, out_scales)
    # An undefined row could hold a NaN, which would reach the gradient of an expert's weights.
    clear = rows is not None and torch.is_grad_enabled()
    vote = needs_grad(x, weights)
    polls = not vote and _may_poll(group, rows is not None)
    tie = _tie(group, None, vote, polls)
    how = quantise, global_scale, tiled_scales, dequantise
    args = x, scales, ids, weights, tie, numbers, rows, *how, clear, vote, polls
    got: Sequence[Tensor]
    if traced or vote or polls:
        got = _in_order(group, _operators.dispatch, *args)
    else:
        got = _operators.dispatch_run(*args, (out, out_scales))
    if polls and not got[9].item():
        got = [each.detach() for each in got]
    filled = got[2] >= 0 if torch.is_grad_enabled() else None
    route = Route(group, numbers, got[6], got[7], got[2].shape, rows is not None, got[8], filled)
    scaled = (quantise and not dequantise) or scales is not None
    received = Received(got[0], got[1] if scaled else None, got[2], got[3], got[4], got[5], route)
    return _dropped(received, rows) if drop and rows is not None else received


def combine(
    x: Tensor,
    received: Received,
    *,
    weighted: bool = False,
    at_home: bool = False,
    fp8: bool = False,
    sms: int = 0,
    out_lost: Tensor | None = None,
) -> Tensor:
    """Sums the experts' answers x [rows, any hidden] at each token's own rank.

    They are BF16, FP16 or FP32, which autocast casts, and so is the result.

    `weighted` first multiplies each by its weight in `received.weights`, which the caller may have
    changed or replaced. Sums are float32, and are rounded on each rank, on each node and at home.
    With `at_home` they are rounded only there, which gives the same bits on any nodes and sends
    more rows. With `fp8` a node's sum crosses the network in half of BF16's bytes, and loses bits,
    though its gradient does not. These are the same on all ranks. `sms` replaces the dispatch's.

    With masks, `out_lost` is int32 [tokens], and gets bit k where a sum lacks slot k's answer. Such
    a call carries no gradient, and cannot be compiled.
    """
    route = route_of(received)
    group, parts = route.group, (route._send_part, route._recv_part)
    x = _autocast(x)
    _checks.tensor("x", x, group.device, _formats.SUM_TYPES, (route._slots[0], None), "any")
    weights, filled = _slots_of(received.weights) if weighted else None, None
    if weighted:
        _checks.tensor(
            "received.weights", weights, group.device, _checks.FLOAT, route._slots, "any"
        )
        if torch.is_grad_enabled():
            filled = received.ids >= 0 if route._filled is None else route._filled
    vote = needs_grad(x, weights, route._tie)
    if out_lost is not None:
        in_place_check("out_lost", _is_traced(x, weights, *parts), x, weights, route._tie)
        tokens = Shape(*route._numbers[2:]).tokens
        _checks.tensor("out_lost", out_lost, group.device, _checks.INT, (tokens,))
    polls = not vote and out_lost is None and _may_poll(group, route._spare_rows)
    tensors = x, weights, None, _tie(group, route._tie, vote, polls), *parts
    flags = (_library.SUM_AT_HOME if at_home else 0) | (_library.FP8_SUMS if fp8 else 0)
    numbers = route._numbers
    if sms:
        numbers = [numbers[0], _checks.whole("sms", sms), *numbers[2:]]
    options = numbers, flags, filled, route._spare_rows, vote, polls
    if not (vote or polls or _is_traced(x, weights, *parts)):
        return _operators.combine_run(*tensors, *options, out_lost)[0]
    out, _, votes = _in_order(group, _operators.combine, *tensors, *options)
    return out.detach() if polls and not votes.item() else out
