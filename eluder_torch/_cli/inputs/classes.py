"""The function class that flags, or a problem file, describe."""

import itertools
import math
import pickle
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._classes.finite import FiniteClass
from ..._classes.generalized_linear import GeneralizedLinearClass
from ..._classes.linear import LinearClass
from ..._classes.network import NetworkClass
from ..._classes.quadratic import QuadraticClass
from ..._dimension.function_class import FunctionClass
from ..._dimension.sizes import largest_norm
from ..._util.checks import as_scale

# Each link, and its least and greatest slope on [−reach, reach].
_LINKS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[float], tuple[float, float]]]] = {
    "sigmoid": (torch.sigmoid, lambda reach: (0.25 / math.cosh(reach / 2) ** 2, 0.25)),
    "tanh": (torch.tanh, lambda reach: (1 / math.cosh(reach) ** 2, 1.0)),
    "exp": (torch.exp, lambda reach: (math.exp(-reach), math.exp(reach))),
}


def matrix_class(
    name: str, radius: float, outputs: int, norm: Any, link: str | None, feature_norm: float
) -> FunctionClass:
    if name != "glm":
        kind = LinearClass if name == "linear" else QuadraticClass
        return kind(radius, outputs=outputs, norm=norm)
    if not isinstance(link, str) or link not in _LINKS:
        raise ValueError(f"The link is {link!r}. Use one of {', '.join(_LINKS)}.")
    if (reach := as_scale(radius, "radius") * feature_norm) > 30:
        raise ValueError(
            f"radius times the largest norm of a point is {reach:.3g}, where the link's slopes are "
            "too far apart to bound anything. Lower the radius, or scale the points."
        )
    function, slopes = _LINKS[link]
    return GeneralizedLinearClass(function, slopes(reach), radius, outputs=outputs, norm=norm)


def table_class(table: Tensor, outputs: int) -> FiniteClass:
    """Rows are points, and each function has `outputs` neighbouring columns."""
    if table.shape[1] % outputs:
        raise ValueError(
            f"outputs is {outputs}, which does not divide the {table.shape[1]} columns."
        )
    return FiniteClass(table.unflatten(1, (-1, outputs)).transpose(0, 1))


def class_of(options: Namespace, domain: Any, dims: int) -> FunctionClass:
    """Any class but an RKHS ball, which needs a kernel."""
    outputs = options.outputs or 1
    if options.function_class == "finite":
        if not isinstance(domain, Tensor):
            raise ValueError(
                "--class finite needs a table with one row a point and one column a function."
            )
        return table_class(domain, outputs)
    if options.function_class == "network":
        return NetworkClass(_network(options, dims, outputs), options.radius)
    norm, link = options.norm or "frobenius", options.link or "sigmoid"
    return matrix_class(
        options.function_class, options.radius, outputs, norm, link, largest_norm(domain)
    )


def _network(options: Namespace, dims: int, outputs: int) -> nn.Module:
    """Linear layers with a ReLU between them, as nn.Sequential numbers them."""
    widths = [dims, *(options.hidden or [16]), outputs]
    with torch.random.fork_rng([]):
        torch.manual_seed(options.seed % 2**64)
        linears = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    network = nn.Sequential(
        *[layer for linear in linears for layer in (linear, nn.ReLU())][:-1]
    ).double()
    if options.weights:
        try:
            network.load_state_dict(torch.load(options.weights, "cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError, TypeError, EOFError, KeyError, IndexError):
            shapes = {name: tuple(value.shape) for name, value in network.state_dict().items()}
            raise ValueError(
                f"{options.weights} is not a state dict with the shapes {shapes}. Save one with "
                "torch.save(network.state_dict(), path), and match --hidden to it."
            ) from None
    return network
