"""A route's description, and the sizes that follow from it."""

import ctypes
import functools
import struct
from typing import NamedTuple

from . import _library
from ._library import lib
from .group import Group, groups

#: A route's size, and a `Shape` in its places. This is faster than ctypes' constructor.
_ROUTE = struct.Struct(f"9I{_library.Route.own_topk.offset - _library.Route.rows.offset}xI44x")


class Shape(NamedTuple):
    """A route's description, as in `struct ferry_route`."""

    tokens: int
    max_tokens: int
    experts: int
    topk: int
    id_bytes: int = 8
    layout: int = _library.PER_RANK
    align: int = 1
    stride: int = 0
    own_topk: int = 0


def local_experts(group: Group, experts: int) -> int:
    return experts // group.ranks + (group.rank < experts % group.ranks)


def worst_rows(group: Group, shape: Shape) -> int:
    """The most rows that can arrive, if no token names an expert twice."""
    tokens, local = group.ranks * shape.max_tokens, local_experts(group, shape.experts)
    if shape.layout == _library.PER_RANK:
        return tokens
    rows = tokens * min(shape.topk, local) + (shape.align - 1) * local
    return (rows + shape.align - 1) // shape.align * shape.align


@functools.cache
def part_growth(number: int, experts: int, topk: int, layout: int) -> list[tuple[int, int]]:
    """For the send part and the receive part: bytes to start with, and bytes for each token."""
    few, many = 1024, _library.MAX_TOKENS
    send, recv, sizes = ctypes.c_size_t(), ctypes.c_size_t(), []
    for tokens in few, many:
        route = route_of(Shape(tokens, 0, experts, topk, layout=layout))
        route.rows = tokens
        groups[number].ask(lib.ferry_route_bytes, route, send, recv)
        sizes.append((send.value, recv.value))
    return [(low, (high - low) // (many - few) + 1) for low, high in zip(*sizes, strict=True)]


def part_bytes(group: Group, shape: Shape, received: int = 0) -> tuple[int, int]:
    """Bounds on a route's two parts. Being linear, they also serve for torch.compile's symbols."""
    send, recv = part_growth(group.number, int(shape.experts), int(shape.topk), shape.layout)
    return send[0] + send[1] * shape.tokens, recv[0] + recv[1] * received


def route_of(shape: Shape) -> _library.Route:
    return _library.Route.from_buffer_copy(_ROUTE.pack(_ROUTE.size, *shape))
