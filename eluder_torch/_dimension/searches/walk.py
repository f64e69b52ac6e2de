"""Grow a long eluder sequence, one proved step at a time.

Posteriors at several noise levels ρ·(ε/2S)² estimate every candidate's width, and mixing two of
their covariance functions gives the chosen candidate a witness. No step needs a decomposition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..._design.criteria.base import Pool
from ..._posterior.factor import Factor, Index
from ..._posterior.feature_factor import FeatureFactor
from ..._posterior.kernel_factor import KernelFactor
from ..._posterior.make_factor import make_factor
from ..._util.clock import Clock
from ..._util.memory import allowed_entries
from ..._util.modes import queues_work
from ..geometry import dot_error
from ..independence import Unscaled

_RHOS = tuple(4.0**power for power in range(-5, 4))  # evenly spaced in log ρ
_NARROW = 256  # features; below this the d×d form is cheap
_GRAM_RESOLVES = 4e5  # of k(x, x)/noise
_MIXES = 128
_MOST_ENTRIES = 2**26  # of the posteriors on the pool: 512 MB
_FINALISTS = 256
_PATIENCE = 32  # failures in a row
_BURST = 64  # steps that a GPU takes before the host looks
_BLANK = 1e100


@dataclass
class ProvedSteps:
    """`witnesses[t]` holds feature weights, or coefficients on the first t + 1 points.

    Witnesses are scaled as if ε were 1.
    """

    picks: list[int] = field(default_factory=list)
    witnesses: list[Tensor] = field(default_factory=list)
    on_features: bool = False
    increments: list[float] = field(default_factory=list)  # of the gain at ρ = 1, rounded down
    work: float = 0.0
    cut_short: bool = False  # by memory, before the pool ran out

    def __len__(self) -> int:
        return len(self.picks)


Choice = Callable[["_Walk", Tensor], Tensor]  # from the ceilings to candidates, the best first


def _estimated_log_widths(ceilings: Tensor) -> Tensor:
    """log (w/ε)², from its ceilings at levels that are evenly spaced in log ρ along dimension 0."""
    logs = ceilings.log()
    least, level = logs.min(0, keepdim=True)
    # A parabola through the best level and its neighbours estimates the minimum between them.
    middle = level.clamp(1, len(logs) - 2)
    left, centre, right = (logs.gather(0, middle + step) for step in (-1, 0, 1))
    dip = (right - left).square() / (8 * (left + right - 2 * centre)).clamp_min(1e-12)
    return (least - dip * (level == middle))[0]


class _Walk:
    """`pool.noise` is (ε/2S)² throughout."""

    def __init__(self, pool: Pool, rhos: tuple[float, ...], generator: torch.Generator) -> None:
        self._pool, self._generator, self._unit = pool, generator, pool.noise[0].item()
        self._covariance = pool.criterion.covariance
        self._rhos, self._at_one = pool.prior.new_tensor(rhos), rhos.index(1.0)
        self._noise = self._rhos[:, None] * self._unit
        self._to_ceiling = (1 + 1 / self._rhos) / self._unit
        self._members = torch.arange(len(pool), device=pool.prior.device)
        self._alive, self._living = torch.ones_like(self._members, dtype=torch.bool), len(pool)
        # With more features than candidates the n×n form is far faster, but it resolves less.
        wide = pool.rows.shape[-1] >= max(len(pool), _NARROW) and pool.signal < _GRAM_RESOLVES
        form: Callable[..., Factor] = KernelFactor if wide else make_factor
        self._factor = form(
            self._covariance, pool.rows, pool.prior, batch=(len(rhos),), slack=pool.slack
        )
        self._factor.least_noise = min(rhos) * self._unit
        self.sequence = ProvedSteps(on_features=isinstance(self._factor, FeatureFactor))
        # The factor's points. On a GPU some are blanks, left by steps that failed.
        self._history, self._real = self._members[:0], self._alive[:0]
        self._gram, self._failures = pool.prior.new_empty(0, 0), 0
        # Convex combinations of neighbouring levels; the extra last level is ρ = ∞.
        positions = torch.linspace(0, len(rhos), len(rhos) * _MIXES + 1).to(self._rhos)
        levels = torch.arange(len(rhos) + 1).to(self._rhos)
        self._mixes = (1 - (positions[:, None] - levels).abs()).clamp_min(0)

    def run(self, choose: Choice, longest: int, clock: Clock) -> ProvedSteps:
        sequence, bursts = self.sequence, queues_work(self._members.device)
        if not sequence.on_features:  # beside the factors, the Gram matrix and the witnesses
            longest = int(min(longest, math.sqrt(allowed_entries() / 16 / (len(self._rhos) + 1))))
        stalled = True
        with clock.bar("sequence", None) as advance:
            while self._alive.any() and not clock.expired():
                before = len(sequence)
                room = math.inf if sequence.on_features else longest - before
                if room <= 0:
                    sequence.cut_short = True
                    break
                self._compact()
                few_blanks = len(self._history) < min(2 * before + 64, longest)
                if bursts and (sequence.on_features or few_blanks) and not stalled:
                    self._burst(choose, int(min(_BURST, room)))
                else:
                    self._step(choose)
                stalled = len(sequence) == before
                advance(len(sequence) - before)
        return self._without_blanks()

    def _ceilings(self) -> Tensor:
        # Each level bounds (w/ε)² from above, and a dependent point stays dependent.
        ceilings = self._factor.pool_variance * self._to_ceiling[:, None]
        self._alive &= ceilings.amin(0) > 1
        return ceilings

    def _step(self, choose: Choice) -> None:
        ceilings = self._ceilings()
        self._living = int(self._alive.count_nonzero())
        if not self._living:
            return None
        chosen = choose(self, ceilings)
        order, position, skip = chosen[self._alive[chosen]].tolist(), 0, 1
        while position < len(order):
            local = slice(order[position], order[position] + 1)
            witness, proved = self._witness(local)
            if proved:
                self._alive[local], self._failures = False, 0
                increment = self._take(local, proved, self._noise)
                return self._record([int(self._history[-1])], [witness], increment)
            # Its neighbours in the order are just as marginal, so give up on more each time.
            skip = skip if len(order) < _FINALISTS else 2 * skip
            self._alive[order[position : position + skip]] = False
            position, self._failures = position + skip, self._failures + 1
        return None

    def _burst(self, choose: Choice, count: int) -> None:
        """Queue steps without waiting. One that fails is observed at a noise that tells nothing."""
        witnesses, increments = [], []
        for _ in range(count):
            local = choose(self, self._ceilings())[:1]
            witness, proved = self._witness(local)
            proved &= self._alive[local]
            self._alive.index_fill_(0, local, False)
            noise = self._noise.where(proved, self._noise * _BLANK)
            increments.append(self._take(local, proved, noise))
            witnesses.append(witness)
        real = self._real[-count:]
        kept = [witness for witness, keep in zip(witnesses, real.tolist(), strict=True) if keep]
        self._record(self._history[-count:][real].tolist(), kept, torch.cat(increments)[real])

    def _record(self, picks: list[int], witnesses: list[Tensor], increments: Tensor) -> None:
        self.sequence.picks += picks
        self.sequence.witnesses += witnesses
        if len(self._rhos) == 1:
            rounding = self._factor.rounding(0.0, self._unit)
            self.sequence.increments += (increments - rounding).tolist()

    def _without_blanks(self) -> ProvedSteps:
        sequence = self.sequence
        if len(self._history) > len(sequence) and not sequence.on_features:
            columns = self._real.nonzero()[:, 0]
            sequence.witnesses = [row[columns[:n]] for n, row in enumerate(sequence.witnesses, 1)]
        return sequence

    def narrowest(self, ceilings: Tensor, shuffle: float) -> Tensor:
        """The living candidates of least width, narrowest first; `shuffle` blurs that order."""
        rough = ceilings.amin(0).masked_fill_(~self._alive, math.inf)
        if len(self.sequence) == 0:  # widths tie here, so let the first candidate or chance decide
            rough = rough.float().double()
            if shuffle:
                rough *= 1 + self._random(len(rough))
            return rough.argmin()[None]
        finalists = rough.topk(min(_FINALISTS, self._living, len(rough)), largest=False).indices
        estimate = _estimated_log_widths(ceilings[:, finalists])
        living = self._alive[finalists] & ~(estimate < -0.01)
        self._alive.scatter_(0, finalists, living)
        if shuffle:
            estimate = estimate.clamp_min(1e-4) * (shuffle * self._random(len(estimate))).exp()
        return finalists[estimate.masked_fill_(~living, math.inf).argsort(stable=True)]

    def widest(self, ceilings: Tensor) -> Tensor:
        scores = ceilings[self._at_one].masked_fill(~self._alive, -1.0)
        if self._failures < _PATIENCE:
            return scores.argmax()[None]
        # The widest keep failing, so what is left is marginal, and not worth a try for each.
        return scores.topk(min(len(scores), max(_FINALISTS, self._living // 2))).indices

    def _random(self, count: int) -> Tensor:
        values = torch.rand(count, generator=self._generator, dtype=torch.float64)
        return values.to(self._rhos.device, non_blocking=True)

    def _witness(self, local: Index) -> tuple[Tensor, Tensor]:
        """The best function for one candidate, and whether it proves independence."""
        pool, factor, count = self._pool, self._factor, len(self._history)
        index = torch.cat([self._history, self._members[local]])
        rows, priors = pool.rows[index], pool.prior[index] / self._unit
        functions = factor.covariance_with(local)
        if self.sequence.on_features:
            rows = rows / math.sqrt(self._unit)
            functions = torch.cat([functions, rows[-1:]])
            values, products = functions @ rows.T, functions @ functions.T
            mass = functions.norm(dim=1)
        else:
            functions = torch.nn.functional.pad(functions, (0, 0, 0, 1))
            functions[:, :-1].mul_(self._real)
            functions[-1, -1:].fill_(1.0)
            values = functions @ self._extended_gram(rows)
            products, mass = values @ functions.T, functions.abs() @ priors.sqrt()

        mixes = self._mixes / values[:, -1].abs().clamp_min(1e-150)
        before = values[:, :-1] * self._real
        energies = before @ before.T
        # Forming these small Gram matrices rounds too; this covers it.
        error = dot_error(self._covariance, rows.shape[-1], count)
        rounding = error * (mixes @ energies.diagonal().sqrt()).square()
        mixed = Unscaled(
            mixes @ values[:, -1],
            ((mixes @ products) * mixes).sum(1),
            ((mixes @ energies) * mixes).sum(1) + rounding,
            mixes @ mass,
        )
        multiples, reached = mixed.scaled(priors[-1], priors[:-1].sum(), error)
        value, best = reached.nan_to_num(0.0).max(0, keepdim=True)
        self.sequence.work += 2e7 + 40 * len(self._rhos) * functions.shape[1] * count
        return multiples[best] * (mixes[best][0] @ functions), value > 1

    def _extended_gram(self, rows: Tensor) -> Tensor:
        """The Gram matrix of the sequence and one candidate, in units of (ε/2S)²."""
        count = len(rows)
        if count > len(self._gram):
            self._gram = torch.nn.functional.pad(self._gram, (0, count + 16, 0, count + 16))
        column = self._covariance.matrix(rows[-1:], rows)[0] / self._unit
        self._gram[count - 1, :count] = self._gram[:count, count - 1] = column
        return self._gram[:count, :count]

    def _take(self, local: Index, proved: Tensor, noise: Tensor) -> Tensor:
        self._history = torch.cat([self._history, self._members[local]])
        self._real = torch.cat([self._real, proved])
        terms = self._pool.rows.shape[-1] if self.sequence.on_features else len(self._history)
        self.sequence.work += 40 * len(self._rhos) * len(self._members) * (terms + 16)
        return self._factor.add_from_pool(local, noise)[self._at_one]

    def _compact(self) -> None:
        """Drop dead candidates once they are many, and living ones at random if memory is short."""
        alive, rank = self._alive.nonzero()[:, 0], 1.5 * len(self._history) + 16
        entries = min(_MOST_ENTRIES, allowed_entries() / 4)
        room = math.inf if self.sequence.on_features else entries / (len(self._rhos) * rank)
        if len(self._members) > room and len(alive) > 0.7 * room:
            alive = alive[self._random(len(alive)).topk(int(0.7 * room)).indices].sort().values
            self.sequence.cut_short = True
        elif len(self._members) <= room and len(alive) > 0.7 * len(self._members) - 256:
            return
        self._factor, self._members = self._factor.restricted(alive), self._members[alive]
        self._alive = self._alive[alive]


def widest_first(pool: Pool, generator: torch.Generator, clock: Clock) -> ProvedSteps:
    """Greedy on the gain: short, but cheap, and the construction behind Theorem 3.2."""
    return _Walk(pool, (1.0,), generator).run(_Walk.widest, 4096, clock)


def narrowest_first(
    pool: Pool, generator: torch.Generator, clock: Clock, shuffle: float = 0.0
) -> ProvedSteps:
    """Always take the point that reveals least, which makes sequences several times longer."""
    walk = _Walk(pool, _RHOS, generator)
    return walk.run(lambda self, ceilings: self.narrowest(ceilings, shuffle), 1536, clock)
