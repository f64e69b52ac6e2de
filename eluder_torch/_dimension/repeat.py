"""Keep no graph under a memory limit: the backward pass repeats the work.

torch's own checkpoint cannot serve. It fails on kernels that differentiate inside, as `Jacobian`
does, and on several of linear_operator's backward passes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, require_kernel
from .._covariance.shadow import draw_late_weights, make_shadow
from .._util.memory import is_limited
from .._util.modes import needs_graph, under_transform

Work = Callable[[Tensor, Tensor, Kernel | None], Tensor]


def without_keeping(work: Work, x: Tensor, given: Tensor, kernel: Kernel | None) -> Tensor:
    """`work(x, given, kernel)`, for points (..., n, d)."""
    if not is_limited() or under_transform() or not torch.is_grad_enabled():
        return work(x, given, kernel)
    learned: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return learned.setdefault(id(tensor), tensor) if tensor.requires_grad else tensor

    require_kernel(kernel)
    if kernel is not None:
        draw_late_weights(kernel, x)
        kernel = make_shadow(kernel, x.device, frozen=False, swap=note)  # as it is now

    def with_values(x: Tensor, given: Tensor, *values: Tensor) -> Tensor:
        if kernel is None:
            return work(x, given, None)
        new = dict(zip(learned, values, strict=True))
        copy = make_shadow(kernel, x.device, frozen=False, swap=lambda old: new.get(id(old), old))
        return work(x, given, copy)

    tensors = x, given, *learned.values()
    repeatable = needs_graph(*tensors)
    if repeatable and kernel is not None:
        # A repeat would miss tensors that only a user's function holds.
        few = x[..., :2, :], given[..., :2, :], *learned.values()
        repeatable = not with_values(*(tensor.detach() for tensor in few)).requires_grad
    return _Repeated.apply(with_values, *tensors) if repeatable else work(x, given, kernel)  # type: ignore[no-untyped-call]


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.work, ctx.unsaved = work, [x if x.is_inference() else None for x in tensors]
        ctx.save_for_backward(*(None if x.is_inference() else x for x in tensors))
        return work(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        again, pairs = torch.is_grad_enabled(), zip(ctx.saved_tensors, ctx.unsaved, strict=True)
        with torch.enable_grad():
            # Views, so that an input which depends on another does not count twice.
            views = [unsaved if x is None else x.view_as(x) for x, unsaved in pairs]
            result = ctx.work(*views)
        if not result.requires_grad:
            return (None,) * (1 + len(views))
        wanted = [x for x in views if x.requires_grad]
        found = [*torch.autograd.grad(result, wanted, gradient, again, again, allow_unused=True)]
        return None, *(found.pop(0) if x.requires_grad else None for x in views)
