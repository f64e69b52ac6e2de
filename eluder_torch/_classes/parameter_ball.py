"""A class whose members are vectors of parameters in a ball, as the gradient searches see it."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .._dimension.function_class import FunctionClass

_RELATIVE_ERROR = 1e-11  # allowed in a nonlinear function's float64 value


class ParameterBall(FunctionClass, ABC):
    """Parameters are float64 vectors, and come in batches of shape (B, P)."""

    radius: float

    @abstractmethod
    def _centre(self, x: Tensor) -> Tensor:
        """The middle of the ball, for inputs like x."""

    @abstractmethod
    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Each member on its own points (B, m, ...), giving (B, m, outputs)."""

    def _norms(self, offsets: Tensor) -> Tensor:
        norms: Tensor = offsets.norm(dim=-1)
        return norms

    def _project(self, offsets: Tensor, radius: float) -> Tensor:
        """The nearest offsets from the centre that have at most this norm."""
        return offsets * (radius / self._norms(offsets).clamp_min(radius))[:, None]

    def _on_all(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self._evaluate(parameters, x.expand(len(parameters), *x.shape))

    def _output_count(self, x: Tensor) -> int:
        return self._on_all(self._centre(x)[None], x[:1]).shape[-1]

    def _width_ceilings(self, x: Tensor, given: Tensor, epsilon: float) -> Tensor:
        """Proved upper bounds on the widths."""
        return torch.full((len(x),), math.inf, dtype=torch.float64, device=x.device)

    def _separates(self, pair: Tensor, points: Tensor, epsilon: float) -> bool:
        """Whether two members (2, P) make the last of `points` independent of the others."""
        if not pair.isfinite().all():
            return False
        in_class = self._norms(pair - self._centre(points)) <= self.radius * (1 - _RELATIVE_ERROR)
        first, second = (self._on_all(member[None], points)[0] for member in pair)
        gaps = (first - second).norm(dim=-1)
        error = _RELATIVE_ERROR * (first.norm(dim=-1) + second.norm(dim=-1))
        agree_before = (gaps + error)[:-1].norm() <= epsilon
        return bool(in_class.all() and agree_before and (gaps - error)[-1] > epsilon)
