"""What can be proved about a kernel over a whole box."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Envelope(NamedTuple):
    """What is proved about a kernel on a box."""

    least: float  # k(x, x) is at least this
    most: float  # and at most this
    columns: Tensor  # which columns it depends on
    error: Callable[[Tensor], Tensor]  # from a cell's sides to the interpolation error along each
    drift: float  # how far the feature map moves when a point is rounded to float64


def column_mask(dims: Tensor | None, point: Tensor) -> Tensor:
    mask = torch.full_like(point, dims is None, dtype=torch.bool)
    return mask if dims is None else mask.index_fill(0, dims, True)


def unbounded_along(columns: Tensor, sides: Tensor) -> Tensor:
    """The interpolation error where nothing is known: infinite unless the cell is flat there."""
    return torch.zeros_like(sides).masked_fill((sides > 0) & columns, math.inf)
