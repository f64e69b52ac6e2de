"""Notice that a kernel has changed since something was computed from it."""

import torch
from torch import Tensor, nn

from .._covariance.hidden import hidden_networks


def _tensors(kernel: nn.Module | None) -> list[Tensor]:
    """Several times faster than parameters() and buffers(), and a bandit asks in every round."""
    if kernel is None:
        return []
    own = (*kernel._parameters.values(), *kernel._buffers.values())
    found = [tensor for tensor in own if tensor is not None]
    for part in kernel._modules.values():
        found += _tensors(part)
    for network in hidden_networks(kernel):
        found += [*network.parameters(), *network.buffers()]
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
