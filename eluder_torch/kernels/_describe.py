"""A kernel as plain data: its class in this package, and that class's arguments."""

from typing import Any

import torch

from .._covariance.extra_kernels import Categorical
from .._covariance.recognise import Kernel, require_kernel
from .._covariance.shadow import behaves_as, gpytorch, make_shadow, profile_of


class NoDescription(ValueError):
    pass


def describe(kernel: Kernel) -> dict[str, Any]:
    require_kernel(kernel)
    return _describe(make_shadow(kernel, torch.device("cpu"), frozen=True), None, 1.0)


def _rounded(value: float) -> float:
    return float(f"{value:.14g}")  # drops the last-digit dust of the stored logarithm


def _describe(kernel: Any, dims: list[int] | None, scale: float) -> dict[str, Any]:
    """Outer column choices and scales are pushed down to the leaves."""
    kernels = gpytorch.kernels
    if kernel.batch_shape:
        raise NoDescription(f"kernel has batch shape {tuple(kernel.batch_shape)}. Pass kernel[i].")
    if kernel.active_dims is not None:
        own = kernel.active_dims.reshape(-1).tolist()
        dims = own if dims is None else [dims[column] for column in own]
    while behaves_as(kernel, kernels.ScaleKernel):
        scale, kernel = scale * kernel.outputscale.item(), kernel.base_kernel
    columns = {} if dims is None else {"active_dims": dims}

    if (profile := profile_of(kernel)) is not None:
        lengths = [_rounded(value) for value in kernel.lengthscale.reshape(-1).tolist()]
        return {
            **profile.description(),
            "lengthscale": lengths if len(lengths) > 1 else lengths[0],
            "outputscale": _rounded(scale),
            **columns,
        }
    if behaves_as(kernel, kernels.LinearKernel) and kernel.variance.numel() == 1:
        return {
            "type": "Linear",
            "outputscale": _rounded(scale * kernel.variance.item()),
            **columns,
        }
    if behaves_as(kernel, Categorical) and scale == 1:
        return {
            "type": "Categorical",
            "correlation": _rounded(kernel.correlation.item()),
            **columns,
        }
    if behaves_as(kernel, kernels.AdditiveKernel):
        return {"type": "Sum", "kernels": [_describe(k, dims, scale) for k in kernel.kernels]}
    if behaves_as(kernel, kernels.ProductKernel):
        factors = sorted(kernel.kernels, key=lambda factor: isinstance(factor, Categorical))
        parts = [_describe(k, dims, 1.0 if i else scale) for i, k in enumerate(factors)]
        return {"type": "Product", "kernels": parts}
    raise NoDescription(
        f"kernel holds a {type(kernel).__name__} that has no description. Use RBF, Matern, Linear "
        "or unscaled Categorical kernels and their sums and products, or save its state_dict."
    )


def one_line(kernel: Kernel) -> str:
    """For people to read, to four digits."""

    def show(value: Any) -> str:
        if isinstance(value, list):
            more = ", ..." if len(value) > 8 else ""
            return f"[{', '.join(map(show, value[:8]))}{more}]"
        if not isinstance(value, dict):
            return f"{value:.4g}"
        if "kernels" in value:
            sign = " + " if value["type"] == "Sum" else " * "
            return sign.join(
                f"({show(k)})" if "kernels" in k else show(k) for k in value["kernels"]
            )
        listed = ", ".join(f"{key}={show(item)}" for key, item in value.items() if key != "type")
        return f"{value['type']}({listed})"

    try:
        return show(describe(kernel))
    except NoDescription:
        return type(kernel).__name__
