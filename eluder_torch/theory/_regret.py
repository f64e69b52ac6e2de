"""Regret bounds for PSRL and GP-UCB."""

import math
from dataclasses import dataclass

from .._covariance.recognise import Kernel
from .._covariance.resolution import require_resolved
from .._design.arguments import gain_problem
from .._design.bounds.relaxation import BoundAt
from .._dimension.function_class import FunctionClass, require_class
from .._domain.limits import REPEATS
from .._util.checks import TensorLike, as_count, as_number, as_probability
from .._util.clock import Clock
from .._util.modes import detached
from .._util.seeds import make_generator
from ._closed_forms import eluder_bound, kolmogorov_dimension, log_covering_number
from ._domains import Dimension, Domain, as_dimension, as_size
from ._radii import product
from ._results import Bound, Rate, all_proved

_FALSE_AS_PRINTED = "It rests on Propositions 5 and 6, which are false as printed."
_UNREPAIRED = (
    "The printed proof has gaps. With these corrections no counterexample is known, but neither "
    "is a full proof."
)


@dataclass(frozen=True, eq=False)
class Family:
    """The possible mean rewards, or mean next states, of an MDP, and the noise around them.

    Attributes:
        function_class: The class of mean functions.
        domain: Its inputs: points, an `et.Box` or a `Ball`; None for a `FiniteClass`.
        value_bound: C, a bound on ‖f(x)‖.
        noise_std: σ, for σ-sub-Gaussian noise.
        dimension: The eluder dimension at ε = 1/T or below: a number, a `Bound`, or a bracket
            from `eluder_dimension`, whose upper end is used. The default is the closed form.
        log_cover: The log covering number at α = 1/T². The default is the closed form.
        outputs: How many outputs the functions have. Only a `NetworkClass` needs to be told.

    Examples:
        >>> family = et.theory.Family(et.LinearClass(), et.theory.Ball(2), 1.0, noise_std=0.1)
        >>> family.value_bound, family.domain.dim
        (1.0, 2)
    """

    function_class: FunctionClass
    domain: Domain
    value_bound: float
    noise_std: float
    dimension: Dimension | None = None
    log_cover: float | Bound | None = None
    outputs: int | None = None

    def __post_init__(self) -> None:
        require_class(self.function_class)
        for name in ("value_bound", "noise_std"):
            object.__setattr__(self, name, as_number(getattr(self, name), name, allow_zero=True))

    def _dimension(self, steps: int, as_printed: bool = False) -> float:
        if self.dimension is not None:
            return as_dimension(self.dimension, 1 / steps)
        bound = eluder_bound(
            self.function_class, self.domain, epsilon=1 / steps, as_printed=as_printed
        )
        return min(bound.value, bound.trivial)

    def _terms(self, steps: int, horizon: int, as_printed: bool) -> dict[str, float]:
        """The four terms of D̃: Proposition 6 at β* with δ = 1/8T and α = 1/T²."""
        size, largest, sigma = self._dimension(steps, as_printed), self.value_bound, self.noise_std
        cover = self.log_cover
        if cover is None:
            cover = log_covering_number(self.function_class, self.domain, alpha=steps**-2)
        entropy = as_size(cover, "log_cover", steps**-2) + math.log(8 * steps)
        outputs = as_count(self.outputs or self.function_class.outputs, "outputs", least=1)
        spread = 4 * largest + sigma * math.sqrt(2 * math.log(32 * steps**3))
        spread += 0.0 if as_printed else sigma * math.sqrt(outputs)
        return {
            "small widths": 1.0,
            "stale episodes": product(1 if as_printed else 2, horizon, largest, size),
            "discretisation": 8 * math.sqrt(product(size, spread)),
            "estimation": 8 * math.sqrt(product(2, sigma**2, entropy, size, steps)),
        }


def _checked_steps(rewards: Family, transitions: Family, steps: int) -> int:
    for name, family in (("rewards", rewards), ("transitions", transitions)):
        if not isinstance(family, Family):
            raise TypeError(f"{name} is a {type(family).__name__}. Pass an et.theory.Family.")
    if as_count(steps, "steps", least=2) > 10**30:
        raise ValueError(f"steps has {len(str(steps))} digits. Pass at most 1e30.")
    return int(steps)


def psrl_regret_bound(
    rewards: Family,
    transitions: Family,
    *,
    steps: int,
    horizon: int,
    lipschitz: float | Bound,
    as_printed: bool = False,
) -> Bound:
    """Osband's Theorem 1: PSRL's Bayesian regret after T `steps`, term by term.

        regret ≤ 2C_R + 2K·C_P + D(rewards) + K·D(transitions)

    D is `width_sum_bound` at the `beta_star` for δ = 1/8T and α = 1/T².

    Args:
        rewards: The family of mean rewards.
        transitions: The family of mean next states.
        steps: The length T of the run.
        horizon: The length τ of an episode.
        lipschitz: A K of condition (3) that holds for every MDP in the class; as printed, its mean
            under the prior.
        as_printed: Give the paper's form, in place of the corrected one.

    Returns:
        The bound with its `terms`. Neither form is fully proved, and the result says so.

    Examples:
        >>> family = et.theory.Family(et.LinearClass(), et.theory.Ball(2), 1.0, noise_std=0.1)
        >>> bound = et.theory.psrl_regret_bound(family, family, steps=10**7, horizon=5, lipschitz=1)
        >>> bound.vacuous, bound.proved
        (False, False)
    """
    steps = _checked_steps(rewards, transitions, steps)
    horizon = as_count(horizon, "horizon", least=1)
    slope, c_r, c_p = as_size(lipschitz, "lipschitz"), rewards.value_bound, transitions.value_bound
    weight = slope * (1 + 1 / (steps - 1)) if as_printed else slope
    terms = {
        "missed confidence sets": c_r + c_p if as_printed else 2 * c_r + product(2, slope, c_p)
    }
    for name, family, factor in (("rewards", rewards, 1.0), ("transitions", transitions, weight)):
        for term, value in family._terms(steps, horizon, as_printed).items():
            terms[f"{name}: {term}"] = product(factor, value)
    note = _FALSE_AS_PRINTED if as_printed else _UNREPAIRED
    source = f"Theorem 1{' as printed' if as_printed else ''}"
    return Bound(sum(terms.values()), source, False, note, terms, trivial=2 * c_r * steps)


def psrl_regret_rate(
    rewards: Family, transitions: Family, *, steps: int, lipschitz: float | Bound
) -> Rate:
    """Osband's Corollary 1: √T, with the factor σ_R·√(d_K·d_E) + K·σ_P·√(d_K·d_E) at T `steps`.

    Args:
        rewards: The family of mean rewards.
        transitions: The family of mean next states.
        steps: The T at which the eluder dimensions d_E are taken.
        lipschitz: K, as for `psrl_regret_bound`.

    Returns:
        The rate in T, marked as not proved.

    Examples:
        >>> family = et.theory.Family(et.LinearClass(), et.theory.Ball(2), 1.0, noise_std=0.1)
        >>> et.theory.psrl_regret_rate(family, family, steps=1000, lipschitz=1).exponent
        0.5
    """
    steps, factor = _checked_steps(rewards, transitions, steps), 0.0
    for family, weight in ((rewards, 1.0), (transitions, as_size(lipschitz, "lipschitz"))):
        # A finite class has d_K = 0 and yet a √T term, of the size that the logarithms hide.
        entropy = max(1.0, kolmogorov_dimension(family.function_class, family.domain).value)
        factor += product(
            weight, family.noise_std, math.sqrt(product(entropy, family._dimension(steps)))
        )
    return Rate("T", 0.5, None, "Corollary 1", factor, False, "It rests on Theorem 1.")


def lqr_regret_rate(*, dim: int, noise_std: float, lipschitz: float | Bound) -> Rate:
    """Osband's Corollary 2: √T, with the factor σ·C·λ₁·n².

    Args:
        dim: The number n of state coordinates.
        noise_std: σ, for σ-sub-Gaussian noise.
        lipschitz: 2Cλ₁, as from `lqr_lipschitz`.

    Returns:
        The rate in T, marked as not proved.

    Examples:
        >>> et.theory.lqr_regret_rate(dim=2, noise_std=0.5, lipschitz=3).factor
        3.0
    """
    sigma, dim = as_number(noise_std, "noise_std", allow_zero=True), as_count(dim, "dim", least=1)
    factor = sigma * as_size(lipschitz, "lipschitz") / 2 * dim**2
    note = "It rests on Appendix D, which is false; compare with measured_lqr_slope."
    return Rate("T", 0.5, None, "Corollary 2", factor, False, note)


@detached
def gp_ucb_regret_bound(
    arms: TensorLike,
    *,
    kernel: Kernel | None = None,
    noise: float,
    steps: int,
    delta: float,
    gain: float | Bound | None = None,
    time_limit: float | None = None,
) -> Bound:
    """GP-UCB's regret after T `steps`, with chance 1 − δ, when the function is drawn from the GP.

    It is Theorem 1 of Srinivas et al. (2009), for β_t = 2·log(N·t²·π²/6δ) on N arms. With v the
    largest k(x, x),

        regret ≤ 2·√(T·β_T·γ_T·v/log(1 + v/noise)).

    Args:
        arms: Shape (N, d).
        kernel: The GP's kernel. None is the inner product of the rows.
        noise: The noise variance.
        steps: T.
        delta: δ.
        gain: An upper bound on γ_T with repeats, in this library's units. By default one is
            certified here.
        time_limit: Seconds for that certificate.

    Returns:
        An upper bound, whose `note` gives the γ_T that was used.

    Examples:
        >>> et.theory.gp_ucb_regret_bound(torch.eye(3), noise=0.01, steps=1000, delta=0.1).vacuous
        False
    """
    steps, delta = as_count(steps, "steps", least=1), as_probability(delta, "delta")
    if gain is not None and time_limit is not None:
        raise ValueError("time_limit is for certifying a gain, but gain is given. Drop one.")
    generator, clock = make_generator(0), Clock(time_limit)
    space = gain_problem(arms, kernel, as_number(noise, "noise"), generator)
    pool = space.pool
    if space.box is not None or len(pool) == 0:
        raise ValueError("arms must be a finite set of points, and not empty. Pass one a row.")
    require_resolved(pool.criterion.covariance, arms, "arms")
    if gain is None:
        goal = BoundAt(steps)
        gain = goal.score(space.relaxation(pool, REPEATS, [], generator).solve(goal, clock))
    first = 2 * math.log(len(pool) * math.pi**2 / (6 * delta))
    variance = pool.prior.max().item()
    # By concavity, each posterior variance is at most this multiple of its increment.
    multiple = variance / math.log1p(pool.signal) if variance else 0.0
    proved, gain = all_proved(gain), as_size(gain, "gain")
    value = 2 * math.sqrt(product(first + 4 * math.log(steps), steps, multiple, gain))
    trivial = 2 * math.sqrt(first * variance) * steps  # on the same event, from the prior alone
    note = f"It uses γ_T ≤ {gain:.6g}."
    return Bound(value, "Srinivas et al. (2009), Theorem 1", proved, note, trivial=trivial)
