"""The critical information gain: the first k at which γ_k falls to c·k."""

import itertools
import math

import torch

from .._covariance.recognise import Kernel
from .._covariance.resolution import require_resolved
from .._domain.box import Box
from .._domain.limits import REPEATS
from .._util.checks import TensorLike, as_number
from .._util.clock import Clock
from .._util.errors import PrecisionWarning, warn
from .._util.modes import detached
from .._util.seeds import make_generator
from .arguments import gain_problem
from .bounds.relaxation import Crossing, Relaxation, Tangent
from .criteria.base import Pool
from .problem import Problem
from .result import Bracket
from .search.chooser import GreedyRun
from .search.enumeration import enumerate_designs, enumeration_work
from .search.exchange import Draft, Exchange
from .search.greedy import run_greedy

_MOST_GREEDY_PICKS = 2048
_MOST_GREEDY_CANDIDATES = 32768


@detached
def critical_gain(
    domain: TensorLike | Box,
    *,
    kernel: Kernel | None = None,
    noise: TensorLike,
    c: float,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Bracket:
    """Bracket min{k ≥ 1 : γ_k ≤ c·k}, where γ_k is the best gain of k points, repeats allowed.

    The lower end comes from designs with more gain than c·k, and the upper from a certificate.
    On small pools enumeration closes the gap.

    Args:
        domain: Candidates (N, d), or a `Box`.
        kernel: A GPyTorch kernel with one output. None is the inner product of the rows.
        noise: The noise variance: a number, or one value a candidate.
        c: The gain a point, in nats, below which growth no longer counts as linear.
        seed: Seeds this call's own generator.
        time_limit: Seconds after which a looser bracket is returned.
        progress: Whether to show a progress bar. By default, on a terminal.

    Returns:
        A `Bracket` on the critical gain. Both ends are proved.

    Examples:
        >>> et.critical_gain([[1.0]], noise=1, c=0.5)  # log(1 + k) ≤ k/2 from k = 3 on
        Bracket(exactly 3)
    """
    clock, generator, rate = Clock(time_limit, progress), make_generator(seed), as_number(c, "c")
    problem = gain_problem(domain, kernel, noise, generator)
    require_resolved(problem.criterion.covariance, domain, "domain")
    pool = problem.pool
    if len(pool) == 0:
        return Bracket(1, 1, False)
    if rate < 1e-9 * min(1.0, pool.signal):
        raise ValueError(f"c is {rate:g}, so the answer would be in the billions. Raise c.")

    with clock.share(0.3):
        run = _greedy_until_sublinear(pool, rate, generator, clock)
    lower = _proved_lower(run, rate)
    relaxation = problem.relaxation(pool, REPEATS, run.picks, generator)
    with clock.share(0.7):
        # On a small pool it is cheap to converge until single picks can be told apart.
        upper = critical_upper(relaxation, rate, clock, 1e-7 if len(pool) <= 64 else 1e-3, lower)
    if relaxation.tangent is not None:
        lower = _raise_by_rounding(relaxation.tangent, rate, lower, upper, clock)
    lower, upper = _close_by_enumeration(problem, rate, lower, upper, clock)
    lower = _raise_by_exchange(pool, run, rate, lower, upper, clock)
    if lower < upper and run.rounding > 0.01 * rate:
        warn(
            f"noise={pool.noise.min().item():g} is too small for float64 to resolve beside the "
            "kernel's variance. The bracket holds, but it is loose. Raise noise.",
            PrecisionWarning,
        )
    return Bracket(lower, upper, clock.timed_out)


def critical_upper(
    relaxation: Relaxation,
    rate: float,
    clock: Clock,
    tolerance: float = 1e-3,
    sharpen_above: float = math.inf,
) -> int | float:
    """An upper bound on the critical gain, from a relaxation that allows repeats."""
    goal = Crossing(0.0, rate)
    certificate = relaxation.solve(goal, clock, tolerance=tolerance)
    if sharpen_above < goal.score(certificate) < math.inf:
        certificate = relaxation.sharpen(certificate, goal, clock)
    crossing = goal.score(certificate)
    return max(1, math.ceil(crossing)) if crossing < math.inf else math.inf


def _greedy_until_sublinear(
    pool: Pool, rate: float, generator: torch.Generator, clock: Clock
) -> GreedyRun:
    kept = torch.randperm(len(pool), generator=generator)[:_MOST_GREEDY_CANDIDATES].sort().values
    run = run_greedy(
        pool.subset(kept),
        _MOST_GREEDY_PICKS,
        REPEATS,
        clock,
        enough=lambda run: bool(run.picks) and run.gain <= rate * len(run.picks),
    )
    run.picks = kept[run.picks].tolist()
    # The overshoot would only mislead the relaxation's first guess.
    count = max(1, sum(g > rate * k for k, g in enumerate(itertools.accumulate(run.increments), 1)))
    return GreedyRun(run.picks[: count + 1], run.increments[: count + 1], run.rounding)


def _proved_lower(run: GreedyRun, rate: float) -> int:
    """γ_k/k never rises, so one design with more than c·k puts the answer above k."""
    gains = enumerate(itertools.accumulate(run.increments), 1)
    return 1 + max((k for k, gain in gains if gain > (rate + run.rounding) * k), default=0)


def _raise_by_rounding(
    tangent: Tangent, rate: float, lower: int, upper: float, clock: Clock
) -> int:
    """Round the continuous design to whole repeats: its cost does not grow with their number."""
    pool, shares = tangent.at.pool, tangent.at.weights / tangent.at.weights.sum()
    high = int(min(upper, 4 * tangent.at.weights.sum().item() + 1))
    while lower < high and not clock.expired():
        size = (lower + high) // 2
        counts = (shares * size).floor()
        spare = min(max(0, size - int(counts.sum())), len(counts))
        counts[(shares * size - counts).topk(spare).indices] += 1
        used = counts.nonzero()[:, 0]
        state = pool.state(len(used))
        gain = state.add_weighted(used, counts[used]) - len(used) * state.rounding()
        lower, high = (size + 1, high) if gain > rate * size else (lower, size)
    return lower


def _close_by_enumeration(
    problem: Problem, rate: float, lower: int, upper: float, clock: Clock
) -> tuple[int, int | float]:
    allowance = 8.0
    while problem.box is None and lower < upper:
        allowance -= enumeration_work(len(problem.pool), lower, REPEATS)
        best = enumerate_designs(problem.pool, lower, REPEATS, clock) if allowance >= 0 else None
        if best is None or abs(best.gain - rate * lower) <= best.error:
            break
        lower, upper = (lower + 1, upper) if best.gain > rate * lower else (lower, lower)
    return lower, upper


def _raise_by_exchange(
    pool: Pool, run: GreedyRun, rate: float, lower: int, upper: float, clock: Clock
) -> int:
    picks, effort = run.picks, 3e10
    while lower < upper and len(picks) >= lower - 1 and not clock.expired():
        if (effort := effort - 10 * pool.work(lower, len(pool)) - 2e9) < 0:
            break
        start = run_greedy(pool, lower, REPEATS, Clock(), start=picks[:lower])
        exchange = Exchange(pool, lower, REPEATS, clock, 5e9)
        picks = exchange.improve(Draft.of(pool, start)).picks
        longer = run_greedy(pool, lower + 1 + lower // 16, REPEATS, Clock(), start=picks)
        if (proved := _proved_lower(longer, rate)) <= lower:
            break
        picks, lower = longer.picks, proved
    return lower
