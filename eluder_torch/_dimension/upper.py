"""Upper bounds on the length of an eluder sequence, from certificates on the gain.

At noise ρ·(ε/2S)², an independent point adds more than log(1 + 1/(1 + ρ)) to the gain. So a
sequence cannot be as long as a size at which the best gain falls short of that rate.
"""

import copy
import math
from typing import NamedTuple

import torch

from .._design.bounds.certificate import Certificate
from .._design.bounds.relaxation import Crossing, Relaxation
from .._design.criteria.base import Pool
from .._design.problem import Problem
from .._domain.envelope import envelope_of
from .._domain.limits import Limits
from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import diagonal
from .._util.memory import chunks
from .searches.findings import Search, Uppers

_FIRST_RHO = 0.15
_MOST_PAIRED = 3000  # candidates among which every pair is compared


class _Plan(NamedTuple):
    """How many levels ρ to try, how far apart, and how well to solve each."""

    tries: int
    step: float
    tolerance: float
    operations: float


_PLANS = {
    "quick": _Plan(5, 3.0, 2e-2, 4e9),
    "default": _Plan(6, 2.0, 2e-3, 6e10),
    "thorough": _Plan(16, math.sqrt(2), 5e-4, 2e11),
}


class _Solved(NamedTuple):
    """The relaxation as it stood at one level ρ."""

    crossing: float
    rho: float
    certificate: Certificate
    relaxation: Relaxation


class Opening(NamedTuple):
    """The least k(x, x), and the least determinant of a pair, in units of (ε/2S)²."""

    prior: float
    determinant: float

    def first_gain(self, rho: float) -> float:
        return math.log1p(self.prior / rho) * (1 - 1e-12)

    def pair_gain(self, rho: float) -> float:
        """No two different candidates have less gain."""
        return math.log1p(2 * self.prior / rho + self.determinant / rho / rho) * (1 - 1e-12)

    def goal(self, rho: float, condition: float = 1.0) -> Crossing:
        """The gain that a sequence must exceed, if each width exceeds ε/`condition`."""
        rate = math.log1p(1 / ((1 + rho) * condition**2)) * (1 - 1e-12)
        return Crossing(max(rate, self.first_gain(rho)) - rate, rate)

    def longest(self, certificate: Certificate, rho: float, condition: float = 1.0) -> int | float:
        """The longest sequence that passes the tests after one opening step and after two."""
        goal = self.goal(rho, condition)
        after_pair = certificate.crossing(self.pair_gain(rho) - 2 * goal.rate, goal.rate)
        return min(_length_below(goal.score(certificate), 1), _length_below(after_pair, 2))


def _length_below(size: float, opening_steps: int) -> int | float:
    # The test needs a step after the opening, which can meet its own bound with equality.
    return max(opening_steps, math.ceil(size) - 1) if size < math.inf else math.inf


def least_level(pool: Pool) -> float:
    """The least ρ at which float64 resolves the noise, which matters where ε is tiny."""
    return 1e-10 * pool.signal


def certified_uppers(
    space: Problem, pool: Pool, picks: list[int], search: Search, condition: float = 1.0
) -> Uppers:
    """Bounds by name, for sequences in which each width exceeds ε/`condition`.

    `pool` is the usable part of the space's pool, and `picks` a known sequence in it. The search
    over ρ for the least bound stops on meeting its length.
    """
    unit = space.pool.noise[0].item()
    needed = unit / condition**2  # only points with a larger k(x, x) can come first
    if space.box is None:
        least = pool.prior.min().item()
    elif (envelope := envelope_of(space.criterion.covariance, space.box)) is None:
        return {}
    elif envelope.most < needed * (1 - 1e-12):
        return {"prior variance": 0}
    else:
        least, pool = max(envelope.least, needed), pool if len(pool) else space.pool
    plan, quick, clock = _PLANS[search.effort], search.effort == "quick", search.clock
    relaxation = space.relaxation(pool, Limits(), picks, search.generator)
    opening = Opening(least / unit, least_pair_determinant(pool) if space.box is None else 0.0)
    lengths: list[int | float] = []

    def solve(rho: float) -> _Solved:
        goal = opening.goal(rho, condition)
        relaxation.pool = relaxation.pool.with_noise(rho * unit)
        certificate = relaxation.solve(
            goal, clock, tolerance=plan.tolerance, effort=plan.operations
        )
        lengths.append(opening.longest(certificate, rho, condition))
        return _Solved(goal.score(certificate), rho, certificate, copy.copy(relaxation))

    best, step, turned = solve(max(_FIRST_RHO, least_level(pool))), 1 / plan.step, False
    for _ in range(plan.tries - 1):
        if _length_below(best.crossing, 1) <= len(picks) or clock.expired():
            break
        found = solve(best.rho * step)
        # Nearly independent points can have no bound at all until the level is high enough.
        if found.crossing < best.crossing or (turned and best.crossing == math.inf):
            best, turned = found, True
        elif turned:
            break
        else:
            step, turned = plan.step, True
    if quick or min(lengths) <= len(picks):
        return {"relaxation": min(lengths)}
    goal = opening.goal(best.rho, condition)
    sharper = best.relaxation.sharpen(best.certificate, goal, clock, effort=plan.operations)
    return {"relaxation": min(lengths), "rank-aware": opening.longest(sharper, best.rho, condition)}


def least_pair_determinant(pool: Pool) -> float:
    """At most k(x, x)·k(y, y) − k(x, y)² for any two candidates, in units of the noise squared."""
    if not (1 < len(pool) <= _MOST_PAIRED and pool.signal < 1e100):
        return 0.0
    covariance, unit, least = pool.criterion.covariance, pool.noise[0], []
    prior = pool.prior / unit
    for part in chunks(len(pool), 4 * len(pool), device=prior.device):
        later = slice(part.start, None)
        squares = (covariance.matrix(pool.rows[part], pool.rows[later]) / unit).square_()
        error = 5 * covariance.entry_error(pool.rows.shape[-1]) + 16 * ROUNDOFF
        determinants = prior[part, None] * prior[later] * (1 - error) - squares
        diagonal(determinants).fill_(math.inf)
        least.append(determinants.min())
    return max(0.0, torch.stack(least).min().item())
