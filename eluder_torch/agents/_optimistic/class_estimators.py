"""Least squares over a function class, and its width on a sensitivity sample of the data."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._covariance.forms import Covariance, Features
from ..._dimension.geometry import FeatureGeometry, geometry_of
from ..._dimension.pair_search import climb
from ..._dimension.parametric import ParametricClass
from ..._dimension.spectrum import Spectrum
from ..._util.memory import require_memory
from ...theory._least_squares import _constrained_solution
from .value_iteration import Estimator

Predictor = Callable[[Tensor | None], Tensor]


class Sampling(NamedTuple):
    oversampling: float
    rng: np.random.Generator

    def weights(self, counts: Tensor, sensitivities: Callable[[], Tensor]) -> Tensor:
        """Each copy of a point stays with chance p and then counts 1/p times, a whole number."""
        if self.oversampling == math.inf or len(counts) == 0:
            return counts
        worth = (1 / (self.oversampling * sensitivities())).floor().clamp(1, 1e15)
        return worth * torch.from_numpy(self.rng.binomial(counts.long().numpy(), 1 / worth.numpy()))


class _WeightedData:
    """One decomposition of weighted points serves every query, every target and every β."""

    def __init__(self, covariance: Covariance, points: Tensor, weights: Tensor) -> None:
        self._covariance, self._points = covariance, points[weights > 0]
        count = len(self._points)
        self.roots = weights[weights > 0].sqrt() if count else weights.new_ones(1)
        if not isinstance(covariance, Features):
            what = f"Least squares on {count:,} distinct pairs"
            require_memory(6 * count**2, points.device, what, "Use a class with explicit features.")
        geometry = geometry_of(covariance, self._points, points[:0], 1.0)
        if isinstance(geometry, FeatureGeometry):
            geometry = replace(geometry, history=geometry.history * self.roots[:, None])
        else:
            geometry = replace(geometry, gram=geometry.gram * self.roots * self.roots[:, None])
        self.spectrum = geometry.spectrum()

    def at(self, x: Tensor) -> Spectrum:
        spectrum, covariance = self.spectrum, self._covariance
        if isinstance(covariance, Features):
            assert spectrum.directions is not None
            coordinates = covariance.embed(x) @ spectrum.directions.T
        else:
            cross = (
                covariance.matrix(x, self._points) if len(self._points) else x.new_zeros(len(x), 1)
            )
            whitening = spectrum.vectors * (spectrum.resolved * spectrum.values.rsqrt())
            coordinates = (cross * self.roots) @ whitening
        prior = covariance.diagonal(x)
        residual = prior - coordinates.square().sum(1)
        return replace(
            spectrum, coordinates=coordinates, residual=residual * (residual > 1e-13 * prior)
        )

    def reach(self, x: Tensor, level: float, radius: float) -> Tensor:
        """sup g(x) over ‖g‖ ≤ 2·radius with weighted squares that sum to at most `level`."""
        if level == 0:
            return x.new_zeros(len(x))
        found, unit = self.at(x), level / (2 * radius) ** 2
        scaled = replace(
            found,
            values=found.values / unit,
            coordinates=found.coordinates / math.sqrt(unit),
            residual=found.residual / unit,
        )
        return (level * scaled.objective(scaled.best_rho())).sqrt()


class BallEstimator(Estimator):
    """Two members within √β of the fit are within 2√β of each other, which gives the bonus."""

    def __init__(
        self,
        covariance: Covariance,
        radius: float,
        points: Tensor,
        counts: Tensor,
        queries: Tensor,
        beta: float,
        sampling: Sampling,
    ) -> None:
        self._radius, self._beta, self._queries = radius, beta, queries
        self._data = data = _WeightedData(covariance, points, counts)
        self._at_queries = data.at(queries).coordinates
        # Scaling g down shows that sup g(x)²/max(‖g‖², β) is reached with ‖g‖² at most β.
        self.weights = sampling.weights(
            counts, lambda: (data.reach(points, beta, radius).square() / beta).nan_to_num(1.0)
        )
        same = torch.equal(self.weights, counts)
        self._sample = data if same else _WeightedData(covariance, points, self.weights)

    def fit(self, targets: Tensor) -> Predictor:
        data = self._data
        weighted = (targets * data.roots[: len(targets)])[:, None]
        solution = _constrained_solution(data.spectrum, weighted, self._radius)[:, 0]
        return lambda x: (self._at_queries if x is None else data.at(x).coordinates) @ solution

    def bonus(self, x: Tensor | None) -> Tensor:
        return self._sample.reach(self._queries if x is None else x, 4 * self._beta, self._radius)


class TableEstimator(Estimator):
    """Points are columns of `values`. Everything is exact, by enumeration."""

    def __init__(
        self, values: Tensor, points: Tensor, counts: Tensor, beta: float, sampling: Sampling
    ) -> None:
        self._values, self._seen, self._counts = values, values[:, points], counts
        self.weights = sampling.weights(counts, lambda: self._sensitivities(beta))
        self._widths = values.new_zeros(values.shape[1])
        for member, seen in zip(values, self._seen, strict=True):
            near = (self._seen - seen).square() @ self.weights <= 4 * beta
            self._widths = self._widths.maximum((values[near] - member).amax(0))

    def _sensitivities(self, beta: float) -> Tensor:
        largest = torch.zeros_like(self._counts)
        for seen in self._seen:
            squares = (self._seen - seen).square()
            shares = squares / (squares @ self._counts).clamp_min(beta + 1e-300)[:, None]
            largest = largest.maximum(shares.amax(0))
        return largest

    def fit(self, targets: Tensor) -> Predictor:
        best = self._values[((self._seen - targets).square() @ self._counts).argmin()]
        return lambda x: best if x is None else best[x]

    def bonus(self, x: Tensor | None) -> Tensor:
        return self._widths if x is None else self._widths[x]


def tangent_features(function_class: ParametricClass, x: Tensor) -> Tensor:
    """The gradient of each output in the parameters, at the centre of the ball."""
    centre = function_class._centre(x)
    what = f"The gradients of {len(centre):,} parameters at {len(x):,} pairs"
    require_memory(4 * len(x) * len(centre), x.device, what, "Use a smaller class.")
    if len(x) == 0:
        return centre.new_zeros(0, len(centre))
    with torch.enable_grad():
        copies = centre.repeat(len(x), 1).requires_grad_()
        return torch.autograd.grad(function_class._evaluate(copies, x[:, None]).sum(), copies)[0]


class NonlinearEstimator(Estimator):
    """The fit is a local search, and the bonus that of the class linearised at its centre."""

    def __init__(
        self,
        function_class: ParametricClass,
        points: Tensor,
        counts: Tensor,
        queries: Tensor,
        beta: float,
        sampling: Sampling,
    ) -> None:
        self._class, self._points, self._counts = function_class, points, counts
        self._queries, self._centre = queries, function_class._centre(queries)
        tangents = [tangent_features(function_class, x) for x in (points, queries)]
        self._linear = BallEstimator(
            Features(), function_class.radius, tangents[0], counts, tangents[1], beta, sampling
        )
        self.weights = self._linear.weights
        self._offset = torch.zeros_like(self._centre)[None]  # each fit starts from the one before

    def _values(self, offset: Tensor, x: Tensor) -> Tensor:
        return self._class._on_all(self._centre + offset, x)[0, :, 0]

    def fit(self, targets: Tensor) -> Predictor:
        def closeness(offset: Tensor) -> Tensor:
            return -((self._values(offset, self._points) - targets).square() @ self._counts)[None]

        if len(targets):
            moved = climb(self._class, self._offset.clone(), closeness, 60, 0.05)
            if closeness(moved) > closeness(self._offset):
                self._offset = moved
        offset = self._offset
        return lambda x: self._values(offset, self._queries if x is None else x)

    def bonus(self, x: Tensor | None) -> Tensor:
        return self._linear.bonus(None if x is None else tangent_features(self._class, x))
