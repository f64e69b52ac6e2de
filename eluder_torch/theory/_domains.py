"""The little that closed forms need to know about a domain, and about a dimension."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import Tensor

from .._dimension.api import largest_norm
from .._dimension.classes import FiniteClass, FunctionClass, require_class, require_no_domain
from .._dimension.parametric import GeneralizedLinearClass, NetworkClass
from .._dimension.result import EluderDimension
from .._domain.box import Box
from .._domain.sampling import finite_points
from .._util.checks import TensorLike, as_count, as_number, as_points, as_scale
from ._results import Bound


@dataclass(frozen=True)
class Ball:
    """The domain of all feature vectors with `dim` entries and norm at most `radius`."""

    dim: int
    radius: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_count(self.dim, "dim", least=1))
        object.__setattr__(self, "radius", as_scale(self.radius, "radius"))


Domain: TypeAlias = TensorLike | Box | Ball | None
Dimension: TypeAlias = float | Bound | EluderDimension


class Extent(NamedTuple):
    dim: int
    norm: float
    size: float  # how many points; infinity for a region
    points: Tensor | None


def extent_of(function_class: FunctionClass, domain: Domain) -> Extent:
    require_class(function_class)
    if isinstance(function_class, FiniteClass):
        require_no_domain(domain)
        return Extent(0, 0.0, function_class.values.shape[1], None)
    if domain is None:
        raise TypeError("domain is None. Pass points, an et.Box or an et.theory.Ball.")
    if isinstance(domain, Box) and (listed := finite_points(domain)) is not None:
        domain = listed
    if isinstance(domain, Ball):
        extent = Extent(domain.dim, domain.radius, math.inf, None)
    elif isinstance(domain, Box):
        extent = Extent(domain.dim, largest_norm(domain), math.inf, None)
    elif isinstance(function_class, NetworkClass):
        extent = Extent(0, 0.0, len(function_class._inputs(domain, "domain")), None)
    else:
        points = as_points(domain, "domain", batched=False).detach().double()
        extent = Extent(points.shape[1], largest_norm(points), len(points), points)
    if isinstance(function_class, GeneralizedLinearClass):
        function_class._check_slopes(extent.norm)
    return extent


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
