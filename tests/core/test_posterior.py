"""One contract for both forms of the factor."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch._covariance.recognise import as_scalar_covariance
from eluder_torch._posterior.make_factor import make_factor

import oracles
from oracles import Spec, exact_gain, f64, point_sets, rand, specs

forms = pytest.mark.parametrize(
    ("spec", "dims"),
    [(Spec("matern52"), 3), (Spec("features"), 3), (Spec("features"), 1100)],
    ids=["kernel", "few features", "many features"],
)


@forms
def test_contract(spec, dims):
    pool, extra, query, y = rand(40, dims), rand(20, dims), rand(5, dims), rand(25, 2)
    posterior = et.Posterior(spec.kernel(), noise=0.1, candidates=pool)
    assert posterior.mean([], query).tolist() == [0] * 5
    noise = torch.cat([f64([0.1] * 4), rand(20) + 0.01, f64([0.1])])
    increments = [
        posterior.add_candidates([3]),
        posterior.add_candidates([7, 3, 9]),
        posterior.add(extra, noise[4:24]),
        posterior.add(pool[:1]),
    ]
    seen = torch.cat([pool[[3, 7, 3, 9]], extra, pool[:1]])
    assert torch.equal(posterior.points, seen)
    totals = [oracles.gain(spec.gram(seen[:n]), noise[:n]) for n in range(26)]
    assert torch.cat(increments).tolist() == approx(np.diff(totals))
    assert (posterior.gain, len(posterior)) == (approx(totals[-1]), 25)

    weights = np.linalg.solve(spec.gram(seen) + np.diag(noise), y.numpy())
    for x, asked in ((pool, None), (query, query)):
        covariance = oracles.conditioned(spec, x, seen, noise)
        assert posterior.covariance(asked).numpy() == approx(covariance, abs=1e-9)
        assert posterior.variance(asked).numpy() == approx(covariance.diagonal(), abs=1e-9)
        assert posterior.score(asked).numpy() == approx(np.log1p(covariance.diagonal() / 0.1))
        assert posterior.mean(y, asked).numpy() == approx(spec.gram(x, seen) @ weights)
        assert posterior.mean(y[:, 0], asked).numpy() == approx(spec.gram(x, seen) @ weights[:, 0])


@forms
def test_draws_have_the_posterior_moments(spec, dims):
    seen, query, y = rand(4, dims) / dims**0.5, rand(3, dims) / dims**0.5, rand(4)
    posterior, state = et.Posterior(spec.kernel(), noise=0.1), torch.get_rng_state()
    posterior.add(seen)
    draws = posterior.sample(y, query, count=40_000, generator=torch.Generator().manual_seed(1))
    mean = spec.gram(query, seen) @ np.linalg.solve(spec.gram(seen) + 0.1 * np.eye(4), y.numpy())
    assert draws.mean(0).numpy() == approx(mean, abs=0.015)
    assert draws.T.cov().numpy() == approx(oracles.conditioned(spec, query, seen, 0.1), abs=0.015)
    assert torch.equal(state, torch.get_rng_state())


def test_it_notices_when_the_kernel_changes():
    kernel, x, query = Spec("rbf").kernel(), rand(6, 2), rand(3, 2)
    posterior = et.Posterior(kernel, noise=0.1, candidates=query)
    posterior.add(x)
    kernel.base_kernel.lengthscale = f64(0.2)
    right = oracles.conditioned(Spec("rbf", 0.2), query, x, 0.1).diagonal()
    assert posterior.variance().numpy() == approx(right)
    assert posterior.gain == approx(exact_gain(Spec("rbf", 0.2), x, 0.1))


@forms
def test_bad_input_and_callers_edits_change_nothing(spec, dims):
    x = rand(3, dims)
    posterior = et.Posterior(spec.kernel(), noise=0.1, candidates=x)
    with torch.inference_mode():
        posterior.add(x[:2])
    right = oracles.conditioned(spec, x, x[:2], 0.1).diagonal()
    x.zero_()
    posterior.variance().zero_()
    for bad in (x * math.nan, rand(2, dims + 1)):
        with pytest.raises(ValueError, match="x "):
            posterior.add(bad)
    with pytest.raises(ValueError, match="2 points were added"):
        posterior.mean([1.0])
    assert posterior.variance().numpy() == approx(right)
    assert posterior.add_candidates([2]).item() == approx(math.log1p(right[2] / 0.1))


def test_nearly_parallel_updates_do_not_drift():
    x = (torch.randn(16) + 1e-3 * torch.randn(2000, 16)).float()
    posterior = et.Posterior(noise=1e-4)
    assert min(posterior.add(row[None]).item() for row in x) > 0
    right = torch.linalg.svdvals(x.double()).square().div(1e-4).log1p().sum()
    assert posterior.gain == approx(right.item(), abs=1e-9)


def test_noise_below_rounding_warns():
    posterior = et.Posterior(Spec("rbf").kernel(), noise=1e-30)
    with pytest.warns(et.PrecisionWarning, match="noise=1e-30"):
        posterior.add(torch.zeros(30, 1))
    assert 0 <= posterior.variance([[0.0]]).item() < 1e-12


@given(specs, point_sets(4, 12), st.sampled_from([1e-2, 1e-6, 1e-10, 1e-14, 1e-19]), st.booleans())
def test_the_rounding_allowance_covers_the_real_error(spec, x, noise, one_by_one):
    factor = make_factor(as_scalar_covariance(spec.kernel(), x), x)
    seen = torch.arange(len(x) - 1)
    with torch.no_grad():
        blocks = seen.split(1) if one_by_one else [seen]
        found = torch.cat([factor.add_from_pool(block, f64(noise)) for block in blocks]).tolist()
    found.append(math.log1p(factor.pool_variance[-1] / noise))
    right = np.diff([exact_gain(spec, x[:n], noise) for n in range(len(x) + 1)])
    allowance = factor.rounding(factor.pool_prior.max().item() / noise, noise)
    assert np.abs(found - right).max() <= allowance + 1e-13
    assert allowance < 1e-5 or noise < 1e-6


def test_features_below_rounding_warn_and_overflow_is_refused():
    with pytest.warns(et.PrecisionWarning):
        et.Posterior(noise=1e-30).add([[1, 2, 3]] * 3)
    with pytest.raises(ValueError, match="overflows"):
        et.Posterior(noise=1e-300).add([[1e10]])


@pytest.mark.parametrize("noise", [0.01, 1e-30])
def test_adding_one_candidate_matches_the_general_update(noise):
    pool, y = torch.rand(30, 2, dtype=torch.float64), torch.randn(5, 1, dtype=torch.float64)
    covariance = as_scalar_covariance(et.kernels.Matern(0.5), pool)
    quick, plain = (make_factor(covariance, pool, capacity=4) for _ in range(2))
    for index in (3, 7, 3, 29, 0):
        expected = plain.add_from_pool(torch.tensor([index]), pool.new_full((1,), noise))
        assert quick.add_candidate(index, noise) == pytest.approx(expected.item())
    for read in (lambda f: f.pool_variance, lambda f: f.mean(y, pool), lambda f: f.mean(y, None)):
        torch.testing.assert_close(read(quick), read(plain))
    assert quick.rounding(1, 1) == pytest.approx(plain.rounding(1, 1))
