"""What DeepEP has and ferry has not is refused by its name."""

from collections.abc import Callable
from typing import Any, NoReturn


def refusal(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"ferry has no {name}: {advice}")

    return refuse


def methods_refuse(owner: type, names: str, advice: str) -> None:
    for name in names.split():
        setattr(owner, name, staticmethod(refusal(f"{owner.__name__}.{name}", advice)))
