"""Differentiable functions that the compiler calls without looking inside. See `operators.py`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from .modes import is_exporting, traced, under_transform
from .operators import define, has_values, signature, without_autograd

P = ParamSpec("P")

# torch 2.6 drops an operator that works in place if the result is unused, and its errors with it.
_MAY_GUESS = torch.__version__ >= "2.7"
_FIRST_ORDER = (
    "A gain in a decomposed program has only first derivatives, in reverse mode. Use the program "
    "as torch.export gave it, before run_decompositions."
)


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
        def fake(
            places: list[int] | None, upstream: Tensor | None, *arguments: Any
        ) -> list[Tensor]:
            slopes = [arguments[i].new_empty(arguments[i].shape) for i in places or []]
            return [empty(*arguments), *slopes]

        def correct(holds: Tensor, results: list[Tensor], places: list[int], *rest: Any) -> None:
            if not holds.item():
                found = _value_and_slopes(function, places, None, *rest)
                for result, right in zip(results, found, strict=True):
                    result.copy_(right)

        def value_and_slopes(places: list[int], *arguments: Any) -> Any:
            if not (guess and _MAY_GUESS) or (guessed := guess(*arguments)) is None:
                return with_slopes(places, None, *arguments)
            results = [guessed.value, *(guessed.slopes[i].contiguous() for i in places)]
            corrected(guessed.holds, results, places, *arguments)
            return results

        def run(_: int, *arguments: Any) -> Any:
            if has_values(arguments[0]):  # as in an exported program, which is then eager code
                return function(*arguments)  # type: ignore[call-arg]
            tracked = [i for i, each in enumerate(arguments) if getattr(each, "requires_grad", 0)]
            places, shape = tracked if torch.is_grad_enabled() else [], empty(*arguments).shape
            # With one number for each matrix, the backward pass need only scale the slopes.
            if all(arguments[i].shape[:-2] == shape for i in places) and not is_exporting():
                return _ScalesSlopes.apply(value_and_slopes, places, *arguments)  # type: ignore[no-untyped-call]
            return with_slopes(None, None, *arguments)[0]

        def keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.arguments = inputs[2:]

        def recompute(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
            if torch.is_grad_enabled():
                raise NotImplementedError(_FIRST_ORDER)
            places = [i for i, wanted in enumerate(ctx.needs_input_grad[2:]) if wanted is True]
            slopes = with_slopes(places, upstream[0], *ctx.arguments)[1:]
            nothing = [[None] * len(a) if isinstance(a, list) else None for a in ctx.arguments]
            return None, None, *_placed(slopes, places, nothing)

        name, parameters = signature(function)
        operator = define(name, f"(int revision, {parameters}) -> Tensor", run)
        schema = f"(int[]? places, Tensor? upstream, {parameters}) -> Tensor[]"
        differentiated = functools.partial(_value_and_slopes, function)
        with_slopes = define(f"{name}_and_slopes", schema, differentiated, fake)
        torch.library.register_autograd(with_slopes, recompute, setup_context=keep)
        if guess:
            schema = f"(Tensor holds, Tensor(a!)[] results, int[] places, {parameters}) -> ()"
            corrected = without_autograd(define(f"{name}_corrected", schema, correct, _nothing))

        @functools.wraps(function)
        def wrapper(*arguments: Any) -> Tensor:
            if traced() and not under_transform():
                from .revision import REVISION

                return operator(REVISION, *arguments)  # type: ignore[no-any-return]
            return function(*arguments)  # type: ignore[call-arg]

        return wrapper  # type: ignore[return-value]

    return decorate


def _nothing(*_: Any) -> None:
    return None


def _placed(slopes: Sequence[Tensor], places: list[int], others: list[Any]) -> list[Any]:
    found = dict(zip(places, slopes, strict=True))
    return [found.get(place, other) for place, other in enumerate(others)]


def _value_and_slopes(
    function: Callable[..., Tensor], places: list[int] | None, upstream: Tensor | None, *rest: Any
) -> list[Tensor]:
    """The value, and `upstream` or ones pulled back to the arguments in these places."""
    if under_transform():  # where a tangent would come out as zero
        raise NotImplementedError(_FIRST_ORDER)
    # An operator starts with autograd switched off, which leaving inference mode undoes.
    with torch.inference_mode(False), torch.set_grad_enabled(bool(places)):
        inputs = [each.detach() if isinstance(each, Tensor) else each for each in rest]
        leaves = [inputs[place].requires_grad_() for place in places or []]
        value = function(*inputs)
    if value.requires_grad:
        upstream = torch.ones_like(value) if upstream is None else upstream
        slopes = torch.autograd.grad(value, leaves, upstream, materialize_grads=True)
    else:
        slopes = tuple(map(torch.zeros_like, leaves))
    # The compiler takes each result for a new tensor with the usual strides.
    fresh = [t.clone() if t._base is not None else t for t in (value, *slopes)]
    return [tensor.detach().contiguous() for tensor in fresh]


class _ScalesSlopes(torch.autograd.Function):
    """Only the compiler runs this, to learn which calls make up each pass."""

    @staticmethod
    def forward(ctx: Any, value_and_slopes: Any, places: list[int], *arguments: Any) -> Any:
        value, *slopes = value_and_slopes(places, *arguments)
        ctx.places, ctx.count = places, len(arguments)
        ctx.save_for_backward(*slopes)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes = [slope * upstream[..., None, None] for slope in ctx.saved_tensors]
        return None, None, *_placed(slopes, ctx.places, [None] * ctx.count)
