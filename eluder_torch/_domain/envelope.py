"""Ask a covariance what it can prove over a box."""

import torch

from .._covariance.envelope import Envelope as Envelope
from .._covariance.forms import Covariance
from .._numerics.distance import ROUNDOFF
from .region import Region


def envelope_of(covariance: Covariance, box: Region) -> Envelope | None:
    """None if the kernel runs a user's or GPyTorch's own code."""
    farthest = torch.maximum(box.lower.abs(), box.upper.abs())
    return covariance.envelope(box.lower, box.upper, 16 * ROUNDOFF * farthest * box.continuous)
