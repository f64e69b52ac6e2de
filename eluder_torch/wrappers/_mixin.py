"""What the wrappers share: the bonus's weight, the checks before a step, and checkpoints."""

import reprlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from .._io.states import require_stamp, stamped
from .._neural.bonus import ExplorationBonus
from .._util.checks import as_number
from ._encoding import Encoder, Encoding
from ._history import History
from ._outside import monitor_outside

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
        self._history = History(bonus, Encoding(encoder, space, bonus.dim), keep)
        self._steps = 0
        self.scale = scale
        self._looked = False
        self._monitor: str | None = None

    @property
    def bonus(self) -> ExplorationBonus:
        """The bonus that this wrapper pays."""
        return self._history.bonus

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

    @abstractmethod
    def _has_moving_normalizer(self) -> bool:
        """Whether a wrapper inside scales the observations by statistics that it still updates."""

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
        if self.bonus.memory != "episodic" and self._has_moving_normalizer():
            raise ValueError(
                f"env normalises observations by running statistics, so states in the bonus's "
                f"{self.bonus.memory} history would look new. Put {type(self).__name__} inside "
                "the normaliser."
            )
        self._history.refresh()

    def _score(
        self, observations: Sequence[Any], done: np.ndarray, active: np.ndarray
    ) -> np.ndarray:
        bonuses = self._history.add(observations, done, active)
        self._steps += int(active.sum())
        return bonuses

    def _with_bonuses(self, rewards: np.ndarray, bonuses: np.ndarray) -> np.ndarray:
        return np.asarray(rewards + self._weight * bonuses, np.result_type(rewards, np.float32))

    def rebuild(self) -> None:
        """Encode the last `keep` steps again, and make them the bonus's whole history."""
        self._history.rebuild()

    def state_dict(self) -> dict[str, Any]:
        """Save the bonus, the kept steps and the schedule's place, but not the encoder.

        Returns:
            Tensors and plain values, which `torch.load` opens with `weights_only=True`.
        """
        return stamped(["bonus wrapper"], steps=self._steps, **self._history.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state.

        Args:
            state: The `state_dict` of a wrapper that was built with the same arguments.
        """
        require_stamp(state, ["bonus wrapper"])
        steps = state["steps"]
        self._history.load_state_dict(state)
        self._steps = steps
