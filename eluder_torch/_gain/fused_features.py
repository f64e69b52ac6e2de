"""The fast path for explicit features: one autograd node around the smaller Gram matrix."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._numerics.blocks import (
    Unresolved,
    factorise,
    inverse,
    one_batch,
    padded_empty,
    row_blocks,
    take_rows,
)
from .._numerics.linalg import diagonal
from .._util.checks import result_dtype
from .._util.memory import chunks
from .rows import Rows, gram_rows, safe_trace


class _GramGain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        z, norms = (x, None) if x.dtype == torch.float64 else _widened(x, rows.unit)
        wide, safe = z if z.shape[-2] <= z.shape[-1] else z.mT, safe_trace(x.dtype)
        careful = rows.trace > (safe / 100 if x.is_cpu else safe)
        blocks = row_blocks(wide.shape[-2], x)
        saved = factorise(gram_rows(wide, rows.noise), blocks, careful=careful)
        ctx.rows, ctx.inverted = rows.without_rows(), rows.trace > safe
        gain = diagonal(saved[0]).log().sum(-1).mul_(2).to(result_dtype(x))
        if ctx.inverted:
            # Large features need not be dependent. Rounding moves an entry in proportion to the
            # diagonal, and the gain by that times the inverse.
            saved = [inverse(*saved)]
            entries = torch.linalg.vector_norm(wide, dim=-1).square() / rows.noise + 1
            if not (entries * diagonal(saved[0])).sum(-1).max() <= safe:
                raise Unresolved("the Gram matrix loses too many digits")
        ctx.save_for_backward(x, z, norms, *saved)
        return gain

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        x, z, norms, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return ctx.rows.slope_with_graph(x, upstream), None
        weights = saved[0] if ctx.inverted else inverse(*saved)
        tall = x.shape[-2] > x.shape[-1]
        wide = z.mT if tall else z
        weights = weights * (2 / ctx.rows.noise)  # here, as float32 may not hold that factor
        slope = torch.matmul(weights, wide, out=padded_empty(wide.shape, z))
        slope = slope.mT if tall else slope
        factor = upstream[..., None, None] if upstream.ndim else upstream
        if norms is not None:
            drop_radial_parts(slope, z)
            factor = factor / norms.to(result_dtype(x))
        slope = slope.to(result_dtype(x), memory_format=torch.contiguous_format)
        # Not in place: under a vectorised Jacobian, `upstream` has a hidden batch dimension.
        return slope * factor, None


def _row_chunks(x: Tensor) -> Iterator[slice]:
    return chunks(x.shape[-2], 4 * x.numel() // x.shape[-2], device=x.device)


def drop_radial_parts(slope: Tensor, units: Tensor) -> None:
    """Normalising undoes any move of a row along itself."""
    for rows in _row_chunks(units):
        part, unit = take_rows(slope, rows), take_rows(units, rows)
        part.addcmul_(unit, (part * unit).sum(-1, keepdim=True), value=-1)


def _widened(x: Tensor, unit: bool) -> tuple[Tensor, Tensor | None]:
    """x in float64, and any norms taken out. Its longer side is contiguous, as products prefer."""
    like = x.new_empty((), dtype=torch.float64)
    tall = x.shape[-2] > x.shape[-1]
    z = padded_empty(x.mT.shape, like).mT if tall else padded_empty(x.shape, like)
    if not unit:
        return z.copy_(x), None
    norms = []
    for rows in _row_chunks(x):
        part = take_rows(x, rows).double()
        norm = torch.linalg.vector_norm(part, dim=-1, keepdim=True)
        norms.append(norm.masked_fill_(norm == 0, math.inf))  # which marks a row of zeros
        take_rows(z, rows).copy_(part.div_(norm))
    return z, norms[0] if len(norms) == 1 else torch.cat(norms, -2)


def fused_feature_gain(rows: Rows) -> Tensor:
    """The gain from a float64 Gram matrix. Up to `safe_trace` it reads no value from a GPU."""
    gain: Tensor = _GramGain.apply(one_batch(rows.x), rows)  # type: ignore[no-untyped-call]
    return gain.view(rows.x.shape[:-2]) if rows.x.ndim > 3 else gain
