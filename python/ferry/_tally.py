"""Where a rank's own tokens would go."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._blanks import blank
from ._library import lib
from ._shape import Routing, Shape
from .group import Group


class Tallying:
    """Calls of ferry_tally() on ids like these."""

    def __init__(self, group: Group, ids: Tensor, experts: int) -> None:
        tokens, topk = ids.shape
        self._route = Routing(Shape(tokens, 0, experts, topk, ids.element_size())).kept(0, 0, 0)
        self._sizes = group.ranks, group.nodes, experts
        self._counts = blank(torch.int32, sum(self._sizes))
        self._in_rank = blank(torch.bool, tokens, group.ranks)

    def run(self, group: Group, ids: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """Local: the counts by rank, node and expert, and bool [tokens, ranks]."""
        new = group.allocator()
        counts = new(*self._counts)
        in_rank: Any
        if torch.is_inference_mode_enabled():
            # Tensors of that mode do not count their changes.
            with torch.inference_mode(False):
                in_rank = new(*self._in_rank)
        else:
            in_rank = new(*self._in_rank)
        in_rank.tallied = True
        arrays = ids.data_ptr(), counts.data_ptr(), in_rank.data_ptr()
        group.ask(lib.ferry_tally, self._route, *arrays, group.stream())
        # Autograd need not track these as views, which is all that "unsafe" means.
        return counts.unsafe_split_with_sizes(self._sizes), in_rank


def is_as_tallied(in_rank: Tensor) -> bool:
    """Whether it came from a tally, and has not been changed."""
    return getattr(in_rank, "tallied", False) and not in_rank._version
