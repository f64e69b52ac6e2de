"""A bandit in a Gymnasium environment: actions for points, and observations for contexts."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..._rollout.agent import Env
from ..._rollout.loop import as_reward
from ..._util.checks import as_count, as_tensor
from ..._util.modes import detached
from .._spaces import Finite, Spaces
from .ask_and_tell import AskAndTell


class Bandit(AskAndTell):
    _spaces: Spaces | None = None  # until it meets an environment
    _before_act: tuple[Any, float] | None = None

    def check_env(self, env: Env) -> None:
        spaces = Spaces(env)
        states, actions, dim = spaces.states, spaces.actions, self._domain.dim
        if isinstance(actions, Finite):
            if self._domain.arms is None or actions.size != len(self._domain.arms):
                own = "a box" if self._domain.arms is None else f"{len(self._domain.arms)} arms"
                raise ValueError(
                    f"The action space is {actions.space}, but the domain is {own}. Pass one point "
                    "for each action, such as env.arms."
                )
        elif actions.width != dim:
            raise ValueError(
                f"The action space is {actions.space}, but the domain has {dim} columns."
            )
        if self._context_dim not in (0, states.columns):
            raise ValueError(
                f"The observation space is {states.space}, but context_dim is "
                f"{self._context_dim}. Pass {states.columns}, or 0 to ignore observations."
            )
        self._spaces = spaces

    def _context_of(self, observation: Any) -> Tensor | None:
        if self._context_dim == 0:
            return None
        if self._spaces is None:
            return as_tensor(observation, "observation").reshape(-1)
        states = self._spaces.states
        return states.coordinates(np.array([states.encode(observation)]))[0]

    def _acts_by_index(self) -> bool:
        spaces = self._spaces
        return (
            self._domain.arms is not None if spaces is None else isinstance(spaces.actions, Finite)
        )

    @detached
    def act(self, observation: Any) -> Any:
        """Choose as `ask` does, but leave nothing pending.

        Args:
            observation: The context. It is ignored if `context_dim` is 0.

        Returns:
            An arm's index if the actions are discrete, and otherwise a point, shape (d,).
        """
        offer = self._offer(self._context_of(observation), None)
        self._before_act = self._rng.bit_generator.state, self._width
        row, model = self._propose(1, offer), self._model
        index = model.observations.pool_indices(row) if offer.pinned else None
        self._width = self._band(offer) * math.sqrt(model.variance_at(row, index))
        if self._acts_by_index():
            assert offer.rows is not None
            action: Any = int((offer.rows == row).all(1).int().argmax() if index is None else index)
        else:
            action = row[0, : self._domain.dim].cpu().numpy()
        return action if self._spaces is None else self._spaces.actions.decode(action)

    @detached
    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
    ) -> None:
        if self._spaces is not None:
            action = self._spaces.actions.encode(action)
        if self._acts_by_index():
            assert self._domain.arms is not None
            if as_count(action, "action") >= len(self._domain.arms):
                raise ValueError(f"action is {action}. Pass 0 to {len(self._domain.arms) - 1}.")
            action = self._domain.arms[int(action)]
        point = as_tensor(action, "action").reshape(1, -1)
        rows = self._rows(point, "action", self._context_of(observation))
        values, self._before_act = rows.new_tensor([as_reward(reward)]), None
        self._record(rows, values, self._trials.pending)

    def abandon_episode(self) -> None:
        if self._before_act is not None:
            (self._rng.bit_generator.state, self._width), self._before_act = self._before_act, None
