"""The terms of a polynomial response surface, and what can be proved about them on a box."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._util.modes import values_of
from .._util.operators import guard
from .envelope import Envelope, unbounded_along

MODELS = ("linear", "interactions", "quadratic", "scheffe")


def _nearest(column: Tensor, levels: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The distance to the nearest level, and its position. Both have shape (..., 1)."""
    return (column[..., None] - column.new_tensor(levels)).abs().min(-1, keepdim=True)


@guard
def _listed_levels(column: Tensor, levels: list[float]) -> None:
    gap, position = _nearest(column := values_of(column), levels)
    # Points in float32 hold a level such as 0.1 only to that precision.
    if (unknown := gap > 2.0**-23 * column.new_tensor(levels)[position].abs()).any():
        raise ValueError(
            f"A point has {column[unknown[..., 0]][0]:g} in a column whose categories are "
            f"{levels}. List it in the kernel's categories; on a Box, give that column levels."
        )


@dataclass(frozen=True)
class Terms:
    """Each term is a product of entries of a basis: 1, the coded numbers, the contrasts."""

    model: str  # one of MODELS, or a formula
    bounds: tuple[list[float], list[float]] | None
    categories: dict[int, list[float]]  # by position among the columns used
    names: list[str] | None = None  # of the columns used
    effects: list[list[int]] | None = None  # of a formula: the columns that each one multiplies
    dropped: frozenset[int] = frozenset()  # terms; for a bound, only whole effects

    def __call__(self, x: Tensor) -> Tensor:
        basis, (first, *others) = self.basis(x), self.table(x.shape[-1]).to(x.device)
        terms = basis[..., first]
        for entries in others:
            terms = terms * basis[..., entries]
        return terms

    def basis(self, x: Tensor) -> Tensor:
        numeric = self.numeric(x.shape[-1])
        contrasts = [self._contrasts(x[..., c], levels) for c, levels in self.categories.items()]
        coded = self.coded(x)[..., numeric]
        return torch.cat([x.new_ones(*x.shape[:-1], 1), coded, *contrasts], -1)

    def owners(self, columns: int) -> list[int]:
        """The column behind each entry of the basis, and −1 for the constant."""
        contrasts = [c for c, levels in self.categories.items() for _ in levels[1:]]
        return [-1, *self.numeric(columns), *contrasts]

    def products(self, columns: int) -> list[tuple[int, ...]]:
        """The entries of the basis that each term multiplies."""
        return [each for i, each in enumerate(self._products(columns)) if i not in self.dropped]

    def _products(self, columns: int) -> list[tuple[int, ...]]:
        owners, count = self.owners(columns), len(self.numeric(columns))
        entries = range(1, len(owners))
        if self.effects is not None:
            own = [[[e for e in entries if owners[e] == c] for c in cs] for cs in self.effects]
            return [product for effect in own for product in itertools.product(*effect)]
        mains: list[tuple[int, ...]] = [(entry,) for entry in entries]
        if self.model == "linear":
            return [(), *mains]
        squared = count if self.model == "quadratic" else 0
        pairs = [(a, b) for a in entries for b in entries if a <= b]
        kept = [(a, b) for a, b in pairs if owners[a] != owners[b] or b <= squared]
        if self.model == "scheffe":
            return [product for product in [*mains, *kept] if product[0] <= count]
        return [(), *mains, *kept]

    def table(self, columns: int) -> Tensor:
        """`products` as a tensor (degree, terms), filled out with the constant."""
        products = self.products(columns)
        degree = max(1, *map(len, products))
        return torch.tensor([[*each, *[0] * (degree - len(each))] for each in products]).T

    def powers(self, columns: int) -> Tensor:
        """How often each term holds each column, shape (terms, columns)."""
        owners = torch.tensor(self.owners(columns))[self.table(columns)]
        return (owners[..., None] == torch.arange(columns)).sum(0)

    def numeric(self, columns: int) -> list[int]:
        if self.bounds is not None and len(self.bounds[0]) != columns:
            raise ValueError(
                f"kernel has bounds for {len(self.bounds[0])} columns but it gets {columns}. "
                "Give lower and upper one entry a column, or choose columns with active_dims."
            )
        if self.names is not None and len(self.names) != columns:
            raise ValueError(
                f"kernel has names for {len(self.names)} columns but it gets {columns}. "
                "Give each column a name, or choose columns with active_dims."
            )
        if max([0, *self.categories]) >= columns:
            raise ValueError(
                f"kernel has categories for column {max(self.categories)} but the points have "
                f"{columns} columns. Count columns from 0."
            )
        numeric = [column for column in range(columns) if column not in self.categories]
        if self.model == "scheffe" and len(numeric) < 2:
            raise ValueError(
                f"model is 'scheffe', but the points have {len(numeric)} numeric columns. "
                "A mixture needs at least two."
            )
        return numeric

    @property
    def has_constant(self) -> bool:
        return self.model != "scheffe" if self.effects is None else [] in self.effects

    def coding(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's origin and unit."""
        if self.bounds is None:
            return like.new_zeros(like.shape[-1:]), like.new_ones(like.shape[-1:])
        lower, upper = like.new_tensor(self.bounds)
        # Centred shares could sum to 0, and Scheffé's terms would then lose the constant.
        origin = lower + (upper - lower) / 2 if self.has_constant else lower
        return origin, torch.where(upper > lower, upper - origin, 1.0)

    def coded(self, x: Tensor) -> Tensor:
        origin, unit = self.coding(x)
        return (x - origin) / unit

    @staticmethod
    def _contrasts(column: Tensor, levels: Sequence[float]) -> Tensor:
        """Helmert's, with mean square 1. Their inner products favour no level."""
        _, position = _nearest(_listed_levels(column.detach(), list(levels)), levels)
        step = torch.arange(1, len(levels), dtype=column.dtype, device=column.device)
        signs = step * (position == step) - (position < step).to(step)
        return signs * (len(levels) / (step * (step + 1))).sqrt()

    def reach(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> tuple[Tensor, Tensor]:
        """The largest size of each coded column in a box, and how far rounding can move it."""
        farthest = torch.maximum(self.coded(lower).abs(), self.coded(upper).abs())
        shift = rounding / self.coding(lower)[1] + 8 * ROUNDOFF * farthest
        return farthest + shift, shift

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope:
        """A cell's error along a column is its side squared, over 8, times the terms' curvature."""
        powers, unit = self.powers(len(lower)).to(lower), self.coding(lower)[1]
        used = torch.ones_like(lower, dtype=torch.bool)
        categorical = used.clone()
        categorical[self.numeric(len(lower))] = False
        reach, shift = self.reach(lower, upper, rounding)
        # Every level's contrasts have the same norm as that many ones.
        reach, shift = reach.clamp_min(1e-30).where(~categorical, 1.0), shift * ~categorical
        sizes = (reach**powers).prod(1, keepdim=True)
        margin = 1 + (len(powers) + 8 * int(powers.sum(1).max())) * ROUNDOFF
        most = sizes.square().sum().item() * margin
        drift = (sizes * powers / reach * shift).sum(1).norm().item() * margin
        bend = (sizes * powers * (powers - 1) / reach**2).norm(dim=0) / 8 * margin

        def error(sides: Tensor) -> Tensor:
            return unbounded_along(categorical, sides).addcmul(bend, (sides / unit).square())

        least = float(self.has_constant)
        return Envelope(least, most, used, error, drift + 8 * ROUNDOFF * math.sqrt(most))

    def description(self, dims: Tensor | None) -> dict[str, Any]:
        described: dict[str, Any] = {"type": "ResponseSurface", "model": self.model}
        if self.effects is not None and self.names is not None:
            described["names"] = list(self.names)
        if self.bounds is not None:
            described["lower"], described["upper"] = map(list, self.bounds)
        if self.categories:
            described["categories"] = {
                c if dims is None else int(dims[c]): list(v) for c, v in self.categories.items()
            }
        return described
