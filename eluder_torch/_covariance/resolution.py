"""Refuse points whose own type is too coarse for the kernel, such as timestamps in float32."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.checks import as_tensor, extremes
from .._util.modes import traced, values_of
from .._util.operators import guard
from .forms import Covariance, Scale, select_columns

FAR = 1e5  # lengthscales from the origin, where float32's spacing is about 1% of one
_NARROW = (torch.float32, torch.float16, torch.bfloat16, np.float32, np.float16)
_CORRELATED = 8  # lengthscales, beyond which a small move of either point changes nothing
_FINE = 0.25  # of 1 and of a lengthscale: the widest spacing at which whole numbers are trusted
_MOST_ASKED = 1024  # points whose nearest neighbour is sought


def require_resolved(
    covariance: Covariance, value: Any, name: str, others: Iterable[Tensor] = ()
) -> None:
    """Raise if rounding `value` to its type has changed its covariances, or those with `others`.

    `value` is an argument as the user gave it, whose shape has been checked.
    """
    checked_resolution(torch.empty(0), covariance, value, name, others)


def checked_resolution(
    points: Tensor, covariance: Covariance, value: Any, name: str, others: Iterable[Tensor]
) -> Tensor:
    """`require_resolved` as a guard on `points`, which were made from `value`."""
    if traced() and isinstance(value, np.ndarray):
        value = as_tensor(value, name)
    if getattr(value, "dtype", None) in _NARROW and (scales := covariance.scales()):
        rounded, others = as_tensor(value, name), list(others)
        rounded = rounded[:, None] if rounded.ndim == 1 else rounded
        for scale in scales:
            points = _resolved(points, rounded, others, *scale, name)
    return points


@guard
def _resolved(
    later: Tensor,
    points: Tensor,
    others: list[Tensor],
    dims: Tensor | None,
    rates: Tensor,
    local: bool,
    name: str,
) -> None:
    if points.numel() == 0:
        return
    least, most = extremes(points)
    if max(-least, most) * extremes(rates)[1] > FAR:
        rows = [
            values_of(x).reshape(-1, points.shape[-1]).cpu().double() for x in (points, *others)
        ]
        _require_apart(Scale(dims, rates, local), torch.cat(rows), len(rows[0]), points.dtype, name)


def _require_apart(scale: Scale, rows: Tensor, count: int, dtype: torch.dtype, name: str) -> None:
    """The first `count` rows were rounded. That is harmless to those which have no neighbour."""
    from scipy.spatial import KDTree

    rows = select_columns(rows, None if scale.dims is None else scale.dims.cpu())
    rates = values_of(scale.rates).cpu().reshape(-1, scale.rates.shape[-1]).amax(0)
    if len(rates) not in (1, rows.shape[1]):  # lengths in some other space than the points'
        return
    own = rows[:count]
    largest = own.abs().amax(0)
    spacings = largest.log2().floor().exp2() * torch.finfo(dtype).eps
    # Counts and codes are exact: a column is whole although its type has room for fractions.
    exact = (own == own.round()).all(0) & (spacings * rates.clamp_min(1) <= _FINE)
    spacings = spacings.masked_fill(exact, 0)
    coarse = ((own.abs() * rates > FAR) & ~exact).any(1).nonzero()[:, 0]
    if len(coarse) == 0 or len(rows) == 1:
        return
    if scale.local:
        scaled = (rows / (_CORRELATED / rates + spacings)).numpy()
        asked = scaled[coarse[:: 1 + len(coarse) // _MOST_ASKED].numpy()]
        gaps = KDTree(scaled).query(asked, k=[2], p=float("inf"), distance_upper_bound=1)[0]
        if gaps.min() > 1:
            return
    column, kind = (spacings * rates).argmax(), str(dtype).removeprefix("torch.")
    raise ValueError(
        f"{name} is {kind} and reaches {largest[column]:.3g}, where {kind}'s spacing is "
        f"{spacings[column]:.3g}. That is too coarse for a kernel that varies over "
        f"{1 / rates.expand_as(spacings)[column]:.3g}. Create the points in float64, or subtract "
        f"an offset before they become {kind}: converting them afterwards restores nothing."
    )
