"""Turn a search's findings into a `Design`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._domain.limits import Limits
from .._util.clock import Clock
from .._util.errors import PrecisionWarning, warn
from .bounds.relaxation import Tangent
from .pool import Criterion, Pool
from .result import ContinuousDesign, Design
from .search.greedy import run_greedy


@dataclass
class Bounds:
    """The least bound so far for each size, and the source of the one at the full size."""

    values: Tensor
    source: str = "none"

    @classmethod
    def unknown(cls, size: int, like: Tensor) -> "Bounds":
        return cls(like.new_full((size,), math.inf))

    @property
    def final(self) -> float:
        return self.values[-1].item() if len(self.values) else 0.0

    def offer(self, values: Tensor | float, source: str) -> None:
        before = self.final
        self.values = self.values.clamp_max(values)
        if self.final < before * (1 - 1e-9):
            self.source = source

    def offer_target_information(self, pool: Pool) -> None:
        """No design can tell more about the targets than there is to know."""
        criterion = pool.criterion
        if criterion.targets is not None:
            aims = Pool.of(Criterion(criterion.covariance, criterion.given), *criterion.targets)
            state = aims.state(len(aims))
            total = state.add(slice(None)).sum().item()
            self.offer(total + len(aims) * state.rounding(), "target information")


def in_greedy_order(pool: Pool, picks: list[int]) -> list[int]:
    """Lemma 3.6: for plain gain, the increments never rise in this order."""
    picks = sorted(picks)
    order = run_greedy(pool.subset(pool.index(picks)), len(picks), Limits(), Clock()).picks
    return [picks[position] for position in order]


def continuous_design(
    tangent: Tangent | None, allowed: Tensor | None, dtype: torch.dtype
) -> ContinuousDesign | None:
    if tangent is None:
        return None
    weights, order = tangent.weights.sort(descending=True, stable=True)
    order = order[weights > 1e-9]
    indices = None if allowed is None else allowed[tangent.support[order]]
    points = tangent.state.pool.points[order]
    return ContinuousDesign(points.to(dtype), indices, tangent.weights[order])


def make_design(
    chosen: Pool,
    indices: Tensor | None,
    bounds: Bounds,
    dtype: torch.dtype,
    clock: Clock,
    *,
    rounding: float | None = None,
    cost: float | None = None,
    continuous: ContinuousDesign | None = None,
) -> Design:
    """The gain is recomputed from the points alone. `rounding` is for each point, if known."""
    increments = chosen.criterion.increments(chosen.rows, chosen.noise)
    gain = increments.sum().item()
    if rounding is None and len(chosen):
        state = chosen.state(len(chosen))
        state.add(slice(None))
        rounding = state.rounding()
    error = len(chosen) * rounding if rounding and len(chosen) else 0.0
    if error > max(0.01 * gain, 1e-7):
        warn(
            f"noise={chosen.noise.min().item():g} is too small for float64 to resolve beside "
            "the kernel's variance. The gain is an estimate, the search may miss better points, "
            "and the upper bound, which still holds, is loose. Raise noise.",
            PrecisionWarning,
        )
    upper = bounds.values.clone()
    upper[: len(chosen)].clamp_min_(increments.cumsum(0))
    return Design(
        points=chosen.points.to(dtype),
        indices=indices,
        gain=gain,
        gain_error=error,
        upper_bound=max(bounds.final, gain),
        certificate=bounds.source,
        increments=increments,
        upper_bounds=upper,
        cost=cost,
        continuous=continuous,
        timed_out=clock.timed_out,
    )
