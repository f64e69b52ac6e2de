"""A kernel together with the noise that goes with it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._covariance.recognise import Kernel, describe
from .._covariance.typed import ENDLESS
from .._regression.gaussian_process import GaussianProcess


@dataclass(frozen=True, eq=False, repr=False)
class KernelAndNoise:
    """Hyperparameters are estimates: bounds computed with them hold for this kernel and noise.

    Attributes:
        kernel: On the points' own units.
        noise: The noise variance, a float; None if the source has none. `from_model(at=)` can give
            one for each point.
        source: How they were chosen, in words.
        mean: The constant prior mean, if one was fitted.
        log_likelihood: The log marginal likelihood of the measurements, if they were fitted.
        given: From a model, its training inputs, shape (n, d).
        given_noise: Their noise variances, shape (n,).
        model: From `fit`, an `et.GaussianProcess` that predicts with these from the measurements.

    Examples:
        >>> chosen = et.kernels.guess([[0.0], [1.0], [3.0]])
        >>> gain = et.information_gain([[0.0]], kernel=chosen.kernel, noise=chosen.noise)
        >>> round(gain.item(), 3)  # log 101
        4.615
    """

    kernel: Kernel
    noise: Any
    source: str
    mean: float | None = None
    log_likelihood: float | None = None
    given: Tensor | None = None
    given_noise: Tensor | None = None
    model: GaussianProcess | None = None

    def __repr__(self) -> str:
        if isinstance(self.noise, Tensor):
            noise = f", noise from {self.noise.min():.4g} to {self.noise.max():.4g}"
        else:
            noise = "" if self.noise is None else f", noise={self.noise:.4g}"
        return f"KernelAndNoise({one_line(self.kernel)}{noise}; {self.source})"


def one_line(kernel: Kernel) -> str:
    """For people to read, to four digits."""

    def show(value: Any) -> str:
        if isinstance(value, list):
            more = ", ..." if len(value) > 8 else ""
            return f"[{', '.join(map(show, value[:8]))}{more}]"
        if not isinstance(value, dict):
            return value if isinstance(value, str) else f"{value:.4g}"
        if "type" not in value:
            return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
        if "matrix" in value:
            return f"{value['type']}({len(value['matrix']):,} sites)"
        if value.get("lengthscale") == ENDLESS:
            return show(value["outputscale"])
        if "kernels" in value:
            sign = " + " if value["type"] == "Sum" else " * "
            return sign.join(
                f"({show(k)})" if "kernels" in k else show(k) for k in value["kernels"]
            )
        listed = ", ".join(f"{key}={show(item)}" for key, item in value.items() if key != "type")
        return f"{value['type']}({listed})"

    try:
        return show(describe(kernel))
    except ValueError:
        return type(kernel).__name__
