"""Past steps for value iteration, with equal ones merged."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._rollout.agent import Array
from .._episodic import Transitions


class Sample(NamedTuple):
    """Distinct pairs, as state·actions + action, and where the steps from them led."""

    pairs: Tensor
    counts: Tensor
    rewards: Tensor  # the mean for each pair
    sources: Tensor  # for each edge, its pair's position in `pairs`
    successors: Tensor
    shares: Tensor  # of its pair's steps; 0 for a termination

    def targets(self, values: Tensor) -> Tensor:
        """The mean of reward + value of the next state, for each pair."""
        return self.rewards.index_add(0, self.sources, self.shares * values[self.successors])


class Replay:
    """States are numbered: finite ones by their index, and others in the order first seen."""

    def __init__(self, states: int | None, width: int, actions: int) -> None:
        self._finite, self._actions = states is not None, actions
        self.states: Array = np.empty((0, width)) if states is None else np.arange(states)
        self._numbers: dict[bytes, int] = {}
        # (step, pair, next state or −1) -> [count, sum of rewards]
        self._edges: dict[tuple[int, int, int], list[float]] = {}

    def _number(self, states: Array) -> Array:
        if self._finite:
            return states
        known, numbers = len(self._numbers), self._numbers
        found = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in states + 0.0])
        numbers_seen, first = np.unique(found, return_index=True)
        self.states = np.concatenate([self.states, states[first[numbers_seen >= known]]])
        return found

    def add(self, steps: Transitions, *, pooled: bool) -> None:
        pairs = self._number(steps.states) * self._actions + steps.actions
        successors = np.where(steps.terminated, -1, self._number(steps.next_states))
        columns = pairs.tolist(), successors.tolist(), steps.rewards.tolist()
        for step, (pair, successor, reward) in enumerate(zip(*columns, strict=True)):
            edge = self._edges.setdefault((0 if pooled else step, pair, successor), [0.0, 0.0])
            edge[0], edge[1] = edge[0] + 1, edge[1] + reward

    def _table(self) -> tuple[Tensor, Tensor]:
        keys = torch.tensor(list(self._edges), dtype=torch.long).reshape(-1, 3)
        return keys, torch.tensor(list(self._edges.values()), dtype=torch.float64).reshape(-1, 2)

    def totals(self) -> tuple[Array, Array]:
        """How often each pair was tried, and the sum of its rewards."""
        keys, sums = (part.numpy() for part in self._table())
        return np.bincount(keys[:, 1], sums[:, 0]), np.bincount(keys[:, 1], sums[:, 1])

    def samples(self, count: int) -> list[Sample]:
        """One for each of the first `count` steps; pooled data are all at step 0."""
        keys, sums = self._table()
        found = []
        for step in range(count):
            (_, pairs, successors), own = keys[keys[:, 0] == step].T, sums[keys[:, 0] == step]
            pairs, sources = pairs.unique(return_inverse=True)
            counts, rewards = own.new_zeros(len(pairs), 2).index_add_(0, sources, own).T
            shares = own[:, 0] / counts[sources] * (successors >= 0)
            successors = successors.clamp_min(0)
            found.append(Sample(pairs, counts, rewards / counts, sources, successors, shares))
        return found

    def state_dict(self) -> dict[str, Any]:
        keys, sums = self._table()
        return {"states": torch.tensor(self.states), "edges": keys, "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.states = state["states"].cpu().numpy().copy()
        if not self._finite:
            self._numbers = {row.tobytes(): i for i, row in enumerate(self.states + 0.0)}
        keys = map(tuple, state["edges"].tolist())
        self._edges = dict(zip(keys, state["sums"].tolist(), strict=True))
