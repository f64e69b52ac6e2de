"""Run a user's network and data loader, and leave no trace in either."""

import copy
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from .._util.module_copy import ModuleCopy

_IN_TURN = threading.RLock()  # the global generators, and torch's switches, belong to all threads


class Hook(partial[None]):
    """A hook whose copies do nothing, since a step may copy or save the network that holds it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, (_ignore,)


def _ignore(*call: Any, **options: Any) -> None:
    """Pickled networks name this and `Hook`, so both must stay in this module."""


def listener(function: Callable[..., None]) -> Callable[..., None]:
    """For a hook that stays on a model: it runs outside a compiled graph, and not in an export.

    An export's values are placeholders, and its graph may neither break nor hold anything of ours.
    """

    @wraps(function)
    def wrapper(*call: Any) -> None:
        if torch.compiler.is_compiling():
            from .exporting import is_exporting

            if not is_exporting():
                torch.compiler.disable(function)(*call)
        elif not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            function(*call)

    return wrapper


def placement(model: nn.Module) -> tuple[torch.device | None, torch.dtype | None]:
    """Where a model wants its inputs, and in which floating type. None if it has no say."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    return (None, None) if first is None else (first.device, first.dtype)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers())))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode by the flags alone: `train` may be overridden, and thaws frozen parts."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a while, so that what is drawn repeats and costs nothing."""
    devices = [device] if device is not None and device.type == "cuda" else []
    with _IN_TURN, torch.random.fork_rng(devices, device_type="cuda"):
        python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(seed % 2**64)
            for gpu in devices:
                torch.cuda.default_generators[gpu.index].manual_seed(seed % 2**64)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002


class StandIn(TorchDispatchMode):
    """A copy of a network in evaluation mode, which shares only the memory of its weights.

    A few forward passes write to their weights, as those of RWKV and of an embedding with
    `max_norm` do. So this watches torch's operations, and saves a weight before the first write.
    """

    supports_higher_order_operators = True

    def __init__(self, original: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared: set[UntypedStorage] = set()
        self._saved: dict[UntypedStorage, UntypedStorage] = {}
        self._originals, self._thread = set(map(id, original.modules())), threading.get_ident()
        duplicate = ModuleCopy(original, self._tensor, lambda script: copy.deepcopy(script).eval())
        self.model: nn.Module = duplicate.root
        self.counterpart = duplicate.counterpart
        for module in duplicate.modules:
            module.training = False
            if hasattr(type(module), "log_dict"):  # Lightning would add to the user's own metrics
                vars(module)["log"] = _ignore
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                hooks.update({key: _ignore for key, hook in hooks.items() if type(hook) is Hook})

    def _tensor(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        if _is_plain(tensor):
            self._shared.add(tensor.untyped_storage())
        if type(tensor) is not nn.Parameter:  # a quantised or sharded one has state of its own
            return tensor
        alias = nn.Parameter(tensor.data, tensor.requires_grad)
        vars(alias).update(vars(tensor))
        return alias

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (schema := getattr(func, "_schema", None)) is not None and schema.is_mutable:
            for place, argument in enumerate(schema.arguments):
                value = args[place] if place < len(args) else (kwargs or {}).get(argument.name)
                if argument.alias_info and argument.alias_info.is_write:
                    written = {x.untyped_storage() for x in tree_leaves(value) if _is_plain(x)}
                    for storage in (written & self._shared) - self._saved.keys():
                        self._saved[storage] = storage.clone()
        return func(*args, **(kwargs or {}))

    def restore_weights(self) -> None:
        for storage, saved in self._saved.items():
            storage.copy_(saved)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let the copy run eagerly and in its weights' own precision, and the original not."""
        device, _ = placement(self.model)
        with ExitStack() as stack:
            for kind in {"cpu", "cpu" if device is None else device.type}:
                if torch.amp.is_autocast_available(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            # Compiled graphs and the fused transformer both run past forward hooks.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            stack.enter_context(register_module_forward_pre_hook(self._refuse_original))
            _push_mode(self)  # `with` would also set flags that all threads share
            stack.callback(_pop_mode)
            yield

    def _refuse_original(self, module: nn.Module, inputs: Any) -> None:
        if id(module) in self._originals and threading.get_ident() == self._thread:
            raise ValueError(
                f"Features come from a copy of model, so that it stays as it is, but its own "
                f"{type(module).__name__} was called through some other object. Use the model that "
                "forward=lambda model, batch: … is given, and reach its parts as its attributes."
            )


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


@contextmanager
def standing_in(model: nn.Module, seed: int) -> Iterator[StandIn]:
    """A stand-in for `model`, and generators that are seeded for as long as it is in use."""
    if is_lazy(model):
        raise ValueError(
            "model has lazy parameters that are not initialised yet. Run it on a batch first."
        )
    with seeded(seed, placement(model)[0]):
        stand_in = StandIn(model)
        try:
            yield stand_in
        finally:
            stand_in.restore_weights()


@contextmanager
def borrowed(loader: DataLoader[Any]) -> Iterator[DataLoader[Any]]:
    """A loader with the same batches, which is safe to read while training is reading `loader`."""
    duplicate = copy.copy(loader)
    vars(duplicate).update(persistent_workers=False, _iterator=None)
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    generators = [getattr(owner, "generator", None) for owner in owners]
    states = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]
    try:
        yield duplicate
    finally:
        for generator, state in states:
            generator.set_state(state)
