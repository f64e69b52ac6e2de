"""Notice that a kernel has changed since something was computed from it."""

import torch
from torch import Tensor, nn

from .._covariance.forms import Covariance
from .._covariance.probe import spread_rows
from .._covariance.recognise import has_foreign_code

_SAMPLE = 8


def _tensors(kernel: nn.Module | None) -> list[Tensor]:
    """Several times faster than parameters() and buffers(), and a bandit asks in every round."""
    if kernel is None:
        return []
    own = (*kernel._parameters.values(), *kernel._buffers.values())
    found = [tensor for tensor in own if tensor is not None]
    for part in kernel._modules.values():
        found += _tensors(part)
    return found


def snapshot(kernel: nn.Module | None) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in _tensors(kernel)]


def has_changed(kernel: nn.Module | None, before: list[Tensor]) -> bool:
    # By value: GPyTorch's setters write through .data, which version counters miss.
    now = _tensors(kernel)
    try:
        return len(now) != len(before) or not all(map(torch.equal, now, before))
    except RuntimeError:  # it moved to another device
        return not all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(now, before, strict=True))


class ValueWatch:
    """A user's function can read weights that no module tree holds, so its values are compared."""

    def __init__(self, kernel: nn.Module | None, covariance: Covariance, pool: Tensor) -> None:
        self._covariance, self._needed = covariance, kernel is not None and has_foreign_code(kernel)
        self._points = self._values = pool[:0]
        self.include(pool)

    def include(self, points: Tensor) -> None:
        if self._needed and len(points):
            both = torch.cat([self._points, points[spread_rows(len(points), _SAMPLE)]])
            self._points = both[spread_rows(len(both), _SAMPLE)]
            self._values = self._evaluate().clone()

    def has_changed(self) -> bool:
        return len(self._points) > 0 and not self._evaluate().allclose(self._values, 1e-12, 0)

    @torch.no_grad()
    def _evaluate(self) -> Tensor:
        covariance = self._covariance
        return (covariance.embed if covariance.explicit else covariance.matrix)(self._points)
