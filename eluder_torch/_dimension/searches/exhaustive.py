"""The eluder dimension of a small pool, by searching every subset.

Independence depends on the set of predecessors and not on their order, so 2ᴺ sets cover N! orders.
"""

import torch
from torch import Tensor

from ..._design.criteria.base import Pool
from ..._util.clock import Clock
from ..._util.memory import chunks
from ..geometry import FeatureGeometry, Geometry, GramGeometry, geometry_of
from ..independence import decide
from .walk import ProvedSteps

MOST_POINTS = 13


def _after(whole: Geometry, members: Tensor) -> Geometry:
    """A batch of histories: the rows outside each set are zeroed, and so constrain nothing."""
    if isinstance(whole, FeatureGeometry):
        return FeatureGeometry(whole.history * members[:, :, None], whole.queries, whole.error)
    cross = whole.gram * members[:, None, :]
    return GramGeometry(cross * members[:, :, None], cross, whole.prior, whole.error, whole.lost)


def search_all_sets(pool: Pool, clock: Clock) -> tuple[ProvedSteps, int] | None:
    """The longest proved sequence, and the longest if every tie went its way. None out of time."""
    whole = geometry_of(pool.criterion.covariance, pool.rows, pool.rows, pool.noise[0].item())
    bits = 2 ** torch.arange(len(pool), device=pool.prior.device)
    last_step = {0: -1}  # for each set that a proved sequence fills, that sequence's last point
    sets, upper = bits.new_zeros(1), 0
    while True:
        reached = []
        for part in chunks(len(sets), len(pool) * (pool.rows.shape[-1] + 80)):
            if clock.expired():
                return None
            members = (sets[part, None] & bits) > 0
            decision = decide(_after(whole, members))
            grown = sets[part, None] | bits
            reached.append(grown[~members & ~decision.dependent])
            for row, point in (~members & decision.independent).nonzero().tolist():
                before = int(sets[part][row])
                if before in last_step:
                    last_step.setdefault(before | 1 << point, point)
        sets = torch.cat(reached).unique()
        if len(sets) == 0:
            return _sequence(whole, last_step, bits), upper
        upper += 1


def _sequence(whole: Geometry, last_step: dict[int, int], bits: Tensor) -> ProvedSteps:
    filled = max(last_step, key=int.bit_count)
    picks: list[int] = []
    while filled:
        picks.insert(0, last_step[filled])
        filled ^= 1 << picks[0]
    sequence = ProvedSteps(picks, on_features=isinstance(whole, FeatureGeometry))
    for step, point in enumerate(picks):
        members = torch.isin(bits, bits[picks[:step]])
        witness = decide(_after(whole, members[None])).witness[0, point]
        sequence.witnesses.append(witness if sequence.on_features else witness[[*picks[:step], -1]])
    return sequence
