"""Least squares in a nonlinear class, by local search."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from .._covariance.forms import Features
from .._dimension.function_class import Regression
from .._util.memory import require_memory
from .ball_regression import BallRegression
from .pair_search import best_of_starts, climb, pair_inputs, random_offsets, random_pairs
from .parameter_ball import ParameterBall


class LocalRegression(Regression):
    """Members are offsets from the centre.

    Pair widths, sensitivities and the gain are those of the class linearised there.
    """

    exact = False

    def __init__(
        self, kind: ParameterBall, x: Tensor, weights: Tensor, generator: torch.Generator
    ) -> None:
        self._class, self._x, self._weights, self._generator = kind, x, weights, generator
        self._centre = kind._centre(x)
        self._latest, self.exact = torch.zeros_like(self._centre), self.exact or len(x) == 0

    def _closeness(self, y: Tensor, offsets: Tensor) -> Tensor:
        values = self._class._on_all(self._centre + offsets, self._x)
        return -(values - y).square().sum(-1) @ self._weights

    def fit(self, y: Tensor) -> Tensor:
        if len(y) == 0:
            return self._latest
        # From the centre outwards: at one depth, a single parameter would have just two starts.
        offsets = random_offsets(self._class, self._centre, 12, self._generator)
        offsets *= torch.linspace(0, 1, len(offsets)).to(offsets)[:, None]
        for rate in (1.0, 0.2, 1e-2, 5e-4):  # on the surface, most of a step is projected away
            offsets = climb(self._class, offsets, partial(self._closeness, y), 150, rate)
        return offsets[self._closeness(y, offsets).nan_to_num(-math.inf).argmax()]

    def refit(self, y: Tensor) -> Tensor:
        closeness, start = partial(self._closeness, y), self._latest[None]
        if closeness(start) < 0:
            moved = climb(self._class, start.clone(), closeness, 60, 0.05)
            if torch.equal(moved, start):  # no gradient, as at a saddle or on a flat link
                moved = self.fit(y)[None]
            if closeness(moved) > closeness(start):
                self._latest = moved[0]
        return self._latest

    def at(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda member: self._class._on_all((self._centre + member)[None], x)[0]

    def set_widths(self, member: Tensor, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        lower = best_of_starts(partial(self._reached, member, beta), x)
        # Two members are within 2√β of each other on the data.
        return lower, self._class._width_ceilings(x, self._x, 2 * math.sqrt(beta)).maximum(lower)

    def _reached(self, member: Tensor, beta: float, x: Tensor) -> Tensor:
        """Pairs climb apart at each point, then move along rays to the set's edge."""
        kind, fitted = self._class, self.at(self._x)(member)
        inputs, offsets = pair_inputs(self._x, x), random_pairs(kind, x, self._generator)
        visited = member.expand(2 * len(x), -1).clone()  # where each was last inside the set

        def measure(offsets: Tensor) -> tuple[Tensor, Tensor]:
            values = kind._evaluate(self._centre + offsets, inputs)
            distance = (values[:, :-1] - fitted).square().sum(-1) @ self._weights
            gap = (values[0::2, -1] - values[1::2, -1]).square().sum(-1)
            return gap, distance[:, None] / (max(beta, 1e-200) * (1 - 1e-9))

        def objective(offsets: Tensor) -> Tensor:
            gap, distance = measure(offsets)
            visited.copy_(offsets.detach().where(distance <= 1, visited))
            excess = torch.nn.functional.softplus((distance + 1e-30).log(), 8)
            return (gap + 1e-30).log() - excess.reshape(-1, 2).sum(1)

        def gap_at_edge(inner: Tensor) -> Tensor:
            outer = torch.lerp(inner, offsets, 2.0)
            for _ in range(20):
                middle = (inner + outer) / 2
                inside = measure(kind._project(middle, kind.radius))[1] <= 1
                inner, outer = middle.where(inside, inner), outer.where(inside, middle)
            return measure(kind._project(inner, kind.radius))[0].sqrt()

        offsets = offsets.flatten(0, 1)
        for rate in (0.25, 0.02):
            offsets = climb(kind, offsets, objective, 120, rate)
        # A set can be in several parts, and rays from the fit may not reach the pair's own.
        return gap_at_edge(member.expand_as(offsets)).maximum(gap_at_edge(visited))

    def _tangents(self, x: Tensor) -> Tensor:
        """The gradient of the one output in the parameters, at the centre of the ball."""
        what = f"The gradients of {len(self._centre):,} parameters at {len(x):,} points"
        require_memory(4 * len(x) * len(self._centre), x.device, what, "Use a smaller class.")
        copies = self._centre.repeat(len(x), 1)
        if len(x) == 0:
            return copies
        with torch.enable_grad():
            values = self._class._evaluate(copies.requires_grad_(), x[:, None])
            return torch.autograd.grad(values.sum(), copies)[0]

    @cached_property
    def _linearised(self) -> BallRegression:
        tangents = self._tangents(self._x)
        return BallRegression(Features(), self._class.radius, tangents, self._weights)

    def pair_widths(self, x: Tensor, level: float) -> Tensor:
        return self._linearised.pair_widths(self._tangents(x), level)

    def sensitivities(self, beta: float) -> Tensor:
        return self._linearised.sensitivities(beta)

    def gain(self, span: float) -> float:
        return self._linearised.gain(span)
