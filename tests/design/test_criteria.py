"""`optimal_design` on the layers and on users' own functions, against exhaustive search."""

import itertools
import math

import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et

from oracles import f64

SQUARE = et.Box([0, 0], [1, 1])
CORNERS = [[0, 0], [0, 1], [1, 0], [1, 1]]


def maximin(x):
    return torch.pdist(x).min()


def maximin_in_numpy(x):
    pairs = itertools.combinations(x.numpy(), 2)
    return min(float(np.linalg.norm(a - b)) for a, b in pairs)


def draw(seed, *shape):
    return f64(np.random.default_rng(seed).random(shape))


@pytest.mark.parametrize("criterion", [maximin, maximin_in_numpy])
def test_the_maximin_design_of_a_square_is_its_corners(criterion):
    design = et.optimal_design(criterion, SQUARE, 4, restarts=1)
    assert sorted(design.points.tolist()) == CORNERS
    assert (design.gain, design.upper_bound, design.certificate) == (1, math.inf, "none")
    assert not design.exact
    assert design.increments.isnan().all()


def test_a_kink_inside_the_box():
    design = et.optimal_design(maximin, SQUARE, 5, restarts=3)  # the corners and the centre
    assert design.gain == approx(math.sqrt(0.5), abs=1e-3)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: v.item()], ids=["gradient", "none"])
def test_a_negative_function_in_which_order_matters(wrap):
    goal = f64([[0.3, 0.6], [0.9, 0.2], [0.5, 0.5]])
    design = et.optimal_design(
        lambda x: wrap(-(x - goal).square().sum() - 2), SQUARE, 3, restarts=0
    )
    assert design.points == approx(goal, abs=2e-3)
    assert design.gain == approx(-2, abs=1e-5)


def test_a_determinant_that_is_singular_on_most_starts():
    def cubic(x):
        features = x ** torch.arange(4)
        return torch.logdet(features.T @ features)

    design = et.optimal_design(cubic, et.Box([-1], [1]), 4, restarts=0)
    assert sorted(design.points[:, 0].tolist()) == approx([-1, -0.447214, 0.447214, 1], abs=1e-3)


LIMITS = {
    "none": {},
    "forbidden": {"forbidden": [0, 3, 4, 9]},
    "spacing": {"min_spacing": 0.3, "given": [[0.5, 0.5]]},
    "budget": {"costs": draw(7, 14) + 0.2, "budget": 1.6},
    "replace": {"replace": True},
}


def allowed_designs(pool, size, forbidden=(), min_spacing=0, given=(), replace=False, **money):
    choose = itertools.combinations_with_replacement if replace else itertools.combinations
    for count in range(1 if money else size, size + 1):
        for picks in map(list, choose(sorted(set(range(len(pool))) - set(forbidden)), count)):
            points = [*pool[picks].tolist(), *given]
            apart = all(
                math.dist(*pair) >= min_spacing for pair in itertools.combinations(points, 2)
            )
            if apart and (not money or money["costs"][picks].sum() <= money["budget"]):
                yield picks


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
def test_a_function_under_each_limit(limits, seed):
    pool, towns, shapes = draw(seed, 14, 2), draw(seed + 10, 30, 2), set()

    def coverage(x):
        shapes.add(tuple(x.shape))
        return -(towns[:, None] - x).norm(dim=-1).amin(1).mean()

    design = et.optimal_design(coverage, pool, 3, restarts=30, **limits)
    assert "budget" in limits or shapes == {(3, 2)}
    options = list(allowed_designs(pool, 3, **limits))
    assert sorted(design.indices.tolist()) in options
    assert design.gain == approx(max(coverage(pool[picks]).item() for picks in options))
    assert design.upper_bound == math.inf


def test_a_function_on_a_constrained_box():
    box = et.Box([0] * 3, [1] * 3, equalities=([1, 1, 1], 1))
    design = et.optimal_design(maximin, box, 3, restarts=0, min_spacing=0.1)
    assert box.contains(design.points).all()
    assert design.gain == approx(math.sqrt(2))


@pytest.mark.slow
@pytest.mark.parametrize("memory_limit", [None, 3e6])
def test_a_function_on_a_large_pool(memory_limit):
    pool = draw(0, 30_000, 1)
    design = et.optimal_design(maximin, pool, 3, restarts=1, memory_limit=memory_limit)
    assert design.gain == approx(0.5, abs=2e-3)
    assert torch.equal(pool[design.indices], design.points)


@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
@pytest.mark.parametrize("targeted", [False, True])
def test_layers_keep_their_certificates(targeted, limits):
    pool, model = draw(1, 14, 2), {"kernel": et.kernels.Matern(0.4), "noise": 0.05}
    layer = et.TargetGain(draw(2, 5, 2), **model) if targeted else et.InformationGain(**model)
    design = et.optimal_design(layer, pool, 3, **limits)
    options = allowed_designs(pool, 3, **limits)
    best = max(layer(pool[picks], limits.get("given")).item() for picks in options)
    assert design.gain == approx(best)
    assert design.exact


def test_a_layer_that_was_changed_loses_its_certificate():
    class Penalised(et.InformationGain):
        def forward(self, x):
            return super().forward(x) - 100 * x.sum()

    hooked = et.InformationGain(noise=1.0)
    hooked.register_forward_hook(lambda layer, inputs, gain: gain - 100 * inputs[0].sum())
    for layer in (Penalised(noise=1.0), lambda x: hooked(x)):
        design = et.optimal_design(layer, [[3.0], [1.0], [2.0]], 1, restarts=0)
        assert design.gain == approx(math.log(2) - 100)
        assert design.upper_bound == math.inf


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("domain", [[[3.0], [1.0], [2.0]], et.Box([1], [3])])
def test_a_hook_does_not_silently_cost_a_layer_its_bound(register, domain):
    layer = et.InformationGain(noise=1.0)
    handle = getattr(layer, register)(lambda *_: None)
    with pytest.raises(ValueError, match=r"forward hook.*Remove the hook"):
        et.optimal_design(layer, domain, 1)
    handle.remove()
    assert et.optimal_design(layer, domain, 1).upper_bound == approx(math.log(10))


def test_given_reaches_a_function_that_takes_it():
    def augmenting(x, given):
        return maximin(torch.cat([x, given]))

    design = et.optimal_design(augmenting, SQUARE, 1, given=CORNERS, restarts=0)
    assert design.points.tolist() == [approx([0.5, 0.5], abs=1e-3)]


def test_a_function_gets_its_own_copy_in_the_dtype_of_the_pool():
    pool, weights = torch.tensor(CORNERS, dtype=torch.float32), torch.tensor([1.0, 2.0])
    design = et.optimal_design(lambda x: (x.mul_(2) @ weights).sum(), pool, 2, restarts=2)
    assert (sorted(design.indices.tolist()), design.gain) == ([1, 3], 10)
    assert pool.tolist() == CORNERS


@pytest.mark.slow
def test_the_same_seed_gives_the_same_design_and_leaves_the_global_generator():
    before = torch.get_rng_state()
    first, second = (et.optimal_design(maximin, SQUARE, 3, restarts=0, seed=4) for _ in range(2))
    assert torch.equal(first.points, second.points)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("criterion", "options", "error", "message"),
    [
        ("gain", {}, TypeError, "criterion is 'gain'"),
        (et.InformationGain, {}, TypeError, "Pass a layer such as"),
        (lambda x: x.sum(0), {}, ValueError, r"shape \(2,\).*one number"),
        (lambda x: None, {}, TypeError, "criterion returns must hold real numbers"),
        (lambda x: math.nan, {}, ValueError, "NaN or -inf"),
        (lambda x: 1 / 0, {}, ZeroDivisionError, "division"),
        (maximin, {"given": [[0, 0]]}, TypeError, "given would change nothing"),
        (maximin, {"min_spacing": 2}, ValueError, "min_spacing=2"),
    ],
)
@pytest.mark.parametrize("domain", [CORNERS, SQUARE], ids=["pool", "box"])
def test_bad_criteria(domain, criterion, options, error, message):
    with pytest.raises(error, match=message):
        et.optimal_design(criterion, domain, 2, restarts=0, **options)
