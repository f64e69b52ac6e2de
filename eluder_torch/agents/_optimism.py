"""What the optimistic agents share."""

import math

import numpy as np

from .._rollout.agent import Array
from .._rollout.tables import as_array

_SIGMAS = 5  # standard errors by which a mean must pass the range before noise is ruled out


class RewardRange:
    """Bounds on the mean rewards: the user's, or else (0, 1) widened to fit the data."""

    def __init__(self, value: tuple[float, float] | None, noise_std: float | None = None) -> None:
        ends = as_array((0, 1) if value is None else value, "reward_range")
        if ends.shape != (2,) or ends[0] >= ends[1]:
            raise ValueError(f"reward_range is {value!r}. Pass (least, greatest), such as (0, 1).")
        self.low, self.high = ends.tolist()
        self._given, self._noise_std = value is not None, noise_std or 0.0
        self._moments = np.zeros(3)  # count, sum and sum of squares

    def cover(self, counts: Array, sums: Array) -> tuple[float, float]:
        """Fit the default range to these pairs. It has no memory, so a resumed run agrees."""
        if not self._given:
            counts, sums = counts[counts > 0], sums[counts > 0]
            means, errors = sums / counts, _SIGMAS * self._noise_std / np.sqrt(counts)
            self.low = float(means[means + errors < 0].min(initial=0))
            self.high = float(means[means - errors > 1].max(initial=1))
        return self.low, self.high

    def check(self, rewards: Array) -> None:
        """Refuse rewards that contradict the user's range by more than noise could."""
        if not self._given:
            return
        moments = self._moments + np.array([len(rewards), rewards.sum(), rewards @ rewards])
        count, total, squares = moments.tolist()
        mean = total / count
        error = math.sqrt(max(squares / count - mean**2, self._noise_std**2) / count)
        margin = _SIGMAS * error + 0.01 * (self.high - self.low)
        if count >= 20 and not self.low - margin <= mean <= self.high + margin:
            raise ValueError(
                f"reward_range is ({self.low:g}, {self.high:g}), but the rewards so far average "
                f"{mean:.3g}, so values would be clipped. Pass the true range, or leave it out."
            )
        self._moments = moments


def greedy(q: Array, rng: np.random.Generator) -> Array:
    """The best action along the last axis. Optimism makes ties common, so they go at random."""
    tied = q >= q.max(-1, keepdims=True) - 1e-12 * np.abs(q).max(-1, keepdims=True)
    return np.where(tied, rng.random(q.shape), -1).argmax(-1)  # type: ignore[no-any-return]


def scale_label(scale: float) -> str:
    return "theory's scale" if scale == 1 else f"confidence_scale={scale:g}"
