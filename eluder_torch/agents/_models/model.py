"""The two halves of a model-based agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..._rollout.agent import Env, Policy
from .._episodic import Transitions
from .._spaces import Spaces, horizon_of
from .._stored import Stored

Outcome = tuple[Tensor, Tensor, Tensor]  # next states, rewards, and chances of going on
System = Callable[..., Outcome]  # of states and actions


class Model(Stored, ABC):
    """A posterior over environments. Subclass it to give `PSRL` your own.

    Args:
        env: Only its spaces are kept.
    """

    def __init__(self, env: Env) -> None:
        self._spaces = Spaces(env)

    @abstractmethod
    def update(self, steps: Transitions) -> None:
        """Condition on an episode's steps."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Any:
        """Draw one environment, in the form that the planner takes, and change nothing else."""

    def metrics(self) -> dict[str, float]:
        """Numbers to record after each episode."""
        return {}


class Planner(ABC):
    """Finds a policy for a known environment. Subclass it to give `PSRL` your own.

    Args:
        env: Only its spaces and its time limit are kept.
        horizon: The length of an episode; by default, that limit.
    """

    def __init__(self, env: Env, *, horizon: int | None = None) -> None:
        self._spaces, self.horizon = Spaces(env), horizon_of(env, horizon)

    @abstractmethod
    def plan(self, system: Any, rng: np.random.Generator) -> Policy:
        """A function from (step, states) to actions, with one row each as in `Transitions`."""
