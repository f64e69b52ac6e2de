"""The public search for the best design under any criterion."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from .._domain.box import Box, region_of
from .._domain.limits import Limits
from .._domain.listing import finite_points
from .._domain.quotas import Quotas
from .._util.checks import TensorLike, as_count, as_indices, as_points, as_points_like, require_flag
from .._util.clock import Clock
from .._util.errors import Message
from .._util.memory import limited
from .._util.modes import detached
from .._util.seeds import make_generator
from .criteria.accept import Setting, as_criterion
from .distributed.footprint import Footprint
from .distributed.large_search import maximize_in_parts
from .problem import check_limits, require_room
from .result import Design
from .rows import as_rows
from .search.box_search import BoxSearch, check_start
from .search.pool_search import maximize_on_pool


@detached
def optimal_design(
    criterion: Callable[..., Tensor | float],
    domain: TensorLike | Box,
    size: int,
    *,
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
    replace: bool = False,
    forbidden: TensorLike | None = None,
    min_spacing: float | None = None,
    costs: TensorLike | None = None,
    budget: float | None = None,
    quotas: Quotas | None = None,
    start: TensorLike | None = None,
    restarts: int | None = None,
    certify: bool | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
    memory_limit: float | None = None,
) -> Design:
    """Search for the `size` points that maximise a criterion, and bound the best value.

    Small pools are enumerated. Larger ones get greedy, exchanges and restarts. A `Box` gets greedy
    starts, gradient ascent and exchanges.

    Args:
        criterion: `InformationGain`, `TargetGain` or `VarianceGain`, which have certificates. Or
            any function from points (size, d), in the domain's dtype, to one number; it needs no
            gradient. NaN counts as the worst value. Under a budget it must take fewer rows too,
            and points are added while any fits. It gets `given` as a keyword argument, if it has
            one of that name; otherwise `given` serves `min_spacing` alone.
        domain: Candidates (N, d), or a `Box`. With a layer they may be sparse; see `greedy_design`.
        size: How many points to pick. With a budget, the most.
        given: Existing and pending points (m, d). Values and bounds count only what is added.
        given_noise: Their noise, a number or shape (m,). By default `noise`, if that is a number.
        replace: Whether a candidate may be picked more than once. Along a box's continuous columns
            points can come arbitrarily close, so there only `min_spacing` keeps them apart.
        forbidden: Candidates that may not be picked, as indices or as a mask (N,). Pools only.
        min_spacing: The least Euclidean distance between picks, and from picks to `given`.
        costs: One cost a candidate, shape (N,). Pools only.
        budget: The most that the picks may cost together.
        quotas: (labels, limit), with one label a candidate, such as its plate or its class. limit
            is the most picks with each label: a number, or a dict for the labels that have one.
        start: A design to improve on, whole or in part: indices on a pool, points on a `Box`.
        restarts: How many more starts to try. The default scales with the problem's size.
        certify: Whether to compute the continuous design and its bound; there is always a simpler
            bound. By default yes, except on a `Box` where it could not halve the gap to that one.
        seed: Seeds this call's own generator.
        time_limit: Seconds after which the best design so far is returned. The first design is
            always completed.
        progress: Whether to show a progress bar. By default, on a terminal.
        memory_limit: Bytes that a search on a pool may allocate. If the pool is too large for it,
            exchanges and restarts use a random part; greedy and the bounds still cover it all.

    Returns:
        A `Design`, whose `gain` is the criterion's value. For a function of your own, nothing is
        proved: `upper_bound` is infinite, and `increments` are NaN.

    Examples:
        >>> maximin = lambda x: torch.pdist(x).min()
        >>> design = et.optimal_design(maximin, torch.linspace(0, 1, 21), 3)
        >>> sorted(design.points.flatten().tolist()), design.gain, design.upper_bound
        ([0.0, 0.5, 1.0], 0.5, inf)
    """
    clock, generator = Clock(time_limit, progress), make_generator(seed)
    restarts = None if restarts is None else as_count(restarts, "restarts")
    if certify is not None:
        require_flag(certify, "certify")
    box = region_of(domain).tightened() if isinstance(domain, Box) else None
    candidates = None if isinstance(domain, Box) else domain
    if box is not None:
        _refuse_on_a_box(
            forbidden=forbidden,
            costs=costs,
            budget=budget,
            quotas=quotas,
            memory_limit=memory_limit,
        )
        require_flag(replace, "replace")
        size, like = as_count(size, "size"), box.lower[None]
        spacing = check_limits(like, False, min_spacing, None, None, None).spacing
        limits = Limits(not spacing and (replace or bool(box.continuous.any())), spacing)
        # Rounding to float32 could break the spacing.
        dtype = like.dtype if spacing else box.dtype
        setting = Setting(like, True, dtype, size, limits, given, given_noise)
        checked, noise = as_criterion(criterion, setting)
        require_room(checked, size, like)
        if start is not None:
            typed = as_points(start, "start", batched=False).detach()
            start = as_points_like(typed, "start", like, "the box", batched=False)
            start = box.unrounded(start.to(typed.dtype))
            check_start(start, box, size, checked.given.points, limits)
        if (candidates := finite_points(box)) is None:
            search = BoxSearch(box, checked, noise, size, limits, generator, clock)
            return search.run(start, restarts, certify, dtype)
        if start is not None:
            start = (start[:, None] == candidates).all(-1).nonzero()[:, 1]

    assert candidates is not None
    with limited(memory_limit):
        rows = as_rows(criterion, candidates, "domain", given)
        limits = check_limits(rows.points, replace, min_spacing, costs, budget, quotas)
        pool = rows.checked(size, limits, given_noise, forbidden)
        first = None if start is None else as_indices(start, "start", len(rows.points))
        settings = first, restarts, certify is not False, generator, clock
        if Footprint(pool, swaps=True).fits():
            design = maximize_on_pool(pool.problem(), *settings)
        else:
            design = maximize_in_parts(pool, *settings)
    if box is None:
        return rows.restored(design)
    continuous = design.continuous and dataclasses.replace(design.continuous, indices=None)
    return dataclasses.replace(design, indices=None, continuous=continuous)


def _refuse_on_a_box(**arguments: object) -> None:
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(
            Message(
                f"`{name}` needs a pool of candidates, but domain is a Box. Pass candidates, "
                + ("or drop it." if name == "memory_limit" else "or give the Box a constraint.")
            )
        )
