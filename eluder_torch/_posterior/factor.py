"""The one incremental factorisation of K + noise·I: the contract of its n×n and d×d forms.

A factor holds no targets and takes checked float64 tensors. Pinned to a pool, it keeps every
candidate's posterior variance current. Leading dimensions of `noise` make a batch of factors on
the same points.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import TypeVar

from torch import Tensor

from .._covariance.forms import Covariance
from .._numerics.distance import ROUNDOFF
from .precision import TOLERATED, check_precision

F = TypeVar("F", bound="Factor")
Index = Tensor | slice  # a slice is the cheaper way to name one candidate


class Factor(ABC):
    """What the two forms share. `pool_variance` has shape (*batch, N)."""

    least_noise: float | None = None  # of all later points, if known: saves asking the device
    _warned = False

    def __init__(
        self, covariance: Covariance, pool: Tensor, prior: Tensor, batch: tuple[int, ...]
    ) -> None:
        self.covariance, self.pool, self.pool_prior, self.batch = covariance, pool, prior, batch
        self.pool_variance = prior.expand(*batch, -1).clone()
        self.size = 0
        self._trace = prior.new_zeros(batch)  # of K/noise

    def add(self, x: Tensor, noise: Tensor) -> Tensor:
        """Observe x (b, d) with noise (*batch, b). Returns the increments of the gain."""
        return self._add(x, self.covariance.diagonal(x), noise, None)

    def add_checked(self, x: Tensor, noise: Tensor) -> Tensor:
        """`add`, for increments that are reported. Searches check only their final result."""
        increments = self.add(x, noise)
        self.check_precision(noise)
        return increments

    def check_precision(self, noise: Tensor) -> None:
        """Warn, once, if rounding shows in the gain, and refuse more than a little of it."""
        if noise.numel():
            error = self._gain_error()
            if not self._warned or error > TOLERATED * self.size:
                self._warned = check_precision(error, noise, points=self.size)

    def add_from_pool(self, indices: Index, noise: Tensor) -> Tensor:
        """The same for candidates, whose covariances with the history are already known."""
        return self._add(self.pool[indices], self.pool_prior[indices], noise, indices)

    def add_candidate(self, index: int, noise: float) -> float:
        """`add_from_pool` for one candidate and no batch, as a bandit's rounds need."""
        variance = self.pool_prior.new_full((1,), noise)
        one = slice(index, index + 1)
        return self._add(self.pool[one], self.pool_prior[one], variance, one).item()

    def add_in_bulk(self, indices: Tensor, noise: Tensor) -> float:
        """`add_from_pool` when only the total gain is wanted, which can be much cheaper."""
        return self.add_from_pool(indices, noise).sum().item()

    def _add(self, x: Tensor, prior: Tensor, noise: Tensor, indices: Index | None) -> Tensor:
        noise = noise.expand(*self.batch, len(x))
        if len(x) == 0:
            return noise.clone()
        increments = self._extend(x, prior, noise, indices)
        self._count(prior, noise)
        return increments

    def _count(self, prior: Tensor, noise: Tensor) -> None:
        self.size += len(prior)
        self._trace = self._trace + (prior / noise).sum(-1)

    def restricted(self: F, indices: Tensor, rows: Tensor | None = None) -> F:
        """An independent copy that is pinned to part of the pool, whose `rows` may be at hand."""
        other = copy.copy(self)
        other.pool = self.pool[indices] if rows is None else rows
        other.pool_prior = self.pool_prior[indices]
        other.pool_variance = self.pool_variance[..., indices]
        return other

    def shortlisted(self: F, indices: Tensor, rows: Tensor) -> F:
        """`restricted`, for a copy that is done with before the next is asked for."""
        return self.restricted(indices, rows)

    def rounding(self, signal: float, noise: float) -> float:
        """Bound the rounding error in any increment, and the relative error in 1 + variance/noise.

        It covers the points added, and candidates with k(x, x)/noise up to `signal` and noise of
        at least `noise`. docs/certificates.md derives it. Infinity means nothing is known.
        """
        excess = self._trace.max().item() + signal
        relative = self._relative_error(excess + self.size + 1, noise) + 16 * ROUNDOFF
        # Increments are taken by log1p, so the error in a small one is small too.
        return relative / (1 - relative) * min(1.0, 2 * excess) if relative < 0.5 else math.inf

    @abstractmethod
    def _gain_error(self) -> float:
        """An estimate, where `rounding` is a bound."""

    @abstractmethod
    def _relative_error(self, trace: float, noise: float) -> float: ...

    @abstractmethod
    def _extend(self, x: Tensor, prior: Tensor, noise: Tensor, indices: Index | None) -> Tensor:
        """Update the factor and the pool. If this raises, nothing has changed."""

    @abstractmethod
    def variance(self, x: Tensor) -> Tensor:
        """Posterior variance at any points, shape (*batch, m)."""

    @abstractmethod
    def joint(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Posterior covariance between two sets of points."""

    @abstractmethod
    def root(self, x: Tensor) -> Tensor:
        """A matrix B with B·Bᵀ = joint(x, x)."""

    @abstractmethod
    def mean(self, y: Tensor, x: Tensor | None) -> Tensor:
        """Posterior mean for targets y (n, k), at x or with None on the pool."""

    def moments(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """`mean` for targets (*batch, n), and `variance`, at once and with gradients in x."""
        return self.mean(y[..., None], x)[..., 0], self.root(x).square().sum(-1)

    @abstractmethod
    def covariance_with(self, index: Index) -> Tensor:
        """The posterior covariance with one candidate, as a function in the kernel's RKHS.

        Weights on the features in the d×d form; else on k(·, history), then on k(·, candidate).
        """

    @abstractmethod
    def leave_one_out(self, indices: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """For the candidates added last: 1 − variance/noise, and covariance with the pool/√noise.

        These give the gain after any one of them is swapped for any candidate.
        """
