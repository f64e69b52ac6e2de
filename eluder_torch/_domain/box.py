"""A continuous or mixed domain, with its constraints."""

import copy
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from .._util.checks import (
    TensorLike,
    as_count,
    as_number,
    as_points,
    as_tensor,
    require_finite,
    result_dtype,
)
from .._util.modes import detached
from .steps import Steps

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
        steps: {column: step}, for columns that take only lower, lower + step, … up to upper. A
            step of 1 from a whole number gives integers. Values are the decimals as typed.
        log: Columns to search on a log scale. Their bounds must be positive. Kernels, steps,
            constraints and results all stay in your own units.
        at_most: (columns, k). In any one point, no more than k of those columns are above their
            lower bound.

    Examples:
        >>> mixture = et.Box([0, 0, 0], [1, 1, 1], equalities=([1, 1, 1], 1))
        >>> mixture.contains([[0.2, 0.3, 0.5], [0.2, 0.3, 0.6]]).tolist()
        [True, False]
        >>> doses = et.Box([0, 0], [1, 1], steps={0: 0.1, 1: 0.25}, at_most=([0, 1], 1))
        >>> doses.contains([[0.3, 0], [0.35, 0], [0.3, 0.25]]).tolist()
        [True, False, False]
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
        steps: Mapping[int, float] | None = None,
        log: Iterable[int] | None = None,
        at_most: tuple[Iterable[int], int] | None = None,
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
        self._steps = self._checked_steps({} if steps is None else steps, low, high)
        for column, grid in self._steps.items():
            self.lower[column], self.upper[column] = grid.lower, grid.upper
        self.log = self._checked_log(() if log is None else log)
        self.at_most = None if at_most is None else self._checked_at_most(at_most)
        # A column above this counts towards at_most. It stays when the bounds are tightened.
        self._unused = self.lower.where(
            self._mask(self.at_most[0] if self.at_most else ()), math.inf
        )
        self._implied = self._implied_bounds()
        # Rounding to float32 would break constraints and levels, so those keep float64.
        plain = not (self._constrained or self._discrete) and low.dtype == high.dtype
        self._dtype = result_dtype(low) if plain else torch.float64

    @property
    def dim(self) -> int:
        """The number of columns."""
        return len(self.lower)

    @property
    def steps(self) -> dict[int, float]:
        """The step of each column that has one."""
        return {column: grid.step for column, grid in self._steps.items()}

    @property
    def _constrained(self) -> bool:
        return bool(len(self.equalities[1]) or len(self.inequalities[1]) or self.constraint)

    @property
    def _discrete(self) -> bool:
        """Whether some moves are jumps, which a gradient cannot make."""
        return bool(self.levels or self._steps or self.at_most)

    @property
    def _free(self) -> Tensor:
        """Which columns vary continuously."""
        free = self.upper > self.lower
        free[[*self.levels, *self._steps]] = False
        return free

    @property
    def _ranged(self) -> Tensor:
        """Which columns vary continuously or by steps."""
        return (self.upper > self.lower) & ~self._mask(self.levels)

    def _mask(self, columns: Iterable[int]) -> Tensor:
        mask = torch.zeros_like(self.lower, dtype=torch.bool)
        mask[list(columns)] = True
        return mask

    def __repr__(self) -> str:
        extras = {
            "equalities": len(self.equalities[1]),
            "inequalities": len(self.inequalities[1]),
            "nonlinear constraints": int(self.constraint is not None),
            "columns with levels": len(self.levels),
            "steps": self.steps,
            "log": list(self.log),
            "at most": self.at_most and f"{self.at_most[1]} of {list(self.at_most[0])}",
        }
        listed = "".join(f", {name}: {count}" for name, count in extras.items() if count)
        return f"Box({self.lower.tolist()}, {self.upper.tolist()}{listed})"

    @detached
    def contains(self, x: TensorLike) -> Tensor:
        """Which points are allowed. Linear constraints hold to 1 part in 10⁹.

        A value that is a step but for rounding, such as 3 × 0.1, counts as that step.

        Args:
            x: Points, shape (..., n, d).

        Returns:
            A boolean tensor, shape (..., n).
        """
        points = as_points(x, "x")
        self._require_columns(points, "x")
        points = self._unrounded(points)
        inside = ((points >= self.lower) & (points <= self.upper)).all(-1)
        for column, values in self.levels.items():
            inside &= torch.isin(points[..., column], values)
        for column, grid in self._steps.items():
            inside &= points[..., column] == grid.nearest(points[..., column])
        if self.at_most is not None:
            inside &= (points > self._unused).sum(-1) <= self.at_most[1]
        matrix, right = self.equalities
        inside &= ((points @ matrix.T - right).abs() <= self._slack(matrix, points)).all(-1)
        matrix, right = self.inequalities
        inside &= (points @ matrix.T - right <= self._slack(matrix, points)).all(-1)
        if self.constraint is not None and inside.any():
            inside[inside.clone()] = (self._constraint_values(points[inside]) <= 0).all(-1)
        return inside

    def _unrounded(self, x: Tensor) -> Tensor:
        """In float64, with the values that are steps but for rounding made exact."""
        points, rounding = x.to(self.lower, copy=bool(self._steps)), 4 * torch.finfo(x.dtype).eps
        for column, grid in self._steps.items():
            values = points[..., column]
            near = grid.nearest(values)
            allowed = (rounding * near.abs()).clamp(1e-9 * grid.step, 0.01 * grid.step)
            points[..., column] = near.where((values - near).abs() <= allowed, values)
        return points

    def _nearest(self, points: Tensor) -> Tensor:
        """The nearest values that each column may take, whatever the constraints."""
        points = points.clamp(self.lower, self.upper)
        for column in (*self.levels, *self._steps):
            points[..., column] = self._nearest_value(column, points[..., column])
        return points

    def _nearest_value(self, column: int, values: Tensor) -> Tensor:
        if column in self._steps:
            return self._steps[column].nearest(values)
        levels = self.levels[column]
        return levels[torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2)]

    def _between(self, start: Tensor, end: Tensor, share: Tensor | float) -> Tensor:
        """A share of the way from start to end, on each column's own scale. Exact at both ends."""
        points = torch.lerp(start, end, share)
        if self.log:
            log = list(self.log)
            first, last = start[..., log], end[..., log]
            part = torch.as_tensor(share).to(points).expand_as(points)[..., log]
            rise = last.log() - first.log()
            points[..., log] = torch.where(
                part < 0.5, first * (part * rise).exp(), last * ((part - 1) * rise).exp()
            )
        return points

    def _on_scale(self, points: Tensor) -> Tensor:
        """With logarithms in the `log` columns."""
        return points.log().where(self._mask(self.log), points) if self.log else points

    def _require_columns(self, points: Tensor, name: str) -> None:
        if points.shape[-1] != self.dim:
            raise ValueError(
                f"{name} has shape {tuple(points.shape)} but the box has {self.dim} columns. "
                "Pass one row a point."
            )

    def _slack(self, matrix: Tensor, points: Tensor | None = None) -> Tensor:
        """How far each constraint may be missed at `points`; with none, at any point."""
        lower, upper = self._implied
        largest = torch.maximum(lower.abs(), upper.abs())
        each = LINEAR_TOLERANCE * (upper - lower) + 1e-12 * largest
        if self.log and points is not None:  # or the top decade's slack would swallow the lowest
            own = each.minimum(LINEAR_TOLERANCE * points.abs())
            return own.where(self._mask(self.log), each) @ matrix.abs().T
        return matrix.abs() @ each

    def _half_spaces(self) -> tuple[Tensor, Tensor]:
        """All linear constraints as A·x ≤ b."""
        (equal, limit), (matrix, right) = self.equalities, self.inequalities
        return torch.cat([matrix, equal, -equal]), torch.cat([right, limit, -limit])

    def _implied_bounds(self) -> tuple[Tensor, Tensor]:
        """Bounds that the linear constraints imply, rounded outwards.

        A generous bound such as 1e9 would otherwise set the scale of tolerances and searches.
        """
        matrix, right = self._half_spaces()
        lower, upper, free = self.lower, self.upper, self._ranged
        for _ in range(8 if len(right) else 0):
            least = torch.minimum(matrix * lower, matrix * upper)
            spare = right - least.sum(1) + 1e-14 * (right.abs() + least.abs().sum(1))
            if (spare < 0).any():  # an empty region, which a search reports
                break
            reach = (spare[:, None] + least) / matrix
            upper = upper.minimum(reach.where((matrix > 0) & free, math.inf).amin(0))
            lower = lower.maximum(reach.where((matrix < 0) & free, -math.inf).amax(0))
        if (lower > upper).any():
            lower, upper = self.lower, self.upper
        stepped = self._mask(self._steps)
        return self._nearest(lower).where(stepped, lower), self._nearest(upper).where(
            stepped, upper
        )

    def _tightened(self) -> "Box":
        """The same region, within its implied bounds."""
        box = copy.copy(self)
        box.lower, box.upper = self._implied
        return box

    def _without_steps(self, columns: Iterable[int]) -> "Box":
        """The larger region in which these columns are continuous."""
        box, dropped = copy.copy(self), set(columns)
        box._steps = {c: grid for c, grid in self._steps.items() if c not in dropped}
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
        column = self._column(column, "levels", "A key")
        allowed = _vector(values, f"levels[{column}]").to(self.lower).unique()
        if allowed[0] < self.lower[column] or allowed[-1] > self.upper[column]:
            raise ValueError(
                f"levels[{column}] is {allowed.tolist()}, outside the bounds "
                f"[{self.lower[column]:g}, {self.upper[column]:g}]. Widen them."
            )
        return column, allowed

    def _column(self, column: int, name: str, role: str) -> int:
        column = as_count(column, f"{role} of {name}")
        if column >= self.dim:
            raise ValueError(f"{name} names column {column}. Use 0 to {self.dim - 1}.")
        return column

    def _columns(self, columns: Iterable[int], name: str) -> tuple[int, ...]:
        if isinstance(columns, str | Mapping) or not isinstance(columns, Iterable):
            raise TypeError(
                f"{name} has {reprlib.repr(columns)} for its columns. Pass a list, as in [0, 2]."
            )
        listed = [self._column(column, name, "A column") for column in columns]
        if len(set(listed)) < len(listed):
            raise ValueError(f"{name} has the columns {listed}. Name each once, by its number.")
        return tuple(sorted(listed))

    def _checked_steps(
        self, steps: Mapping[int, float], low: Tensor, high: Tensor
    ) -> dict[int, Steps]:
        if not isinstance(steps, Mapping):
            raise TypeError(f"steps is {reprlib.repr(steps)}. Pass {{column: step}}.")
        checked = {}
        for key, value in steps.items():
            column = self._column(key, "steps", "A key")
            name, lower, upper = f"steps[{column}]", low[column].item(), high[column].item()
            step = as_number(value, name)
            if column in self.levels:
                raise ValueError(f"Column {column} has both levels and steps. Drop one.")
            if step < 1e-13 * max(abs(lower), abs(upper)):
                raise ValueError(
                    f"{name} is {step:g}, too fine for float64 between {lower:g} and {upper:g}. "
                    "Drop it, or measure the column from a nearer origin."
                )
            checked[column] = Steps(low[column], high[column], as_tensor(value, name))
            if checked[column].count == 1 and lower < upper:
                raise ValueError(
                    f"{name} is {step:g}, more than the range from {lower:g} to {upper:g}. Pass "
                    "the distance between values, not their number."
                )
        return checked

    def _checked_log(self, log: Iterable[int]) -> tuple[int, ...]:
        columns = self._columns(log, "log")
        for column in (column for column in columns if self.lower[column] <= 0):
            raise ValueError(
                f"log names column {column}, but lower[{column}] is {self.lower[column]:g}. "
                "A log scale needs positive bounds: raise it."
            )
        return columns

    def _checked_at_most(self, at_most: tuple[Iterable[int], int]) -> tuple[tuple[int, ...], int]:
        if not isinstance(at_most, tuple | list) or len(at_most) != 2:
            raise TypeError(f"at_most is {reprlib.repr(at_most)}. Pass a pair (columns, k).")
        return self._columns(at_most[0], "at_most"), as_count(at_most[1], "The k of at_most")


def _vector(value: TensorLike, name: str) -> Tensor:
    vector: Tensor = torch.atleast_1d(as_tensor(value, name))
    if vector.ndim != 1 or len(vector) == 0:
        raise ValueError(f"{name} has shape {tuple(vector.shape)}. Pass a list of numbers.")
    require_finite(vector, name, "Use finite numbers.")
    return vector
