"""Stationary profiles: a correlation as a function of the squared scaled distance s."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FAR = 1e7  # the correlation is exactly 0 here; the cap keeps inf·0 from making NaN


class Profile(ABC):
    """All that the package knows about one shape of stationary kernel."""

    name: str  # on the command line
    rate: float  # `overwrite` takes rate·s
    slope_unit: float  # `with_slope` gives the derivative in s as a multiple of this
    steepest = 1.5  # at least |derivative in s|, by which an error in s is multiplied

    @abstractmethod
    def __call__(self, s: Tensor) -> Tensor:
        """The correlation, with correct first and second derivatives at coincident points."""

    @abstractmethod
    def overwrite(self, t: Tensor, slope: Tensor | None = None) -> Tensor:
        """Turn a finite t = rate·s into the correlation, in as few passes as can be.

        s may be a rounding error below 0. `slope` is where `with_slope` wants its second result.
        """

    def with_slope(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """`overwrite`, and the derivative in s over `slope_unit`. They may be one tensor."""
        slope = torch.empty_like(t)
        return self.overwrite(t, slope), slope

    def argument_(self, s: Tensor) -> Tensor:
        """Turn s, which may be infinite, into what `overwrite` takes."""
        return s.clamp_max_(_FAR).mul_(self.rate)

    @abstractmethod
    def interpolation_error(self, u: Tensor) -> Tensor:
        """The RKHS error of interpolating the feature map linearly over u lengthscales."""

    def squared_feature_distance(self, u: Any) -> Any:
        """At least ‖φ(x) − φ(y)‖² for points that are u lengthscales apart."""
        return 2 * self.steepest * u**2

    @abstractmethod
    def frequencies(self, normal: Tensor, rng: np.random.Generator) -> Tensor:
        """Turn standard normal columns into draws from the spectral density."""

    @abstractmethod
    def gain_growth(self, dim: int) -> tuple[float, float]:
        """(a, b) such that γ_T grows at most as T^a·(log T)^b on a bounded region."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The public constructor, as "type", and the arguments that choose this profile."""


class _Gaussian(Profile):
    name, rate, slope_unit = "rbf", -0.5, -0.5

    def __call__(self, s: Tensor) -> Tensor:
        return torch.exp(-0.5 * s)

    def overwrite(self, t: Tensor, slope: Tensor | None = None) -> Tensor:
        return t.exp_()

    def with_slope(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return t.exp_(), t

    def argument_(self, s: Tensor) -> Tensor:
        return s.mul_(self.rate)

    def interpolation_error(self, u: Tensor) -> Tensor:
        return math.sqrt(3) / 8 * u**2

    def frequencies(self, normal: Tensor, rng: np.random.Generator) -> Tensor:
        return normal

    def gain_growth(self, dim: int) -> tuple[float, float]:
        return 0, dim + 1

    def description(self) -> dict[str, Any]:
        return {"type": "RBF"}


class _Matern(Profile):
    """In terms of a = √(2·nu·s)."""

    nu: float
    _near = 1e-16  # below this the square root's derivatives lose more than a series does

    @abstractmethod
    def _value(self, near: Tensor, s: Tensor, a: Tensor) -> Tensor: ...

    def __call__(self, s: Tensor) -> Tensor:
        near = s <= self._near
        return self._value(near, s, (self.rate * torch.where(near, 1.0, s).clamp_max(_FAR)).sqrt())

    def frequencies(self, normal: Tensor, rng: np.random.Generator) -> Tensor:
        return normal / torch.from_numpy(rng.gamma(self.nu, 1 / self.nu, normal.shape[-1])).sqrt()

    def gain_growth(self, dim: int) -> tuple[float, float]:
        return dim / (2 * self.nu + dim), 2 * self.nu / (2 * self.nu + dim)

    def description(self) -> dict[str, Any]:
        return {"type": "Matern", "nu": self.nu}


class _Matern12(_Matern):
    name, nu, rate, slope_unit, steepest, _near = "matern12", 0.5, 1.0, -0.5, math.inf, 1e-200

    def _value(self, near: Tensor, s: Tensor, a: Tensor) -> Tensor:
        return torch.where(near, 1.0, torch.exp(-a))  # a cusp, where 0 is a subgradient

    def overwrite(self, t: Tensor, slope: Tensor | None = None) -> Tensor:
        a = t.clamp_min_(0).sqrt_()
        if slope is None:
            return a.neg_().exp_()
        decay = a.neg().exp_()
        torch.div(decay, a, out=slope).masked_fill_(a <= 1e-100, 0)
        return t.copy_(decay)

    def interpolation_error(self, u: Tensor) -> Tensor:
        return (u / 2).sqrt()

    def squared_feature_distance(self, u: Any) -> Any:
        return 2 * u


class _Matern32(_Matern):
    name, nu, rate, slope_unit = "matern32", 1.5, 3.0, -1.5

    def _value(self, near: Tensor, s: Tensor, a: Tensor) -> Tensor:
        return torch.where(near, 1 - 1.5 * s, (1 + a) * torch.exp(-a))

    def overwrite(self, t: Tensor, slope: Tensor | None = None) -> Tensor:
        a = t.clamp_min_(0).sqrt_()
        decay = torch.neg(a, out=slope).exp_()
        return torch.addcmul(decay, a, decay, out=t)

    def interpolation_error(self, u: Tensor) -> Tensor:
        return (math.sqrt(3) / 4 * u**3).sqrt()


class _Matern52(_Matern):
    name, nu, rate, slope_unit = "matern52", 2.5, 5.0, -5 / 6

    def _value(self, near: Tensor, s: Tensor, a: Tensor) -> Tensor:
        return torch.where(near, 1 - s * (5 / 6 - 25 / 24 * s), (1 + a + a * a / 3) * torch.exp(-a))

    def overwrite(self, t: Tensor, slope: Tensor | None = None) -> Tensor:
        a = torch.sqrt(t.clamp_min_(0), out=slope)
        decay = a.neg().exp_()
        return torch.addcmul(torch.addcmul(decay, a, decay, out=a), t, decay, value=1 / 3, out=t)

    def interpolation_error(self, u: Tensor) -> Tensor:
        return 5 / 8 * u**2


GAUSSIAN: Profile = _Gaussian()
MATERN: dict[float, Profile] = {p.nu: p for p in (_Matern12(), _Matern32(), _Matern52())}
PROFILES = {profile.name: profile for profile in (GAUSSIAN, *MATERN.values())}
