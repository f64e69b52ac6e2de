"""Run a user's network and data loader, and leave no trace in either."""

import copy
import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Hook(partial[None]):
    """A hook whose copies do nothing, since a step may copy or save the network that holds it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, (_ignore,)


def _ignore(*call: Any) -> None:
    """Pickled networks name this and `Hook`, so both must stay in this module."""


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
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    devices = [device] if device is not None and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(seed % 2**64)
            for gpu in devices:
                torch.cuda.default_generators[gpu.index].manual_seed(seed % 2**64)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@contextmanager
def untouched(model: nn.Module, seed: int) -> Iterator[None]:
    """Let `model` run eagerly, in evaluation mode and in its weights' own precision."""
    if is_lazy(model):
        raise ValueError(
            "model has lazy parameters that are not initialised yet. Run it on a batch first."
        )
    device, _ = placement(model)
    with ExitStack() as stack:
        stack.enter_context(seeded(seed, device))
        stack.enter_context(evaluating(model))
        for module in model.modules():
            stack.enter_context(_on_copies(module))
        for kind in {"cpu", "cpu" if device is None else device.type}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        # Compiled graphs and the fused transformer both run past forward hooks.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def _on_copies(module: nn.Module) -> Iterator[None]:
    """Some modules update buffers or attributes even in evaluation, as quantisers do."""
    if isinstance(module, torch.jit.ScriptModule):  # its state is not in its __dict__
        yield
        return
    state, saved = vars(module), dict(vars(module))
    state["_parameters"] = dict(module._parameters)
    state["_buffers"] = {
        name: buffer.clone() if isinstance(buffer, Tensor) else buffer
        for name, buffer in module._buffers.items()
    }
    state.update({name: list(value) for name, value in saved.items() if type(value) is list})
    for name in saved.get("_defaults", ()):  # the running totals of a torchmetrics metric
        if isinstance(saved.get(name), Tensor):
            state[name] = saved[name].clone()
    try:
        yield
    finally:
        state.clear()
        state.update(saved)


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
