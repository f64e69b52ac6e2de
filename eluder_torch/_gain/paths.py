"""The one choice among the ways to compute a gain.

| Path | For | Where |
|---|---|---|
| "float32" | Many features in float32 or a half type, on the CPU | `float32.py` |
| "mixed" | The same, with only the gradient's product in float32 | `fused_features.py` |
| "fused features" | Features, through their smaller Gram matrix | `fused_features.py` |
| "feature gram" | The same in plain operations, by any `method` | `feature_form.py` |
| "qr" | Any features, however dependent | `rows.py` |
| "fused kernel" | A lone RBF or Matérn kernel | `fused.py` |
| "gram" | Any kernel, in plain operations | `kernel_form.py` |
| "checked" | A `LoneRequest`, which is checked and then chosen for again | `request.py` |
| "operator" | Traced code, which leaves the choice to an eager call | `compiled.py` |
"""

import math
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor

from .._numerics.blocks import Unresolved
from .._numerics.distance import TRACED_UP_TO
from .._util.checks import result_dtype
from .._util.memory import is_limited
from .._util.modes import surely_at_most, under_transform
from .feature_form import feature_gram_gain
from .float32 import float32_gain, suits_float32
from .fused import fused_kernel_gain, fused_lone_gain
from .fused_features import fused_feature_gain
from .kernel_form import kernel_gain
from .logdet import TINY, Method
from .request import GainRequest, LoneRequest
from .rows import Rows, qr_gain, safe_trace

Problem = Rows | GainRequest | LoneRequest
Path = Literal[
    "float32",
    "mixed",
    "fused features",
    "feature gram",
    "qr",
    "fused kernel",
    "gram",
    "checked",
    "operator",
]

_ALWAYS_FITS = 2**20  # entries of a Gram matrix


def choose_paths(problem: Problem, method: Method = "auto", *, tracing: bool = False) -> list[Path]:
    """The paths to try, in order. All but the last may find that they would lose digits."""
    x = problem.x
    fuses = method == "auto" and not under_transform()  # our backward passes serve no transform
    if isinstance(problem, LoneRequest):
        if tracing:
            return ["operator"]
        fits = x.numel() * x.shape[-2] <= _ALWAYS_FITS * x.shape[-1] and not is_limited()
        return ["fused kernel", "checked"] if fits and fuses else ["checked"]

    if isinstance(problem, Rows):
        conditioned = problem.trace <= safe_trace(torch.float64) and not problem.unread
        by_gram = conditioned if method == "auto" else method != "qr" and not tracing
        plain: Path = "feature gram" if by_gram else "qr"
        if not fuses or problem.least < TINY or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return [plain]
        if suits_float32(problem):
            return ["float32", "mixed", plain]
        must_read = problem.trace > safe_trace(x.dtype)
        return [plain] if problem.unread and must_read else ["fused features", plain]

    batch, count, seen = problem.batch, x.shape[-2], problem.given.shape[-2]
    if not fuses or problem.covariance.stationary is None:
        return ["gram"]
    if tracing:
        pairs = math.prod(batch) * (count + seen) ** 2 * x.shape[-1]
        return ["gram" if surely_at_most(pairs, TRACED_UP_TO) else "operator"]
    if batch and problem.given.shape[:-2] != batch and seen > 2 * count:
        return ["gram"]  # which factorises a shared history once for the whole batch
    return ["fused kernel", "gram"]


def solve(problem: Problem, method: Method = "auto", *, tracing: bool = False) -> Tensor:
    """The gain, by the first of its paths that holds."""
    *hopeful, last = choose_paths(problem, method, tracing=tracing)
    for path in hopeful:
        with suppress(Unresolved):
            return _follow(path, problem, method)
    return _follow(last, problem, method)


def _follow(path: Path, problem: Problem, method: Method) -> Tensor:
    if isinstance(problem, LoneRequest):
        return solve(problem.checked()) if path == "checked" else fused_lone_gain(problem)
    if isinstance(problem, GainRequest):
        return kernel_gain(problem, method) if path == "gram" else fused_kernel_gain(problem)
    if path == "float32":
        return float32_gain(problem)
    if path in ("mixed", "fused features"):
        return fused_feature_gain(problem, mixed=path == "mixed")
    rows = problem.whitened()
    gain = qr_gain(rows) if path == "qr" else feature_gram_gain(rows, problem.trace, method)
    return gain.to(result_dtype(problem.x))
