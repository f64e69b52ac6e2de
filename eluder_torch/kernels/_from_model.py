"""Take the kernel and the noise from a fitted GPyTorch or BoTorch model."""

import copy
import math
import reprlib
from typing import Any

import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import Transformed
from .._covariance.forms import select_columns
from .._covariance.recognise import Kernel, as_covariance
from .._covariance.shadow import gpytorch, to_dense
from .._util.checks import as_count
from .._util.modes import detached
from ._result import KernelAndNoise
from ._typed import log_scale, stationary_kernel


@detached
def from_model(model: nn.Module, *, output: int | None = None) -> KernelAndNoise:
    """Copy a fitted exact GP's kernel and noise, in the units of its raw inputs and outcomes.

    BoTorch's input transforms become part of the kernel, and `Standardize` rescales the kernel and
    the noise. After a nonlinear outcome transform such as `Log`, both describe the transformed
    outcome. With known noise for each measurement, the noise is their mean.

    Args:
        model: It needs `covar_module` and a Gaussian `likelihood`. It is not changed.
        output: Which output, for a model that has a batch of independent ones.

    Returns:
        A copy of the kernel, and the noise variance.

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
    if not isinstance(model, gpytorch.models.ExactGP) or not hasattr(model, "covar_module"):
        raise TypeError(
            f"model is {reprlib.repr(model)}. Pass an exact GP with a covar_module; for a "
            "ModelListGP, one of model.models. For other models pass kernel and noise yourself."
        )
    own: Any = copy.deepcopy(model).double().eval()
    if own.train_inputs is None or not hasattr(own.likelihood, "noise_covar"):
        raise ValueError(
            f"model ({type(model).__name__}) has no training data or no single Gaussian noise. "
            "Pass kernel and noise yourself."
        )
    inputs = own.train_inputs[0].double()
    _require_plain_forward(own, inputs[..., :8, :])
    kernel, noise = own.covar_module, own.likelihood.noise
    scale, notes = _outcome_scale(getattr(own, "outcome_transform", None))

    count = math.prod(inputs.shape[:-2])
    if inputs.ndim > 3 or (count > 1 and output is None):
        raise ValueError(
            f"model has a batch of {tuple(inputs.shape[:-2])} outputs. Choose one with output=0, "
            "or pass a model with a single batch dimension."
        )
    if (output := as_count(output or 0, "output")) >= count:
        raise ValueError(f"output is {output}, but the model has {count}. Use 0 to {count - 1}.")
    if inputs.ndim == 3:
        kernel = _one_of_batch(kernel, output)
        noise = noise.expand(count, -1)[output]
    factor = scale.reshape(-1).expand(count)[output].item() ** 2

    like = inputs.reshape(-1, inputs.shape[-1])[:1]
    kernel = _in_raw_units(kernel, getattr(own, "input_transform", None), factor, like)
    source = f"taken from a {type(model).__name__}{notes}"
    return KernelAndNoise(kernel, factor * noise.mean().item(), source)


def _require_plain_forward(model: Any, inputs: Tensor) -> None:
    """A forward method may do anything before it calls the kernel, and only a probe can tell."""
    prior = model.forward(inputs).covariance_matrix
    try:
        same = torch.allclose(prior, to_dense(model.covar_module(inputs)), rtol=1e-8, atol=1e-12)
    except RuntimeError:
        same = False
    if not same:
        raise ValueError(
            f"model ({type(model).__name__}) does more in its forward method than apply "
            "covar_module to the inputs. Build the kernel yourself, for example "
            "et.kernels.Transformed(model.feature_extractor, model.covar_module)."
        )


def _named(module: Any, name: str) -> bool:
    """isinstance for BoTorch's classes, which need not be installed."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _outcome_scale(transform: Any) -> tuple[Tensor, str]:
    scale = torch.ones((), dtype=torch.float64)
    chained = _named(transform, "ChainedOutcomeTransform")
    steps = list(transform.values()) if chained else [] if transform is None else [transform]
    for step in reversed(steps):
        if type(step).__name__ != "Standardize":
            return scale, f", on the scale of its {type(step).__name__} outcome transform"
        scale = scale * step.stdvs
    return scale, ""


def _one_of_batch(kernel: Any, output: int) -> Any:
    """Not kernel[output], which also indexes the buffer that holds active_dims."""
    batched = [
        m for m in kernel.modules() if isinstance(m, gpytorch.kernels.Kernel) and m.batch_shape
    ]
    for part in batched:
        for parameter in part.parameters(recurse=False):
            if part._batch_shape or isinstance(part, gpytorch.kernels.ScaleKernel):
                parameter.data = parameter.data[output]
    for part in batched:
        part.batch_shape = torch.Size()
    return kernel


def _in_raw_units(kernel: Any, transform: Any, factor: float, like: Tensor) -> Kernel:
    if transform is not None and not getattr(transform, "transform_on_eval", True):
        transform = None
    plain = as_covariance(kernel, like).stationary
    affine = transform is None or _named(transform, "AffineInputTransform")
    if affine and plain is not None:
        # Folded into the lengthscales, so that the fast paths and box certificates still apply.
        slopes = torch.ones_like(like)
        if transform is not None:
            slopes = torch.autograd.functional.jacobian(lambda x: transform(x).sum(), like)
        rates = plain.inverse_lengthscale * select_columns(slopes, plain.dims).abs()
        return stationary_kernel(
            plain.profile,
            rates.reciprocal()[0].tolist(),
            outputscale=factor * plain.outputscale.item(),
            active_dims=None if plain.dims is None else plain.dims.tolist(),
        )
    scaled: Any = gpytorch.kernels.ScaleKernel(kernel, outputscale_constraint=log_scale()).to(like)
    scaled.outputscale = like.new_tensor(factor)
    return scaled if transform is None else Transformed(transform, scaled)
