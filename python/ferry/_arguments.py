"""Which arguments of a dispatch go together, and the route that they describe."""

import torch
from torch import Tensor

from . import _checks, _formats, _library, _operators
from ._shape import Shape, worst_rows
from .group import Group


def _rows_of(
    out: Tensor | None,
    out_scales: Tensor | None,
    x: Tensor,
    scales: Tensor | None,
    quantise: str,
    tiled: bool,
    rows: int | None,
) -> int:
    """Checks the caller's own outputs."""
    rows, _ = _checks.tensor("out", out, x.device, None, (rows, None))
    (size, _, dtype), (scale_size, _, scale_dtype) = _operators.arriving(
        x, scales, quantise, tiled, rows
    )
    _checks.tensor("out", out, x.device, (dtype,), size)
    if quantise or scales is not None:
        _checks.optional("out_scales", out_scales, x.device, (scale_dtype,), scale_size)
    elif out_scales is not None:
        raise ValueError("out_scales is given, but there are no scales: pass scales= or fp8=True")
    return _checks.whole("the rows of out", rows)


def _quantising_check(
    quantise: str, tiled: bool, restores: bool, has_outputs: bool, has_scales: bool
) -> None:
    if quantise != "":
        _formats.quantised("quantise", quantise)
    if restores and not quantise:
        raise ValueError("dequantise is set, but nothing is quantised: pass fp8=True or quantise=")
    if restores and (tiled or has_outputs):
        raise ValueError("dequantise excludes tiled_scales, out and out_scales")
    if tiled and not (quantise or has_scales):
        raise ValueError("tiled_scales is set, but there are no scales")


def numbers_of(
    group: Group,
    experts: int,
    per: str,
    align: int,
    max_tokens: int,
    rows: int | None,
    drop: bool,
    sms: int,
    quantise: str,
    tiled: bool,
    restores: bool,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    out: Tensor | None,
    out_scales: Tensor | None,
    global_scale: Tensor | None,
) -> tuple[list[int], int | None]:
    """Checks a dispatch. Returns its route's numbers, and its rows unless it waits for them."""
    device, has_outputs = group.device, out is not None or out_scales is not None
    _quantising_check(quantise, tiled, restores, has_outputs, scales is not None)
    dtypes = _checks.BF16 if quantise else None
    tokens, _ = _checks.tensor("x", x, device, dtypes, (None, None), "rows")
    _checks.optional("global_scale", global_scale, device, _checks.FLOAT, ())
    if global_scale is not None and quantise != "nvfp4":
        raise ValueError("global_scale is given, but only nvfp4 has one")
    slots = _checks.ids("ids", ids, device, tokens)
    _checks.optional("weights", weights, device, _checks.FLOAT, slots)
    _checks.scales("scales", scales, device, tokens)
    if per not in ("expert", "rank"):
        raise ValueError(f"per is {per!r}: expected 'expert' or 'rank'")
    if per == "rank" and align != 1:
        raise ValueError(f"align is {align}, but only rows per expert are aligned")
    if not torch.compiler.is_compiling():
        experts, align = _checks.whole("experts", experts, 1), _checks.whole("align", align, 1)
        max_tokens, sms = _checks.whole("max_tokens", max_tokens), _checks.whole("sms", sms)
        rows = None if rows is None else _checks.whole("rows", rows)
    if has_outputs:
        rows = _rows_of(out, out_scales, x, scales, quantise, tiled, rows)
    layout = _library.PER_EXPERT if per == "expert" else _library.PER_RANK
    if drop and (rows is None or not max_tokens or per != "expert"):
        raise ValueError("drop needs both rows and max_tokens, and per='expert'")
    flags = _library.DROP if drop else 0
    shape = Shape(
        tokens, max_tokens, experts, slots[1], ids.element_size(), layout, align, 0, 0, flags
    )
    if rows is None and max_tokens:
        rows = worst_rows(group, shape)
        if not torch.compiler.is_compiling():
            _checks.whole("the rows for max_tokens", rows)
    return [group.number, sms, *shape], rows


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def gradients_check(x: Tensor, scales: Tensor | None, delivers_codes: bool) -> None:
    if needs_grad(x) and delivers_codes:
        raise TypeError(
            "x requires a gradient, which quantised rows cannot carry: pass dequantise=True"
        )
    if needs_grad(x) and x.dtype not in _formats.SUMMED:
        raise TypeError(
            f"x requires a gradient, which {x.dtype} rows cannot carry: "
            "pass x.bfloat16(), x.half() or x.float()"
        )
    if needs_grad(scales):
        raise TypeError("scales require a gradient, which they cannot carry: send BF16 rows")


def in_place_check(name: str, traced: bool, *tensors: Tensor | None) -> None:
    if traced:
        raise RuntimeError(
            f"{name} cannot be given under torch.compile or another tracer, which would not see it "
            "change: leave it out, or make the call in a function with torch.compiler.disable"
        )
    if needs_grad(*tensors):
        raise RuntimeError(
            f"{name} cannot be given while x, weights or out requires a gradient: leave it out, or "
            "make the call under torch.no_grad()"
        )
