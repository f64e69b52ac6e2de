"""The monitor beside Lightning's other parts: hooks, callbacks, schedulers and loggers."""

import datetime

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import eluder_torch as et

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
GAIN = "eluder/body/information_gain"

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


class Shrinking(lightning.LightningModule):
    """Every step multiplies the weights by 0.99, so the gain falls throughout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(3, 4, bias=False)

    def forward(self, x):
        return self.body(x)

    def training_step(self, batch):
        return 0 * self(batch[0]).sum() + self.body.weight.square().sum() / 2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def loader():
    return DataLoader(TensorDataset(X, X), 4)


def fit(model, *watchers, steps=8, validation=None, resume=None, data=None, **options):
    options = {"logger": False, "enable_checkpointing": False, "max_steps": steps, **options}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    run = lightning.Trainer(accelerator="cpu", callbacks=list(watchers), **quiet, **options)
    run.fit(model, data or loader(), validation, ckpt_path=resume)
    return run


def monitor(probe=X, every=4, layer="body"):
    return et.training.EluderMonitor(layer, probe, epsilon=2, every_n_steps=every, gain_only=True)


def gain(weight, x=X):
    rows = (x @ weight.detach().T).double()
    return torch.logdet(torch.eye(4) + rows.T @ rows).item()


class Dividing:
    def on_before_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return x.add_(1), y

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 5 + (torch.randn(3) if self.trainer.training else 0), batch[1]


class DividingModel(Dividing, Shrinking):
    pass


class DividingData(Dividing, lightning.LightningDataModule):
    def train_dataloader(self):
        return loader()


@pytest.mark.parametrize("in_model", [True, False])
def test_a_loader_passes_through_the_transfer_hooks(in_model):
    model, watcher = DividingModel() if in_model else Shrinking(), monitor(loader())
    fit(model, watcher, data=None if in_model else DividingData())
    assert watcher.history[-1]["information_gain"] == approx(gain(model.body.weight, (X + 1) / 5))


def test_a_tensor_is_measured_as_it_is_and_a_misfit_loader_is_refused():
    model, watcher = DividingModel(), monitor()
    fit(model, watcher, steps=1)
    assert watcher.history[-1]["information_gain"] == approx(gain(model.body.weight))
    with pytest.raises(ValueError, match="transfer hooks failed on a batch of probe"):
        fit(model, monitor(DataLoader(X, 4)), steps=1)


def test_a_transfer_hook_may_use_the_model_s_own_layers():
    class Normalising(Shrinking):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.norm(batch[0]), batch[1]

    model, watcher = Normalising(), monitor(loader())
    model.norm = nn.BatchNorm1d(3, affine=False)
    fit(model, watcher)
    assert model.norm.num_batches_tracked == 8
    expected = gain(model.body.weight, model.norm.eval()(X))
    assert watcher.history[-1]["information_gain"] == approx(expected)


@pytest.mark.parametrize("validation", [{}, {"validation": loader(), "val_check_interval": 2}])
def test_early_stopping_never_sees_a_stale_value(validation):
    stopper, model = callbacks.EarlyStopping(GAIN, patience=3), Shrinking()
    assert fit(model, stopper, monitor(every=40), steps=120, **validation).global_step == 120
    assert stopper.best_score.item() == approx(gain(model.body.weight))


@pytest.mark.parametrize("checks_before", [True, False])
def test_resuming_with_early_stopping(tmp_path, checks_before):
    first = [callbacks.EarlyStopping(GAIN, patience=3)] * checks_before
    fit(Shrinking(), monitor(every=12), *first, steps=16).save_checkpoint(tmp_path / "16.ckpt")
    second = monitor(every=12), callbacks.EarlyStopping(GAIN, patience=3)
    assert fit(Shrinking(), *second, steps=28, resume=tmp_path / "16.ckpt").global_step == 28


@pytest.mark.parametrize(
    "when",
    [{}, {"every_n_train_steps": 3}, {"train_time_interval": datetime.timedelta(microseconds=1)}],
)
def test_each_checkpoint_is_scored_by_its_own_weights(tmp_path, when):
    saver = callbacks.ModelCheckpoint(tmp_path, monitor=GAIN, save_top_k=-1, **when)
    fit(Shrinking(), saver, monitor(every=5), steps=12, enable_checkpointing=True)
    assert len(saver.best_k_models) >= 3
    for path, score in saver.best_k_models.items():
        assert score.item() == approx(gain(torch.load(path)["state_dict"]["body.weight"]))


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_a_scheduler_sees_no_false_plateau(interval):
    class Scheduled(Shrinking):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": GAIN, "interval": interval}]

    run = fit(Scheduled(), monitor(every=40), steps=12)
    assert run.optimizers[0].param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["ema", "swa"])
def test_the_last_record_is_of_the_averaged_weights(order, kind):
    averaging = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
    if kind == "swa":
        averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    model, watcher = Shrinking(), monitor()
    run = fit(model, *[watcher, averaging][::order], steps=-1, max_epochs=3)
    left = gain(model.body.weight)
    assert left > gain(Shrinking().body.weight * 0.99**12) + 0.1
    assert [record["step"] for record in watcher.history] == [0, 4, 8, 12]
    assert watcher.history[-1]["information_gain"] == approx(left)
    assert run.callback_metrics[GAIN].item() == approx(left)


def test_the_probe_enters_none_of_the_users_metrics():
    class Logging(Shrinking):
        def __init__(self):
            super().__init__()
            self.mean, self.sizes = MeanMetric(), []

        def forward(self, x):
            self.log("input", x.mean(), on_step=False, on_epoch=True)
            self.mean.update(x)
            self.sizes.append(len(x))
            return self.body(x)

    model = Logging()
    run = fit(model, monitor(X + 100, every=1), steps=4)
    assert run.callback_metrics["input"].item() == approx(X.mean().item(), abs=1e-6)
    assert model.mean.compute().item() == approx(X.mean().item(), abs=1e-6)
    assert model.sizes == [4] * 4


def test_with_two_optimisers_loggers_get_lightnings_steps(tmp_path):
    class Two(Shrinking):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [Shrinking.configure_optimizers(self) for _ in range(2)]

    logger, steps = CSVLogger(tmp_path), []
    logger.log_metrics = lambda metrics, step: steps.append(step)
    fit(Two(), monitor(every=4), steps=10, logger=logger, log_every_n_steps=1)
    assert steps == [0, 2, 4, 5]  # batches, of two optimiser steps each


def test_one_pass_serves_every_layer():
    passes = []
    watcher = et.training.EluderMonitor(
        ["body", ""],
        X,
        epsilon=2,
        gain_only=True,
        forward=lambda m, x: passes.append(1) or 2 * m(x),
    )
    model = Shrinking()
    fit(model, watcher, steps=1)
    assert len(passes) == 2
    assert [record["information_gain"] for record in watcher.history[2:]] == approx(
        [gain(model.body.weight), gain(2 * model.body.weight)]
    )
