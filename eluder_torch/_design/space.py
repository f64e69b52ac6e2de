"""A pool or a box behind one face, for searches whose answer is a bracket."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, as_scalar_covariance
from .._domain.box import Box, region_of
from .._domain.limits import Limits
from .._domain.listing import finite_points
from .._domain.region import Region
from .._domain.sampling import Sampler
from .._util.checks import TensorLike, as_noise, as_number, as_points, result_dtype
from .bounds.box_bound import BoxRelaxation
from .bounds.relaxation import Relaxation
from .criteria.base import Criterion
from .criteria.gain import Gain
from .pool import Observed, Pool

_BOX_SAMPLE = 8192


@dataclass(frozen=True, eq=False)
class Space:
    """`pool` is the whole domain if `box` is None, and otherwise a sample of it."""

    criterion: Criterion
    pool: Pool
    box: Region | None
    dtype: torch.dtype

    def relaxation(
        self, pool: Pool, limits: Limits, picks: list[int], generator: torch.Generator
    ) -> Relaxation:
        """Certificates for the whole domain. On a box they always allow repeats."""
        if self.box is None:
            return Relaxation(pool, limits, picks, generator)
        return BoxRelaxation(self.box, self.criterion, pool, picks, generator)


def check_space(
    domain: TensorLike | Box, kernel: Kernel | None, noise: TensorLike, generator: torch.Generator
) -> Space:
    box, points = None, None
    if isinstance(domain, Box):
        region = region_of(domain).tightened()
        noise, dtype = as_number(noise, "noise (on a Box)"), region.dtype
        if (points := finite_points(region)) is None:
            box, points = region, Sampler(region, generator).draw(_BOX_SAMPLE).to(dtype)
    else:
        points = as_points(domain, "domain", batched=False).detach()
        dtype = result_dtype(points)
    variances: Tensor = as_noise(noise, "noise", points, batched=False).detach()
    points = points.double()
    criterion = Gain(as_scalar_covariance(kernel, points), Observed(points[:0], variances[:0]))
    return Space(criterion, criterion.pool(points, variances), box, dtype)
