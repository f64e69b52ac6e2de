"""Finite MDPs, whose expected regret is exact."""

import bisect
import math
from typing import Any

import gymnasium as gym
import numpy as np

from .._rollout.agent import Array, Policy
from .._rollout.tables import TablePolicy, as_array, as_distributions
from .._util.checks import TensorLike, as_count, as_indices, as_number, as_tensor
from .._util.seeds import stream
from ._base import Episodic, Outcome, as_choice


class TabularMDP(Episodic):
    """Any finite MDP. An episode is truncated after `horizon` steps.

    Args:
        transitions: Probabilities (states, actions, states). What a row lacks from 1 is the chance
            that the episode terminates there.
        rewards: Mean rewards (states, actions).
        horizon: The length of an episode.
        start: The first state, or the probability of each, shape (states,).
        reward_noise: The variance of Gaussian noise on the rewards.

    Examples:
        >>> stay_or_switch = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
        >>> env = et.envs.TabularMDP(stay_or_switch, [[0, 0], [1, 0]], horizon=5)
        >>> env.optimal_return  # switch once, then stay
        4.0
    """

    _final_state: int | None = None  # what is observed on termination, if not the state itself

    def __init__(
        self,
        transitions: TensorLike,
        rewards: TensorLike,
        *,
        horizon: int,
        start: int | TensorLike = 0,
        reward_noise: float = 0.0,
    ) -> None:
        transitions = as_distributions(transitions, "transitions", may_end=True)
        rewards = as_array(rewards, "rewards")
        shape = rewards.shape
        if rewards.ndim != 2 or not rewards.size or transitions.shape != (*shape, shape[0]):
            raise ValueError(
                f"transitions has shape {transitions.shape} and rewards {shape}. "
                "Pass (states, actions, states) and (states, actions)."
            )
        most = max(1, (transitions > 0).sum(-1).max())
        successors = np.argsort(-transitions, -1, kind="stable")[..., :most]
        chances = np.take_along_axis(transitions, successors, -1)
        self._set_up(successors, chances, rewards, horizon, start, reward_noise)

    def _set_up(
        self,
        successors: Array,
        chances: Array,
        rewards: Array,
        horizon: int,
        start: int | TensorLike,
        reward_noise: float,
    ) -> None:
        """Each pair lists only its possible successors, so a large sparse MDP stays small."""
        states, self._actions = rewards.shape
        self.horizon = as_count(horizon, "horizon", least=1)
        self.observation_space = gym.spaces.Discrete(states)
        self.action_space = gym.spaces.Discrete(self._actions)
        self._successors, self._chances, self._rewards = successors, chances, rewards
        self._noise_std = math.sqrt(as_number(reward_noise, "reward_noise", allow_zero=True))
        if np.ndim(start) == 0:
            self._starts = 1.0 * (np.arange(states) == int(as_indices(start, "start", states)))
        else:
            self._starts = as_distributions(start, "start")
            if self._starts.shape != (states,):
                raise ValueError(f"start has shape {self._starts.shape}. Give one chance a state.")

        q, value = np.empty((self.horizon, *rewards.shape)), np.zeros(states)
        for step in reversed(range(self.horizon)):
            q[step] = rewards + (chances * value[successors]).sum(-1)
            value = q[step].max(1)
        self._optimal, self._gaps = value, q.max(-1, keepdims=True) - q
        # Lists, because a step reads single entries.
        self._rows = _thresholds(chances).tolist(), successors.tolist(), rewards.tolist()
        self._start_row = _thresholds(self._starts).tolist()
        self._state = self._start = 0
        self._evaluated: dict[tuple[int, bytes], float] = {}

    @property
    def optimal_return(self) -> float:
        """The best expected return of an episode."""
        return float(self._starts @ self._optimal)

    def _begin(self) -> int:
        self._draws = self.np_random.random(self.horizon + 1).tolist()
        self._state = self._start = bisect.bisect(self._start_row, self._draws[-1])
        self._regret = 0.0
        return self._state

    def step(self, action: Any) -> Outcome:
        time, state = self._time or self._now(), self._state
        if type(action) is not int or not 0 <= action < self._actions:
            action = as_choice(action, self._actions)
        thresholds, successors, rewards = self._rows
        reward, options = rewards[state][action], successors[state][action]
        if self._noise_std:
            reward += self._noise_std * self.np_random.standard_normal()
        outcome = bisect.bisect(thresholds[state][action], self._draws[time])
        terminated = outcome == len(options)
        self._state = (self._final_state or state) if terminated else options[outcome]
        # The gaps along a path have the expected regret as their mean, whatever chose the actions.
        self._regret += self._gaps.item(time, state, action)
        self._time = time + 1
        if not terminated and self._time < self.horizon:
            return self._state, reward, False, False, {}
        self._time, info = None, {"regret": self._regret, "regret_kind": "estimate"}
        return self._state, reward, terminated, not terminated, info

    def policy_regret(self, policy: Policy) -> tuple[float, str]:
        """The expected regret V*(s) − V^π(s), where s is the start of the latest episode.

        Args:
            policy: π, a function from a step and an array of states (n,) to their actions (n,).

        Returns:
            The regret, by dynamic programming, and the word "exact".

        Examples:
            >>> regret, kind = et.envs.RiverSwim().policy_regret(lambda step, states: 0 * states)
            >>> round(regret, 6), kind  # the best return, less 20 steps that pay 0.005
            (3.297264, 'exact')
        """
        states = np.arange(len(self._rewards))
        if isinstance(policy, TablePolicy):
            table = policy.table[: self.horizon]
        else:
            table = np.stack([policy(step, states) for step in range(self.horizon)])
            as_indices(table.reshape(-1), "policy's actions", self._actions)
        # An agent that has learned keeps returning to a few policies.
        key = self._start, table.astype(np.int64, copy=False).tobytes()
        if key not in self._evaluated:
            if len(self._evaluated) * table.size > 2**20:
                self._evaluated.clear()
            self._evaluated[key] = self._regret_of(table)
        return self._evaluated[key], "exact"

    def _regret_of(self, table: Array) -> float:
        states = np.arange(len(self._rewards))
        gaps = self._gaps[np.arange(self.horizon)[:, None], states, table]
        wrong = np.flatnonzero(gaps.any(1))
        if len(wrong) == 0:
            return 0.0
        # Summing gaps, not subtracting values, keeps a small regret accurate and non-negative.
        table, regret = table[: wrong[-1]], gaps[wrong[-1]]
        chances, successors = self._chances[states, table], self._successors[states, table]
        ones = np.ones(chances.shape[-1])
        for step in reversed(range(len(table))):
            regret = (chances[step] * regret[successors[step]]).dot(ones) + gaps[step]
        return float(regret[self._start])


def _thresholds(chances: Array) -> Array:
    """Cumulative chances. A total that rounds to 1 becomes 1, so it never ends an episode."""
    totals = chances.cumsum(-1)
    return np.where(totals > 1 - 1e-12, 1.0, totals)


class RiverSwim(TabularMDP):
    """A chain with 0.005 at its start and 1 at its far end, which lies against the current.

    Action 0 swims left and always succeeds. Action 1 swims right, and inside the chain moves
    back, stays or advances with chances 0.05, 0.6 and 0.35.

    Args:
        states: The length of the chain, at least 2. Episodes start in state 0.
        horizon: The length of an episode.

    Examples:
        >>> round(et.envs.RiverSwim().optimal_return, 6)
        3.397264
    """

    def __init__(self, states: int = 6, horizon: int = 20) -> None:
        count = as_count(states, "states", least=2)
        here = np.arange(count)[:, None, None]
        successors = (here + np.array([-1, 0, 1])).clip(0, count - 1).repeat(2, 1)
        chances = np.tile([[1.0, 0.0, 0.0], [0.05, 0.6, 0.35]], (count, 1, 1))
        chances[0, 1], chances[-1, 1] = (0.0, 0.4, 0.6), (0.4, 0.6, 0.0)
        rewards = np.zeros((count, 2))
        rewards[0, 0], rewards[-1, 1] = 0.005, 1.0
        self._set_up(successors, chances, rewards, horizon, 0, 0.0)


class DeepSea(TabularMDP):
    """bsuite's test of deep exploration: only `size` moves to the right in a row find the reward.

    The state is row·size + column, and size² once the episode has terminated. Each step goes down
    a row. Going right costs 0.01/size, and pays 1 in the last corner.

    Args:
        size: The side of the grid, and the length of an episode.
        seed: Decides which action means right in each cell.

    Examples:
        >>> round(et.envs.DeepSea(10).optimal_return, 6)
        0.99
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        size = as_count(size, "size", least=1)
        cells = size * size
        row, column = np.divmod(np.arange(cells + 1)[:, None], size)
        right = stream(seed, "deep sea").integers(2, size=(cells + 1, 1)) == np.arange(2)
        below = (row + 1) * size + (column + 2 * right - 1).clip(0, size - 1)
        chances = np.broadcast_to(1.0 * (row < size - 1), right.shape)
        rewards = np.where(right & (row < size), (column == size - 1) - 0.01 / size, 0.0)
        self._set_up(below.clip(max=cells)[..., None], chances[..., None], rewards, size, 0, 0.0)
        self._final_state = cells

    @staticmethod
    def solved_at(returns: TensorLike) -> int | None:
        """When a run first met bsuite's test: under 90% of its episodes so far missed the reward.

        Args:
            returns: One for each episode, shape (episodes,), as in `Run.returns`.

        Returns:
            That episode, counted from 1. None if there is none.

        Examples:
            >>> et.envs.DeepSea.solved_at([0.0, 0.0, 0.99])
            3
        """
        missed = (as_tensor(returns, "returns").reshape(-1) < 0.5).cumsum(0).tolist()
        return next((n for n, bad in enumerate(missed, 1) if 10 * bad < 9 * n), None)


class RandomMDP(TabularMDP):
    """Dirichlet transitions, and mean rewards that are uniform on [0, 1]. It starts in state 0.

    Args:
        states: The number of states.
        actions: The number of actions in each.
        horizon: The length of an episode.
        concentration: The total mass of each Dirichlet. Less makes moves more certain.
        reward_noise: The variance of Gaussian noise on the rewards.
        seed: Decides the MDP.

    Examples:
        >>> env = et.envs.RandomMDP(states=4, actions=3, horizon=10)
        >>> int(env.action_space.n), 0 < env.optimal_return < 10
        (3, True)
    """

    def __init__(
        self,
        states: int = 6,
        actions: int = 2,
        horizon: int = 20,
        *,
        concentration: float = 1.0,
        reward_noise: float = 0.01,
        seed: int = 0,
    ) -> None:
        shape = as_count(states, "states", least=1), as_count(actions, "actions", least=1)
        rng, mass = stream(seed, "random MDP"), as_number(concentration, "concentration")
        transitions = rng.dirichlet(np.full(shape[0], mass / shape[0]), shape)
        super().__init__(transitions, rng.random(shape), horizon=horizon, reward_noise=reward_noise)
