"""The kernel for a domain about which nothing is known, and what is expected of its parameters."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._covariance.extra_kernels import Categorical, Transformed
from ..._covariance.recognise import Kernel
from ..._covariance.typed import ENDLESS
from ...kernels import Matern, Product
from .domain import SAME, Domain

NOISE_SHARE, NOISE_SPREAD = 1e-3, 3.0  # of the values' variance; of its logarithm
_LENGTH = 0.25  # the usual lengthscale, as a share of a side, times the root of the dimension
_SPREADS = {"raw_lengthscale": 0.75, "raw_outputscale": 1.5, "raw_correlation": 1.5}
_BELOW_LOG_RANGE = 1e-3  # a told 0 counts as this share of a log column's lower bound


def _with_logarithms(floors: dict[int, float], rows: Tensor) -> Tensor:
    columns = enumerate(rows.unbind(-1))
    return torch.stack([x.clamp_min(floors[c]).log() if c in floors else x for c, x in columns], -1)


class DomainPrior:
    """A Matérn 5/2 kernel with a lengthscale for each column, times one factor for each category.

    Its parameters are log-normal about the size of the domain and the variance of the values.
    """

    def __init__(self, domain: Domain, context_dim: int, categorical: list[int]) -> None:
        box, width = domain.box, domain.dim + context_dim
        named = set(categorical)
        self._ordered = [column for column in range(width) if column not in named]
        self._sides = torch.nn.functional.pad(domain.sides(), (0, context_dim))
        self.dimension = int((self._sides > 0).sum())
        self._floors, levels = {}, {} if box is None else box.levels
        if box is not None:
            self._floors = {c: _BELOW_LOG_RANGE * box.lower[c].item() for c in box.log}
        # A box does not say whether 0, 1, 2, … are amounts or codes, so they get both factors.
        codes = {c for c, v in levels.items() if len(v) > 2 and v.tolist() == [*range(len(v))]}
        self._unordered = sorted(named | codes)

    def scaled(self, rows: Tensor) -> Tensor:
        return _with_logarithms(self._floors, rows) if self._floors else rows

    def on_rows(self, kernel: Kernel) -> Kernel:
        """A kernel on `scaled` rows, as one on the user's own."""
        logarithms = functools.partial(_with_logarithms, self._floors)
        return Transformed(logarithms, kernel) if self._floors else kernel

    def on_scaled(self, kernel: Any) -> Any:
        """The reverse of `on_rows`."""
        return kernel.kernel if self._floors else kernel

    def centre(self, rows: Tensor, variance: float) -> Kernel:
        """The likeliest kernel on `scaled` rows. Where the domain has no extent, `rows` give it."""
        sides, otherwise = self._sides, torch.ones_like(self._sides)
        if len(rows):
            low, high = self.scaled(rows).aminmax(dim=0)
            size = high.maximum(-low)
            sides = sides.where((sides > 0) | (high - low <= SAME * size), high - low)
            otherwise = size.where(size > 0, 1.0)  # so that a constant's rounding does not show
        lengths = (
            sides.where(sides > 0, otherwise) * _LENGTH * math.sqrt(max(1, int((sides > 0).sum())))
        )
        # With categories alone, this factor is there for its outputscale.
        own = lengths[self._ordered].tolist() or ENDLESS
        columns = self._ordered or [0] if self._unordered else None
        kernel: Kernel = Matern(own, outputscale=variance, active_dims=columns)
        if self._unordered:
            kernel = Product([kernel, *(Categorical(active_dims=[c]) for c in self._unordered)])
        return kernel.to(sides)


def spreads(kernel: Kernel) -> Tensor:
    """The prior deviation of each raw parameter of a `centre`, in the order of `parameters`."""
    named = kernel.named_parameters()
    return torch.cat([torch.full_like(p, _SPREADS[n.split(".")[-1]]).flatten() for n, p in named])
