"""Upper bounds for a pool of explicit features, from a few passes over it or none."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._design.bounds.certificate import Certificate
from .._design.bounds.relaxation import _feasible
from .._design.bounds.weighted import Observing
from .._design.criteria.base import Pool
from .._domain.limits import Limits
from .._numerics.distance import ROUNDOFF, SINGLE_ROUNDOFF
from .._numerics.linalg import diagonal, identity, plus_identity, solve_lower
from .._posterior.make_factor import uses_feature_form
from .._util.clock import Clock
from .._util.devices import has_full_float32
from .._util.memory import chunks, joined
from .screening import to_float32
from .searches.findings import Uppers
from .upper import Opening, least_level

_FIRST_RHO = 0.5
_ROUNDS = 4
_POWER = 4.0  # of the slopes by which weights are multiplied; halved when a step overshoots
_TOLERANCE = 0.005
_SUPPORT, _LEAST_SUPPORT = 1.5, 2048  # candidates that carry weight: for each unit, and in all
_FEWEST = 16  # below which a round is not worth its time
_OVERHEAD = 1.5  # of a round, over its products alone
_ESTIMATE_ERROR = 1e-2  # of a slope, beyond which float32 would choose worse weights
_SINGLE_RANGE = 1e24  # the largest signal whose sums float32 surely holds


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


class _Design(NamedTuple):
    """Weights on a few candidates, and the level ρ. Any choice of them gives a bound."""

    support: Tensor
    weights: Tensor
    rho: float


class _Tangent(NamedTuple):
    """The gain at a design, and the plane there, which bounds nothing unless it is `proved`."""

    gain: float
    plane: Certificate
    proved: bool


_Judge = Callable[[_Design], _Tangent | None]


def _tangent_upper(pool: Pool, size: float, clock: Clock) -> int | float:
    """Take the early rounds in float32 where that is accurate, and otherwise all in float64."""
    prove: _Judge = functools.partial(_proved, pool, clock)
    if _may_screen(pool, size, clock):
        estimate: _Judge = functools.partial(_estimated, _single(pool))
        bound, finished = _search(pool, size, clock, [estimate] * (_ROUNDS - 1) + [prove])
        if finished:
            return bound
    return _search(pool, size, clock, [prove] * _ROUNDS)[0]


def _may_screen(pool: Pool, size: float, clock: Clock) -> bool:
    """An estimate bounds nothing, so there must be time to reach the proof."""
    count, dims = pool.rows.shape
    room = min(count, _wanted(size))
    return (
        dims <= room
        and pool.signal < _SINGLE_RANGE
        and has_full_float32(pool.rows.device)
        and clock.affordable(_ROUNDS * _cost(pool, room), pool.rows.device) == 1
    )


def _search(
    pool: Pool, size: float, clock: Clock, judges: list[_Judge]
) -> tuple[int | float, bool]:
    """A proved bound after a few bold steps, from even weights that sum to `size`.

    Each round has its judge. The flag is false if one of them gave up.
    """
    least_rho = least_level(pool)
    opening = Opening(pool.prior.min().item() / pool.noise[0].item(), 0.0)
    weights, rho = torch.full_like(pool.prior, size / len(pool)), max(_FIRST_RHO, least_rho)
    power, best, bound = _POWER, math.inf, math.inf
    for judge in judges:
        if not (room := _room(pool, _wanted(size), clock)):
            return bound, False
        design = _Design(*_thinned(weights, room), rho)
        if (tangent := judge(design)) is None:
            return bound, False
        found = opening.longest(tangent.plane, rho)
        bound = min(bound, found) if tangent.proved else bound
        if found <= best:
            best, chosen = found, design
        else:
            power /= 2

        slopes = tangent.plane.slopes
        if tangent.plane.offset == math.inf:
            break
        rise = (design.weights @ slopes[design.support]).item()
        aim, level = _next_aim(opening, size, rho, tangent.gain, rise)
        reachable = min(aim, opening.goal(rho).ideal(tangent.gain))
        if min(best, len(pool)) < reachable * (1 + _TOLERANCE):
            break
        size, rho = min(aim, len(pool)), max(level, least_rho)
        wanted = weights * (slopes / slopes.max()) ** power
        weights = _feasible(wanted.clamp_min(1e-200), size, Limits())
    if best < bound and (tangent := _proved(pool, clock, chosen)):
        bound = min(bound, opening.longest(tangent.plane, chosen.rho))
    return bound, True


def _proved(pool: Pool, clock: Clock, design: _Design) -> _Tangent | None:
    """In float64 and with its allowance for rounding, or None if time runs out."""
    pool = pool.with_noise(design.rho * pool.noise[0].item())
    at, parts = Observing(pool.subset(design.support), design.weights), []
    for part in chunks(len(pool), pool.rows.shape[1], least=1024, device=pool.rows.device):
        if clock.expired():
            return None
        parts.append(at.sensitivity_bound(pool.subset(part)))
    return _Tangent(at.value, at.certificate(torch.cat(parts), pool.noise, Limits()), proved=True)


def _single(pool: Pool) -> Tensor:
    """The rows in float32 and in units of ε/2S, without a whole copy in float64."""
    rows, unit = torch.empty_like(pool.rows, dtype=torch.float32), pool.noise[0].sqrt()
    for part in chunks(len(pool), 2 * rows.shape[1], device=rows.device):
        rows[part] = to_float32(pool.rows[part] / unit)
    return rows


def _estimated(rows: Tensor, design: _Design) -> _Tangent | None:
    """The same in float32 and with no allowance, or None where rows are too nearly dependent."""
    with torch.autocast(rows.device.type, enabled=False):
        scales = (design.weights / design.rho).sqrt().float()
        seen = rows.index_select(0, design.support).mul_(scales[:, None])
        gram = plus_identity(seen.T @ seen)
        lower, failed = torch.linalg.cholesky_ex(gram)
        root = solve_lower(lower, identity(len(gram), gram))
        # Rounding each entry of the Gram matrix moves a slope by about this share, or less.
        error = SINGLE_ROUNDOFF * (root.square().sum(0) @ diagonal(gram))
        if failed or not error < _ESTIMATE_ERROR:
            return None
        parts = chunks(len(rows), len(root), least=1024, device=rows.device)
        norms = joined((vector_norm(rows[part] @ root.T, dim=1) for part in parts), len(rows))
    slopes, gain = norms.double().square() / design.rho, 2 * diagonal(lower).double().log().sum()
    offset = gain - design.weights @ slopes[design.support]
    return _Tangent(gain.item(), Certificate(offset.item(), slopes, Limits()), proved=False)


def _wanted(size: float) -> int:
    return max(_LEAST_SUPPORT, int(_SUPPORT * size))


def _cost(pool: Pool, room: int) -> float:
    """The operations of a round in float64, in which `room` candidates carry weight."""
    count, dims = pool.rows.shape
    side = dims if uses_feature_form(pool.criterion.covariance, pool.rows, room) else room
    return _OVERHEAD * side * (count + 2 * room) * (2 * dims + side)


def _room(pool: Pool, wanted: int, clock: Clock) -> int:
    """How many candidates may carry weight, so that a round ends within the time limit."""
    room = min(wanted, len(pool))
    while room >= min(_FEWEST, len(pool)):
        if clock.affordable(_cost(pool, room), pool.rows.device) == 1:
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
