"""The forms of combines."""

from collections.abc import Sequence

import torch
from torch import Tensor

import ferry
from ferry import _checks, _library
from ferry._blanks import blank
from ferry._formats import SUM_TYPES
from ferry._shape import Shape
from ferry._transfer import Finish, Summing

from .plan import Plan
from .signals import Gate


class Adding:
    """Adds each token's rows, unweighted. `weights` is a second payload."""

    def __init__(
        self,
        core: ferry.Group,
        shape: Shape,
        held: int,
        flags: int,
        sms: int,
        x: Tensor,
        weights: Tensor | None,
        *biases: Tensor | None,
    ) -> None:
        # Expanded rows may end with the last token's. The library checks that they do not before.
        device, expanded = core.device, shape.layout == _library.PER_EXPERT
        sizes = None if expanded else held, None
        rows, hidden = _checks.tensor("x", x, device, SUM_TYPES, sizes, "rows")
        if weights is not None:
            slots = (rows,) if expanded else (rows, shape.topk)
            _checks.tensor("topk_weights", weights, device, _checks.FLOAT, slots)
            flags |= _library.GRADS
        for bias in biases:
            _checks.optional("bias", bias, device, (x.dtype,), (shape.tokens, hidden))
        self._summing = Summing(x, None, flags, sms, max(held - rows, 0))
        self._sums = blank(x.dtype, shape.tokens, hidden)
        self._slots = blank(torch.float32, shape.tokens, shape.topk)

    def run(
        self,
        core: ferry.Group,
        plan: Plan,
        x: Tensor,
        weights: Tensor | None,
        biases: Sequence[Tensor | None],
    ) -> tuple[Tensor, Tensor | None]:
        new = core.allocator()
        out, back = new(*self._sums), None if weights is None else new(*self._slots)
        self._summing.combine(core, plan.route, x, out, None, None, None, biases, weights, back)
        return out, back


class Weighing:
    """Low-latency mode's, which brings its own ids and weights."""

    def __init__(
        self,
        core: ferry.Group,
        shape: Shape,
        halves: bool,
        gate: Gate,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        out: Tensor | None,
        ready: Tensor | None,
    ) -> None:
        device, slots = core.device, (shape.tokens, shape.own_topk)
        sizes = shape.experts // core.ranks, shape.stride, None
        _, _, hidden = _checks.tensor("x", x, device, SUM_TYPES, sizes, "rows")
        _checks.tensor("topk_idx", ids, device, _checks.ID_TYPES, slots, "any")
        _checks.tensor("topk_weights", weights, device, _checks.FLOAT, slots)
        _checks.optional("out", out, device, (x.dtype,), (shape.tokens, hidden), "rows")
        if ready is not None:
            gate.words_check(ready, device, len(x), shape.stride)
        flags = _library.WEIGHTED | _library.NEW_WEIGHTS
        self._summing = Summing(
            x, out, flags, gate.sms, 0, bool(halves), ready_rows=gate.rows, ready_value=gate.value
        )
        self._sums = blank(x.dtype, shape.tokens, hidden)
        self._id_type = shape.id_dtype
        self._converts = ids.dtype != self._id_type or not ids.is_contiguous()

    def run(
        self,
        core: ferry.Group,
        plan: Plan,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        out: Tensor | None,
        wait_ns: Tensor | None,
        ready: Tensor | None,
    ) -> tuple[Tensor, Finish | None]:
        if out is None:
            out = core.allocator()(*self._sums)
        if self._converts:
            ids = ids.to(self._id_type).contiguous()
        return out, self._summing.combine(
            core, plan.route, x, out, weights, ids, wait_ns, ready=ready
        )
