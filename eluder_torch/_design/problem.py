"""A design problem: what to maximise, where, with how many points and within which limits."""

import functools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._domain.limits import Limits
from .._domain.region import Region
from .bounds.box_bound import BoxRelaxation
from .bounds.relaxation import Relaxation
from .criteria.base import Criterion, Pool
from .sparse import SparseRows


@dataclass(frozen=True, eq=False)
class Problem:
    """What every search takes. `arguments.py` builds it, and a part of a problem is one too."""

    criterion: Criterion
    points: Tensor  # the candidates as they came, perhaps on disk; or some points of `box`
    noise: Tensor  # one variance, or one a candidate
    barred: Tensor  # which candidates no design may hold
    dtype: torch.dtype  # in which the user gets points
    size: int = 0
    limits: Limits = field(default_factory=Limits)
    box: Region | None = None  # the domain, if `points` are not all of it
    start: Tensor | None = None  # a design to improve on: points of `box`, or else indices
    ruled_out: dict[str, int] = field(default_factory=dict)  # how many are barred, by reason
    indices: Tensor | None = None  # in a part: the candidates' indices in the whole
    indexed: bool = True  # whether those mean anything to the user, as they do not on a Box
    sparse: SparseRows | None = None  # the rows, if `points` are only their numbers

    @functools.cached_property
    def pool(self) -> Pool:
        """Every candidate, ready to be scored. They must be in float64, or `in_memory`."""
        return self.criterion.pool(self.points, self.noise)

    def allowed(self) -> Tensor:
        return (~self.barred).nonzero()[:, 0]

    def part(self, members: Tensor | list[int]) -> "Problem":
        """The same problem on some of the allowed candidates, in float64."""
        members = torch.as_tensor(members, dtype=torch.long, device=self.points.device)
        return replace(
            self,
            points=self.points.index_select(0, members).double(),
            noise=self.noise.expand(len(self.points))[members],
            barred=self.barred.new_zeros(len(members)),
            limits=self.limits.subset(members),
            ruled_out={},
            indices=members if self.indices is None else self.indices[members],
        )

    def in_memory(self, *, greedy: bool = False) -> "Problem":
        """The part that holds every allowed candidate."""
        if self.used_in_place(greedy=greedy):
            return replace(self, indices=self.allowed())
        return self.part(self.allowed())

    def used_in_place(self, *, greedy: bool) -> bool:
        """Whether `in_memory` copies no points. Greedy alone can widen them in chunks."""
        like = self.points[:0]
        narrow = greedy and self.criterion.in_place(like)
        return not any(self.ruled_out.values()) and (narrow or like.dtype == torch.float64)

    def positions(self, indices: Tensor) -> list[int]:
        """Where candidates of the whole are in this part, whose members must be in order."""
        assert self.indices is not None
        return torch.searchsorted(self.indices, indices).tolist()

    def relaxation(
        self, pool: Pool, limits: Limits, picks: list[int], generator: torch.Generator
    ) -> Relaxation:
        """Certificates for the whole domain. On a box they always allow repeats."""
        if self.box is None:
            return Relaxation(pool, limits, picks, generator)
        return BoxRelaxation(self.box, self.criterion, pool, picks, generator)
