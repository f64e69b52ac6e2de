"""Target gain: the gain, less the gain that is left once the targets are known."""

from dataclasses import dataclass

from torch import Tensor

from ..._posterior.factor import Factor, Index
from .base import Observed, Pool, SetScorer
from .gain import Gain, GainState
from .kernel import KernelCriterion, KernelState


@dataclass(frozen=True, eq=False)
class TargetedGain(KernelCriterion):
    targets: Observed

    @property
    def histories(self) -> list[Observed]:
        return [self.given, self.given.joined(self.targets)]

    @property
    def _terms(self) -> list[Gain]:
        return [Gain(self.covariance, history) for history in self.histories]

    def value(self, x: Tensor, noise: Tensor) -> Tensor:
        whole, left = (term.value(x, noise) for term in self._terms)
        return whole - left

    def increments(self, x: Tensor, noise: Tensor) -> Tensor:
        whole, left = (term.increments(x, noise) for term in self._terms)
        return whole - left

    def state(self, pool: Pool, capacity: int) -> "_TargetState":
        return _TargetState(pool, self.factors(pool, capacity))

    def set_scorer(self, pool: Pool, size: int) -> SetScorer:
        whole, left = (term.set_scorer(pool, size) for term in self._terms)
        return SetScorer(
            lambda picks, times: whole.values(picks, times) - left.values(picks, times),
            whole.error + left.error,
        )

    def ceiling(self, size: int) -> tuple[float, str]:
        """No design can tell more about the targets than there is to know."""
        targets = self._terms[0].pool(*self.targets)
        state = targets.state(len(targets))
        total = state.add(slice(None)).sum().item()
        return total + len(targets) * state.rounding(), "target information"


class _TargetState(KernelState):
    def __init__(self, pool: Pool, factors: list[Factor]) -> None:
        super().__init__(pool, factors)
        self._whole, self._left = (GainState(pool, [factor]) for factor in factors)

    def add(self, indices: Index) -> Tensor:
        return self._whole.add(indices) - self._left.add(indices)

    def growth(self) -> Tensor:
        return self.sensitivity() / (self.pool.noise + self._left.sensitivity())

    def swap_ratios(self, picks: Tensor) -> Tensor:
        return self._whole.swap_ratios(picks) / self._left.swap_ratios(picks).clamp_min(1e-300)

    def add_weighted(self, indices: Tensor, weights: Tensor) -> float:
        whole, left = (term.add_weighted(indices, weights) for term in (self._whole, self._left))
        return whole - left

    def sensitivity(self) -> Tensor:
        """The part of the variance that the targets explain."""
        return (self._whole.sensitivity() - self._left.sensitivity()).clamp_min_(0)

    def sensitivity_bound(self, pool: Pool) -> Tensor:
        whole, left = (factor.variance(pool.rows) for factor in self.factors)
        # A difference errs by a share of its larger term.
        return (whole - left).clamp_min_(0) + self.rounding(pool) * (pool.noise + pool.prior)
