"""The memory of `get_local_buffer_tensor`, which callers mostly ask for only to clear it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

#: What leaves untouched memory as it is, and does not depend on where that lies.
_HARMLESS = {
    *(Tensor.zero_, Tensor.numel, Tensor.size, Tensor.dim, Tensor.element_size, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "nbytes")),
}


class Untouched(Tensor):
    """One zero at a stride of 0. Any other use first turns it into the view that it stands for."""

    _allocate: Callable[[], Tensor]

    @staticmethod
    def of(zero: Tensor, size: torch.Size, allocate: Callable[[], Tensor]) -> Tensor:
        untouched = zero.expand(size).as_subclass(Untouched)
        untouched._allocate = allocate
        return untouched

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function not in _HARMLESS:
                for each in tree_leaves((args, kwargs)):
                    if isinstance(each, Untouched):
                        plain: Tensor = each
                        plain.data, plain.__class__ = each._allocate(), Tensor
            return function(*args, **kwargs)
