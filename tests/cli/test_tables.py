"""However a table was saved, it gives the same points, or a message that names the cause."""

import csv
import pickle
import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from eluder_torch._io.tables import files

POINTS = [[1200.5, 3400.25], [1850.75, -2900.5], [410.25, 3105.125], [2230.0, 0.75]]
SITES = ["Alder", "Brücke", "Cedar, upper", "Dune"]
CLEAN = """site,east,north
Alder,1200.5,3400.25
Brücke,1850.75,-2900.5
"Cedar, upper",410.25,3105.125
Dune,2230,0.75
"""
SEMICOLONS = re.sub(",(?! )", ";", CLEAN)
COMMAS = SEMICOLONS.replace(".", ",")
BARE = "".join(f"{x},{y}\n" for x, y in POINTS)
HEAD, BODY = CLEAN.split("\n", 1)
ALL = "--size 4 --greedy --kernel linear --noise 1"


def points_of(eluder, name, flags=""):
    found = eluder.json(f"design {name} {ALL} {flags}")
    return [point for _, point in sorted(zip(found["indices"], found["points"], strict=True))]


def numbered(name, start):
    lines = CLEAN.splitlines()
    return "\n".join(
        [f"{name},{lines[0]}", *(f"{i},{line}" for i, line in enumerate(lines[1:], start))]
    )


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "pipes": SEMICOLONS.replace(";", "|"),
    "spaces": "# east north\n" + BARE.replace(",", "   "),
    "decimal commas": COMMAS,
    "decimal commas and tabs": COMMAS.replace(";", "\t"),
    "decimal commas and spaces": BARE.replace(",", " ").replace(".", ","),
    "thousands points": COMMAS.replace("1200", "1.200").replace("2230", "2.230"),
    "thousands spaces": COMMAS.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"').replace("2230", '"2,230"'),
    "true minus": CLEAN.replace("-", "−"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows": COMMAS.encode("cp1252"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "title": "Survey of 2024\n\n" + CLEAN,
    "padded title": "Survey,,\nRows,4,\n,,\n" + CLEAN,
    "title and no header": "Survey\n\n" + BARE,
    "groups": ",position,\n" + CLEAN,
    "units": f"{HEAD}\n,m,m\n{BODY}",
    "bracketed units": f"{HEAD}\n,(m),[m]\n{BODY}",
    "blank rows": CLEAN.replace("\nDune", "\n\n , ,\nDune") + ",,\n\n",
    "total": CLEAN + "Total,5691.5,3605.625\n",
    "footnote": CLEAN + "\nSource: the county\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "no header": BARE,
    "no header and text": BODY,
    "id": numbered("ID", 7),
    "pandas index": numbered("", 0),
    "pandas numbered columns": ",0,1\n"
    + "".join(f"{i},{x},{y}\n" for i, (x, y) in enumerate(POINTS)),
    "run numbers": numbered("run", 1),
    "line break in a cell": CLEAN.replace("Alder", '"Al\nder"'),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_points(eluder, name):
    Path("t.csv").write_bytes(SAME[name] if isinstance(SAME[name], bytes) else SAME[name].encode())
    assert points_of(eluder, "t.csv") == POINTS


REFUSED = [
    (CLEAN.replace("410.25", ""), "row 4, column 'east': the cell is empty"),
    (CLEAN.replace("1200.5", "n/a"), "row 2, column 'east': 'n/a'"),
    (CLEAN.replace("1200.5", "inf"), "row 2, column 'east': 'inf'"),
    (CLEAN.replace("1200.5", "1e999"), "row 2, column 'east': '1e999'"),
    (CLEAN.replace("1200.5", "ca. 1200"), "row 2, column 'east': 'ca. 1200'"),
    (CLEAN.replace("1200.5", "10²"), "row 2, column 'east'"),
    (CLEAN.replace("1200.5,3400.25", "tbd,tbd"), "row 2, column 'east': 'tbd'"),
    (CLEAN + "Elm,,\n", "row 6, column 'east': the cell is empty"),
    (CLEAN + "Elm,3\n", "row 6, column 'north': the cell is empty"),
    (BARE.replace("1200.5", "NaN"), "row 1, column 'column 1'"),
    ("x\nca. 3\n4\n5\n6\n", "row 2, column 'x'"),
    (CLEAN.replace("1200.5", "1200,5"), "row 2 has 4 cells"),
    (CLEAN.replace("Brücke", '"Brücke'), "row 3"),
    ("x,y\n1,5 kg\n2,6 kg\n", "row 2, column 'y': '5 kg'"),
    ("x;y\n1,200;3\n2,400;4\n", "row 2, column 'x': '1,200' could have a decimal mark"),
    ("x;y\n1.200;3\n2.400;4\n", "row 2, column 'x': '1.200' could have a decimal mark"),
    ("x\n1,5\n2,25\n", "could be two columns or one"),
    ("0,1\n0.5,0.2\n0.1,0.7\n", "could be column numbers or a point"),
    ("1,0.5\n2,0.2\n3,0.7\n", "could be row numbers or a coordinate"),
    ("", "is empty"),
    (HEAD, "no rows of data"),
    ("a,b\nc,d\n", "no column of numbers"),
    ("\x01\x02\x03\x04" * 50, "not a text table"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused_with_the_cause(eluder, text, message):
    Path("t.csv").write_text(text, encoding="utf-8")
    assert message in eluder.error(f"design t.csv {ALL}")


@pytest.mark.parametrize(
    ("text", "flags", "first"),
    [
        ("x;y\n1,200;3\n", "--decimal ,", [1.2, 3]),
        ("x;y\n1,200;3\n", "--decimal .", [1200, 3]),
        ("x\n1,5\n", "--delimiter ; --decimal ,", [1.5]),
        ("0,1\n0.5,0.2\n", "--header 1", [0.5, 0.2]),
        ("0,1\n0.5,0.2\n", "--header 0", [0, 1]),
        (CLEAN, "--columns NORTH,2", [3400.25, 1200.5]),
    ],
)
def test_flags_settle_what_is_ambiguous(eluder, text, flags, first):
    Path("t.csv").write_text(text, encoding="utf-8")
    assert points_of(eluder, "t.csv", flags + " --replace")[0] == first


def test_the_summary_says_what_was_used_and_skipped(eluder):
    Path("t.csv").write_text("Survey\n\n" + numbered("id", 1), encoding="utf-8")
    text = eluder.text(f"design t.csv {ALL}")
    assert "2 used: east, north" in text
    assert "id (an identifier), site (text)" in text
    assert "1 row(s) above the table" in text


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(path)


ROWS = [
    ["Survey"],
    [],
    ["site", "east", "north"],
    *([s, *p] for s, p in zip(SITES, POINTS, strict=True)),
]


def test_workbooks(eluder):
    workbook("t.xlsx", about=[["Made by the county"]], sites=ROWS)
    assert points_of(eluder, "t.xlsx") == POINTS
    assert sorted(eluder.json(f"design t.xlsx {ALL}")["rows"]) == [4, 5, 6, 7]
    workbook("t.xlsx", old=[[5, 2], [3, 4]], sites=ROWS)
    assert "'old', 'sites'. Choose one with --sheet" in eluder.error(f"design t.xlsx {ALL}")
    assert points_of(eluder, "t.xlsx", "--sheet sites") == POINTS
    Path("t.xlsx").write_text(BARE)
    assert "cannot be read as .xlsx" in eluder.error(f"design t.xlsx {ALL}")


def test_arrays(eluder):
    np.save("t.npy", np.float32(POINTS))
    np.savez("t.npz", points=POINTS, labels=[1, 2, 3, 4])
    np.save("r.npy", np.rec.fromarrays([SITES, *np.transpose(POINTS)], names="site,east,north"))
    assert [points_of(eluder, name) for name in ("t.npy", "t.npz", "r.npy")] == [POINTS] * 3
    np.save("t.npy", [[1, 2], [3, np.nan]])
    assert "row 2, column 'column 2'" in eluder.error(f"design t.npy {ALL}")
    np.save("t.npy", np.ones((4, 2, 2)))
    assert "shape (4, 2, 2)" in eluder.error(f"design t.npy {ALL}")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["a.npy", "b.npy", "c.npz"])
def test_nothing_is_unpickled(eluder, name):
    np.save("a.npy", np.array([Trap()]))
    Path("b.npy").write_bytes(pickle.dumps(Trap()))
    np.savez("c.npz", x=np.array([Trap()]))
    assert "pickled" in eluder.error(f"design {name} {ALL}")
    assert not Path("unpickled").exists()


def test_size_limits(eluder, monkeypatch):
    with open("big.csv", "wb") as stream:
        stream.truncate(51 * 10**6)
    assert "51 MB, above the limit of 50 MB" in eluder.error(f"design big.csv {ALL}")
    monkeypatch.setattr(files, "MOST_ARRAY_BYTES", 10**6)
    np.savez_compressed("big.npz", x=np.zeros((500_000, 2)))
    assert "8 MB, above the limit" in eluder.error(f"design big.npz {ALL}")


def test_the_design_keeps_the_users_columns_and_style(eluder):
    Path("t.csv").write_bytes(
        COMMAS.replace("Alder", "=1+1").replace("Dune", "-x\x1b[31m").encode("cp1252")
    )
    assert "\x1b" not in eluder.text(f"design t.csv {ALL} --out o")
    with open("o/design.csv", encoding="cp1252", newline="") as stream:
        header, *rows = csv.reader(stream, delimiter=";")
    assert header == ["site", "east", "north", "pick", "source_row", "added_gain"]
    assert [row[:3] for row in sorted(rows, key=lambda row: row[4])] == [
        ["'=1+1", "1200,5", "3400,25"],
        ["Brücke", "1850,75", "-2900,5"],
        ["Cedar, upper", "410,25", "3105,125"],
        ["'-x\x1b[31m", "2230", "0,75"],
    ]
    assert sorted(points_of(eluder, "o/design.csv", "--columns east,north")) == sorted(POINTS)


def test_a_workbook_gives_a_workbook_in_which_formulas_stay_text(eluder):
    workbook("t.xlsx", sites=[["=name", "$x$", r"$\bad$"], *(["=1+1", *point] for point in POINTS)])
    eluder.text(f"design t.xlsx {ALL} --out o")
    sheet = openpyxl.load_workbook("o/design.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["A"][:2]] == [
        ("=name", "s"),
        ("=1+1", "s"),
    ]
    assert sorted(cell.value for cell in sheet["B"][1:]) == sorted(x for x, _ in POINTS)
