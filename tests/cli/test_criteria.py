"""--criterion, --model, quotas and places, against closed forms and exhaustive search."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from matplotlib.axes import Axes
from pytest import approx

from eluder_torch._cli.inputs.source import load_source
from eluder_torch._cli.inputs.targets import choose_targets
from eluder_torch._cli.options import parse

import oracles
from oracles import Spec, rand

RBF = "--kernel rbf --lengthscale 0.5 --noise 0.1"


def save(header, rows, name="t.csv", delimiter=","):
    Path(name).write_text("\n".join(delimiter.join(map(str, row)) for row in [header, *rows]))


def mean_variance(gram, picks, noise):
    solved = np.linalg.solve(gram[np.ix_(picks, picks)] + noise * np.eye(len(picks)), gram[picks])
    return np.diag(gram - gram[:, picks] @ solved).mean()


def test_the_least_variance_over_all_rows_within_quotas(eluder):
    x, plates = rand(10, 2).numpy(), ["old", *"AaABBBCCC"]
    save(["x", "y", "plate"], [[*point, plate] for point, plate in zip(x, plates, strict=True)])
    found = eluder.json(
        f"design t.csv --size 3 {RBF} --criterion variance --existing plate=old "
        "--quota-column plate --quota 2 --quota a=0"
    )
    gram = Spec("rbf").gram(x)
    allowed = [p for p in oracles.designs(10, 3) if min(p) > 3 and min(p) < 7 <= max(p)]
    best = min(allowed, key=lambda picks: mean_variance(gram, [0, *picks], 0.1))
    assert (sorted(found["indices"]), found["criterion"]) == (best, "variance_gain")
    assert found["mean_variance"] == approx(mean_variance(gram, [0, *best], 0.1))
    assert "the variance is averaged over all 10 rows" in found["notes"]
    assert found["how_good"].startswith("no design within the same limits is better")
    assert "old: 1" in (
        summary := eluder.text("design t.csv --size 4 --quota-column plate --quota 1")
    )
    assert "B: 1, C: 1" in summary


@pytest.mark.parametrize("criterion", ["gain", "variance"])
def test_the_sentence_is_true_of_a_search_cut_short(eluder, criterion):
    x = np.sort(rand(12).numpy())
    save(["x"], x[:, None])
    line = f"design t.csv --size 4 --model quadratic --criterion {criterion}"
    found = eluder.json(line, "--time-limit", "1e-9")
    terms = np.vander(x, 3)

    def merit(picks):
        moments = terms[picks].T @ terms[picks]
        if criterion == "gain":
            return np.linalg.det(moments) ** (1 / 3)
        return 1 / np.trace(np.linalg.solve(moments, terms.T @ terms))

    truth = merit(found["indices"]) / max(map(merit, oracles.designs(12, 4)))
    claimed = found["d_efficiency" if criterion == "gain" else "i_efficiency"]
    assert claimed <= truth + 1e-4
    assert f"more than {math.ceil(1000 * (1 - claimed)) / 10:g}% below" in found["how_good"]


@pytest.mark.parametrize("noise", [0.1, 100])
def test_the_prior_does_not_raise_a_d_efficiency(eluder, noise):
    x = np.linspace(-1, 1, 5)
    save(["x"], x[:, None])
    line = "design t.csv --size 3 --model quadratic --outputscale 0.01"
    found = eluder.json(f"{line} --noise {0.01 * noise}")
    assert ("d_efficiency" in found) == (noise < 1)
    moments = np.vander(x[found["indices"]], 3).T @ np.vander(x[found["indices"]], 3) / noise
    share = (np.linalg.det(moments) / np.linalg.det(np.eye(3) + moments)) ** (1 / 3)
    assert found.get("d_efficiency", share) == approx(share)


@pytest.mark.slow
def test_every_run_of_many_factors_is_drawn(eluder, monkeypatch):
    drawn, imshow = [], Axes.imshow
    monkeypatch.setattr(Axes, "imshow", lambda *a, **k: drawn.append(a[1]) or imshow(*a, **k))
    factors = "".join(f"  f{i}: {{levels: [0, {10**i}]}}\n" for i in range(6))
    Path("f.yaml").write_text(f"factors:\n{factors}")
    found = eluder.json("design f.yaml --size 2 --out o")
    assert drawn[0] == approx(np.array(found["points"]) / 10 ** np.arange(6))


@pytest.mark.slow
def test_the_i_optimal_quadratic_design_in_the_users_units(eluder):
    Path("f.yaml").write_text("factors: {heat: {min: 100, max: 300}}")
    found = eluder.json("design f.yaml --size 8 --model quadratic --criterion variance")
    runs = [100] * 2 + [200] * 4 + [300] * 2
    assert sorted(heat for (heat,) in found["points"]) == approx(runs, abs=2)
    assert found["mean_variance"] / found["noise"] == approx(4 / 15, rel=0.02)
    assert "an even sample of 1,000 points" in found["notes"][0]


@pytest.mark.slow
def test_a_mixtures_targets_are_spread_evenly(eluder):
    shares = "".join(f"  {name}: {{min: 0, max: 1}}\n" for name in "abcde")
    Path("f.yaml").write_text(f"factors:\n{shares}constraints: [a + b + c + d + e = 1]")
    options = parse(["design", "f.yaml", "--size", "1", "--criterion", "variance"])
    targets = choose_targets(load_source(options), None, options).numpy()
    assert targets.sum(1) == approx(1)
    assert (targets**2).mean(0) == approx(1 / 15, rel=0.1)  # of Beta(1, 4)


@pytest.mark.slow
def test_scheffes_model_on_a_lattice(eluder):
    grid = [p for p in itertools.product(range(0, 101, 25), repeat=3) if sum(p) == 100]
    save("abc", grid)
    found = eluder.json("design t.csv --size 6 --model scheffe --out o")
    assert sorted(map(tuple, found["points"])) == [p for p in grid if set(p) <= {0, 50, 100}]
    assert eluder.json("design t.csv --size 6 --kernel o/kernel.yaml")["model_terms"] == 6
    _, out, err = eluder.run("design t.csv --size 5 --model scheffe")
    assert ("can estimate only 5" in err, "cannot estimate every term" in out) == (True, True)


@pytest.mark.parametrize(("flag", "scale"), [("", 1), ("--outputscale 4", 4)])
def test_a_table_of_categories_alone(eluder, flag, scale):
    rows = np.array(list(itertools.product(["KOH", "none"], ["DMF", "THF", "sum"])))
    save(["base", "solvent"], rows, delimiter=";")
    assert "--categorical" in eluder.error("design t.csv --size 3")
    found = eluder.json(f"design t.csv --size 3 --noise 0.1 --categorical base,solvent {flag}")
    summary = eluder.text(f"design t.csv --size 1 --categorical base,solvent {flag}")
    assert ("4 * Categorical" in summary, "RBF" in summary) == (scale == 4, False)
    gram = scale * 0.5 ** (rows[:, None] != rows).sum(-1)
    assert (found["gain"], found["rows_used"]) == (approx(oracles.best_gain(gram, 0.1, 3)), 6)


def test_places_across_the_date_line(eluder):
    save(["Longitude", "lat (deg)"], [[179.5, 0], [-179.5, 0]])
    line = "design t.csv --size 2 --noise 0.1 --kernel geographic"
    scaled = math.sqrt(5) * 111.194 / 200
    near = (1 + scaled + scaled**2 / 3) * math.exp(-scaled)
    gain = eluder.json(line, "--lengthscale", "200")["gain"]
    assert gain == approx(oracles.gain(np.array([[1, near], [near, 1]]), 0.1), rel=1e-5)
    assert eluder.json(line)["kernel"]["lengthscale"] == approx(111.194 / 2, rel=1e-5)
    assert "--min-spacing would treat degrees" in eluder.error(line, "--min-spacing", "1")
    assert eluder.json("design t.csv --size 2 --noise 0.1")["gain"] == eluder.json(line)["gain"]
    assert "--kernel geographic" in eluder.json("design t.csv --size 1 --lengthscale 1")["notes"][0]


@pytest.mark.slow
def test_a_log_factor_is_seen_in_decades_and_keeps_its_bound(eluder):
    Path("f.yaml").write_text("factors: {dose: {min: 1e-6, max: 1e6, log: true}}")
    found = eluder.json("design f.yaml --size 5 --kernel rbf --lengthscale 2 --noise 0.01 --out o")
    gram = Spec("rbf").gram(np.log10(found["points"]) / 4)
    assert 22.605 <= found["gain"] == approx(oracles.gain(gram, 0.01))
    assert found["gain"] <= found["upper_bound"] <= 5 * math.log(101) + 1e-6
    Path("zero.csv").write_text("dose\n0\n")
    line = "design f.yaml --size 1 --kernel o/kernel.yaml --given zero.csv"
    assert "row 2, column 'dose': this factor is on a log scale" in eluder.error(line)
