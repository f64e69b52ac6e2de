"""The monitor inside real Lightning runs."""

import csv
import math
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import eluder_torch as et

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
KEYS = ("lower", "upper", "information_gain", "effective_dimension")

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:EluderMonitor's bracket .* is saturated",  # these probes are tiny
)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())
        self.frozen, self.head = nn.BatchNorm1d(4).eval(), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.frozen(self.body(x)))

    def training_step(self, batch):
        return (self(batch[0]) - batch[0][:, :1]).square().mean()

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader(**options):
    return DataLoader(TensorDataset(X), 6, **options)


def trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"max_steps": 6, "enable_checkpointing": False, **quiet, **options}
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def monitor(layer="body", probe=X[:5], **options):
    return et.training.EluderMonitor(layer, probe, **{"epsilon": 1, "every_n_steps": 2, **options})


def gain_of(model):
    rows = model.eval().body(X[:5].to(model.dtype)).detach().double()
    return torch.logdet(torch.eye(5) + rows @ rows.T / 0.25).item()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_the_run_is_unchanged_bit_for_bit(precision):
    def run(watched):
        model, data = Model(), loader(shuffle=True, generator=torch.Generator().manual_seed(0))
        layers = ["head", et.neural.Gradients(8)]
        watchers = [monitor(), monitor(layers, data, gain_only=True, every_n_steps=1)]
        trainer(*watchers[: 2 * watched], precision=precision).fit(model, data, loader())
        modes = [module.training for module in model.modules()]
        state = [t.tolist() for t in (*model.state_dict().values(), torch.get_rng_state())]
        return (state, modes), model, watchers

    (plain, _, _), (watched, model, watchers) = run(False), run(True)
    assert watched == plain
    assert watchers[0].history[-1]["information_gain"] == approx(gain_of(model))
    assert [(r["name"], r["estimate"], "lower" in r) for r in watchers[1].history[-2:]] == [
        ("head", False, False),
        ("sketched_gradients", True, False),
    ]


def test_a_probe_may_be_the_training_loader_with_persistent_workers():
    def run(watched):
        model, data = Model(), loader(shuffle=True, num_workers=1, persistent_workers=True)
        trainer(*[monitor(probe=data, gain_only=True)] * watched).fit(model, data)
        return model.head.weight.tolist()

    assert run(True) == run(False)


def test_loggers_get_each_measurement_once_and_at_its_step(tmp_path):
    watcher, logger = monitor(name="z", every_n_steps=3), CSVLogger(tmp_path)
    run = trainer(
        watcher, max_steps=7, accumulate_grad_batches=2, logger=logger, log_every_n_steps=2
    )
    run.fit(Model(), loader())
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == [0, 3, 6, 7]
    for key in KEYS:
        values = [record[key] for record in watcher.history]
        assert [float(row[f"eluder/z/{key}"]) for row in rows] == approx(values)
        assert run.callback_metrics[f"eluder/z/{key}"].item() == approx(values[-1])


def test_validate_measures_in_inference_mode():
    model, watcher = Model(), monitor(["body", et.neural.Gradients(None)])
    (logged,) = trainer(watcher).validate(model, loader(), verbose=False)
    assert logged["eluder/body/information_gain"] == approx(gain_of(model))
    assert logged["eluder/gradients/lower"] == watcher.latest["gradients"].lower > 0
    trainer(watcher, max_steps=1).fit(model, loader())
    assert [record["step"] for record in watcher.history] == [0, 0, 1, 1]


def test_resume_continues_the_history_of_each_monitor(tmp_path):
    first, second = ([monitor(), monitor(name="wide", epsilon=2)] for _ in range(2))
    run = trainer(*first, max_steps=4)
    run.fit(Model(), loader())
    run.save_checkpoint(tmp_path / "last.ckpt")
    trainer(*second[::-1], max_steps=8).fit(
        Model(), loader(), ckpt_path=tmp_path / "last.ckpt", weights_only=True
    )
    for before, after in zip(first, second, strict=True):
        assert after.history[:3] == before.history
        assert [record["step"] for record in after.history] == [0, 2, 4, 6, 8]


def test_a_checkpoint_of_version_1_loads():
    watcher = monitor()
    saved = torch.load(FIXTURES / "monitor-v1.pt", weights_only=True)[watcher.state_key]
    watcher.load_state_dict(saved)
    assert [set(record) for record in watcher.history] == [
        {"step", "name", "points", "estimate", *KEYS}
    ] * 2
    assert watcher.draw().axes[0].lines[0].get_xdata().tolist() == [0, 2]
    with pytest.raises(ValueError, match="format_version 2"):
        watcher.load_state_dict({**saved, "format_version": 2})


@pytest.mark.parametrize("fault", ["nan", "overflow", "exception"])
def test_a_failed_measurement_warns_and_training_goes_on(fault):
    def forward(model, batch):
        if model.global_step == 2 and fault == "exception":
            raise RuntimeError("out of memory")
        bad = math.nan if fault == "nan" else 1e200
        return model(batch).double() * (bad if model.global_step == 2 else 1)

    watcher = monitor("", forward=forward)
    with pytest.warns(et.EluderWarning, match="skipped 'output' at step 2"):
        trainer(watcher).fit(Model(), loader())
    assert [record["step"] for record in watcher.history] == [0, 4, 6]


def test_a_skipped_measurement_leaves_no_earlier_figure_for_other_callbacks():
    def forward(model, batch):
        return model(batch) * (math.nan if model.global_step == 4 else 1)

    class Reader(lightning.Callback):
        def on_train_batch_end(self, run, *_):
            seen.append(run.callback_metrics["eluder/output/information_gain"].isnan().item())

    seen = []
    with pytest.warns(et.EluderWarning, match="skipped 'output' at step 4"):
        trainer(monitor("", forward=forward), Reader()).fit(Model(), loader())
    assert seen == [False, False, False, True, True, False]


def test_features_that_are_never_finite_do_not_stop_training():
    run = trainer(monitor(probe=X * math.nan))
    with pytest.warns(et.EluderWarning, match="is nan"):
        run.fit(Model(), loader())
    assert run.global_step == 6


def test_mistakes_show_before_the_first_step():
    for watchers, message in [
        ([monitor("bdy")], "Did you mean 'body'.*'body.0', .*'head'"),
        ([monitor(), monitor(epsilon=2)], "its own name"),
        ([monitor(probe=X[:0])], "no inputs"),
        ([monitor(forward=lambda model, batch: None)], "did not run"),
    ]:
        run = trainer(*watchers)
        with pytest.raises(ValueError, match=message):
            run.fit(Model(), loader())
        assert run.global_step == 0
    for options in ({"name": ["a", "b"]}, {"epsilon": 0}, {"every_n_steps": 0}, {"layer": []}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
            monitor(**options)


def test_the_figure_keeps_names_as_text(tmp_path):
    path = tmp_path / "new" / "curves.png"
    watcher = monitor(["body", et.neural.Gradients(4)], name=[r"_a$\b$", "c"], figure=path)
    trainer(watcher, max_steps=1).fit(Model(), loader())
    assert path.read_bytes().startswith(b"\x89PNG")
    labels = [text.get_text() for text in watcher.draw().legends[0].get_texts()]
    assert labels == [r"_a$\b$", "c (estimate)"]
    with pytest.warns(et.EluderWarning, match="was not written"):
        trainer(monitor(figure=path / "no.png"), max_steps=1).fit(Model(), loader())
