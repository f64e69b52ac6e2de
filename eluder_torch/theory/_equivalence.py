"""The constants in Huang's two theorems, which tie the eluder dimension to the critical gain."""

import math

from .._design.result import Bracket
from .._util.checks import as_count, as_number
from ._results import Bound


def independence_increment(*, as_printed: bool = False) -> Bound:
    """What an ε-independent point adds to the gain at noise (ε/2S)², at least: Huang's Lemma 3.4.

    It is the c at which the critical gain bounds the eluder dimension in Theorem 3.1, whose proof
    prints log 5/2 for it.

    Args:
        as_printed: Give the proof's log 5/2.

    Returns:
        The lower bound log 3/2.

    Examples:
        >>> et.theory.independence_increment()
        Bound(at least 0.405465, Lemma 3.4, proved)
    """
    if as_printed:
        source = "proof of Theorem 3.1 as printed"
        return Bound(math.log(5 / 2), source, False, "It is a misprint.", is_lower=True)
    return Bound(math.log(3 / 2), "Lemma 3.4", is_lower=True)


def dimension_from_critical_gain(
    critical: int | Bracket, *, c: float, signal: float, as_printed: bool = False
) -> Bound:
    """The least eluder dimension that Huang's Theorem 3.2 allows.

        dimension > (critical − 1)·(c − log 2)/(log(1 + signal) − log 2)

    Args:
        critical: The critical gain at `c` and noise (ε/2S)², or a bracket on it.
        c: Above log 2.
        signal: The largest k(x, x)/noise; above 1.
        as_printed: Take the inequality as strict even when the critical gain is 1.

    Returns:
        A whole lower bound; 0 if the critical gain is 1.

    Examples:
        >>> et.theory.dimension_from_critical_gain(50, c=2, signal=100)
        Bound(at least 17, Theorem 3.2, proved)
    """
    least = critical.lower if isinstance(critical, Bracket) else critical
    least = as_count(least, "critical", least=1)
    if as_number(c, "c") <= math.log(2) or as_number(signal, "signal") <= 1:
        raise ValueError(f"c is {c:g} and signal {signal:g}. Pass c > log 2 and signal > 1.")
    value = (least - 1) * (c - math.log(2)) / (math.log1p(signal) - math.log(2))
    wrong = as_printed and least == 1
    length = math.floor(value * (1 - 1e-12)) + 1 if least > 1 or as_printed else 0
    source = f"Theorem 3.2{' as printed' if as_printed else ''}"
    return Bound(
        length, source, not wrong, "It is false when the critical gain is 1." * wrong, is_lower=True
    )
