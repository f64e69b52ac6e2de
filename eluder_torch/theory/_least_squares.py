"""Least squares in each kind of class, and the widths of the set around the estimate."""

import math
from typing import Protocol

import torch
from torch import Tensor

from .._covariance.forms import Features
from .._covariance.recognise import as_scalar_covariance
from .._dimension.api import largest_norm
from .._dimension.classes import FiniteClass, RKHSBall
from .._dimension.geometry import geometry_of
from .._dimension.pair_search import climb, random_offsets, random_pairs
from .._dimension.parametric import (
    GeneralizedLinearClass,
    LinearClass,
    ParametricClass,
    QuadraticClass,
)
from .._dimension.spectrum import Spectrum
from .._dimension.width import width

_STARTS = 4  # pairs for each point, since one can end on a low peak


class Fit(Protocol):
    exact: bool

    def predict(self, x: Tensor) -> Tensor:
        """Shape (m, outputs)."""

    def widths(self, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        """Lower and upper ends."""


class TableFit:
    exact = True

    def __init__(self, function_class: FiniteClass, x: Tensor, y: Tensor) -> None:
        self._values, seen = function_class.values, function_class.values[:, x]
        self._best = int((seen - y).square().sum((1, 2)).argmin())
        self._distances = (seen - seen[self._best]).square().sum((1, 2))

    def predict(self, x: Tensor) -> Tensor:
        return self._values[self._best, x]

    def widths(self, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        members = self._values[self._distances <= beta][:, x]
        widest = members.new_zeros(len(x))
        for member in members:
            widest = widest.maximum((members - member).norm(dim=-1).amax(0))
        return widest, widest.clone()


def _constrained_solution(spectrum: Spectrum, y: Tensor, radius: float) -> Tensor:
    """Ridge regression, in the spectrum's basis, with the least ridge that stays in the ball."""
    from scipy.optimize import brentq

    targets = y if len(y) else y.new_zeros(1, y.shape[1])  # an empty history is one zero row
    values = torch.where(spectrum.resolved, spectrum.values, 1.0)[:, None]
    top = spectrum.resolved[:, None] * values.sqrt() * (spectrum.vectors.T @ targets)
    if (top / values).norm() <= radius:
        return top / values

    def excess(log_ridge: float) -> float:
        return float((top / (values + math.exp(log_ridge))).norm()) - radius

    high = math.log(2 * top.norm().item() / radius)
    solution = top / (values + math.exp(brentq(excess, high - 200, high, xtol=1e-14)))
    return solution * min(1.0, radius / solution.norm().item())


class BallFit:
    """An RKHS ball. The set is where two ellipsoids meet, so each end of it is a search in 1-D."""

    exact = True

    def __init__(self, ball: RKHSBall, x: Tensor, y: Tensor) -> None:
        self._covariance, self._radius = as_scalar_covariance(ball.kernel, x), ball.radius
        self._x, self._y = x, y.clone()

    def _solve(self, x: Tensor) -> tuple[Spectrum, Tensor]:
        spectrum = geometry_of(self._covariance, self._x, x, 1.0).spectrum()
        return spectrum, _constrained_solution(spectrum, self._y, self._radius)

    def predict(self, x: Tensor) -> Tensor:
        spectrum, solution = self._solve(x)
        return spectrum.coordinates @ solution

    def widths(self, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        spectrum, solution = self._solve(x)
        centre, data = solution[:, 0], spectrum.values / max(beta, 1e-200)
        z = torch.cat([spectrum.coordinates, -spectrum.coordinates])
        outside = spectrum.residual.repeat(2)

        def reach(log_odds: Tensor) -> Tensor:
            """sup (f − f̂)(x) on a blend of the two ellipsoids, which holds their intersection."""
            own, rest = log_odds.sigmoid() / self._radius**2, (-log_odds).sigmoid()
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


class ParametricFit:
    def __init__(
        self, function_class: ParametricClass, x: Tensor, y: Tensor, generator: torch.Generator
    ) -> None:
        self._class, self._x, self._generator = function_class, x, generator
        self._centre = function_class._centre(x)
        self._offset, self.exact = torch.zeros_like(self._centre), True
        linear = isinstance(function_class, LinearClass | QuadraticClass)
        if linear and vars(function_class)["norm"] == "frobenius":
            assert isinstance(function_class, LinearClass | QuadraticClass)
            features = function_class._features(x)
            spectrum = geometry_of(Features(), features, features[:0], 1.0).spectrum()
            solution = _constrained_solution(spectrum, y, function_class.radius)
            assert spectrum.directions is not None
            self._offset = (solution.T @ spectrum.directions).flatten()
        elif len(x):
            self._offset, self.exact = self._search(y), False

    def _search(self, y: Tensor) -> Tensor:
        def closeness(offsets: Tensor) -> Tensor:
            return -(self._class._on_all(self._centre + offsets, self._x) - y).square().sum((1, 2))

        # From the centre outwards: at one depth, a single parameter would have just two starts.
        offsets = random_offsets(self._class, self._centre, 12, self._generator)
        offsets *= torch.linspace(0, 1, len(offsets)).to(offsets)[:, None]
        for rate in (1.0, 0.2, 1e-2, 5e-4):  # on the surface, most of a step is projected away
            offsets = climb(self._class, offsets, closeness, 150, rate)
        return offsets[closeness(offsets).nan_to_num(-math.inf).argmax()]

    def predict(self, x: Tensor) -> Tensor:
        return self._class._on_all((self._centre + self._offset)[None], x)[0]

    def widths(self, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        parts = x.repeat_interleave(_STARTS, 0).split(64)
        lower = torch.cat([self._reached(part, beta) for part in parts]).view(-1, _STARTS).amax(1)
        kind = self._class
        if not isinstance(kind, LinearClass | QuadraticClass | GeneralizedLinearClass):
            return lower, torch.full_like(lower, math.inf)
        least, greatest = 1.0, 1.0
        if isinstance(kind, GeneralizedLinearClass):
            kind._check_slopes(largest_norm(torch.cat([self._x, x])))
            least, greatest = kind.slopes
        # Two members are within 2√β of each other on the data.
        ball = kind._scalar_ball(x.shape[1], outer=True)
        apart = min(max(2 * math.sqrt(beta) / least, 1e-30 * ball.radius), 1e30 * ball.radius)
        upper = width(x, kernel=ball.kernel, given=self._x, epsilon=apart, radius=ball.radius)
        return lower, (greatest * (1 + 1e-9) * upper).maximum(lower)

    def _reached(self, x: Tensor, beta: float) -> Tensor:
        """Pairs climb apart at each point, then move along their rays from f̂ to the set's edge."""
        if len(x) == 0:
            return self._centre.new_zeros(0)
        inputs = torch.cat([self._x.expand(len(x), *self._x.shape), x[:, None]], 1)
        inputs = inputs.repeat_interleave(2, 0)
        fitted = self._class._evaluate((self._centre + self._offset)[None], inputs[:1])[:, :-1]

        def measure(offsets: Tensor) -> tuple[Tensor, Tensor]:
            values = self._class._evaluate(self._centre + offsets, inputs)
            distance = (values[:, :-1] - fitted).square().sum((1, 2)) / max(beta, 1e-200)
            return (values[0::2, -1] - values[1::2, -1]).square().sum(-1), distance

        def objective(offsets: Tensor) -> Tensor:
            gap, distance = measure(offsets)
            excess = torch.nn.functional.softplus((distance + 1e-30).log(), 8)
            return (gap + 1e-30).log() - excess.reshape(-1, 2).sum(1)

        offsets = random_pairs(self._class, x, self._generator)
        for rate in (0.25, 0.02):
            offsets = climb(self._class, offsets, objective, 120, rate)

        def along(share: Tensor) -> Tensor:
            moved = torch.lerp(self._offset, offsets, share)
            return self._class._project(moved, self._class.radius)

        low, high = offsets.new_zeros(len(offsets), 1), offsets.new_full((len(offsets), 1), 2.0)
        for _ in range(20):
            middle = (low + high) / 2
            inside = measure(along(middle))[1][:, None] <= 1 - 1e-9
            low, high = torch.where(inside, middle, low), torch.where(inside, high, middle)
        return measure(along(low))[0].sqrt()
