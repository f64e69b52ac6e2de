"""What least squares in a class offers to confidence sets and to F-LSVI."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor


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
