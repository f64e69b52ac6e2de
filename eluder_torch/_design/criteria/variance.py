"""Variance gain: log(mean variance at the targets before a design/after it)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._gain.variance import variance_increments
from ..._numerics.distance import ROUNDOFF
from ..._numerics.linalg import diagonal, plus_identity
from ..._posterior.factor import Index
from ..._posterior.make_factor import make_factor, uses_feature_form
from ..._util.memory import allowed_entries, chunks, joined, require_memory
from .base import Entries, Observed, Pool, SetScorer
from .kernel import KernelCriterion, KernelState

_MOST_DECOMPOSED = 2500  # targets


@dataclass(frozen=True, eq=False)
class PredictionVariance(KernelCriterion):
    targets: Observed  # whose noise plays no part

    def value(self, x: Tensor, noise: Tensor) -> Tensor:
        return variance_increments(self.request(x, noise), self.targets.points, each=False)

    def increments(self, x: Tensor, noise: Tensor) -> Tensor:
        request = self.request(x, noise, strict=True)
        return variance_increments(request, self.targets.points, each=True)

    def _on_rows(self) -> "PredictionVariance":
        """Only Σφφᵀ over the targets matters, so d rows can stand for any number of them."""
        embedded = super()._on_rows()
        rows, noise = embedded.targets
        if len(rows) <= rows.shape[1]:
            return embedded
        root = Observed(torch.linalg.qr(rows).R, noise[: rows.shape[1]])
        return PredictionVariance(embedded.covariance, embedded.given, root)

    def in_place(self, like: Tensor) -> bool:
        return False

    def state(self, pool: Pool, capacity: int) -> "_VarianceState":
        return _VarianceState(self, pool, capacity)

    def work(self, rows: Tensor, size: int, candidates: int) -> float:
        count, dims = len(self.targets.points), rows.shape[-1]
        each = 2 * dims if self.covariance.explicit else size + len(self.given.points) + 10 * dims
        return super().work(rows, size, candidates + count) + candidates * count * each

    def entries(self, like: Tensor, size: int) -> Entries:
        own, count = super().entries(like, size), len(self.targets.points)
        count = min(count, self.covariance.feature_count(like) or count)
        fixed = own.fixed + 2 * count * (own.factor + own.derived + like.shape[1])
        return own._replace(factor=own.factor + 3 * count, swaps=2 * own.swaps, fixed=fixed)

    def set_scorer(self, pool: Pool, size: int) -> SetScorer:
        state, scale = self.state(pool, 0), pool.noise.rsqrt()
        gram = state.factors[0].joint(pool.rows, pool.rows) * scale[:, None] * scale
        cross = state.cross() * scale / state.total().sqrt()
        shares = cross.mT @ cross

        def values(picks: Tensor, times: Tensor) -> Tensor:
            pairs, root = (picks[:, :, None], picks[:, None, :]), times.sqrt()
            weights = root[:, :, None] * root[:, None, :]
            lower = torch.linalg.cholesky(plus_identity(gram[pairs] * weights))
            removed = diagonal(torch.cholesky_solve(shares[pairs] * weights, lower)).sum(-1)
            return -(-removed).log1p()

        # The share that is removed is subtracted from 1, which magnifies its error.
        error = 4 * size * size * (self.gram_error(pool, size) + state.rounding())
        return SetScorer(values, error * (1 + size * pool.signal))

    def ceiling(self, size: int) -> tuple[Tensor | float, str]:
        """T observations remove at most the T largest eigenvalues of the targets' covariance."""
        rows, count = self.targets.points, len(self.targets.points)
        if count > _MOST_DECOMPOSED or 6 * count**2 > allowed_entries():
            return super().ceiling(size)
        self.require_psd(rows)
        pool = self.pool(rows, 1.0)
        factor = make_factor(pool.criterion.covariance, pool.rows[:0])
        factor.add(*pool.criterion.given)
        values = torch.linalg.eigvalsh(factor.joint(pool.rows, pool.rows)).clamp_min(0)
        total = values.sum().clamp_min(1e-300).item()
        entry = factor.rounding(pool.signal * count / total, total / count) + count * ROUNDOFF
        error = 16 * entry * math.sqrt(count)  # of any sum of eigenvalues, as a share of them all
        left = torch.nn.functional.pad(values.cumsum(0).flip(0)[1:], (0, size))[:size] / total
        return error - (left - error).clamp_min(0).log(), "target rank"


class _VarianceState(KernelState):
    """Its factor is pinned to the candidates and, after them, to the targets."""

    def __init__(self, criterion: PredictionVariance, pool: Pool, capacity: int) -> None:
        self._targets, self._count = criterion.targets.points, len(pool)
        what = f"The covariance of {len(pool):,} candidates with {len(self._targets):,} targets"
        remedy = (
            "Pass fewer targets; a few hundred are enough. Or give the search a `memory_limit`."
        )
        require_memory(2 * len(pool) * len(self._targets), pool.rows.device, what, remedy)
        self._target_prior = criterion.covariance.diagonal(self._targets)
        rows, prior = (
            torch.cat([pool.rows, self._targets]),
            torch.cat([pool.prior, self._target_prior]),
        )
        both = Pool(criterion, rows, rows, prior, prior).with_noise(
            pool.noise.min() if len(pool) else 1
        )
        super().__init__(pool, criterion.factors(both, capacity))
        self._cheap = uses_feature_form(criterion.covariance, rows, capacity)
        self._cross: Tensor | None = None

    def _variance(self) -> Tensor:
        return self.factors[0].pool_variance[: self._count]

    def total(self) -> Tensor:
        """The variance at the targets, summed."""
        return self.factors[0].pool_variance[self._count :].sum().clamp_min(1e-300)

    def cross(self) -> Tensor:
        """The covariance of the targets with the candidates."""
        if self._cross is None:
            self._cross = self.factors[0].joint(self._targets, self.pool.rows)
        return self._cross

    def add(self, indices: Index) -> Tensor:
        if isinstance(indices, slice):
            indices = torch.arange(*indices.indices(self._count), device=self.pool.rows.device)
        factor, noise, before = self.factors[0], self.pool.noise[indices], self.total()
        if len(indices) == 1 and self._cross is not None and not self._cheap:
            column = factor.joint(self.pool.rows[indices], self.pool.rows)
            self._cross.addmm_(
                self._cross[:, indices], column / (column[:, indices] + noise), alpha=-1
            )
        else:
            self._cross = None
        increments = factor.add_from_pool(indices, noise).zero_()
        increments[-1:] = (before / self.total()).log()
        return increments

    def observe(self, rows: Tensor, noise: Tensor) -> None:
        super().observe(rows, noise)
        self._cross = None

    def _squares(self) -> Tensor:
        return torch.linalg.vector_norm(self.cross(), dim=0).square_()  # type: ignore[no-any-return]

    def growth(self) -> Tensor:
        total, noisy = self.total(), self._variance() + self.pool.noise
        removed = self._squares() / noisy
        return removed / (total - removed).maximum(total * self.pool.noise / noisy)

    def swap_ratios(self, picks: Tensor) -> Tensor:
        left, cross = self.factors[0].leave_one_out(picks, self.pool.noise[picks])
        with_pool, with_targets = cross[:, : self._count], cross[:, self._count :]
        left, noisy = left.clamp_min(0)[:, None], self._variance() + self.pool.noise
        # Over one denominator, since without a pick the variance can be nearly infinite.
        rise = with_targets.square().sum(1, keepdim=True) * noisy - left * self._squares()
        rise -= 2 * with_pool * (with_targets @ self.cross())
        rise /= (left * noisy + with_pool.square()).clamp_min_(1e-300)
        after = rise / self.total() + 1
        return torch.where(after > 0, after.reciprocal(), 0.0)

    def add_weighted(self, indices: Tensor, weights: Tensor) -> float:
        before, self._cross = self.total(), None
        self.factors[0].add_in_bulk(indices, self.pool.noise[indices] / weights)
        return (before / self.total()).log().item()

    def rounding(self, pool: Pool | None = None) -> float:
        """Each target's variance errs by a share of itself plus their mean."""
        mean = self.total().item() / len(self._targets)
        own = self.factors[0].rounding(self._target_prior.max().item() / mean, mean)
        total = 10 * (own + super().rounding(pool))
        return total if total < 0.5 else math.inf

    def sensitivity(self) -> Tensor:
        return self._squares() / self.total()

    def sensitivity_bound(self, pool: Pool) -> Tensor:
        factor, rows = self.factors[0], pool.rows
        parts = chunks(len(rows), 2 * len(self._targets), device=rows.device)
        squares = (factor.joint(self._targets, rows[p]).square_().sum(0) for p in parts)
        error = self.rounding(pool) * (pool.noise + factor.variance(rows))
        return joined(squares, len(rows)) / self.total() + error
