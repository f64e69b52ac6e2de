"""A finite set of candidates with its criterion, and the posterior that scores them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._covariance.forms import Covariance, Features
from .._gain.functional import gain_of, increments_of_points
from .._gain.request import GainRequest
from .._numerics.linalg import not_psd, require_psd
from .._posterior.factor import Factor, Index
from .._posterior.make_factor import make_factor, uses_feature_form
from .._util.memory import allowed_entries

_SLACK = 1e-10  # error allowed in a fast kernel column, relative to the noise
_PSD_SAMPLE = 1024


class Observed(NamedTuple):
    """Points that are conditioned on, with one noise variance each."""

    points: Tensor
    noise: Tensor

    def joined(self, other: "Observed") -> "Observed":
        return Observed(
            torch.cat([self.points, other.points]), torch.cat([self.noise, other.noise])
        )


@dataclass(frozen=True, eq=False)
class Criterion:
    """The gain after `given`; with targets, less the gain that is left once they are known."""

    covariance: Covariance
    given: Observed
    targets: Observed | None = None

    @property
    def histories(self) -> list[Observed]:
        """What the first term conditions on, and the second, if there is one."""
        return [self.given] + ([] if self.targets is None else [self.given.joined(self.targets)])

    @property
    def plain(self) -> bool:
        """Whether the kernel is the inner product of the rows."""
        return isinstance(self.covariance, Features) and not self.covariance.parts

    def increments(self, x: Tensor, noise: Tensor) -> Tensor:
        requests = (GainRequest(self.covariance, x, noise, *seen) for seen in self.histories)
        return difference([increments_of_points(request) for request in requests])

    def value(self, x: Tensor, noise: Tensor) -> Tensor:
        requests = (GainRequest(self.covariance, x, noise, *seen) for seen in self.histories)
        return difference([gain_of(request) for request in requests])

    def embedded(self) -> "Criterion":
        """The same criterion on the rows that `embed` returns."""
        if not isinstance(self.covariance, Features):
            return self
        given = self.given._replace(points=self.embed(self.given.points))
        targets = self.targets and self.targets._replace(points=self.embed(self.targets.points))
        return Criterion(Features(), given, targets)

    def embed(self, x: Tensor) -> Tensor:
        return self.covariance.embed(x) if isinstance(self.covariance, Features) else x


def psd_sample(count: int) -> slice:
    """The candidates on which a user's kernel is checked: fewer if memory is limited."""
    most = min(_PSD_SAMPLE, math.sqrt(allowed_entries() / 16))
    return slice(None, None, max(1, math.ceil(count / most)))


def difference(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else terms[0] - terms[1]


@dataclass(frozen=True, eq=False)
class Pool:
    """`rows` are what the criterion sees: explicit features are computed once, here."""

    criterion: Criterion
    points: Tensor
    rows: Tensor
    prior: Tensor
    noise: Tensor

    @classmethod
    def of(
        cls, criterion: Criterion, points: Tensor, noise: Tensor | float, *, check_psd: bool = True
    ) -> "Pool":
        """`points` are float64, unless the criterion takes them as they are: see `subset`."""
        rows = points if criterion.plain else criterion.embed(points)
        criterion = criterion.embedded()
        prior = criterion.covariance.diagonal(rows)
        if (prior < 0).any():
            raise not_psd(f"k(x, x) is {prior.min().item():.3g}")
        if check_psd and not criterion.covariance.known_psd:
            sample = rows[psd_sample(len(rows))]
            require_psd(criterion.covariance.matrix(sample))
        pool = cls(criterion, points, rows, prior, prior).with_noise(noise)
        if not pool.signal < 1e290:
            raise ValueError(
                f"k(x, x)/noise overflows float64 at noise={pool.noise.min().item():g}. "
                "Raise noise or rescale the points."
            )
        return pool

    def __len__(self) -> int:
        return len(self.points)

    @property
    def signal(self) -> float:
        """The largest k(x, x)/noise."""
        return (self.prior / self.noise).max().item() if len(self) else 0.0

    @property
    def slack(self) -> float:
        return _SLACK / max(self.signal, 1.0)

    @property
    def submodular(self) -> bool:
        return self.criterion.targets is None

    def with_noise(self, noise: Tensor | float) -> "Pool":
        values = torch.as_tensor(noise, dtype=torch.float64, device=self.points.device)
        return replace(self, noise=values.expand(len(self)))

    def subset(self, indices: Tensor | slice) -> "Pool":
        """Always in float64. Greedy needs no more than subsets and scores of a large pool."""
        points = self.points[indices].double()
        rows = points if self.rows is self.points else self.rows[indices]
        return Pool(self.criterion, points, rows, self.prior[indices], self.noise[indices])

    def index(self, picks: list[int]) -> Tensor:
        return torch.tensor(picks, dtype=torch.long, device=self.points.device)

    def work(self, size: int, candidates: int) -> float:
        """About how many operations scoring `candidates` after `size` points takes."""
        dims, total = self.rows.shape[-1], 0.0
        for history in self.criterion.histories:
            rank = size + len(history.points)
            if uses_feature_form(self.criterion.covariance, self.rows, rank):
                total += 2 * dims**2 * (candidates + 3 * rank) + 1e5 * rank
            else:
                total += rank * (rank + 200 + 20 * dims) * (candidates + rank / 2)
        return total

    def state(self, capacity: int = 0) -> "State":
        """The posterior after `given`, pinned to this pool, with room for `capacity` more."""
        factors = []
        for history in self.criterion.histories:
            room = capacity + len(history.points)
            covariance = self.criterion.covariance
            factor = make_factor(covariance, self.rows, self.prior, capacity=room, slack=self.slack)
            factor.add(*history)
            factors.append(factor)
        return State(self, factors)


@dataclass(frozen=True, eq=False)
class State:
    """One factor for each term of the criterion, kept in step."""

    pool: Pool
    factors: list[Factor]

    def add(self, indices: Index) -> Tensor:
        """Observe candidates, and return the criterion's increments."""
        noise = self.pool.noise[indices]
        return difference([factor.add_from_pool(indices, noise) for factor in self.factors])

    def add_weighted(self, indices: Tensor, weights: Tensor) -> float:
        """Observe candidates `weights` times each, and return the criterion's total."""
        noise = self.pool.noise[indices] / weights
        first, *second = (factor.add_in_bulk(indices, noise) for factor in self.factors)
        return first - sum(second)

    def restricted(self, indices: Tensor) -> "State":
        pool = self.pool.subset(indices)
        return State(pool, [factor.restricted(indices, pool.rows) for factor in self.factors])

    def variance(self, rows: Tensor | None = None) -> Tensor:
        """The variance that counts: with targets, the part of it that they explain."""
        each = [f.pool_variance if rows is None else f.variance(rows) for f in self.factors]
        return each[0] if len(each) == 1 else difference(each).clamp_min_(0)

    def odds(self) -> Tensor:
        """exp(increment) − 1 for every candidate."""
        if self.pool.submodular:
            return self.factors[0].pool_variance / self.pool.noise
        return self.variance() / (self.pool.noise + self.factors[1].pool_variance)

    def rounding(self, pool: Pool | None = None) -> float:
        """`Factor.rounding`, summed over the terms, for the candidates of `pool`."""
        pool = self.pool if pool is None else pool
        signal, noise = pool.signal, pool.noise.min().item()
        return sum(f.rounding(signal, noise) for f in self.factors)
