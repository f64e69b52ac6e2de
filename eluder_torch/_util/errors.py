"""The library's own warning and error classes."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Message(str):
    """An error's text that knows which of its words are arguments, marked as `name` or `name=1`.

    It reads as plain text, without the marks. The command spells the arguments as its flags, so it
    never has to search a message, which may quote a user's own words.
    """

    _parts: list[str]  # prose and arguments in turn

    def __new__(cls, marked: str) -> "Message":
        parts = re.split(r"`(\w+(?:=[^`\s]+)?)`", marked)
        message = super().__new__(cls, "".join(parts))
        message._parts = parts
        return message

    def spelled(self, spell: Callable[[str, str], str | None]) -> str:
        """With `spell(name, value)` for each argument, unless it is None. `value` may be ""."""
        parts = self._parts.copy()
        parts[1::2] = (spell(*part.partition("=")[::2]) or part for part in parts[1::2])
        return "".join(parts)


class EluderWarning(UserWarning):
    """Base class of every warning that this library gives, so that one filter covers them.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", et.EluderWarning)
        ...     gain = et.information_gain([[1.0], [1.0]], noise=1e-25)
    """


class PrecisionWarning(EluderWarning):
    """Rounding in float64 shows in a result, by about as much as the message says.

    Bounds are then loose but hold. A result that has no field for its error is refused once the
    error is more than slight.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", et.PrecisionWarning)
        ...     gain = et.information_gain([[1.0], [1.0]], noise=1e-25)
        >>> caught[0].category.__name__
        'PrecisionWarning'
    """


class MemoryLimitError(ValueError, MemoryError):
    """A request would not fit in memory, so it was refused, as a rule before allocating.

    It is both a `ValueError` and a `MemoryError`. Its message gives the size and a remedy.

    Examples:
        >>> try:
        ...     et.information_gain(torch.zeros(10**6, 1), kernel=et.kernels.RBF(1), noise=1)
        ... except et.MemoryLimitError:
        ...     print("too large")
        too large
    """


def raise_if_out_of_memory(error: RuntimeError | MemoryError) -> None:
    """For when the host's allocator fails although an estimate had passed the request."""
    # torch has no class for this on the CPU. A GPU's error stays, since training loops catch it.
    failed = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    if failed and not isinstance(error, MemoryLimitError):
        raise MemoryLimitError(
            "The request needs more memory than this process may take. Pass fewer points, or a "
            "memory_limit where the call has one."
        ) from error


def warn(message: str | EluderWarning, category: type[EluderWarning] = EluderWarning) -> None:
    """Warn, pointing at the user's line however deep the call is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE_FOLDER)
        or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
