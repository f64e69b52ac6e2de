"""A concave function of fractional picks that is at least the criterion at every design."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..criteria.base import Pool
from .certificate import Certificate


class Weighted(ABC):
    """Its `value` at `weights` on `pool`, and its tangent plane there.

    A candidate's slope is `per_pick` + sensitivity/noise. The sensitivity is the square of a
    seminorm of the feature map, and at most `limit`·k(x, x): that is what extends it to a box.
    """

    pool: Pool
    weights: Tensor
    value: float
    sensitivity: Tensor  # of the pool's own candidates
    per_pick, limit = 0.0, 1.0

    @abstractmethod
    def offset(self) -> float:
        """The plane's height where nothing is picked, with its allowance for rounding."""

    @abstractmethod
    def sensitivity_bound(self, pool: Pool) -> Tensor:
        """At least the sensitivity of any candidates; infinite where float64 cannot tell."""

    def certificate(self, sensitivity: Tensor, noise: Tensor, limits: Limits) -> Certificate:
        slopes = sensitivity / noise + self.per_pick
        if not slopes.isfinite().all():
            return Certificate(math.inf, torch.zeros_like(slopes), limits)
        return Certificate(self.offset(), slopes, limits)


Form = Callable[[Pool, Tensor], Weighted]


class Observing(Weighted):
    """The criterion itself, with candidate i observed at noise/weights[i]."""

    def __init__(self, pool: Pool, weights: Tensor) -> None:
        self.pool, self.weights, self._state = pool, weights, pool.state(len(pool))
        self.value = self._state.add_weighted(torch.arange(len(pool)).to(weights.device), weights)
        self.sensitivity = self._state.sensitivity()

    def offset(self) -> float:
        rise = (self.weights @ (self.sensitivity / self.pool.noise)).item()
        return self.value - rise + self._state.tangent_error(self.weights)

    def sensitivity_bound(self, pool: Pool) -> Tensor:
        return self._state.sensitivity_bound(pool)
