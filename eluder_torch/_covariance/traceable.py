"""Which kernels the compiler can trace. Importing this loads the compiler, which takes seconds."""

from typing import Any

import torch
from torch import nn

from .extra_kernels import Categorical, FormKernel
from .shadow import gpytorch

_kernels, _limits = gpytorch.kernels, gpytorch.constraints
_KNOWN = (
    *(_kernels.RBFKernel, _kernels.MaternKernel, _kernels.RQKernel, _kernels.PeriodicKernel),
    *(_kernels.LinearKernel, _kernels.ScaleKernel, _kernels.AdditiveKernel, _kernels.ProductKernel),
    *(_limits.Positive, _limits.GreaterThan, _limits.LessThan, _limits.Interval),
    *(Categorical, nn.ModuleList, nn.Softplus),
)


def _only_sets_up(kind: type) -> bool:
    """Whether a subclass or a mixin adds nothing that could change what a kernel computes."""
    if kind.__module__.startswith("torch.fx."):  # export's proxy for a module with shared parts
        return True
    return all(
        name in ("__init__", "_apply") or (name.startswith("__") and not callable(value))
        for name, value in vars(kind).items()
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_known(kind: type) -> bool:
    """Whether it computes the same as a class that has a form of ours."""
    for base in kind.__mro__:
        ours = issubclass(base, FormKernel) and base.__module__.startswith("eluder_torch.")
        if (ours or base in _KNOWN) and all(map(_only_sets_up, {*kind.__mro__} - {*base.__mro__})):
            return True
    return False


def is_traceable(part: Any) -> bool:
    if isinstance(part, gpytorch.priors.Prior):  # which no gain reads
        return True
    if not _is_known(type(part)) or "forward" in part.__dict__ or "transform" in part.__dict__:
        return False
    if not isinstance(getattr(part, "nu", 0), (int, float)):  # the compiler hides NumPy's values
        return False
    return all([is_traceable(child) for child in part._modules.values()])  # noqa: C419
