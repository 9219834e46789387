"""Checks of arguments. Each error names the argument, as its caller knows it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ._library import MAX_TOPK

ID_TYPES = (torch.int64, torch.int32)
BF16 = (torch.bfloat16,)
FLOAT = (torch.float32,)
INT = (torch.int32,)


def whole(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    """ctypes would cut a number down to its field in silence."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}: expected an integer") from None
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}: the limits are {least} and {most}")
    return number


def tensor(
    name: str,
    value: Any,
    device: torch.device,
    dtypes: Sequence[torch.dtype] | None,
    shape: Sequence[int | None],
    strides: str = "dense",
) -> torch.Size:
    """Returns the sizes.

    None in `shape` is any size. `strides` is "dense", "rows" (which may lie apart) or "any".
    """
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}: expected a tensor")
    if dtypes and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}: expected {' or '.join(map(str, dtypes))}")
    if value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the group is on {device}")
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for want, size in zip(shape, sizes):  # noqa: B905
        fits = fits and (want is None or want == size)
    if not fits:
        expected = ", ".join("any" if want is None else str(want) for want in shape)
        raise ValueError(f"{name} has shape {list(sizes)}: expected [{expected}]")
    if strides != "any" and not value.is_contiguous() and not (strides == "rows" and _rows(value)):
        expected = "contiguous rows at one stride" if strides == "rows" else "a contiguous tensor"
        raise ValueError(f"{name} has strides {list(value.stride())}: expected {expected}")
    return sizes


def optional(
    name: str,
    value: Any,
    device: torch.device,
    dtypes: Sequence[torch.dtype] | None,
    shape: Sequence[int | None],
    strides: str = "dense",
) -> None:
    if value is not None:
        tensor(name, value, device, dtypes, shape, strides)


def ids(name: str, value: Any, device: torch.device, tokens: int | None = None) -> torch.Size:
    sizes = tensor(name, value, device, ID_TYPES, (tokens, None))
    if not 1 <= sizes[1] <= MAX_TOPK:
        raise ValueError(f"{name} has shape {list(sizes)}: a token has 1 to {MAX_TOPK} experts")
    return sizes


def biases(value: Any) -> Sequence[Any]:
    """Makes a pair of None, a tensor, or a pair of which either may be None."""
    if not isinstance(value, (tuple, list)):
        return value, None
    if len(value) > 2:
        raise ValueError(f"bias has {len(value)} tensors: expected one or two")
    return (*value, None, None)[:2]


def scales(name: str, value: Any, device: torch.device, tokens: int) -> None:
    if value is not None:
        tensor(name, value, device, None, (tokens, None), "any")
        if value.element_size() > 4:
            raise TypeError(f"{name} has dtype {value.dtype}: expected one of 1, 2 or 4 bytes")


def _rows(value: torch.Tensor) -> bool:
    *outer, row, column = value.stride()
    return (
        column == 1
        and row >= value.shape[-1]
        and all(step == row * value.shape[-2] for step in outer)
    )
