"""The operators' backward passes, each of which is the other call along the same route."""

from typing import Any

import torch
from torch import Tensor

from ._formats import SUMMED
from ._operators import Dispatched, combine, dispatch, redispatch

#: The most that exist at once. So many stay in a GPU's cache.
PRODUCTS = 1 << 23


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


def _dots(left: Tensor, right: Tensor) -> Tensor:
    """Of each pair of rows, in FP32. A few at a time, since all products take twice the rows."""
    if type(left) is not Tensor:  # A compiler's, which keeps no product.
        return (left.float() * right.float()).sum(1)
    dots = left.new_empty(len(left), dtype=torch.float32)
    zero = dots.new_zeros(1)
    step = max(PRODUCTS // max(left.shape[1], 1), 1)
    for first in range(0, len(left), step):
        some = slice(first, first + step)
        torch.sum(torch.addcmul(zero, left[some], right[some]), 1, out=dots[some])
    return dots


def _combine_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    send_part, recv_part, filled, weights, x = ctx.saved_tensors
    rows, receipt = redispatch(grad, send_part, recv_part, ctx.route, ctx.rows, ctx.clear, None)
    slots = None
    if weights is not None:
        dots, weights = _dots(rows, x), torch.where(filled, weights, 0)
        slots = torch.where(filled, dots if weights.dim() == 1 else dots[:, None], 0)
        rows.mul_((weights if weights.dim() == 1 else weights.sum(1))[:, None])
    return rows, slots, None, _tie_gradient(ctx.tie, receipt), *[None] * 9


def register() -> None:
    dispatch.register_autograd(_dispatch_backward, setup_context=_dispatch_save)
    combine.register_autograd(_combine_backward, setup_context=_combine_save)
