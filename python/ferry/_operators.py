"""Dispatch and combine as torch operators, so that autograd and torch.compile know them.

A route passes as its two parts and a list of numbers: the group's, and then a `Shape`. An absent
output is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from . import _library
from ._transfer import Plan, Sending, Shape, local_experts, part_bytes
from .group import Group, groups

Dispatched = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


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


# The schemas are spelt out, since older releases of torch cannot infer them from these annotations.
@torch.library.custom_op(
    "ferry::dispatch",
    mutates_args=(),
    schema="(Tensor x, Tensor? scales, Tensor ids, Tensor? weights, SymInt[] route, SymInt? rows, "
    "bool fp8, bool clear) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def dispatch(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    route: list[int],
    rows: int | None,
    fp8: bool,
    clear: bool,
) -> Dispatched:
    """Without `rows` it waits for the counts, and the outputs just fit."""
    group, shape = _unpack(route)
    plan = Plan(group, shape)
    counts, starts = plan.want("expert_rows"), plan.want("starts")
    send_part = x.new_empty(part_bytes(group, shape)[0], dtype=torch.uint8)
    quantise = _library.FP8 if fp8 else _library.BYTES
    sending = Sending(
        x, scales, None if rows is None else ids, weights, _padding(shape), 0, quantise
    )
    held = plan.count(ids, send_part)[0] if rows is None else rows
    recv_part = x.new_empty(part_bytes(group, shape, held)[1], dtype=torch.uint8)
    out = _arrivals(x, scales, ids, shape, held, fp8, clear)
    out_scales = out[1] if fp8 or scales is not None else None
    plan.lend(held, send_part, recv_part).dispatch(sending, (out[0], out_scales, out[2], out[3]))
    return *out, counts, starts, send_part, recv_part


@dispatch.register_fake
def _(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    route: list[int],
    rows: int | None,
    fp8: bool,
    clear: bool,
) -> Dispatched:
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
    )


@torch.library.custom_op(
    "ferry::redispatch",
    mutates_args=(),
    schema="(Tensor x, Tensor send_part, Tensor recv_part, SymInt[] route, SymInt rows, "
    "bool clear) -> Tensor",
)
def redispatch(
    x: Tensor, send_part: Tensor, recv_part: Tensor, route: list[int], rows: int, clear: bool
) -> Tensor:
    """Sends other rows along a route that has been made."""
    plan = Plan(*_unpack(route)).lend(rows, send_part, recv_part)
    out = (x.new_zeros if clear else x.new_empty)(rows, x.shape[1])
    plan.dispatch(Sending(x.contiguous(), flags=_padding(plan.shape)), (out, None, None, None))
    return out


@redispatch.register_fake
def _(
    x: Tensor, send_part: Tensor, recv_part: Tensor, route: list[int], rows: int, clear: bool
) -> Tensor:
    return x.new_empty(rows, x.shape[1])


def _sums(x: Tensor, grads: Tensor | None, route: list[int]) -> tuple[Tensor, Tensor]:
    shape = Shape(*route[1:])
    slots = (0,) if grads is None else (shape.tokens, shape.topk)
    return x.new_empty(shape.tokens, x.shape[1]), x.new_empty(*slots, dtype=torch.float32)


@torch.library.custom_op(
    "ferry::combine",
    mutates_args=(),
    schema="(Tensor x, Tensor? grads, Tensor send_part, Tensor recv_part, SymInt[] route, "
    "SymInt flags, bool clear, Tensor? ids, Tensor? weights) -> (Tensor, Tensor)",
)
def combine(
    x: Tensor,
    grads: Tensor | None,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    flags: int,
    clear: bool,
    ids: Tensor | None,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The last three serve the backward pass alone: the route has its own copy of the weights."""
    out, out_grads = _sums(x, grads, route)
    plan = Plan(*_unpack(route)).lend(x.shape[0], send_part, recv_part)
    both = None if grads is None else (grads.contiguous(), out_grads)
    plan.combine(x.contiguous(), out, grads=both, flags=flags)
    return out, out_grads


@combine.register_fake
def _(
    x: Tensor,
    grads: Tensor | None,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    flags: int,
    clear: bool,
    ids: Tensor | None,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return _sums(x, grads, route)


def _dispatch_save(ctx: Any, inputs: tuple[Any, ...], output: Dispatched) -> None:
    ctx.route, ctx.weighted = inputs[4], inputs[3] is not None
    ctx.rows_flow = output[0].dtype == torch.bfloat16
    ctx.save_for_backward(*output[-2:])


def _dispatch_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Rows that are not BF16 have no gradient, so only the weights' travels."""
    send_part, recv_part = ctx.saved_tensors
    rows = grads[0] if ctx.rows_flow else grads[3].new_zeros(len(grads[3]), 8, dtype=torch.bfloat16)
    x, weights = combine(rows, grads[3], send_part, recv_part, ctx.route, 0, False, None, None)
    return x if ctx.rows_flow else None, None, None, weights if ctx.weighted else None, *[None] * 4


def _combine_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, send_part, recv_part, ctx.route, _, ctx.clear, ids, weights = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(send_part, recv_part, ids, weights, None if weights is None else x)


def _combine_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    send_part, recv_part, ids, weights, x = ctx.saved_tensors
    rows, slots = redispatch(grad, send_part, recv_part, ctx.route, ctx.rows, ctx.clear), None
    if weights is not None:
        dots = (rows.float() * x.float()).sum(1)
        slots = torch.where(ids >= 0, dots if weights.dim() == 1 else dots[:, None], 0)
        rows = (rows * (weights if weights.dim() == 1 else weights.sum(1))[:, None]).to(rows.dtype)
    return rows, *[None] * 7, slots


dispatch.register_autograd(_dispatch_backward, setup_context=_dispatch_save)
combine.register_autograd(_combine_backward, setup_context=_combine_save)
