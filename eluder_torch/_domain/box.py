"""A continuous or mixed domain, with its constraints."""

import copy
import math
import reprlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._util.checks import TensorLike, as_count, as_points, as_tensor, require_finite, result_dtype
from .._util.modes import detached

LINEAR_TOLERANCE = 1e-9  # relative to how far a constraint's terms can vary


class Box:
    """The points with lower ≤ x ≤ upper that meet every constraint.

    Args:
        lower: One number a column, shape (d,). A column with lower equal to upper is fixed.
        upper: The upper bounds, shape (d,).
        equalities: (A, b), for A·x = b. A has one row a constraint.
        inequalities: (A, b), for A·x ≤ b.
        constraint: A differentiable function from float64 points (n, d) to (n,) or (n, k).
            A point is allowed where every value is at most 0.
        levels: The only values that some columns may take, as {column: values}.

    Examples:
        >>> mixture = et.Box([0, 0, 0], [1, 1, 1], equalities=([1, 1, 1], 1))
        >>> mixture.contains([[0.2, 0.3, 0.5], [0.2, 0.3, 0.6]]).tolist()
        [True, False]
    """

    @detached
    def __init__(
        self,
        lower: TensorLike,
        upper: TensorLike,
        *,
        equalities: tuple[TensorLike, TensorLike] | None = None,
        inequalities: tuple[TensorLike, TensorLike] | None = None,
        constraint: Callable[[Tensor], Tensor] | None = None,
        levels: Mapping[int, TensorLike] | None = None,
    ) -> None:
        low, high = _vector(lower, "lower"), _vector(upper, "upper")
        if low.shape != high.shape:
            raise ValueError(
                f"lower has {len(low)} entries and upper {len(high)}. Give both one a column."
            )
        self.lower, self.upper = low.double().clone(), high.to(low.device).double().clone()
        for column in (self.lower > self.upper).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"The box is empty: lower[{column}] is {low[column]:g}, above upper[{column}], "
                f"{high[column]:g}. Swap them."
            )
        if constraint is not None and not callable(constraint):
            raise TypeError(f"constraint is {reprlib.repr(constraint)}. Pass a function.")
        self.constraint = constraint
        self.equalities = self._linear(equalities, "equalities")
        self.inequalities = self._linear(inequalities, "inequalities")
        self.levels = dict(self._level(*entry) for entry in (levels or {}).items())
        self._implied = self._implied_bounds()
        # Rounding to float32 would break constraints and levels, so those keep float64.
        plain = not (self._constrained or self.levels) and low.dtype == high.dtype
        self._dtype = result_dtype(low) if plain else torch.float64

    @property
    def dim(self) -> int:
        """The number of columns."""
        return len(self.lower)

    @property
    def _constrained(self) -> bool:
        return bool(len(self.equalities[1]) or len(self.inequalities[1]) or self.constraint)

    @property
    def _free(self) -> Tensor:
        """Which columns vary continuously."""
        free = self.upper > self.lower
        free[list(self.levels)] = False
        return free

    def __repr__(self) -> str:
        extras = {
            "equalities": len(self.equalities[1]),
            "inequalities": len(self.inequalities[1]),
            "nonlinear constraints": int(self.constraint is not None),
            "columns with levels": len(self.levels),
        }
        listed = "".join(f", {name}: {count}" for name, count in extras.items() if count)
        return f"Box({self.lower.tolist()}, {self.upper.tolist()}{listed})"

    @detached
    def contains(self, x: TensorLike) -> Tensor:
        """Which points are allowed. Linear constraints hold to 1 part in 10⁹.

        Args:
            x: Points, shape (..., n, d).

        Returns:
            A boolean tensor, shape (..., n).
        """
        points = as_points(x, "x").to(self.lower)
        self._require_columns(points, "x")
        inside = ((points >= self.lower) & (points <= self.upper)).all(-1)
        for column, values in self.levels.items():
            inside &= torch.isin(points[..., column], values)
        matrix, right = self.equalities
        inside &= ((points @ matrix.T - right).abs() <= self._slack(matrix)).all(-1)
        matrix, right = self.inequalities
        inside &= (points @ matrix.T - right <= self._slack(matrix)).all(-1)
        if self.constraint is not None and inside.any():
            inside[inside.clone()] = (self._constraint_values(points[inside]) <= 0).all(-1)
        return inside

    def _require_columns(self, points: Tensor, name: str) -> None:
        if points.shape[-1] != self.dim:
            raise ValueError(
                f"{name} has shape {tuple(points.shape)} but the box has {self.dim} columns. "
                "Pass one row a point."
            )

    def _slack(self, matrix: Tensor) -> Tensor:
        lower, upper = self._implied
        largest = torch.maximum(lower.abs(), upper.abs())
        return matrix.abs() @ (LINEAR_TOLERANCE * (upper - lower) + 1e-12 * largest)

    def _half_spaces(self) -> tuple[Tensor, Tensor]:
        """All linear constraints as A·x ≤ b."""
        (equal, limit), (matrix, right) = self.equalities, self.inequalities
        return torch.cat([matrix, equal, -equal]), torch.cat([right, limit, -limit])

    def _implied_bounds(self) -> tuple[Tensor, Tensor]:
        """Bounds that the linear constraints imply, rounded outwards.

        A generous bound such as 1e9 would otherwise set the scale of tolerances and searches.
        """
        matrix, right = self._half_spaces()
        lower, upper, free = self.lower, self.upper, self._free
        for _ in range(8 if len(right) else 0):
            least = torch.minimum(matrix * lower, matrix * upper)
            spare = right - least.sum(1) + 1e-14 * (right.abs() + least.abs().sum(1))
            if (spare < 0).any():  # an empty region, which a search reports
                break
            reach = (spare[:, None] + least) / matrix
            upper = upper.minimum(reach.where((matrix > 0) & free, math.inf).amin(0))
            lower = lower.maximum(reach.where((matrix < 0) & free, -math.inf).amax(0))
        return (self.lower, self.upper) if (lower > upper).any() else (lower, upper)

    def _tightened(self) -> "Box":
        """The same region, within its implied bounds."""
        box = copy.copy(self)
        box.lower, box.upper = self._implied
        return box

    def _constraint_values(self, points: Tensor) -> Tensor:
        assert self.constraint is not None
        values = self.constraint(points)
        if not isinstance(values, Tensor) or values.shape[:1] != (len(points),):
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"constraint returned {got} for points of shape {tuple(points.shape)}. "
                "Make it return a tensor with one value, or one row of values, a point."
            )
        if not values.is_floating_point():
            raise TypeError(
                f"constraint returned {values.dtype}. Return a number that is at most 0 where "
                "a point is allowed, such as x.norm(dim=-1) - 1."
            )
        return values.reshape(len(points), math.prod(values.shape[1:])).double()

    def _linear(
        self, pair: tuple[TensorLike, TensorLike] | None, name: str
    ) -> tuple[Tensor, Tensor]:
        if pair is None:
            return self.lower.new_empty(0, self.dim), self.lower.new_empty(0)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} is {reprlib.repr(pair)}. Pass a pair (A, b).")
        matrix = torch.atleast_2d(as_tensor(pair[0], name)).to(self.lower, copy=True)
        right = torch.atleast_1d(as_tensor(pair[1], name)).to(self.lower, copy=True)
        if right.ndim != 1 or matrix.shape != (len(right), self.dim):
            raise ValueError(
                f"{name} has A of shape {tuple(matrix.shape)} and b of shape "
                f"{tuple(right.shape)}. Give A one row of {self.dim} numbers for each entry of b."
            )
        require_finite(torch.cat([matrix, right[:, None]], 1), name, "Use finite numbers.")
        return matrix, right

    def _level(self, column: int, values: TensorLike) -> tuple[int, Tensor]:
        column = as_count(column, "A key of levels")
        if column >= self.dim:
            raise ValueError(f"levels names column {column}. Use 0 to {self.dim - 1}.")
        allowed = _vector(values, f"levels[{column}]").to(self.lower).unique()
        if allowed[0] < self.lower[column] or allowed[-1] > self.upper[column]:
            raise ValueError(
                f"levels[{column}] is {allowed.tolist()}, outside the bounds "
                f"[{self.lower[column]:g}, {self.upper[column]:g}]. Widen them."
            )
        return column, allowed


def _vector(value: TensorLike, name: str) -> Tensor:
    vector: Tensor = torch.atleast_1d(as_tensor(value, name))
    if vector.ndim != 1 or len(vector) == 0:
        raise ValueError(f"{name} has shape {tuple(vector.shape)}. Pass a list of numbers.")
    require_finite(vector, name, "Use finite numbers.")
    return vector
