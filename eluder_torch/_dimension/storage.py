"""A result on disk: tensors and plain values only, so that loading runs no code.

The file is a dictionary of `_FIELDS`, "format_version", "function_class" (the class's stored name),
"fingerprint", and "witness", a dictionary of that witness's stored tensors.
"""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._io.files import write_whole
from .._io.states import FORMAT_VERSION, require_version
from .function_class import FunctionClass, require_class
from .witness import Witness

_FIELDS = (
    *("lower", "upper", "timed_out", "points", "indices", "epsilon", "epsilon_used"),
    *("certificate", "capped_by_pool", "theorem_lower", "theorem_upper"),
)


def _fingerprint(function_class: FunctionClass, witness: Witness, points: Tensor) -> Tensor:
    probe = points[:16] if len(points) else points.new_ones(1, *points.shape[1:])
    parts = function_class._fingerprint(witness, probe)
    return torch.cat([part.detach().flatten().double().cpu() for part in parts])


def write_result(result: Any, path: str | os.PathLike[str]) -> None:
    stored = {name: getattr(result, name) for name in _FIELDS} | {
        "format_version": FORMAT_VERSION,
        "function_class": result.function_class._STORED_AS,
        "fingerprint": _fingerprint(result.function_class, result.witness, result.points),
        "witness": {name: getattr(result.witness, name) for name in result.witness._STORED},
    }

    def save(scratch: Path) -> None:
        with scratch.open("wb") as file:  # given a path, torch refuses some names
            torch.save(stored, file)

    write_whole({Path(path).name: save}, Path(path).parent)


def read_result(path: str | os.PathLike[str], function_class: FunctionClass) -> dict[str, Any]:
    require_class(function_class)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        stored = None
    if not isinstance(stored, dict) or "witness" not in stored:
        raise ValueError(f"{path} is not a saved result. Write one with EluderDimension.save.")
    require_version(stored.get("format_version"), str(path))
    device = _device_of(function_class)
    try:
        fields, then = _moved({n: stored[n] for n in _FIELDS}, device), stored["fingerprint"]
        if stored["function_class"] != function_class._STORED_AS:
            raise TypeError(
                f"{path} was measured on a {stored['function_class']}, but function_class is a "
                f"{function_class._STORED_AS}. Pass the class that was measured."
            )
        witness = function_class._read_witness(_moved(stored["witness"], device), fields["points"])
    except KeyError as error:
        raise ValueError(f"{path} has no {error}, so it is damaged. Measure again.") from None
    now = _fingerprint(function_class, witness, fields["points"])
    if then.shape != now.shape or not then.allclose(now, rtol=1e-9, atol=1e-300, equal_nan=True):
        raise ValueError(
            f"The bracket in {path} does not hold for this function_class. Pass the class that "
            "was measured, with the same parameters and radius."
        )
    return {**fields, "function_class": function_class, "witness": witness}


def _moved(fields: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in fields.items()}


def _device_of(function_class: FunctionClass) -> torch.device:
    """Where the class keeps its table or its parameters."""
    for held in vars(function_class).values():
        for tensor in held.parameters() if isinstance(held, nn.Module) else [held]:
            if isinstance(tensor, Tensor):
                return tensor.device
    return torch.device("cpu")
