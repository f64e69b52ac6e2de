"""The widths, sequences and witnesses of a ball of parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._dimension.function_class import Regression
from .._dimension.searches.findings import Search
from .._dimension.witness import Witness
from .._util.checks import TensorLike, as_number, as_tensor, require_finite
from .._util.modes import detached
from .local_regression import LocalRegression
from .pair_search import grow_sequence, reached_widths
from .parameter_ball import ParameterBall


class ParametricClass(ParameterBall):
    """A ball of parameters that is measured by gradient search."""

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

    def _grow(self, x: Tensor, search: Search, shuffle: float) -> tuple[list[int], Witness]:
        picks, pairs = grow_sequence(self, x, search)
        return picks, PairWitness(pairs[:, 0].clone(), pairs[:, 1].clone(), self)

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
