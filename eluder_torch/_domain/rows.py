"""Repeats among the rows of a pool."""

import numpy as np
import torch
from torch import Tensor


def first_occurrences(rows: Tensor) -> Tensor:
    """Which rows differ from every row before them."""
    # As bytes, which sorts far faster than row by row. Adding 0 turns −0 into 0.
    array = np.ascontiguousarray((rows.double() + 0.0).cpu().numpy())
    keys = array.view(np.dtype((np.void, array.itemsize * array.shape[1])))[:, 0]
    first = torch.zeros(len(rows), dtype=torch.bool)
    first[torch.from_numpy(np.unique(keys, return_index=True)[1])] = True
    return first.to(rows.device)
