"""Quadratic forms, as linear functions of x·xᵀ."""

import math

from torch import Tensor

from .._covariance.extra_kernels import Transformed
from .._dimension.sizes import Cover, Extent, Potential
from .matrix import FeatureClass
from .rkhs_ball import RKHSBall


def _outer_products(x: Tensor) -> Tensor:
    return (x[..., :, None] * x[..., None, :]).flatten(-2)


class QuadraticClass(FeatureClass):
    """x ↦ xᵀ·θ·x, with one square matrix θ for each output.

    Args:
        radius: The bound on θ.
        outputs: The number of outputs.
        norm: "frobenius" bounds all the matrices together, and "spectral" each on its own. A
            spectral ball is bracketed by the Frobenius balls inside and around it.

    Examples:
        >>> et.eluder_dimension(et.QuadraticClass(), [[1, 0], [0, 1], [1, 1]], epsilon=0.1).lower
        3
    """

    _STORED_AS = "QuadraticClass"
    _features = staticmethod(_outer_products)

    def _matrices(self, offsets: Tensor) -> Tensor:
        side = math.isqrt(offsets.shape[-1] // self.outputs)
        return offsets.reshape(len(offsets), self.outputs, side, side)

    def _stretch(self, dims: int) -> float:
        """The largest Frobenius norm in the unit ball, for matrices of that side."""
        return math.sqrt(dims * self.outputs) if self.norm == "spectral" else 1.0

    def _scalar_ball(self, outer_dims: int | None = None) -> RKHSBall:
        stretch = 1.0 if outer_dims is None else self._stretch(outer_dims)
        return RKHSBall(Transformed(_outer_products), self.radius * stretch)

    def _potential(self, extent: Extent, epsilon: float, as_printed: bool) -> Potential:
        p, ratio = extent.dim, 2 * extent.norm * self.radius / epsilon
        if as_printed:
            flaw = "It is stated for one output." * (self.outputs > 1)
            return Potential(3, p, 4 * p - 1, p * extent.norm * ratio, flaw)
        return Potential(3, p * (p + 1) / 2, 3, self._stretch(p) * extent.norm * ratio)

    def _cover(self, extent: Extent) -> Cover:
        count = self.outputs * extent.dim * (extent.dim + 1) / 2  # only θ's symmetric part counts
        reach = self._stretch(1) * self.radius * extent.norm * extent.norm
        return Cover(count, reach, self.outputs)
