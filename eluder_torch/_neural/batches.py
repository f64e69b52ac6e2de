"""Inputs as a stream of batches, and the call of a model on one of them."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from .._util.checks import as_tensor
from .isolation import borrowed, placement

Inputs: TypeAlias = Tensor | np.ndarray | DataLoader[Any] | Dataset[Any] | Iterable[Any]
Forward: TypeAlias = Callable[[Any, Any], Any]


class Batches(list[Any]):
    """Batches that were read once, to be used again."""


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def tensors_in(batch: Any) -> list[Tensor]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return [tensor for item in batch for tensor in tensors_in(item)]
    return [batch] if isinstance(batch, Tensor) else []


def leading_tensor(batch: Any) -> Tensor:
    """The tensor whose length is the number of points in a batch."""
    first = next((tensor for tensor in tensors_in(batch) if tensor.ndim), None)
    if first is None:
        raise TypeError(
            f"A batch is {reprlib.repr(batch)}, which holds no tensor of points. Make the loader "
            "give tensors, or tuples or dicts of them."
        )
    return first


def require_inputs(inputs: Any, name: str) -> None:
    if not isinstance(inputs, Tensor | np.ndarray | DataLoader | Dataset | list | tuple | Mapping):
        raise TypeError(
            f"{name} is {reprlib.repr(inputs)}. Pass a tensor with one input a row, a DataLoader "
            "or a Dataset."
        )


def batches_of(inputs: Any, name: str, batch_size: int) -> Iterator[Any]:
    """Non-empty batches. A loader keeps its own batch size."""
    require_inputs(inputs, name)
    if isinstance(inputs, Batches):
        yield from inputs
    elif isinstance(inputs, Dataset):
        yield from DataLoader(inputs, batch_size)
    elif isinstance(inputs, DataLoader):
        yield from _loaded(inputs)
    else:
        whole = _in_memory(inputs, name)
        for start in range(0, len(leading_tensor(whole)), batch_size):
            yield rows_of(whole, slice(start, start + batch_size))


def rows_of(batch: Any, part: slice) -> Any:
    return map_tensors(lambda tensor: tensor[part] if tensor.ndim else tensor, batch)


def _in_memory(inputs: Any, name: str) -> Any:
    """A tensor, or a tuple or dict of tensors of one length. Integers stay so: they may be ids."""
    if not (tensors := tensors_in(inputs)):
        floats = as_tensor(inputs, name)
        array = np.asarray(inputs)
        tensors = [inputs := floats if array.dtype.kind == "f" else torch.tensor(array.copy())]
    if isinstance(inputs, list) or len({t.shape[:1] for t in tensors}) > 1 or not tensors[0].ndim:
        raise ValueError(
            f"{name} is a {type(inputs).__name__} with shapes "
            f"{reprlib.repr([tuple(t.shape) for t in tensors])}. Pass one tensor with an input a "
            "row, or a tuple or dict of such tensors, or a DataLoader."
        )
    return inputs


def _loaded(loader: DataLoader[Any]) -> Iterator[Any]:
    left: int | None = None
    if isinstance(sampler := loader.sampler, DistributedSampler):
        # It evens out the ranks by repeating items at the end, which would be counted twice.
        total = len(sampler.dataset)  # type: ignore[arg-type]
        left = len(range(sampler.rank, total, sampler.num_replicas))
    with borrowed(loader) as duplicate:
        for batch in duplicate:
            if left is not None:
                batch = rows_of(batch, slice(left))
                left -= len(leading_tensor(batch))
            if len(leading_tensor(batch)):
                yield batch


def for_model(batch: Any, model: nn.Module) -> Any:
    """A copy on the model's device and in its dtype: a first layer may work in place."""
    device, dtype = placement(model)
    return map_tensors(
        lambda t: t.detach().to(device, dtype if t.is_floating_point() else None, copy=True), batch
    )


def default_forward(model: nn.Module, batch: Any) -> Any:
    """model(x) for a tensor or for (x, labels, …), and model(**batch) for a dict."""
    if isinstance(batch, list | tuple):
        batch = batch[0]
    try:
        return model(**batch) if isinstance(batch, Mapping) else model(batch)
    except NotImplementedError as error:
        if "forward" not in str(error):
            raise
        raise TypeError(
            f"model is a {type(model).__name__}, which has no forward method. Say how to run it, "
            "as in forward=lambda model, batch: model.encoder(batch[0])."
        ) from error
