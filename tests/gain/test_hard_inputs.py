"""Inputs on which a hand-written slogdet is wrong, slow or stuck."""

import subprocess
import sys

import pytest
import torch
from pytest import approx

import eluder_torch as et

from oracles import STATIONARY, Spec, exact_gain, f64, rand

methods = pytest.mark.parametrize("method", ["auto", "slogdet", "cholesky", "qr"])


@methods
def test_collapsed_features(method):
    x = torch.full((64, 8), 100.0, requires_grad=True)
    gain = et.information_gain(x, noise=1e-3, method=method)
    gain.backward()
    assert gain.item() == approx(22.356420, abs=2e-6)
    torch.testing.assert_close(x.grad, torch.full_like(x, 2 / (512 * 100)), rtol=1e-3, atol=0)


@methods
@pytest.mark.parametrize(
    ("x", "spec", "noise", "right"),
    [
        (torch.full((50,), 0.3), Spec("rbf", 1.0), 1e-8, 22.332704),
        (torch.tensor([0.0, 1, 2, 10000, 10001, 10002]), Spec("rbf", 1.0), 0.01, 25.633088),
        (torch.linspace(0, 1, 1000).double(), Spec("matern12", 0.1), 0.01, 1310.9435),
    ],
    ids=["duplicates", "far from the origin", "above 800 points"],
)
def test_known_answers(method, x, spec, noise, right):
    kernel = spec.kernel().float()
    first, second = (
        et.information_gain(x, kernel=kernel, noise=noise, method=method) for _ in "12"
    )
    assert first.item() == second.item() == approx(right, rel=2e-7)


@methods
def test_autocast(method):
    x, spec = torch.rand(40, 2), Spec("rbf")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        features = et.information_gain(
            torch.tensor([[1, 0], [1, 1 / 32]]), noise=1e-4, method=method
        )
        points = et.information_gain(x, kernel=spec.kernel(), noise=0.01, method=method)
    assert features.item() == approx(11.675614, abs=2e-6)
    assert points.item() == approx(exact_gain(spec, x, 0.01), rel=1e-6)


@pytest.mark.parametrize("noise", [1e-6, 1e-8])
@pytest.mark.parametrize("spread", [1.0, 1e-3])
def test_float32_points_at_small_noise(noise, spread):
    x, spec = 0.5 + spread * torch.rand(30, 2), Spec("rbf")
    found = et.information_gain(x, kernel=spec.kernel(), noise=noise)
    assert found.item() == approx(exact_gain(spec, x, noise), rel=2e-7)


@methods
@pytest.mark.parametrize("name", ["features", "rbf"])
@pytest.mark.parametrize("noise", [1e8, 1e17])
def test_tiny_gains_keep_their_digits(method, name, noise):
    x, spec = rand(9, 2), Spec(name)
    right = approx(exact_gain(spec, x, noise), rel=1e-12, abs=0)
    assert et.information_gain(x, kernel=spec.kernel(), noise=noise, method=method).item() == right
    assert et.gain_increments(x, kernel=spec.kernel(), noise=noise).sum().item() == right


@methods
@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.parametrize(
    "x",
    [1.7e9 + 10 * torch.arange(20).double(), f64([0, 7, 31, 1e10, 1e10 + 7, 1e10 + 31])],
    ids=["timestamps", "two far clusters"],
)
def test_large_offsets(method, name, x):
    spec = Spec(name, 7.0)
    found = et.information_gain(x, kernel=spec.kernel(), noise=0.01, method=method)
    assert found.item() == approx(exact_gain(spec, x[:, None], 0.01), rel=1e-12)


@methods
def test_dependent_features(method):
    x = torch.randint(-99, 99, (20, 4)).double() @ torch.randint(-3, 4, (4, 8)).double()
    right = approx(exact_gain(Spec("features"), x, 1e-8), rel=1e-11)
    assert et.information_gain(x, noise=1e-8, method=method).item() == right
    assert et.information_gain(x.T, noise=1e-8, method=method).item() == right
    assert et.gain_increments(x, noise=1e-8).sum().item() == right


def test_large_float32_features():
    x = 100 * torch.randn(500, 8)
    right = torch.linalg.svdvals(x.double()).square().div(0.01).log1p().sum()
    assert et.information_gain(x, noise=0.01).item() == approx(right.item(), rel=1e-6)


@pytest.mark.parametrize("wrap", [lambda k: k, lambda k: k * et.kernels.Matern(1e300, nu=0.5)])
def test_matern_half_at_zero_distance(wrap):
    spec, x = Spec("matern12", 0.1), rand(6, 5).repeat(3, 1).requires_grad_()
    gain = et.information_gain(x, kernel=wrap(spec.kernel()), noise=1e-8)
    gain.backward()
    assert gain.item() == approx(exact_gain(spec, x.detach(), 1e-8), abs=1e-5)
    assert x.grad.abs().max() < 0.1


@pytest.mark.slow
def test_no_method_hangs_on_a_batch():
    script = """
import torch, eluder_torch as et
torch.set_num_threads(2)
x = torch.rand(4, 150, 160, dtype=torch.float64, requires_grad=True)
for kernel in (None, et.kernels.RBF(5.0)):
    gains = []
    for method in ("auto", "slogdet", "cholesky", "qr"):
        gains.append(et.information_gain(x, kernel=kernel, noise=0.1, method=method).sum())
        (slope,) = torch.autograd.grad(gains[-1], x, create_graph=True)
        slope.square().sum().backward()
    assert max(gains) - min(gains) < 1e-8
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True, timeout=200)


@methods
def test_noise_below_rounding_is_refused(method):
    x = f64([0.3] * 20 + [5.0] * 10)
    with pytest.raises(ValueError, match="noise is too small"):
        et.information_gain(x, kernel=Spec("rbf").kernel(), noise=1e-20, method=method)


def test_the_warning_states_about_the_real_error():
    x, spec = rand(40, 2), Spec("rbf", 1.0)
    with pytest.warns(et.PrecisionWarning, match="good to about") as caught:
        gain = et.information_gain(x, kernel=spec.kernel(), noise=1e-12)
    stated = float(str(caught[0].message).split("about ")[1].split()[0])
    assert abs(gain.item() - exact_gain(spec, x, 1e-12)) < 3 * stated
    assert caught[0].filename == __file__


def test_features_below_rounding_are_refused():
    with pytest.raises(ValueError, match="noise is too small"):
        et.information_gain(torch.ones(4, 3).double(), noise=1e-40)
