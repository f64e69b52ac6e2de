"""The public search for the best design under any criterion."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from .._domain.box import Box
from .._domain.limits import Limits
from .._domain.sampling import finite_points
from .._util.checks import TensorLike, as_count, as_indices, as_points_like, as_pool, require_flag
from .._util.clock import Clock
from .._util.memory import limited
from .._util.modes import detached
from .._util.seeds import make_generator
from .criteria.accept import Setting, as_criterion
from .distributed.footprint import Footprint
from .distributed.large_search import maximize_in_parts
from .problem import as_spacing, check_candidates, check_limits, require_room
from .result import Design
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
    start: TensorLike | None = None,
    restarts: int | None = None,
    certify: bool | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
    memory_limit: float | None = None,
) -> Design:
    """DOC"""
    clock, generator = Clock(time_limit, progress), make_generator(seed)
    restarts = None if restarts is None else as_count(restarts, "restarts")
    if certify is not None:
        require_flag(certify, "certify")
    box, candidates = (domain._tightened(), None) if isinstance(domain, Box) else (None, domain)
    if box is not None:
        _refuse_on_a_box(forbidden=forbidden, costs=costs, budget=budget, memory_limit=memory_limit)
        require_flag(replace, "replace")
        size, spacing, like = as_count(size, "size"), as_spacing(min_spacing), box.lower[None]
        limits = Limits(not spacing and (replace or bool(box._free.any())), spacing)
        # Rounding to float32 could break the spacing.
        dtype = like.dtype if spacing else box._dtype
        setting = Setting(like, True, dtype, size, limits, given, given_noise)
        checked, noise = as_criterion(criterion, setting)
        require_room(checked, size, like)
        if start is not None:
            start = as_points_like(start, "start", like, "the box", batched=False).detach()
            check_start(start, box, size, checked.given.points, limits)
        if (candidates := finite_points(box)) is None:
            search = BoxSearch(box, checked, noise, size, limits, generator, clock)
            return search.run(start, restarts, certify, dtype)
        if start is not None:
            start = (start[:, None] == candidates).all(-1).nonzero()[:, 1]

    assert candidates is not None
    with limited(memory_limit):
        points = as_pool(candidates, "domain")
        limits = check_limits(points, replace, min_spacing, costs, budget)
        pool = check_candidates(criterion, points, size, limits, given, given_noise, forbidden)
        first = None if start is None else as_indices(start, "start", len(points))
        settings = first, restarts, certify is not False, generator, clock
        if Footprint(pool, swaps=True).fits():
            design = maximize_on_pool(pool.problem(), *settings)
        else:
            design = maximize_in_parts(pool, *settings)
    if box is None:
        return design
    continuous = design.continuous and dataclasses.replace(design.continuous, indices=None)
    return dataclasses.replace(design, indices=None, continuous=continuous)


def _refuse_on_a_box(**arguments: object) -> None:
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(
            f"{name} needs a pool of candidates, but domain is a Box. Pass candidates, "
            + ("or drop it." if name == "memory_limit" else "or give the Box a constraint.")
        )
