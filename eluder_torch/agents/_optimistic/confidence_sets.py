"""Confidence sets over environments, and the most optimistic policy within each."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..._io.stored import Stored
from ..._rollout.agent import Array, Env, Policy
from ..._rollout.tables import TablePolicy, action_values
from ..._util.checks import TensorLike, as_number, as_probability
from ...theory import beta_star
from .._episodic import Transitions
from .._models.gp_model import GaussianProcessModel
from .._models.linear_models import LinearQuadraticModel
from .._models.model import Planner
from .._models.tabular_models import STORED_COUNTS, Counts, as_finite_class, reward_losses
from .._optimism import RewardRange, greedy
from .._planners import CrossEntropy, DynamicProgramming, _Search
from .._spaces import Spaces

_ONE_HOT_NOISE = math.sqrt(0.5)  # along a unit vector, two one-hot vectors differ by at most √2


def best_distributions(centres: Array, radii: Array, values: Array) -> Array:
    """For each row, the distribution within an L2 radius of `centres` with the most value.

    It is the projection of centre + t·values onto the simplex, for the t that meets the radius. As
    t grows the support only shrinks, and a t solved on too large a support is too small. So
    solving in closed form, and dropping negative entries until none is left, is exact.
    """
    spread = np.ptp(values)
    if spread == 0:
        return centres
    values, support = (values - values.max()) / spread, np.ones(centres.shape, dtype=bool)
    while True:
        size = support.sum(1, keepdims=True)
        base = (centres + (centres * ~support).sum(1, keepdims=True) / size) * support
        top = np.where(support, values, -1.0).max(1, keepdims=True)
        slope = (values - top) * support  # exactly 0 where the support's values are all equal
        slope = (slope - slope.sum(1, keepdims=True) / size) * support
        room = np.maximum(radii**2 - ((base - centres) ** 2).sum(1), 0)
        best = base + np.sqrt(room / ((slope * slope).sum(1) + 1e-300))[:, None] * slope
        if best.min() >= 0:
            return best  # type: ignore[no-any-return]
        support &= best >= 0


class Optimism(Stored, ABC):
    """`name` is part of the stored format, and `status` says how good the plan is."""

    name: str
    status: str

    def __init__(self, planner: Planner, delta: float, confidence_scale: float) -> None:
        self.planner, self.delta = planner, as_probability(delta, "delta")
        self.scale = as_number(confidence_scale, "confidence_scale", allow_zero=True)

    @abstractmethod
    def plan(self, first_state: Any, episode: int, rng: np.random.Generator) -> Policy: ...

    @abstractmethod
    def update(self, steps: Transitions) -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...


class _TableOptimism(Optimism):
    """Widths are those of the transitions, as distances between distributions."""

    _STORED = STORED_COUNTS

    def __init__(self, env: Env, horizon: int | None, delta: float, scale: float) -> None:
        self._counts = Counts(Spaces(env), f"UCRLEluder.{self.name}")
        super().__init__(DynamicProgramming(env, horizon=horizon), delta, scale)
        self._widths = np.full(self._counts.shape, math.nan)

    def update(self, steps: Transitions) -> None:
        self._counts.width = float(self._widths[steps.states, steps.actions].mean())
        self._counts.add(steps)

    def metrics(self) -> dict[str, float]:
        return self._counts.metrics()


class FiniteOptimism(_TableOptimism):
    name, status = "finite", "exact"

    def __init__(
        self,
        env: Env,
        transitions: TensorLike,
        rewards: TensorLike,
        reward_noise: float,
        horizon: int | None,
        delta: float,
        scale: float,
    ) -> None:
        super().__init__(env, horizon, delta, scale)
        self._moves, self._pay = as_finite_class(transitions, rewards, self._counts.shape)
        noise_std = math.sqrt(as_number(reward_noise, "reward_noise", allow_zero=True))
        # A finite class is its own cover, so one β serves all episodes, with no union over them.
        beta = functools.partial(beta_star, steps=1, delta=self.delta / 4, alpha=0, value_bound=0)
        moves = beta(math.log(len(self._moves)), noise_std=_ONE_HOT_NOISE)
        pay = beta(math.log(len(self._pay)), noise_std=noise_std)
        self._move_beta, self._pay_beta = self.scale**2 * moves.value, self.scale**2 * pay.value
        self._optimal: dict[tuple[int, int], Array] = {}

    def _action_values(self, pair: tuple[int, int]) -> Array:
        move, pay = self._moves[pair[0], ..., :-1], self._pay[pair[1]]
        return action_values(move, pay, self.planner.horizon)

    def plan(self, first_state: Any, episode: int, rng: np.random.Generator) -> Policy:
        counts, moves, pay = self._counts, self._moves, self._pay
        seen = counts.outcomes / np.maximum(counts.visits, 1)[..., None]

        def apart(centre: Array) -> Array:
            return (counts.visits * ((moves - centre) ** 2).sum(-1)).sum((1, 2))  # type: ignore[no-any-return]

        near_moves = np.flatnonzero(apart(moves[apart(seen).argmin()]) <= self._move_beta)
        fitted = pay[reward_losses(counts, pay).argmin()]
        pay_gaps = (counts.visits * (pay - fitted) ** 2).sum((1, 2))
        near_pay = np.flatnonzero(pay_gaps <= self._pay_beta)
        members = moves[near_moves]
        self._widths = np.zeros(self._counts.shape)
        for member in members:
            gaps = np.linalg.norm(members - member, axis=-1).max(0)
            self._widths = np.maximum(self._widths, gaps)

        pairs = [(move, reward) for move in near_moves.tolist() for reward in near_pay.tolist()]
        for pair in pairs:
            if pair not in self._optimal:
                self._optimal[pair] = self._action_values(pair)[0].max(1)
        best = greedy(np.array([self._optimal[pair][first_state] for pair in pairs]), rng)
        return TablePolicy(self._action_values(pairs[int(best)]).argmax(-1))


class TabularOptimism(_TableOptimism):
    name, status = "tabular", "relaxation"

    def __init__(
        self,
        env: Env,
        reward_range: tuple[float, float] | None,
        reward_noise: float | None,
        horizon: int | None,
        delta: float,
        scale: float,
    ) -> None:
        super().__init__(env, horizon, delta, scale)
        self._noise_std: float | None = None
        if reward_noise is not None:
            self._noise_std = math.sqrt(as_number(reward_noise, "reward_noise", allow_zero=True))
        self._range = RewardRange(reward_range, self._noise_std)

    def update(self, steps: Transitions) -> None:
        self._range.check(steps.rewards)
        super().update(steps)

    def _radii(self, episode: int) -> list[float]:
        """√β for transitions and for rewards. Each set may miss with chance δ/2 in all."""
        (states, actions), alpha = self._counts.shape, episode**-2.0
        half, pairs = (self._range.high - self._range.low) / 2, states * actions
        noise_std = half if self._noise_std is None else self._noise_std
        steps = (episode - 1) * self.planner.horizon + 1
        delta = self.delta / (4 * episode * (episode + 1))
        # β grows with the episode here, since its cover does, so no running maximum is needed.
        beta = functools.partial(beta_star, steps=steps, delta=delta, alpha=alpha)
        cover = pairs * (states * math.log1p(2 / alpha))
        moves = beta(cover, noise_std=_ONE_HOT_NOISE, value_bound=1.0, outputs=states + 1)
        pay = beta(pairs * math.log1p(half / alpha), noise_std=noise_std, value_bound=half)
        return [self.scale * math.sqrt(found.value) for found in (moves, pay)]

    def _action_values(self, episode: int) -> Array:
        counts, (states, actions) = self._counts, self._counts.shape
        visits, new = np.maximum(counts.visits, 1).ravel(), counts.visits.ravel() == 0
        low, high = self._range.cover(counts.visits.ravel(), counts.reward_sums.ravel())
        move_radius, pay_radius = self._radii(episode)
        radii = np.where(new, 2.0, np.minimum(move_radius / np.sqrt(visits), 2.0))
        centres = counts.outcomes.reshape(-1, states + 1) / visits[:, None]
        centres[new, -1] = 1.0
        means = (counts.reward_sums.ravel() / visits).clip(low, high)
        pay = np.minimum(means + np.where(new, math.inf, pay_radius / np.sqrt(visits)), high)
        self._widths = np.minimum(2 * radii, math.sqrt(2)).reshape(self._counts.shape)

        q, value = np.empty((self.planner.horizon, states, actions)), np.zeros(states + 1)
        narrow = radii < math.sqrt(2)  # a wider ball holds every distribution
        centres, radii, following = centres[narrow], radii[narrow], np.empty(states * actions)
        for row in q[::-1]:
            following[:] = value.max()
            if len(radii):
                following[narrow] = best_distributions(centres, radii, value) @ value
            row.flat = pay + following
            value[:-1] = row.max(1)
        return q

    def plan(self, first_state: Any, episode: int, rng: np.random.Generator) -> Policy:
        return TablePolicy(greedy(self._action_values(episode), rng))


class ContinuousOptimism(Optimism):
    """The planner chooses the action, and where in its band each next coordinate lands."""

    status = "heuristic"
    planner: CrossEntropy
    _STORED: ClassVar = {"model": "_model", "radius": "_planned_radius"}

    def __init__(
        self,
        model: LinearQuadraticModel | GaussianProcessModel,
        planner: CrossEntropy,
        norm_bound: float,
        delta: float,
        scale: float,
    ) -> None:
        super().__init__(planner, delta, scale)
        self.name = "linear" if isinstance(model, LinearQuadraticModel) else "gp"
        self._model, self._norm = model, as_number(norm_bound, "norm_bound", allow_zero=True)
        self._dims = model._states.width
        self._planned_radius = math.nan

    def _radius(self, gains: Tensor) -> Tensor:
        """The self-normalised band of IGP-UCB, with δ shared among the outputs."""
        log_chance = 2 * math.log((self._dims + 1) / self.delta)
        return self.scale * (self._norm + (gains + log_chance).sqrt())

    def plan(self, first_state: Any, episode: int, rng: np.random.Generator) -> Policy:
        return _Search(self.planner, self._model._optimistic(self._radius), rng, self._dims)

    def update(self, steps: Transitions) -> None:
        radius = self._radius(Tensor([self._model.metrics()["information_gain"]])).item()
        self._model.update(steps)
        self._planned_radius = radius

    def metrics(self) -> dict[str, float]:
        found = self._model.metrics()
        return {**found, "width": 2 * self._planned_radius * found["width"]}
