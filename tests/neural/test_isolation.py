"""Looking at a network changes nothing in it, whatever it does and whoever else runs it."""

import copy
import functools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import eluder_torch as et

extract = et.neural.extract_features
X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def gain_through(network):
    return et.information_gain(X, kernel=et.kernels.Transformed(network), noise=0.1).detach()


def gain_of(rows):
    return torch.logdet(torch.eye(len(rows)) + rows @ rows.T / 0.1).detach()


class Rewiring(nn.Module):
    """Its first call changes every kind of state that a module has."""

    def __init__(self):
        super().__init__()
        self.body, self.total = nn.Linear(3, 3).double(), torch.zeros(())
        self.notes = {"calls": [], "seen": set(), "array": np.zeros(1)}
        self.options, self.generator = types.SimpleNamespace(ready=False), torch.Generator()

    def forward(self, x):
        if not self.options.ready:
            self.options.ready, self.last = True, nn.Tanh()
            self.body.register_forward_hook(lambda module, inputs, output: 2 * output)
            self.body.weight.data.mul_(3)
            self.body.bias.data = self.body.bias.data + 1
        self.notes["calls"].append(torch.rand((), generator=self.generator))
        self.notes["seen"].add(len(x))
        self.notes["array"] += 1
        self.total += 1
        return self.last(self.body(x))

    def state(self):
        tensors = *self.parameters(), self.total, self.generator.get_state()
        parts = [*self._modules], [*self.body._forward_hooks]
        return [t.tolist() for t in tensors], repr((self.notes, self.options)), parts


def test_a_network_that_rewires_itself_is_left_as_it_was():
    model = Rewiring()
    before, expected = model.state(), copy.deepcopy(model)(X).detach()
    for _ in range(2):
        assert_close(extract(model, "", X, batch_size=5), expected)
        assert_close(gain_through(model), gain_of(expected))
        assert model.state() == before


@pytest.mark.parametrize("layer", ["", et.neural.Gradients(None)])
def test_an_embedding_that_renormalises_keeps_its_weights(layer):
    model = nn.Embedding(5, 3, max_norm=0.1)
    before = model.weight.detach().clone()
    assert len(extract(model, layer, torch.arange(5))) == 5
    assert torch.equal(model.weight, before)


class Tapped(nn.Module):
    """Reads its own inner layer through a hook, as feature extractors do."""

    def __init__(self, style):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2)).double()
        self.kept = kept = {}
        hooks = {
            "self": lambda module, inputs, output: setattr(self, "kept", {module: output}),
            "container": lambda module, inputs, output: kept.update({module: output}),
            "default": lambda module, inputs, output, to=kept: to.update({module: output}),
            "method": self.keep,
            "partial": functools.partial(Tapped.keep, self),
        }
        self.body[1].register_forward_hook(hooks[style])
        self.run = lambda x: self.body(x)

    def keep(self, module, inputs, output):
        self.kept[module] = output

    def forward(self, x):
        self.run(x)
        return self.kept[self.body[1]]


@pytest.mark.parametrize("style", ["self", "container", "default", "method", "partial"])
def test_hooks_and_closures_work_on_the_copy(style):
    model = Tapped(style)
    last, expected = model(X[:2]), model.body[0](X).detach()
    assert_close(extract(model, "", X), expected)
    assert_close(extract(model, "body.0", X, forward=lambda _, batch: model(batch)), expected)
    assert_close(gain_through(model.eval()), gain_of(expected))
    assert [*map(id, model.kept.values())] == [id(last)]


def test_a_script_s_global_model_is_not_run():
    scope = {"model": nn.Sequential(nn.BatchNorm1d(3)).double()}
    forward = eval("lambda _, batch: model(batch)", scope)
    assert_close(extract(scope["model"], "0", X, forward=forward), X / (1 + 1e-5) ** 0.5)
    assert scope["model"][0].num_batches_tracked == 0


def test_a_way_back_to_the_original_is_refused_before_it_runs():
    class Pipeline:
        model = nn.Sequential(nn.BatchNorm1d(3)).double()

    with pytest.raises(ValueError, match=r"own Sequential was called.*forward=lambda model"):
        extract(Pipeline.model, "", X, forward=lambda _, batch: Pipeline.model(batch))
    assert Pipeline.model[0].num_batches_tracked == 0


def regularised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()).double()


def test_threads_take_features_as_if_in_turn():
    model, first_is_in, second_is_in = regularised(), threading.Event(), threading.Event()
    expected, drawn = copy.deepcopy(model).eval()(X).detach(), torch.get_rng_state()

    def first(model, batch):
        first_is_in.set()
        second_is_in.wait(0.3)
        return model(batch)

    def second(model, batch):
        second_is_in.set()
        earlier.result()
        return model(batch)

    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(extract, model, "", X, forward=first)
        first_is_in.wait()
        later = pool.submit(extract, model, "", X, forward=second)
    assert_close([earlier.result(), later.result()], [expected] * 2)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), drawn)


def test_another_thread_may_train_the_network_meanwhile():
    model, held = regularised(), []
    expected = copy.deepcopy(model).eval()(X).detach()
    held.append(types.MappingProxyType({"model": model}))

    def forward(stand_in, batch):
        rows = stand_in(batch)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(held[0]["model"], 9 * X).result()
        return rows

    assert_close(extract(model, "2", X, forward=forward), expected)
    assert model[1].num_batches_tracked == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, functools.partial(torch.compile, backend="eager")]
)
def test_a_scripted_or_compiled_part_runs_in_evaluation_mode_and_stays(wrap):
    part = regularised()
    model, expected = nn.Sequential(wrap(part), nn.Tanh()), copy.deepcopy(part).eval()(X).tanh()
    assert_close(extract(model, "1", X), expected.detach())
    assert_close(extract(model[0], "", X).tanh(), expected.detach())
    assert all(module.training for module in model.modules())
