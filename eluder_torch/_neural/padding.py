"""Which tokens are real: by the user's mask, by one that is certain to be theirs, or refused."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NoReturn, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .batches import named_tensors, tensors_in
from .calls import TORCH_MASKS, Call, among, argument_names, require_unpacked, varies
from .isolation import Hook, listener

Mask: TypeAlias = str | Callable[[Any], Tensor] | Literal[False] | None


class Padding:
    """Follows the calls that lead to one layer, since a model may do its own tokenising."""

    def __init__(self, model: nn.Module, layer: nn.Module, name: str, mask: Mask) -> None:
        self._model, self._name, self._mask = model, name, mask
        eager_parts = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
        self.holders = {module for module in eager_parts if layer in module.modules()}
        hooked = (*self.holders, *(self._mask_takers(model) if mask is None else ()))
        self._hooked = {module: argument_names(module) for module in hooked}
        self._reset(None)

    def _reset(self, batch: Any) -> None:
        self.batch = batch
        self.running: list[Call] = []  # of the layer and its holders, from the outermost
        self._ended: list[Call] = []
        self._before: list[Call] = []  # of other parts, up to the layer's latest run
        self._since: list[Call] = []
        self._named: Tensor | None = None
        self._unmasked: list[int] = []  # the sides of an output for which no mask was seen
        self._blind = ""  # why a mask may have gone unseen

    def _mask_takers(self, module: nn.Module) -> Iterator[nn.Module]:
        """The outermost other parts that may show padding."""
        if isinstance(module, torch.jit.ScriptModule):
            return
        pads = isinstance(module, nn.Embedding) and module.padding_idx is not None
        takes = pads or {"attention_mask", *TORCH_MASKS} & set(argument_names(module))
        if takes and module not in self.holders:
            yield module
        else:
            for child in module.children():
                yield from self._mask_takers(child)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Enter this after hooking the layer, so that its call still counts as running."""
        with ExitStack() as hooks:
            for module in self.holders:
                leave = module.register_forward_hook(Hook(self._leave), always_call=True)
                hooks.enter_context(leave)
                hooks.enter_context(self._hook_entry(module))
            yield

    def _hook_entry(self, module: nn.Module) -> RemovableHandle:
        enter = Hook(self._enter, self._hooked[module])
        return module.register_forward_pre_hook(enter, with_kwargs=True)

    @contextmanager
    def following(self, batch: Any, called: nn.Module | None = None) -> Iterator[None]:
        """One batch, inside `hooked`. If `called` is given, only that module's call is seen."""
        with ExitStack() as hooks:
            self._reset(batch)
            hooks.callback(self._reset, None)
            self._named = _named_mask(self._mask, batch) if self._mask else None
            seen = self._hooked if called in (None, self._model) else {*called.modules()}
            for module in (module for module in self._hooked if module not in self.holders):
                if module not in seen:
                    self._blind = "the loop calls the parts of the model one by one"
                elif _is_fused_in_training(module):
                    self._blind = (
                        "watching a frozen TransformerEncoderLayer's mask would change the run"
                    )
                else:
                    hooks.enter_context(self._hook_entry(module))
            yield
            for call in self._since if self._unmasked else ():
                for mask in (*call.attention_masks(), *call.real_by_keys()):
                    if sorted(mask.shape) == self._unmasked and varies(mask):
                        self.refuse("the model uses a mask only after that layer has run")

    @listener
    def _enter(self, names: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(module, names, args, dict(kwargs))
        (self.running if module in self.holders else self._since).append(call)
        self._before = [old for old in self._before if old.module is not module]

    @listener
    def _leave(self, *call: Any) -> None:
        self._ended, self.running = self.running[-1:], self.running[:-1]

    @property
    def calls(self) -> list[Call]:
        """Those that the layer's output comes from. The model's own is read after it has ended."""
        return self.running or self._ended

    def transposed_before(self, outermost: Call) -> bool:
        """Whether a step or a `forward` swapped the batch's first two dimensions itself."""
        columns = [x for x in tensors_in(self.batch) if x.ndim > 1]
        swapped = [x.transpose(0, 1) for x in columns]
        earlier = [] if outermost.module is self._model else self._before
        given = (x for call in (outermost, *earlier) for x in call.inputs())
        return any(among(x, swapped) and not among(x, columns) for x in given)

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"It is not certain which tokens of layer {self._name!r} are padding, since {cause}. "
            "Pass as mask a key of the batch, or a function of the batch, that gives booleans "
            "(inputs, tokens), True at real tokens. Pass mask=False if there is no padding, or as "
            "reduce a function from the layer's output to one row for each input."
        )

    def real_tokens(self, x: Tensor) -> Tensor | None:
        """Booleans (n, tokens) for the layer's output `x`. None if nothing marks padding."""
        if self._mask is not None:
            return self._named
        self._before, self._since = self._before + self._since, []
        for call in self.calls[::-1]:
            if call.is_tower:
                return self._of_tower(call, x)
            one_sequence = not isinstance(call.module, nn.Transformer)
            of_torch = type(call.module).__module__.startswith("torch.nn.")
            if one_sequence and of_torch and (found := call.real_by_keys()):
                return found[0]
        if (agreed := self._agreed(trust_ids=True)) is None:
            self._unmasked = sorted(x.shape[:2])
        return agreed

    def _of_tower(self, tower: Call, x: Tensor) -> Tensor | None:
        """A tower's own mask is certain, whatever the model around it or inside it does."""
        given, masks, alone = tower.given, tower.attention_masks(), len(tower.inputs()) < 2
        require_unpacked(given)
        if "decoder_attention_mask" in tower.names:
            self.refuse(f"{type(tower.module).__name__} holds both a source and a target")
        if not masks:
            if given.get("encoder_hidden_states") is not None:
                self.refuse("the decoder got no decoder_attention_mask")
            if alone and given.get("pixel_values") is not None and not tower.other_masks():
                return None
            agreed, ids = self._agreed(trust_ids=False), given.get("input_ids")
            return torch.ones_like(ids) > 0 if agreed is None and ids is not None else agreed
        real = self._checked(masks[0])
        if not (alone or real.all()):
            self.refuse(f"{type(tower.module).__name__} got one mask and several inputs")
        for by_ids in (m for call in self._before + self.calls for m in call.real_by_ids(tower)):
            # Longformer and BigBird add padding of their own, to fill their last window.
            added = by_ids[:, real.shape[1] :]
            if by_ids.shape == x.shape[:2] and len(added) == len(real) and not added.any():
                return torch.cat([real, added], 1)
        return real

    def _agreed(self, *, trust_ids: bool) -> Tensor | None:
        """Outside a tower, every sign of padding so far must be of one sequence, and the same."""
        batch = Call(None, [""], (self.batch,), {})
        calls = [batch, *self.calls, *self._before]
        # Inner parts get an attention mask in some form of their own, so only the outermost counts.
        masks = next(filter(None, map(Call.attention_masks, [batch, *self.calls])), [])
        beside = [call for call in self._before if call.is_tower or not masks]
        found = [*map(self._checked, masks + [m for c in beside for m in c.attention_masks()])]
        found += [real for call in calls for real in call.real_by_keys()]
        by_ids = [real for call in calls for real in call.real_by_ids(batch)]
        if not (found or trust_ids) and not all(real.all() for real in by_ids):
            self.refuse("its ids hold the padding token, but the model got no attention_mask")
        found += by_ids if trust_ids else []
        if all(real.all() for real in found):
            for name in (name for call in calls for name in call.other_masks()):
                self.refuse(f"nothing says how to read {name}")
            if self._blind and not found:
                self.refuse(self._blind)
            return found[0] if found else None
        images = any(x.ndim > 2 for x in batch.inputs())
        ids = any(x.ndim == 2 for call in self._before for x in call.inputs())
        if (images and ids) or any(len(call.inputs()) > 1 for call in calls):
            self.refuse("the model got several inputs, and a mask may be of any of them")
        if not all(torch.equal(real.to(found[0].device), found[0]) for real in found):
            self.refuse("the model's masks and padding ids disagree")
        return found[0]

    def _checked(self, mask: Tensor) -> Tensor:
        real = mask == 1
        if mask.ndim != 2 or not ((real | (mask == 0)).all() & real.any(1).all()):
            self.refuse(
                f"attention_mask, of shape {tuple(mask.shape)}, is not a table (inputs, tokens) of "
                "0 and 1 with a real token in each row"
            )
        return real


def _named_mask(mask: str | Callable[[Any], Tensor], batch: Any) -> Tensor:
    found = mask(batch) if callable(mask) else [x for key, x in named_tensors(batch) if key == mask]
    found = found[0] if isinstance(found, list) and len(found) == 1 else found
    if not isinstance(found, Tensor) or found.ndim != 2 or not ((found == 0) | (found == 1)).all():
        keys = sorted({key for key, _ in named_tensors(batch)} - {""})
        raise ValueError(
            f"mask is {reprlib.repr(mask)}, which gave {reprlib.repr(found)}. Pass a function of "
            f"the batch, or one of its keys {keys}, that gives booleans (inputs, tokens)."
        )
    return found == 1


def _is_fused_in_training(module: nn.Module) -> bool:
    """A hook would take a frozen encoder layer off that path, and so change the rounding."""
    frozen = isinstance(module, nn.TransformerEncoderLayer) and not module.training
    return frozen and torch.is_grad_enabled()
