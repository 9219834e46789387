"""A route's description, and the sizes that follow from it."""

import ctypes
import functools
import struct
from typing import NamedTuple

import torch

from . import _library
from ._forms import plain
from ._library import lib
from .group import Group, groups

_HEAD, _FLAGS, _TAIL = struct.Struct("9I"), struct.Struct("2I"), struct.Struct("I 4x 2I")
_NEW = struct.Struct("36s I 6P 8s 8x 2P 16s 4P")
_KEPT = struct.Struct("36s I 2P 32x 8s 24x 16s 32x")
#: Of each number in `section_sizes` and `rows_needed`.
EXTENT_BYTES = 8


@plain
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
    flags: int = 0

    @property
    def id_dtype(self) -> torch.dtype:
        return torch.int64 if self.id_bytes == 8 else torch.int32

    @property
    def padding(self) -> int:
        """The flag that clears it, if there is any."""
        return _library.ZERO_PAD if self.align > 1 else 0


class Routing:
    """Packs `struct ferry_route` for a shape. The parts and the counts are addresses."""

    def __init__(self, shape: Shape, rank_period: int = 0, expert_align: int = 0) -> None:
        self._head = _HEAD.pack(_NEW.size, *shape[:-2])
        self._flags = _FLAGS.pack(shape.flags, EXTENT_BYTES)
        self._tail = _TAIL.pack(shape.own_topk, rank_period, expert_align)

    def new(
        self,
        rows: int,
        send_part: int,
        recv_part: int,
        rank_tokens: int = 0,
        expert_rows: int = 0,
        source_rows: int = 0,
        starts: int = 0,
        rank_sums: int = 0,
        expert_ends: int = 0,
        expert_totals: int = 0,
        ids_copy: int = 0,
        section_sizes: int = 0,
        rows_needed: int = 0,
    ) -> bytes:
        return _NEW.pack(
            self._head,
            rows,
            send_part,
            recv_part,
            rank_tokens,
            expert_rows,
            source_rows,
            starts,
            self._flags,
            section_sizes,
            rows_needed,
            self._tail,
            rank_sums,
            expert_ends,
            expert_totals,
            ids_copy,
        )

    def kept(self, rows: int, send_part: int, recv_part: int) -> bytes:
        return _KEPT.pack(self._head, rows, send_part, recv_part, self._flags, self._tail)


def local_experts(group: Group, experts: int) -> int:
    return experts // group.ranks + (group.rank < experts % group.ranks)


def worst_rows(group: Group, shape: Shape) -> int:
    """The most rows that can arrive, if no token names an expert twice."""
    tokens, local = group.ranks * shape.max_tokens, local_experts(group, shape.experts)
    if shape.layout == _library.PER_RANK:
        return tokens
    rows = tokens * min(shape.topk, local) + (shape.align - 1) * local
    return (rows + shape.align - 1) // shape.align * shape.align


@functools.lru_cache(256)
def part_growth(number: int, experts: int, topk: int, layout: int) -> list[tuple[int, int]]:
    """For the send part and the receive part: bytes to start with, and bytes for each token."""
    few, many = 1024, _library.MAX_TOKENS
    send, recv, sizes = ctypes.c_size_t(), ctypes.c_size_t(), []
    for tokens in few, many:
        route = Routing(Shape(tokens, 0, experts, topk, layout=layout)).kept(tokens, 0, 0)
        groups[number].ask(lib.ferry_route_bytes, route, send, recv)
        sizes.append((send.value, recv.value))
    return [(low, (high - low) // (many - few) + 1) for low, high in zip(*sizes, strict=True)]


def part_bytes(group: Group, shape: Shape, received: int = 0) -> tuple[int, int]:
    """Bounds on a route's two parts. Being linear, they also serve for torch.compile's symbols."""
    send, recv = part_growth(group.number, int(shape.experts), int(shape.topk), shape.layout)
    return send[0] + send[1] * shape.tokens, recv[0] + recv[1] * received
