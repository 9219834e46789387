"""A route and its memory: one block of words, or two if the host waits for the counts between."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import ferry
from ferry import _library
from ferry._shape import EXTENT_BYTES, Routing, Shape, local_experts, part_bytes

WORD = 4
#: The host's, by rank and by expert.
Counts = tuple[Sequence[int], Sequence[int]]


def _aligned(size: int, to: int = 256) -> int:
    return (size + to - 1) & -to


class Front:
    """What is needed before the rows are known: the send part, and then the `wanted` tables.

    Those are optional outputs of `struct ferry_route`, by their names there. With `traces`, the
    dispatch also notes each row's source.
    """

    def __init__(
        self,
        core: ferry.Group,
        shape: Shape,
        wanted: Iterable[str] = (),
        rank_period: int = 0,
        expert_align: int = 0,
        traces: bool = True,
    ) -> None:
        self.traces = traces
        self.shape, self.routing = shape, Routing(shape, rank_period, expert_align)
        self.local = local = local_experts(core, shape.experts)
        words = {
            "rank_tokens": core.ranks,
            "expert_rows": local,
            "source_rows": local * core.ranks,
            "rank_sums": rank_period,
            "expert_ends": local,
            "ids_copy": shape.tokens * shape.topk * shape.id_bytes // WORD,
            "section_sizes": local * EXTENT_BYTES // WORD,
            "rows_needed": EXTENT_BYTES // WORD,
        }
        #: In words.
        self.tables: dict[str, slice] = {}
        # In bytes. 0 is where the send part is, and so means none.
        offsets, end = dict.fromkeys(words, 0), part_bytes(core, shape)[0]
        for name in wanted:
            offsets[name] = at = _aligned(end, 16)
            end = at + WORD * words[name]
            self.tables[name] = slice(at // WORD, end // WORD)
        self._offsets, self.bytes = tuple(offsets.values()), _aligned(end)
        self.blank = (self.bytes // WORD,), (1,), torch.int32

    def route(
        self, rows: int, send: int, recv: int, totals: Tensor | None, counts: Tensor | None = None
    ) -> bytes:
        """`counts` takes expert_rows in place of a table."""
        rank_tokens, expert_rows, source_rows, rank_sums, expert_ends, ids_copy, sizes, needed = (
            self._offsets
        )
        return self.routing.new(
            rows,
            send,
            recv,
            rank_tokens and send + rank_tokens,
            expert_rows and send + expert_rows if counts is None else counts.data_ptr(),
            source_rows and send + source_rows,
            0,
            rank_sums and send + rank_sums,
            expert_ends and send + expert_ends,
            0 if totals is None else totals.data_ptr(),
            ids_copy and send + ids_copy,
            sizes and send + sizes,
            needed and send + needed,
        )


class Back:
    """What grows with the rows, from byte `start` of a block: receive part, sources and places."""

    def __init__(self, core: ferry.Group, front: Front, rows: int, start: int) -> None:
        shape = front.shape
        tokens = min(rows, core.ranks * shape.max_tokens) if shape.max_tokens else rows
        self.rows, self.recv = rows, start
        end = _aligned(start + part_bytes(core, shape, tokens)[1])
        #: 0 means none. Only V2's expanded layout needs places.
        self.sources = self.places = 0
        if front.traces:
            self.sources, end = end, end + 2 * WORD * rows
        if front.traces and shape.layout == _library.PER_EXPERT and not shape.stride:
            self.places, end = end, end + WORD * tokens * shape.topk
        self.blank = (end // WORD,), (1,), torch.int32

    def traces_in(self, block: int) -> tuple[int, int]:
        """The addresses of the sources and the places, or 0 for none."""
        return self.sources and block + self.sources, self.places and block + self.places


class Plan:
    """A route that has been made. Its memory holds no pointers, so any buffer can use it."""

    __slots__ = "_outside", "back", "counts", "front", "memory", "route"

    def __init__(
        self,
        front: Front,
        back: Back,
        memory: tuple[Tensor, ...],
        route: bytes,
        outside: object = None,
        counts: Counts | None = None,
    ) -> None:
        """`outside` keeps whatever else `route` points to."""
        self.front = front
        self.back = back
        self.memory = memory
        self.route = route
        self._outside = outside
        self.counts = counts

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        memory, back = copy.deepcopy(self.memory, memo), self.back
        send, recv = memory[0].data_ptr(), memory[-1].data_ptr() + back.recv
        route = self.front.routing.kept(back.rows, send, recv)
        return Plan(self.front, back, memory, route, None, self.counts)

    def table(self, name: str) -> Tensor:
        return self.memory[0][self.front.tables[name]]

    def sources(self) -> Tensor:
        """[rows, 2]: each row's source rank and token."""
        return self._matrix(self.back.sources, self.back.rows, 2)

    def places(self, tokens: int) -> Tensor:
        """[tokens received, topk]: each slot's row, or -1."""
        return self._matrix(self.back.places, tokens, self.front.shape.topk)

    def _matrix(self, at: int, rows: int, columns: int) -> Tensor:
        return self.memory[-1][at // WORD : at // WORD + rows * columns].view(rows, columns)
