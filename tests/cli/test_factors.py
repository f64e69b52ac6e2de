import itertools
import math
from pathlib import Path
from random import Random

import pytest
from pytest import approx

from eluder_torch._cli.inputs.constraints import read_constraints
from eluder_torch._cli.inputs.factors import read_factors

import oracles
from oracles import f64


def write(names, *rules, kind="{min: 0, max: 1}", more=""):
    lines = ["factors:", *(f"  {name}: {kind}" for name in names), more]
    lines += ["constraints:", *(f"  - {rule}" for rule in rules)] if rules else []
    Path("f.yaml").write_text("\n".join(lines), encoding="utf-8")


def inequality(names, rule):
    write(names, rule)
    matrix, right = read_factors(Path("f.yaml"))[0].inequalities
    return [*matrix[0].tolist(), right.item()]


@pytest.mark.slow
def test_names_work_as_typed(eluder):
    write(["Zn (g/L)", "fly ash", "lambda", "µ"], "Zn (g/L) + fly ash + lambda + µ = 1")
    found = eluder.json("design f.yaml --size 4 --kernel linear --noise 0.01")
    assert found["columns"] == ["Zn (g/L)", "fly ash", "lambda", "µ"]
    assert [sum(row) for row in found["points"]] == approx([1] * 4)
    assert found["gain"] == approx(4 * math.log(101))


@pytest.mark.parametrize(
    ("names", "rule", "row"),
    [
        (["Zn", "Zn (g/L)", "L"], "2*(Zn (g/L)-Zn)/4<=L", [-0.5, 0.5, -1, 0]),
        (["fly", "ash", "fly ash"], "fly  ash - ash >= -fly", [-1, 1, -1, 0]),
        (["\u00b5", "T °C"], "\u03bc + 3*T °C <= 1e-1", [1, 3, 0.1]),
        (["2,4-D", "pH=7 buffer", "m^2"], "2,4-D - 2*pH=7 buffer + m^2 <= 2^2", [1, -2, 1, 4]),
        (["x1", "x0", "in"], "x1 + 2*x0 + 3*in <= 1", [1, 2, 3, 1]),
        (["a", "b", "a-b"], "a - b <= 1", [1, -1, 0, 1]),
        (["a", "b", "a-b"], "(a)-b <= 1", [1, -1, 0, 1]),
        (["2-propanol", "Zn", "Zn/Cu"], "2-2-propanol >= Zn/Cu", [1, 0, 1, 2]),
        (["e", "5e", "水"], "5e - 0.05e1*e <= 水", [-0.5, 1, -1, 0]),
    ],
)
def test_names_are_found_wherever_they_stand(eluder, names, rule, row):
    assert inequality(names, rule) == row


def test_an_ambiguous_name_gets_a_message(eluder):
    write(["fly ash", "cement", "fly ash/cement"], "fly ash/cement <= 1")
    message = eluder.error("design f.yaml --size 2")
    assert "ambiguous" in message
    assert "[fly ash] / [cement] <= 1" in message
    assert "[fly ash/cement] <= 1" in message


def test_a_name_that_is_also_a_formula_is_refused(eluder):
    write(["a", "b", "a-b"], "a-b <= 1")
    assert "round brackets" in eluder.error("design f.yaml --size 2")


def test_a_long_constraint(eluder):
    rule = " + ".join(f"{i}*{'ab'[i % 2]}" for i in range(1200))
    assert inequality("ab", f"{rule} <= 1") == [sum(range(0, 1200, 2)), sum(range(1, 1200, 2)), 1]
    assert inequality("ab", "(" * 1200 + "a" + ")" * 1200 + " <= 1") == [1, 0, 1]


@pytest.mark.parametrize(("end", "message"), [("typo", "from 'typo <= 1' on"), ("1", "ambiguous")])
def test_many_ambiguous_names_are_refused_at_once(eluder, end, message):
    pairs = [(f"a{i}", f"b{i}", f"a{i}-b{i}") for i in range(24)]
    write(itertools.chain(*pairs), " + ".join([*(both for *_, both in pairs), f"{end} <= 1"]))
    assert message in eluder.error("design f.yaml --size 2")


def formula(random, depth):
    if depth == 0 or random.random() < 0.2:
        return random.choice(["a", "b", "2", "0.5", "-a", "a^2", "2^-b", "b^2^0.5", "-b^2"])
    text = f"{formula(random, depth - 1)} {random.choice('+-*/')} {formula(random, depth - 1)}"
    return random.choice(["{}", "{}", "({})", "-({})"]).format(text)


def test_formulas_mean_what_they_do_in_python():
    random, a, b = Random(0), 0.7, 1.9
    for _ in range(300):
        sides = [formula(random, 3) for _ in range(3)]
        limits = read_constraints([" >= ".join(sides)], {"a": 0, "b": 1}, 2, Path("f.yaml"))
        try:
            first, second, third = (eval(s.replace("^", "**"), {"a": a, "b": b}) for s in sides)
        except ZeroDivisionError:
            continue
        point, found = f64([a, b]), []
        if "constraint" in limits:
            found += limits["constraint"](point[None])[0].tolist()
        if "inequalities" in limits:
            found += (limits["inequalities"][0] @ point - limits["inequalities"][1]).tolist()
        assert sorted(found) == approx(sorted([second - first, third - second]))


@pytest.mark.slow
def test_steps_log_and_at_most(eluder):
    kind, names = "{min: 0, max: 1, step: 0.1}", ["fly ash", "slag", "lime"]
    more = (
        "  dose: {min: 1e-3, max: 1e3, log: true}\nat_most: {count: 2, of: [fly ash, slag, lime]}"
    )
    write(names, "fly ash + slag + lime = 1", kind=kind, more=more)
    box = read_factors(Path("f.yaml"))[0]
    assert (box.steps, box.log, box.at_most) == ({0: 0.1, 1: 0.1, 2: 0.1}, (3,), ((0, 1, 2), 2))
    for *shares, dose in eluder.json("design f.yaml --size 4")["points"]:
        assert [round(share, 1) for share in shares] == shares
        assert (sum(shares), min(shares), 1e-3 <= dose <= 1e3) == (approx(1), 0, True)


def test_a_stepped_mixture(eluder):
    write("abcdef", "a + b + c + d + e + f = 1", kind="{min: 0, max: 1, step: 0.1}")
    found = eluder.json("design f.yaml --size 6 --kernel linear --noise 0.01")
    assert found["gain"] == approx(6 * math.log(101))


def test_twelve_decades(eluder):
    write(["dose"], kind="{min: 1e-6, max: 1e6, log: true}")
    found = eluder.json("design f.yaml --size 5 --kernel rbf --lengthscale 2 --noise 0.01")
    assert found["gain"] >= 22.605
    decades = sorted(math.log10(dose) for (dose,) in found["points"])
    assert decades == approx([-6, -3, 0, 3, 6], abs=0.1)


def test_categories_only(eluder):
    write(["a"], kind="{categories: [x, y]}", more="  b: {categories: [p, q, r]}")
    found = eluder.json("design f.yaml --size 3 --noise 0.01")
    codes = f64(list(itertools.product(range(2), range(3))))
    gram = 0.5 ** (codes[:, None] != codes).sum(-1).double().numpy()
    assert found["gain"] == approx(oracles.best_gain(gram, 0.01, 3))
    assert [len(set(column)) for column in zip(*found["points"], strict=True)] == [2, 3]


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("{min: 0, max: 1, step: 11}", "", "factor 'fly ash' has step 11"),
        ("{levels: [1, 2], step: 1}", "", "goes with min and max"),
        ("{min: 0, max: 1, log: true}", "", "factor 'fly ash' goes down to 0"),
        ("{min: 1, max: 2, log: 10}", "", "Write true or false"),
        ("{categories: [a], log: true}", "", "no scale"),
        ("{min: 0, max: 1}", "at_most: 2", "keys count, of"),
        ("{min: 0, max: 1}", "at_most: {count: 0.5, of: [fly ash]}", "whole number"),
        ("{min: 0, max: 1}", "at_most: {count: 1, of: [ash]}", "lists 'ash'"),
        ("{min: 0, max: 1}", "constraints: [fly ash + slga <= 1]", "from 'slga <= 1' on"),
        ("{min: 0, max: 1}", "constraints: [fly ash < 1]", "from '< 1' on"),
        ("{min: 0, max: 1}", "constraints: [fly ash + 1]", "compares nothing"),
        ("{min: 0, max: 1}", "constraints: [(fly ash <= 1]", "leaves a bracket open"),
        ("{min: 0, max: 1}", "constraints: [fly ash) <= 1]", "not open"),
        ("{min: 0, max: 1}", "constraints: [fly ash/0 <= 1]", "finite"),
    ],
)
def test_bad_factors(eluder, kind, more, message):
    write(["fly ash"], kind=kind, more=more)
    assert message in eluder.error("design f.yaml --size 2")
