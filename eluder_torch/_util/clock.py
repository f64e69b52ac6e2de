"""The time limit and the progress bar that long searches share."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from tqdm import tqdm

from .checks import as_number

_SLIGHT = 1e9  # operations that are not worth a measurement of the speed
_SIDE = 384  # of the matrices that measure it


class Clock:
    """Counts down a time limit, and remembers whether it cut any work short."""

    def __init__(self, time_limit: float | None = None, progress: bool | None = False) -> None:
        seconds = math.inf
        if time_limit is not None and time_limit != math.inf:
            seconds = as_number(time_limit, "time_limit", allow_zero=True)
        self._deadline = time.monotonic() + seconds
        self._progress = progress
        self.timed_out = False
        self._speeds: dict[torch.device, float] = {}

    def expired(self) -> bool:
        """Ask only when there is work left to do: a yes is recorded in `timed_out`."""
        over = time.monotonic() >= self._deadline
        self.timed_out |= over
        return over

    def affordable(self, operations: float, device: torch.device) -> float:
        """What share of this many float64 operations fits in the time left, from 0 to 1.

        It is for matrix products that cannot be interrupted. Work that is cut down on this advice
        must set `timed_out`.
        """
        left = max(self._deadline - time.monotonic(), 0.0)
        if left in (0, math.inf) or operations < _SLIGHT:
            return float(left > 0)
        if device not in self._speeds:
            self._speeds[device] = max(_speed(device) for _ in range(3))
        return min(1.0, left * self._speeds[device] / operations)

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Give a phase a fraction of the time left; `math.inf` lets it run to its end."""
        deadline, now = self._deadline, time.monotonic()
        self._deadline = math.inf if fraction == math.inf else now + fraction * (deadline - now)
        try:
            yield
        finally:
            self._deadline = deadline

    @contextmanager
    def bar(self, label: str, total: int | None) -> Iterator[Callable[[int], object]]:
        """Yield a function that advances a bar. By default it shows on a terminal after 0.5 s."""
        automatic = self._progress is None
        if not (automatic or self._progress):
            yield lambda steps: None
            return
        with tqdm(
            desc=label,
            total=total,
            leave=False,
            disable=None if automatic else False,
            delay=0.5 if automatic else 0,
        ) as bar:
            yield bar.update


def _speed(device: torch.device) -> float:
    """Operations a second. A GPU is judged too slow by so small a product, so it gets a larger."""
    side = _SIDE if device.type == "cpu" else 4 * _SIDE
    matrix, start = torch.ones(side, side, dtype=torch.float64, device=device), time.monotonic()
    (matrix @ matrix)[0, 0].item()
    return 2 * side**3 / max(time.monotonic() - start, 1e-9)
