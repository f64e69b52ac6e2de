"""The update of a square root W, where W·Wᵀ = (I + ΦᵀΦ/noise)⁻¹, by new rows of Φ/√noise.

Updating this root, not the inverse, keeps variances non-negative and accurate past the rank of
the features (Potter's update, and Andrews' for blocks).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import diagonal, identity, plus_identity, solve_lower
from .precision import check_precision, feature_error

_SAFE_BLOCK = 1e4  # trace of a block's Gram matrix; a larger one is split
_SAFE_STREAM = 1e8  # the same where nothing is certified: variances keep about eight digits


class Step(NamedTuple):
    increments: Tensor
    directions: Tensor  # along which the covariance shrank
    error: float  # what forming the block's Gram matrix may have lost


def absorb(root: Tensor, rows: Tensor) -> tuple[Tensor, list[Step]]:
    """The root (..., d, d) after rows (..., n, d), and what each block of them did."""
    count, dims = rows.shape[-2:]
    projected = rows @ root
    gram = projected @ projected.mT
    error = 0.0
    if count > 1:
        trace = diagonal(gram).sum(-1).max().item()
        if trace > _SAFE_BLOCK:
            first, second = rows.chunk(2, -2)
            root, early = absorb(root, first)
            root, late = absorb(root, second)
            return root, early + late
        error = (count + dims) * ROUNDOFF * trace
    # Cholesky asks the device whether it succeeded, and one row needs none.
    corner = (gram + 1).sqrt() if count == 1 else torch.linalg.cholesky(plus_identity(gram))
    left, right = _shrinkage(corner, projected)
    directions = root @ left.mT
    root = root - directions @ right
    increments = (diagonal(gram) - corner.tril(-1).square().sum(-1)).log1p()
    return root, [Step(increments, directions, error)]


def _shrinkage(corner: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
    """The update itself: W becomes W·(I − leftᵀ·right). `corner` factors I + the Gram matrix."""
    if corner.shape[-1] == 1:
        return projected / corner, projected / (corner + 1)
    return solve_lower(corner, projected), solve_lower(plus_identity(corner), projected)


class RunningRoots:
    """A batch of roots for streams of rows, each held as base·(I − leftᵀ·right).

    This is the update of `absorb`, scheduled for speed. Updates pile up in `left` and `right` and
    reach `base` many at a time. So a row costs one read of a d×d matrix, not two reads and a
    write, and none while `base` is the identity (None). It gives no bound on its rounding.
    """

    _PENDING = 32
    _BLOCK = 100  # rows to a factorisation
    _LAST_BLOCK = 256  # the same, if no history outlives them
    _warned = False

    def __init__(self, count: int, dims: int) -> None:
        self._base: Tensor | None = None
        self._left = self._right = torch.zeros(count, 0, dims, dtype=torch.float64)

    def terms(self) -> list[Tensor]:
        """base (count, d, d), where a count of 0 is the identity; left and right (count, k, d)."""
        dims = self._left.shape[-1]
        base = self._left.new_zeros(0, dims, dims) if self._base is None else self._base
        return [base, self._left, self._right]

    def set_terms(self, base: Tensor, left: Tensor, right: Tensor) -> None:
        self._base, self._left, self._right = base if len(base) else None, left, right

    def forget(self, which: Tensor) -> None:
        """Empty the histories where the mask `which` holds."""
        indices = which.nonzero()[:, 0]
        if len(indices) == len(which):
            self._base = None
            self._left = self._right = self._left[:, :0].clone()
        elif len(indices):
            self._left, self._right = (
                m.index_fill(0, indices, 0) for m in (self._left, self._right)
            )
            if self._base is not None:
                self._base[indices] = identity(self._base.shape[-1], self._base)

    def project(self, rows: Tensor) -> Tensor:
        """rows·W, for rows (batch, n, d). Its squared norms are the variances over the noise."""
        if not self._warned:
            trace = torch.linalg.vector_norm(rows).item() ** 2
            self._warned = check_precision(feature_error(trace))
        projected = rows if self._base is None else rows @ self._base
        return _through(projected, self._left, self._right)

    def add(self, rows: Tensor, ends: Tensor | None = None, group: int = 1) -> Tensor:
        """Absorb rows (batch, n, d), and return each one's variance/noise given those before it.

        A history is emptied after each row at which `ends` (batch, n) holds. Rows come in runs of
        `group`, and are not conditioned on the others in their run.
        """
        count = rows.shape[1]
        if count == group > 1:
            variances = self.project(rows).square().sum(-1)
            self.add(rows)
            return variances
        outlived = ends is None or not ends[:, -1].all()
        if count > (self._BLOCK if outlived else self._LAST_BLOCK):
            return self._add_halves(rows, ends, group)
        projected = self.project(rows)
        several = ends is not None and count > 1 and bool(ends[:, :-1].any())
        if several:
            assert ends is not None
            episode = ends.cumsum(1) - ends.long()
            projected = torch.where(episode[..., None] == 0, projected, rows)
        gram = projected @ projected.mT
        variances = diagonal(gram).clone()
        if count > 1 and variances.sum(-1).max() > _SAFE_STREAM:
            return self._add_halves(rows, ends, group)
        if several:  # a block-diagonal matrix, so one factorisation serves every episode
            gram *= episode[:, :, None] == episode[:, None, :]
        diagonal(gram).add_(1)
        # In place: the transpose has LAPACK's layout, and fresh pages cost as much as the sums.
        corner = gram.sqrt_() if count == 1 else torch.linalg.cholesky(gram.mT, out=gram.mT)

        if ends is not None:
            self.forget(ends.any(1))
        if outlived:
            left, right = _shrinkage(corner, projected)
            if ends is not None:
                left = left * (ends.flip(1).cumsum(1).flip(1) == 0)[..., None]
            self._append(left, right)
        if count == 1:
            return variances
        if group == 1:
            diagonal(corner).zero_()
        else:
            run = torch.arange(count, device=rows.device) // group
            corner *= run[:, None] > run
        return (variances - corner.square_().sum(-1)).clamp_min_(0)

    def _add_halves(self, rows: Tensor, ends: Tensor | None, group: int) -> Tensor:
        middle = rows.shape[1] // (2 * group) * group
        parts = (slice(None, middle), slice(middle, None))
        found = [self.add(rows[:, p], None if ends is None else ends[:, p], group) for p in parts]
        return torch.cat(found, 1)

    def _append(self, left: Tensor, right: Tensor) -> None:
        if self._left.shape[1]:
            left = torch.cat([self._left, _through(left, self._right, self._left)], 1)
            right = torch.cat([self._right, right], 1)
        if left.shape[1] >= self._PENDING:
            if self._base is None:
                self._base = -left.mT @ right
                diagonal(self._base).add_(1)
            else:
                self._base.baddbmm_(self._base @ left.mT, right, alpha=-1)
            left = right = left[:, :0].clone()
        self._left, self._right = left, right


def _through(rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """rows·(I − firstᵀ·second)."""
    return torch.baddbmm(rows, rows @ first.mT, second, alpha=-1) if first.shape[1] else rows
