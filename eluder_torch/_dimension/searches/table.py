"""The eluder dimension of a finite class, with the search over ε′ ≥ ε.

Write t for ε′². A pair of functions makes x independent of a set for t in the interval from the
pair's disagreement on the set up to its squared gap at x. Fewer predecessors only help, so for one
t a set can be ordered into a sequence exactly if it can be peeled, last point first, in any way.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._design.search.enumeration import subsets
from ..._util.memory import chunks, require_memory
from .findings import Search

_TIE = 1e-12  # squared distances this close count as equal, as 0.1 + 0.2 and 0.3 should
_MOST_EXACT_POINTS = 40
_MOST_WORK = {"quick": 1.5e8, "default": 1.5e10, "thorough": 1.5e11}  # sets × pairs; 2.5e8 a second
_LEVELS_TRIED = 16


class Found(NamedTuple):
    """`pairs[i]` are the two functions that make `picks[i]` independent at ε′² = `level`."""

    picks: list[int]
    pairs: list[list[int]]
    level: float


class FiniteSearch:
    """`gaps[p, x]` is pair p's squared distance at point x, for the useful pairs and points."""

    def __init__(self, values: Tensor, search: Search) -> None:
        epsilon, self._clock, self._most_work = (
            search.epsilon,
            search.clock,
            _MOST_WORK[search.effort],
        )
        self._floor = epsilon * epsilon
        count, points = values.shape[:2]
        what = f"Comparing every pair of {count:,} functions at {points:,} points"
        require_memory(2 * count**2 * points, values.device, what, "Use fewer functions.")
        gaps = torch.cat([(values[i + 1 :] - values[i]).square().sum(-1) for i in range(count)])
        if not gaps.sum().isfinite() or not 1e-290 < self._floor < math.inf:
            raise ValueError(f"values or epsilon={epsilon:g} overflows when squared. Rescale both.")
        wide = gaps > self._floor * (1 + _TIE)
        useful, self.points = wide.any(1), wide.any(0).nonzero()[:, 0]
        self._pairs = torch.triu_indices(count, count, 1, device=values.device).T[useful]
        self._gaps, self._work = gaps[useful][:, self.points], 0.0
        ordered = self._gaps.sort(1).values
        self._widest = ordered[:, -1] if len(self.points) else ordered.new_zeros(0)
        # A pair can end k points only if its k − 1 smallest gaps sum to less than its largest.
        self._longest = 1 + (ordered[:, :-1].cumsum(1) < self._widest[:, None]).sum(1)

    def run(self) -> tuple[Found, int, bool]:
        """The longest sequence found, an upper bound, and whether that came by exhaustion."""
        best = Found([], [], self._floor)
        if len(self.points) == 0:
            return best, 0, True
        # Each step needs a pair of its own, and the k-th step one that can end k points.
        ends = self._longest.sort(descending=True).values[: len(self.points)].tolist()
        upper = min(len(ends), *(length + rank for rank, length in enumerate(ends)))
        ordered = self._widest.sort().values
        ranks = torch.linspace(0, len(ordered) - 1, _LEVELS_TRIED).long()
        for level in (self._floor, *(ordered[ranks] * (1 - 4 * _TIE)).unique().tolist()):
            if level >= self._floor and len(best.picks) < upper:
                best = max(best, self._greedy(level), key=lambda found: len(found.picks))
        while len(best.picks) < upper:
            try:
                longer = self._find(len(best.picks) + 1)
            except TimeoutError:
                return best, upper, False
            if longer is None:
                return best, len(best.picks), True
            best = longer
        return best, upper, False

    def _greedy(self, level: float) -> Found:
        """Take the independent point that rules out the fewest pairs."""
        gaps, energy = self._gaps, self._gaps.new_zeros(len(self._gaps))
        alive, picks, pairs = torch.arange(len(gaps), device=gaps.device), [], []
        while (wide := gaps > level * (1 + _TIE)).any() and not self._clock.expired():
            survives = (energy[:, None] + gaps <= level * (1 - _TIE / 4)) & wide.any(1, True)
            pick = int(survives.sum(0).masked_fill(~wide.any(0), -1).argmax())
            picks.append(pick)
            pairs.append(int(alive[wide[:, pick]][0]))
            kept = survives[:, pick]
            gaps, energy, alive = gaps[kept], (energy + gaps[:, pick])[kept], alive[kept]
        return self._named(picks, pairs, level)

    def _named(self, picks: list[int], pairs: list[int], level: float) -> Found:
        return Found(self.points[picks].tolist(), self._pairs[pairs].tolist(), level)

    def _find(self, size: int) -> Found | None:
        """A sequence of exactly this length, or None if there is none."""
        count, device = len(self.points), self.points.device
        last_steps = math.comb(count, size) * (int((self._longest >= size).sum()) + 200)
        if count > _MOST_EXACT_POINTS or last_steps > 4 * self._most_work:
            raise TimeoutError
        with self._clock.bar(f"sets of {size}", math.comb(count, size)) as advance:
            for chosen in subsets(count, size, device):
                for sets in (2**chosen).sum(1).split(512):
                    low = torch.full_like(sets, self._floor, dtype=torch.float64)
                    found = self._peel(sets, low, torch.full_like(low, math.inf), size)
                    if found is not None:
                        return self._named(*found)
                    advance(len(sets))
        return None

    def _peel(
        self, sets: Tensor, low: Tensor, high: Tensor, size: int
    ) -> tuple[list[int], list[int], float] | None:
        """Order one of the sets, given as bits, for some level in its range [low, high)."""
        if size == 0:
            # Off the middle, which in a table of round numbers can be a tie.
            roomiest = int((high / low).argmax())
            return [], [], torch.lerp(low[roomiest], high[roomiest], math.exp(-1)).item()
        usable = (self._longest >= size).nonzero()[:, 0]
        gaps, widest = self._gaps[usable], self._widest[usable]
        powers = (gaps / widest[:, None]) ** 16
        bits = 2 ** torch.arange(len(self.points), device=sets.device)
        for part in chunks(len(sets), len(usable) // 4):
            members = ((sets[part, None] & bits) > 0).double()
            self._work += len(members) * len(usable) + 1e5
            if self._work > self._most_work or self._clock.expired():
                raise TimeoutError
            # A high norm bounds each pair's widest gap in each set, at the price of a product.
            most = (members @ powers.T).add_(1e-290)
            most = most.sqrt_().sqrt_().sqrt_().sqrt_().mul_(widest * (1 + _TIE))
            possible = (members @ gaps.T < most.minimum(high[part, None]) + most) & (
                most > low[part, None]
            )
            rows, pairs = possible.nonzero().T
            self._work += 4 * len(rows) * len(bits)
            # Only a pair's widest point in the set can come last.
            inside = gaps[pairs] * members[rows]
            ends, last = inside.max(1)
            starts = inside.scatter_(1, last[:, None], 0.0).sum(1).maximum(low[part][rows])
            ends = ends.minimum(high[part][rows])
            kept, starts = _disjoint_cover(rows, starts, ends)
            if len(kept) == 0:
                continue
            last, pairs = last[kept], usable[pairs[kept]]
            parents, ends = sets[part][rows[kept]], ends[kept]
            smaller = _merged(parents - bits[last], starts, ends)
            if (found := self._peel(*smaller, size - 1)) is not None:
                return self._extended(found, parents[(starts <= found[2]) & (found[2] < ends)])
        return None

    def _extended(
        self, found: tuple[list[int], list[int], float], parents: Tensor
    ) -> tuple[list[int], list[int], float]:
        """Add to an ordered set the step with the most room that gives one of `parents`."""
        picks, pairs, level = found
        energy = self._gaps[:, picks].sum(1, keepdim=True)
        room = torch.minimum(level - energy, self._gaps - level)
        own = sum(1 << pick for pick in picks)
        added = (parents[parents & own == own] - own).unique().tolist()
        allowed = [bit.bit_length() - 1 for bit in added]
        pair, position = divmod(int(room[:, allowed].argmax()), len(allowed))
        return [*picks, allowed[position]], [*pairs, pair], level


def _running_ends(groups: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The order by group and start, and in that order the furthest end before each in its group."""
    order = starts.argsort()
    order = order[groups[order].argsort(stable=True)]
    values, ranks = ends[order].unique(return_inverse=True)
    offsets = groups[order].unique_consecutive(return_inverse=True)[1] * len(values)
    before = (offsets + ranks).cummax(0).values.roll(1) - offsets
    before[0] = -1
    return order, torch.where(before >= 0, values[before.clamp_min(0)], -math.inf)


def _disjoint_cover(groups: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Which intervals to keep, and their trimmed starts, to cover each group's levels once."""
    valid = (ends > starts * (1 + _TIE)).nonzero()[:, 0]
    if len(valid) == 0:
        return valid, starts[valid]
    order, reached = _running_ends(groups[valid], starts[valid], ends[valid])
    order = valid[order]
    trimmed = starts[order].maximum(reached)
    kept = ends[order] > trimmed
    return order[kept], trimmed[kept]


def _merged(sets: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Join the overlapping ranges of equal sets."""
    order, reached = _running_ends(sets, starts, ends)
    opens = starts[order] >= reached
    runs = opens.cumsum(0) - 1
    furthest = ends[order][opens].scatter_reduce(0, runs, ends[order], "amax")
    return sets[order][opens], starts[order][opens], furthest
