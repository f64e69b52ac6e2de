"""The bound from the closest pair, bursts of steps, and memory limits."""

from unittest import mock

import numpy as np
import pytest
import torch
from allocations import Allocations
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch._design.arguments import gain_problem
from eluder_torch._dimension import upper
from eluder_torch._dimension.searches import walk
from eluder_torch._dimension.searches.ball import usable_candidates
from eluder_torch._dimension.searches.findings import Search
from eluder_torch._util.clock import Clock

import oracles
from oracles import Spec, point_sets, rand, specs


def pool_of(x, epsilon, spec=None):
    kernel, generator = spec and spec.kernel(), torch.Generator().manual_seed(0)
    return gain_problem(x, kernel, (epsilon / 2) ** 2, generator).pool, generator


@pytest.mark.slow
@settings(max_examples=15)
@given(specs, point_sets(3, 6), st.sampled_from([0.05, 0.3, 1.0]))
def test_the_bound_from_the_closest_pair_holds(spec, x, epsilon):
    """Small pools are searched exhaustively, so the certificate is asked for directly."""
    generator, unit = torch.Generator().manual_seed(0), (epsilon / 2) ** 2
    space = gain_problem(x, spec.kernel(), unit, generator)
    pool = space.pool.subset(usable_candidates(space))
    assume(len(pool) > 1)
    gram = spec.gram(pool.points)
    opening = upper.Opening(pool.prior.min().item() / unit, upper.least_pair_determinant(pool))
    for rho in (0.01, 0.15, 3.0):
        pairs = (gram[np.ix_(pair, pair)] for pair in oracles.designs(len(gram), 2))
        assert (
            opening.pair_gain(rho) <= min(oracles.gain(pair, rho * unit) for pair in pairs) + 1e-9
        )
    bound = upper.certified_uppers(space, pool, [0], Search(epsilon, 0, generator, Clock()))[
        "relaxation"
    ]
    assert bound >= oracles.eluder_dimension(gram, epsilon, 1.0, margin=1e-4)


def test_the_closest_pair_tightens_the_bound_on_a_sparse_pool(monkeypatch):
    angles = torch.arange(40, dtype=torch.float64) * torch.pi / 40
    x, options = torch.stack([angles.cos(), angles.sin()], 1), {"epsilon": 0.005, "restarts": 0}
    found = et.eluder_dimension(et.RKHSBall(), x, **options)
    monkeypatch.setattr(upper, "_MOST_PAIRED", 0)
    assert found.lower <= found.upper < et.eluder_dimension(et.RKHSBall(), x, **options).upper


def test_marginal_candidates_are_not_tried_one_by_one():
    pool, generator = pool_of(torch.nn.functional.normalize(rand(5000, 16) - 0.5), 0.5)
    real = walk._Walk._witness
    with mock.patch.object(walk._Walk, "_witness", autospec=True, side_effect=real) as tries:
        assert len(walk.widest_first(pool, generator, Clock())) >= 16
    assert tries.call_count < 500


@pytest.mark.parametrize("spec", [Spec("features"), Spec("rbf", 1.5)])
def test_bursts_of_steps_as_on_a_gpu(spec, monkeypatch):
    x, ball = rand(60, 4), et.RKHSBall(spec.kernel())
    expected = et.eluder_dimension(ball, x, epsilon=0.5, restarts=0)
    monkeypatch.setattr(walk, "queues_work", lambda device: True)
    monkeypatch.setattr(walk, "_BURST", 8)
    found = et.eluder_dimension(ball, x, epsilon=0.5, restarts=0)
    assert found.verify()
    assert found.lower == approx(expected.lower, rel=0.1)
    assert found.theorem_lower == expected.theorem_lower


@pytest.mark.slow
def test_a_bracket_keeps_its_limit():
    x, ball = rand(1000, 1), et.RKHSBall(et.kernels.RBF(3.0))
    with Allocations(x) as allocations:
        found = et.eluder_dimension(ball, x, epsilon=1.0, restarts=0, memory_limit=3.6e6)
    assert allocations.peak < 3.6e6
    assert found.verify()
    assert found.certificate == "relaxation"
    with pytest.raises(et.MemoryLimitError, match="A bracket on 1,000 candidates"):
        et.eluder_dimension(ball, x, epsilon=1.0, memory_limit=1e5)
    with pytest.raises(ValueError, match="memory_limit needs candidates"):
        et.eluder_dimension(ball, et.Box([0], [1]), epsilon=1.0, memory_limit=1e9)


@pytest.mark.parametrize("spec", [Spec("features"), Spec("matern32")])
@pytest.mark.parametrize("measure", [et.width, et.is_independent])
def test_widths_keep_their_limit(measure, spec):
    x, options = rand(3000, 3).numpy(), {"kernel": spec.kernel(), "given": rand(30, 3)}
    with torch.no_grad():
        with Allocations(x) as allocations:
            found = measure(x, **options, epsilon=0.3, memory_limit=3e6)
        np.testing.assert_allclose(found, measure(x, **options, epsilon=0.3), rtol=1e-9)
    assert allocations.peak < 3e6
