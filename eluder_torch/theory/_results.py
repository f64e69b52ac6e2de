"""Bounds, which are numbers, and rates, which are not."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Bound:
    """A number from a theorem. `float(bound)` gives it.

    Attributes:
        value: The bound.
        source: The result that it comes from.
        proved: False if that result, or one that it was given, is false or has no full proof.
        note: Why it is not proved, or what it assumes.
        terms: The parts that sum to `value`, by name.
        trivial: A bound that needs no theory, for comparison; infinity if there is none.
        scale: The ε or α at which it was computed. It holds there and above; 0 if everywhere.
        is_lower: Whether it is a lower bound, and not an upper one.

    Examples:
        >>> bound = et.theory.eluder_bound(et.LinearClass(), torch.eye(3), epsilon=0.1)
        >>> bound.proved, bound.trivial, bound.vacuous
        (True, 3, True)
    """

    value: float
    source: str
    proved: bool = True
    note: str = ""
    terms: dict[str, float] = field(default_factory=dict)
    trivial: float = math.inf
    scale: float = 0.0
    is_lower: bool = False

    @property
    def vacuous(self) -> bool:
        """Whether it is no better than the trivial bound."""
        return self.value >= self.trivial

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        status = "proved" if self.proved else "not proved"
        if self.vacuous and self.trivial < math.inf:
            status += f", no better than the trivial {self.trivial:.6g}"
        return f"Bound({'at least ' * self.is_lower}{self.value:.6g}, {self.source}, {status})"


@dataclass(frozen=True, repr=False)
class Rate:
    """Growth as factor · variable^exponent · (log variable)^log_power, times an unknown constant.

    It cannot be turned into a number, because no value of it bounds anything.

    Attributes:
        variable: What grows, such as "T" or "1/noise".
        exponent: Its power.
        log_power: The power of its logarithm; None if the source leaves that open.
        source: The result that it comes from.
        factor: The known dependence on the problem, for comparing one problem with another.
        proved: False if that result is false or has no full proof.
        note: Why it is not proved, or what it assumes.

    Examples:
        >>> str(et.theory.covering_rate(dim=1, beta=5))
        '(1/alpha)^0.5, up to a constant and logarithms'
    """

    variable: str
    exponent: float
    log_power: float | None
    source: str
    factor: float = 1.0
    proved: bool = True
    note: str = ""

    def __str__(self) -> str:
        name = f"({self.variable})" if "/" in self.variable else self.variable
        parts = [f"{self.factor:.4g}"] * (self.factor != 1)
        parts += [f"{name}^{self.exponent:.4g}"] * (self.exponent != 0)
        parts += [f"(log {name})^{self.log_power:.4g}"] if self.log_power else []
        hidden = "a constant" if self.log_power is not None else "a constant and logarithms"
        return f"{' * '.join(parts) or '1'}, up to {hidden}"

    def __repr__(self) -> str:
        return f"Rate({self}; {self.source}{'' if self.proved else ', not proved'})"


def all_proved(*inputs: object) -> bool:
    return all(given.proved for given in inputs if isinstance(given, Bound))
