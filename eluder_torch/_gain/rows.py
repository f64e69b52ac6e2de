"""Explicit features whose gain is wanted with nothing given, and what their fast paths share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._numerics.blocks import one_batch, plus_product, take_rows
from .._numerics.linalg import diagonal, log_pivots, ridge_root
from .._util.checks import extremes, result_dtype
from .._util.memory import chunks, empty
from .._util.modes import values_of

_NO_ROWS = torch.empty(0, device="cpu")


@dataclass(eq=False)
class Rows:
    """Features in any floating type, how they are to be scaled, and what is known of the result.

    In float64, `x` must not be the user's own tensor: it is kept for the backward pass.
    """

    x: Tensor
    noise: float
    least: float  # some diagonal entry of each Gram matrix over the noise is about this, or all 0
    trace: float  # and no trace is above this
    unit: bool = False  # whether to normalise each row; only where its squares cannot overflow
    unread: bool = False  # whether the host must not wait for any value

    def whitened(self) -> Tensor:
        """Scaled, in float64, and differentiable to any order."""
        rows = self.x.double()
        if self.unit:
            squares = rows.square().sum(-1, keepdim=True)
            rows = rows * squares.where(squares != 0, 1).rsqrt()
        return rows if self.noise == 1 else rows * self.noise**-0.5

    def settings(self) -> "Rows":
        """What a node may hold on to: only the tensors that it saves are freed after backward."""
        return Rows(_NO_ROWS, self.noise, self.least, self.trace, self.unit)


class _HigherOrder(torch.autograd.Function):
    """Stands beside a fused node, and takes its gradient over when that needs a graph of its own.

    It keeps a copy of narrow rows, which a later layer may overwrite. As a result of this node the
    copy leads back to x, and it has none of x's hooks, which would run a second time.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        if x.dtype == torch.float32:
            kept = empty(x.shape, x.device, x.dtype).copy_(x)
        else:
            kept = x.view_as(x) if x.dtype == torch.float64 else x.clone()
        ctx.rows = rows.settings()
        ctx.save_for_backward(kept)
        ctx.set_materialize_grads(False)
        return x.new_empty(x.shape[:-2], dtype=result_dtype(x)), kept

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, by_kept: Tensor | None) -> tuple[Any, None]:
        if upstream is None:
            return by_kept, None
        (x,) = (saved.view_as(saved) for saved in ctx.saved_tensors)
        gain = qr_gain(replace(ctx.rows, x=x).whitened())
        (slope,) = torch.autograd.grad(gain, x, upstream, create_graph=True)
        return slope if by_kept is None else slope + by_kept, None


def through_node(node: Any, rows: Rows, *options: Any) -> Tensor:
    """Apply a fused node to (x, beside, rows, *options). It hands `beside` any higher order."""
    x, beside = one_batch(rows.x), None
    if x.requires_grad and torch.is_grad_enabled():
        beside, _ = _HigherOrder.apply(x, rows)  # type: ignore[no-untyped-call]
    gain: Tensor = node.apply(x, beside, rows, *options)
    return gain.view(rows.x.shape[:-2]) if rows.x.ndim > 3 else gain


def safe_trace(dtype: torch.dtype) -> float:
    """A Gram matrix of this trace costs the gain about 1e-10, or for narrower features 1e-8."""
    return 1e6 if dtype == torch.float64 else 1e8


def traces_of(rows: Tensor) -> tuple[float, float]:
    """The least and the greatest Σ‖row‖² in the batch."""
    rows = values_of(rows)
    if rows.dtype == torch.float32:  # spare a float64 copy, unless the squares leave the range
        least, most = extremes(torch.linalg.vector_norm(rows, dim=(-2, -1)))
        if least > 1e-10 and most < 1e15:
            return least * least, most * most
    least, most = extremes(torch.linalg.vector_norm(rows, dim=(-2, -1), dtype=torch.float64))
    return least * least, most * most


def gram_rows(wide: Tensor, noise: float) -> Callable[[slice], Tensor]:
    """I + wide·wideᵀ/noise, block by block as `factorise` asks for it."""
    zero = wide.new_empty(())

    def rows_of(block: slice) -> Tensor:
        left, right = take_rows(wide, block), take_rows(wide, slice(block.start, None)).mT
        rows = plus_product(zero, left, right, beta=0, alpha=1 / noise)
        diagonal(rows).add_(1)
        return rows

    return rows_of


def row_chunks(x: Tensor) -> Iterator[slice]:
    return chunks(x.shape[-2], 4 * x.numel() // x.shape[-2], device=x.device)


def drop_radial_parts(slope: Tensor, units: Tensor) -> None:
    """Normalising undoes any move of a row along itself."""
    for rows in row_chunks(units):
        part, unit = take_rows(slope, rows), take_rows(units, rows)
        part.addcmul_(unit, (part * unit).sum(-1, keepdim=True), value=-1)


def as_wide(rows: Tensor) -> Tensor:
    """The rows or their transpose, so that its product with its own transpose is the smaller."""
    return rows.mT if rows.shape[-2] > rows.shape[-1] else rows


def tall(rows: Tensor) -> Tensor:
    return rows if rows.shape[-2] >= rows.shape[-1] else rows.mT  # the cheaper Gram matrix


def qr_gain(rows: Tensor) -> Tensor:
    """The gain of whitened rows. It is accurate for any rows, and reads no value."""
    rows = tall(rows)
    return log_pivots(ridge_root(rows).mT, rows.square().sum(-2)).sum(-1)
