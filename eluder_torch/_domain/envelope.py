"""Ask a covariance what it can prove over a box."""

import torch

from .._covariance.envelope import Envelope as Envelope
from .._covariance.forms import Covariance
from .._numerics.distance import ROUNDOFF
from .box import Box


def envelope_of(covariance: Covariance, box: Box) -> Envelope | None:
    """For RBF, Matérn, linear and categorical kernels, and their sums and products; else None."""
    farthest = torch.maximum(box.lower.abs(), box.upper.abs())
    return covariance.envelope(farthest, 16 * ROUNDOFF * farthest * box._free)
