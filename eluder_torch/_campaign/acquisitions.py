"""What a point is worth, from the mean and the variance of its value. More is better."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Acquisition = Callable[[Tensor, Tensor], Tensor]  # entry by entry, and differentiable


def upper_confidence_bound(mean: Tensor, variance: Tensor, radius: float) -> Tensor:
    return torch.add(mean, variance.sqrt(), alpha=radius)


def expected_improvement(mean: Tensor, variance: Tensor, best: float) -> Tensor:
    deviation = variance.clamp_min(1e-300).sqrt()
    z = ((mean - best) / deviation).clamp(-1e100, 1e100)
    density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    return deviation * (z * torch.special.erfc(-z / math.sqrt(2)) / 2 + density)  # type: ignore[no-any-return]
