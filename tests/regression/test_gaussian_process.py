import io
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._regression.likelihood import kernel_deviance
from eluder_torch._regression.search import draw_around

from oracles import Spec, f64, rand

LINE = torch.linspace(0, 1, 41).double()
every_kind = pytest.mark.parametrize("kernel", ["auto", None, et.kernels.RBF(0.4)])


def wave(x):
    return 30 + (3 * x[:, 0]).sin() + x[:, 1]


def noisy(count, deviation=0.05):
    x = rand(count, 2)
    return x, wave(x) + deviation * torch.randn(count).double()


@pytest.mark.parametrize("mean", [None, 29.0])
def test_with_a_kernel_and_a_noise_it_is_the_textbook_posterior(mean):
    spec, (x, y), at = Spec("matern32", 0.4, 2.0), noisy(20), rand(6, 2)
    x[-3:] = x[0]  # repeats
    model = et.GaussianProcess(spec.kernel(), 0.01, prior_mean=mean).fit(x, y)
    gram = f64(spec.gram(torch.cat([x, at])))
    precision = torch.linalg.inv(gram[:20, :20] + 0.01 * torch.eye(20).double())
    weights, found = precision @ gram[:20, 20:], model.predict(at)
    level = mean or (precision @ y).sum() / precision.sum()  # generalised least squares
    variances = (gram[20:, 20:] - gram[20:, :20] @ weights).diagonal()
    torch.testing.assert_close(found[1], variances.sqrt())
    torch.testing.assert_close(found[0], level + weights.T @ (y - level), rtol=0, atol=1e-5)


def test_the_deviance_and_its_slopes_are_the_normal_densitys():
    root, y = torch.randn(3, 5, 5).double().requires_grad_(), rand(3, 5).requires_grad_()
    found = []
    for ours in (True, False):
        matrix = root @ root.mT + torch.eye(5)
        normal = torch.distributions.MultivariateNormal(0 * y.detach(), matrix)
        value = kernel_deviance(matrix, y) if ours else -2 * normal.log_prob(y)
        found.append((value, *torch.autograd.grad(value.sum(), (root, y))))
    torch.testing.assert_close(*found)
    assert kernel_deviance(torch.zeros(2, 2).double(), rand(2)) == math.inf


def test_the_chains_correct_laplaces_approximation():
    """The logarithm of a gamma variable of shape 2 has mean ψ(2) and variance ψ′(2)."""
    mode, limit = f64([math.log(2)]), f64([math.inf])
    drawn = draw_around(lambda v: (2 * v - v.exp()).sum(-1), mode, f64([9]), (-limit, limit), 4000)
    assert drawn.mean().item() == approx(0.4228, abs=0.05)
    assert drawn.var().item() == approx(0.6449, abs=0.1)


@pytest.mark.parametrize("kernel", ["auto", None])
def test_units_change_nothing(kernel):
    (x, y), at = noisy(15), rand(5, 2)
    sides = f64([1e-4, 1e5 if kernel else 1e-4])
    mean, deviation = et.GaussianProcess(kernel).fit(x, y).predict(at)
    own = et.GaussianProcess(kernel).fit(7 + sides * x, 1e6 - 1e3 * y).predict(7 + sides * at)
    torch.testing.assert_close(own, (1e6 - 1e3 * mean, 1e3 * deviation), rtol=0, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("count", [4, 7, 10])
def test_early_bands_cover_branin(count):
    """After 4 values the mean over all seeds is 0.90, and that of 12 seeds varies by 0.04."""
    from botorch.test_functions import Branin

    branin, inside = Branin(), []
    for seed in range(12):
        agent = et.agents.GPUCB(et.Box(*branin.bounds), minimize=True, seed=seed)
        for _ in range(count):
            agent.tell(x := agent.ask(), branin(x))
        at = branin.bounds[0] + 15 * rand(200, 2)
        mean, deviation = agent.predict(at)
        inside.append(((mean - branin(at)).abs() < 1.96 * deviation).double().mean())
    assert sum(inside) / 12 >= 0.9


def test_a_band_holds_the_value_beyond_a_cliff_and_the_rest_stay_narrow():
    x = torch.linspace(0, 1, 12).double()
    y = torch.cat([x[:-1], f64([-100])])
    model = et.GaussianProcess().fit(x, y)
    mean, deviation = model.predict(x)
    assert ((mean - y).abs() < 2 * deviation).all()
    assert deviation[:-1].max() < 0.01
    assert model.outliers.tolist() == [[1.0]]
    mean, deviation = model.add([1.0], [-100.0]).predict([1.0])
    assert (mean.item(), deviation.item()) == approx((-100, 0), abs=0.1)


@pytest.mark.parametrize("count", [40, 400])
def test_typing_errors_of_any_size_spoil_nothing_else(count):
    (x, y), wrong = noisy(count), [1, 6, 14, 22]
    clean = et.GaussianProcess().fit(x, y)
    y[wrong] = f64([3e8, -9999, 300, 25])
    model = et.GaussianProcess().fit(x, y)
    assert len(clean.outliers) == 0
    assert torch.equal(model.outliers, x[wrong])
    assert model.noise == approx(0.05**2, rel=0.6)
    assert (model.predict(x[23:])[0] - wave(x[23:])).abs().max() < 0.12


def test_rare_events_are_not_taken_for_slips():
    x = LINE[::10].repeat(300)
    y = (rand(1500) < 0.01 + 0.05 * x).double()
    rates = y.reshape(300, 5).mean(0)
    assert et.GaussianProcess().fit(x, y).predict(LINE[::10])[0] == approx(rates, abs=0.015)


@every_kind
@pytest.mark.parametrize("wild", [False, True])
def test_draws_have_the_predicted_moments(kernel, wild):
    x, y = noisy(14)
    y[3] += 20 * wild
    model, at = et.GaussianProcess(kernel).fit(x, y), torch.cat([rand(4, 2), x[3:4], x[3:4]])
    draws, (mean, deviation) = model.sample(at, 20_000), model.predict(at)
    assert ((draws.mean(0) - mean).abs() < 0.04 * deviation).all()
    torch.testing.assert_close(draws.std(0), deviation, rtol=0.1, atol=0)
    torch.testing.assert_close(draws[:, -1], draws[:, -2])  # they are joint


@pytest.mark.slow
@every_kind
def test_adding_one_at_a_time_agrees_with_one_fit(kernel):
    (x, y), at, model = noisy(24), rand(5, 2), et.GaussianProcess(kernel)
    for point, value in zip(x, y, strict=True):
        model.add(point[None], [value])
    mean, deviation = et.GaussianProcess(kernel).fit(x, y).predict(at)
    assert len(model) == 24
    assert ((model.predict(at)[0] - mean).abs() < 0.5 * deviation).all()
    assert len(model.fit(x[:3], y[:3])) == 3


@pytest.mark.parametrize("kernel", ["auto", None])
def test_its_kernel_and_noise_go_into_a_design(kernel):
    (x, y), pool = noisy(120), 100 + 2 * rand(30, 2)
    model = et.GaussianProcess(kernel).fit(x := x + 100, y)
    design = et.greedy_design(pool, 1, kernel=model.kernel, noise=model.noise, given=x)
    largest = model.predict(pool)[1].max().item()
    assert design.gain == approx(math.log1p(largest**2 / model.noise))


def test_categories_have_no_order():
    x, codes = rand(16, 1), torch.arange(16)[:, None] % 4
    y, found = x[:, 0] + f64([0, 0.5, -0.2, 0.4])[codes[:, 0]], []
    for labels in ([0.0, 1, 2, 3], [7.0, 0, 90, 1]):
        rows = torch.cat([x, f64(labels)[codes]], 1)
        found.append(et.GaussianProcess(categorical=[1]).fit(rows[:12], y[:12]).predict(rows))
    torch.testing.assert_close(*found)


def linear(count, width=6):
    x = 50 + torch.randn(count, width).double()
    return x, 1e3 + x @ torch.arange(width).double() + 0.3 * torch.randn(count).double()


def test_the_last_layer_learns_from_batches_what_least_squares_does():
    x, y = linear(3000)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 128)
    model, at = et.GaussianProcess(None).fit(loader), linear(5)[0]
    rows, query = (np.c_[np.ones(len(part)), part] for part in (x, at))
    weights, (squares,), *_ = np.linalg.lstsq(rows, y.numpy(), rcond=None)
    errors = np.sqrt(squares / 2993 * np.diag(query @ np.linalg.solve(rows.T @ rows, query.T)))
    mean, deviation = model.predict(at)
    assert mean.numpy() == approx(query @ weights, abs=1e-3)
    assert deviation.numpy() == approx(errors, rel=0.01)
    assert model.noise == approx(squares / 2993, rel=0.01)


def test_the_last_layer_keeps_no_rows():
    model, sizes = et.GaussianProcess(None), []
    for count in (200, 20_000, 50):
        model.add(*linear(count))
        torch.save(model.state_dict(), stored := io.BytesIO())
        sizes += [len(stored.getvalue()), len(pickle.dumps(model))]
    assert max(sizes) < 10_000


def test_the_last_layer_takes_columns_in_any_units_and_more_columns_than_rows():
    (x, y), units = linear(60), f64([1, 1e-6, 1e6, 1, 1e3, 1e-3])
    found = et.GaussianProcess(None).fit(x[:40] * units, y[:40]).predict(x[40:] * units)[0]
    assert (found - y[40:]).square().mean().sqrt() < 0.5
    x = torch.randn(420, 50).double()
    y = x @ torch.randn(50).double()
    mean, deviation = et.GaussianProcess(None).fit(x[:20], y[:20]).predict(x[20:])
    assert 0.8 < ((mean - y[20:]).abs() < 2 * deviation).double().mean() < 1


@every_kind
@pytest.mark.parametrize("values", [[5.0], [0.0, 0.0], [-3e9] * 4, [1.0, 2.0]])
def test_one_value_or_equal_ones(kernel, values):
    x = rand(len(values), 2)
    mean, deviation = et.GaussianProcess(kernel).fit(x, values).predict(torch.cat([x, rand(1, 2)]))
    assert ((mean[:-1] - f64(values)).abs() <= 2 * deviation[:-1] + 1e-9).all()
    assert 0 < deviation[-1] < math.inf


@every_kind
def test_a_state_resumes(kernel):
    (x, y), at = noisy(24), rand(4, 2)
    y[2] = -50
    model, resumed = et.GaussianProcess(kernel).fit(x[:20], y[:20]), et.GaussianProcess(kernel)
    model.add(x[20:21], y[20:21]).sample(at)
    torch.save(model.state_dict(), stored := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    for other in (resumed, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other.predict(at), model.predict(at))
    torch.testing.assert_close(*(m.add(x[21:], y[21:]).sample(at, 3) for m in (model, resumed)))
    with pytest.raises(ValueError, match="same arguments"):
        et.GaussianProcess(kernel, 0.1).load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="does not fit"):
        resumed.load_state_dict({**model.state_dict(), "model": {}})
    assert len(resumed) == 24


@pytest.mark.parametrize(("name", "kernel"), [("model auto", "auto"), ("model linear", None)])
def test_stored_models_load(name, kernel):
    path = Path(__file__).parents[1] / "fixtures" / "regression-v2.pt"
    stored, model = torch.load(path, weights_only=True)[name], et.GaussianProcess(kernel)
    model.load_state_dict(stored["state"])
    same = torch.ones(41, dtype=torch.bool)
    same[19:21] = same[22:24] = kernel != "auto"  # beside the outlier, a patch had another shape
    found, expected = torch.stack(model.predict(LINE)), torch.stack(stored["predicted"])
    torch.testing.assert_close(found[:, same], expected[:, same])


def test_any_array_will_do_and_global_state_is_left_alone():
    x, y = noisy(10)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model = et.GaussianProcess().fit(x.tolist(), y.float().numpy())
    mean, deviation = model.predict(x.float().requires_grad_())
    assert (mean.dtype, deviation.requires_grad) == (torch.float32, False)
    assert model.add(x[:1], y[:1]).predict(x.float())[0].dtype == torch.float64
    assert model.sample(x[:0], 2).shape == (2, 0)
    assert torch.equal(state, torch.get_rng_state())


@every_kind
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.add(rand(2, 2), [1, math.nan]), ValueError, r"y\[1\] is nan"),
        (lambda m: m.add(rand(2, 3), [1, 2]), ValueError, "2 columns"),
        (lambda m: m.fit(rand(2, 2), rand(2, 2)), ValueError, "one value for each"),
        (lambda m: m.fit(rand(2, 2)), TypeError, "y is missing"),
        (lambda m: m.fit([noisy(3), (rand(2, 3), [1, 2])]), ValueError, "2 columns"),
        (lambda m: m.fit([]), ValueError, "no points"),
        (lambda m: m.predict([[0, math.inf]]), ValueError, "finite"),
        (lambda m: m.sample(rand(2, 2), -1), ValueError, "count"),
    ],
)
def test_bad_input_changes_nothing(kernel, call, error, message):
    model, at = et.GaussianProcess(kernel).fit(rand(1, 2), [3.0]), rand(3, 2)
    before = model.predict(at)
    with pytest.raises(error, match=message):
        call(model)
    torch.testing.assert_close(model.predict(at), before)


def test_bad_settings_and_a_request_past_the_memory():
    with pytest.raises(ValueError, match="no measurements yet"):
        et.GaussianProcess().predict([1.0])
    with pytest.raises(ValueError, match="a kernel is given"):
        et.GaussianProcess(None, categorical=[0])
    with pytest.raises(ValueError, match="names column 2"):
        et.GaussianProcess(categorical=[2]).fit(*noisy(4))
    model = et.GaussianProcess().fit(*noisy(4))
    with pytest.raises(et.MemoryLimitError, match="kernel=None"):
        model.add(*noisy(400_000))
    assert len(model) == 4


@pytest.mark.parametrize("kernel", ["auto", et.kernels.RBF(10)])
def test_timestamps_need_float64(kernel):
    times, y = 1.7e9 + 15 * torch.arange(20.0).double(), torch.arange(20.0).sqrt()
    assert et.GaussianProcess(kernel).fit(times, y).predict(times)[0] == approx(y, abs=0.5)
    for call in (
        lambda x: et.GaussianProcess(kernel).fit(x, y),
        lambda x: et.agents.GPUCB(x, kernel=kernel),
        lambda x: et.kernels.fit(x, y),
    ):
        with pytest.raises(ValueError, match="float32's spacing is 128"):
            call(times.float())


@pytest.mark.slow
def test_many_exact_values_need_no_more_digits_than_there_are():
    x = rand(1500, 1)
    mean, deviation = et.GaussianProcess().fit(x, x[:, 0] ** 2).predict([0.5])
    assert abs(mean - 0.25) < 3 * deviation < 1e-3


@pytest.mark.parametrize("kernel", ["auto", None])
def test_a_known_noise_may_be_tiny_beside_the_values(kernel):
    x = torch.randn(212, 20 if kernel is None else 1).double()
    y = 1e4 * x @ torch.randn(x.shape[1]).double()
    mean, deviation = et.GaussianProcess(kernel, 1e-6).fit(x[:12], y[:12]).predict(x[12:])
    assert ((mean - y[12:]).abs() < 2 * deviation).double().mean() > 0.8


@pytest.mark.parametrize("count", [40, 400])
def test_the_few_values_that_are_not_zero_are_no_outliers(count):
    x, y = rand(count, 2), (rand(count) < 0.1) * 80 * rand(count)
    assert len(et.GaussianProcess().fit(x, y).outliers) == 0


def test_a_last_layer_is_fitted_again_after_a_shock():
    model = et.GaussianProcess(None).fit(rand(200, 3), torch.zeros(200))
    y = 1000 * torch.randn(20).double()
    assert model.add(rand(20, 3), y).noise == approx(y.square().sum().item() / 220, rel=0.2)


def test_training_a_given_kernel_brings_a_new_fit_of_the_noise():
    kernel, y = et.kernels.RBF(0.2), (6 * LINE).sin()
    model = et.GaussianProcess(kernel).fit(LINE, y)
    kernel.base_kernel.lengthscale = f64(2.0)
    fresh = et.GaussianProcess(et.kernels.RBF(2.0)).fit(LINE, y)
    torch.testing.assert_close(model.predict(LINE), fresh.predict(LINE))


def test_a_long_table_that_alternates_between_categories_is_fitted_to_both():
    agent, x = et.agents.GPUCB(et.Box([0, 0], [1, 1]), categorical=[1]), rand(599, 2)
    x[:, 1] = torch.arange(599) % 2
    agent.tell(x, x[:, 0] + x[:, 1] * (9 * x[:, 0]).sin() + 0.01 * torch.randn(599))
    at = torch.stack([LINE, torch.ones_like(LINE)], 1)
    assert agent.predict(at)[0] == approx(LINE + (9 * LINE).sin(), abs=0.03)
