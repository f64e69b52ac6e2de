"""The quick bracket for features, and what more effort adds for each class."""

import dataclasses
import itertools
import math
import warnings

import mpmath
import numpy as np
import pytest
import torch
from allocations import Allocations
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

import eluder_torch as et
from eluder_torch._design.bounds.relaxation import Relaxation
from eluder_torch._dimension import quick_upper, upper
from eluder_torch._dimension.searches import blocked, level, shortlist
from eluder_torch._util import clock

import oracles
from oracles import Spec, point_sets, rand, specs

EFFORTS = ("quick", "default", "thorough")


def quick(x, epsilon, **options):
    return et.eluder_dimension(et.RKHSBall(), x, epsilon=epsilon, effort="quick", **options)


def rows(count, dims, seed=0):
    """Unit rows with a power-law spectrum."""
    normal = torch.randn(count, dims, generator=torch.Generator().manual_seed(seed)).double()
    return normalize(normal * torch.arange(1, dims + 1) ** -0.5)


def assert_meets_the_definition(found):
    weights, epsilon = found.witness.coefficients.numpy(), found.epsilon
    values = weights @ found.points.double().numpy().T
    assert np.linalg.norm(weights, axis=1).max() <= 2
    assert np.linalg.norm(np.tril(values, -1), axis=1).max() <= epsilon < values.diagonal().min()
    assert found.verify()


def is_unrefuted(x, size, epsilon, spec):
    """Whether a greedy design of points with k(x, x) = 1 has a sequence's gain at every level."""
    unit, gram = (epsilon / 2) ** 2, spec.gram(x)
    picks = et.greedy_design(x, size, kernel=spec.kernel(), noise=0.5 * unit).indices.tolist()
    closest = np.abs(np.tril(gram, -1)).max()
    return all(
        oracles.gain(gram[np.ix_(picks, picks)], rho * unit)
        > oracles.gain(np.array([[1, closest], [closest, 1]]), rho * unit)
        + (size - 2) * math.log1p(1 / (1 + rho))
        for rho in 2 ** np.arange(-6, 6, 0.25)
    )


@settings(max_examples=15)
@given(specs, point_sets(2, 6), st.sampled_from([0.15, 0.6, 1.1, 1.7]))
def test_the_truth_is_in_the_quick_bracket(spec, x, epsilon):
    found = et.eluder_dimension(et.RKHSBall(spec.kernel()), x, epsilon=epsilon, effort="quick")
    least, most = (oracles.eluder_dimension(spec.gram(x), epsilon, 1.0, m) for m in (1e-4, -1e-9))
    assert found.lower <= most
    assert least <= found.upper
    assert found.verify()
    assert torch.equal(found.points, x[found.indices])


@pytest.mark.parametrize(("dims", "epsilon"), [(1, 0.3), (1, 1.2), (2, 1.0), (2, 1.7)])
def test_each_quick_certificate_holds_against_exhaustive_search(dims, epsilon, monkeypatch):
    offered, real = [], quick_upper.quick_uppers
    monkeypatch.setattr(
        "eluder_torch._dimension.searches.ball.quick_uppers",
        lambda *arguments: offered.append(real(*arguments)) or offered[-1],
    )
    x = rows(11, dims) * (0.9 + rand(11, 1) / 5)
    found, truth = quick(x, epsilon), et.eluder_dimension(et.RKHSBall(), x, epsilon=epsilon)
    assert truth.exact
    assert 0.6 * truth.lower <= found.lower <= truth.lower <= min(offered[0].values())


def test_quick_is_close_to_the_default():
    x = rows(500, 24)
    found = quick(x, 0.7)
    default = et.eluder_dimension(et.RKHSBall(), x, epsilon=0.7, restarts=0)
    assert 0.88 * default.lower <= found.lower <= default.lower
    assert default.upper <= found.upper <= 1.06 * default.upper
    assert (found.theorem_lower, found.theorem_upper, found.saturated) == (None, None, False)
    assert_meets_the_definition(found)
    for step in range(0, found.lower, 7):
        assert et.width(found.points[step : step + 1], given=found.points[:step], epsilon=0.7) > 0.7


def test_a_pool_in_several_batches_with_a_sampled_support(monkeypatch):
    x = rows(1500, 12)
    whole = quick(x, 0.7)
    monkeypatch.setattr(blocked, "_BATCH", 500)
    monkeypatch.setattr(quick_upper, "_LEAST_SUPPORT", 300)
    found = quick(x, 0.7)
    assert_meets_the_definition(found)
    assert found.upper == pytest.approx(whole.upper, rel=0.1)
    assert 0.8 * whole.lower <= found.lower <= found.upper  # a third of the pool to choose from
    assert is_unrefuted(x, int(0.9 * found.upper), 0.7, Spec("features"))
    assert not is_unrefuted(x, found.upper + 1, 0.7, Spec("features"))


def test_repeats_negatives_and_zero_rows_change_nothing():
    x = rows(60, 5)
    plain, padded = quick(x, 0.5), quick(torch.cat([0 * x, x, -x, x]), 0.5)
    assert (padded.indices - 60).tolist() == plain.indices.tolist()
    assert padded.upper == plain.upper
    for nothing in (quick(0 * x, 0.5), quick(x[:0], 0.5), quick(x, 2.1), quick(x, 1e20)):
        assert (nothing.lower, nothing.upper, nothing.saturated) == (0, 0, False)
        assert nothing.verify()


def test_rows_that_share_their_largest_entry_are_still_told_apart():
    found = quick([[1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, -1], [-1, 0, 0]], 0.5)
    assert (found.lower, found.upper) == (3, 3)


@pytest.mark.parametrize(("jitter", "most"), [(0.0, 1), (1e-9, 2), (0.1, 4)])
def test_collapsed_features_have_a_small_bracket(jitter, most):
    found = quick(normalize(rows(1, 48, seed=1) + jitter * rows(400, 48)), 1.0)
    assert 1 <= found.lower <= found.upper <= most
    assert found.verify()


@pytest.mark.parametrize("epsilon", [1.9, 1.999])
def test_an_epsilon_just_short_of_the_widest_gap(epsilon):
    """Orthogonal rows are independent at any ε below 2, whatever else is in the pool."""
    assert quick(torch.eye(9), epsilon).lower == 9
    x = rows(200, 16)
    default = et.eluder_dimension(et.RKHSBall(), x, epsilon=epsilon, restarts=0)
    assert quick(x, epsilon).lower >= 0.7 * default.lower


@pytest.mark.parametrize("epsilon", [1e-3, 1e-6, 1e-11, 1e-25])
def test_a_tiny_epsilon_is_proved_at_high_precision(epsilon):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", et.PrecisionWarning)
        found = quick(rows(600, 4) * 0.5 ** (20 * rand(600, 1)), epsilon)
    assert found.verify()
    assert (4 if epsilon > 1e-20 else 1) <= found.lower <= found.upper
    with mpmath.workdps(80):
        weights = mpmath.matrix(found.witness.coefficients.tolist())
        values = weights * mpmath.matrix(found.points.T.tolist())
        for step in range(found.lower):
            assert mpmath.norm(weights[step, :]) <= 2
            assert mpmath.norm([0, *(values[step, i] for i in range(step))]) <= epsilon
            assert values[step, step] > epsilon


@pytest.mark.parametrize("dims", [200, 1100])
def test_more_features_than_rows(dims):
    x = rows(120, 6)
    wide = x @ torch.linalg.qr(rows(dims, 6, seed=1)).Q.T
    found, expected = quick(wide, 0.8), quick(x, 0.8)
    assert (found.lower, found.upper) == pytest.approx((expected.lower, expected.upper), abs=2)
    assert_meets_the_definition(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_types_are_measured_as_the_numbers_that_they_hold(dtype):
    x = rows(200, 8).to(dtype)
    found, expected = quick(x, 0.5), quick(x.double(), 0.5)
    assert (found.indices.tolist(), found.upper) == (expected.indices.tolist(), expected.upper)
    assert found.points.dtype == torch.float32
    assert_meets_the_definition(found)


@pytest.mark.parametrize(("count", "dims"), [(1500, 4), (300, 100), (60, 1500)])
def test_quick_keeps_a_memory_limit(count, dims):
    x, limit = rows(count, dims), 1e6
    while True:  # about the least limit that is accepted
        try:
            with Allocations(x) as allocations:
                found = quick(x, 0.5, memory_limit=limit)
            break
        except et.MemoryLimitError:
            limit *= 1.1
    assert allocations.peak < limit
    assert found.verify()
    assert found.lower == quick(x, 0.5).lower


def test_a_step_whose_witness_fails_is_dropped(monkeypatch):
    def the_first_few(inner, *_, **__):
        corner = torch.linalg.cholesky(inner[:32, :32] + torch.eye(len(inner[:32])))
        return shortlist.Block(np.arange(len(corner)), corner)

    monkeypatch.setattr(level, "choose", the_first_few)
    found = quick(rows(100, 3), 0.5)
    assert 1 <= found.lower < 32
    assert_meets_the_definition(found)


def test_verify_checks_every_block_of_a_long_sequence():
    found = quick(rows(900, 400), 0.5)
    assert found.lower > 800
    assert found.verify()
    for step, factor in itertools.product((450, found.lower - 1), (0.01, 1.1)):
        weights = found.witness.coefficients.clone()
        weights[step] *= factor
        witness = dataclasses.replace(found.witness, coefficients=weights)
        assert not dataclasses.replace(found, witness=witness).verify()


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("ticks", [0, 16, 40])
def test_a_time_limit_leaves_two_useful_ends(effort, ticks, monkeypatch):
    x, counter = rows(2000, 24), itertools.count()
    full = quick(x, 0.7)
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: next(counter)}))
    found = et.eluder_dimension(et.RKHSBall(), x, epsilon=0.7, effort=effort, time_limit=ticks)
    assert found.verify()
    assert found.lower >= (32 if ticks else 0)
    assert full.lower <= found.upper < 1.3 * full.upper
    assert ticks or (found.timed_out and found.certificate == "feature count")


@pytest.mark.parametrize("effort", EFFORTS)
def test_saturated_says_that_the_rows_ran_out(effort, tmp_path):
    x = rows(20, 30)
    found = et.eluder_dimension(et.RKHSBall(), x.repeat(2, 1), epsilon=0.5, effort=effort)
    assert (found.upper, found.saturated) == (20, True)
    found.save(tmp_path / "found.pt")
    assert et.EluderDimension.load(tmp_path / "found.pt", et.RKHSBall()).saturated


class Lines(et.FunctionClass):
    def width(self, x, given, epsilon):
        return et.width(x, given=given, epsilon=epsilon)


CASES = {
    "features in a box": (et.RKHSBall, et.Box([0.8], [1])),
    "kernel": (lambda: et.RKHSBall(et.kernels.RBF(1.5)), rand(30, 1)),
    "spectral": (lambda: et.QuadraticClass(norm="spectral"), rows(16, 2)),
    "link": (lambda: et.GeneralizedLinearClass(torch.tanh, (0.4, 1.0)), rows(5, 2)),
    "table": (lambda: et.FiniteClass(3 * rand(10, 8)), None),
    "own": (Lines, rows(15, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_more_effort_never_loosens_a_bracket(case, monkeypatch):
    for effort, plan in upper._PLANS.items():  # fewer levels, to save time
        monkeypatch.setitem(upper._PLANS, effort, plan._replace(tries=2))
    make, domain = CASES[case]
    options = {"epsilon": 1.0, "restarts": None if case == "own" else 0}
    results = [et.eluder_dimension(make(), domain, **options, effort=e) for e in EFFORTS]
    assert all(found.verify() for found in results)
    ends = [found.lower for found in results] + [found.upper for found in reversed(results)]
    assert ends == sorted(ends)
    assert ends[0] > 0
    assert ends[-1] < math.inf


@pytest.mark.slow
def test_thorough_finds_more_and_restarts_serve_quick_too():
    x = rows(80, 4)
    default, thorough = (
        et.eluder_dimension(et.RKHSBall(), x, epsilon=0.5, effort=e) for e in EFFORTS[1:]
    )
    assert thorough.upper - thorough.lower < default.upper - default.lower
    assert quick(x, 0.5, restarts=8).lower > quick(x, 0.5).lower


@pytest.mark.slow
def test_the_rank_aware_certificate_tightens_a_bracket_in_many_dimensions(monkeypatch):
    spec, x, options = Spec("rbf", 21.0), rand(90, 100), {"epsilon": 0.45}
    ball = et.RKHSBall(spec.kernel())
    found = et.eluder_dimension(ball, x, **options, restarts=0)
    assert (found.certificate, found.verify()) == ("rank-aware", True)
    assert not is_unrefuted(x, found.upper + 1, 0.45, spec)
    monkeypatch.setattr(Relaxation, "sharpen", lambda self, best, *_, **__: best)
    plain = et.eluder_dimension(ball, x, **options, restarts=0)
    # The plain bound is infinite at the first levels, and the search has to climb past them.
    assert (plain.certificate, found.lower <= found.upper < plain.upper) == ("relaxation", True)


def test_quick_leaves_a_large_table_open():
    table = et.FiniteClass(rand(25, 34))
    found = et.eluder_dimension(table, epsilon=0.3, effort="quick")
    assert found.verify()
    assert 0 < found.lower < found.upper
    assert not found.timed_out


def test_an_unknown_effort_is_refused():
    with pytest.raises(ValueError, match=r"effort is 'fast'. Use one of 'quick', 'default'"):
        et.eluder_dimension(et.RKHSBall(), torch.eye(2), epsilon=0.5, effort="fast")
