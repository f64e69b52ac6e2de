"""Grow an eluder sequence for a user's class, of which only `width` is known."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..._util.checks import TensorLike, as_tensor, first_entry
from ..witness import Witness
from .findings import Search


class HasWidth(Protocol):
    def width(self, x: Tensor, given: Tensor, epsilon: float) -> Tensor: ...


def _ask(kind: HasWidth, x: Tensor, given: Tensor, epsilon: float) -> tuple[Tensor, float]:
    """The checked widths, and how far above ε one must be not to be a tie in their precision."""
    name = f"{type(kind).__name__}.width(x, given, epsilon)"
    with torch.enable_grad():  # it may run a gradient search of its own
        answer = kind.width(x.clone(), given.clone(), epsilon)
    widths = as_tensor(answer, name).detach()
    if widths.shape != (len(x),) or "bool" in str(getattr(answer, "dtype", "")):
        raise ValueError(
            f"{name} gave {getattr(answer, 'dtype', 'numbers')} of shape {tuple(widths.shape)} "
            f"for {len(x)} points. Return one width for each, of shape ({len(x)},)."
        )
    margin = epsilon * torch.finfo(widths.dtype).eps ** (1 / 3)
    if (bad := ~(widths >= -margin)).any():
        raise ValueError(f"{first_entry(widths, bad, name)}. Return widths of 0 or more.")
    return widths.to(x), margin


@dataclass(frozen=True, eq=False, repr=False)
class WidthWitness(Witness):
    widths: Tensor
    _STORED = ("widths",)

    def __call__(self, x: TensorLike) -> Tensor:
        raise TypeError("A class that has only width names no functions. Read witness.widths.")

    def _proves(self, function_class: HasWidth, points: Tensor, epsilon: float) -> bool:
        steps = range(len(points))
        answers = (_ask(function_class, points[t : t + 1], points[:t], epsilon) for t in steps)
        return all(width.item() > epsilon + margin / 2 for width, margin in answers)


def grow_by_width(
    kind: HasWidth, x: Tensor, search: Search, shuffle: float
) -> tuple[list[int], Witness]:
    """Always take the narrowest independent candidate; `shuffle` blurs that order."""
    epsilon, alive = search.epsilon, torch.arange(len(x), device=x.device)
    picks: list[int] = []
    reached: list[float] = []
    with search.clock.bar("sequence", None) as advance:
        while len(alive) and not search.clock.expired():
            widths, margin = _ask(kind, x[alive], x[picks], epsilon)
            independent = widths > epsilon + margin
            # The last pick is asked about once more, which shows up a width that is too large.
            if picks and independent[repeat := alive == picks[-1]].any():
                raise ValueError(
                    f"{type(kind).__name__}.width gave {widths[repeat].item():g} at a point of "
                    f"given, where no width can exceed epsilon={epsilon:g}. Return the width or "
                    "less: an upper bound on it proves nothing."
                )
            alive, widths = alive[independent], widths[independent]  # the rest stay dependent
            if len(alive):
                blur = torch.rand(len(alive), generator=search.generator).to(x) * shuffle
                narrowest = ((widths - epsilon).clamp_max(math.exp(700)) * blur.exp()).argmin()
                picks.append(int(alive[narrowest]))
                reached.append(widths[narrowest].item())
                advance(1)
    return picks, WidthWitness(x.new_tensor(reached))
