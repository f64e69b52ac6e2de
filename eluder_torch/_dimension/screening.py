"""Rows in float32, to choose the steps and weights of a quick bracket. They never prove them."""

import torch
from torch import Tensor

from .._numerics.distance import SINGLE_ROUNDOFF


def to_float32(rows: Tensor) -> Tensor:
    """For rows of norm about 1 or more. Entries too small to count would make slow subnormals."""
    return torch.nn.functional.hardshrink(rows.float(), SINGLE_ROUNDOFF / 16)
