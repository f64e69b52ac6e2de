"""Which path a gain takes. Other tests hold each path to independent answers."""

import math

import gpytorch
import pytest
import torch

import eluder_torch as et
from eluder_torch._gain import paths
from eluder_torch._gain.functional import gain_of
from eluder_torch._gain.request import check_request

from oracles import f64, rand

RBF = et.kernels.RBF(0.5)


@pytest.fixture
def taken(monkeypatch):
    """The paths that are followed, in order."""
    followed, follow = [], paths._follow
    monkeypatch.setattr(paths, "_follow", lambda p, *rest: followed.append(p) or follow(p, *rest))
    return followed


def spread(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


def collapsed(*shape):
    return spread(shape[-1]) + 1e-4 * spread(*shape)


@pytest.mark.parametrize("noise", [1, 1.0, torch.tensor(1), torch.ones(1), [1.0]])
def test_the_type_of_the_noise_chooses_nothing(noise, taken):
    et.information_gain(rand(5, 2), kernel=RBF, noise=noise)
    et.information_gain(spread(1024, 128), noise=noise)
    assert taken == ["fused kernel", "float32"]


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (rand(5, 2), {"kernel": gpytorch.kernels.MaternKernel()}, ["fused kernel"]),
        (rand(3, 200, 2), {"kernel": RBF, "given": rand(9, 2)}, ["fused kernel"]),
        (rand(3, 2, 2), {"kernel": RBF, "given": rand(9, 2)}, ["gram"]),
        (rand(5, 2), {"kernel": RBF, "noise": [1e-9]}, ["fused kernel", "gram"]),
        (rand(1100, 2), {"kernel": RBF}, ["checked", "fused kernel"]),
        (rand(5, 2), {"kernel": RBF, "method": "slogdet"}, ["gram"]),
        (rand(5, 2), {"kernel": RBF + RBF}, ["gram"]),
        (rand(5, 2), {}, ["fused features"]),
        (rand(5, 2), {"kernel": et.kernels.Linear()}, ["fused features"]),
        (rand(5, 2), {"noise": 1e9}, ["feature gram"]),
        (rand(5, 2), {"method": "qr"}, ["qr"]),
        (torch.ones(5, 2).double(), {"noise": 1e-12}, ["fused features", "qr"]),
        (spread(20, 8), {}, ["fused features"]),
        (spread(1024, 128).double(), {}, ["fused features"]),
        (spread(1024, 128).bfloat16(), {}, ["float32"]),
        (spread(2, 128, 600), {}, ["float32"]),
        (spread(1024, 128), {"method": "cholesky"}, ["feature gram"]),
        (spread(1024, 128), {"given": spread(3, 128)}, ["fused features"]),
    ],
)
def test_layers(x, options, expected, taken):
    et.information_gain(x.clone().requires_grad_(), **{"noise": 0.1, **options})
    assert taken == expected


@pytest.mark.parametrize(("draw", "last"), [(spread, "float32"), (collapsed, "mixed")])
def test_the_regulariser(draw, last, taken):
    et.neural.GainRegularizer()(draw(1024, 128).requires_grad_())
    assert taken[-1] == last


def test_transforms_and_the_compiler():
    small, large = (check_request(rand(n, 2), RBF, 0.1, None, None)[0] for n in (5, 500))
    assert paths.choose_paths(small) == ["fused kernel", "gram"]
    assert [paths.choose_paths(each, tracing=True) for each in (small, large)] == [
        ["gram"],
        ["operator"],
    ]
    with torch.autograd.forward_ad.dual_level():
        assert paths.choose_paths(small) == ["gram"]


def test_rows_of_infinite_noise_may_stand_anywhere():
    """As they do where a design gives a candidate no weight."""
    request, _ = check_request(x := rand(4, 3), None, 0.1, None, None)
    request.noise = f64([math.inf, 0.1, math.inf, 0.1])
    right = torch.logdet(torch.eye(2) + x[1::2] @ x[1::2].T / 0.1)
    torch.testing.assert_close(gain_of(request), right)
