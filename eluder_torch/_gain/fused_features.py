"""The fast path for explicit features: one autograd node around the smaller Gram matrix."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._numerics.blocks import (
    Unresolved,
    factorise,
    inverse,
    padded_empty,
    plus_product,
    row_blocks,
    take_rows,
)
from .._numerics.linalg import diagonal
from .._util.checks import result_dtype
from .float32 import float32_slope
from .rows import Rows, as_wide, drop_radial_parts, gram_rows, row_chunks, safe_trace, through_node

_IN_CACHE = 2**17  # entries, up to which a change of layout costs more than it saves


class _GramGain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, beside: Tensor | None, rows: Rows, mixed: bool) -> Tensor:
        z, norms = (x, None) if x.dtype == torch.float64 else _widened(x, rows.unit)
        wide, safe = as_wide(z), safe_trace(x.dtype)
        careful = rows.trace > (safe / 100 if x.is_cpu else safe)
        blocks = row_blocks(wide.shape[-2], x)
        saved = factorise(gram_rows(wide, rows.noise), blocks, careful=careful)
        ctx.rows, ctx.mixed, ctx.inverted = rows.settings(), mixed, rows.trace > safe
        gain = diagonal(saved[0]).log().sum(-1).mul_(2).to(result_dtype(x))
        if ctx.inverted:
            # Large features need not be dependent. Rounding moves an entry in proportion to the
            # diagonal, and the gain by that times the inverse.
            saved = [inverse(*saved)]
            entries = torch.linalg.vector_norm(wide, dim=-1).square() / rows.noise + 1
            if not (entries * diagonal(saved[0])).sum(-1).max() <= safe:
                raise Unresolved("the Gram matrix loses too many digits")
        ctx.save_for_backward(z, norms, *saved)
        return gain

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, upstream, None, None
        (z, norms, *saved), dtype = ctx.saved_tensors, upstream.dtype
        weights = saved[0] if ctx.inverted else inverse(*saved)
        if ctx.mixed:
            with suppress(Unresolved):
                return float32_slope(z, norms, weights, ctx.rows, upstream), None, None, None
        # The factor goes into the product, since float32 may not hold it.
        tall, scale = z.shape[-2] > z.shape[-1], 2 / ctx.rows.noise
        if z.numel() <= _IN_CACHE:
            left, right = (z, weights) if tall else (weights, z)
            slope = plus_product(z, left, right, beta=0, alpha=scale)
        else:
            wide = as_wide(z)
            slope = torch.matmul(weights * scale, wide, out=padded_empty(wide.shape, z))
            slope = slope.mT if tall else slope
        factor = upstream[..., None, None] if upstream.ndim else upstream
        if norms is not None:
            drop_radial_parts(slope, z)
            factor = factor / norms.to(dtype)
        slope = slope.to(dtype, memory_format=torch.contiguous_format)
        # Not in place: under a vectorised Jacobian, `upstream` has a hidden batch dimension.
        return slope * factor, None, None, None


def _widened(x: Tensor, unit: bool) -> tuple[Tensor, Tensor | None]:
    """x in float64, and any norms taken out. If large, it is laid out as products prefer."""
    if x.numel() <= _IN_CACHE:
        z = x.double()
    else:
        like, tall = x.new_empty((), dtype=torch.float64), x.shape[-2] > x.shape[-1]
        z = padded_empty(x.mT.shape, like).mT if tall else padded_empty(x.shape, like)
        for rows in row_chunks(x):
            take_rows(z, rows).copy_(take_rows(x, rows))
    if not unit:
        return z, None
    norms = torch.linalg.vector_norm(z, dim=-1, keepdim=True)
    return z.div_(norms.masked_fill_(norms == 0, math.inf)), norms  # ∞ marks a row of zeros


def fused_feature_gain(rows: Rows, *, mixed: bool) -> Tensor:
    """The gain from a float64 Gram matrix. Up to `safe_trace` it reads no value from a GPU.

    If `mixed`, the backward pass tries its large product in float32.
    """
    return through_node(_GramGain, rows, mixed)
