"""Upper bounds on the length of an eluder sequence, from certificates on the gain.

At noise ρ·(ε/2S)², an independent point adds more than log(1 + 1/(1 + ρ)) to the gain. So a
sequence cannot be as long as a size at which the best gain falls short of that rate.
"""

import math
from typing import NamedTuple

import torch

from .._design.bounds.relaxation import Crossing
from .._design.pool import Pool
from .._design.space import Space
from .._domain.envelope import envelope_of
from .._domain.limits import Limits
from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import diagonal
from .._util.memory import chunks
from .searches.findings import Search

_FIRST_RHO = 0.15
_STEP = 2.0
_MOST_TRIES = 6
_MOST_PAIRED = 3000  # candidates among which every pair is compared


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


def length_below(size: float, opening_steps: int = 1) -> int | float:
    """The longest sequence left when `size` is ruled out."""
    # The test needs a step after the opening, which can meet its own bound with equality.
    return max(opening_steps, math.ceil(size) - 1) if size < math.inf else math.inf


def certified_uppers(
    space: Space, pool: Pool, picks: list[int], search: Search, condition: float = 1.0
) -> dict[str, int | float]:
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
    relaxation = space.relaxation(pool, Limits(), picks, search.generator)
    opening = Opening(least / unit, least_pair_determinant(pool) if space.box is None else 0.0)
    paired: list[int | float] = []

    def crossing(rho: float) -> float:
        goal = opening.goal(rho, condition)
        relaxation.pool = relaxation.pool.with_noise(rho * unit)
        certificate = relaxation.solve(goal, search.clock, tolerance=2e-3, effort=6e10)
        after_pair = certificate.crossing(opening.pair_gain(rho) - 2 * goal.rate, goal.rate)
        paired.append(length_below(after_pair, 2))
        return goal.score(certificate)

    # Where ε is tiny, start from a noise that float64 can resolve.
    rho = max(_FIRST_RHO, 1e-10 * relaxation.pool.prior.max().item() / unit)
    best, step, turned = crossing(rho), 1 / _STEP, False
    for _ in range(_MOST_TRIES - 1):
        if length_below(best) <= len(picks) or search.clock.expired():
            break
        found = crossing(rho * step)
        if found < best:
            best, rho, turned = found, rho * step, True
        elif turned:
            break
        else:
            step, turned = _STEP, True
    return {"relaxation": min(length_below(best), *paired)}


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
