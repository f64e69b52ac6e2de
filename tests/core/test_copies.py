"""Public objects can be saved and copied at any point of their use, and the copy goes on alike."""

import copy
import io

import gpytorch
import pytest
import torch
from torch import nn

import eluder_torch as et

from oracles import rand

K = gpytorch.kernels


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def decay(x, theta):
    return theta[0] * (-theta[1] * x[:, 0]).exp()


KERNELS = {
    "features": lambda: None,
    "rbf": lambda: et.kernels.RBF(0.3),
    "composite": lambda: et.kernels.Matern(1) * K.RQKernel() + K.PeriodicKernel(),
    "network": lambda: et.kernels.Transformed(nn.Linear(2, 3)),
    "deep": lambda: et.kernels.Transformed(nn.Linear(2, 3), et.kernels.RBF(1)),
    "jacobian": lambda: et.kernels.Jacobian(decay, [1, 2]),
    "surface": lambda: et.kernels.ResponseSurface("quadratic"),
    "sites": lambda: et.kernels.Geographic(50),
}
copiers = pytest.mark.parametrize("copier", [saved, copy.deepcopy])
kernels = pytest.mark.parametrize("make", KERNELS.values(), ids=KERNELS)


@copiers
@pytest.mark.parametrize(
    ("make", "columns"), [*((make, 2) for make in KERNELS.values()), (lambda: None, 1025)]
)
def test_a_posterior(make, columns, copier):
    kernel, pool = make(), rand(4096 // columns + 6, columns)
    posterior = et.Posterior(kernel, noise=0.1, candidates=pool)
    posterior.add_candidates([0, 1, 2])
    twin = copier(posterior)
    twin.add_candidates([3, 4])
    right = et.information_gain(pool[:5], kernel=kernel, noise=0.1).item()
    assert (len(posterior), twin.gain) == (3, pytest.approx(right))


@copiers
@kernels
def test_a_bracket_a_design_and_a_layer(make, copier):
    kernel, x = make(), rand(6, 2)
    found = et.eluder_dimension(et.RKHSBall(kernel), x, epsilon=0.5, effort="quick")
    assert copier(found).verify()
    design = et.greedy_design(x, 2, kernel=kernel, noise=0.1)
    assert copier(design).gain == design.gain
    layer = et.InformationGain(kernel, noise=0.1)
    gain = layer(x)
    assert copier(layer)(x) == gain


@copiers
@pytest.mark.parametrize(
    "make",
    [
        lambda: et.RKHSBall(et.kernels.RBF(0.3)),
        et.LinearClass,
        et.QuadraticClass,
        lambda: et.NetworkClass(nn.Linear(2, 1)),
    ],
)
def test_a_confidence_set(make, copier):
    x = rand(4, 2)
    near = et.theory.ConfidenceSet(make(), x, x.sum(1) / 4, beta=0.1)
    right = near.width(x[:1])
    torch.testing.assert_close(copier(near).width(x[:1]).upper, right.upper)
