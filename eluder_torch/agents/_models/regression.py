"""Bayesian linear regression that keeps no data: the d×d factor, and one moment of the targets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._numerics.linalg import plus_identity
from ..._posterior.square_root import absorb
from ..._util.memory import require_memory
from .._episodic import stored_like

_BLOCK = 64


class Regression:
    """Each of k outputs is features·weights + noise, with weights from N(0, I).

    `noise` is one variance for all outputs, or one for each; the root has one matrix for each.
    """

    def __init__(self, features: int, outputs: int, noise: float | Tensor) -> None:
        self.noise = torch.as_tensor(noise, dtype=torch.float64).reshape(-1)
        what = f"A regression on {features:,} features"
        require_memory(4 * len(self.noise) * features**2, self.noise.device, what, "Use fewer.")
        self.root = plus_identity(self.noise.new_zeros(len(self.noise), features, features))
        self.moment = self.noise.new_zeros(outputs, features)
        self.gains = torch.zeros_like(self.noise)

    def add(self, features: Tensor, targets: Tensor) -> None:
        root, gains = self.root, self.gains
        for block in features.split(_BLOCK) if len(features) else ():
            root, steps = absorb(root, block * self.noise.rsqrt()[:, None, None])
            gains = gains + sum(step.increments.sum(-1) for step in steps)
        self.root, self.gains = root, gains
        self.moment = self.moment + (targets / self.noise).T @ features

    def mean(self) -> Tensor:
        """The weights, shape (k, features)."""
        return (self.root @ (self.root.mT @ self.moment[..., None]))[..., 0]

    def draw(self, rng: np.random.Generator) -> Tensor:
        normal = torch.from_numpy(rng.standard_normal((*self.moment.shape, 1)))
        return self.mean() + (self.root @ normal)[..., 0]

    def deviation(self, features: Tensor) -> Tensor:
        """Of the mean function, shape (n, k), or (n, 1) if the outputs share their noise."""
        return (features @ self.root).square_().sum(-1).sqrt_().T

    def state_dict(self) -> dict[str, Any]:
        return {name: value.clone() for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in vars(self).items():
            setattr(self, name, torch.from_numpy(stored_like(state[name], value)))
