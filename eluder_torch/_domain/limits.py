"""What a design on a pool must respect besides its size: repeats, spacing, a budget and quotas."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._numerics.distance import squared_distance
from .._util.memory import chunks, joined, largest

# Spacings and budgets are met to this relative tolerance, so that 0.1 + 0.2 fits in 0.3.
TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Limits:
    repeats: bool = False
    spacing: float = 0.0
    costs: Tensor | None = None
    budget: float = math.inf
    labels: Tensor | None = None  # of each candidate: its place in `caps`
    caps: Tensor = field(default_factory=lambda: torch.zeros(0))  # the most picks with each label

    @property
    def budgeted(self) -> bool:
        return self.budget < math.inf

    @property
    def allowance(self) -> float:
        return self.budget * (1 + TOLERANCE)

    def subset(self, indices: Tensor | slice) -> "Limits":
        own = {"costs": self.costs, "labels": self.labels}
        kept: dict[str, Any] = {name: t[indices] for name, t in own.items() if t is not None}
        return replace(self, **kept) if kept else self

    def quota_shares(self, weights: Tensor) -> Tensor:
        """For each candidate, the share of its label's quota that these weights use."""
        assert self.labels is not None
        used = weights.new_zeros(len(self.caps)).index_add_(0, self.labels, weights)
        return (used / self.caps.clamp_min(1))[self.labels]

    def cost(self, picks: Tensor) -> float:
        return 0.0 if self.costs is None else math.fsum(self.costs[picks].tolist())

    def too_close(self, chosen: Tensor, points: Tensor) -> Tensor:
        """Which pairs, shape (chosen, points), break the spacing."""
        distance = squared_distance(chosen, points, 1 / points.new_full((1, 1), self.spacing))
        return distance < 1 - TOLERANCE

    def crowded(self, chosen: Tensor, points: Tensor) -> Tensor:
        """Which of `points`, of any dtype, break the spacing with one of `chosen`."""
        each = len(chosen) + points.shape[1]
        parts = chunks(len(points), each, device=points.device)
        chosen = chosen.double()
        return joined(
            (self.too_close(chosen, points[p].double()).any(0) for p in parts), len(points)
        )

    def best_values(self, values: Tensor, count: int) -> Tensor:
        """The `count` largest of non-negative `values`, in falling order; zeros if too few."""
        top = largest(values, count).sort(descending=True).values
        return torch.nn.functional.pad(top, (0, count - len(top)))

    def best_totals(self, values: Tensor, size: int) -> Tensor:
        """For t = 1..size, bound the sum of non-negative `values` over any allowed t picks."""
        if self.labels is not None:
            return self.best_values(self.within_quotas(values, size), size).cumsum(0)
        if self.repeats:
            sizes = torch.arange(1, size + 1, device=values.device, dtype=values.dtype)
            return self.best_values(values, 1) * sizes
        return self.best_values(values, size).cumsum(0)

    def within_quotas(self, values: Tensor, size: int) -> Tensor:
        """The largest values of each label, as many as its quota."""
        assert self.labels is not None
        if self.repeats:
            best = values.new_zeros(len(self.caps)).scatter_reduce_(0, self.labels, values, "amax")
            best, order = best.masked_fill_(self.caps == 0, 0).topk(min(size, len(best)))
            times = self.caps[order].clamp_max(size).cumsum(0).clamp_max(size)
            return best.repeat_interleave(times.diff(prepend=times.new_zeros(1)))
        falling = values.argsort(descending=True)
        labels, order = self.labels[falling].sort(stable=True)
        places = torch.arange(len(labels), device=labels.device) - torch.searchsorted(
            labels, labels
        )
        return values[falling[order[places < self.caps[labels]]]]

    def best_affordable_total(self, values: Tensor, size: int) -> float:
        """The same at t = size under the budget. Any price on cost gives a bound; take the best."""
        from scipy.optimize import minimize_scalar

        assert self.costs is not None
        costs, paid = self.costs, self.costs > 0

        def total(price: float) -> float:
            surplus = self.best_totals((values - price * costs).clamp_min_(0), size)
            return price * self.allowance + surplus[-1].item()

        highest = self.best_values((values / costs).masked_fill_(~paid, 0.0), 1).item()
        if not 0 < highest < math.inf:
            return total(0.0)
        found = minimize_scalar(total, bounds=(0, highest), options={"xatol": 1e-6 * highest})
        return min(total(0.0), float(found.fun)) * (1 + TOLERANCE)


REPEATS = Limits(repeats=True)
