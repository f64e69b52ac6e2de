"""The functions that prove an eluder sequence, and their recheck.

The recheck evaluates the stored functions and tests the definition, so it rests on none of a
search's factorisations or estimates. It does share the code that evaluates a kernel or a member,
and the search over pairs accepts a step by this same test.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._numerics.distance import ROUNDOFF
from .._util.checks import TensorLike, as_points
from .._util.memory import chunks


class Witness(ABC):
    """For each step of a sequence, two functions of the class that show its independence.

    Call it on points (m, d) to get their differences, in float64. What it holds depends on the
    class:

    - RKHS, linear and quadratic classes: `coefficients` and `centres`. Row t gives the difference
      g = Σ coefficients[t, i]·k(·, centres[i]), or if `centres` is None, g's weights on the
      features. The pair is ±g/2, in the first output. Calls give (steps, m).
    - Other built-in classes: `first` and `second`, with a row of flattened parameters for each
      step, or for a `FiniteClass` the functions' indices. Calls give (steps, m, outputs).
    - Your own class: `widths`, the width that it reported at each step. There are no functions,
      so a call raises a `TypeError`.

    Examples:
        >>> found = et.eluder_dimension(et.RKHSBall(), torch.eye(2), epsilon=0.5)
        >>> (found.witness(found.points).abs() > 0.5).tolist()
        [[True, False], [False, True]]
    """

    _STORED: ClassVar[tuple[str, ...]]  # the fields in a saved result

    @abstractmethod
    def __call__(self, x: TensorLike) -> Tensor: ...

    @abstractmethod
    def _proves(self, function_class: Any, points: Tensor, epsilon: float) -> bool:
        """Whether each of `points` is ε-independent of those before it, rounding allowed for."""

    def __repr__(self) -> str:
        return f"Witness({len(getattr(self, self._STORED[0]))} steps)"


@dataclass(frozen=True, eq=False, repr=False)
class KernelWitness(Witness):
    coefficients: Tensor
    centres: Tensor | None
    _covariance: Covariance
    _STORED = ("coefficients", "centres")

    def __call__(self, x: TensorLike) -> Tensor:
        """Evaluate every function at points (m, d). Returns float64 of shape (steps, m)."""
        points = as_points(x, "x", batched=False).to(self.coefficients)
        return self.coefficients @ self._basis(points)

    def _basis(self, points: Tensor) -> Tensor:
        """What the coefficients multiply, with a column for each point."""
        if self.centres is not None:
            return self._covariance.matrix(self.centres, points)
        return self._covariance.embed(points).T

    def _proves(self, function_class: Any, points: Tensor, epsilon: float) -> bool:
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
        norm_error = (error + terms * ROUNDOFF) * magnitude

        in_class = squared_norms + 2 * norm_error * magnitude <= (2 * function_class.radius) ** 2
        points = as_points(points, "points", batched=False).to(coefficients)
        basis, deviations = self._basis(points), kernel.diagonal(points).sqrt()
        steps = torch.arange(len(points)).to(coefficients)
        # Some steps at a time, each on the points up to its own: all at once takes gigabytes.
        for part in chunks(len(points), len(points), least=256, device=points.device):
            values = coefficients[part] @ basis[:, : part.stop]
            value_error = norm_error[part, None] * deviations[: part.stop]
            disagreement = (values.abs() + value_error).tril(part.start - 1).square().sum(1)
            agree_before = disagreement * (1 + steps[part] * ROUNDOFF) <= epsilon**2
            differ_now = (values - value_error).diagonal(part.start) > epsilon
            if not torch.all(in_class[part] & agree_before & differ_now):
                return False
        return True
