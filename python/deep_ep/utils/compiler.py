"""DeepEP's calls end in an extension, where a compiled graph breaks. These must break it too."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    return cast(Callable[Arguments, Result], torch.compiler.disable(function))
