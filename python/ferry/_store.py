"""A key-value store, as the library takes one for a join."""

import ctypes
from typing import Any, Protocol

from . import _checks, _library


class Store(Protocol):
    """The part of torch.distributed.Store that ferry uses."""

    def set(self, key: str, value: Any, /) -> object: ...

    def check(self, keys: list[str], /) -> bool: ...

    def get(self, key: str, /) -> bytes: ...


def secret_of(secret: str | None) -> bytes | None:
    if secret is not None and not isinstance(secret, str):
        raise TypeError(f"secret is {type(secret).__name__}: expected str")
    if secret and "\0" in secret:
        raise ValueError("secret has a NUL, at which it would end")
    return None if secret is None else secret.encode()


def store_of(store: Store, timeout_ms: int, raised: list[BaseException]) -> _library.Store:
    """What the store raises cannot pass through C, and goes into the list."""
    if not all(hasattr(store, name) for name in ("set", "check", "get")):
        raise TypeError(f"store is {type(store).__name__}: expected a torch.distributed.Store")

    def write(key: bytes, value: int, size: int, _context: int) -> int:
        try:
            store.set(key.decode(), ctypes.string_at(value, size))
        except BaseException as problem:
            raised.append(problem)
        return len(raised)

    def read(key: bytes, value: int, room: int, _context: int) -> int:
        try:
            found = store.get(key.decode()) if store.check([key.decode()]) else b""
            ctypes.memmove(value, found, min(len(found), room))
        except BaseException as problem:
            raised.append(problem)
            return -1
        return len(found)

    limit = _checks.whole("wait_ms", timeout_ms, most=2**32 - 1)
    callbacks = _library.StoreSet(write), _library.StoreGet(read)
    return _library.Store(ctypes.sizeof(_library.Store), limit, *callbacks)
