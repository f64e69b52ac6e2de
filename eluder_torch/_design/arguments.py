"""Check the arguments of a search, and build its `Problem`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, as_scalar_covariance
from .._covariance.resolution import require_resolved
from .._domain.box import Box, region_of
from .._domain.limits import Limits
from .._domain.listing import finite_points
from .._domain.quotas import Quotas, require_within_quotas, with_quotas
from .._domain.region import Region
from .._domain.sampling import Sampler
from .._domain.tracker import Tracker, well_spaced
from .._util.checks import (
    TensorLike,
    as_count,
    as_given_noise,
    as_indices,
    as_noise,
    as_number,
    as_points,
    as_points_like,
    as_pool,
    as_tensor,
    first_entry,
    require_finite,
    require_flag,
    result_dtype,
)
from .._util.errors import Message
from .._util.memory import is_limited
from .._util.sparse import dense_if_sparse, is_sparse
from .criteria.accept import Function, Objective, function_criterion, kernel_criterion
from .criteria.base import Observed
from .criteria.gain import Gain
from .problem import Problem
from .sparse import SparseRows

_BOX_SAMPLE = 8192


def design_problem(
    objective: Objective | Function,
    domain: Any,
    size: int,
    *,
    name: str = "domain",
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
    replace: bool = False,
    forbidden: TensorLike | None = None,
    min_spacing: float | None = None,
    costs: TensorLike | None = None,
    budget: float | None = None,
    quotas: Quotas | None = None,
    start: TensorLike | None = None,
) -> Problem:
    """`name` is the user's name for `domain`. A box with few enough points becomes a pool."""
    if given is None and given_noise is not None:
        raise ValueError("given_noise is set but given is None. Pass given, even if it is empty.")
    size, box, listed, sparse = as_count(size, "size"), None, None, None
    if isinstance(domain, Box):
        pools_only = {"forbidden": forbidden, "costs": costs, "budget": budget, "quotas": quotas}
        _refuse_on_a_box(**pools_only, memory_limit=is_limited() or None)
        box = region_of(domain).tightened()
        listed = finite_points(box)
        points = box.lower[None] if listed is None else listed
    elif not is_sparse(domain):
        points = as_pool(domain, name)
    elif isinstance(objective, Objective):
        sparse = SparseRows(domain, name, given, objective)
        points, given, objective = sparse.points, sparse.given, sparse.objective
    else:
        raise TypeError(
            f"{name} is sparse, which only the library's own criteria take. Pass row numbers as "
            f"{name}, and look the rows up in your function."
        )

    limits = _limits(points, replace, min_spacing, costs, budget, quotas)
    if sparse is not None:
        limits = sparse.measuring(limits)
    elif box is not None and box.continuous.any() and not limits.spacing:
        limits = Limits(repeats=True)  # points can come arbitrarily close in any case
    # Rounding a box's points to float32 could break the spacing.
    dtype = result_dtype(points) if box is None or limits.spacing else box.dtype

    like = points[:1].double()
    given = dense_if_sparse(given, "given")
    seen = as_points_like(given, "given", like, "the domain", batched=False).detach()
    if isinstance(objective, Objective):
        noise = _noise(objective.noise, points, box is not None)
        seen_noise = as_given_noise(given_noise, seen, noise, batched=False).detach()
        criterion = kernel_criterion(objective, like, Observed(seen, seen_noise.expand(len(seen))))
        require_resolved(criterion.covariance, points, name, [seen])
        require_resolved(criterion.covariance, given, "given", [points])
    else:
        noise = like.new_ones(1)
        criterion = function_criterion(objective, seen, given_noise, size, limits, dtype)

    tracker = Tracker(limits, points)
    marks = as_indices(
        () if forbidden is None else forbidden, "forbidden", len(points), allow_mask=True
    )
    ruled_out = tracker.bar(seen, marks.to(points.device))
    require_within_quotas(limits, size, tracker.closed)
    if box is None or listed is not None:
        criterion.require_psd(points, tracker.closed)
    if start is not None and box is not None:
        start = _start_in_box(start, box, size, seen, limits)
        start = start if listed is None else (start[:, None] == listed).all(-1).nonzero()[:, 1]
    elif start is not None:
        start = _start_in_pool(start, size, tracker)
    return Problem(
        criterion,
        points,
        noise,
        tracker.closed,
        dtype,
        size,
        limits,
        box=box if listed is None else None,
        start=start,
        ruled_out=ruled_out,
        indexed=box is None,
        sparse=sparse,
    )


def gain_problem(
    domain: TensorLike | Box, kernel: Kernel | None, noise: TensorLike, generator: torch.Generator
) -> Problem:
    """Plain gain with no size or limits, for a bracket. A large box comes with a sample of it."""
    box = None
    if isinstance(domain, Box):
        region = region_of(domain).tightened()
        dtype, points = region.dtype, finite_points(region)
        if points is None:
            box, points = region, Sampler(region, generator).draw(_BOX_SAMPLE).to(dtype)
    else:
        points = as_points(domain, "domain", batched=False).detach()
        dtype = result_dtype(points)
    variances, points = _noise(noise, points, isinstance(domain, Box)), points.double()
    criterion = Gain(as_scalar_covariance(kernel, points), Observed(points[:0], variances[:0]))
    criterion.require_psd(points)
    barred = points.new_zeros(len(points), dtype=torch.bool)
    return Problem(criterion, points, variances, barred, dtype, box=box)


def _noise(noise: TensorLike, points: Tensor, on_box: bool) -> Tensor:
    stated = as_number(noise, "noise (on a Box)") if on_box else noise
    return as_noise(stated, "noise", points, batched=False).detach()


def _refuse_on_a_box(**arguments: object) -> None:
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(
            Message(
                f"`{name}` needs a pool of candidates, but domain is a Box. Pass candidates, "
                + ("or drop it." if name == "memory_limit" else "or give the Box a constraint.")
            )
        )


def _limits(
    points: Tensor,
    replace: bool,
    min_spacing: float | None,
    costs: TensorLike | None,
    budget: float | None,
    quotas: Quotas | None,
) -> Limits:
    spacing = 0.0 if min_spacing is None else as_number(min_spacing, "min_spacing", allow_zero=True)
    require_flag(replace, "replace")
    if replace and spacing:
        raise ValueError(
            Message(
                f"`replace=True` allows repeats, which `min_spacing={spacing:g}` rules out. "
                "Drop one."
            )
        )
    limits = Limits(bool(replace), spacing, *_costs_and_budget(costs, budget, points))
    return limits if quotas is None else with_quotas(limits, quotas, points)


def _costs_and_budget(
    costs: TensorLike | None, budget: float | None, points: Tensor
) -> tuple[Tensor | None, float]:
    limit = math.inf if budget is None else as_number(budget, "budget")
    if costs is None:
        if budget is not None:
            raise ValueError(f"budget is {limit:g} but costs is None. Pass one cost a candidate.")
        return None, limit
    prices = as_tensor(costs, "costs").detach().to(points.device, torch.float64)
    if prices.shape not in ((), (len(points),)):
        raise ValueError(
            f"costs has shape {tuple(prices.shape)} but there are {len(points)} candidates. "
            "Pass one cost for each."
        )
    require_finite(prices, "costs", "To rule a candidate out, list it in forbidden.")
    if (prices < 0).any():
        raise ValueError(f"{first_entry(prices, prices < 0, 'costs')}. Costs must be 0 or more.")
    return prices.expand(len(points)), limit


def _start_in_pool(stated: TensorLike, size: int, tracker: Tracker) -> Tensor:
    limits, points = tracker.limits, tracker.points
    start = as_indices(stated, "start", len(points)).to(points.device)
    for barred in start[tracker.closed[start]].tolist():
        raise ValueError(f"start holds candidate {barred}, which is not allowed. Drop it.")
    members, picks = start.unique(return_inverse=True)
    too_many = len(start) > size and f"has more than size={size} entries"
    if fault := too_many or Tracker(limits.subset(members), points[members].double()).fault(picks):
        raise ValueError(
            Message(f"start {fault}: {start.tolist()}. Pass a design within the limits.")
        )
    return start


def _start_in_box(
    stated: TensorLike, box: Region, size: int, given: Tensor, limits: Limits
) -> Tensor:
    typed = as_points(stated, "start", batched=False).detach()
    start = as_points_like(typed, "start", box.lower[None], "the box", batched=False)
    start = box.unrounded(start.to(typed.dtype))
    steps = box.nearest(start)
    for row, column in ((steps != start) & box.mask(box.steps)).nonzero()[:1].tolist():
        raise ValueError(
            f"start[{row}, {column}] is {start[row, column].item()}, and the nearest step is "
            f"{steps[row, column].item()}. Pass the steps themselves."
        )
    outside = (~box.contains(start)).nonzero()[:, 0].tolist()
    if outside:
        raise ValueError(
            f"start[{outside[0]}] is {start[outside[0]].tolist()}, which is not in {box}. "
            "Pass points that the box contains."
        )
    if len(start) > size:
        raise ValueError(f"start has {len(start)} points but size is {size}. Pass at most {size}.")
    if not well_spaced(limits, start, given):
        raise ValueError(
            Message(f"start breaks `min_spacing={limits.spacing:g}`. Pass a design that meets it.")
        )
    return start
