"""Add rows to the end of a user's own table, or leave it as it is."""

import re
import shutil
import warnings
import zipfile
from pathlib import Path

from ..files import write_whole
from .cells import Cell, is_stored_number, text_of
from .files import ReadOptions
from .table import Table, read_table
from .write import Style, as_lines, fill_sheet

# The parts of a workbook that openpyxl writes back. It drops or redraws charts and pictures.
_KEPT_PARTS = re.compile(
    r".*/|.*\.rels|\[Content_Types]\.xml|docProps/.*"
    r"|xl/(workbook|styles|sharedStrings|theme/\w+|worksheets/\w+)\.xml"
)


def append_rows(
    path: Path, table: Table, options: ReadOptions, rows: list[list[Cell]], decimal: str
) -> None:
    """`table` is `path` as read with `options`, and `rows` have its columns."""

    def write(copy: Path) -> None:
        if table.delimiter is None:
            _extend_workbook(path, copy, table, rows)
        else:
            _extend_text(path, copy, Style(table.delimiter, decimal, table.encoding), rows)
        if not _reads_back(copy, table, options, rows):
            raise _refusal(path, "rows added at its end would not be read as part of its table")
        shutil.copymode(path, copy)

    real = path.resolve()
    write_whole({real.name: write}, real.parent)


def _refusal(path: Path, why: str) -> ValueError:
    return ValueError(
        f"{path} was left as it is, since {why}. Choose another --out file, and paste its rows in."
    )


def _extend_text(path: Path, copy: Path, style: Style, rows: list[list[Cell]]) -> None:
    assert style.encoding is not None
    codec = style.encoding.codec.replace("ascii", "utf-8")
    text, lines = path.read_bytes().decode(codec).rstrip("\x1a"), as_lines(rows, style)
    ending = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    text += ending * (not text.endswith(("\r", "\n"))) + lines.replace("\r\n", ending)
    try:
        copy.write_bytes(text.encode(codec))
    except UnicodeEncodeError as error:
        raise _refusal(path, f"its encoding, {codec}, has no {text[error.start]!r}") from None


def _extend_workbook(path: Path, copy: Path, table: Table, rows: list[list[Cell]]) -> None:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        plain = all(map(_KEPT_PARTS.fullmatch, archive.namelist()))
    with warnings.catch_warnings(record=True) as dropped:
        warnings.simplefilter("always", UserWarning)
        book = openpyxl.load_workbook(path, rich_text=True)
    cells = [cell for sheet in book.worksheets for row in sheet.rows for cell in row]
    formulas = (cell.data_type == "f" for cell in cells)
    if not plain or any(w.category is UserWarning for w in dropped) or any(formulas):
        raise _refusal(path, "saving it could lose charts, comments or the values of formulas")
    sheet = book[str(table.sheet)]
    last = max(n for n, row in enumerate(sheet.values, 1) if any(map(text_of, row)))
    if any(a.max_row > last and a.min_row <= last + len(rows) for a in sheet.merged_cells.ranges):
        raise _refusal(path, "it has merged cells where the rows would go")
    for cell in (cell for cell in cells if is_stored_number(cell.value)):
        cell.value, cell.data_type = repr(cell.value), "n"  # or openpyxl keeps only 16 digits
    fill_sheet(sheet, rows, last + 1)
    book.save(copy)


def _reads_back(copy: Path, table: Table, options: ReadOptions, rows: list[list[Cell]]) -> bool:
    """Whether the old rows are as they were, with the new ones after them in the right columns."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given at the first reading
            longer = read_table(copy, options)
    except ValueError:
        return False
    return all(
        len(new) == len(old) + len(added)
        and list(new[: len(old)]) == list(old)
        and [bool(text_of(cell)) for cell in new[len(old) :]] == [bool(text_of(c)) for c in added]
        for old, new, *added in zip(table.columns, longer.columns, *rows, strict=False)
    )
