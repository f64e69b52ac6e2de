"""How much a design lowers the mean variance of predictions at a set of target points."""

import math

import torch
from torch import Tensor

from .._covariance.recognise import Kernel
from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import checked_psd, identity, plus_identity, ridge_root, solve_lower
from .._posterior.precision import check_precision
from .._posterior.square_root import absorb_in_blocks
from .._util.checks import TensorLike, broadcast_batches
from .._util.devices import hands_back
from .._util.memory import within_memory
from .._util.modes import values_of
from .._util.operators import guard
from .compilable import compilable
from .request import GainRequest, check_request
from .targets import as_targets


@compilable
@hands_back("x")
def variance_gain(
    x: TensorLike,
    targets: Tensor,
    *,
    kernel: Kernel | None,
    noise: TensorLike,
    given: TensorLike | None,
    given_noise: TensorLike | None,
) -> Tensor:
    request, dtype = check_request(x, kernel, noise, given, given_noise, fixed=True)
    aims, _ = as_targets(targets, None, request.covariance, request.x)
    return variance_increments(request, aims, each=False).to(dtype)


def variance_increments(request: GainRequest, targets: Tensor, *, each: bool) -> Tensor:
    """log(variance before/after), for all of x together or with `each` point by point."""
    batch = broadcast_batches(x=request.batch, targets=targets.shape[:-2])
    parts = (request.given, request.given_noise), (request.x, request.noise)
    points = torch.cat([p.expand(*batch, -1, -1) for p, _ in parts], -2)
    scales = torch.cat([n.rsqrt().expand(*batch, p.shape[-2]) for p, n in parts], -1)
    seen, count = request.given.shape[-2], points.shape[-2]
    features, outputs = request.covariance.feature_count(points), request.covariance.outputs
    explicit = 0 < features <= max(count, 1024)
    side = features if explicit else outputs * count
    entries = 6 * math.prod(batch) * side * (side + outputs * (count + targets.shape[-2]))
    what, counts = "The variance at {:,} targets after {:,} points", [targets.shape[-2], count]
    points = within_memory(points, entries, what, counts, "Pass fewer targets, or split the batch.")

    sizes = list(range(seen, count + 1)) if each else [seen, count]
    totals = _on_features if explicit else _on_gram
    steps = -_reducible(totals(request, points, scales, targets, sizes)).log().diff()
    return steps if each else steps[..., 0]


@guard
def _reducible(variances: Tensor) -> None:
    if not values_of(variances[..., 0] > 0).all():
        raise ValueError(
            "The variance at the targets is 0 before any point is added, so none can lower it. "
            "Pass targets at which the kernel is not 0."
        )


def _on_features(
    request: GainRequest, points: Tensor, scales: Tensor, targets: Tensor, sizes: list[int]
) -> Tensor:
    """From a root of the information matrix: nothing is subtracted, so any noise will do."""
    rows, aims = (
        request.covariance.embed(points) * scales[..., None],
        request.covariance.embed(targets),
    )
    first, last = (_lower_root(rows[..., :size, :]) for size in (sizes[0], sizes[-1]))
    before, after = (solve_lower(lower, aims.mT).square().sum((-2, -1)) for lower in (first, last))
    if len(sizes) < 3:
        return torch.stack(torch.broadcast_tensors(before, after)[: len(sizes)], -1)
    # What is left at the end, and what each later row removed, add up to every other total.
    root = solve_lower(first, identity(first.shape[-1], first)).mT
    _, steps = absorb_in_blocks(root, rows[..., sizes[0] :, :])
    removed = torch.cat([(aims @ step.directions).square().sum(-2) for step in steps], -1)
    between = torch.cat([removed[..., 1:], after[..., None]], -1).flip(-1).cumsum(-1).flip(-1)
    return torch.cat([before[..., None], between], -1)


def _lower_root(rows: Tensor) -> Tensor:
    return ridge_root(rows).mT if rows.shape[-2] else identity(rows.shape[-1], rows)


def _on_gram(
    request: GainRequest, points: Tensor, scales: Tensor, targets: Tensor, sizes: list[int]
) -> Tensor:
    covariance = request.covariance
    scales = scales.repeat_interleave(covariance.outputs, -1)
    gram = covariance.matrix(points) * scales[..., :, None] * scales[..., None, :]
    if not covariance.known_psd:
        gram = checked_psd(gram, None)
    lower, failed = torch.linalg.cholesky_ex(plus_identity(gram))
    explained = solve_lower(lower, covariance.matrix(points, targets) * scales[..., None])
    removed = torch.nn.functional.pad(explained.square().sum(-1).cumsum(-1), (1, 0))
    prior = covariance.diagonal(targets).sum(-1, keepdim=True)
    variances = prior - torch.cat(
        [removed.narrow(-1, covariance.outputs * s, 1) for s in sizes], -1
    )
    floor = ((gram.shape[-1] + 16) * ROUNDOFF + covariance.lost_on_whole_sets) * prior
    count = points.shape[-2] + targets.shape[-2] if request.strict else None
    return _resolved_variances(variances, floor.expand_as(variances), failed, count)


@guard
def _resolved_variances(
    variances: Tensor, floor: Tensor, failed: Tensor, count: int | None
) -> None:
    if values_of(failed).any():
        raise ValueError("noise is too small for float64 beside the kernel's variance. Raise it.")
    # The relative error of a variance is the error of its logarithm.
    error = values_of(floor / variances.maximum(floor)).nan_to_num().max().item()
    if error >= 1:
        raise ValueError(
            "noise is too small for float64: the variance that is left at the targets is lost in "
            "the rounding of the kernel's own. Raise noise."
        )
    check_precision(error, points=count)
