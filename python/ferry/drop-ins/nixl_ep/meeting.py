"""NIXL EP has one call to found a group, to join one and to admit to one. The store tells which."""

import itertools
import os
import secrets
import time
from typing import Any

from ferry._bootstrap import Peers

WAIT_SECONDS = 300
_RUNNING, _SECRET = "nixl_ep/running", "nixl_ep/secret"


def _await_any(store: Any, *choices: list[str]) -> list[str]:
    """The first of these whose keys are all there. The store's own wait would hold up others."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := next((keys for keys in choices if store.check(keys)), None)):
        if time.monotonic() > deadline:
            absent = [key for key in choices[-1] if not store.check([key])]
            raise TimeoutError(f"a rank has not connected in {WAIT_SECONDS} s: no keys {absent}")
        time.sleep(0.005)
    return found


def is_running(store: Any, rank: int, ranks: list[int]) -> bool:
    """For a rank without a group. False once all of `ranks` have turned out to have none."""
    # One that is to join may come before the founders have met, but it names more ranks.
    keys = {each: f"nixl_ep/new/{len(ranks)}/{each}" for each in ranks}
    store.set(keys[rank], b"1")
    return _await_any(store, [_RUNNING], list(keys.values())) == [_RUNNING]


def running_tell(store: Any, secret: str) -> None:
    if not os.environ.get("NIXL_EP_SECRET"):
        store.set(_SECRET, secret)
    store.set(_RUNNING, b"1")


def secret_from(store: Any) -> str:
    """Without the variable, whoever can read the store holds it. The first to ask makes it."""
    given = os.environ.get("NIXL_EP_SECRET")
    return given or store.compare_set(_SECRET, "", secrets.token_hex(16)).decode()


def founders(store: Any, rank: int, ranks: list[int]) -> Peers:
    if ranks != list(range(len(ranks))):
        raise ValueError(f"the first ranks to connect are {ranks}: expected 0 to {len(ranks) - 1}")
    rounds = itertools.count()

    def gather(mine: bytes) -> bytes:
        nth = next(rounds)
        keys = [f"nixl_ep/founding/{nth}/{each}" for each in ranks]
        store.set(keys[rank], mine)
        return b"".join(store.multi_get(_await_any(store, keys)))

    return Peers(rank, len(ranks), gather)
