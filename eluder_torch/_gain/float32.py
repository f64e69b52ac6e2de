"""The gain of float32 features in float32, where a float64 measurement shows that this will do.

No figure of conditioning foretells the error: sums of equal terms, as from binary features, round
the same way at every step and lose a hundred times more than usual. So the error is measured.
With A = I + YYᵀ, its computed inverse W and normal rows v, the residuals r = v − vWA are exact in
float64 for the price of two thin products. The gain is off by the mean of r·v, and a root mean
square over the v estimates the norm of the gradient's error.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._numerics.blocks import Unresolved, factorise, inverse, one_batch, row_blocks
from .._numerics.linalg import diagonal
from .._util.checks import extremes
from .._util.memory import chunks
from .fused_features import drop_radial_parts
from .rows import Rows, gram_rows

# Eight probes make a norm seem four times too small once in 7,000 at worst, which is at rank one.
_PROBES = 8
_TOLERANCE = 5e-6  # on the measured relative errors, so a quarter of what is promised
_NORMALISING = 4 * 2.0**-24  # its rounding, which the probes do not see, beside the whole slope
NOISES = 1e-12, 1e12  # between which no square that matters leaves float32's range


class _Float32Gain(torch.autograd.Function):
    """The gradient is part of what is checked, so the forward pass computes it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            gain, slope, norms = _checked_results(x.float(), rows, ctx.needs_input_grad[0])
        ctx.rows = rows.without_rows()
        ctx.save_for_backward(x, slope, norms)
        return gain

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        x, slope, norms = ctx.saved_tensors
        if torch.is_grad_enabled():
            return ctx.rows.slope_with_graph(x, upstream), None
        factor = (upstream[..., None, None] if upstream.ndim else upstream) * (2 / ctx.rows.noise)
        return slope * (factor if norms is None else factor / norms), None


def _checked_results(
    z: Tensor, rows: Rows, train: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gain, noise/2 times its gradient in the scaled rows, and any norms taken out."""
    norms = None
    if rows.unit:
        norms = vector_norm(z, dim=-1, keepdim=True)
        least, most = extremes(norms)
        if not 1e-15 < least <= most < 1e15:
            raise Unresolved("squares leave the range of float32")
        z = z / norms
    tall = z.shape[-2] > z.shape[-1]
    wide = z.mT if tall else z
    factor = factorise(gram_rows(wide, rows.noise), row_blocks(wide.shape[-2], z), careful=False)
    gain, weights = diagonal(factor[0]).double().log().sum(-1).mul_(2), inverse(*factor)

    probes, exact = _probes(wide.shape[-2]), weights.double()
    image, residuals = _probed(probes, exact, wide, rows.noise)
    # The trace that the probes estimate, and two standard errors of that estimate.
    _require_within((residuals * probes).sum((-2, -1)).abs() + _norm(residuals), gain)
    if not train:
        return gain.float(), None, None

    # What is missing from probes·W·wide has this norm, since wide·wideᵀ = noise·(A − I).
    missing = residuals @ exact
    error = ((residuals - missing) * missing).sum((-2, -1)).abs().mul_(rows.noise).sqrt_()
    slope = z @ weights.mT if tall else weights @ z
    error += _norm(image.sub_(probes.float() @ (slope.mT if tall else slope)))
    if norms is None:
        _require_within(error, _norm(slope))
    else:
        error += _NORMALISING * _norm(slope)
        drop_radial_parts(slope, z)
        size = _norm(vector_norm(slope, dim=-1, keepdim=True) / norms)
        _require_within(error / norms.amin((-2, -1)), size)
    return gain.float(), slope, norms


@functools.lru_cache(16)
def _probes(size: int) -> Tensor:
    """Normal rows, scaled so that the norm of their product with a matrix estimates its own."""
    with torch.inference_mode(False):
        generator, shape = torch.Generator().manual_seed(0), (_PROBES, size)
        normal = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return normal / _PROBES**0.5


def _probed(probes: Tensor, weights: Tensor, wide: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """probes·weights·wide and probes·(I − weights·A) in float64, with no whole copy of `wide`."""
    solved = probes @ weights
    images, residuals = [], probes - solved
    for columns in chunks(wide.shape[-1], 2 * wide.numel() // wide.shape[-1]):
        part = wide[..., columns].double()
        images.append(solved @ part)
        residuals.sub_(images[-1] @ part.mT, alpha=1 / noise)
    return torch.cat(images, -1), residuals


def _norm(matrices: Tensor) -> Tensor:
    return vector_norm(matrices, dim=(-2, -1))  # type: ignore[no-any-return]


def _require_within(error: Tensor, size: Tensor) -> None:
    if not (error / size.abs()).max().item() <= _TOLERANCE:
        raise Unresolved("float32 loses too many digits")


def products_are_coarse() -> bool:
    """Whether the user lets the CPU round the factors of float32 products."""
    if hasattr(torch.backends.mkldnn, "matmul"):  # where the older question can raise
        return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "medium"


def float32_gain(rows: Rows) -> Tensor:
    gain: Tensor = _Float32Gain.apply(one_batch(rows.x), rows)  # type: ignore[no-untyped-call]
    return gain.view(rows.x.shape[:-2]) if rows.x.ndim > 3 else gain
