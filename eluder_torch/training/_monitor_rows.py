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
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._neural.batches import (
    Batches,
    Inputs,
    batches_of,
    cloned,
    leaves_of,
    require_inputs,
    tensors_in,
)
from .._neural.calls import require_unpacked
from .._neural.features import Extracted, Extractor, extract_together, gathered
from .._neural.isolation import Hook, seeded
from .._neural.layers import Tap, joined, require_one_width
from .._neural.ranks import from_every_rank, own_rank, world_size
from .._util.checks import as_count
from .._util.modes import detached, eager, values_of
from ._monitor_trainer import transferred

_WIDEST = 16_384  # features; 4,096 such rows take 512 MiB in float64


class RowSource(ABC):
    """Gives one set of rows for each extractor, the same on every rank."""

    @abstractmethod
    def read(self, trainer: Trainer) -> list[Extracted]: ...

    def listen(self, trainer: Trainer, batch: Any) -> None:
        """A step on this batch begins."""
        return

    def stop_listening(self, *, strict: bool) -> None:
        """The step has ended. If `strict`, raise whatever went wrong in it."""
        return

    def stored(self) -> list[list[Tensor]]:
        """What to keep in a checkpoint: for each rank, the rows of each layer."""
        return []

    def restore(self, ranks: list[list[Tensor]]) -> None:
        return


class ProbeRows(RowSource):
    def __init__(self, extractors: list[Extractor], gather: bool | None, probe: Inputs) -> None:
        require_inputs(probe, "probe")
        self._extractors, self._shards, self._probe = extractors, gather, probe
        self._batches: Batches | None = None

    def read(self, trainer: Trainer) -> list[Extracted]:
        model, batches = trainer.lightning_module, self._read_probe()
        extract = partial(extract_together, self._extractors, model, batches, "probe")
        if isinstance(self._probe, DataLoader | Dataset):
            extract = partial(extract, prepare=partial(transferred, trainer))
        return gathered(self._extractors, extract, shards=bool(self._shards))

    @detached
    def _read_probe(self) -> Batches:
        if self._batches is None:
            options, batches = self._extractors[0], Batches()

            def read() -> tuple[int, str]:
                with seeded(options.seed):
                    batches.extend(map(cloned, batches_of(self._probe, "probe", options.step)))
                return len(batches), _fingerprint(batches) if world_size() > 1 else ""

            counts, fingerprints = zip(*from_every_rank(read), strict=True)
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
    """Hooks are in place only during a step, so between steps the model can be pickled."""

    def __init__(self, extractors: list[Extractor], gather: bool | None, limit: int | None) -> None:
        for extractor in extractors:
            if not isinstance(extractor.layer, str) or extractor.forward is not None:
                needs = "forward" if isinstance(extractor.layer, str) else repr(extractor.layer)
                raise ValueError(f"probe is None, but {needs} needs inputs to run. Pass a probe.")
        self._extractors, self._shards = extractors, gather is None or bool(gather)
        self._limit = None if limit is None else as_count(limit, "max_rows", least=1)
        self._kept: list[deque[Tensor]] = [deque() for _ in extractors]
        self._counts = [0] * len(extractors)
        self._taps: list[Tap] = []
        self._hooks = ExitStack()
        self._model: nn.Module | None = None
        self._failure: Exception | None = None

    def listen(self, trainer: Trainer, batch: Any) -> None:
        model = trainer.lightning_module
        self.stop_listening(strict=False)  # a module can skip a step, and its end with it
        if model is not self._model:
            tap = partial(Tap, model, training=True, wrapped=trainer.model is not model)
            self._taps = [tap(str(e.layer), e.reduce, e.mask) for e in self._extractors]
            self._model = model
        for index, each in enumerate(self._taps):
            self._hooks.enter_context(each.layer.register_forward_hook(Hook(self._keep, index)))
        with self._keeping_failures():
            require_unpacked(batch)
            for each in self._taps:
                self._hooks.enter_context(each.padding.following(batch))

    def stop_listening(self, *, strict: bool) -> None:
        with self._keeping_failures():
            self._hooks.close()
        if strict:
            self._raise_failure()

    @contextmanager
    def _keeping_failures(self) -> Iterator[None]:
        """Inside a step nothing may be raised, and after a failure no more rows are taken."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    @eager
    def _keep(self, index: int, module: nn.Module, inputs: Any, output: Any) -> None:
        tap = self._taps[index]
        if self._failure or torch._C._current_graph_task_id() != -1:
            return  # activation checkpointing runs the layer again in the backward pass
        if tap.wrapped and module is self._model and len(tap.padding.running) == 1:
            return  # the strategy's call, which returns the loss
        with self._keeping_failures(), torch.no_grad():
            if any(values_of(x).ndim != x.ndim for x in tensors_in(output)):
                raise ValueError(
                    f"layer {tap.name!r} runs under torch.vmap, which hides its rows. Pass a probe."
                )
            self._append(index, tap.rows(output))

    def _append(self, index: int, rows: Tensor) -> None:
        kept, name, width = self._kept[index], self._extractors[index].layer, rows.shape[1]
        if width > _WIDEST and self._limit is None:
            raise ValueError(
                f"layer {name!r} gave {width:,} features, too many to keep thousands of rows. Pool "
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
        limit = self._limit or min(max(8 * width, 2048), 4096)
        return math.ceil(limit / (world_size() if self._shards else 1))

    def _own(self) -> list[Tensor]:
        own = [joined(e.layer, [*k]) for e, k in zip(self._extractors, self._kept, strict=True)]
        return [rows[-self._share(rows.shape[1]) :].to("cpu", copy=True) for rows in own]

    @detached
    def read(self, trainer: Trainer) -> list[Extracted]:
        def extract() -> list[Extracted]:
            self._raise_failure()
            return [Extracted(rows, sketched=False) for rows in self._own()]

        found = gathered(self._extractors, extract, shards=self._shards)
        for extractor, (rows, _) in zip(self._extractors, found, strict=True):
            if len(rows) == 0:
                raise ValueError(
                    f"layer is {extractor.layer!r}, which no step has called. Name a layer that "
                    "the steps call as layer(x), outside code that was compiled before this run, "
                    "or pass a probe."
                )
        return found

    def stored(self) -> list[list[Tensor]]:
        return [self._own()]

    def restore(self, ranks: list[list[Tensor]]) -> None:
        """Deal the saved rows out again, to however many ranks there are now."""
        self._kept, self._counts = [deque() for _ in self._kept], [0] * len(self._kept)
        self._model, rank, size = None, own_rank(), world_size()
        for index, parts in enumerate(zip(*ranks, strict=True)):
            rows = joined(self._extractors[index].layer, [*parts])
            rows = rows.tensor_split(size)[rank] if self._shards else parts[0]
            if len(rows):
                self._append(index, rows)
