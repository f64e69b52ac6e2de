"""The marginal likelihood, as a deviance: −2·log N(y; 0, scale·(K + noise)) less n·log 2π.

Like the factor it has two forms. The n×n one has gradients, for a search over any kernel's
parameters. The d×d one tries every noise on one decomposition, as an agent's many refits need.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.linalg import solve_lower

NOISE_SHARES = (1e-6, 10.0)  # the range that is searched, as shares of a variance
MOST_FITTED = 1000  # rows on which hyperparameters are compared


class Spreads(NamedTuple):
    """The least deviation of the noise, and the greatest of the prior, as multiples of the data's.

    Left free, the likelihood fits exact data with a huge variance, and extrapolates wildly.
    """

    noise: float
    signal: float


def kernel_deviance(gram: Tensor, noise: Tensor, y: Tensor) -> Tensor:
    """At scale 1, for targets and noise (n,). Raises LinAlgError where K + noise is singular."""
    lower = torch.linalg.cholesky(gram + noise.diag())
    squares: Tensor = solve_lower(lower, y[:, None]).square().sum()
    return squares + 2 * torch.log(lower.diagonal()).sum()


def least_feature_deviance(
    features: Tensor, y: Tensor, shares: Tensor, spreads: Spreads
) -> tuple[Tensor, Tensor, Tensor]:
    """For each column of y: the least deviance, and the noise among `shares` and scale for it."""
    shares = shares.clamp_min((spreads.noise / spreads.signal) ** 2) if shares[1:].any() else shares
    vectors, singular, _ = torch.linalg.svd(features, full_matrices=False)
    count, noise, along = len(y), shares[:, None], vectors.T @ y
    outside, spread = (y - vectors @ along).square().sum(0), y.square().mean(0)
    squares = (1 / (singular.square() + noise)) @ along.square() + outside / noise
    scales = (squares / count).maximum(spreads.noise**2 * spread / noise)
    scales = scales.minimum(spreads.signal**2 * spread) + 1e-300
    volume = (singular.square() / noise).log1p().sum(1, True) + count * noise.log()
    deviances, best = (count * scales.log() + squares / scales + volume).min(0)
    return deviances, shares[best], scales.gather(0, best[None])[0]
