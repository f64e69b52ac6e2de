"""Which tokens are padding, from the masks in a batch and those that the model's parts receive."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .batches import leading_tensor, parts_of, size_of
from .isolation import Hook

_MASKS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_ENCODER_OUTPUTS = ("encoder_hidden_states", "memory")
_PASSING_ON = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


class Padding:
    """Follows one model. A mask need not be in the batch: the model may do its own tokenising."""

    def __init__(self, model: nn.Module, layer: nn.Module) -> None:
        # These only get a mask that is seen on its way in, and a hook would slow them down.
        told = {
            part
            for module in model.modules()
            if isinstance(module, _PASSING_ON)
            for part in module.modules()
            if part is not module
        }
        self._takers = [
            (module, names)
            for module in model.modules()
            if not isinstance(module, torch.jit.ScriptModule)
            and (module not in told or layer in module.modules())
            and {*_MASKS, "key_padding_mask"} & set(names := _argument_names(module))
        ]
        # An embedding runs before any mask is passed on, but may know its own padding.
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            self._takers.append((layer, ["input"]))
        self._layer = layer
        self._batch: Any = None
        self._masks: dict[bool, dict[str, Tensor]] = {}  # the latest of encoders, and of decoders
        self._decoding = False
        self._padded_ids: Tensor | None = None

    @contextmanager
    def following(self, batch: Any) -> Iterator[None]:
        self._batch, self._decoding, self._masks = batch, False, {False: {}, True: {}}
        with ExitStack() as hooks:
            for module, names in self._takers:
                if self._is_fused_in_training(module):
                    continue
                note = Hook(self._note, names)
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            try:
                yield
            finally:
                self._batch = None

    def _is_fused_in_training(self, module: nn.Module) -> bool:
        """A hook would take a frozen encoder layer off that path, and so change the rounding."""
        frozen = isinstance(module, nn.TransformerEncoderLayer) and not module.training
        return frozen and torch.is_grad_enabled() and self._layer not in module.modules()

    def _note(self, names: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if any(name in names for name in _ENCODER_OUTPUTS):
            self._decoding = any(given.get(name) is not None for name in _ENCODER_OUTPUTS)
        elif "src" in names or "input_ids" in names:
            self._decoding = False
        masks = self._masks[self._decoding]
        masks.update(_masks_in(given))
        keys = given.get("key_padding_mask")
        if isinstance(keys, Tensor) and "query" in given and given["query"] is given.get("key"):
            masks["key_padding_mask"] = keys  # in cross-attention it is about other tokens
        if isinstance(module, nn.Embedding) and "input" in given:
            self._padded_ids = given["input"] == module.padding_idx

    def real_tokens(self, x: Tensor) -> Tensor | None:
        """Booleans (n, tokens) for an output (n, tokens, width). None if nothing marks padding."""
        real, padded = self._from_masks(x), self._padded_ids
        if real is None and padded is not None and padded.shape == x.shape[:2]:
            return ~padded
        return real

    def is_time_first(self, x: Tensor) -> bool:
        """Whether a mask, which is always (n, tokens), shows that `x` is (tokens, n, width)."""
        return self._from_masks(x) is None and self._from_masks(x.transpose(0, 1)) is not None

    def may_be_time_first(self, x: Tensor) -> bool:
        """Whether no mask fits `x`, and only its second axis is as long as the batch."""
        return self._from_masks(x) is None and len(x) != size_of(self._batch) == x.shape[1]

    def _from_masks(self, x: Tensor) -> Tensor | None:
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
