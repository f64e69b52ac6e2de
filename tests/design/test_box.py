import itertools
import math

import gpytorch
import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._covariance.recognise import as_scalar_covariance
from eluder_torch._design.bounds.box_bound import largest_deviation
from eluder_torch._domain.box import region_of
from eluder_torch._domain.envelope import envelope_of
from eluder_torch._util.clock import Clock

import oracles
from oracles import STATIONARY, Spec, f64, rand

SQUARE = et.Box([0, 0], [1, 1])
QUICK = {"noise": 0.01, "restarts": 1, "certify": False}


def polynomial(degree):
    return et.kernels.Transformed(lambda x: x ** torch.arange(degree + 1))


@pytest.mark.parametrize(("degree", "log_det"), [(3, 0.270577), (4, -2.007768), (5, -5.487055)])
def test_polynomial_regression(degree, log_det):
    design = et.maximize_gain(et.Box([-1], [1]), degree + 1, kernel=polynomial(degree), noise=1e-10)
    roots = np.polynomial.Legendre.basis(degree).deriv().roots()
    assert sorted(design.points.flatten().tolist()) == approx([-1, *roots, 1], abs=1e-4)
    assert design.gain + (degree + 1) * math.log(1e-10) == approx(log_det, abs=2e-6)
    assert (design.indices, design.upper_bound, design.certificate) == (None, math.inf, "none")


@pytest.mark.slow
def test_polynomial_regression_through_a_gram_matrix():
    kernel = gpytorch.kernels.PolynomialKernel(3)
    design = et.maximize_gain(et.Box([-1], [1]), 4, kernel=kernel, noise=1e-8, certify=False)
    assert sorted(design.points.flatten().tolist()) == approx(
        [-1, -0.447214, 0.447214, 1], abs=1e-4
    )


@pytest.mark.parametrize("rows", [1, 2], ids=["once", "stated twice"])
def test_fractions_that_sum_to_one(rows):
    def scheffe(x):
        return torch.cat([x, x[:, [0, 0, 1]] * x[:, [1, 2, 2]]], 1)

    box = et.Box([0] * 3, [1] * 3, equalities=([[1, 1, 1]] * rows, [1] * rows))
    points = et.maximize_gain(box, 6, kernel=et.kernels.Transformed(scheffe), noise=1e-9).points
    assert scheffe(points).det().square().item() == approx(1 / 4096)
    assert points.sum(1).tolist() == approx([1] * 6, abs=1e-9)
    assert points.min() >= 0


@pytest.mark.parametrize(
    "options",
    [
        {"equalities": ([1, 1], 3)},
        {"inequalities": ([[1, 0], [-1, 0]], [0.3, -0.4])},
        {"equalities": ([1, 0], 0.5), "levels": {0: [0, 1]}},
        {"equalities": ([1, 1], 0.5), "levels": {0: [0, 1], 1: [0, 1]}},
        {"constraint": lambda x: x.square().sum(-1) + 1},
    ],
)
def test_an_empty_region_is_an_error(options):
    with pytest.raises(ValueError, match="empty"):
        et.maximize_gain(et.Box([0, 0], [1, 1], **options), 2, noise=1)


@pytest.mark.parametrize("radius", [0.5, 1e-3])
def test_a_disc_gets_an_equilateral_triangle(radius):
    box = et.Box([0, 0], [1, 1], constraint=lambda x: (x - 0.5).square().sum(-1) - radius**2)
    design = et.maximize_gain(box, 3, kernel=et.kernels.RBF(2 * radius), **QUICK)
    assert (design.points - 0.5).square().sum(-1).max() <= radius**2
    assert torch.pdist(design.points).tolist() == approx([math.sqrt(3) * radius] * 3, rel=1e-3)


def test_inequalities_and_a_fixed_column():
    box = et.Box([0, 7, 0], [1, 7, 1], inequalities=([1, 0, 1], 1))
    points = et.maximize_gain(box, 3, kernel=et.kernels.RBF(2.0), **QUICK).points
    assert sorted(points.round(decimals=6).tolist()) == [[0, 7, 0], [0, 7, 1], [1, 7, 0]]


@pytest.mark.slow
def test_levels_that_enter_a_constraint():
    box = et.Box([0, 0], [1, 1], levels={1: [0, 0.25, 0.5]}, equalities=([1, 2], 1))
    design = et.maximize_gain(box, 3, kernel=et.kernels.RBF(0.5), noise=0.01)
    assert np.array(sorted(design.points.tolist())) == approx(
        np.array([[0, 0.5], [0.5, 0.25], [1, 0]])
    )
    assert design.gain <= design.upper_bound


def test_mixed_factors_match_brute_force():
    box = et.Box([0, 0], [1, 2], levels={1: [0, 1, 2]})
    kernel = et.kernels.RBF(2.0, active_dims=[0]) * et.kernels.Categorical(0.3, active_dims=[1])
    design = et.maximize_gain(box, 6, kernel=kernel, noise=0.01, restarts=1)
    assert sorted(design.points.tolist()) == [[x, level] for x in (0, 1) for level in (0, 1, 2)]
    assert design.certificate in ("relaxation", "rank-aware")
    assert design.efficiency > 0.98


def test_a_box_of_levels_only_is_solved_exactly():
    box = et.Box([0, 0], [2, 2], levels={0: [0, 1, 2], 1: [0, 2]}, inequalities=([1, 1], 3))
    points = [p for p in itertools.product([0, 1, 2], [0, 2]) if sum(p) <= 3]
    design = et.maximize_gain(box, 3, kernel=Spec("rbf", 2.0).kernel(), noise=0.1)
    assert design.gain == approx(oracles.best_gain(Spec("rbf", 2.0).gram(points), 0.1, 3))
    assert design.exact
    assert design.indices is None


def test_spacing_in_a_box():
    design = et.maximize_gain(et.Box([0], [1]), 3, min_spacing=0.2, given=[[0.9]], **QUICK)
    assert sorted(design.points.flatten().tolist()) == approx([0.3, 0.5, 0.7], abs=1e-5)
    assert torch.pdist(design.points).min() >= 0.2


@pytest.mark.slow
def test_targets_and_given_points_in_a_box():
    options = {"kernel": et.kernels.RBF(0.1), "targets": [[0.2, 0.7], [0.8, 0.3]], "noise": 0.01}
    design = et.maximize_gain(SQUARE, 1, given=[[0.8, 0.3]], restarts=0, **options)
    assert design.points[0].tolist() == approx([0.2, 0.7], abs=1e-3)
    assert design.gain <= design.upper_bound < 1.1 * design.gain


def test_map_coordinates_give_the_unit_squares_design():
    unit = et.maximize_gain(SQUARE, 9, kernel=et.kernels.RBF(0.5), **QUICK)
    box = et.Box([5e5, 4e6], [5e5 + 2000, 4e6 + 2000])
    assert et.maximize_gain(box, 9, kernel=et.kernels.RBF(1000.0), **QUICK).gain == approx(
        unit.gain
    )


def test_a_start_of_coincident_points_separates():
    options = {**QUICK, "restarts": 0, "start": [[0.5]] * 2}
    design = et.maximize_gain(et.Box([0], [1]), 2, kernel=et.kernels.Matern(1.0, nu=0.5), **options)
    assert sorted(design.points.flatten().tolist()) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("dims", [1, 2])
def test_the_certificate_is_within_two_percent(dims):
    box = et.Box([0] * dims, [1] * dims)
    design = et.maximize_gain(box, 100, kernel=et.kernels.RBF(0.2), noise=0.01, restarts=0)
    assert design.gain == approx(oracles.gain(Spec("rbf", 0.2).gram(design.points), 0.01))
    assert design.gain <= design.upper_bound <= 1.02 * design.gain
    assert design.continuous.weights.sum().item() == approx(100)
    assert box.contains(design.continuous.points).all()


@pytest.mark.slow
def test_the_bound_covers_the_box_and_not_just_a_sample(monkeypatch):
    """With five sampled points, only the cell argument can keep the bound above the truth."""
    from eluder_torch._domain.sampling import Sampler

    options = {"kernel": et.kernels.Matern(0.3, nu=1.5), "noise": 0.5, "restarts": 0}
    reached = et.maximize_gain(et.Box([0], [1]), 40, certify=False, **options).gain
    monkeypatch.setattr(
        Sampler, "draw", lambda self, count: f64([[0.4], [0.45], [0.5], [0.55], [0.6]])
    )
    monkeypatch.setattr(
        "eluder_torch._design.search.box_search.ascend", lambda gain, box, x, *a, **k: x
    )
    poor = et.maximize_gain(et.Box([0], [1]), 40, **options)
    assert poor.gain < 0.7 * reached
    assert reached <= poor.upper_bound < math.inf


COMPOSITES = {
    **{name: Spec(name, 0.3, 2.0).kernel for name in STATIONARY},
    "ard": lambda: et.kernels.Matern([0.1, 2.0]),
    "sum": lambda: (
        et.kernels.RBF(0.2) + et.kernels.Linear() + et.kernels.Matern(0.4, active_dims=[1])
    ),
    "product": lambda: (
        et.kernels.RBF(0.2, active_dims=[0]) * et.kernels.Linear(outputscale=3, active_dims=[1])
    ),
}


@pytest.mark.filterwarnings("ignore:A not p.d.")  # from GPyTorch's own sum, the oracle here
@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.parametrize("side", [0.02, 0.2, 1.0])
def test_the_interpolation_error_is_a_bound(name, side):
    kernel = COMPOSITES[name]()
    envelope = envelope_of(as_scalar_covariance(kernel, rand(1, 2)), region_of(SQUARE))
    corners = 1 - side * f64([[0, 0], [0, 1], [1, 0], [1, 1]])
    for s, t in itertools.product([0, 0.2, 0.5], repeat=2):
        weights = f64([(1 - s) * (1 - t), (1 - s) * t, s * (1 - t), s * t, -1])
        gram = kernel(torch.cat([corners, 1 - side * f64([[s, t]])])).to_dense().detach()
        assert weights @ gram @ weights <= envelope.error(f64([side, side])).sum() ** 2 + 1e-7
        assert envelope.least - 1e-7 <= gram[-1, -1] <= envelope.most + 1e-7


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.parametrize("evaluations", [10, 300, 20_000])
def test_the_largest_deviation_is_never_missed(name, evaluations):
    spec, seen = Spec(name, 0.4), torch.cat([rand(25, 2), f64([[0, 0], [0, 1], [1, 0], [1, 1]])])

    def deviation(x):
        cross = spec.gram(seen, x)
        return f64(
            1 - (cross * np.linalg.solve(spec.gram(seen) + 1e-3 * np.eye(29), cross)).sum(0)
        ).sqrt()

    envelope = envelope_of(as_scalar_covariance(spec.kernel(), seen), region_of(SQUARE))
    bound, _ = largest_deviation(deviation, region_of(SQUARE), envelope, 0.0, evaluations, Clock())
    truth = deviation(torch.cartesian_prod(*[torch.linspace(0, 1, 101).double()] * 2)).max()
    assert truth <= bound
    assert evaluations < 20_000 or name == "matern12" or bound < 1.01 * truth


def test_no_time_in_a_box():
    design = et.maximize_gain(SQUARE, 5, kernel=et.kernels.RBF(0.3), noise=0.01, time_limit=0)
    assert (design.timed_out, len(design.points), design.certificate) == (True, 5, "prior variance")
    assert design.upper_bound == approx(5 * math.log(101))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD, torch.optim.LBFGS])
def test_point_set_with_a_users_optimizer(optimizer):
    design = et.PointSet(torch.full((3, 1), 0.4), et.Box([0.1], [0.7]))
    gain, steps = (
        et.InformationGain(et.kernels.RBF(0.3), noise=0.01),
        optimizer(design.parameters(), lr=0.01),
    )

    def loss():
        steps.zero_grad()
        value = -gain(design())
        value.backward()
        return value

    for _ in range(20 if optimizer is torch.optim.LBFGS else 200):
        steps.step(loss)
    low, middle, high = sorted(design().flatten().tolist())
    assert 0.1 <= low < middle < high <= 0.7
    assert [low, high] == approx([0.1, 0.7], abs=1e-6)
    assert optimizer is torch.optim.LBFGS or middle == approx(0.4, abs=1e-2)


def test_point_set_copies_its_start_and_restores_its_state():
    start = rand(4, 2)
    design, other = et.PointSet(start, SQUARE), et.PointSet(rand(4, 2), et.Box([0, 0], [2, 2]))
    other.load_state_dict(design.state_dict())
    assert torch.equal(other(), start)
    assert other.upper.tolist() == [1, 1]
    assert design.points.data_ptr() != start.data_ptr()


@pytest.mark.parametrize("kind", ["inequalities", "equalities"])
def test_a_generous_bound_does_not_loosen_a_constraint(kind):
    box = et.Box([0, 0], [1, 1e9], **{kind: ([1, 1], 0.01)})
    assert not box.contains([[0.01, 0.001]])
    points = et.maximize_gain(box, 2, kernel=et.kernels.RBF(0.3), **QUICK).points
    assert sorted(points.round(decimals=8).tolist()) == [[0, 0.01], [0.01, 0]]
    assert et.eluder_dimension(et.RKHSBall(), box, epsilon=0.1).upper == 0


def test_too_many_combinations_to_list_still_do_not_repeat():
    levels = dict.fromkeys(range(18), (0, 1))
    box = et.Box([0] * 18, [1] * 18, levels=levels, equalities=([1] * 18, 1))
    points = et.maximize_gain(box, 4, kernel=et.kernels.Linear(active_dims=[0]), **QUICK).points
    assert len(points.unique(dim=0)) == 4
