"""Grow an eluder sequence on explicit features, a block of steps to each pass over the pool.

At a level ρ, take rows y in units of √ρ·ε/2S, and Σ = (I + Σ yᵢyᵢᵀ)⁻¹ over the sequence. The
weights Σy are a witness for y, and how far it reaches follows from yᵀΣy and ‖Σy‖² alone.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..._design.criteria.base import Pool
from ..._numerics.linalg import identity, plus_identity, ridge_root, solve_lower
from ..._posterior.square_root import absorb
from ..._util.clock import Clock
from ..._util.memory import chunks
from ..geometry import dot_error
from ..independence import Unscaled
from .walk import ProvedSteps

# Each level ρ, and the imbalance at which the walk leaves it for the next. The best level falls as
# the sequence grows. The last two find the few steps that only a high level shows.
_LEVELS = ((1.0, 1.1), (0.45, 1.2), (0.18, math.inf), (2.0, math.inf), (10.0, math.inf))
_SHORTLIST = 256
_BLOCK = 32
_HURRIED_BLOCK = 128
# Candidates kept up to date at a time. Splitting a pool costs a few percent of the length, but it
# bounds the memory and the time of a step.
_BATCH = 16384
_MARGIN = 1e-6  # leaves the proof its allowance for rounding
_RESOLVED = 1e-8  # the share of a variance that is still accurate after subtractions


def blocked_walk(pool: Pool, blur: Tensor, clock: Clock) -> ProvedSteps:
    """Take narrow points first, with each candidate's excess width multiplied by its `blur`."""
    rows, unit, basis = pool.rows, pool.noise[0].item(), None
    if _out_of_time(pool, clock):
        return ProvedSteps()
    if rows.shape[1] > len(rows):  # only their span matters
        basis, triangle = torch.linalg.qr(rows.T)
        rows = triangle.T
    picks, witnesses = [pool.index([])], [rows[:0]]
    waiting = torch.ones_like(pool.prior, dtype=torch.bool)
    start = _first_level(pool)
    with clock.bar("sequence", None) as advance:
        for share, most in _LEVELS:
            candidates = waiting.nonzero()[:, 0]
            if len(candidates) == 0 or _out_of_time(pool, clock):
                break
            level = _Level(rows, torch.cat(picks), start * share, unit)
            batches = math.ceil(len(candidates) / _BATCH)
            for batch in (candidates[first::batches] for first in range(batches)):
                level.watch(batch)
                while len(shortlist := level.narrowest(blur)) and not clock.expired():
                    if level.imbalance(shortlist) > most:
                        break
                    taken, weights = level.take(shortlist, blur)
                    picks.append(taken)
                    witnesses.append(weights)
                    advance(len(taken))
                waiting.index_fill_(0, batch, False).index_fill_(0, level.undecided(), True)
                if len(shortlist) or clock.expired():
                    break
    weights = torch.cat(witnesses)
    witnesses.clear()
    return _proved(pool, torch.cat(picks), weights if basis is None else weights @ basis.T)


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
        inner = weights @ rows.T
        outer, blur = (weights @ weights.T).cpu().numpy(), np.ones(len(rows))
        order = _choose(inner.cpu().numpy(), outer, blur, rho=rho, most=len(rows))
        corner, failed = torch.linalg.cholesky_ex(plus_identity(inner[order][:, order]))
        if order and not failed:
            picks += [start + place for place in order]
            blocks.append(solve_lower(corner, weights[order]))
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
    return max(1.0, 0.5 / max((pool.prior.median() / pool.noise[0]).item() - 1, _MARGIN))


class _Level:
    """The posterior's square root at one level, and both forms for a batch of candidates.

    A `FeatureFactor` updates its root by the same `absorb`, but keeps only yᵀΣy for its pool.
    Nothing here is trusted: `_proved` rechecks every step.
    """

    def __init__(self, rows: Tensor, picks: Tensor, rho: float, unit: float) -> None:
        self._all_rows, self._rho, self._scale = rows, rho, 1 / math.sqrt(rho * unit)
        self._root, self._blank = identity(rows.shape[1], rows), len(picks) == 0
        if len(picks):
            self._root = solve_lower(ridge_root(rows[picks] * self._scale).T, self._root).T

    def watch(self, members: Tensor) -> None:
        """Compute both forms afresh, for these candidates."""
        self._members, self._rows = members, self._all_rows[members].mul_(self._scale)
        whitened = self._rows if self._blank else self._rows @ self._root
        self._variances = self._norms = whitened.square().sum(1)
        self._largest = self._variances.max().item()
        if not self._blank:
            alive = self._alive().nonzero()[:, 0]
            self._norms = torch.zeros_like(self._variances)
            self._norms[alive] = (whitened[alive] @ self._root.T).square_().sum(1)

    def _alive(self) -> Tensor:
        # This bounds (w/ε)² from above, and a dependent point stays dependent.
        return (1 + self._rho) * self._variances > 1

    def undecided(self) -> Tensor:
        return self._members[self._alive()]

    def narrowest(self, blur: Tensor) -> Tensor:
        """Places in the batch of the narrowest candidates that have a witness at this level."""
        variances, norms = self._variances, self._norms
        excess = variances / torch.maximum(norms / self._rho, variances - norms) * variances - 1
        passing = (self._alive() & (excess > 2 * _MARGIN)).nonzero()[:, 0]
        # Unit rows tie at first, and rounding is not to decide.
        keys = (excess[passing] * blur[self._members[passing]]).log().float()
        return passing[keys.argsort(stable=True)[:_SHORTLIST]]

    def imbalance(self, shortlist: Tensor) -> float:
        """Σ g(xᵢ)² over ‖g‖² for a typical witness g. Above 1, a lower level does better."""
        ratios = self._variances[shortlist] / self._norms[shortlist]
        return self._rho * (ratios.median().item() - 1)

    def take(self, shortlist: Tensor, blur: Tensor) -> tuple[Tensor, Tensor]:
        """Add a block of the shortlist to the sequence. Returns its rows and their witnesses."""
        whitened = self._rows[shortlist] @ self._root
        weights = whitened @ self._root.T
        forms = whitened @ whitened.T, weights @ weights.T, blur[self._members[shortlist]]
        order = _choose(*(form.cpu().numpy() for form in forms), rho=self._rho, most=_BLOCK)
        places = shortlist[order] if order else shortlist
        taken, rows = self._members[places], self._rows[places]
        self._variances[places] = 0  # taken, or else all refused on a closer look
        if not order:
            return taken[:0], rows[:0]

        before, self._blank = self._root, False
        self._root, steps = absorb(before, rows)
        # Σ falls by U·Uᵀ, and column t of U is along Σy for the block's step t.
        shrunk = torch.cat([step.directions for step in steps], 1)
        alive = self._alive().nonzero()[:, 0]
        if self._largest * _RESOLVED > 1 and len(alive):
            self.watch(self._members[alive])
            return taken, shrunk.T
        if len(alive) < 0.8 * len(self._members):
            self._members, self._rows = self._members[alive], self._rows[alive]
            self._variances, self._norms = self._variances[alive], self._norms[alive]
        both = 2 * before @ (before.T @ shrunk) - shrunk @ (shrunk.T @ shrunk)
        along, across = (self._rows @ torch.cat([shrunk, both], 1)).chunk(2, 1)
        self._variances = self._variances - along.square().sum(1)
        self._norms = self._norms - (along * across).sum(1)
        return taken, shrunk.T


def _choose(
    inner: np.ndarray, outer: np.ndarray, blur: np.ndarray, *, rho: float, most: int
) -> list[int]:
    """Order up to `most` of the shortlist, narrowest first, from YΣYᵀ and YΣ²Yᵀ.

    It looks ahead on the host, where a step on so few numbers costs a fraction of a tensor's.
    """
    variances, norms = inner.diagonal().copy(), outer.diagonal().copy()
    floor = np.maximum(_RESOLVED * variances, 1 / (1 + rho))
    along, across = np.empty((2, most, len(inner)))
    order: list[int] = []
    with np.errstate(all="ignore"):
        for step in range(most):
            excess = variances / np.maximum(norms / rho, variances - norms) * variances - 1
            keys = np.where((variances > floor) & (excess > _MARGIN), excess * blur, np.inf)
            # The shortlist comes in order, with its ties already settled.
            pick = int(keys.argmin()) if step or keys[0] == np.inf else 0
            if keys[pick] == np.inf:
                break
            order.append(pick)
            first, second, pivot = along[:step], across[:step], 1 + variances[pick]
            along[step] = (inner[pick] - first[:, pick] @ first) / math.sqrt(pivot)
            column = outer[pick] - first[:, pick] @ second - second[:, pick] @ first
            across[step] = column / math.sqrt(pivot) - along[step] * (norms[pick] / pivot / 2)
            variances -= along[step] * along[step]
            norms -= 2 * along[step] * across[step]
            floor[pick] = np.inf
    return order


def _proved(pool: Pool, picks: Tensor, weights: Tensor) -> ProvedSteps:
    """Scale each witness by its values on the rows themselves, and drop the steps that fail.

    The others still hold, since a witness agrees on any part of its history.
    """
    rows = pool.rows[picks].div_(pool.noise[0].sqrt())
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
