"""Replace the numerically unsafe parts of a stand-in that GPyTorch will evaluate."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._numerics.distance import squared_distance
from .._numerics.linalg import identity
from .._util.modes import under_transform, values_of
from .formulas import periodic_exponents, rational_quadratic
from .profiles import Profile
from .shadow import behaves_as, gpytorch, profile_of, to_dense

_kernels = gpytorch.kernels


def _covar_dist(
    x1: Tensor,
    x2: Tensor,
    diag: bool = False,
    last_dim_is_batch: bool = False,
    square_dist: bool = False,
    **_: Any,
) -> Tensor:
    if last_dim_is_batch:
        x1, x2 = x1.mT[..., None], x2.mT[..., None]
    s = (x1 - x2).square().sum(-1) if diag else squared_distance(x1, x2, x1.new_ones(1, 1))
    if square_dist:
        return s.clone()  # GPyTorch's kernels overwrite what they get
    if x1.shape[-1] == 1:  # on a line, smooth functions of |x1 − x2| keep their curvature at 0
        gap = (x1 - x2)[..., 0] if diag else x1 - x2.mT
        return torch.where(gap < 0, -gap, gap)
    return s.clamp_min(1e-200).sqrt()


def _scaled_squares(kernel: Any, x1: Tensor, x2: Tensor, diag: bool, params: Any) -> Tensor:
    scale = kernel.lengthscale.reciprocal()
    if diag or params.get("last_dim_is_batch"):
        return _covar_dist(x1 * scale, x2 * scale, diag, square_dist=True, **params)
    return squared_distance(x1, x2, scale)


def _stationary_forward(
    profile: Profile, kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Tensor:
    return profile(_scaled_squares(kernel, x1, x2, diag, params))


def _rq_forward(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
    s = _scaled_squares(kernel, x1, x2, diag, params)
    alpha: Tensor = kernel.alpha
    for _ in range((0 if diag else 1) + bool(params.get("last_dim_is_batch"))):
        alpha = alpha[..., None]
    return rational_quadratic(s, alpha)


def _periodic_forward(
    kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Tensor:
    period, lengthscale = kernel.period_length, kernel.lengthscale
    if not diag:
        x1, x2 = x1[..., :, None, :], x2[..., None, :, :]
        period, lengthscale = period[..., None, :], lengthscale[..., None, :]
    terms = periodic_exponents(x1, x2, period, lengthscale)
    by_column = params.get("last_dim_is_batch")
    gram: Tensor = (terms.movedim(-1, -2 if diag else -3) if by_column else terms.sum(-1)).exp()
    return gram


# GPyTorch's own sums and products of operators factorise them, with jitter and random probes.
def _combined_forward(operation: Any, kernel: Any, x1: Tensor, x2: Tensor, **params: Any) -> Any:
    return functools.reduce(operation, (to_dense(k(x1, x2, **params)) for k in kernel.kernels))


# GPyTorch's own compares the values of its two sides, which vmap rules out.
def _linear_forward(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
    if not under_transform():  # a model's predictions may need the operator that it returns
        return type(kernel).forward(kernel, x1, x2, diag=diag, **params)
    left, right = x1 * kernel.variance, x2
    if params.get("last_dim_is_batch"):
        left, right = left.mT[..., None], right.mT[..., None]
    return (left * right).sum(-1) if diag else left @ right.mT


# The operators that these two return have wrong second derivatives, with no error.
def _multitask_forward(
    kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Tensor:
    data = to_dense(kernel.data_covar_module.forward(x1, x2, **params))
    tasks = kernel.task_covar_module._eval_covar_matrix()
    blocks = data[..., :, None, :, None] * tasks[..., None, :, None, :]
    gram: Tensor = blocks.flatten(-4, -3).flatten(-2)
    return gram.diagonal(dim1=-2, dim2=-1) if diag else gram


def _index_forward(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
    tasks = kernel._eval_covar_matrix()
    units = identity(tasks.shape[-1], tasks)
    left, right = (nn.functional.embedding(x.long(), units).sum(-2) for x in (x1, x2))
    gram: Tensor = left @ tasks @ right.mT
    return gram.diagonal(dim1=-2, dim2=-1) if diag else gram


# GPyTorch's own keeps its sums in float32, and its alternating formula cancels.
def _newton_girard_forward(
    kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Any:
    params["last_dim_is_batch"] = True
    by_column = to_dense(kernel.base_kernel(x1, x2, diag=diag, **params))
    sums = [1.0] + [0.0] * kernel.max_degree  # of the products of 0, 1, 2, … columns so far
    for values in by_column.unbind(-2 if diag else -3):
        sums[1:] = [same + values * fewer for fewer, same in itertools.pairwise(sums)]
    weights = kernel.outputscale[..., None] if diag else kernel.outputscale[..., None, None]
    terms = zip(weights.unbind(-2 if diag else -3), sums[1:], strict=True)
    return functools.reduce(torch.add, (weight * total for weight, total in terms))


# GPyTorch's own fails unless both sides have as many points.
def _square_forward(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
    if diag or x1 is x2:
        return type(kernel).forward(kernel, x1, x2, diag=diag, **params)
    both, rows = torch.cat([x1, x2], -2), x1.shape[-2] * kernel.num_outputs_per_input(x1, x2)
    return to_dense(type(kernel).forward(kernel, both, both, **params))[..., :rows, rows:]


# The stand-in lies on the points' device alone.
def _one_device_forward(kernel: Any, x1: Tensor, x2: Tensor, **params: Any) -> Any:
    return kernel.module.forward(x1, x2, **params)


_FORWARDS: dict[Any, Callable[..., Tensor]] = {
    _kernels.LinearKernel: _linear_forward,
    _kernels.RQKernel: _rq_forward,
    _kernels.PeriodicKernel: _periodic_forward,
    _kernels.AdditiveKernel: functools.partial(_combined_forward, torch.add),
    _kernels.ProductKernel: functools.partial(_combined_forward, torch.mul),
    _kernels.MultitaskKernel: _multitask_forward,
    _kernels.IndexKernel: _index_forward,
    _kernels.RBFKernelGradGrad: _square_forward,
    _kernels.MultiDeviceKernel: _one_device_forward,
    getattr(_kernels, "NewtonGirardAdditiveKernel", ()): _newton_girard_forward,  # deprecated there
}


def _safe_forward(kernel: Any) -> Callable[..., Tensor] | None:
    if (profile := profile_of(kernel)) is not None:
        return functools.partial(_stationary_forward, profile)
    return next((forward for base, forward in _FORWARDS.items() if behaves_as(kernel, base)), None)


def replace_unsafe_parts(shadow: nn.Module) -> None:
    """Swap in exact distances, and dense forward methods that are twice differentiable."""
    for module in shadow.modules():
        if not isinstance(module, _kernels.Kernel):
            continue
        module._clear_cache()  # which holds values of the original's precision
        if type(module).covar_dist is _kernels.Kernel.covar_dist:
            vars(module)["covar_dist"] = _covar_dist
        if (forward := _safe_forward(module)) is not None:
            vars(module)["forward"] = functools.partial(forward, module)


def scaling_rate(shadow: nn.Module) -> float:
    """The most by which a kernel that we do not evaluate ourselves multiplies raw coordinates.

    That product is rounded before points are subtracted, so entries lose accuracy far from 0.
    """
    rates = [0.0]
    part: Any
    for part in shadow.modules():
        if isinstance(part, _kernels.Kernel) and _safe_forward(part) in (None, _square_forward):
            if part.has_lengthscale:
                rates.append(1 / values_of(part.lengthscale).abs().min().item())
            if hasattr(part, "raw_period_length"):
                rates.append(math.pi / values_of(part.period_length).abs().min().item())
            if hasattr(part, "raw_mixture_means"):
                frequencies = values_of(part.mixture_means + part.mixture_scales)
                rates.append(2 * math.pi * frequencies.max().item())
    return max(rates)
