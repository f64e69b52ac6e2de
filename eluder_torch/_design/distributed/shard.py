"""The candidates of one process, scored without the whole pool's factor if that does not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..._domain.tracker import Tracker
from ..bounds.certificate import prior_certificate
from ..criteria.base import Observed, State
from ..problem import Problem
from ..search.chooser import WIDEST_TIE, Rival, scores_of, shortlist
from .footprint import Plan

_SAMPLE = 2**14  # scores from which a quantile is estimated
_NEAR_TIES = 64


class Shard:
    """`growth` bounds exp(increment) − 1 for each candidate, and is −1 where none can be added.

    In blocks, the factor is rebuilt for `plan.block` candidates at a time. Growth only falls, so
    where it is too low to matter it is left stale. Without one, the factor is kept.
    """

    def __init__(self, problem: Problem, per_cost: bool, plan: Plan) -> None:
        self.problem = problem  # with the picks so far among its criterion's given points
        self._per_cost, self._block = per_cost, plan.block
        self.tracker = Tracker(problem.limits, problem.points, problem.barred.clone())
        self.growth = torch.full_like(self.tracker.closed, -1.0, dtype=torch.float64)
        self.rounding = 0.0
        self._prior = torch.empty_like(self.growth) if plan.keeps_prior else None
        self._pinned: tuple[Tensor, State] | None = None
        if plan.block is None and not problem.barred.all():
            allowed = problem.allowed()
            self._pinned = allowed, problem.part(allowed).pool.state(problem.size)
        self._live = ~problem.barred
        self.growth.masked_fill_(self._live, math.inf)

    def prior_slopes(self) -> Tensor:
        """What each candidate would add on its own. This must come before any `refresh`."""
        slopes = torch.zeros_like(self.growth)
        for index in self._blocks(self._live):
            pool = self.problem.part(index).pool if self._pinned is None else self._pinned[1].pool
            slopes[index] = prior_certificate(pool, self.problem.limits).slopes
            if self._prior is not None:
                self._prior[index] = pool.prior
        return slopes

    def observe(self, picks: Problem, own: Tensor) -> None:
        """Condition on picks, of which the rows `own` came from this shard."""
        criterion, seen = self.problem.criterion, Observed(picks.points, picks.noise)
        if self._pinned is not None:
            self._pinned[1].observe(criterion.embed(seen.points), seen.noise)
        criterion = replace(criterion, given=criterion.given.joined(seen))
        self.problem = replace(self.problem, criterion=criterion)
        self.tracker.take(own, seen.points, picks.limits.costs)
        if not self.problem.limits.repeats:
            self._live[own], self.growth[own] = False, -1.0

    def refresh(self, count: int) -> None:
        """Make the growth exact for the `count` best open candidates, and any that score more."""
        stale = self._live.clone()
        if self._block is None or not self.problem.criterion.submodular:
            self._recompute(stale)
            return
        stride = max(1, len(stale) // _SAMPLE)
        sample = self._scores()[::stride].sort(descending=True).values
        for doubling in range(64):
            rank = math.ceil(1.5 * count / stride) << doubling
            level = sample[rank].item() if rank < len(sample) else -math.inf
            due = stale & (self._scores(closed_too=True) >= level)
            self._recompute(due)
            stale &= ~due
            if not stale.any() or (self._scores() >= max(level, 0.0)).count_nonzero() > count:
                break

    def leaders(self, length: int) -> tuple[Tensor, Rival]:
        """At most `length` open candidates that hold the winner, and the best of the others."""
        scores, rival = self._scores(), Rival()
        listed = ~self.tracker.closed
        if listed.count_nonzero() > length:
            listed, rival = shortlist(scores, length - _NEAR_TIES)
            # Copies of one row can differ by rounding, and the first of them should win.
            near = scores >= scores.max() * (1 - WIDEST_TIE)
            listed[near.nonzero()[:_NEAR_TIES, 0]] = True
        return listed.nonzero()[:, 0], rival

    def _scores(self, closed_too: bool = False) -> Tensor:
        scores = scores_of(self.growth, self.problem.limits, self._per_cost)
        return scores if closed_too else scores.masked_fill(self.tracker.closed, -1.0)

    def _blocks(self, mask: Tensor) -> Iterator[Tensor]:
        if not mask.any():
            return
        indices = mask.nonzero()[:, 0]
        yield from indices.split(self._block or len(indices))

    def _recompute(self, due: Tensor) -> None:
        if self._pinned is not None:
            allowed, state = self._pinned
            self.growth[allowed] = state.growth()
            self.growth.masked_fill_(~self._live, -1.0)
            self.rounding = max(self.rounding, state.rounding())
            return
        for index in self._blocks(due):
            part = self.problem.part(index)
            prior = None if self._prior is None else self._prior[index]
            state = part.criterion.pool(part.points, part.noise, prior).state()
            self.growth[index] = state.growth()
            self.rounding = max(self.rounding, state.rounding())
            del part, state  # before the next block's is built
