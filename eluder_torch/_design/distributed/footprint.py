"""How much memory a search on a pool takes, and how to divide the pool when that is too much."""

from typing import NamedTuple

from ..._util.memory import is_limited, require_memory, spare_entries
from ..._util.modes import queues_work
from ..problem import Problem

_VECTORS = 24  # of scores, masks and indices, for each candidate whose factor is held
_SHORTLISTS = 1.7  # a factor, with the copies in its nested shortlists
_SLICE_ENTRIES = 2**22  # of a block's factor: enough to hide the cost of setting it up
_LEAST_LIST = 128


class Plan(NamedTuple):
    block: int | None  # candidates whose factor is built at once; None keeps the whole factor
    listed: int  # candidates that a shard offers in a round
    keeps_prior: bool = False  # whether blocks keep k(x, x), which is dear for a foreign kernel


class Footprint:
    """Sizes in float64 entries."""

    def __init__(self, problem: Problem, *, swaps: bool = False) -> None:
        points, criterion, size = problem.points, problem.criterion, problem.size
        self._count, self._device = len(points), points.device
        self._what = f"Choosing {size:,} of {len(points):,} candidates"
        columns, entries = points.shape[1], criterion.entries(points[:0].double(), size)
        self.factor, self.fixed = entries.factor, entries.fixed + 6 * size * columns
        self.each = _SHORTLISTS * (self.factor + columns + entries.derived + _VECTORS)
        self.each += entries.swaps if swaps else 0
        self._held = self.each - (columns if problem.used_in_place(greedy=not swaps) else 0)
        self._dear_prior = criterion.covariance.foreign and not criterion.covariance.explicit
        # For each candidate, even in blocks.
        self._always = 5 + 4 * problem.limits.budgeted + 8 * (problem.limits.labels is not None)

    def fits(self, listed: int = 0) -> bool:
        """Whether the whole pool's factor can be held, and that of `listed` more candidates."""
        held = self.each if listed else self._held  # a shard always copies its points
        needed = self._count * held + listed * self.each + self.fixed
        # Blocks can take far longer, so without a limit a factor that is too large is an error.
        return not is_limited() or needed <= spare_entries(self._device)

    def affordable(self) -> int:
        """For how many candidates a factor can be held, beside a score for each of the others."""
        reserved, each = self._count * self._always + self.fixed, self.each
        remedy = "Pass fewer candidates or a smaller size, or share the pool among processes."
        least = reserved + min(self._count, _LEAST_LIST) * each
        require_memory(least, self._device, self._what, remedy, spare=True)
        return max(_LEAST_LIST, int((spare_entries(self._device) - reserved) / each))

    def plan(self, shared_list: int | None, ranks: int) -> Plan:
        """`shared_list` is the length of a list that is sent to other processes."""
        if shared_list is not None and self.fits(ranks * shared_list):
            return Plan(None, shared_list)
        most = self.affordable()
        beside_prior = int(most - self._count / self.each)
        if keeps_prior := self._dear_prior and beside_prior >= _LEAST_LIST:
            most = beside_prior
        wanted = _SLICE_ENTRIES * (32 if queues_work(self._device) else 1) / self.each
        block = int(min(most, max(wanted, 8 * self.factor)))
        if shared_list is not None:
            return Plan(block, max(_LEAST_LIST, min(shared_list, most // ranks)), keeps_prior)
        return Plan(block, min(most, max(4096, self._count // 32)), keeps_prior)
