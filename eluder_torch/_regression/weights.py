"""Bayesian linear regression that keeps no data: the d×d factor, and one moment of the targets."""

import numpy as np
import torch
from torch import Tensor

from .._covariance.forms import Features
from .._io.stored import Stored
from .._posterior.feature_factor import FeatureFactor


class Weights(Stored):
    """Each of k outputs is features·weights + noise, with weights from N(0, I).

    `noise` is one variance for all outputs, or one for each; the factor is a batch of as many.
    """

    _STORED = {"root": "factor.weight_root"} | {k: k for k in ("noise", "moment", "gains")}

    def __init__(self, features: int, outputs: int, noise: float | Tensor) -> None:
        self.noise = noise = torch.as_tensor(noise, dtype=torch.float64).reshape(-1)
        no_pool = noise.new_empty(0, features)
        self.factor = FeatureFactor(Features(), no_pool, noise[:0], (len(noise),))
        self.factor.keeps_features = False
        self.moment, self.gains = noise.new_zeros(outputs, features), torch.zeros_like(noise)

    def add(self, features: Tensor, targets: Tensor) -> None:
        self.gains = self.gains + self.factor.add_checked(features, self.noise[:, None]).sum(-1)
        self.moment = self.moment + (targets / self.noise).T @ features

    def mean(self) -> Tensor:
        """The weights, shape (k, features)."""
        root = self.factor.weight_root
        return (root @ (root.mT @ self.moment[..., None]))[..., 0]

    def draw(self, rng: np.random.Generator) -> Tensor:
        normal = torch.from_numpy(rng.standard_normal((*self.moment.shape, 1))).to(self.moment)
        return self.mean() + (self.factor.weight_root @ normal)[..., 0]

    def deviation(self, features: Tensor) -> Tensor:
        """Of the mean function, shape (n, k), or (n, 1) if the outputs share their noise."""
        return self.factor.root(features).square_().sum(-1).sqrt_().T
