"""Growth rates of the gain and of regret, and the decay of a kernel's spectrum."""

from dataclasses import dataclass

import torch

from .._covariance.recognise import Kernel, as_scalar_covariance
from .._covariance.resolution import require_resolved
from .._util.checks import TensorLike, as_count, as_number, as_points
from .._util.memory import require_memory
from .._util.modes import detached
from ._results import Rate


def _decay(beta: float, dim: int) -> tuple[float, int]:
    beta, dim = as_number(beta, "beta"), as_count(dim, "dim", least=1)
    if beta <= 2 + 1 / dim:
        raise ValueError(
            f"beta is {beta:g}, but Huang's Assumption 4.2 needs it above 2 + 1/dim = "
            f"{2 + 1 / dim:g}. No rate is known from it for a rougher kernel."
        )
    return beta, dim


@detached
def gain_rate(kernel: Kernel | None = None, *, dim: int, beta: float | None = None) -> Rate:
    """How γ_T grows with T on a bounded region of `dim` dimensions.

    Args:
        kernel: A linear (or None), RBF or Matérn kernel.
        dim: The number of columns.
        beta: In place of a kernel, the exponent of polynomial eigendecay, for Huang's Lemma 4.4.

    Returns:
        The rate in T, with its source.

    Examples:
        >>> str(et.theory.gain_rate(et.kernels.RBF(0.2), dim=2))
        '(log T)^3, up to a constant'
    """
    dim = as_count(dim, "dim", least=1)
    if beta is not None:
        if kernel is not None:
            raise ValueError("kernel and beta are both given. Pass one.")
        beta, dim = _decay(beta, dim)
        return Rate("T", (dim + 1) / (beta + dim), None, "Lemma 4.4")
    like = torch.ones(1, dim, dtype=torch.float64)
    covariance = as_scalar_covariance(kernel, like)
    if covariance.explicit:
        return Rate("T", 0, 1, "Srinivas et al. (2009)", covariance.feature_count(like))
    if (profile := getattr(covariance, "profile", None)) is None:
        raise ValueError(
            f"No rate is known for this kernel ({type(kernel).__name__}). Estimate beta with "
            "fit_eigendecay, and pass that."
        )
    columns = getattr(covariance, "dims", None)
    power, log_power = profile.gain_growth(dim if columns is None else columns.numel())
    if power == 0:
        return Rate("T", power, log_power, "Srinivas et al. (2009)")
    note = "It assumes uniformly bounded eigenfunctions."
    return Rate("T", power, log_power, "Vakili et al. (2021)", note=note)


def critical_gain_rate(*, dim: int, beta: float) -> Rate:
    """How the critical gain grows as the noise falls, under polynomial eigendecay.

    By Huang's Lemma 4.4, the exponent is (β + d)/(β·(β − 1)).

    Args:
        dim: The number d of columns.
        beta: The exponent β in the eigendecay λ_i ∝ i^(−β); above 2 + 1/d.

    Returns:
        The rate in 1/noise.

    Examples:
        >>> et.theory.critical_gain_rate(dim=1, beta=5).exponent
        0.3
    """
    beta, dim = _decay(beta, dim)
    return Rate("1/noise", (beta + dim) / (beta * (beta - 1)), None, "Lemma 4.4")


def covering_rate(*, dim: int, beta: float, as_printed: bool = False) -> Rate:
    """How an RKHS ball's log covering number grows as the cover's radius α falls.

    By Huang's Lemma 4.4, the exponent is 2/(β − 1). The paper prints the radius as 1/ε for ε, which
    turns its sign.

    Args:
        dim: The number d of columns.
        beta: The exponent β in the eigendecay λ_i ∝ i^(−β); above 2 + 1/d.
        as_printed: Give the paper's form, in place of the corrected one.

    Returns:
        The rate in 1/α.

    Examples:
        >>> et.theory.covering_rate(dim=1, beta=5).exponent
        0.5
    """
    exponent = 2 / (_decay(beta, dim)[0] - 1)
    if as_printed:
        note = "It would make finer covers smaller."
        return Rate("1/alpha", -exponent, None, "Lemma 4.4 as printed", proved=False, note=note)
    return Rate("1/alpha", exponent, None, "Lemma 4.4")


@dataclass(frozen=True)
class RegretRates:
    """The regret rates of two algorithms, from `regret_rates`.

    Attributes:
        kovi: The rate of Huang's equation (1).
        f_lsvi: The rate of equation (2).
        smaller: "KOVI", "F-LSVI" or "neither".

    Examples:
        >>> et.theory.regret_rates(dim=1, beta=7).kovi.exponent
        0.75
    """

    kovi: Rate
    f_lsvi: Rate
    smaller: str


def regret_rates(*, dim: int, beta: float, as_printed: bool = False) -> RegretRates:
    """The regret rates of KOVI and F-LSVI under polynomial eigendecay.

    Their exponents are ½ + (d + 1)/(d + β) and ½ + (17β + 10d)/(β·(β − 1)). The paper concludes
    that KOVI's is smaller whenever β is far above the dimension. That fails from 17 dimensions on.

    Args:
        dim: The number d of columns.
        beta: The exponent β in the eigendecay λ_i ∝ i^(−β); above 2 + 1/d.
        as_printed: Name KOVI as the smaller whenever β is at least ten times the dimension.

    Returns:
        Both rates in T, and which is smaller.

    Examples:
        >>> et.theory.regret_rates(dim=20, beta=1000).smaller
        'F-LSVI'
    """
    beta, dim = _decay(beta, dim)
    kovi, f_lsvi = (dim + 1) / (dim + beta), (10 * (beta + dim) + 7 * beta) / (beta * (beta - 1))
    smaller = "KOVI" if kovi < f_lsvi else "F-LSVI" if f_lsvi < kovi else "neither"

    def rate(excess: float, source: str) -> Rate:
        note = "It is no better than the trivial rate T." * (excess >= 0.5)
        return Rate("T", 0.5 + excess, None, source, note=note)

    smaller = "KOVI" if as_printed and beta >= 10 * dim else smaller
    return RegretRates(rate(kovi, "equation (1)"), rate(f_lsvi, "equation (2)"), smaller)


@dataclass(frozen=True)
class Eigendecay:
    """An estimate of β in λ_i ∝ i^(−β), from `fit_eigendecay`.

    Decay that is faster than any power, as an RBF kernel's is, shows as a large β and a poor fit.

    Attributes:
        beta: The fitted exponent.
        r_squared: The share of the log eigenvalues' variance that the fit explains.
        ranks: The first and the last rank that were fitted, counting from 1.

    Examples:
        >>> et.theory.fit_eigendecay(et.kernels.Matern(0.5), torch.linspace(0, 1, 100)).ranks
        (5, 25)
    """

    beta: float
    r_squared: float
    ranks: tuple[int, int]


@detached
def fit_eigendecay(kernel: Kernel | None, x: TensorLike) -> Eigendecay:
    """Fit a power law to the spectrum of a kernel, by least squares on the logarithms.

    It uses ranks n/20 to n/4: earlier eigenvalues feel the lengthscale, and later the sampling.

    Args:
        kernel: A GPyTorch kernel with one output. None is the inner product of the rows.
        x: A sample of the domain, shape (n, d), with n of 20 or more.

    Returns:
        An estimate of the exponent, and how well it fits.

    Examples:
        >>> rough = et.kernels.Matern(0.5, nu=0.5)
        >>> round(et.theory.fit_eigendecay(rough, torch.linspace(0, 1, 200)).beta)
        2
    """
    points = as_points(x, "x", batched=False).double()
    what = f"The spectrum of {len(points):,} points"
    require_memory(3 * len(points) ** 2, points.device, what, "Pass a few thousand.")
    covariance = as_scalar_covariance(kernel, points)
    require_resolved(covariance, x, "x")
    values = torch.linalg.eigvalsh(covariance.matrix(points)).flip(0)
    resolved = int((values > 1e-13 * values[:1]).sum())
    last = min(len(points) // 4, resolved)
    first = max(1, last // 5)
    if last - first < 4:
        raise ValueError(
            f"x has {len(points)} points, on which the kernel has {resolved} eigenvalues above "
            "rounding. A fit needs 20 points or more, and a kernel of higher rank than 5."
        )
    ranks = torch.arange(first, last + 1).to(values)
    moments = torch.stack([ranks.log(), values[first - 1 : last].log()]).cov()
    slope = (moments[0, 1] / moments[0, 0]).item()
    fit = (slope * moments[0, 1] / moments[1, 1]).nan_to_num(1.0).item()
    return Eigendecay(-slope, fit, (first, last))
