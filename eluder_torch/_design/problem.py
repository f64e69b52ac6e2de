"""Check the arguments of a search, and turn them into a criterion, a pool and limits."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._covariance.forms import Features
from .._covariance.recognise import Kernel, as_scalar_covariance
from .._domain.limits import Limits
from .._gain.targets import as_targets
from .._posterior.make_factor import uses_feature_form
from .._util.checks import (
    TensorLike,
    as_count,
    as_given_noise,
    as_indices,
    as_noise,
    as_number,
    as_points_like,
    as_pool,
    as_tensor,
    first_entry,
    require_finite,
    require_flag,
    result_dtype,
)
from .._util.memory import require_memory
from .pool import Criterion, Observed, Pool, psd_sample


def make_criterion(
    kernel: Kernel | None,
    points: Tensor,
    noise: Tensor,
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
    targets: TensorLike | None = None,
    target_noise: TensorLike | None = None,
) -> Criterion:
    """`points` and `noise` are already checked; they tell the columns and the default noise."""
    covariance = as_scalar_covariance(kernel, points)
    seen = as_points_like(given, "given", points, "the domain", batched=False).detach()
    seen_noise = as_given_noise(given_noise, seen, noise, batched=False).detach()
    history = Observed(seen, seen_noise.expand(len(seen)))
    if targets is None:
        if target_noise is not None:
            raise ValueError("target_noise is given but targets is None. Pass targets too.")
        return Criterion(covariance, history)
    aims, aim_noise = as_targets(targets, target_noise, covariance, points, batched=False)
    return Criterion(covariance, history, Observed(aims, aim_noise.expand(len(aims))))


def require_room(criterion: Criterion, size: int, points: Tensor) -> None:
    """Refuse a size whose design alone, whatever the search, would not fit in memory."""
    side = size
    if isinstance(criterion.covariance, Features):
        side = min(size, criterion.embed(points[:0]).shape[-1] + 64)
    entries = 6 * size * (side + points.shape[-1])
    require_memory(entries, points.device, f"A design of size {size:,}", "Lower size.")


def as_spacing(min_spacing: float | None) -> float:
    return 0.0 if min_spacing is None else as_number(min_spacing, "min_spacing", allow_zero=True)


@dataclass(frozen=True, eq=False)
class PoolProblem:
    """`pool` holds the allowed candidates only; `allowed` are their rows among all of them."""

    dtype: torch.dtype
    allowed: Tensor
    pool: Pool
    limits: Limits
    size: int


@dataclass(frozen=True, eq=False)
class Candidates:
    """The checked arguments of a search on a pool. `points` are as they came, perhaps on disk."""

    points: Tensor
    noise: Tensor
    criterion: Criterion
    limits: Limits
    size: int
    barred: Tensor
    ruled_out: dict[str, int]  # how many are barred for each reason

    @property
    def dtype(self) -> torch.dtype:
        return result_dtype(self.points)

    @property
    def allowed_count(self) -> int:
        return len(self.points) - int(self.barred.count_nonzero())

    def used_in_place(self, *, greedy: bool) -> bool:
        """Whether `problem` makes no copy of the points. Greedy alone can widen them in chunks."""
        like, criterion = self.points[:0], self.criterion
        narrow = greedy and criterion.plain and uses_feature_form(criterion.covariance, like, 0)
        return not any(self.ruled_out.values()) and (narrow or like.dtype == torch.float64)

    def pool(self, indices: Tensor, criterion: Criterion | None = None) -> Pool:
        points = self.points.index_select(0, indices).double()
        noise = self.noise.expand(len(self.points))[indices]
        return Pool.of(criterion or self.criterion, points, noise, check_psd=False)

    def require_psd_sample(self) -> None:
        if not self.criterion.covariance.known_psd:
            allowed = (~self.barred).nonzero()[:, 0]
            Pool.of(self.criterion, self.points[allowed[psd_sample(len(allowed))]].double(), 1.0)

    def problem(self, *, greedy: bool = False) -> PoolProblem:
        """The whole pool, in memory."""
        allowed, count = (~self.barred).nonzero()[:, 0], len(self.points)
        require_enough(self.size, len(allowed), self.limits, self.ruled_out)
        kept = slice(None) if len(allowed) == count else allowed
        points = self.points if self.used_in_place(greedy=greedy) else self.points[kept].double()
        pool = Pool.of(self.criterion, points, self.noise.expand(count)[kept])
        size = self.size if self.limits.repeats else min(self.size, len(pool))
        require_room(self.criterion, size, points[:0].double())
        return PoolProblem(self.dtype, allowed, pool, self.limits.subset(kept), size)


def check_candidates(
    candidates: TensorLike,
    name: str,
    size: int,
    *,
    kernel: Kernel | None,
    noise: TensorLike,
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
    replace: bool = False,
    forbidden: TensorLike | None = None,
    min_spacing: float | None = None,
    costs: TensorLike | None = None,
    budget: float | None = None,
    targets: TensorLike | None = None,
    target_noise: TensorLike | None = None,
) -> Candidates:
    points = as_pool(candidates, name)
    size, spacing = as_count(size, "size"), as_spacing(min_spacing)
    require_flag(replace, "replace")
    if replace and spacing:
        raise ValueError(
            f"replace=True allows repeats, which min_spacing={spacing:g} rules out. Drop one."
        )
    variances = as_noise(noise, "noise", points, batched=False).detach()
    like = points[:1].double()
    criterion = make_criterion(kernel, like, variances, given, given_noise, targets, target_noise)
    limits = Limits(bool(replace), spacing, *_costs_and_budget(costs, budget, points))

    ruled_out = {"forbidden": _forbidden_mask(forbidden, points)}
    if spacing:
        close = limits.crowded(criterion.given.points, points)
        ruled_out[f"within min_spacing={spacing:g} of a given point"] = close
    if limits.costs is not None and limits.budgeted:
        ruled_out[f"dearer than budget={limits.budget:g}"] = limits.costs > limits.allowance
    barred = functools.reduce(torch.logical_or, ruled_out.values())
    counts = {why: int(mask.count_nonzero()) for why, mask in ruled_out.items()}
    return Candidates(points, variances, criterion, limits, size, barred, counts)


def require_enough(size: int, count: int, limits: Limits, ruled_out: dict[str, int]) -> None:
    # Under a budget the size is only a ceiling.
    if size <= count or (count and (limits.repeats or limits.budgeted)):
        return
    reasons = "; ".join(f"{number} {why}" for why, number in ruled_out.items() if number)
    supply = f"only {count} candidates are allowed ({reasons})"
    remedy = "Lower size, or pass replace=True to allow repeats." if count else "Add candidates."
    raise ValueError(
        f"size is {size}, but {supply if reasons else f'there are only {count} candidates'}. "
        + ("Lower size or min_spacing." if limits.spacing and count else remedy)
    )


def _forbidden_mask(forbidden: TensorLike | None, points: Tensor) -> Tensor:
    mask = torch.zeros(len(points), dtype=torch.bool, device=points.device)
    if forbidden is None:
        return mask
    marks = as_indices(forbidden, "forbidden", len(points), allow_mask=True)
    return mask.index_fill_(0, marks.to(points.device), True)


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
