"""Read the commonest kernels without the cost of a stand-in: RBF or Matérn, perhaps scaled."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._util.checks import extremes
from .._util.modes import traced
from .forms import Stationary
from .profiles import Profile
from .shadow import behaves_as, gpytorch, profile_of, widened

_kernels = gpytorch.kernels


@dataclass(eq=False)
class LoneKernel:
    """Its values in float64, none of them checked, and the raw parameters that errors name."""

    profile: Profile
    lengthscale: Tensor
    raw_lengthscale: Tensor
    outputscale: Tensor | None = None
    raw_outputscale: Tensor | None = None

    def is_valid(self) -> bool:
        ranges = (extremes(t) for t in (self.lengthscale, self.outputscale) if t is not None)
        return all(least > 0 and most < math.inf for least, most in ranges)

    def covariance(self) -> Stationary:
        scale = self.lengthscale.new_ones(()) if self.outputscale is None else self.outputscale
        return Stationary(self.profile, self.lengthscale.reciprocal(), scale, None)


def lone_kernel(kernel: Any, x: Tensor) -> LoneKernel | None:
    """None for any other kernel, and for one that does not fit the columns of x."""
    scaled = behaves_as(kernel, _kernels.ScaleKernel)
    base = kernel._modules["base_kernel"] if scaled else kernel
    if (profile := profile_of(base)) is None or kernel.active_dims is not None:
        return None
    if base.ard_num_dims is not None and base.ard_num_dims != x.shape[-1]:
        return None
    lengthscale = _positive_parameter(base, "lengthscale", _kernels.Kernel, x.device)
    if lengthscale is None or not scaled:
        return lengthscale and LoneKernel(profile, *lengthscale)
    outputscale = _positive_parameter(kernel, "outputscale", _kernels.ScaleKernel, x.device)
    if outputscale is None or kernel.ard_num_dims:
        return None
    return LoneKernel(profile, *lengthscale, *outputscale)


def _positive_parameter(
    kernel: Any, name: str, owner: type, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """A value under GPyTorch's plain positive constraint, and its raw parameter."""
    raw = kernel._parameters.get(f"raw_{name}")
    constraint = kernel._modules.get(f"raw_{name}_constraint")
    plain = gpytorch.constraints.Positive
    if raw is None or raw.numel() == 0 or not isinstance(constraint, plain):
        return None
    # Only subclasses that change nothing are traced, and export makes some of its own.
    if not traced() and not (
        type(constraint) is plain and getattr(type(kernel), name) is getattr(owner, name)
    ):
        return None
    ready = raw.dtype is torch.float64 and raw.device == device
    return constraint.transform(raw if ready else widened(raw, device)), raw
