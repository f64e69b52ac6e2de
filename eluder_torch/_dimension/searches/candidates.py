"""Which candidates can appear in an eluder sequence at all."""

from typing import cast

import torch
from torch import Tensor

from ..._covariance.forms import Features, select_columns
from ..._design.space import Space
from ..._domain.rows import first_occurrences
from ..._numerics.distance import ROUNDOFF


def usable_candidates(space: Space) -> Tensor:
    """Indices of the first of each group of equivalent rows, less those that are too narrow.

    A repeat sits at a width of ε or less, and so does the negative of a row of features. Rounding
    cannot settle such a tie, so they are ruled out by identity. The pool's noise is (ε/2S)².
    """
    pool, covariance = space.pool, space.criterion.covariance
    rows = select_columns(pool.points, getattr(covariance, "dims", None))
    if covariance.explicit:
        # Before the kernel's scale, whose rounding can merge different rows.
        parts = cast(Features, covariance).parts
        rows = Features(tuple(p._replace(scale=torch.ones_like(p.scale)) for p in parts)).embed(
            rows
        )
        rows = rows * rows.gather(1, (rows != 0).max(1, keepdim=True).indices).sign()
    # With no history the width is 2S·√k(x, x), and it only shrinks.
    error = 2 * covariance.entry_error(rows.shape[-1]) + 8 * ROUNDOFF
    return (first_occurrences(rows) & (pool.prior > pool.noise * (1 - error))).nonzero()[:, 0]
