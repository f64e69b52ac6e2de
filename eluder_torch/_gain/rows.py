"""Explicit features whose gain is wanted with nothing given, and what their fast paths share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._numerics.blocks import plus_product, take_rows
from .._numerics.linalg import diagonal, log_pivots, ridge_root
from .._util.checks import extremes
from .._util.modes import values_of


@dataclass(eq=False)
class Rows:
    """Features in any floating type, how they are to be scaled, and what is known of the result.

    `x` must not be the user's own tensor: it is kept for the backward pass, and a higher
    derivative would run its hooks a second time.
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

    def without_rows(self) -> "Rows":
        """What a node may hold on to: only the tensors that it saves are freed after backward."""
        return replace(self, x=self.x.new_empty(0))

    def slope_with_graph(self, x: Tensor, upstream: Tensor) -> Tensor:
        """What a fused backward pass returns when a higher derivative is wanted."""
        gain = qr_gain(replace(self, x=x).whitened())
        return torch.autograd.grad(gain, x, upstream, create_graph=True)[0]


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


def tall(rows: Tensor) -> Tensor:
    return rows if rows.shape[-2] >= rows.shape[-1] else rows.mT  # the cheaper Gram matrix


def qr_gain(rows: Tensor) -> Tensor:
    """The gain of whitened rows. It is accurate for any rows, and reads no value."""
    rows = tall(rows)
    return log_pivots(ridge_root(rows).mT, rows.square().sum(-2)).sum(-1)
