"""What every search for a bracket is given, and what it hands back."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._util.clock import Clock
from ..witness import Witness

Effort = Literal["quick", "default", "thorough"]
EFFORTS: tuple[Effort, ...] = ("quick", "default", "thorough")


class Search(NamedTuple):
    epsilon: float
    restarts: int | None
    generator: torch.Generator
    clock: Clock
    effort: Effort = "default"


class Findings(NamedTuple):
    """A proved sequence, and upper bounds by their certificates' names. Ties go to the first."""

    points: Tensor
    indices: Tensor
    witness: Witness
    uppers: dict[str, int | float]
    theorem_lower: int | None = None
    larger_epsilon: float | None = None  # the sequence's ε′, if that is not ε
