"""The exact, differentiable width of an RKHS ball, and the independence test."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .._covariance.recognise import Kernel, as_covariance, require_one_output
from .._covariance.resolution import require_resolved
from .._posterior.precision import OTHER_LOSSES
from .._util.checks import (
    TensorLike,
    as_number,
    as_points,
    as_points_like,
    as_pool,
    broadcast_batches,
    result_dtype,
)
from .._util.devices import hands_back
from .._util.memory import allowed_entries, is_limited, limited, require_memory
from .._util.modes import eager, needs_graph
from .geometry import FeatureGeometry, Geometry, GramGeometry, geometry_of
from .independence import decide
from .repeat import without_keeping
from .spectrum import Spectrum

Operator = Callable[[Tensor], Tensor]

_QUERY_ENTRIES = 2**22


@eager
@hands_back("x")
def width(
    x: TensorLike,
    *,
    kernel: Kernel | None = None,
    given: TensorLike | None,
    epsilon: float,
    radius: float = 1.0,
    memory_limit: float | None = None,
) -> Tensor:
    """Return how far two functions of an RKHS ball can differ at `x`, if they agree on `given`.

    That is sup{g(x) : ‖g‖ ≤ 2·radius, Σ g(xᵢ)² ≤ ε²}. It is exact up to rounding, which a Gram
    matrix can magnify when ε is tiny; it is refused if that may pass 0.1%. First and second
    derivatives in the points and the kernel's parameters are exact where it is smooth. The
    kernel's networks run in eval mode.

    Args:
        x: Query points, shape (..., m, d). Each is taken on its own.
        kernel: A GPyTorch kernel with one output. None is the inner product of the rows.
        given: The history, shape (..., n, d). It may be empty or None.
        epsilon: How closely the two functions agree on the history, in Euclidean norm.
        radius: The bound on the functions' RKHS norm.
        memory_limit: Bytes that the call may allocate. The backward pass then repeats the work,
            with no limit. The graph is kept instead, beyond the limit, if the kernel has a
            gradient in tensors that are not its own.

    Returns:
        Shape (..., m).

    Examples:
        >>> et.width([[2, 0], [0, 1]], given=[[1, 0]], epsilon=0.1).round(decimals=6).tolist()
        [0.2, 2.0]
    """
    points, scale = _as_queries(x), as_number(epsilon, "epsilon")

    def squared_ratios(points: Tensor, history: Tensor, kernel: Kernel | None) -> Tensor:
        geometries = _geometries(points, kernel, history, given, scale, radius)
        return torch.cat([_squared_ratio(geometry) for geometry in geometries], -1)

    with limited(memory_limit):
        history = as_points_like(given, "given", points, "x")
        squared = without_keeping(squared_ratios, points, history, kernel)
    positive = squared > 0  # keeps the gradient finite at a zero row
    return (torch.where(positive, squared, 1.0).sqrt() * positive * scale).to(result_dtype(points))


@eager
@hands_back("x")
def is_independent(
    x: TensorLike,
    *,
    kernel: Kernel | None = None,
    given: TensorLike | None,
    epsilon: float,
    radius: float = 1.0,
    memory_limit: float | None = None,
) -> Tensor:
    """Return whether each point is ε-independent of `given`: whether its `width` exceeds ε.

    True is proved by a pair of functions, with room for rounding. A point whose width is within
    rounding of ε gives False, as a repeat of a given point must.

    Args:
        x: Query points, shape (..., m, d). Each is taken on its own.
        kernel: A GPyTorch kernel with one output. None is the inner product of the rows.
        given: The history, shape (..., n, d). It may be empty or None.
        epsilon: How closely the two functions agree on the history, in Euclidean norm.
        radius: The bound on the functions' RKHS norm.
        memory_limit: Bytes that the call may allocate.

    Returns:
        Booleans, shape (..., m).

    Examples:
        >>> et.is_independent([[0, 1], [-1, 0]], given=[[1, 0]], epsilon=0.1).tolist()
        [True, False]
    """
    with torch.no_grad(), limited(memory_limit):
        points = _as_queries(x)
        history = as_points_like(given, "given", points, "x")
        geometries = _geometries(points, kernel, history, given, epsilon, radius)
        return torch.cat([decide(geometry).independent for geometry in geometries], -1)


def width_unit(epsilon: float, radius: float) -> float:
    """(ε/2S)², the noise at which the gain speaks about independence."""
    ratio = as_number(epsilon, "epsilon") / (2 * as_number(radius, "radius"))
    if not 1e-60 < ratio < 1e60:
        raise ValueError(
            f"epsilon={epsilon:g} and radius={radius:g} are too far apart for float64. "
            "Rescale the functions."
        )
    return ratio**2


def _as_queries(x: TensorLike) -> Tensor:
    return as_pool(x, "x") if isinstance(x, np.ndarray) and x.ndim <= 2 else as_points(x, "x")


def _geometries(
    points: Tensor,
    kernel: Kernel | None,
    history: Tensor,
    given: TensorLike | None,
    epsilon: float,
    radius: float,
) -> Iterator[Geometry]:
    """One for each chunk of the queries. `history` is `given` in float64."""
    unit = width_unit(epsilon, radius)
    covariance = as_covariance(kernel, points if points.is_floating_point() else history)
    require_one_output(covariance)
    require_resolved(covariance, points, "x", [history])
    require_resolved(covariance, given, "given", [points])
    batch = math.prod(
        broadcast_batches(
            x=points.shape[:-2], given=history.shape[:-2], kernel=covariance.batch_shape
        )
    )
    count = history.shape[-2]
    rank = min(count, history.shape[-1]) if covariance.explicit else count
    features = covariance.feature_count(history)
    held = 6 * math.prod(history.shape[:-2]) * count * (rank + max(features, history.shape[-1]))
    answers = 5 * batch * points.shape[-2] if is_limited() else 0
    require_memory(
        held + answers + 12 * batch * count,
        points.device,
        f"The width after {count:,} given points",
        "Pass a shorter history, or use explicit features with kernel=None.",
        spare=is_limited(),
    )
    # Each chunk repeats the decomposition, so none is so small that this dominates.
    step = max(_QUERY_ENTRIES // max(1, batch * (count + 128)), 8 * rank // max(1, batch), 1)
    if is_limited():
        each = 12 * max(1, batch) * (count + features + points.shape[-1] + 32)
        step = max(1, min(step, int((allowed_entries() - held - answers) / each)))
    for queries in points.split(step, -2):
        yield geometry_of(covariance, history, queries.double(), unit)


def _squared_ratio(geometry: Geometry) -> Tensor:
    """(w/ε)². The value comes from the spectrum, and the derivatives from a surrogate."""
    with torch.no_grad():
        spectrum = geometry.spectrum()
        rho = spectrum.best_rho()
        value = spectrum.objective(rho)
    if isinstance(geometry, GramGeometry) and value.numel():
        share = spectrum.gram_error(rho, value, geometry.lost).max().item()
        if share > 1e-3:
            raise ValueError(
                "epsilon is too small for float64 beside radius and the kernel's largest variance: "
                f"widths could be off by {min(share, 1):.1%} or so. Raise epsilon, rescale the "
                f"points, or use explicit features. {OTHER_LOSSES}"
            )
    if not needs_graph(*(t for t in vars(geometry).values() if isinstance(t, Tensor))):
        return value
    if isinstance(geometry, FeatureGeometry):
        surrogate, slope = _feature_objective(geometry, spectrum, rho)
    else:
        surrogate, slope = _gram_objective(geometry, spectrum, rho)
    # Holding ρ fixed gives the right gradient. This term is what its movement adds to the Hessian.
    curvature = spectrum.slope_and_curvature(rho)[1]
    moves = spectrum.interior(rho) & (curvature > 0)
    shift = torch.where(moves, slope - slope.detach(), 0.0)
    surrogate = surrogate - shift.square() / (2 * torch.where(moves, curvature, 1.0))
    return value + (surrogate - surrogate.detach())


def _quadratic_form(apply: Operator, solve: Operator, rows: Tensor) -> tuple[Tensor, Tensor]:
    """bᵀA⁻¹b and ‖A⁻¹b‖² for each row b, where `solve` is A⁻¹ at the present values only.

    One step of refinement makes A⁻¹b right to first order, and the form, which is stationary in
    it, to third. That avoids differentiating an eigendecomposition.
    """
    solution = solve(rows.detach())
    step = solve(rows - apply(solution))
    solution = solution + (step - step.detach())
    return (solution * (2 * rows - apply(solution))).sum(-1), solution.square().sum(-1)


def _feature_objective(
    geometry: FeatureGeometry, spectrum: Spectrum, rho: Tensor
) -> tuple[Tensor, Tensor]:
    history, directions, shift = geometry.history, spectrum.directions, rho[..., None]
    assert directions is not None
    inverse = spectrum.inverse_shifted(rho)
    # At ρ = 0 the query lies in the span, and anything outside it is rounding.
    floor = (spectrum.interior(rho) | (rho > 1))[..., None]
    inverse = inverse * (floor | spectrum.resolved[..., None, :])

    def solve(rows: Tensor) -> Tensor:
        inside = rows @ directions.mT
        solution = (inside * inverse) @ directions
        if directions.shape[-2] == directions.shape[-1]:
            return solution
        return solution + floor * (rows - inside @ directions) / shift

    form, norm = _quadratic_form(
        lambda rows: (rows @ history.mT) @ history + shift * rows, solve, geometry.queries
    )
    return (1 + rho) * form, form - (1 + rho) * norm


def _gram_objective(
    geometry: GramGeometry, spectrum: Spectrum, rho: Tensor
) -> tuple[Tensor, Tensor]:
    gram, vectors, inverse = geometry.gram, spectrum.vectors, spectrum.inverse_shifted(rho)
    explained, norm = _quadratic_form(
        lambda rows: rows @ gram + rho[..., None] * rows,
        lambda rows: ((rows @ vectors) * inverse) @ vectors.mT,
        geometry.cross,
    )
    form = (geometry.prior - explained) / rho
    objective, slope = (1 + rho) * form, form + (1 + rho) * (norm - form) / rho
    in_span = ~spectrum.interior(rho) & (rho < 1)
    if in_span.any():  # at ρ = 0 that difference is 0/0, and the limit is ‖K⁺k‖²
        squared = torch.where(spectrum.resolved, spectrum.values, math.inf).pow(-2)[..., None, :]
        limit, _ = _quadratic_form(
            lambda rows: (rows @ gram) @ gram,
            lambda rows: ((rows @ vectors) * squared) @ vectors.mT,
            geometry.cross,
        )
        objective = torch.where(in_span, limit, objective)
    return objective, slope
