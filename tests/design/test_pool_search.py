import math
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch._design.search import pool_search
from eluder_torch._posterior import precision

import oracles
from oracles import Spec, exact_gain, f64, noises, point_sets, rand, specs


def search(enumerate_all, *args, **options):
    """Small pools are enumerated; switching that off tests the other searches on them."""
    with pytest.MonkeyPatch.context() as patch:
        if not enumerate_all:
            patch.setattr(pool_search, "enumeration_work", lambda *_: math.inf)
        return et.maximize_gain(*args, restarts=2, **options)


@pytest.mark.slow
@given(specs, point_sets(5), noises, st.booleans(), st.booleans())
def test_the_best_gain_is_between_gain_and_bound(spec, x, noise, repeats, enumerate_all):
    seen, pool = x[:1], x[1:]
    noise = noise * f64(range(1, len(x)))
    options = {"kernel": spec.kernel(), "noise": noise, "given": seen, "given_noise": 0.2}
    design = search(enumerate_all, pool, 3, replace=repeats, **options)
    gram, picks = oracles.conditioned(spec, pool, seen, 0.2), design.indices.tolist()
    best = [oracles.best_gain(gram, noise, size, repeats) for size in (1, 2, 3)]
    assert design.gain == approx(oracles.gain(gram[np.ix_(picks, picks)], noise[picks]), abs=1e-9)
    assert (design.upper_bounds >= f64(best) - 1e-10).all()
    assert repeats or len(set(picks)) == 3
    if enumerate_all:
        assert design.exact
        assert design.gain == approx(best[-1], abs=1e-9)


@pytest.mark.slow
@given(
    specs, point_sets(6), noises, st.sampled_from(["budget", "repeats", "spacing"]), st.booleans()
)
def test_limits(spec, x, noise, kind, enumerate_all):
    costs = f64(range(len(x))) % 4 * 0.7  # some are free
    limits = {"costs": costs, "budget": 2.1, "replace": kind == "repeats"}
    limits["min_spacing"] = 0.4 if kind == "spacing" else None

    def allowed(picks):
        apart = kind != "spacing" or len(picks) < 2 or torch.pdist(x[picks]).min() >= 0.4 - 1e-12
        return apart and costs[picks].sum() <= 2.1 + 1e-9

    design = search(enumerate_all, x, 4, kernel=spec.kernel(), noise=noise, **limits)
    best = max(
        oracles.best_gain(spec.gram(x), noise, t, kind == "repeats", allowed) for t in range(1, 5)
    )
    assert allowed(design.indices.tolist())
    assert design.gain - 1e-9 <= best <= design.upper_bound + 1e-10
    assert not enumerate_all or design.gain == approx(best, abs=1e-9)


@pytest.mark.slow
@given(specs, point_sets(7), noises, st.booleans())
def test_targets(spec, x, noise, enumerate_all):
    targets, pool = x[:2], x[2:]
    design = search(
        enumerate_all, pool, 2, kernel=spec.kernel(), noise=noise, targets=targets, target_noise=0.1
    )
    best = max(
        oracles.target_gain(spec, pool[p], noise, targets, 0.1)
        for p in oracles.designs(len(pool), 2)
    )
    assert design.gain - 1e-8 <= best <= design.upper_bound + 1e-9
    assert not enumerate_all or design.gain == approx(best, abs=1e-8)


@pytest.mark.slow
@settings(max_examples=20)
@given(specs, point_sets(4, 6), st.sampled_from([1e-11, 1e-15, 1e-30]), st.booleans())
def test_bounds_stay_sound_below_rounding(spec, x, noise, enumerate_all):
    # Such a gain would be refused, which would hide the bound.
    with warnings.catch_warnings(), mock.patch.object(precision, "TOLERATED", math.inf):
        warnings.simplefilter("ignore", et.PrecisionWarning)
        design = search(enumerate_all, x * 1e-2, 3, kernel=spec.kernel(), noise=noise)
    best = max(exact_gain(spec, (x * 1e-2)[p], noise) for p in oracles.designs(len(x), 3))
    assert design.upper_bound >= best - 1e-13


def test_noise_near_rounding_gives_the_right_gain_and_a_loose_bound():
    spec, x = Spec("rbf", 1.0), rand(200, 1)
    with pytest.warns(et.PrecisionWarning) as caught:
        design = et.greedy_design(x, 30, kernel=spec.kernel(), noise=1e-12)
    assert any("still holds" in str(warning.message) for warning in caught)
    assert design.gain == approx(exact_gain(spec, design.points, 1e-12), abs=30e-3)


@pytest.mark.parametrize("search", [et.greedy_design, et.maximize_gain])
def test_a_gain_that_rounding_decides_is_refused(search):
    with pytest.raises(ValueError, match=r"too small for float64.*Raise noise"):
        search(rand(40, 1), 30, kernel=et.kernels.RBF(1.0), noise=1e-18)


@pytest.mark.parametrize(
    ("order", "largest"), [(5, 48), (6, 160), (7, 576), (8, 4096), (12, 2985984)]
)
def test_largest_determinants(order, largest):
    signs = torch.cartesian_prod(*[f64([-1, 1])] * order)
    design = et.maximize_gain(signs, order, noise=1e-9)
    assert design.points.det().abs().item() == approx(largest)


def test_more_repeats_than_candidates():
    design = et.maximize_gain([[1, 0], [0, 1], [0.5, 0.5]], 40, noise=1, replace=True)
    assert design.indices.bincount().tolist() == [20, 20]
    assert design.exact


def test_exchanges_on_a_large_pool_end_at_a_local_optimum():
    spec, x = Spec("matern52", 0.4), rand(6000, 2)
    design = et.maximize_gain(x, 6, kernel=spec.kernel(), noise=0.01, restarts=0, certify=False)
    assert design.gain > et.greedy_design(x, 6, kernel=spec.kernel(), noise=0.01).gain
    for leaving in range(6):
        rest = np.delete(design.points.numpy(), leaving, 0)
        cross = spec.gram(rest, x)
        variance = 1 - (cross * np.linalg.solve(spec.gram(rest) + 0.01 * np.eye(5), cross)).sum(0)
        swapped = oracles.gain(spec.gram(rest), 0.01) + np.log1p(variance.max() / 0.01)
        assert swapped <= design.gain + 1e-7


@pytest.mark.parametrize("repeats", [False, True])
def test_the_relaxation_on_a_large_pool(repeats):
    """Regression on a line puts half of its weight at each end."""
    line = torch.linspace(-1, 1, 30_001).double()
    rows = torch.stack([torch.ones_like(line), line], 1)
    design = et.maximize_gain(rows, 40, noise=1.0, replace=repeats, restarts=0)
    ends = rows[[0, -1] * 20] if repeats else torch.cat([rows[:20], rows[-20:]])
    best = oracles.gain((ends.T @ ends).numpy(), 1.0)
    assert design.gain == approx(best)
    assert best <= design.upper_bound < 1.003 * best
    continuous = design.continuous
    assert torch.equal(continuous.points, rows[continuous.indices])
    assert continuous.weights.sum().item() == approx(40)
    assert continuous.weights[continuous.points[:, 1] > 0.9].sum().item() == approx(20, abs=0.5)


def test_no_time_still_gives_a_whole_design_and_a_true_bound():
    spec, x = Spec("rbf"), rand(12, 2)
    design = et.maximize_gain(x, 4, kernel=spec.kernel(), noise=0.1, time_limit=0)
    assert design.timed_out
    assert len(design.points) == 4
    assert design.upper_bound >= oracles.best_gain(spec.gram(x), 0.1, 4)


def test_a_start_is_never_made_worse():
    signs = torch.cartesian_prod(*[f64([-1, 1])] * 6)
    best = et.maximize_gain(signs, 6, noise=1e-6, certify=False)
    again = et.maximize_gain(signs, 6, noise=1e-6, start=best.indices, time_limit=0)
    assert again.points.det().abs().item() == approx(160)


@pytest.mark.parametrize("domain", [rand(60, 2), et.Box([0, 0], [1, 1])], ids=["pool", "box"])
def test_seeded_and_free_of_global_state(domain):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    kernel = et.kernels.RBF(0.3)
    options = {"kernel": kernel, "noise": 0.1, "restarts": 2, "seed": 5, "certify": False}
    first = et.maximize_gain(domain, 8, **options)
    with torch.inference_mode():
        second = et.maximize_gain(domain, 8, **options)
    assert torch.equal(first.points, second.points)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()  # noqa: NPY002
    assert all(parameter.grad is None for parameter in kernel.parameters())


def test_a_gain_lost_in_rounding_is_not_called_best():
    options = {"kernel": et.kernels.RBF(1.0), "targets": [[1.5]], "target_noise": 1e4}
    with pytest.warns(et.PrecisionWarning):
        design = et.maximize_gain([0, 0.5, 1], 5, noise=1e-12, replace=True, restarts=0, **options)
    assert not design.exact
    assert design.efficiency == 0


def test_a_tiny_gain_can_be_proved_best():
    design = et.maximize_gain([1, 3, 2], 2, noise=1e20)
    assert design.gain == approx(13e-20, abs=0)
    assert design.exact


@pytest.mark.parametrize(("spacing", "count"), [(1e-200, 2), (1e200, 1)])
def test_extreme_spacings(spacing, count):
    design = et.greedy_design([2, 2, 1], 3, noise=1, min_spacing=spacing, costs=1, budget=9)
    assert len(design.points) == count
