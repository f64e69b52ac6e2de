"""The exact width, from one spectral decomposition of the history.

Variances are in units of (ε/2S)². With eigenvalues λ, coordinates z of a query in the history's
span and squared distance r from it,

    (w/ε)² = min over ρ > 0 of (1 + ρ)·[r/ρ + Σ z²/(λ + ρ)].
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF

# Outside this range the objective is within rounding of its value at the nearer end.
LOG_RHO_RANGE = 37


def _floor(values: Tensor) -> Tensor:
    """The rounding error in a Gram matrix's eigenvalues."""
    return (8 * ROUNDOFF * values[..., -1:]).clamp_min(1e-290)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A history, and the queries' place relative to it. Nothing here carries a gradient."""

    values: Tensor  # (..., r)
    vectors: Tensor  # (..., n, r), of the history's Gram matrix
    coordinates: Tensor  # (..., m, r)
    residual: Tensor  # (..., m)
    resolved: Tensor  # (..., r): which values stand above rounding
    directions: Tensor | None = None  # (..., r, d), for explicit features
    outside: Tensor | None = None  # (..., m, d): the part of each query outside their span

    @classmethod
    def of_gram(cls, gram: Tensor, cross: Tensor, prior: Tensor) -> "Spectrum":
        """From K(history), K(queries, history) and k(x, x)."""
        values, vectors = torch.linalg.eigh(gram.detach())
        floor = _floor(values)
        resolved, values = values > 4 * floor, torch.maximum(values, floor)
        return cls(values, vectors, cross, prior, resolved).at_kernel_values(cross, prior)

    def at_kernel_values(self, cross: Tensor, prior: Tensor) -> "Spectrum":
        """The same history, and other queries."""
        values, prior, projected = self.values, prior.detach(), cross.detach() @ self.vectors
        negligible = projected.abs() <= 32 * ROUNDOFF * projected.norm(dim=-1, keepdim=True)
        projected = projected.masked_fill(negligible & ~self.resolved[..., None, :], 0.0)
        coordinates = projected * values.rsqrt()[..., None, :]
        residual = prior - coordinates.square().sum(-1)
        # A query in the span is left with a residual of rounding error, whose root would show.
        shares = _floor(values) * self.resolved / values
        spread = (coordinates.square() * shares[..., None, :]).sum(-1)
        error = torch.minimum(32 * ROUNDOFF * prior + spread, 1e-13 * prior)
        return replace(self, coordinates=coordinates, residual=residual.where(residual > error, 0))

    @classmethod
    def of_features(cls, history: Tensor, queries: Tensor) -> "Spectrum":
        vectors, singular, directions = torch.linalg.svd(history.detach(), full_matrices=False)
        resolved = singular > 64 * ROUNDOFF * singular[..., :1]
        unplaced = cls(singular.square(), vectors, queries, queries, resolved, directions)
        return unplaced.at_features(queries)

    def at_features(self, queries: Tensor) -> "Spectrum":
        """The same history, and other queries."""
        assert self.directions is not None
        coordinates = queries.detach() @ self.directions.mT
        outside = queries.detach() - coordinates @ self.directions
        if self.directions.shape[-2] == self.directions.shape[-1]:
            outside = torch.zeros_like(outside)
        residual = outside.square().sum(-1)
        return replace(self, coordinates=coordinates, residual=residual, outside=outside)

    def inverse_shifted(self, rho: Tensor) -> Tensor:
        """1/(λ + ρ) for each query, shape (..., m, r)."""
        return (self.values[..., None, :] + rho[..., None]).reciprocal_()

    def objective(self, rho: Tensor) -> Tensor:
        inside = (self.coordinates.square() * self.inverse_shifted(rho)).sum(-1)
        return (1 + rho) * (self.residual / rho + inside)

    def gram_error(self, rho: Tensor, objective: Tensor, lost: float) -> Tensor:
        """Estimate the relative error in the width from rounding in a Gram matrix's spectrum.

        Each entry has a relative error of `lost` besides.
        """
        shift = 8 * ROUNDOFF * self.values[..., -1:] + lost * self.values.mean(-1, keepdim=True)
        shift = shift[..., None]
        squares = self.coordinates.square()
        weights = squares * self.values[..., None, :] * self.inverse_shifted(rho).square()
        # First order in the shift while ρ is large; as ρ falls it levels off at the square root.
        linear = (shift * weights).sum(-1) * (1 + rho) / (2 * rho * objective)
        root = ((squares * shift / (self.values[..., None, :] + shift)).sum(-1) / objective).sqrt()
        return torch.minimum(linear, root).nan_to_num(0.0)

    def slope_and_curvature(self, rho: Tensor, tilt: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The objective's first two derivatives in ρ."""
        inverse = self.inverse_shifted(rho)
        terms = ((self._tilt() if tilt is None else tilt) * inverse).mul_(inverse)
        outside = self.residual / rho.square()
        return terms.sum(-1) - outside, 2 * (outside / rho - terms.mul_(inverse).sum(-1))

    def _tilt(self) -> Tensor:
        return self.coordinates.square() * (self.values[..., None, :] - 1)

    def best_rho(self) -> Tensor:
        """The minimiser. The slope changes sign once: a grid brackets it, and Newton refines it."""
        grid = torch.arange(-LOG_RHO_RANGE, LOG_RHO_RANGE + 1).to(self.values).exp()
        tilt = self._tilt()
        slopes = tilt @ (self.values[..., None] + grid).pow(-2)
        falling = (slopes < self.residual[..., None] / grid.square()).sum(-1).to(grid)
        low = (falling - 1 - LOG_RHO_RANGE).clamp_min(-LOG_RHO_RANGE)
        high = (falling - LOG_RHO_RANGE).clamp_max(LOG_RHO_RANGE)
        position = (low + high) / 2
        for _ in range(7):
            rho = position.exp()
            slope, curvature = self.slope_and_curvature(rho, tilt)
            low = torch.where(slope < 0, position, low)
            high = torch.where(slope < 0, high, position)
            # Newton on ρ·slope, the derivative in log ρ, which is close to linear.
            newton = position - slope / (slope + rho * curvature)
            position = torch.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        return position.exp()

    @staticmethod
    def interior(rho: Tensor) -> Tensor:
        """Where both constraints bind, so that ρ moves with the data."""
        return (rho > math.exp(1 - LOG_RHO_RANGE)) & (rho < math.exp(LOG_RHO_RANGE - 1))

    def ridge_weights(self, rho: Tensor) -> Tensor:
        """(K + ρ)⁻¹·k for each query, shape (..., m, n)."""
        root = self.values.sqrt()[..., None, :]
        return (self.coordinates * root * self.inverse_shifted(rho)) @ self.vectors.mT
