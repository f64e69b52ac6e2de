"""Greedy selection on a pool, with the bound that its own increments give."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..._numerics.distance import ROUNDOFF
from ..._util.clock import Clock
from ..bounds.certificate import Bounds, Certificate, prior_certificate
from ..pool import Pool
from .chooser import WIDEST_TIE, Chooser, GreedyRun

Run = TypeVar("Run", bound=GreedyRun)

_MOST_PREFIXES = 256


def run_greedy(
    pool: Pool,
    size: int,
    limits: Limits,
    clock: Clock,
    *,
    start: Sequence[int] = (),
    per_cost: bool = False,
    bounded: bool = False,
    enough: Callable[[GreedyRun], bool] | None = None,
) -> GreedyRun:
    """Extend `start` to `size` picks, or until time, the limits or `enough` stop it."""
    run = GreedyRun(list(start))
    if len(pool) == 0 or size == 0:
        return run
    if bounded := bounded and pool.criterion.concave:
        run.bounds = prior_certificate(pool, limits).bounds(size)

    with pool.criterion.quick_mode(), clock.bar("greedy", size) as advance:
        chooser = Chooser(pool.state(min(size, 64) if enough else size), limits, per_cost)
        run.increments += chooser.take(pool.index(run.picks)).tolist()
        stuck = False
        while True:
            if bounded and pool.criterion.submodular:
                growth = chooser.growth()
                if not limits.repeats:
                    growth[run.picks] = -1.0
                tighten(run, growth, chooser.rounding(), limits)
            before = len(run.picks)
            if stuck or before == size or (enough and enough(run)) or clock.expired():
                break
            # A bound costs about as much as a pick, so long runs take one only now and then.
            while not stuck and len(run.picks) < min(size, before + 1 + size // 64):
                stuck = not chooser.step(run, size, clock) or chooser.finished
            if chooser.overshot:
                chooser = Chooser(pool.state(len(run.picks)), limits, per_cost)
                chooser.take(pool.index(run.picks))
            advance(len(run.picks) - before)
        run.rounding = chooser.rounding()
    if bounded and pool.criterion.submodular and not start:
        tighten_at_every_prefix(run, limits)
    return run


def tighten(run: GreedyRun, growth: Tensor, rounding: float, limits: Limits) -> None:
    """By submodularity, no design beats these picks plus its own increments after them.

    `growth` is overwritten. It is −1 for a candidate that can add nothing more.
    """
    assert run.bounds is not None
    if rounding < math.inf:
        slopes = growth.log1p_().add_(rounding).clamp_min_(0)
        certificate = Certificate(run.gain + len(run.picks) * rounding, slopes, limits)
        run.bounds = torch.minimum(run.bounds, certificate.bounds(len(run.bounds)))


def tighten_at_every_prefix(run: GreedyRun, limits: Limits) -> None:
    """Each pick had the largest increment of its time, which bounds them all at no cost."""
    assert run.bounds is not None
    closes_others = limits.spacing or limits.budgeted or limits.labels is not None
    if closes_others or run.rounding == math.inf or not run.picks:
        return
    increments, size = run.bounds.new_tensor(run.increments), len(run.bounds)
    offsets = torch.nn.functional.pad((increments[:-1] + run.rounding).cumsum(0), (1, 0))
    slopes = increments * (1 + 2 * WIDEST_TIE) + 3 * run.rounding
    sizes = torch.arange(1, size + 1, device=slopes.device)
    kept = slice(None, None, math.ceil(len(slopes) / _MOST_PREFIXES))
    for offset, slope in zip(offsets[kept].split(8), slopes[kept].split(8), strict=True):
        least = (offset[:, None] + slope[:, None] * sizes).amin(0)
        run.bounds = torch.minimum(run.bounds, least * (1 + 2 * (size + 4) * ROUNDOFF))


def better_greedy(greedy: Callable[..., Run], limits: Limits) -> Run:
    """Under a budget, the better of gain first and gain per cost first, with the bounds of both."""
    run = greedy(per_cost=False)
    if limits.budgeted and run.bounds is not None:
        thrifty = greedy(per_cost=True)
        assert thrifty.bounds is not None
        run.bounds = thrifty.bounds = torch.minimum(run.bounds, thrifty.bounds)
        return thrifty if thrifty.gain > run.gain else run
    return run


def greedy_with_bounds(
    pool: Pool, size: int, limits: Limits, clock: Clock
) -> tuple[GreedyRun, Bounds]:
    greedy = functools.partial(run_greedy, pool, size, limits, clock, bounded=True)
    run, bounds = better_greedy(greedy, limits), Bounds.unknown(size, pool.prior)
    if run.bounds is not None:
        bounds.offer(prior_certificate(pool, limits).bounds(size), "prior variance")
        bounds.offer(run.bounds, "submodularity")
        bounds.offer(*pool.criterion.ceiling(size))
    return run, bounds


def in_greedy_order(pool: Pool, picks: list[int]) -> list[int]:
    """Lemma 3.6: for plain gain, the increments never rise in this order."""
    if not pool.criterion.incremental:
        return picks
    picks = sorted(picks)
    order = run_greedy(pool.subset(pool.index(picks)), len(picks), Limits(), Clock()).picks
    return [picks[position] for position in order]
