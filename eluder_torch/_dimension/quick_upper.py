"""Upper bounds for a pool of explicit features, from a few passes over it or none."""

import math

import torch
from torch import Tensor

from .._design.bounds.relaxation import Tangent, _feasible
from .._design.pool import Pool
from .._domain.limits import Limits
from .._numerics.distance import ROUNDOFF
from .._util.clock import Clock
from .._util.memory import chunks
from .upper import Opening, length_below

_RHO = 0.4
_ROUNDS = 5
_POWER = 4
_SUPPORT = 4  # candidates that carry weight, for each step of the bound


def counted_upper(pool: Pool) -> int | float:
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


def tangent_upper(pool: Pool, size: float, clock: Clock) -> int | float:
    """The relaxation's tangent after a few bold steps, from even weights that sum to `size`."""
    unit = pool.noise[0].item()
    rho = max(_RHO, 1e-10 * pool.signal)  # a noise that float64 can resolve
    goal = Opening(pool.prior.min().item() / unit, 0.0).goal(rho)
    pool, best = pool.with_noise(rho * unit), math.inf
    room = max(2048, int(_SUPPORT * size))
    weights = torch.full_like(pool.prior, min(1.0, size / len(pool)))
    for _ in range(_ROUNDS):
        if clock.expired():
            break
        support, carried = _thinned(weights, room)
        state = (pool if len(support) == len(pool) else pool.subset(support)).state(len(support))
        gain = state.add_weighted(torch.arange(len(support), device=support.device), carried)
        tangent = Tangent(state, support, carried, gain, state.sensitivity() / state.pool.noise)
        if goal.ideal(gain) > len(pool) and carried.min() == 1:
            break
        sensitivity = torch.zeros_like(weights).index_copy_(0, support, state.sensitivity())
        rest = torch.ones_like(weights).index_fill_(0, support, 0).nonzero()[:, 0]
        for part in chunks(len(rest), pool.rows.shape[1], least=1024, device=rest.device):
            if clock.expired():
                return length_below(best)
            sensitivity[rest[part]] = state.sensitivity(pool.rows[rest[part]])
        best = min(best, goal.score(tangent.certificate(sensitivity, pool, Limits())))
        wanted = weights * (sensitivity / sensitivity.max()) ** _POWER
        weights = _feasible(wanted.clamp_min(1e-200), goal.size(gain), Limits())
    return length_below(best)


def _thinned(weights: Tensor, room: int) -> tuple[Tensor, Tensor]:
    """At most `room` candidates, sampled evenly by weight, and weights that stand for them all."""
    if len(weights) <= room:
        return torch.arange(len(weights), device=weights.device), weights
    chances = _feasible(weights, room, Limits())
    marks = torch.nn.functional.pad(chances.cumsum(0), (1, 0)).add_(0.5).floor_()
    support = marks.diff().nonzero()[:, 0]
    return support, (weights / chances)[support]
