"""A group, and all its calls but those that move tokens."""

import ctypes
import itertools
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from . import _arrays, _checks, _creation, _library
from ._blanks import Allocator, allocators
from ._bootstrap import peers_of, refusal_shared
from ._compiler import anchors_on
from ._forms import Forms
from ._handle import Handle
from ._library import lib
from ._signals import poll_for
from ._stats import Stats, stats_of
from ._store import Store, store_of
from .profile import Profile, read

#: Operators can take numbers but no objects.
groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def window_bytes(ranks: int) -> int:
    """The most memory that a rank takes if its group is given no shape, as the variables stand."""
    found = ctypes.c_uint64()
    if result := lib.ferry_window_bytes(_checks.whole("ranks", ranks), found):
        raise _library.failure(result)
    return found.value


class Group(Handle):
    """Ranks that dispatch and combine together. Creating one is collective.

    `group` is a torch.distributed group (the world by default), a DeviceMesh of one dimension or an
    mpi4py communicator, and serves during creation only. `device` is the current GPU by default, or
    the CPU if there is none. The other options are as in `struct ferry_opts`; 0 leaves each to its
    variable. The window follows the largest `max_tokens` and `hidden` that any rank gives.

    All ranks make the same calls in the same order. Calls go on the current stream, and any thread
    may make one. While a call blocks, signals' handlers run, and one that raises aborts the group.
    """

    def __init__(
        self,
        group: Any = None,
        device: torch.device | str | int | None = None,
        *,
        provider: str | None = None,
        window_bytes: int = 0,
        timeout_ms: int = 0,
        ranks_per_node: int = 0,
        sms: int = 0,
        max_tokens: int = 0,
        hidden: int = 0,
        masks: bool = False,
        profile: bool = False,
        traps: bool = False,
        signals: int = 0,
        capacity: int = 0,
        secret: str | None = None,
    ) -> None:
        self._raised = []
        poll = poll_for(self._raised)
        with refusal_shared(group):
            self.device = _creation.device_of(device)
            opts = _creation.opts_of(
                *(self.device, poll, provider, secret),
                window_bytes=window_bytes,
                timeout_ms=timeout_ms,
                ranks_per_node=ranks_per_node,
                sms=sms,
                max_tokens=max_tokens,
                hidden=hidden,
                masks=int(bool(masks)),
                profile=int(bool(profile)),
                traps=int(bool(traps)),
                signals=signals,
                capacity=capacity,
            )
        self._adopt(_creation.create(opts, peers_of(group, self.device), self._raised), opts, poll)

    @classmethod
    def join(
        cls,
        store: Store,
        rank: int,
        secret: str,
        device: torch.device | str | int | None = None,
        *,
        provider: str | None = None,
        timeout_ms: int = 0,
        sms: int = 0,
        profile: bool = False,
        wait_ms: int = 0,
    ) -> "Group":
        """Takes a free place in a running group, or that of a rank which is gone.

        It blocks until the others `admit` it by the same torch.distributed.Store, for `wait_ms` or
        5 minutes. Its first call is the one that they make after they have lifted their masks.
        """
        self = cls.__new__(cls)
        self._raised, self.device = [], _creation.device_of(device)
        poll = poll_for(self._raised)
        numbers = {
            "rank": rank,
            "timeout_ms": timeout_ms,
            "sms": sms,
            "profile": int(bool(profile)),
        }
        opts = _creation.opts_of(self.device, poll, provider, secret, **numbers)
        self._adopt(_creation.join(opts, store, wait_ms, self._raised), opts, poll)
        return self

    def _adopt(self, handle: ctypes.c_void_p, opts: _library.Opts, poll: object) -> None:
        self._hold(handle, poll)
        self.rank: int = opts.rank
        #: Free places count too.
        self.ranks: int = opts.capacity or opts.ranks
        #: The most tokens of a call that any rank expects, or 0.
        self.max_tokens: int = opts.max_tokens
        #: Of the calls that overlap the caller's work. CPU ranks have none.
        self.comm_stream: torch.cuda.Stream | None = None
        if self._index is not None:
            self.comm_stream = torch.cuda.Stream(self.device, priority=-1)
        self._allocators = allocators(self.device)
        self.forms = Forms()
        nodes = (ctypes.c_uint32 * self.ranks)()
        self.ask(lib.ferry_group_nodes, nodes)
        #: Each rank's node.
        self.node_of: list[int] = list(nodes)
        self.nodes = max(self.node_of) + 1
        self._anchors = anchors_on(self.device)
        self.number = next(_numbers)
        groups[self.number] = self

    def __deepcopy__(self, _: object) -> "Group":
        """Only a collective call could make another, so copies of its holders share it."""
        return self

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def barrier(self) -> None:
        """Ends on each rank's stream once every rank's stream has reached it."""
        self.enqueue(lib.ferry_barrier, ())

    def empty(self, *size: Any, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """Collective and blocking: a tensor that the node's other ranks map, of one size on all.

        A dispatch writes straight into it as `out`, and a combine reads it in place as `x`. Its
        memory stays until `free`, or until both the group and the tensor are gone.
        """
        with self._locks[0]:
            return _arrays.allocate(self.ask, self._life(), self.device, size, dtype)

    def free(self, tensor: torch.Tensor) -> None:
        """Collective and blocking: frees what `empty` gave, and leaves it with no elements.

        It is refused on the whole node while a rank has another tensor on that memory, or an open
        call. No graph that used it may be replayed later.
        """
        with self._locks[0]:
            _arrays.free(self.ask, self._life(), tensor)

    def put(
        self, rank: int, to: torch.Tensor, source: torch.Tensor, signal: int | None = None
    ) -> None:
        """Copies `source` to where `to` lies at `rank`, and then raises that signal there.

        Both are contiguous parts of tensors from `empty`. It follows the current stream alone,
        whose later work may change `source`. Autograd does not see it.
        """
        sizes = _checks.tensor("to", to, self.device, None, [None] * getattr(to, "ndim", 0))
        _checks.tensor("source", source, self.device, (to.dtype,), sizes)
        number = _library.NO_SIGNAL if signal is None else _checks.whole("signal", signal)
        places = to.data_ptr(), 0, source.data_ptr(), 0
        rank = _checks.whole("rank", rank)
        self._unlocked(lib.ferry_put, rank, *places, to.nbytes, number, self.stream())

    def signal(self, rank: int, signal: int) -> None:
        """Raises it at `rank`, once all earlier puts to that rank are in place."""
        rank, signal = _checks.whole("rank", rank), _checks.whole("signal", signal)
        self._unlocked(lib.ferry_put, rank, None, 0, None, 0, 0, signal, self.stream())

    def wait(self, rank: int, signal: int, count: int = 1) -> None:
        """Holds the current stream until `rank` has raised that signal `count` more times.

        On a GPU, a wait that fails shows only in `check`, unless the group `traps`.
        """
        rank, signal = _checks.whole("rank", rank), _checks.whole("signal", signal)
        self._unlocked(lib.ferry_wait, rank, signal, _checks.whole("count", count), self.stream())

    def masked(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """int32 [ranks], with 1 for each rank that this one has masked. In stream order."""
        if out is None:
            out = torch.empty(self.ranks, dtype=torch.int32, device=self.device)
        _checks.tensor("out", out, self.device, _checks.INT, (self.ranks,))
        self.enqueue(lib.ferry_mask_query, (out.data_ptr(), None))
        return out

    def mask(self, rank: int) -> None:
        """Goes on without a rank, and does not wait for its deadline. In stream order."""
        self.enqueue(lib.ferry_mask_set, (_checks.whole("rank", rank, 0, self.ranks - 1),))

    def clear_masks(self) -> None:
        """Collective and blocking: admits the ranks that call it within a deadline."""
        self.enqueue(lib.ferry_mask_clear, ())

    def reset_masks(self) -> None:
        """Local: lifts all masks. The next call admits the ranks that have done the same."""
        self.enqueue(lib.ferry_mask_reset, ())

    def admit(self, store: Store, ranks: Iterable[int], *, wait_ms: int = 0) -> None:
        """Blocks until new processes have joined in these places. They stay masked.

        Other threads may go on with their calls and replays, but may not capture.
        """
        places = [_checks.whole("a rank", rank, 0, self.ranks - 1) for rank in ranks]
        # A store's failure is no signal's, and must not abort another thread's call.
        raised: list[BaseException] = []
        args = store_of(store, wait_ms, raised), (ctypes.c_uint32 * len(places))(*places)
        try:
            self._unlocked(lib.ferry_group_admit, *args, len(places))
        except _library.Error as failure:
            raise (raised[0] if raised else failure) from None

    def stats(self) -> Stats:
        return stats_of(partial(self.ask, lib.ferry_group_stats, at_once=True))

    def profile(self) -> Profile:
        """The calls that have ended, with `profile=True` or FERRY_PROFILE. Synchronise first."""
        return read(partial(self.ask, lib.ferry_group_profile), self.ranks, self.stats().nics)

    def allocator(self) -> Allocator:
        """The fastest that gives tensors on the group's device, on this thread and for now."""
        is_current = self._index is None or torch._C._cuda_getDevice() == self._index
        return self._allocators[not is_current]
