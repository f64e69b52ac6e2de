"""Take the kernel and the noise from a fitted GPyTorch or BoTorch model, and check them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import Transformed
from .._covariance.forms import select_columns
from .._covariance.probe import refuse_known_faults, spread_rows
from .._covariance.recognise import Kernel, as_covariance, as_scalar_covariance
from .._covariance.shadow import gpytorch
from .._covariance.typed import log_scale, stationary_kernel
from .._posterior.make_factor import make_factor
from .._util.checks import TensorLike, as_count, as_points_like
from .._util.modes import detached
from ._model_copy import ModelCopy, named
from ._result import KernelAndNoise

_AGREEMENT = 1e-6


@detached
def from_model(
    model: nn.Module, *, output: int | None = None, at: TensorLike | None = None
) -> KernelAndNoise:
    """Copy a fitted exact GP's kernel and noise, in the units of its raw inputs and outcomes.

    BoTorch's input transforms become part of the kernel, and `Standardize` rescales the kernel and
    the noise. After a nonlinear outcome transform such as `Log`, both describe the transformed
    outcome. The prior covariance and the posterior variance are compared with the model's own at
    a few points, and a model that they do not match is refused with the cause.

    Args:
        model: It needs `covar_module` and a Gaussian `likelihood`. It is not changed.
        output: Which output or ensemble member, for a model that has a batch of independent ones.
        at: Where new measurements may be taken, shape (m, d). A model whose noise differs between
            tasks or measurements needs it. `noise` is then theirs: shape (m,), or one number if
            they share it. With known noise for each measurement, that of a new one is their mean.

    Returns:
        A copy of the `kernel`, the `noise` of a new measurement, and the model's training inputs
        as `given`, with their `given_noise`.

    Examples:
        >>> import gpytorch
        >>> class Model(gpytorch.models.ExactGP):
        ...     def forward(self, x):
        ...         covariance = self.covar_module(x)
        ...         return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], covariance)
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> model = Model(torch.zeros(1, 1), torch.ones(1), likelihood)
        >>> model.covar_module, likelihood.noise = et.kernels.RBF(0.2), 0.01
        >>> et.kernels.from_model(model)
        KernelAndNoise(RBF(lengthscale=0.2, outputscale=1), noise=0.01; taken from a Model)
    """
    own = ModelCopy(_as_exact_gp(model))
    refuse_known_faults(own.kernel)
    output = _as_output(output, own)
    given = own.raw_inputs.expand(math.prod(own.batch), -1, -1)[output].clone()
    new = as_points_like(at, "at", given, "the model", batched=False)
    probes = torch.cat([_between(given), new[spread_rows(len(new), 4)]])
    kernel = _kernel_with_same_prior(own, output, probes)
    given_noise, noise = own.given_noise()[output].clone(), own.noise(new if len(new) else given)
    _require_usable_noise(own, given, given_noise, noise[output], asked=len(new) > 0)
    _require_same_posterior(own, output, kernel, given, probes)
    level = noise[output].mean().item() if _is_even(noise[output]) else noise[output].clone()
    source = f"taken from a {own.name}{own.notes}"
    if own.knows_noise and not _is_even(given_noise):
        source += ", with noise the mean of its uneven given_noise"
    return KernelAndNoise(kernel, level, source, given=given, given_noise=given_noise)


def _as_exact_gp(model: Any) -> Any:
    if not isinstance(model, gpytorch.models.ExactGP):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass an exact GP with a covar_module; for a "
            "ModelListGP, one of model.models. For other models pass kernel and noise yourself."
        )
    name, remedy = f"model ({type(model).__name__})", "Pass kernel and noise yourself."
    if not hasattr(model, "covar_module"):
        raise TypeError(f"{name} has no single covar_module. {remedy}")
    if model.covar_module is None or model.train_inputs is None:
        raise ValueError(f"{name} has no training data or is not fitted yet. Fit it first.")
    if len(model.train_inputs) != 1:
        raise ValueError(f"{name} takes {len(model.train_inputs)} input tensors, not one. {remedy}")
    point = model.train_inputs[0][..., :1, :]
    if (outputs := model.covar_module.num_outputs_per_input(point, point)) != 1:
        raise ValueError(
            f"{name} has {outputs} correlated outputs at each point. Put the task in a column, as "
            "MultiTaskGP does, or pass kernel and noise yourself."
        )
    return model


def _as_output(output: int | None, own: ModelCopy) -> int:
    count = math.prod(own.batch)
    if len(own.batch) > 1 or (count > 1 and output is None):
        raise own.refusal(
            f"has a batch of {tuple(own.batch)} outputs or ensemble members",
            "Choose one with output=0, or pass a model with a single batch dimension.",
        )
    if (output := as_count(output or 0, "output")) >= count:
        raise ValueError(f"output is {output}, but the model has {count}. Use 0 to {count - 1}.")
    return output


def _between(given: Tensor) -> Tensor:
    """Points among the measured ones. Whole numbers may be tasks or levels, so they stay."""
    rows = given[spread_rows(len(given), 8)]
    return rows.where((given == given.round()).all(0), rows.lerp(rows.roll(1, 0), 0.3))


def _kernel_with_same_prior(own: ModelCopy, output: int, x: Tensor) -> Kernel:
    """A forward method may do anything around its kernel, and only a probe can tell."""
    theirs = own.prior(x, output)
    if len(theirs) != len(x):
        raise own.refusal("has an input transform that turns each point into several")
    try:
        kernel = _in_raw_units(own, output, x[:1])
        gap = (as_scalar_covariance(kernel, x).matrix(x) - theirs).abs().max()
        if gap <= _AGREEMENT * theirs.abs().max():
            return kernel
        other = ", or its outputs' parameters cannot be told apart" if own.batch else ""
    except (ValueError, RuntimeError, IndexError) as error:
        other = f", or that kernel is unusable ({str(error).rstrip('. ')})"
    raise own.refusal(
        f"does more in its forward method than apply covar_module to the inputs{other}",
        "Build the kernel yourself, for example "
        "et.kernels.Transformed(model.feature_extractor, model.covar_module).",
    )


def _is_even(noise: Tensor) -> bool:
    return bool(noise.max() <= noise.min() * (1 + 1e-9))


def _require_usable_noise(
    own: ModelCopy, given: Tensor, given_noise: Tensor, noise: Tensor, *, asked: bool
) -> None:
    """One `noise` must stand for every measurement, unless the caller has `asked` for more."""
    every = torch.cat([given_noise, noise])
    if every.min() > 0 and (asked or _is_even(every)):
        return
    levels = f"from {every.min():.3g} to {every.max():.3g}"
    if (column := getattr(own.own, "_task_feature", None)) is not None:
        tasks = given[:, column]
        means = (f"task {t:g}: {given_noise[tasks == t].mean():.3g}" for t in tasks.unique())
        levels += f" (by its tasks, {', '.join(means)})"
    if not every.min() > 0:
        remedy = "Give every measurement some noise; BoTorch does if tasks count 0, 1, 2, ..."
        raise own.refusal(f"has noise variances {levels}, and 0 makes a gain infinite", remedy)
    if not (own.knows_noise and _is_even(noise)):
        remedy = "Pass your candidates as at=, and then use the result's given_noise too."
        raise own.refusal(f"has noise variances {levels}, and no one noise is right", remedy)


def _require_same_posterior(
    own: ModelCopy, output: int, kernel: Kernel, given: Tensor, x: Tensor
) -> None:
    rows = own.thin()
    theirs = own.variance(x)[output]
    factor = make_factor(as_scalar_covariance(kernel, x), x, capacity=len(rows))
    factor.add(given[rows], own.given_noise()[output])
    gaps = (factor.pool_variance - theirs).abs()
    if not (close := gaps <= _AGREEMENT * (theirs + 0.01 * factor.pool_prior)).all():
        row = int((~close).nonzero()[0])
        raise own.refusal(
            f"has the posterior variance {theirs[row]:.7g} where its kernel, noise and training "
            f"inputs give {factor.pool_variance[row]:.7g}. So it approximates its posterior, "
            "correlates its noise, or transforms training and new points differently"
        )


def _one_of_batch(kernel: Any, output: int) -> Any:
    """Not kernel[output], which also indexes the buffer that holds active_dims."""
    batched = [
        m for m in kernel.modules() if isinstance(m, gpytorch.kernels.Kernel) and m.batch_shape
    ]
    for part in batched:
        for parameter in part.parameters(recurse=False):
            own = part._batch_shape or isinstance(part, gpytorch.kernels.ScaleKernel)
            if own and parameter.shape[:1] == part.batch_shape:
                parameter.data = parameter.data[output % len(parameter)]
    for part in batched:
        part.batch_shape = torch.Size()
    return kernel


class ModelKernel(Transformed):
    """A model's kernel behind its input transform and its numbering of tasks, in any mode."""

    def __init__(self, own: ModelCopy, output: int, kernel: Kernel) -> None:
        super().__init__(nn.Identity() if own.transform is None else own.transform, kernel)
        self._batch, self._output = tuple(own.raw_inputs.shape[:-2]), output
        renumbered = getattr(own.own, "_task_mapper", None) is not None
        self.tasks: list[int] = sorted(own.own._expected_task_values) if renumbered else []
        self._task_column: int = own.own._task_feature if renumbered else 0

    def train(self, mode: bool = True) -> "ModelKernel":
        """The transform stays in eval mode, or Normalize would take its bounds from every call."""
        super().train(mode)
        self._modules["transform"].eval()
        return self

    def _mapped(self, rows: Tensor) -> Tensor:
        x = self.transform(rows.expand(*self._batch, -1, -1))
        x = x[self._output % len(x)] if x.ndim == 3 else x
        if not self.tasks:
            return x
        column = self._task_column
        known, number = (x[:, column, None] == x.new_tensor(self.tasks)).max(-1)
        if not known.all():
            raise ValueError(
                f"A point has the task {x[~known][0, column]:g} in column {column}. Use one of "
                f"the model's tasks, {self.tasks}."
            )
        return torch.cat([x[:, :column], number[:, None].to(x), x[:, column + 1 :]], 1)


def _in_raw_units(own: ModelCopy, output: int, like: Tensor) -> Kernel:
    kernel = _one_of_batch(own.kernel, output)
    factor = own.scale[output % len(own.scale)].item()
    scaled: Any = gpytorch.kernels.ScaleKernel(kernel, outputscale_constraint=log_scale()).to(like)
    scaled.outputscale = like.new_tensor(factor)
    whole = ModelKernel(own, output, scaled).eval()
    affine = own.transform is None or named(own.transform, "AffineInputTransform")
    if whole.tasks or not affine:
        return whole  # type: ignore[no-any-return]
    if (plain := as_covariance(kernel, like).stationary) is None:
        return scaled if own.transform is None else whole  # type: ignore[no-any-return]
    # Folded into the lengthscales, so that the fast paths and box certificates still apply.
    slopes = torch.autograd.functional.jacobian(lambda x: whole.features(x).sum(), like)
    rates = plain.inverse_lengthscale * select_columns(slopes, plain.dims).abs()
    return stationary_kernel(
        plain.profile,
        rates.reciprocal()[0].tolist(),
        outputscale=factor * plain.outputscale.item(),
        active_dims=None if plain.dims is None else plain.dims.tolist(),
    )
