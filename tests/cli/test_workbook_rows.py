"""Adding runs to a workbook. Its parts are compared as bytes, and openpyxl reads the result."""

import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.chart import BarChart
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.worksheet.formula import ArrayFormula
from openpyxl.worksheet.table import Table

FACTORS = "factors: {a: {min: 0.125, max: 0.875, step: 0.25}, b: {categories: [x, '=<y> & é']}}"
SHEET = "xl/worksheets/sheet2.xml"


def workbook():
    Path("f.yaml").write_text(FACTORS, "utf-8")
    book = openpyxl.Workbook()
    book.active.title = "about"
    book.active.append(["costs", 1, 2])
    sheet = book.create_sheet("runs")
    for row in [["b", "a", "yield", "notes"], ["x", 0.125, 0.1 + 0.2], ["x", 0.875, 0.72]]:
        sheet.append(row)
    return book, sheet


def parts(name):
    with zipfile.ZipFile(name) as archive:
        return {member: archive.read(member) for member in archive.namelist()}


def rewrite(name, changes):
    """Each change is a function of a part's bytes."""
    old = parts(name)
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member in old | changes:
            archive.writestr(member, changes.get(member, bytes)(old.get(member, b"")))


def line(name):
    return f"suggest f.yaml --results {name} --target yield --size 2 --out {name}"


def add(eluder, name="r.xlsx"):
    """The parts that changed, and the sheet, in which the two runs must follow the old ones."""
    before = parts(name)
    points = eluder.json(line(name))["points"]
    after, sheet = parts(name), openpyxl.load_workbook(name)["runs"]
    assert list(after) == list(before)
    assert [[row[1].value, row[0].value] for row in sheet[4:5]] == points
    assert [row[0].data_type for row in sheet[4:5]] == ["s", "s"]
    return [member for member in before if before[member] != after[member]], sheet


@pytest.mark.parametrize("name", ["r.xlsx", "r.xlsm"])
def test_everything_but_the_new_rows_stays_byte_for_byte(eluder, name):
    book, sheet = workbook()
    book["about"]["D1"], sheet["D2"] = 60, "=C2*2"
    book["about"]["D1"].number_format = "yyyy-mm-dd"  # 29 February 1900, which only Excel has
    sheet.add_chart(BarChart(), "H1")
    sheet["A2"].comment = Comment("cloudy", "lab")
    book.save(name)
    merged = b'</sheetData><mergeCells><mergeCell ref="A1:C1"/></mergeCells>'
    guarded = (
        b'</sheetData><protectedRanges><protectedRange sqref="C2" name="p"/></protectedRanges>'
    )
    password = b'<fileSharing reservationPassword="CC1A"/><workbookPr'
    changes = {
        "xl/worksheets/sheet1.xml": lambda xml: xml.replace(b"</sheetData>", merged),
        SHEET: lambda xml: xml.replace(b"</sheetData>", guarded),
        "xl/workbook.xml": lambda xml: xml.replace(b"<workbookPr", password),
    }
    if name.endswith("m"):
        kinds = b"openxmlformats-officedocument.spreadsheetml.sheet", b"ms-excel.sheet.macroEnabled"
        changes["[Content_Types].xml"] = lambda xml: xml.replace(*kinds)
        changes["xl/vbaProject.bin"] = lambda _: b"\0macros"
    rewrite(name, changes)
    before = parts(name)[SHEET]
    assert add(eluder, name)[0] == [SHEET]
    after = re.sub(rb'<row r="[45]">.*?</row>', b"", parts(name)[SHEET])
    assert after == before.replace(b'"A1:D3"', b'"A1:D5"')


def with_prefix(xml):
    return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x=")


SPELLINGS = {
    "a prefix": with_prefix,
    "no places": lambda xml: re.sub(rb' r="\w+"', b"", xml),
    "no size": lambda xml: re.sub(rb"<dimension[^>]*>", b"", xml),
    "single quotes and new lines": lambda xml: xml.replace(b'"', b"'").replace(b"><", b">\n<"),
    "empty rows": lambda xml: xml.replace(
        b"</sheetData>", b'<row r="5" spans="4:4" ht="30"/><row r="7"></row></sheetData>'
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_programs_spellings(eluder, spelling):
    workbook()[0].save("r.xlsx")
    rewrite("r.xlsx", {SHEET: SPELLINGS[spelling]})
    assert add(eluder)[0] == [SHEET]
    assert eluder.json(line("r.xlsx"))["runs"]["pending"] == [4, 5]


def test_prepared_rows_keep_each_format_that_shows_the_true_value(eluder):
    book, sheet = workbook()
    sheet.column_dimensions["A"].font = Font(bold=True)
    sheet["B4"].number_format, sheet["B5"].number_format = "0.000", "0.0"
    sheet["C4"].number_format, sheet["D4"] = "0%", '=IF(C4="","",C4)'
    book.save("r.xlsx")
    rewrite("r.xlsx", {SHEET: lambda xml: xml.replace(b'<c r="D4"', b'<c r="D4" t="str"')})
    sheet = add(eluder)[1]
    assert [sheet[cell].number_format for cell in ("B4", "B5", "C4")] == ["0.000", "General", "0%"]
    assert (sheet["A5"].font.bold, sheet["D4"].value) == (True, '=IF(C4="","",C4)')


@pytest.mark.parametrize(
    ("old", "new", "folder"),
    [("A1:D3", "A1:D5", b"/xl"), ("A1:D3", "A1:D5", b".."), ("A1:D9", "A1:D9", b"/xl")],
)
def test_an_excel_table_takes_the_new_rows_in(eluder, old, new, folder):
    book, sheet = workbook()
    sheet.add_table(Table(displayName="Runs", ref=old))
    book.save("r.xlsx")
    links = "xl/worksheets/_rels/sheet2.xml.rels"  # Excel's own are relative
    rewrite("r.xlsx", {links: lambda xml: xml.replace(b"/xl/tables", folder + b"/tables")})
    assert folder + b"/tables" in parts("r.xlsx")[links]
    table = add(eluder)[1].tables["Runs"]
    assert (table.ref, table.autoFilter.ref) == (new, new)


@pytest.mark.parametrize(
    "why", ["merged cells", "formula in B4", "array", "total row", "would not be read", "signature"]
)
def test_a_workbook_that_could_lose_something_is_left_alone(eluder, why):
    book, sheet = workbook()
    changes = {}
    if why == "merged cells":
        sheet.merge_cells("A5:C5")
    elif why == "formula in B4":
        sheet["B4"] = '=""'
        changes[SHEET] = lambda xml: xml.replace(b'<c r="B4"', b'<c r="B4" t="str"')
    elif why == "array":
        sheet["D2"] = ArrayFormula("D2:D9", '=""')
    elif why == "total row":
        sheet["A4"] = "Total"
        sheet.add_table(Table(displayName="Runs", ref="A1:D4", totalsRowCount=1))
    elif why == "signature":
        changes["_xmlsignatures/sig1.xml"] = lambda _: b"<Signature/>"
    else:
        sheet["A6"] = "Signed off"
    book.save("r.xlsx")
    rewrite("r.xlsx", changes)
    before, said = Path("r.xlsx").read_bytes(), eluder.error(line("r.xlsx"))
    assert ("was left as it is" in said, why in said) == (True, True)
    assert Path("r.xlsx").read_bytes() == before
    assert sorted(path.name for path in Path().iterdir()) == ["f.yaml", "r.xlsx"]


@pytest.mark.parametrize(
    ("stored", "calculated", "outcome"),
    [(b"", False, None), (b"0", False, None), (b"0", True, 0), (b"7", False, 7)],
)
def test_an_outcome_that_is_a_formula_needs_a_saved_value(eluder, stored, calculated, outcome):
    book, sheet = workbook()
    sheet["C2"], sheet["C3"], book.calculation.fullCalcOnLoad = -1, "=3+4", not calculated
    book.save("r.xlsx")
    rewrite("r.xlsx", {SHEET: lambda xml: re.sub(rb"<v ?/>|<v></v>", b"<v>%s</v>" % stored, xml)})
    if outcome is None:
        assert "cell C3 is a formula with no saved value. Open" in eluder.error(line("r.xlsx"))
        assert "cell C3" in eluder.error("design r.xlsx --sheet runs --size 1")
    else:
        assert eluder.json(line("r.xlsx"))["best"]["outcome"] == outcome


@pytest.mark.parametrize("outcome", ['=IF(E4="","",E4/D4)', None])
def test_values_saved_for_an_empty_row_are_not_kept_for_a_run(eluder, outcome):
    book, sheet = workbook()
    sheet["C4"], sheet["D4"] = outcome, '=IF(B4="","",2*B4)'
    sheet["D6"] = '=IF(B6="","",2*B6)'
    book.save("r.xlsx")
    rewrite("r.xlsx", {SHEET: lambda xml: xml.replace(b"><f>", b' t="str"><f>')})
    sheet = add(eluder)[1]
    assert (sheet["C4"].value, sheet["D4"].value) == (outcome, '=IF(B4="","",2*B4)')
    cells = dict(re.findall(rb'<c r="(D\d)"(.*?)</c>', parts("r.xlsx")[SHEET]))
    assert [b"<v" in cells[place] for place in (b"D4", b"D6")] == [False, True]
    if outcome:
        assert "cell C4 is a formula with no saved value" in eluder.error(line("r.xlsx"))
    else:
        assert eluder.json(line("r.xlsx"))["runs"]["pending"] == [4, 5]
