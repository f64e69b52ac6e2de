"""A user's own function of a design. Nothing is assumed about it, so nothing is proved."""

import functools
import math
import reprlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._posterior.factor import Index
from ..._util.checks import as_tensor
from ..._util.memory import chunks
from .base import Criterion, Pool, State

_CALL = 1e6  # operations that a call from Python counts for
_MOST_AT_ONCE = 256  # designs under one vmap; the function's own temporaries are unknown


class Caller:
    """Calls a function of one design on many, and learns on first use what it can do."""

    def __init__(self, function: Callable[[Tensor], Any], dtype: torch.dtype) -> None:
        self._function, self._dtype = function, dtype
        self.vectorised: bool | None = None
        self._differentiable: bool | None = None

    def _plain(self, x: Tensor) -> Tensor:
        returned = self._function(x.to(self._dtype, copy=True))  # it may work in place
        value = as_tensor(returned, "What criterion returns")
        if value.numel() != 1:
            raise ValueError(
                f"criterion returned {reprlib.repr(returned)}, of shape {tuple(value.shape)}, for "
                f"points of shape {tuple(x.shape)}. Make it return one number."
            )
        return value.reshape(()).to(x.device, torch.float64)

    def one(self, x: Tensor) -> Tensor:
        if x.requires_grad and self._differentiable is None:
            self._differentiable = _works(lambda: torch.autograd.grad(self._plain(x), x))
        return self._plain(x if self._differentiable else x.detach())

    def many(self, designs: Tensor) -> Tensor:
        together = torch.vmap(self._plain)
        if self.vectorised is None:
            tried = designs[:2]
            apart = torch.stack([self._plain(x) for x in tried])
            close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=0, equal_nan=True)
            self.vectorised = _works(lambda: close(together(tried), apart))
        if self.vectorised:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.cat([together(part) for part in designs.split(_MOST_AT_ONCE)])
            except RuntimeError:  # a real fault comes again below, with the user's own traceback
                self.vectorised = False
        return torch.stack([self._plain(x) for x in designs])


def _works(attempt: Callable[[], Any]) -> bool:
    """A function that goes through NumPy, or branches on values, fails in many ways."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            attempt()
    except Exception:
        return False
    return True


@dataclass(frozen=True, eq=False)
class UserFunction(Criterion):
    caller: Caller
    size: int | None  # the only number of rows that it may be called with; None under a budget

    def value(self, x: Tensor, noise: Tensor) -> Tensor:
        if x.shape[-2] == 0 or self.size not in (None, x.shape[-2]):
            return x.new_full(x.shape[:-2], -math.inf if self.size else 0.0)
        values = self.caller.one(x) if x.ndim == 2 else self.caller.many(x)
        return values.masked_fill(values.isnan(), -math.inf)  # such as a singular determinant's log

    def state(self, pool: Pool, capacity: int) -> State:
        return _FunctionState(self, pool)

    def work(self, rows: Tensor, size: int, candidates: int) -> float:
        together = 2e4 + 200 * size * (size + rows.shape[-1])
        return candidates * (min(_CALL, together) if self.caller.vectorised else _CALL)


class _FunctionState(State):
    """A function may be undefined on part of a design, so a start is spread out, not scored."""

    def __init__(self, criterion: UserFunction, pool: Pool) -> None:
        self.pool, self._criterion, self._chosen = pool, criterion, pool.points[:0]
        span = pool.points.amax(0) - pool.points.amin(0)
        self._scale = torch.where(span > 0, span, 1.0)
        self._nearest = torch.full_like(pool.noise, 2.0 * len(span))
        self._approach(criterion.given.points)

    def _approach(self, points: Tensor) -> None:
        for point in points:
            gaps = ((self.pool.points - point) / self._scale).square_().sum(1)
            self._nearest = self._nearest.minimum(gaps)

    def add(self, indices: Index) -> Tensor:
        points = self.pool.points[indices]
        self._chosen = torch.cat([self._chosen, points])
        self._approach(points)
        return self._criterion.increments(points, self.pool.noise[indices])

    def growth(self) -> Tensor:
        if self._criterion.size is not None or len(self._chosen) < 2:
            return self._nearest.clone()
        # Under a budget, what is added decides how many more fit, so additions are scored.
        points, noise, chosen = self.pool.points, self.pool.noise[:1], self._chosen
        parts = (points[part, None] for part in chunks(len(points), 2 * chosen.numel()))
        larger = (torch.cat([chosen.expand(len(new), -1, -1), new], 1) for new in parts)
        values = torch.cat([self._criterion.value(designs, noise) for designs in larger])
        rise = (values - self._criterion.value(chosen, noise)).nan_to_num(0.0).clamp_min(0)
        return (rise / rise.max()).expm1() if rise.any() else self._nearest.clone()
