"""A float64 stand-in for a GPyTorch kernel, with its numerically unsafe parts replaced.

The stand-in is a new module tree whose tensors are casts of the original's, so gradients reach
the user's parameters and nothing, an exception included, can change the user's kernel.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._numerics.distance import squared_distance
from .profiles import GAUSSIAN, Profile, matern_profile

with warnings.catch_warnings():
    # GPyTorch's import uses a deprecated torch feature, which our users can do nothing about.
    warnings.filterwarnings("ignore", message="`torch.jit.script` is deprecated")
    import gpytorch as gpytorch
    from linear_operator import to_dense as to_dense

_kernels = gpytorch.kernels


def behaves_as(kernel: nn.Module, base: Any) -> bool:
    """Whether `kernel` computes what `base` does; a subclass may differ only in its set-up."""
    kind: Any = type(kernel)
    return (
        isinstance(kernel, base)
        and kind.forward is base.forward
        and kind.__call__ is base.__call__
        and kind.covar_dist is base.covar_dist
        and getattr(vars(kernel).get("forward"), "func", vars(kernel).get("forward")) in _OURS
    )


def profile_of(kernel: Any) -> Profile | None:
    """None for any kernel but RBF and Matérn."""
    if behaves_as(kernel, _kernels.RBFKernel):
        return GAUSSIAN
    return matern_profile(kernel) if behaves_as(kernel, _kernels.MaternKernel) else None


def _covar_dist(
    x1: Tensor,
    x2: Tensor,
    diag: bool = False,
    last_dim_is_batch: bool = False,
    square_dist: bool = False,
    **_: Any,
) -> Tensor:
    if last_dim_is_batch:
        x1, x2 = x1.mT[..., None], x2.mT[..., None]
    s = (x1 - x2).square().sum(-1) if diag else squared_distance(x1, x2, x1.new_ones(1, 1))
    if square_dist:
        return s.clone()  # GPyTorch's kernels overwrite what they get
    if x1.shape[-1] == 1:  # on a line, smooth functions of |x1 − x2| keep their curvature at 0
        gap = (x1 - x2)[..., 0] if diag else x1 - x2.mT
        return torch.where(gap < 0, -gap, gap)
    return s.clamp_min(1e-200).sqrt()


def _scaled_squares(kernel: Any, x1: Tensor, x2: Tensor, diag: bool, params: Any) -> Tensor:
    scale = kernel.lengthscale.reciprocal()
    if diag or params.get("last_dim_is_batch"):
        return _covar_dist(x1 * scale, x2 * scale, diag, square_dist=True, **params)
    return squared_distance(x1, x2, scale)


def _stationary_forward(
    kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Tensor:
    profile = profile_of(kernel)
    assert profile is not None
    return profile(_scaled_squares(kernel, x1, x2, diag, params))


def _rq_forward(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
    s = _scaled_squares(kernel, x1, x2, diag, params)
    alpha: Tensor = kernel.alpha
    for _ in range((0 if diag else 1) + bool(params.get("last_dim_is_batch"))):
        alpha = alpha[..., None]
    return torch.exp(-alpha * torch.log1p(s / (2 * alpha)))


def _periodic_forward(
    kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Tensor:
    period, lengthscale = kernel.period_length, kernel.lengthscale
    # The remainder is exact, so whole periods drop out before anything is rounded.
    first, second = x1.fmod(period), x2.fmod(period)
    if not diag:
        first, second = first[..., :, None, :], second[..., None, :, :]
        period, lengthscale = period[..., None, :], lengthscale[..., None, :]
    terms = -2 * ((first - second) * (math.pi / period)).sin().square() / lengthscale
    by_column = params.get("last_dim_is_batch")
    gram: Tensor = (terms.movedim(-1, -2 if diag else -3) if by_column else terms.sum(-1)).exp()
    return gram


# GPyTorch's own sums and products of operators factorise them, with jitter and random probes.
def _sum_forward(kernel: Any, x1: Tensor, x2: Tensor, **params: Any) -> Tensor:
    return functools.reduce(torch.add, (to_dense(k(x1, x2, **params)) for k in kernel.kernels))  # type: ignore[no-any-return]


def _product_forward(kernel: Any, x1: Tensor, x2: Tensor, **params: Any) -> Tensor:
    return functools.reduce(torch.mul, (to_dense(k(x1, x2, **params)) for k in kernel.kernels))  # type: ignore[no-any-return]


# The operators that these two return have wrong second derivatives, with no error.
def _multitask_forward(
    kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
) -> Tensor:
    data = to_dense(kernel.data_covar_module.forward(x1, x2, **params))
    tasks = kernel.task_covar_module._eval_covar_matrix()
    blocks = data[..., :, None, :, None] * tasks[..., None, :, None, :]
    gram: Tensor = blocks.flatten(-4, -3).flatten(-2)
    return gram.diagonal(dim1=-2, dim2=-1) if diag else gram


def _index_forward(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
    tasks = kernel._eval_covar_matrix()
    left, right = (
        nn.functional.one_hot(x.long(), tasks.shape[-1]).sum(-2).to(tasks) for x in (x1, x2)
    )
    gram: Tensor = left @ tasks @ right.mT
    return gram.diagonal(dim1=-2, dim2=-1) if diag else gram


_FORWARDS: dict[Any, Callable[..., Tensor]] = {
    _kernels.RBFKernel: _stationary_forward,
    _kernels.MaternKernel: _stationary_forward,
    _kernels.RQKernel: _rq_forward,
    _kernels.PeriodicKernel: _periodic_forward,
    _kernels.AdditiveKernel: _sum_forward,
    _kernels.ProductKernel: _product_forward,
    _kernels.MultitaskKernel: _multitask_forward,
    _kernels.IndexKernel: _index_forward,
}
_OURS = (None, *_FORWARDS.values())


def replace_unsafe_parts(shadow: nn.Module) -> None:
    """Swap in exact distances, and dense forward methods that are twice differentiable."""
    for module in shadow.modules():
        if not isinstance(module, _kernels.Kernel):
            continue
        if type(module).covar_dist is _kernels.Kernel.covar_dist:
            vars(module)["covar_dist"] = _covar_dist
        for base, forward in _FORWARDS.items():
            if behaves_as(module, base):
                vars(module)["forward"] = functools.partial(forward, module)


def scaling_rate(shadow: nn.Module) -> float:
    """The most by which a kernel that we do not evaluate ourselves multiplies raw coordinates.

    That product is rounded before points are subtracted, so entries lose accuracy far from 0.
    """
    rates = [0.0]
    part: Any
    for part in shadow.modules():
        if isinstance(part, _kernels.Kernel) and "forward" not in vars(part):
            if part.has_lengthscale:
                rates.append(1 / part.lengthscale.abs().min().item())
            if hasattr(part, "raw_period_length"):
                rates.append(math.pi / part.period_length.abs().min().item())
            if hasattr(part, "raw_mixture_means"):
                rates.append(2 * math.pi * (part.mixture_means + part.mixture_scales).max().item())
    return max(rates)


def make_shadow(module: nn.Module, device: torch.device, *, frozen: bool) -> Any:
    """Copy a module tree in float64. A frozen copy is detached from later changes to it."""
    copies: dict[int, nn.Module] = {}

    def cast(tensor: Tensor | None, copy: bool) -> Tensor | None:
        if tensor is None:
            return None
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return (tensor.detach() if frozen else tensor).to(device, dtype, copy=copy)

    def visit(source: nn.Module | None) -> nn.Module | None:
        if source is None:
            return None
        if id(source) not in copies:
            copies[id(source)] = object.__new__(type(source))
            state = vars(copies[id(source)])
            for name, value in vars(source).items():
                state[name] = cast(value, frozen) if type(value) is Tensor else value
            state["_parameters"] = {n: cast(p, frozen) for n, p in source._parameters.items()}
            # Always copied, because a forward pass may update them, as BatchNorm's does.
            state["_buffers"] = {n: cast(b, True) for n, b in source._buffers.items()}
            state["_modules"] = {n: visit(child) for n, child in source._modules.items()}
        return copies[id(source)]

    shadow: Any = visit(module)
    # Under dropout or batch statistics, features are no function of the point, and no bound holds.
    for part in copies.values():
        if frozen and not isinstance(part, gpytorch.Module):
            part.training = False
    return shadow


def draw_late_weights(kernel: Any, x: Tensor) -> None:
    """Let an RFFKernel built without `num_dims` draw its weights, as its first call would.

    Until then it defines no function, and each stand-in would draw a different one.
    """
    for module in kernel.modules():
        if isinstance(module, _kernels.RFFKernel) and not hasattr(module, "randn_weights"):
            like = module.raw_lengthscale
            devices = [like.device] if like.is_cuda else []
            with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
                to_dense(kernel(like.new_zeros(1, x.shape[-1])))
