import dataclasses
import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eluder_torch as et
from eluder_torch._dimension.searches.table import FiniteSearch


def brute_force(values, epsilon):
    """Every order at every ε′ that matters: just below a squared gap. In exact arithmetic."""
    exact = np.vectorize(Fraction)(np.atleast_3d(values))
    gaps = [((f - g) ** 2).sum(-1) for f, g in itertools.combinations(exact, 2)]

    def longest_below(level):
        @functools.cache
        def longest(seen):
            alive = [gap for gap in gaps if sum(gap[i] for i in seen) < level]
            options = {x for gap in alive for x in range(len(gap)) if gap[x] >= level}
            return max((1 + longest(seen | {x}) for x in options), default=0)

        return longest(frozenset())

    levels = {level for gap in gaps for level in gap if level > Fraction(epsilon) ** 2}
    return max(map(longest_below, levels), default=0)


@st.composite
def tables(draw):
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    shape = draw(st.integers(1, 5)), draw(st.integers(1, 6)), draw(st.integers(1, 2))
    return (
        generator.integers(0, 4, shape).astype(float)
        if draw(st.booleans())
        else generator.normal(size=shape)
    )


@settings(max_examples=80)
@given(tables(), st.sampled_from([0.1, 1.0, 2.0]), st.booleans())
def test_against_brute_force(values, epsilon, with_greedy):
    with pytest.MonkeyPatch.context() as patch:
        if not with_greedy:
            patch.setattr(FiniteSearch, "_greedy", lambda self, level: self._named([], [], level))
        found = et.eluder_dimension(et.FiniteClass(values), epsilon=epsilon)
    assert found.lower == found.upper == brute_force(values, epsilon)
    assert found.verify()


def test_a_larger_epsilon_can_give_a_longer_sequence():
    found = et.eluder_dimension(et.FiniteClass([[0, 0], [2, 1], [1, 3]]), epsilon=0.5)
    assert (found.lower, found.upper) == (2, 2)
    assert 1 <= found.epsilon_used < 2
    assert not dataclasses.replace(found, epsilon_used=0.5).verify()
    assert not dataclasses.replace(found, epsilon=2.5).verify()


def test_proposition_1_is_tight_for_indicators():
    found = et.eluder_dimension(et.FiniteClass(np.eye(51, 50)), epsilon=0.5)
    assert (found.lower, found.upper, found.capped_by_pool, found.epsilon_used) == (
        50,
        50,
        True,
        0.5,
    )


@pytest.mark.parametrize("functions", [12, 300])
def test_twenty_points_are_exact(functions):
    found = et.eluder_dimension(et.FiniteClass(torch.randn(functions, 20)), epsilon=0.1)
    assert found.exact
    assert found.verify()


def test_decimal_ties_count_as_ties():
    whole = torch.randint(0, 3, (12, 9)).double()
    scaled = et.eluder_dimension(et.FiniteClass(0.1 * whole + 0.7), epsilon=0.05)
    assert scaled.lower == scaled.upper == brute_force(whole.numpy(), 0.5)
    assert scaled.verify()


def test_beyond_the_exact_search_there_is_a_bracket():
    kind = et.FiniteClass(torch.randn(6, 80))
    found = et.eluder_dimension(kind, epsilon=0.1)
    assert 5 <= found.lower <= found.upper <= math.comb(6, 2)
    assert found.verify()
    late = et.eluder_dimension(kind, epsilon=0.1, time_limit=0)
    assert late.timed_out
    assert late.upper >= found.lower
