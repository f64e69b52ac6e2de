"""The incremental posterior, with checked arguments."""

import math

import torch
from torch import Tensor

from .._covariance.kernel_watch import has_changed, snapshot
from .._covariance.recognise import Kernel, as_scalar_covariance, require_kernel
from .._util.checks import (
    TensorLike,
    as_count,
    as_indices,
    as_noise,
    as_number,
    as_points,
    as_points_like,
    as_tensor,
    require_finite,
    result_dtype,
)
from .._util.errors import PrecisionWarning, warn
from .._util.memory import require_memory
from .._util.modes import detached
from .factor import Factor
from .kernel_factor import KernelFactor
from .make_factor import make_factor


class Posterior:
    """A zero-mean Gaussian-process posterior that grows one point, or one block, at a time.

    It holds a factor of K + noise·I and no targets: pass those to `mean` and `sample`. Kernels use
    an n×n factor, and up to 1,024 explicit features a d×d one. If the kernel's parameters change,
    the next call refactorises. Results carry no gradient; `information_gain` is differentiable.

    Args:
        kernel: A GPyTorch kernel with one output. None is the inner product of the rows.
        noise: The noise variance of points that are added without their own.
        candidates: A pool (N, d) whose variances are kept current, at O(N·n) for each new point.
            Methods answer for the pool when their `x` is left out.

    Examples:
        >>> posterior = et.Posterior(noise=1.0, candidates=[[1, 0], [0, 1]])
        >>> _ = posterior.add([[1, 0]])
        >>> posterior.variance().round(decimals=4).tolist()
        [0.5, 1.0]
    """

    @detached
    def __init__(
        self, kernel: Kernel | None = None, *, noise: float, candidates: TensorLike | None = None
    ) -> None:
        require_kernel(kernel)
        self._kernel, self._noise = kernel, as_number(noise, "noise")
        self._candidates: Tensor | None = None
        if candidates is not None:
            self._candidates = as_points(candidates, "candidates", batched=False).detach().clone()
        self._observed: list[tuple[Tensor, Tensor]] = []
        self._factor: Factor | None = None
        self._kernel_state: list[Tensor] = []
        self._gain = 0.0

    def __len__(self) -> int:
        return sum(len(points) for points, _ in self._observed)

    def __repr__(self) -> str:
        pool = "" if self._candidates is None else f", {len(self._candidates)} candidates"
        return f"Posterior({len(self)} points{pool}, noise={self._noise:g})"

    @property
    def points(self) -> Tensor:
        """The points added so far, in order, in float64."""
        if self._observed:
            return torch.cat([points for points, _ in self._observed])
        like = torch.empty(0, 0) if self._candidates is None else self._candidates
        return like[:0].double()

    @property
    @detached
    def gain(self) -> float:
        """The information gain of the points added so far."""
        if self._observed:
            self._current(self._observed[0][0])
        return self._gain

    @detached
    def add(self, x: TensorLike, noise: TensorLike | None = None) -> Tensor:
        """Observe points (n, d), and return their increments of the gain."""
        points, dtype = self._points(x)
        return self._observe(points, noise, None).to(dtype)

    @detached
    def add_candidates(self, indices: TensorLike, noise: TensorLike | None = None) -> Tensor:
        """`add` for rows of `candidates`, which is cheaper than passing them as points."""
        pool = self._pool()
        chosen = as_indices(indices, "indices", len(pool)).to(pool.device)
        return self._observe(pool[chosen].double(), noise, chosen).to(result_dtype(pool))

    @detached
    def variance(self, x: TensorLike | None = None) -> Tensor:
        """The variance of the function's value at each point, without the noise."""
        variance, dtype = self._variance(x)
        return variance.to(dtype, copy=True)

    @detached
    def score(self, x: TensorLike | None = None, noise: TensorLike | None = None) -> Tensor:
        """What each point would add to the gain if it came next. Nothing is remembered."""
        variance, dtype = self._variance(x)
        return (variance / self._noise_of(variance[:, None], noise)).log1p().to(dtype)

    @detached
    def covariance(self, x: TensorLike | None = None) -> Tensor:
        """The joint covariance (m, m) of the function's values."""
        points, dtype = self._points(x)
        self._require_square(points)
        return self._current(points).joint(points, points).to(dtype)

    @detached
    def mean(self, y: TensorLike, x: TensorLike | None = None) -> Tensor:
        """The mean, given one target (n,) or k targets (n, k) for each point added."""
        mean, dtype = self._mean(y, x)
        return mean.to(dtype)

    @detached
    def sample(
        self,
        y: TensorLike,
        x: TensorLike | None = None,
        *,
        count: int = 1,
        generator: torch.Generator,
    ) -> Tensor:
        """`count` joint draws of the function's values, stacked along a new first dimension."""
        count = as_count(count, "count")
        mean, dtype = self._mean(y, x)
        points, _ = self._points(x)
        factor = self._current(points)
        if isinstance(factor, KernelFactor):
            self._require_square(points)
        root = factor.root(points)
        shape = (count, root.shape[-1], mean.shape[1] if mean.ndim == 2 else 1)
        normal = torch.randn(shape, generator=generator, dtype=root.dtype, device=generator.device)
        return (mean + (root @ normal.to(root.device)).reshape(count, *mean.shape)).to(dtype)

    def _pool(self) -> Tensor:
        if self._candidates is None:
            raise ValueError(
                "This posterior has no candidates. Pass points as x, or build it with candidates."
            )
        return self._candidates

    def _points(self, x: TensorLike | None) -> tuple[Tensor, torch.dtype]:
        points = self._pool() if x is None else as_points(x, "x", batched=False).detach()
        like = self._observed[0][0] if self._observed else self._candidates
        checked = as_points_like(points, "x", points if like is None else like, "the posterior")
        return checked, result_dtype(points)

    def _noise_of(self, points: Tensor, noise: TensorLike | None) -> Tensor:
        value = self._noise if noise is None else noise
        return as_noise(value, "noise", points, batched=False).detach().expand(len(points))

    def _variance(self, x: TensorLike | None) -> tuple[Tensor, torch.dtype]:
        if x is None:
            return self._current(self._pool()).pool_variance, result_dtype(self._pool())
        points, dtype = self._points(x)
        return self._current(points).variance(points), dtype

    def _mean(self, y: TensorLike, x: TensorLike | None) -> tuple[Tensor, torch.dtype]:
        points, dtype = self._points(x)
        targets = as_tensor(y, "y").to(points)
        require_finite(targets, "y")
        if targets.ndim not in (1, 2) or len(targets) != len(self):
            raise ValueError(
                f"y has shape {tuple(targets.shape)} but {len(self)} points were added. "
                "Pass one target, or one row of targets, for each."
            )
        columns = targets[:, None] if targets.ndim == 1 else targets
        mean = self._current(points).mean(columns, None if x is None else points)
        return mean.reshape(len(points), *targets.shape[1:]), dtype

    def _observe(self, points: Tensor, noise: TensorLike | None, indices: Tensor | None) -> Tensor:
        variances = self._noise_of(points, noise)
        if len(points) == 0:
            return variances.clone()
        factor = self._current(points)
        if not (factor.covariance.diagonal(points) / variances).max() < 1e290:
            raise ValueError(
                f"k(x, x)/noise overflows float64 at noise={variances.min().item():g}. "
                "Raise noise or rescale x."
            )
        warned = _unresolved(factor)
        if indices is None:
            increments = factor.add(points, variances)
        else:
            increments = factor.add_from_pool(indices, variances)
        self._observed.append((points.clone(), variances.clone()))
        self._gain += increments.sum().item()
        if _unresolved(factor) and not warned:
            warn_unresolved(variances)
        return increments

    def _current(self, like: Tensor) -> Factor:
        """The factor, rebuilt if the kernel changed since it was made."""
        changed = has_changed(self._kernel, self._kernel_state)
        if self._factor is None or not self._fits(self._factor, like) or changed:
            pool = (like[:0] if self._candidates is None else self._candidates).double()
            factor, gain = make_factor(as_scalar_covariance(self._kernel, like), pool), 0.0
            if self._observed:
                noise = torch.cat([variances for _, variances in self._observed])
                gain = factor.add(self.points, noise).sum().item()
                if _unresolved(factor):
                    warn_unresolved(noise)
            self._factor, self._gain = factor, gain
            self._kernel_state = snapshot(self._kernel)
        return self._factor

    @staticmethod
    def _fits(factor: Factor, like: Tensor) -> bool:
        # A query before the first point must not fix the number of columns.
        return factor.pool.shape[-1] == like.shape[-1] and factor.pool.device == like.device

    @staticmethod
    def _require_square(points: Tensor) -> None:
        what = f"A joint covariance of {len(points):,} points"
        require_memory(4 * len(points) ** 2, points.device, what, "Pass fewer points as x.")


def _unresolved(factor: Factor) -> bool:
    if isinstance(factor, KernelFactor):
        return factor.unresolved
    return factor.rounding(0.0, math.inf) > 0.1


def warn_unresolved(noise: Tensor) -> None:
    warn(
        f"noise={noise.min().item():g} is too small for float64 beside the kernel's variance, so "
        "the posterior's values are estimates. Raise noise.",
        PrecisionWarning,
    )
