"""The evenly spaced values of a column, computed on demand and equal to the decimals as typed."""

import math
from fractions import Fraction

import torch
from torch import Tensor

_WHOLE = 2**53  # float64 holds every whole number up to this


class Steps:
    """lower, lower + step, … up to upper. Each argument is one number, in the user's dtype."""

    def __init__(self, lower: Tensor, upper: Tensor, step: Tensor) -> None:
        first, end, gap = _as_meant(lower), _as_meant(upper), _as_meant(step)
        self.lower, self.upper, self.step = float(first), float(end), float(gap)
        self.count = math.floor((end - first) / gap + Fraction(1, 10**9)) + 1
        # One division of whole numbers rounds as reading a decimal does; 3 × 0.1 does not.
        unit = math.lcm(first.denominator, gap.denominator)
        unit = (
            unit if max(1.0, abs(self.lower) + abs(self.upper)) * min(unit, _WHOLE) < _WHOLE else 1
        )
        self._first, self._gap, self._unit = float(first * unit), float(gap * unit), float(unit)

    def at(self, index: Tensor) -> Tensor:
        whole = self._first + self._gap * index.double()
        # On a GPU, dividing by a Python number would multiply by its rounded reciprocal.
        return (whole / whole.new_full((1,), self._unit)).clamp(self.lower, self.upper)

    def position(self, values: Tensor) -> Tensor:
        """How many steps each value is from the first, with its fraction."""
        return (values - self.lower) / self.step

    def nearest(self, values: Tensor) -> Tensor:
        return self.at(self.position(values).round().clamp(0, self.count - 1))


def _as_meant(number: Tensor) -> Fraction:
    """The short decimal or simple fraction that a float stands for, such as 3/10 or 1/3."""
    wide, exact = number.dtype == torch.float64, Fraction(number.item())
    digits, rounding = (13, 2.0**-51) if wide else (6, 2.0**-23)
    simple = Fraction(f"{number.item():.{digits}g}"), exact.limit_denominator(1000), exact
    if exact.denominator == 1 and abs(exact) < _WHOLE:
        return exact
    return next(near for near in simple if abs(near - exact) <= rounding * abs(exact))
