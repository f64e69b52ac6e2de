"""A design as a module, for users' own optimisers."""

import torch
from torch import Tensor, nn

from .._util.checks import TensorLike, as_number, as_points
from .._util.devices import for_float64
from .._util.seeds import make_generator
from .box import Box, region_of, require_columns


class PointSet(nn.Module):
    """A module whose one parameter, `points`, is a design. Calling it returns the points.

    Args:
        points: Where to start, shape (..., n, d). They are copied.
        box: Plain bounds. Each call first moves points that have left the box back onto its
            boundary, so that any optimiser does projected gradient steps.
        separation: Equal points get equal gradients and would never part, so repeats, at the
            start or in a corner of the box, are moved this far, as a share of its sides.
        seed: Seeds those offsets.

    Examples:
        >>> design = et.PointSet([[0.4], [0.6]], et.Box([0], [1]))
        >>> gain = et.InformationGain(et.kernels.RBF(1.0), noise=0.01)
        >>> optimizer = torch.optim.Adam(design.parameters(), lr=0.1)
        >>> for _ in range(20):
        ...     optimizer.zero_grad()
        ...     (-gain(design())).backward()
        ...     optimizer.step()
        >>> design().tolist()
        [[0.0], [1.0]]
    """

    _version = 1  # of the state dict
    lower: Tensor | None
    upper: Tensor | None

    def __init__(
        self, points: TensorLike, box: Box | None = None, *, separation: float = 1e-3, seed: int = 0
    ) -> None:
        super().__init__()
        start = as_points(points, "points").detach().clone()
        lower, upper = (None, None) if box is None else _inner_bounds(box, start)
        self.register_buffer("lower", lower)
        self.register_buffer("upper", upper)
        self._separation = as_number(separation, "separation", allow_zero=True)
        self._seed = seed
        self.points = nn.Parameter(_separated(start, lower, upper, self._separation, seed))

    def forward(self) -> Tensor:
        """Move any points that have left the box back into it.

        Returns:
            The parameter `points`, shape (..., n, d).
        """
        if self.lower is not None and self.upper is not None:
            with torch.no_grad():
                # Only when needed: writing would invalidate graphs from earlier calls.
                if ((self.points < self.lower) | (self.points > self.upper)).any():
                    limits = self.lower, self.upper, self._separation, self._seed
                    self.points.copy_(_separated(self.points, *limits))
        return self.points

    def extra_repr(self) -> str:
        return f"shape={tuple(self.points.shape)}, bounded={self.lower is not None}"


def require_bounds_only(box: Box) -> None:
    if not isinstance(box, Box):
        raise TypeError(f"box is {box!r}. Pass an et.Box.")
    if (region := region_of(box)).constrained or region.discrete:
        raise ValueError(
            f"box is {box}, but gradient steps keep to plain bounds only. Use maximize_gain for "
            "constraints, levels, steps and at_most."
        )


def _inner_bounds(box: Box, points: Tensor) -> tuple[Tensor, Tensor]:
    """The box's bounds in the points' dtype, rounded inwards."""
    require_bounds_only(box)
    if box.log:
        raise ValueError(
            f"box is {box}, but your optimiser would step in the points' own units. Give the "
            "PointSet logarithms and take their exp, or use DesignModule or maximize_gain."
        )
    require_columns(box, points, "points")
    lower, upper = box.lower.to(points, copy=True), box.upper.to(points, copy=True)
    lower = torch.where(lower < box.lower.to(lower.device), lower.nextafter(upper), lower)
    return lower, torch.where(upper > box.upper.to(upper.device), upper.nextafter(lower), upper)


def _separated(
    points: Tensor, lower: Tensor | None, upper: Tensor | None, separation: float, seed: int
) -> Tensor:
    if points.numel() == 0:
        return points
    if lower is not None and upper is not None:
        points, sides = points.clamp(lower, upper), upper - lower
    else:
        spread = points.amax(-2, keepdim=True) - points.amin(-2, keepdim=True)
        sides = torch.where(spread > 0, spread, 1.0)
    offsets = torch.rand(points.shape, generator=make_generator(seed), dtype=torch.float64) * 2 - 1
    offsets = offsets.to(points.dtype).to(points.device) * separation * sides
    if lower is not None and upper is not None:  # bounce off the boundary
        offsets = torch.where(
            (points + offsets < lower) | (points + offsets > upper), -offsets, offsets
        )
    wide = for_float64(points).double()
    distances = torch.cdist(wide, wide, compute_mode="donot_use_mm_for_euclid_dist")
    repeats = (distances == 0).tril(-1).any(-1, keepdim=True).to(points.device)
    return torch.where(repeats, points + offsets, points)
