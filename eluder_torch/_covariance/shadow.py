"""A float64 stand-in for a GPyTorch kernel, and the test of what kind of kernel one is.

The stand-in is a new module tree whose tensors are casts of the original's, so gradients reach
the user's parameters and nothing, an exception included, can change the user's kernel.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._util.devices import for_float64
from .._util.modes import traced
from .._util.module_copy import ModuleCopy
from .profiles import GAUSSIAN, MATERN, Profile

with warnings.catch_warnings():
    # GPyTorch's import uses a deprecated torch feature, which our users can do nothing about.
    warnings.filterwarnings("ignore", message="`torch.jit.script` is deprecated")
    import gpytorch as gpytorch
    from linear_operator import to_dense as to_dense
    from linear_operator.operators import DiagLinearOperator as DiagLinearOperator

_kernels = gpytorch.kernels


def behaves_as(kernel: nn.Module, base: Any) -> bool:
    """Whether `kernel` computes what `base` does; a subclass may differ only in its set-up."""
    kind: Any = type(kernel)
    return (
        isinstance(kernel, base)
        and kind.forward is base.forward
        and kind.__call__ is base.__call__
        and kind.covar_dist is base.covar_dist
        and "forward" not in kernel.__dict__
    )


def profile_of(kernel: Any) -> Profile | None:
    """None for any kernel but RBF and Matérn."""
    if behaves_as(kernel, _kernels.RBFKernel):
        return GAUSSIAN
    return MATERN[kernel.nu] if behaves_as(kernel, _kernels.MaternKernel) else None


def make_shadow(
    module: nn.Module,
    device: torch.device,
    *,
    frozen: bool,
    in_eval_mode: bool = False,
    swap: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """Copy a module tree in float64, or with each tensor replaced by `swap` of it.

    A frozen copy is detached from later changes to the original.
    """

    def cast(tensor: Tensor) -> Tensor:
        # Always a copy, since a forward pass may update it, as BatchNorm's does.
        return widened(tensor.detach() if frozen else tensor, device, copy=True)

    shadow = ModuleCopy(module, swap or cast, lambda s: _frozen_script(s, device) if frozen else s)
    # Under dropout or batch statistics, features are no function of the point, and no bound holds.
    for part in shadow.modules if in_eval_mode else ():
        if not isinstance(part, gpytorch.Module):
            part.training = False
    return shadow.root


def value_of(
    kernel: Any, name: str, device: torch.device, transform: Callable[..., Tensor] | None = None
) -> Tensor:
    """A stand-in's value. Traced code has no stand-in, and widens the user's raw parameter here.

    `transform` is for a parameter that has no constraint.
    """
    if not traced():
        return getattr(kernel, name)  # type: ignore[no-any-return]
    raw = widened(getattr(kernel, f"raw_{name}"), device)
    if transform is not None:
        return transform(raw)
    constraint, kinds = getattr(kernel, f"raw_{name}_constraint"), gpytorch.constraints
    if isinstance(constraint, kinds.Positive) or not constraint.enforced:
        return constraint.transform(raw)  # type: ignore[no-any-return]
    lower, upper = widened(constraint.lower_bound, device), widened(constraint.upper_bound, device)
    free: Callable[[Tensor], Tensor] = constraint._transform
    if isinstance(constraint, kinds.LessThan):
        return upper - free(-raw)
    return lower + free(raw) * (1 if isinstance(constraint, kinds.GreaterThan) else upper - lower)


def widened(tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return for_float64(tensor).to(device, dtype, copy=copy)


def _frozen_script(source: nn.Module, device: torch.device) -> nn.Module:
    with torch.no_grad():
        return copy.deepcopy(source).to(device).double().eval()


def draw_late_weights(kernel: Any, x: Tensor) -> None:
    """Let an RFFKernel built without `num_dims` draw its weights, as its first call would.

    Until then it defines no function, and each stand-in would draw a different one.
    """
    for module in kernel.modules():
        if isinstance(module, _kernels.RFFKernel) and not hasattr(module, "randn_weights"):
            like = module.raw_lengthscale
            devices = [like.device] if like.is_cuda else []
            with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
                to_dense(kernel(like.new_zeros(1, x.shape[-1])))
