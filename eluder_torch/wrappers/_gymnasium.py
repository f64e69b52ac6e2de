"""The bonus as Gymnasium wrappers."""

import reprlib
from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import Autoreset, NormalizeObservation, vector
from torch import Tensor

from .._neural.bonus import ExplorationBonus
from ._encoding import Encoder
from ._mixin import BonusMixin, Scale
from ._spec import recorded, restored


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


class _GymnasiumMixin(BonusMixin):
    def _has_moving_normalizer(self) -> bool:
        kinds = NormalizeObservation, vector.NormalizeObservation
        return any(isinstance(env, kinds) and env.update_running_mean for env in _layers(self))


class BonusReward(_GymnasiumMixin, gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Add `scale` times the bonus of each observation that a step reaches to that step's reward.

    `info` gets "bonus", before scaling, and "extrinsic_reward". An episodic bonus starts afresh
    at termination, at truncation and on `reset`. An episode's first observation is not scored,
    so the step in which `Autoreset` only resets gets no bonus.

    Args:
        env: One environment.
        bonus: An `ExplorationBonus` with `envs=1`.
        encoder: From a batch of observations, as tensors, to features (n, dim). It runs without
            gradients, and an `nn.Module` in evaluation mode on its own device. By default
            observations are flattened, and discrete ones are one-hot.
        scale: The weight of the bonus in the reward, or a function that gives it from the number
            of steps taken so far.
        keep: How many steps' observations to keep. A lifelong or shared history is rebuilt from
            them when the encoder changes; with 0, such a change is refused.

    Examples:
        >>> import gymnasium
        >>> bonus = et.ExplorationBonus(16, noise=1.0, form="elliptical")
        >>> env = et.wrappers.BonusReward(gymnasium.make("FrozenLake-v1", is_slippery=False), bonus)
        >>> _ = env.reset(seed=0)
        >>> [round(env.step(0)[1], 3) for _ in range(3)]  # into the wall, three times
        [1.0, 0.5, 0.333]
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        bonus: ExplorationBonus,
        encoder: Encoder | None = None,
        *,
        scale: Scale = 1.0,
        keep: int = 0,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env is {reprlib.repr(env)}. Pass a gymnasium.Env, or use VectorBonusReward or "
                "SB3BonusReward for many environments."
            )
        bonus, encoder = restored(bonus, "bonus"), restored(encoder, "encoder")
        scale = restored(scale, "scale")
        gymnasium.Wrapper.__init__(self, env)
        self._set_up_bonus(env.observation_space, 1, bonus, encoder, scale, keep)
        RecordConstructorArgs.__init__(
            self,
            bonus=recorded(bonus),
            encoder=recorded(encoder),
            scale=recorded(scale) if callable(scale) else self.scale,
            keep=self._history.keep,
            _disable_deepcopy=True,
        )
        self._ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._history.start_episodes()
        self._ended = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        resetting = any(isinstance(env, Autoreset) and env.autoreset for env in _layers(self.env))
        if self._ended and not resetting:
            raise gymnasium.error.ResetNeeded(
                f"env is {self.env}, whose episode has ended. Call reset, or put BonusReward "
                "inside the wrapper that resets, so that a reset is not paid as a step."
            )
        self._before_step()
        observation, reward, terminated, truncated, info = self.env.step(action)
        done = self._ended = bool(terminated or truncated)
        bonus = self._score([observation], np.array([done]), np.array([not resetting])).item()
        info = {**info, "bonus": bonus, "extrinsic_reward": float(reward)}
        return observation, float(reward) + self._weight * bonus, terminated, truncated, info


class VectorBonusReward(_GymnasiumMixin, VectorWrapper):
    """`BonusReward` for a Gymnasium vector environment, in any autoreset mode.

    With next-step autoreset, the step that only resets gets no bonus and is not remembered, and
    `info["_bonus"]` is False there. With same-step autoreset, the final observation is scored.
    With autoreset disabled, a `reset_mask` in `reset`'s options empties only those histories.

    Args:
        env: A `gymnasium.vector.VectorEnv`.
        bonus: An `ExplorationBonus` whose `envs` is the number of environments.
        encoder: From a batch of observations, as tensors, to features (n, dim). By default
            observations are flattened, and discrete ones are one-hot.
        scale: The weight of the bonus in the reward, or a function that gives it from the number
            of steps taken so far in all the environments.
        keep: How many steps' observations to keep. A lifelong or shared history is rebuilt from
            them when the encoder changes; with 0, such a change is refused.

    Examples:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("MountainCar-v0", 4)
        >>> envs = et.wrappers.VectorBonusReward(envs, et.ExplorationBonus(2, noise=0.1, envs=4))
        >>> _ = envs.reset(seed=0)
        >>> envs.step(envs.action_space.sample())[4]["bonus"].shape
        (4,)
    """

    def __init__(
        self,
        env: VectorEnv,
        bonus: ExplorationBonus,
        encoder: Encoder | None = None,
        *,
        scale: Scale = 1.0,
        keep: int = 0,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"env is {reprlib.repr(env)}. Pass a gymnasium.vector.VectorEnv, or use "
                "BonusReward for one environment and SB3BonusReward for a VecEnv."
            )
        VectorWrapper.__init__(self, env)
        space = env.single_observation_space
        self._set_up_bonus(space, env.num_envs, bonus, encoder, scale, keep)
        # The attribute first: vector environments of one class can share one metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                f"env is {env}, which does not say when it resets. Set env.metadata"
                "['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self._mode = AutoresetMode(mode)
        self._resetting = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        which = (options or {}).get("reset_mask")  # read first, since the environment pops it
        observation, info = self.env.reset(seed=seed, options=options)
        self._history.start_episodes(which)
        self._resetting[slice(None) if which is None else which] = False
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._before_step()
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if isinstance(rewards, Tensor) or isinstance(info, list):
            raise TypeError(
                f"env is {self.env}, which gives tensors or a list of infos. Put VectorBonusReward "
                "inside the wrapper that converts them, such as NumpyToTorch or DictInfoToList."
            )
        done, active = np.logical_or(terminated, truncated), ~self._resetting
        reached = list(iterate(self.env.observation_space, observations))
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = done.copy()
        elif self._mode is AutoresetMode.SAME_STEP:
            for index in done.nonzero()[0]:
                reached[index] = info["final_obs"][index]
        bonuses = self._score(reached, done, active)
        info = {**info, "bonus": bonuses, "_bonus": active}
        info.update(extrinsic_reward=rewards, _extrinsic_reward=active.copy())
        return observations, self._with_bonuses(rewards, bonuses), terminated, truncated, info
