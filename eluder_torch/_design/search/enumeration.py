"""The best design on a small pool, by trying them all."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._domain.limits import Limits
from ..._domain.tracker import Tracker
from ..._numerics.distance import ROUNDOFF
from ..._util.clock import Clock
from ..._util.memory import allowed_entries, chunks
from ..criteria.base import Pool

_MOST_ENTRIES = 3e7  # matrix entries over all designs: about a second
_MOST_CANDIDATES = 1500


class Enumerated(NamedTuple):
    """`picks` is None if the limits allow no design. The true best is within `error` of `gain`."""

    picks: list[int] | None
    gain: float
    error: float


def subsets(count: int, size: int, device: torch.device) -> Iterator[Tensor]:
    """All subsets in lexicographic order, in chunks, unranked by the combinatorial system."""
    total = math.comb(count, size)
    tables = [
        torch.tensor([min(math.comb(top, k), total) for top in range(count)], device=device)
        for k in range(size, 0, -1)
    ]
    for part in chunks(total, size**2 + 1, device=device):
        ranks = total - 1 - torch.arange(part.start, part.stop, device=device)
        chosen = ranks.new_empty(len(ranks), size)
        for column, table in enumerate(tables):
            top = torch.searchsorted(table, ranks, right=True) - 1
            chosen[:, column], ranks = count - 1 - top, ranks - table[top]
        yield chosen


def _designs(count: int, size: int, repeats: bool, like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of designs as (candidates, how often each), in the narrower of two encodings."""
    device = like.device
    if repeats and size > count:  # stars and bars
        for bars in subsets(count + size - 1, count - 1, device):
            ends = bars.new_ones(len(bars), 1)
            times = bars.diff(prepend=-ends, append=(count + size - 1) * ends) - 1
            yield torch.arange(count, device=device).expand_as(times), times.flip(-1).double()
        return
    for chosen in subsets(count + size - 1 if repeats else count, size, device):
        picks = chosen - torch.arange(size, device=device) if repeats else chosen
        yield picks, like.new_ones(picks.shape)


def _sizes(size: int, limits: Limits) -> range:
    return range(size, 0 if limits.budgeted else size - 1, -1)


def enumeration_work(count: int, size: int, limits: Limits) -> float:
    """The cost of enumerating, as a share of what is affordable."""
    if count > _MOST_CANDIDATES or size > 100_000 or 8 * count**2 > allowed_entries():
        return math.inf
    if count < size and not (limits.repeats or limits.budgeted):
        return math.inf
    entries = 0
    for t in _sizes(size, limits):
        designs = math.comb(count + t - 1 if limits.repeats else count, t)
        entries += designs * (min(t, count) ** 2 + 16)
        if entries > 1e6 * _MOST_ENTRIES:
            return math.inf
    return entries / _MOST_ENTRIES


def enumerate_designs(pool: Pool, size: int, limits: Limits, clock: Clock) -> Enumerated | None:
    """None if time runs out, or if rounding would decide the answer."""
    scorer, tracker = pool.criterion.set_scorer(pool, size), Tracker(limits, pool.points)
    if scorer is None or not scorer.error < 1e-2:
        return None
    best, best_gain = None, -math.inf
    for t in _sizes(size, limits):
        for picks, times in _designs(len(pool), t, limits.repeats, pool.points):
            if clock.expired():
                return None
            gains = scorer.values(picks, times)
            for broken in tracker.faults(picks, times).values():
                gains[broken] = -math.inf
            top = gains.max().item()
            tie = 64 * ROUNDOFF * abs(top)
            if top - tie > best_gain:
                first = int((gains >= top - tie).max(0).indices)
                best, best_gain = picks[first].repeat_interleave(times[first].long()).tolist(), top
    return Enumerated(best, best_gain, scorer.error + 128 * ROUNDOFF * max(best_gain, 0.0))
