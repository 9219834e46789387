"""What both buffers are: a ferry group, and a stream on which its calls can overlap others."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import ferry
from ferry import _checks
from ferry._bootstrap import refusal_shared
from ferry._transfer import Arrivals

from ..utils.compiler import uncompiled
from ..utils.event import EventOverlap
from .combining import Adding
from .handles import origin_of
from .hints import Expected
from .overlap import Event, placed
from .plan import Plan

Handle = TypeVar("Handle")
Rows = Tensor | tuple[Tensor, Tensor]
#: Whether a call is asynchronous, its previous event, whether it allocates aside, another event.
When = tuple[bool, Event, bool, Event]


def timeout_of(timeout_ms: int) -> int:
    """For a group: 0 if the variable is set, which wins."""
    return 0 if os.environ.get("FERRY_TIMEOUT_MS", "").strip() else timeout_ms


class Runtime:
    """The little of DeepEP's compiled object that callers touch."""

    def __init__(self, core: ferry.Group) -> None:
        self._core = core

    def destroy(self) -> None:
        self._core.destroy()

    def is_available(self) -> bool:
        return self._core.alive

    def get_num_rdma_ranks(self) -> int:
        return self._core.nodes

    def get_rdma_rank(self) -> int:
        return self._core.node_of[self._core.rank]


def core_of(
    group: Any, asked_bytes: int, expected: Expected, timeout_ms: int = 0, masks: bool = False
) -> ferry.Group:
    """Collective. Variables win over arguments, which callers seldom mean for ferry.

    The window follows the shape that is expected. Without one, a caller that asks for more than the
    default window gets it, as far as ferry can use it.
    DeepEP's callers never ask whether a call has failed, so without masks a failure traps.
    """
    with refusal_shared(group):
        default = ferry.window_bytes(2048)
    larger = asked_bytes > default and not os.environ.get("FERRY_WINDOW_BYTES", "").strip()
    return ferry.Group(
        group,
        window_bytes=asked_bytes if larger and not all(expected) else 0,
        max_tokens=expected.max_tokens,
        hidden=expected.hidden,
        timeout_ms=timeout_of(timeout_ms),
        masks=masks,
        traps=not masks,
    )


class Base:
    def __init__(self, core: ferry.Group) -> None:
        #: The ferry group, whose check() and stats() may be of use.
        self.core = core
        self.runtime: Runtime | None = Runtime(self.core)
        self._device, self._forms = self.core.device, self.core.forms
        self._stream = self.core.comm_stream

    @uncompiled
    def destroy(self) -> None:
        self.core.destroy()
        self.runtime = None

    def get_comm_stream(self) -> Any:
        return self._stream or torch.cpu.current_stream()

    def _empty(self, dtype: torch.dtype, *size: int) -> Tensor:
        """torch parses loose sizes much faster than a tuple of them."""
        return torch.empty(*size, dtype=dtype, device=self._device)

    def _rows_check(self, x: Any, scales: Any, tokens: int | None = None) -> int:
        """Returns the tokens."""
        tokens, _ = _checks.tensor("x", x, self._device, None, (tokens, None), "rows")
        _checks.scales("x[1], the scales,", scales, self._device, tokens)
        return tokens

    def _local_experts(self, name: str, experts: Any) -> int:
        if _checks.whole(name, experts, 1) % self.core.ranks:
            raise ValueError(f"{name} is {experts}: expected a multiple of {self.core.ranks} ranks")
        return int(experts) // self.core.ranks

    def _combine(
        self,
        plan: Plan,
        x: Tensor,
        weights: Tensor | None,
        bias: Any,
        flags: int,
        sms: int,
        when: When,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Adds each token's rows, unweighted. `weights` is a second payload."""
        core, biases, overlap = self.core, _checks.biases(bias), EventOverlap()
        options = plan.front.shape, plan.back.rows, flags, sms
        form = self._forms.of(Adding, core, options, x, weights, *biases)
        out, back = placed(form.run, self._stream, overlap, *when)(core, plan, x, weights, biases)
        return out, back, overlap


def handle_of(handle: Any, kind: type[Handle], source: str) -> Handle:
    """Also from a tuple of a V1 handle's items."""
    whole = handle if isinstance(handle, kind) else origin_of(handle)
    if not isinstance(whole, kind):
        raise TypeError(f"handle is {type(handle).__name__}: expected what {source} returned")
    return whole


def pair_of(x: Any) -> Sequence[Any]:
    """`x` is rows, or a pair of rows and their scales."""
    if not isinstance(x, (tuple, list)):
        return x, None
    if len(x) != 2:
        raise ValueError(f"x has {len(x)} parts: expected a tensor, or rows and their scales")
    return x


def rows_of(out: Arrivals) -> Rows:
    return out[0] if out[1] is None else (out[0], out[1])
