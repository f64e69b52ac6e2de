"""Which tokens are padding, from the masks in a batch and those that the model's parts receive."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .batches import leading_tensor, parts_of

_MASKS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_ENCODER_OUTPUTS = ("encoder_hidden_states", "memory")


class Padding:
    """Follows one model. A mask need not be in the batch: the model may do its own tokenising."""

    def __init__(self, model: nn.Module, layer: nn.Module) -> None:
        self._takers = [
            (module, names)
            for module in model.modules()
            if not isinstance(module, torch.jit.ScriptModule)
            # A hook would take a frozen one off its fused path, and so change training's rounding.
            and (not isinstance(module, nn.TransformerEncoderLayer) or layer in module.modules())
            and set(_MASKS) & set(names := _argument_names(module))
        ]
        self._batch: Any = None
        self._masks: dict[bool, dict[str, Tensor]] = {}  # the latest of encoders, and of decoders
        self._decoding = False

    @contextmanager
    def following(self, batch: Any) -> Iterator[None]:
        self._batch, self._decoding, self._masks = batch, False, {False: {}, True: {}}
        with ExitStack() as hooks:
            for module, names in self._takers:
                note = partial(self._note, names)
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            try:
                yield
            finally:
                self._batch = None

    def _note(self, names: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if any(name in names for name in _ENCODER_OUTPUTS):
            self._decoding = any(given.get(name) is not None for name in _ENCODER_OUTPUTS)
        elif "src" in names or "input_ids" in names:
            self._decoding = False
        self._masks[self._decoding].update(_masks_in(given))

    def real_tokens(self, x: Tensor) -> Tensor | None:
        """Booleans (n, tokens) for an output (n, tokens, width). None if no mask has that shape."""
        masks = self._masks[self._decoding]
        if not self._decoding:
            masks = {**_masks_in(self._batch), **masks}
            masks.pop("tgt_key_padding_mask", None)
        for name, mask in masks.items():
            if x.ndim == 3 and mask.shape == x.shape[:2]:
                # torch's masks are zero at real tokens, as is an attention mask that is added.
                if name == "attention_mask":
                    return torch.where((mask > 0).any(), mask > 0, mask == 0).to(x.device)
                return (mask == 0).to(x.device)
        return None

    def holds_tokens(self, x: Tensor) -> bool:
        """Whether a mask, or the batch's integer ids, show that `x` is (n, tokens, width)."""
        if x.ndim != 3:
            return False
        ids = leading_tensor(self._batch)
        by_ids = ids is not None and not ids.is_floating_point() and ids.shape == x.shape[:2]
        return by_ids or self.real_tokens(x) is not None


def _argument_names(module: nn.Module) -> list[str]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return list(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]) if code else []


def _masks_in(batch: Any) -> dict[str, Tensor]:
    if not isinstance(batch, Mapping):
        found = map(_masks_in, (parts_of(batch) or {}).values())
        return next(filter(None, found), {})
    masks = {name: batch.get(name) for name in _MASKS}
    return {name: m for name, m in masks.items() if isinstance(m, Tensor) and m.ndim == 2}
