"""The one test of whether rounding shows in a gain, which every route to a gain applies."""

import math

from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._util.errors import PrecisionWarning, warn

VISIBLE = 1e-4  # nats of estimated rounding error
TOLERATED = 1e-3  # nats for each point, in a result that has no field for its error
RESOLVED_TRACE = (VISIBLE / ROUNDOFF) ** 2  # up to which `feature_error` is not visible
OTHER_LOSSES = (
    "Digits are also lost if the kernel's own code uses float32, or if points lie very far from "
    "the origin; then subtract an offset."
)


def gram_error(cancellation: Tensor, lost: float) -> float:
    """Estimate the error of a gain from a Gram matrix whose entries are off by `lost`.

    `cancellation` (..., n) is each diagonal entry of K + noise·I over its Cholesky pivot.
    """
    return (2 * ROUNDOFF + lost) * cancellation.sum(-1).max().item()


def feature_error(trace: float) -> float:
    """The same for explicit features, which are never squared. `trace` is Σ‖x‖²/noise."""
    return ROUNDOFF * math.sqrt(trace)


def check_precision(
    error: float, noise: Tensor | None = None, *, points: int | None = None
) -> bool:
    """Warn if an estimated `error` is visible, and return whether it is.

    A caller whose result cannot state its error gives its number of `points`, and is refused if
    the error is more than slight.
    """
    if error <= VISIBLE:
        return False
    subject = "noise" if noise is None else f"noise={noise.min().item():g}"
    if points is not None and not error <= TOLERATED * points:
        raise ValueError(
            f"{subject} is too small for float64 beside the kernel's variance, so rounding would "
            f"count as information. Raise noise. {OTHER_LOSSES}"
        )
    nearly = "nearly " if error < 1 else ""
    digits = f", good to about {error:.0e} nats" if error < 1 else ""
    warn(
        f"{subject} is {nearly}too small for float64 beside the kernel's variance, so rounding can "
        f"count as information, and gains are estimates{digits}. Raise noise.",
        PrecisionWarning,
    )
    return True
