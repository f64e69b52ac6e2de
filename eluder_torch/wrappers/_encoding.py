"""From observations to a batch of tensors, and from a batch to features."""

import copy
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from .._neural.batches import cloned, for_model
from .._neural.isolation import evaluating
from .._util.checks import as_tensor
from .._util.modes import detached

Encoder: TypeAlias = Callable[[Any], Any]


class Encoding:
    def __init__(self, encoder: Encoder | None, space: gymnasium.Space[Any], dim: int) -> None:
        if encoder is None:
            try:
                width = gymnasium.spaces.flatdim(space)
            except (ValueError, NotImplementedError) as error:
                raise TypeError(
                    f"Observations in {space} are not vectors. Pass an encoder."
                ) from error
            if width != dim:
                raise ValueError(
                    f"bonus has dim={dim}, but an observation flattens to {width} numbers. "
                    f"Build it with dim={width}, or pass an encoder."
                )
        elif not callable(encoder):
            raise TypeError(f"encoder is {reprlib.repr(encoder)}. Pass a function or an nn.Module.")
        self.encoder, self._space, self._dim = encoder, space, dim

    def batch(self, observations: Sequence[Any]) -> Any:
        """A copy, since environments may write the next observation over this one."""
        if self.encoder is None:
            observations = [gymnasium.spaces.flatten(self._space, each) for each in observations]
        return _stacked(observations)

    @detached
    def features(self, batch: Any, count: int) -> Tensor:
        if isinstance(self.encoder, nn.Module):
            with evaluating(self.encoder):
                batch = self.encoder(for_model(batch, self.encoder))
        elif self.encoder is not None:
            batch = self.encoder(cloned(batch))  # the batch may be kept
        features = as_tensor(batch, "The encoder's output")
        if features.shape != (count, self._dim):
            raise ValueError(
                f"encoder gave shape {tuple(features.shape)} for {count} observations, but bonus "
                f"has dim={self._dim}. Make it give a row of dim features for each."
            )
        return features.to(torch.float64, copy=True)


def _stacked(items: Sequence[Any]) -> Any:
    """One batch of tensors, nested as the observations are. Text and the like stay in lists."""
    if isinstance(items[0], Mapping):
        return {key: _stacked([item[key] for item in items]) for key in items[0]}
    if isinstance(items[0], tuple):
        return tuple(map(_stacked, zip(*items, strict=True)))
    array = np.array(items)
    return torch.from_numpy(array) if array.dtype.kind in "biuf" else copy.deepcopy(list(items))


def joined(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], Mapping):
        return {key: joined([batch[key] for batch in batches]) for key in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(map(joined, zip(*batches, strict=True)))
    if isinstance(batches[0], Tensor):
        return torch.cat(list(batches))
    return [item for batch in batches for item in batch]
