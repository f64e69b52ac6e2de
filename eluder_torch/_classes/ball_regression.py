"""Least squares in an RKHS ball. One decomposition serves every query, target and β."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._dimension.function_class import Regression
from .._dimension.spectrum import Spectrum
from .._numerics.linalg import require_psd
from .._posterior.make_factor import make_factor
from .._util.memory import require_memory


class BallRegression(Regression):
    """Members are coordinates in the spectrum's basis, with a column for each output."""

    def __init__(self, covariance: Covariance, radius: float, x: Tensor, weights: Tensor) -> None:
        self._covariance, self._radius, self._kept = covariance, radius, weights > 0
        self._x, self._weights = x[self._kept], weights[self._kept]

    def _weighted(self, rows: Tensor) -> Tensor:
        """One row for each point. No points become one zero row, which constrains nothing."""
        return rows * self._weights.sqrt()[:, None] if len(rows) else rows.sum(0, keepdim=True)

    @cached_property
    def spectrum(self) -> Spectrum:
        covariance, x = self._covariance, self._x
        if covariance.explicit:
            rows = self._weighted(covariance.embed(x))
            return Spectrum.of_features(rows, rows[:0])
        what = f"Least squares on {len(x):,} points"
        require_memory(6 * len(x) ** 2, x.device, what, "Use a class with explicit features.")
        gram = self._weighted(self._weighted(covariance.matrix(x)).T)
        if not covariance.known_psd:
            require_psd(gram)
        return Spectrum.of_gram(gram, gram[:0], gram[:0, 0])

    def _place(self, x: Tensor) -> Spectrum:
        covariance = self._covariance
        if covariance.explicit:
            return self.spectrum.at_features(covariance.embed(x))
        cross, prior = self._weighted(covariance.matrix(self._x, x)).T, covariance.diagonal(x)
        placed = self.spectrum.at_kernel_values(cross, prior)
        if not covariance.known_psd:
            damping = placed.values / (placed.values + 1e-5 * placed.values.mean())
            left = prior - placed.coordinates.square() @ damping
            require_psd(left[:, None, None], prior[:, None])
        return placed

    def fit(self, y: Tensor) -> Tensor:
        """Ridge regression, with the least ridge that stays in the ball."""
        from scipy.optimize import brentq

        spectrum, radius, targets = self.spectrum, self._radius, self._weighted(y[self._kept])
        values = torch.where(spectrum.resolved, spectrum.values, 1.0)[:, None]
        top = spectrum.resolved[:, None] * values.sqrt() * (spectrum.vectors.T @ targets)
        if (top / values).norm() <= radius:
            return top / values

        def excess(log_ridge: float) -> float:
            return float((top / (values + math.exp(log_ridge))).norm()) - radius

        high = math.log(2 * top.norm().item() / radius)
        solution = top / (values + math.exp(brentq(excess, high - 200, high, xtol=1e-14)))
        return solution * min(1.0, radius / solution.norm().item())

    def at(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return self._place(x).coordinates.matmul

    def set_widths(self, member: Tensor, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        """The set is where two ellipsoids meet, so each end of it is a search in 1-D."""
        spectrum = self._place(x)
        centre, data = member[:, 0], spectrum.values / max(beta, 1e-200)
        z = torch.cat([spectrum.coordinates, -spectrum.coordinates])
        outside = spectrum.residual.repeat(2)

        def reach(logit: Tensor) -> Tensor:
            """sup (f − f̂)(x) on a blend of the two ellipsoids, which holds their intersection."""
            own, rest = logit.sigmoid() / self._radius**2, (-logit).sigmoid()
            axes = own[:, None] + rest[:, None] * data
            shift = -own[:, None] * centre / axes
            room = rest + own * (self._radius**2 - centre @ centre).clamp_min(0)
            room = room + (axes * shift.square()).sum(1)
            return (z * shift).sum(1) + (room * ((z.square() / axes).sum(1) + outside / own)).sqrt()

        grid = torch.arange(-60, 61, 2).to(z)
        best = grid[torch.stack([reach(point.expand(len(z))) for point in grid]).argmin(0)]
        for step in (0.5**power for power in range(30)):
            options = torch.stack([best - step, best, best + step])
            best = options.gather(0, torch.stack(list(map(reach, options))).argmin(0, True))[0]
        total = reach(best).reshape(2, -1).sum(0).clamp_min(0)
        return total, total.clone()

    def pair_widths(self, x: Tensor, level: float) -> Tensor:
        if level == 0:
            return x.new_zeros(len(x))
        found, unit = self._place(x), level / (2 * self._radius) ** 2
        scaled = replace(
            found,
            values=found.values / unit,
            coordinates=found.coordinates / math.sqrt(unit),
            residual=found.residual / unit,
        )
        return (level * scaled.objective(scaled.best_rho())).sqrt()

    def sensitivities(self, beta: float) -> Tensor:
        # Scaling g down shows that sup g(x)²/max(‖g‖², β) is reached with ‖g‖² at most β.
        return (self.pair_widths(self._x, beta).square() / beta).nan_to_num(1.0)

    def gain(self, span: float) -> float:
        factor = make_factor(self._covariance, self._x[:0], capacity=len(self._x))
        return factor.add_checked(self._x, (span / self._radius) ** 2 / self._weights).sum().item()
