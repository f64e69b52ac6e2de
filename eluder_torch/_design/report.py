"""Turn a search's findings into a `Design`."""

import math
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from .._util.clock import Clock
from .._util.errors import PrecisionWarning, warn
from .bounds.certificate import Bounds
from .bounds.relaxation import Tangent
from .problem import Problem
from .result import ContinuousDesign, Design

D = TypeVar("D", Design, ContinuousDesign)


def continuous_design(problem: Problem, tangent: Tangent | None) -> ContinuousDesign | None:
    """`tangent` lies on the problem's pool, or in its box."""
    if tangent is None:
        return None
    weights, order = tangent.at.weights.sort(descending=True, stable=True)
    order = order[weights > 1e-9]
    indices = None if problem.indices is None else problem.indices[tangent.support[order]]
    found = ContinuousDesign(tangent.at.pool.points[order], indices, tangent.at.weights[order])
    return _for_the_user(found, problem)


def make_design(
    picked: Problem,
    bounds: Bounds,
    clock: Clock,
    *,
    rounding: float | None = None,
    continuous: ContinuousDesign | None = None,
) -> Design:
    """From the part that holds the picks, in order. `rounding` is for each of them, if known."""
    chosen, limits = picked.pool, picked.limits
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
            f"noise={chosen.noise.min().item():g} is so small beside the kernel's variance that "
            f"the proofs must allow for a gain_error of {error:.2g}. The upper bound still holds, "
            "but it is loose, and efficiency is low. Raise noise.",
            PrecisionWarning,
        )
    upper = bounds.values.clone()
    upper[: len(chosen)] = upper[: len(chosen)].fmax(increments.cumsum(0))
    design = Design(
        points=picked.points,
        indices=picked.indices,
        gain=gain,
        gain_error=error,
        upper_bound=max(bounds.final, gain),
        certificate=bounds.source,
        increments=increments,
        upper_bounds=upper,
        cost=None if limits.costs is None else math.fsum(limits.costs.tolist()),
        continuous=continuous,
        timed_out=clock.timed_out,
    )
    return _for_the_user(design, picked)


def _for_the_user(found: D, problem: Problem) -> D:
    """With points in the form in which the candidates came."""
    if problem.sparse is None:
        indices = found.indices if problem.indexed else None
        return replace(found, points=found.points.to(problem.dtype), indices=indices)
    assert found.indices is not None
    fields, device = (
        vars(found) | {"points": problem.sparse.rows(found.indices)},
        problem.sparse.device,
    )
    moved: dict[str, Any] = {k: v.to(device) for k, v in fields.items() if isinstance(v, Tensor)}
    return replace(found, **moved)
