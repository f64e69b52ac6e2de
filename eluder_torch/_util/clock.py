"""The time limit and the progress bar that long searches share."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from .checks import as_number


class Clock:
    """Counts down a time limit, and remembers whether it cut any work short."""

    def __init__(self, time_limit: float | None = None, progress: bool | None = False) -> None:
        seconds = math.inf
        if time_limit is not None and time_limit != math.inf:
            seconds = as_number(time_limit, "time_limit", allow_zero=True)
        self._deadline = time.monotonic() + seconds
        self._progress = progress
        self.timed_out = False

    def expired(self) -> bool:
        """Ask only when there is work left to do: a yes is recorded in `timed_out`."""
        over = time.monotonic() >= self._deadline
        self.timed_out |= over
        return over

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
