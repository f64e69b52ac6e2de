"""The functions that prove an eluder sequence, and their recheck.

The recheck shares no code with the searches: it evaluates the kernel and tests the definition.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from .._covariance.forms import Covariance, Features
from .._numerics.distance import ROUNDOFF
from .._util.checks import TensorLike, as_indices, as_points
from .classes import FiniteClass, FunctionClass
from .parametric import ParametricClass

_NETWORK_ERROR = 1e-11  # allowed in a nonlinear function's float64 value, relative to its size


class Witness(ABC):
    """For each step of a sequence, two functions of the class that show its independence.

    Call it on points to get their differences, in float64. What it holds depends on the class:

    - RKHS, linear and quadratic classes: `coefficients` and `centres`. Row t gives the difference
      g = Σ coefficients[t, i]·k(·, centres[i]), or if `centres` is None, g's weights on the
      features. The pair is ±g/2, in the first output. Calls give (steps, m).
    - Other classes: `first` and `second`, with a row of flattened parameters for each step, or
      for a `FiniteClass` the functions' indices. Calls give (steps, m, outputs).
    """

    @abstractmethod
    def __call__(self, x: TensorLike) -> Tensor: ...

    @abstractmethod
    def _proves(self, function_class: FunctionClass, points: Tensor, epsilon: float) -> bool:
        """Whether each of `points` is ε-independent of those before it, rounding allowed for."""

    def _tensors(self) -> dict[str, Tensor | None]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        return f"Witness({len(next(iter(vars(self).values())))} steps)"


@dataclass(frozen=True, eq=False, repr=False)
class KernelWitness(Witness):
    coefficients: Tensor
    centres: Tensor | None
    _covariance: Covariance

    def __call__(self, x: TensorLike) -> Tensor:
        """Evaluate every function at points (m, d). Returns float64 of shape (steps, m)."""
        points = as_points(x, "x", batched=False).to(self.coefficients)
        if self.centres is not None:
            return self.coefficients @ self._covariance.matrix(self.centres, points)
        assert isinstance(self._covariance, Features)
        return self.coefficients @ self._covariance.embed(points).T

    def _proves(self, function_class: FunctionClass, points: Tensor, epsilon: float) -> bool:
        radius: float = vars(function_class)["radius"]
        coefficients, kernel = self.coefficients, self._covariance
        if len(coefficients) != len(points):
            return False
        if len(points) == 0:
            return True
        if self.centres is None:
            squared_norms = coefficients.square().sum(1)
            magnitude = squared_norms.sqrt()
            terms, error = torch.zeros_like(magnitude), kernel.entry_error(coefficients.shape[1])
        else:
            squared_norms = (coefficients * self(self.centres)).sum(1)
            magnitude = coefficients.abs() @ kernel.diagonal(self.centres).sqrt()
            terms, error = (coefficients != 0).double().sum(1), kernel.entry_error(points.shape[1])
        slip = (error + terms * ROUNDOFF) * magnitude

        values = self(points)
        doubt = slip[:, None] * kernel.diagonal(points.to(values)).sqrt()
        in_class = squared_norms + 2 * slip * magnitude <= (2 * radius) ** 2
        disagreement = (values.abs() + doubt).tril(-1).square().sum(1)
        steps = torch.arange(len(points)).to(values)
        agree_before = disagreement * (1 + steps * ROUNDOFF) <= epsilon**2
        differ_now = (values - doubt).diagonal() > epsilon
        return bool(torch.all(in_class & agree_before & differ_now))


@dataclass(frozen=True, eq=False, repr=False)
class PairWitness(Witness):
    first: Tensor
    second: Tensor
    _class: ParametricClass

    def __call__(self, x: TensorLike) -> Tensor:
        inputs, evaluate = self._class._inputs(x, "x").to(self.first.device), self._class._on_all
        if len(self.first) == 0:
            return evaluate(self._class._centre(inputs)[None], inputs)[:0]
        return evaluate(self.first, inputs) - evaluate(self.second, inputs)

    def _proves(self, function_class: FunctionClass, points: Tensor, epsilon: float) -> bool:
        assert isinstance(function_class, ParametricClass)
        own, inputs = (
            PairWitness(self.first, self.second, function_class),
            self._class._inputs(points, "points"),
        )
        size = len(function_class._centre(inputs))
        return self.first.shape == self.second.shape == (len(points), size) and all(
            own._proves_step(step, inputs[: step + 1], epsilon) for step in range(len(points))
        )

    def _proves_step(self, step: int, points: Tensor, epsilon: float) -> bool:
        """Whether that step's pair makes the last of `points` independent of the others."""
        kind, pair = self._class, torch.stack([self.first[step], self.second[step]])
        if not pair.isfinite().all():
            return False
        in_class = kind._norms(pair - kind._centre(points)) <= kind.radius * (1 - _NETWORK_ERROR)
        first, second = (kind._on_all(member[None], points)[0] for member in pair)
        gaps = (first - second).norm(dim=-1)
        doubt = _NETWORK_ERROR * (first.norm(dim=-1) + second.norm(dim=-1))
        agree_before = (gaps + doubt)[:-1].norm() <= epsilon
        return bool(in_class.all() and agree_before and (gaps - doubt)[-1] > epsilon)


@dataclass(frozen=True, eq=False, repr=False)
class TableWitness(Witness):
    first: Tensor
    second: Tensor
    _class: FiniteClass

    def __call__(self, x: TensorLike) -> Tensor:
        values = self._class.values[:, as_indices(x, "x", self._class.values.shape[1])]
        return values[self.first] - values[self.second]

    def _proves(self, function_class: FunctionClass, points: Tensor, epsilon: float) -> bool:
        """In rational arithmetic, so with no rounding at all."""
        assert isinstance(function_class, FiniteClass)
        values, level = function_class.values, Fraction(epsilon) ** 2
        if not len(self.first) == len(self.second) == len(points):
            return False
        for step, pair in enumerate(zip(self.first.tolist(), self.second.tolist(), strict=True)):
            if max(pair) >= len(values) or points.max() >= values.shape[1]:
                return False
            first, second = values[list(pair)][:, points[: step + 1]].tolist()
            gaps = [
                sum((Fraction(a) - Fraction(b)) ** 2 for a, b in zip(u, v, strict=True))
                for u, v in zip(first, second, strict=True)
            ]
            if not sum(gaps[:-1]) <= level < gaps[-1]:
                return False
        return True
