"""Generators that belong to one call or one object, so that the global ones stay untouched."""

import zlib
from typing import Any

import numpy as np
import torch

from .checks import as_count


def make_generator(seed: Any) -> torch.Generator:
    return torch.Generator().manual_seed(as_count(seed, "seed") % 2**64)


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Sharing a stream would let an agent's first draw from its prior be the true model."""
    key = (zlib.crc32(purpose.encode()),)
    return np.random.default_rng(np.random.SeedSequence(as_count(seed, "seed"), spawn_key=key))
