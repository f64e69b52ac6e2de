"""Choose a kernel from measurements by marginal likelihood, or from the points by a heuristic."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import Categorical
from .._covariance.recognise import Kernel, as_covariance, as_scalar_covariance
from .._covariance.shadow import draw_late_weights, gpytorch
from .._covariance.typed import RBF, Matern, Product
from .._posterior.likelihood import MOST_FITTED, NOISE_SHARES, kernel_deviance
from .._util.checks import (
    TensorLike,
    as_count,
    as_indices,
    as_noise,
    as_points,
    as_tensor,
    require_finite,
)
from .._util.devices import for_float64
from .._util.errors import warn
from .._util.modes import detached, one_scipy_thread
from .._util.seeds import make_generator
from ._result import KernelAndNoise

_HEURISTIC_NOISE = 0.01
_SCREENING_POINTS = 300
_STARTS = ((1.0, 0.1), (0.25, 0.01), (3.0, 0.01), (0.08, 0.1))  # lengthscale factor, noise share
_LOG_RANGE = math.log(1e4)  # how far a parameter may move from its start


@detached
def guess(
    x: TensorLike, *, nu: float = 2.5, categorical: Sequence[int] = (), outputscale: float = 1.0
) -> KernelAndNoise:
    """A kernel for when there are no measurements yet. It is a heuristic, so look at its choice.

    With each column divided by its standard deviation, the lengthscale is half the median distance
    between different points. The noise is 1% of the prior variance.

    Args:
        x: Points that span the domain, shape (n, d).
        nu: The Matérn smoothness 0.5, 1.5 or 2.5, or `math.inf` for RBF.
        categorical: Columns of unordered levels, which get a `Categorical` factor each.
        outputscale: The prior variance.

    Returns:
        The `kernel` and the `noise`, with a `source` that says how they were chosen.

    Examples:
        >>> guessed = et.kernels.guess([[0.0], [4.0]])
        >>> round(guessed.kernel.base_kernel.lengthscale.item(), 4), guessed.noise
        (2.0, 0.01)
    """
    points = as_points(x, "x", batched=False).double()
    levels = as_indices(categorical, "categorical", points.shape[1]).tolist()
    columns = [column for column in range(points.shape[1]) if column not in levels]
    if not columns or len(points) == 0:
        raise ValueError(
            f"x has {len(points)} rows and {len(columns)} columns that are not categorical. "
            "Pass at least one of each, or build the kernel yourself."
        )
    sample = points[torch.randperm(len(points), generator=make_generator(0))[:1000]][:, columns]
    spread = points[:, columns].std(0, correction=0)
    spread = torch.where(points[:, columns].amax(0) > points[:, columns].amin(0), spread, 1.0)
    distances = torch.pdist((sample - sample[0]) / spread)
    typical = distances[distances > 0].median().item() if distances.any() else 2.0
    lengths = (spread * typical / 2).tolist()
    options: Any = {"outputscale": outputscale, "active_dims": columns if levels else None}
    kernel = RBF(lengths, **options) if nu == math.inf else Matern(lengths, nu=nu, **options)
    if levels:
        kernel = Product([kernel, *(Categorical(active_dims=[column]) for column in levels)])
    source = "heuristic: lengthscales are half the median distance, noise 1% of the variance"
    return KernelAndNoise(kernel, _HEURISTIC_NOISE * outputscale, source)


class MarginalLikelihood(gpytorch.Module):  # type: ignore[misc]
    """A noise that is a number is fitted from there, and one that is a tensor is known."""

    def __init__(self, x: Tensor, y: Tensor, kernel: Kernel, noise: Tensor | float) -> None:
        super().__init__()
        self.x, self.y, self.kernel = x, y, kernel
        self.shift = nn.Parameter(x.new_zeros(()))  # in deviations, so y's units do not matter
        self.known = noise if isinstance(noise, Tensor) else None
        self.log_noise = nn.Parameter(x.new_tensor(noise).log()) if self.known is None else None

    def constant(self) -> Tensor:
        return self.y.mean() + self.y.std() * self.shift

    def noise(self) -> Any:
        return self.known if self.log_noise is None else self.log_noise.exp()

    def gram(self) -> Tensor:
        return as_covariance(self.kernel, self.x).matrix(self.x)

    def log_likelihood(self) -> Tensor:
        count, centred = len(self.y), self.y - self.constant()
        deviance = kernel_deviance(self.gram(), self.noise().expand(count), centred)
        return -(deviance + count * math.log(2 * math.pi)) / 2

    def objective(self) -> Tensor:
        """The log marginal likelihood plus log priors, for each point."""
        priors = (prior.log_prob(of(part)).sum() for _, part, prior, of, _ in self.named_priors())
        return sum(priors, self.log_likelihood()) / len(self.y)


@detached
def fit(
    x: TensorLike,
    y: TensorLike,
    *,
    kernel: Kernel | None = None,
    noise: TensorLike | None = None,
    max_points: int = MOST_FITTED,
    seed: int = 0,
) -> KernelAndNoise:
    """Fit a kernel's hyperparameters, a constant mean and the noise by marginal likelihood.

    It maximises log N(y; mean, K + noise·I) by a local search from four starts, so the result is an
    estimate, and need not be the global maximum.

    Args:
        x: Where the measurements were taken, shape (n, d).
        y: The measurements, shape (n,).
        kernel: The kernel to start from; a copy is fitted. Parameters that do not require a
            gradient stay fixed, and priors count. The default is `guess`'s Matérn 5/2.
        noise: Known noise variances, one number or one a point. By default it is fitted.
        max_points: A larger data set is fitted on a random subset of this size.
        seed: Seeds that subset.

    Returns:
        The fitted `kernel`, `noise` and `mean`, and their `log_likelihood` without the priors.
        With known noise variances, `noise` is their mean.

    Examples:
        >>> x = torch.linspace(0, 6, 40)
        >>> fitted = et.kernels.fit(x, x.sin())
        >>> design = et.greedy_design(x, 5, kernel=fitted.kernel, noise=fitted.noise)
    """
    points = as_points(x, "x", batched=False).double()
    values = _as_measurements(y, points)
    known = None if noise is None else as_noise(noise, "noise", points, batched=False)
    order = torch.randperm(len(points), generator=make_generator(seed))
    order = order[: as_count(max_points, "max_points", least=3)]
    variance = values.var().item()
    if kernel is None:
        kernel = guess(points, outputscale=variance).kernel
    as_scalar_covariance(kernel, points)
    draw_late_weights(kernel, points)
    start = copy.deepcopy(kernel)._apply(for_float64).to(points)

    def model_on(rows: Tensor, kernel: Kernel, noise: float) -> MarginalLikelihood:
        given = noise if known is None else known.expand(len(points))[rows]
        return MarginalLikelihood(points[rows], values[rows], kernel, given)

    # The likelihood has several peaks, so a few starts are compared on a subset first.
    screened = [
        model_on(order[:_SCREENING_POINTS], stretch_lengthscales(start, factor), share * variance)
        for factor, share in _STARTS
    ]
    best = max(screened, key=lambda model: maximise_likelihood(model, start, variance, steps=40))
    model = model_on(order, best.kernel, best.noise().mean().item())
    if maximise_likelihood(model, start, variance, steps=200) == -math.inf:
        raise ValueError(
            "The likelihood cannot be computed with this kernel: K + noise·I is singular in "
            "float64. Start from an outputscale near the variance of y, or raise noise."
        )
    gram = model.gram()
    shared = (gram - gram.diagonal().diag()).abs().amax(1).median().item()
    if shared < 0.02 * variance:
        warn(
            f"The {len(gram)} measurements show almost no correlation between points, so the "
            "fitted kernel says little about where to measure. Add measurements closer together, "
            "or set the lengthscale yourself."
        )
    subset = f"{len(order):,} of " if len(order) < len(points) else ""
    source = f"fitted by marginal likelihood to {subset}{len(points):,} measurements"
    level, mean = model.noise().mean().item(), model.constant().item()
    return KernelAndNoise(model.kernel, level, source, mean, model.log_likelihood().item())


def _as_measurements(y: TensorLike, points: Tensor) -> Tensor:
    values = as_tensor(y, "y").to(points)
    if values.shape not in ((len(points),), (len(points), 1)):
        raise ValueError(
            f"y has shape {tuple(values.shape)} but x has {len(points)} points. "
            "Pass one measurement for each."
        )
    require_finite(values, "y", "Leave out the points that have no measurement.")
    if len(values) < 3 or values.min() == values.max():
        raise ValueError(
            f"y has {len(values)} measurements with {len(values.unique())} different values. "
            "Fitting needs at least 3 that vary; until then, use et.kernels.guess."
        )
    return values.reshape(-1)


def stretch_lengthscales(kernel: Kernel, factor: float) -> Kernel:
    stretched: Any = copy.deepcopy(kernel)
    for part in stretched.modules():
        if getattr(part, "has_lengthscale", False) and part.raw_lengthscale.requires_grad:
            limits = part.raw_lengthscale_constraint
            wanted = part.lengthscale * factor
            allowed = (wanted > limits.lower_bound) & (wanted < limits.upper_bound)
            part.lengthscale = torch.where(allowed, wanted, part.lengthscale)
    return stretched  # type: ignore[no-any-return]


def _bounds(model: MarginalLikelihood, start: Kernel, variance: float) -> list[tuple[float, float]]:
    """Keep logarithms and logits in a range, so that flat directions cannot run off to infinity."""
    origins: dict[str, Any] = dict(start.named_parameters(prefix="kernel"))
    bounds: list[tuple[float, float]] = []
    for name, parameter, constraint in model.named_parameters_and_constraints():
        if not parameter.requires_grad:
            continue
        logarithm = getattr(constraint, "_transform", None) is torch.exp
        low, high = -math.inf, math.inf
        if name == "log_noise":
            low, high = (math.log(share * variance) for share in NOISE_SHARES)
        elif logarithm or name.endswith("raw_correlation"):
            low, high = origins[name] - _LOG_RANGE, origins[name] + _LOG_RANGE
        elif constraint is not None and not constraint.enforced:  # left for the optimiser to keep
            low, high = constraint.lower_bound, constraint.upper_bound
        lows, highs = (torch.zeros_like(parameter).add_(end).flatten() for end in (low, high))
        bounds += zip(lows.tolist(), highs.tolist(), strict=True)
    return bounds


def maximise_likelihood(
    model: MarginalLikelihood, start: Kernel, variance: float, steps: int
) -> float:
    """Leave `model` at the best parameters found near `start`'s, and return its objective."""
    from scipy.optimize import minimize

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    best = (math.inf, nn.utils.parameters_to_vector(parameters).cpu().numpy())

    def assign(vector: Any) -> None:
        nn.utils.vector_to_parameters(torch.tensor(vector).to(parameters[0]), parameters)

    def loss(vector: Any) -> tuple[float, Any]:
        nonlocal best
        assign(vector)
        try:
            with torch.enable_grad():
                value = -model.objective()
                gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        except (torch.linalg.LinAlgError, ValueError):  # type: ignore[attr-defined]
            return min(best[0], 1e10) + 10, np.zeros_like(vector)  # too far: make it back off
        best = min(best, (value.item(), vector.copy()), key=lambda pair: pair[0])
        return value.item(), torch.cat([g.flatten() for g in gradients]).cpu().numpy()

    with one_scipy_thread():
        options = {"maxiter": steps, "ftol": 1e-9}
        bounds = _bounds(model, start, variance)
        minimize(loss, best[1], jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    assign(best[1])
    return -best[0]
