"""The numbers that describe a domain and a class to the closed forms in `et.theory`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._domain.box import Box, region_of


class Extent(NamedTuple):
    dim: int
    norm: float
    size: float  # how many points; infinity for a region
    points: Tensor | None = None


class Potential(NamedTuple):
    """The q, m and a of the bound q·m·E·log[m·(1 + a²)] + 1, from one of Osband's propositions."""

    proposition: int
    dims: float
    spread: float
    ratio: float
    flaw: str = ""  # why it is not proved


class Cover(NamedTuple):
    """A class is covered by listing its `members`, or else as a ball of parameters."""

    parameters: float  # how many matter
    reach: float  # how far a function can be from the ball's centre
    outputs: int | None  # None if not known
    members: int | None = None


def largest_norm(domain: Tensor | Box) -> float:
    """A bound on ‖x‖ over the domain."""
    if isinstance(domain, Box):
        lower, upper = region_of(domain).implied
        domain = torch.maximum(lower.abs(), upper.abs())[None]
    largest = float(domain.abs().max()) if domain.numel() else 0.0
    # Scaled first, since squares can underflow.
    return largest * float((domain.double() / largest).norm(dim=-1).max()) if largest else 0.0
