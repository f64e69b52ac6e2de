"""Choose between the two forms of the factor."""

from torch import Tensor

from .._covariance.forms import Covariance
from .factor import Factor
from .feature_factor import FeatureFactor
from .kernel_factor import KernelFactor

_FEATURE_FORM_UP_TO = 1024  # features; beyond this d×d is used only when n is larger still


def uses_feature_form(covariance: Covariance, pool: Tensor, capacity: int) -> bool:
    most = max(_FEATURE_FORM_UP_TO, capacity)
    return covariance.explicit and covariance.feature_count(pool) <= most


def make_factor(
    covariance: Covariance,
    pool: Tensor,
    prior: Tensor | None = None,
    *,
    batch: tuple[int, ...] = (),
    capacity: int = 0,
    slack: float = 0.0,
) -> Factor:
    """An empty factor in the cheaper form, for about `capacity` points. `pool` may be empty."""
    prior = covariance.diagonal(pool) if prior is None else prior
    if uses_feature_form(covariance, pool, capacity):
        return FeatureFactor(covariance, pool, prior, batch)
    return KernelFactor(covariance, pool, prior, batch, capacity, slack)
