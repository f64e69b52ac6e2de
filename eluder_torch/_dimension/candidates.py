"""Which candidates can appear in an eluder sequence at all."""

import torch
from torch import Tensor

from .._covariance.forms import Features, Stationary, select_columns
from .._design.space import Space
from .._domain.rows import first_occurrences
from .._numerics.distance import ROUNDOFF


def usable_candidates(space: Space) -> Tensor:
    """Indices of the first of each group of equivalent rows, less those that are too narrow.

    A repeat sits at a width of ε or less, and so does the negative of a row of features. Rounding
    cannot settle such a tie, so they are ruled out by identity. The pool's noise is (ε/2S)².
    """
    pool, covariance = space.pool, space.criterion.covariance
    rows = pool.points
    if isinstance(covariance, Features):
        # Before the kernel's scale, whose rounding can merge different rows.
        unscaled = (part._replace(scale=torch.ones_like(part.scale)) for part in covariance.parts)
        rows = Features(tuple(unscaled)).embed(rows)
        rows = rows * rows.gather(1, (rows != 0).max(1, keepdim=True).indices).sign()
    elif isinstance(covariance, Stationary):
        rows = select_columns(rows, covariance.dims)
    # With no history the width is 2S·√k(x, x), and it only shrinks.
    doubt = 2 * covariance.entry_error(rows.shape[-1]) + 8 * ROUNDOFF
    return (first_occurrences(rows) & (pool.prior > pool.noise * (1 - doubt))).nonzero()[:, 0]
