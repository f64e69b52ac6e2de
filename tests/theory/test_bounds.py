import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch import theory

import oracles
from oracles import Spec, f64, rand

MATRIX_CLASSES = [
    et.LinearClass(outputs=2, norm="spectral"),
    et.QuadraticClass(norm="spectral"),
    et.GeneralizedLinearClass(lambda z: 30 * z.tanh(), (2, 30)),
]


@pytest.mark.slow
@settings(max_examples=9)
@given(st.sampled_from(MATRIX_CLASSES), st.integers(1, 2), st.sampled_from([0.01, 0.5]))
def test_no_sequence_is_longer_than_its_closed_form(kind, dims, epsilon):
    x = (2 * rand(60, dims) - 1) * 10 ** (-3 * rand(60, 1))
    found = et.eluder_dimension(kind, x, epsilon=epsilon, restarts=0)
    assert found.verify()
    assert found.lower <= theory.eluder_bound(kind, x, epsilon=epsilon).value


def test_a_closed_form_above_the_number_of_points_says_so():
    assert "no better than the trivial 5" in repr(
        theory.eluder_bound(et.RKHSBall(), rand(5, 3), epsilon=0.1)
    )
    assert theory.eluder_bound(et.FiniteClass(rand(3, 7)), epsilon=0.1).value == 7


@pytest.mark.parametrize(
    "kind", [et.LinearClass(), et.QuadraticClass(), et.RKHSBall(et.kernels.RBF(1.0))]
)
def test_a_packing_is_no_larger_than_the_cover(kind):
    """Members more than 2α apart need a cover element each."""
    x = f64([[1, 0], [0.6, 0.8]])
    features = {et.LinearClass: x, et.QuadraticClass: (x[:, :, None] * x[:, None]).flatten(1)}.get(
        type(kind)
    )
    features = (
        torch.linalg.cholesky(f64(Spec("rbf", 1.0).gram(x))) if features is None else features
    )
    members = (
        torch.nn.functional.normalize(torch.randn(3000, features.shape[1]).double())
        * rand(3000, 1) ** 0.5
    )
    values, count = members @ features.T, 0
    while len(values):
        values, count = values[(values - values[0]).abs().amax(1) > 0.1], count + 1
    assert 4 < math.log(count) <= theory.log_covering_number(kind, x, alpha=0.05).value


@pytest.mark.parametrize(
    ("kind", "domain", "right"),
    [
        (et.FiniteClass(torch.eye(3)), None, 0),
        (et.LinearClass(outputs=2), theory.Ball(3), 6),
        (et.QuadraticClass(), et.Box([0] * 3, [1] * 3), 6),
        (MATRIX_CLASSES[2], theory.Ball(4), 4),
        (et.NetworkClass(torch.nn.Linear(2, 3), lipschitz=2), theory.Ball(2), 9),
        (et.RKHSBall(et.kernels.RBF(1.0)), torch.arange(5), 5),
    ],
)
def test_kolmogorov_dimension_is_the_covers_slope(kind, domain, right):
    coarse, fine = (
        theory.log_covering_number(kind, domain, alpha=math.exp(-k)).value for k in (20, 21)
    )
    assert theory.kolmogorov_dimension(kind, domain).value == right == approx(fine - coarse)


def test_a_rate_is_not_a_number():
    rate = theory.gain_rate(et.kernels.Matern(1.0, nu=1.5), dim=1)
    assert (rate.exponent, rate.log_power) == (0.25, 0.75)
    assert theory.gain_rate(dim=2, beta=4).exponent == 0.5
    assert theory.critical_gain_rate(dim=2, beta=4).exponent == 0.5
    assert str(theory.gain_rate(dim=3)) == "3 * (log T)^1, up to a constant"
    with pytest.raises(TypeError):
        float(rate)
    with pytest.raises(ValueError, match="Assumption 4"):
        theory.gain_rate(dim=1, beta=2)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_eigenvalues_decay_at_their_known_power(nu):
    decay = theory.fit_eigendecay(et.kernels.Matern(0.3, nu=nu), torch.linspace(0, 1, 600).double())
    assert decay.beta == approx(2 * nu + 1, rel=0.04)
    assert decay.r_squared > 0.999


def test_the_tabular_constant_is_exact():
    moves, pay = torch.softmax(3 * torch.randn(3, 2, 3).double(), -1), rand(3, 2)
    policies = [torch.tensor(p) for p in itertools.product(range(2), repeat=3)]
    rows = torch.arange(3)
    first = pay.amax(1)
    second = torch.stack([pay[rows, p] + moves[rows, p] @ first for p in policies]).amax(0)
    own = list(itertools.combinations(moves.flatten(0, 1), 2))
    right = max(((p - q) @ v).abs() / (p - q).norm() for p, q in own for v in (first, second))
    assert theory.tabular_lipschitz(moves, pay, horizon=3, own_only=True).value == approx(
        right.item()
    )
    steps = torch.randn(100_000, 3).double()
    steps = torch.nn.functional.normalize(steps - steps.mean(1, True))
    steepest = (steps @ torch.stack([first, second], 1)).abs().max().item()
    assert theory.tabular_lipschitz(moves, pay, horizon=3).value == approx(steepest, rel=1e-5)


@pytest.mark.slow
def test_the_riccati_constant_matches_scipy():
    from scipy.linalg import solve_discrete_are

    a, b = np.array([[0.6, 0.3], [0, 0.9]]), np.array([[0.0], [1]])
    right = 2 * 3 * np.linalg.eigvalsh(solve_discrete_are(a, b, np.eye(2), np.eye(1)))[-1]
    options = {"horizon": 100, "state_bound": 3}
    slope = theory.lqr_lipschitz(np.hstack([a, b]), np.eye(3), **options)
    assert slope.value == approx(right)
    assert theory.measured_lqr_slope(np.hstack([a, b]), np.eye(3), **options) == approx(
        right, rel=0.01
    )
    assert theory.lqr_regret_rate(dim=2, noise_std=0.5, lipschitz=slope).factor == approx(right)


def test_a_bracket_can_stand_for_the_closed_form():
    kind, x = et.LinearClass(), torch.cat([torch.eye(2), torch.eye(2)] * 50)
    bracket = et.eluder_dimension(kind, x, epsilon=0.01)
    closed, measured = (theory.Family(kind, x, 1, 1, dimension=d) for d in (None, bracket))
    options = {"horizon": 5, "lipschitz": 1}
    loose, tight = (
        theory.psrl_regret_bound(f, f, steps=100, **options) for f in (closed, measured)
    )
    assert (
        tight.terms["rewards: stale episodes"] == 2 * 5 * 2 < loose.terms["rewards: stale episodes"]
    )
    assert "no better than the trivial 200" in repr(tight)
    assert theory.psrl_regret_rate(measured, measured, steps=100, lipschitz=3).factor == approx(8)
    with pytest.raises(ValueError, match=r"needs it at 0\.001"):
        theory.psrl_regret_bound(measured, measured, steps=1000, **options)


def test_gp_ucb():
    spec, arms, steps = Spec("rbf", 0.3), torch.linspace(0, 1, 20).double()[:, None], 150
    options = {"kernel": spec.kernel(), "noise": 0.01, "steps": steps, "delta": 0.1}
    bound, beta = theory.gp_ucb_regret_bound(arms, **options), 2 * math.log(20 * math.pi**2 / 0.6)
    published = math.sqrt(8 / math.log(101) * steps * (beta + 4 * math.log(steps)) * 30 / 2)
    assert theory.gp_ucb_regret_bound(arms, gain=30, **options).value == approx(published)
    greedy = oracles.gain(
        spec.gram(arms[oracles.plain_greedy(spec, arms, 0.01, steps, True)]), 0.01
    )
    assert 1 <= (bound.value / published) ** 2 * 30 / greedy < 1.03

    generator = np.random.default_rng(0)
    for _ in range(5):
        mean, covariance, regret = np.zeros(20), spec.gram(arms), 0.0
        truth = generator.multivariate_normal(mean, covariance, method="eigh")
        for t in range(1, steps + 1):
            arm = (
                mean + np.sqrt((beta + 4 * math.log(t)) * covariance.diagonal().clip(0))
            ).argmax()
            weight = covariance[arm] / (covariance[arm, arm] + 0.01)
            mean = mean + weight * (truth[arm] + 0.1 * generator.normal() - mean[arm])
            covariance, regret = (
                covariance - np.outer(weight, covariance[arm]),
                regret + truth.max() - truth[arm],
            )
        assert regret < bound.value < bound.trivial


def test_a_bound_is_used_only_where_it_holds():
    kind, ball = et.LinearClass(), theory.Ball(1)
    run = {"steps": 100, "horizon": 1, "value_bound": 1}
    with pytest.raises(ValueError, match="at the scale 10,"):
        theory.width_sum_bound(theory.eluder_bound(kind, ball, epsilon=10), beta=1, **run)
    with pytest.raises(ValueError, match="a lower bound"):
        theory.width_sum_bound(theory.dimension_from_critical_gain(1, c=1, signal=2), beta=1, **run)
    noise = {"steps": 9, "delta": 0.1, "noise_std": 1, "value_bound": 1}
    with pytest.raises(ValueError, match="log_cover was computed at the scale 2,"):
        theory.beta_star(theory.log_covering_number(kind, ball, alpha=2), alpha=0, **noise)
    printed = theory.beta_star(1.0, alpha=0.1, as_printed=True, **noise)
    assert not theory.width_sum_bound(3, beta=printed, **run).proved
