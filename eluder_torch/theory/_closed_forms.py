"""Closed-form bounds on the eluder dimension and on covering numbers."""

import math

import torch

from .._dimension.function_class import FunctionClass
from .._util.checks import TensorLike, as_count, as_number, as_points, as_tensor
from .._util.modes import detached
from ._domains import Domain, extent_of
from ._results import Bound

_E = math.e / (math.e - 1)


@detached
def eluder_bound(
    function_class: FunctionClass,
    domain: Domain = None,
    *,
    epsilon: float,
    as_printed: bool = False,
) -> Bound:
    """Bound the eluder dimension by Osband's Propositions 1 to 4.

    Linear, quadratic and generalised linear classes get Propositions 2, 3 and 4, each of the form

        q·m·e/(e − 1)·log[m·(1 + a²)] + 1,

    where q counts the features, m is 3 unless there is a link, and a grows as radius/ε. Other
    classes get the number of points, which is Proposition 1.

    Args:
        function_class: The class of functions.
        domain: Its inputs: points (N, d), an `et.Box` or a `Ball`. None for a `FiniteClass`.
        epsilon: The scale ε.
        as_printed: Give the paper's form, in place of the corrected one.

    Returns:
        An upper bound, with the number of points as its `trivial` one.

    Examples:
        >>> et.theory.eluder_bound(et.LinearClass(), et.theory.Ball(dim=4), epsilon=0.1)
        Bound(135.643, Proposition 2, proved)
    """
    extent, epsilon = extent_of(function_class, domain), as_number(epsilon, "epsilon")
    form = function_class._potential(extent, epsilon, as_printed)
    if form is None:
        return Bound(extent.size, "Proposition 1", trivial=extent.size)
    # The length allowed by the elliptic potential, when each step adds log(1 + 1/(spread − 1)).
    logarithm = math.log(form.spread) + 2 * math.log(math.hypot(1, form.ratio))
    value = form.dims * form.spread * _E * logarithm + 1
    source = f"Proposition {form.proposition}{' as printed' if as_printed else ''}"
    return Bound(value, source, not form.flaw, form.flaw, trivial=extent.size, scale=epsilon)


@detached
def log_covering_number(
    function_class: FunctionClass, domain: Domain = None, *, alpha: float
) -> Bound:
    """Bound the log of how many members it takes to be within `alpha` of each, at every point.

    A ball with P parameters, whose functions lie within D of its centre, needs (1 + 2D/α)^P at
    most. A kernel's ball needs a pool, and a network its `lipschitz`; else the bound is infinite.

    Args:
        function_class: A built-in class.
        domain: Its inputs: points (N, d), an `et.Box` or a `Ball`. None for a `FiniteClass`.
        alpha: The cover's radius α.

    Returns:
        An upper bound on log N(α).

    Examples:
        >>> et.theory.log_covering_number(et.LinearClass(), et.theory.Ball(dim=2), alpha=0.5)
        Bound(3.21888, volume, proved)
    """
    extent, alpha = extent_of(function_class, domain), as_number(alpha, "alpha")
    count, reach, _, members = function_class._cover(extent)
    if members is not None:
        return Bound(math.log(members), "counting")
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
    """Bound lim sup log N(α)/log(1/α), Osband's Definition 1, by the parameters that matter.

    Args:
        function_class: A built-in class.
        domain: Its inputs: points (N, d), an `et.Box` or a `Ball`. None for a `FiniteClass`.

    Returns:
        An upper bound. A network's is proved only if it has its `lipschitz`.

    Examples:
        >>> et.theory.kolmogorov_dimension(et.LinearClass(outputs=2), et.theory.Ball(dim=3))
        Bound(6, volume, proved)
    """
    extent = extent_of(function_class, domain)
    count, reach, outputs, members = function_class._cover(extent)
    if members is not None:
        return Bound(0.0, "counting")
    if count < reach == math.inf:
        note = "It assumes that the network is Lipschitz in its parameters."
        return Bound(count, "volume", False, note)
    return Bound(count if outputs is None else min(count, extent.size * outputs), "volume")


@detached
def trace_width(
    features: TensorLike,
    matrix: TensorLike,
    *,
    epsilon: float,
    outputs: int = 1,
    as_printed: bool = False,
) -> torch.Tensor:
    """max ‖θφ‖ subject to trace(θVθᵀ) ≤ ε²: Osband's Lemma 7.

    It is exactly ε·√(φᵀV⁻¹φ). As printed it is an upper bound, √(2·outputs − 1) times larger.

    Args:
        features: The rows φ, shape (..., m, p).
        matrix: V, positive definite, shape (p, p).
        epsilon: The scale ε.
        outputs: The number of rows of θ.
        as_printed: Give the paper's form, in place of the corrected one.

    Returns:
        The widths, in float64, shape (..., m).

    Examples:
        >>> et.theory.trace_width([[1, 0]], 4 * torch.eye(2), epsilon=0.5).tolist()
        [0.25]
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
