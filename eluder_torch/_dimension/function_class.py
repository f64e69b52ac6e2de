"""What the dimension, the theory and the agents ask of a function class.

The defaults serve a user's class, which has only `width`. The built-in classes override them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._design.arguments import gain_problem
from .._domain.box import Box
from .._domain.rows import first_occurrences
from .._util.checks import TensorLike, as_points
from .searches.by_width import WidthWitness, grow_by_width
from .searches.findings import Findings, Search
from .sizes import Cover, Extent, Potential
from .witness import Witness

_MOST_BOX_POINTS = 512  # each step looks at every candidate again
_THOROUGH_RESTARTS = 4


class Regression(ABC):
    """A class on weighted points, for any number of targets. Distances are weighted squares."""

    exact = True  # whether `fit` finds the true minimiser
    rounding = 1e-7  # of the fitted values, relative to their norm

    @abstractmethod
    def fit(self, y: Tensor) -> Tensor:
        """The member nearest to y (n, outputs), in a form that only this object reads."""

    def refit(self, y: Tensor) -> Tensor:
        """The same for one of a run of similar targets, which a local search can exploit."""
        return self.fit(y)

    @abstractmethod
    def at(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """From a fitted member to its values at x, shape (m, outputs)."""

    @abstractmethod
    def set_widths(self, member: Tensor, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        """Lower and upper ends of the width at x of the members within β of a fitted one."""

    @abstractmethod
    def pair_widths(self, x: Tensor, level: float) -> Tensor:
        """The largest gap at x between two members that are within `level` of each other."""

    @abstractmethod
    def sensitivities(self, beta: float) -> Tensor:
        """At each point, the largest squared gap of a pair over max(their distance, β)."""

    @abstractmethod
    def gain(self, span: float) -> float:
        """The information gain of the points, for values whose range is `span`."""

    def complexity(self, gain: float) -> float:
        """What β pays for the size of the class."""
        return gain


class FunctionClass:
    """A set of functions. Subclass it, and define `width`, to measure your own.

    `eluder_dimension` then finds a sequence on a pool or a `Box`, and on a pool the number of
    different points is the upper end. The lower end is only as right as your `width`. Covering
    numbers, confidence sets and F-LSVI need more than a width, and raise a `TypeError`.

    Attributes:
        outputs: How many values a function has at a point.

    Examples:
        >>> class Tables(et.FunctionClass):  # any value in [0, 1] at each point
        ...     def width(self, x, given, epsilon):
        ...         visits = (x[:, None] == given).all(-1).sum(1).double()
        ...         return (epsilon / visits.sqrt()).clamp_max(1)
        >>> et.eluder_dimension(Tables(), [0, 1, 1, 2], epsilon=0.5).lower
        3
    """

    outputs: int = 1
    _STORED_AS = "FunctionClass"  # in saved results
    _KEEPS_MEMORY_LIMIT = False
    _own_points: int | None = None  # how many, for a class that takes no domain

    def width(self, x: Tensor, given: Tensor, epsilon: float) -> Tensor:
        """Return how far two functions of the class can differ at `x`, if they agree on `given`.

            w(x) = sup{‖f(x) − g(x)‖ : f, g in the class, Σ ‖f(xᵢ) − g(xᵢ)‖² ≤ ε²}

        Your own may return less than that, which can only shorten the sequence, but never more. It
        is called with float64 tensors on the domain's device.

        Args:
            x: Query points, shape (m, d). Each is taken on its own.
            given: The history, shape (n, d), where n may be 0.
            epsilon: How closely the two functions agree on the history, in Euclidean norm.

        Returns:
            The widths, shape (m,).
        """
        raise TypeError(f"{type(self).__name__} has no width. Define width(x, given, epsilon).")

    def _inputs(self, x: TensorLike, name: str) -> Tensor:
        """Checked points, in the form that the other methods take."""
        return as_points(x, name, batched=False).detach().double()

    def _inputs_like(self, x: TensorLike | None, name: str, other: Tensor) -> Tensor:
        points = other[:0] if x is None else self._inputs(x, name).to(other.device)
        if len(points) and points.shape[1:] != other.shape[1:]:
            raise ValueError(
                f"{name} has shape {tuple(points.shape)}, but the other points have "
                f"{tuple(other.shape)}. Give both the same columns."
            )
        return points if len(points) else other[:0]

    def _output_count(self, x: Tensor) -> int:
        return self.outputs

    def _bracket(self, domain: Any, search: Search) -> Findings:
        if not isinstance(domain, Box):
            return self._longest(self._inputs(domain, "domain"), True, search)
        space = gain_problem(domain, None, 1.0, search.generator)
        return self._longest(self._inputs(space.pool.points, "domain"), space.box is None, search)

    def _longest(self, x: Tensor, whole: bool, search: Search) -> Findings:
        """The best of several sequences in x, which is the `whole` domain or a sample of it."""
        usable = distinct_points(x, whole)
        picks, witness = self._grow(x[usable], search, 0.0)
        usual = _THOROUGH_RESTARTS if search.effort == "thorough" else 0
        restarts = usual if search.restarts is None else search.restarts
        for _ in range(restarts if len(picks) < len(usable) else 0):
            other = self._grow(x[usable], search, 0.5)
            picks, witness = max((picks, witness), other, key=lambda found: len(found[0]))
        uppers = {"pool size": len(usable)} if whole else {"none": math.inf}
        return Findings(x[usable[picks]], usable[picks], witness, {**uppers})

    def _grow(self, x: Tensor, search: Search, shuffle: float) -> tuple[list[int], Witness]:
        return grow_by_width(self, x, search, shuffle)

    def _read_witness(self, stored: dict[str, Any], points: Tensor) -> Witness:
        return WidthWitness(stored["widths"])

    def _fingerprint(self, witness: Any, probe: Tensor) -> list[Tensor]:
        """Numbers that tell classes apart, as a witness cannot: it holds in any larger class.

        None are needed here, where the only upper bound holds for every class.
        """
        return [probe.new_zeros(0)]

    def _potential(self, extent: Extent, epsilon: float, as_printed: bool) -> Potential | None:
        """The closed form for the eluder dimension, if there is one."""
        return None

    def _cover(self, extent: Extent) -> Cover:
        raise self._lacks("covering numbers", "Give et.theory.Family a log_cover of your own")

    def _regression(self, x: Tensor, weights: Tensor, generator: torch.Generator) -> Regression:
        raise self._lacks("least squares", "Write the functions as a FiniteClass or NetworkClass")

    def _member_values(self, member: Any, x: Tensor) -> Tensor | None:
        """The values at x of a member that a user names; None if it is outside the class."""
        raise TypeError(f"member must be a function of the points for {self}. Pass one.")

    def _lacks(self, what: str, remedy: str) -> TypeError:
        return TypeError(
            f"function_class is a {type(self).__name__}, and its width alone does not give {what}. "
            f"{remedy}, or use another built-in class."
        )


def distinct_points(x: Tensor, whole: bool) -> Tensor:
    """Indices of the first of each group of equal points; of a box's sample, only the first few."""
    usable = first_occurrences(x.flatten(1) if x.ndim > 1 else x[:, None]).nonzero()[:, 0]
    return usable if whole else usable[:_MOST_BOX_POINTS]


def require_class(function_class: object) -> None:
    if not isinstance(function_class, FunctionClass):
        raise TypeError(
            f"function_class is a {type(function_class).__name__}. Pass et.RKHSBall, FiniteClass, "
            "LinearClass, QuadraticClass, GeneralizedLinearClass, NetworkClass, or an instance of "
            "your own subclass of et.FunctionClass."
        )


def require_domain(function_class: FunctionClass, domain: object) -> None:
    require_class(function_class)
    name, own = type(function_class).__name__, function_class._own_points is not None
    if own and domain is not None:
        raise ValueError(f"A {name} has its own points, so domain must be None. Drop it.")
    if domain is None and not own:
        raise TypeError(f"domain is None, but {name} needs one. Pass candidates or a Box.")
