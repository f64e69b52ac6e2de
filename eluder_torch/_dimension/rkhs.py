"""The bracket on the eluder dimension of an RKHS ball."""

import math

import torch
from torch import Tensor

from .._covariance.forms import Features
from .._covariance.recognise import as_scalar_covariance
from .._design.critical import critical_upper
from .._design.pool import Pool
from .._design.space import Space, check_space
from .._domain.box import Box
from .._domain.limits import REPEATS
from .._numerics.distance import ROUNDOFF
from .._util.checks import TensorLike, as_pool
from .._util.clock import Clock
from .._util.errors import PrecisionWarning, warn
from .._util.memory import is_limited, require_memory
from .beam import lengthen
from .candidates import usable_candidates
from .classes import RKHSBall
from .exhaustive import MOST_POINTS, search_all_sets
from .result import EluderDimension
from .upper import certified_uppers
from .walk import Sequence, narrowest_first, widest_first
from .width import width_unit
from .witness import KernelWitness

_RESTART_EFFORT = 1e11  # operations: a few seconds
_MOST_RESTARTS = 8
_BEAM_EFFORT = 5e10


def measure_ball(
    function_class: RKHSBall,
    domain: TensorLike | Box,
    epsilon: float,
    restarts: int | None,
    generator: torch.Generator,
    clock: Clock,
) -> EluderDimension:
    unit = width_unit(epsilon, function_class.radius)
    if is_limited():
        _require_room(function_class, as_pool(domain, "domain"))  # type: ignore[arg-type]
    space = check_space(domain, function_class.kernel, unit, generator)
    usable = usable_candidates(space)
    pool = space.pool.subset(usable)

    with clock.share(0.5):
        sequence, theorem_lower = _longest_sequence(pool, restarts, generator, clock)
    uppers: dict[str, int | float] = {"none": math.inf}
    if space.box is None:
        uppers["pool size"] = len(pool)
        small = len(sequence) < len(pool) <= MOST_POINTS
        if small and (searched := search_all_sets(pool, clock)):
            sequence, uppers["exhaustive search"] = max(sequence, searched[0], key=len), searched[1]
    if len(sequence) < min(uppers.values()):
        with clock.share(0.7):
            uppers.update(certified_uppers(space, pool, sequence.picks, generator, clock))
    uppers["Theorem 3.1"] = _theorem_upper(space, usable[sequence.picks], generator, clock)
    certificate = min(uppers, key=lambda name: uppers[name])
    if _worth_a_beam(pool, sequence, uppers[certificate]):
        effort = _BEAM_EFFORT * (1 if restarts is None else restarts / _MOST_RESTARTS)
        sequence = lengthen(pool, sequence, effort, generator, clock)

    if len(sequence) < uppers[certificate] and _unresolved(pool, sequence):
        warn(
            f"epsilon={epsilon:g} is too small for float64 beside radius="
            f"{function_class.radius:g}. The bracket holds, but it is loose. Raise epsilon.",
            PrecisionWarning,
        )
    indices = usable[sequence.picks]
    points = space.pool.points[indices]
    return EluderDimension(
        lower=len(sequence),
        upper=uppers[certificate],
        timed_out=clock.timed_out,
        points=points.to(space.dtype),
        indices=None if isinstance(domain, Box) else indices,
        witness=_witness(space, sequence, points, epsilon, unit),
        function_class=function_class,
        epsilon=epsilon,
        epsilon_used=epsilon,
        certificate=certificate,
        capped_by_pool=certificate == "pool size" and len(pool) > 0,
        theorem_lower=theorem_lower,
        theorem_upper=uppers["Theorem 3.1"],
    )


def _require_room(function_class: RKHSBall, points: Tensor) -> None:
    """The pool is held in memory, with the copies that sorting and thinning it make."""
    like = points[:1].double()
    covariance, columns = as_scalar_covariance(function_class.kernel, like), like.shape[1]
    features = covariance.embed(like).shape[1] if isinstance(covariance, Features) else 0
    entries = len(points) * (8 * max(columns, features) + 64) + 40 * features**2 * (
        features <= 1024
    )
    what = f"A bracket on {len(points):,} candidates"
    require_memory(2**18 + entries, points.device, what, "Pass fewer candidates.", spare=True)


def _longest_sequence(
    pool: Pool, restarts: int | None, generator: torch.Generator, clock: Clock
) -> tuple[Sequence, int]:
    """Also returns the bound of Theorem 3.2, which the first, greedy sequence gives."""
    if len(pool) == 0:
        return Sequence(), 0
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


def _worth_a_beam(pool: Pool, sequence: Sequence, upper: float) -> bool:
    """With few features, or a narrow bracket, restarts already come close."""
    roomy = pool.rows.shape[-1] >= 8 and 2 * len(sequence) < len(pool)
    return sequence.on_features and roomy and 64 <= len(sequence) < upper / 1.2


def _theorem_lower(increments: list[float], signal: float) -> int:
    """d points of gain c·d put the critical gain above d; take the d that gives the most."""
    surplus = sum(increment - math.log(2) for increment in increments if increment > math.log(2))
    if surplus <= 0:
        return 0
    return math.ceil(surplus / (math.log1p(signal) - math.log(2)) * (1 - 1e-9))


def _theorem_upper(
    space: Space, picks: Tensor, generator: torch.Generator, clock: Clock
) -> int | float:
    if len(space.pool) == 0:
        return 0
    relaxation = space.relaxation(space.pool, REPEATS, picks.tolist(), generator)
    return critical_upper(relaxation, math.log(1.5) * (1 - 1e-12), clock) - 1


def _unresolved(pool: Pool, sequence: Sequence) -> bool:
    lost = math.sqrt(pool.signal) if sequence.on_features else pool.signal
    return (len(sequence) + 16) ** 2 * ROUNDOFF * lost > 1e-2


def _witness(
    space: Space, sequence: Sequence, points: Tensor, epsilon: float, unit: float
) -> KernelWitness:
    """Undo the search's scaling, in which ε is 1 and the kernel is divided by `unit`."""
    covariance = space.criterion.covariance
    if sequence.on_features and sequence.picks:
        assert isinstance(covariance, Features)
        weights = torch.stack(sequence.witnesses) * (epsilon / math.sqrt(unit))
        return KernelWitness(weights, None, covariance)
    coefficients = points.new_zeros(len(points), len(points))
    for step, row in enumerate(sequence.witnesses):
        coefficients[step, : step + 1] = row * (epsilon / unit)
    return KernelWitness(coefficients, points.clone(), covariance)
