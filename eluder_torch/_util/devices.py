"""Devices without float64, such as Apple's MPS: their float64 work is done on the CPU."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from .errors import raise_if_out_of_memory
from .modes import traced

P = ParamSpec("P")


def float64_device(device: torch.device) -> torch.device:
    """Where the float64 work on this device's tensors is done."""
    return torch.device("cpu") if device.type == "mps" else device


def has_full_float32(device: torch.device) -> bool:
    """Whether products keep all of float32's digits, which a user can trade for speed."""
    if device.type not in ("cpu", "cuda"):
        return False
    if hasattr(torch.backends.mkldnn, "matmul"):  # where the older question can raise
        backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
        return backend.matmul.fp32_precision in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "highest"


def for_float64(tensor: Tensor) -> Tensor:
    """The tensor, still in its own dtype, where it can be cast. MPS cannot do both in one step."""
    if tensor.is_cpu:  # far quicker to ask than its device's type
        return tensor
    device = float64_device(tensor.device)
    return tensor if device == tensor.device else tensor.to(device)


def handed_back(result: Tensor, like: Any) -> Tensor:
    """A result on the device of the input `like`, if `for_float64` took that from there."""
    if not isinstance(like, Tensor) or like.is_cpu or float64_device(like.device) == like.device:
        return result
    return (result.float() if result.dtype == torch.float64 else result).to(like.device)


def hands_back(name: str) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Apply `handed_back` to a function's result, for its argument `name`."""

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        place = list(inspect.signature(function).parameters).index(name)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            like = args[place] if place < len(args) else kwargs.get(name)
            if traced():  # torch 2.6 cannot trace an exception that passes a handler
                return handed_back(function(*args, **kwargs), like)
            try:
                return handed_back(function(*args, **kwargs), like)
            except (RuntimeError, MemoryError) as error:
                raise_if_out_of_memory(error)
                raise

        return wrapper

    return decorate


class KeepsFloat64:
    """A module's first base: moving it leaves behind float64 tensors that the device refuses."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            try:
                return fn(tensor)
            except TypeError:
                if tensor.dtype != torch.float64:
                    raise
                return tensor

        return super()._apply(convert, recurse)  # type: ignore[misc]
