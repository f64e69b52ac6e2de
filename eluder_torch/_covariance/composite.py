"""Sums and products of covariances."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._util.checks import broadcast_batches
from .envelope import Envelope, unbounded_along
from .forms import Covariance, Scale


class _Composite(Covariance):
    """Its parts already hold any scale or choice of columns that was put around the whole."""

    def __init__(self, parts: Sequence[Covariance]) -> None:
        self.parts, self.outputs = parts, parts[0].outputs
        self.known_psd = all(part.known_psd for part in parts)
        self.foreign = any(part.foreign for part in parts)

    def _combine(self, values: Iterable[Any]) -> Any:
        return functools.reduce(self._pair, values)

    @abstractmethod
    def _pair(self, first: Any, second: Any) -> Any: ...

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shapes = {f"kernel part {i}": part.batch_shape for i, part in enumerate(self.parts)}
        return broadcast_batches(**shapes)

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        return self._combine(part.matrix(x1, x2) for part in self.parts)  # type: ignore[no-any-return]

    def diagonal(self, x: Tensor) -> Tensor:
        return self._combine(part.diagonal(x) for part in self.parts)  # type: ignore[no-any-return]

    @property
    def lost(self) -> float:
        return sum(part.lost for part in self.parts)

    @property
    def lost_on_whole_sets(self) -> float:
        return sum(part.lost_on_whole_sets for part in self.parts)

    def scales(self) -> list[Scale]:
        return [scale for part in self.parts for scale in part.scales()]

    def entry_error(self, dims: int) -> float:
        return max(8 * super().entry_error(dims), *(part.entry_error(dims) for part in self.parts))

    def description(self) -> dict[str, Any]:
        return {"type": type(self).__name__, "kernels": [part.description() for part in self.parts]}

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope | None:
        parts = [found for part in self.parts if (found := part.envelope(lower, upper, rounding))]
        if len(parts) < len(self.parts):
            return None
        uses = torch.stack([part.columns for part in parts]).sum(0)
        weighted = [(part, self._weight(p for p in parts if p is not part)) for part in parts]

        def error(sides: Tensor) -> Tensor:
            each = torch.stack([weight * part.error(sides) for part, weight in weighted])
            return self._error(each, sides, uses > 1).nan_to_num(math.inf, math.inf)

        least, most = self._combine(p.least for p in parts), self._combine(p.most for p in parts)
        return Envelope(least, most, uses > 0, error, sum(w * part.drift for part, w in weighted))

    @abstractmethod
    def _weight(self, others: Iterable[Envelope]) -> float:
        """By how much the other parts can magnify an error in one part's feature map."""

    @abstractmethod
    def _error(self, each: Tensor, sides: Tensor, shared: Tensor) -> Tensor:
        """The interpolation error, from each part's. Several parts use the `shared` columns."""


class Sum(_Composite):
    """The parts' feature maps lie side by side, so their errors are orthogonal."""

    def _pair(self, first: Any, second: Any) -> Any:
        return first + second

    def _weight(self, others: Iterable[Envelope]) -> float:
        return 1.0

    def _error(self, each: Tensor, sides: Tensor, shared: Tensor) -> Tensor:
        return each.norm(dim=0)  # type: ignore[no-any-return]


class Product(_Composite):
    """Along a column that only one factor uses, the other factors only scale its error."""

    def _pair(self, first: Any, second: Any) -> Any:
        return first * second

    def _weight(self, others: Iterable[Envelope]) -> float:
        return math.sqrt(math.prod(other.most for other in others))

    def _error(self, each: Tensor, sides: Tensor, shared: Tensor) -> Tensor:
        return each.sum(0) + unbounded_along(shared, sides)
