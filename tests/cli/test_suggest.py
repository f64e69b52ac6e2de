"""Campaigns through `eluder suggest`, and what it writes."""

import csv
import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from pytest import approx

FACTORS = """factors:
  temp: {min: 20, max: 100}
  dose: {min: 0.01, max: 10, log: true}
  solvent: {categories: [water, ethanol, toluene]}
"""
GRID = "factors: {a: {min: 0, max: 1, step: 0.25}, b: {categories: [x, y]}}"
NEXT = "--results r.csv --target yield --size"
ESTIMATES = ["predicted_mean", "predicted_deviation"]


def read(path, **style):
    with Path(path).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, **style))


def save(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def true_yield(run):
    """At most 90, at 72 degrees and a dose of 0.5 in ethanol."""
    far = ((float(run["temp"]) - 72) / 30) ** 2 + (math.log10(float(run["dose"]) / 0.5) / 1.2) ** 2
    return {"water": 55, "ethanol": 90, "toluene": 35}[run["solvent"]] * math.exp(-far)


def campaign(eluder, domain, seed=0):
    """Five rounds of five. The second run fails, and the seventh never comes back."""
    noise = np.random.default_rng(seed)
    for number in range(5):
        results = "--results r.csv" * bool(number)
        line = f"suggest {domain} {results} --target yield --size 5 --out r.csv --seed {seed}"
        found = eluder.json(line)
        runs = read("r.csv")
        for i, run in enumerate(runs[-5:], 5 * number):
            assert run["yield"] == ""
            run["yield"] = {1: "failed", 6: ""}.get(i, f"{true_yield(run) + noise.normal():.1f}")
        save("r.csv", runs)
    return runs, found


def write_candidates():
    """With a column of the target's name that would mislead, and a note that is a formula."""
    grid = itertools.product(
        range(20, 101, 10), [0.1, 0.2, 0.3, 0.5, 0.8, 1.2, 2], ["water", "ethanol", "toluene"]
    )
    rows = [
        {"id": f"{i:03}", "temp": t, "dose": d, "solvent": s, "yield": -t, "note": "=1+1"}
        for i, (t, d, s) in enumerate(grid)
    ]
    save("c.csv", rows)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["f.yaml", "c.csv --categorical solvent"])
def test_five_rounds_find_the_best_region_and_repeat_nothing(eluder, domain):
    Path("f.yaml").write_text(FACTORS)
    candidates = {row["id"]: row for row in write_candidates()}
    runs, last = campaign(eluder, domain)
    assert len({(run["temp"], run["dose"], run["solvent"]) for run in runs}) == len(runs) == 25
    measured = [run for run in runs if run["yield"] not in ("", "failed")]
    assert true_yield(max(measured, key=lambda run: float(run["yield"]))) > 85
    assert last["columns"] == ["temp", "dose", "solvent"]
    assert (last["runs"]["failed"], last["runs"]["pending"]) == ([3], [8])
    assert last["best"]["outcome"] == max(float(run["yield"]) for run in measured[:18])
    assert [runs[0][name] for name in ESTIMATES] == ["", ""]
    misses = [abs(float(run["predicted_mean"]) - true_yield(run)) for run in runs[-5:]]
    assert np.median(np.divide(misses, last["predicted_deviation"])) < 3
    for run in runs if "id" in runs[0] else ():
        assert (run["temp"], run["note"]) == (str(candidates[run["id"]]["temp"]), "'=1+1")


@pytest.mark.slow
def test_minimizing_mirrors_maximizing_whatever_the_order_of_rows(eluder):
    Path("f.yaml").write_text("factors: {x: {min: 0, max: 10}}")
    runs = [{"x": x, "yield": 1e6 + (x - 7) ** 2} for x in (0, 2, 4, 5, 9, 10)]
    save("r.csv", runs)
    low = eluder.json(f"suggest f.yaml {NEXT} 1 --minimize")
    assert low == eluder.json(f"suggest f.yaml {NEXT} 1 --minimize")
    assert low["points"][0][0] == approx(7, abs=0.5)
    assert low["predicted_mean"][0] == approx(1e6, abs=3)
    assert (low["best"]["row"], low["best"]["point"]) == (5, [5])
    save("r.csv", [run | {"yield": -run["yield"]} for run in reversed(runs)])
    assert eluder.json(f"suggest f.yaml {NEXT} 1")["points"][0] == approx(
        low["points"][0], abs=0.02
    )


def test_the_best_by_estimate_is_not_one_lucky_replicate(eluder):
    Path("f.yaml").write_text("factors: {x: {min: 0, max: 10}}")
    values = {0: [1, 9, 2, 0], 5: [3, 5, 4, 2], 10: [8, 7, 8.5, 7.5]}
    save("r.csv", [{"x": x, "yield": y} for x, ys in values.items() for y in ys])
    found = eluder.json(f"suggest f.yaml {NEXT} 1")
    assert (found["best"]["point"], found["best_by_estimate"]["point"]) == ([0], [10])


@pytest.mark.slow
def test_every_kind_of_factor_is_written_short_and_feasible(eluder):
    Path("f.yaml").write_text(
        """factors:
  cement: {min: 0.4, max: 1}
  ash: {min: 0, max: 0.5}
  slag: {min: 0, max: 0.5}
  Zn (g/L): {min: 0.001, max: 10, log: true}
  heat: {levels: [20, 40, 60]}
  days: {min: 7, max: 28, step: 7}
  bar: {fixed: 1.01325}
  supplier: {categories: [Co, CO]}
at_most: {count: 1, of: [ash, slag]}
constraints: [cement + ash + slag = 1, Zn (g/L) * heat <= 300]
"""
    )
    eluder.text("suggest f.yaml --target yield --size 16 --out r.csv")
    save(
        "r.csv",
        [run | {"yield": 50 * float(run["ash"]) + int(run["days"])} for run in read("r.csv")],
    )
    assert eluder.json(f"suggest f.yaml {NEXT} 2 --out r.csv")["warnings"] == []
    runs = read("r.csv")
    assert (len(runs), {run["supplier"] for run in runs}) == (18, {"Co", "CO"})
    for run in runs:
        cement, ash, slag, zinc, heat, days, bar = map(float, list(run.values())[:7])
        assert (cement + ash + slag, ash * slag, bar) == (approx(1, abs=1e-12), 0, 1.01325)
        assert (heat in (20, 40, 60), days in (7, 14, 21, 28), cement >= 0.4) == (True,) * 3
        assert 0.001 <= zinc <= min(10, 300 / heat)
        assert (round(cement, 3), float(f"{zinc:.4g}")) == (cement, zinc)


def test_an_equality_that_short_decimals_miss_still_holds(eluder):
    ranges = "factors: {a: {min: 0, max: 1}, b: {min: 0, max: 1}}\n"
    Path("f.yaml").write_text(ranges + "constraints: [a + 0.31415926*b = 0.7]")
    points = eluder.json("suggest f.yaml --target yield --size 3")["points"]
    assert [a + 0.31415926 * b for a, b in points] == approx([0.7] * 3, abs=2e-9)


def test_only_what_is_left_is_suggested(eluder):
    Path("f.yaml").write_text(GRID)
    lines = ["0,x,1", "0.3,x,failed", "0.5,x,", "0.8,X,3", "1,x,2", "0,y,0", "0.2,y,", "1,y,5"]
    Path("r.csv").write_text("\n".join(["a,b,yield", *lines]))
    status, _, err = eluder.run(f"suggest f.yaml {NEXT} 4 --out r.csv")
    assert (status, "has only 2 left" in err, "repeat=" in err) == (0, True, False)
    assert sorted(Path("r.csv").read_text().splitlines()[9:]) == ["0.5,y,", "0.75,y,"]
    assert eluder.json(f"suggest f.yaml {NEXT} 4 --out r.csv")["points"] == []


def test_a_rounded_run_closes_what_it_could_have_been(eluder):
    Path("f.yaml").write_text("factors: {x: {min: 0.001, max: 10, log: true}}")
    Path("r.csv").write_text("x,yield\n0.001,9\n0.01,5\n0.1,3\n1,2\n10,1\n")
    points = eluder.json(f"suggest f.yaml {NEXT} 2")["points"]
    assert all(round(x, 3) != 0.001 for (x,) in points)


@pytest.mark.parametrize("text", [None, "a,b,yield", "Trial 7\n\nyield;b;a;notes\n"])
def test_a_first_round(eluder, text):
    Path("f.yaml").write_text(GRID)
    if text is not None:
        Path("r.csv").write_text(text)
    line = f"suggest f.yaml {'--results r.csv' * (text is not None)} --target yield --size 3"
    said = eluder.text(line, "--out", "r.csv")
    assert ("first round" in said, "none yet" in said, "predicted_mean  " in said) == (1, 1, 0)
    found = eluder.json(f"suggest f.yaml {NEXT} 7")
    assert (len(found["runs"]["pending"]), len(found["points"])) == (3, 7)
    assert (found["best"], found["predicted_mean"]) == (None, None)


@pytest.mark.slow
def test_a_design_is_a_first_round(eluder):
    Path("f.yaml").write_text(GRID)
    first = eluder.json("design f.yaml --size 4 --out first")["points"]
    rest = eluder.json("suggest f.yaml --results first/design.csv --target yield --size 6")[
        "points"
    ]
    assert len({tuple(point) for point in first + rest}) == 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_adding_to_the_results_keeps_every_byte_and_the_style(eluder, encoding):
    Path("f.yaml").write_text(GRID)
    text = 'Müller\r\n\r\nNr;Yield;b;a;Notiz\r\n1;"7,5";x;0,25;"trüb;\n=so"\r\n2;;y;1;'
    text = "\ufeff" * (encoding == "utf-16-be") + text
    Path("r.csv").write_bytes(before := text.encode(encoding))
    Path("r.csv").chmod(0o640)
    points = eluder.json(f"suggest f.yaml {NEXT} 3 --out ./r.csv")["points"]
    added = "".join(f"\r\n;;{b};{a:g};".replace(".", ",") for a, b in points)
    assert Path("r.csv").read_bytes() == (text + added + "\r\n").encode(encoding)
    assert Path("r.csv").read_bytes().startswith(before)
    assert Path("r.csv").stat().st_mode & 0o777 == 0o640


def workbook():
    book = openpyxl.Workbook()
    book.active.title = "about"
    book.active.append(["costs", 1, 2])
    sheet = book.create_sheet("runs")
    for row in [["b", "a", "yield", "predicted_mean"], ["x", 0, 0.1 + 0.2], ["y", 1, 0.72]]:
        sheet.append(row)
    sheet["C2"].number_format = sheet["C3"].number_format = "0%"
    return book, sheet


def test_adding_to_a_workbook_keeps_its_sheets_and_formats(eluder):
    Path("f.yaml").write_text(GRID)
    workbook()[0].save("r.xlsx")
    found = eluder.json("suggest f.yaml --results r.xlsx --target yield --size 2 --out r.xlsx")
    book = openpyxl.load_workbook("r.xlsx")
    assert (found["best"]["outcome"], book["runs"]["C3"].number_format) == (72, "0%")
    assert list(book["about"].values) == [("costs", 1, 2)]
    assert [[a, b] for b, a, *_ in list(book["runs"].values)[3:]] == found["points"]


def test_a_workbook_keeps_every_digit_and_its_empty_cells_rescale_nothing(eluder):
    Path("f.yaml").write_text("factors: {a: {min: 0, max: 100}, b: {categories: [x, y]}}")
    book, sheet = workbook()
    sheet["B2"], sheet["B3"] = 0.45, 0.5
    book["about"]["B1"], book["about"]["B1"].data_type = "0.30000000000000004", "n"
    for row in range(2, 9):
        sheet.cell(row, 2).number_format = "0%"
    book.save("r.xlsx")
    line = "suggest f.yaml --results r.xlsx --target yield --size 2 --out r.xlsx"
    assert [eluder.json(line)["best"]["point"] for _ in range(2)] == [[50, "y"]] * 2
    assert openpyxl.load_workbook("r.xlsx")["about"]["B1"].value == 0.1 + 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("f.yaml --results typo.csv", "typo.csv, which does not exist"),
        ("f.yaml --results typo.csv --out typo.csv", "leave --results out and keep --out typo.csv"),
        ("f.yaml --results empty.csv --out empty.csv", "out, add --overwrite and keep --out"),
        ("c.csv --target yeild", "'yield', which could be an input or the outcome 'yeild'"),
        ("f.yaml --results empty.csv", "empty.csv, which is empty"),
        ("f.yaml --out r.csv", "pass it as --results too"),
        ("f.yaml --out next", "ends in .csv"),
        ("f.yaml --out .", "a folder"),
        ("c.csv --out c.csv --overwrite", "is an input"),
        ("c.csv --results c.csv --out c.csv", "the table of candidates"),
        ("f.yaml --results r.csv --target yeild", "no such column. It has 'a', 'b', 'yield'"),
        ("f.yaml --target a", "an input of f.yaml"),
        ("f.yaml --target predicted_mean", "measured outcomes"),
        ("c.csv --columns a,yield", "take it out of --columns"),
        ("c.csv --target Yield(%)", "could be an input or the outcome"),
        ("f.yaml --results r.csv --last-row 2", "Use --results-last-row"),
    ],
)
def test_mistakes(eluder, flags, message):
    Path("f.yaml").write_text(GRID)
    Path("c.csv").write_text("a,yield\n0.5,1\n1.5,2\n")
    Path("r.csv").write_text("a,b,yield\n0,x,1\n")
    Path("empty.csv").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    target = "" if "--target" in flags else "--target yield"
    said = eluder.error(f"suggest {target} --size 1 {flags}")
    assert message in said
    assert not re.search(r"\w=(True|False)", said)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("slips", "said"),
    [
        ({3: -5000, 9: -6000}, "do not explain -5000, -6000 in rows"),
        ({3: 40}, "do not explain 40 in row 5"),
        ({3: -40}, "do not explain -40 in row 5"),
        ({}, None),
    ],
)
def test_an_outlier_is_named_by_its_row(eluder, slips, said):
    Path("f.yaml").write_text("factors: {x: {min: 0, max: 11}}")
    save("r.csv", [{"x": x, "yield": slips.get(x, x)} for x in range(12)])
    _, out, err = eluder.run(f"suggest f.yaml {NEXT} 1 --json")
    assert err == "".join(f"eluder: warning: {text}\n" for text in json.loads(out)["warnings"])
    assert said in err if said else err == ""


def test_a_bad_outlier_is_not_the_best_by_estimate(eluder):
    Path("f.yaml").write_text("factors: {x: {min: 0, max: 12}}")
    save("r.csv", [{"x": x, "yield": -40 if x == 6 else -abs(x - 6)} for x in range(13)])
    assert eluder.json(f"suggest f.yaml {NEXT} 1")["best_by_estimate"]["outcome"] == -1
