import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eluder_torch as et
from eluder_torch._design import critical

import oracles
from oracles import Spec, point_sets, rand, specs


@pytest.mark.slow
@settings(max_examples=25)
@given(
    specs, point_sets(2, 4), st.sampled_from([0.3, 2.0]), st.sampled_from([0.6, 1.1]), st.booleans()
)
def test_against_brute_force(spec, x, noise, c, enumerate_all):
    with pytest.MonkeyPatch.context() as patch:
        if not enumerate_all:
            patch.setattr(critical, "enumeration_work", lambda *_: math.inf)
        found = et.critical_gain(x, kernel=spec.kernel(), noise=noise, c=c)
    assert found.lower <= oracles.critical_gain(spec.gram(x), noise, c) <= found.upper
    assert found.exact or not enumerate_all


@pytest.mark.parametrize("c", [0.5, 1e-3])
def test_orthogonal_rows_share_their_repeats_evenly(c):
    def best(k):
        return sum(math.log1p((k + i) // 3) for i in range(3))

    right = next(k for k in itertools.count(1) if best(k) <= c * k)
    found = et.critical_gain(torch.eye(3), noise=1, c=c)
    assert (found.lower, found.upper) == (right, right)


def test_a_tie_is_left_open():
    found = et.critical_gain(torch.eye(2), noise=1, c=math.log(2) * (1 + 1e-15))
    assert found.lower == 1
    assert found.upper >= 1


@pytest.mark.slow
def test_a_box_holds_every_pool_in_it():
    options = {"kernel": Spec("rbf", 0.3).kernel(), "noise": 0.1, "c": 0.8}
    box = et.critical_gain(et.Box([0], [1]), **options)
    assert et.critical_gain(torch.linspace(0, 1, 41), **options).lower <= box.upper <= box.lower + 1


def test_no_time_and_no_points():
    spec, x = Spec("rbf"), rand(3, 2)
    found = et.critical_gain(x, kernel=spec.kernel(), noise=0.3, c=0.6, time_limit=0)
    assert found.timed_out
    assert found.lower <= oracles.critical_gain(spec.gram(x), 0.3, 0.6) <= found.upper
    assert et.critical_gain(x[:0], noise=1, c=1).upper == 1
