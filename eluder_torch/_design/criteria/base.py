"""All that a search knows about a criterion."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._covariance.forms import Covariance
from ..._domain.envelope import Envelope, envelope_of
from ..._domain.limits import Limits
from ..._domain.region import Region
from ..._util.clock import Clock
from ..bounds.certificate import Certificate
from ..bounds.weighted import Form
from ..pool import Observed, Pool, State

C = TypeVar("C", bound="Criterion")


class Entries(NamedTuple):
    """The float64 entries that a search holds."""

    factor: int = 0  # for each candidate, growing with the picks
    derived: int = 0  # for each candidate, from its point alone
    swaps: int = 0  # for each candidate, while swaps are scored
    fixed: int = 0  # whatever the pool
    result: int = 0  # to score the finished design


class SetScorer(NamedTuple):
    """`values` takes candidates (designs, t) and how often each is picked, and errs by `error`."""

    values: Callable[[Tensor, Tensor], Tensor]
    error: float


@dataclass(frozen=True, eq=False)
class Criterion(ABC):
    """Scores sets, and through a `State` additions and swaps. Its traits allow certificates."""

    covariance: Covariance
    given: Observed

    # Its states know each increment and every swap, and it ignores the order of the points.
    incremental: ClassVar[bool] = False
    # Increments never rise, so greedy may keep shortlists, and its increments give a bound.
    submodular: ClassVar[bool] = False
    # It is concave in fractional picks, and no pick adds more than its information gain alone.
    concave: ClassVar[bool] = False

    @abstractmethod
    def value(self, x: Tensor, noise: Tensor) -> Tensor:
        """Of designs (..., n, d), with a gradient where it has one."""

    @abstractmethod
    def state(self, pool: Pool, capacity: int) -> State: ...

    @abstractmethod
    def work(self, rows: Tensor, size: int, candidates: int) -> float: ...

    @property
    def histories(self) -> list[Observed]:
        """What each factor of its states starts from."""
        return [self.given]

    @property
    def copies(self) -> int:
        """How many covariances it has for each pair of points."""
        return 1

    def increments(self, x: Tensor, noise: Tensor) -> Tensor:
        """What each point of a design adds to those before it; NaN unless `incremental`."""
        return x.new_full((len(x),), math.nan)

    def pool(
        self,
        points: Tensor,
        noise: Tensor | float,
        *,
        check: bool = True,
        prior: Tensor | None = None,
    ) -> Pool:
        """`points` are float64 unless `in_place`. If not `check`, others like them were checked.

        `prior`, from an earlier pool with these points, may save working it out again.
        """
        ones = points.new_ones(()).expand(len(points))
        return Pool(self, points, points, ones, ones)

    def embed(self, x: Tensor) -> Tensor:
        """The `rows` that a pool would have for these points."""
        return x

    def in_place(self, like: Tensor) -> bool:
        """Whether greedy can read points like these in their own dtype, with no copy."""
        return False

    def entries(self, like: Tensor, size: int) -> Entries:
        return Entries()

    @property
    def local(self) -> bool:
        """Whether a pick lowers mainly the scores of its neighbours."""
        return False

    def quick_mode(self) -> Any:
        """The cheapest context without gradients in which it may be called."""
        return torch.no_grad()

    def after(self: C, picks: Observed) -> C:
        """`incremental`: the criterion for further points, once these are picked."""
        return replace(self, given=self.given.joined(picks))

    def set_scorer(self, pool: Pool, size: int) -> SetScorer | None:
        """For trying every design on a small pool; None if that would prove nothing."""
        return None

    def sharper_form(self, rows: Tensor, size: float) -> Form | None:
        """`concave`: a relaxation that is tighter, and dearer, than its own for such designs."""
        return None

    def further_certificates(
        self, pool: Pool, limits: Limits, picks: list[int], clock: Clock
    ) -> Iterator[tuple[Certificate, str]]:
        """Any others, each with its name, for designs like `picks`."""
        return iter(())

    def envelope(self, box: Region) -> Envelope | None:
        """`concave`: what carries its certificates from a sample to a whole box."""
        return envelope_of(self.covariance, box)

    def ceiling(self, size: int) -> tuple[Tensor | float, str]:
        """What no design of 1, 2, …, size points exceeds, wherever they lie, and why."""
        return math.inf, "none"
