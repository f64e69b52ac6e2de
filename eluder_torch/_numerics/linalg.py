"""Dense linear algebra shared by the layers and the posterior."""

import torch
from torch import Tensor

from .._util.modes import values_of
from .._util.operators import guard

_BLOCK = 128
# Kernels built on the squared-distance trick are off by 1e-8 or so, and are not to be refused.
PSD_TOLERANCE = 1e-6


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def plus_identity(matrix: Tensor) -> Tensor:
    return matrix + identity(matrix.shape[-1], matrix)


def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    """lower⁻¹·right. One factor serves a batch without being copied for each member."""
    if lower.ndim == 2 and right.ndim > 2:
        folded = right.movedim(-2, 0)
        return solve_lower(lower, folded.flatten(1)).reshape(folded.shape).movedim(0, -2)
    solution: Tensor = torch.linalg.solve_triangular(lower, right, upper=False)
    return solution


def solve_lower_transposed(lower: Tensor, right: Tensor) -> Tensor:
    """lower⁻ᵀ·right, by blocks: LAPACK would first copy all of a `lower` that is a view."""
    solution = right.clone()
    for start in reversed(range(0, lower.shape[-1], _BLOCK)):
        block = slice(start, start + _BLOCK)
        corner = lower[..., block, block].mT
        solved = torch.linalg.solve_triangular(corner, solution[..., block, :], upper=True)
        solution[..., block, :] = solved
        solution[..., :start, :] -= (solved.mT @ lower[..., block, :start]).mT
    return solution


def ridge_root(rows: Tensor) -> Tensor:
    """Upper-triangular R with RᵀR = I + rowsᵀrows, by QR, which never squares the rows."""
    size = rows.shape[-1]
    ridge = identity(size, rows).expand(*rows.shape[:-2], size, size)
    root: Tensor = torch.linalg.qr(torch.cat([rows, ridge], -2)).R
    return root


def log_pivots(lower: Tensor, excess: Tensor) -> Tensor:
    """2·log|diagonal| of a factor of I + A, where `excess` is the diagonal of A.

    Where A is small the pivot is rebuilt without the 1, which would round it away.
    """
    small = excess < 1
    above_one = torch.where(small, excess - lower.tril(-1).square().sum(-1), 0.0)
    return torch.where(small, above_one.log1p(), 2 * diagonal(lower).abs().log())


def not_psd(evidence: str) -> ValueError:
    return ValueError(
        f"kernel is not positive semi-definite on these points: {evidence}. Use a valid "
        "covariance function; sums and products of valid ones are valid."
    )


def require_psd(gram: Tensor, prior: Tensor | None = None) -> None:
    """Raise unless `gram` is symmetric and PSD, up to rounding in the variances `prior`."""
    if gram.numel() == 0:
        return
    gram = gram.detach()
    prior = diagonal(gram) if prior is None else prior.detach()
    # Judged as correlations, so that a few large variances cannot hide a fault among the rest.
    largest = prior.abs().amax(-1, keepdim=True)
    root = (prior.abs() + 1e-8 * largest).clamp_min(1e-150).rsqrt()
    scaled = values_of(gram * root[..., :, None] * root[..., None, :])
    asymmetry = (scaled - scaled.mT).abs().max().item()
    if asymmetry > PSD_TOLERANCE:
        raise not_psd(f"k(x, y) and k(y, x) differ by {asymmetry:.3g} of their scale")
    shifted = scaled + PSD_TOLERANCE * identity(gram.shape[-1], gram)
    if torch.linalg.cholesky_ex(shifted).info.any():
        least = torch.linalg.eigvalsh(scaled).min().item()
        raise not_psd(f"its correlation matrix has the eigenvalue {least:.3g}")


@guard
def checked_psd(gram: Tensor, prior_gram: Tensor | None) -> None:
    require_psd(gram, None if prior_gram is None else diagonal(prior_gram))
