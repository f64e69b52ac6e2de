"""Information gain: log det(I + K/noise), after the given points."""

from dataclasses import dataclass

from torch import Tensor

from ..._gain.functional import gain_of, increments_of_points
from ..._gain.logdet import increments_of
from ..._posterior.factor import Index
from .base import Pool, SetScorer
from .kernel import KernelCriterion, KernelState


@dataclass(frozen=True, eq=False)
class Gain(KernelCriterion):
    submodular = True

    def value(self, x: Tensor, noise: Tensor) -> Tensor:
        return gain_of(self.request(x, noise))

    def increments(self, x: Tensor, noise: Tensor) -> Tensor:
        return increments_of_points(self.request(x, noise, strict=True))

    def state(self, pool: Pool, capacity: int) -> "GainState":
        return GainState(pool, self.factors(pool, capacity))

    def set_scorer(self, pool: Pool, size: int) -> SetScorer:
        state, scale = self.state(pool, 0), pool.noise.rsqrt()
        gram = state.factors[0].joint(pool.rows, pool.rows) * scale[:, None] * scale

        def values(picks: Tensor, times: Tensor) -> Tensor:
            root = times.sqrt()
            weights = root[:, :, None] * root[:, None, :]
            return increments_of(gram[picks[:, :, None], picks[:, None, :]] * weights).sum(-1)

        return SetScorer(values, 2 * size * size * (self.gram_error(pool, size) + state.rounding()))


class GainState(KernelState):
    def add(self, indices: Index) -> Tensor:
        return self.factors[0].add_from_pool(indices, self.pool.noise[indices])

    def growth(self) -> Tensor:
        return self.factors[0].pool_variance / self.pool.noise

    def swap_ratios(self, picks: Tensor) -> Tensor:
        noise = self.pool.noise
        remaining, cross = self.factors[0].leave_one_out(picks, noise[picks])
        return cross.square_().div_(noise).addr_(remaining.clamp_min(0), 1 + self.growth())

    def restricted(self, indices: Tensor) -> "GainState":
        pool = self.pool.subset(indices)
        return GainState(pool, [self.factors[0].shortlisted(indices, pool.rows)])

    def add_weighted(self, indices: Tensor, weights: Tensor) -> float:
        return self.factors[0].add_in_bulk(indices, self.pool.noise[indices] / weights)

    def sensitivity(self) -> Tensor:
        return self.factors[0].pool_variance

    def sensitivity_bound(self, pool: Pool) -> Tensor:
        variance = self.factors[0].variance(pool.rows)
        return variance + self.rounding(pool) * (pool.noise + variance)
