"""The radius of a confidence set, and how wide such sets can be over a run."""

import itertools
import math
from collections.abc import Callable

from .._util.checks import as_count, as_number, as_probability
from ._domains import Dimension, as_dimension, as_size
from ._results import Bound, all_proved


def beta_star(
    log_cover: float | Bound,
    *,
    steps: int,
    delta: float,
    alpha: float,
    noise_std: float,
    value_bound: float,
    outputs: int = 1,
    as_printed: bool = False,
) -> Bound:
    """β* of Osband's equation (7): its sets hold the truth at all times with chance 1 − 2δ.

        β* = 8σ²·log(N/δ) + 2αt·(8C + σ·√(8·log(4t²/δ))) + 4αtσ√n

    Args:
        log_cover: The log of the class's covering number at radius `alpha`, at every point.
        steps: The time t; the set then rests on t − 1 observations.
        delta: δ.
        alpha: The cover's radius. It can be 0 for a finite class.
        noise_std: σ, for σ-sub-Gaussian noise.
        value_bound: C, a bound on ‖f(x)‖.
        outputs: n. The noise has a norm of about σ√n, which the printed form leaves out.
        as_printed: Leave out that term, 4αtσ√n.

    Returns:
        β*, with those three `terms`.

    Examples:
        >>> et.theory.beta_star(2.0, steps=100, delta=0.05, alpha=0, noise_std=0.5, value_bound=1)
        Bound(9.99146, Proposition 5, proved)
    """
    t, delta = as_count(steps, "steps", least=1), as_probability(delta, "delta")
    alpha = as_number(alpha, "alpha", allow_zero=True)
    sigma = as_number(noise_std, "noise_std", allow_zero=True)
    largest = as_number(value_bound, "value_bound", allow_zero=True)
    root = math.sqrt(as_count(outputs, "outputs", least=1))
    cover, tail = as_size(log_cover, "log_cover", alpha), math.sqrt(8 * math.log(4 * t**2 / delta))
    terms = {
        "estimation": 8 * sigma**2 * (cover - math.log(delta)) if sigma else 0.0,
        "discretisation": 2 * alpha * t * (8 * largest + sigma * tail),
        "noise norm": 0.0 if as_printed else 4 * alpha * t * sigma * root,
    }
    wrong = as_printed and alpha * sigma > 0
    return Bound(
        sum(terms.values()),
        f"Proposition 5{' as printed' if as_printed else ''}",
        all_proved(log_cover) and not wrong,
        "It is false with many outputs." * wrong,
        terms,
        trivial=4 * largest**2 * (t - 1),  # then the set is the whole class
    )


def episode_betas(
    log_cover: Callable[[float], float | Bound],
    *,
    episodes: int,
    horizon: int,
    delta: float,
    noise_std: float,
    value_bound: float,
    outputs: int = 1,
    as_printed: bool = False,
) -> list[float]:
    """The radius β for each episode of Osband's Algorithm 2, UCRL-Eluder.

    Episode k uses `beta_star` with the cover at α = 1/k². A new cover needs a new union bound, so δ
    is split as δ/(k(k + 1)), and a running maximum keeps β from falling, as Lemma 1 needs.

    Args:
        log_cover: The log covering number, as a function of α.
        episodes: How many episodes.
        horizon: The length τ of an episode.
        delta: The chance δ.
        noise_std: σ, for σ-sub-Gaussian noise.
        value_bound: C, a bound on ‖f(x)‖.
        outputs: The number n of outputs.
        as_printed: Neither split δ nor take the maximum, and use the printed β*.

    Returns:
        One β for each episode.

    Examples:
        >>> options = {"horizon": 5, "delta": 0.05, "noise_std": 0, "value_bound": 1}
        >>> et.theory.episode_betas(lambda alpha: 2.0, episodes=3, **options)
        [16.0, 24.0, 24.0]
    """
    delta, horizon = as_probability(delta, "delta"), as_count(horizon, "horizon", least=1)
    betas = [
        beta_star(
            log_cover(1 / k**2),
            steps=(k - 1) * horizon + 1,
            delta=delta if as_printed else delta / (k * (k + 1)),
            alpha=1 / k**2,
            noise_std=noise_std,
            value_bound=value_bound,
            outputs=outputs,
            as_printed=as_printed,
        ).value
        for k in range(1, as_count(episodes, "episodes") + 1)
    ]
    return betas if as_printed else list(itertools.accumulate(betas, max))


def large_width_bound(
    dimension: Dimension,
    *,
    beta: float | Bound,
    epsilon: float,
    horizon: int,
    steps: int | None = None,
) -> Bound:
    """Osband's Lemma 1: at how many steps of a run the confidence set is wider than ε.

        steps ≤ (4β/ε² + τ)·dimension

    Each step is judged by the set from the start of its own episode. The printed sum is shifted by
    one step, and is false that way.

    Args:
        dimension: The eluder dimension at ε: a number, a `Bound`, or a bracket's upper end.
        beta: The last and largest β.
        epsilon: ε.
        horizon: The length τ of an episode.
        steps: The length of the run, which is the trivial bound.

    Returns:
        An upper bound on that count.

    Examples:
        >>> et.theory.large_width_bound(3, beta=1, epsilon=0.5, horizon=4)
        Bound(60, Lemma 1, proved)
    """
    epsilon, horizon = as_number(epsilon, "epsilon"), as_count(horizon, "horizon", least=1)
    size = as_dimension(dimension, epsilon)
    value = (4 * as_size(beta, "beta") / epsilon / epsilon + horizon) * size if size else 0.0
    trivial = math.inf if steps is None else as_count(steps, "steps")
    return Bound(value, "Lemma 1", all_proved(dimension, beta), trivial=trivial)


def product(*factors: float) -> float:
    """With 0·∞ = 0: what cannot vary costs nothing, however little else is known."""
    return math.prod(factors) if all(factors) else 0.0


def width_sum_bound(
    dimension: Dimension,
    *,
    beta: float | Bound,
    steps: int,
    horizon: int,
    value_bound: float,
    as_printed: bool = False,
) -> Bound:
    """Osband's Proposition 6: the sum of the confidence sets' widths over a run.

        Σ widths ≤ 1 + 2τC·dimension + 4·√(β·dimension·T)

    Args:
        dimension: The eluder dimension at ε = 1/T: a number, a `Bound`, or a bracket's upper end.
        beta: The last and largest β.
        steps: The length T of the run.
        horizon: The length τ of an episode.
        value_bound: C, a bound on ‖f(x)‖.
        as_printed: Take C for the largest width, which can reach 2C.

    Returns:
        An upper bound, with those three `terms`.

    Examples:
        >>> et.theory.width_sum_bound(4, beta=1, steps=10_000, horizon=5, value_bound=1)
        Bound(841, Proposition 6, proved)
    """
    steps, horizon = as_count(steps, "steps", least=1), as_count(horizon, "horizon", least=1)
    size = as_dimension(dimension, 1 / steps)
    largest = as_number(value_bound, "value_bound", allow_zero=True)
    terms = {
        "small widths": 1.0,
        "stale episodes": product(1 if as_printed else 2, horizon, largest, size),
        "learning": 4 * math.sqrt(product(as_size(beta, "beta"), size, steps)),
    }
    return Bound(
        sum(terms.values()),
        f"Proposition 6{' as printed' if as_printed else ''}",
        all_proved(dimension, beta) and not as_printed,
        "It is false: a width can reach twice the bound on the values." * as_printed,
        terms,
        trivial=2 * largest * steps,
    )
