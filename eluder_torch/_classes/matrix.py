"""What classes share whose parameters are a matrix that multiplies some features."""

from typing import Any, Literal

import torch
from torch import Tensor

from .._covariance.forms import Features
from .._dimension.function_class import Regression
from .._dimension.searches.findings import Findings, Search
from .._dimension.witness import KernelWitness, Witness
from .._domain.box import Box
from .._util.checks import TensorLike, as_count, as_points, as_scale, require_choice
from .ball_regression import BallRegression
from .local_regression import LocalRegression
from .parametric import ParametricClass
from .rkhs_ball import RKHSBall

Norm = Literal["frobenius", "spectral"]


class MatrixClass(ParametricClass):
    def __init__(self, radius: float = 1.0, *, outputs: int = 1, norm: Norm = "frobenius") -> None:
        require_choice(norm, "norm", ("frobenius", "spectral"))
        self.radius, self.norm = as_scale(radius, "radius"), norm
        self.outputs = as_count(outputs, "outputs", least=1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.radius:g}, outputs={self.outputs}, norm={self.norm!r})"

    def _features(self, x: Tensor) -> Tensor:
        return x

    def _matrices(self, offsets: Tensor) -> Tensor:
        """(B, k, rows, columns): the k matrices whose spectral norms are bounded."""
        return offsets.reshape(len(offsets), 1, self.outputs, offsets.shape[1] // self.outputs)

    def _centre(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.outputs * self._features(x[:0]).shape[-1])

    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self._features(x) @ parameters.reshape(len(parameters), self.outputs, -1).mT

    def _norms(self, offsets: Tensor) -> Tensor:
        if self.norm == "frobenius":
            return super()._norms(offsets)
        largest: Tensor = torch.linalg.svdvals(self._matrices(offsets)).amax((-2, -1))
        return largest

    def _project(self, offsets: Tensor, radius: float) -> Tensor:
        if self.norm == "frobenius":
            return super()._project(offsets, radius)
        left, values, right = torch.linalg.svd(self._matrices(offsets), full_matrices=False)
        clipped: Tensor = (left * values.clamp_max(radius)[..., None, :]) @ right
        return clipped.flatten(1)

    def _scalar_ball(self, outer_dims: int | None = None) -> RKHSBall:
        """A scalar class whose widths are at most those of θ·features.

        Given the points' number of columns, it is one whose widths are at least those.
        Projecting the outputs on a unit vector shrinks both norms, and loses nothing at one point.
        """
        return RKHSBall(None, self.radius)

    def _width_ceilings(self, x: Tensor, given: Tensor, epsilon: float) -> Tensor:
        ball = self._scalar_ball(x.shape[1])
        epsilon = min(max(epsilon, 1e-30 * ball.radius), 1e30 * ball.radius)
        return (1 + 1e-9) * ball.width(x, given, epsilon)

    def _settings(self) -> list[float]:
        return [self.radius, self.outputs, self.norm == "spectral"]


class FeatureClass(MatrixClass):
    """θ·features(x), which lies between two scalar balls. They are mostly the same one."""

    _KEEPS_MEMORY_LIMIT = True

    def width(self, x: TensorLike, given: TensorLike | None, epsilon: float) -> Tensor:
        """Return the largest gap at `x` of two functions that agree on `given`.

        It is exact and differentiable, as `et.width` is. For a `QuadraticClass` with the spectral
        norm it is only a lower bound: the width of the Frobenius ball inside.

        Args:
            x: Query points, shape (m, d). Each is taken on its own.
            given: The history, shape (n, d). It may be empty or None.
            epsilon: How closely the two functions agree on the history, in Euclidean norm.

        Returns:
            The widths, shape (m,).
        """
        return self._scalar_ball().width(x, given, epsilon)

    def _bracket(self, domain: Any, search: Search) -> Findings:
        dims = domain.dim if isinstance(domain, Box) else as_points(domain, "domain").shape[-1]
        inner, outer = self._scalar_ball(), self._scalar_ball(dims)
        if inner.radius == outer.radius:
            return inner._bracket(domain, search)
        with search.clock.share(0.5):
            found = inner._bracket(domain, search)
        return found._replace(uppers=outer._bracket(domain, search._replace(restarts=0)).uppers)

    def _read_witness(self, stored: dict[str, Any], points: Tensor) -> Witness:
        return self._scalar_ball()._read_witness(stored, points)

    def _fingerprint(self, witness: KernelWitness, probe: Tensor) -> list[Tensor]:
        gram = witness._covariance.matrix(probe.double())
        return [gram.new_tensor(self._settings()), gram]

    def _regression(self, x: Tensor, weights: Tensor, generator: torch.Generator) -> Regression:
        ball = self._scalar_ball(x.shape[1])
        if self.outputs == 1 and ball.radius == self.radius:
            return ball._regression(x, weights, generator)
        form = _FrobeniusRegression if self.norm == "frobenius" else LocalRegression
        return form(self, x, weights, generator)


class _FrobeniusRegression(LocalRegression):
    """With several outputs the fit is still ridge regression, but the widths need a search."""

    _class: FeatureClass
    exact = True

    def fit(self, y: Tensor) -> Tensor:
        features = self._class._features(self._x)
        ridge = BallRegression(Features(), self._class.radius, features, self._weights)
        assert ridge.spectrum.directions is not None
        return (ridge.fit(y).T @ ridge.spectrum.directions).flatten()
