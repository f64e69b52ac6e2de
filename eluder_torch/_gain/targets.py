"""The information that a design gives about a set of target points."""

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._covariance.recognise import Kernel
from .._covariance.resolution import checked_resolution
from .._util.checks import TensorLike, as_noise, as_points_like, broadcast_batches
from .._util.devices import hands_back
from .compilable import compilable
from .functional import gain_of
from .request import GainRequest, check_request


def as_targets(
    targets: TensorLike,
    target_noise: TensorLike | None,
    covariance: Covariance,
    like: Tensor,
    *,
    batched: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the target points and their noise, which defaults to their total prior variance."""
    points = as_points_like(targets, "targets", like, "the design", batched=batched)
    if points.shape[-2] == 0:
        raise ValueError("targets is empty. Pass the points whose values matter, one a row.")
    points = checked_resolution(points, covariance, targets, "targets", [like])
    if target_noise is not None:
        return points, as_noise(target_noise, "target_noise", points, batched=batched)
    total = covariance.diagonal(points).sum(-1, keepdim=True)
    return points, total.clamp_min(1e-300)


@compilable
@hands_back("x")
def target_gain(
    x: TensorLike,
    targets: TensorLike,
    *,
    kernel: Kernel | None = None,
    noise: TensorLike,
    target_noise: TensorLike | None = None,
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
) -> Tensor:
    """Return the information, in the units of `information_gain`, that `x` gives about `targets`.

    It is log det(I + Σ/target_noise) less the same after observing `x`, where Σ is the covariance
    of the function at the targets. It is differentiable, and in general not submodular.

    Args:
        x: Points, shape (..., n, d). A vector is n points on a line.
        targets: The points whose values matter, shape (..., t, d).
        kernel: Any GPyTorch kernel. None is the inner product of the rows.
        noise: The noise variance: a number, one value a point (..., n), or one a batch (..., 1).
        target_noise: The variance below which errors at the targets stop mattering: a number, or
            shape (..., t). Near 0, the gain is the information about the exact values. The
            default is the sum of the targets' prior variances. Then the gain follows the share of
            that variance which the design removes, which is what a map of the region needs.
        given: Points already observed, shape (..., m, d). Only what `x` adds is counted.
        given_noise: Their noise variance: a number, (..., m) or (..., 1). It defaults to `noise`,
            unless that is per point.

    Returns:
        The gain in nats, shape (...), exact up to float64 rounding.

    Examples:
        >>> near, far = [[0.1]], [[0.9]]
        >>> options = {"targets": [[0.0]], "kernel": et.kernels.RBF(0.2), "noise": 0.01}
        >>> bool(et.target_gain(near, **options) > et.target_gain(far, **options))
        True
    """
    request, dtype = check_request(x, kernel, noise, given, given_noise, fixed=True)
    aims, aim_noise = as_targets(targets, target_noise, request.covariance, request.x)
    batch = broadcast_batches(
        given=request.given.shape[:-2],
        given_noise=request.given_noise.shape[:-1],
        targets=aims.shape[:-2],
        target_noise=aim_noise.shape[:-1],
    )
    parts = ((request.given, request.given_noise), (aims, aim_noise))
    knowing_targets = GainRequest(
        request.covariance,
        request.x,
        request.noise,
        given=torch.cat([points.expand(*batch, -1, -1) for points, _ in parts], -2),
        given_noise=torch.cat([var.expand(*batch, points.shape[-2]) for points, var in parts], -1),
        strict=True,
    )
    return (gain_of(request) - gain_of(knowing_targets)).to(dtype)
