"""The checked arguments of one gain computation."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._covariance.recognise import Kernel, as_covariance
from .._covariance.resolution import checked_resolution
from .._util.checks import (
    TensorLike,
    as_given_noise,
    as_noise,
    as_points,
    as_points_like,
    broadcast_batches,
    result_dtype,
)


@dataclass(eq=False)
class GainRequest:
    """All tensors are float64, unless `narrow` was asked. Noise has shape (..., 1) or (..., n)."""

    covariance: Covariance
    x: Tensor
    noise: Tensor
    given: Tensor
    given_noise: Tensor
    strict: bool = False  # whether to refuse a value that rounding decides, or to estimate it
    batch: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.batch = broadcast_batches(
            x=self.x.shape[:-2],
            kernel=self.covariance.batch_shape,
            noise=self.noise.shape[:-1],
            given=self.given.shape[:-2],
            given_noise=self.given_noise.shape[:-1],
        )


def check_request(
    x: TensorLike,
    kernel: Kernel | None,
    noise: TensorLike,
    given: TensorLike | None,
    given_noise: TensorLike | None,
    *,
    fixed: bool = False,
    narrow: bool = False,
) -> tuple[GainRequest, torch.dtype]:
    """Return the request, and the dtype that its result should have.

    With `fixed`, or any given point, the kernel must be one fixed covariance. With `narrow`,
    features that have no kernel keep their own type.
    """
    if given is None and given_noise is not None:
        raise ValueError("given_noise is the noise of given, which is None. Pass both, or neither.")
    points = as_points(x, "x")
    dtype = result_dtype(points)
    if points.ndim == 2 and points.shape[0] == 0 and points.shape[1] == 1:
        # An empty list says nothing about the number of columns.
        columns = 1 if given is None else as_points(given, "given").shape[-1]
        points = points.expand(0, columns)
    variances = as_noise(noise, "noise", points)
    seen = as_points_like(given, "given", points, "x")
    covariance = as_covariance(kernel, points, once=not (fixed or seen.shape[-2]))
    points = checked_resolution(points, covariance, points, "x", [seen])
    seen = checked_resolution(seen, covariance, given, "given", [points])
    seen_variances = as_given_noise(given_noise, seen, variances)
    points = points if narrow and kernel is None else points.double()
    return GainRequest(covariance, points, variances, seen, seen_variances, strict=True), dtype
