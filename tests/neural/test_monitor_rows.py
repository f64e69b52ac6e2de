"""The monitor with no probe or no ε, and what it says when the rows set the answer."""

import copy
import pickle
import re
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from pytest import approx
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import eluder_torch as et

Monitor = et.training.EluderMonitor
X = torch.randn(240, 4, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
few_rows = pytest.mark.filterwarnings("ignore:EluderMonitor's bracket .* is saturated")


class Model(lightning.LightningModule):
    def __init__(self, run=lambda body, x: body(x), width=4):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(width, 4), nn.Dropout(0.2))
        self.inputs, self.run, self.sent = nn.Identity(), run, []

    def forward(self, x):
        return self.run(self.body, self.inputs(x))

    def training_step(self, x):
        rows = self(x)
        self.sent.append(rows.detach().double().clone())
        return rows.float().relu_().square().mean()

    def validation_step(self, x):
        self(x)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(*callbacks, steps=6, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=list(callbacks),
        enable_checkpointing=False,
        **quiet,
        **options,
    )


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (lambda body, x: body(x), {"val_check_interval": 2}),
        (lambda body, x: body(x), {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
        (lambda body, x: checkpoint(lambda x: body(x).tanh().atanh(), x, use_reentrant=False), {}),
    ],
)
def test_it_measures_the_latest_rows_of_training_and_changes_nothing(run, options):
    def trained(*watchers):
        model = Model(run)
        trainer(*watchers, **options).fit(model, DataLoader(X, 40, shuffle=True), DataLoader(X, 99))
        return model, [t.tolist() for t in (*model.parameters(), torch.get_rng_state())]

    watcher = Monitor("body", max_rows=100, every_n_steps=3)
    (model, watched), (_, plain) = trained(watcher), trained()
    assert watched == plain
    rows, last = torch.cat(model.sent)[-100:], watcher.history[-1]
    assert_close(watcher.latest["body"].features, rows, rtol=0, atol=1e-4)
    gram = rows.T @ rows / (last["epsilon"] / 2) ** 2
    assert last["information_gain"] == approx(torch.logdet(torch.eye(4) + gram).item(), rel=1e-4)
    assert [record["step"] for record in watcher.history] == [3, 6]
    assert watcher.latest["body"].bracket.verify()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attr")  # dynamo's own
def test_a_compiled_model_is_heard_and_not_compiled_again_at_each_step():
    graphs, model, watcher = [], Model(), Monitor("body.1", max_rows=100)
    model.body = torch.compile(model.body, backend=lambda graph, _: graphs.append(1) or graph)
    trainer(watcher).fit(model, DataLoader(X, 40))
    assert_close(watcher.latest["body.1"].features, torch.cat(model.sent)[-100:])
    assert len(graphs) <= 2


def test_a_checkpoint_holds_the_rows_and_the_chosen_epsilon(tmp_path):
    first, second = (Monitor("inputs", max_rows=150, every_n_steps=2) for _ in range(2))
    run = trainer(first, steps=3)
    run.fit(Model(), DataLoader(X, 40))
    run.save_checkpoint(tmp_path / "3.ckpt")
    stopper = EarlyStopping("eluder/inputs/upper")
    trainer(pickle.loads(pickle.dumps(stopper)), second, steps=4).fit(
        Model(), iter([2 * X[:40]]), ckpt_path=tmp_path / "3.ckpt", weights_only=True
    )
    assert_close(second.latest["inputs"].features.float(), torch.cat([X[10:120], 2 * X[:40]]))
    assert [(r["step"], r["points"]) for r in second.history] == [(2, 80), (3, 120), (4, 150)]
    typical = X[:80].square().sum(1).mean().sqrt().item()
    assert {record["epsilon"] for record in second.history} == {round(typical, 1)}
    assert "on fewer rows" in [text.get_text() for text in second.draw().legends[0].get_texts()]


def test_validate_and_test_measure_their_own_rows():
    watcher = pickle.loads(pickle.dumps(Monitor("inputs", epsilon=2)))
    for stage, x in (("validate", X[:100]), ("test", X[100:])):
        (logged,) = getattr(trainer(watcher), stage)(Model(), DataLoader(x, 30), verbose=False)
        gain = torch.logdet(torch.eye(4) + x.T @ x).item()
        assert logged["eluder/inputs/information_gain"] == approx(gain)


class Tokens(Model):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 4)

    def forward(self, input_ids, attention_mask):
        return (self.embed(input_ids) * attention_mask[..., None]).sum(1)

    def training_step(self, batch):
        return self(*batch).square().mean()


def test_tokens_are_averaged_and_padding_changes_no_logged_number():
    ids, lengths = torch.randint(1, 50, (120, 5)), torch.randint(1, 6, (120, 1))
    columns = ids, (torch.arange(5) < lengths).long()

    def history(*paddings):
        watcher, parts = (
            Monitor("embed", every_n_steps=2),
            zip(*(c.split(30) for c in columns), strict=True),
        )
        padded = [
            [nn.functional.pad(c, (0, n)) for c in part]
            for part, n in zip(parts, paddings, strict=True)
        ]
        trainer(watcher, steps=4).fit(Tokens(), iter(padded))
        assert watcher.latest["embed"].features.shape == (120, 4)
        return watcher.history

    assert history(6, 1, 0, 3) == [approx(record) for record in history(0, 0, 0, 0)]


@few_rows
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_validating_torchs_encoder_which_then_nests_its_tensors():
    class Encoder(Model):
        def forward(self, x):
            return self.body(x, src_key_padding_mask=torch.ones(3, 5).triu(3) > 0)

    model, watcher, x = Encoder(), Monitor("body.layers.0"), torch.randn(3, 5, 4)
    model.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2)
    trainer(watcher).validate(model, DataLoader(x, 3), verbose=False)
    alone = [model.body.layers[0](row[:n]).mean(0) for row, n in zip(x, (3, 4, 5), strict=True)]
    assert_close(watcher.latest["body.layers.0"].features.float(), torch.stack(alone).detach())


def watched(x, **options):
    watcher = Monitor("inputs", x, **options)
    trainer(watcher, steps=1).fit(Model(width=x.shape[1]), DataLoader(x, 8))
    return watcher


def test_one_warning_names_an_epsilon_and_a_number_of_rows_that_do():
    x = nn.functional.normalize(torch.randn(2000, 6))
    with pytest.warns(et.EluderWarning, match="is saturated at step 0") as caught:
        watcher = watched(x[:40], epsilon=0.3)
    (message,) = [str(w.message) for w in caught if w.category is et.EluderWarning]
    assert [(r["saturated"], r["upper"]) for r in watcher.history] == [(True, 40)] * 2
    epsilon, count = re.search(r"epsilon=([\d.]+), or a probe of (\d+)", message).groups()
    assert int(count) < 200
    for remedied in (
        watched(x[:40], epsilon=float(epsilon)),
        watched(x[: int(count)], epsilon=0.3),
    ):
        assert remedied.latest["inputs"].lower > 6
        assert not remedied.latest["inputs"].saturated


def test_the_chosen_epsilon_leaves_room_and_follows_the_scale():
    x = nn.functional.normalize(torch.randn(90, 16))
    plain, scaled = (watched(x * scale).history[0] for scale in (1, 1000))
    assert 1 < plain["epsilon"] < 2
    assert 0 < plain["lower"] <= plain["upper"] <= 0.75 * 90
    assert scaled["epsilon"] == approx(1000 * plain["epsilon"])
    assert scaled["information_gain"] == approx(plain["information_gain"])


def test_where_no_epsilon_would_do_none_is_offered():
    with pytest.warns(et.EluderWarning, match=r"network\. Pass a probe of"):
        record = watched(torch.eye(8)).history[0]
    assert (record["epsilon"], record["lower"], record["upper"]) == (1, 8, 8)


def test_a_collapse_is_not_blamed_on_the_rows():
    assert watched(torch.ones(9, 2)).history[0]["upper"] == 1
    dead = watched(torch.zeros(9, 2)).history[0]
    assert (dead["upper"], "epsilon" in dead) == (0, False)


def test_effort_reaches_the_bracket():
    x = X[:80].double()
    expected = {
        effort: et.eluder_dimension(et.RKHSBall(), x, epsilon=1, effort=effort, restarts=0)
        for effort in ("quick", "default")
    }
    ends = {effort: (found.lower, found.upper) for effort, found in expected.items()}
    assert ends["quick"] != ends["default"]
    for effort, found in [
        ("quick", watched(X[:80], epsilon=1).latest["inputs"]),
        ("default", watched(X[:80], epsilon=1, effort="default").latest["inputs"]),
        ("quick", et.neural.measure_features(nn.Identity(), "", x, epsilon=1, effort="quick")),
        ("default", et.neural.measure_features(nn.Identity(), "", x, epsilon=1)),
    ]:
        assert (found.lower, found.upper) == ends[effort]


@few_rows
def test_a_later_fault_in_a_hook_costs_one_measurement():
    def reduce(x):
        return x[:, : 3 if model.global_step == 2 else 4]

    model, watcher = Model(), Monitor("body", reduce=reduce, every_n_steps=2)
    with pytest.warns(et.EluderWarning, match=r"skipped 'body' at step 4.*\[3, 4\] features"):
        trainer(watcher).fit(model, DataLoader(X, 40))
    assert [record["step"] for record in watcher.history] == [2, 6]


def test_mistakes():
    for layer, options, message in [
        (et.neural.Gradients(), {}, "Pass a probe"),
        ("body", {"forward": print}, "forward needs inputs"),
        ("body", {"max_rows": 0}, "max_rows is 0"),
        ("body", {"max_rows": 9, "probe": X}, "max_rows is 9"),
        ("body", {"effort": "fast"}, "effort is 'fast'"),
    ]:
        with pytest.raises(ValueError, match=message):
            Monitor(layer, **options)
    for model, watcher, message in [
        (Model(lambda body, x: body.forward(x)), Monitor("body"), "no step has called"),
        (Model(), Monitor("body", reduce=lambda x: x.repeat(1, 5000)), "20,000 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer(watcher, steps=1).fit(model, DataLoader(X, 8))
        assert not model.body._forward_hooks


def test_a_stored_state_with_rows_loads():
    watcher = Monitor("inputs", max_rows=40)
    saved = torch.load(Path(__file__).parents[1] / "fixtures" / "monitor-v1-rows.pt")
    watcher.load_state_dict(saved[watcher.state_key])
    trainer(watcher, steps=1).validate(Model(), DataLoader(X, 240), verbose=False)
    state = watcher.state_dict()
    assert_close(state["rows"], [[torch.arange(32.0, 192).view(40, 4).sin()]])
    assert watcher.latest["inputs"].bracket.epsilon == state["history"][0]["epsilon"]


def test_a_step_may_copy_the_network_and_the_copy_is_not_heard():
    def run(body, x):
        for duplicate in (copy.deepcopy(body), pickle.loads(pickle.dumps(body))):
            duplicate(7 * x)
        return body(x)

    model, watcher = Model(run), Monitor("body")
    trainer(watcher).fit(model, DataLoader(X, 40))
    assert_close(watcher.latest["body"].features, torch.cat(model.sent))


def test_tokens_are_not_taken_for_inputs():
    model = Model(lambda body, x: body(x.expand(3, -1, -1)))
    with pytest.raises(ValueError, match=r"shape \(3, 40, 4\) for 40 inputs.*tokens come first"):
        trainer(Monitor("body")).fit(model, DataLoader(X, 40))
