"""The bonus as Gymnasium wrappers."""

import reprlib
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from .._neural.bonus import ExplorationBonus
from ._mixin import BonusMixin, Encoder


class BonusReward(BonusMixin, gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Add `scale` times the bonus of each observation that a step reaches to that step's reward.

    `info` gets "bonus", before scaling, and "extrinsic_reward". An episodic bonus starts afresh
    at termination, at truncation and on `reset`. An episode's first observation is not scored.

    Args:
        env: One environment.
        bonus: An `ExplorationBonus` with `envs=1`.
        encoder: From a batch of observations, as tensors, to features (envs, dim). It runs without
            gradients, and an `nn.Module` in evaluation mode on its own device. By default
            observations are flattened, and discrete ones are one-hot.
        scale: The weight of the bonus.
        keep: How many steps' observations to keep for `rebuild`.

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
        scale: float = 1.0,
        keep: int = 0,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env is {reprlib.repr(env)}. Pass a gymnasium.Env, or use VectorBonusReward or "
                "SB3BonusReward for many environments."
            )
        RecordConstructorArgs.__init__(
            self, bonus=bonus, encoder=encoder, scale=scale, keep=keep, _disable_deepcopy=True
        )
        gymnasium.Wrapper.__init__(self, env)
        self._set_up_bonus(env.observation_space, 1, bonus, encoder, scale, keep)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self._start_episodes()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        bonus = self._score([observation], np.array([terminated or truncated], bool)).item()
        info = {**info, "bonus": bonus, "extrinsic_reward": float(reward)}
        return observation, float(reward) + self.scale * bonus, terminated, truncated, info


class VectorBonusReward(BonusMixin, VectorWrapper):
    """`BonusReward` for a Gymnasium vector environment, in any autoreset mode.

    With next-step autoreset, the step that only resets gets no bonus and is not remembered, and
    `info["_bonus"]` is False there. With same-step autoreset, the final observation is scored.

    Args:
        env: A `gymnasium.vector.VectorEnv`.
        bonus: An `ExplorationBonus` whose `envs` is the number of environments.
        encoder: From a batch of observations, as tensors, to features (envs, dim). By default
            observations are flattened, and discrete ones are one-hot.
        scale: The weight of the bonus in the reward.
        keep: How many steps' observations to keep for `rebuild`.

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
        scale: float = 1.0,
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
        result = self.env.reset(seed=seed, options=options)
        self._start_episodes(which)
        self._resetting[slice(None) if which is None else which] = False
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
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
        total = (rewards + self.scale * bonuses).astype(np.result_type(rewards, np.float32))
        return observations, total, terminated, truncated, info
