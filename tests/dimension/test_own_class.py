"""A user's class that has only `width`, and the built-in classes' answers to the same question."""

import dataclasses
import itertools
import math

import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch import theory

import oracles
from oracles import Spec, f64, rand


class Steps(et.FunctionClass):
    """Any value in [0, 1] on each of [0, 1), [1, 2), …: the dimension is the number of cells."""

    def width(self, x, given, epsilon):
        seen = (x.floor() == given.floor().T).sum(1).double()
        return (epsilon / seen.sqrt()).clamp_max(1)


class Answering(et.FunctionClass):
    def __init__(self, answer):
        self.answer = answer

    def width(self, x, given, epsilon):
        return self.answer(x, given, epsilon)


LINES = Answering(lambda x, given, epsilon: et.width(x, given=given, epsilon=epsilon))


def test_a_pool_gets_a_bracket_and_a_box_a_lower_bound():
    pool = et.eluder_dimension(Steps(), [0.1, 0.2, 0.2, 1.5, 3.5], epsilon=0.5)
    assert (pool.lower, pool.upper, pool.certificate, pool.verify()) == (3, 4, "pool size", True)
    assert (pool.indices.tolist(), pool.witness.widths.tolist()) == ([0, 3, 4], [1, 1, 1])
    box = et.eluder_dimension(Steps(), et.Box([0], [4.9]), epsilon=0.5, restarts=1)
    assert (box.lower, box.upper, box.indices, box.verify()) == (5, math.inf, None, True)
    assert et.eluder_dimension(Steps(), rand(0, 1), epsilon=0.5).upper == 0
    assert et.eluder_dimension(Steps(), [0.5], epsilon=1).lower == 0
    late = et.eluder_dimension(Steps(), [0.5], epsilon=0.5, time_limit=0)
    assert (late.lower, late.upper, late.timed_out) == (0, 1, True)


def test_every_step_is_independent_and_ties_are_not():
    x = rand(25, 2)
    found = et.eluder_dimension(LINES, torch.cat([x, -x]), epsilon=0.3, restarts=2)
    assert len((found.indices % 25).unique()) == found.lower
    gram = Spec("features").gram(found.points)
    for count in range(1, found.lower + 1):
        assert oracles.scanned_width(gram[:count, :count], 0.3, 1.0) > 0.3
    assert found.lower >= 0.8 * et.eluder_dimension(et.RKHSBall(), x, epsilon=0.3).lower


def test_saving_loading_and_rechecking(tmp_path):
    found = et.eluder_dimension(Steps(), [0.1, 0.2, 1.5], epsilon=0.5)
    found.save(path := tmp_path / "found.pt")
    loaded = et.EluderDimension.load(path, Steps())
    assert (repr(loaded), loaded.points.tolist()) == (repr(found), [[0.1], [1.5]])
    assert not dataclasses.replace(found, points=f64([[0.1], [0.2]])).verify()
    with pytest.raises(ValueError, match="not the one that was measured"):
        et.EluderDimension.load(path, LINES)
    with pytest.raises(TypeError, match="measured on a FunctionClass"):
        et.EluderDimension.load(path, et.RKHSBall())
    with pytest.raises(TypeError, match="names no functions"):
        found.witness([[0.1]])
    torch.save({k: v for k, v in torch.load(path, weights_only=True).items() if k != "upper"}, path)
    with pytest.raises(ValueError, match="has no 'upper'"):
        et.EluderDimension.load(path, Steps())


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda x: None, "must hold real numbers"),
        (lambda x: x, r"shape \(2, 1\)"),
        (lambda x: 1.0, r"shape \(\)"),
        (lambda x: x[:, 0] > 0, "torch.bool"),
        (lambda x: -x[:, 0], r"\[0\] is -1"),
        (lambda x: x[:, 0] * math.nan, "is nan"),
        (lambda x: x[:, 0], "at a point of given"),
    ],
)
def test_bad_widths_are_named(answer, message):
    with pytest.raises((TypeError, ValueError), match=rf"Answering\.width.*{message}"):
        et.eluder_dimension(Answering(lambda x, *_: answer(x)), [1, 2], epsilon=0.5)


def test_what_needs_more_than_a_width_says_so():
    kind, x, sizes = Steps(), rand(5, 1), {"steps": 100, "horizon": 2, "lipschitz": 1}
    bare = theory.Family(kind, x, 1, 0.1)
    for call in (
        lambda: theory.log_covering_number(kind, x, alpha=0.1),
        lambda: theory.kolmogorov_dimension(kind, x),
        lambda: theory.psrl_regret_bound(bare, bare, **sizes),
        lambda: theory.ConfidenceSet(kind, x, x, beta=1),
        lambda: et.agents.FLSVI(et.envs.RiverSwim(), function_class=kind),
    ):
        with pytest.raises(TypeError, match="is a Steps, and its width alone does not give"):
            call()
    with pytest.raises(TypeError, match="Define width"):
        et.eluder_dimension(et.FunctionClass(), x, epsilon=0.5)
    assert theory.eluder_bound(kind, x, epsilon=0.5).value == 5
    told = theory.Family(kind, x, 1, 0.1, log_cover=3.0)
    assert theory.psrl_regret_bound(told, told, **sizes).value < math.inf


@pytest.mark.parametrize(
    ("kind", "power", "least"),
    [
        (et.RKHSBall(), 1, 0.999),
        (et.LinearClass(outputs=2, norm="spectral"), 1, 0.999),
        (et.QuadraticClass(), 2, 0.999),
        (et.GeneralizedLinearClass(lambda z: z, (1, 1)), 1, 0.95),
        (et.NetworkClass(torch.nn.Linear(3, 1, bias=False)), 1, 0.95),
    ],
)
def test_built_in_widths(kind, power, least):
    x = rand(3, 3)
    gram = ((x @ x.T) ** power).numpy()
    right = oracles.scanned_width(gram, 0.3, 1.0)
    assert least * right <= kind.width(x[2:], x[:2], 0.3).item() <= 1.001 * right
    assert kind.width(x[:1], None, 0.3).item() == approx(2 * gram[0, 0] ** 0.5, rel=1 - least)
    assert kind.width(x[:0], x, 0.3).shape == (0,)
    with pytest.raises(ValueError, match="given has shape"):
        kind.width(x, x[:, :2], 0.3)


def test_a_tables_width_is_its_definition():
    values = rand(9, 4, 2)
    gaps = [(f - g).norm(dim=-1) for f, g in itertools.product(values, repeat=2)]
    right = torch.stack([gap for gap in gaps if gap[[0, 1, 1]].norm() <= 0.8]).amax(0)
    torch.testing.assert_close(et.FiniteClass(values).width(range(4), [0, 1, 1], 0.8), right)
