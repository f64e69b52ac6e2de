"""The bracket on the eluder dimension of an RKHS ball."""

import math
from typing import cast

import torch
from torch import Tensor

from ..._covariance.forms import Features, select_columns
from ..._covariance.recognise import Kernel, as_scalar_covariance
from ..._design.critical import critical_upper
from ..._design.pool import Pool
from ..._design.space import Space, check_space
from ..._domain.box import Box
from ..._domain.limits import REPEATS
from ..._domain.rows import first_occurrences
from ..._numerics.distance import ROUNDOFF
from ..._util.checks import TensorLike, as_pool
from ..._util.errors import PrecisionWarning, warn
from ..._util.memory import is_limited, require_memory
from ..quick_upper import counted_upper, tangent_upper
from ..upper import certified_uppers
from ..width import width_unit
from ..witness import KernelWitness
from .blocked import blocked_walk
from .exhaustive import MOST_POINTS, search_all_sets
from .findings import Findings, Search
from .walk import ProvedSteps, narrowest_first, widest_first

_RESTART_EFFORT = 1e11  # operations: a few seconds
_MOST_RESTARTS = 8


def bracket_ball(
    kernel: Kernel | None, radius: float, domain: TensorLike | Box, search: Search
) -> Findings:
    """A new walk joins in `_longest_sequence`, and a new certificate as an entry of `uppers`."""
    epsilon, generator, clock = search.epsilon, search.generator, search.clock
    unit = width_unit(epsilon, radius)
    if is_limited():
        _require_room(kernel, as_pool(domain, "domain"))  # type: ignore[arg-type]
    space = check_space(domain, kernel, unit, generator)
    usable = usable_candidates(space)
    pool = space.pool.subset(usable)

    if (
        search.effort == "quick"
        and space.box is None
        and space.criterion.covariance.explicit
        and len(pool)
    ):
        with clock.share(0.6):
            sequence = blocked_walk(pool, torch.ones_like(pool.prior), clock)
        ends: dict[str, int | float] = {
            "pool size": len(pool),
            "feature count": counted_upper(pool),
        }
        if len(sequence) < min(ends.values()):
            ends["relaxation"] = tangent_upper(pool, 2 * max(1, len(sequence)), clock)
        points = pool.points[sequence.picks]
        witness = _witness(space, sequence, points, epsilon, unit)
        return Findings(points.to(space.dtype), usable[sequence.picks], witness, ends)
    with clock.share(0.5):
        sequence, theorem_lower = _longest_sequence(pool, search)
    uppers: dict[str, int | float] = {"none": math.inf}
    if space.box is None:
        uppers["pool size"] = len(pool)
        small = len(sequence) < len(pool) <= MOST_POINTS
        if small and (searched := search_all_sets(pool, clock)):
            sequence, uppers["exhaustive search"] = max(sequence, searched[0], key=len), searched[1]
    if len(sequence) < min(uppers.values()):
        with clock.share(0.7):
            uppers.update(certified_uppers(space, pool, sequence.picks, search))
    uppers["Theorem 3.1"] = _theorem_upper(space, usable[sequence.picks], search)

    if len(sequence) < min(uppers.values()) and _unresolved(pool, sequence):
        warn(
            f"epsilon={epsilon:g} is too small for float64 beside radius={radius:g}. The bracket "
            "holds, but it is loose. Raise epsilon.",
            PrecisionWarning,
        )
    indices = usable[sequence.picks]
    points = space.pool.points[indices]
    witness = _witness(space, sequence, points, epsilon, unit)
    return Findings(points.to(space.dtype), indices, witness, uppers, theorem_lower)


def usable_candidates(space: Space) -> Tensor:
    """Indices of the first of each group of equivalent rows, less those that are too narrow.

    A repeat sits at a width of ε or less, and so does the negative of a row of features. Rounding
    cannot settle such a tie, so they are ruled out by identity. The pool's noise is (ε/2S)².
    """
    pool, covariance = space.pool, space.criterion.covariance
    rows = select_columns(pool.points, getattr(covariance, "dims", None))
    if covariance.explicit:
        # Before the kernel's scale, whose rounding can merge different rows.
        parts = cast(Features, covariance).parts
        unscaled = Features(tuple(p._replace(scale=torch.ones_like(p.scale)) for p in parts))
        rows = unscaled.embed(rows)
        rows = rows * rows.gather(1, (rows != 0).max(1, keepdim=True).indices).sign()
    # With no history the width is 2S·√k(x, x), and it only shrinks.
    error = 2 * covariance.entry_error(rows.shape[-1]) + 8 * ROUNDOFF
    return (first_occurrences(rows) & (pool.prior > pool.noise * (1 - error))).nonzero()[:, 0]


def _require_room(kernel: Kernel | None, points: Tensor) -> None:
    """The pool is held in memory, with the copies that sorting and thinning it make."""
    like = points[:1].double()
    features = as_scalar_covariance(kernel, like).feature_count(like)
    entries = len(points) * (8 * max(like.shape[1], features) + 64)
    entries += 40 * features**2 if features <= 1024 else 0
    what = f"A bracket on {len(points):,} candidates"
    require_memory(2**18 + entries, points.device, what, "Pass fewer candidates.", spare=True)


def _longest_sequence(pool: Pool, search: Search) -> tuple[ProvedSteps, int]:
    """Also returns the bound of Theorem 3.2, which the first, greedy sequence gives."""
    if len(pool) == 0:
        return ProvedSteps(), 0
    restarts, generator, clock = search.restarts, search.generator, search.clock
    with clock.share(0.5):
        best = widest_first(pool, generator, clock)
    theorem_lower, effort = _theorem_lower(best.increments, pool.signal), _RESTART_EFFORT
    for number in range(1 + (_MOST_RESTARTS if restarts is None else restarts)):
        exhaustive_follows = number > 0 and len(pool) <= MOST_POINTS
        if len(best) == len(pool) or exhaustive_follows or clock.expired():
            break
        if best.cut_short and len(best) > 1536:
            break  # already longer than the narrow search has memory for
        found = narrowest_first(pool, generator, clock, shuffle=0.5 * (number > 0))
        best, effort = max(best, found, key=len), effort - found.work
        if restarts is None and effort < found.work:
            break
    return best, theorem_lower


def _theorem_lower(increments: list[float], signal: float) -> int:
    """d points of gain c·d put the critical gain above d; take the d that gives the most."""
    surplus = sum(increment - math.log(2) for increment in increments if increment > math.log(2))
    if surplus <= 0:
        return 0
    return math.ceil(surplus / (math.log1p(signal) - math.log(2)) * (1 - 1e-9))


def _theorem_upper(space: Space, picks: Tensor, search: Search) -> int | float:
    if len(space.pool) == 0:
        return 0
    relaxation = space.relaxation(space.pool, REPEATS, picks.tolist(), search.generator)
    return critical_upper(relaxation, math.log(1.5) * (1 - 1e-12), search.clock) - 1


def _unresolved(pool: Pool, sequence: ProvedSteps) -> bool:
    lost = math.sqrt(pool.signal) if sequence.on_features else pool.signal
    return (len(sequence) + 16) ** 2 * ROUNDOFF * lost > 1e-2


def _witness(
    space: Space, sequence: ProvedSteps, points: Tensor, epsilon: float, unit: float
) -> KernelWitness:
    """Undo the search's scaling, in which ε is 1 and the kernel is divided by `unit`."""
    covariance = space.criterion.covariance
    if sequence.on_features and sequence.picks:
        weights = torch.stack(sequence.witnesses) * (epsilon / math.sqrt(unit))
        return KernelWitness(weights, None, covariance)
    coefficients = points.new_zeros(len(points), len(points))
    for step, row in enumerate(sequence.witnesses):
        coefficients[step, : step + 1] = row * (epsilon / unit)
    return KernelWitness(coefficients, points.clone(), covariance)
