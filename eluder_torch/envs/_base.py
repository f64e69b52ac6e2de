"""What the environments share: an episode's clock, and the check of a discrete action."""

import operator
import reprlib
from typing import Any, TypeAlias

import gymnasium as gym

Outcome: TypeAlias = tuple[Any, float, bool, bool, dict[str, Any]]


class Episodic(gym.Env[Any, Any]):
    horizon: int
    _time: int | None = None  # None between episodes

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._begin(), {}

    def _begin(self) -> Any:
        """Draw what a new episode needs, and return its first observation."""
        return 0

    def _now(self) -> int:
        if self._time is None:
            raise gym.error.ResetNeeded("No episode is under way. Call reset before step.")
        return self._time


def as_choice(action: Any, count: int) -> int:
    try:
        choice = operator.index(action)
    except TypeError:
        choice = -1
    if not 0 <= choice < count:
        raise ValueError(
            f"action is {reprlib.repr(action)}. Pass a whole number from 0 to {count - 1}."
        )
    return choice
