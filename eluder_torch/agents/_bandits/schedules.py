"""How many deviations a GP bandit explores by."""

import math
from collections.abc import Sequence

from ..._util.checks import as_number, as_probability, require_choice
from .._optimism import scale_label


class Schedule:
    def __init__(
        self,
        beta: float | str,
        choices: Sequence[str],
        noise: float,
        delta: float,
        norm_bound: float | None,
        noise_std: float | None,
        confidence_scale: float,
    ) -> None:
        if isinstance(beta, str):
            require_choice(beta, "beta", choices)
        self.beta = beta if isinstance(beta, str) else as_number(beta, "beta", allow_zero=True)
        self.delta = as_probability(delta, "delta")
        self._scale = as_number(confidence_scale, "confidence_scale", allow_zero=True)
        if (beta == "igp") != (norm_bound is not None) or (beta != "igp" and noise_std is not None):
            raise ValueError(
                f"beta is {beta!r}, norm_bound {norm_bound} and noise_std {noise_std}. beta='igp' "
                "needs norm_bound, a bound on the function's RKHS norm. No other beta uses either."
            )
        self._norm = as_number(norm_bound or 0.0, "norm_bound", allow_zero=True)
        self._noise_ratio = 1.0
        if noise_std is not None:
            self._noise_ratio = as_number(noise_std, "noise_std", allow_zero=True)
            self._noise_ratio /= math.sqrt(as_number(noise, "noise"))

    def radius(self, round_number: int, arms: int, gain: float) -> float:
        """√β for a round, counted from 1, after measurements with this information gain."""
        if self.beta == "igp":
            root = self._norm + self._noise_ratio * math.sqrt(gain - 2 * math.log(self.delta))
        elif self.beta == "srinivas":
            root = math.sqrt(2 * math.log(arms * round_number**2 * math.pi**2 / (6 * self.delta)))
        else:
            root = math.sqrt(float(self.beta))
        return self._scale * root

    def __str__(self) -> str:
        if isinstance(self.beta, str):
            return f"{self.beta}, {scale_label(self._scale)}"
        return f"beta={self.beta * self._scale**2:g}"
