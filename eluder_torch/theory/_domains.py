"""The little that closed forms need to know about a domain, and about a dimension."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from .._dimension.function_class import FunctionClass, require_domain
from .._dimension.result import EluderDimension
from .._dimension.sizes import Extent, largest_norm
from .._domain.box import Box, region_of
from .._domain.listing import finite_points
from .._util.checks import TensorLike, as_count, as_number, as_scale
from ._results import Bound


@dataclass(frozen=True)
class Ball:
    """The domain of all feature vectors up to a norm: {x : ‖x‖ ≤ radius}.

    Attributes:
        dim: How many entries they have.
        radius: The bound on their Euclidean norm.

    Examples:
        >>> et.theory.Ball(dim=3, radius=2)
        Ball(dim=3, radius=2.0)
    """

    dim: int
    radius: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_count(self.dim, "dim", least=1))
        object.__setattr__(self, "radius", as_scale(self.radius, "radius"))


Domain: TypeAlias = TensorLike | Box | Ball | None
Dimension: TypeAlias = float | Bound | EluderDimension


def extent_of(function_class: FunctionClass, domain: Domain) -> Extent:
    require_domain(function_class, domain)
    if domain is None:
        return Extent(0, 0.0, function_class._own_points or 0)
    if isinstance(domain, Box) and (listed := finite_points(region_of(domain))) is not None:
        domain = listed
    if isinstance(domain, Ball):
        return Extent(domain.dim, domain.radius, math.inf)
    if isinstance(domain, Box):
        return Extent(domain.dim, largest_norm(domain), math.inf)
    points = function_class._inputs(domain, "domain")
    return Extent(math.prod(points.shape[1:]), largest_norm(points), len(points), points)


def as_dimension(dimension: Dimension, epsilon: float) -> float:
    """An upper bound on the eluder dimension at `epsilon`."""
    if isinstance(dimension, EluderDimension):
        dimension = Bound(dimension.upper, "a bracket", scale=dimension.epsilon)
    return as_size(dimension, "dimension", epsilon)


def as_size(value: float | Bound, name: str, scale: float = math.inf) -> float:
    """An upper bound, from 0 to infinity, that holds at `scale`."""
    if isinstance(value, Bound):
        if value.is_lower:
            raise ValueError(f"{name} is {value}, a lower bound. Pass an upper bound.")
        if value.scale > scale * (1 + 1e-12):
            raise ValueError(
                f"{name} was computed at the scale {value.scale:g}, but this bound needs it at "
                f"{scale:g} or below. Compute it again."
            )
        value = value.value
    return math.inf if value == math.inf else as_number(value, name, allow_zero=True)
