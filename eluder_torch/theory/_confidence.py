"""The least-squares estimate in a class, and the set of functions near it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._dimension.function_class import FunctionClass, require_class
from .._util.checks import TensorLike, as_tensor, require_finite
from .._util.modes import detached
from .._util.seeds import make_generator
from ._domains import as_size
from ._results import Bound


@dataclass(frozen=True, eq=False)
class Widths:
    """A bracket on a confidence set's width at each of some points.

    Attributes:
        lower: The width is at least this, shape (m,).
        upper: It is at most this, shape (m,). Infinity if nothing is proved.

    Examples:
        >>> near = et.theory.ConfidenceSet(et.FiniteClass([[0, 0], [0, 2]]), [0], [0.0], beta=1)
        >>> widths = near.width([0, 1])
        >>> widths.lower.tolist(), widths.exact
        ([0.0, 2.0], True)
    """

    lower: Tensor
    upper: Tensor

    @property
    def exact(self) -> bool:
        """Whether the ends meet at every point, to one part in a million."""
        return torch.allclose(self.lower, self.upper, rtol=1e-6, atol=0)


class ConfidenceSet:
    """{f in the class : Σ ‖f(xᵢ) − f̂(xᵢ)‖² ≤ β}, where f̂ is the least-squares estimate.

    Args:
        function_class: A built-in class.
        x: The observed points, shape (n, d); for a `FiniteClass`, their indices.
        y: The observations, shape (n,) or (n, outputs).
        beta: β, such as `beta_star`'s.
        seed: Seeds the searches that nonlinear classes need.

    Attributes:
        exact: Whether f̂ is the true minimiser. For a link, a network or a spectral ball it comes
            from a local search, and the guarantee of `beta_star` holds only if that found the best.

    Examples:
        >>> near = et.theory.ConfidenceSet(et.LinearClass(), [[1, 0]], [0.5], beta=0.01)
        >>> near.width([[1, 0]]).upper.round(decimals=6).tolist(), near.contains([0.55, 0.3])
        ([0.2], True)
    """

    @detached
    def __init__(
        self,
        function_class: FunctionClass,
        x: TensorLike,
        y: TensorLike,
        *,
        beta: float | Bound,
        seed: int = 0,
    ) -> None:
        require_class(function_class)
        self.function_class, self.beta = function_class, as_size(beta, "beta")
        self._x = function_class._inputs(x, "x").clone()
        targets = as_tensor(y, "y").to(self._x.device, torch.float64)
        require_finite(targets, "y")
        if targets.ndim not in (1, 2) or len(targets) != len(self._x):
            raise ValueError(
                f"y has shape {tuple(targets.shape)} but x has {len(self._x)} points. "
                "Pass one observation for each."
            )
        self._flat = targets.ndim == 1
        targets = targets[:, None] if self._flat else targets
        weights = targets.new_ones(len(targets))
        self._regression = function_class._regression(self._x, weights, make_generator(seed))
        if targets.shape[1] != (outputs := function_class._output_count(self._x)):
            raise ValueError(
                f"y has {targets.shape[1]} columns, and the class {outputs} outputs. Match them."
            )
        self._member, self.exact = self._regression.fit(targets), self._regression.exact

    @detached
    def estimate(self, x: TensorLike) -> Tensor:
        """Evaluate the least-squares estimate f̂.

        Args:
            x: Points, shape (m, d); for a `FiniteClass`, their indices.

        Returns:
            Float64 values, shape (m,) or (m, outputs) as `y` was.
        """
        points = self.function_class._inputs_like(x, "x", self._x)
        values = self._regression.at(points)(self._member)
        return values[:, 0] if self._flat else values

    @detached
    def width(self, x: TensorLike) -> Widths:
        """The largest distance between two members at each point: Osband's Definition 4.

        It is exact for finite classes, and for RKHS and Frobenius balls with one output. Elsewhere
        the lower end is reached by a pair of members, and the upper is proved or infinite.

        Args:
            x: Points, shape (m, d); for a `FiniteClass`, their indices.

        Returns:
            Both ends at each point.
        """
        points = self.function_class._inputs_like(x, "x", self._x)
        return Widths(*self._regression.set_widths(self._member, points, min(self.beta, 1e200)))

    @detached
    def contains(self, member: int | TensorLike | Callable[[Tensor], TensorLike]) -> bool:
        """Whether a function is in the set, allowing one part in 10⁷ of f̂ for its rounding.

        Args:
            member: An index into a `FiniteClass`; parameters, of any shape, of a parametric
                class; or a function of the points, which is taken to be in the class.

        Returns:
            Whether it is in the class and within β of f̂.
        """
        x = self._x
        values: Tensor | None
        if callable(member):
            values = as_tensor(member(x), "member(x)").to(x.device)
        elif (values := self.function_class._member_values(member, x)) is None:
            return False
        fitted = self._regression.at(x)(self._member)
        if values.numel() != fitted.numel():
            raise ValueError(
                f"member gives {values.numel()} values, not {fitted.numel()}. Give one an output."
            )
        distance = math.fsum((values.flatten() - fitted.flatten()).square().tolist())
        # f̂ is rounded, which would otherwise shut the truth out of a set with no noise.
        error = self._regression.rounding * float(fitted.norm())
        return math.sqrt(distance) <= math.sqrt(self.beta) + error

    def __repr__(self) -> str:
        return f"ConfidenceSet({len(self._x)} observations, beta={self.beta:g})"
