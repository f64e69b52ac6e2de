"""Continuous systems with a quadratic cost. Their regret is estimated against a reference."""

import math
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from .._rollout.agent import Array, Policy
from .._rollout.riccati import RiccatiPolicy
from .._rollout.tables import as_array
from .._util.checks import TensorLike, as_count, as_number
from .._util.seeds import stream
from ._base import Episodic, Outcome

_EVALUATION_PATHS = 64
_NOISE_CUT = 6.0  # standard deviations, so that observations have bounds


class _QuadraticControl(Episodic, ABC):
    _start_radius = 1.0

    def __init__(
        self,
        states: int | None,
        actions: int | None,
        horizon: int,
        noise: float,
        reward_noise: float,
        dynamics: TensorLike | None,
        cost: TensorLike | None,
        seed: int,
    ) -> None:
        self.horizon = as_count(horizon, "horizon", least=1)
        self._noise_std = math.sqrt(as_number(noise, "noise", allow_zero=True))
        self._reward_std = math.sqrt(as_number(reward_noise, "reward_noise", allow_zero=True))
        if dynamics is None:
            states = 2 if states is None else as_count(states, "states", least=1)
            actions = (states + 1) // 2 if actions is None else actions
            dynamics = _random_dynamics(states, as_count(actions, "actions", least=1), seed)
        self._dynamics = as_array(dynamics, "dynamics")
        shape = self._dynamics.shape
        if len(shape) != 2 or not 0 < shape[0] < shape[1]:
            raise ValueError(f"dynamics has shape {shape}. Pass (states, states + actions).")
        if states not in (None, shape[0]) or actions not in (None, shape[1] - shape[0]):
            raise ValueError(
                f"states is {states} and actions is {actions}, but dynamics has shape {shape}, "
                "which is (states, states + actions). Leave both out."
            )
        self._states, bound = shape[0], np.ones(shape[1] - shape[0])
        default_cost = np.diag(np.concatenate([np.ones(self._states), bound / 2]))
        self._cost = default_cost if cost is None else as_array(cost, "cost")
        self._reference = RiccatiPolicy(self._dynamics, self._cost, self.horizon, -bound, bound)
        self.action_space = gym.spaces.Box(-bound, bound, dtype=np.float64)

    @abstractmethod
    def _move(self, linear: Array, noise: Array) -> Array: ...

    def _advance(self, states: Array, actions: Array, noise: Array) -> tuple[Array, Array]:
        pairs = np.concatenate([states, np.clip(actions, -1, 1)], -1)
        return self._move(pairs @ self._dynamics.T, noise), -((pairs @ self._cost) * pairs).sum(-1)

    def _noise(self, rng: np.random.Generator, *paths: int) -> Array:
        normal = rng.standard_normal((self.horizon, *paths, self._states))
        return self._noise_std * normal.clip(-_NOISE_CUT, _NOISE_CUT)  # type: ignore[no-any-return]

    def _mean_return(self, policy: Policy, noise: Array) -> float:
        states, total = np.broadcast_to(self._start, noise.shape[1:]), 0.0
        for step, disturbance in enumerate(noise):
            states, rewards = self._advance(states, policy(step, states), disturbance)
            total += rewards.sum()
        return float(total / noise.shape[1])

    def _begin(self) -> Any:
        normal = self.np_random.standard_normal(self._states)
        self._state = self._start = normal / np.linalg.norm(normal) * self._start_radius
        self._disturbances = self._noise(self.np_random)
        self._evaluation_seed = int(self.np_random.integers(2**63))
        self._mean_reward_sum = 0.0
        return self._state.copy()

    def step(self, action: Any) -> Outcome:
        time, action = self._now(), as_array(action, "action")
        if action.shape != self.action_space.shape:
            raise ValueError(f"action has shape {action.shape}. Pass {self.action_space.shape}.")
        self._state, mean = self._advance(self._state, action, self._disturbances[time])
        self._mean_reward_sum += float(mean)
        reward = float(mean) + self._reward_std * self.np_random.standard_normal()
        self._time = time + 1
        if self._time < self.horizon:
            return self._state.copy(), reward, False, False, {}
        self._time = None
        reference = self._mean_return(self._reference, self._disturbances[:, None])
        info = {"regret": reference - self._mean_reward_sum, "regret_kind": "estimate"}
        return self._state.copy(), reward, False, True, info

    def policy_regret(self, policy: Policy) -> tuple[float, str]:
        """Estimate what a policy loses to the reference, from the start of the latest episode.

        Both are simulated on the same 64 paths of noise. Call `reset` first.

        Args:
            policy: A function from a step and states (n, states) to actions (n, actions).

        Returns:
            The reference's mean return less the policy's, and the word "estimate".
        """
        noise = self._noise(np.random.default_rng(self._evaluation_seed), _EVALUATION_PATHS)
        reference, own = (self._mean_return(rule, noise) for rule in (self._reference, policy))
        return reference - own, "estimate"


def _random_dynamics(states: int, actions: int, seed: int) -> Array:
    """A rotation that barely decays, and orthonormal directions in which to push."""
    rng = stream(seed, "linear system")
    rotation = np.linalg.qr(rng.standard_normal((states, states)))[0]
    pushes = np.linalg.qr(rng.standard_normal((max(states, actions),) * 2))[0][:states, :actions]
    return np.concatenate([0.95 * rotation, pushes], 1)


class BoundedLQR(_QuadraticControl):
    """Osband and Van Roy's system: s′ is B·(s, a) plus noise, projected onto a ball.

    The mean reward is −(s, a)ᵀ·A·(s, a), actions are clipped to [−1, 1], and episodes start on the
    sphere of a third of the ball's radius. Regret is estimated against the true system's Riccati
    policy, which is optimal as long as no bound is reached.

    Args:
        states: The dimension of the state; by default 2, or that of `dynamics`.
        actions: That of the action; by default half as many, rounded up.
        horizon: The length of an episode.
        state_bound: The radius of the ball.
        noise: The variance of the noise on each coordinate of the state.
        reward_noise: The variance of the noise on the rewards.
        dynamics: B, shape (states, states + actions), in place of a random one.
        cost: A, positive semi-definite, with states + actions rows and columns. By default it is
            diagonal, with 1 on the states and ½ on the actions.
        seed: Decides the random B.

    Examples:
        >>> env = et.envs.BoundedLQR(states=2, actions=1)
        >>> _ = env.reset(seed=0)
        >>> regret, kind = env.policy_regret(lambda step, states: 0 * states[:, :1])  # do nothing
        >>> regret > 0, kind
        (True, 'estimate')
    """

    def __init__(
        self,
        states: int | None = None,
        actions: int | None = None,
        horizon: int = 20,
        *,
        state_bound: float = 3.0,
        noise: float = 0.01,
        reward_noise: float = 0.01,
        dynamics: TensorLike | None = None,
        cost: TensorLike | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(states, actions, horizon, noise, reward_noise, dynamics, cost, seed)
        bound = self.state_bound = as_number(state_bound, "state_bound")
        self._start_radius = bound / 3
        self.observation_space = gym.spaces.Box(-bound, bound, (self._states,), np.float64)

    def _move(self, linear: Array, noise: Array) -> Array:
        free, bound = linear + noise, self.state_bound
        lengths = np.sqrt((free * free).sum(-1, keepdims=True))
        return (free * (bound / np.maximum(lengths, bound))).clip(-bound, bound)  # type: ignore[no-any-return]


class GeneralizedLinearSystem(_QuadraticControl):
    """s′ is tanh(B·(s, a)) plus noise, from a start on the unit sphere.

    The mean reward is −(s, a)ᵀ·A·(s, a), and actions are clipped to [−1, 1]. No optimal policy is
    known, so regret is estimated against the Riccati policy of the true system linearised at 0,
    and can be negative.

    Args:
        states: The dimension of the state; by default 2, or that of `dynamics`.
        actions: That of the action; by default half as many, rounded up.
        horizon: The length of an episode.
        noise: The variance of the noise on each coordinate of the state.
        reward_noise: The variance of the noise on the rewards.
        dynamics: B, shape (states, states + actions), in place of a random one.
        cost: A, positive semi-definite, with states + actions rows and columns. By default it is
            diagonal, with 1 on the states and ½ on the actions.
        seed: Decides the random B.

    Examples:
        >>> env = et.envs.GeneralizedLinearSystem(dynamics=[[0.0, 1.0]], noise=0.0)
        >>> _ = env.reset(seed=0)
        >>> env.step([0.5])[0].round(4).tolist()  # tanh 0.5
        [0.4621]
    """

    def __init__(
        self,
        states: int | None = None,
        actions: int | None = None,
        horizon: int = 20,
        *,
        noise: float = 0.01,
        reward_noise: float = 0.01,
        dynamics: TensorLike | None = None,
        cost: TensorLike | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(states, actions, horizon, noise, reward_noise, dynamics, cost, seed)
        bound = 1 + _NOISE_CUT * self._noise_std
        self.observation_space = gym.spaces.Box(-bound, bound, (self._states,), np.float64)

    def _move(self, linear: Array, noise: Array) -> Array:
        return np.tanh(linear) + noise
