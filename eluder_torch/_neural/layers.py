"""Find a layer by name, and turn what it puts out into one row of features for each input."""

import difflib
import reprlib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .batches import Forward, leading_tensor, tensors_in

Reduction = Literal["flatten", "spatial_mean", "token_mean", "first_token", "last_token"]
Reduce: TypeAlias = Reduction | Callable[[Any], Tensor]

_SEQUENCE_LAYERS = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
)


def unwrapped(model: Any) -> nn.Module:
    """The network inside DDP and torch.compile, whose own forward passes would communicate."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {reprlib.repr(model)}. Pass an nn.Module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def find_layer(model: nn.Module, name: str) -> nn.Module:
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # A part keeps its name when it is compiled.
        modules[".".join(part for part in path.split(".") if part != "_orig_mod")] = module
    if name not in modules:
        close = difflib.get_close_matches(name, modules, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        listed = ", ".join(repr(path) for path in modules if path)
        raise ValueError(
            f"layer is {name!r}, but {type(model).__name__} has no such layer.{hint} Use '' for "
            f"the model's output{', or one of ' if listed else ''}{listed}."
        )
    return modules[name]


def layer_rows(
    model: nn.Module, name: str, layer: nn.Module, forward: Forward, reduce: Reduce, batch: Any
) -> Tensor:
    """The features (n, p) of one batch. A layer that runs several times gives its last output."""
    seen: list[Any] = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        # Copied at once, since the next layer may work in place.
        seen[:] = [_reduced(name, module, output, reduce).clone()]

    if name == "":
        keep(layer, None, forward(model, batch))
    else:
        with layer.register_forward_hook(keep):
            forward(model, batch)
    if not seen:
        raise ValueError(
            f"layer is {name!r}, which did not run when the model was called. Name a layer that "
            "does, or pass forward=lambda model, batch: … to call the part that holds it."
        )
    rows: Tensor = seen[0]
    count = len(leading_tensor(batch))
    if rows.shape[:1] != (count,) or rows.numel() == 0:
        raise ValueError(
            f"layer {name!r} gave shape {tuple(rows.shape)} for {count} inputs. Pass as reduce a "
            "function from its output to one row for each input."
        )
    return rows.reshape(count, -1)


def _reduced(name: str, layer: nn.Module, output: Any, reduce: Reduce) -> Tensor:
    chosen = reduce(output) if callable(reduce) else output
    tensors = tensors_in(chosen)
    first = chosen[0] if tensors and isinstance(chosen, tuple) else None
    if not tensors or isinstance(chosen, PackedSequence) or isinstance(first, PackedSequence):
        raise TypeError(
            f"layer {name!r} gave {reprlib.repr(chosen)}. Pass as reduce a function from its "
            "output to a tensor with one row for each input."
        )
    x = tensors[0]
    if callable(reduce):
        return x
    if x.ndim == 3 and isinstance(layer, _SEQUENCE_LAYERS):
        flags = (getattr(part, "batch_first", None) for part in layer.modules())
        if next((flag for flag in flags if flag is not None), True) is False:
            x = x.transpose(0, 1)
    if reduce == "flatten" or x.ndim < 3:
        return x
    if reduce == "spatial_mean":
        return x.flatten(2).double().mean(2)
    if reduce == "token_mean":
        return x.flatten(1, -2).double().mean(1)
    return x[:, 0 if reduce == "first_token" else -1]
