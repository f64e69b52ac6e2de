"""The values settle what they can. What they cannot is named, with the flag that settles it."""

import builtins
from pathlib import Path

import openpyxl
import pytest

from eluder_torch._cli.inputs.config import Config

POINTS = [
    [1.5, 1.33, 7.0],
    [0.25, 1.47, 2.5],
    [3.0, 1.52, 4.25],
    [2.75, 1.36, 9.5],
    [0.5, 1.4, 1.0],
]
ALL = "--size 5 --greedy --kernel linear --noise 1"


def lines(delimiter=",", before=None):
    rows = [delimiter.join(map(str, point)) for point in POINTS]
    return "".join(
        f"{before[i]}{delimiter}{row}\n" if before else f"{row}\n" for i, row in enumerate(rows)
    )


def design(eluder, text, flags="", name="t.csv", size=5):
    if text is not None:
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    found = eluder.json(f"design {name} {ALL.replace('5', str(size))} {flags}")
    found["points"] = [p for _, p in sorted(zip(found["indices"], found["points"], strict=True))]
    return found


def refusal(eluder, text):
    Path("t.csv").write_text(text, "utf-8")
    return eluder.error(f"design t.csv {ALL}")


PLACES = "place,a,b,c\n" + lines(before=["Ain", "Var", "Lot", "Nord", "Jura"])
CLEAN = {
    **{
        name: f"a,{name},c\n" + lines() for name in ("refractive index", "melt index", "ACID", "NO")
    },
    "Somme": PLACES.replace("Jura", "Somme"),
    "Somme above a total": PLACES.replace("Jura", "Somme") + "Total,,,24.25\n",
    "a firm called Total": PLACES.replace("Jura", "Total"),
    "gslib": "Walker Lake, 5 samples\n3\na\nb in m\nc\n" + lines("  "),
    "gslib with a grid": "Title\r\n3 5 1 1\r\na\r\nb\r\nc\r\n" + lines("\t") + "\n",
    "gslib from an old Mac": ("Title\n3\na\nb\nc\n" + lines(" ")).replace("\n", "\r"),
    "comment under the header": "# a | b | c\n#\n" + lines(" | "),
    "comments among the rows": "a,b,c\n# in m, s, kg\n" + lines().replace("3.0", "# 9,9,9\n3.0"),
    "comments and spaces": "# a b c\n# as of May 2020\n" + lines(" ") + "# 9 9 9\n",
    "plot numbers": "plot,a,b,c\n" + lines(before=[101, 102, 103, 201, 202]),
    "subtotal": PLACES.replace("Lot", "Subtotal,1.75,2.8,9.5\nLot") + "Total,8,7.08,24.25\n",
    "moteid": "moteid,a,b,c\n" + lines(before="12345"),
}
AS_BEFORE = {
    "total and mean": PLACES + "Sum,8,7.08,24.25\nMean,1.6,1.42,4.85\n",
    "total of one column": PLACES + "Somme,,,24.25\n",
    "labels with a hash": "no,a,b,c\n" + lines(before=["#1", "#2", "#3", "#4", "#5"]),
    "station numbers": "station,a,b,c\n" + lines(before=[310, 12, 77, 5, 4100]),
    "ids as numpy saves them": "id,a,b,c\n" + lines(before=[f"{i:e}" for i in range(5)]),
    "repeated ids": "PlotID,a,b,c\n" + lines(before="11227"),
    "a name that starts an image file": "BMI,MZ,c\n" + lines(),
    "a terminal's colours": PLACES.replace("Lot", "\x1b[31mLot\x1b[0m"),
    "the end mark of DOS": "a,b,c\n" + lines() + "\x1a",
}


@pytest.mark.parametrize("name", [*CLEAN, *AS_BEFORE])
def test_the_clean_tables_points(eluder, name):
    assert design(eluder, (CLEAN | AS_BEFORE)[name])["points"] == POINTS


def test_whole_measurements_under_a_name_like_an_identifiers(eluder):
    found = design(eluder, "a,melt index\n0.5,12\n1.5,3\n2.5,40\n", size=3)
    assert found["points"] == [[0.5, 12], [1.5, 3], [2.5, 40]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("entry", "12345"),
        ("%No", "12345"),
        ("n", "12345"),
        ("entry", "52314"),
        ("Versuch", [101, 102, 103, 105, 106]),
        ("moteid", [4, 9, 17, 30, 41]),
        ("site", "11223"),
        ("S/N", "12345"),
        ("ID", [1.1, 1.2, 2.1, 2.2, 2.3]),
    ],
)
def test_a_doubtful_column_is_named_with_flags_that_work(eluder, name, values):
    message = refusal(eluder, f"{name},a,b,c\n" + lines(before=values))
    assert f"column {name!r}" in message
    left, used = (message.split(flag)[1].split()[0] for flag in ("--ignore ", "--columns "))
    assert design(eluder, None, f"--ignore {left}")["points"] == POINTS
    assert design(eluder, None, f"--columns {used}")["columns"] == [name, "a", "b", "c"]


@pytest.mark.parametrize(
    "name", ["x", "X coord", "easting", "distance_m", "Depth (cm)", "offset [m]", "week", "acid"]
)
def test_an_axis_may_count(eluder, name):
    assert design(eluder, f"{name},a,b,c\n" + lines(before="01234"))["columns"] == [name, *"abc"]


def test_a_grid_of_rows_and_columns(eluder):
    assert design(eluder, "row,col\n1,1\n1,2\n2,1\n2,2\n3,1\n")["columns"] == ["row", "col"]


@pytest.mark.parametrize(
    "last", ["Total,80,70,240", "Total,8,1.5,3", "Итого,8,7.08,24.25", "Mean,2,1.5,3"]
)
def test_a_doubtful_last_row(eluder, last):
    assert "--last-row 7 to use it, or --last-row 6 to" in refusal(eluder, f"{PLACES}{last}\n")
    assert design(eluder, None, "--last-row 6")["points"] == POINTS
    assert design(eluder, None, "--last-row 7")["rows_used"] == 6


def test_incomplete_rows_are_skipped_on_request(eluder):
    text = "a,b,c\n,1,2\n" + lines().replace("3.0", "7,NA,\n\n3.0")
    assert "--skip-incomplete" in refusal(eluder, text)
    found = design(eluder, None, "--skip-incomplete")
    assert found["points"] == POINTS
    assert (sorted(found["indices"]), sorted(found["rows"])) == ([1, 2, 4, 5, 6], [3, 4, 7, 8, 9])
    assert (found["rows_used"], found["rows_skipped"]) == (5, [2, 5])
    line = "t.csv --skip-incomplete --lengthscale 0.01"
    measured = eluder.json(f"measure {line} --epsilon 0.1")
    assert sorted(measured["eluder_dimension"]["indices"]) == [1, 2, 4, 5, 6]
    said = " ".join(eluder.text(f"design {line} --size 1 --targets t.csv").split())
    assert "skipped 2 of 7 in t.csv as incomplete in 'a', 'b', 'c': rows 2, 5" in said
    assert "t.csv: 5 rows used, with the columns a, b, c" in said


def test_what_a_workbook_hides(eluder):
    book = openpyxl.Workbook()
    sheet, old = book.active, book.create_sheet("old")
    for row in [list("abc"), POINTS[0], [9, 9, 9], *POINTS[1:]]:
        sheet.append(row)
        old.append(row[:2])
    old.sheet_state, sheet.row_dimensions[3].hidden = "hidden", True
    book.save("t.xlsx")
    assert "hides row 3, by hand or by a filter. Pass --hidden-rows" in eluder.error(
        f"design t.xlsx {ALL}"
    )
    found = design(eluder, None, "--hidden-rows skip", "t.xlsx")
    assert (found["points"], sorted(found["indices"])) == (POINTS, [0, 2, 3, 4, 5])
    assert "hidden: 'old'" in found["notes"][0]
    assert design(eluder, None, "--hidden-rows use", "t.xlsx")["rows_used"] == 6

    sheet.column_dimensions["B"].hidden = True
    book.save("t.xlsx")
    assert "column 'b' is hidden" in eluder.error(f"design t.xlsx {ALL} --hidden-rows use")
    sheet.delete_rows(1, 9)
    book.save("t.xlsx")
    assert "(hidden: 'old'). Choose one with --sheet" in eluder.error(f"design t.xlsx {ALL}")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]
)
def test_short_tables_keep_their_accents(eluder, encoding):
    for header in ("año,b,c", "ÉTÉ,DÉBIT,ÎLE", "°C,±,m²", "coût €,höjd,£", "a,b,c"):
        Path("t.csv").write_text(f"{header}\n{lines()}", encoding)
        status, out, err = eluder.run(f"design t.csv {ALL}")
        assert (status, "3 used: " + header.replace(",", ", ") in out) == (0, True)
        assert ("Windows-1252" in err) == (encoding == "cp1252" and not header.isascii())


def test_another_code_page_gets_a_warning_that_shows_the_damage(eluder):
    text = ("длина,ширина,вес,почва\n" + lines().replace("\n", ",глина\n")).encode("cp1251")
    Path("t.csv").write_bytes(text)
    warning = eluder.run(f"design t.csv {ALL} --json")[2]
    assert "'äëèíà'. If that is wrong, name its --encoding" in warning
    assert design(eluder, None, "--encoding cp1251")["columns"] == ["длина", "ширина", "вес"]


def test_a_config_is_reread_whatever_the_locale(tmp_path, monkeypatch):
    def by_locale(file, mode="r", *args, own=open, **named):
        default = {} if "b" in mode or args else {"encoding": "cp1252"}
        return own(file, mode, *args, **default | named)

    path = tmp_path / "c.yaml"
    path.write_text("design: {}\ntrainer: {default_root_dir: Größe-λ}\n", "utf-8")
    monkeypatch.setattr(builtins, "open", by_locale)
    path.write_text(Config(path).text(), "utf-8")
    assert Config(path, ["--seed=3"]).values["trainer.default_root_dir"] == "Größe-λ"
