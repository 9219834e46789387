"""Python runs a signal's handler only between bytecodes, so a call that blocks must run some."""

from collections.abc import Generator

from . import _library


def _turns(raised: list[BaseException]) -> Generator[int, object, None]:
    """A handler would raise before a function could enter its `try`. This never leaves its own."""
    while True:
        try:
            while True:
                yield len(raised)
        except GeneratorExit:
            return
        except BaseException as problem:
            raised.append(problem)


def poll_for(raised: list[BaseException]) -> object:
    """A group's `poll`. What a handler raises goes into the list, and aborts the group."""
    turns = _turns(raised)
    next(turns)
    return _library.Poll(turns.send)
