"""One row of features for each input, from a network's layer or from its gradients."""

import reprlib
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from .._util.checks import as_count, require_choice, require_finite
from .._util.modes import detached
from .batches import Forward, Inputs, batches_of, default_forward, for_model, leading_tensor
from .gradients import GradientRows, Gradients
from .isolation import untouched
from .layers import Reduce, Reduction, find_layer, layer_rows, unwrapped
from .ranks import from_every_rank

Normalize = Literal["none", "rows", "global", "centered"]


def normalized(features: Tensor, normalize: Normalize) -> Tensor:
    """Rescale float64 features (n, p), differentiably. What is zero stays zero."""
    if normalize == "none" or features.numel() == 0:
        return features
    if normalize == "centered":
        # By way of one row, so that equal rows cancel exactly and rounding is not blown up.
        features = features - features[:1]
        features = features - features.mean(0)
    dims = (1,) if normalize == "rows" else (0, 1)
    largest = features.detach().abs().amax(dims, keepdim=True)
    features = features / torch.where(largest > 0, largest, 1)  # squares could overflow
    squares = features.square().sum(dims, keepdim=True)
    if normalize != "rows":
        squares = squares / len(features)
    return features / torch.where(largest > 0, squares, 1).sqrt()


class Extracted(NamedTuple):
    rows: Tensor  # float64, and (0, 0) if there were no inputs
    sketched: bool


@dataclass(frozen=True)
class Extractor:
    """The checked options that say which features are meant."""

    layer: str | Gradients
    reduce: Reduce
    normalize: Normalize
    forward: Forward | None
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.layer, str | Gradients):
            raise TypeError(
                f"layer is {reprlib.repr(self.layer)}. Pass a name from model.named_modules(), "
                "or et.neural.Gradients()."
            )
        if self.forward is not None and not callable(self.forward):
            raise TypeError(
                f"forward is {reprlib.repr(self.forward)}. Pass a function of (model, batch)."
            )
        if not callable(self.reduce):
            require_choice(self.reduce, "reduce", get_args(Reduction))
        require_choice(self.normalize, "normalize", get_args(Normalize))
        object.__setattr__(self, "batch_size", as_count(self.batch_size, "batch_size", least=1))
        object.__setattr__(self, "seed", as_count(self.seed, "seed"))

    def require_layer(self, model: nn.Module) -> None:
        name = self.layer.layer if isinstance(self.layer, Gradients) else self.layer
        find_layer(unwrapped(model), name or "")

    @detached
    def raw(self, model: nn.Module, inputs: Any, name: str) -> Extracted:
        """The features as the network gives them, on the device of the inputs."""
        model, forward = unwrapped(model), self.forward or default_forward
        batches: Any = batches_of(inputs, name, self.batch_size)
        with untouched(model, self.seed), closing(batches):
            if isinstance(self.layer, Gradients):
                rows_of: Any = GradientRows(model, self.layer, forward, self.seed)
            else:
                layer = find_layer(model, self.layer)
                rows_of = partial(layer_rows, model, self.layer, layer, forward, self.reduce)
            parts = [
                rows_of(for_model(batch, model)).to(leading_tensor(batch).device).double()
                for batch in batches
            ]
        return Extracted(self.joined(parts), getattr(rows_of, "sketched", False))

    def gathered(self, model: nn.Module, inputs: Any, name: str, *, shards: bool) -> Extracted:
        """`raw` on every rank: all their rows if they hold shards, and else those of rank 0."""

        def on_cpu() -> tuple[Tensor, bool]:
            rows, sketched = self.raw(model, inputs, name)
            return rows.cpu(), sketched

        found = from_every_rank(on_cpu)[: None if shards else 1]
        return Extracted(self.joined([rows for rows, _ in found]), found[0][1])

    def joined(self, parts: list[Tensor]) -> Tensor:
        parts = [part for part in parts if len(part)]
        if len(widths := {part.shape[1] for part in parts}) > 1:
            raise ValueError(
                f"layer {self.layer!r} gave {sorted(widths)} features in different batches. Pad "
                "the inputs to one size, or pool them with reduce='token_mean' or 'spatial_mean'."
            )
        if not parts:
            return torch.zeros(0, 0, dtype=torch.float64)
        return torch.cat([part.to(parts[0].device) for part in parts])

    def finished(self, rows: Tensor, name: str) -> Tensor:
        """Checked and normalised."""
        if len(rows) == 0:
            raise ValueError(f"{name} holds no inputs. Pass at least one.")
        remedy = f"Check the network's weights, and that row of {name}."
        require_finite(rows, "features", remedy)
        return normalized(rows, self.normalize)


@detached
def extract_features(
    model: nn.Module,
    layer: str | Gradients,
    inputs: Inputs,
    *,
    reduce: Reduce = "flatten",
    normalize: Normalize = "none",
    forward: Forward | None = None,
    batch_size: int = 256,
    seed: int = 0,
) -> Tensor:
    """Return a layer's outputs, or the network's gradients, as one row for each input.

    The network runs in evaluation mode, without autocast. It, its gradients, the loader and the
    random generators are left as they were.

    Args:
        model: Any network.
        layer: A name from `model.named_modules()`, "" for the output, or `Gradients`. Of a tuple
            or a dict the first tensor is taken, and of several calls the last.
        inputs: A tensor (n, …), a tuple or dict of such tensors, a `Dataset` or a `DataLoader`.
        reduce: For outputs with more than two dimensions: "flatten"; "spatial_mean" for
            (n, channels, …); "token_mean", "first_token" or "last_token" for (n, tokens, width);
            or a function of the layer's output.
        normalize: "none"; "rows" gives each row norm 1; "global" scales all rows by one factor to
            a mean squared norm of 1; "centered" subtracts their mean before that.
        forward: How to run a batch, as a function of (model, batch). By default a tensor is passed
            as it is, a tuple gives its first item, and a dict gives keyword arguments.
        batch_size: How many inputs to run at once. A `DataLoader` keeps its own.
        seed: Seeds the sketch, and whatever the network and the loader draw.

    Returns:
        Shape (n, p), in float64, on the device of the inputs, with no gradient.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU())
        >>> images = torch.rand(10, 1, 8, 8)
        >>> et.neural.extract_features(model, "1", images, reduce="spatial_mean").shape
        torch.Size([10, 4])
    """
    extractor = Extractor(layer, reduce, normalize, forward, batch_size, seed)
    return extractor.finished(extractor.raw(model, inputs, "inputs").rows, "inputs")
