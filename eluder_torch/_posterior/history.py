"""Observed points, and a factor of them that stays true to a kernel which may change."""

from typing import Any

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._covariance.recognise import Kernel, as_scalar_covariance
from .factor import Factor
from .kernel_watch import ValueWatch, has_changed, snapshot
from .make_factor import make_factor

Block = tuple[Tensor, Tensor]  # points (n, d) and their noise (n,), which entered together


class History:
    """The factor is pinned to `pool`, which may be empty, and is built when it is asked for."""

    _watch: ValueWatch | None = None

    def __init__(self, kernel: Kernel | None, pool: Tensor) -> None:
        self.kernel, self.pool, self._kernel_then = kernel, pool, snapshot(kernel)
        self._covariance: Covariance | None = None
        self._restart([])

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own factor, which is large and has room that was never written."""
        return {**vars(self), "_factor": None, "_covariance": None, "_watch": None}

    def _restart(self, blocks: list[Block]) -> None:
        self.blocks, self._gain = blocks, 0.0
        self._factor: Factor | None = None

    def compact(self) -> None:
        """Join the blocks, so that the next factor takes one factorisation."""
        columns = [torch.cat(parts) for parts in zip(*self.blocks, strict=True)]
        self._restart([(columns[0], columns[1])] if columns else [])

    def factor(self) -> Factor:
        """Rebuilt if the kernel has changed since it was made."""
        if has_changed(self.kernel, self._kernel_then) or (
            self._watch and self._watch.has_changed()
        ):
            self.compact()
            self._covariance = self._watch = None
        if self._factor is None:
            if self._covariance is None:
                like = self.pool.new_zeros(1, self.pool.shape[1])
                covariance = as_scalar_covariance(self.kernel, like)
                self._watch = ValueWatch(self.kernel, covariance, self.pool)
                self._covariance = self._prepared(covariance)
                self._kernel_then = snapshot(self.kernel)
            batch, capacity = self._covariance.batch_shape, self._capacity()
            factor = make_factor(self._covariance, self.pool, batch=batch, capacity=capacity)
            self._gain = sum((self.extend(factor, *block) for block in self.blocks), 0.0)
            if self.blocks:
                points, noises = zip(*self.blocks, strict=True)
                self._check(factor, torch.cat(points), torch.cat(noises, -1))
            self._factor = factor
        return self._factor

    @property
    def gain(self) -> float:
        self.factor()
        return self._gain

    def add(self, points: Tensor, noise: Tensor, indices: Tensor | None = None) -> Tensor:
        """Returns the increments of the gain. `indices` says where in the pool the points are."""
        factor = self.factor()
        if not (factor.covariance.diagonal(points) / noise).max() < 1e290:
            raise ValueError(
                f"k(x, x)/noise overflows float64 at noise={noise.min().item():g}. "
                "Raise noise or rescale x."
            )
        if indices is None:
            increments = factor.add(points, noise)
        else:
            increments = factor.add_from_pool(indices, noise)
        self._remember(factor, (points.clone(), noise.clone()), increments.sum().item())
        return increments

    def extend(self, factor: Factor, points: Tensor, noise: Tensor) -> float:
        """Add points to any factor on this pool, without remembering them. Returns their gain."""
        return factor.add(points, noise).sum().item()

    def _prepared(self, covariance: Covariance) -> Covariance:
        """Called once for each state of the kernel, so a subclass can attach its caches."""
        return covariance

    def _capacity(self) -> int:
        """How many points a new factor reserves room for."""
        return 0

    def _remember(self, factor: Factor, block: Block, gain: float) -> None:
        self._factor = None  # it has these points already, so it must go if they are refused
        self._check(factor, *block)
        self.blocks.append(block)
        self._factor, self._gain = factor, self._gain + gain

    def _check(self, factor: Factor, points: Tensor, noise: Tensor) -> None:
        factor.check_precision(noise)
        if self._watch:
            self._watch.include(points)
