"""What classes share whose members are vectors of parameters in a ball."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._dimension.function_class import FunctionClass, Regression
from .._dimension.searches.findings import Search
from .._dimension.witness import Witness
from .._util.checks import TensorLike, as_number, as_tensor, require_finite
from .._util.modes import detached
from .local_regression import LocalRegression
from .pair_search import grow_sequence, reached_widths

_RELATIVE_ERROR = 1e-11  # allowed in a nonlinear function's float64 value


class ParametricClass(FunctionClass, ABC):
    """Parameters are float64 vectors, and come in batches of shape (B, P)."""

    radius: float

    @detached
    def width(self, x: TensorLike, given: TensorLike | None, epsilon: float) -> Tensor:
        """Return a lower bound on the width: a gap at `x` of two members that agree on `given`.

        The pair comes from a seeded gradient search, which can miss the widest. The result has no
        gradient.

        Args:
            x: Query points, shape (m, d). Each is taken on its own.
            given: The history, shape (n, d). It may be empty or None.
            epsilon: How closely the two functions agree on the history, in Euclidean norm.

        Returns:
            The gaps that were reached, shape (m,).
        """
        points, epsilon = self._inputs(x, "x"), as_number(epsilon, "epsilon")
        return reached_widths(self, points, self._inputs_like(given, "given", points), epsilon)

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

    def _grow(self, x: Tensor, search: Search, shuffle: float) -> tuple[list[int], Witness]:
        picks, pairs = grow_sequence(self, x, search)
        return picks, PairWitness(pairs[:, 0].clone(), pairs[:, 1].clone(), self)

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

    def _read_witness(self, stored: dict[str, Any], points: Tensor) -> Witness:
        return PairWitness(stored["first"], stored["second"], self)

    def _settings(self) -> list[float]:
        """The start of a fingerprint: radius, outputs, whether the ball is spectral, and more."""
        return [self.radius, self.outputs, False]

    def _fingerprint(self, witness: Any, probe: Tensor) -> list[Tensor]:
        centre = self._centre(probe)
        values = self._on_all(centre[None] + 0.1 * self.radius, probe)
        return [centre.new_tensor(self._settings()), centre, values]

    def _regression(self, x: Tensor, weights: Tensor, generator: torch.Generator) -> Regression:
        return LocalRegression(self, x, weights, generator)

    def _member_values(self, member: Any, x: Tensor) -> Tensor | None:
        given, centre = as_tensor(member, "member"), self._centre(x)
        require_finite(given, "member", "Pass finite parameters.")
        if given.numel() != len(centre):
            raise ValueError(f"member has {given.numel()} entries. Pass {len(centre)} parameters.")
        parameters, slack = given.reshape(1, -1).to(centre), 8 * torch.finfo(given.dtype).eps
        inside = self._norms(parameters - centre) <= self.radius * (1 + slack)
        return self._on_all(parameters, x) if inside else None


@dataclass(frozen=True, eq=False, repr=False)
class PairWitness(Witness):
    first: Tensor
    second: Tensor
    _class: ParametricClass
    _STORED = ("first", "second")

    def __call__(self, x: TensorLike) -> Tensor:
        inputs, evaluate = self._class._inputs(x, "x").to(self.first.device), self._class._on_all
        if len(self.first) == 0:
            return evaluate(self._class._centre(inputs)[None], inputs)[:0]
        return evaluate(self.first, inputs) - evaluate(self.second, inputs)

    def _proves(self, function_class: ParametricClass, points: Tensor, epsilon: float) -> bool:
        inputs = function_class._inputs(points, "points")
        size = len(function_class._centre(inputs))
        return self.first.shape == self.second.shape == (len(points), size) and all(
            function_class._separates(pair, inputs[: step + 1], epsilon)
            for step, pair in enumerate(torch.stack([self.first, self.second], 1))
        )
