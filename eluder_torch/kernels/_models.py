"""Kernels of parametric models: polynomials by name, and any model linearised at a guess."""

import reprlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import FormKernel, Transformed, as_active_dims
from .._covariance.forms import Covariance, FeatureBlock, Features
from .._covariance.polynomial import MODELS, Terms
from .._covariance.typed import log_scale
from .._util.checks import (
    TensorLike,
    as_count,
    as_number,
    as_points,
    as_vector,
    require_choice,
)
from .._util.modes import needs_graph, under_transform


class ResponseSurface(FormKernel):
    """outputscale · ⟨f(x), f(y)⟩ for the terms f of a polynomial model.

    With a noise near 0, the design with the most gain is the classical D-optimal one.

    Args:
        model: "linear" has a constant and each factor. "interactions" adds the products of two
            different factors, and "quadratic" also the squares of numeric ones. "scheffe" is for
            shares with a fixed sum: each share and the products of two, with no constant.
        lower: The factors' lower bounds, one for each column used, shape (d,). With them factors
            are coded to [−1, 1], and shares to [0, 1], so that units do not matter. The model
            stays the same. Without them, the points count as coded already.
        upper: The upper bounds, shape (d,).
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
        categories: Mapping[int, Sequence[float]] | None = None,
        outputscale: float = 1.0,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        dims = as_active_dims(active_dims)
        super().__init__(active_dims=dims)
        require_choice(model, "model", MODELS)
        self._terms = Terms(model, _as_bounds(lower, upper), _as_categories(categories, dims))
        scale = torch.tensor(as_number(outputscale, "outputscale"), dtype=torch.float64)
        self.raw_outputscale = nn.Parameter(scale.log())
        self.register_constraint("raw_outputscale", log_scale())

    @property
    def outputscale(self) -> Tensor:
        """The present prior variance of each coefficient, shape ()."""
        return self.raw_outputscale.exp()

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
        root = (scale * self.outputscale).sqrt()[..., None, None]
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


class Jacobian(Transformed):
    """⟨g(x), g(y)⟩, where g = prior_std · ∂model/∂parameters at the parameters given.

    With a noise near 0, the design with the most gain is locally D-optimal: the best for
    estimating the parameters, if they are near this guess.

    Args:
        model: `model(x, parameters)` maps float64 points (n, d) and parameters (p,) to responses
            (n,) or (n, 1), row by row, by differentiable torch operations.
        parameters: The guess, shape (p,). Gradients reach it, but `fit` leaves it alone.
        prior_std: How uncertain each parameter is beforehand: a number, or shape (p,). As the noise
            nears 0 it no longer affects the design, but it keeps unlike units well conditioned.
        active_dims: The columns that `model` gets; all by default.

    Examples:
        >>> def michaelis_menten(x, theta):
        ...     return theta[0] * x[:, 0] / (theta[1] + x[:, 0])
        >>> kernel = et.kernels.Jacobian(michaelis_menten, [1, 2])
        >>> design = et.maximize_gain(et.Box([0], [4]), 2, kernel=kernel, noise=1e-9)
        >>> sorted(design.points.flatten().round(decimals=2).tolist())
        [1.0, 4.0]
    """

    def __init__(
        self,
        model: Callable[[Tensor, Tensor], Tensor],
        parameters: Sequence[float] | Tensor,
        *,
        prior_std: float | Sequence[float] | Tensor = 1.0,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model is {reprlib.repr(model)}. Pass a function of x and parameters.")
        guess, spread = as_vector(parameters, "parameters"), as_vector(prior_std, "prior_std")
        if len(spread) not in (1, len(guess)) or (spread <= 0).any():
            raise ValueError(
                f"prior_std is {reprlib.repr(spread.tolist())}. Pass one positive number, or one "
                f"for each of the {len(guess)} parameters."
            )
        super().__init__(_Sensitivities(model, guess, spread), active_dims=active_dims)


class _Sensitivities(nn.Module):
    guess: Tensor
    spread: Tensor

    def __init__(
        self, model: Callable[[Tensor, Tensor], Tensor], guess: Tensor, spread: Tensor
    ) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("guess", guess if guess.requires_grad else guess.double().clone())
        self.register_buffer("spread", spread.detach().double().clone())

    def forward(self, x: Tensor) -> Tensor:
        guess = self.guess.to(x)
        if under_transform():
            slopes: Tensor = torch.func.jacfwd(self._responses, argnums=1)(x, guess)
        else:
            graph = needs_graph(x, guess, *self.parameters())
            with torch.inference_mode(False), torch.set_grad_enabled(graph):
                x, guess = x.clone(), guess.clone()
                with torch.enable_grad():
                    slopes = self._slopes(x, guess.requires_grad_(), graph)
        return slopes * self.spread.to(x)

    def _responses(self, x: Tensor, guess: Tensor) -> Tensor:
        y = self.model(x, guess)
        if not isinstance(y, Tensor) or y.shape not in ((len(x),), (len(x), 1)):
            got = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise ValueError(
                f"model returned {got} for points of shape {tuple(x.shape)}. Make it return a "
                "tensor with one response a point; x[:, 0] is the first column."
            )
        if y.dtype != x.dtype:
            raise TypeError(f"model returned {y.dtype} for {x.dtype} points. Remove its cast.")
        return y.reshape(-1)

    def _slopes(self, x: Tensor, guess: Tensor, graph: bool) -> Tensor:
        """Jᵀ·w is linear in w, so differentiating it again gives J in one pass a parameter."""
        y, pulled = self._responses(x, guess), None
        weights = torch.linspace(1, 2, len(y), dtype=y.dtype, device=y.device, requires_grad=True)
        if y.requires_grad:
            (pulled,) = torch.autograd.grad(y, guess, weights, create_graph=True, allow_unused=True)
        if pulled is None:
            raise ValueError(
                "model's result has no gradient in its parameters. Compute it from that argument "
                "by torch operations, without .item(), NumPy or torch.tensor(...)."
            )

        def gradient(value: Tensor, of: Tensor) -> Tensor:
            if not value.requires_grad:
                return torch.zeros_like(of)
            return torch.autograd.grad(
                value, of, retain_graph=True, create_graph=graph, materialize_grads=True
            )[0]

        slopes = torch.stack([gradient(entry, weights) for entry in pulled], -1)
        tolerance = torch.finfo(y.dtype).eps ** 0.5 * (weights @ slopes.abs())
        if ((weights @ slopes - pulled).abs() > tolerance).any():
            # Some operation has only a first derivative, as ODE solvers' adjoints do.
            rows = (self._responses(row, guess)[0] for row in x.split(1))
            return torch.stack([gradient(response, guess) for response in rows])
        return slopes
