"""Improve a design on a pool by swapping points, and by restarting."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..._domain.tracker import Tracker
from ..._numerics.distance import squared_distance
from ..._util.clock import Clock
from ..._util.memory import chunks
from ..criteria.base import Pool
from .chooser import GreedyRun
from .greedy import run_greedy

_STEP_OVERHEAD = 2e7  # what one step's Python costs, in operations
_NEIGHBOURS = 24  # best swaps kept for each design point when the pool is large
_MOST_RESTARTS = 200
_MOST_PASSES = 12  # over a design whose swaps are scored one at a time


class Draft(NamedTuple):
    picks: list[int]
    gain: float

    @classmethod
    def of(cls, pool: Pool, run: GreedyRun) -> "Draft":
        if pool.criterion.incremental:
            return cls(run.picks, run.gain)
        chosen = pool.subset(pool.index(run.picks))
        return cls(run.picks, pool.criterion.value(chosen.rows, chosen.noise).item())


def _exceeds(value: float, other: float) -> bool:
    return value > other and not math.isclose(value, other, rel_tol=1e-11)


class Exchange:
    """Fedorov's exchange. Effort is counted in operations, so results do not depend on speed."""

    def __init__(self, pool: Pool, size: int, limits: Limits, clock: Clock, effort: float) -> None:
        self._pool, self._size, self._limits, self._clock = pool, size, limits, clock
        self._effort = self._allowed_effort = effort
        self._tracker = Tracker(limits, pool.points)

    def _better(self, draft: Draft, other: Draft) -> bool:
        """Without a budget, a design that the spacing cut short loses to any fuller one."""
        if not self._limits.budgeted and len(draft.picks) != len(other.picks):
            return len(draft.picks) > len(other.picks)
        return _exceeds(draft.gain, other.gain)

    def best_of(self, first: Draft, second: Draft) -> Draft:
        return second if self._better(second, first) else first

    def improve(self, draft: Draft) -> Draft:
        """Swap until no swap helps, filling any room that the swaps make."""
        while True:
            if self._pool.criterion.incremental:
                draft = self._descend(self._pool, self._limits, draft)
            else:
                draft = self._descend_in_turn(draft)
            if len(draft.picks) == self._size or self._spent():
                return draft
            fuller = self._fill(draft.picks, per_cost=False)
            if len(fuller.picks) == len(draft.picks):
                return draft
            draft = fuller

    def restart(
        self, best: Draft, restarts: int | None, bound: float, generator: torch.Generator
    ) -> Draft:
        """Try fresh starts and partial rebuilds of the best design, in turn."""
        if restarts is not None:
            self._effort = math.inf
        count = _MOST_RESTARTS if restarts is None else restarts
        with self._clock.bar("restarts", restarts) as advance:
            for number in range(count):
                proved = len(best.picks) == self._size and best.gain >= bound * (1 - 1e-9)
                if proved or self._spent():
                    break
                start = self._random_start(best.picks if number % 2 else [], generator)
                draft = self.improve(self._fill(start, per_cost=number % 4 < 2))
                best = self.best_of(best, draft)
                advance(1)
        return best

    def _spent(self) -> bool:
        return self._effort <= 0 or self._clock.expired()

    def _fill(self, start: list[int], per_cost: bool) -> Draft:
        pool, limits = self._pool, self._limits
        self._effort -= 4 * pool.work(self._size, len(pool))
        self._effort -= (self._size - len(start)) * _STEP_OVERHEAD / 3
        per_cost &= limits.budgeted
        run = run_greedy(pool, self._size, limits, Clock(), start=start, per_cost=per_cost)
        return Draft.of(pool, run)

    def _random_start(self, base: list[int], generator: torch.Generator) -> list[int]:
        """Most of `base`, and a few random candidates that the limits allow beside it."""
        pool = self._pool
        third = math.ceil(self._size / 3)
        changed = int(torch.randint(1, third + 2, (), generator=generator))
        order = torch.randperm(len(base), generator=generator).tolist()
        picks = [base[i] for i in order[changed:]]
        for pick in torch.randint(
            len(pool), (1 if base else changed,), generator=generator
        ).tolist():
            if len(picks) < self._size and not self._tracker.fault(pool.index([*picks, pick])):
                picks.append(pick)
        return picks

    def _descend(self, pool: Pool, limits: Limits, draft: Draft) -> Draft:
        best, picks = None, draft.picks
        while picks and not self._spent():
            index, state = pool.index(picks), pool.state(len(picks))
            current = Draft(picks, state.add(index).sum().item())
            self._effort -= 3 * pool.work(len(picks), len(pool)) + _STEP_OVERHEAD
            if best is not None and not self._better(current, best):
                break  # the last swap looked good only through rounding
            closed = Tracker(limits, pool.points).closed_to_swaps(index)
            best, ratios = current, state.swap_ratios(index).masked_fill_(closed, 0)
            if not ratios.max() > 1 + 1e-10 * min(1.0, current.gain):
                break
            if len(pool) > 4 * (_NEIGHBOURS + 1) * len(picks) + 4096:
                picks = self._descend_nearby(pool, limits, current, ratios)
            else:
                leaving, entering = divmod(int(ratios.argmax()), len(pool))
                picks = [*picks[:leaving], entering, *picks[leaving + 1 :]]
        else:
            if best is not None:  # out of effort: the last swaps have not been scored yet
                chosen = pool.subset(pool.index(picks))
                gain = chosen.state(len(picks)).add(slice(None)).sum()
                best = max(best, Draft(picks, gain.item()), key=lambda t: t.gain)
        return draft if best is None else best

    def _descend_nearby(
        self, pool: Pool, limits: Limits, draft: Draft, ratios: Tensor
    ) -> list[int]:
        """Make many swaps on a shortlist for the price of one pass over a large pool."""
        index = pool.index(draft.picks)
        members = torch.cat([index, ratios.topk(_NEIGHBOURS).indices.flatten()]).unique()
        local = Draft(torch.searchsorted(members, index).tolist(), draft.gain)
        found = self._descend(pool.subset(members), limits.subset(members), local)
        picks: list[int] = members[found.picks].tolist()
        return picks

    def _descend_in_turn(self, draft: Draft) -> Draft:
        """Where each swap costs a call, move one point at a time to its best place."""
        pool, (picks, value), size = self._pool, draft, len(draft.picks)
        settled = 0
        for turn in range(_MOST_PASSES * size):
            if settled == size or self._clock.expired():
                break
            index, place = pool.index(picks), turn % size
            closed = self._tracker.closed_to_swaps(index).expand(size, -1)[place]
            rivals = self._affordable_rivals((~closed).nonzero()[:, 0], picks[place], turn)
            self._effort -= pool.work(size, len(rivals)) + _STEP_OVERHEAD
            settled += 1
            if len(rivals) == 0:
                continue
            top, leaders = self._leaders(index, place, rivals)
            if _exceeds(top, value):
                settled = 1
            elif top == value and not self._limits.budgeted:  # a level move could waste a budget
                leaders = torch.cat([index[place, None], leaders])
            else:
                continue
            entering = self._roomiest(index, place, leaders)
            picks, value = [*picks[:place], entering, *picks[place + 1 :]], top
        return Draft(picks, value)

    def _leaders(self, index: Tensor, place: int, rivals: Tensor) -> tuple[float, Tensor]:
        """The best value with one of the rivals at this place, and all the rivals that give it."""
        pool, values = self._pool, []
        for part in chunks(len(rivals), 2 * len(index) * pool.rows.shape[1]):
            designs = index.repeat(len(rivals[part]), 1)
            designs[:, place] = rivals[part]
            values.append(pool.criterion.value(pool.rows[designs], pool.noise[:1]))
        top = (scores := torch.cat(values)).max()
        return top.item(), rivals[scores == top]

    def _roomiest(self, index: Tensor, place: int, leaders: Tensor) -> int:
        """The first that is farthest from the other points.

        A worst case, such as the least distance, is level in most points. Only when those make
        room can the ones that decide it move.
        """
        points = self._pool.points
        others = points[torch.cat([index[:place], index[place + 1 :]])].double()
        if len(leaders) == 1 or len(others) == 0:
            return int(leaders[0])
        gaps = squared_distance(points[leaders].double(), others, others.new_ones(1, 1))
        return int(leaders[gaps.amin(1).argmax()])

    def _affordable_rivals(self, allowed: Tensor, leaving: int, turn: int) -> Tensor:
        """The nearest to the point that leaves, and a share of the others that shifts each turn."""
        pool = self._pool
        most = max(_NEIGHBOURS, self._allowed_effort / (4 * pool.work(self._size, self._size)))
        if len(allowed) <= most + _NEIGHBOURS:
            return allowed
        gaps = (pool.points[allowed] - pool.points[leaving]).square_().sum(1)
        stride = math.ceil(len(allowed) / most)
        spread = allowed[(turn + turn // self._size) % stride :: stride]
        return torch.cat([allowed[gaps.topk(_NEIGHBOURS, largest=False).indices], spread])
