"""Gain of explicit features. Rows arrive divided by the square root of their noise."""

import math

import torch
from torch import Tensor

from .._numerics.linalg import identity, log_pivots, ridge_root, solve_lower
from .._posterior.precision import check_precision, feature_error
from .._util.checks import broadcast_batches, extremes
from .._util.memory import require_memory
from .._util.modes import values_of
from .fused_features import Scaling, gram_gain, safe_trace
from .logdet import Method, logdet1p


def traces_of(rows: Tensor) -> tuple[float, float]:
    """The least and the greatest Σ‖row‖² in the batch."""
    norms = torch.linalg.vector_norm(values_of(rows), dim=(-2, -1), dtype=torch.float64)
    least, most = extremes(norms)
    return least * least, most * most


def require_feature_memory(rows: Tensor, batch: tuple[int, ...], seen: int) -> None:
    count, dims = rows.shape[-2] + seen, rows.shape[-1]
    require_memory(
        math.prod(batch) * (3 * rows.shape[-2] * dims + 4 * min(count, dims) ** 2),
        rows.device,
        f"The gain of x with shape {tuple(rows.shape)}",
        "Pass fewer points or features, or split the batch.",
    )


def _check(rows: Tensor, given: Tensor, strict: bool) -> None:
    batch = broadcast_batches(x=rows.shape[:-2], given=given.shape[:-2])
    require_feature_memory(rows, batch, given.shape[-2])
    trace = traces_of(rows)[1] + traces_of(given)[1]
    if not trace < 1e300:
        raise ValueError(
            f"‖x‖²/noise reaches {trace:.3g}, which overflows float64. Rescale x or raise noise."
        )
    count = rows.shape[-2] + given.shape[-2]
    check_precision(feature_error(trace), points=count if strict else None)


def _conditioned(rows: Tensor, given: Tensor) -> Tensor:
    """Rows whose inner products are the covariances of `rows` once `given` is observed."""
    if given.shape[-2] == 0:
        return rows
    count, dims = given.shape[-2] + rows.shape[-2], rows.shape[-1]
    if dims > count:
        return _ridge_residuals(rows, given)
    return solve_lower(ridge_root(given).mT, rows.mT).mT


def _ridge_residuals(rows: Tensor, given: Tensor) -> Tensor:
    """The same for many features: residuals of a ridge regression on `given`, with no d×d."""
    count = given.shape[-2]
    ridge = identity(count, given)
    stacked = torch.cat([given, ridge.expand(*given.shape[:-2], -1, -1)], -1)
    basis: Tensor = torch.linalg.qr(stacked.mT).Q
    padded = torch.nn.functional.pad(rows, (0, count))
    return padded - (padded @ basis) @ basis.mT


def _tall(rows: Tensor) -> Tensor:
    return rows if rows.shape[-2] >= rows.shape[-1] else rows.mT  # the cheaper Gram matrix


def qr_gain(rows: Tensor) -> Tensor:
    """The gain with nothing given. It is accurate for any rows, and reads no value."""
    tall = _tall(rows)
    return log_pivots(ridge_root(tall).mT, tall.square().sum(-2)).sum(-1)


def feature_gain(rows: Tensor, given: Tensor, method: Method, *, strict: bool = False) -> Tensor:
    _check(rows, given, strict)
    rows = _conditioned(rows, given)
    tall, (least, trace) = _tall(rows), traces_of(rows)
    scaling = Scaling(1.0, False, least / tall.shape[-1], trace)
    if method == "auto" and (gain := gram_gain(rows, scaling, qr_gain)) is not None:
        return gain
    well_conditioned = trace <= safe_trace(rows.dtype)
    if method == "qr" or (method == "auto" and not well_conditioned):
        return qr_gain(rows)
    if not well_conditioned:
        # A constant rotation changes no derivative. This one leaves the Gram matrix nearly
        # diagonal, so that its large entries cannot swamp its small eigenvalues.
        tall = tall @ torch.linalg.svd(tall.detach(), full_matrices=False).Vh.mT
    return logdet1p(tall.mT @ tall, method)


def feature_increments(rows: Tensor, given: Tensor, *, strict: bool = False) -> Tensor:
    _check(rows, given, strict)
    return qr_increments(_conditioned(rows, given))


def qr_increments(rows: Tensor) -> Tensor:
    """The increments with nothing given. They are accurate for any rows, and read no value."""
    dims = rows.shape[-1]
    increments, root = [], None
    blocks = rows.split(max(dims, 64), -2)  # so the work is linear in the number of rows
    for number, block in enumerate(blocks, 1):
        whitened = block if root is None else solve_lower(root.mT, block.mT).mT
        increments.append(log_pivots(ridge_root(whitened.mT).mT, whitened.square().sum(-1)))
        if number < len(blocks):
            root = (
                ridge_root(block)
                if root is None
                else torch.linalg.qr(torch.cat([block, root], -2)).R
            )
    return torch.cat(increments, -1)
