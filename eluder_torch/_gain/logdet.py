"""log det(I + A) for positive semi-definite A, by each method."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .._numerics.blocks import inverse, one_batch
from .._numerics.distance import TRACED_UP_TO
from .._numerics.linalg import diagonal, identity, log_pivots, plus_identity
from .._util.modes import surely_at_most, traced, under_transform
from .._util.opaque import opaque

Method = Literal["auto", "slogdet", "cholesky", "qr"]
METHODS = get_args(Method)

TINY = 1e-3  # where every diagonal entry of A is below this, I + A loses digits of the gain
_SLOGDET_UP_TO = 128  # above this size, and on batches, Cholesky is faster
_BATCHED_LU_UP_TO = 16  # MKL's batched LU can hang after torch.set_num_threads; seen from 150


def _slogdet(matrix: Tensor) -> Tensor:
    if matrix.ndim == 2 or matrix.shape[-1] <= _BATCHED_LU_UP_TO:
        return torch.linalg.slogdet(matrix).logabsdet  # type: ignore[no-any-return]
    each = [_slogdet(one) for one in matrix.flatten(0, -3)]
    return torch.stack(each).reshape(matrix.shape[:-2])


class _CholeskyLogDet(torch.autograd.Function):
    """The gradient of log det is the inverse, far cheaper than differentiating the factor."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        lower: Tensor = torch.linalg.cholesky(matrix)
        ctx.save_for_backward(matrix, lower)
        return 2 * diagonal(lower).log().sum(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        matrix, lower = ctx.saved_tensors
        if torch.is_grad_enabled():  # a higher derivative needs the inverse's own graph
            unit = identity(matrix.shape[-1], matrix)
            slope = torch.cholesky_solve(unit, torch.linalg.cholesky(matrix))
        else:
            slope = inverse(one_batch(lower.mT)).view(lower.shape)
        return upstream[..., None, None] * slope


def increments_of(excess: Tensor) -> Tensor:
    """What each row of A adds to log det(I + A), after the rows before it."""
    return log_pivots(torch.linalg.cholesky(plus_identity(excess)), diagonal(excess))


def logdet1p(excess: Tensor, method: Method) -> Tensor:
    """log det(I + excess)."""
    # Under vmap LU would be batched, which can hang, and our own backward pass has no jvp.
    if under_transform() or (traced() and surely_at_most(excess.numel(), TRACED_UP_TO)):
        return increments_of(excess).sum(-1)
    return _logdet1p(excess, method)


@opaque(lambda excess, _: excess.new_empty(excess.shape[:-2]))
def _logdet1p(excess: Tensor, method: Method) -> Tensor:
    if (diagonal(excess).amax(-1) < TINY).any():
        return increments_of(excess).sum(-1)
    if method == "auto":
        method = "slogdet" if excess.ndim == 2 and len(excess) <= _SLOGDET_UP_TO else "cholesky"
    if method == "slogdet":
        return _slogdet(plus_identity(excess))
    if method == "qr":
        return diagonal(torch.linalg.qr(plus_identity(excess)).R).abs().log().sum(-1)
    return _CholeskyLogDet.apply(plus_identity(excess))  # type: ignore[no-any-return, no-untyped-call]
