"""The operators' backward passes, each of which is the other call along the same route."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ._formats import SUMMED
from ._library import Weigh, lib
from ._operators import Dispatched, combine, dispatch, group_of, redispatch
from .group import Group


def _size_of(tie: Tensor | None) -> int | None:
    return None if tie is None else len(tie)


def _tie_gradient(size: int | None, receipt: Tensor) -> Tensor | None:
    return None if size is None else receipt[:size].float()


def _dispatch_save(ctx: Any, inputs: tuple[Any, ...], output: Dispatched) -> None:
    ctx.weighted, ctx.tie, ctx.route = inputs[3] is not None, _size_of(inputs[4]), inputs[5]
    ctx.rows_flow = output[0].dtype in SUMMED
    ctx.save_for_backward(*output[6:8])


def _dispatch_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Rows that no combine can add up have no gradient, so only the weights' travels."""
    parts = ctx.saved_tensors
    rows = grads[0] if ctx.rows_flow else grads[3].new_zeros(len(grads[3]), 8, dtype=torch.bfloat16)
    x, weights, receipt = combine(
        rows, None, grads[3], None, *parts, ctx.route, 0, None, False, False, False, None
    )
    x, weights = x if ctx.rows_flow else None, weights if ctx.weighted else None
    return x, None, None, weights, _tie_gradient(ctx.tie, receipt), *[None] * 10


def _combine_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights, _, tie, send_part, recv_part, ctx.route, _, filled, ctx.clear, *_ = inputs
    ctx.rows, ctx.tie = x.shape[0], _size_of(tie)
    ctx.save_for_backward(send_part, recv_part, filled, weights, None if weights is None else x)


def _weigh(group: Group, grads: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Multiplies the rows of `grads` by their weights, and returns the weights' gradient."""
    if type(grads) is not Tensor:  # A compiler's, which fuses these.
        dots = (grads.float() * x.float()).sum(1)
        grads.mul_(weights[:, None])
        return dots
    x, weights, dots = x.contiguous(), weights.contiguous(), weights.new_empty(len(x))
    arrays = (each.data_ptr() for each in (x, weights, grads, dots))
    args = Weigh(ctypes.sizeof(Weigh), SUMMED[x.dtype], *x.shape, *arrays)
    group.ask(lib.ferry_weigh, args, group.stream())
    return dots


def _combine_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    send_part, recv_part, filled, weights, x = ctx.saved_tensors
    rows, receipt = redispatch(grad, send_part, recv_part, ctx.route, ctx.rows, ctx.clear, None)
    slots = None
    if weights is not None:
        weights, per_expert = torch.where(filled, weights, 0), weights.dim() == 1
        dots = _weigh(group_of(ctx.route), rows, x, weights if per_expert else weights.sum(1))
        slots = torch.where(filled, dots if per_expert else dots[:, None], 0)
    return rows, slots, None, _tie_gradient(ctx.tie, receipt), *[None] * 9


def register() -> None:
    dispatch.register_autograd(_dispatch_backward, setup_context=_dispatch_save)
    combine.register_autograd(_combine_backward, setup_context=_combine_save)
