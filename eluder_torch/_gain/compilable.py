"""The switch between a gain's eager code and the operator that torch.compile sees."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from . import operator  # noqa: F401  (an exported program needs it to be registered)

P = ParamSpec("P")


def compilable(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Under torch.compile, call this function of points and a `kernel` through the operator."""
    path = f"{function.__module__}:{function.__name__}"
    parameters = inspect.signature(function).parameters.values()
    positional = tuple(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        from . import tracing  # which loads the compiler, and that takes seconds

        return tracing.call(function, path, positional, args, kwargs)

    return wrapper
