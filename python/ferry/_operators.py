"""Dispatch and combine as torch operators, so that `_gradients` and torch.compile know them.

A route passes as its two parts and a list of numbers: the group's, the call's SMs, and then a
`Shape`. An absent output is an empty tensor.

Every rank must make a call's backward if any does, even one whose own tensors lead to no gradient.
So a dispatch gives an empty `tie`, which its combines take, and which either takes from the caller.
Ranks also `vote` on whether they need a gradient. One that `polls` finds the outcome in the call's
last output, the receipt. `_compiler` explains `after`.

An operator costs several times what its work does, so that work is a function too.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from . import _library
from ._blanks import Blank, blank
from ._compiler import partitioner_extend
from ._formats import QUANTISED, TILE_ROWS, dequantise
from ._handle import destroyed
from ._shape import Routing, Shape, local_experts, part_bytes
from ._transfer import Counting, Sending, Summing
from .group import Group, groups

Dispatched = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


_RECEIPT, _TIE = blank(torch.int32, 1), blank(torch.float32, 0)
#: Which of `_arrivals` have spare rows that the library leaves alone.
_ZEROED = True, True, False, True, False


def group_of(route: list[int]) -> Group:
    group = groups.get(route[0])
    if group is None:
        raise destroyed()
    return group


def arriving(
    x: Tensor, scales: Tensor | None, quantise: str, tiled: bool, rows: int
) -> tuple[Blank, Blank]:
    """The rows and their scales."""
    hidden = x.shape[1]
    scale_rows = (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS if tiled else rows
    if quantise:
        f = QUANTISED[quantise]
        codes = blank(f.dtype, rows, f.columns(hidden))
        return codes, blank(f.scale_dtype, scale_rows, f.scale_words(hidden))
    if scales is None:
        return blank(x.dtype, rows, hidden), blank(x.dtype, 0)
    return blank(x.dtype, rows, hidden), blank(scales.dtype, scale_rows, scales.shape[1])


def _arrivals(
    group: Group,
    shape: Shape,
    x: Tensor,
    scales: Tensor | None,
    quantise: str,
    tiled: bool,
    rows: int,
) -> tuple[Blank, ...]:
    """Rows, scales, ids and weights, and the route's receive part."""
    slots = (rows,) if shape.layout == _library.PER_EXPERT else (rows, shape.topk)
    return (
        *arriving(x, scales, quantise, tiled, rows),
        blank(shape.id_dtype, *slots),
        blank(torch.float32, *slots),
        blank(torch.uint8, part_bytes(group, shape, rows)[1]),
    )


def _changed(tensor: Tensor) -> Tensor:
    """So that a backward which has saved what it held refuses to run."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def _counts(group: Group, shape: Shape) -> tuple[Blank, ...]:
    """Each expert's rows, the sections' starts, and the route's send part."""
    local = local_experts(group, shape.experts)
    sections = local if shape.layout == _library.PER_EXPERT else group.ranks
    send_part = blank(torch.uint8, part_bytes(group, shape)[0])
    return blank(torch.int32, local), blank(torch.int32, sections + 1), send_part


def _receipt(x: Tensor) -> Tensor:
    return x.new_empty(1, dtype=torch.int32)


class _Dispatching(NamedTuple):
    routing: Routing
    sending: Sending
    counts: tuple[Blank, ...]
    #: None if they depend on the counts.
    arrivals: tuple[Blank, ...] | None


def _dispatching(
    group: Group,
    shape: Shape,
    sms: int,
    rows: int | None,
    quantise: str,
    tiled: bool,
    vote: bool,
    x: Tensor,
    scales: Tensor | None,
) -> _Dispatching:
    flags = shape.padding | (0 if rows is None else _library.NEW_ROUTE)
    flags |= _library.TILED_SCALES if tiled else 0
    number = QUANTISED[quantise].number if quantise else _library.BYTES
    sending = Sending(x, scales, flags, sms, number, vote=vote)
    arrivals = None if rows is None else _arrivals(group, shape, x, scales, quantise, tiled, rows)
    return _Dispatching(Routing(shape), sending, _counts(group, shape), arrivals)


def dispatch_run(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    tie: Tensor | None,
    route: list[int],
    rows: int | None,
    quantise: str,
    global_scale: Tensor | None,
    tiled: bool,
    restores: bool,
    clear: bool,
    vote: bool,
    polls: bool,
    into: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Dispatched:
    """Without `rows` it waits for the counts, and the outputs just fit.

    `into` has the caller's own tensors for the rows and their scales, which are not cleared.
    With `restores` the rows are dequantised here, so that their gradient has the dtype of `x`.
    """
    group, shape = group_of(route), Shape(*route[2:])
    if quantise in ("mxfp8", "nvfp4") and (x.data_ptr() | x.stride(0) * x.element_size()) % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    options = shape, route[1], rows, quantise, tiled, vote
    form = group.forms.of(_dispatching, group, options, x, scales)
    new = group.allocator()
    counts, starts, send_part = [new(*each) for each in form.counts]
    receipt, send = new(*_RECEIPT), send_part.data_ptr()
    counted = 0, counts.data_ptr(), 0, starts.data_ptr()

    def deliver(rows: int, arrivals: tuple[Blank, ...], ids: Tensor | None) -> list[Tensor]:
        out = []
        for each, given, zeroed in zip(arrivals, (*into, None, None, None), _ZEROED, strict=True):
            if given is not None:
                out.append(_changed(given))
            else:
                out.append(new(*each).zero_() if clear and zeroed else new(*each))
        packed = form.routing.new(rows, send, out[4].data_ptr(), *counted)
        filled = out[0], out[1] if quantise or scales is not None else None, out[2], out[3]
        votes = receipt if polls else None
        form.sending.dispatch(
            group, packed, x, scales, ids, weights, filled, votes=votes, global_scale=global_scale
        )
        return out

    if rows is not None and form.arrivals is not None:
        out = deliver(rows, form.arrivals, ids)
    else:
        with Counting(group) as counting:
            packed = form.routing.new(0, send, 0, *counted)
            rows, _, _ = counting.count(packed, ids, len(counts), form.sending)
            out = deliver(rows, _arrivals(group, shape, x, scales, quantise, tiled, rows), None)
    if restores:
        out[0] = dequantise(out[0], out[1], quantise, global_scale).to(x.dtype)
    return out[0], out[1], out[2], out[3], counts, starts, send_part, out[4], new(*_TIE), receipt


# The schemas are spelt out, since older releases of torch cannot infer them from these annotations.
@torch.library.custom_op(
    "ferry::dispatch",
    mutates_args=(),
    schema="(Tensor x, Tensor? scales, Tensor ids, Tensor? weights, Tensor? tie, SymInt[] route, "
    "SymInt? rows, str quantise, Tensor? global_scale, bool tiled, bool restores, bool clear, "
    "bool vote, bool polls, Tensor? after) "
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
    quantise: str,
    global_scale: Tensor | None,
    tiled: bool,
    restores: bool,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> Dispatched:
    how = quantise, global_scale, tiled, restores
    return dispatch_run(x, scales, ids, weights, tie, route, rows, *how, clear, vote, polls)


@dispatch.register_fake
def _(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    tie: Tensor | None,
    route: list[int],
    rows: int | None,
    quantise: str,
    global_scale: Tensor | None,
    tiled: bool,
    restores: bool,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> Dispatched:
    partitioner_extend()
    group, shape = group_of(route), Shape(*route[2:])
    held: Any = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    *arrivals, recv_part = _arrivals(group, shape, x, scales, quantise, tiled, held)
    if restores:
        arrivals[0] = blank(x.dtype, held, x.shape[1])
    blanks = *arrivals, *_counts(group, shape), recv_part, _TIE, _RECEIPT
    return cast(Dispatched, tuple(x.new_empty(size, dtype=dtype) for size, _, dtype in blanks))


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
    shape, x = Shape(*route[2:]), x.contiguous()
    packed = Routing(shape).kept(rows, send_part.data_ptr(), recv_part.data_ptr())
    out = (x.new_zeros if clear else x.new_empty)(rows, x.shape[1])
    sending = Sending(x, flags=shape.padding, sms=route[1])
    sending.dispatch(group_of(route), packed, x, None, None, None, (out, None, None, None))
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


def _sums(x: Tensor, with_grads: bool, shape: Shape) -> tuple[Blank, ...]:
    slots = (shape.tokens, shape.topk) if with_grads else (0,)
    return blank(x.dtype, shape.tokens, x.shape[1]), blank(torch.float32, *slots), _RECEIPT


def _combining(
    _: Group,
    shape: Shape,
    sms: int,
    weighted: bool,
    with_grads: bool,
    flags: int,
    vote: bool,
    x: Tensor,
) -> tuple[Routing, Summing, tuple[Blank, ...]]:
    if weighted:
        flags |= _library.WEIGHTED | _library.ROW_WEIGHTS
    if with_grads:
        flags |= _library.GRADS
    return Routing(shape), Summing(x, flags=flags, sms=sms, vote=vote), _sums(x, with_grads, shape)


def combine_run(
    x: Tensor,
    weights: Tensor | None,
    grads: Tensor | None,
    tie: Tensor | None,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    flags: int,
    filled: Tensor | None,
    clear: bool,
    vote: bool,
    polls: bool,
    lost: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`filled` marks the slots that are this rank's. It and `clear` serve the backward alone."""
    group, x = group_of(route), x.contiguous()
    options = Shape(*route[2:]), route[1], weights is not None, grads is not None, flags, vote
    routing, summing, blanks = group.forms.of(_combining, group, options, x)
    new = group.allocator()
    out, out_grads, receipt = [new(*each) for each in blanks]
    summing.combine(
        group,
        routing.kept(x.shape[0], send_part.data_ptr(), recv_part.data_ptr()),
        x,
        out,
        None if weights is None else weights.contiguous(),
        grads=None if grads is None else grads.contiguous(),
        out_grads=None if grads is None else out_grads,
        votes=receipt if polls else None,
        lost=lost,
    )
    return out, out_grads, receipt


@torch.library.custom_op(
    "ferry::combine",
    mutates_args=(),
    schema="(Tensor x, Tensor? weights, Tensor? grads, Tensor? tie, Tensor send_part, "
    "Tensor recv_part, SymInt[] route, int flags, Tensor? filled, bool clear, bool vote, "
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
    flags: int,
    filled: Tensor | None,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    parts = send_part, recv_part
    return combine_run(x, weights, grads, tie, *parts, route, flags, filled, clear, vote, polls)


@combine.register_fake
def _(
    x: Tensor,
    weights: Tensor | None,
    grads: Tensor | None,
    tie: Tensor | None,
    send_part: Tensor,
    recv_part: Tensor,
    route: list[int],
    flags: int,
    filled: Tensor | None,
    clear: bool,
    vote: bool,
    polls: bool,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    partitioner_extend()
    blanks = _sums(x, grads is not None, Shape(*route[2:]))
    out, out_grads, receipt = (x.new_empty(size, dtype=dtype) for size, _, dtype in blanks)
    return out, out_grads, receipt
