"""Refuse a second derivative through compiled code, which could otherwise come out as zero."""

from typing import Any

import torch
from torch import Tensor

from .._util.modes import under_transform
from .._util.operators import define, has_values


def once_differentiable(result: Tensor) -> Tensor:
    """Make a compiled backward pass through this result refuse `create_graph=True`.

    The compiler's own refusal is missed by `torch.autograd.grad` unless the backward graph happens
    to read an input, and the second-order term is then left out.
    """
    from .._util.revision import REVISION

    wanted = result.requires_grad and not under_transform()
    return _marked(REVISION, result) if wanted else result


def _refuse_graph(*_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch.compile has no double backward, so a compiled gain cannot be differentiated "
            "with create_graph=True. Wrap the layer in torch.compiler.disable, or use torch.func "
            "inside the compiled function."
        )


def _watch_backward(upstream: Tensor) -> Tensor:
    node = torch._C._current_autograd_node()
    if node is not None and node.name() == "CompiledFunctionBackward":
        node.register_hook(_refuse_graph)  # only a hook sees the grad mode of `create_graph`
    return upstream.clone()


class _Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _watched(upstream)  # type: ignore[no-any-return]


def _mark(_: int, result: Tensor) -> Tensor:
    return result.clone() if has_values(result) else _Marked.apply(result)  # type: ignore[no-untyped-call]


_watched = define("watch_backward", "(Tensor slope) -> Tensor", _watch_backward, torch.empty_like)
_marked = define("once_differentiable", "(int revision, Tensor result) -> Tensor", _mark)
