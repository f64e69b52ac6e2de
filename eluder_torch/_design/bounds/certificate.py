"""An upper bound on the gain of every design: a constant plus a value for each pick."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..._numerics.distance import ROUNDOFF
from ..criteria.base import Pool


@dataclass(frozen=True, eq=False)
class Certificate:
    """gain(S) ≤ offset + Σ slopes[i] over the picks i of S. Both include rounding."""

    offset: float
    slopes: Tensor
    limits: Limits

    def bounds(self, size: int) -> Tensor:
        """The bound for designs of 1, 2, …, size points."""
        totals = self.limits.best_totals(self.slopes, size)
        if self.limits.budgeted and size and self.offset < math.inf:
            totals = totals.clamp_max(self.limits.best_affordable_total(self.slopes, size))
        return (self.offset + totals) * (1 + 2 * (size + 2) * ROUNDOFF)

    def bound(self, size: int) -> float:
        if (
            self.limits.repeats and not self.limits.budgeted and self.limits.labels is None
        ):  # size can be in the millions
            return (self.offset + size * self.slopes.max().item()) * (1 + 8 * ROUNDOFF)
        return self.bounds(size)[-1].item()

    def crossing(self, intercept: float, rate: float) -> float:
        """A size T from which on the bound is at most intercept + rate·T; infinity if none.

        It is fractional, which lets a search see progress between whole numbers.
        """
        if self.limits.repeats:
            slope = self.slopes.max().item()
            if not (slope < rate and self.offset < math.inf):
                return math.inf
            return max(0.0, (self.offset - intercept) / (rate - slope)) * (1 + 1e-12)
        count = len(self.slopes)
        sizes = torch.arange(1, count + 1, device=self.slopes.device, dtype=torch.float64)
        excess = self.bounds(count) - (intercept + rate * sizes)
        above = (excess > 0).nonzero()
        if len(above) == 0:
            return 0.0
        last = int(above[-1])
        if last == count - 1:
            return math.inf
        fraction = (excess[last] / (excess[last] - excess[last + 1])).item()
        return last + 1 + max(fraction, 1e-6)


def prior_certificate(pool: Pool, limits: Limits) -> Certificate:
    """No point adds more than it would alone. It needs no factor, so it holds at any noise."""
    error = pool.criterion.covariance.entry_error(pool.rows.shape[-1])
    return Certificate(0.0, (pool.prior / pool.noise).log1p() * (1 + 2 * error), limits)


@dataclass
class Bounds:
    """The least bound so far for each size, and the source of the one at the full size."""

    values: Tensor
    source: str = "none"

    @classmethod
    def unknown(cls, size: int, like: Tensor) -> "Bounds":
        return cls(like.new_full((size,), math.inf))

    @property
    def final(self) -> float:
        return self.values[-1].item() if len(self.values) else 0.0

    def offer(self, values: Tensor | float, source: str) -> None:
        before = self.final
        self.values = self.values.clamp_max(values)
        if self.final < before * (1 - 1e-9):
            self.source = source
