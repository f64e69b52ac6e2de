"""The one search for hyperparameters, and draws from their posterior around what it finds."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.modes import one_scipy_thread
from .._util.seeds import make_generator

LogDensity = Callable[[Tensor], Tensor]  # of vectors (..., p); −∞ where it cannot be computed

_STEP_SIZES = (1.0, 0.5, 0.25) * 24
_NUDGE = 1e-3  # of a prior deviation, for the curvature


def maximise(
    log_density: LogDensity,
    starts: Iterable[Tensor],
    limits: tuple[Tensor, Tensor],
    count: int,
    steps: int,
    tolerance: float = 1e-6,
) -> tuple[Tensor, float]:
    """The best vector that L-BFGS-B meets from any start, and its value, for `count` values."""
    from scipy.optimize import Bounds, minimize

    lower, upper = limits
    best: tuple[float, Tensor | None] = -math.inf, None

    def loss(entries: Any) -> tuple[float, Any]:
        nonlocal best
        vector = torch.tensor(entries).to(lower)
        with torch.enable_grad():
            value = log_density(vector.requires_grad_())
            if best[1] is None or value.item() > best[0]:
                best = value.item(), vector.detach()
            if not value.isfinite():  # too far: make it back off
                return min(-best[0] / count, 1e10) + 1e3, np.zeros_like(entries)
            (slope,) = torch.autograd.grad(value, vector)
        return -value.item() / count, slope.div(-count).cpu().numpy()

    bounds, options = Bounds(lower.cpu(), upper.cpu()), {"maxiter": steps, "ftol": tolerance}
    with one_scipy_thread():
        for start in starts:
            first = start.clamp(lower, upper).cpu().numpy()
            minimize(loss, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    assert best[1] is not None
    return best[1], best[0]


def draw_around(
    log_density: LogDensity,
    mode: Tensor,
    spreads: Tensor,
    limits: tuple[Tensor, Tensor],
    count: int,
) -> Tensor:
    """The mode, and then the ends of short Markov chains that start there: shape (count, p).

    The proposals keep Laplace's approximation invariant (preconditioned Crank–Nicolson), so only
    the posterior's departure from it is left to reject them, in any dimension. The seed is fixed,
    which makes a fit a function of its data. `spreads` are the prior's deviations.
    """
    with torch.enable_grad():
        nudged = torch.cat([mode[None], mode + (_NUDGE * spreads).diag()]).requires_grad_()
        (slopes,) = torch.autograd.grad(log_density(nudged).sum(), nudged)
    curvature = ((slopes[0] - slopes[1:]) * spreads / _NUDGE).nan_to_num(0.0, 0.0, 0.0)
    values, vectors = torch.linalg.eigh((curvature + curvature.T) / 2)
    # No wider than the prior. The symmetric root does not depend on the vectors' signs.
    root = (vectors * values.clamp_min(1).rsqrt()) @ vectors.T * spreads

    def excess(white: Tensor) -> Tensor:
        at = mode + white @ root
        inside = at.clamp(*limits)
        value = log_density(inside) + white.square().sum(1) / 2
        return value.where((at == inside).all(1), -math.inf)

    generator, white = make_generator(0), mode.new_zeros(count - 1, len(mode))
    now = excess(white[:1])
    for size in _STEP_SIZES:
        normal = torch.randn(white.shape, generator=generator, dtype=mode.dtype).to(mode)
        luck = torch.rand(len(white), generator=generator, dtype=mode.dtype).to(mode)
        proposed = math.sqrt(1 - size**2) * white + size * normal
        taken = luck.log() < (then := excess(proposed)) - now
        white, now = proposed.where(taken[:, None], white), then.where(taken, now)
    return torch.cat([mode[None], mode + white @ root])
