"""A covariance of sparse rows. Its points, shape (n, 1), are the numbers of the rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._util.memory import chunks, joined
from .._util.sparse import Sparse, dense_blocks, squared_norms
from .forms import Covariance, FeatureBlock, Features, Stationary

_NEAR = 1 / 8  # of two rows' squared norms; below it their distance is taken by subtraction


def on_sparse_rows(covariance: Covariance, rows: Sparse) -> Covariance:
    """`covariance`, with one output and no batch, between the float64 `rows`."""
    from scipy import sparse

    if isinstance(covariance, Stationary):
        used = _columns(rows, covariance.dims)
        return _OfDistances(covariance, Distances(used, covariance.inverse_lengthscale))
    if not isinstance(covariance, Features):
        return _InBlocks(covariance, rows)
    if any(part.transform is not None for part in covariance.parts):

        def features(numbers: Tensor) -> Tensor:
            return torch.cat([*map(covariance.embed, dense_blocks(rows[_index(numbers)]))])

        return Features((FeatureBlock(None, torch.ones(1, 1, dtype=torch.float64), features),))
    blocks = [_scaled(_columns(rows, part.dims), part.scale) for part in covariance.parts]
    return _Products(sparse.hstack(blocks, "csr") if blocks else rows)


def _index(numbers: Tensor) -> np.ndarray:
    return numbers[:, 0].long().numpy()


def _columns(rows: Sparse, dims: Tensor | None) -> Sparse:
    return rows if dims is None else rows[:, dims.numpy()]


def _scaled(rows: Sparse, scale: Tensor) -> Sparse:
    """By one number, or one a column."""
    scaled = rows.copy()
    scaled.data *= scale.detach().reshape(-1).expand(rows.shape[1]).numpy()[rows.indices]
    return scaled


class _Products(Covariance):
    """The inner product, in time and memory that follow the entries which are not zero."""

    def __init__(self, rows: Sparse) -> None:
        self._norms = squared_norms(rows)
        # Every product costs a pass over the columns, so those that no row uses are dropped.
        self._rows = rows[:, np.flatnonzero(np.bincount(rows.indices, minlength=1))]
        self.terms = int(np.diff(rows.indptr).max(initial=0))  # in the longest sum

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        x2 = x1 if x2 is None else x2
        if len(x1) < len(x2):  # SciPy converts the second factor, so let that be the smaller
            return self.matrix(x2, x1).mT.contiguous()
        return torch.from_numpy((self._rows[_index(x1)] @ self._rows[_index(x2)].T).toarray())

    def diagonal(self, x: Tensor) -> Tensor:
        return self._norms[_index(x)]

    def entry_error(self, dims: int) -> float:
        return super().entry_error(self.terms)


class Distances:
    """Squared distances between rows, after `scale` on their columns."""

    def __init__(self, rows: Sparse, scale: Tensor) -> None:
        self._rows, self._scale, self._products = rows, scale, _Products(_scaled(rows, scale))
        self.relative_error = 2 / _NEAR * self._products.entry_error(0)

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        products = self._products
        norms = products.diagonal(x1)[:, None] + products.diagonal(x2)
        squares = products.matrix(x1, x2).mul_(-2).add_(norms)
        near = (~(squares > norms.mul_(_NEAR))).nonzero()  # NaN, from an overflow, too
        for part in chunks(len(near), 8 * products.terms):
            first, second = near[part].T
            gaps = self._rows[_index(x1[first])] - self._rows[_index(x2[second])]
            squares[first, second] = torch.from_numpy(_scaled(gaps, self._scale).power(2).sum(1))
        return squares


@dataclass(frozen=True, eq=False)
class _OfDistances(Covariance):
    kernel: Stationary
    distances: Distances

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        profile, squares = self.kernel.profile, self.distances(x1, x1 if x2 is None else x2)
        return profile.overwrite(profile.argument_(squares)).mul_(self.kernel.outputscale)

    def diagonal(self, x: Tensor) -> Tensor:
        return self.kernel.diagonal(x)

    def entry_error(self, dims: int) -> float:
        # No profile has |s·derivative| above 1, so a relative error in s is not magnified.
        return self.distances.relative_error + 16 * ROUNDOFF


class _InBlocks(Covariance):
    """Any other kernel, on a few dense rows at a time."""

    def __init__(self, kernel: Covariance, rows: Sparse) -> None:
        self._kernel, self._rows = kernel, rows
        self.known_psd, self.foreign = kernel.known_psd, kernel.foreign

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        others = self._rows[_index(x1 if x2 is None else x2)]
        strips = [
            joined(
                (self._kernel.matrix(left, right) for right in dense_blocks(others)),
                others.shape[0],
            )
            for left in dense_blocks(self._rows[_index(x1)])
        ]
        return torch.cat(strips)

    def diagonal(self, x: Tensor) -> Tensor:
        return joined(map(self._kernel.diagonal, dense_blocks(self._rows[_index(x)])), len(x))

    def entry_error(self, dims: int) -> float:
        return self._kernel.entry_error(self._rows.shape[1])
