"""Gain from a kernel's Gram matrix: the general path, differentiable to any order."""

import math

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import (
    checked_psd,
    diagonal,
    identity,
    plus_identity,
    require_psd,
    solve_lower,
)
from .._posterior.precision import VISIBLE, check_precision, gram_error
from .._util.checks import extremes
from .._util.memory import within_memory
from .._util.modes import needs_graph, values_of
from .._util.operators import guard
from .feature_form import qr_increments, whitened_rows
from .logdet import Method, increments_of, logdet1p
from .padding import longest_set
from .request import GainRequest
from .rows import qr_gain


def kernel_gain(request: GainRequest, method: Method | None) -> Tensor:
    """The gain by `method`, or with None the increment of each row of the Gram matrix."""
    covariance, x, given = request.covariance, within_gram_memory(request), request.given
    own, prior, cross = _whitened(request, x, request.noise), None, None
    if given.shape[-2]:
        prior = _whitened(request, given, request.given_noise)
        cross = covariance.matrix(given, x) * (
            _row_scales(request, given, request.given_noise)[..., :, None]
            * _row_scales(request, x, request.noise)[..., None, :]
        )

    facts = request.noise, covariance.known_psd, covariance.lost_on_whole_sets
    if request.strict:
        own = _resolved_gram(own, prior, cross, *facts)
    elif not _is_resolved(own, prior, cross, *facts, strict=False):
        joint, one = _joint(own, prior, cross), x.new_ones(1, 1)
        seen, new = _resolvable_features(joint).tensor_split([-own.shape[-1]], -2)
        rows = whitened_rows(new, one, seen, one, False)
        return qr_gain(rows) if method else qr_increments(rows)

    excess = own
    if prior is not None and cross is not None:
        # The check above names any failure, and compiled code may get here before it.
        explained = solve_lower(torch.linalg.cholesky_ex(plus_identity(prior)).L, cross)
        excess = own - explained.mT @ explained
        if not covariance.known_psd:
            excess = checked_psd(excess, own)
    return logdet1p(excess, method) if method else increments_of(excess)


def within_gram_memory(request: GainRequest) -> Tensor:
    """The request's points, once their Gram matrices are known to fit."""
    outputs = request.covariance.outputs
    new, seen = outputs * request.x.shape[-2], outputs * request.given.shape[-2]
    entries = math.prod(request.batch) * new * (new + 2 * seen)
    entries += math.prod(request.given.shape[:-2]) * seen**2
    return within_memory(
        request.x,
        entries * (8 if needs_graph(request.x, request.noise) else 4),
        "The gain of x with shape {shape} and {0} given rows",
        [seen],
        "Pass fewer points, split the batch, or use explicit features with kernel=None.",
    )


def _row_scales(request: GainRequest, points: Tensor, noise: Tensor) -> Tensor:
    scales = noise.rsqrt().expand(*noise.shape[:-1], points.shape[-2])
    outputs = request.covariance.outputs
    return scales if outputs == 1 else scales.repeat_interleave(outputs, -1)


def _whitened(request: GainRequest, points: Tensor, noise: Tensor) -> Tensor:
    """K/noise, scaled symmetrically when the noise differs between points."""
    gram = request.covariance.matrix(points)
    if not request.covariance.known_psd:
        gram = checked_psd(gram, None)
    if noise.shape[-1] == 1:
        return gram / noise[..., None]
    scales = _row_scales(request, points, noise)
    return gram * scales[..., :, None] * scales[..., None, :]


def _joint(own: Tensor, prior: Tensor | None, cross: Tensor | None) -> Tensor:
    if prior is None or cross is None:
        return own
    batch = cross.shape[:-2]
    top = torch.cat([prior.expand(*batch, -1, -1), cross], -1)
    return torch.cat([top, torch.cat([cross.mT, own.expand(*batch, -1, -1)], -1)], -2)


@guard
def _resolved_gram(
    own: Tensor,
    prior: Tensor | None,
    cross: Tensor | None,
    noise: Tensor,
    known_psd: bool,
    lost: float,
) -> None:
    _is_resolved(own, prior, cross, noise, known_psd, lost, strict=True)


def _is_resolved(
    own: Tensor,
    prior: Tensor | None,
    cross: Tensor | None,
    noise: Tensor,
    known_psd: bool,
    lost: float,
    *,
    strict: bool,
) -> bool:
    """Whether the pivots stand clear of rounding. If `strict`, it raises where they do not."""
    parts = [own] if prior is None else [own, prior]
    trace = sum(extremes(diagonal(values_of(part)).sum(-1))[1] for part in parts)
    if not math.isfinite(trace):
        raise ValueError(
            f"k(x, x)/noise overflows float64 at noise={values_of(noise).min():g}. "
            "Raise noise or rescale the kernel."
        )
    # A kernel that passed the PSD check can still be slightly indefinite.
    if trace < (1e9 if known_psd else 1e5) and trace * lost < VISIBLE:
        return True
    joint = _joint(own, prior, cross)
    if not known_psd:
        require_psd(joint)
    matrix = plus_identity(values_of(joint))
    lower, failed = torch.linalg.cholesky_ex(matrix)
    cancellation = diagonal(matrix) / diagonal(lower).square()
    padding = noise.shape[-1] - max(longest_set(noise), 1)  # which traced code keeps
    size = matrix.shape[-1] - padding
    clear = not failed.any() and gram_error(cancellation[..., None], lost) * size <= 1
    error = gram_error(cancellation, lost) if clear else math.inf
    check_precision(error, points=size if strict else None)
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
