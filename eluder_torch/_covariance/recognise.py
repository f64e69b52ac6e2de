"""Choose the form in which a user's kernel is evaluated, and check that it fits the points."""

import math
import reprlib
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._util.checks import extremes, first_entry, require_finite
from .._util.errors import warn
from .._util.modes import under_transform
from .extra_kernels import Categorical, Transformed
from .forms import Covariance, FeatureBlock, Features, General, Stationary
from .shadow import (
    behaves_as,
    draw_late_weights,
    gpytorch,
    make_shadow,
    profile_of,
    replace_unsafe_parts,
    scaling_rate,
)

# GPyTorch ships no types, so its kernels are annotated with their typed base class.
Kernel: TypeAlias = nn.Module

_kernels = gpytorch.kernels
_PSD_BY_CONSTRUCTION = (
    _kernels.RBFKernel,
    _kernels.MaternKernel,
    _kernels.LinearKernel,
    _kernels.RQKernel,
    _kernels.PeriodicKernel,
    _kernels.RFFKernel,
    _kernels.ScaleKernel,
    _kernels.AdditiveKernel,
    _kernels.ProductKernel,
    Categorical,
    Transformed,
)
_POSITIVE = ("lengthscale", "outputscale", "variance", "alpha")


def require_kernel(kernel: Any) -> None:
    if kernel is not None and not isinstance(kernel, _kernels.Kernel):
        raise TypeError(
            f"kernel must be a GPyTorch kernel, got {reprlib.repr(kernel)}. Pass one such as "
            "et.kernels.RBF(0.2), or None for the inner product of the rows."
        )


def as_covariance(kernel: Kernel | None, x: Tensor, *, frozen: bool = False) -> Covariance:
    """Prepare `kernel` for points like `x`. A frozen result ignores later changes to it."""
    require_kernel(kernel)
    if kernel is None:
        return Features()
    if not (frozen or under_transform()) and (plain := _plain_stationary(kernel, x)) is not None:
        return plain
    draw_late_weights(kernel, x)
    shadow = make_shadow(kernel, x.device, frozen=frozen)
    for name, parameter in shadow.named_parameters():
        require_finite(parameter, f"kernel.{name}", "Reset the kernel's parameters.")
    _check_columns(shadow, _active_count(shadow, x.shape[-1]))

    outputscale, base = _unscale(shadow, x)
    profile = profile_of(base)
    if profile is not None:
        lengthscale = _positive(base.lengthscale, "lengthscale")
        return Stationary(profile, lengthscale.reciprocal(), outputscale, shadow.active_dims)
    parts = _feature_blocks(shadow, None, x)
    if parts is not None:
        return Features(tuple(parts))
    known_psd = _known_psd(shadow)
    replace_unsafe_parts(shadow)
    return General(shadow, int(shadow.num_outputs_per_input(x, x)), known_psd, scaling_rate(shadow))


def _plain_stationary(kernel: Any, x: Tensor) -> Stationary | None:
    """A valid RBF or Matérn kernel, scaled or not, read without the cost of a stand-in.

    None for anything else, and for every fault, which the full check then names.
    """
    scaled = behaves_as(kernel, _kernels.ScaleKernel)
    base = kernel.base_kernel if scaled else kernel
    if (profile := profile_of(base)) is None or kernel.active_dims is not None:
        return None
    if base.ard_num_dims not in (None, x.shape[-1]) or (scaled and kernel.ard_num_dims):
        return None
    lengthscale = _plain_value(base, "lengthscale", _kernels.Kernel, x)
    if scaled:
        outputscale = _plain_value(kernel, "outputscale", _kernels.ScaleKernel, x)
    else:
        outputscale = torch.ones((), dtype=torch.float64, device=x.device)
    if lengthscale is None or outputscale is None:
        return None
    return Stationary(profile, lengthscale.reciprocal(), outputscale, None)


def _plain_value(kernel: Any, name: str, owner: type, x: Tensor) -> Tensor | None:
    """A parameter under GPyTorch's plain positive constraint, in float64, if it is valid."""
    raw, constraint = (
        kernel._parameters.get(f"raw_{name}"),
        kernel._modules.get(f"raw_{name}_constraint"),
    )
    if raw is None or raw.numel() == 0 or type(constraint) is not gpytorch.constraints.Positive:
        return None
    if getattr(type(kernel), name) is not getattr(owner, name):
        return None
    value: Tensor = constraint.transform(raw.to(x.device, torch.float64))
    least, most = extremes(value)
    return value if least > 0 and most < math.inf else None


def as_scalar_covariance(kernel: Kernel | None, x: Tensor) -> Covariance:
    """A frozen covariance with one output and no batch, as searches and posteriors need."""
    covariance = as_covariance(kernel, x, frozen=True)
    if covariance.batch_shape:
        raise ValueError(
            f"kernel has batch shape {covariance.batch_shape}, but this works on one kernel at a "
            "time. Pass kernel[i]."
        )
    require_one_output(covariance)
    return covariance


def require_one_output(covariance: Covariance) -> None:
    if covariance.outputs != 1:
        raise ValueError(
            f"kernel has {covariance.outputs} outputs a point, but this needs one. Put the task "
            "in a column of the points and use an IndexKernel on it."
        )


def _positive(values: Tensor, name: str) -> Tensor:
    bad = values <= 0
    if bad.any():
        raise ValueError(
            f"The {first_entry(values, bad, 'kernel.' + name)}, so the kernel is not positive "
            "semi-definite or is undefined. Give it a positive value."
        )
    return values


def _unscale(kernel: Any, x: Tensor) -> tuple[Tensor, Any]:
    outputscale = torch.ones((), dtype=torch.float64, device=x.device)
    while behaves_as(kernel, _kernels.ScaleKernel):
        outputscale = outputscale * _positive(kernel.outputscale, "outputscale")
        kernel = kernel.base_kernel
    return outputscale, kernel


def _feature_blocks(kernel: Any, dims: Tensor | None, x: Tensor) -> list[FeatureBlock] | None:
    """The explicit features of a sum of scaled linear kernels; None for anything else."""
    if kernel.active_dims is not None:
        dims = kernel.active_dims if dims is None else dims[kernel.active_dims]
    outputscale, base = _unscale(kernel, x)
    root = outputscale.sqrt()[..., None, None]
    if behaves_as(base, _kernels.LinearKernel):
        return [FeatureBlock(dims, root * _positive(base.variance, "variance").sqrt())]
    if behaves_as(base, Transformed) and base.kernel is None:
        return [FeatureBlock(dims, root, base.features)]
    if not behaves_as(base, _kernels.AdditiveKernel):
        return None
    parts = []
    for term in base.kernels:
        inner = _feature_blocks(term, dims, x)
        if inner is None:
            return None
        parts += [block._replace(scale=root * block.scale) for block in inner]
    return parts


def _known_psd(kernel: Any) -> bool:
    parts = [m for m in kernel.modules() if isinstance(m, _kernels.Kernel)]
    return all(
        any(behaves_as(part, base) for base in _PSD_BY_CONSTRUCTION)
        # A custom constraint can allow a negative scale.
        and all((getattr(part, n) > 0).all() for n in _POSITIVE if hasattr(part, f"raw_{n}"))
        for part in parts
    )


def _active_count(kernel: Any, columns: int) -> int:
    dims = kernel.active_dims
    if dims is None:
        return columns
    if dims.min() < 0 or dims.max() >= columns:
        raise ValueError(
            f"kernel has active_dims={dims.tolist()} but the points have {columns} columns. "
            f"Use indices from 0 to {columns - 1}."
        )
    return int(dims.numel())


def _check_columns(kernel: Any, columns: int) -> None:
    if kernel.ard_num_dims not in (None, columns):
        raise ValueError(
            f"kernel has ard_num_dims={kernel.ard_num_dims} but it gets {columns} columns. Give "
            "it one lengthscale a column, or choose columns with active_dims."
        )
    if behaves_as(kernel, _kernels.ScaleKernel):
        _check_columns(kernel.base_kernel, columns)
    elif behaves_as(kernel, _kernels.AdditiveKernel) or behaves_as(kernel, _kernels.ProductKernel):
        for part in kernel.kernels:
            _check_columns(part, _active_count(part, columns))
    elif (
        behaves_as(kernel, _kernels.MultitaskKernel)
        and kernel.data_covar_module.active_dims is not None
    ):
        warn(
            f"GPyTorch ignores active_dims={kernel.data_covar_module.active_dims.tolist()} on "
            "the kernel inside a MultitaskKernel, so every column is used. Put active_dims on "
            "the MultitaskKernel itself."
        )
