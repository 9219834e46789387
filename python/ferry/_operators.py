"""Dispatch and combine as torch operators, so that autograd and torch.compile know them.

A route passes as its two parts and a list of numbers: the group's, and then a `Shape`. An absent
output is an empty tensor.

Every rank must make a call's backward if any does, even one whose own tensors lead to no gradient.
So a dispatch gives an empty `tie`, which its combines take, and which either takes from the caller.
Ranks also `vote` on whether they need a gradient. One that `polls` finds the outcome in the call's
last output, the receipt. `_compiler` explains `after`.
"""

from typing import Any

import torch
from torch import Tensor

from . import _library
from ._compiler import partitioner_extend
from ._shape import Shape, local_experts, part_bytes
from ._transfer import Plan, Sending
from .group import Group, groups

Dispatched = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _unpack(route: list[int]) -> tuple[Group, Shape]:
    group = groups.get(route[0])
    if group is None:
        raise _library.Error("the group has been destroyed")
    return group, Shape(*route[1:])


def _arrivals(
    x: Tensor, scales: Tensor | None, ids: Tensor, shape: Shape, rows: int, fp8: bool, clear: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    new = x.new_zeros if clear else x.new_empty
    hidden, slots = (
        x.shape[1],
        (rows,) if shape.layout == _library.PER_EXPERT else (rows, shape.topk),
    )
    if fp8:
        out_scales = new(rows, (hidden + 127) // 128, dtype=torch.float32)
    else:
        out_scales = new(0) if scales is None else new(rows, scales.shape[1], dtype=scales.dtype)
    out = new(rows, hidden, dtype=torch.float8_e4m3fn if fp8 else x.dtype)
    return out, out_scales, ids.new_empty(*slots), new(*slots, dtype=torch.float32)


def _padding(shape: Shape) -> int:
    return _library.ZERO_PAD if shape.align > 1 else 0


def _receipt(x: Tensor) -> Tensor:
    return x.new_empty(1, dtype=torch.int32)


# The schemas are spelt out, since older releases of torch cannot infer them from these annotations.
@torch.library.custom_op(
    "ferry::dispatch",
    mutates_args=(),
    schema="(Tensor x, Tensor? scales, Tensor ids, Tensor? weights, Tensor? tie, SymInt[] route, "
    "SymInt? rows, bool fp8, bool clear, bool vote, bool polls, Tensor? after) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def dispatch(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    tie: Tensor | None,
    route: list[int],
    rows: int | None,
    fp8: bool,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> Dispatched:
    """Without `rows` it waits for the counts, and the outputs just fit."""
    group, shape = _unpack(route)
    plan, receipt = Plan(group, shape), _receipt(x)
    counts, starts = plan.want("expert_rows"), plan.want("starts")
    send_part = x.new_empty(part_bytes(group, shape)[0], dtype=torch.uint8)
    quantise = _library.FP8 if fp8 else _library.BYTES
    sending = Sending(
        x, scales, None if rows is None else ids, weights, _padding(shape), 0, quantise
    )
    sending.vote, sending.out_vote = vote, receipt.data_ptr() if polls else None
    with plan:
        held = plan.count(ids, sending, send_part)[0] if rows is None else rows
        recv_part = x.new_empty(part_bytes(group, shape, held)[1], dtype=torch.uint8)
        out = _arrivals(x, scales, ids, shape, held, fp8, clear)
        out_scales = out[1] if fp8 or scales is not None else None
        plan.lend(held, send_part, recv_part)
        plan.dispatch(sending, (out[0], out_scales, out[2], out[3]))
    return *out, counts, starts, send_part, recv_part, x.new_empty(0, dtype=torch.float32), receipt


@dispatch.register_fake
def _(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    tie: Tensor | None,
    route: list[int],
    rows: int | None,
    fp8: bool,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> Dispatched:
    partitioner_extend()
    group, shape = _unpack(route)
    held: Any = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    local = local_experts(group, shape.experts)
    sections = local if shape.layout == _library.PER_EXPERT else group.ranks
    send_bytes, recv_bytes = part_bytes(group, shape, held)
    return (
        *_arrivals(x, scales, ids, shape, held, fp8, clear),
        x.new_empty(local, dtype=torch.int32),
        x.new_empty(sections + 1, dtype=torch.int32),
        x.new_empty(send_bytes, dtype=torch.uint8),
        x.new_empty(recv_bytes, dtype=torch.uint8),
        x.new_empty(0, dtype=torch.float32),
        _receipt(x),
    )


@torch.library.custom_op(
    "ferry::redispatch",
    mutates_args=(),
    schema="(Tensor x, Tensor send_part, Tensor recv_part, SymInt[] route, SymInt rows, "
    "bool clear, Tensor? after) -> (Tensor, Tensor)",
)
def redispatch(
    x: Tensor,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    rows: int,
    clear: bool,
    after: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Sends other rows along a route that has been made."""
    plan = Plan(*_unpack(route)).lend(rows, send_part, recv_part)
    out = (x.new_zeros if clear else x.new_empty)(rows, x.shape[1])
    plan.dispatch(Sending(x.contiguous(), flags=_padding(plan.shape)), (out, None, None, None))
    return out, _receipt(x)


@redispatch.register_fake
def _(
    x: Tensor,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    rows: int,
    clear: bool,
    after: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(rows, x.shape[1]), _receipt(x)


def _sums(x: Tensor, grads: Tensor | None, route: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    shape = Shape(*route[1:])
    slots = (0,) if grads is None else (shape.tokens, shape.topk)
    out = x.new_empty(shape.tokens, x.shape[1])
    return out, x.new_empty(*slots, dtype=torch.float32), _receipt(x)


@torch.library.custom_op(
    "ferry::combine",
    mutates_args=(),
    schema="(Tensor x, Tensor? weights, Tensor? grads, Tensor? tie, Tensor send_part, "
    "Tensor recv_part, SymInt[] route, bool at_home, Tensor? filled, bool clear, bool vote, "
    "bool polls, Tensor? after) -> (Tensor, Tensor, Tensor)",
)
def combine(
    x: Tensor,
    weights: Tensor | None,
    grads: Tensor | None,
    tie: Tensor | None,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    at_home: bool,
    filled: Tensor | None,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`filled` marks the slots that are this rank's. It and `clear` serve the backward alone."""
    out, out_grads, receipt = _sums(x, grads, route)
    plan = Plan(*_unpack(route)).lend(x.shape[0], send_part, recv_part)
    flags = _library.SUM_AT_HOME if at_home else 0
    if weights is not None:
        flags, weights = flags | _library.WEIGHTED | _library.ROW_WEIGHTS, weights.contiguous()
    both = None if grads is None else (grads.contiguous(), out_grads)
    ballot = vote, receipt if polls else None
    plan.combine(x.contiguous(), out, weights=weights, grads=both, vote=ballot, flags=flags)
    return out, out_grads, receipt


@combine.register_fake
def _(
    x: Tensor,
    weights: Tensor | None,
    grads: Tensor | None,
    tie: Tensor | None,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    at_home: bool,
    filled: Tensor | None,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    partitioner_extend()
    return _sums(x, grads, route)


def _size_of(tie: Tensor | None) -> int | None:
    return None if tie is None else len(tie)


def _tie_gradient(size: int | None, receipt: Tensor) -> Tensor | None:
    return None if size is None else receipt[:size].float()


def _dispatch_save(ctx: Any, inputs: tuple[Any, ...], output: Dispatched) -> None:
    ctx.weighted, ctx.tie, ctx.route = inputs[3] is not None, _size_of(inputs[4]), inputs[5]
    ctx.rows_flow = output[0].dtype == torch.bfloat16
    ctx.save_for_backward(*output[6:8])


def _dispatch_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Rows that are not BF16 have no gradient, so only the weights' travels."""
    parts = ctx.saved_tensors
    rows = grads[0] if ctx.rows_flow else grads[3].new_zeros(len(grads[3]), 8, dtype=torch.bfloat16)
    x, weights, receipt = combine(
        rows, None, grads[3], None, *parts, ctx.route, False, None, False, False, False, None
    )
    x, weights = x if ctx.rows_flow else None, weights if ctx.weighted else None
    return x, None, None, weights, _tie_gradient(ctx.tie, receipt), *[None] * 7


def _combine_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights, _, tie, send_part, recv_part, ctx.route, _, filled, ctx.clear, *_ = inputs
    ctx.rows, ctx.tie = x.shape[0], _size_of(tie)
    ctx.save_for_backward(send_part, recv_part, filled, weights, None if weights is None else x)


def _combine_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    send_part, recv_part, filled, weights, x = ctx.saved_tensors
    rows, receipt = redispatch(grad, send_part, recv_part, ctx.route, ctx.rows, ctx.clear, None)
    slots = None
    if weights is not None:
        dots, weights = (rows.float() * x.float()).sum(1), torch.where(filled, weights, 0)
        slots = torch.where(filled, dots if weights.dim() == 1 else dots[:, None], 0)
        rows = (rows * (weights if weights.dim() == 1 else weights.sum(1))[:, None]).to(rows.dtype)
    return rows, slots, None, _tie_gradient(ctx.tie, receipt), *[None] * 9


dispatch.register_autograd(_dispatch_backward, setup_context=_dispatch_save)
combine.register_autograd(_combine_backward, setup_context=_combine_save)
