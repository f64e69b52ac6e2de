"""Choose a kernel from measurements by marginal likelihood, or from the points by a heuristic."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._covariance.extra_kernels import Categorical
from .._covariance.recognise import Kernel, as_scalar_covariance
from .._covariance.resolution import require_resolved
from .._covariance.typed import RBF, Matern, Product
from .._regression.gaussian_process import MOST_FITTED, as_values, holding
from .._regression.kernel_prior import FreeKernel
from .._regression.kernel_regression import FINAL_STEPS, SCREENED, SCREENING_STEPS
from .._regression.likelihood import Data, Likelihood
from .._util.checks import TensorLike, as_count, as_indices, as_noise, as_points
from .._util.errors import warn
from .._util.modes import detached
from .._util.seeds import make_generator
from ._result import KernelAndNoise

_HEURISTIC_NOISE = 0.01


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
    estimate, and need not be the global maximum. `et.GaussianProcess` adds priors and handles
    outliers, so prefer it unless you want the plain maximum, or a kernel of your own fitted.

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
        With known noise variances, `noise` is their mean. Its `model` predicts.

    Examples:
        >>> x = torch.linspace(0, 6, 40)
        >>> fitted = et.kernels.fit(x, x.sin())
        >>> design = et.greedy_design(x, 5, kernel=fitted.kernel, noise=fitted.noise)
    """
    points = as_points(x, "x", batched=False).double()
    values = as_values(y, points, "Leave out the points that have no measurement.")
    if len(values) < 3 or values.min() == values.max():
        raise ValueError(
            f"y has {len(values)} measurements with {len(values.unique())} different values. "
            "Fitting needs at least 3 that vary; until then, use et.kernels.guess."
        )
    known, weights = None, torch.ones_like(values)
    if noise is not None:
        each = as_noise(noise, "noise", points, batched=False)
        known, weights = each.mean().item(), weights * (each.mean() / each)
    order = torch.randperm(len(points), generator=make_generator(seed))
    order = order[: as_count(max_points, "max_points", least=3)]
    data, variance = Data(points, values, weights), values.var().item()
    start = guess(points, outputscale=variance).kernel if kernel is None else kernel
    prior = FreeKernel(start, flat=True)

    # The likelihood has several peaks, so a few starts are compared on a subset first.
    screened = Likelihood(data.only(order[:SCREENED]), prior, known, None, variance)
    likelihood = Likelihood(data.only(order), prior, known, None, variance)
    mode, value = likelihood.search(FINAL_STEPS, screened.search(SCREENING_STEPS)[0])
    if value == -math.inf:
        raise ValueError(
            "The likelihood cannot be computed with this kernel: K + noise·I is singular in "
            "float64. Start from an outputscale near the variance of y, or raise noise."
        )
    found = likelihood.hyperparameters(mode)
    fitted, (level, mean) = prior.kernel(found[:-2]), found[-2:].tolist()
    covariance = as_scalar_covariance(fitted, points)
    require_resolved(covariance, x, "x")
    gram = covariance.matrix(points[order])
    if (gram - gram.diagonal().diag()).abs().amax(1).median() < 0.02 * variance:
        warn(
            f"The {len(gram)} measurements show almost no correlation between points, so the "
            "fitted kernel says little about where to measure. Add measurements closer together, "
            "or set the lengthscale yourself."
        )
    subset = f"{len(order):,} of " if len(order) < len(points) else ""
    source = f"fitted by marginal likelihood to {subset}{len(points):,} measurements"
    model = holding(fitted, level, mean, data)
    return KernelAndNoise(fitted, level, source, mean, likelihood.log_likelihood(mode), model=model)
