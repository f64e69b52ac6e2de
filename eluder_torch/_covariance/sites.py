"""Covariances between sites that are not points of a flat space: on a globe, or in a table."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF
from .._util.checks import broadcast_batches
from .._util.modes import values_of
from .._util.operators import guard
from .envelope import Envelope, column_mask, unbounded_along
from .forms import Covariance, Scale, described, select_columns
from .profiles import Profile

EARTH_RADIUS = 6371.0088  # the mean radius, in km
_DEGREE = math.pi / 180


@guard
def _latitudes(degrees: Tensor) -> None:
    if (bad := (bare := values_of(degrees)).abs() > 90 + 1e-9).any():
        raise ValueError(
            f"A point has the latitude {bare[bad][0]:g}, outside -90 to 90. Pass degrees, "
            "with latitude first; active_dims=[1, 0] swaps the columns."
        )


@guard
def _row_numbers(x: Tensor, last: int) -> None:
    if (bad := (bare := values_of(x)) != bare.round().clamp(0, last)).any():
        raise ValueError(
            f"A point is {bare[bad][0]:.10g}, which is not a row of the Precomputed matrix. "
            f"Pass whole numbers from 0 to {last}; on a Box, give that column levels."
        )


@dataclass(frozen=True, eq=False)
class Spherical(Covariance):
    """outputscale · a profile of the chord between two places, in lengthscales.

    That is a stationary kernel of three-dimensional space, taken on a sphere within it, and so it
    is positive semi-definite at every lengthscale. A smooth profile of the arc is not.
    """

    shape: Profile
    lengthscale: Tensor  # (), in km
    outputscale: Tensor  # (...)
    dims: Tensor | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.outputscale.shape)

    def scales(self) -> list[Scale]:
        return [Scale(self.dims, (EARTH_RADIUS * _DEGREE / self.lengthscale)[None])]

    def _places(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Latitude, its cosine, and longitude within ±180°, each accurate to its last digits."""
        x = select_columns(x, self.dims)
        if x.shape[-1] != 2:
            raise ValueError(
                f"kernel (Geographic) gets {x.shape[-1]} columns. Pass latitude and longitude in "
                "degrees, or choose those two columns with active_dims."
            )
        latitude, longitude = _latitudes(x[..., 0]), x[..., 1]
        to_pole = 90 - latitude.abs()
        cosine = torch.where(to_pole < 45, (to_pole * _DEGREE).sin(), (latitude * _DEGREE).cos())
        return latitude, cosine, longitude - 360 * (longitude / 360).round()

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        north1, cosine1, east1 = (part[..., :, None] for part in self._places(x1))
        north2, cosine2, east2 = (p[..., None, :] for p in self._places(x1 if x2 is None else x2))
        # Half a turn from each side, so that a small gap across the date line is exact.
        shift = 180 * ((east1 - east2) / 360).round()
        north, east = north1 - north2, (east1 - shift) - (east2 + shift)
        up, along = ((angle * (_DEGREE / 2)).sin().square() for angle in (north, east))
        s = (up + cosine1 * cosine2 * along) * (2 * EARTH_RADIUS / self.lengthscale).square()
        return self.shape(s) * self.outputscale[..., None, None]

    def diagonal(self, x: Tensor) -> Tensor:
        return self.outputscale[..., None] * torch.ones_like(self._places(x)[0])

    def entry_error(self, dims: int) -> float:
        return 64 * ROUNDOFF

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope:
        used, variance = column_mask(self.dims, lower), self.outputscale.item()
        radius, distance = (
            EARTH_RADIUS / self.lengthscale.item(),
            self.shape.squared_feature_distance,
        )

        def error(sides: Tensor) -> Tensor:
            # Interpolation along the chord, which the arc leaves by radius·angle²/8 at most.
            angle = sides * used * _DEGREE
            off_chord: Tensor = distance(radius * angle.square() / 8) ** 0.5
            return math.sqrt(variance) * (
                self.shape.interpolation_error(radius * angle) + off_chord
            )

        drift = math.sqrt(variance * distance(radius * _DEGREE * rounding[used].sum().item()))
        return Envelope(variance, variance, used, error, drift)

    def description(self) -> dict[str, Any]:
        values = described(self.dims, lengthscale=self.lengthscale, outputscale=self.outputscale)
        return {"type": "Geographic", "nu": self.shape.description().get("nu", math.inf), **values}


@dataclass(frozen=True, eq=False)
class Tabulated(Covariance):
    """outputscale · table[i, j], where the one column `dims` holds row numbers."""

    table: Tensor
    outputscale: Tensor  # (...)
    dims: Tensor | None
    known_psd = False  # it was checked when built, but may since have been cast or reloaded

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.outputscale.shape)

    def _rows(self, x: Tensor) -> Tensor:
        x, last = select_columns(x, self.dims).detach(), len(self.table) - 1
        if x.shape[-1] != 1:
            raise ValueError(
                f"kernel (Precomputed) gets {x.shape[-1]} columns. Pass row numbers in one column, "
                f"such as torch.arange({last + 1}), or choose that column with active_dims."
            )
        return _row_numbers(x, last)[..., 0].long()

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        left, right = self._rows(x1), self._rows(x1 if x2 is None else x2)
        broadcast_batches(x=left.shape[:-1], given=right.shape[:-1], kernel=self.batch_shape)
        entries = self.table[left[..., :, None], right[..., None, :]]
        return entries * self.outputscale[..., None, None]

    def diagonal(self, x: Tensor) -> Tensor:
        return self.outputscale[..., None] * self.table.diagonal()[self._rows(x)]

    def entry_error(self, dims: int) -> float:
        return psd_slack(len(self.table))

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope:
        used = column_mask(self.dims, lower)
        least, most = torch.stack((self.outputscale * self.table.diagonal()).aminmax()).tolist()
        return Envelope(least, most, used, functools.partial(unbounded_along, used), 0.0)

    def description(self) -> dict[str, Any]:
        table = (self.outputscale * self.table).tolist()
        return {"type": "Precomputed", "matrix": table, **described(self.dims)}


def psd_slack(size: int) -> float:
    """How far below 0 rounding in float64 may leave an eigenvalue of a correlation matrix."""
    return 8 * (size + 16) * ROUNDOFF
