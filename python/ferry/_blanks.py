"""Tensors that are described once and allocated at every call."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

#: Plain ints in a plain tuple: torch.Size will not do.
Sizes = tuple[int, ...]
#: Sizes, strides and dtype.
Blank = tuple[Sizes, Sizes, torch.dtype]
Allocator = Callable[[Sizes, Sizes, torch.dtype], Tensor]


def blank(dtype: torch.dtype, *size: int) -> Blank:
    """A contiguous one. Only its first size may be a symbol that depends on data."""
    strides = [1]
    for length in size[:0:-1]:
        strides.append(strides[-1] * length)
    return size, tuple(strides[::-1]), dtype


@functools.cache
def allocators(device: torch.device) -> tuple[Allocator, Allocator]:
    """One for when `device` is the current one, and one for any time.

    The first is that of torch.compile's own code. It parses no arguments, which halves the cost.
    """

    def anywhere(size: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(size, strides, dtype=dtype, device=device)

    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", anywhere), anywhere
