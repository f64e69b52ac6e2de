"""Splice rows into one sheet of a workbook. Every other part is copied as it is.

Beside the rows, only the ranges that must take them in change: the sheet's size, and an Excel
table that ends there.
"""

import math
import posixpath
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import openpyxl
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from openpyxl.worksheet.cell_range import CellRange

from .cells import Cell, is_stored_number, text_of
from .write import for_workbook
from .xml_edits import Edit, Element, edited, parse


def extend_workbook(path: Path, copy: Path, sheet_name: str, rows: list[list[Cell]]) -> None:
    """Write `copy`, with `rows` under the last row that shows anything.

    A ValueError says why that cannot be done.
    """
    with path.open("rb") as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and other things that we do not read
        book: Any = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet = book[sheet_name]
        sheet.reset_dimensions()
        last = max(n for n, row in enumerate(sheet.values, 1) if any(map(text_of, row)))
    custom = dict(enumerate(book._number_formats, BUILTIN_FORMATS_MAX_SIZE))
    formats = [(BUILTIN_FORMATS | custom).get(style.numFmtId, "") for style in book._cell_styles]
    area = CellRange(min_col=1, min_row=last + 1, max_col=len(rows[0]), max_row=last + len(rows))
    part = sheet._worksheet_path
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        if any(name.startswith("_xmlsignatures/") for name in old.namelist()):
            raise ValueError("new rows would void its digital signature")
        changed = {part: _extended_sheet(old.read(part), area, rows, formats)}
        for table in _tables_of(old, part):
            changed[table] = _extended_table(old.read(table), area)
        new.comment = old.comment
        for member in old.infolist():
            new.writestr(member, changed.get(member.filename) or old.read(member))


def _tables_of(archive: zipfile.ZipFile, sheet: str) -> list[str]:
    """The parts that hold a sheet's Excel tables. openpyxl's list of links varies by release."""
    folder, name = posixpath.split(sheet)
    if (part := f"{folder}/_rels/{name}.rels") not in archive.namelist():
        return []
    links = [link.attributes for link in parse(archive.read(part)).all("Relationship")]
    targets = [link["Target"] for link in links if link.get("Type", "").endswith("/table")]
    return [posixpath.normpath(posixpath.join(folder, target)).lstrip("/") for target in targets]


def _extended_table(xml: bytes, area: CellRange) -> bytes:
    table = parse(xml)
    own = CellRange(table.attributes["ref"])
    if own.max_row < area.min_row - 1 or own.min_col > area.max_col:
        return xml
    if table.attributes.get("totalsRowCount", "0") != "0":
        raise ValueError("its Excel table ends in a total row, which you can switch off")
    if own.max_row >= area.max_row:
        return xml
    own.max_row = area.max_row
    ranges = [e for one in (table, *table.all("autoFilter")) for e in one.set("ref", own.coord)]
    return edited(xml, ranges + table.set("insertRow", "0"))


def _extended_sheet(
    xml: bytes, area: CellRange, rows: list[list[Cell]], formats: list[str]
) -> bytes:
    def inspect(element: Element) -> None:
        is_array = element.name == "f" and element.attributes.get("t") in ("array", "dataTable")
        if (is_array or element.name == "mergeCell") and not area.isdisjoint(
            taken := CellRange(element.attributes["ref"])
        ):
            what = "an array formula" if is_array else "merged cells"
            raise ValueError(f"it has {what} in {taken}, where the rows would go")
        if element.name == "row" and float(element.attributes.get("r", math.inf)) < area.min_row:
            element.children.clear()  # to save memory

    sheet = parse(xml, inspect)
    (data,) = sheet.all("sheetData")
    columns = [column.attributes for group in sheet.all("cols") for column in group.all("col")]
    column_styles = {
        number: column.get("style", "0")
        for column in columns
        for number in range(int(column["min"]), min(int(column["max"]), area.max_col) + 1)
    }
    old_rows, new_rows, edits = _numbered(data.all("row")), {}, []
    for number, values in enumerate(rows, area.min_row):
        # An empty row may be there already, for its formats or for formulas that show nothing.
        row = old_rows.get(number) or Element(data.prefix, "row", {}, b"", 0)
        old_cells = _numbered(row.all("c"))
        new_cells = {c: _uncomputed(xml, cell) for c, cell in old_cells.items() if cell.all("f")}
        row_style = row.attributes.get("customFormat") in ("1", "true") and row.attributes.get("s")
        for column, value in enumerate(map(for_workbook, values), 1):
            if value is None or value == "":
                continue
            place = f"{get_column_letter(column)}{number}"
            style = row_style or column_styles.get(column, "0")
            if old := old_cells.get(column):
                if old.all("f"):
                    raise ValueError(f"it has a formula in {place}, where a setting would go")
                style = old.attributes.get("s", "0")
            if is_stored_number(value) and not _shows(formats[int(style)], value):
                style = "0"
            new_cells[column] = _cell(row.prefix, place, style, value)
        if number in old_rows:
            edits += _merged(row, old_cells, dict(sorted(new_cells.items())))
            edits += row.set("spans", f"1:{max([area.max_col, *old_cells])}")
        else:
            name, cells = f"{row.prefix}row".encode(), b"".join(new_cells.values())
            new_rows[number] = b'<%s r="%d">%s</%s>' % (name, number, cells, name)
    for size in sheet.all("dimension"):
        edits += size.set("ref", area.union(CellRange(size.attributes["ref"])).coord)
    return edited(xml, edits + _merged(data, old_rows, new_rows))


def _uncomputed(xml: bytes, cell: Element) -> bytes:
    """A formula without its saved value, which is that of an empty row.

    Spreadsheet programs trust a saved value, and would carry it into the run's outcome.
    """
    formula = cell.all("f")[0]
    tag = re.sub(rb"""\st\s*=\s*["']\w+["']""", b"", cell.tag)  # the value's type
    return tag + xml[formula.start : formula.end] + xml[cell.inner_end : cell.end]


def _numbered(elements: list[Element]) -> dict[int, Element]:
    """Rows by number, or cells by column. One that states no place follows the one before."""
    found, number = {}, 0
    for element in elements:
        if (place := element.attributes.get("r")) is None:
            number += 1
        else:
            number = int(float(place)) if element.name == "row" else coordinate_to_tuple(place)[1]
        found[number] = element
    return found


def _merged(parent: Element, old: dict[int, Element], new: dict[int, bytes]) -> list[Edit]:
    """Put each new child in its place in the order, instead of any old one of the same number."""
    edits, end = [], max((element.end for element in old.values()), default=None)
    if end is None:
        return [parent.append(b"".join(new.values()))]
    for number, text in new.items():
        start = next((element.start for own, element in old.items() if own >= number), end)
        edits.append((start, old[number].end if number in old else start, text))
    return edits


def _shows(number_format: str, value: float) -> bool:
    """Another format could show 45 as 4500% or as a date, and 0.25 as 0."""
    fixed = re.fullmatch(r"[#,]*0(?:\.([0#]+))?", number_format)
    return number_format == "General" or bool(fixed and round(value, len(fixed[1] or "")) == value)


def _cell(prefix: str, place: str, style: str, value: Cell) -> bytes:
    """Text goes in the cell itself, so the list of shared strings stays as it is."""
    p = prefix
    if isinstance(value, bool):
        kind, contents = "b", f"<{p}v>{value:d}</{p}v>"
    elif is_stored_number(value):
        kind, contents = "n", f"<{p}v>{value!r}</{p}v>"
    else:
        text = escape(str(value), {"\r": "&#13;"})
        kind, contents = "inlineStr", f'<{p}is><{p}t xml:space="preserve">{text}</{p}t></{p}is>'
    return f'<{p}c r="{place}" s="{style}" t="{kind}">{contents}</{p}c>'.encode()
