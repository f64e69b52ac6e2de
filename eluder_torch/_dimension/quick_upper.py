"""Upper bounds for a pool of explicit features, from a few passes over it or none."""

import math

import torch
from torch import Tensor

from .._design.bounds.relaxation import _feasible
from .._design.bounds.weighted import Observing
from .._design.criteria.base import Pool
from .._domain.limits import Limits
from .._numerics.distance import ROUNDOFF
from .._posterior.make_factor import uses_feature_form
from .._util.clock import Clock
from .._util.memory import chunks
from .searches.findings import Uppers
from .upper import Opening, least_level

_FIRST_RHO = 0.5
_ROUNDS = 4
_POWER = 4.0  # of the slopes by which weights are multiplied; halved when a step overshoots
_TOLERANCE = 0.01
_SUPPORT, _LEAST_SUPPORT = 1.5, 2048  # candidates that carry weight: for each unit, and in all
_FEWEST = 16  # below which a round is not worth its time
_OVERHEAD = 1.5  # of a round, over its products alone


def quick_uppers(pool: Pool, known: int, clock: Clock) -> Uppers:
    """Bounds by name, where a sequence of length `known` has been found."""
    counted = _counted_upper(pool)
    if known == counted:
        return {"feature count": counted}
    # The bound is about twice as long as a walk that ran to its end.
    size = min(counted, (4 if clock.timed_out else 2) * max(known, 1))
    return {"relaxation": _tangent_upper(pool, size, clock), "feature count": counted}


def _counted_upper(pool: Pool) -> int:
    """From the rows' norms alone: d eigenvalues of a given sum gain most when they are equal."""
    priors, dims = (pool.prior / pool.noise).sort(descending=True).values, pool.rows.shape[1]
    error = pool.criterion.covariance.entry_error(dims) + (len(pool) + 16) * ROUNDOFF
    means, steps = priors.cumsum(0) / dims, torch.arange(len(pool)).to(priors)
    opening, possible = Opening(priors[-1].item(), 0.0), steps >= 0
    for rho in (2.0**power for power in range(-6, 4)):
        goal = opening.goal(rho)
        gains = (means / rho).log1p() * (dims * (1 + 2 * error))
        possible &= gains >= goal.intercept + goal.rate * (steps + 1)
    return max(1, int(possible.cumprod(0).sum()))


def _tangent_upper(pool: Pool, size: float, clock: Clock) -> int | float:
    """The relaxation's tangent after a few bold steps, from even weights that sum to `size`."""
    unit, least_rho = pool.noise[0].item(), least_level(pool)
    opening, rho = Opening(pool.prior.min().item() / unit, 0.0), max(_FIRST_RHO, least_rho)
    weights, power, best = torch.full_like(pool.prior, size / len(pool)), _POWER, math.inf
    for _ in range(_ROUNDS):
        if not (room := _room(pool, max(_LEAST_SUPPORT, int(_SUPPORT * size)), clock)):
            break
        pool = pool.with_noise(rho * unit)
        support, carried = _thinned(weights, room)
        at, parts = Observing(pool.subset(support), carried), []
        for part in chunks(len(pool), pool.rows.shape[1], least=1024, device=support.device):
            if clock.expired():
                return best
            parts.append(at.sensitivity_bound(pool.subset(part)))
        sensitivity = torch.cat(parts)
        found = opening.longest(at.certificate(sensitivity, pool.noise, Limits()), rho)
        power, best = power if found <= best else power / 2, min(best, found)

        slope = (carried @ at.sensitivity).item() / (rho * unit)
        aim, level = _next_aim(opening, size, rho, at.value, slope)
        reachable = min(aim, opening.goal(rho).ideal(at.value))
        if min(best, len(pool)) < reachable * (1 + _TOLERANCE) or not sensitivity.isfinite().all():
            break
        size, rho = min(aim, len(pool)), max(level, least_rho)
        wanted = weights * (sensitivity / sensitivity.max()) ** power
        weights = _feasible(wanted.clamp_min(1e-200), size, Limits())
    return best


def _room(pool: Pool, wanted: int, clock: Clock) -> int:
    """How many candidates may carry weight, so that a round ends within the time limit."""
    (count, dims), room = pool.rows.shape, min(wanted, len(pool))
    while room >= min(_FEWEST, len(pool)):
        side = dims if uses_feature_form(pool.criterion.covariance, pool.rows, room) else room
        cost = _OVERHEAD * side * (count + 2 * room) * (2 * dims + side)
        if clock.affordable(cost, pool.rows.device) == 1:
            return room
        room, clock.timed_out = int(0.7 * room), True
    return 0


def _next_aim(
    opening: Opening, size: float, rho: float, gain: float, slope: float
) -> tuple[float, float]:
    """The total weight and the level to try next, from the gain and its slope in log(size/ρ)."""
    # At the best level, gain and goal fall alike: slope/size = ρ/((1 + ρ)(2 + ρ)).
    level = rho * min(2, max(0.5, (slope / size * (1 + rho) * (2 + rho) / rho) ** 2))
    aim = size
    for _ in range(3):
        aim = opening.goal(level).size(gain * (aim / size * rho / level) ** (slope / gain))
    return aim, level


def _thinned(weights: Tensor, room: int) -> tuple[Tensor, Tensor]:
    """At most `room` candidates, sampled evenly by weight, and weights that stand for them all."""
    if len(weights) <= room:
        return torch.arange(len(weights), device=weights.device), weights
    chances = _feasible(weights, room, Limits())
    marks = torch.nn.functional.pad(chances.cumsum(0), (1, 0)).add_(0.5).floor_()
    support = marks.diff().nonzero()[:, 0]
    return support, (weights / chances)[support]
