"""Steps, log scales and at_most. Limits are checked in decimal arithmetic, not by `contains`."""

import itertools
import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._domain.box import region_of
from eluder_torch._domain.listing import finite_points

import oracles
from oracles import Spec, f64

QUICK = {"noise": 0.01, "restarts": 0, "certify": False}
TENTHS = [tenth / 10 for tenth in range(11)]
DECADES = et.kernels.Transformed(torch.log10, et.kernels.RBF(2.0))


def mixture(dim, **options):
    return et.Box([0] * dim, [1] * dim, equalities=([1] * dim, 1), **options)


def every(dim, value):
    return dict.fromkeys(range(dim), value)


def obeys(row, lower, upper, **limits):
    def typed(number):
        return Decimal(repr(float(number)))

    steps, (columns, most) = limits.get("steps", {}), limits.get("at_most", ([], 0))
    checks = [low <= x <= high for low, x, high in zip(lower, row, upper, strict=True)]
    checks += [(typed(row[c]) - typed(lower[c])) % typed(s) == 0 for c, s in steps.items()]
    checks += [row[c] in values for c, values in limits.get("levels", {}).items()]
    checks.append(sum(row[c] > lower[c] for c in columns) <= most)
    for kind, size in (("equalities", abs), ("inequalities", float)):
        if kind in limits:
            matrix, right = limits[kind]
            checks += [size(gap) <= 1e-8 for gap in np.atleast_2d(matrix) @ row - right]
    if "constraint" in limits:
        checks.append(limits["constraint"](f64([row])).item() <= 0)
    return all(checks)


def listed(lower, upper, **limits):
    def values(column):
        if column in limits.get("levels", {}):
            return limits["levels"][column]
        step = limits["steps"][column]
        count = int((upper[column] - lower[column]) / step + 1e-9) + 1
        return [round(lower[column] + index * step, 12) for index in range(count)]

    rows = itertools.product(*map(values, range(len(lower))))
    return [list(row) for row in rows if obeys(row, lower, upper, **limits)]


@pytest.fixture
def unlisted(monkeypatch):
    """Small grids take the path of those that are too large to list."""
    for module in ("arguments", "search.box_search"):
        monkeypatch.setattr(f"eluder_torch._design.{module}.finite_points", lambda *_: None)


@pytest.mark.parametrize(
    ("lower", "upper", "step", "values"),
    [
        (0, 1, 0.1, TENTHS),
        (-0.3, 0.35, 0.2, [-0.3, -0.1, 0.1, 0.3]),
        (0.1, 0.7, 0.1 + 0.2, [0.1, 0.4, 0.7]),
        (0, 1, 1 / 3, [0, 1 / 3, 2 / 3, 1]),
        (1e-9, 3e-9, 1e-9, [1e-9, 2e-9, 3e-9]),
        (2.5, 5, 1, [2.5, 3.5, 4.5]),
        (7, 7, 1, [7]),
        (torch.tensor(0.1), torch.tensor(0.7), torch.tensor(0.2), [0.1, 0.3, 0.5, 0.7]),
    ],
)
def test_steps_are_the_decimals_as_typed(lower, upper, step, values):
    box = et.Box(lower, upper, steps={0: step})
    assert finite_points(region_of(box)).flatten().tolist() == values
    assert box.contains(values).all()
    assert box.contains(torch.tensor(values, dtype=torch.float32)).all()
    assert not box.contains([value + 1e-3 * float(step) for value in values]).any()


def test_contains_forgives_rounding_and_changes_nothing():
    points = f64([[[3 * 0.1], [0.35], [1.1]]])
    assert et.Box(0, 1, steps={0: 0.1}).contains(points).tolist() == [[True, False, False]]
    assert points[0, 0, 0] == 3 * 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [0.1, 0.1]}, r"Pass \{column: step\}"),
        ({"steps": {2: 0.1}}, "steps names column 2"),
        ({"steps": {0: 0}}, r"steps\[0\] is 0"),
        ({"steps": {0: 11}}, "not their number"),
        ({"steps": {0: 1e-18}}, "too fine"),
        ({"steps": {0: 0.5}, "levels": {0: [0, 1]}}, "both levels and steps"),
        ({"log": [0]}, r"lower\[0\] is 0"),
        ({"log": 1}, "Pass a list"),
        ({"log": [False, True]}, "whole number"),
        ({"at_most": 2}, "Pass a pair"),
        ({"at_most": (1, [0, 1])}, "Pass a list"),
        ({"at_most": ([0, 0], 1)}, "each once"),
        ({"at_most": ([0, 1], -1)}, "is -1"),
    ],
)
def test_bad_factors(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        et.Box([0, 1], [1, 2], **options)


@pytest.mark.parametrize(
    ("dim", "options"),
    [
        (6, {"levels": every(6, TENTHS)}),
        (6, {"steps": every(6, 0.1)}),
        (6, {"steps": every(6, 1e-6)}),
        (8, {"levels": every(8, [part / 40 for part in range(41)])}),
    ],
)
def test_a_stepped_mixture_gets_the_pure_blends(dim, options):
    design = et.maximize_gain(mixture(dim, **options), dim, **QUICK)
    assert design.gain == approx(dim * math.log(101))
    assert sorted(design.points.tolist(), reverse=True) == torch.eye(dim).tolist()


@pytest.mark.parametrize("options", [{"steps": every(4, 0.001)}, {"at_most": (range(4), 2)}])
def test_a_quadratic_mixture_gets_the_simplex_lattice(options):
    first, second = torch.triu_indices(4, 4, 1)
    scheffe = et.kernels.Transformed(lambda x: torch.cat([x, x[:, first] * x[:, second]], 1))
    design = et.maximize_gain(mixture(4, **options), 10, kernel=scheffe, noise=1e-9, restarts=0)
    lattice = [row for row in itertools.product([0, 0.5, 1], repeat=4) if sum(row) == 1]
    assert sorted(map(tuple, design.points.round(decimals=4).tolist())) == lattice


@pytest.mark.parametrize("kind", ["steps", "levels"])
def test_a_grid_too_large_for_a_pool_is_no_worse_than_greedy(kind):
    values = torch.arange(61).double() / 60
    box = et.Box([0] * 3, [1] * 3, **{kind: every(3, 1 / 60 if kind == "steps" else values)})
    kernel, grid = et.kernels.Matern(0.4), torch.cartesian_prod(values, values, values)
    greedy = et.greedy_design(grid, 9, kernel=kernel, noise=0.01)
    assert et.maximize_gain(box, 9, kernel=kernel, **QUICK).gain >= greedy.gain - 1e-9


@pytest.mark.parametrize("step", [1e-6, 1e-11])
def test_very_fine_steps_are_not_listed_and_do_not_repeat(step):
    box = et.Box([0], [1], steps={0: step})
    assert finite_points(region_of(box), 10**7) is None
    points = et.maximize_gain(box, 3, kernel=et.kernels.RBF(0.3), **QUICK).points
    assert sorted(points.flatten().tolist()) == approx([0, 0.5, 1], abs=1e-5)
    assert all(obeys(row, [0], [1], steps={0: step}) for row in points.tolist())
    assert len(et.maximize_gain(box, 3, **QUICK).points.unique()) == 3
    assert et.maximize_gain(box, 3, replace=True, **QUICK).points.tolist() == [[1]] * 3


def test_twelve_decades_are_searched_on_their_own_scale():
    design = et.maximize_gain(et.Box([1e-6], [1e6], log=[0]), 5, kernel=DECADES, noise=0.01)
    assert design.gain >= 22.605
    assert sorted(design.points.log10().flatten().tolist()) == approx([-6, -3, 0, 3, 6], abs=0.1)
    assert (design.points.min().item(), design.points.max().item()) == (1e-6, 1e6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_points_that_do_not_decide_a_worst_case_make_room_for_those_that_do(seed):
    def maximin(x):
        return x[:, 0].detach().sort().values.diff().min()

    design = et.optimal_design(maximin, et.Box([0.0], [1.0]), 5, restarts=0, seed=seed)
    assert design.gain == approx(1 / 4, rel=1e-3)


def test_a_function_without_a_gradient_on_a_log_scale():
    def maximin(x):
        return float(np.diff(np.sort(np.log10(x.numpy()[:, 0]))).min())

    design = et.optimal_design(maximin, et.Box([1e-6], [1e6], log=[0]), 3, restarts=0)
    assert design.gain == approx(6, abs=1e-3)


def test_a_function_is_not_called_between_steps_unless_it_has_a_gradient_there():
    worth = {float(count): -abs(count - 617) for count in range(1001)}
    box = et.Box([0, 0], [1000, 1], steps={0: 1})
    design = et.optimal_design(lambda x: worth[x[0, 0].item()] + x[0, 1], box, 1, restarts=0)
    assert design.points.tolist() == [[617, 1]]


def test_a_linear_constraint_holds_in_the_lowest_decades():
    box = et.Box([1e-6] * 2, [1e6] * 2, log=[0, 1], inequalities=([1, -1], 0))
    assert box.contains([[1e-5, 1e-6], [1e-6, 1e-6]]).tolist() == [False, True]
    points = et.maximize_gain(box, 3, kernel=DECADES, **QUICK).points
    assert (points[:, 0] <= points[:, 1] * (1 + 1e-8)).all()


SUM = ([1, 1, 1, 1], 1)
COMBINED = {
    "everything": {
        "steps": {0: 0.05, 1: 0.001},
        "levels": {2: [0.01, 0.2, 0.5]},
        "log": [1, 3],
        "at_most": ([0, 1, 2], 2),
        "equalities": SUM,
        "inequalities": ([1, -1, 0, 0], 0.4),
        "constraint": lambda x: x[:, 0] * x[:, 3] - 0.1,
    },
    "two equalities": {
        "steps": every(4, 0.0001),
        "equalities": ([[1, 1, 1, 1], [1, -2, 0, 0]], [1, 0]),
    },
    "rare whole solutions": {"steps": every(4, 0.001), "equalities": ([97, 89, 83, 79], 150.003)},
    "a small ball": {
        "steps": {0: 1e-5, 1: 1e-5},
        "constraint": lambda x: (x - 0.5).square().sum(-1) - 0.01,
    },
    "a forced ingredient": {"at_most": ([0, 1, 2, 3], 2), "inequalities": ([0, 0, -1, 0], -0.3)},
    "log shares": {"log": [0, 1, 2, 3], "at_most": ([0, 1, 2, 3], 2), "equalities": SUM},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINED)
def test_every_row_obeys_every_limit(name):
    bounds, limits = ([0.01] * 4, [1] * 4), COMBINED[name]
    box, kernel = et.Box(*bounds, **limits), et.kernels.RBF(0.5)
    first = et.maximize_gain(box, 2, kernel=kernel, **QUICK).points
    options = {"given": first[:1], "start": first[1:], "min_spacing": 0.1}
    second = et.maximize_gain(box, 3, kernel=kernel, **QUICK, **options).points
    assert torch.pdist(torch.cat([first[:1], second])).min() >= 0.1 * (1 - 1e-9)
    rows = [first, second]
    for kind in (et.agents.GPUCB, et.agents.GPThompson) if name == "everything" else ():
        agent = kind(box, kernel=kernel, noise=0.01, beta=1)
        agent.tell(second, second[:, 0])
        rows += [agent.ask(), agent.best()[None]]
    assert all(obeys(row, *bounds, **limits) for row in torch.cat(rows).tolist())


@pytest.mark.parametrize(
    "options",
    [
        {"steps": every(3, 0.3), "equalities": ([1, 1, 1], 1)},
        {"steps": every(3, 2e-6), "equalities": ([1, 1, 1], 1.000001)},
        {"at_most": ([0, 1, 2], 1), "equalities": ([1, 1, 1], 1.5)},
        {"at_most": ([0, 1], 1), "levels": {0: [0.5, 1], 1: [0.5, 1]}},
    ],
)
def test_an_empty_region_is_an_error(options):
    with pytest.raises(ValueError, match="empty"):
        et.maximize_gain(et.Box([0] * 3, [1] * 3, **options), 2, noise=1)


def test_at_most_counts_from_the_stated_bound_not_the_implied_one():
    box = et.Box([0] * 3, [1] * 3, at_most=([0, 1, 2], 1), inequalities=([-1, 0, 0], -0.5))
    points = et.maximize_gain(box, 2, kernel=et.kernels.RBF(1.0), **QUICK).points
    assert sorted(points.round(decimals=9).tolist()) == [[0.5, 0, 0], [1, 0, 0]]


SMALL = [
    {"steps": {0: 0.25, 1: 0.5, 2: 1}},
    {"steps": every(3, 0.2), "equalities": ([1, 1, 1], 1)},
    {"steps": every(3, 0.125), "at_most": ([0, 1, 2], 1)},
    {"steps": {0: 0.3, 1: 0.2}, "levels": {2: [0, 0.4]}, "inequalities": ([2, 1, -1], 0.8)},
    {"steps": every(3, 0.5), "at_most": ([0, 2], 1), "constraint": lambda x: x.norm(dim=1) - 1.2},
]


@pytest.mark.parametrize("limits", SMALL)
def test_listing_misses_nothing(limits):
    expected = listed([0] * 3, [1] * 3, **limits)
    box = region_of(et.Box([0] * 3, [1] * 3, **limits)).tightened()
    assert finite_points(box).tolist() == expected


@pytest.mark.parametrize("filled", [False, True], ids=["steps listed", "steps filled in"])
@pytest.mark.parametrize("limits", SMALL)
def test_an_unlisted_grid_against_exhaustive_search(limits, filled, unlisted, monkeypatch):
    monkeypatch.setattr(
        "eluder_torch._design.bounds.box_bound._FEW_COMBINATIONS", 0 if filled else 4096
    )
    spec, rows = Spec("rbf", 1.5), listed([0] * 3, [1] * 3, **limits)
    box, best = et.Box([0] * 3, [1] * 3, **limits), oracles.best_gain(spec.gram(rows), 1, 3, True)
    design = et.maximize_gain(
        box, 3, kernel=spec.kernel(), noise=1, replace=True, restarts=1, certify=True
    )
    assert 0.99 * best <= design.gain <= best + 1e-9
    assert best <= design.upper_bound < 3 * math.log(2)
    assert all(row in rows for row in [*design.points.tolist(), *design.continuous.points.tolist()])


@pytest.mark.slow
def test_brackets_on_an_unlisted_grid_hold(unlisted, monkeypatch):
    """The continuous box has a longer sequence and a larger critical gain than its two ends."""
    monkeypatch.setattr("eluder_torch._design.bounds.box_bound._FEW_COMBINATIONS", 0)
    spec, box = Spec("rbf", 0.3), et.Box([0], [1], steps={0: 1})
    gram = spec.gram([[0.0], [1.0]])
    bracket = et.critical_gain(box, kernel=spec.kernel(), noise=1, c=0.5)
    assert bracket.lower <= oracles.critical_gain(gram, 1, 0.5) <= bracket.upper
    found = et.eluder_dimension(et.RKHSBall(spec.kernel()), box, epsilon=0.5)
    assert found.lower == 2 <= found.upper
    assert sorted(found.points.flatten().tolist()) == [0, 1]


def test_the_dimension_under_at_most():
    box = et.Box([0] * 3, [1] * 3, at_most=([0, 1, 2], 1))
    found = et.eluder_dimension(et.RKHSBall(), box, epsilon=1.5, restarts=0)
    assert 3 <= found.lower <= found.upper
    assert (found.points > 0).sum(1).max() == 1


def test_a_start_may_be_rounded_but_not_between_steps():
    box = et.Box([0], [1], steps={0: 0.1})
    with pytest.raises(ValueError, match=r"nearest step is 0\.3\. "):
        et.maximize_gain(box, 2, start=[[0.31]], **QUICK)
    for start in ([[3 * 0.1]], torch.tensor([[0.3]])):
        assert box.contains(et.maximize_gain(box, 2, start=start, **QUICK).points).all()


def test_a_start_on_a_given_point_moves_off_it():
    options = {"kernel": et.kernels.RBF(0.3), "given": [[0.5]], "start": [[0.5]]}
    assert et.maximize_gain(et.Box([0], [1]), 1, **options, **QUICK).points.item() in (0, 1)


@pytest.mark.parametrize("options", [{"steps": {0: 0.5}}, {"at_most": ([0], 1)}, {"log": [0]}])
def test_point_set_refuses_what_it_cannot_keep(options):
    with pytest.raises(ValueError, match="maximize_gain"):
        et.PointSet([[1.5]], et.Box([1], [2], **options))


def test_design_module_steps_on_the_log_scale_and_refuses_steps():
    with pytest.raises(ValueError, match="maximize_gain"):
        et.training.DesignModule(et.Box([0], [1], steps={0: 0.5}), 2, noise=1)
    module = et.training.DesignModule(et.Box([1e-6], [1e6], log=[0]), 3, kernel=DECADES, noise=0.01)
    optimizer = module.configure_optimizers()
    for _ in range(100):
        optimizer.zero_grad()
        (-et.information_gain(module(), kernel=DECADES, noise=0.01)).backward()
        optimizer.step()
    assert sorted(module.points.log10().flatten().tolist()) == approx([-6, 0, 6], abs=1)
