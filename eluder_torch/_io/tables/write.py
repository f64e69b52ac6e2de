"""Write rows as CSV or .xlsx. Text that looks like a formula stays text."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .cells import FORMULA_STARTS, Cell, parse_number, text_of
from .encoding import Encoding
from .table import Table

_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Style:
    """How a text table is written. With no `encoding`, it is UTF-8."""

    delimiter: str = ","
    decimal: str = "."
    encoding: Encoding | None = None

    @classmethod
    def of(cls, table: Table | None) -> "Style":
        """The style in which `table` was read."""
        if table is None:
            return cls()
        delimiter = (table.delimiter or " ").strip(" ") or ","
        return cls(delimiter, table.decimal or ".", table.encoding)


def write_table(path: Path, names: list[str], rows: list[list[Cell]], style: Style) -> None:
    """A path that ends in .xlsx gets a workbook, and any other delimited text."""
    if path.suffix.lower() == ".xlsx":
        _write_workbook(path, [list(names), *rows])
        return
    text, encoding = as_lines([list(names), *rows], style), style.encoding
    if encoding is None or encoding.codec == "ascii":
        # Excel needs the byte-order mark to see UTF-8; other readers are happier without it.
        encoding = Encoding("utf-8", "\ufeff" * (not text.isascii()))
    path.write_bytes((encoding.mark + text).encode(encoding.codec))


def as_lines(rows: list[list[Cell]], style: Style) -> str:
    stream, typed = io.StringIO(), style.encoding.as_typed if style.encoding else {}
    csv.writer(stream, delimiter=style.delimiter).writerows(
        [_as_text(typed.get(cell, cell), style.decimal) for cell in map(_plain, row)]
        for row in rows
    )
    return stream.getvalue()


def _plain(cell: Cell) -> Cell:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _as_text(cell: Cell, decimal: str) -> str:
    if isinstance(cell, float):
        text = repr(cell)
        if len(text.partition(".")[2]) == 3 and "e" not in text and decimal == ",":
            text += "0"  # 1,234 alone could be read as thousands
        return text.replace(".", decimal)
    text = "" if cell is None else str(cell)
    is_number = any(parse_number(text_of(text), mark) is not None for mark in ".,")
    dangerous = text.lstrip(" ").startswith(FORMULA_STARTS) and not is_number
    return "'" + text.lstrip(" ") if dangerous else text


def _write_workbook(path: Path, rows: list[list[Cell]]) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    sheet: Any = book.active
    sheet.title = "design"
    for row_number, row in enumerate(rows, 1):
        for column_number, value in enumerate(map(for_workbook, row), 1):
            cell = sheet.cell(row_number, column_number, value)
            if isinstance(value, str):
                cell.data_type = "s"
    book.save(path)


def for_workbook(cell: Cell) -> Cell:
    cell = _plain(cell)
    if isinstance(cell, float) and math.isinf(cell):
        return str(cell)
    return _NOT_IN_XML.sub("\ufffd", cell) if isinstance(cell, str) else cell
