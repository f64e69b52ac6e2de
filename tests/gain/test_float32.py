"""Gains of float32 features against slogdet in float64, whichever precision they choose."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import eluder_torch as et
from eluder_torch._gain import float32, paths

PROMISED = 2e-5


def one_hot(count, dims):
    return torch.eye(dims)[torch.randint(dims, (count,))]


# From normal rows x and a spread s. Equal terms round alike, which makes discrete kinds hard.
KINDS = {
    "spread": lambda x, s: x,
    "decaying": lambda x, s: x * torch.arange(1, x.shape[1] + 1) ** -(2 * s**0.25),
    "smooth": lambda x, s: x.cumsum(1),
    "collapsed": lambda x, s: x[0] + s * x,
    "low rank": lambda x, s: x[:, :3] @ torch.randn(x[:, :3].shape[1], x.shape[1]) + s * x,
    "rectified": lambda x, s: (x + 3 * s).relu(),
    "repeats": lambda x, s: x[torch.randint(1 + int(s**0.5 * (len(x) - 1)), (len(x),))],
    "one-hot": lambda x, s: one_hot(*x.shape) + s * s,
    "signs": lambda x, s: (x + s).sign(),
    "uneven rows": lambda x, s: x * 10 ** torch.randn(len(x), 1),
}


def by_hand(x, noise, unit):
    z = normalize(x, dim=-1, eps=1e-200) if unit else x
    gram = z @ z.mT if z.shape[-2] <= z.shape[-1] else z.mT @ z
    return torch.linalg.slogdet(torch.eye(gram.shape[-1]) + gram / noise)[1]


def ours(x, noise, unit):
    if unit:
        return -et.neural.GainRegularizer(noise=noise * 128 / len(x))(x)
    return et.information_gain(x, noise=noise)


def errors(x, noise, unit):
    """The relative errors of the value and of the gradient."""
    narrow, wide = x.clone().requires_grad_(), x.double().requires_grad_()
    found, right = ours(narrow, noise, unit), by_hand(wide, noise, unit)
    assert found.dtype == torch.float32
    (found.sum() + right.sum()).backward()
    # Equal unit rows have no gradient, and float64 leaves its rounding there.
    size = wide.grad.norm() + (1e-8 / x.abs().max() if unit else 0)
    slope = ((narrow.grad - wide.grad).norm() / size).item()
    return (found / right - 1).abs().max().item(), slope


@pytest.fixture
def accepted(monkeypatch):
    """The float32 path is tried at every size, and this lists the results that it returns."""
    results, gain = [], paths.float32_gain
    monkeypatch.setattr(float32, "_LEAST_WORK", 0)
    monkeypatch.setattr(paths, "float32_gain", lambda r: results.append(gain(r)) or results[-1])
    return results


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_thousand_inputs_from_spread_to_collapsed(kind, accepted):
    rng = np.random.default_rng(list(KINDS).index(kind))
    for _ in range(100):
        shape = rng.permutation([int(2 ** rng.uniform(3, 10.5)), int(2 ** rng.uniform(2, 7.5))])
        x = KINDS[kind](torch.randn(*shape), 10 ** rng.uniform(-4, 0))
        x, noise, unit = x / x.square().sum(1).mean().sqrt(), 10 ** rng.uniform(-3, 1), rng.random()
        unit = unit < 0.5 and bool(x.any(1).all())  # a row of zeros has no direction
        assert max(errors(x, noise, unit)) <= PROMISED
    assert len(accepted) >= (80 if kind == "spread" else 1)


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("size", [1e-30, 1e-21, 1e-5, 1e5, 1e19, 1e30])
def test_squares_beyond_the_range_of_float32(size, unit, accepted):
    x = size * torch.randn(40, 6)
    assert max(errors(x, 1.0 if unit else size**2, unit)) <= PROMISED


def test_one_bad_set_sends_its_batch_to_float64(accepted):
    sets = torch.randn(2, 3, 60, 20)
    assert max(errors(sets, 0.01, False)) <= PROMISED
    sets[1, 2] = sets[1, 2, 0] + 1e-3 * sets[1, 2]
    assert max(errors(sets, 0.01, False)) <= 1e-6
    assert len(accepted) == 1


@pytest.mark.parametrize("unit", [False, True])
def test_autocast_and_higher_derivatives(unit, accepted):
    x, direction = torch.randn(2, 300, 140)
    with torch.autocast("cpu"):
        found = torch.autograd.functional.hvp(lambda x: ours(x, 9.0, unit), x, direction)
    right = torch.autograd.functional.hvp(
        lambda x: by_hand(x, 9.0, unit), x.double(), direction.double()
    )
    torch.testing.assert_close(found, right, check_dtype=False, rtol=1e-5, atol=1e-8)
    assert len(accepted) == 1


@pytest.mark.parametrize("unit", [False, True])
def test_a_later_layer_may_overwrite_the_features(unit, accepted):
    x = torch.randn(50, 10, requires_grad=True)
    gain = ours(features := x * 1, 1.0, unit)
    features.relu_()
    slopes = [torch.autograd.grad(value, x)[0] for value in (gain, by_hand(x, 1.0, unit))]
    torch.testing.assert_close(*slopes)
    assert len(accepted) == 1


def test_no_random_generator_is_touched(accepted):
    x, before = torch.randn(50, 11), torch.get_rng_state()
    assert ours(x, 1.0, False) == ours(x, 1.0, False)
    assert torch.equal(before, torch.get_rng_state())
    assert len(accepted) == 2


@pytest.mark.parametrize("noise", [30.0, 300.0, 870.0])
def test_equal_pivots_near_one(noise):
    found = et.information_gain(torch.eye(256), noise=noise).item()
    assert found == pytest.approx(256 * np.log1p(1 / noise), rel=PROMISED / 4)


@pytest.mark.parametrize("by_columns", [False, True])
def test_long_rows_of_equal_terms(by_columns):
    x = 0.37 * torch.randn(32, 2**14).sign()
    assert max(errors(x.T.contiguous().T if by_columns else x, 0.25, True)) <= PROMISED / 4
