"""What the wrappers share: from observations to bonuses, and the record that a rebuild needs."""

import copy
import reprlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from .._neural.batches import for_model
from .._neural.bonus import ExplorationBonus
from .._neural.isolation import evaluating
from .._util.checks import as_count, as_number, as_tensor
from .._util.modes import detached
from ._outside import monitor_outside

Encoder: TypeAlias = Callable[[Any], Any]
Scale: TypeAlias = float | Callable[[int], float]


class BonusMixin:
    """All that does not depend on the kind of environment that is wrapped."""

    def _set_up_bonus(
        self,
        space: gymnasium.Space[Any],
        envs: int,
        bonus: ExplorationBonus,
        encoder: Encoder | None,
        scale: Scale,
        keep: int,
    ) -> None:
        if not isinstance(bonus, ExplorationBonus):
            raise TypeError(f"bonus is {reprlib.repr(bonus)}. Pass an et.ExplorationBonus.")
        if bonus.envs != envs:
            raise ValueError(
                f"bonus has envs={bonus.envs}, but there are {envs} environments. Build it with "
                f"envs={envs}."
            )
        if encoder is None:
            try:
                width = gymnasium.spaces.flatdim(space)
            except (ValueError, NotImplementedError) as error:
                raise TypeError(
                    f"Observations in {space} are not vectors. Pass an encoder."
                ) from error
            if width != bonus.dim:
                raise ValueError(
                    f"bonus has dim={bonus.dim}, but an observation flattens to {width} numbers. "
                    f"Build it with dim={width}, or pass an encoder."
                )
        elif not callable(encoder):
            raise TypeError(f"encoder is {reprlib.repr(encoder)}. Pass a function or an nn.Module.")
        self._bonus, self._encoder, self._encoded_space = bonus, encoder, space
        self._steps = 0
        self.scale = scale
        # Each step's observations, done and active, with one entry for each environment.
        self._kept: deque[tuple[Any, ...]] = deque(maxlen=as_count(keep, "keep"))
        self._mark, self._left_mark = object(), bonus._episodes_of
        self._looked = False
        self._monitor: str | None = None

    @property
    def bonus(self) -> ExplorationBonus:
        """Holds all that a checkpoint needs, in its `state_dict`."""
        return self._bonus

    @property
    def scale(self) -> float:
        """The weight of the bonus in the next reward. Set it to a number or a schedule."""
        if callable(self._scale):
            found = self._scale(self._steps)
            return as_number(found, f"scale({self._steps})", allow_zero=True)
        return self._scale

    @scale.setter
    def scale(self, value: Scale) -> None:
        self._scale = value if callable(value) else as_number(value, "scale", allow_zero=True)

    def _before_step(self) -> None:
        """Refuse what would give wrong numbers, while the environment has not yet moved."""
        self._weight = self.scale
        if not self._looked:
            self._looked, self._monitor = True, monitor_outside()
        if self._monitor and self._weight:
            self._looked, ours = False, type(self).__name__  # the user may now wrap it otherwise
            raise ValueError(
                f"{self._monitor} is outside {ours}, so its episode returns would include the "
                f"bonus. Put it inside {ours}. Stable-Baselines3 adds a Monitor outside an "
                "environment that has none."
            )
        if self.bonus._episodes_of is not self._left_mark:
            raise ValueError(
                "bonus is episodic, and another wrapper has used it during this one's episode. "
                "Give each wrapper its own ExplorationBonus, the one for evaluation too."
            )

    def _score(
        self, observations: Sequence[Any], done: np.ndarray, active: np.ndarray | None = None
    ) -> np.ndarray:
        """The unscaled bonuses of the observations that the environments have just reached."""
        idle = active is not None and not active.all()
        features, counted = self._encode(observations), active if idle else None
        self.bonus._check_now(features, counted)
        bonuses: Tensor = self.bonus(features, done, counted)
        if self.bonus.memory == "episodic":
            self.bonus._episodes_of = self._left_mark = None if done.all() else self._mark
        self._steps += int(active.sum()) if active is not None else len(done)
        if self._kept.maxlen:
            # Copied, since environments may write the next observation over this one.
            stepped = np.ones(len(done), bool) if active is None else active.copy()
            self._kept.append((copy.deepcopy(observations), np.array(done, bool), stepped))
        return bonuses.cpu().numpy()

    def _with_bonuses(self, rewards: np.ndarray, bonuses: np.ndarray) -> np.ndarray:
        return np.asarray(rewards + self._weight * bonuses, np.result_type(rewards, np.float32))

    def _start_episodes(self, which: np.ndarray | None = None) -> None:
        if self.bonus.memory == "episodic":
            self.bonus.reset(which)
            if which is None or np.all(which):
                self.bonus._episodes_of = self._left_mark = None
            if self._kept:
                _, done, _ = self._kept[-1]
                done[slice(None) if which is None else which] = True

    def rebuild(self) -> None:
        """Encode the last `keep` steps again, and make them the bonus's whole history."""
        if not self._kept.maxlen:
            raise ValueError(
                "keep is 0, so there are no observations to encode again. Build the wrapper with "
                "keep set to the number of steps that a rebuild should cover."
            )
        if not self._kept:
            self.bonus.reset()
            return
        observations, done, active = zip(*self._kept, strict=True)
        features = torch.stack([self._encode(step) for step in observations])
        self.bonus.rebuild(features, np.stack(done), np.stack(active))

    @detached
    def _encode(self, observations: Sequence[Any]) -> Tensor:
        if self._encoder is None:
            flat = [gymnasium.spaces.flatten(self._encoded_space, each) for each in observations]
            return torch.from_numpy(np.array(flat, np.float64))
        batch, network = _stacked(observations), self._encoder
        with evaluating(network) if isinstance(network, nn.Module) else nullcontext():
            output = network(for_model(batch, network) if isinstance(network, nn.Module) else batch)
        features = as_tensor(output, "The encoder's output")
        if features.shape != (self.bonus.envs, self.bonus.dim):
            raise ValueError(
                f"encoder gave shape {tuple(features.shape)} for {len(observations)} observations, "
                f"but bonus has dim={self.bonus.dim}. Make it give a row of dim features for each."
            )
        return features.double()


def _stacked(items: Sequence[Any]) -> Any:
    """One batch of tensors, nested as the observations are. Text and the like stay in lists."""
    if isinstance(items[0], Mapping):
        return {key: _stacked([item[key] for item in items]) for key in items[0]}
    if isinstance(items[0], tuple):
        return tuple(map(_stacked, zip(*items, strict=True)))
    array = np.array(items)
    return torch.from_numpy(array) if array.dtype.kind in "biuf" else list(items)
