"""Prediction variance, as a layer and as a criterion, against formulas and published optima."""

import collections
import math

import gpytorch
import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et

import small_designs
from oracles import f64

NOISE = 1e-8
LINE = f64(np.linspace(-1, 1, 41))[:, None]


def powers(count):
    return et.kernels.Transformed(lambda x: x ** torch.arange(count))


def runs(design, column=0):
    return dict(collections.Counter(round(x, 3) for x in design.points[:, column].tolist()))


@pytest.mark.parametrize("domain", [LINE, et.Box([-1], [1])], ids=["pool", "box"])
def test_the_i_optimal_quadratic(domain):
    targets = (f64(np.arange(2000))[:, None] + 0.5) / 1000 - 1
    layer = et.VarianceGain(powers(3), noise=NOISE, targets=targets)
    design = et.optimal_design(layer, domain, 8, replace=True, restarts=6)
    assert runs(design) == {-1: 2, 0: 4, 1: 2}
    assert (1 + 1 / 3 + 1 / 5) * math.exp(-design.gain) == approx(4 / 15 * NOISE, rel=1e-5)
    assert design.indices is None or design.upper_bound < design.gain + 0.03


def test_the_a_optimal_quadratic():
    layer = et.VarianceGain(noise=NOISE, targets=torch.eye(3))
    design = et.optimal_design(layer, LINE ** torch.arange(3), 8, replace=True, restarts=6)
    assert runs(design, 1) == {-1: 2, 0: 4, 1: 2}
    assert 3 * math.exp(-design.gain) == approx(NOISE, rel=1e-6)
    assert design.upper_bound < design.gain + 0.03


@pytest.mark.parametrize("domain", [LINE, et.Box([-1], [1])], ids=["pool", "box"])
def test_the_c_optimal_line(domain):
    layer = et.VarianceGain(powers(2), noise=NOISE, targets=[[2.0]])
    design = et.optimal_design(layer, domain, 4, replace=True, restarts=2)
    assert runs(design) == {-1: 1, 1: 3}
    assert 5 * math.exp(-design.gain) == approx(NOISE, rel=1e-6)


@pytest.mark.parametrize("seed", range(2, 42, 4))
def test_the_layer_the_increments_and_greedy_against_numpy(seed):
    case = small_designs.Case(seed)
    given = {"given": case.given, "given_noise": case.level}
    layer = et.VarianceGain(case.layer.kernel, noise=case.noise[:3], targets=case.targets)
    assert layer(case.pool[:3], **given).item() == approx(case.value([0, 1, 2]))

    design = et.optimal_design(case.layer, case.pool, 3, **given)
    picks = design.indices.tolist()
    assert design.increments.cumsum(0).tolist() == approx(
        [case.value(picks[:n]) for n in (1, 2, 3)]
    )
    assert case.value(picks[:1]) == approx(max(case.value([pick]) for pick in picks))


@pytest.mark.parametrize("kernel", [None, et.kernels.Matern(0.5)], ids=["features", "matern"])
def test_gradients(kernel):
    x, targets = (f64(np.random.default_rng(seed).random((4, 2))) for seed in (0, 1))

    def gain(x, noise):
        layer = et.VarianceGain(kernel, noise=1.0, targets=targets)
        layer.noise = noise
        return layer(x, given=targets[:1] / 2)

    assert torch.autograd.gradcheck(gain, (x.requires_grad_(), f64(0.1).requires_grad_()))
    if kernel is not None:
        gain(x, f64(0.1)).backward()
        assert all(parameter.grad.abs().sum() > 0 for parameter in kernel.parameters())


def test_batches_and_several_outputs():
    x, targets = torch.rand(3, 4, 2), torch.rand(5, 2)
    kernel = gpytorch.kernels.MultitaskKernel(et.kernels.RBF(0.5), 2).double()
    found = et.VarianceGain(kernel, noise=0.1, targets=targets)(x)
    assert (found.shape, found.dtype) == ((3,), torch.float32)
    joint = kernel(torch.cat([x[1], targets]).double()).to_dense().detach().numpy()
    explained = joint[8:, :8] @ np.linalg.solve(joint[:8, :8] + 0.1 * np.eye(8), joint[:8, 8:])
    assert found[1].item() == approx(-math.log(1 - explained.trace() / joint[8:, 8:].trace()), 1e-5)


@pytest.mark.slow
def test_the_bound_on_a_box_covers_a_fine_grid():
    layer = et.VarianceGain(et.kernels.RBF(0.5), noise=0.1, targets=torch.linspace(0, 1, 9))
    design = et.optimal_design(layer, et.Box([0], [1]), 6, restarts=0, certify=True)
    on_grid = et.optimal_design(layer, torch.linspace(0, 1, 101), 6, replace=True, restarts=2)
    assert on_grid.gain <= design.upper_bound < design.gain + 0.1


@pytest.mark.slow
def test_a_memory_limit_keeps_the_design_and_its_bound():
    pool = np.random.default_rng(0).random((4000, 2))
    layer = et.VarianceGain(et.kernels.RBF(0.5), noise=0.1, targets=pool[:40])
    free, held = (
        et.optimal_design(layer, pool, 4, restarts=0, memory_limit=m) for m in (None, 3e6)
    )
    assert held.gain == approx(free.gain, rel=0.01)
    assert free.gain <= held.upper_bound < math.inf


def test_what_cannot_be_resolved_is_said():
    with pytest.raises(ValueError, match="variance at the targets is 0"):
        et.optimal_design(et.VarianceGain(noise=1, targets=[[0.0]]), [[1.0], [2.0]], 1)
    with pytest.raises(ValueError, match="targets is empty"):
        et.VarianceGain(noise=1, targets=torch.empty(0, 1))([[1.0]])


def test_a_variance_that_is_lost_in_rounding_is_refused():
    def gain(noise):
        return et.VarianceGain(et.kernels.RBF(1.0), noise=noise, targets=[[0.0]])([[0.0]]).item()

    with pytest.warns(et.PrecisionWarning, match="good to about 2e-03 nats"):
        assert gain(1e-12) == approx(math.log1p(1e12), abs=2e-3)
    with pytest.raises(ValueError, match=r"too small for float64.*Raise noise"):
        gain(1e-18)


def test_few_sensors_cannot_remove_more_than_as_many_eigenvalues():
    targets = np.random.default_rng(0).random((40, 2))
    layer = et.VarianceGain(et.kernels.RBF(0.3), noise=1e-3, targets=targets)
    design = et.optimal_design(layer, et.Box([0, 0], [1, 1]), 3, restarts=0, certify=False)
    values = np.linalg.eigvalsh(np.exp(-((targets[:, None] - targets) ** 2).sum(-1) / 0.18))
    assert design.certificate == "target rank"
    assert design.upper_bound == approx(math.log(40 / values[:-3].sum()))
    assert design.efficiency > 0.8
