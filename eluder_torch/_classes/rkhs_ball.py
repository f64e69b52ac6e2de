"""The ball of a kernel's RKHS."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, as_scalar_covariance, require_kernel
from .._covariance.resolution import require_resolved
from .._dimension.function_class import FunctionClass, Regression
from .._dimension.searches.ball import bracket_ball
from .._dimension.searches.findings import Findings, Search
from .._dimension.sizes import Cover, Extent, Potential
from .._dimension.width import width
from .._dimension.witness import KernelWitness, Witness
from .._util.checks import TensorLike, as_points, as_scale
from .ball_regression import BallRegression


@dataclass(frozen=True, eq=False)
class RKHSBall(FunctionClass):
    """The functions of RKHS norm at most `radius`: {f : ‖f‖ₖ ≤ S}.

    Args:
        kernel: A GPyTorch kernel with one output. None gives x ↦ ⟨θ, x⟩ with ‖θ‖ ≤ radius.
        radius: The bound S on the norm. Only ε/S matters to the dimension.

    Examples:
        >>> ball = et.RKHSBall(et.kernels.RBF(0.2), radius=1.0)
        >>> et.eluder_dimension(ball, [0.0, 0.5, 1.0], epsilon=0.5).lower
        3
    """

    kernel: Kernel | None = None
    radius: float = 1.0
    _STORED_AS, _KEEPS_MEMORY_LIMIT = "RKHSBall", True

    def __post_init__(self) -> None:
        require_kernel(self.kernel)
        object.__setattr__(self, "radius", as_scale(self.radius, "radius"))

    def width(self, x: TensorLike, given: TensorLike | None, epsilon: float) -> Tensor:
        """Return the exact, differentiable `et.width` for this kernel and radius.

        Args:
            x: Query points, shape (m, d). Each is taken on its own.
            given: The history, shape (n, d). It may be empty or None.
            epsilon: How closely the two functions agree on the history, in Euclidean norm.

        Returns:
            The widths, shape (m,).

        Examples:
            >>> et.RKHSBall().width([[2, 0]], [[1, 0]], 0.1).round(decimals=6).tolist()
            [0.2]
        """
        return width(x, kernel=self.kernel, given=given, epsilon=epsilon, radius=self.radius)

    def _inputs(self, x: TensorLike, name: str) -> Tensor:
        points = as_points(x, name, batched=False).detach()
        if points.dtype != torch.float64:
            require_resolved(as_scalar_covariance(self.kernel, points), points, name)
        return points.double()

    def _bracket(self, domain: Any, search: Search) -> Findings:
        return bracket_ball(self.kernel, self.radius, domain, search)

    def _read_witness(self, stored: dict[str, Any], points: Tensor) -> Witness:
        covariance = as_scalar_covariance(self.kernel, points)
        return KernelWitness(stored["coefficients"], stored["centres"], covariance)

    def _fingerprint(self, witness: KernelWitness, probe: Tensor) -> list[Tensor]:
        gram = witness._covariance.matrix(probe.double())  # the kernel as it was when measured
        return [gram.new_tensor([self.radius, 1, 0]), gram]

    def _potential(self, extent: Extent, epsilon: float, as_printed: bool) -> Potential | None:
        ratio = 2 * extent.norm * self.radius / epsilon
        return Potential(2, extent.dim, 3, ratio) if self.kernel is None else None

    def _cover(self, extent: Extent) -> Cover:
        if self.kernel is None:
            return Cover(extent.dim, self.radius * extent.norm, 1)
        if extent.points is None:
            return Cover(math.inf, math.inf, 1)
        prior = as_scalar_covariance(self.kernel, extent.points).diagonal(extent.points)
        return Cover(extent.size, self.radius * math.sqrt(max(prior.tolist(), default=0)), 1)

    def _regression(self, x: Tensor, weights: Tensor, generator: torch.Generator) -> Regression:
        return BallRegression(as_scalar_covariance(self.kernel, x), self.radius, x, weights)
