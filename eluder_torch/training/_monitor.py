"""A Lightning callback that measures layers while a model trains."""

import hashlib
import os
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from .._io.states import FORMAT_VERSION, require_version
from .._neural.batches import (
    Batches,
    Forward,
    Inputs,
    batches_of,
    map_tensors,
    require_inputs,
    tensors_in,
)
from .._neural.features import Extractor, Normalize
from .._neural.gradients import Gradients
from .._neural.isolation import is_lazy, seeded
from .._neural.layers import Reduce
from .._neural.measure import FeatureMeasurement, Meter
from .._neural.ranks import from_every_rank, world_size
from .._util.checks import as_count, require_flag
from .._util.errors import warn
from .._util.modes import detached
from ._monitor_figure import draw_history

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURES = ("lower", "upper", "information_gain", "effective_dimension")


class EluderMonitor(Callback):
    """Log the eluder dimension, information gain and effective dimension of layers' features.

    It calls `measure_features` before the first step, every `every_n_steps` optimiser steps, after
    the last, and in `validate` and `test`. The keys are eluder/<name>/lower, /upper,
    /information_gain and /effective_dimension. The run is left bit for bit as it would have been.
    Non-finite features give a warning, and no measurement.

    Args:
        layer: A layer's name or `Gradients`, or a list of them.
        probe: The inputs: a tensor (n, …), or a `DataLoader`, which is read once and kept.
        epsilon: The scale below which two linear functions of the features count as agreeing.
        radius: The largest norm of such a function's weights.
        every_n_steps: The steps between measurements, counted by `trainer.global_step`.
        name: What to call the layer in the keys, or one name for each. By default, its own.
        noise: The λ of the gain and the effective dimension. By default (epsilon / 2·radius)².
        gain_only: Whether to leave out the bracket, which is nearly all of the cost.
        reduce: How an output with more than two dimensions becomes a row; see `extract_features`.
        normalize: "none", "rows", "global" or "centered"; see `extract_features`.
        forward: How to run a batch, as a function of (model, batch).
        batch_size: How many inputs to run at once. A `DataLoader` keeps its own.
        gather: Whether the processes of a distributed run hold different shards of the probe.
            By default they do, unless their probes are identical.
        restarts: How many more sequences to grow, each of which may raise the lower end a little.
        seed: Seeds the search, the sketch, and whatever the network and the loader draw.
        time_limit: Seconds for each layer's bracket, after which a looser one is logged.
        figure: A file to which `draw` writes when training ends.

    Attributes:
        history: One dict for each measurement during training: "step", "name", "points",
            "estimate" and the logged figures. Checkpoints hold it.
        latest: The last `FeatureMeasurement` under each name.

    Examples:
        >>> monitor = et.training.EluderMonitor("encoder", torch.rand(256, 64), epsilon=0.5)
        >>> monitor.names
        ('encoder',)
    """

    def __init__(
        self,
        layer: str | Gradients | Sequence[str | Gradients],
        probe: Inputs,
        *,
        epsilon: float,
        radius: float = 1.0,
        every_n_steps: int = 100,
        name: str | Sequence[str] | None = None,
        noise: float | None = None,
        gain_only: bool = False,
        reduce: Reduce = "flatten",
        normalize: Normalize = "none",
        forward: Forward | None = None,
        batch_size: int = 256,
        gather: bool | None = None,
        restarts: int = 0,
        seed: int = 0,
        time_limit: float | None = None,
        figure: str | os.PathLike[str] | None = None,
    ) -> None:
        layers: list[Any] = list(layer) if isinstance(layer, list | tuple) else [layer]
        extractors = [
            Extractor(each, reduce, normalize, forward, batch_size, seed) for each in layers
        ]
        self.names = _names_of(layers, name)
        self._extractors = dict(zip(self.names, extractors, strict=True))
        self._meter = Meter(epsilon, radius, noise, gain_only, restarts, time_limit)
        self.every_n_steps = as_count(every_n_steps, "every_n_steps", least=1)
        require_inputs(probe, "probe")
        if gather is not None:
            require_flag(gather, "gather")
        if not isinstance(figure, str | os.PathLike | None):
            raise TypeError(f"figure is {reprlib.repr(figure)}. Pass a path, such as 'eluder.png'.")
        self._probe, self._gather, self._figure = probe, gather, figure
        self._settings = (
            f"ε = {self._meter.epsilon:g}, radius {self._meter.radius:g}, "
            f"noise {self._meter.noise:g}, normalize={normalize!r}"
        )
        self.history: list[dict[str, Any]] = []
        self.latest: dict[str, FeatureMeasurement] = {}
        self._batches: Batches | None = None
        self._shards, self._last_step = False, 0
        self._ran_before: set[str] = set()

    @property
    def state_key(self) -> str:
        # With the settings, so that a resumed run never joins curves that mean different things.
        meter, normalize = self._meter, self._extractors[self.names[0]].normalize
        scale = (meter.epsilon, meter.radius, meter.noise, normalize)
        return f"EluderMonitor{(self.names, *scale)!r}"

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "history": [dict(r) for r in self.history]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_version(state_dict.get("format_version"), "The saved monitor")
        self.history = [dict(record) for record in state_dict["history"]]

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot `history`, with a panel for each figure and a curve for each layer.

        Args:
            path: A file to write, if any. Its suffix, such as .png or .pdf, chooses the format.

        Returns:
            The matplotlib figure.
        """
        if not self.history:
            raise ValueError("history is empty. Train with this monitor, or load its state dict.")
        figure: Figure = draw_history(self.history, self._settings, path)
        return figure

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            another_monitor = isinstance(other, EluderMonitor) and other is not self
            if another_monitor and (shared := set(self.names) & set(other.names)):
                raise ValueError(
                    f"name is {min(shared)!r} in two monitors, whose logs would overwrite each "
                    "other. Give each its own name."
                )
        self._ran_before.clear()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for extractor in self._extractors.values():
            extractor.require_layer(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = self._last_step = trainer.global_step
        self.history = [record for record in self.history if step and record["step"] <= step]
        if not self.history and not is_lazy(pl_module):
            self._record(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # With accumulation the count stands still, and with several optimisers it jumps.
        if trainer.global_step // self.every_n_steps > self._last_step // self.every_n_steps:
            metrics = self._record(trainer, pl_module)
            if metrics and not trainer.barebones:
                pl_module.log_dict(metrics, logger=False, batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._last_step:
            self._record(trainer, pl_module)
        if self._figure is not None and self.history and trainer.is_global_zero:
            try:
                self.draw(self._figure)
            except (OSError, ValueError) as error:
                warn(f"figure={str(self._figure)!r} was not written: {error}. Call draw(path).")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_epoch_end(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = _metrics_of(self._measure(pl_module, trainer.global_step))
        pl_module.log_dict(metrics, batch_size=1, sync_dist=True, reduce_fx="max")

    def _record(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, float]:
        step = self._last_step = trainer.global_step
        found = self._measure(pl_module, step)
        for name, each in found.items():
            about = {"points": len(each.features), "estimate": each.estimate}
            self.history.append({"step": step, "name": name, **about, **_figures_of(each)})
        if metrics := _metrics_of(found):
            # Lightning passes values to loggers only every log_every_n_steps, and then repeats
            # them at each such step. So they go straight there, once and at their own step.
            for logger in trainer.loggers:
                logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=step)
            tensors = {key: torch.tensor(value) for key, value in metrics.items()}
            trainer.logged_metrics.update(tensors)
            trainer.callback_metrics.update(tensors)
        return metrics

    def _measure(self, model: LightningModule, step: int) -> dict[str, FeatureMeasurement]:
        batches, found = self._read_probe(), {}
        for name, extractor in self._extractors.items():
            try:
                raw = extractor.gathered(model, batches, "probe", shards=self._shards)
                self._ran_before.add(name)
                found[name] = self._meter.measure(extractor, raw)
            except Exception as error:
                # A fault in the set-up shows the first time. A later one is not worth the run.
                if name not in self._ran_before:
                    raise
                warn(f"EluderMonitor skipped {name!r} at step {step}: {error}")
        self.latest.update(found)
        return found

    @detached
    def _read_probe(self) -> Batches:
        if self._batches is None:
            extractor, batches = self._extractors[self.names[0]], Batches()

            def read() -> tuple[int, str]:
                with seeded(extractor.seed):
                    for batch in batches_of(self._probe, "probe", extractor.batch_size):
                        batches.append(map_tensors(lambda t: t.detach().clone(), batch))
                return len(batches), _fingerprint(batches) if world_size() > 1 else ""

            counts, fingerprints = zip(*from_every_rank(read), strict=True)
            if not any(counts):
                raise ValueError("probe holds no inputs. Pass a few hundred.")
            self._shards = len(set(fingerprints)) > 1 if self._gather is None else self._gather
            self._batches = batches
        return self._batches


def _names_of(layers: list[str | Gradients], name: Any) -> tuple[str, ...]:
    if not layers:
        raise ValueError("layer is an empty list. Name at least one layer.")
    if name is None:
        names = [
            each or "output" if isinstance(each, str) else _gradients_name(each) for each in layers
        ]
    else:
        names = list(name) if isinstance(name, list | tuple) else [name]
    if not all(isinstance(each, str) and each for each in names) or not (
        len(set(names)) == len(names) == len(layers)
    ):
        raise ValueError(
            f"name is {reprlib.repr(names)} for {len(layers)} layers. Pass a different, "
            "non-empty name for each."
        )
    return tuple(names)


def _gradients_name(spec: Gradients) -> str:
    kind = "gradients" if spec.sketch is None else "sketched_gradients"
    return f"{spec.layer}.{kind}" if spec.layer else kind


def _figures_of(found: FeatureMeasurement) -> dict[str, float]:
    return {key: getattr(found, key) for key in _FIGURES if getattr(found, key) is not None}


def _metrics_of(found: dict[str, FeatureMeasurement]) -> dict[str, float]:
    return {
        f"eluder/{name}/{key}": float(value)
        for name, each in found.items()
        for key, value in _figures_of(each).items()
    }


def _fingerprint(batches: Batches) -> str:
    digest = hashlib.sha256()
    for tensor in tensors_in(batches):
        digest.update(tensor.to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
