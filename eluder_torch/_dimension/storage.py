"""A result on disk: tensors and plain values only, so that loading runs no code."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._covariance.recognise import as_scalar_covariance
from .._io.files import write_whole
from .classes import FiniteClass, FunctionClass, RKHSBall, require_class
from .parametric import LinearClass, ParametricClass, QuadraticClass
from .witness import KernelWitness, PairWitness, TableWitness, Witness

FORMAT_VERSION = 1


def _kind(function_class: FunctionClass) -> str:
    return next(
        kind.__name__
        for kind in type(function_class).__mro__
        if kind.__module__.startswith(__package__)
    )


def _fingerprint(function_class: FunctionClass, witness: Witness, points: Tensor) -> Tensor:
    """Numbers that tell classes apart. A witness cannot, since it holds in any larger class."""
    settings = vars(function_class)
    plain = [
        settings.get("radius", 0.0),
        function_class.outputs,
        settings.get("norm") == "spectral",
    ]
    parts = [torch.tensor([*plain, *settings.get("slopes", ())], dtype=torch.float64)]
    probe = points[:16] if len(points) else points.new_ones(1, *points.shape[1:])
    if isinstance(function_class, FiniteClass):
        parts.append(function_class.values)
    elif isinstance(witness, KernelWitness):
        parts.append(witness._covariance.matrix(probe.double()))
    elif isinstance(function_class, ParametricClass):
        centre = function_class._centre(probe)
        parts += [centre, function_class._on_all(centre[None] + 0.1 * function_class.radius, probe)]
    return torch.cat([part.detach().flatten().cpu() for part in parts])


def write_result(fields: dict[str, Any], path: str | os.PathLike[str]) -> None:
    stored = {**fields, "format_version": FORMAT_VERSION}
    stored.update(
        function_class=_kind(fields["function_class"]), witness=fields["witness"]._tensors()
    )
    stored["fingerprint"] = _fingerprint(
        fields["function_class"], fields["witness"], fields["points"]
    )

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
    if (version := stored.pop("format_version", None)) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade eluder-torch."
        )
    if stored["function_class"] != _kind(function_class):
        raise TypeError(
            f"{path} was measured on a {stored['function_class']}, but function_class is a "
            f"{_kind(function_class)}. Pass the class that was measured."
        )
    device = _device_of(function_class)
    for fields in (stored, stored["witness"]):
        for name in fields.keys() - {"fingerprint"}:
            if isinstance(fields[name], Tensor):
                fields[name] = fields[name].to(device)
    witness = _witness(stored["witness"], function_class, stored["points"])
    then, now = stored.pop("fingerprint"), _fingerprint(function_class, witness, stored["points"])
    if then.shape != now.shape or not torch.allclose(
        then, now, rtol=1e-9, atol=1e-300, equal_nan=True
    ):
        raise ValueError(
            f"The bracket in {path} does not hold for this function_class. Pass the class that "
            "was measured, with the same parameters and radius."
        )
    return {**stored, "function_class": function_class, "witness": witness}


def _device_of(function_class: FunctionClass) -> torch.device:
    """Where the class keeps its table or its parameters."""
    for held in vars(function_class).values():
        for tensor in held.parameters() if isinstance(held, nn.Module) else [held]:
            if isinstance(tensor, Tensor):
                return tensor.device
    return torch.device("cpu")


def _witness(tensors: dict[str, Any], function_class: FunctionClass, points: Tensor) -> Witness:
    if isinstance(function_class, LinearClass | QuadraticClass):
        function_class = function_class._scalar_ball(points.shape[-1], outer=False)
    if isinstance(function_class, RKHSBall):
        return KernelWitness(
            **tensors, _covariance=as_scalar_covariance(function_class.kernel, points)
        )
    if isinstance(function_class, FiniteClass):
        return TableWitness(**tensors, _class=function_class)
    assert isinstance(function_class, ParametricClass)
    return PairWitness(**tensors, _class=function_class)
