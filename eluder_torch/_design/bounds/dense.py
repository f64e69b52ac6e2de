"""Two certificates for designs that take a large share of a small pool, with no repeats.

Both start from C = I + K/noise on the whole pool. docs/certificates.md has the proofs.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._covariance.forms import Features
from ..._domain.limits import Limits
from ..._numerics.distance import ROUNDOFF
from ..._numerics.linalg import diagonal, identity, plus_identity, solve_lower
from ..._util.clock import Clock
from ..._util.memory import allowed_entries
from ..criteria.base import Observed, Pool
from ..criteria.gain import Gain
from .certificate import Certificate
from .rank_aware import rank_aware_form
from .relaxation import BoundAt, Relaxation

_MOST_CANDIDATES = 1000
_EFFORT = 4e10  # operations for each: about a second
_MOST_STEPS = 80


def dense_certificates(
    pool: Pool, limits: Limits, picks: list[int], generator: torch.Generator, clock: Clock
) -> Iterator[tuple[Certificate, str]]:
    """Those that apply to designs like `picks`, each with its name. They are for plain gain."""
    count, size, gain = len(pool), len(picks), pool.criterion
    roomy = count <= _MOST_CANDIDATES and 24 * count**2 <= allowed_entries()
    dense = count / 8 <= size < count and not limits.repeats
    if not (isinstance(gain, Gain) and roomy and dense) or clock.expired():
        return
    factor = gain.factors(pool.subset(slice(0)), 0)[0]
    scale = pool.noise.rsqrt()
    matrix = plus_identity(factor.joint(pool.rows, pool.rows) * scale[:, None] * scale)
    matrix = (matrix + matrix.mT) / 2
    entry = 2 * factor.rounding(pool.signal, pool.noise.min().item()) + 8 * (count + 16) * ROUNDOFF
    error = entry * matrix.trace().item()  # in norm, and so in each log-eigenvalue, as C ⪰ I
    if not error < 1e-3:
        return

    def widened(offset: float, slopes: Tensor) -> Certificate:
        # A slope may be raised to 0, and then the bound holds for a design that stops short too.
        return Certificate(offset + 4 * count * error, slopes.clamp_min(0), limits)

    chosen = torch.zeros_like(scale).index_fill_(0, pool.index(picks), 1.0)
    if (found := _linx(matrix, chosen, clock)) is not None:
        yield widened(*found), "linx"
    if 3 * size > count and not clock.expired():
        yield widened(*_complement(matrix, chosen, generator, clock)), "complement"


def _complement(
    matrix: Tensor, chosen: Tensor, generator: torch.Generator, clock: Clock
) -> tuple[float, Tensor]:
    """The best points to take are the best to leave out under the inverse matrix."""
    values, vectors = torch.linalg.eigh(matrix)
    rows = vectors * (values[-1] / values - 1).clamp_min(0).sqrt()
    inverse = Gain(Features(), Observed(rows[:0], rows[:0, 0])).pool(rows, 1.0)
    left_out = (chosen == 0).nonzero()[:, 0].tolist()
    form = rank_aware_form(inverse, len(left_out))
    relaxation = Relaxation(inverse, Limits(), left_out, generator, form)
    found = relaxation.solve(BoundAt(len(left_out)), clock, tolerance=2e-4, effort=_EFFORT)
    slopes = values[-1].log() - found.slopes
    return values.log().sum().item() + found.offset - slopes.sum().item(), slopes


def _linx(matrix: Tensor, chosen: Tensor, clock: Clock) -> tuple[float, Tensor] | None:
    """Ascend ½·log det(γ·C·diag(v)·C + diag(1 − v)) − ½·T·log γ in v, and descend it in γ."""
    count, size = len(matrix), int(chosen.sum())
    logits = _summing_to(2 * chosen - 1, size)
    log_gamma = -2 * torch.linalg.eigvalsh(matrix)[count - size].log().item()
    best, least, push = None, math.inf, torch.zeros_like(logits)
    for _ in range(int(min(_MOST_STEPS, max(12, _EFFORT / (7 * count**3))))):
        taken, left = logits.sigmoid(), (-logits).sigmoid()
        scaled = matrix * math.exp(log_gamma / 2)
        lower, failed = torch.linalg.cholesky_ex((scaled * taken) @ scaled + left.diag())
        if failed or clock.expired():
            break
        # The bound holds for any triangular `root`, so only its product's rounding needs allowing.
        root = solve_lower(lower, identity(count, lower))
        slack = 2 * (count + 4) * ROUNDOFF
        lengths = (root @ scaled).norm(dim=0) + slack * root.norm() * scaled.norm(dim=0)
        inside, outside = lengths.square() * (1 + slack), root.square().sum(0) * (1 + slack)
        slopes = (inside - outside - log_gamma) / 2
        logs = diagonal(root).log()
        margin = slack * (outside.sum() + inside.sum() + logs.abs().sum() + size * abs(log_gamma))
        offset = ((outside.sum() - count) / 2 - logs.sum() + margin).item()
        bound = offset + slopes.topk(size).values.sum().item()
        if bound < least:
            best, least = (offset, slopes), bound
        surplus = (taken @ inside).item() - size
        if abs(surplus) < 1e-2 and least - offset - (taken @ slopes).item() < 1e-4 * abs(least):
            break
        shares = (root * left.sqrt()).mT @ (root * left.sqrt())
        curvature = max((shares.trace() - shares.square().sum()).item(), 1e-9)
        log_gamma -= max(-1.0, min(1.0, surplus / curvature))
        push = (inside / outside).log() + 0.6 * push
        moved = _summing_to((logits + push).clamp(-25, 25), size)
        logits, push = moved, moved - logits
    return best


def _summing_to(logits: Tensor, size: int) -> Tensor:
    """Shifted so that their sigmoids sum to `size`."""
    from scipy.optimize import brentq
    from scipy.special import expit

    values = logits.cpu().numpy()
    return logits + float(brentq(lambda shift: expit(values + shift).sum() - size, -80, 80))
