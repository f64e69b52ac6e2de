"""The entrance to a gain under torch.compile and torch.export, which trace its eager code."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from .._util.checks import result_dtype
from .._util.modes import eager, nested_forward_mode, traced
from .._util.operators import guard
from .first_order import once_differentiable

P = ParamSpec("P")


def compilable(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Let the compiler trace this function of points, whose `kernel` is passed by name."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if not traced():
            return function(*args, **kwargs)
        from .._covariance.traceable import is_traceable

        if kwargs.get("kernel") is not None and not is_traceable(kwargs["kernel"]):
            return _with_unrecognised_kernel(function, args, kwargs)
        if nested_forward_mode():  # in which the compiler fails on a product with a number
            return eager(function)(*args, **kwargs)
        try:
            return once_differentiable(function(*args, **kwargs))
        except ValueError as error:
            return _refusal(function, args, kwargs, error, False)
        except TypeError as error:
            return _refusal(function, args, kwargs, error, True)

    return wrapper


def _refusal(function: Any, args: Any, kwargs: Any, error: Exception, of_type: bool) -> Tensor:
    """Put off a fault that shows while tracing, where the compiler would report it as its own."""
    x = args[0] if args else kwargs.get("x")
    if not (torch.compiler.is_dynamo_compiling() and isinstance(x, Tensor)):
        raise error
    shape = x.shape[: -1 if function.__name__.endswith("increments") else -2]
    return _refused(x.new_zeros(shape, dtype=result_dtype(x)), str(error), of_type)


@guard
def _refused(result: Tensor, message: str, of_type: bool) -> None:
    raise TypeError(message) if of_type else ValueError(message)


@eager
def _with_unrecognised_kernel(function: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    """With fullgraph=True, the compiler's error shows this name."""
    if traced():  # the compiler has left off here, but export cannot
        raise NotImplementedError(
            f"kernel ({type(kwargs['kernel']).__name__}) holds a part that cannot be exported. Use "
            "RBF, Matérn, RQ, periodic or linear kernels, and pass a network's output as x."
        )
    return function(*args, **kwargs)
