"""A kernel together with the noise that goes with it."""

from dataclasses import dataclass

from .._covariance.recognise import Kernel
from ._describe import one_line


@dataclass(frozen=True, eq=False, repr=False)
class KernelAndNoise:
    """Hyperparameters are estimates: bounds computed with them hold for this kernel and noise.

    Attributes:
        kernel: On the points' own units.
        noise: The noise variance; None if the source has none.
        source: How they were chosen, in words.
        mean: The constant prior mean, if one was fitted.
        log_likelihood: The log marginal likelihood of the measurements, if they were fitted.
    """

    kernel: Kernel
    noise: float | None
    source: str
    mean: float | None = None
    log_likelihood: float | None = None

    def __repr__(self) -> str:
        noise = "" if self.noise is None else f", noise={self.noise:.4g}"
        return f"KernelAndNoise({one_line(self.kernel)}{noise}; {self.source})"
