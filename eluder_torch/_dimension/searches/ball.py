"""The bracket on the eluder dimension of an RKHS ball."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..._covariance.forms import Features, select_columns
from ..._covariance.recognise import Kernel, as_scalar_covariance
from ..._covariance.resolution import require_resolved
from ..._design.arguments import gain_problem
from ..._design.criteria.base import Pool
from ..._design.critical import critical_upper
from ..._design.problem import Problem
from ..._domain.box import Box
from ..._domain.limits import REPEATS
from ..._domain.rows import first_occurrences
from ..._numerics.distance import ROUNDOFF
from ..._util.checks import TensorLike, as_pool
from ..._util.errors import PrecisionWarning, warn
from ..._util.memory import is_limited, require_memory
from ..quick_upper import quick_uppers
from ..upper import certified_uppers
from ..width import width_unit
from ..witness import KernelWitness
from .blocked import blocked_walk, hurried_walk, pass_cost
from .exhaustive import MOST_POINTS, search_all_sets
from .findings import Findings, Search, Uppers, tighten
from .walk import ProvedSteps, narrowest_first, widest_first

# Unless the caller counts them: the most restarts, and the operations that all walks may take.
_RESTARTS = {"quick": (0, 0.0), "default": (8, 1e11), "thorough": (32, 2e12)}
_SHUFFLE = 0.5
_BLUR = 0.005  # the same for a walk by blocks, where it scales a whole width and not its excess
_PASSES = 20  # that a whole walk by blocks can take
_PREFERRED = ("none", "pool size", "exhaustive search", "relaxation")  # names, where bounds tie


def bracket_ball(
    kernel: Kernel | None, radius: float, domain: TensorLike | Box, search: Search
) -> Findings:
    """Each effort adds walks and certificates to those of the effort before."""
    epsilon, clock = search.epsilon, search.clock
    unit = width_unit(epsilon, radius)
    if is_limited():
        _require_room(kernel, as_pool(domain, "domain"))  # type: ignore[arg-type]
    space = gain_problem(domain, kernel, unit, search.generator)
    require_resolved(space.criterion.covariance, domain, "domain")
    usable = usable_candidates(space)
    pool = space.pool if len(usable) == len(space.pool) else space.pool.subset(usable)
    walks, whole = _Walks(pool), space.box is None
    uppers: Uppers = dict.fromkeys(_PREFERRED, math.inf)
    uppers["pool size"] = len(pool) if whole else math.inf

    def is_open() -> bool:
        return len(walks.longest) < min(uppers.values())

    for stage in search.stages():
        if stage.effort == "thorough" and not is_open():
            break
        with clock.share(0.6):
            walks.extend(stage)
        small = whole and len(walks.stepwise) < len(pool) <= MOST_POINTS
        if stage.effort == "default" and small and (searched := search_all_sets(pool, clock)):
            walks.stepwise = max(walks.stepwise, searched[0], key=len)
            uppers["exhaustive search"] = searched[1]
        if is_open() and whole and _by_blocks(pool, stage):
            tighten(uppers, quick_uppers(pool, len(walks.blocked), clock))
        elif is_open():
            picks = (walks.stepwise or walks.blocked).picks
            with clock.share(0.7):
                tighten(uppers, certified_uppers(space, pool, picks, stage))
        if stage.effort == "default":
            uppers["Theorem 3.1"] = _theorem_upper(space, usable[walks.stepwise.picks], stage)

    sequence = walks.longest
    if is_open() and _unresolved(pool, sequence):
        warn(
            f"epsilon={epsilon:g} is too small for float64 beside radius={radius:g}. The bracket "
            "holds, but it is loose. Raise epsilon.",
            PrecisionWarning,
        )
    indices = usable[sequence.picks]
    points = space.pool.points[indices]
    witness = _witness(space, sequence, points, epsilon, unit)
    theorem_lower = None if search.effort == "quick" else walks.theorem_lower
    return Findings(points.to(space.dtype), indices, witness, uppers, theorem_lower)


def usable_candidates(space: Problem) -> Tensor:
    """Indices of the first of each group of equivalent rows, less those that are too narrow.

    A repeat sits at a width of ε or less, and so does the negative of a row of features. Rounding
    cannot settle such a tie, so they are ruled out by identity. The pool's noise is (ε/2S)².
    """
    pool, covariance = space.pool, space.criterion.covariance
    rows = select_columns(pool.points, getattr(covariance, "dims", None))
    if covariance.explicit:
        # Before the kernel's scale, whose rounding can merge different rows.
        parts = cast(Features, covariance).parts
        unscaled = Features(tuple(replace(p, scale=torch.ones_like(p.scale)) for p in parts))
        rows = unscaled.embed(rows)
        first = _first_up_to_sign(rows)
    else:
        first = first_occurrences(rows)
    # With no history the width is 2S·√k(x, x), and it only shrinks.
    error = 2 * covariance.entry_error(rows.shape[-1]) + 8 * ROUNDOFF
    return (first & (pool.prior > pool.noise * (1 - error))).nonzero()[:, 0]


def _first_up_to_sign(rows: Tensor) -> Tensor:
    # Sorting rows makes several copies, so sort only those that share their largest magnitude.
    peaks = rows.amax(1).maximum(-rows.amin(1))
    _, group, sizes = peaks.unique(return_inverse=True, return_counts=True)
    first: Tensor = sizes[group] == 1
    alike = rows[~first]
    alike *= alike.gather(1, (alike != 0).max(1, keepdim=True).indices).sign()
    return first.masked_scatter(~first, first_occurrences(alike))


def _require_room(kernel: Kernel | None, points: Tensor) -> None:
    """The pool is held in memory, with the copies that sorting and thinning it make."""
    like = points[:1].double()
    features = as_scalar_covariance(kernel, like).feature_count(like)
    entries = len(points) * (8 * max(like.shape[1], features) + 64)
    entries += 40 * features**2 if features <= 1024 else 0
    entries += 2**18 if features else 2**15  # the walk by blocks keeps square shortlists
    what = f"A bracket on {len(points):,} candidates"
    require_memory(entries, points.device, what, "Pass fewer candidates.", spare=True)


def _by_blocks(pool: Pool, search: Search) -> bool:
    return search.effort == "quick" and pool.criterion.covariance.explicit


class _Walks:
    """The longest sequences so far, by blocks and step by step. A new walk joins in `extend`."""

    def __init__(self, pool: Pool) -> None:
        self.blocked, self.stepwise, self.theorem_lower = ProvedSteps(), ProvedSteps(), 0
        self._pool, self._started = pool, False
        self._work: list[float] = []  # of each narrow walk

    @property
    def longest(self) -> ProvedSteps:
        return max(self.stepwise, self.blocked, key=len)

    def extend(self, search: Search) -> None:
        if len(self._pool) == 0:
            return
        if _by_blocks(self._pool, search):
            self._walk_blocks(search)
        else:
            self._walk_steps(search)

    def _walk_blocks(self, search: Search) -> None:
        pool, generator = self._pool, search.generator
        if search.clock.affordable(_PASSES * pass_cost(pool), pool.rows.device) < 1:
            with search.clock.share(0.6):  # the rest is for its proof
                self.blocked = hurried_walk(pool, search.clock)
        for number in range(1 + (search.restarts or 0)):
            if len(self.blocked) == len(pool) or search.clock.expired():
                break
            shuffle = torch.rand(len(pool), generator=generator) * _BLUR * (number > 0)
            found = blocked_walk(pool, shuffle.exp().double().numpy(), search.clock)
            self.blocked = max(self.blocked, found, key=len)

    def _walk_steps(self, search: Search) -> None:
        pool, generator, clock, work = self._pool, search.generator, search.clock, self._work
        if not self._started:
            with clock.share(0.5):
                self.stepwise, self._started = widest_first(pool, generator, clock), True
            self.theorem_lower = _theorem_lower(self.stepwise.increments, pool.signal)
        restarts, allowance = _RESTARTS[search.effort]
        if search.restarts is not None:
            restarts, allowance = search.restarts, math.inf
        while len(work) <= restarts and len(self.stepwise) < len(pool):
            exhaustive_follows = len(pool) <= MOST_POINTS
            if (
                work and (exhaustive_follows or sum(work) + work[-1] > allowance)
            ) or clock.expired():
                break
            if self.stepwise.cut_short and len(self.stepwise) > 1536:
                break  # already longer than the narrow search has memory for
            found = narrowest_first(pool, generator, clock, shuffle=_SHUFFLE * bool(work))
            self.stepwise = max(self.stepwise, found, key=len)
            work.append(found.work)


def _theorem_lower(increments: list[float], signal: float) -> int:
    """d points of gain c·d put the critical gain above d; take the d that gives the most."""
    surplus = sum(increment - math.log(2) for increment in increments if increment > math.log(2))
    if surplus <= 0:
        return 0
    return math.ceil(surplus / (math.log1p(signal) - math.log(2)) * (1 - 1e-9))


def _theorem_upper(space: Problem, picks: Tensor, search: Search) -> int | float:
    if len(space.pool) == 0:
        return 0
    relaxation = space.relaxation(space.pool, REPEATS, picks.tolist(), search.generator)
    return critical_upper(relaxation, math.log(1.5) * (1 - 1e-12), search.clock) - 1


def _unresolved(pool: Pool, sequence: ProvedSteps) -> bool:
    lost = math.sqrt(pool.signal) if sequence.on_features else pool.signal
    return (len(sequence) + 16) ** 2 * ROUNDOFF * lost > 1e-2


def _witness(
    space: Problem, sequence: ProvedSteps, points: Tensor, epsilon: float, unit: float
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
