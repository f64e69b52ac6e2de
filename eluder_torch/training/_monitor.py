"""A Lightning callback that measures layers while a model trains."""

import itertools
import math
import os
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from .._dimension.searches.findings import Effort
from .._io.states import FORMAT_VERSION, require_version
from .._neural.batches import Forward, Inputs
from .._neural.features import Extracted, Extractor, Normalize
from .._neural.gradients import Gradients
from .._neural.isolation import is_lazy
from .._neural.layers import Reduce
from .._neural.measure import FeatureMeasurement, Meter
from .._neural.padding import Mask
from .._neural.ranks import from_every_rank
from .._util.checks import as_count, require_flag
from .._util.errors import warn
from ._monitor_figure import draw_history
from ._monitor_rows import ProbeRows, RecentRows, RowSource
from ._monitor_scale import enough_rows, typical_epsilon, unsaturated_epsilon
from ._monitor_trainer import Followers, logger_step, sample_weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURES = ("lower", "upper", "information_gain", "effective_dimension")
_LOGGED = (*_FIGURES, "epsilon")


class EluderMonitor(Callback):
    """Log the eluder dimension, information gain and effective dimension of layers' features.

    It measures every `every_n_steps` optimiser steps, after the last, in `validate` and `test`,
    and whenever `EarlyStopping`, `ModelCheckpoint` or a scheduler is about to read one of its keys.
    With a probe it also measures before the first step. The keys are eluder/<name>/lower, /upper,
    /information_gain and /effective_dimension. The run is left bit for bit as it would have been.
    Non-finite features give a warning, and no measurement. A saturated bracket warns once.

    Without a probe, `validate` and `test` measure their own latest rows. With one, the last record
    is of the weights that training leaves, averaged or not, and whatever `forward` logs or adds to
    a torchmetrics metric on the probe is dropped.

    Args:
        layer: A layer's name or `Gradients`, or a list of them.
        probe: The inputs: a tensor (n, …) or whatever else `measure_features` takes. A loader is
            read once, and its batches pass through the module's transfer hooks. None measures the
            latest rows that training sent through the layer, with their dropout and older weights.
        epsilon: The scale below which two linear functions of the features count as agreeing.
            None takes `radius` times the rows' root mean square norm at the first measurement,
            raised towards an upper end of three quarters of the rows if any ε gets there, holds it,
            and logs it as /epsilon.
        radius: The largest norm of such a function's weights.
        every_n_steps: The steps between measurements, counted by `trainer.global_step`.
        name: What to call the layer in the keys, or one name for each. By default, its own.
        noise: The λ of the gain and the effective dimension. By default (epsilon / 2·radius)².
        gain_only: Whether to leave out the bracket, which is nearly all of the cost.
        effort: "quick", "default" or "thorough". Each proves both ends; more effort narrows them.
        max_rows: How many rows to keep without a probe, over all processes. By default 8 for each
            feature, but from 2,048 to 4,096.
        reduce: How an output with more than two dimensions becomes a row; see `extract_features`.
            Without a probe, tokens are averaged instead of flattened, since their number varies.
        mask: Which tokens are real, if that is not found; see `extract_features`.
        normalize: "none", "rows", "global" or "centered"; see `extract_features`.
        forward: How to run a batch of the probe, as a function of (model, batch).
        batch_size: How many inputs to run at once; 256 by default. A `DataLoader` has its own.
        gather: Whether to join the rows of all the processes of a distributed run, or use those
            of the first. By default they are joined, unless the probes are identical, and without
            a `DistributedSampler`'s repeats.
        restarts: How many more sequences to grow, each of which may raise the lower end a little.
        seed: Seeds the search, the sketch, and whatever the network and the loader draw.
        time_limit: Seconds for each layer's bracket, after which a looser one is logged.
        figure: A file to which `draw` writes when training ends.

    Attributes:
        history: One dict for each measurement during training: "step", "name", "points",
            "estimate", "saturated" and the logged figures. Checkpoints hold it, and the kept rows.
        latest: The last `FeatureMeasurement` under each name.

    Examples:
        >>> et.training.EluderMonitor("encoder").names
        ('encoder',)
        >>> probe = torch.rand(256, 64)
        >>> et.training.EluderMonitor(["encoder", ""], probe, epsilon=0.5, normalize="rows").names
        ('encoder', 'output')
    """

    def __init__(
        self,
        layer: str | Gradients | Sequence[str | Gradients],
        probe: Inputs | None = None,
        *,
        epsilon: float | None = None,
        radius: float = 1.0,
        every_n_steps: int = 100,
        name: str | Sequence[str] | None = None,
        noise: float | None = None,
        gain_only: bool = False,
        effort: Effort = "quick",
        max_rows: int | None = None,
        reduce: Reduce = "flatten",
        mask: Mask = None,
        normalize: Normalize = "none",
        forward: Forward | None = None,
        batch_size: int | None = None,
        gather: bool | None = None,
        restarts: int = 0,
        seed: int = 0,
        time_limit: float | None = None,
        figure: str | os.PathLike[str] | None = None,
    ) -> None:
        layers: list[Any] = list(layer) if isinstance(layer, list | tuple) else [layer]
        extractors = []
        for each in layers:
            # Beside named layers, `reduce` and `mask` are for those alone.
            beside = isinstance(each, Gradients) and any(isinstance(x, str) for x in layers)
            pooling: tuple[Reduce, Mask] = ("flatten", None) if beside else (reduce, mask)
            extractors.append(Extractor(each, *pooling, normalize, forward, batch_size, seed))
            extractors[-1].require_used(probe, "training's data" if probe is None else "probe")
        self.names = _names_of(layers, name)
        self._extractors = dict(zip(self.names, extractors, strict=True))
        self._meter = Meter(
            epsilon, radius, noise, gain_only, effort, restarts, time_limit, usual="quick"
        )
        self.every_n_steps = as_count(every_n_steps, "every_n_steps", least=1)
        if gather is not None:
            require_flag(gather, "gather")
        if not isinstance(figure, str | os.PathLike | None):
            raise TypeError(f"figure is {reprlib.repr(figure)}. Pass a path, such as 'eluder.png'.")
        self._training: RowSource
        self._evaluation: RowSource
        if probe is None:
            self._training = RecentRows(extractors, gather, max_rows)
            self._evaluation = RecentRows(extractors, gather, max_rows)
        elif max_rows is not None:
            raise ValueError(f"max_rows is {max_rows!r}, but all of a probe is measured. Drop one.")
        else:
            self._training = self._evaluation = ProbeRows(extractors, gather, probe)
        self._has_probe, self._normalize, self._figure = probe is not None, normalize, figure
        self.history: list[dict[str, Any]] = []
        self.latest: dict[str, FeatureMeasurement] = {}
        self._chosen_epsilons: dict[str, float] = {}
        self._followers = Followers(self.names)
        self._last_step = self._logger_step = 0
        self._measured_weights: list[str] = []
        self._ran_before = self._warned = False

    @property
    def state_key(self) -> str:
        # With the settings, so that a resumed run never joins curves that mean different things.
        meter, source = self._meter, () if self._has_probe else ("training rows",)
        scale = (meter.epsilon, meter.radius, meter.noise, self._normalize)
        return f"EluderMonitor{(self.names, *scale, *source)!r}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "history": [dict(record) for record in self.history],
            "epsilons": dict(self._chosen_epsilons),
            "rows": self._training.stored(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_version(state_dict.get("format_version"), "The saved monitor")
        self.history = [dict(record) for record in state_dict["history"]]
        self._chosen_epsilons = dict(state_dict.get("epsilons", {}))
        self._training.restore(state_dict.get("rows", []))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Here every rank takes part, whereas one alone may ask for `state_dict`.
        state = checkpoint["callbacks"][self.state_key]
        if not self._has_probe:
            ranks = from_every_rank(lambda: state["rows"])
            state["rows"] = [shard for shards in ranks for shard in shards]

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot `history`, with a panel for each figure and a curve for each layer.

        Args:
            path: A file to write, if any. Its suffix, such as .png or .pdf, chooses the format.

        Returns:
            The matplotlib figure.
        """
        if not self.history:
            raise ValueError("history is empty. Train with this monitor, or load its state dict.")
        figure: Figure = draw_history(self.history, self._settings(), path)
        return figure

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            another_monitor = isinstance(other, EluderMonitor) and other is not self
            if another_monitor and (shared := set(self.names) & set(other.names)):
                raise ValueError(
                    f"name is {min(shared)!r} in two monitors, whose logs would overwrite each "
                    "other. Give each its own name."
                )
        self._ran_before = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for extractor in self._extractors.values():
            extractor.require_layer(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = self._last_step = trainer.global_step
        self._logger_step, self._measured_weights = logger_step(trainer), []
        if step == 0 and self.history:  # a new run
            self._chosen_epsilons.clear()
            self._training.restore([])
        self.history = [record for record in self.history if step and record["step"] <= step]
        if not self.history and self._has_probe and not is_lazy(pl_module):
            self._record(trainer, pl_module)
        elif self.history or any(map(len, itertools.chain(*self._training.stored()))):  # resumed
            self._last_step = self.history[-1]["step"] if self.history else 0
            self._refresh(trainer, pl_module, self._followers.exist(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._training.listen(trainer, batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._training.stop_listening(strict=not self._ran_before)
        self._logger_step = logger_step(trainer, after_batch=True)
        # With accumulation the count stands still, and with several optimisers it jumps.
        due = trainer.global_step // self.every_n_steps > self._last_step // self.every_n_steps
        due |= self._followers.read_after_batch(trainer)
        if (metrics := self._refresh(trainer, pl_module, due)) and not trainer.barebones:
            pl_module.log_dict(metrics, logger=False, batch_size=1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_start(trainer, pl_module)
        elif not trainer.sanity_checking:
            self._refresh(trainer, pl_module, self._followers.read_after_validation(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refresh(trainer, pl_module, self._followers.read_after_epoch(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._last_step or self._weights_were_replaced(pl_module):
            self._record(trainer, pl_module)
        self._write_figure(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A callback after this one may have put averaged weights in place.
        if self._weights_were_replaced(pl_module):
            device = pl_module.device
            self._record(trainer, pl_module.to(trainer.strategy.root_device))
            pl_module.to(device)
            self._write_figure(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._training.stop_listening(strict=False)
        self._evaluation.stop_listening(strict=False)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if trainer.state.fn != "fit":
            self._evaluation.listen(trainer, batch)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._evaluation.stop_listening(strict=True)

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.restore([])

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_epoch_end(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = _metrics_of(self._measure(trainer, self._evaluation))
        pl_module.log_dict(metrics, batch_size=1, sync_dist=True, reduce_fx="max")

    def _refresh(self, trainer: Trainer, model: LightningModule, due: bool) -> dict[str, float]:
        """If it is due, put figures of the present weights where other callbacks look."""
        if not due:
            return {}
        if trainer.global_step > self._last_step:
            self._record(trainer, model)
        return self._publish(trainer)

    def _publish(self, trainer: Trainer) -> dict[str, float]:
        recent = self.history[-len(self.names) :]
        metrics = _metrics_of([record for record in recent if record["step"] == self._last_step])
        # After a skipped measurement, an earlier figure must not pass for one of these weights.
        keys = (f"eluder/{name}/{key}" for name in self.names for key in _LOGGED)
        metrics = {key: math.nan for key in keys if key in trainer.callback_metrics} | metrics
        tensors = {key: torch.tensor(value) for key, value in metrics.items()}
        trainer.logged_metrics.update(tensors)
        trainer.callback_metrics.update(tensors)
        return metrics

    def _record(self, trainer: Trainer, model: LightningModule) -> None:
        step = self._last_step = trainer.global_step
        records = self._measure(trainer, self._training)
        self.history[:] = [*(record for record in self.history if record["step"] != step), *records]
        if self._has_probe:
            self._measured_weights = sample_weights(model)
        self._publish(trainer)
        if metrics := _metrics_of(records):
            # Lightning passes values to loggers only every log_every_n_steps, and then repeats
            # them at each such step. So they go straight there, once and at their own step.
            for logger in trainer.loggers:
                logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, self._logger_step)

    def _weights_were_replaced(self, model: LightningModule) -> bool:
        if not (before := self._measured_weights):
            return False
        return any(from_every_rank(lambda: sample_weights(model) != before))

    def _measure(self, trainer: Trainer, source: RowSource) -> list[dict[str, Any]]:
        step, records = trainer.global_step, []
        try:
            found = source.read(trainer)
        except Exception as error:
            # A fault in the set-up shows the first time. A later one is not worth the run.
            if not self._ran_before:
                raise
            names = ", ".join(map(repr, self.names))
            warn(f"EluderMonitor skipped {names} at step {step}: {error}")
            return []
        self._ran_before = True
        for name, rows in zip(self.names, found, strict=True):
            try:
                records.append({"step": step, "name": name, **self._measure_layer(name, rows)})
            except Exception as error:
                warn(f"EluderMonitor skipped {name!r} at step {step}: {error}")
        self._warn_if_saturated(records)
        return records

    def _measure_layer(self, name: str, rows: Extracted) -> dict[str, Any]:
        extractor, chosen = self._extractors[name], {}
        if (epsilon := self._meter.epsilon or self._chosen_epsilons.get(name)) is None:
            features, radius = extractor.finished(rows.rows, "probe"), self._meter.radius
            epsilon = unsaturated_epsilon(features, radius) or typical_epsilon(features, radius)
            if features.any():  # else every ε gives the same, and the choice can wait
                self._chosen_epsilons[name] = epsilon
        if name in self._chosen_epsilons:
            chosen["epsilon"] = epsilon
        found = self.latest[name] = self._meter.measure(extractor, rows, epsilon)
        about = {"points": len(rows.rows), "estimate": found.estimate, "saturated": found.saturated}
        figures = {key: getattr(found, key) for key in _FIGURES if getattr(found, key) is not None}
        return {**about, **figures, **chosen}

    def _warn_if_saturated(self, records: list[dict[str, Any]]) -> None:
        # One distinct row is a collapse, and no fault of the rows.
        record = next((r for r in records if r["saturated"] and r["upper"] > 1), None)
        if record is None or self._warned:
            return
        self._warned, radius = True, self._meter.radius
        features = self.latest[record["name"]].features
        epsilon = self._meter.epsilon or record["epsilon"]
        count = enough_rows(features, epsilon, radius)
        remedy = f"a probe of {count:,} inputs"
        if not self._has_probe:
            remedy = f"max_rows={count}, and train for that many rows"
        if larger := unsaturated_epsilon(features, radius, above=epsilon):
            remedy = f"epsilon={larger:g}, or {remedy}"
        warn(
            f"EluderMonitor's bracket for {record['name']!r} is saturated at step "
            f"{record['step']}: its upper end, {record['upper']}, is the number of distinct rows "
            f"that count at ε = {epsilon:g}, so they may have set it, and not the network. Pass "
            f"{remedy}."
            + (" If the features grow, pass normalize='rows'." if self._normalize == "none" else "")
        )

    def _settings(self) -> str:
        meter = self._meter
        epsilons = [meter.epsilon] if meter.epsilon else self._chosen_epsilons.values()
        noise = "" if meter.noise is None else f"noise {meter.noise:g}, "
        rows = "probe points" if self._has_probe else "recent rows"
        return (
            f"on {self.history[-1]['points']} {rows}"
            f"\nε = {' and '.join(f'{epsilon:g}' for epsilon in epsilons)}, "
            f"radius {meter.radius:g}, {noise}normalize={self._normalize!r}"
        )

    def _write_figure(self, trainer: Trainer) -> None:
        if self._figure is not None and self.history and trainer.is_global_zero:
            try:
                self.draw(self._figure)
            except (OSError, ValueError) as error:
                warn(f"figure={str(self._figure)!r} was not written: {error}. Call draw(path).")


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


def _metrics_of(records: list[dict[str, Any]]) -> dict[str, float]:
    return {
        f"eluder/{record['name']}/{key}": float(record[key])
        for record in records
        for key in _LOGGED
        if key in record
    }
