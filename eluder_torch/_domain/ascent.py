"""Gradient ascent of a design inside a box, with SciPy's L-BFGS-B and SLSQP."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._util.clock import Clock
from .._util.modes import one_scipy_thread
from .box import Box
from .limits import Limits
from .tracker import well_spaced

Array = NDArray[np.float64]
Objective = Callable[[Tensor], Tensor]

_SLSQP_VARIABLES = 100  # its steps are cubic in this, so larger designs move a group at a time
_MARGIN = 1e-8  # nonlinear limits are aimed at from inside, so that the result meets them


class _OutOfTime(Exception):
    pass


class _Coordinates:
    """The continuous columns of some points, as a flat vector in the unit cube."""

    def __init__(self, box: Box, points: Tensor) -> None:
        self.box, self.points = box, points
        self.free: Tensor | slice = slice(None) if box._free.all() else box._free
        self.lower, self.upper = box.lower[self.free], box.upper[self.free]
        self.span = self.upper - self.lower
        self.start: Array = self.flat((points[:, self.free] - self.lower) / self.span)

    @staticmethod
    def flat(values: Tensor) -> Array:
        return values.detach().cpu().numpy().ravel()

    def decode(self, unit: Array) -> Tensor:
        points = self.points.clone()
        fractions = torch.tensor(unit).to(points).reshape(len(points), -1)
        # SLSQP stops a hair inside its bounds, which would show as 7e-16 in a plan.
        fractions = torch.where((fractions - 0.5).abs() > 0.5 - 1e-13, fractions.round(), fractions)
        inside = torch.lerp(self.lower, self.upper, fractions).clamp(self.lower, self.upper)
        points[:, self.free] = inside
        return points

    def gradient(self, value: Tensor, points: Tensor, **options: Any) -> Tensor:
        """Of `value` with respect to the unit coordinates, shape (points, free columns)."""
        if not value.requires_grad:
            return torch.zeros_like(points[:, self.free])
        (gradient,) = torch.autograd.grad(value, points, materialize_grads=True, **options)
        return gradient[:, self.free].nan_to_num(0.0, 0.0, 0.0) * self.span


def _minimise(
    loss: Objective,
    space: _Coordinates,
    constraints: list[dict[str, Any]] | None,
    steps: int,
    tolerance: float,
    clock: Clock,
) -> Tensor:
    from scipy.optimize import Bounds, minimize

    latest, unit_loss = [space.start], 1.0

    def value_and_gradient(unit: Array) -> tuple[float, Array]:
        if clock.expired():
            raise _OutOfTime
        with torch.enable_grad():
            points = space.decode(unit).requires_grad_()
            value = loss(points) / unit_loss
            return value.item(), space.flat(space.gradient(value, points))

    with one_scipy_thread(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Values in x were outside bounds")  # decode clamps
        try:
            if constraints is not None:
                # SLSQP's line search fails when the loss is far steeper than the constraints.
                unit_loss = max(1.0, float(np.abs(value_and_gradient(space.start)[1]).max()))
            options = {"maxiter": steps, "ftol": tolerance / unit_loss}
            found = minimize(
                value_and_gradient,
                space.start,
                jac=True,
                method="L-BFGS-B" if constraints is None else "SLSQP",
                bounds=Bounds(0, 1),
                constraints=constraints or (),
                options=options if constraints is not None else {**options, "gtol": 1e-9},
                callback=lambda unit: latest.append(unit.copy()),
            ).x
        except _OutOfTime:
            found = latest[-1]
    return space.decode(found if np.isfinite(found).all() else space.start)


def _linear_constraints(space: _Coordinates) -> list[dict[str, Any]]:
    from scipy.linalg import qr

    box, constraints = space.box, []
    for kind, (matrix, right) in (("eq", box.equalities), ("ineq", box.inequalities)):
        rows = matrix[:, space.free] * space.span
        norms = rows.norm(dim=1)
        kept = norms.nonzero()[:, 0]
        if kind == "eq" and len(kept):  # SLSQP fails on redundant equalities
            _, upper, order = qr((rows[kept] / norms[kept, None]).T.cpu().numpy(), pivoting=True)
            kept = kept[order[: int((np.abs(np.diag(upper)) > 1e-10).sum())].tolist()]
        if len(kept):
            slope = -np.kron(np.eye(len(space.points)), (rows / norms[:, None])[kept].cpu().numpy())
            spare = space.flat(((right - space.points @ matrix.T) / norms)[:, kept])
            constraints.append(
                {
                    "type": kind,
                    "fun": lambda unit, s=slope, b=spare: b + s @ (unit - space.start),
                    "jac": lambda unit, s=slope: s,
                }
            )
    return constraints


def _nonlinear_constraint(space: _Coordinates) -> dict[str, Any]:
    from scipy.linalg import block_diag

    def slopes(unit: Array) -> Tensor:
        with torch.enable_grad():
            points = space.decode(unit).requires_grad_()
            values = space.box._constraint_values(points)
            if not values.requires_grad:
                raise ValueError(
                    "constraint returned a tensor with no gradient. Write it with torch operations."
                )
            each = [space.gradient(v.sum(), points, retain_graph=True) for v in values.T]
        return torch.stack(each, 1)

    # Measured in distance, so that the user's units do not matter.
    scale = slopes(space.start).norm(dim=-1).amax(0)
    scale = torch.where(scale > 0, scale, 1.0)

    def spare(unit: Array) -> Array:
        values = space.box._constraint_values(space.decode(unit)) / scale
        return -space.flat(values.nan_to_num(1e6)) - _MARGIN

    def jacobian(unit: Array) -> Any:
        return -block_diag(*(slopes(unit) / scale[:, None]).cpu().numpy())

    return {"type": "ineq", "fun": spare, "jac": jacobian}


def _spacing_constraint(space: _Coordinates, fixed: Tensor, spacing: float) -> dict[str, Any]:
    count = len(space.points)
    first, second = torch.triu_indices(count, count + len(fixed), 1, device=fixed.device)

    def gaps(unit: Array) -> Tensor:
        points = torch.cat([space.decode(unit), fixed])
        return (points[first] - points[second]) / spacing

    def jacobian(unit: Array) -> Array:
        slopes = 2 * gaps(unit)[:, space.free] * space.span / spacing
        dense = slopes.new_zeros(len(first), count + len(fixed), len(space.span))
        pairs = torch.arange(len(first), device=first.device)
        dense[pairs, first], dense[pairs, second] = slopes, -slopes
        return space.flat(dense[:, :count]).reshape(len(first), -1)

    def spare(unit: Array) -> Array:
        return space.flat(gaps(unit).square().sum(-1)) - 1 - _MARGIN

    return {"type": "ineq", "fun": spare, "jac": jacobian}


def _box_constraints(space: _Coordinates) -> list[dict[str, Any]]:
    nonlinear = [] if space.box.constraint is None else [_nonlinear_constraint(space)]
    return _linear_constraints(space) + nonlinear


def nearest_feasible(box: Box, point: Tensor) -> Tensor:
    """A feasible point near `point`, shape (1, d); shape (0, d) if none was found."""
    space = _Coordinates(box, point[None])

    def distance(points: Tensor) -> Tensor:
        return ((points - point)[:, space.free] / space.span).square().sum()

    found = _minimise(distance, space, _box_constraints(space), 50, 1e-10, Clock())
    return found[box.contains(found)]


def ascend(
    objective: Objective,
    box: Box,
    points: Tensor,
    given: Tensor,
    spacing: float,
    clock: Clock,
    *,
    steps: int,
    tolerance: float,
) -> Tensor:
    """Move feasible `points` uphill. The result is feasible, and never worse."""
    if not box._free.any():
        return points
    if not math.isfinite(value := objective(points).item()):
        return points
    # The optimisers' tolerances are absolute for small values.
    scale = min(1.0, abs(value)) or 1.0
    if not (box._constrained or spacing):
        space = _Coordinates(box, points)
        moved = _minimise(lambda x: -objective(x) / scale, space, None, steps, tolerance, clock)
        return moved if objective(moved).item() > value else points

    at_once = max(1, _SLSQP_VARIABLES // int(box._free.sum()))
    groups = torch.arange(len(points), device=points.device).split(at_once)
    for _ in range(1 if len(groups) == 1 else 3):
        for group in groups:
            space = _Coordinates(box, points[group])
            constraints = _box_constraints(space)
            others = torch.cat([points[: group[0]], points[group[-1] + 1 :], given])
            if spacing and len(group) + len(others) > 1:
                constraints.append(_spacing_constraint(space, others, spacing))

            def loss(x: Tensor, base: Tensor = points, rows: Tensor = group) -> Tensor:
                return -objective(base.index_copy(0, rows, x)) / scale

            accuracy = tolerance * max(value / scale, 1.0) / 100
            moved = _minimise(
                loss, space, constraints, min(steps, 200) // len(groups) + 20, accuracy, clock
            )
            # SLSQP can stop outside the region: back off towards the feasible start.
            for share in (1.0, 1 - 1e-6, 0.999, 0.9, 0.5):
                back = torch.lerp(points[group], moved, share)
                back = torch.where(box.contains(back)[:, None], back, points[group])
                trial = points.index_copy(0, group, back)
                if (
                    well_spaced(Limits(spacing=spacing), trial, given)
                    and (new := objective(trial).item()) > value
                ):
                    points, value = trial, new
    return points
