"""Optimistic least-squares value iteration: the loop that KOVI and F-LSVI share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._io.stored import Schema
from ..._rollout.agent import Array, Env, Policy
from ..._rollout.tables import TablePolicy
from ..._util.checks import as_number, as_probability, require_flag
from ..._util.memory import require_memory
from ..._util.modes import detached
from .._episodic import EpisodicAgent, Transitions
from .._optimism import RewardRange, greedy, scale_label
from .._spaces import Finite, Spaces, finite, horizon_of
from .replay import Replay


class Estimator(NamedTuple):
    """Regression and a bonus on one data set. Both answer for `queries` when x is None."""

    fit: Callable[[Tensor], Callable[[Tensor | None], Tensor]]  # from targets to a function of x
    bonus: Callable[[Tensor | None], Tensor]


class ValueIteration(EpisodicAgent):
    _NAME: str  # part of the stored format
    _KNOWLEDGE: ClassVar[Schema] = {"replay": "_replay", "metrics": "_metrics"}

    def __init__(
        self,
        env: Env,
        pooled: bool,
        reward_range: tuple[float, float] | None,
        delta: float,
        confidence_scale: float,
        horizon: int | None,
        seed: int,
    ) -> None:
        spaces = Spaces(env)
        self._actions = finite(spaces.actions, self._NAME, spaces.advice).size
        super().__init__(spaces, horizon_of(env, horizon), seed)
        require_flag(pooled, "pooled")
        self._pooled, self._rewards = bool(pooled), RewardRange(reward_range)
        self._delta = as_probability(delta, "delta")
        self._scale = as_number(confidence_scale, "confidence_scale", allow_zero=True)
        states = spaces.states
        count = states.size if isinstance(states, Finite) else None
        self._table_size = None if count is None else count * self._actions
        what = f"A table of {self._table_size or 0:,} states and actions"
        entries = 4 * (self._table_size or 0) * self.horizon
        require_memory(entries, torch.device("cpu"), what, "Shorten horizon, or use fewer states.")
        self._replay = Replay(count, states.width, self._actions)
        self._estimators: list[Estimator] = []
        self._metrics = {"information_gain": 0.0, "width": math.nan}

    @abstractmethod
    def _inputs(self, states: Array, actions: Array) -> Tensor:
        """What the estimator sees of each pair."""

    @abstractmethod
    def _estimator(self, points: Tensor, counts: Tensor, queries: Tensor) -> Estimator: ...

    @abstractmethod
    def _gain(self, points: Tensor, counts: Tensor) -> float: ...

    def _coordinates(self, states: Array, actions: Array) -> Tensor:
        first, second = self._spaces.states, self._spaces.actions
        return torch.cat([first.coordinates(states), second.coordinates(actions)], 1)

    def _pair_numbers(self, states: Array, actions: Array) -> Tensor:
        return torch.from_numpy(states * self._actions + actions)

    def _one_hot(self, states: Array, actions: Array) -> Tensor:
        size = self._table_size
        assert size is not None
        what, remedy = f"One-hot features for {size:,} pairs", "Pass a kernel or features."
        require_memory(6 * size**2, torch.device("cpu"), what, remedy)
        return torch.nn.functional.one_hot(self._pair_numbers(states, actions), size).double()

    def _with_each_action(self, states: Array) -> Tensor:
        actions = np.tile(np.arange(self._actions), len(states))
        return self._inputs(states.repeat(self._actions, 0), actions)

    def _value_range(self, step: int) -> tuple[float, float]:
        """An episode may terminate after any step."""
        low, high, left = self._rewards.low, self._rewards.high, self.horizon - step
        return min(low, low * left), max(high, high * left)

    @property
    def _span(self) -> float:
        low, high = self._value_range(0)
        return max(high, 0) - min(low, 0)

    def _radius(self, gain: float) -> float:
        """√β. The papers leave its constant open, and add a covering term to this one."""
        return self._scale * self._span * math.sqrt(gain - 2 * math.log(self._delta))

    @detached
    def _plan(self, first_state: Any) -> Policy:
        self._rewards.cover(*self._replay.totals())
        states = self._replay.states if len(self._replay.states) else np.array([first_state])
        queries = self._with_each_action(states)
        samples = self._replay.samples(1 if self._pooled else self.horizon)
        estimators = [self._estimator(queries[s.pairs], s.counts, queries) for s in samples]
        bonuses = [estimator.bonus(None) for estimator in estimators]
        values, fits, table = queries.new_zeros(len(states), dtype=torch.float64), {}, []
        for step in reversed(range(self.horizon)):
            own = 0 if self._pooled else step
            fits[step] = estimators[own].fit(samples[own].targets(values))
            q = (fits[step](None) + bonuses[own]).clamp(*self._value_range(step))
            values = q.reshape(-1, self._actions).amax(1)
            table += [q] * (self._table_size is not None)
        self._estimators = estimators
        if table:
            q = torch.stack(table[::-1]).reshape(self.horizon, -1, self._actions)
            return TablePolicy(greedy(q.numpy(), self._rng))
        tie_seed = int(self._rng.integers(2**63))

        @detached
        def policy(step: int, at: Array) -> Array:
            x = self._with_each_action(at)
            q = fits[step](x) + estimators[0 if self._pooled else step].bonus(x)
            q = q.clamp(*self._value_range(step)).reshape(-1, self._actions)
            return greedy(q.numpy(), np.random.default_rng([tie_seed, step]))

        return policy

    @detached
    def _learn(self, steps: Transitions) -> None:
        self._rewards.cover(*self._replay.totals())  # an episode may come with no plan
        self._rewards.check(steps.rewards)
        x, width = self._inputs(steps.states, steps.actions), math.nan
        if self._policy is not None:
            parts = zip(self._estimators, [x] if self._pooled else x.split(1), strict=False)
            width = torch.cat([estimator.bonus(part) for estimator, part in parts]).mean().item()
        self._replay.add(steps, pooled=self._pooled)
        gain = 0.0
        for sample in self._replay.samples(1 if self._pooled else self.horizon):
            states, actions = np.divmod(sample.pairs.numpy(), self._actions)
            if len(states):
                points = self._inputs(self._replay.states[states], actions)
                gain += self._gain(points, sample.counts)
        self._metrics = {"information_gain": gain, "width": width}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_estimators": []}

    def metrics(self) -> dict[str, float]:
        return dict(self._metrics)

    @property
    def label(self) -> str:
        data = "pooled" if self._pooled else "by step"
        return f"{self._NAME} ({data}, {scale_label(self._scale)})"

    def _identity(self) -> list[Any]:
        return [self._NAME, self._pooled]
