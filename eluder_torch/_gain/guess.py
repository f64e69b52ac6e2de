"""The gain of a few points under a lone RBF or Matérn kernel, in operations that compile well.

On small sets each check that is an operator costs as much as the arithmetic. So compiled code
finds the gain and its gradient first, and then asks once whether the eager code has anything to
add: an error, a warning, or a safer path.
"""

import torch
from torch import Tensor

from .._covariance.profiles import PROFILES
from .._covariance.resolution import FAR
from .._numerics.linalg import diagonal, identity
from .._util.checks import result_dtype
from .._util.modes import surely_at_most
from .._util.opaque import Guess
from .fused import is_moderate

_GUESSED = 64, 16, 2**21  # points, columns and differences, beyond which products are faster


def guess_lone_gain(
    x: Tensor,
    length: Tensor,
    scale: Tensor,
    noise: Tensor,
    raw: list[Tensor],
    name: str,
) -> Guess | None:
    """The same arithmetic as the fused path's, from differences, with nothing read."""
    count, profile = x.shape[-2], PROFILES[name]
    if not (x.is_cpu and all(map(surely_at_most, (*x.shape[-2:], x.numel() * count), _GUESSED))):
        return None
    nugget, rates, points = noise / scale, length.reciprocal(), x.double()
    holds = (points.abs() * rates.amax(-1, keepdim=True) <= FAR).all() & (rates > 0).all()
    holds &= is_moderate(nugget, nugget, count).all()
    for parameter in raw:
        holds &= parameter.isfinite().all()

    # A stack is a real copy, from which the compiler's innermost loops run along the points.
    columns = torch.stack(points.unbind(-1), -2)
    gaps = columns[..., :, None] - columns[..., None, :]  # (..., d, n, n)
    s = (gaps * rates.mT[..., None]).square().sum(-3)
    gram, slopes = profile.with_slope(profile.argument_(s))
    unit = identity(count, gram)
    lower = torch.linalg.cholesky_ex((gram + nugget * unit).where(holds, unit).mT).L
    gain = (diagonal(lower).square() / nugget[..., 0]).log().sum(-1)
    inverse = torch.cholesky_inverse(lower).mT
    weights = inverse * slopes * (-4 * profile.slope_unit)
    by_x = (weights[..., None, :, :] * gaps).sum(-2).mT * rates.square()
    by_length = (by_x * (points[..., :1, :] - points) * rates).sum_to_size(length.shape)
    by_scale = (1 - nugget[..., 0] * diagonal(inverse)).sum(-1)[..., None, None] / scale
    return Guess(holds, gain.to(result_dtype(x)), [by_x.to(x.dtype), by_length, by_scale])
