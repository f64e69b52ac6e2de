"""All that a tabular agent needs of its past."""

import math

import numpy as np
import torch

from ..._rollout.agent import Array
from ..._util.memory import require_memory
from .._episodic import Transitions
from .._spaces import Spaces, finite

_KEYS = ("outcomes", "visits", "reward_sums", "reward_squares", "width")
STORED_COUNTS = {key: f"_counts.{key}" for key in _KEYS}  # the schema of whatever owns `_counts`


class Counts:
    """By state and action. The last outcome is termination."""

    def __init__(self, spaces: Spaces, who: str, remedy: str) -> None:
        states, actions = (finite(c, who, remedy).size for c in (spaces.states, spaces.actions))
        what = f"A table of {states:,} states and {actions:,} actions"
        require_memory(4 * states * actions * states, torch.device("cpu"), what, "Use KOVI.")
        self.outcomes = np.zeros((states, actions, states + 1))
        self.visits, self.reward_sums, self.reward_squares = np.zeros((3, states, actions))
        self.shape, self.width = (states, actions), math.nan  # its owner sets each episode's width

    def add(self, steps: Transitions) -> Array:
        """Returns how often each step's pair had been tried before the episode."""
        pairs, shape = steps.states * self.shape[1] + steps.actions, self.shape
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
