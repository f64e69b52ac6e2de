"""One level ρ of a walk by blocks: its covariance Σ, and what that says of each candidate.

Nothing here is trusted, since the walk rechecks every step in float64.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..._design.criteria.base import Pool
from ..._numerics.distance import SINGLE_ROUNDOFF
from ..._numerics.linalg import identity, plus_identity, ridge_root, solve_lower
from ..._posterior.square_root import absorb
from ..._util.devices import has_full_float32
from ..screening import to_float32
from .shortlist import RESOLVED, choose, cost, least, limits_at, reach

MARGIN = 1e-6  # leaves the proof its allowance for rounding
_MILD = 1e4  # the largest ‖y‖² at which Σ itself keeps enough digits, even in float32
_LEAST_SHORTLIST, _MOST_SHORTLIST = 128, 256
_MOST_BLOCK = 32


class Taken:
    """The sequence so far, as places in `rows`."""

    def __init__(self, rows: Tensor, unit: float) -> None:
        self.rows, self._unit = rows, unit
        self.picks: list[int] = []
        self._gram, self._summed = rows.new_zeros(rows.shape[1], rows.shape[1]), 0

    def scaled(self, places: np.ndarray, rho: float) -> Tensor:
        return _gather(self.rows, places).mul_(1 / math.sqrt(rho * self._unit))

    def gram(self, rho: float) -> Tensor:
        """Σ yᵢyᵢᵀ. Every level needs it, so each step is summed only once."""
        new = self.scaled(np.array(self.picks[self._summed :], np.int64), 1.0)
        self._summed = len(self.picks)
        return self._gram.addmm_(new.T, new) / rho


class _Matrix:
    """Σ as it is, which needs half the products that its root does."""

    def __init__(self, taken: Taken, rho: float, single: bool) -> None:
        matrix = identity(taken.rows.shape[1], taken.rows)
        if taken.picks:
            matrix = torch.cholesky_inverse(torch.linalg.cholesky(plus_identity(taken.gram(rho))))
        self._matrix = to_float32(matrix) if single else matrix

    def weigh(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """YΣ, and A and B with A·Bᵀ = YΣYᵀ."""
        weights = rows @ self._matrix
        return weights, weights, rows

    def add(self, rows: Tensor, weights: Tensor, order: np.ndarray, corner: Tensor) -> Tensor:
        """Take some of the rows. Σ falls by UᵀU, and row t of U is along Σy at step t."""
        shrunk = solve_lower(corner, _gather(weights, order))
        self._matrix.addmm_(shrunk.T, shrunk, alpha=-1)
        return shrunk


class _Root:
    """The same from a square root of Σ, which stays accurate where ε is tiny."""

    def __init__(self, taken: Taken, rho: float) -> None:
        self._root = identity(taken.rows.shape[1], taken.rows)
        if taken.picks:
            seen = taken.scaled(np.array(taken.picks, np.int64), rho)
            self._root = solve_lower(ridge_root(seen).T, self._root).T

    def weigh(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        whitened = rows @ self._root
        return whitened @ self._root.T, whitened, whitened

    def add(self, rows: Tensor, weights: Tensor, order: np.ndarray, corner: Tensor) -> Tensor:
        self._root, steps = absorb(self._root, _gather(rows, order))
        return torch.cat([step.directions.T for step in steps])


class Level:
    """Σ, and the forms yᵀΣy and ‖Σy‖² for a batch of candidates."""

    def __init__(self, pool: Pool, taken: Taken, rho: float) -> None:
        self._taken, self._rho, self._limits = taken, rho, limits_at(rho)
        self._priors = (pool.prior / pool.noise).cpu().numpy() / rho
        largest = self._priors.max()
        # The levels above 1 are for steps that barely pass, which float32 cannot tell.
        self._single = largest <= _MILD and rho <= 1 and has_full_float32(pool.rows.device)
        self._margin = SINGLE_ROUNDOFF * (largest + 256) if self._single else MARGIN
        self._sigma = _Matrix(taken, rho, self._single) if largest <= _MILD else _Root(taken, rho)
        self._dims = taken.rows.shape[1]
        # A block that is long beside the dimension leaves its shortlist stale.
        self._block = min(max(2 * math.isqrt(self._dims), self._dims // 4), _MOST_BLOCK)
        self._listed = min(_LEAST_SHORTLIST + self._dims // 4, _MOST_SHORTLIST)

    def watch(self, members: np.ndarray) -> None:
        """Compute both forms afresh, for these candidates."""
        rows = self._taken.scaled(members, self._rho)
        self._members, self._rows = members, to_float32(rows) if self._single else rows
        if self._taken.picks:
            weights, left, right = self._sigma.weigh(self._rows)
            forms = torch.stack([(left * right).sum(1), weights.square_().sum(1)])
            self._forms = forms.cpu().double().numpy()
        else:
            self._forms = np.tile(self._priors[members], (2, 1))
        self._largest = self._forms[0].max()

    def _alive(self) -> np.ndarray:
        # This bounds (w/ε)² from above, and a dependent point stays dependent.
        alive: np.ndarray = self._forms[0] > 1 / (1 + self._rho)
        return alive

    def undecided(self) -> np.ndarray:
        members: np.ndarray = self._members[self._alive()]
        return members

    def shortlist(self, blur: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places in the batch of the best candidates that have a witness, and their costs."""
        with np.errstate(all="ignore"):
            shown = reach(self._forms, self._limits)
            passing = (self._alive() & (shown > 1 + 2 * self._margin)).nonzero()[0]
            costs = cost(self._forms.take(passing, 1), blur[self._members[passing]], self._dims)
            best = least(shown[passing] * costs, self._listed)
        return passing[best], costs[best]

    def imbalance(self, shortlist: np.ndarray) -> float:
        """Σ g(xᵢ)² over ‖g‖² for a typical witness g. Above 1, a lower level does better."""
        variances, norms = self._forms.take(shortlist, 1)
        with np.errstate(all="ignore"):
            ratios = np.sort(variances / norms)
        return self._rho * (float(ratios[(len(ratios) - 1) // 2]) - 1)

    def take(self, shortlist: np.ndarray, costs: np.ndarray) -> Tensor:
        """Add a block of the shortlist to the sequence. Returns its witnesses, in float64."""
        rows = _gather(self._rows, shortlist)
        weights, left, right = self._sigma.weigh(rows)
        tables = left @ right.T, weights @ weights.T
        block = choose(*tables, costs, rho=self._rho, margin=self._margin, most=self._block)
        if len(block.order) == 0:  # all refused on a closer look
            self._forms[0, shortlist] = 0
            return self._taken.rows[:0]
        places = shortlist[block.order]
        self._forms[0, places] = 0
        self._taken.picks += self._members[places].tolist()
        shrunk = self._sigma.add(rows, weights, *block)
        self._update(shrunk)
        return shrunk.double()

    def _update(self, shrunk: Tensor) -> None:
        """Bring the forms up to date, after Σ has fallen by UᵀU."""
        alive = self._alive().nonzero()[0]
        if self._largest * RESOLVED > 1 and len(alive):
            self.watch(self._members[alive])
            return
        if len(alive) < 0.8 * len(self._members):
            self._members, self._rows = self._members[alive], _gather(self._rows, alive)
            self._forms = self._forms.take(alive, 1)
        # U times the sum of Σ before and after.
        both = torch.addmm(self._sigma.weigh(shrunk)[0], shrunk @ shrunk.T, shrunk, beta=2)
        values = (torch.cat([shrunk, both]) @ self._rows.T).view(2, len(shrunk), -1)
        self._forms -= (values * values[0]).sum(1).cpu().numpy()


def _gather(rows: Tensor, places: np.ndarray) -> Tensor:
    return rows.index_select(0, torch.from_numpy(places).to(rows.device))
