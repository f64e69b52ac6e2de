"""Grow an eluder sequence on explicit features, a block of steps to each pass over the pool.

At a level ρ, take rows y in units of √ρ·ε/2S, and Σ = (I + Σ yᵢyᵢᵀ)⁻¹ over the sequence. The
weights Σy are a witness for y, and how far it reaches follows from yᵀΣy and ‖Σy‖² alone.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..._design.criteria.base import Pool
from ..._numerics.linalg import solve_lower
from ..._util.clock import Clock
from ..._util.memory import chunks
from ..geometry import dot_error
from ..independence import Unscaled
from .level import MARGIN, Level, Taken
from .shortlist import choose
from .walk import ProvedSteps

# Each level ρ, and the imbalance at which the walk leaves it for the next. The best level falls as
# the sequence grows. The last two find the few steps that only a high level shows.
_LEVELS = ((1.0, 1.1), (0.5, 1.25), (0.25, math.inf), (2.0, math.inf), (10.0, math.inf))
_HURRIED_BLOCK = 128
# Candidates kept up to date at a time. Splitting a pool costs a few percent of the length, but it
# bounds the memory and the time of a step.
_BATCH = 16384


def blocked_walk(pool: Pool, blur: np.ndarray, clock: Clock) -> ProvedSteps:
    """Take narrow and cheap points first. `blur` perturbs each candidate's cost."""
    rows, basis = pool.rows, None
    if _out_of_time(pool, clock):
        return ProvedSteps()
    if rows.shape[1] > len(rows):  # only their span matters
        basis, triangle = torch.linalg.qr(rows.T)
        rows = triangle.T
    taken, witnesses = Taken(rows, pool.noise[0].item()), [rows[:0]]
    waiting, start = np.ones(len(pool), bool), _first_level(pool)
    with clock.bar("sequence", None) as advance, torch.autocast(rows.device.type, enabled=False):
        for share, most in _LEVELS:
            candidates = waiting.nonzero()[0]
            if len(candidates) == 0 or _out_of_time(pool, clock):
                break
            level = Level(pool, taken, start * share)
            batches = math.ceil(len(candidates) / _BATCH)
            for batch in (candidates[first::batches] for first in range(batches)):
                level.watch(batch)
                while True:
                    shortlist, costs = level.shortlist(blur)
                    if not len(shortlist) or clock.expired() or level.imbalance(shortlist) > most:
                        break
                    witnesses.append(level.take(shortlist, costs))
                    advance(len(witnesses[-1]))
                waiting[batch] = False
                waiting[level.undecided()] = True
                if len(shortlist) or clock.expired():
                    break
    picks, weights = pool.index(taken.picks), torch.cat(witnesses)
    witnesses.clear()
    return _proved(pool, picks, weights if basis is None else weights @ basis.T)


def hurried_walk(pool: Pool, clock: Clock) -> ProvedSteps:
    """One pass in the pool's own order, for when time is too short for `blocked_walk`.

    It holds Σ as I − WᵀW, so it forms no d×d matrix and its first steps cost little. The rows of W
    are the witnesses. However late it is, it takes one block.
    """
    rho = _first_level(pool)
    scale = 1 / math.sqrt(rho * pool.noise[0].item())
    picks: list[int] = []
    blocks = [pool.rows[:0]]
    for start in range(0, len(pool), _HURRIED_BLOCK):
        if start and clock.expired():
            break
        rows = pool.rows[start : start + _HURRIED_BLOCK] * scale
        weights = rows.clone()
        for block in blocks:
            weights.addmm_(rows @ block.T, block, alpha=-1)
        tables, costs = (weights @ rows.T, weights @ weights.T), np.ones(len(rows))
        order, corner = choose(*tables, costs, rho=rho, margin=MARGIN, most=len(rows))
        if len(order):
            picks += (start + order).tolist()
            blocks.append(solve_lower(corner, weights[order.tolist()]))
    return _proved(pool, pool.index(picks), torch.cat(blocks))


def pass_cost(pool: Pool) -> float:
    """The operations in a product of the pool with a square matrix on the span of its rows."""
    return 2 * pool.rows.numel() * min(pool.rows.shape)


def _out_of_time(pool: Pool, clock: Clock) -> bool:
    """A level begins with a few products that cannot be interrupted."""
    cost = 3 * pass_cost(pool) * min(1, _BATCH / len(pool))
    short = clock.affordable(cost, pool.rows.device) < 1
    clock.timed_out |= short
    return short


def _first_level(pool: Pool) -> float:
    """Rows that barely exceed ε/2S have no length to lose, so witnesses must stay near them."""
    return max(1.0, 0.5 / max((pool.prior.median() / pool.noise[0]).item() - 1, MARGIN))


def _proved(pool: Pool, picks: Tensor, weights: Tensor) -> ProvedSteps:
    """Scale each witness by its values on the rows themselves, and drop the steps that fail.

    The others still hold, since a witness agrees on any part of its history.
    """
    rows = pool.rows.index_select(0, picks).div_(pool.noise[0].sqrt())
    priors, norms = pool.prior[picks] / pool.noise[0], weights.square().sum(1)
    energies = [
        (weights[part] @ rows[: part.stop].T).tril_(part.start - 1).square_().sum(1)
        for part in chunks(len(picks), len(picks), least=256, device=rows.device)
    ]
    functions = Unscaled((weights * rows).sum(1), norms, torch.cat(energies), norms.sqrt())
    error = dot_error(pool.criterion.covariance, rows.shape[1], len(picks))
    traces = torch.nn.functional.pad(priors.cumsum(0), (1, 0))[:-1]
    multiples, reached = functions.scaled(priors, traces, error)
    kept = reached > 1
    witnesses = list(weights.mul_(multiples[:, None])[kept])
    return ProvedSteps(picks[kept].tolist(), witnesses, on_features=True)
