"""The library's own warning and error classes."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class EluderWarning(UserWarning):
    """Base class of every warning that this library gives."""


class PrecisionWarning(EluderWarning):
    """float64 cannot resolve the request. Values are estimates; bounds are loose but hold."""


class MemoryLimitError(ValueError, MemoryError):
    """A request would not fit in memory, and was refused before allocating."""


def warn(message: str, category: type[EluderWarning] = EluderWarning) -> None:
    """Warn, pointing at the user's line however deep the call is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE_FOLDER)
        or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
