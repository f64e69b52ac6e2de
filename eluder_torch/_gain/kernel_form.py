"""Gain from a kernel's Gram matrix: the general path, differentiable to any order."""

import math

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import diagonal, identity, plus_identity, require_psd, solve_lower
from .._posterior.precision import VISIBLE, check_precision, gram_error
from .._util.modes import values_of
from .feature_form import feature_gain, feature_increments
from .logdet import Method, increments_of, logdet1p
from .request import GainRequest


def kernel_gain(request: GainRequest, method: Method | None) -> Tensor:
    """The gain by `method`, or with None the increment of each row of the Gram matrix."""
    covariance, x, given = request.covariance, request.x, request.given
    own = _whitened(request, x, request.noise)
    prior = _whitened(request, given, request.given_noise)
    cross = covariance.matrix(given, x) * (
        _row_scales(request, given, request.given_noise)[..., :, None]
        * _row_scales(request, x, request.noise)[..., None, :]
    )

    if not _surely_resolved(request, own, prior):
        joint = _joint(prior, cross, own)
        if not covariance.known_psd:
            require_psd(joint)
        if not _resolved(joint, request):
            rows = _resolvable_features(joint)
            seen, new = rows.split([prior.shape[-1], own.shape[-1]], -2)
            return feature_gain(new, seen, method) if method else feature_increments(new, seen)

    excess = own
    if given.shape[-2]:
        explained = solve_lower(torch.linalg.cholesky(plus_identity(prior)), cross)
        excess = own - explained.mT @ explained
        if not covariance.known_psd:
            require_psd(excess, diagonal(own))
    return logdet1p(excess, method) if method else increments_of(excess)


def _row_scales(request: GainRequest, points: Tensor, noise: Tensor) -> Tensor:
    scales = noise.rsqrt().expand(*noise.shape[:-1], points.shape[-2])
    return scales.repeat_interleave(request.covariance.outputs, -1)


def _whitened(request: GainRequest, points: Tensor, noise: Tensor) -> Tensor:
    """K/noise, scaled symmetrically when the noise differs between points."""
    gram = request.covariance.matrix(points)
    if not request.covariance.known_psd:
        require_psd(gram)
    if noise.shape[-1] == 1:
        return gram / noise[..., None]
    scales = _row_scales(request, points, noise)
    return gram * scales[..., :, None] * scales[..., None, :]


def _surely_resolved(request: GainRequest, own: Tensor, prior: Tensor) -> bool:
    trace = float(sum(values_of(diagonal(part)).sum(-1).max() for part in (own, prior)))
    if not math.isfinite(trace):
        raise ValueError(
            f"k(x, x)/noise overflows float64 at noise={values_of(request.noise).min():g}. "
            "Raise noise or rescale the kernel."
        )
    # A kernel that passed the PSD check can still be slightly indefinite.
    most = 1e9 if request.covariance.known_psd else 1e5
    return trace < most and trace * request.covariance.lost_on_whole_sets < VISIBLE


def _joint(prior: Tensor, cross: Tensor, own: Tensor) -> Tensor:
    batch = cross.shape[:-2]
    top = torch.cat([prior.expand(*batch, -1, -1), cross], -1)
    return torch.cat([top, torch.cat([cross.mT, own.expand(*batch, -1, -1)], -1)], -2)


def _resolved(joint: Tensor, request: GainRequest) -> bool:
    """Whether the pivots stand clear of rounding. Checks the error of the gain too."""
    matrix, lost = plus_identity(values_of(joint)), request.covariance.lost_on_whole_sets
    lower, failed = torch.linalg.cholesky_ex(matrix)
    cancellation = diagonal(matrix) / diagonal(lower).square()
    size = matrix.shape[-1]
    clear = not failed.any() and gram_error(cancellation[..., None], lost) * size <= 1
    error = gram_error(cancellation, lost) if clear else math.inf
    check_precision(error, points=size if request.strict else None)
    return clear


def _resolvable_features(gram: Tensor) -> Tensor:
    """Features for the part of `gram` that stands above rounding, differentiable in `gram`."""
    scales = diagonal(gram).detach().clamp_min(1e-300).sqrt()
    unit = gram / scales[..., :, None] / scales[..., None, :]
    values, vectors = torch.linalg.eigh(unit.detach())
    floor = torch.maximum(32 * ROUNDOFF * values[..., -1:], -4 * values[..., :1])
    kept = values > floor
    # A Nyström factor on a constant basis: eigh's own gradient is undefined at equal eigenvalues.
    basis = vectors * (kept * values.clamp_min(floor).rsqrt())[..., None, :]
    projected = unit @ basis
    core = basis.mT @ projected + identity(gram.shape[-1], gram) * ~kept[..., None, :]
    return solve_lower(torch.linalg.cholesky(core), projected.mT).mT * scales[..., None]
