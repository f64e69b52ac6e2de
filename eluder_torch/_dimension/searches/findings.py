"""What every search for a bracket is given, and what it hands back."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._util.clock import Clock
from ..witness import Witness

Effort = Literal["quick", "default", "thorough"]
EFFORTS: tuple[Effort, ...] = ("quick", "default", "thorough")
Uppers = dict[str, int | float]  # by their certificates' names


class Search(NamedTuple):
    epsilon: float
    restarts: int | None
    generator: torch.Generator
    clock: Clock
    effort: Effort = "default"

    def stages(self) -> list["Search"]:
        """This search at each effort up to its own."""
        return [self._replace(effort=e) for e in EFFORTS[: EFFORTS.index(self.effort) + 1]]


def tighten(uppers: Uppers, others: Uppers) -> None:
    """Keep the least bound of each certificate."""
    for name, bound in others.items():
        uppers[name] = min(bound, uppers.get(name, bound))


class Findings(NamedTuple):
    """A proved sequence, and upper bounds, among which ties go to the first."""

    points: Tensor
    indices: Tensor
    witness: Witness
    uppers: Uppers
    theorem_lower: int | None = None
    larger_epsilon: float | None = None  # the sequence's ε′, if that is not ε
