"""The kernel of a polynomial model, by name or by formula."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import FormKernel, as_active_dims
from .._covariance.forms import Covariance, FeatureBlock, Features
from .._covariance.polynomial import MODELS, Terms
from .._covariance.shadow import value_of
from .._covariance.typed import log_scale
from .._util.checks import (
    TensorLike,
    as_count,
    as_number,
    as_points,
    as_vector,
)
from ._formula import parse_formula


class ResponseSurface(FormKernel):
    """outputscale · ⟨f(x), f(y)⟩ for the terms f of a polynomial model.

    With a noise near 0, the design with the most gain is the classical D-optimal one.

    Args:
        model: "linear" has a constant and each factor. "interactions" adds the products of two
            different factors, and "quadratic" also the squares of numeric ones. "scheffe" is for
            shares with a fixed sum: each share and the products of two, with no constant.
            Or a formula in `names`, such as "a*b + I(a^2)". It is of the coded factors.
        lower: The factors' lower bounds, one for each column used, shape (d,). With them factors
            are coded to [−1, 1], or in a model with no constant to [0, 1], so that units do not
            matter. Without them, the points count as coded already.
        upper: The upper bounds, shape (d,).
        names: The factors' names, one for each column used. A formula needs them.
        categories: {column: its values} for unordered factors. One with k values gets k − 1
            contrasts of its indicators, which treat all values alike, and its bounds are ignored.
            In "scheffe", it enters through its products with each share.
        outputscale: The prior variance of each coefficient.
        active_dims: The columns to use, counted from 0; all by default.

    Examples:
        >>> box = et.Box([1e5], [3e5])
        >>> kernel = et.kernels.ResponseSurface("quadratic", box.lower, box.upper)
        >>> design = et.maximize_gain(box, 3, kernel=kernel, noise=1e-6)
        >>> sorted(design.points.flatten().round(decimals=-2).tolist())
        [100000.0, 200000.0, 300000.0]
    """

    def __init__(
        self,
        model: str,
        lower: Sequence[float] | Tensor | None = None,
        upper: Sequence[float] | Tensor | None = None,
        *,
        names: Sequence[str] | None = None,
        categories: Mapping[int, Sequence[float]] | None = None,
        outputscale: float = 1.0,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        dims = as_active_dims(active_dims)
        super().__init__(active_dims=dims)
        levels, names, effects = _as_categories(categories, dims), _as_names(names), None
        if names is None or not isinstance(model, str):
            if model not in MODELS:
                raise ValueError(
                    f"model is {reprlib.repr(model)}. Use one of {', '.join(map(repr, MODELS))}, "
                    "or pass a formula with the factors' names."
                )
        elif model not in MODELS:
            effects = parse_formula(model, names, levels)
        self._terms = Terms(model, _as_bounds(lower, upper), levels, names, effects)
        scale = torch.tensor(as_number(outputscale, "outputscale"), dtype=torch.float64)
        self.raw_outputscale = nn.Parameter(scale.log())
        self.register_constraint("raw_outputscale", log_scale())

    @property
    def outputscale(self) -> Tensor:
        """The present prior variance of each coefficient, shape ()."""
        return self.raw_outputscale.exp()

    @outputscale.setter
    def outputscale(self, value: Tensor | float) -> None:
        self.initialize(raw_outputscale=torch.as_tensor(value, dtype=torch.float64).log())

    def features(self, x: TensorLike) -> Tensor:
        """Return the model matrix: the constant, main effects, and then products.

        Args:
            x: Points, shape (..., n, d), holding only the active columns.

        Returns:
            Their coded terms, shape (..., n, p).

        Examples:
            >>> et.kernels.ResponseSurface("interactions").features([[2, 3]]).tolist()
            [[1.0, 2.0, 3.0, 6.0]]
        """
        return self._terms(as_points(x, "x"))

    def _form(self, dims: Tensor | None, scale: Tensor) -> Covariance:
        root = (scale * value_of(self, "outputscale", scale.device, torch.exp)).sqrt()[
            ..., None, None
        ]
        return Features((FeatureBlock(dims, root, self._terms),))


def _as_bounds(
    lower: TensorLike | None, upper: TensorLike | None
) -> tuple[list[float], list[float]] | None:
    if lower is None and upper is None:
        return None
    if lower is None or upper is None:
        raise ValueError("Only one of lower and upper is given. Pass both, or neither.")
    low, high = as_vector(lower, "lower").tolist(), as_vector(upper, "upper").tolist()
    if len(low) != len(high) or any(a > b for a, b in zip(low, high, strict=True)):
        raise ValueError(
            f"lower is {reprlib.repr(low)} and upper {reprlib.repr(high)}. Give both one entry "
            "for each column used, with lower at most upper."
        )
    return low, high


def _as_names(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
    if not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"names is {reprlib.repr(names)}. Pass a different text for each column.")
    return list(names)


def _as_categories(
    categories: Mapping[int, Sequence[float]] | None, dims: tuple[int, ...] | None
) -> dict[int, list[float]]:
    if not isinstance(categories, Mapping | None):
        raise TypeError(
            f"categories is {reprlib.repr(categories)}. Pass each column's values, as in "
            "{2: [0, 1, 2]}."
        )
    by_position = {}
    for key, values in (categories or {}).items():
        column = as_count(key, "A key of categories")
        if dims is not None and column not in dims:
            raise ValueError(f"categories names column {column}. Use one of active_dims, {dims}.")
        levels = as_vector(values, f"categories[{column}]").unique().tolist()
        by_position[column if dims is None else dims.index(column)] = levels
    return dict(sorted(by_position.items()))
