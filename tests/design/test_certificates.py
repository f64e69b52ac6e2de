"""The certificates that know a design's size: sound on every small case, and tight on real ones."""

import itertools
import math

import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._design.arguments import gain_problem
from eluder_torch._design.bounds.rank_aware import RankAware
from eluder_torch._design.search import pool_search

import small_designs
from oracles import f64


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 60, 20))
def test_no_bound_is_below_the_exhaustive_optimum(first):
    sources = {source for seed in range(first, first + 20) for source in small_designs.check(seed)}
    assert {"relaxation", "rank-aware", "linx", "complement", "enumeration"} <= sources


def test_the_rank_aware_plane_lies_above_designs_of_every_size():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(7, 9))
    pool = gain_problem(rows, None, 0.3, torch.Generator()).pool
    for total in (0.4, 1, 2.5, 4, 30):
        weights = f64(rng.dirichlet(np.ones(7))) * total
        at = RankAware(pool, weights, pool.criterion.factors(pool, 0)[0])
        slopes = at.sensitivity_bound(pool) / 0.3 + at.per_pick
        assert at.offset() + (weights @ slopes).item() == approx(at.value)
        for size in range(5):
            for picks in map(list, itertools.combinations_with_replacement(range(7), size)):
                gain = np.linalg.slogdet(np.eye(size) + rows[picks] @ rows[picks].T / 0.3)[1]
                assert gain <= at.offset() + slopes[picks].sum().item()


@pytest.mark.slow
def test_few_points_of_a_pool_of_high_rank():
    digits = et.datasets.digits().points[:600].double()
    design = et.maximize_gain(digits / digits.norm(dim=1, keepdim=True), 20, noise=0.01, restarts=0)
    assert design.certificate == "rank-aware"
    assert design.upper_bound < 74.9  # an independent prototype gave 74.78; the plain one is 89.74


@pytest.mark.parametrize(
    "limits",
    [
        {"given": np.random.default_rng(1).random((4, 2))},
        {"noise": np.random.default_rng(2).uniform(0.005, 0.02, 150)},
        {"forbidden": list(range(0, 150, 2))},
        {"quotas": (np.arange(150) % 5, {0: 1, 1: 0})},
        {"replace": True},
        {"memory_limit": 8e6},
    ],
    ids=lambda limits: next(iter(limits)),
)
def test_it_serves_under_each_limit(limits):
    pool = np.random.default_rng(0).random((150, 2))
    options = {"kernel": et.kernels.Matern(0.3), "noise": 0.01, "restarts": 0, **limits}
    design = et.maximize_gain(pool, 12, **options)
    assert design.certificate == "rank-aware"
    assert design.efficiency > 0.96


@pytest.mark.slow
def test_it_extends_to_a_box():
    model = {"kernel": et.kernels.RBF(0.15), "noise": 0.01}
    design = et.maximize_gain(et.Box([0], [1]), 5, **model, certify=True)
    assert design.certificate == "rank-aware"
    assert design.gain <= design.upper_bound < 5 * math.log(101) - 0.01


def test_most_of_a_pool(monkeypatch):
    monkeypatch.setattr(pool_search, "enumeration_work", lambda *_: math.inf)
    pool = np.random.default_rng(0).random((40, 2))
    design = et.maximize_gain(pool, 38, kernel=et.kernels.Matern(0.3), noise=0.01, restarts=0)
    r = 5**0.5 * np.linalg.norm(pool[:, None] - pool, axis=-1) / 0.3
    whole = np.eye(40) + (1 + r + r * r / 3) * np.exp(-r) / 0.01
    kept = (np.delete(range(40), pair) for pair in itertools.combinations(range(40), 2))
    best = max(np.linalg.slogdet(whole[np.ix_(rows, rows)])[1] for rows in kept)
    assert design.certificate in ("complement", "linx")
    assert best <= design.upper_bound < 1.001 * best


@pytest.mark.slow
def test_it_tightens_the_critical_gain():
    # Orthogonal rows have γ_k = k·log 3 up to k = 20; the 21st repeats one, and adds log 5/3.
    c = math.log(3) - 0.01
    bracket = et.critical_gain(torch.eye(20) * 2**0.5, noise=1, c=c)
    assert bracket.lower <= 21 <= bracket.upper
    rows = np.random.default_rng(0).random((200, 6))
    bracket = et.critical_gain(rows, kernel=et.kernels.RBF(0.7), noise=0.01, c=4.0)
    assert bracket.upper < 1.5 * bracket.lower


def test_a_time_limit_of_nothing_still_gives_a_bound():
    pool = np.random.default_rng(0).random((60, 2))
    design = et.maximize_gain(pool, 30, kernel=et.kernels.RBF(0.2), noise=0.01, time_limit=0)
    assert design.timed_out
    assert design.gain < design.upper_bound <= 30 * math.log(101) * (1 + 1e-9)
