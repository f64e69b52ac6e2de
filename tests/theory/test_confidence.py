import math

import cvxpy
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch import theory

import oracles
from oracles import f64, point_sets, rand, specs


def solved(rows, y, query, beta, norm="fro", radius=1.0):
    """The least-squares values on `rows`, and the width along the first output."""
    theta = cvxpy.Variable((rows.shape[1], y.shape[1]))
    ball = cvxpy.norm(theta, norm) <= radius
    cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(rows @ theta - y)), [ball]).solve("CLARABEL")
    fitted = rows @ theta.value
    limits = [ball, cvxpy.norm(rows @ theta - fitted, "fro") <= math.sqrt(beta)]
    ends = [
        cvxpy.Problem(cvxpy.Maximize(s * query @ theta[:, 0]), limits).solve("CLARABEL")
        for s in (1, -1)
    ]
    return fitted, sum(ends)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@given(specs, point_sets(), st.sampled_from([0.01, 0.5, 50.0]), st.sampled_from([0.1, 3.0]))
def test_balls_match_a_convex_solver(spec, x, beta, scale):
    y, rows = scale * x[:-1, :1].cos().numpy(), oracles._features(spec.gram(x))
    near = theory.ConfidenceSet(et.RKHSBall(spec.kernel()), x[:-1], y[:, 0], beta=beta)
    fitted, width = solved(rows[:-1], y, rows[-1], beta)
    assert near.estimate(x[:-1]).numpy() == approx(fitted[:, 0], abs=2e-4)
    assert near.width(x[-1:]).upper.item() == approx(width, abs=1e-3)
    assert near.exact
    assert near.width(x).exact


@pytest.mark.parametrize("norm", ["frobenius", "spectral"])
def test_several_outputs_get_a_bracket(norm):
    x, y = torch.randn(7, 3).double(), 2 * torch.randn(6, 2).double()
    near = theory.ConfidenceSet(et.LinearClass(outputs=2, norm=norm), x[:-1], y, beta=0.5)
    fitted, along_one = solved(
        x[:-1].numpy(), y.numpy(), x[-1].numpy(), 0.5, "fro" if norm == "frobenius" else 2
    )
    assert near.estimate(x[:-1]).numpy() == approx(fitted, abs=5e-3)
    assert near.exact == (norm == "frobenius")
    widths = near.width(x[-1:])
    assert 0.8 * along_one <= widths.lower.item() <= widths.upper.item()
    assert along_one <= widths.upper.item()


@pytest.mark.parametrize("network", [False, True])
def test_nonlinear_classes_against_a_grid(network):
    module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Tanh())
    module[0].weight.data.zero_()
    kind = et.NetworkClass(module) if network else et.GeneralizedLinearClass(torch.tanh, (0.07, 1))
    x, grid = f64([0.5, 1.0, -1.5]), torch.linspace(-1, 1, 200_001).double()[:, None]
    y = (0.4 * x).tanh() + f64([0.05, -0.1, 0.02])
    values = (grid * x).tanh()
    best = values[(values - y).square().sum(1).argmin()]
    inside = grid[(values - best).square().sum(1) <= 0.04]
    right = ((2 * inside).tanh().max() - (2 * inside).tanh().min()).item()

    near = theory.ConfidenceSet(kind, x, y, beta=0.04)
    widths = near.width([2.0])
    assert near.estimate(x).numpy() == approx(best.numpy(), abs=1e-3)
    assert 0.95 * right <= widths.lower.item() <= right + 1e-3 <= widths.upper.item()
    assert near.contains(inside.mean())
    assert not near.contains(inside.max() + 0.01)
    assert not theory.ConfidenceSet(kind, x, y, beta=99).contains(1.01)  # outside the class


LINKS = {"tanh": torch.tanh, "even": torch.square, "half flat": lambda z: (z - 0.3).relu()}


class OneWeight(torch.nn.Linear):
    def __init__(self, link):
        super().__init__(1, 1, bias=False)
        self.link = link
        self.weight.data.zero_()

    def forward(self, x):
        return self.link(super().forward(x))


@pytest.mark.slow
@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_no_seed_leaves_a_pair_stuck_together(link):
    """Two members that agree at a point have no gradient apart, and random ones often do."""
    kind, x = et.NetworkClass(OneWeight(link)), f64([0.5, 1.0, -1.5])
    grid = torch.linspace(-1, 1, 200_001).double()[:, None]
    at_one = link(grid[(link(grid * x) - link(0.6 * x)).square().sum(1) <= 0.04])
    right = (at_one.max() - at_one.min()).item()
    for seed in range(3):
        near = theory.ConfidenceSet(kind, x, link(0.6 * x), beta=0.04, seed=seed)
        assert near.width([1.0] * 8).lower.tolist() == approx([right] * 8, rel=0.02)
    for seed in range(12):
        assert et.eluder_dimension(kind, [[1.0]], epsilon=0.5, seed=seed).lower == 1


def test_no_data_leaves_the_whole_class():
    for kind in (et.RKHSBall(et.kernels.RBF(1.0)), et.QuadraticClass(), et.LinearClass(outputs=2)):
        near = theory.ConfidenceSet(kind, torch.empty(0, 2), torch.empty(0, kind.outputs), beta=1)
        widths = near.width([[0.6, 0.8]])
        assert [widths.lower.item(), widths.upper.item()] == approx([2, 2], rel=1e-3)


@pytest.mark.parametrize("name", ["finite", "linear"])
def test_sets_cover_the_truth_as_often_as_promised(name):
    table, delta, misses = rand(30, 5, 2) - 0.5, 0.1, 0
    kind, domain = (
        (et.FiniteClass(table), None)
        if name == "finite"
        else (et.LinearClass(outputs=2), theory.Ball(5))
    )
    alpha = 0.0 if name == "finite" else 1e-3
    cover = theory.log_covering_number(kind, domain, alpha=1e-3)
    for run in range(40):
        truth, visits = table[run % 30] / (1 if name == "finite" else 2), torch.randint(5, (300,))
        x, y = (
            visits if name == "finite" else torch.eye(5)[visits],
            truth[visits] + 0.1 * torch.randn(300, 2),
        )
        covered = []
        for t in (2, 10, 60, 300):
            beta = theory.beta_star(
                cover,
                steps=t + 1,
                delta=delta,
                alpha=alpha,
                noise_std=0.1,
                value_bound=1,
                outputs=2,
            )
            near = theory.ConfidenceSet(kind, x[:t], y[:t], beta=beta)
            covered.append(near.contains(run % 30 if name == "finite" else truth.T))
        misses += not all(covered)
        assert not near.contains((run + 1) % 30 if name == "finite" else -truth.T)
    assert misses <= 2 * delta * 40


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([1, 4]), st.sampled_from([1e-3, 0.3]), st.booleans())
def test_lemma_1_and_proposition_6_on_episodes(seed, horizon, beta, linear):
    """The run always goes where the set is widest, which is the worst case for both."""
    generator, steps = np.random.default_rng(seed), 24
    points = f64(generator.uniform(-0.7, 0.7, (6, 2))) if linear else torch.arange(6)
    kind = et.LinearClass() if linear else et.FiniteClass(generator.uniform(-1, 1, (12, 6)))
    truth = points @ f64([0.3, -0.5]) if linear else kind.values[0, :, 0]
    visits, y, widths = [], [], []
    while len(visits) < steps:
        now = theory.ConfidenceSet(kind, points[visits], f64(y), beta=beta).width(points).upper
        visits += [int(now.argmax())] * horizon
        y += (truth[visits[-horizon:]].numpy() + 0.05 * generator.normal(size=horizon)).tolist()
        widths += [now.max().item()] * horizon

    def dimension(epsilon):
        return et.eluder_dimension(kind, points if linear else None, epsilon=epsilon)

    count = theory.large_width_bound(dimension(0.4), beta=beta, epsilon=0.4, horizon=horizon)
    assert 0 < sum(width > 0.4 for width in widths) <= count.value
    total = theory.width_sum_bound(
        dimension(1 / steps), beta=beta, steps=steps, horizon=horizon, value_bound=1
    )
    assert sum(widths) <= total.value


@pytest.mark.parametrize("beta", [0, 1e-4, math.inf])
def test_an_unobserved_direction_keeps_its_full_width(beta):
    near = theory.ConfidenceSet(et.LinearClass(outputs=2), [[1, 0]], [[0, 0]], beta=beta)
    assert 2 <= near.width([[0, 1]]).upper.item() < 2.000001


def test_the_truth_is_in_a_set_with_no_noise():
    near = theory.ConfidenceSet(
        et.LinearClass(), [[1, 2], [3, 1], [0.2, 0.7]], [0.5, 1, 0.13], beta=0
    )
    assert near.contains([0.3, 0.1])
    assert not near.contains([0.3, 0.1001])


def test_a_network_before_its_first_observation():
    module = torch.nn.Linear(2, 1)
    near = theory.ConfidenceSet(et.NetworkClass(module), torch.zeros(0, 2), [], beta=1)
    assert near.contains(torch.nn.utils.parameters_to_vector(module.parameters()))
    assert near.width([[0, 0]]).lower.item() == approx(2, rel=1e-3)
