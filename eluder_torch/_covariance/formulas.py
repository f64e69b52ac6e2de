"""The rational quadratic and periodic kernels, from differences that lose no digits."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._numerics.distance import squared_distance
from .._util.checks import broadcast_batches
from .._util.tiles import Tiles
from .forms import Covariance, Scale, select_columns


def rational_quadratic(s: Tensor, alpha: Tensor) -> Tensor:
    """The correlation at the squared scaled distance s."""
    return torch.exp(-alpha * torch.log1p(s / (2 * alpha)))


def periodic_exponents(x1: Tensor, x2: Tensor, period: Tensor, lengthscale: Tensor) -> Tensor:
    """Each column's term in the log of the correlation, for arguments that broadcast."""
    # The remainder is exact, so whole periods drop out before anything is rounded.
    gap = x1.fmod(period) - x2.fmod(period)
    return -2 * (gap * (math.pi / period)).sin().square() / lengthscale


@dataclass(frozen=True, eq=False)
class _Formula(Covariance):
    """outputscale · a correlation on the columns `dims`, with a lengthscale and one more value."""

    lengthscale: Tensor  # (..., 1, 1) or (..., 1, d)
    other: Tensor  # the same
    outputscale: Tensor  # (...)
    dims: Tensor | None
    _tiles: Tiles = field(default_factory=lambda: Tiles())  # the compiler needs a function

    @abstractmethod
    def _correlation(self, left: Tensor, right: Tensor) -> Tensor: ...

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(
            lengthscale=self.lengthscale.shape[:-2], outputscale=self.outputscale.shape
        )

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        left = select_columns(x1, self.dims)
        right = left if x2 is None else select_columns(x2, self.dims)
        gram = self._tiles.of_pairs(self._correlation, left, right)
        return gram * self.outputscale[..., None, None]

    def diagonal(self, x: Tensor) -> Tensor:
        batch = broadcast_batches(x=x.shape[:-2], kernel=self.batch_shape)
        return self.outputscale[..., None].expand(*batch, x.shape[-2])

    def entry_error(self, dims: int) -> float:
        return 8 * super().entry_error(dims)


class RQKernel(_Formula):
    """`other` is alpha."""

    def _correlation(self, left: Tensor, right: Tensor) -> Tensor:
        s = squared_distance(left, right, self.lengthscale.reciprocal())
        return rational_quadratic(s, self.other)

    def scales(self) -> list[Scale]:
        return [Scale(self.dims, self.lengthscale.reciprocal())]


class PeriodicKernel(_Formula):
    """`other` is the period."""

    def _correlation(self, left: Tensor, right: Tensor) -> Tensor:
        lengths = self.other[..., None, :], self.lengthscale[..., None, :]
        terms = periodic_exponents(left[..., :, None, :], right[..., None, :, :], *lengths)
        return terms.sum(-1).exp()

    def scales(self) -> list[Scale]:
        return [Scale(self.dims, self.other.reciprocal(), local=False)]
