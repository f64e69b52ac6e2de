"""Check that code which is not ours computes one fixed covariance, and in float64.

A gain and its certificates speak of one function k(x, y). Foreign code can draw random numbers,
change with its mode, or look at the other points in the call, so it is asked again on a few points.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._numerics.linalg import diagonal
from .._util.modes import values_of
from .shadow import behaves_as, gpytorch

_CAUSES = (
    "Usual causes are dropout, random numbers, statistics of the batch and a term that is added "
    "only when x1 is x2. Pass a network as the nn.Module itself, not inside a function, and a "
    "nugget as noise."
)

# These call the forward method of a kernel inside them, which skips its choice of columns.
_WRAPPERS = (
    (gpytorch.kernels.MultitaskKernel, "data_covar_module"),
    (gpytorch.kernels.MultiDeviceKernel, "module"),
    (gpytorch.kernels.GridKernel, "base_kernel"),
)


def spread_rows(count: int, most: int) -> list[int]:
    """Up to `most` row numbers, from the first to the last."""
    return sorted({step * (count - 1) // (most - 1) for step in range(most)}) if count else []


def _not_fixed(name: str, evidence: str, remedy: str = _CAUSES) -> ValueError:
    return ValueError(f"kernel ({name}) is not one fixed covariance: {evidence}. {remedy}")


def refuse_known_faults(kernel: nn.Module) -> None:
    """GPyTorch's kernels that a probe could pass, though they do not compute what was asked."""
    for part in kernel.modules():
        name = type(part).__name__
        if isinstance(part, gpytorch.kernels.InducingPointKernel):
            evidence = "it changes with its mode, and with the points that it is shown together"
            raise _not_fixed(name, evidence, "Pass its base_kernel, which it approximates.")
        if isinstance(part, gpytorch.kernels.GridInterpolationKernel) and part.grid_is_dynamic:
            evidence = "its grid moves with the points that it is shown"
            raise _not_fixed(name, evidence, "Give it grid_bounds, or pass its base_kernel.")
        inner = next((getattr(part, n) for kind, n in _WRAPPERS if behaves_as(part, kind)), None)
        if (dims := getattr(inner, "active_dims", None)) is not None:
            raise ValueError(
                f"kernel holds a {name}, which ignores active_dims={dims.tolist()} on the kernel "
                "inside it. Pass only those columns, or put active_dims on the outer kernel."
            )


class _Narrowing(TorchFunctionMode):
    """Notes the coarsest type into which float64 values are rounded."""

    roundoff = 0.0

    @property
    def tolerance(self) -> float:
        """The relative change that passes for rounding. GPUs round float32 products far more."""
        return 2e-2 if self.roundoff else 1e-4

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        target = args[0] if func is Tensor.__setitem__ else result
        if isinstance(target, Tensor) and target.is_floating_point() and target.itemsize < 8:
            wide = (a for a in args if isinstance(a, Tensor) and a.dtype == torch.float64)
            if any(values_of(values.to(target.dtype) != values).any() for values in wide):
                self.roundoff = max(self.roundoff, torch.finfo(target.dtype).eps)
        return result


@torch.no_grad()
def probe_kernel(
    evaluate: Callable[[Tensor, Tensor], Tensor],
    kernel: nn.Module,
    name: str,
    x1: Tensor,
    x2: Tensor,
    gram: Tensor,
) -> float:
    """Refuse a `kernel` that does not repeat entries of `gram`. Returns their relative error."""
    # One point comes twice, so that even two or three points are met in other company.
    rows, columns = spread_rows(x1.shape[-2], 3), [0, *spread_rows(x2.shape[-2], 4)]
    left, right, outputs = x1[..., rows, :], x2[..., columns, :], gram.shape[-1] // x2.shape[-2]
    blocks = gram.unflatten(-1, (-1, outputs))[..., columns, :].flatten(-2)
    expected = blocks.unflatten(-2, (-1, outputs))[..., rows, :, :].flatten(-3, -2)
    both, split = torch.cat([left, right], -2), len(rows) * outputs
    with _Narrowing() as narrowing:
        joint = evaluate(both, both).clone()
    variances = diagonal(joint).abs()
    roots = (variances + 1e-8 * variances.amax(-1, keepdim=True)).clamp_min(1e-150).sqrt()
    scales = roots[..., :split, None] * roots[..., None, :]

    def gap(values: Tensor, when: str = "among other points", remedy: str = _CAUSES) -> float:
        """`values` should be the last columns of the joint matrix's first rows."""
        part = ..., slice(split), slice(-values.shape[-1], None)
        largest = values_of((values[part] - joint[part]).abs() / scales[part]).max().item()
        if not largest <= narrowing.tolerance:
            raise _not_fixed(name, f"k(x, y) changes by {largest:.2g} of its scale {when}", remedy)
        return largest

    gaps = [gap(expected)]
    with suppress(RuntimeError):  # a kernel that refuses unequal sides misleads nobody
        gaps.append(gap(evaluate(left, both)))
    if training := [part for part in kernel.modules() if part.training]:
        kernel.train(False)
        values = evaluate(both, both)
        for part in training:
            part.training = True
        gaps.append(gap(values, "with its mode", "Call kernel.eval() first."))
    error = max(narrowing.roundoff, *gaps)
    return error if error > 2.0**-46 else 0.0


class RowByRow:
    """A feature map, refused at its first use on several points if it does not repeat itself."""

    def __init__(self, features: Callable[[Tensor], Tensor], name: str) -> None:
        self._features, self._name, self._probed = features, name, False

    def __call__(self, x: Tensor) -> Tensor:
        found = self._features(x)
        if not self._probed and math.prod(x.shape[:-1]) > 1:
            self._probe(x.detach().flatten(0, -2), found.detach().flatten(0, -2))
            self._probed = True
        return found

    @torch.no_grad()
    def _probe(self, x: Tensor, found: Tensor) -> None:
        # In another order and number, but never alone, since squeeze() breaks on one row.
        rows = [len(x) - 1, *spread_rows(len(x), 4)]
        with _Narrowing() as narrowing:
            again = self._features(x[rows])
        gap = (again - found[rows]).norm() / found[rows].norm().clamp_min(1e-300)
        if (most := values_of(gap).max().item()) > narrowing.tolerance:
            evidence = f"a point's features change by {most:.2g} of their scale among other points"
            raise _not_fixed(self._name, evidence)
