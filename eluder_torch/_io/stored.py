"""Save an object's attributes by an explicit schema, and read them back."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

# An attribute's dotted path, or stored keys with one each. The keys are the format, and never
# change; the paths follow the code.
Schema = str | Mapping[str, str]


class Growing(str):
    """The path of a tensor that may be stored with any number of rows."""


def saved(owner: object, schema: Schema) -> Any:
    if not isinstance(schema, str):
        return {key: saved(owner, path) for key, path in schema.items()}
    value: Any = functools.reduce(getattr, schema.split("."), owner)
    if isinstance(value, Tensor | np.ndarray):
        return torch.as_tensor(value).clone()
    return value.state_dict() if hasattr(value, "state_dict") else type(value)(value)


def restore(owner: object, schema: Schema, state: Any) -> None:
    """Each value takes the type, and must have the shape, of the one that it replaces."""
    if not isinstance(schema, str):
        for key, path in schema.items():
            restore(owner, path, state[key])
        return
    *parents, name = schema.split(".")
    now = getattr(owner := functools.reduce(getattr, parents, owner), name)
    if isinstance(now, Tensor | np.ndarray):
        fixed = slice(isinstance(schema, Growing), None)
        if state.shape[fixed] != now.shape[fixed]:
            raise ValueError(f"an array has shape {tuple(state.shape)}, not {tuple(now.shape)}")
        value = state.to(now, copy=True) if torch.is_tensor(now) else state.cpu().numpy().copy()
        setattr(owner, name, value)
    elif hasattr(now, "load_state_dict"):
        now.load_state_dict(state)
    else:
        setattr(owner, name, type(now)(state))


class Stored:
    _STORED: ClassVar[Mapping[str, str]] = {}

    def _schema(self, method: str) -> Schema:
        if not self._STORED:
            raise NotImplementedError(f"{type(self).__name__} has no {method}. Define it.")
        return self._STORED

    def state_dict(self) -> dict[str, Any]:
        """Save all that was learned. Checkpoints need it, so define it in your own subclass.

        Returns:
            Tensors and plain values, which `torch.load` opens with `weights_only=True`.
        """
        return dict(saved(self, self._schema("state_dict")))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state.

        Args:
            state: The `state_dict` of one that was built with the same arguments.
        """
        restore(self, self._schema("load_state_dict"), state)
