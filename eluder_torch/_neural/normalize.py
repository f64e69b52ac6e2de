"""The scale of features, which decides every answer about them."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .._util.checks import require_choice

Normalize = Literal["none", "rows", "global", "centered"]


def require_normalize(normalize: Any) -> None:
    require_choice(normalize, "normalize", get_args(Normalize))


def normalized(features: Tensor, normalize: Normalize) -> Tensor:
    """Rescale float64 features (n, p), differentiably. What is zero stays zero."""
    if normalize == "none" or features.numel() == 0:
        return features
    if normalize == "centered":
        # By way of one row, so that equal rows cancel exactly and rounding is not blown up.
        features = features - features[:1]
        features = features - features.mean(0)
    dims = (1,) if normalize == "rows" else (0, 1)
    largest = features.detach().abs().amax(dims, keepdim=True)
    features = features / torch.where(largest > 0, largest, 1)  # squares could overflow
    squares = features.square().sum(dims, keepdim=True)
    if normalize != "rows":
        squares = squares / len(features)
    return features / torch.where(largest > 0, squares, 1).sqrt()
