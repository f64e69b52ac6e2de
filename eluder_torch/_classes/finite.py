"""A table of functions. Everything about it is exact, by enumeration."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from .._dimension.function_class import FunctionClass, Regression
from .._dimension.searches.findings import Findings, Search
from .._dimension.searches.table import FiniteSearch
from .._dimension.sizes import Cover, Extent
from .._dimension.witness import Witness
from .._util.checks import TensorLike, as_indices, as_number, as_tensor, require_finite
from .._util.memory import chunks


class FiniteClass(FunctionClass):
    """Finitely many functions on finitely many points, which are named by their indices.

    Args:
        values: Shape (functions, points), or (functions, points, outputs). They are copied.

    Examples:
        >>> found = et.eluder_dimension(et.FiniteClass([[0, 0], [2, 1], [1, 3]]), epsilon=0.5)
        >>> found.lower, found.upper, 1 <= found.epsilon_used < 2
        (2, 2, True)
    """

    _STORED_AS = "FiniteClass"

    def __init__(self, values: TensorLike) -> None:
        table = as_tensor(values, "values").detach().to(torch.float64, copy=True)
        if table.ndim not in (2, 3) or len(table) == 0 or 0 in table.shape[2:]:
            raise ValueError(
                f"values has shape {tuple(table.shape)}. Pass (functions, points) or "
                "(functions, points, outputs), with at least one function."
            )
        require_finite(table, "values", "Give every function a value at every point.")
        self.values: Tensor = table if table.ndim == 3 else table[..., None]
        self._own_points, self.outputs = self.values.shape[1:]

    def __repr__(self) -> str:
        return "FiniteClass({} functions, {} points, {} outputs)".format(*self.values.shape)

    def width(self, x: TensorLike, given: TensorLike | None, epsilon: float) -> Tensor:
        """Return the largest gap at `x` of two functions that agree on `given`. It is exact.

        Args:
            x: Indices of the query points, shape (m,).
            given: Indices of the history, shape (n,). It may be empty or None.
            epsilon: How closely the two functions agree on the history, in Euclidean norm.

        Returns:
            The widths, shape (m,).

        Examples:
            >>> et.FiniteClass([[0, 0], [2, 1], [1, 3]]).width([1], [0], 1.0).tolist()
            [3.0]
        """
        points, epsilon = self._inputs(x, "x"), as_number(epsilon, "epsilon")
        seen = self._inputs_like(given, "given", points)
        regression = TableRegression(self.values, seen, self.values.new_ones(len(seen)))
        return regression.pair_widths(points, epsilon * epsilon)

    def _inputs(self, x: TensorLike, name: str) -> Tensor:
        return as_indices(x, name, self.values.shape[1]).to(self.values.device)

    def _bracket(self, domain: None, search: Search) -> Findings:
        table = FiniteSearch(self.values, search)
        found, upper, exhausted = table.run()
        indices = table.points.new_tensor(found.picks)
        first, second = table.points.new_tensor(found.pairs).reshape(-1, 2).T
        witness = TableWitness(first, second, self)
        larger = None if witness._proves(self, indices, search.epsilon) else math.sqrt(found.level)
        argument = "exhaustive search" if exhausted else "pairs of functions"
        certificate = "pool size" if 0 < upper == len(table.points) else argument
        return Findings(indices.clone(), indices, witness, {certificate: upper}, None, larger)

    def _read_witness(self, stored: dict[str, Any], points: Tensor) -> Witness:
        return TableWitness(stored["first"], stored["second"], self)

    def _fingerprint(self, witness: Witness, probe: Tensor) -> list[Tensor]:
        return [torch.tensor([0, self.outputs, 0]), self.values]

    def _cover(self, extent: Extent) -> Cover:
        return Cover(0, 0, self.outputs, len(self.values.unique(dim=0)) if extent.size else 1)

    def _regression(self, x: Tensor, weights: Tensor, generator: torch.Generator) -> Regression:
        return TableRegression(self.values.to(x.device), x, weights)

    def _member_values(self, member: Any, x: Tensor) -> Tensor:
        return self.values[as_indices(member, "member", len(self.values))][:, x]


@dataclass(frozen=True, eq=False, repr=False)
class TableWitness(Witness):
    first: Tensor
    second: Tensor
    _class: FiniteClass
    _STORED = ("first", "second")

    def __call__(self, x: TensorLike) -> Tensor:
        values = self._class.values[:, as_indices(x, "x", self._class.values.shape[1])]
        return values[self.first] - values[self.second]

    def _proves(self, function_class: FiniteClass, points: Tensor, epsilon: float) -> bool:
        """In rational arithmetic, so with no rounding at all."""
        values, level = function_class.values, Fraction(epsilon) ** 2
        if not len(self.first) == len(self.second) == len(points):
            return False
        for step, pair in enumerate(zip(self.first.tolist(), self.second.tolist(), strict=True)):
            if max(pair) >= len(values) or points.max() >= values.shape[1]:
                return False
            first, second = values[list(pair)][:, points[: step + 1]].tolist()
            gaps = [
                sum((Fraction(a) - Fraction(b)) ** 2 for a, b in zip(u, v, strict=True))
                for u, v in zip(first, second, strict=True)
            ]
            if not sum(gaps[:-1]) <= level < gaps[-1]:
                return False
        return True


class TableRegression(Regression):
    """Members and points are indices into `values`."""

    rounding = 0.0

    def __init__(self, values: Tensor, x: Tensor, weights: Tensor) -> None:
        self._values, self._seen, self._weights = values, values[:, x], weights

    def _distances(self, y: Tensor) -> Tensor:
        return (self._seen - y).square().sum(-1) @ self._weights

    def fit(self, y: Tensor) -> Tensor:
        return self._distances(y).argmin()

    def at(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda member: self._values[member, x]

    def set_widths(self, member: Tensor, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        near = self._values[self._distances(self._seen[member]) <= beta]
        widths = TableRegression(near, x[:0], self._weights[:0]).pair_widths(x, 0.0)
        return widths, widths.clone()

    def pair_widths(self, x: Tensor, level: float) -> Tensor:
        values, widest = self._values[:, x], self._values.new_zeros(len(x))
        for part in self._blocks(values):
            near = self._distances(self._seen[part, None]) <= level
            squares = (values - values[part, None]).square_().sum(-1)
            widest = widest.maximum(squares.masked_fill_(~near[..., None], 0).amax((0, 1)))
        return widest.sqrt()

    def sensitivities(self, beta: float) -> Tensor:
        largest = torch.zeros_like(self._weights)
        for part in self._blocks(self._seen):
            squares = (self._seen - self._seen[part, None]).square_().sum(-1)
            shares = squares / (squares @ self._weights).clamp_min(beta + 1e-300)[..., None]
            largest = largest.maximum(shares.amax((0, 1)))
        return largest

    def _blocks(self, values: Tensor) -> Iterable[slice]:
        """Of members, each to be compared with all."""
        return chunks(len(values), 4 * (values.numel() + self._seen.numel() + len(values)))

    def gain(self, span: float) -> float:
        """That of one-hot points."""
        return self._weights.log1p().sum().item()

    def complexity(self, gain: float) -> float:
        return 2 * math.log(len(self._values))
