"""A call is checked and described once for each signature, and the result is its form.

A signature is all that a call's arguments are but for their addresses and contents. So a call that
repeats one only looks up its form, allocates, and packs the addresses.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Form = TypeVar("Form")

#: A server has a few for each size of batch. A trainer's sizes may never repeat.
MOST_FORMS = 2048
#: Equal values of these types mean the same, and cannot change. A float would pass for an int.
_PLAIN = {int, bool, str, type(None)}


def plain(kind: type[Form]) -> type[Form]:
    """Lets the values of a type that only ferry makes be options."""
    _PLAIN.add(kind)
    return kind


class Forms:
    """The forms of one group's calls. Threads need no lock, since a form never changes."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Any] = {}

    def __len__(self) -> int:
        return len(self._known)

    def of(
        self, describe: Callable[..., Form], owner: Any, options: tuple[Any, ...], *tensors: Any
    ) -> Form:
        """describe(owner, *options, *tensors), which must keep neither the owner nor a tensor.

        Both are unchecked, and a tensor may be None. What is of an unusual type is described anew
        each time, and mostly refused.
        """
        key: tuple[Any, ...] = describe, options
        usual = True
        for option in options:
            if type(option) not in _PLAIN:
                usual = False
        try:
            for t in tensors:
                if t is None:
                    key += (None,)
                else:
                    key += t.shape, t.dtype, t.device, t.is_contiguous() or t.stride()
        except AttributeError:
            usual = False
        if not usual:
            return describe(owner, *options, *tensors)
        form: Form | None = self._known.get(key)
        if form is None:
            form = describe(owner, *options, *tensors)
            if len(self._known) >= MOST_FORMS:
                self._known.clear()
            self._known[key] = form
        return form
