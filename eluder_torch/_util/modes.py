"""Behave well under torch's execution modes: compilation, inference and function transforms."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch._C import _functorch

from .errors import raise_if_out_of_memory

P = ParamSpec("P")
R = TypeVar("R")

# In torch 2.6, which lacks the first, only export sets the second.
is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def traced() -> bool:
    """Whether torch.compile or torch.export is tracing this code, so that no value can be read."""
    return torch.compiler.is_dynamo_compiling() or is_exporting()


def surely_at_most(count: int, limit: int) -> bool:
    """In traced code: whether a count is within a limit whatever the shapes, with no new guard."""
    return (count <= limit) is True  # dynamic shapes give a symbol, whose truth would be guarded


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Keep torch.compile out: the checks branch on values, and tracing them gains nothing."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        run: Callable[P, R] = function
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(function)
        return run(*args, **kwargs)

    return wrapper


def detached(function: Callable[P, R]) -> Callable[P, R]:
    """Run without gradients, and outside inference mode, whose tensors refuse later updates."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False), torch.no_grad():
                    return function(*args, **kwargs)
            with torch.set_grad_enabled(False):
                return function(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            raise_if_out_of_memory(error)
            raise

    return wrapper


def self_contained(function: Callable[P, R]) -> Callable[P, R]:
    """`detached`, and outside the CPU's autocast, for a learner whose own networks are float32."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return detached(wrapper)


def under_transform() -> bool:
    """Whether torch.func or forward-mode AD is active; our custom backward passes serve neither."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def nested_forward_mode() -> bool:
    return torch._functorch.eager_transforms.JVP_NESTING > 1


def values_of(tensor: Tensor) -> Tensor:
    """The bare values, for checks and branches. Dimensions that vmap hides come first.

    So the sets under a vmap are judged together, as those of a batch are.
    """
    if _functorch.is_functorch_wrapped_tensor(tensor):
        hidden, place = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
        values = values_of(hidden)
        return values if place < 0 else values.movedim(place - hidden.ndim, -hidden.ndim)
    return tensor.detach()


def outside_transforms(function: Callable[P, R]) -> Callable[P, R]:
    """Run on plain values under `torch.func.grad`, which refuses updates of a module's state."""

    def plain(value: Any) -> Any:
        while isinstance(value, Tensor) and _functorch.is_gradtrackingtensor(value):
            value = _functorch.get_unwrapped(value)
        if isinstance(value, Tensor) and _functorch.is_batchedtensor(value):
            raise TypeError(
                f"{function.__qualname__} keeps a history, so it cannot run under torch.vmap. "
                "Call it outside, on the whole batch."
            )
        return value.detach() if isinstance(value, Tensor) else value

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        if not under_transform():
            return function(*args, **kwargs)
        with torch._C._DisableFuncTorch():
            return function(*map(plain, args), **{k: plain(v) for k, v in kwargs.items()})

    return wrapper


def needs_graph(*tensors: Tensor) -> bool:
    """Whether derivatives may be asked of a result computed from these tensors."""
    return under_transform() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def queues_work(device: torch.device) -> bool:
    """Whether the device runs behind the host, so that reading one number from it stalls both."""
    return device.type != "cpu"


@functools.cache
def _openblas() -> Any:
    import scipy.linalg  # noqa: F401  (the controller sees only libraries that are loaded)

    return ThreadpoolController().select(internal_api="openblas")


def one_scipy_thread() -> Any:
    """A context for optimiser loops, in which SciPy's idle threads would spin against torch's."""
    return _openblas().limit(limits=1)
