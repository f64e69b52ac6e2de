"""The one choice among the ways to compute a gain.

| Path | For | Where |
|---|---|---|
| "float32" | Many features in float32 or a half type, on the CPU | `float32.py` |
| "fused features" | Features, through their smaller Gram matrix | `fused_features.py` |
| "feature gram" | The same in plain operations, by any `method` | `feature_form.py` |
| "qr" | Any features, however dependent | `rows.py` |
| "fused kernel" | A lone RBF or Matérn kernel | `fused.py` |
| "operator" | The same under the compiler, which then runs this choice again, eagerly | below |
| "gram" | Any kernel, in plain operations | `kernel_form.py` |
"""

import math
from typing import Literal, cast

import torch
from torch import Tensor

from .._covariance.forms import Stationary, select_columns
from .._covariance.profiles import PROFILES
from .._numerics.blocks import Unresolved
from .._numerics.distance import TRACED_UP_TO
from .._util.checks import result_dtype
from .._util.modes import surely_at_most, traced, under_transform
from .._util.operators import opaque
from .feature_form import as_rows, empty_gain, feature_gram_gain
from .float32 import NOISES, float32_gain, products_are_coarse
from .fused import fused_kernel_gain
from .fused_features import fused_feature_gain
from .kernel_form import kernel_gain
from .logdet import TINY, Method
from .request import GainRequest
from .rows import Rows, qr_gain, safe_trace

Path = Literal[
    "float32", "fused features", "feature gram", "qr", "fused kernel", "operator", "gram"
]

_FLOAT32_FROM = 2**21  # multiplications in a Gram matrix; below, the check costs what it saves


def choose_paths(
    problem: GainRequest | Rows, method: Method = "auto", *, tracing: bool = False
) -> list[Path]:
    """The paths to try, in order. All but the last may find that they would lose digits."""
    fuses = method == "auto" and not under_transform()  # our backward passes serve no transform
    x = problem.x
    if isinstance(problem, Rows):
        conditioned = problem.trace <= safe_trace(torch.float64) and not problem.unread
        plain = conditioned if method == "auto" else method != "qr" and not tracing
        paths: list[Path] = ["feature gram" if plain else "qr"]
        if not fuses or problem.least < TINY or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return paths
        if not problem.unread or problem.trace <= safe_trace(x.dtype):
            paths.insert(0, "fused features")
        narrow = x.dtype != torch.float64 and x.is_cpu and NOISES[0] <= problem.noise <= NOISES[1]
        if narrow and x.numel() * min(x.shape[-2:]) >= _FLOAT32_FROM and not products_are_coarse():
            paths.insert(0, "float32")
        return paths

    batch, count, seen = problem.batch, x.shape[-2], problem.given.shape[-2]
    if not fuses or problem.covariance.stationary is None:
        return ["gram"]
    if tracing:
        pairs = math.prod(batch) * (count + seen) ** 2 * x.shape[-1]
        return ["gram" if surely_at_most(pairs, TRACED_UP_TO) else "operator"]
    if batch and problem.given.shape[:-2] != batch and seen > 2 * count:
        return ["gram"]  # which factorises a shared history once for the whole batch
    return ["fused kernel", "gram"]


def solve(
    problem: GainRequest | Rows, method: Method = "auto", *, tracing: bool = False
) -> tuple[Tensor, Path]:
    """The gain, and the path that gave it."""
    *hopeful, last = choose_paths(problem, method, tracing=tracing)
    for path in hopeful:
        try:
            return _follow(path, problem, method), path
        except Unresolved:
            continue
    return _follow(last, problem, method), last


def _follow(path: Path, problem: GainRequest | Rows, method: Method) -> Tensor:
    if isinstance(problem, Rows):
        if path == "float32":
            return float32_gain(problem)
        if path == "fused features":
            return fused_feature_gain(problem)
        rows = problem.whitened()
        gain = qr_gain(rows) if path == "qr" else feature_gram_gain(rows, problem.trace, method)
        return gain.to(result_dtype(problem.x))
    if path == "operator":
        return _through_operator(problem)
    return fused_kernel_gain(problem) if path == "fused kernel" else kernel_gain(problem, method)


@opaque(empty_gain)
def feature_gain(
    x: Tensor, noise: Tensor, given: Tensor, given_noise: Tensor, method: Method, strict: bool
) -> Tensor:
    """The gain of features. Each noise is a column, with one entry or one for each row."""
    rows = as_rows(x, noise, given, given_noise, strict)
    tracing = under_transform() and traced()
    return solve(rows, method, tracing=tracing)[0].to(result_dtype(x))


def _through_operator(request: GainRequest) -> Tensor:
    kernel, batch = cast(Stationary, request.covariance.stationary), request.batch
    scale = kernel.outputscale[..., None]
    # With its own copy of each parameter, a set's gradient can be found in the forward pass.
    x, nugget, rates = (
        each.expand(*batch, -1, -1)
        for each in (request.x, (request.noise / scale)[..., None], kernel.inverse_lengthscale)
    )
    if not request.given.shape[-2]:
        given, given_nugget = x.detach()[..., :0, :], nugget.detach()[..., :1, :]
    else:  # whose Gram matrix the sets may share
        given, given_nugget = request.given, (request.given_noise / scale)[..., None]
        rates = kernel.inverse_lengthscale
    x, given = select_columns(x, kernel.dims), select_columns(given, kernel.dims)
    return _stationary_gain(x, nugget, given, given_nugget, rates, kernel.profile.name)


@opaque(empty_gain)
def _stationary_gain(
    x: Tensor, nugget: Tensor, given: Tensor, given_nugget: Tensor, rates: Tensor, profile: str
) -> Tensor:
    kernel = Stationary(PROFILES[profile], rates, x.new_ones(()), None)
    request = GainRequest(kernel, x, nugget[..., 0], given, given_nugget[..., 0], strict=True)
    return solve(request)[0]
