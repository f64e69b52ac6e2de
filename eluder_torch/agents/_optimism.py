"""What the optimistic agents share."""

import math

import numpy as np

from .._rollout.agent import Array
from .._rollout.tables import as_array
from .._util.errors import warn


class RewardRange:
    """Bounds on the mean rewards. Noise may pass them, so only a clear breach gets a warning."""

    def __init__(self, value: tuple[float, float]) -> None:
        ends = as_array(value, "reward_range")
        if ends.shape != (2,) or ends[0] >= ends[1]:
            raise ValueError(f"reward_range is {value!r}. Pass (least, greatest), such as (0, 1).")
        self.low, self.high = ends.tolist()
        self._moments: Array | None = np.zeros(3)  # count, sum and sum of squares, until it warns

    def check(self, rewards: Array) -> None:
        if self._moments is None:
            return
        self._moments += len(rewards), rewards.sum(), rewards @ rewards
        count, total, squares = self._moments.tolist()
        mean = total / count
        sampling_error = 5 * math.sqrt(max(squares / count - mean**2, 0) / count)
        margin = sampling_error + 0.01 * (self.high - self.low)
        if count >= 20 and not self.low - margin <= mean <= self.high + margin:
            self._moments = None
            warn(
                f"The rewards so far average {mean:.3g}, but reward_range is ({self.low:g}, "
                f"{self.high:g}) and values are clipped to it. Pass the true range."
            )


def greedy(q: Array, rng: np.random.Generator) -> Array:
    """The best action along the last axis. Optimism makes ties common, so they go at random."""
    tied = q >= q.max(-1, keepdims=True) - 1e-12 * np.abs(q).max(-1, keepdims=True)
    return np.where(tied, rng.random(q.shape), -1).argmax(-1)  # type: ignore[no-any-return]


def scale_label(scale: float) -> str:
    return "theory's scale" if scale == 1 else f"confidence_scale={scale:g}"
