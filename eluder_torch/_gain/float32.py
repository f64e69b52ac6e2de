"""The gain of float32 features in float32, where a float64 measurement shows that this will do.

No figure of conditioning bounds the error: sums of equal terms, as from binary features, round the
same way at every step and lose a hundred times more than usual. So the error is measured. With
A = I + YYᵀ, its computed inverse W and normal rows v, the residuals r = v − vWA are exact in
float64 for the price of two thin products. The gain is off by about the mean of r·v, and a root
mean square over the v estimates the norm of the gradient's error.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._numerics.blocks import Unresolved, factorise, inverse, row_blocks, take_rows
from .._numerics.distance import SINGLE_ROUNDOFF
from .._numerics.linalg import diagonal
from .._util.checks import extremes
from .._util.devices import has_full_float32
from .._util.memory import chunks, empty
from .rows import Rows, as_wide, drop_radial_parts, gram_rows, row_chunks, through_node

# Eight probes make a norm seem four times too small once in 7,000 at worst, which is at rank one.
_PROBES = 8
_TOLERANCE = 5e-6  # on the measured relative errors, so a quarter of what is promised
_LEAST_WORK = 2**24  # multiplications in a Gram matrix; below, the check costs what it saves
# A mean diagonal entry over its pivot, among the first few, that spares the attempt.
_HOPELESS = 2.5


def suits_float32(rows: Rows) -> bool:
    """Whether float32 is worth trying. It reads values, so it is not for a GPU."""
    x = rows.x
    if x.dtype == torch.float64 or not x.is_cpu or x.numel() * min(x.shape[-2:]) < _LEAST_WORK:
        return False
    # Between these, no square that matters leaves float32's range.
    return 1e-12 <= rows.noise <= 1e12 and rows.trace <= 1e12 and has_full_float32(x.device)


def float32_gain(rows: Rows) -> Tensor:
    return through_node(_Float32Gain, rows)


class _Float32Gain(torch.autograd.Function):
    """The gradient is part of what is checked, so the forward pass computes it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, beside: Tensor | None, rows: Rows) -> Tensor:
        z, norms = _scaled(x, rows.unit)
        wide, slope = as_wide(z), None
        with torch.autocast("cpu", enabled=False):
            _require_hope(wide, rows.noise)
            blocks = row_blocks(wide.shape[-2], z)
            factor = factorise(gram_rows(wide, rows.noise), blocks, careful=False)
            weights = inverse(*factor).double()
        gain = diagonal(factor[0]).double().log().sum(-1).mul_(2)

        probes, shift = _probes(wide.shape[-2]), _radial_share(weights, rows, z)
        image, residuals = _probed(probes, weights, shift, wide, rows.noise)
        # The trace that the probes estimate, with two standard errors. Where all pivots are alike,
        # the inverse's own rounding can hide the factor's.
        hidden = 2 * SINGLE_ROUNDOFF * wide.shape[-2]
        _require_within((residuals * probes).sum((-2, -1)).abs() + _norm(residuals) + hidden, gain)
        if beside is not None:
            # What W·wide lacks has this norm, since wide·wideᵀ = noise·(A − I).
            lacking = residuals @ weights
            error = ((residuals - lacking) * lacking).sum((-2, -1)).abs().mul_(rows.noise).sqrt_()
            slope = _checked_slope(z, norms, weights, shift, image, error, rows.trace * rows.noise)
        ctx.noise = rows.noise
        ctx.save_for_backward(slope, norms)
        return gain.float()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, upstream, None
        slope, norms = ctx.saved_tensors
        return _pulled_back(slope, norms, upstream, ctx.noise), None, None


def float32_slope(
    z: Tensor, norms: Tensor | None, weights: Tensor, rows: Rows, upstream: Tensor
) -> Tensor:
    """The gradient by a float32 product, from the scaled rows and their inverse in float64."""
    if norms is not None:
        norms = _moderate(norms).float()
    probes, shift = _probes(weights.shape[-1]), _radial_share(weights, rows, z)
    solved = probes @ weights
    image = (solved if shift is None else solved - shift[..., None] * probes) @ as_wide(z)
    error, energy = z.new_zeros(z.shape[:-2]), rows.trace * rows.noise
    slope = _checked_slope(z, norms, weights.clone(), shift, image, error, energy)
    return _pulled_back(slope, norms, upstream, rows.noise)


def _moderate(norms: Tensor) -> Tensor:
    least, most = extremes(norms)
    if not 1e-15 < least <= most < 1e15:
        raise Unresolved("squares leave the range of float32")
    return norms


def _scaled(x: Tensor, unit: bool) -> tuple[Tensor, Tensor | None]:
    """The rows in float32, and any norms taken out."""
    if not unit:
        return x.float(), None
    # In float64, since the probes see only the rows that come out of this.
    parts = (take_rows(x, rows).double() for rows in row_chunks(x))
    norms = _moderate(torch.cat([vector_norm(p, dim=-1, keepdim=True) for p in parts], -2)).float()
    return torch.div(x, norms, out=empty(x.shape, x.device, torch.float32)), norms


def _require_hope(wide: Tensor, noise: float) -> None:
    """Features that are far from independent show it in a corner of their Gram matrix."""
    corner = gram_rows(wide[..., :32, :], noise)(slice(None))
    pivots = diagonal(torch.linalg.cholesky_ex(corner).L)
    if not (diagonal(corner) / (pivots * pivots)).mean().item() <= _HOPELESS:
        raise Unresolved("the features are too dependent for float32")


def _radial_share(weights: Tensor, rows: Rows, z: Tensor) -> Tensor | None:
    """For unit rows, the mean of zᵀWz, shape (..., 1).

    Normalising discards that multiple of each row from the gradient, and with spread rows it is
    most of it. Taken from W's diagonal beforehand, it leaves no rounding behind.
    """
    if not rows.unit:
        return None
    return (1 - diagonal(weights)).sum(-1, keepdim=True) * (rows.noise / z.shape[-2])


@functools.lru_cache(16)
def _probes(size: int) -> Tensor:
    """Normal rows, scaled so that the norm of their product with a matrix estimates its own."""
    with torch.inference_mode(False):
        generator, shape = torch.Generator().manual_seed(0), (_PROBES, size)
        normal = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return normal / math.sqrt(_PROBES)


def _probed(
    probes: Tensor, weights: Tensor, shift: Tensor | None, wide: Tensor, noise: float
) -> tuple[Tensor, Tensor]:
    """probes·(W − shift)·wide and probes·(I − WA) in float64, with no whole copy of `wide`."""
    solved = probes @ weights
    images, residuals = [], probes - solved
    if shift is not None:
        solved = torch.cat([solved, solved - shift[..., None] * probes], -2)
    for columns in chunks(wide.shape[-1], wide.numel() // wide.shape[-1]):
        part = wide[..., columns].double()
        both = solved @ part
        images.append(both[..., -_PROBES:, :])
        residuals.sub_(both[..., :_PROBES, :] @ part.mT, alpha=1 / noise)
    return torch.cat(images, -1), residuals


def _checked_slope(
    z: Tensor,
    norms: Tensor | None,
    weights: Tensor,
    shift: Tensor | None,
    image: Tensor,
    error: Tensor,
    energy: float,
) -> Tensor:
    """noise/2 times the gradient in the scaled rows. `error` is what `weights` already cost it.

    `image` is the probes' exact product with it. `energy` is about ‖z‖². `weights` are
    overwritten.
    """
    if shift is not None:
        diagonal(weights).sub_(shift)
    # Spare the product where even its usual rounding would be too much.
    usual = _norm(weights) * (SINGLE_ROUNDOFF * (energy / weights.shape[-1]) ** 0.5)
    _require_within(error + usual, _norm(image))
    with torch.autocast("cpu", enabled=False):
        narrow, slope = weights.float(), empty(z.shape, z.device, torch.float32)
        z = z if z.dtype == torch.float32 else empty(z.shape, z.device, torch.float32).copy_(z)
        probes = _probes(narrow.shape[-1]).float()
        if z.shape[-2] > z.shape[-1]:
            found = (torch.matmul(z, narrow.mT, out=slope) @ probes.mT).mT
        else:
            found = probes @ torch.matmul(narrow, z, out=slope)
    error = error + _norm(image - found)
    if norms is None:
        _require_within(error, _norm(slope))
        return slope
    drop_radial_parts(slope, z)
    # Normalising adds a few roundings, which the probes do not see.
    error = (error + 4 * SINGLE_ROUNDOFF * _norm(image)) / norms.amin((-2, -1))
    _require_within(error, _norm(vector_norm(slope, dim=-1, keepdim=True) / norms))
    return slope


def _pulled_back(slope: Tensor, norms: Tensor | None, upstream: Tensor, noise: float) -> Tensor:
    factor = (upstream[..., None, None] if upstream.ndim else upstream) * (2 / noise)
    # Not in place: under a vectorised Jacobian, `upstream` has a hidden batch dimension.
    return slope * (factor if norms is None else factor / norms)


def _norm(matrices: Tensor) -> Tensor:
    return vector_norm(matrices, dim=(-2, -1))  # type: ignore[no-any-return]


def _require_within(error: Tensor, size: Tensor) -> None:
    if not extremes(error / size.abs())[1] <= _TOLERANCE:
        raise Unresolved("float32 loses too many digits")
