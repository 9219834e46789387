"""A V2 dispatch with a handle, in the layout that its route was not made for."""

from collections.abc import Callable

import torch
from torch import Tensor

from ferry._transfer import Arrivals

from .handles import EPHandle


def _take(source: Tensor, rows: Tensor, by_column: bool = False) -> Tensor:
    """Bit for bit, in any dtype. With no rows to take from, all that are asked for are spare."""
    count, width = len(rows), source.shape[1]
    if by_column:
        out = source.new_empty(width, (count + 3) // 4 * 4).t()[:count]
    else:
        out = source.new_empty(count, width)
    if len(source):
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[out.element_size()]
        out.view(bits).copy_(source.view(bits)[rows])
    return out


def _unexpand(handle: EPHandle, out: Arrivals, by_column: bool) -> Arrivals:
    """From a row for each token and expert, to one for each token."""
    x, scales, _, weights = out
    rows, places = handle.token_rows(), handle.places
    assert places is not None
    starts = handle.psum_num_recv_tokens_per_expert - handle.num_unaligned_recv_tokens_per_expert
    ids = torch.where(places < 0, -1, torch.bucketize(places, starts, right=True) - 1)
    if weights is not None:
        slots = places.clamp(0, max(len(weights) - 1, 0)).flatten().long()
        weights = torch.where(places < 0, 0, _take(weights[:, None], slots).view_as(places))
    scales = None if scales is None else _take(scales, rows, by_column)
    return _take(x, rows), scales, ids.to(handle.topk_idx.dtype), weights


def unexpanding(
    dispatch: Callable[..., Arrivals], handle: EPHandle, by_column: bool
) -> Callable[..., Arrivals]:
    return lambda *args: _unexpand(handle, dispatch(*args), by_column)
