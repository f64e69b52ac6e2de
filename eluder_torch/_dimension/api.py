"""The eluder dimension of any function class, as a bracket."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._design.space import check_space
from .._domain.box import Box
from .._domain.rows import first_occurrences
from .._util.checks import TensorLike, as_count, as_number, as_points
from .._util.clock import Clock
from .._util.memory import limited
from .._util.modes import detached
from .._util.seeds import make_generator
from .classes import FiniteClass, FunctionClass, RKHSBall, require_class, require_no_domain
from .finite import FiniteSearch
from .pair_search import grow_sequence
from .parametric import GeneralizedLinearClass, LinearClass, ParametricClass, QuadraticClass
from .result import EluderDimension
from .rkhs import measure_ball
from .upper import certified_uppers
from .width import width_unit
from .witness import TableWitness

_MOST_BOX_POINTS = 512  # for the search over pairs, which climbs once for each candidate


@detached
def eluder_dimension(
    function_class: FunctionClass,
    domain: TensorLike | Box | None = None,
    *,
    epsilon: float,
    restarts: int | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
    memory_limit: float | None = None,
) -> EluderDimension:
    """Bracket the length of the longest sequence of points, each ε-independent of those before.

    The lower end is a sequence with witnesses, and the upper a certificate. A bracket on a pool
    says nothing about the region that the pool was drawn from: for that, pass a `Box`.

    Args:
        function_class: An `RKHSBall`, `FiniteClass`, `LinearClass`, `QuadraticClass`,
            `GeneralizedLinearClass` or `NetworkClass`.
        domain: Candidates, one a row, or a `Box`. A `FiniteClass` brings its own, so takes None.
        epsilon: The scale below which two functions count as agreeing.
        restarts: How many more sequences to grow. The default scales with the problem's size.
            With explicit features it also sets the width of a beam search, which 0 turns off.
        seed: Seeds this call's own generator.
        time_limit: Seconds after which a looser bracket is returned.
        progress: Whether to show a progress bar. By default, on a terminal.
        memory_limit: Bytes that the search may allocate, for an `RKHSBall`, `LinearClass` or
            `QuadraticClass` on candidates. A low limit can give a looser bracket.

    Examples:
        >>> found = et.eluder_dimension(et.RKHSBall(), [[1.0], [0.5], [0.1]], epsilon=0.5)
        >>> found.lower, found.upper, found.indices.tolist(), found.verify()
        (2, 2, [1, 0], True)
    """
    clock, generator = Clock(time_limit, progress), make_generator(seed)
    require_class(function_class)
    epsilon = as_number(epsilon, "epsilon")
    restarts = None if restarts is None else as_count(restarts, "restarts")
    exact_widths = isinstance(function_class, RKHSBall | LinearClass | QuadraticClass)
    if memory_limit is not None and (isinstance(domain, Box) or not exact_widths):
        raise ValueError(
            "memory_limit needs candidates, and an RKHSBall, LinearClass or QuadraticClass. "
            "Drop it."
        )
    if isinstance(function_class, FiniteClass):
        require_no_domain(domain)
        return _measure_table(function_class, epsilon, clock)
    if domain is None:
        name = type(function_class).__name__
        raise TypeError(f"domain is None, but {name} needs one. Pass candidates or a Box.")
    with limited(memory_limit):
        search = domain, epsilon, restarts, generator, clock
        if isinstance(function_class, RKHSBall):
            return measure_ball(function_class, *search)
        if isinstance(function_class, LinearClass | QuadraticClass):
            return _measure_between_balls(function_class, *search)
    assert isinstance(function_class, ParametricClass)
    return _measure_by_pairs(function_class, domain, epsilon, restarts or 0, generator, clock)


def _measure_table(function_class: FiniteClass, epsilon: float, clock: Clock) -> EluderDimension:
    search = FiniteSearch(function_class, epsilon, clock)
    found, upper, exhausted = search.run()
    indices = search.points.new_tensor(found.picks)
    first, second = search.points.new_tensor(found.pairs).reshape(-1, 2).T
    witness = TableWitness(first, second, function_class)
    at_epsilon = witness._proves(function_class, indices, epsilon)
    capped = 0 < upper == len(search.points)
    argument = "exhaustive search" if exhausted else "pairs of functions"
    return EluderDimension(
        lower=len(indices),
        upper=upper,
        timed_out=clock.timed_out,
        points=indices.clone(),
        indices=indices,
        witness=witness,
        function_class=function_class,
        epsilon=epsilon,
        epsilon_used=epsilon if at_epsilon else math.sqrt(found.level),
        certificate="pool size" if capped else argument,
        capped_by_pool=capped,
    )


def _measure_between_balls(
    function_class: LinearClass | QuadraticClass,
    domain: TensorLike | Box,
    epsilon: float,
    restarts: int | None,
    generator: torch.Generator,
    clock: Clock,
) -> EluderDimension:
    dims = domain.dim if isinstance(domain, Box) else as_points(domain, "domain").shape[-1]
    inner, outer = (function_class._scalar_ball(dims, outer=side) for side in (False, True))
    with clock.share(1.0 if inner.radius == outer.radius else 0.5):
        found = measure_ball(inner, domain, epsilon, restarts, generator, clock)
    if inner.radius != outer.radius:
        around = measure_ball(outer, domain, epsilon, 0, generator, clock)
        upper_end = ("upper", "certificate", "capped_by_pool", "theorem_upper", "timed_out")
        found = replace(found, **{name: getattr(around, name) for name in upper_end})
    return replace(found, function_class=function_class)


def _measure_by_pairs(
    function_class: ParametricClass,
    domain: TensorLike | Box,
    epsilon: float,
    restarts: int,
    generator: torch.Generator,
    clock: Clock,
) -> EluderDimension:
    space, glm = None, isinstance(function_class, GeneralizedLinearClass)
    if isinstance(function_class, GeneralizedLinearClass):
        # Agreement within ε means agreement within ε/slope before the link.
        unit = width_unit(epsilon / function_class.slopes[0], function_class.radius)
        space = check_space(domain, None, unit, generator)
        function_class._check_slopes(
            largest_norm(domain if isinstance(domain, Box) else space.pool.points)
        )
    elif isinstance(domain, Box):
        space = check_space(domain, None, 1.0, generator)
    x = function_class._inputs(domain if space is None else space.pool.points, "domain")  # type: ignore[arg-type]
    usable = first_occurrences(x.flatten(1) if x.ndim > 1 else x[:, None]).nonzero()[:, 0]
    uppers: dict[str, int | float] = {"none": math.inf}
    if space is None or space.box is None:
        uppers["pool size"] = len(usable)
    else:
        usable = usable[:_MOST_BOX_POINTS]

    with clock.share(0.7 if glm else 1.0):
        picks, witness = grow_sequence(function_class, x[usable], epsilon, generator, clock)
        for _ in range(restarts if len(picks) < len(usable) else 0):
            other = grow_sequence(function_class, x[usable], epsilon, generator, clock)
            picks, witness = max((picks, witness), other, key=lambda found: len(found[0]))
    if isinstance(function_class, GeneralizedLinearClass) and len(picks) < min(uppers.values()):
        assert space is not None
        condition = function_class.slopes[1] / function_class.slopes[0]
        uppers.update(
            certified_uppers(space, space.pool.subset(usable), picks, generator, clock, condition)
        )
    certificate, indices = min(uppers, key=lambda name: uppers[name]), usable[picks]
    return EluderDimension(
        lower=len(picks),
        upper=uppers[certificate],
        timed_out=clock.timed_out,
        points=x[indices],
        indices=None if isinstance(domain, Box) else indices,
        witness=witness,
        function_class=function_class,
        epsilon=epsilon,
        epsilon_used=epsilon,
        certificate=certificate,
        capped_by_pool=certificate == "pool size" and len(usable) > 0,
    )


def largest_norm(domain: Tensor | Box) -> float:
    """A bound on ‖x‖ over the domain."""
    if isinstance(domain, Box):
        lower, upper = domain._implied
        domain = torch.maximum(lower.abs(), upper.abs())[None]
    largest = float(domain.abs().max()) if domain.numel() else 0.0
    # Scaled first, since squares can underflow.
    return largest * float((domain.double() / largest).norm(dim=-1).max()) if largest else 0.0
