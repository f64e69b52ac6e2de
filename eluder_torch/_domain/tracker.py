"""The one place where limits are applied: to the next pick, to a swap and to a whole design."""

import functools

import torch
from torch import Tensor

from .._posterior.factor import Index
from .limits import Limits


class Tracker:
    """`closed` marks the candidates that cannot join the picks so far."""

    def __init__(self, limits: Limits, points: Tensor, closed: Tensor | None = None) -> None:
        self.limits, self.points = limits, points
        self.closed = points.new_zeros(len(points), dtype=torch.bool) if closed is None else closed
        self._spent: Tensor | float = 0.0
        self._left = limits.caps  # of each quota

    def bar(self, given: Tensor, forbidden: Tensor | None = None) -> dict[str, int]:
        """Close what no design may hold, and return how many are closed for each reason."""
        limits, reasons = self.limits, {}
        if forbidden is not None:
            reasons["forbidden"] = torch.zeros_like(self.closed).index_fill_(0, forbidden, True)
        if limits.spacing:
            near = limits.crowded(given, self.points)
            reasons[f"within `min_spacing={limits.spacing:g}` of a given point"] = near
        if limits.budgeted and limits.costs is not None:
            reasons[f"dearer than budget={limits.budget:g}"] = limits.costs > limits.allowance
        if limits.labels is not None:
            reasons["with a quota of 0"] = limits.caps[limits.labels] == 0
        self.closed = functools.reduce(torch.logical_or, reasons.values(), self.closed)
        return {why: int(mask.count_nonzero()) for why, mask in reasons.items()}

    def take(self, own: Index, points: Tensor | None = None, costs: Tensor | None = None) -> None:
        """Note picks. If some lie elsewhere, pass the `points` and the `costs` of them all."""
        limits = self.limits
        if isinstance(own, slice) and not limits.repeats:
            self.closed[own] = True
        elif isinstance(own, Tensor) and not limits.repeats:
            self.closed.index_fill_(0, own, True)  # assigning would wait for the device
        if limits.spacing:
            taken = self.points[own] if points is None else points
            self.closed |= limits.crowded(taken, self.points)
        if limits.budgeted and limits.costs is not None:
            self._spent = self._spent + (limits.costs[own] if costs is None else costs).sum()
            self.closed |= limits.costs > limits.allowance - self._spent
        if limits.labels is not None:
            self._left = self._after(self._left, limits.labels[own])
            self.closed |= self._left[limits.labels] <= 0

    @staticmethod
    def _after(left: Tensor, labels: Tensor) -> Tensor:
        return left.index_add(0, labels, torch.ones_like(labels), alpha=-1)

    def on(self, limits: Limits, points: Tensor, closed: Tensor | None = None) -> "Tracker":
        """The same picks, for other candidates."""
        other = Tracker(limits, points, closed)
        other._spent, other._left = self._spent, self._left
        return other

    def closed_to_swaps(self, picks: Tensor) -> Tensor:
        """Which candidates cannot replace each pick of a design; it broadcasts to (picks, N)."""
        limits, closed = self.limits, self.closed[None]
        if not limits.repeats:
            closed = closed.index_fill(1, picks, True)
        if limits.spacing:
            near = limits.too_close(self.points[picks], self.points).int()
            closed = closed | (near.sum(0) > near)
        if limits.budgeted and limits.costs is not None:
            room = limits.allowance - limits.cost(picks) + limits.costs[picks, None]
            closed = closed | (limits.costs > room)
        if limits.labels is not None:
            full = self._after(limits.caps, limits.labels[picks])[limits.labels] <= 0
            closed = closed | (full & (limits.labels != limits.labels[picks, None]))
        return closed

    def faults(self, picks: Tensor, times: Tensor | None = None) -> dict[str, Tensor]:
        """Which designs (..., t) break each limit. `times` counts the repeats of each pick."""
        limits, found = self.limits, {}
        if not limits.repeats and times is None:
            found["repeats a candidate"] = (picks.sort().values.diff() == 0).any(-1)
        if limits.spacing:
            members, places = picks.unique(return_inverse=True)
            near = limits.too_close(self.points[members], self.points[members])
            pairs = near[places[..., :, None], places[..., None, :]]
            found["breaks `min_spacing`"] = pairs.triu(1).flatten(-2).any(-1)
        if limits.budgeted and limits.costs is not None:
            spent = (limits.costs[picks] * (1 if times is None else times)).sum(-1)
            found["costs more than the budget"] = spent > limits.allowance
        if limits.labels is not None:
            labels = limits.labels[picks]
            alike = labels[..., :, None] == labels[..., None, :]
            used = (alike if times is None else alike * times[..., None, :]).sum(-1)
            found["exceeds a quota"] = (used > limits.caps[labels]).any(-1)
        return found

    def fault(self, picks: Tensor) -> str | None:
        """What is wrong with one design, if anything."""
        return next((why for why, found in self.faults(picks).items() if found), None)


def well_spaced(limits: Limits, points: Tensor, given: Tensor) -> bool:
    """For points of a box, where spacing is the only limit. `given` may break it themselves."""
    return not (
        limits.spacing and limits.too_close(points, torch.cat([points, given])).triu(1).any()
    )
