"""The relaxation of the gain that knows that T points span at most T directions.

Plain weights may spread T observations over every direction. Here all but the k strongest are
pooled into T − k equal ones. docs/certificates.md has the proof, and the allowance for rounding.
"""

import math

import torch
from torch import Tensor

from ..._numerics.distance import ROUNDOFF
from ..._posterior.factor import Factor
from ..criteria.base import Pool
from ..criteria.gain import Gain
from .weighted import Form, Weighted


def rank_aware_form(pool: Pool, size: float) -> Form | None:
    """None unless the criterion is plain gain, with more directions than the points can span."""
    gain = pool.criterion
    if not isinstance(gain, Gain) or 0 < gain.covariance.feature_count(pool.rows) <= size:
        return None
    return lambda part, weights: RankAware(part, weights, gain.factors(part, 0)[0])


class RankAware(Weighted):
    """`posterior` holds the given points, and no pick."""

    def __init__(self, pool: Pool, weights: Tensor, posterior: Factor) -> None:
        self.pool, self.weights, self._posterior = pool, weights, posterior
        scale, own = (weights / pool.noise).sqrt(), posterior.joint(pool.rows, pool.rows)
        values, vectors = torch.linalg.eigh(own * scale[:, None] * scale)
        values, size = values.clamp_min(0), weights.sum().item()

        # The fewest strong directions after which no other exceeds the mean of the others.
        most = min(math.ceil(size), len(values) + 1)
        tails = torch.nn.functional.pad(values.cumsum(0).flip(0), (0, 1))[:most]
        falling = torch.nn.functional.pad(values.flip(0), (0, 1))[:most]
        means = tails / (size - torch.arange(most).to(tails))
        count = min(most - 1, int((means < falling).cumprod(0).sum()))
        mean, strong = means[count].item(), falling[:count]
        self.limit, self.per_pick = 1 / (1 + mean), _intercept(means[count]).item()
        self.value = strong.log1p().sum().item() + (size - count) * math.log1p(mean)
        self._intercepts = _intercept(strong.clamp_min(mean))

        # Rounding leaves the directions only nearly orthonormal, so they are shortened to be safe.
        self._arithmetic = 8 * (len(values) + 16) * ROUNDOFF
        trace = (weights * (1 + own.diagonal() / pool.noise)).sum().item()
        self._spread = trace / strong[-1].item() if count else 0.0
        stretch = 1 + self._entry_error(pool) * self._spread
        drop = (self.limit - 1 / (1 + strong)).clamp_min(0) / stretch
        self._projection = (vectors.flip(1)[:, :count] * (drop / strong).sqrt()).mT * scale
        self.sensitivity = self._after_projection(own.diagonal(), own)

    def _entry_error(self, pool: Pool) -> float:
        """Of a covariance, relative to the root of the product of its points' variance + noise."""
        return 2 * self._posterior.rounding(pool.signal, pool.noise.min().item()) + self._arithmetic

    def _after_projection(self, variance: Tensor, cross: Tensor) -> Tensor:
        explained = (self._projection @ cross).square_().sum(0)
        return (self.limit * variance).sub_(explained).clamp_min_(0)

    def offset(self) -> float:
        total, count = self._intercepts.sum().item(), len(self._intercepts)
        return total * (1 + self._arithmetic) - count * self.per_pick

    def sensitivity_bound(self, pool: Pool) -> Tensor:
        variance = self._posterior.variance(pool.rows)
        error = max(self._entry_error(pool), self._entry_error(self.pool))
        share = error * (1 + 3 * math.sqrt(self._spread))
        if not share < 0.1:
            return torch.full_like(variance, math.inf)
        found = self._after_projection(variance, self._posterior.joint(self.pool.rows, pool.rows))
        return found + self.limit * share * (pool.noise + variance)


def _intercept(eigenvalue: Tensor) -> Tensor:
    """Where the tangent of log(1 + m) at this eigenvalue meets m = 0, rounded up."""
    return eigenvalue.log1p() * (1 + 8 * ROUNDOFF) - eigenvalue / (1 + eigenvalue)
