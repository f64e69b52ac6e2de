"""The commonest compiled call, as one operator: a lone RBF or Matérn kernel with nothing given.

On small sets each check that is an operator, and each function that the compiler guards, costs as
much as the arithmetic. So compiled code finds the gain and its gradient first, and then asks once
whether the eager code has anything to add: an error, a warning, or a safer path.
"""

from typing import Any

import torch
from torch import Tensor

from .._covariance.forms import Stationary
from .._covariance.profiles import PROFILES
from .._covariance.recognise import check_lone_kernel, lone_base
from .._covariance.resolution import FAR, require_resolved
from .._covariance.shadow import profile_of, value_of
from .._numerics.linalg import diagonal, identity
from .._util.checks import as_points, as_tensor, result_dtype
from .._util.modes import surely_at_most, under_transform
from .._util.operators import Guess, opaque
from .fused import is_moderate
from .paths import solve
from .request import GainRequest

_GUESSED = 64, 16, 2**21  # points, columns and differences, beyond which products are faster


def is_lone(x: Any, kernel: Any, noise: Any) -> bool:
    """Whether traced code may call `lone_gain`, which leaves no fault in shapes to be named."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and x.numel() > 0):
        return False
    if type(noise) not in (float, int) or not 0 < noise < 1e300 or x.is_mps or under_transform():
        return False
    base = lone_base(kernel, x)
    scale = 0 if base is None or base is kernel else kernel.raw_outputscale.ndim
    return base is not None and base.raw_lengthscale.ndim == 2 and scale == 0


def lone_gain(x: Tensor, kernel: Any, noise: float) -> Tensor:
    base, batch = lone_base(kernel, x), x.shape[:-2]
    level = as_tensor(noise, "noise").to(x.device)
    scale = level.new_ones(()) if base is kernel else value_of(kernel, "outputscale", x.device)
    # With its own copy of each parameter, a set's gradient can be found in the forward pass.
    length = value_of(base, "lengthscale", x.device).expand(*batch, 1, -1)
    raw = base.raw_lengthscale.detach(), None if base is kernel else kernel.raw_outputscale.detach()
    return _lone_gain(x, length, scale.expand(*batch, 1, 1), level, *raw, profile_of(base).name)  # type: ignore[union-attr]


def _guess(
    x: Tensor,
    length: Tensor,
    scale: Tensor,
    noise: Tensor,
    raw_length: Tensor,
    raw_scale: Tensor | None,
    name: str,
) -> Guess | None:
    """The same arithmetic as the fused path's, from differences, in operations that fuse."""
    count, profile = x.shape[-2], PROFILES[name]
    if not (x.is_cpu and all(map(surely_at_most, (*x.shape[-2:], x.numel() * count), _GUESSED))):
        return None
    nugget, rates, points = noise / scale, length.reciprocal(), x.double()
    holds = (points.abs() * rates.amax(-1, keepdim=True) <= FAR).all() & (rates > 0).all()
    holds &= is_moderate(nugget, nugget, count).all()
    for raw in [raw_length] if raw_scale is None else [raw_length, raw_scale]:
        holds &= raw.isfinite().all()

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


@opaque(lambda x, *_: x.new_empty(x.shape[:-2], dtype=result_dtype(x)), _guess)
def _lone_gain(
    x: Tensor,
    length: Tensor,
    scale: Tensor,
    noise: Tensor,
    raw_length: Tensor,
    raw_scale: Tensor | None,
    name: str,
) -> Tensor:
    points = as_points(x, "x").double()
    own = (0,) * (x.ndim - 2)
    check_lone_kernel(length[own], scale[own][0, 0], raw_length, raw_scale)
    kernel = Stationary(PROFILES[name], length.reciprocal(), scale[..., 0, 0], None)
    require_resolved(kernel, x, "x")
    nothing = points.new_empty(0, x.shape[-1])
    request = GainRequest(kernel, points, noise[None], nothing, noise[None], strict=True)
    return solve(request)[0].to(result_dtype(x))
