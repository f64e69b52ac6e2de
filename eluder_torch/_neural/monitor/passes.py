"""Find the batches of a loop that shows the monitor none."""

from typing import Any

import torch
from torch import nn

from ..calls import Call, argument_names
from ..isolation import Hook, listener
from .rows import RecentRows, in_backward_pass


class Passes:
    """Takes the arguments of each outermost call that leads to a layer as one batch.

    A call in evaluation mode and without gradients is validation. Its rows are kept only until
    training sends some, so that a model which is never trained can be measured too.
    """

    def __init__(self, rows: RecentRows, model: nn.Module) -> None:
        self._rows, self._model = rows, model
        self._outermost: nn.Module | None = None
        self.trained = False

    def attach(self) -> None:
        """Hook the model, until the rows' `detach`."""
        self._outermost, hooks = None, self._rows.hooks
        for holder in self._rows.attach(self._model, batch_known=False):
            enter = holder.register_forward_pre_hook(
                Hook(self._enter), prepend=True, with_kwargs=True
            )
            hooks.enter_context(enter)
            hooks.enter_context(holder.register_forward_hook(Hook(self._leave), always_call=True))

    def end(self) -> None:
        """Also for a call that an interrupt has left open."""
        self._outermost = None
        self._rows.end()

    @listener
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if getattr(module, "_is_replica", False):
            self._rows.fail(
                "nn.DataParallel runs copies of the model in threads, whose rows cannot be "
                "followed. Start one process for each GPU, as torchrun does, or pass a probe."
            )
        elif self._outermost in (None, module) and not in_backward_pass():
            self.end()
            self._outermost, trains = module, self._model.training or torch.is_grad_enabled()
            if trains and not self.trained:
                self._rows.restore([])
                self.trained = True
            if trains or not self.trained:
                self._rows.begin(_batch_of(module, args, kwargs), module)

    @listener
    def _leave(self, module: nn.Module, *call: Any) -> None:
        if module is self._outermost:
            self.end()


def _batch_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The only argument, or else all of them by name."""
    if len(args) == 1 and not kwargs:
        return args[0]
    names = argument_names(module)
    return Call(module, names, args, kwargs).given if len(args) <= len(names) else (*args, kwargs)
