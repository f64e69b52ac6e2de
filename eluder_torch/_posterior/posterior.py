"""The incremental posterior, with checked arguments."""

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, as_scalar_covariance, require_kernel
from .._covariance.resolution import require_resolved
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
from .._util.memory import require_memory
from .._util.modes import detached
from .history import History


class Posterior:
    """A zero-mean Gaussian-process posterior that grows one point, or one block, at a time.

    After points X, the covariance is k(x, x′) − k(x, X)·(K + noise·I)⁻¹·k(X, x′), and the mean for
    targets y is k(x, X)·(K + noise·I)⁻¹·y.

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
        self._noise, pool = as_number(noise, "noise"), torch.empty(0, 0)
        self._pool_dtype: torch.dtype | None = None  # None without candidates
        if candidates is not None:
            pool = as_points(candidates, "candidates", batched=False).detach()
            self._pool_dtype = result_dtype(pool)
            if pool.dtype != torch.float64:
                require_resolved(as_scalar_covariance(kernel, pool), pool, "candidates")
        self._history = History(kernel, pool.to(torch.float64, copy=True))

    def __len__(self) -> int:
        return sum(len(points) for points, _ in self._history.blocks)

    def __repr__(self) -> str:
        pool = "" if self._pool_dtype is None else f", {len(self._history.pool)} candidates"
        return f"Posterior({len(self)} points{pool}, noise={self._noise:g})"

    @property
    def points(self) -> Tensor:
        """The points added so far, in order and in float64, shape (n, d)."""
        return torch.cat([self._history.pool[:0], *(points for points, _ in self._history.blocks)])

    @property
    @detached
    def gain(self) -> float:
        """The information gain of the points added so far, log det(I + K/noise)."""
        return self._history.gain if self._history.blocks else 0.0

    @detached
    def add(self, x: TensorLike, noise: TensorLike | None = None) -> Tensor:
        """Observe points. If it raises an error, the posterior is as it was.

        Args:
            x: The points, shape (n, d).
            noise: The points' noise variance, one number or one for each; by default, the
                posterior's.

        Returns:
            The increments of the gain: log(1 + variance/noise) of each point, given all before it,
            shape (n,).
        """
        points, dtype = self._points(x)
        return self._observe(points, noise, None).to(dtype)

    @detached
    def add_candidates(self, indices: TensorLike, noise: TensorLike | None = None) -> Tensor:
        """`add` for rows of `candidates`, which is cheaper than passing them as points.

        Args:
            indices: Row numbers, shape (n,). They may repeat.
            noise: The points' noise variance, one number or one for each; by default, the
                posterior's.

        Returns:
            The increments of the gain: log(1 + variance/noise) of each point, given all before it,
            shape (n,).
        """
        pool, dtype = self._points(None)
        chosen = as_indices(indices, "indices", len(pool)).to(pool.device)
        return self._observe(pool[chosen], noise, chosen).to(dtype)

    @detached
    def variance(self, x: TensorLike | None = None) -> Tensor:
        """The variance of the function's value at each point, without the noise.

        Args:
            x: Points, shape (m, d); by default, the candidates.

        Returns:
            The variances, shape (m,).
        """
        variance, dtype = self._variance(x)
        return variance.to(dtype, copy=True)

    @detached
    def score(self, x: TensorLike | None = None, noise: TensorLike | None = None) -> Tensor:
        """What each point would add to the gain if it came next. Nothing is remembered.

        Args:
            x: Points, shape (m, d); by default, the candidates.
            noise: The points' noise variance, one number or one for each; by default, the
                posterior's.

        Returns:
            log(1 + variance/noise), shape (m,).
        """
        variance, dtype = self._variance(x)
        return (variance / self._noise_of(variance[:, None], noise)).log1p().to(dtype)

    @detached
    def covariance(self, x: TensorLike | None = None) -> Tensor:
        """The joint covariance of the function's values, without the noise.

        Args:
            x: Points, shape (m, d); by default, the candidates.

        Returns:
            The matrix, shape (m, m).
        """
        points, dtype = self._points(x)
        what = f"A joint covariance of {len(points):,} points"
        require_memory(4 * len(points) ** 2, points.device, what, "Pass fewer points as x.")
        return self._history.factor().joint(points, points).to(dtype)

    @detached
    def mean(self, y: TensorLike, x: TensorLike | None = None) -> Tensor:
        """The mean of the function, given what was measured at the points added.

        Args:
            y: One target (n,), or k targets (n, k), for each point added, in order.
            x: Points, shape (m, d); by default, the candidates.

        Returns:
            k(x, X)·(K + noise·I)⁻¹·y, shape (m,) or (m, k).

        Examples:
            >>> posterior = et.Posterior(noise=1.0)
            >>> _ = posterior.add([[1.0]])
            >>> round(posterior.mean([3.0], [[2.0]]).item(), 4)  # the slope is 3/(1 + 1)
            3.0
        """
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
        """Draw the function's values jointly at several points, without the noise.

        Args:
            y: One target (n,), or k targets (n, k), for each point added, in order.
            x: Points, shape (m, d); by default, the candidates.
            count: How many draws.
            generator: The source of chance. The global one is left alone.

        Returns:
            The draws, shape (count, m) or (count, m, k).
        """
        count = as_count(count, "count")
        mean, dtype = self._mean(y, x)
        root = self._history.factor().root(self._points(x)[0])
        shape = (count, root.shape[-1], mean.shape[1] if mean.ndim == 2 else 1)
        normal = torch.randn(shape, generator=generator, dtype=root.dtype, device=generator.device)
        return (mean + (root @ normal.to(root.device)).reshape(count, *mean.shape)).to(dtype)

    def _points(self, x: TensorLike | None) -> tuple[Tensor, torch.dtype]:
        pool = self._history.pool
        if x is None and self._pool_dtype is not None:
            return pool, self._pool_dtype
        if x is None:
            raise ValueError("This posterior has no candidates. Build it with some, or pass x.")
        points = as_points(x, "x", batched=False).detach()
        # Without candidates it is the first point added, not a query, that fixes the columns.
        free = self._pool_dtype is None and not self._history.blocks
        if free and (pool.shape[1], pool.device) != (points.shape[1], points.device):
            self._history = History(self._history.kernel, points[:0].double().clone())
        checked = as_points_like(points, "x", self._history.pool, "the posterior")
        if points.dtype != torch.float64:
            covariance, blocks = self._history.factor().covariance, self._history.blocks
            require_resolved(covariance, points, "x", (seen for seen, _ in blocks))
        return checked, result_dtype(points)

    def _noise_of(self, points: Tensor, noise: TensorLike | None) -> Tensor:
        value = self._noise if noise is None else noise
        return as_noise(value, "noise", points, batched=False).detach().expand(len(points))

    def _variance(self, x: TensorLike | None) -> tuple[Tensor, torch.dtype]:
        (points, dtype), factor = self._points(x), self._history.factor()
        return factor.pool_variance if x is None else factor.variance(points), dtype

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
        mean = self._history.factor().mean(columns, None if x is None else points)
        return mean.reshape(len(points), *targets.shape[1:]), dtype

    def _observe(self, points: Tensor, noise: TensorLike | None, indices: Tensor | None) -> Tensor:
        variances = self._noise_of(points, noise)
        return self._history.add(points, variances, indices) if len(points) else variances.clone()
