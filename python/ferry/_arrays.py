"""Registered arrays as tensors.

Only a collective call can free an array, and garbage collection is not one. So a tensor's storage
holds a `Lease`, and the library's group, which maps the memory, lasts for as long as any lease.
"""

import contextlib
import ctypes
import gc
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _library
from ._library import lib

#: `Group.ask`.
Ask = Callable[..., None]


class Life:
    """The library's group is destroyed with the last reference to this."""

    def __init__(self, address: int | None, poll: object) -> None:
        # A tensor may be read until the very end, and the library sees to a group at exit.
        weakref.finalize(self, lambda _poll: lib.ferry_group_destroy(address), poll).atexit = False


class Lease:
    def __init__(self, life: Life, address: int, size: int) -> None:
        self.life, self.address, self.size = life, address, size


def _point(tensor: Tensor, lease: Lease, *layout: Any) -> Tensor:
    """torch keeps a storage's attributes for as long as any tensor has that storage."""
    storage: Any = torch._C._construct_storage_from_data_pointer(
        lease.address, tensor.device, lease.size
    )
    storage.ferry_lease = lease
    with torch.no_grad():
        return tensor.set_(storage, *layout)


def _refuse(ask: Ask, function: Any, *args: Any) -> None:
    """Makes the call with what the library refuses, so that it fails on the others at once."""
    with contextlib.suppress(_library.Error):
        ask(function, *args)


def _sizes_of(size: Sequence[Any]) -> list[int]:
    if len(size) == 1 and isinstance(size[0], (tuple, list)):
        size = size[0]
    return [_checks.whole("size", length, most=1 << 40) for length in size]


def allocate(
    ask: Ask, life: Life, device: torch.device, size: Sequence[Any], dtype: torch.dtype
) -> Tensor:
    address = ctypes.c_void_p()
    try:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype is {dtype!r}: expected a torch.dtype")
        sizes = _sizes_of(size)
        needed = _checks.whole("size, in bytes,", math.prod(sizes) * dtype.itemsize, most=1 << 40)
    except (TypeError, ValueError):
        _refuse(ask, lib.ferry_array_alloc, 0, address)
        raise
    ask(lib.ferry_array_alloc, needed or 1, address)
    assert address.value
    # It outlives the block that made it, and a tensor of inference mode could not change outside.
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=dtype, device=device)
        return _point(tensor, Lease(life, address.value, needed), 0, sizes)


def free(ask: Ask, life: Life, tensor: Tensor) -> None:
    lease = None
    if isinstance(tensor, Tensor):
        lease = getattr(tensor.untyped_storage(), "ferry_lease", None)
    if lease is None or lease.life is not life:
        _refuse(ask, lib.ferry_array_free, None)
        raise ValueError("tensor is not from this group's empty(), or has been freed")
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    address, size, held = lease.address, lease.size, weakref.ref(lease)
    del lease
    try:
        with torch.no_grad():
            tensor.set_(torch.UntypedStorage(0, device=tensor.device))
        if held():
            gc.collect()
        if held():
            _refuse(ask, lib.ferry_array_free, None)
            raise ValueError("tensor shares its memory with another, such as a view: delete that")
        ask(lib.ferry_array_free, address)
    except BaseException:
        _point(tensor, held() or Lease(life, address, size), *layout)
        raise
