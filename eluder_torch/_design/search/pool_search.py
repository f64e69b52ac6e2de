"""Designs on a pool: greedy alone, or greedy followed by everything that can improve on it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..._domain.tracker import Tracker
from ..._util.clock import Clock
from ..._util.errors import Message
from ..bounds.certificate import Bounds
from ..bounds.relaxation import Relaxation
from ..problem import PoolProblem
from ..report import continuous_design, make_design
from ..result import Design
from .enumeration import enumerate_designs, enumeration_work
from .exchange import Draft, Exchange
from .greedy import greedy_with_bounds, in_greedy_order, run_greedy

_EXCHANGE_EFFORT = 6e10  # operations: a few seconds
_CLOSE_ENOUGH = 1.0001  # a bound within this factor of the design needs no dearer certificate
GREEDY_FELL_SHORT = "greedy search placed only", "Lower either, or try maximize_gain."


def greedy_on_pool(problem: PoolProblem, clock: Clock) -> Design:
    run, bounds = greedy_with_bounds(problem.pool, problem.size, problem.limits, clock)
    if not clock.timed_out:
        require_full(problem.size, problem.limits, run.picks, *GREEDY_FELL_SHORT)
    return _design(problem, run.picks, bounds, clock, run.rounding)


def maximize_on_pool(
    problem: PoolProblem,
    start: Tensor | None,
    restarts: int | None,
    certify: bool,
    generator: torch.Generator,
    clock: Clock,
    *,
    whole: bool = True,
) -> Design:
    """If not `whole`, the pool is a part of the user's, which may have designs that it lacks."""
    pool, size, limits = problem.pool, problem.size, problem.limits
    with clock.share(math.inf):  # there is no design to return before greedy ends
        run, bounds = greedy_with_bounds(pool, size, limits, clock)
    best, tangent = Draft.of(pool, run), None
    exchange = Exchange(pool, size, limits, clock, _EXCHANGE_EFFORT)
    if start is not None:
        own = run_greedy(pool, size, limits, Clock(), start=_check_start(problem, start))
        best = exchange.best_of(best, exchange.improve(Draft.of(pool, own)))

    enumerated = None
    if size and enumeration_work(len(pool), size, limits) <= 1:
        enumerated = enumerate_designs(pool, size, limits, clock)
    if enumerated is not None:
        if enumerated.picks is None:
            part = (
                "" if whole else f" among the {len(pool):,} that `memory_limit` left room to search"
            )
            room = "" if whole else ", or raise `memory_limit`"
            within = "" if limits.labels is None else " within the quotas"
            raise ValueError(
                Message(
                    f"No {size} candidates are `min_spacing={limits.spacing:g}` apart{within}"
                    f"{part}. Lower size or `min_spacing`{room}."
                )
            )
        best, ceiling = Draft(enumerated.picks, enumerated.gain), bounds.values.clone()
        # Under a spacing rule a smaller design need not extend to a full one.
        ceiling[-1 if limits.spacing else 0 :] = enumerated.gain + enumerated.error
        bounds.offer(ceiling, "enumeration")
    elif size:
        with clock.share(0.4):
            best = exchange.improve(best)
    if size and certify and pool.criterion.concave:
        relaxation = Relaxation(pool, limits, best.picks, generator)
        with clock.share(0.6):
            relaxation.offer_to(bounds, clock, proved=enumerated is not None)
            if bounds.final > best.gain * _CLOSE_ENOUGH and best.picks:
                others = pool.criterion.further_certificates(pool, limits, best.picks, clock)
                for certificate, source in others:
                    bounds.offer(certificate.bounds(size), source)
        tangent = relaxation.tangent
    if size and enumerated is None:
        best = exchange.restart(best, restarts, bounds.final, generator)
    require_full(size, limits, best.picks, "the search placed at most", "Lower either.")
    design = _design(problem, in_greedy_order(pool, best.picks), bounds, clock, None)
    return replace(design, continuous=continuous_design(tangent, problem.allowed, problem.dtype))


def _check_start(problem: PoolProblem, start: Tensor) -> list[int]:
    pool, limits = problem.pool, problem.limits
    start = start.to(problem.allowed.device)
    barred = start[~torch.isin(start, problem.allowed)]
    if len(barred):
        raise ValueError(f"start holds candidate {int(barred[0])}, which is not allowed. Drop it.")
    picks = torch.searchsorted(problem.allowed, start)
    too_many = len(picks) > problem.size and f"has more than size={problem.size} entries"
    if fault := too_many or Tracker(limits, pool.points).fault(picks):
        raise ValueError(
            Message(f"start {fault}: {start.tolist()}. Pass a design within the limits.")
        )
    return picks.tolist()


def require_full(size: int, limits: Limits, picks: list[int], outcome: str, remedy: str) -> None:
    if len(picks) < size and not limits.budgeted:
        quotas = "" if limits.labels is None else " and the quotas"
        raise ValueError(
            Message(
                f"size is {size}, but with `min_spacing={limits.spacing:g}`{quotas} {outcome} "
                f"{len(picks)} points. {remedy}"
            )
        )


def _design(
    problem: PoolProblem, picks: list[int], bounds: Bounds, clock: Clock, rounding: float | None
) -> Design:
    index, limits = problem.pool.index(picks), problem.limits
    chosen, indices = problem.pool.subset(index), problem.allowed[index]
    cost = None if limits.costs is None else limits.cost(index)
    return make_design(chosen, indices, bounds, problem.dtype, clock, rounding=rounding, cost=cost)
