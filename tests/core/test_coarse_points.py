"""Points whose own type is too coarse for the kernel are refused, and no others."""

import math

import gpytorch
import pytest
import torch
from pytest import approx

import eluder_torch as et

from oracles import Spec, exact_gain

K = gpytorch.kernels
TIMES = 1.7e9 + 5 * torch.arange(20, dtype=torch.float64)[:, None]


def one_at_a_time(x, kernel):
    return list(map(et.Posterior(kernel, noise=0.1).add, x[:, None]))


ROUTES = {
    "gain": lambda x, k: et.information_gain(x, kernel=k, noise=0.1),
    "array": lambda x, k: et.information_gain(x.numpy(), kernel=k, noise=0.1),
    "vmap": lambda x, k: torch.vmap(et.InformationGain(k, noise=0.1))(x[None]),
    "increments": lambda x, k: et.gain_increments(x, kernel=k, noise=0.1),
    "given": lambda x, k: et.information_gain(TIMES[:1], kernel=k, noise=0.1, given=x),
    "targets": lambda x, k: et.target_gain(TIMES[:1], x, kernel=k, noise=0.1),
    "width": lambda x, k: et.width(x[:1], kernel=k, given=TIMES[1:], epsilon=0.5),
    "history": lambda x, k: et.is_independent(TIMES[:1], kernel=k, given=x, epsilon=0.5),
    "candidates": lambda x, k: et.Posterior(k, noise=0.1, candidates=x),
    "posterior": one_at_a_time,
    "bracket": lambda x, k: et.eluder_dimension(et.RKHSBall(k), x, epsilon=1, effort="quick"),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_timestamps_need_float64(route):
    route(TIMES, et.kernels.RBF(10))
    with pytest.raises(ValueError, match=r"float32's spacing is 128\b.*over 10\b.*in float64"):
        route(TIMES.float(), et.kernels.RBF(10))


def test_the_same_times_in_float64_or_without_their_offset():
    right = exact_gain(Spec("rbf", 10.0), TIMES, 0.1)
    assert right == approx(26.5, abs=0.05)
    for x in TIMES, (TIMES - 1.7e9).float():
        assert ROUTES["gain"](x, et.kernels.RBF(10)).item() == approx(right)


def test_whole_numbers_that_float32_holds_exactly():
    days = torch.arange(20.0)
    right = exact_gain(Spec("rbf", 2.0), days.double()[:, None], 0.1)
    assert ROUTES["gain"](days + 700_000, et.kernels.RBF(2)).item() == approx(right)
    with pytest.raises(ValueError, match=r"spacing is 0\.0625"):
        ROUTES["gain"](days / 3 + 700_000, et.kernels.RBF(2))


@pytest.mark.parametrize(
    "kernel",
    [
        K.ScaleKernel(K.RQKernel(active_dims=[1])),
        K.PeriodicKernel(active_dims=[1]),
        K.MultitaskKernel(K.MaternKernel(), 2),
        et.kernels.Matern([1, 10]) * et.kernels.RBF(1, active_dims=[0]) + et.kernels.Linear(),
    ],
)
def test_other_kernels(kernel):
    x = torch.cat([torch.zeros(20, 1), TIMES.float()], 1)
    with pytest.raises(ValueError, match="spacing is 128"):
        et.information_gain(x, kernel=kernel, noise=0.1)


@pytest.mark.parametrize(
    ("x", "kernel", "groups"),
    [
        (torch.linspace(0, 1, 20), et.kernels.RBF(1e-9), [1] * 20),
        (1.7e9 + 86400 * torch.arange(20.0), et.kernels.RBF(10), [1] * 20),
        (torch.full((20,), 1.7e9), et.kernels.RBF(86400), [20]),
        (torch.tensor([[1.7e9, 0.5]] * 20), et.kernels.RBF([1e7, 0.1]), [20]),
        (torch.tensor([[1.7e9, 0.5]] * 20), et.kernels.RBF(0.1, active_dims=[1]), [20]),
        (torch.tensor([0.3, 0.3, 300, 300, 300]).bfloat16(), et.kernels.RBF(0.1), [2, 3]),
    ],
    ids=["tiny lengthscale", "far apart", "long lengthscale", "by column", "unused", "bfloat16"],
)
def test_points_that_rounding_does_not_confuse(x, kernel, groups):
    right = sum(math.log1p(size / 0.1) for size in groups)
    assert et.information_gain(x, kernel=kernel, noise=0.1).item() == approx(right)
