"""Linear functions through a link of bounded slope."""

import reprlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._design.arguments import gain_problem
from .._dimension.function_class import distinct_points
from .._dimension.searches.findings import Findings, Search, tighten
from .._dimension.sizes import Cover, Extent, Potential, largest_norm
from .._dimension.upper import certified_uppers
from .._dimension.width import width_unit
from .._domain.box import Box
from .._util.checks import as_scale, as_tensor
from .matrix import MatrixClass, Norm


def _zeros_for(link: Callable[[Tensor], Tensor], *shape: int) -> Tensor:
    """On the device of the link's parameters, if it has any."""
    held = next(link.parameters(), None) if isinstance(link, nn.Module) else None
    return torch.zeros(shape, dtype=torch.float64, device=None if held is None else held.device)


class GeneralizedLinearClass(MatrixClass):
    """x ↦ link(θ·x), with θ as in `LinearClass`.

    Args:
        link: An increasing, differentiable torch function, applied to each output.
        slopes: The least and the greatest slope of `link` where θ·x can reach. Upper bounds rely on
            them. They are checked on a grid, which catches a mistake but is no proof.
        radius: The bound on θ.
        outputs: The number of outputs.
        norm: "frobenius" or "spectral".

    Examples:
        >>> logistic = et.GeneralizedLinearClass(torch.sigmoid, (0.19, 0.25))
        >>> et.eluder_dimension(logistic, torch.eye(3), epsilon=0.1).lower
        3
    """

    _STORED_AS = "GeneralizedLinearClass"

    def __init__(
        self,
        link: Callable[[Tensor], Tensor],
        slopes: tuple[float, float],
        radius: float = 1.0,
        *,
        outputs: int = 1,
        norm: Norm = "frobenius",
    ) -> None:
        super().__init__(radius, outputs=outputs, norm=norm)
        if not callable(link):
            raise TypeError(f"link is {reprlib.repr(link)}. Pass a function, such as torch.tanh.")
        ends = [as_scale(end, "slopes") for end in as_tensor(slopes, "slopes").reshape(-1)]
        if len(ends) != 2 or ends[0] > ends[1]:
            raise ValueError(f"slopes is {slopes!r}. Pass (least, greatest).")
        try:
            with torch.inference_mode(False), torch.enable_grad():
                link(_zeros_for(link, 2, self.outputs).requires_grad_())
        except (RuntimeError, TypeError) as error:
            raise TypeError(
                f"link failed on a float64 tensor: {error} Pass a torch function, such as "
                "torch.tanh, or a module in float64."
            ) from error
        self.link, self.slopes = link, (ends[0], ends[1])

    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self.link(super()._evaluate(parameters, x))

    def _check_slopes(self, feature_norm: float) -> None:
        reach = self.radius * feature_norm
        grid = torch.linspace(-reach, reach, 2001, out=_zeros_for(self.link, 2001))
        values = self.link(grid[:, None].expand(-1, self.outputs))
        rises, step = values.diff(dim=0), reach / 1000
        error = 1e-14 * values.abs().max() + 1e-9 * rises.abs()
        least, greatest = self.slopes
        if not ((rises + error >= least * step) & (rises - error <= greatest * step)).all():
            raise ValueError(
                f"slopes is {self.slopes}, but on [{-reach:.4g}, {reach:.4g}] the link's slope "
                f"runs from {rises.min() / step:.4g} to {rises.max() / step:.4g}. Widen slopes."
            )

    def _bracket(self, domain: Any, search: Search) -> Findings:
        least, condition = self.slopes[0], self.slopes[1] / self.slopes[0]
        # Agreement within ε means agreement within ε/slope before the link.
        unit = width_unit(search.epsilon / least, self.radius)
        space = gain_problem(domain, None, unit, search.generator)
        x, whole = space.pool.points, space.box is None
        self._check_slopes(largest_norm(domain if isinstance(domain, Box) else x))
        with search.clock.share(0.7):
            found = self._longest(x, whole, search)
        usable = distinct_points(x, whole)
        pool, picks = space.pool.subset(usable), torch.searchsorted(usable, found.indices).tolist()
        for stage in search.stages():
            if len(picks) < min(found.uppers.values()):
                tighten(found.uppers, certified_uppers(space, pool, picks, stage, condition))
        return found

    def _width_ceilings(self, x: Tensor, given: Tensor, epsilon: float) -> Tensor:
        self._check_slopes(largest_norm(torch.cat([given, x])))
        return self.slopes[1] * super()._width_ceilings(x, given, epsilon / self.slopes[0])

    def _settings(self) -> list[float]:
        return [*super()._settings(), *self.slopes]

    def _potential(self, extent: Extent, epsilon: float, as_printed: bool) -> Potential:
        self._check_slopes(extent.norm)
        least, greatest = self.slopes
        squared, ratio = (greatest / least) ** 2, 2 * extent.norm * self.radius / epsilon
        if as_printed:
            flaw = "It is false for a steep link: it ignores the link's scale."
            return Potential(4, extent.dim, squared * (4 * self.outputs - 2) + 1, ratio, flaw)
        return Potential(4, extent.dim, 2 * squared + 1, least * ratio)

    def _cover(self, extent: Extent) -> Cover:
        self._check_slopes(extent.norm)
        reach = self.slopes[1] * self.radius * extent.norm
        return Cover(self.outputs * extent.dim, reach, self.outputs)
