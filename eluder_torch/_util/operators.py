"""Operators on tensors, for the parts of a gain that the compiler cannot trace.

The compiler traces the same Python that runs eagerly. Code that reads values is one of two kinds.
A `guard` raises or warns, and computes nothing. An `opaque` function chooses its arithmetic by the
values, or is faster than the compiler's code would be. Outside the compiler both are plain calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, get_origin

import torch
from torch import Tensor, nn

from .modes import traced

P = ParamSpec("P")

# These operators read values from the device, which a CUDA graph cannot replay.
_TAGS = [getattr(torch.Tag, tag) for tag in ["cudagraph_unsafe"] if hasattr(torch.Tag, tag)]
# torch's own `infer_schema` takes neither literals nor, in 2.6, lists.
_TYPES: dict[Any, str] = {
    **{Tensor: "Tensor", Tensor | None: "Tensor?", list[Tensor]: "Tensor[]"},
    **{int: "SymInt", int | None: "SymInt?", list[int]: "SymInt[]"},
    **{float: "float", list[float]: "float[]", bool: "bool", str: "str"},
}


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any] | None = None
) -> Any:
    """Without `fake`, it is a composite: autograd and the compiler follow what `run` does."""
    path = f"eluder_torch::{name}"
    torch.library.define(path, schema, tags=_TAGS)
    torch.library.impl(path, "default" if fake else "CompositeImplicitAutograd", run)
    if fake:
        torch.library.register_fake(path, fake)
    operator = getattr(torch.ops.eluder_torch, name).default
    torch.fx.node.has_side_effect(operator)  # so errors stand even if the value is never used
    return operator


def without_autograd(operator: Any) -> Any:
    """For an operator through which no gradient flows."""
    torch.library.impl(operator.name(), "Autograd", torch.library.fallthrough_kernel)
    return operator


def signature(function: Callable[..., Any]) -> tuple[str, str]:
    """The operator's name, and its parameters as a schema lists them."""
    hints = {name: hint for name, hint in function.__annotations__.items() if name != "return"}
    kinds = {name: "str" if get_origin(t) is Literal else _TYPES[t] for name, t in hints.items()}
    return function.__name__.lstrip("_"), ", ".join(f"{k} {name}" for name, k in kinds.items())


def has_values(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)  # the compiler's stand-ins are subclasses


def guard(
    check: Callable[Concatenate[Tensor, P], None],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Make a check return its first argument, and call it by position alone.

    Go on with the result, since only that keeps compiled code from running ahead of the check.
    Under vmap the check sees the mapped dimensions first, as `values_of` shows them.
    """

    def run(tensor: Tensor, *rest: Any) -> Tensor:
        check(tensor, *rest)  # type: ignore[call-arg]
        return tensor.new_zeros(())

    def mapped(_: Any, places: Sequence[Any], *arguments: Any) -> tuple[Tensor, None]:
        pairs = zip(arguments, places, strict=True)
        rank = max(each.ndim + (place is None) for each, place in pairs if isinstance(each, Tensor))

        def whole(value: Any, place: Any) -> Any:
            if isinstance(value, list) and isinstance(place, list):
                return list(map(whole, value, place))
            if place is None:
                return value
            return value.movedim(place, 0)[(slice(None), *[None] * (rank - value.ndim))]

        return operator(*map(whole, arguments, places)), None

    name, parameters = signature(check)
    operator = define(name, f"({parameters}) -> Tensor", run, lambda x, *_: x.new_empty(()))
    torch.library.register_vmap(without_autograd(operator), mapped)

    @functools.wraps(check)
    def wrapper(tensor: Tensor, *rest: Any) -> Tensor:
        if not traced():
            check(tensor, *rest)  # type: ignore[call-arg]
            return tensor
        return torch.add(tensor, operator(tensor, *rest))

    return wrapper  # type: ignore[return-value]
