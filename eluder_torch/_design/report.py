"""Turn a search's findings into a `Design`."""

import math

import torch
from torch import Tensor

from .._util.clock import Clock
from .._util.errors import PrecisionWarning, warn
from .bounds.certificate import Bounds
from .bounds.relaxation import Tangent
from .pool import Pool
from .result import ContinuousDesign, Design


def continuous_design(
    tangent: Tangent | None, allowed: Tensor | None, dtype: torch.dtype
) -> ContinuousDesign | None:
    if tangent is None:
        return None
    weights, order = tangent.at.weights.sort(descending=True, stable=True)
    order = order[weights > 1e-9]
    indices = None if allowed is None else allowed[tangent.support[order]]
    points = tangent.at.pool.points[order]
    return ContinuousDesign(points.to(dtype), indices, tangent.at.weights[order])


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
    if not chosen.criterion.incremental:
        gain = chosen.criterion.value(chosen.rows, chosen.noise).item()
        if not math.isfinite(gain):
            raise ValueError(
                f"criterion is {'infinite' if gain > 0 else 'NaN or -inf'} on the best design that "
                "was found. Make it finite on some designs of this size, or pass one as start."
            )
    elif rounding is None and len(chosen):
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
    upper[: len(chosen)] = upper[: len(chosen)].fmax(increments.cumsum(0))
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
