"""The bonus as a Stable-Baselines3 wrapper. A callback would come after the advantages."""

import reprlib
from typing import Any

import numpy as np

from .._neural.bonus import ExplorationBonus
from ._mixin import BonusMixin, Encoder

try:
    from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "SB3BonusReward needs Stable-Baselines3. Run: pip install 'eluder-torch[sb3]'",
        name=error.name,
    ) from error


class SB3BonusReward(BonusMixin, VecEnvWrapper):
    """`BonusReward` for a Stable-Baselines3 `VecEnv`. An episode's final observation is scored.

    A `Monitor` inside it, as `make_vec_env` adds, still reports the environment's own returns.

    Args:
        env: A `VecEnv`.
        bonus: An `ExplorationBonus` whose `envs` is the number of environments.
        encoder: From a batch of observations, as tensors, to features (envs, dim). By default
            observations are flattened, and discrete ones are one-hot.
        scale: The weight of the bonus in the reward.
        keep: How many steps' observations to keep for `rebuild`.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> bonus = et.ExplorationBonus(2, noise=0.1, envs=4)
        >>> envs = et.wrappers.SB3BonusReward(make_vec_env("MountainCar-v0", 4), bonus, scale=0.1)
        >>> envs.reset().shape
        (4, 2)
    """

    def __init__(
        self,
        env: VecEnv,
        bonus: ExplorationBonus,
        encoder: Encoder | None = None,
        *,
        scale: float = 1.0,
        keep: int = 0,
    ) -> None:
        if not isinstance(env, VecEnv):
            raise TypeError(
                f"env is {reprlib.repr(env)}. Pass a VecEnv, as from make_vec_env, or use "
                "BonusReward or VectorBonusReward for Gymnasium's environments."
            )
        self._set_up_bonus(env.observation_space, env.num_envs, bonus, encoder, scale, keep)
        VecEnvWrapper.__init__(self, env)

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._start_episodes()
        return observations

    def step_wait(self) -> Any:
        observations, rewards, done, infos = self.venv.step_wait()
        reached = [
            info["terminal_observation"] if done[index] else _item(observations, index)
            for index, info in enumerate(infos)
        ]
        bonuses = self._score(reached, done)
        infos = [
            {**info, "bonus": float(bonus), "extrinsic_reward": float(reward)}
            for info, bonus, reward in zip(infos, bonuses, rewards, strict=True)
        ]
        total = (rewards + self.scale * bonuses).astype(np.result_type(rewards, np.float32))
        return observations, total, done, infos


def _item(observations: Any, index: int) -> Any:
    if isinstance(observations, dict):
        return {key: value[index] for key, value in observations.items()}
    if isinstance(observations, tuple):
        return tuple(value[index] for value in observations)
    return observations[index]
