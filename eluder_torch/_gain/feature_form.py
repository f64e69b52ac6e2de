"""Check explicit features, condition them on what is given, and find their increments."""

import math
from typing import Any

import torch
from torch import Tensor

from .._numerics.linalg import identity, log_pivots, ridge_root, solve_lower
from .._posterior.precision import RESOLVED_TRACE, check_precision, feature_error
from .._util.checks import broadcast_batches, result_dtype
from .._util.memory import within_memory
from .._util.modes import needs_graph, traced, under_transform
from .._util.opaque import opaque
from .._util.operators import guard
from .logdet import Method, logdet1p
from .padding import without_padding
from .request import is_plain_call
from .rows import Rows, safe_trace, tall, traces_of

_NARROW = torch.float32, torch.float16, torch.bfloat16


def within_feature_memory(rows: Tensor, batch: tuple[int, ...], seen: int) -> Tensor:
    count, dims = rows.shape[-2] + seen, rows.shape[-1]
    entries = math.prod(batch) * (3 * rows.shape[-2] * dims + 4 * min(count, dims) ** 2)
    remedy = "Pass fewer points or features, or split the batch."
    return within_memory(rows, entries, "The gain of x with shape {shape}", [], remedy)


@guard
def _resolved_rows(rows: Tensor, given: Tensor, strict: bool) -> None:
    trace = traces_of(rows)[1] + traces_of(given)[1]
    if not trace < 1e300:
        raise ValueError(
            f"‖x‖²/noise reaches {trace:.3g}, which overflows float64. Rescale x or raise noise."
        )
    count = rows.shape[-2] + given.shape[-2]
    check_precision(feature_error(trace), points=count if strict else None)


def whitened_rows(
    x: Tensor, noise: Tensor, given: Tensor, given_noise: Tensor, strict: bool
) -> Tensor:
    """Checked float64 rows whose inner products are the covariances of x over its noise."""
    rows, seen = x * noise.rsqrt(), given * given_noise.rsqrt()
    batch = broadcast_batches(x=rows.shape[:-2], given=seen.shape[:-2])
    rows = within_feature_memory(rows, batch, seen.shape[-2])
    rows = _conditioned(_resolved_rows(rows, seen, strict), seen)
    return rows if rows.shape[:-2] == batch else rows.expand(*batch, -1, -1)


def as_rows(x: Tensor, noise: Tensor, given: Tensor, given_noise: Tensor, strict: bool) -> Rows:
    """The same, unless `bare_rows` takes them as they are. Narrow rows have nothing given."""
    constant = x.dtype != torch.float64 and noise.shape == (1, 1) and not needs_graph(noise)
    if constant and (bare := bare_rows(x, noise.item())) is not None:
        return bare
    rows = whitened_rows(x, noise, given, given_noise, strict)
    least, most = (0.0, math.inf) if under_transform() and traced() else traces_of(rows)
    return Rows(rows, 1.0, least / min(rows.shape[-2:]), most)


def bare_rows(x: Any, noise: Any) -> Rows | None:
    """Features narrower than float64 and one noise, where their traces are all the check needed."""
    if not (isinstance(x, Tensor) and x.dtype in _NARROW and is_plain_call(x, noise)) or traced():
        return None
    least, most = traces_of(within_feature_memory(x, x.shape[:-2], 0))
    if not most / noise <= RESOLVED_TRACE:
        return None
    return Rows(x, noise, least / noise / min(x.shape[-2:]), most / noise)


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


def feature_gram_gain(rows: Tensor, trace: float, method: Method) -> Tensor:
    """The gain of whitened rows from their smaller Gram matrix, in plain operations."""
    rows = tall(rows)
    if trace > safe_trace(rows.dtype):
        # A constant rotation changes no derivative. This one leaves the Gram matrix nearly
        # diagonal, so that its large entries cannot swamp its small eigenvalues.
        rows = rows @ torch.linalg.svd(rows.detach(), full_matrices=False).Vh.mT
    return logdet1p(rows.mT @ rows, method)


def empty_gain(*arguments: object) -> Tensor:
    """A tensor like the gain that an operator finds from these matrices, the points first."""
    matrices = [each for each in arguments if isinstance(each, Tensor)]
    batch = broadcast_batches(**{str(i): each.shape[:-2] for i, each in enumerate(matrices)})
    return matrices[0].new_empty(batch, dtype=result_dtype(matrices[0]))


@opaque(lambda x, *rest: x.new_empty(*empty_gain(x, *rest).shape, x.shape[-2]))
def feature_increments(
    x: Tensor, noise: Tensor, given: Tensor, given_noise: Tensor, strict: bool
) -> Tensor:
    """The increments of features. Each noise is a column, with one entry or one for each row."""
    increments = qr_increments(
        whitened_rows(*without_padding(x, noise), given, given_noise, strict)
    )
    missing = x.shape[-2] - increments.shape[-1]
    return torch.nn.functional.pad(increments, (0, missing)) if missing else increments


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
