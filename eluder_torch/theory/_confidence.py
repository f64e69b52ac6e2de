"""The least-squares estimate in a class, and the set of functions near it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._dimension.classes import FiniteClass, FunctionClass, RKHSBall, require_class
from .._dimension.parametric import LinearClass, ParametricClass, QuadraticClass
from .._util.checks import TensorLike, as_indices, as_points, as_tensor, require_finite
from .._util.modes import detached
from .._util.seeds import make_generator
from ._domains import as_size
from ._least_squares import BallFit, Fit, ParametricFit, TableFit
from ._results import Bound


@dataclass(frozen=True, eq=False)
class Widths:
    """At each point, the set's width lies between `lower` and `upper`, which may be infinite."""

    lower: Tensor
    upper: Tensor

    @property
    def exact(self) -> bool:
        return torch.allclose(self.lower, self.upper, rtol=1e-6, atol=0)


class ConfidenceSet:
    """{f in the class : Σ ‖f(xᵢ) − f̂(xᵢ)‖² ≤ β}, where f̂ is the least-squares estimate.

    Args:
        function_class: Any class that `eluder_dimension` takes.
        x: The observed points, one a row; for a `FiniteClass`, their indices.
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
        self._x = self._inputs(x).clone()
        targets = as_tensor(y, "y").to(self._x.device, torch.float64)
        require_finite(targets, "y")
        if targets.ndim not in (1, 2) or len(targets) != len(self._x):
            raise ValueError(
                f"y has shape {tuple(targets.shape)} but x has {len(self._x)} points. "
                "Pass one observation for each."
            )
        self._flat = targets.ndim == 1
        self._fit = self._fitted(targets[:, None] if self._flat else targets, make_generator(seed))
        self.exact = self._fit.exact

    def _inputs(self, x: TensorLike) -> Tensor:
        kind = self.function_class
        if isinstance(kind, FiniteClass):
            return as_indices(x, "x", kind.values.shape[1]).to(kind.values.device)
        if isinstance(kind, ParametricClass):
            return kind._inputs(x, "x")
        return as_points(x, "x", batched=False).detach().double()

    def _fitted(self, y: Tensor, generator: torch.Generator) -> Fit:
        kind, x = self.function_class, self._x
        outputs = kind.outputs
        if isinstance(kind, ParametricClass):
            outputs = kind._on_all(kind._centre(x)[None], x[:1]).shape[-1]
        if y.shape[1] != outputs:
            raise ValueError(
                f"y has {y.shape[1]} columns, but the class has {outputs} outputs. Match them."
            )
        if isinstance(kind, FiniteClass):
            return TableFit(kind, x, y)
        if isinstance(kind, LinearClass | QuadraticClass) and outputs == 1:
            inner, outer = (kind._scalar_ball(x.shape[1], outer=side) for side in (False, True))
            kind = inner if inner.radius == outer.radius else kind
        if isinstance(kind, RKHSBall):
            return BallFit(kind, x, y)
        assert isinstance(kind, ParametricClass)
        return ParametricFit(kind, x, y, generator)

    def _queries(self, x: TensorLike) -> Tensor:
        points = self._inputs(x)
        if points.shape[1:] != self._x.shape[1:]:
            raise ValueError(
                f"x has shape {tuple(points.shape)}, but the observed points have "
                f"{tuple(self._x.shape)}. Give both the same columns."
            )
        return points.to(self._x.device)

    @detached
    def estimate(self, x: TensorLike) -> Tensor:
        """f̂ at the points, in float64, shaped like `y`."""
        values = self._fit.predict(self._queries(x))
        return values[:, 0] if self._flat else values

    @detached
    def width(self, x: TensorLike) -> Widths:
        """The largest distance between two members at each point: Osband's Definition 4.

        It is exact for finite classes, and for RKHS and Frobenius balls with one output. Elsewhere
        the lower end is reached by a pair of members, and the upper is proved or infinite.
        """
        return Widths(*self._fit.widths(self._queries(x), min(self.beta, 1e200)))

    @detached
    def contains(self, member: int | TensorLike | Callable[[Tensor], TensorLike]) -> bool:
        """Whether a function is in the set, allowing one part in 10⁷ of f̂ for its rounding.

        Args:
            member: An index into a `FiniteClass`; parameters, of any shape, of a parametric
                class; or a function of the points, which is taken to be in the class.
        """
        kind, x = self.function_class, self._x
        if callable(member):
            values = as_tensor(member(x), "member(x)").to(x.device)
        elif isinstance(kind, FiniteClass):
            values = kind.values[as_indices(member, "member", len(kind.values))][:, x]
        elif isinstance(kind, ParametricClass):
            given = as_tensor(member, "member")
            require_finite(given, "member", "Pass finite parameters.")
            parameters, centre = given.reshape(1, -1).to(x.device, torch.float64), kind._centre(x)
            if parameters.numel() != len(centre):
                raise ValueError(
                    f"member has {parameters.numel()} entries. Pass {len(centre)} parameters."
                )
            if not kind._norms(parameters - centre) <= kind.radius * (
                1 + 8 * torch.finfo(given.dtype).eps
            ):
                return False
            values = kind._on_all(parameters, x)
        else:
            raise TypeError("member must be a function of the points for an RKHSBall. Pass one.")
        fitted = self._fit.predict(x)
        if values.numel() != fitted.numel():
            raise ValueError(
                f"member gives {values.numel()} values, not {fitted.numel()}. Give one an output."
            )
        distance = math.fsum((values.flatten() - fitted.flatten()).square().tolist())
        # f̂ is rounded, which would otherwise shut the truth out of a set with no noise.
        doubt = 0.0 if isinstance(kind, FiniteClass) else 1e-7 * float(fitted.norm())
        return math.sqrt(distance) <= math.sqrt(self.beta) + doubt

    def __repr__(self) -> str:
        return f"ConfidenceSet({len(self._x)} observations, beta={self.beta:g})"
