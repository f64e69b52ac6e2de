"""The fast path for RBF and Matérn kernels: one autograd node from the points to the gain.

It evaluates half of the correlation matrix, block by block as the factorisation asks for it, and
its backward pass uses the inverse once. On small sets every call into torch counts.
"""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._covariance.forms import Stationary, select_columns
from .._covariance.profiles import Profile
from .._covariance.resolution import FAR
from .._numerics.blocks import Unresolved, factorise, inverse, row_blocks, take_rows
from .._numerics.distance import distance_gradients, product_error, squared_distance
from .._numerics.linalg import diagonal
from .._util.checks import extremes, require_finite
from .kernel_form import kernel_gain, within_gram_memory
from .logdet import TINY
from .request import GainRequest, LoneRequest

_LEAST_NUGGET = 1e-9  # per point; below it the general path watches for rounding
_CAREFUL_BELOW = 1e-3  # the nugget at which the faster factorisation can cost about 1e-10
_PRODUCT_SLACK = 1e-10  # error allowed in a correlation, relative to the nugget


class _Settings(NamedTuple):
    profile: Profile
    seen: int
    least_nugget: float
    train: bool


class _FusedGain(torch.autograd.Function):
    """Gain of x[..., seen:, :] given the rows before. `nugget` is noise/outputscale."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, length: Tensor, nugget: Tensor, settings: _Settings) -> Tensor:
        profile, seen, least, train = ctx.settings = settings
        compact = _compact(x, length, least) if profile.steepest < math.inf else None
        if compact is None:
            require_finite(x, "x")
        blocks, slopes, variances = row_blocks(x.shape[-2], x), [], nugget + 1

        def rows_of(block: slice) -> Tensor:
            rest, rate = slice(block.start, None), profile.rate
            if compact is None:
                s = squared_distance(take_rows(x, block), take_rows(x, rest), 1 / length)
                rows = profile.argument_(s)
            else:
                z, norms = compact
                rows = take_rows(norms, block) + take_rows(norms, rest).mT
                add_product = rows.addmm_ if x.ndim == 2 else rows.baddbmm_
                add_product(take_rows(z, block), take_rows(z, rest).mT, beta=rate, alpha=-2 * rate)
            rows, *slope = profile.with_slope(rows) if train else [profile.overwrite(rows)]
            slopes.extend(slope)
            diagonal(rows).copy_(variances if variances.shape[-1] == 1 else variances[..., block])
            return rows

        factor = factorise(rows_of, blocks, careful=least < _CAREFUL_BELOW)
        ctx.blocks, pivots = blocks, diagonal(factor[0])
        ctx.save_for_backward(x, length, nugget, compact and compact[0], *slopes, *factor)
        increments = (pivots * pivots).div_(nugget).log_()
        return (increments[..., seen:] if seen else increments).sum(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, length, nugget, z, *saved = ctx.saved_tensors
        (profile, seen, _, _), blocks = ctx.settings, ctx.blocks
        if torch.is_grad_enabled():
            return *_general_gradients(upstream, x, length, nugget, profile, seen), None
        slopes, factor = saved[: len(blocks)], saved[len(blocks) :]
        weights = inverse(*factor)
        if seen:
            weights[..., :seen, :seen] -= inverse(factor[0][..., :seen, :seen])
        own, by_nugget = diagonal(weights), None
        if ctx.needs_input_grad[2]:
            by_nugget = own - nugget.reciprocal()
            by_nugget[..., :seen] = own[..., :seen]
            by_nugget = by_nugget * upstream[..., None]
        own.zero_()
        # Never used in place: under a vectorised Jacobian, it has a hidden batch dimension.
        wide = upstream[..., None, None] if upstream.ndim else upstream
        wide = wide * (-4 * profile.slope_unit)
        if z is None:
            by_x, by_scale = _pulls_by_differences(weights, slopes, blocks, x, 1 / length)
            return by_x * wide, by_scale / -length.square() * wide, by_nugget, None
        if len(blocks) == 1:
            own.sub_(weights.mul_(slopes[0]).sum(-1))
            pulls = weights @ z
        else:
            pulls = _pulls_by_products(weights, slopes, blocks, z)
        by_x = pulls * (wide / length)
        return by_x, (by_x * z).sum_to_size(length.shape).neg_(), by_nugget, None


def _compact(x: Tensor, length: Tensor, nugget: float) -> tuple[Tensor, Tensor] | None:
    """Points in lengthscales and their squared norms, if products give accurate distances."""
    for centred in (False, True):
        z = (x - x.mean(-2, keepdim=True) if centred else x) / length
        norms = (z * z).sum(-1, keepdim=True)
        if product_error(norms, z.shape[-1]) <= _PRODUCT_SLACK * nugget:
            return z, norms
    return None


def _pulls_by_products(
    weights: Tensor, slopes: list[Tensor], blocks: list[slice], z: Tensor
) -> Tensor:
    """Σⱼ weightᵢⱼ·slopeᵢⱼ·(zⱼ − zᵢ), from the slopes on and above the diagonal blocks."""
    # Products are twice as fast with the thin factor on the left.
    thin = torch.nn.functional.pad(z.mT, (0, 0, 0, 1), value=1.0)  # the ones give the rows' sums
    sums = torch.zeros_like(thin)
    for block, slope in zip(blocks, slopes, strict=True):
        rows = weights[..., block, block.start :].mul_(slope)
        sums[..., block.start :].add_(thin[..., block] @ rows)
        if block.stop < z.shape[-2]:
            sums[..., block].add_(thin[..., block.stop :] @ rows[..., rows.shape[-2] :].mT)
    return torch.addcmul(sums.mT[..., :-1], z, sums.mT[..., -1:], value=-1).contiguous()


def _pulls_by_differences(
    weights: Tensor, slopes: list[Tensor], blocks: list[slice], x: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Minus a quarter of the gradient of Σ weight·slope·distance², accurate for any points."""
    by_x, by_scale = torch.zeros_like(x), x.new_zeros(())
    for block, slope in zip(blocks, slopes, strict=True):
        rest = slice(block.start, None)
        rows = weights[..., block, rest].mul_(slope)
        rows[..., rows.shape[-2] :].mul_(2)  # for their mirror images
        first, second, third = distance_gradients(rows, x[..., block, :], x[..., rest, :], scale)
        by_x[..., block, :].add_(first)
        by_x[..., rest, :].add_(second)
        by_scale = by_scale + third
    return by_x / -4, by_scale / -4


def _general_gradients(
    upstream: Tensor, x: Tensor, length: Tensor, nugget: Tensor, profile: Profile, seen: int
) -> list[Tensor | None]:
    """The same gradients with a graph of their own, for higher derivatives."""
    # Views keep the three partial derivatives apart when one input was computed from another.
    x, length, nugget = inputs = [t.view_as(t) for t in (x, length, nugget)]
    nugget = nugget.expand(x.shape[:-1])
    kernel = Stationary(profile, length.reciprocal(), x.new_ones(()), None)
    request = GainRequest(
        kernel, x[..., seen:, :], nugget[..., seen:], x[..., :seen, :], nugget[..., :seen]
    )
    wanted = [t for t in inputs if t.requires_grad]
    gain = kernel_gain(request, "cholesky")
    found = iter(torch.autograd.grad(gain, wanted, upstream, create_graph=True))
    return [next(found) if t.requires_grad else None for t in inputs]


def is_moderate(least: Any, most: Any, count: int) -> Any:
    """Whether nuggets in this range need no watch for rounding, and lose no gain beside the 1."""
    return (least >= _LEAST_NUGGET * count) & (most <= 1 / TINY)


def _apply(profile: Profile, x: Tensor, length: Tensor, nugget: Tensor, seen: int) -> Tensor:
    least, most = extremes(nugget)
    if not is_moderate(least, most, x.shape[-2]):
        raise Unresolved("the noise is too small or too large for the fused path")
    if x.ndim > 3:
        batch = x.shape[:-2]
        x, length = (t.expand(*batch, -1, -1).flatten(0, -3) for t in (x, length))
        nugget = nugget.expand(*batch, -1).flatten(0, -2)
        return _apply(profile, x, length, nugget, seen).view(batch)
    wanted = x.requires_grad or length.requires_grad or nugget.requires_grad
    settings = _Settings(profile, seen, least, wanted and torch.is_grad_enabled())
    return _FusedGain.apply(x, length, nugget, settings)  # type: ignore[no-any-return, no-untyped-call]


def fused_kernel_gain(request: GainRequest) -> Tensor:
    kernel, batch = cast(Stationary, request.covariance.stationary), request.batch
    x, given, noise = within_gram_memory(request), request.given, request.noise
    if x.shape[:-2] != batch:
        x = x.expand(*batch, -1, -1)
    if seen := given.shape[-2]:
        noises = request.given_noise.expand(*batch, seen), noise.expand(x.shape[:-1])
        x, noise = torch.cat([given.expand(*batch, -1, -1), x], -2), torch.cat(noises, -1)
    nugget = noise / (kernel.outputscale[..., None] if batch else kernel.outputscale)
    length = kernel.inverse_lengthscale.reciprocal()
    return _apply(kernel.profile, select_columns(x, kernel.dims), length, nugget, seen)


def fused_lone_gain(request: LoneRequest) -> Tensor:
    """The same with no check but of x, which the node makes only if its distances are in doubt."""
    kernel, x, nugget = request.kernel, request.x, request.noise
    if not kernel.is_valid():
        raise Unresolved("the checks will name the fault in the kernel")
    if x.dtype is not torch.float64:
        farthest = torch.linalg.vector_norm(x.detach(), math.inf).item()
        if not farthest <= FAR * extremes(kernel.lengthscale)[0]:
            raise Unresolved("the points' own type may be too coarse")
        x = x.double()
    if (scale := kernel.outputscale) is not None:
        nugget = nugget / (scale[..., None] if scale.ndim else scale)
    return _apply(kernel.profile, x, kernel.lengthscale, nugget, 0)
