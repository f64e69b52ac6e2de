"""Differentiable functions that the compiler calls without looking inside. See `operators.py`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from .modes import traced, under_transform
from .operators import REVISION, define, each_tensor, has_values, signature

P = ParamSpec("P")


class Guess(NamedTuple):
    """An opaque function's results in plain operations, and whether they can be used."""

    holds: Tensor
    value: Tensor
    slopes: list[Tensor]  # of the value's sum, in each argument up to the last that can have one


def opaque(
    empty: Callable[..., Tensor], guess: Callable[..., Guess | None] | None = None
) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Hide a differentiable function from the compiler, and call it by position alone.

    Its tensors are batches of matrices. `empty` makes a tensor like its result, and `guess` may
    spare it the work; both get its arguments. Within torch.func the function itself is traced, so
    there it must read no value.
    """

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        def fake(places: list[int], upstream: Tensor | None, *arguments: Any) -> list[Tensor]:
            slopes = [arguments[i].new_empty(arguments[i].shape) for i in places]
            return [empty(*arguments), *slopes]

        def correct(holds: Tensor, results: list[Tensor], places: list[int], *rest: Any) -> None:
            if not holds.item():
                found = _value_and_slopes(function, places, None, *rest)
                for result, right in zip(results, found, strict=True):
                    result.copy_(right)

        def results_of(places: list[int], upstream: Tensor | None, *arguments: Any) -> Any:
            guessed = guess(*arguments) if guess and upstream is None else None
            if guessed is None:
                return with_slopes(places, upstream, *arguments)
            results = [guessed.value, *(guessed.slopes[i].contiguous() for i in places)]
            corrected(guessed.holds, results, places, *arguments)
            return results

        def run(_: int, *arguments: Any) -> Tensor:
            if has_values(arguments[0]):  # as in an exported program, which is then eager code
                return function(*arguments)  # type: ignore[call-arg]
            tracked = [i for i, each in enumerate(arguments) if getattr(each, "requires_grad", 0)]
            places, shape = tracked if torch.is_grad_enabled() else [], empty(*arguments).shape
            # With one number for each matrix, the backward pass need only scale the slopes.
            early = all(arguments[i].shape[:-2] == shape for i in places)
            return _Opaque.apply(results_of, places, early, *arguments)  # type: ignore[no-any-return, no-untyped-call]

        name, parameters = signature(function)
        operator = define(name, f"(int revision, {parameters}) -> Tensor", run)
        schema = f"(int[] places, Tensor? upstream, {parameters}) -> Tensor[]"
        differentiated = functools.partial(_value_and_slopes, function)
        with_slopes = define(f"{name}_and_slopes", schema, differentiated, fake)
        if guess:
            schema = f"(Tensor holds, Tensor(a!)[] results, int[] places, {parameters}) -> ()"
            corrected = define(f"{name}_corrected", schema, correct, lambda *_: None)

        @functools.wraps(function)
        def wrapper(*arguments: Any) -> Tensor:
            if traced() and not under_transform():
                return operator(REVISION, *arguments)  # type: ignore[no-any-return]
            return function(*arguments)  # type: ignore[call-arg]

        return wrapper  # type: ignore[return-value]

    return decorate


def _value_and_slopes(
    function: Callable[..., Tensor], places: list[int], upstream: Tensor | None, *arguments: Any
) -> list[Tensor]:
    """The value, and `upstream` or ones pulled back to the arguments in these places."""
    # An operator starts with autograd switched off, which leaving inference mode undoes.
    with torch.inference_mode(False), torch.set_grad_enabled(bool(places)):
        inputs = [each_tensor(torch.detach, argument) for argument in arguments]
        leaves = [inputs[place].requires_grad_() for place in places]
        value = function(*inputs)
    if value.requires_grad:
        upstream = torch.ones_like(value) if upstream is None else upstream
        slopes = torch.autograd.grad(value, leaves, upstream, materialize_grads=True)
    else:
        slopes = tuple(map(torch.zeros_like, leaves))
    # The compiler takes each result for a new tensor with the usual strides.
    fresh = [t.clone() if t._base is not None else t for t in (value, *slopes)]
    return [tensor.detach().contiguous() for tensor in fresh]


class _Opaque(torch.autograd.Function):
    """Only the compiler runs this, to learn which calls make up each pass."""

    @staticmethod
    def forward(ctx: Any, operator: Any, places: list[int], early: bool, *arguments: Any) -> Any:
        value, *slopes = operator(places if early else [], None, *arguments)
        ctx.call, ctx.early = (operator, places, arguments), early
        ctx.save_for_backward(*slopes)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        operator, places, arguments = ctx.call
        if ctx.early:
            slopes = [slope * upstream[..., None, None] for slope in ctx.saved_tensors]
        else:
            slopes = operator(places, upstream, *arguments)[1:]
        found = dict(zip(places, slopes, strict=True))
        return None, None, None, *map(found.get, range(len(arguments)))
