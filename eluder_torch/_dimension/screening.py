"""When float32 may choose the steps and weights of a quick bracket. It never proves them."""

import torch
from torch import Tensor

SINGLE_ROUNDOFF = 2.0**-24


def has_full_float32(device: torch.device) -> bool:
    """Whether products keep all of float32's digits, which a user can trade for speed."""
    if device.type not in ("cpu", "cuda"):
        return False
    if hasattr(torch.backends.mkldnn, "matmul"):  # where the older question can raise
        backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
        return backend.matmul.fp32_precision in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "highest"


def to_float32(rows: Tensor) -> Tensor:
    """For rows of norm about 1 or more. Entries too small to count would make slow subnormals."""
    return torch.nn.functional.hardshrink(rows.float(), SINGLE_ROUNDOFF / 16)
