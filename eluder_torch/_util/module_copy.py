"""A copy of a module tree that can be run, and can change itself, while the original stays.

`copy.deepcopy` cannot serve. It refuses tensors that have a graph, copies whatever a module can
reach, its trainer and data too, and leaves hooks and other closures working on the original.
"""

import copy
import dataclasses
import functools
import operator
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ATOMS = frozenset({type(None), bool, int, float, str, torch.Size})
_PLAIN = frozenset({dict, OrderedDict, set})
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_SEQUENCES = frozenset({list, deque})
_STATEFUL = frozenset({np.ndarray, np.random.Generator, np.random.RandomState, random.Random})
_METHODS = frozenset({types.MethodType, types.BuiltinMethodType})
_CALLABLES = _METHODS | {types.FunctionType, functools.partial}


class ModuleCopy:
    """Each module is new, with its own hooks, containers, generators and dataclasses, such as a
    configuration. Any other object is shared. A compiled part gives way to its eager module.

    Args:
        module: The tree to copy. The copy is `root`, and all its new modules are `modules`.
        tensor: What stands for a tensor.
        script: What stands for a TorchScript module, whose state is not in its `__dict__`.
    """

    def __init__(
        self,
        module: nn.Module,
        tensor: Callable[[Tensor], Tensor],
        script: Callable[[nn.Module], nn.Module],
    ) -> None:
        self._tensor, self._script = tensor, script
        self._copies: dict[int, Any] = {}
        self._callables: list[tuple[Any, Any]] = []
        self.modules: list[nn.Module] = []
        self.root: Any = self._copied(module)
        for holder, key in self._callables:  # last, since they may refer to any part
            holder[key] = self.counterpart(holder[key])

    def counterpart(self, value: Any) -> Any:
        """The copy of a part, or a function that works on the copies where `value` did not."""
        kind = type(value)
        if id(value) in self._copies or kind not in _CALLABLES:
            return self._copies.get(id(value), value)
        if kind in _METHODS:
            if (owner := self._copies.get(id(value.__self__))) is None:
                return value
            if kind is types.MethodType:
                return types.MethodType(value.__func__, owner)
            return getattr(owner, value.__name__)
        if kind is functools.partial:
            keywords = {name: self.counterpart(part) for name, part in value.keywords.items()}
            function, *args = map(self.counterpart, (value.func, *value.args))
            bound = functools.partial(function, *args, **keywords)
            vars(bound).update(vars(value))
            return bound
        self._copies[id(value)] = value  # it may refer to itself
        self._copies[id(value)] = self._rebound(value)
        return self._copies[id(value)]

    def _rebound(self, function: Any) -> Any:
        code, scope, defaults = function.__code__, function.__globals__, function.__defaults__ or ()
        names = (name for name in code.co_names if not isinstance(scope.get(name), type(function)))
        moved = {n: self._copies[id(scope[n])] for n in names if id(scope.get(n)) in self._copies}
        cells = function.__closure__ or ()
        new = tuple(map(self._cell, cells)), tuple(map(self.counterpart, defaults))
        if not moved and all(map(operator.is_, new[0] + new[1], cells + defaults)):
            return function
        scope = {**scope, **moved} if moved else scope
        rebound = types.FunctionType(code, scope, argdefs=new[1], closure=new[0])
        rebound.__kwdefaults__ = function.__kwdefaults__
        return functools.update_wrapper(rebound, function)

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # its variable is not assigned yet
            return cell
        return cell if (new := self.counterpart(value)) is value else types.CellType(new)

    def _copied(self, value: Any) -> Any:
        kind, key, copies = type(value), id(value), self._copies
        if key in copies:
            return copies[key]
        if kind in _MAPPINGS:
            copies[key] = value.copy()
            if not _ATOMS.issuperset(map(type, value)):  # hooks often file results under modules
                copies[key].clear()
                for name, part in list(value.items()):
                    copies[key][self._copied(name) if isinstance(name, nn.Module) else name] = part
            self._fill(copies[key], list(copies[key].items()))
        elif kind in _SEQUENCES:
            copies[key] = value.copy()
            self._fill(copies[key], enumerate(tuple(value)))
        elif kind is set:
            copies[key] = set(map(self._copied, value))
        elif kind is tuple:
            return tuple(map(self._copied, value))
        elif isinstance(value, Tensor):
            copies[key] = self._tensor(value)
        elif kind.__name__ == "OptimizedModule":  # compiled code is bound to the original
            copies[key] = self._copied(value._modules["_orig_mod"])
        elif isinstance(value, torch.jit.ScriptModule):
            copies[key] = self._script(value)
        elif isinstance(value, nn.Module):
            self._copy_attributes(value, object.__new__(kind))
            vars(copies[key])["_compiled_call_impl"] = None
            self.modules.append(copies[key])
        elif kind is types.SimpleNamespace:
            self._copy_attributes(value, kind())
        elif dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
            self._copy_attributes(value, copy.copy(value))
        elif kind is torch.Generator:
            copies[key] = value.clone_state()
        elif kind in _STATEFUL:
            copies[key] = copy.deepcopy(value)
        return copies.get(key, value)

    def _copy_attributes(self, source: Any, target: Any) -> None:
        self._copies[id(source)], state = target, vars(target)
        state.update(vars(source))
        self._fill(state, state.items())

    def _fill(self, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        copies = self._copies
        for key, value in items:
            if (kind := type(value)) in _ATOMS:
                continue
            if kind in _PLAIN and not value:  # for speed: a module has a dozen of these
                holder[key] = copies.setdefault(id(value), kind())
            elif kind in _CALLABLES:
                self._callables.append((holder, key))
            else:
                holder[key] = self._copied(value)
