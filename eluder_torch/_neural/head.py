"""What a classifier's last linear layer sees of each input, and how much it doubts its answer."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._util.devices import for_float64
from .batches import Forward, default_forward, named_tensors, tensors_in

_REMEDY = "Name the layer that gives the features, and pass the model's uncertainty as scores."


def head_forward(forward: Forward | None, *, with_doubt: bool) -> Callable[[Any, Any], Tensor]:
    """A forward pass that gives the head's inputs (n, p), and if wanted the doubt as a last column.

    The doubt is the chance of the second likeliest answer over that of the likeliest.
    """

    def rows(model: nn.Module, batch: Any) -> Tensor:
        last: list[Tensor] = []

        def keep(layer: nn.Module, inputs: Any, keywords: Any, output: Tensor) -> None:
            last[:] = (*inputs, *keywords.values())[0], output.clone()  # the next may overwrite it

        with ExitStack() as hooks:
            for layer in (part for part in model.modules() if isinstance(part, nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(keep, with_kwargs=True))
            output = (forward or default_forward)(model, batch)
        if not last or last[0].ndim != 2:
            found = f"its last one takes shape {tuple(last[0].shape)}" if last else "none ran"
            raise ValueError(
                f"layer is None, so {type(model).__name__} must end in an nn.Linear on one row for "
                f"each input, but {found}. {_REMEDY}"
            )
        features = for_float64(last[0]).double()
        if not with_doubt:
            return features
        return torch.cat([features, _doubt(model, last[1], output, batch)], 1)

    return rows


def _doubt(model: nn.Module, head: Tensor, output: Any, batch: Any) -> Tensor:
    """What the model makes of its `head`'s output shows what that means."""
    logits, tolerance = for_float64(head).double(), max(4 * torch.finfo(head.dtype).eps, 1e-5)
    returned = [x.to(logits.device).double() for x in tensors_in(output) if x.shape == head.shape]

    def close(x: Tensor, y: Tensor) -> bool:
        return bool(((x - y).abs() <= tolerance * y.abs().clamp_min(1))[finite].all())

    finite = logits.isfinite().all(1)  # the other rows are refused later, by their item
    problem = getattr(getattr(model, "config", None), "problem_type", None)  # as in transformers
    sigmoid = any(close(x, logits.sigmoid()) for x in returned)
    if sigmoid or problem == "multi_label_classification":
        return logits.abs().amin(1, keepdim=True).neg().exp()  # the next answer flips one label
    softmax = any(close(x, logits.softmax(1)) for x in returned)
    if not softmax and _seems_multi_label(model, head, batch):
        raise ValueError(
            "layer is None, and the model's loss or the batch's targets allow several labels for "
            "one input. Say what the logits mean, with a forward that ends in .sigmoid() for "
            "separate labels or in .softmax(1) for one class of several."
        )
    for x in returned if logits.shape[1] > 1 and problem != "regression" else ():
        if not close(x.gather(1, logits.argmax(1, keepdim=True)), x.amax(1, keepdim=True)):
            continue
        top, one = x.topk(2).values, x.new_ones(len(x))
        temperature = (logits[finite].norm() / x[finite].norm()).nan_to_num(1.0)
        if close(x.sum(1), one) and (x[finite] >= 0).all():  # after a softmax
            return (top[:, 1:] / top[:, :1]).where(finite[:, None], math.nan)
        if close(x.logsumexp(1).exp(), one) or close(x * temperature, logits):
            return top.diff().exp().where(finite[:, None], math.nan)
    raise ValueError(
        f"layer is None, but the last nn.Linear's output, of shape {tuple(head.shape)}, is not the "
        "logits of two classes or more that the model returns as they are, or through a softmax "
        f"or a sigmoid. {_REMEDY}"
    )


def _seems_multi_label(model: nn.Module, head: Tensor, batch: Any) -> bool:
    """Bare logits do not show it, but a loss or the targets that follow the inputs may."""
    losses = nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss
    later = list(named_tensors(batch))[1:]
    targets = (
        x for name, x in later if x.shape == head.shape and not name.endswith(("mask", "ids"))
    )
    return any(isinstance(part, losses) for part in model.modules()) or any(
        ((x == 0) | (x == 1)).all() and (x.sum(1) > 1).any() for x in targets
    )
