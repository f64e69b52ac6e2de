"""Grow an eluder sequence for a nonlinear class, by gradient ascent on pairs of its members.

Every candidate keeps a pair, which climbs to differ at the candidate while agreeing on the history.
The ascent is only a heuristic: a step counts once its pair has passed the witness's recheck.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._util.clock import Clock
from .parametric import ParametricClass
from .witness import PairWitness

_MOST_CANDIDATES = 192
_MOST_ENTRIES = 2**23  # parameters in one batch of pairs
_STEPS = 40
_LIVES = 3  # rounds in a row that a candidate may fail
_SHARPNESS = 8  # of the soft limit on disagreement
_MARGIN = 1e-7
_REDRAWS = 24


def random_offsets(
    function_class: ParametricClass, centre: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Members just inside the ball's surface."""
    normal = torch.randn(count, len(centre), generator=generator, dtype=torch.float64).to(centre)
    return normal * ((1 - _MARGIN) * function_class.radius / function_class._norms(normal))[:, None]


def random_pairs(function_class: ParametricClass, x: Tensor, generator: torch.Generator) -> Tensor:
    """Offsets (2·m, P): for each point, two neighbouring members that differ there if any do.

    A pair that agrees at its point has no gradient to part it. That is common: with one parameter
    the surface is two members, and a link can be flat. Such pairs are redrawn, at any depth.
    """
    centre, inputs = function_class._centre(x), x.repeat_interleave(2, 0)[:, None]
    offsets = random_offsets(function_class, centre, len(inputs), generator)
    rows = torch.arange(len(inputs), device=centre.device)
    for _ in range(_REDRAWS):
        if len(rows):
            values = function_class._evaluate(centre + offsets[rows], inputs[rows]).flatten(1)
            apart = (values[0::2] - values[1::2]).norm(dim=1) > 1e-9 * values[0::2].norm(dim=1)
            rows = rows[~apart.repeat_interleave(2)]
            depth = torch.rand(len(rows), 1, generator=generator, dtype=torch.float64).to(centre)
            offsets[rows] = depth * random_offsets(function_class, centre, len(rows), generator)
    return offsets


def climb(
    function_class: ParametricClass,
    offsets: Tensor,
    objective: Callable[[Tensor], Tensor],
    steps: int,
    rate: float,
    *,
    paired: bool = False,
) -> Tensor:
    """Projected Adam on a batch of offsets (B, P) from the centre, with a falling step size.

    Steps are a share of the radius or, if neighbouring rows are `paired`, of their distance.
    """
    radius = function_class.radius * (1 - _MARGIN)
    mean, square = torch.zeros_like(offsets), offsets.new_zeros(len(offsets), 1)
    for step in range(1, steps + 1):
        with torch.enable_grad():
            value = objective(offsets.requires_grad_()).sum()
            if not value.requires_grad:
                return offsets.detach()
            (gradient,) = torch.autograd.grad(value, offsets, materialize_grads=True)
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        # One scale for each member, so that the projection agrees with the step's geometry.
        mean, square = mean.lerp(gradient, 0.2), square.lerp(gradient.square().sum(1, True), 0.1)
        direction = mean / (1 - 0.8**step) / ((square / (1 - 0.9**step)).sqrt() + 1e-300)
        offsets, size = offsets.detach(), rate * 0.05 ** (step / steps)
        reach = (offsets[0::2] - offsets[1::2]).norm(dim=1, keepdim=True) / 2 if paired else None
        length = size * (radius if reach is None else reach.repeat_interleave(2, 0))
        offsets = function_class._project(offsets + length * direction, radius)
    return offsets


class _Population:
    """Pairs as offsets (B, 2, P), one pair for each of the candidates `members`."""

    def __init__(
        self, function_class: ParametricClass, x: Tensor, epsilon: float, generator: torch.Generator
    ) -> None:
        self.function_class, self.x, self.epsilon = function_class, x, epsilon
        self.generator, self.centre = generator, function_class._centre(x)
        self.waiting = torch.randperm(len(x), generator=generator).to(x.device)
        self.room = max(1, min(_MOST_CANDIDATES, _MOST_ENTRIES // (2 * len(self.centre))))
        self.members, self.lives = self.waiting[:0], self.waiting[:0]
        self.pairs = self.centre.new_empty(0, 2, len(self.centre))
        self.picks: list[int] = []

    def fresh_pairs(self, members: Tensor) -> Tensor:
        offsets = random_pairs(self.function_class, self.x[members], self.generator)
        return offsets.reshape(len(members), 2, len(self.centre))

    def refill(self) -> bool:
        """Drop the dead and admit waiting candidates. False once none is left."""
        alive = self.lives > 0
        count = self.room - int(alive.sum())
        new, self.waiting = self.waiting[:count], self.waiting[count:]
        self.members = torch.cat([self.members[alive], new])
        self.lives = torch.cat([self.lives[alive], torch.full_like(new, _LIVES)])
        self.pairs = torch.cat([self.pairs[alive], self.fresh_pairs(new)])
        return len(self.members) > 0

    def measure(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Squared gaps in units of ε: at each pair's candidate, and summed over the history."""
        history = self.members.new_tensor(self.picks).expand(len(pairs), -1)
        inputs = self.x[torch.cat([history, self.members[:, None]], 1)].repeat_interleave(2, 0)
        values = self.function_class._evaluate(self.centre + pairs.flatten(0, 1), inputs)
        gaps = ((values[0::2] - values[1::2]) / self.epsilon).square().sum(-1)
        return gaps[:, -1], gaps[:, :-1].sum(1)

    def improve(self) -> Tensor:
        """Climb, then pull each pair together until it agrees on the history. Returns the gaps."""

        def objective(offsets: Tensor) -> Tensor:
            gap, energy = self.measure(offsets.unflatten(0, (-1, 2)))
            excess = torch.nn.functional.softplus((energy + 1e-30).log(), _SHARPNESS / 2)
            return (gap + 1e-12).log() - excess

        offsets = climb(
            self.function_class, self.pairs.flatten(0, 1), objective, _STEPS, 0.25, paired=True
        )
        self.pairs = climbed = offsets.reshape(self.pairs.shape)
        best = climbed.new_zeros(len(climbed))
        for anchor in (climbed.mean(1, keepdim=True), climbed[:, :1], climbed[:, 1:]):
            share = torch.ones_like(best)
            for _ in range(4):  # one step is exact for a linear class
                trial = torch.lerp(anchor, climbed, share[:, None, None])
                gap, energy = self.measure(trial)
                better = (energy <= 1 - _MARGIN) & (gap > best)
                best = torch.where(better, gap, best)
                self.pairs = torch.where(better[:, None, None], trial, self.pairs)
                share = (share * (1 - 1e-3) / energy.nan_to_num(4.0).sqrt()).clamp_max(1)
        return best


def grow_sequence(
    function_class: ParametricClass,
    x: Tensor,
    epsilon: float,
    generator: torch.Generator,
    clock: Clock,
) -> tuple[list[int], PairWitness]:
    """Always take the narrowest candidate that has a witness."""
    population = _Population(function_class, x, epsilon, generator)
    centre, picks = population.centre, population.picks
    proved = [centre.new_empty(0, 2, len(centre))]
    with clock.bar("sequence", None) as advance:
        while population.refill() and not clock.expired():
            gaps = population.improve()
            hopeful = gaps > 1 + _MARGIN
            population.lives = torch.where(hopeful, _LIVES, population.lives - 1)
            # A pair that is far off is in a rut, such as a dead unit, so it starts afresh.
            stuck = gaps < 0.25
            population.pairs[stuck] = population.fresh_pairs(population.members[stuck])
            for local in gaps.masked_fill(~hopeful, math.inf).argsort()[: int(hopeful.sum())]:
                pair, pick = centre + population.pairs[local], int(population.members[local])
                population.lives[local] = 0
                witness = PairWitness(pair[:1], pair[1:], function_class)
                if witness._proves_step(0, x[[*picks, pick]], epsilon):
                    picks.append(pick)
                    proved.append(pair[None])
                    advance(1)
                    break
    pairs = torch.cat(proved)
    return picks, PairWitness(pairs[:, 0].clone(), pairs[:, 1].clone(), function_class)
