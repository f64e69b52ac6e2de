"""The monitor in a plain loop, and what bounds the cost of every monitor."""

import copy
import functools
import gc
import io
import math
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import eluder_torch as et
from eluder_torch._neural import measure
from eluder_torch._neural.monitor import base, pace

pytestmark = pytest.mark.filterwarnings("ignore:.*is saturated")
FeatureMonitor = et.neural.FeatureMonitor


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1))


def train(model, steps, monitor=None, first=0):
    logs = []
    for step in range(first, first + steps):
        torch.manual_seed(step)
        model.zero_grad()
        model(torch.randn(16, 3)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        logs.append(monitor.step() if monitor else None)
    return logs


def hooks_on(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_it_measures_the_latest_rows():
    model, x = network(), torch.randn(50, 3)
    monitor = FeatureMonitor(model, ["1", "0"], epsilon=1.0, max_rows=30)
    for batch in x.split(10):
        model(batch)
    found = monitor.measure()
    rows = model[0](x[20:]).tanh().detach().double()
    assert_close(found.features, rows)
    gram = rows.T @ rows
    assert found.information_gain == approx(torch.logdet(torch.eye(4) + 4 * gram).item())
    assert found.effective_dimension == approx((gram @ (gram + torch.eye(4) / 4).inverse()).trace())
    assert found.bracket.verify()
    assert_close(monitor.latest["0"].features.tanh(), rows, rtol=0, atol=1e-6)


def test_steps_give_figures_when_due_and_leave_the_run_as_it_was():
    model = network()
    unwatched, monitor = copy.deepcopy(model), FeatureMonitor(model, "2", every_n_steps=3)
    logs = train(model, 7, monitor)
    train(unwatched, 7)
    assert_close(model.state_dict(), unwatched.state_dict(), rtol=0, atol=0)
    assert [step for step, log in enumerate(logs, 1) if log] == [3, 6]
    assert logs[5]["eluder/2/upper"] == monitor.history[1]["upper"]
    monitor.measure()
    assert [(r["step"], r["points"]) for r in monitor.history] == [(3, 48), (6, 96), (7, 112)]


def test_validation_counts_only_until_training_sends_rows():
    model, sizes = network(), []
    monitor = FeatureMonitor(model, "1", gain_only=True)
    for trains, count in [(False, 5), (True, 7), (False, 11), (True, 13)]:
        with torch.set_grad_enabled(trains):
            model.train(trains)(torch.randn(count, 3))
        sizes.append(len(monitor.measure().features))
    assert sizes == [5, 7, 7, 20]
    monitor.clear()
    with torch.inference_mode():
        model.eval()(torch.randn(3, 3))
    assert len(monitor.measure().features) == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_rows_are_kept_once_under_checkpointing_and_from_calls_of_a_part(reentrant):
    model = nn.ModuleDict({"encoder": network(), "head": nn.Linear(1, 1)})
    monitor, x = FeatureMonitor(model, "encoder.1"), torch.randn(6, 3, requires_grad=True)
    model.head(checkpoint(model.encoder, x, use_reentrant=reentrant)).sum().backward()
    assert_close(monitor.measure().features.float(), model.encoder[0](x).tanh().detach())


def test_an_interrupted_call_and_copies_of_the_model_change_nothing():
    model = network()
    monitor = FeatureMonitor(model, "1", gain_only=True)

    def interrupt(*call):
        raise KeyboardInterrupt

    with model[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.randn(2, 3))
    torch.save(model, saved := io.BytesIO())
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        other(torch.randn(3, 3))
    et.neural.extract_features(model, "1", torch.randn(7, 3))
    model(torch.randn(5, 3))
    assert len(monitor.measure().features) == 5


EXPORTS = {
    "export": functools.partial(torch.export.export, strict=False),
    "strict export": functools.partial(torch.export.export, strict=True),
    "trace": torch.jit.trace,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_exporting_the_model_spoils_neither_the_graph_nor_the_rows(export):
    torch.manual_seed(0)
    model, x = network().eval(), torch.randn(20, 3)
    monitor = FeatureMonitor(model, "1", max_rows=40, gain_only=True)
    model(x)
    assert "clone" not in str(export(model, (x,)).graph)
    model(x)
    assert_close(monitor.measure().features, model[:2](x).detach().double().repeat(2, 1))


@pytest.mark.parametrize("width", [3, 5])
def test_an_input_without_a_batch_is_one_row_and_an_empty_batch_is_none(width):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, width), nn.Tanh()), torch.randn(10, 3)
    monitor = FeatureMonitor(model, "1", gain_only=True)
    for batch in (x[0], x[1:9], x[:0], x[9]):
        model(batch)
    assert_close(monitor.measure().features.float(), model(x).detach())


def test_one_number_for_each_input_is_a_column():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 4), nn.Linear(4, 1), nn.Flatten(0))
    monitor = FeatureMonitor(model, "", gain_only=True)
    model(torch.randn(4))
    assert monitor.measure().features.shape == (4, 1)


def test_the_rows_of_a_replaced_layer_do_not_pass_for_the_new_ones():
    torch.manual_seed(0)
    model = network()
    monitor = FeatureMonitor(model, "0", every_n_steps=1, gain_only=True)
    train(model, 1, monitor)
    model[0] = nn.Linear(3, 4)
    with pytest.warns(et.EluderWarning, match="was replaced"):
        assert train(model, 1, monitor) == [{}]


def test_the_hooks_end_with_the_monitor():
    model = network()
    with FeatureMonitor(model, "1") as monitor:
        model(torch.randn(5, 3))
    assert (hooks_on(model), len(monitor.measure().features)) == (0, 5)
    monitor = FeatureMonitor(model, "1")
    assert hooks_on(model)
    del monitor
    gc.collect()
    assert not hooks_on(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_model():
    model, x = network(), torch.randn(3, 8, 3)
    fast = torch.compile(model, backend="eager")
    monitor = FeatureMonitor(fast, "1")
    for batch in x:
        fast(batch).sum().backward()
    assert_close(monitor.measure().features.float(), model[0](x.flatten(0, 1)).tanh().detach())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("strict", [False, True])
def test_a_compiled_model_is_heard_before_and_after_an_export(strict):
    torch.compiler.reset()
    model, x = network(), torch.randn(2, 8, 3)
    fast, plain = torch.compile(model, backend="eager"), torch.export.export(model, (x[0],))
    monitor = FeatureMonitor(model, "1", gain_only=True)
    fast(x[0])
    watched = torch.export.export(model, (x[0],), strict=strict)
    fast(x[1])
    operations = [
        [n.target for n in e.graph.nodes if n.op != "placeholder"] for e in (plain, watched)
    ]
    assert operations[0] == operations[1]
    assert_close(monitor.measure().features.float(), model[0](x.flatten(0, 1)).tanh().detach())


def test_a_resumed_run_gives_the_same_history():
    model, options = network(), {"every_n_steps": 2, "max_rows": 64}
    monitor = FeatureMonitor(model, "1", **options)
    train(model, 3, monitor)
    torch.save(monitor.state_dict(), saved := io.BytesIO())
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    resumed = FeatureMonitor(twin := copy.deepcopy(model), "1", **options)
    resumed.load_state_dict(state)
    assert train(model, 3, monitor, first=3) == train(twin, 3, resumed, first=3)
    assert resumed.history == monitor.history
    with pytest.raises(ValueError, match="curves mean different things"):
        FeatureMonitor(twin, "1", normalize="rows").load_state_dict(state)


def test_faults_are_errors_at_first_and_in_measure_but_warnings_in_later_steps():
    model = nn.ModuleList([nn.Identity(), nn.Identity()])
    with pytest.raises(ValueError, match="no such layer"):
        FeatureMonitor(model, "2")
    monitor = FeatureMonitor(model, "0", every_n_steps=1)
    with pytest.raises(ValueError, match="no step has called"):
        monitor.measure()
    model[0](torch.ones(2, 2))
    assert monitor.step()
    model[0](torch.full((2, 2), math.nan))
    with pytest.warns(et.EluderWarning, match="FeatureMonitor skipped '0' at step 2"):
        assert monitor.step() == {}
    with pytest.raises(ValueError, match="is nan"):
        monitor.measure()


def test_the_copies_of_data_parallel_are_refused():
    model = nn.Identity()
    monitor = FeatureMonitor(model, "")
    model._replicate_for_data_parallel()(torch.ones(2, 2))
    with pytest.raises(ValueError, match="DataParallel"):
        monitor.step()


IDS = torch.tensor([[1, 2, 3], [4, 0, 0]])


class Masked(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.embed, self.mix = nn.Embedding(5, 4, padding_idx), nn.Linear(4, 2)

    def forward(self, ids, attention_mask=None, real=None):
        return self.mix(self.embed(ids))


@pytest.mark.parametrize(
    ("padding_idx", "mask", "call"),
    [
        (0, None, lambda model: model(IDS)),
        (None, None, lambda model: model(IDS, IDS > 0)),
        (None, "real", lambda model: model(IDS, real=IDS > 0)),
        (None, lambda ids: ids > 0, lambda model: model(IDS)),
        (None, lambda named: named["ids"] > 0, lambda model: model(ids=IDS)),
    ],
)
def test_padding_is_found_in_the_models_arguments(padding_idx, mask, call):
    model = Masked(padding_idx)
    monitor = FeatureMonitor(model, "mix", mask=mask)
    tokens = call(model).detach()
    assert_close(monitor.measure().features.float(), torch.stack([tokens[0].mean(0), tokens[1, 0]]))


def test_padding_or_an_order_that_the_calls_do_not_show_is_refused():
    model = Masked(0)
    monitor = FeatureMonitor(model, "mix", reduce="token_mean")
    model.mix(model.embed(IDS))
    with pytest.raises(ValueError, match="parts of the model one by one"):
        monitor.step()
    model = nn.Sequential(nn.Embedding(5, 4), nn.GRU(4, 2))  # which takes the tokens first
    embedded, recurrent = FeatureMonitor(model, "0"), FeatureMonitor(model, "1")
    states = model(IDS.T)[0].detach()
    assert_close(recurrent.measure().features.float(), states.mean(0))
    with pytest.raises(ValueError, match="may have its tokens before its inputs"):
        embedded.step()


def test_dormant_units_are_judged_on_the_raw_features():
    sizes = torch.tensor([0.0, 0.024, 0.026, 1.0, 3.95])  # their mean is 1
    x = sizes * torch.tensor([[1.0], [-1.0], [1.0]])
    for normalize in ("none", "centered"):
        found = et.neural.measure_features(nn.Identity(), "", x, epsilon=1, normalize=normalize)
        assert found.dormant == 2 / 5
    assert et.neural.measure_features(nn.ReLU(), "", -x.abs(), epsilon=1).dormant == 1
    monitor = FeatureMonitor(nn.Linear(5, 1), [et.neural.Gradients(), ""], x)
    assert ["dormant" in record for record in monitor.history] == [False, True]
    monitor.history[1]["dormant"] = 0.5
    assert [len(axes.lines) for axes in monitor.draw().axes] == [2, 2, 2, 1]


@pytest.mark.parametrize("noise", [1.0, 1e-7, 1e-15])
@pytest.mark.parametrize("shape", [(40, 9), (9, 40)])
def test_the_effective_dimension_of_graded_features(shape, noise):
    values = torch.logspace(0, -8, 9, dtype=torch.float64)
    left, right = (torch.linalg.qr(torch.randn(side, 9).double()).Q for side in shape)
    x, right = left * values @ right.T, (values**2 / (values**2 + noise)).sum().item()
    found = et.neural.measure_features(nn.Identity(), "", x, epsilon=1, noise=noise, gain_only=True)
    assert found.effective_dimension == approx(right, rel=1e-7)


def test_the_chosen_epsilon_is_the_first_that_leaves_the_bracket_room():
    x = (torch.randn(200, 6) @ torch.randn(6, 300)).relu()
    (record,) = FeatureMonitor(nn.Identity(), "", x).history
    assert (record["saturated"], record["upper"] <= 150) == (False, True)
    before = et.eluder_dimension(et.RKHSBall(None, 1.0), x, epsilon=record["epsilon"] / 1.2)
    assert before.upper > 150


def test_wide_layers_keep_fewer_rows():
    for width, count in [(8, 2048), (1024, 4096), (2048, 1448), (4096, 1024)]:
        model = nn.Identity()
        monitor = FeatureMonitor(model, "")
        model(torch.zeros(1, width).expand(4100, -1))
        assert monitor.state_dict()["rows"][0][0].shape == (count, width)


@pytest.mark.parametrize("period", [None, 100])
def test_the_default_period_keeps_to_a_share_of_the_time(period, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)
    monitor = FeatureMonitor(model := nn.Identity(), "", gain_only=True, every_n_steps=period)
    model(torch.eye(2))

    def slowly(*call, original=measure.Meter.measure):
        clock.now += 10
        return original(*call)

    monkeypatch.setattr(measure.Meter, "measure", slowly)
    for _ in range(2000):
        clock.now += 0.125
        monitor.step()
    steps = [record["step"] for record in monitor.history]
    # The k-th needs 10·k ≤ 15 + step/80.
    assert steps == ([100, 400, 1200, 2000] if period is None else list(range(100, 2001, 100)))


def test_a_bracket_that_is_cut_short_says_so_and_still_holds(monkeypatch):
    monkeypatch.setattr(base, "_SECONDS", 0.0)
    monkeypatch.setattr(measure, "_LEAST_SECONDS", 0.0)
    x, options = torch.randn(300, 8), {"epsilon": 1.0, "every_n_steps": 1}
    with pytest.warns(et.EluderWarning, match="short at step 0"):
        monitor = FeatureMonitor(nn.Identity(), "", x, **options)
    monitor.step()  # which does not warn again
    short = monitor.latest["output"]
    full = FeatureMonitor(nn.Identity(), "", x, time_limit=math.inf, **options).latest["output"]
    assert (short.bracket.timed_out, full.bracket.timed_out) == (True, False)
    assert short.bracket.verify()
    assert short.upper >= full.lower
