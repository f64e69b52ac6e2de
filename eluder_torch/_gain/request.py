"""The checked arguments of one gain computation."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._covariance.lone import LoneKernel, lone_kernel
from .._covariance.recognise import Kernel, as_covariance, check_lone_kernel
from .._covariance.resolution import checked_resolution, require_resolved
from .._util.checks import (
    TensorLike,
    as_given_noise,
    as_noise,
    as_points,
    as_points_like,
    broadcast_batches,
    is_plain_variance,
    result_dtype,
)
from .._util.modes import under_transform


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


@dataclass(eq=False)
class LoneRequest:
    """The commonest call, before any value is checked: on small sets the checks cost the most.

    It has a lone RBF or Matérn kernel, one noise, nothing given, and no fault in its shapes.
    """

    kernel: LoneKernel
    x: Tensor  # in its own type
    noise: Tensor  # (1,)

    def checked(self) -> GainRequest:
        points = as_points(self.x, "x").double()
        check_lone_kernel(self.kernel)
        covariance, nothing = self.kernel.covariance(), points.new_empty(0, points.shape[-1])
        require_resolved(covariance, self.x, "x")
        return GainRequest(covariance, points, self.noise, nothing, self.noise, strict=True)


def is_plain_call(x: Tensor, noise: Any) -> bool:
    """Whether x is sets of points and the noise one valid number, with nothing to convert."""
    if not is_plain_variance(noise) or under_transform():
        return False
    dense = x.is_floating_point() and x.layout == torch.strided
    return dense and x.ndim > 1 and x.numel() > 0 and not x.is_mps


def lone_request(x: Any, kernel: Any, noise: Any) -> LoneRequest | None:
    """None for a call of any other kind."""
    if not (isinstance(x, Tensor) and is_plain_call(x, noise)):
        return None
    if (lone := lone_kernel(kernel, x)) is None or lone.lengthscale.ndim > 2:
        return None
    batched = lone.outputscale is not None and lone.outputscale.ndim > 0
    return None if batched else LoneRequest(lone, x, as_noise(noise, "noise", x))
