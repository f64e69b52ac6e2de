"""Features from layers and from gradients, and the measurement on them."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import eluder_torch as et


def convnet():
    return nn.Sequential(
        nn.Conv2d(1, 3, 3),
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(3),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(12, 2),
    )


class Recurrent(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(7, 3), nn.LSTM(3, 4, batch_first=batch_first)

    def forward(self, tokens):
        if self.rnn.batch_first:
            return self.rnn(self.embed(tokens))[0][:, -1]
        return self.rnn(self.embed(tokens.T))[0][-1]


def test_every_kind_of_input_gives_the_same_rows():
    model, x = convnet(), torch.randn(11, 1, 4, 4)
    maps = model[0](x).detach().double()  # the next layer overwrites these
    data = TensorDataset(x, torch.arange(11))
    for inputs in (x, x.double().numpy(), (x, x), {"input": x}, data, DataLoader(data, 4)):
        size = None if isinstance(inputs, DataLoader) else 3
        found = et.neural.extract_features(model, "0", inputs, batch_size=size)
        assert_close(found, maps.flatten(1), rtol=0, atol=1e-6)
    assert_close(
        et.neural.extract_features(model, "0", x, reduce="spatial_mean"), maps.mean((2, 3))
    )
    assert_close(et.neural.extract_features(model, "", x), model.eval()(x).detach().double())


@pytest.mark.parametrize("batch_first", [True, False])
def test_sequences_whose_length_equals_the_batch_size(batch_first):
    model, tokens = Recurrent(batch_first), torch.randint(7, (5, 5))
    states = [model.rnn(model.embed(row))[0] for row in tokens]
    states = torch.stack(states).detach().double()
    expected = {"token_mean": states.mean(1), "first_token": states[:, 0]}
    expected |= {"last_token": states[:, -1], lambda out: out[1][0][0]: states[:, -1]}
    for reduce, rows in expected.items():
        found = et.neural.extract_features(model, "rnn", tokens.tolist(), reduce=reduce)
        assert_close(found, rows, rtol=0, atol=1e-6)


def test_a_layer_inside_a_padded_transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)
    batch = {"src": torch.randn(3, 5, 4), "src_key_padding_mask": torch.ones(3, 5).triu(3) > 0}
    found = et.neural.extract_features(model, "layers.0", batch, reduce="first_token")
    assert_close(found.float(), model.layers[0](**batch)[:, 0].detach())


def test_normalisation():
    x = torch.tensor([[3.0, 4.0], [0.0, 0.0], [0.0, 1.0]], dtype=torch.float64)
    centered = x - x.mean(0)
    for normalize, expected in {
        "rows": x / x.new_tensor([[5], [1], [1]]),
        "global": x / math.sqrt(26 / 3),
        "centered": centered / centered.square().sum(1).mean().sqrt(),
    }.items():
        for scale in (1, 1e200, 1e-200):
            found = et.neural.extract_features(nn.Identity(), "", x * scale, normalize=normalize)
            assert_close(found, expected)
    alike = torch.full((7, 2), 0.1, dtype=torch.float64)
    assert not et.neural.extract_features(nn.Identity(), "", alike, normalize="centered").any()


class Restless(nn.Module):
    """Changes itself and draws random numbers, even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.calls, self.weight = 0, nn.Parameter(torch.ones(()))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        noise = torch.rand(()) + random.random() + np.random.rand()  # noqa: NPY002
        return x.mul_(2) * self.weight + noise


@pytest.mark.parametrize("layer", ["1.5", et.neural.Gradients(8)])
def test_nothing_is_changed_and_the_result_repeats(layer):
    model, x = nn.Sequential(Restless(), convnet()), torch.randn(6, 1, 4, 4)
    model[1][3].eval()
    loss = model(x.clone()).sum()
    generator = torch.Generator().manual_seed(1)
    loader = DataLoader(x, 4, shuffle=True, generator=generator)

    def state():
        tensors = [x, torch.get_rng_state(), generator.get_state(), *model.state_dict().values()]
        plain = [(m.training, len(m._forward_hooks)) for m in model.modules()], model[0].calls
        drawn = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
        return [t.tolist() for t in tensors], [*map(id, model.parameters())], plain, drawn

    before = state()
    first = et.neural.extract_features(model, layer, loader)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(et.neural.extract_features(model, layer, loader), first)
    et.neural.extract_features(model, layer, x)
    with pytest.raises(RuntimeError):
        et.neural.extract_features(model, layer, torch.ones(6, 1, 9, 9))
    assert state() == before
    assert all(p.grad is None for p in model.parameters())
    loss.backward()  # its saved tensors are intact


def jacobian(model, x, scalar, parameters):
    rows = [torch.autograd.grad(scalar(model.eval()(row[None])[0]), parameters) for row in x]
    return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).double()


@pytest.mark.parametrize(
    ("output", "scalar"),
    [
        ("sum", lambda y: y.sum() / len(y) ** 0.5),
        ("max", torch.max),
        (1, lambda y: y[1]),
        (lambda y: y.logsumexp(1), lambda y: y.logsumexp(0)),
    ],
)
def test_gradients_match_autograd(output, scalar):
    shared = nn.Linear(3, 3)
    for model, x in (
        (convnet(), torch.randn(5, 1, 4, 4)),
        (Recurrent(), torch.randint(7, (5, 6))),
        (nn.Sequential(shared, nn.Tanh(), shared), torch.randn(5, 3)),
    ):
        found = et.neural.extract_features(
            model, et.neural.Gradients(None, output=output), x, batch_size=3
        )
        assert_close(found, jacobian(model, x, scalar, [*model.parameters()]), rtol=0, atol=1e-5)


def test_gradients_of_one_frozen_layer():
    model, x = convnet(), torch.randn(4, 1, 4, 4)
    expected = jacobian(model, x, lambda y: y[0], [*model[5].parameters()])
    found = et.neural.extract_features(
        model.requires_grad_(False), et.neural.Gradients(layer="5", output=0), x
    )
    assert_close(found, expected, rtol=0, atol=1e-6)


def test_the_sketch_is_unbiased_with_the_stated_deviation():
    model, x = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 1)), torch.randn(4, 5)
    exact = jacobian(model, x, torch.sum, [*model.parameters()])
    scale = torch.outer(*[exact.norm(dim=1)] * 2)
    sketches = [
        et.neural.extract_features(model, et.neural.Gradients(32), x, seed=seed)
        for seed in range(100)
    ]
    errors = torch.stack([(rows @ rows.T - exact @ exact.T) / scale for rows in sketches])
    assert errors.mean(0).abs().max() < 3 * math.sqrt(2 / 32 / 100)
    assert 0 < errors.std(0).max() < 1.1 * math.sqrt(2 / 32)
    chunked = et.neural.extract_features(model, et.neural.Gradients(32), x, batch_size=1)
    assert_close(chunked, sketches[0], rtol=0, atol=1e-5)


def test_the_measurement_and_what_it_says_of_itself():
    model, x = convnet(), torch.randn(30, 1, 4, 4)
    found = et.neural.measure_features(model, "", x, epsilon=0.3, radius=1.5)
    rows = model.eval()(x).detach().double()
    gram = rows @ rows.T / 0.01
    assert found.information_gain == approx(torch.logdet(torch.eye(30) + gram).item())
    assert found.effective_dimension == approx((gram @ (gram + torch.eye(30)).inverse()).trace())
    assert 2 < found.lower <= found.upper <= 30
    assert found.bracket.verify()
    assert torch.equal(found.bracket.points, rows[found.bracket.indices])
    assert "certified for linear functions of these 2 features on these 30 probe" in repr(found)

    sketched = et.neural.measure_features(
        model, et.neural.Gradients(4), x, epsilon=1, noise=2, gain_only=True
    )
    assert (sketched.estimate, sketched.lower, sketched.noise) == (True, None, 2)
    assert "estimates from a sketch" in repr(sketched)
    assert not et.neural.measure_features(
        model, et.neural.Gradients(), x, epsilon=1, gain_only=True
    ).estimate
    dead = et.neural.measure_features(nn.ReLU(), "", -torch.ones(4, 2), epsilon=1, normalize="rows")
    assert (dead.lower, dead.upper, dead.information_gain) == (0, 0, 0)


def test_wide_features_get_the_bracket_of_their_span():
    rows = torch.randn(8, 2, dtype=torch.float64)
    wide = rows @ torch.linalg.qr(torch.randn(300, 2, dtype=torch.float64)).Q.T
    expected = et.eluder_dimension(et.RKHSBall(), rows, epsilon=1.0)
    found = et.neural.measure_features(nn.Identity(), "", wide, epsilon=1.0)
    assert (found.lower, found.upper) == (expected.lower, expected.upper)
    assert found.bracket.verify()


def test_mistakes():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.ReLU()), torch.ones(4, 2)
    ragged = DataLoader([torch.ones(1, 2), torch.ones(3, 2)], 1)
    for arguments, options, message in [
        ((model, "00", x), {}, r"Did you mean '0'\? .* one of '0', '1'\."),
        ((model, et.neural.Gradients(layer="head"), x), {}, "one of '0', '1'"),
        ((model, model[0], x), {}, "named_modules"),
        ((len, "0", x), {}, "Pass an nn.Module"),
        ((model, "1", x), {"forward": lambda m, batch: m[0](batch)}, "did not run"),
        ((nn.ModuleList([model]), "0", x), {}, "no forward method"),
        ((model, "0", x[:0]), {}, "holds no inputs"),
        ((model, "0", iter([x])), {}, "a DataLoader"),
        ((model, "0", [x[0], x[1]]), {}, "Pass one tensor"),
        ((model, "0", x * math.nan), {}, r"features\[0, 0\] is nan"),
        ((model, "0", x), {"reduce": "mean"}, "'spatial_mean'"),
        ((model, "0", x), {"normalize": True}, "'rows'"),
        ((nn.Flatten(0), "", x), {}, r"shape \(8,\) for 4 inputs"),
        ((model, "0", ragged), {}, r"\[3, 9\] features"),
        ((model, et.neural.Gradients(output=3), x), {}, "has 3 outputs"),
        ((model, et.neural.Gradients(output=torch.exp), x), {}, "one number for each input"),
        ((nn.ReLU(), et.neural.Gradients(), x), {}, "no trainable parameters"),
        ((nn.LazyLinear(2), "", x), {}, "Run it on a batch first"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            et.neural.extract_features(*arguments, **options)


def test_an_option_that_would_do_nothing_is_refused():
    model, x, monitor = nn.Linear(2, 3), torch.ones(4, 2), et.training.EluderMonitor
    extract, measure = et.neural.extract_features, et.neural.measure_features
    select, gradients = et.neural.select_batch, et.neural.Gradients()
    for call, message in [
        (lambda: extract(model, "", DataLoader(x), batch_size=2), "batch_size is 2"),
        (lambda: select(model, "", DataLoader(x), 1, noise=1, batch_size=2), "batch_size is 2"),
        (lambda: monitor("body", batch_size=2), "batch_size is 2"),
        (lambda: extract(model, gradients, x, reduce="token_mean"), "gives rows already"),
        (lambda: monitor(gradients, x, reduce="token_mean"), "gives rows already"),
        (lambda: select(model, None, x, 1, noise=1, reduce="token_mean"), "are rows already"),
        (lambda: extract(model, "", x, mask="kept"), "does not use it"),
        (lambda: monitor("body", mask="kept", reduce=torch.tanh), "does not use it"),
        (lambda: measure(model, "", x, epsilon=1, gain_only=True, restarts=2), "no bracket"),
        (lambda: monitor("body", gain_only=True, effort="thorough"), "no bracket"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert len(monitor(["body", gradients], x, reduce="token_mean", mask="kept").names) == 2


def regularised_network():
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2)
    )


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(0.5)])
def test_a_float32_network_in_evaluation_mode_is_a_kernel_everywhere(inner):
    network, x = regularised_network().eval(), torch.randn(20, 3, dtype=torch.float64)
    kernel, rows = et.kernels.Transformed(network, inner), copy.deepcopy(network).double()(x)
    rows = rows.detach()
    for use in (
        lambda x, k: et.information_gain(x[:9], kernel=k, noise=0.1, given=x[9:]).detach(),
        lambda x, k: et.greedy_design(x, 5, kernel=k, noise=0.1).indices,
        lambda x, k: et.width(x[:4], kernel=k, given=x[4:], epsilon=0.1).detach(),
        lambda x, k: et.eluder_dimension(et.RKHSBall(k), x[:7], epsilon=0.1).upper,
        lambda x, k: et.Posterior(k, noise=0.1).add(x),
    ):
        assert_close(use(x, kernel), use(rows, inner))


def test_training_through_the_kernel():
    network, x = regularised_network().eval(), torch.randn(20, 3)
    layer = et.InformationGain(et.kernels.Transformed(network, et.kernels.RBF(1.0)), noise=0.1)
    rows = network(x)
    gram = torch.exp(-(rows[:, None] - rows).square().sum(-1) / 2)
    expected = torch.autograd.grad(torch.logdet(torch.eye(20) + gram / 0.1), network[0].weight)
    layer(x).backward()
    assert_close(network[0].weight.grad, expected[0], rtol=1e-3, atol=1e-3)
