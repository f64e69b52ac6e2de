import copy
import dataclasses
import itertools
import math
import pickle
import warnings

import gpytorch
import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch._dimension.searches import ball as rkhs
from eluder_torch._util import clock

import oracles
from oracles import Spec, f64, point_sets, rand, specs

epsilons = st.sampled_from([0.15, 0.6, 1.1, 1.7])


def measure(spec, x, epsilon, radius=1.0, **options):
    return et.eluder_dimension(et.RKHSBall(spec.kernel(), radius), x, epsilon=epsilon, **options)


@pytest.mark.slow
@given(specs, point_sets(2, 7), epsilons, st.booleans())
def test_the_truth_is_in_the_bracket(spec, x, epsilon, exhaustive):
    with pytest.MonkeyPatch.context() as patch:
        if not exhaustive:
            patch.setattr(rkhs, "MOST_POINTS", 0)
        found = measure(spec, x, epsilon, restarts=1)
    # The oracle cannot settle ties, so it gives a bracket of its own.
    least, most = (oracles.eluder_dimension(spec.gram(x), epsilon, 1.0, m) for m in (1e-4, -1e-9))
    assert found.theorem_lower <= found.lower <= most
    assert least <= found.upper <= found.theorem_upper
    assert found.verify()
    assert torch.equal(found.points, x[found.indices])
    if exhaustive and least == most:
        assert found.exact


@settings(max_examples=15)
@given(specs, point_sets(2, 3), st.sampled_from([1.0, 1.5]), st.sampled_from([0.75, 1.0]))
def test_theorems_3_1_and_3_2(spec, x, epsilon, c):
    found, gram, noise = measure(spec, x, epsilon), spec.gram(x), epsilon**2 / 4
    critical = oracles.critical_gain(gram, noise, math.log(1.5))
    assert found.lower < critical <= found.theorem_upper + 1
    if gram.max() > noise:
        factor = (c - math.log(2)) / (math.log1p(gram.max() / noise) - math.log(2))
        assert found.upper >= (oracles.critical_gain(gram, noise, c) - 1) * factor


def test_theorem_3_2_is_not_strict():
    found = measure(Spec("features"), [[0.01]], 1.0)
    assert (found.theorem_lower, found.lower, found.upper) == (0, 0, 0)
    assert measure(Spec("features"), torch.eye(5), 0.1).theorem_lower == 5


@pytest.fixture(scope="module")
def line():
    return measure(Spec("rbf", 0.2), torch.linspace(0, 1, 200).double(), 0.1)


@pytest.mark.slow
def test_rbf_on_a_line(line):
    assert 94 <= line.lower <= line.upper <= 113
    assert line.verify()
    assert not line.capped_by_pool


def test_the_witnesses_meet_the_definition_at_high_precision(line):
    with mpmath.workdps(50):
        gram = Spec("rbf", 0.2).exact_gram(line.points)
        for step in (0, 1, line.lower // 2, line.lower - 1):
            coefficients = mpmath.matrix(line.witness.coefficients[step].tolist())
            values = gram * coefficients
            assert mpmath.fdot(coefficients, values) <= 4
            assert sum(values[i] ** 2 for i in range(step)) <= mpmath.mpf(0.1) ** 2
            assert values[step] > 0.1


@pytest.mark.slow
def test_digits():
    x = et.datasets.digits().points
    found = measure(Spec("features"), x / x.norm(dim=1, keepdim=True), 0.5)
    assert 250 <= found.lower <= found.upper <= 375
    weights = found.witness.coefficients.numpy()
    values = weights @ found.points.numpy().T
    assert np.linalg.norm(weights, axis=1).max() <= 2
    assert np.linalg.norm(np.tril(values, -1), axis=1).max() <= 0.5 < values.diagonal().min()


def test_verify_rejects_tampering(line):
    def scaled(factor):
        return dataclasses.replace(line.witness, coefficients=line.witness.coefficients * factor)

    for change in (
        {"points": line.points.flip(0)},
        {"points": line.points[:-1]},
        {"lower": line.lower + 1},
        {"epsilon": 0.11},
        {"epsilon": 0.09, "epsilon_used": 0.09},
        {"epsilon_used": 0.11},
        {"function_class": et.RKHSBall(None, 0.5)},
        {"witness": scaled(1.05)},
        {"witness": scaled(0.9)},
        {"witness": scaled(math.nan)},
    ):
        assert not dataclasses.replace(line, **change).verify()


@pytest.mark.parametrize(
    "make", [Spec("rbf").kernel, lambda: gpytorch.kernels.RQKernel() + gpytorch.kernels.RBFKernel()]
)
def test_a_result_outlives_changes_to_its_kernel(make):
    kernel = make()
    found = et.eluder_dimension(et.RKHSBall(kernel), torch.rand(20, 1), epsilon=0.3, restarts=0)
    for parameter in kernel.parameters():
        parameter.data += 3
    assert found.lower > 5
    assert found.verify()
    assert pickle.loads(pickle.dumps(found)).verify()
    assert copy.deepcopy(found).verify()


def test_repeats_and_negatives_do_not_count():
    x = torch.randn(9, 30, dtype=torch.float64)
    found = measure(Spec("features"), torch.cat([x, -x, x, 0 * x]), 0.1)
    assert (found.lower, found.upper, found.capped_by_pool) == (9, 9, True)
    assert "capped by the pool's size" in repr(found)


def test_a_tie_is_left_undecided():
    """The last row's width after the others is exactly ε, in whichever order they come."""
    found = measure(Spec("features"), [[1, 1], [0.5, 0.5], [0, 0]], 1.0, radius=math.sqrt(0.5))
    assert (found.lower, found.upper, found.exact) == (1, 2, False)


@pytest.mark.slow
def test_twelve_points_are_searched_exhaustively():
    spec, x = Spec("rbf", 1.0), rand(12, 1)
    found = measure(spec, x, 0.9)
    assert found.certificate == "exhaustive search"
    assert found.lower == found.upper == oracles.eluder_dimension(spec.gram(x), 0.9, 1.0)


def test_only_the_ratio_of_epsilon_and_radius_matters():
    spec, x = Spec("matern52", 0.7), rand(9, 1)
    small, large = measure(spec, x, 0.8), measure(spec, x, 800.0, radius=1000.0)
    assert small.lower == large.lower == oracles.eluder_dimension(spec.gram(x), 0.8, 1.0)
    assert large.verify()


@pytest.mark.parametrize("ticks", [0, 3, 30, 100, 300, 1000])
def test_a_time_limit_loosens_the_bracket_and_never_breaks_it(line, monkeypatch, ticks):
    counter = itertools.count()
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: next(counter)}))
    found = measure(Spec("rbf", 0.2), torch.linspace(0, 1, 200).double(), 0.1, time_limit=ticks)
    assert found.timed_out
    assert found.verify()
    assert found.lower <= line.upper
    assert found.upper >= line.lower


@pytest.mark.parametrize("name", ["features", "rbf"])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-9, 1e-20])
def test_a_tiny_epsilon_stays_sound(name, epsilon):
    """On a line, each point of an increasing geometric sequence with ratio 2 is independent."""
    x = 2.0 ** -torch.arange(16).double()[:, None]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", et.PrecisionWarning)
        found = measure(Spec(name, 1.0), x, epsilon, restarts=0)
    assert found.verify()
    assert found.lower >= (4 if epsilon > 1e-10 else 1)
    assert name == "rbf" or found.upper == 16


@pytest.mark.slow
def test_a_box_holds_every_pool_in_it():
    spec = Spec("rbf", 0.5)
    box = measure(spec, et.Box([0], [1]), 0.4, restarts=0)
    pool = measure(spec, torch.linspace(0, 1, 300).double(), 0.4, restarts=0)
    assert pool.lower <= box.upper <= 1.3 * box.lower
    assert box.verify()
    assert box.indices is None
    assert box.points.min() >= 0 and box.points.max() <= 1  # noqa: PT018


@pytest.mark.slow
def test_a_box_with_an_unknown_kernel_has_no_upper_bound():
    ball = et.RKHSBall(gpytorch.kernels.RQKernel())
    found = et.eluder_dimension(ball, et.Box([0], [1]), epsilon=1.5, restarts=0)
    assert (found.upper, found.certificate, found.verify()) == (math.inf, "none", True)


@pytest.mark.slow
def test_nothing_is_independent():
    for domain in (rand(0, 2), rand(5, 2), et.Box([0], [1])):
        found = measure(Spec("rbf"), domain, 2.5)
        assert (found.lower, found.upper, found.verify()) == (0, 0, True)


def test_witnesses_can_be_evaluated_anywhere(line):
    x = f64([[0.123], [0.9]])
    right = line.witness.coefficients.numpy() @ Spec("rbf", 0.2).gram(line.points, x)
    assert line.witness(x).numpy() == approx(right, abs=1e-9)


def test_rows_that_the_kernels_scale_would_merge_stay_apart():
    ball = et.RKHSBall(et.kernels.Linear(outputscale=0.3))
    assert et.eluder_dimension(ball, [1.9, math.nextafter(1.9, 9)], epsilon=0.1).upper == 2
