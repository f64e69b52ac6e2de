"""Operators on tensors, for the parts of a gain that the compiler cannot trace.

The compiler traces the same Python that runs eagerly. Code that reads values is one of two kinds.
A `guard` raises or warns, and computes nothing. An `opaque` function chooses its arithmetic by the
values, or is faster than the compiler's code would be. Outside the compiler both are plain calls.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, get_origin

import torch
from torch import Tensor, nn

from .modes import traced, under_transform

P = ParamSpec("P")

# These operators read values from the device, which a CUDA graph cannot replay.
_TAGS = [getattr(torch.Tag, tag) for tag in ["cudagraph_unsafe"] if hasattr(torch.Tag, tag)]
# torch's own `infer_schema` takes neither literals nor, in 2.6, lists.
_TYPES: dict[Any, str] = {
    **{Tensor: "Tensor", Tensor | None: "Tensor?", list[Tensor]: "Tensor[]"},
    **{int: "SymInt", int | None: "SymInt?", list[int]: "SymInt[]"},
    **{float: "float", list[float]: "float[]", bool: "bool", str: "str"},
}
# The compiler's cache on disk knows an operator's arguments, but not the code behind it. With this
# among them, what it compiled for another version of the library is never used.
_REVISION = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
)


def _define(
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


def _signature(function: Callable[..., Any]) -> tuple[str, str]:
    """The operator's name, and its parameters as a schema lists them."""
    hints = {name: hint for name, hint in function.__annotations__.items() if name != "return"}
    kinds = {name: "str" if get_origin(t) is Literal else _TYPES[t] for name, t in hints.items()}
    return function.__name__.lstrip("_"), ", ".join(f"{k} {name}" for name, k in kinds.items())


def _each_tensor(change: Callable[..., Tensor], value: Any, *extra: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return [change(entry, *(more[i] for more in extra)) for i, entry in enumerate(value)]
    return change(value, *extra) if isinstance(value, Tensor) else value


def _has_values(tensor: Tensor) -> bool:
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

        def whole(tensor: Tensor, place: int | None) -> Tensor:
            if place is None:
                return tensor
            return tensor.movedim(place, 0).unflatten(0, (-1, *[1] * (rank - tensor.ndim)))

        return operator(*map(functools.partial(_each_tensor, whole), arguments, places)), None

    name, parameters = _signature(check)
    operator = _define(name, f"({parameters}) -> Tensor", run, lambda x, *_: x.new_empty(()))
    torch.library.register_vmap(operator, mapped)

    @functools.wraps(check)
    def wrapper(tensor: Tensor, *rest: Any) -> Tensor:
        if not traced():
            check(tensor, *rest)  # type: ignore[call-arg]
            return tensor
        zero = operator(*[_each_tensor(torch.detach, each) for each in (tensor, *rest)])
        return torch.add(tensor, zero)

    return wrapper  # type: ignore[return-value]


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
            if _has_values(arguments[0]):  # as in an exported program, which is then eager code
                return function(*arguments)  # type: ignore[call-arg]
            tracked = [i for i, each in enumerate(arguments) if getattr(each, "requires_grad", 0)]
            places, shape = tracked if torch.is_grad_enabled() else [], empty(*arguments).shape
            # With one number for each matrix, the backward pass need only scale the slopes.
            early = all(arguments[i].shape[:-2] == shape for i in places)
            return _Opaque.apply(results_of, places, early, *arguments)  # type: ignore[no-any-return, no-untyped-call]

        name, parameters = _signature(function)
        operator = _define(name, f"(int revision, {parameters}) -> Tensor", run)
        schema = f"(int[] places, Tensor? upstream, {parameters}) -> Tensor[]"
        differentiated = functools.partial(_value_and_slopes, function)
        with_slopes = _define(f"{name}_and_slopes", schema, differentiated, fake)
        if guess:
            schema = f"(Tensor holds, Tensor(a!)[] results, int[] places, {parameters}) -> ()"
            corrected = _define(f"{name}_corrected", schema, correct, lambda *_: None)

        @functools.wraps(function)
        def wrapper(*arguments: Any) -> Tensor:
            if traced() and not under_transform():
                return operator(_REVISION, *arguments)  # type: ignore[no-any-return]
            return function(*arguments)  # type: ignore[call-arg]

        return wrapper  # type: ignore[return-value]

    return decorate


def _value_and_slopes(
    function: Callable[..., Tensor], places: list[int], upstream: Tensor | None, *arguments: Any
) -> list[Tensor]:
    """The value, and `upstream` or ones pulled back to the arguments in these places."""
    # An operator starts with autograd switched off, which leaving inference mode undoes.
    with torch.inference_mode(False), torch.set_grad_enabled(bool(places)):
        inputs = [_each_tensor(torch.detach, argument) for argument in arguments]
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


def once_differentiable(result: Tensor) -> Tensor:
    """Make a compiled backward pass through this result refuse `create_graph=True`.

    The compiler's own refusal is missed by `torch.autograd.grad` unless the backward graph happens
    to read an input, and the second-order term is then left out.
    """
    wanted = result.requires_grad and not under_transform()
    return _marked(_REVISION, result) if wanted else result


def _refuse_graph(*_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch.compile has no double backward, so a compiled gain cannot be differentiated "
            "with create_graph=True. Wrap the layer in torch.compiler.disable, or use torch.func "
            "inside the compiled function."
        )


def _watch_backward(upstream: Tensor) -> Tensor:
    node = torch._C._current_autograd_node()
    if node is not None and node.name() == "CompiledFunctionBackward":
        node.register_hook(_refuse_graph)  # only a hook sees the grad mode of `create_graph`
    return upstream.clone()


class _Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _watched(upstream)  # type: ignore[no-any-return]


def _mark(_: int, result: Tensor) -> Tensor:
    return result.clone() if _has_values(result) else _Marked.apply(result)  # type: ignore[no-untyped-call]


_watched = _define("watch_backward", "(Tensor slope) -> Tensor", _watch_backward, torch.empty_like)
_marked = _define("once_differentiable", "(int revision, Tensor result) -> Tensor", _mark)
