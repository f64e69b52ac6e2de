"""Where the monitor's rows come from: a probe, or what training itself sends through the layers."""

import hashlib
import math
import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..._util.checks import as_count
from ..._util.modes import detached, values_of
from ..batches import (
    Batches,
    Forward,
    Inputs,
    batches_of,
    cloned,
    leading_tensor,
    leaves_of,
    require_inputs,
    tensors_in,
)
from ..calls import require_unpacked
from ..features import Extracted, Extractor, extract_together, gathered
from ..isolation import Hook, listener, seeded
from ..layers import Tap, joined, require_one_width
from ..ranks import from_every_rank, own_rank, world_size

_WIDEST = 16_384  # features, beyond which the rows that can be afforded are too few to tell much
_WORK = 4096 * 1024**2  # rows × features × the lesser of the two, which a bracket's time follows


def in_backward_pass() -> bool:
    """There, activation checkpointing runs layers a second time."""
    return bool(torch._C._current_graph_task_id() != -1)


class RowSource(ABC):
    """Gives one set of rows for each extractor, the same on every rank unless it works `alone`."""

    @abstractmethod
    def read(self, model: nn.Module, prepare: Forward) -> list[Extracted]:
        """`prepare` does to a loader's batch what the loop would."""

    def listen(self, model: nn.Module, batch: Any, *, wrapped: bool) -> None:
        """A step on this batch begins, and lasts until `detach`."""
        return

    def detach(self) -> None:
        """Take every hook off the model."""
        return

    def raise_failure(self) -> None:
        """Raise, once, whatever went wrong in a step."""
        return

    def another(self) -> "RowSource":
        """One with the same settings, for the rows of other steps."""
        return self

    def stored(self) -> list[list[Tensor]]:
        """What to keep in a checkpoint: for each rank, the rows of each layer."""
        return []

    def restore(self, ranks: list[list[Tensor]]) -> None:
        return


class ProbeRows(RowSource):
    def __init__(
        self, extractors: list[Extractor], gather: bool | None, alone: bool, probe: Inputs
    ) -> None:
        require_inputs(probe, "probe")
        self._alone = alone
        self._extractors, self._shards, self._probe = extractors, gather, probe
        self._batches: Batches | None = None

    def read(self, model: nn.Module, prepare: Forward) -> list[Extracted]:
        extract = partial(extract_together, self._extractors, model, self._read_probe(), "probe")
        if isinstance(self._probe, DataLoader | Dataset):
            extract = partial(extract, prepare=prepare)
        return gathered(self._extractors, extract, shards=bool(self._shards), alone=self._alone)

    @detached
    def _read_probe(self) -> Batches:
        if self._batches is None:
            options, batches = self._extractors[0], Batches()

            def read() -> tuple[int, str]:
                with seeded(options.seed):
                    batches.extend(map(cloned, batches_of(self._probe, "probe", options.step)))
                return len(batches), _fingerprint(batches) if world_size() > 1 else ""

            counts, fingerprints = zip(*from_every_rank(read, alone=self._alone), strict=True)
            if not any(counts):
                raise ValueError("probe holds no inputs. Pass a few hundred.")
            if self._shards is None:
                self._shards = len(set(fingerprints)) > 1
            self._batches = batches
        return self._batches


def _fingerprint(batches: Batches) -> str:
    digest = hashlib.sha256()
    for leaf in leaves_of(batches):
        if isinstance(leaf, Tensor):
            digest.update(
                leaf.to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            )
        else:
            digest.update(pickle.dumps(leaf))
    return digest.hexdigest()


class RecentRows(RowSource):
    """The layers' latest outputs, from between `begin` and `end` while it is attached."""

    def __init__(
        self, extractors: list[Extractor], gather: bool | None, alone: bool, limit: int | None
    ) -> None:
        for extractor in extractors:
            if not isinstance(extractor.layer, str) or extractor.forward is not None:
                needs = "forward" if isinstance(extractor.layer, str) else repr(extractor.layer)
                raise ValueError(f"probe is None, but {needs} needs inputs to run. Pass a probe.")
        self._extractors, self._shards = extractors, gather is None or bool(gather)
        self._alone = alone
        self._limit = None if limit is None else as_count(limit, "max_rows", least=1)
        self._kept: list[deque[Tensor]] = [deque() for _ in extractors]
        self._counts = [0] * len(extractors)
        self._taps: list[Tap] = []
        self.hooks = ExitStack()
        self._batch: ExitStack | None = None
        self._model: nn.Module | None = None
        self._failure: Exception | None = None

    def listen(self, model: nn.Module, batch: Any, *, wrapped: bool) -> None:
        self.attach(model, wrapped=wrapped)
        self.begin(batch)

    def attach(
        self, model: nn.Module, *, wrapped: bool = False, batch_known: bool = True
    ) -> set[nn.Module]:
        """Hook the layers, as `Tap`s with these options. Returns them and all that hold them."""
        self.detach()  # a loop can skip a step's end
        if model is not self._model:
            tap = partial(Tap, model, training=True, wrapped=wrapped, batch_known=batch_known)
            self._taps = [tap(str(e.layer), e.reduce, e.mask) for e in self._extractors]
            self._model = model
        for index, each in enumerate(self._taps):
            self.hooks.enter_context(each.layer.register_forward_hook(Hook(self._keep, index)))
        for each in self._taps:
            self.hooks.enter_context(each.padding.hooked())
        return {holder for each in self._taps for holder in each.padding.holders}

    def detach(self) -> None:
        self.end()
        self.hooks.close()

    def begin(self, batch: Any, called: nn.Module | None = None) -> None:
        self._batch = ExitStack()
        with self._keeping_failures():
            require_unpacked(batch)
            for each in self._taps:
                self._batch.enter_context(each.padding.following(batch, called))

    def end(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            with self._keeping_failures():
                batch.close()

    def fail(self, cause: str) -> None:
        self._failure = self._failure or ValueError(cause)

    @contextmanager
    def _keeping_failures(self) -> Iterator[None]:
        """Inside a step nothing may be raised, and after a failure no more rows are taken."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    @listener
    def _keep(self, index: int, module: nn.Module, inputs: Any, output: Any) -> None:
        tap = self._taps[index]
        if self._failure or self._batch is None or in_backward_pass():
            return
        if tap.wrapped and module is self._model and len(tap.padding.running) == 1:
            return  # the strategy's call, which returns the loss
        with self._keeping_failures(), torch.no_grad():
            if any(values_of(x).ndim != x.ndim for x in tensors_in(output)):
                raise ValueError(
                    f"layer {tap.name!r} runs under torch.vmap, which hides its rows. Pass a probe."
                )
            if (x := leading_tensor(output)) is not None and x.numel() == 0:
                return  # an empty batch, or an expert that got no tokens
            rows = tap.rows(output)
            unbatched = x is not None and _is_unbatched(x, tap)
            self._append(index, rows.reshape(1, -1) if unbatched else rows)

    def _append(self, index: int, rows: Tensor) -> None:
        kept, name, width = self._kept[index], self._extractors[index].layer, rows.shape[1]
        if width > _WIDEST and self._limit is None:
            raise ValueError(
                f"layer {name!r} gave {width:,} features, too many to measure on enough rows. Pool "
                "them with reduce='token_mean' or 'spatial_mean', or pass max_rows."
            )
        if kept:
            require_one_width(name, [kept[-1], rows])
        kept.append(rows)
        self._counts[index] += len(rows)
        while self._counts[index] - len(kept[0]) >= self._share(width):
            self._counts[index] -= len(kept.popleft())

    def _share(self, width: int) -> int:
        """Rows of one norm, at an ε of that norm, have a dimension of up to 8 times their width."""
        affordable = max(_WORK // max(width, 1) ** 2, math.isqrt(_WORK // max(width, 1)))
        limit = self._limit or min(max(8 * width, 2048), 4096, affordable)
        return math.ceil(limit / (world_size() if self._shards else 1))

    def _own(self) -> list[Tensor]:
        own = [joined(e.layer, [*k]) for e, k in zip(self._extractors, self._kept, strict=True)]
        return [rows[-self._share(rows.shape[1]) :].to("cpu", copy=True) for rows in own]

    @detached
    def read(self, model: nn.Module, prepare: Forward) -> list[Extracted]:
        def extract() -> list[Extracted]:
            self.raise_failure()
            for tap in self._taps:
                if model in tap.padding.holders and tap.layer not in model.modules():
                    raise ValueError(
                        f"layer {tap.name!r} was replaced, so the kept rows are the old one's. "
                        "Make a new monitor, reset the layer in place, or pass a probe."
                    )
            return [Extracted(rows, sketched=False) for rows in self._own()]

        found = gathered(self._extractors, extract, shards=self._shards, alone=self._alone)
        for extractor, (rows, _) in zip(self._extractors, found, strict=True):
            if len(rows) == 0:
                raise ValueError(
                    f"layer is {extractor.layer!r}, which no step has called. Name a layer that "
                    "the steps call as layer(x), outside code that was compiled before this run, "
                    "or pass a probe."
                )
        return found

    def another(self) -> RowSource:
        return RecentRows(self._extractors, self._shards, self._alone, self._limit)

    def stored(self) -> list[list[Tensor]]:
        return [self._own()]

    def restore(self, ranks: list[list[Tensor]]) -> None:
        """Deal the saved rows out again, to however many ranks there are now."""
        self._kept, self._counts = [deque() for _ in self._kept], [0] * len(self._kept)
        self._model, self._failure, rank, size = None, None, own_rank(), world_size()
        for index, parts in enumerate(zip(*ranks, strict=True)):
            rows = joined(self._extractors[index].layer, [*parts])
            rows = rows.tensor_split(size)[rank] if self._shards else parts[0]
            if len(rows):
                self._append(index, rows)


def _is_unbatched(output: Tensor, tap: Tap) -> bool:
    """Whether a vector is the features of one input, and not one number for each of several."""
    if output.ndim != 1 or (x := leading_tensor(tap.padding.batch)) is None or x.ndim != 1:
        return False
    called = (call.module for call in tap.padding.calls if call.module is not None)
    first = next((m for each in called for m in each.modules() if isinstance(m, nn.Linear)), None)
    return len(x) != len(output) or (first is not None and first.in_features == len(x))
