"""DeepEP's calls end in an extension, where a compiled graph breaks. These must break it too."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch

from ferry._compiler import frame_hook

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As torch.compiler.disable, whose own cost a call then pays only under the compiler."""
    disabled = cast(Callable[Arguments, Result], torch.compiler.disable(function))

    def call(*args: Arguments.args, **more: Arguments.kwargs) -> Result:
        if frame_hook() is None:
            return function(*args, **more)
        return disabled(*args, **more)

    torch._dynamo.eval_frame.skip_code(call.__code__)
    # This also takes the marks at which a graph breaks.
    return functools.wraps(disabled)(call)
