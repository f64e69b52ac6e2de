"""The first points, which fill the domain until a fitted kernel has something to go on."""

import numpy as np
import torch
from torch import Tensor

from .._posterior.make_factor import make_factor
from .._regression.kernel_regression import KernelRegression
from .._regression.likelihood import NOISE_SHARE
from .domain import Offer, with_context
from .trials import Trials

_POOL, _LONGEST = 256, 20
_FEWEST_VALUES = 3


def next_of_first_design(
    model: KernelRegression, trials: Trials, offer: Offer, waiting: Tensor, rng: np.random.Generator
) -> Tensor | None:
    """The row that most lowers the prior variance, summed over the domain; None once it is over."""
    if not model.prior.is_automatic:
        return None
    domain, seen, rows = trials.domain, model.observations, offer.rows
    size = min(2 * domain.dimension + 2, _LONGEST)
    begun = seen.different + len(waiting) + len(trials.abandoned)
    if begun >= size and seen.count >= _FEWEST_VALUES and seen.values.min() < seen.values.max():
        return None
    if rows is None:
        points = domain.inwards(domain.draw(_POOL, rng), rng)
        rows = with_context(domain.rounded(points), offer.context)
    used = torch.cat([seen.points, waiting, with_context(trials.abandoned, offer.context)])
    pool = rows[trials.is_open(rows, waiting) & trials.is_new(rows, used)]
    if len(pool) == 0:
        return None
    pool = pool[torch.from_numpy(rng.permutation(len(pool))[:_POOL])]
    usual = model.prior.correlation(model.prior.unfitted(used, 1.0))
    assert usual is not None
    factor = make_factor(usual[0], pool[:0])
    factor.add(used, used.new_full((len(used),), NOISE_SHARE))
    joint = factor.joint(pool, pool)
    return pool[(joint.square().sum(0) / (joint.diagonal() + NOISE_SHARE)).argmax(), None]
