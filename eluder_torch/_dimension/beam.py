"""Lengthen an eluder sequence of explicit features: beam search, regrown from prefixes.

Every step must add some gain, and the pool has only so much to give. So the beam keeps the
sequences that have used least, and that leave the most candidates just wide enough to come next.
It only proposes orders, from estimated widths. `in_order` proves them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._design.pool import Pool
from .._numerics.linalg import identity, solve_lower
from .._posterior.square_root import absorb
from .._util.clock import Clock
from .._util.memory import allowed_entries
from .walk import Sequence, in_order

_RHOS = tuple(4.0**power for power in range(-4, 3))
_MARGIN = 2e-3  # in log (w/ε)², for the error of the estimate
_SCREENED, _BRANCHES = 32, 16  # candidates for each sequence: estimated, and then tried
_PROSPECT_WEIGHT, _PROSPECT_POWER = 4.0, 2
_SATURATION = 2.0  # the pool's covariance counts as this many points for each feature
_LOOK_EVERY = 16  # steps
_LEAST_WIDTH = 3


class _Style(NamedTuple):
    """How gain is counted: at which level, and how much of it is forgiven once it saturates."""

    level: int
    forgiven: float


# Shares of the best order to keep, and how to go on from there.
_ROUNDS = (
    (0.0, _Style(3, 0.0)),
    (0.0, _Style(2, 0.5)),
    (0.15, _Style(2, 0.0)),
    (0.35, _Style(2, 0.5)),
    (0.55, _Style(3, 0.5)),
    (0.7, _Style(2, 1.0)),
    (0.85, _Style(2, 0.5)),
)


def lengthen(
    pool: Pool, sequence: Sequence, effort: float, generator: torch.Generator, clock: Clock
) -> Sequence:
    """A longer sequence if `effort` operations find one, and otherwise the same."""
    count, dims = pool.rows.shape
    levels = len(_RHOS) + 1
    each_step = (2 * dims + 40) * (levels + _BRANCHES) * count + 60 * levels * dims**2
    steps = len(sequence) * sum(1 - share for share, _ in _ROUNDS)
    memory = 4 * levels * (dims**2 + count) + 3 * _BRANCHES * count
    width = int(min(effort / (each_step * steps), min(2**25, allowed_entries() / 2) / memory))
    if width < _LEAST_WIDTH:
        return sequence
    rows, best = pool.rows * pool.noise[0].rsqrt(), sequence.picks
    with torch.inference_mode(), clock.bar("beam", len(_ROUNDS)) as advance, clock.share(0.8):
        for share, style in _ROUNDS:
            if clock.expired():
                break
            beam = _Beam(rows, best[: int(share * len(best))], style, generator)
            best = max(best, beam.grow(width, clock), key=len)
            advance(1)
    if len(best) == len(sequence):
        return sequence
    return max(sequence, in_order(pool, best, generator, clock), key=len)


def _between_levels(like: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix from values at the levels to a fine grid of log ρ, and log(1 + ρ) on that grid."""
    from scipy.interpolate import CubicSpline

    levels = np.log(_RHOS)
    grid = np.linspace(levels[0], levels[-1], 8 * len(levels))
    growth = np.logaddexp(0, grid)
    growth[0] = 0  # the lowest level stands in for ρ = 0
    spline = CubicSpline(levels, np.eye(len(levels)))(grid).T
    return like.new_tensor(spline), like.new_tensor(growth)


class _Beam:
    """Sequences of one length, in units where ε and the norm bound are 1.

    `roots` (beam, levels, d, d) factor (ρ + ΦᵀΦ)⁻¹ at each ρ, and last with the pool's covariance
    in place of ρ. `leverages` (beam, levels, candidates) are the quadratic forms of those.
    """

    def __init__(
        self, rows: Tensor, prefix: list[int], style: _Style, generator: torch.Generator
    ) -> None:
        count, dims = rows.shape
        self._rows, self._prefix, self._style = rows, prefix, style
        self._names = torch.arange(count, device=rows.device)
        self._keys = torch.randint(2**40, (count,), generator=generator).to(rows.device)
        self._rhos, unit = rows.new_tensor(_RHOS), identity(dims, rows)
        spread = rows.T @ rows * (_SATURATION * dims / count)
        saturated = torch.linalg.cholesky(spread + unit * (0.1 + 1e-12 * spread.trace()))
        roots = torch.cat(
            [unit * self._rhos.rsqrt()[:, None, None], solve_lower(saturated, unit).T[None]]
        )
        for block in rows[prefix].split(64) if prefix else ():
            roots = absorb(roots, block)[0]
        self._roots, (self._spline, self._log_growth) = roots[None], _between_levels(rows)
        self._leverages = torch.stack([(rows @ root).square_().sum(-1) for root in roots])[None]
        self._alive = torch.ones_like(self._names, dtype=torch.bool)[None]
        self._alive[:, prefix] = False
        self._used, self._hashes = rows.new_zeros(1), self._keys.new_zeros(1)

    def grow(self, width: int, clock: Clock) -> list[int]:
        """The longest order reached."""
        trail = []
        while self._compact() and not clock.expired():
            trail += [self._step(width) for _ in range(_LOOK_EVERY)]
        order: list[int] = []
        position = 0  # the sequences of a step are sorted, with those that failed last
        steps = pad_sequence(trail[::-1], batch_first=True).mT.tolist() if trail else []
        for parents, picks in steps:
            if picks[position] >= 0:
                order.append(picks[position])
                position = parents[position]
        return self._prefix + order[::-1]

    def _compact(self) -> bool:
        """Drop the candidates that no sequence can use. False if none is left."""
        kept = self._alive.any(0).nonzero()[:, 0]
        if 0 < len(kept) < 0.9 * len(self._names):
            self._rows, self._names, self._keys = (
                self._rows[kept],
                self._names[kept],
                self._keys[kept],
            )
            self._leverages, self._alive = self._leverages[..., kept], self._alive[:, kept]
        return len(kept) > 0

    def _step(self, width: int) -> Tensor:
        """Extend the best sequences by one point. Returns their parents and points, −1 for none."""
        candidates, costs, scores = self._branches(width)
        branches = candidates.shape[1]
        scores, order = scores.flatten().sort()
        # Orders of one set have the same future, so only the first is kept.
        hashes, by_hash = (
            (self._hashes[:, None] + self._keys[candidates]).flatten()[order].sort(stable=True)
        )
        repeats = torch.nn.functional.pad(hashes[1:] == hashes[:-1], (1, 0))
        scores.masked_fill_(repeats.scatter(0, by_hash, repeats), math.inf)
        scores, best = scores.topk(min(width, len(scores)), largest=False)
        chosen, valid = order[best], scores < math.inf
        parents, picks = chosen // branches, candidates.flatten()[chosen]

        self._used = self._used[parents] + costs.flatten()[chosen]
        self._hashes = self._hashes[parents] + self._keys[picks]
        self._alive = (self._alive[parents] & valid[:, None]).scatter_(1, picks[:, None], False)
        self._roots, (update,) = absorb(self._roots[parents], self._rows[picks, None, None])
        drop = update.directions[..., 0] @ self._rows.T
        self._leverages = self._leverages[parents].addcmul_(drop, drop, value=-1)
        return torch.stack([parents, self._names[picks].masked_fill_(~valid, -1)], 1)

    def _branches(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each sequence, its cheapest candidates, their costs, and the scores they lead to."""
        level, forgiven = self._style
        leverages, growth = self._leverages, 1 + self._rhos[:, None]
        ceiling = (leverages[:, :-1] * growth).amin(1)
        self._alive &= ceiling > 1 + _MARGIN
        own = leverages[:, level]
        costs = own.log1p().sub_(leverages[:, -1].log1p(), alpha=forgiven)
        costs.masked_fill_(~self._alive, math.inf)
        several = max(1, width // len(costs))  # a beam starts from a single sequence
        costs, screened = costs.topk(min(several * _SCREENED, costs.shape[1]), largest=False)

        nearest = leverages[:, :-1].gather(2, screened[:, None].expand(-1, len(_RHOS), -1))
        estimates = (nearest.log_().mT @ self._spline).add_(self._log_growth).amin(-1)
        wide = (estimates > _MARGIN) & (costs < math.inf)
        self._alive.scatter_(1, screened, wide)
        count = min(several * _BRANCHES, costs.shape[1])
        costs, cheapest = costs.masked_fill_(~wide, math.inf).topk(count, largest=False)
        candidates = screened.gather(1, cheapest)

        # After each branch, the squared widths of the rest, taken to shrink as one level does.
        root = self._roots[:, level]
        projected = self._rows[candidates] @ root
        projected *= (1 + own.gather(1, candidates)).rsqrt_()[..., None]
        drop = ((projected @ root.mT) @ self._rows.T).square_()
        ceiling.masked_fill_(~self._alive, 0.0)
        after = torch.addcmul(ceiling[:, None], drop, (ceiling / own)[:, None], value=-1, out=drop)
        torch.nn.functional.threshold(after, 1.0, math.inf, inplace=True)
        prospects = after.pow_(-_PROSPECT_POWER).nansum(-1).add_(1e-6).log_()
        return (
            candidates,
            costs,
            (self._used[:, None] + costs).sub_(prospects, alpha=_PROSPECT_WEIGHT),
        )
