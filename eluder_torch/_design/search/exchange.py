"""Improve a design on a pool by swapping points, and by restarting."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..._util.clock import Clock
from ..pool import Pool, State
from .greedy import run_greedy

_STEP_OVERHEAD = 2e7  # what one step's Python costs, in operations
_NEIGHBOURS = 24  # best swaps kept for each design point when the pool is large
_MOST_RESTARTS = 200


class Trial(NamedTuple):
    picks: list[int]
    gain: float


class Exchange:
    """Fedorov's exchange. Effort is counted in operations, so results do not depend on speed."""

    def __init__(self, pool: Pool, size: int, limits: Limits, clock: Clock, effort: float) -> None:
        self._pool, self._size, self._limits, self._clock = pool, size, limits, clock
        self._effort = effort

    def _better(self, trial: Trial, other: Trial) -> bool:
        """Without a budget, a design that the spacing cut short loses to any fuller one."""
        if not self._limits.budgeted and len(trial.picks) != len(other.picks):
            return len(trial.picks) > len(other.picks)
        return trial.gain > other.gain + 1e-11 * abs(other.gain)

    def best_of(self, first: Trial, second: Trial) -> Trial:
        return second if self._better(second, first) else first

    def improve(self, trial: Trial) -> Trial:
        """Swap until no swap helps, filling any room that the swaps make."""
        while True:
            trial = self._descend(self._pool, self._limits, trial)
            if len(trial.picks) == self._size or self._spent():
                return trial
            fuller = self._fill(trial.picks, per_cost=False)
            if len(fuller.picks) == len(trial.picks):
                return trial
            trial = fuller

    def restart(
        self, best: Trial, restarts: int | None, bound: float, generator: torch.Generator
    ) -> Trial:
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
                trial = self.improve(self._fill(start, per_cost=number % 4 < 2))
                best = self.best_of(best, trial)
                advance(1)
        return best

    def _spent(self) -> bool:
        return self._effort <= 0 or self._clock.expired()

    def _fill(self, start: list[int], per_cost: bool) -> Trial:
        pool, limits = self._pool, self._limits
        self._effort -= 4 * pool.work(self._size, len(pool))
        self._effort -= (self._size - len(start)) * _STEP_OVERHEAD / 3
        per_cost &= limits.budgeted
        run = run_greedy(pool, self._size, limits, Clock(), start=start, per_cost=per_cost)
        return Trial(run.picks, run.gain)

    def _random_start(self, base: list[int], generator: torch.Generator) -> list[int]:
        """Most of `base`, and a few random candidates that the limits allow beside it."""
        pool, limits = self._pool, self._limits
        third = math.ceil(self._size / 3)
        changed = int(torch.randint(1, third + 2, (), generator=generator))
        order = torch.randperm(len(base), generator=generator).tolist()
        picks = [base[i] for i in order[changed:]]
        for pick in torch.randint(
            len(pool), (1 if base else changed,), generator=generator
        ).tolist():
            index = pool.index([*picks, pick])
            close = limits.too_close(pool.points[index[:-1]], pool.points[index[-1:]]).any()
            repeated = pick in picks and not limits.repeats
            affordable = limits.cost(index) <= limits.allowance
            if affordable and not (close or repeated) and len(picks) < self._size:
                picks.append(pick)
        return picks

    def _descend(self, pool: Pool, limits: Limits, trial: Trial) -> Trial:
        best, picks = None, trial.picks
        while picks and not self._spent():
            index, state = pool.index(picks), pool.state(len(picks))
            current = Trial(picks, state.add(index).sum().item())
            self._effort -= 3 * pool.work(len(picks), len(pool)) + _STEP_OVERHEAD
            if best is not None and not self._better(current, best):
                break  # the last swap looked good only through rounding
            best, ratios = current, _swap_ratios(state, index, limits)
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
                best = max(best, Trial(picks, gain.item()), key=lambda t: t.gain)
        return trial if best is None else best

    def _descend_nearby(
        self, pool: Pool, limits: Limits, trial: Trial, ratios: Tensor
    ) -> list[int]:
        """Make many swaps on a shortlist for the price of one pass over a large pool."""
        index = pool.index(trial.picks)
        members = torch.cat([index, ratios.topk(_NEIGHBOURS).indices.flatten()]).unique()
        local = Trial(torch.searchsorted(members, index).tolist(), trial.gain)
        found = self._descend(pool.subset(members), limits.subset(members), local)
        picks: list[int] = members[found.picks].tolist()
        return picks


def _swap_ratios(state: State, picks: Tensor, limits: Limits) -> Tensor:
    """exp(change in gain) for swapping each pick for each candidate; 0 where not allowed."""
    pool, terms = state.pool, []
    for factor in state.factors:
        remaining, cross = factor.leave_one_out(picks, pool.noise[picks])
        entering = 1 + factor.pool_variance / pool.noise
        terms.append(cross.square_().div_(pool.noise).addr_(remaining.clamp_min(0), entering))
    ratios = terms[0] if len(terms) == 1 else terms[0] / terms[1].clamp_min(1e-300)
    if not limits.repeats:
        ratios[:, picks] = 0
    if limits.spacing:
        close = limits.too_close(pool.points[picks], pool.points).int()
        ratios.masked_fill_(close.sum(0) > close, 0)
    if limits.budgeted and limits.costs is not None:
        room = limits.allowance - limits.cost(picks) + limits.costs[picks, None]
        ratios.masked_fill_(limits.costs > room, 0)
    return ratios
