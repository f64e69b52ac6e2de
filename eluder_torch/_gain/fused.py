"""The fast path for RBF and Matérn kernels: one autograd node from the points to the gain.

It builds the correlation matrix in place, and its backward pass uses the inverse once.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._covariance.forms import Stationary, select_columns
from .._covariance.profiles import Profile
from .._numerics.distance import (
    distance_gradients,
    product_distances,
    product_error,
    squared_distance,
)
from .._numerics.linalg import diagonal, factorise_, inverse_from_cholesky
from .._util.checks import extremes
from .._util.memory import chunks, empty
from .._util.modes import needs_graph, under_transform
from .kernel_form import kernel_gain
from .logdet import TINY
from .request import GainRequest

_LEAST_NUGGET = 1e-9  # per point; below it the general path watches for rounding
_PRODUCT_SLACK = 1e-10  # error allowed in a correlation, relative to the nugget


class _Settings(NamedTuple):
    profile: Profile
    seen: int
    least_nugget: float
    train: bool


class _FusedGain(torch.autograd.Function):
    """Gain of x[..., seen:, :] given the rows before. `nugget` is noise/outputscale."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, nugget: Tensor, settings: _Settings) -> Tensor:
        profile, seen, least, train = ctx.settings = settings
        z = (x - x.mean(-2, keepdim=True)).mul_(scale)
        norms = (z * z).sum(-1, keepdim=True)
        ctx.compact = profile.steepest < math.inf and (
            product_error(norms, z.shape[-1]) <= _PRODUCT_SLACK * least
        )
        if ctx.compact:
            matrix = product_distances(z, norms, profile.rate)
        else:
            matrix = profile.argument_(squared_distance(x, x, scale))
        slope = empty(matrix.shape, x.device) if train else None
        for part, slope_part in _pieces(matrix, slope):
            profile.overwrite(part, slope_part)
        pivots = diagonal(matrix).copy_(nugget + 1)
        lower = factorise_(matrix)
        ctx.save_for_backward(x, scale, nugget, lower, slope, z)
        increments = (pivots * pivots).div_(nugget).log_()
        return (increments[..., seen:] if seen else increments).sum(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, nugget, lower, slope, z = ctx.saved_tensors
        profile, seen, _, _ = ctx.settings
        if torch.is_grad_enabled():
            return *_general_gradients(upstream, x, scale, nugget, profile, seen), None
        weights = inverse_from_cholesky(lower)
        if seen:
            weights[..., :seen, :seen] -= inverse_from_cholesky(lower[..., :seen, :seen])
        own, by_nugget = diagonal(weights), None
        if ctx.needs_input_grad[2]:
            by_nugget = own - nugget.reciprocal()
            by_nugget[..., :seen] = own[..., :seen]
            by_nugget = by_nugget * upstream[..., None]
        own.zero_()
        weights.mul_(slope)
        wide = upstream[..., None, None] if upstream.ndim else upstream
        if not ctx.compact:
            first, second, third = distance_gradients(weights, x, x, scale)
            wide = wide * profile.slope_unit
            return (first + second) * wide, third * wide, by_nugget, None
        # Products are twice as fast with the thin factor on the left.
        by_z = (z * weights.sum(-1, keepdim=True)).sub_((z.mT @ weights).mT)
        # Not in place: under a vectorised Jacobian, `upstream` has a hidden batch dimension.
        by_z = by_z * (wide * (4 * profile.slope_unit))
        by_scale = (by_z * z).sum_to_size(scale.shape) / scale if ctx.needs_input_grad[1] else None
        return by_z.mul_(scale), by_scale, by_nugget, None


def _pieces(matrix: Tensor, slope: Tensor | None) -> list[tuple[Tensor, Tensor | None]]:
    """Matching runs of rows of the two, each small enough to stay in cache."""
    count = matrix.shape[-2]
    parts = list(chunks(count, matrix.numel() // count * 2, device=matrix.device))
    if len(parts) == 1:
        return [(matrix, slope)]
    return [(matrix[..., p, :], None if slope is None else slope[..., p, :]) for p in parts]


def _general_gradients(
    upstream: Tensor, x: Tensor, scale: Tensor, nugget: Tensor, profile: Profile, seen: int
) -> list[Tensor | None]:
    """The same gradients with a graph of their own, for higher derivatives."""
    # Views keep the three partial derivatives apart when one input was computed from another.
    x, scale, nugget = inputs = [t.view_as(t) for t in (x, scale, nugget)]
    nugget = nugget.expand(x.shape[:-1])
    kernel = Stationary(profile, scale, x.new_ones(()), None)
    request = GainRequest(
        kernel, x[..., seen:, :], nugget[..., seen:], x[..., :seen, :], nugget[..., :seen]
    )
    wanted = [t for t in inputs if t.requires_grad]
    gain = kernel_gain(request, "cholesky")
    found = iter(torch.autograd.grad(gain, wanted, upstream, create_graph=True))
    return [next(found) if t.requires_grad else None for t in inputs]


def fused_gain(request: GainRequest, batch: tuple[int, ...]) -> Tensor | None:
    """The gain, or None where the general path is safer or cheaper."""
    kernel, x, given = request.covariance.stationary, request.x, request.given
    seen = given.shape[-2]
    if kernel is None or under_transform():
        return None
    if batch and given.shape[:-2] != batch and seen > 2 * x.shape[-2]:
        return None  # the general path factorises a shared history once for the whole batch
    noise = request.noise
    if x.shape[:-2] != batch:
        x = x.expand(*batch, -1, -1)
    if seen:
        noises = request.given_noise.expand(*batch, seen), noise.expand(x.shape[:-1])
        x, noise = torch.cat([given.expand(*batch, -1, -1), x], -2), torch.cat(noises, -1)
    nugget = noise / (kernel.outputscale[..., None] if batch else kernel.outputscale)
    least, most = extremes(nugget)
    if least < _LEAST_NUGGET * x.shape[-2] or most > 1 / TINY:
        return None
    x, scale = select_columns(x, kernel.dims), kernel.inverse_lengthscale
    settings = _Settings(kernel.profile, seen, least, needs_graph(x, scale, nugget))
    return _FusedGain.apply(x, scale, nugget, settings)  # type: ignore[no-any-return, no-untyped-call]
