"""All that a tabular agent needs of its past."""

import math
from typing import Any

import numpy as np
import torch

from ..._rollout.agent import Array
from ..._util.memory import require_memory
from .._episodic import Transitions, stored_like
from .._spaces import Spaces, finite


def table_shape(spaces: Spaces, who: str, remedy: str) -> tuple[int, int]:
    return finite(spaces.states, who, remedy).size, finite(spaces.actions, who, remedy).size


class Counts:
    """By state and action. The last outcome is termination."""

    _FIELDS = ("outcomes", "visits", "reward_sums", "reward_squares")

    def __init__(self, states: int, actions: int) -> None:
        what = f"A table of {states:,} states and {actions:,} actions"
        require_memory(4 * states * actions * states, torch.device("cpu"), what, "Use KOVI.")
        self.outcomes = np.zeros((states, actions, states + 1))
        self.visits, self.reward_sums, self.reward_squares = np.zeros((3, states, actions))
        self.width = math.nan  # of the last episode, as its owner measures it

    def add(self, steps: Transitions) -> Array:
        """Returns how often each step's pair had been tried before the episode."""
        pairs, shape = steps.states * self.visits.shape[1] + steps.actions, self.visits.shape
        before, squares = self.visits.ravel()[pairs], steps.rewards**2
        outcomes = np.where(steps.terminated, shape[0], steps.next_states)
        np.add.at(self.outcomes.ravel(), pairs * (shape[0] + 1) + outcomes, 1.0)
        np.add.at(self.visits.ravel(), pairs, 1.0)
        np.add.at(self.reward_sums.ravel(), pairs, steps.rewards)
        np.add.at(self.reward_squares.ravel(), pairs, squares)
        return before  # type: ignore[no-any-return]

    def metrics(self) -> dict[str, float]:
        """The gain is that of one-hot pairs at noise 1."""
        gain = float(np.add.reduce(np.log1p(self.visits), None))
        return {"information_gain": gain, "width": self.width}

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: torch.tensor(getattr(self, name)) for name in self._FIELDS}
        return {**arrays, "width": self.width}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.width = float(state["width"])
        for name in self._FIELDS:
            setattr(self, name, stored_like(state[name], getattr(self, name)))
