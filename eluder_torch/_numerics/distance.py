"""Squared distances that stay accurate far from the origin and at zero."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._util.checks import broadcast_batches
from .._util.memory import chunks, empty, is_limited
from .._util.modes import needs_graph, surely_at_most, traced, under_transform
from .._util.opaque import opaque

ROUNDOFF = 2.0**-53
SINGLE_ROUNDOFF = 2.0**-24
TRACED_UP_TO = 2**14  # entries of an (n, m, d) array, up to which the compiler's code is faster
_SMALL = 2**17  # entries of an (n, m, d) array that is cheap to keep for the backward pass


def _differences(x1: Tensor, x2: Tensor) -> Tensor:
    """(..., d, n, m), with the long axis last so that the loops vectorise."""
    return x1.mT[..., :, :, None] - x2.mT.contiguous()[..., :, None, :]


def _direct(x1: Tensor, x2: Tensor, scale: Tensor) -> Tensor:
    # Subtracting before scaling is exact for nearby points, whatever their offset.
    return (_differences(x1, x2) * scale.mT[..., None]).square().sum(-3)


def _batch_shape(*tensors: Tensor) -> torch.Size:
    if all(t.ndim == 2 for t in tensors):
        return torch.Size()
    return torch.broadcast_tensors(*(t[..., :0, :0] for t in tensors))[0].shape[:-2]  # type: ignore[no-any-return]


def _row_chunks(x1: Tensor, x2: Tensor, scale: Tensor) -> Iterator[slice]:
    each = math.prod((*_batch_shape(x1, x2, scale), *x2.shape[-2:]))
    return chunks(x1.shape[-2], each, device=x1.device)


def _values(x1: Tensor, x2: Tensor, scale: Tensor) -> Tensor:
    if scale.numel() == 1 and scale.ndim == 2 and x1.is_cpu:  # CUDA's cdist is slow for few columns
        distance = torch.cdist(x1, x2, compute_mode="donot_use_mm_for_euclid_dist")
        return distance.mul_(scale).square_()
    result = empty((*_batch_shape(x1, x2, scale), x1.shape[-2], x2.shape[-2]), x1.device)
    x2 = x2.mT.contiguous().mT
    for rows in _row_chunks(x1, x2, scale):
        result[..., rows, :] = _direct(x1[..., rows, :], x2, scale)
    return result


def distance_gradients(
    upstream: Tensor, x1: Tensor, x2: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Pull a gradient back through `squared_distance`, from differences taken in chunks."""
    first, second, third = [], x1.new_zeros(()), x1.new_zeros(())
    for rows in _row_chunks(x1, x2, scale):
        differences = _differences(x1[..., rows, :], x2)
        weighted = differences * upstream[..., None, rows, :]
        first.append(weighted.sum(-1).mT)
        second = second - weighted.sum(-2).mT
        third = third + (weighted * differences).sum((-2, -1))[..., None, :]
    factor = 2 * scale.square()
    return factor * torch.cat(first, -2), factor * second, 2 * scale * third


class _SquaredDistance(torch.autograd.Function):
    """Recomputes the (n, m, d) differences in the backward pass instead of storing them."""

    @staticmethod
    def forward(ctx: Any, x1: Tensor, x2: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x1, x2, scale)
        return _values(x1, x2, scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return distance_gradients(upstream, *ctx.saved_tensors)


def squared_distance(x1: Tensor, x2: Tensor, scale: Tensor) -> Tensor:
    """‖(x1ᵢ − x2ⱼ)·scale‖², for `scale` of shape (..., 1, 1) or (..., 1, d)."""
    if traced() and (under_transform() or surely_at_most(_pairs(x1, x2), TRACED_UP_TO)):
        return _direct(x1, x2, scale)
    return _squared_distance(x1, x2, scale)


def _pairs(x1: Tensor, x2: Tensor) -> int:
    return max(x1.numel() * x2.shape[-2], x2.numel() * x1.shape[-2])


def _empty_distances(x1: Tensor, x2: Tensor, scale: Tensor) -> Tensor:
    batch = broadcast_batches(x=x1.shape[:-2], given=x2.shape[:-2], kernel=scale.shape[:-2])
    return x1.new_empty(*batch, x1.shape[-2], x2.shape[-2])


@opaque(_empty_distances)
def _squared_distance(x1: Tensor, x2: Tensor, scale: Tensor) -> Tensor:
    if not needs_graph(x1, x2, scale):
        return _values(x1, x2, scale)
    if under_transform() or (_pairs(x1, x2) <= _SMALL and not is_limited()):
        return _direct(x1, x2, scale)
    return _SquaredDistance.apply(x1, x2, scale)  # type: ignore[no-any-return, no-untyped-call]


def expand_square(x: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    """Rows (z, ‖z‖², 1) with z = (x − centre)·scale, for products with their `pairing`."""
    z = (x - centre) * scale
    norms = z.square().sum(-1, keepdim=True)
    return torch.cat([z, norms, torch.ones_like(norms)], -1)


def product_error(norms: Tensor, dims: int) -> float:
    """Bound the absolute error of a distance taken by a product, for rows of these ‖z‖²."""
    return 6 * (dims + 6) * ROUNDOFF * norms.max().item()


def pairing(expanded: Tensor) -> Tensor:
    """Columns (−2z, 1, ‖z‖²), whose products with expanded rows are squared distances."""
    columns = expanded.mT
    return torch.cat([-2 * columns[..., :-2, :], columns[..., -1:, :], columns[..., -2:-1, :]], -2)
