"""A column's role is right or asked for, and the flags that a refusal names give the right one."""

import csv
import itertools
import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest

DESIGN = "design t.csv --size 2 --greedy"
SUGGEST = "suggest t.csv --target yield --size 2"
IN_ONE_TABLE = f"{SUGGEST} --results t.csv"


def save(header, rows, name="t.csv", delimiter=","):
    lines = (delimiter.join(map(str, row)) for row in [header.split(","), *rows])
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")


def advice(message, flag):
    """The flag with its value, as the message first spells it."""
    return re.search(rf"{flag}[ =]\S*\w", message)[0]


def reactions():
    settings = itertools.product(["XPhos", "PPh3", "dppf"], ["KOAc", "CsOPiv"], [90, 120])
    return [[*row, round(0.031 + 0.017 * i, 3)] for i, row in enumerate(settings)]


@pytest.mark.parametrize("line", [SUGGEST, DESIGN, "measure t.csv --epsilon 1"])
def test_text_factors_beside_a_cost_that_makes_each_row_unique(eluder, line):
    save("ligand,base,temp,cost", reactions())
    said = eluder.error(line)
    used = eluder.json(f"{line} {advice(said, '--categorical')}")
    assert used["columns"] == ["ligand", "base", "temp", "cost"]
    assert eluder.json(f"{line} {advice(said, '--ignore')}")["columns"] == ["temp", "cost"]
    assert "'base' is text" in eluder.error(f"{line} --categorical ligand")
    both = eluder.json(f"{line} --categorical ligand --categorical base --ignore cost")
    assert (both["columns"], both["left_out"]) == (["ligand", "base", "temp"], ["cost (--ignore)"])


def test_names_and_a_status_are_not_offered_as_factors(eluder):
    rows = [[f"R{i}", *r[:3], ["done", "open"][i > 2]] for i, r in enumerate(reactions())]
    save("name,ligand,base,temp,status", rows)
    line = f"{DESIGN} --existing status=done"
    found = eluder.json(f"{line} {advice(eluder.error(line), '--categorical')}")
    assert found["columns"] == ["ligand", "base", "temp"]


def test_the_answers_to_several_questions_add_up(eluder):
    save(
        "entry,ligand,base,temp,yield,cost",
        [[i, *r[:3], i % 5, r[3]] for i, r in enumerate(reactions())],
    )
    said = eluder.error(SUGGEST)
    flags = advice(said, "--categorical"), advice(said.split("Also")[1], "--ignore")
    assert eluder.json(" ".join([SUGGEST, *flags]))["columns"] == ["ligand", "base", "temp"]


@pytest.mark.parametrize("header", ["site,x,y,soil", "site,Easting (m),Northing (m),soil"])
def test_text_on_a_map_describes_the_sites(eluder, header):
    sites = [
        ["A", 0.5, 3.5, "clay"],
        ["B", 1.5, 2, "clay"],
        ["C", 4, 1, "sand"],
        ["D", 4, 1, "sand"],
    ]
    save(header, sites)
    assert eluder.json(DESIGN)["left_out"] == ["site (text)", "soil (text)"]
    assert "soil to use" in eluder.error(f"{DESIGN} --model linear")
    save(header, [*sites, ["E", 4, 1, "clay"]])
    assert "--categorical soil" in eluder.error(DESIGN)


def test_names_are_left_out_unless_they_alone_tell_rows_apart(eluder):
    save("ligand,lab,temp", [["XPhos", "A", 20], ["PPh3", "A", 40], ["dppf", "A", 60]])
    assert eluder.json(SUGGEST)["columns"] == ["temp"]
    save("ligand,lab,temp", [["XPhos", "A", 20], ["PPh3", "A", 20], ["dppf", "A", 60]])
    line = f"suggest t.csv --target yield --size 3 {advice(eluder.error(SUGGEST), '--categorical')}"
    assert sorted(eluder.json(line)["rows"]) == [2, 3, 4]


@pytest.mark.parametrize(
    ("flags", "answer", "inputs"),
    [
        ("--forbidden temp=90 --categorical ligand,base --ignore cost", "--columns", {"temp"}),
        ("--forbidden ligand=dppf --categorical base", "--categorical", {"ligand", "cost"}),
        (
            "--quota-column ligand --quota 1 --categorical base --cost cost",
            "--categorical",
            {"ligand"},
        ),
    ],
)
def test_a_rule_does_not_take_a_factor_out_of_the_inputs(eluder, flags, answer, inputs):
    save("ligand,base,temp,cost", reactions())
    line = f"{DESIGN} {flags}"
    found = eluder.json(f"{line} {advice(eluder.error(line), answer)}")
    assert set(found["columns"]) == {"ligand", "base", "temp", *inputs}


@pytest.mark.parametrize("name", ["", "run", "No.", "index"])
def test_a_row_counter_over_text_factors_is_an_identifier(eluder, name):
    pairs = itertools.product(["water", "DMF", "THF"], ["NaCl", "KBr"])
    save(
        f"{name},solvent,salt,rate",
        [[i, *pair, i if i < 3 else ""] for i, pair in enumerate(pairs)],
    )
    line = "suggest t.csv --results t.csv --target rate --size 3"
    found = eluder.json(f"{line} {advice(eluder.error(line), '--categorical')}")
    assert (found["columns"], sorted(found["rows"])) == (["solvent", "salt"], [5, 6, 7])
    assert f"{name or 'column 1'} (an identifier)" in found["left_out"]


def test_a_shuffled_counter_in_any_column_is_asked_about(eluder):
    save("a,entry", [[0.5, 3], [2.5, 1], [1.5, 4], [0.1, 2]])
    assert eluder.json(f"{DESIGN} {advice(eluder.error(DESIGN), '--ignore')}")["columns"] == ["a"]


def test_a_code_that_reads_as_a_huge_number_is_an_identifier(eluder):
    save("Climate ID,east,north", [[1010000, 1.5, 2], [1010731, 3, 4.5], ["112E700", 7, 1]])
    found = eluder.json(DESIGN)
    assert (found["columns"], found["left_out"]) == (
        ["east", "north"],
        ["Climate ID (an identifier)"],
    )


def test_a_design_read_again_has_only_the_users_inputs(eluder):
    save("pick,a,source_row,added_gain", [[1, 0.5, 9, 2.3], [2, 2.5, 4, 2.1], [3, 1.5, 7, 1.2]])
    assert eluder.json(DESIGN)["columns"] == ["a"]


def two_outcomes(untried=("", "")):
    grid = itertools.product([20, 40, 60], [0.1, 0.5])
    return [[*s, *([30 + 7 * i, 90 - i] if i < 4 else untried)] for i, s in enumerate(grid)]


@pytest.mark.parametrize("target", ["yield", "ee"])
def test_a_second_outcome_is_no_input(eluder, target):
    save("temp,conc,yield,ee", two_outcomes())
    found = eluder.json(f"suggest t.csv --results t.csv --target {target} --size 2")
    assert (found["columns"], sorted(found["rows"])) == (["temp", "conc"], [6, 7])
    assert found["runs"]["measured"] == [2, 3, 4, 5]


@pytest.mark.parametrize("header", ["temp,conc,yield,ee", "temp,conc,ee,yield"])
def test_a_second_outcome_that_is_known_for_an_untried_row_is_asked_about(eluder, header):
    rows = two_outcomes()
    rows[-1][header.split(",").index("ee")] = 55
    save(header, rows)
    found = eluder.json(f"{IN_ONE_TABLE} {advice(eluder.error(IN_ONE_TABLE), '--ignore')}")
    assert (found["columns"], sorted(found["rows"])) == (["temp", "conc"], [6, 7])


def test_a_setting_that_was_not_filled_in_is_not_taken_for_an_outcome(eluder):
    save("temp,conc,yield", [*(row[:3] for row in two_outcomes()[:4]), [60, "", ""], [80, "", ""]])
    assert "row 6, column 'conc': the cell is empty" in eluder.error(IN_ONE_TABLE)


def test_pending_on_every_untried_row(eluder):
    save("temp,conc,yield,ee", two_outcomes(["PENDING", ""]))
    assert "Empty those cells" in eluder.error(IN_ONE_TABLE)
    Path("r.csv").write_text(Path("t.csv").read_text())
    assert "Delete those rows" in eluder.error(f"{SUGGEST} --results r.csv")
    Path("t.csv").write_text(Path("t.csv").read_text().replace("PENDING", "", 1))
    found = eluder.json(IN_ONE_TABLE)
    assert (found["rows"], found["runs"]["pending"]) == ([6], [7])


@pytest.mark.parametrize(
    ("code", "flag"),
    [(-9999, "--minimize"), (-99.9, "--minimize"), (-1e21, "--minimize"), (9999, "")],
)
def test_a_code_for_a_gap_among_outcomes(eluder, code, flag):
    Path("f.yaml").write_text("factors: {x: {min: 0, max: 10}}")
    save("x,yield", [[0, 2.5], [3, code], [6, 5], [9, 4]], "r.csv")
    line = f"suggest f.yaml --results r.csv --target yield --size 1 {flag}"
    said = eluder.error(line)
    assert "r.csv, row 3, column 'yield'" in said
    gap = eluder.json(f"{line} {advice(said, '--missing')}")
    assert (gap["best"]["outcome"], gap["runs"]["pending"]) == (2.5 if flag else 5, [3])
    assert eluder.json(f"{line} {advice(said, '--real')}")["best"]["outcome"] == code


@pytest.mark.parametrize("name", ["t.csv", "t.npy", "t.xlsx"])
def test_a_code_for_a_gap_in_a_coordinate(eluder, name):
    rows = [[0.5, 2.5], [1.5, -9999], [2.5, 5], [3.5, 3]]
    save("east,north", rows)
    np.save("t.npy", rows)
    book = openpyxl.Workbook()
    for row in [["east", "north"], *rows]:
        book.active.append(row)
    book.save("t.xlsx")
    line = f"design {name} --size 3 --greedy --lengthscale 9"
    said = eluder.error(line)
    assert "--skip-incomplete" in said
    gap = eluder.json(f"{line} {advice(said, '--missing')} --skip-incomplete")
    assert sorted(gap["indices"]) == [0, 2, 3]
    assert rows[1] in eluder.json(f"{line} {advice(said, '--real')}")["points"]


def test_such_a_number_among_its_like_is_a_value(eluder):
    save("depth", [[-9999], [-7000], [-20]])
    assert eluder.json(DESIGN)["rows_used"] == 3


@pytest.mark.parametrize("code", ["-9999", "tbd"])
def test_a_code_on_every_untried_row(eluder, code):
    save("temp,conc,yield,ee", two_outcomes([code, code]))
    found = eluder.json(f"{IN_ONE_TABLE} --missing={code}")
    assert (found["columns"], sorted(found["rows"])) == (["temp", "conc"], [6, 7])


STATIONS = [["A", 120, 49.5, -123, "BC"], ["B", 900, 51, -114, "AB"], ["C", 5, 48.5, -123.5, "BC"]]


def test_the_geographic_kernel_uses_latitude_and_longitude(eluder):
    save("name,elevation,lat,lon,province", STATIONS)
    found = eluder.json(f"{DESIGN} {advice(eluder.error(DESIGN), '--kernel')} --out o")
    assert (found["columns"], found["kernel"]["type"]) == (["lat", "lon"], "Geographic")
    assert "elevation (--kernel geographic)" in found["left_out"]
    again = f"{DESIGN} --kernel o/kernel.yaml"
    assert "--columns" in eluder.error(again)
    assert eluder.json(f"{again} --columns lat,lon")["gain"] == pytest.approx(found["gain"])


@pytest.mark.parametrize(
    ("above", "delimiter"),
    [
        ([["5s", "15s", "16s"]], "\t"),
        ([["TYPE", "DATA", "DATA"]], ","),
        ([["", "rpm", "M"], ["text", "float", "float"]], ","),
    ],
)
def test_rows_of_types_under_the_header_of_candidates(eluder, above, delimiter):
    rows = [["USGS", 0.5, 2.5], ["USGS", 1.5, 4], ["USGS", 2.5, 5]]
    save("agency,a,b", above + rows, delimiter=delimiter)
    line = "design t.csv --size 3 --greedy"
    found = eluder.json(f"{line} {advice(eluder.error(line), '--first-row')}")
    assert sorted(zip(found["indices"], found["points"], strict=True)) == [
        (i, row[1:]) for i, row in enumerate(rows)
    ]


@pytest.mark.parametrize("runs", [[], [[20, 0.1, 7.5], [60, 0.5, 9]]])
def test_a_row_of_units_in_the_results(eluder, runs):
    save("temp,conc", [row[:2] for row in two_outcomes()])
    save("temp,conc,yield", [["K", "equiv", "-"], *runs], "r.csv")
    line, before = f"{SUGGEST} --results r.csv --out r.csv", Path("r.csv").read_text()
    line += f" {advice(eluder.error(line), '--results-first-row')}"
    assert eluder.json(line)["runs"]["measured"] == [3, 4][: len(runs)]
    assert Path("r.csv").read_text().startswith(before)
    assert len(eluder.json(line)["runs"]["pending"]) == 2
    assert len(list(csv.reader(Path("r.csv").read_text().splitlines()))) == 6 + len(runs)


@pytest.mark.slow
def test_rows_with_a_reading_count_as_measured(eluder):
    x = np.linspace(0, 10, 21)
    readings = [round(np.sin(at), 3) if i % 4 != 2 else "" for i, at in enumerate(x)]
    save("x,reading,done", [[a, r, int(r != "")] for a, r in zip(x, readings, strict=True)])
    line = "design t.csv --size 3 --fit reading --ignore done"
    found, told = eluder.json(line), eluder.json(f"{line} --existing done")
    assert [readings[i] for i in found["indices"]] == [""] * 3
    assert (found["indices"], found["gain"]) == (told["indices"], told["gain"])
