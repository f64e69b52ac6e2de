"""GPyTorch kernels that take their hyperparameters as arguments and hold them in float64.

GPyTorch's own constructors ignore `lengthscale=`, and its setters round to float32.
"""

import reprlib
from collections.abc import Sequence
from typing import Any

import torch

from .._util.checks import as_number, as_tensor
from .._util.devices import KeepsFloat64
from .extra_kernels import as_active_dims
from .profiles import MATERN, Profile
from .recognise import Kernel
from .shadow import gpytorch

ENDLESS = 1e30  # a lengthscale that makes a kernel a constant


def log_scale() -> Any:
    """Parameters are stored as logarithms, so that training does not depend on their units."""
    return gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)


class Scaled(KeepsFloat64, gpytorch.kernels.ScaleKernel):  # type: ignore[misc]
    """outputscale · a kernel of this `kind`, which has a lengthscale."""

    def __init__(
        self, kind: Any, lengthscale: float | Sequence[float], outputscale: float, **options: Any
    ) -> None:
        given = as_tensor(lengthscale, "lengthscale").reshape(-1).tolist()
        if not (values := [as_number(value, "lengthscale") for value in given]):
            raise ValueError("lengthscale is empty. Pass one number, or one for each column.")
        base = kind(
            ard_num_dims=len(values) if len(values) > 1 else None,
            active_dims=as_active_dims(options.pop("active_dims")),
            lengthscale_constraint=log_scale(),
            **options,
        )
        super().__init__(base, outputscale_constraint=log_scale())
        self.double()
        self.base_kernel.lengthscale = torch.tensor(values, dtype=torch.float64)
        self.outputscale = torch.tensor(as_number(outputscale, "outputscale"), dtype=torch.float64)


class RBF(Scaled):
    """outputscale · exp(−r²/2), where r = ‖(x − y)/lengthscale‖.

    Args:
        lengthscale: One positive number, or one for each column used, shape (d,).
        outputscale: The prior variance k(x, x).
        active_dims: The columns to use, counted from 0; all by default.

    Examples:
        >>> kernel = et.kernels.RBF(0.5)
        >>> x = torch.tensor([[0.0], [0.5]], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 4)  # exp(−1/2)
        0.6065
    """

    def __init__(
        self,
        lengthscale: float | Sequence[float],
        *,
        outputscale: float = 1.0,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        kind = gpytorch.kernels.RBFKernel
        super().__init__(kind, lengthscale, outputscale, active_dims=active_dims)


class Matern(Scaled):
    """outputscale · p(a)·exp(−a), where a = √(2·nu)·‖(x − y)/lengthscale‖.

    p(a) is 1, 1 + a or 1 + a + a²/3, as `nu` is 0.5, 1.5 or 2.5.

    Args:
        lengthscale: One positive number, or one for each column used, shape (d,).
        nu: The smoothness: 0.5, 1.5 or 2.5.
        outputscale: The prior variance k(x, x).
        active_dims: The columns to use, counted from 0; all by default.

    Examples:
        >>> kernel = et.kernels.Matern(0.5, nu=0.5)
        >>> x = torch.tensor([[0.0], [0.5]], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 4)  # exp(−1)
        0.3679
    """

    def __init__(
        self,
        lengthscale: float | Sequence[float],
        *,
        nu: float = 2.5,
        outputscale: float = 1.0,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        if nu not in tuple(MATERN):
            raise ValueError(f"nu is {nu!r}. Use 0.5, 1.5 or 2.5, or the RBF kernel for infinity.")
        kind = gpytorch.kernels.MaternKernel
        super().__init__(kind, lengthscale, outputscale, nu=nu, active_dims=active_dims)


def stationary_kernel(profile: Profile, lengthscale: Any, **options: Any) -> Kernel:
    """The `RBF` or `Matern` kernel that has this profile."""
    shape = profile.description()
    return {"RBF": RBF, "Matern": Matern}[shape.pop("type")](lengthscale, **shape, **options)


class Linear(KeepsFloat64, gpytorch.kernels.LinearKernel):  # type: ignore[misc]
    """outputscale · ⟨x, y⟩.

    Args:
        outputscale: The prior variance of each weight.
        active_dims: The columns to use, counted from 0; all by default.

    Examples:
        >>> kernel = et.kernels.Linear(outputscale=2)
        >>> x = torch.tensor([[1, 2], [3, 4]], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 4)
        22.0
    """

    def __init__(
        self, *, outputscale: float = 1.0, active_dims: Sequence[int] | None = None
    ) -> None:
        super().__init__(active_dims=as_active_dims(active_dims), variance_constraint=log_scale())
        self.double()
        self.variance = torch.tensor(as_number(outputscale, "outputscale"), dtype=torch.float64)


def _parts(kernels: Sequence[Kernel]) -> Sequence[Kernel]:
    listed = isinstance(kernels, Sequence) and len(kernels) > 0
    if not listed or not all(isinstance(kernel, gpytorch.kernels.Kernel) for kernel in kernels):
        raise TypeError(f"kernels is {reprlib.repr(kernels)}. Pass a list of GPyTorch kernels.")
    return kernels


class Sum(gpytorch.kernels.AdditiveKernel):  # type: ignore[misc]
    """k₁(x, y) + k₂(x, y) + …: `a + b` in a form that a configuration file can name.

    Args:
        kernels: One or more GPyTorch kernels.

    Examples:
        >>> kernel = et.kernels.Sum([et.kernels.RBF(1), et.kernels.Linear()])
        >>> x = torch.tensor([[1], [2]], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 4)  # exp(−1/2) + 2
        2.6065
    """

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        super().__init__(*_parts(kernels))


class Product(gpytorch.kernels.ProductKernel):  # type: ignore[misc]
    """k₁(x, y) · k₂(x, y) · …: `a * b` in a form that a configuration file can name.

    Args:
        kernels: One or more GPyTorch kernels.

    Examples:
        >>> kernel = et.kernels.Product([et.kernels.RBF(1), et.kernels.Categorical(0.5)])
        >>> x = torch.tensor([[1], [2]], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 4)  # exp(−1/2)/2
        0.3033
    """

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        super().__init__(*_parts(kernels))
