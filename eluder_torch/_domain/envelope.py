"""What can be proved about a kernel over a whole box, from its structure."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._covariance.extra_kernels import Categorical
from .._covariance.forms import Covariance, Features, General, Stationary
from .._covariance.recognise import as_covariance
from .._covariance.shadow import behaves_as, gpytorch
from .._numerics.distance import ROUNDOFF
from .box import Box


class Envelope(NamedTuple):
    """What is proved about a kernel on a box."""

    least: float  # k(x, x) is at least this
    most: float  # and at most this
    columns: Tensor  # which columns it depends on
    error: Callable[[Tensor], Tensor]  # from a cell's sides to the interpolation error along each
    drift: float  # how far the feature map moves when a point is rounded to float64


def envelope_of(covariance: Covariance, box: Box) -> Envelope | None:
    """For RBF, Matérn, linear and categorical kernels, and their sums and products; else None."""
    return _envelope(covariance, torch.arange(box.dim, device=box.lower.device), box)


def _envelope(covariance: Covariance, columns: Tensor, box: Box) -> Envelope | None:
    if isinstance(covariance, Stationary):
        return _stationary(covariance, columns, box)
    if isinstance(covariance, Features):
        if any(part.transform is not None for part in covariance.parts):
            return None
        farthest = torch.maximum(box.lower.abs(), box.upper.abs())[None, columns]
        active = [columns if p.dims is None else columns[p.dims] for p in covariance.parts]
        used = _mask(torch.cat(active) if active else columns, box)
        drift = covariance.diagonal(_rounding(box)[None, columns]).sqrt().item()
        return Envelope(0.0, covariance.diagonal(farthest).item(), used, torch.zeros_like, drift)
    assert isinstance(covariance, General)
    return _composite(covariance.shadow, columns, box)


def _mask(columns: Tensor, box: Box) -> Tensor:
    return torch.isin(torch.arange(box.dim, device=columns.device), columns)


def _stationary(kernel: Stationary, columns: Tensor, box: Box) -> Envelope:
    active = columns if kernel.dims is None else columns[kernel.dims.reshape(-1)]
    squares = kernel.inverse_lengthscale.reshape(-1).expand(len(active)).square()
    rates = torch.zeros_like(box.lower).index_add(0, active, squares).sqrt()
    variance, unit_error = kernel.outputscale.item(), kernel.profile.interpolation_error
    moved = (_rounding(box) * rates).norm().item()
    drift = math.sqrt(variance * kernel.profile.squared_feature_distance(moved))

    def error(sides: Tensor) -> Tensor:
        return math.sqrt(variance) * unit_error(sides * rates)

    return Envelope(variance, variance, rates > 0, error, drift)


def _rounding(box: Box) -> Tensor:
    """How far a computed corner can lie from the true one, along each column."""
    return 16 * ROUNDOFF * torch.maximum(box.lower.abs(), box.upper.abs()) * box._free


def _composite(kernel: Any, columns: Tensor, box: Box) -> Envelope | None:
    kernels, scale = gpytorch.kernels, 1.0
    if kernel.active_dims is not None:
        columns = columns[kernel.active_dims.reshape(-1)]
    while behaves_as(kernel, kernels.ScaleKernel):
        scale, kernel = scale * kernel.outputscale.item(), kernel.base_kernel
    if behaves_as(kernel, Categorical):
        used = _mask(columns, box)
        return Envelope(scale, scale, used, lambda sides: _no_bound(sides, used), 0.0)
    is_sum = behaves_as(kernel, kernels.AdditiveKernel)
    if not (is_sum or behaves_as(kernel, kernels.ProductKernel)):
        return None
    like = box.lower[None, columns]
    found = [_envelope(as_covariance(part, like), columns, box) for part in kernel.kernels]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        return None
    uses = torch.stack([part.columns for part in parts]).sum(0)
    combine: Callable[[list[float]], float] = math.fsum if is_sum else math.prod

    # Along a column that one factor of a product uses, the other factors only scale its error.
    others = [1.0 if is_sum else math.prod(q.most for q in parts if q is not p) for p in parts]
    weighted = [(p, math.sqrt(scale * other)) for p, other in zip(parts, others, strict=True)]

    def error(sides: Tensor) -> Tensor:
        each = torch.stack([weight * part.error(sides) for part, weight in weighted])
        total = each.norm(dim=0) if is_sum else each.sum(0) + _no_bound(sides, uses > 1)
        return total.nan_to_num(math.inf, math.inf)

    least, most = combine([p.least for p in parts]), combine([p.most for p in parts])
    drift = sum(weight * part.drift for part, weight in weighted)
    return Envelope(scale * least, scale * most, uses > 0, error, drift)


def _no_bound(sides: Tensor, columns: Tensor) -> Tensor:
    return torch.zeros_like(sides).masked_fill((sides > 0) & columns, math.inf)
