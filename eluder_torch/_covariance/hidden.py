"""Find the networks that a function calls, which no walk of a module tree would meet."""

import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_DEPTH, _BREADTH = 4, 64  # what lies further away is left for the probes to refuse


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        named = map(value.__globals__.get, value.__code__.co_names)
        return *gc.get_referents(*value.__closure__ or ()), *named, value.__defaults__
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, type | types.ModuleType):
        return ()
    return getattr(value, "__dict__", {}).values()


def hidden_networks(module: nn.Module) -> list[nn.Module]:
    """Those within reach of a user's function, in the attribute that `module._holds` names."""
    function = vars(module).get(getattr(type(module), "_holds", ""))
    if function is None:
        return []
    level, found = [function], {}
    for _ in range(_DEPTH):
        inner = (itertools.islice(_references(value), _BREADTH) for value in level)
        reached = {id(value): value for value in itertools.chain.from_iterable(inner)}
        found.update({key: v for key, v in reached.items() if isinstance(v, nn.Module)})
        level = [value for key, value in reached.items() if key not in found]
    return list(found.values())


def in_eval_mode(function: Callable[..., Any], networks: list[nn.Module], *args: Any) -> Any:
    """Call `function`. Only the flags change, since `train` may be overridden to do more."""
    training = [part for network in networks for part in network.modules() if part.training]
    for part in training:
        part.training = False
    try:
        return function(*args)
    finally:
        for part in training:
            part.training = True
