"""Grow an eluder sequence for a nonlinear class, by gradient ascent on pairs of its members.

Every candidate keeps a pair, which climbs to differ at the candidate while agreeing on the history.
The ascent is only a heuristic: a step counts once its pair has passed the witness's recheck.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._dimension.searches.findings import Search
from .._util.seeds import make_generator
from .parameter_ball import ParameterBall

_MOST_CANDIDATES = 192
_MOST_ENTRIES = 2**23  # parameters in one batch of pairs
_STEPS = 40
_LIVES = 3  # rounds in a row that a candidate may fail
_SHARPNESS = 8  # of the soft limit on disagreement
_MARGIN = 1e-7
_REDRAWS = 24
_STARTS = 4  # pairs for each width, since one can end on a low peak


def random_offsets(
    kind: ParameterBall, centre: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Members just inside the ball's surface."""
    normal = torch.randn(count, len(centre), generator=generator, dtype=torch.float64).to(centre)
    return normal * ((1 - _MARGIN) * kind.radius / kind._norms(normal))[:, None]


def random_pairs(kind: ParameterBall, x: Tensor, generator: torch.Generator) -> Tensor:
    """Offsets (m, 2, P): for each point, two members that differ there if any do.

    A pair that agrees at its point has no gradient to part it. That is common: with one parameter
    the surface is two members, and a link can be flat. Such pairs are redrawn, at any depth.
    """
    centre, inputs = kind._centre(x), x.repeat_interleave(2, 0)[:, None]
    offsets = random_offsets(kind, centre, len(inputs), generator)
    rows = torch.arange(len(inputs), device=centre.device)
    for _ in range(_REDRAWS):
        if len(rows):
            values = kind._evaluate(centre + offsets[rows], inputs[rows]).flatten(1)
            apart = (values[0::2] - values[1::2]).norm(dim=1) > 1e-9 * values[0::2].norm(dim=1)
            rows = rows[~apart.repeat_interleave(2)]
            depth = torch.rand(len(rows), 1, generator=generator, dtype=torch.float64).to(centre)
            offsets[rows] = depth * random_offsets(kind, centre, len(rows), generator)
    return offsets.view(len(x), 2, len(centre))


def climb(
    kind: ParameterBall,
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
    radius = kind.radius * (1 - _MARGIN)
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
        offsets = kind._project(offsets + length * direction, radius)
    return offsets


def pair_inputs(given: Tensor, x: Tensor) -> Tensor:
    """For both members of each point's pair: the history, then the point."""
    return torch.cat([given.expand(len(x), *given.shape), x[:, None]], 1).repeat_interleave(2, 0)


def _improve(
    kind: ParameterBall, pairs: Tensor, x: Tensor, given: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Each pair (2, P) climbs apart at its point, then closes until it agrees on `given`.

    Also returns their squared gaps in units of ε; 0 for a pair that does not agree.
    """
    centre, inputs = kind._centre(x), pair_inputs(given, x)

    def measure(offsets: Tensor) -> tuple[Tensor, Tensor]:
        values = kind._evaluate(centre + offsets, inputs)
        gaps = ((values[0::2] - values[1::2]) / epsilon).square().sum(-1)
        return gaps[:, -1], gaps[:, :-1].sum(1)

    def objective(offsets: Tensor) -> Tensor:
        gap, energy = measure(offsets)
        excess = torch.nn.functional.softplus((energy + 1e-30).log(), _SHARPNESS / 2)
        return (gap + 1e-12).log() - excess

    offsets = climb(kind, pairs.flatten(0, 1), objective, _STEPS, 0.25, paired=True)
    pairs = climbed = offsets.reshape(pairs.shape)
    best = climbed.new_zeros(len(climbed))
    for anchor in (climbed.mean(1, keepdim=True), climbed[:, :1], climbed[:, 1:]):
        share = torch.ones_like(best)
        for _ in range(4):  # one step is exact for a linear class
            trial = torch.lerp(anchor, climbed, share[:, None, None])
            gap, energy = measure(trial.flatten(0, 1))
            better = (energy <= 1 - _MARGIN) & (gap > best)
            best, pairs = gap.where(better, best), trial.where(better[:, None, None], pairs)
            share = (share * (1 - 1e-3) / energy.nan_to_num(4.0).sqrt()).clamp_max(1)
    return pairs, best


def best_of_starts(reach: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The largest of several tries of a random search at each point."""
    if len(x) == 0:
        return x.new_zeros(0, dtype=torch.float64)
    parts = x.repeat_interleave(_STARTS, 0).split(64)
    return torch.cat([reach(part) for part in parts]).view(-1, _STARTS).amax(1)


def reached_widths(kind: ParameterBall, x: Tensor, given: Tensor, epsilon: float) -> Tensor:
    generator = make_generator(0)

    def reach(part: Tensor) -> Tensor:
        pairs, found = random_pairs(kind, part, generator), []
        for _ in range(_LIVES):
            pairs, gaps = _improve(kind, pairs, part, given, epsilon)
            found.append(gaps)
        return epsilon * torch.stack(found).amax(0).sqrt()

    return best_of_starts(reach, x)


def grow_sequence(kind: ParameterBall, x: Tensor, search: Search) -> tuple[list[int], Tensor]:
    """Always take the narrowest candidate that has a witness. Returns picks and their pairs."""
    centre, generator = kind._centre(x), search.generator
    waiting = torch.randperm(len(x), generator=generator).to(x.device)
    room = max(1, min(_MOST_CANDIDATES, _MOST_ENTRIES // (2 * len(centre))))
    members, lives, pairs = waiting[:0], waiting[:0], centre.new_empty(0, 2, len(centre))
    picks: list[int] = []
    proved = [pairs]
    with search.clock.bar("sequence", None) as advance:
        while ((alive := lives > 0).any() or len(waiting)) and not search.clock.expired():
            new, waiting = waiting.tensor_split([room - int(alive.sum())])
            members = torch.cat([members[alive], new])
            lives = torch.cat([lives[alive], torch.full_like(new, _LIVES)])
            pairs = torch.cat([pairs[alive], random_pairs(kind, x[new], generator)])
            pairs, gaps = _improve(kind, pairs, x[members], x[picks], search.epsilon)
            hopeful = gaps > 1 + _MARGIN
            lives = torch.where(hopeful, _LIVES, lives - 1)
            # A pair that is far off is in a rut, such as a dead unit, so it starts afresh.
            stuck = gaps < 0.25
            pairs[stuck] = random_pairs(kind, x[members[stuck]], generator)
            for local in gaps.masked_fill(~hopeful, math.inf).argsort()[: int(hopeful.sum())]:
                pair, pick, lives[local] = centre + pairs[local], int(members[local]), 0
                if kind._separates(pair, x[[*picks, pick]], search.epsilon):
                    picks.append(pick)
                    proved.append(pair[None])
                    advance(1)
                    break
    return picks, torch.cat(proved)
