"""Closed-form bounds on the eluder dimension and on covering numbers."""

import math

import torch

from .._covariance.recognise import as_scalar_covariance
from .._dimension.classes import FiniteClass, FunctionClass, RKHSBall
from .._dimension.parametric import (
    GeneralizedLinearClass,
    LinearClass,
    NetworkClass,
    QuadraticClass,
)
from .._util.checks import TensorLike, as_count, as_number, as_points, as_tensor
from .._util.modes import detached
from ._domains import Domain, Extent, extent_of
from ._results import Bound

_E = math.e / (math.e - 1)


def _plain(function_class: FunctionClass) -> FunctionClass:
    linear = isinstance(function_class, RKHSBall) and function_class.kernel is None
    return LinearClass(vars(function_class)["radius"]) if linear else function_class


def _potential(dims: float, spread: float, ratio: float) -> float:
    """The length allowed by the elliptic potential, when each step adds log(1 + 1/(spread − 1))."""
    return dims * spread * _E * (math.log(spread) + 2 * math.log(math.hypot(1, ratio))) + 1


@detached
def eluder_bound(
    function_class: FunctionClass,
    domain: Domain = None,
    *,
    epsilon: float,
    as_printed: bool = False,
) -> Bound:
    """Bound the eluder dimension by Osband's Propositions 1 to 4.

    Linear, quadratic and generalised linear classes get Propositions 2, 3 and 4, with the number
    of points as the `trivial` bound. Other classes get that number, which is Proposition 1.

    Examples:
        >>> et.theory.eluder_bound(et.LinearClass(), et.theory.Ball(dim=4), epsilon=0.1)
        Bound(135.643, Proposition 2, proved)
    """
    extent, epsilon = extent_of(function_class, domain), as_number(epsilon, "epsilon")
    kind, p, n = _plain(function_class), extent.dim, function_class.outputs
    if not isinstance(kind, LinearClass | QuadraticClass | GeneralizedLinearClass):
        return Bound(extent.size, "Proposition 1", trivial=extent.size)
    ratio, proved, note = 2 * extent.norm * kind.radius / epsilon, True, ""
    if isinstance(kind, LinearClass):
        number, value = 2, _potential(p, 4 * n - 1 if as_printed else 3, ratio)
    elif isinstance(kind, QuadraticClass):
        number, stretch = 3, math.sqrt(p * n) if kind.norm == "spectral" else 1.0
        value = _potential(p * (p + 1) / 2, 3, stretch * extent.norm * ratio)
        if as_printed:
            value = _potential(p, 4 * p - 1, p * extent.norm * ratio)
            proved, note = n == 1, "" if n == 1 else "It is stated for one output."
    else:
        least, greatest = kind.slopes
        number, squared = 4, (greatest / least) ** 2
        value = _potential(p, 2 * squared + 1, least * ratio)
        if as_printed:
            value = _potential(p, squared * (4 * n - 2) + 1, ratio)
            proved, note = False, "It is false for a steep link: it ignores the link's scale."
    source = f"Proposition {number}{' as printed' if as_printed else ''}"
    return Bound(value, source, proved, note, trivial=extent.size, scale=epsilon)


def _parameters(function_class: FunctionClass, extent: Extent) -> tuple[float, float]:
    """How many parameters matter, and how far a function can be from the ball's centre."""
    kind, p, n = _plain(function_class), extent.dim, function_class.outputs
    if isinstance(kind, LinearClass):
        return n * p, kind.radius * extent.norm
    if isinstance(kind, GeneralizedLinearClass):
        return n * p, kind.slopes[1] * kind.radius * extent.norm
    if isinstance(kind, QuadraticClass):  # only the symmetric part of θ counts
        stretch = math.sqrt(n) if kind.norm == "spectral" else 1.0
        return n * p * (p + 1) / 2, stretch * kind.radius * extent.norm * extent.norm
    if isinstance(kind, NetworkClass):
        count = sum(parameter.numel() for parameter in kind._free.values())
        return count, kind.radius * (kind.lipschitz or math.inf)
    assert isinstance(kind, RKHSBall)
    if extent.points is None:
        return math.inf, math.inf
    prior = as_scalar_covariance(kind.kernel, extent.points).diagonal(extent.points)
    return extent.size, kind.radius * math.sqrt(prior.max().item() if len(prior) else 0.0)


@detached
def log_covering_number(
    function_class: FunctionClass, domain: Domain = None, *, alpha: float
) -> Bound:
    """Bound the log of how many members it takes to be within `alpha` of each, at every point.

    A ball with P parameters, whose functions lie within D of its centre, needs (1 + 2D/α)^P at
    most. A kernel's ball needs a pool, and a network its `lipschitz`; else the bound is infinite.
    """
    extent, alpha = extent_of(function_class, domain), as_number(alpha, "alpha")
    if isinstance(function_class, FiniteClass):
        different = len(function_class.values.unique(dim=0)) if extent.size else 1
        return Bound(math.log(different), "counting")
    count, reach = _parameters(function_class, extent)
    if reach == math.inf:
        remedy = (
            "Give the NetworkClass its lipschitz." if count < math.inf else "See covering_rate."
        )
        return Bound(math.inf, "none known", note=remedy)
    return Bound(
        count * math.log1p(2 * reach / alpha) if reach > alpha else 0.0, "volume", scale=alpha
    )


@detached
def kolmogorov_dimension(function_class: FunctionClass, domain: Domain = None) -> Bound:
    """Bound lim sup log N(α)/log(1/α), Osband's Definition 1, by the parameters that matter."""
    extent = extent_of(function_class, domain)
    if isinstance(function_class, FiniteClass):
        return Bound(0.0, "counting")
    count, _ = _parameters(function_class, extent)
    if isinstance(function_class, NetworkClass):
        known = function_class.lipschitz is not None
        note = "" if known else "It assumes that the network is Lipschitz in its parameters."
        return Bound(count, "volume", known, note)
    return Bound(min(count, extent.size * function_class.outputs), "volume")


@detached
def trace_width(
    features: TensorLike,
    matrix: TensorLike,
    *,
    epsilon: float,
    outputs: int = 1,
    as_printed: bool = False,
) -> torch.Tensor:
    """max ‖θφ‖ subject to trace(θVθᵀ) ≤ ε², for rows φ (m, p) and V (p, p): Osband's Lemma 7.

    It is exactly ε·√(φᵀV⁻¹φ). As printed it is an upper bound, √(2·outputs − 1) times larger.
    """
    rows = as_points(features, "features").double()
    square = as_tensor(matrix, "matrix").to(rows)
    valid = square.shape == (rows.shape[-1],) * 2 and torch.allclose(square, square.T)
    if not valid or (factor := torch.linalg.cholesky_ex(square)).info:
        raise ValueError(
            f"matrix has shape {tuple(square.shape)}. Pass a symmetric positive definite one of "
            f"side {rows.shape[-1]}."
        )
    slack = 2 * as_count(outputs, "outputs", least=1) - 1 if as_printed else 1
    norms: torch.Tensor = torch.linalg.solve_triangular(factor.L, rows.mT, upper=False).norm(dim=-2)
    return as_number(epsilon, "epsilon") * math.sqrt(slack) * norms
