"""Copy a user's own table with rows added at its end, or refuse."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from xml.parsers.expat import ExpatError

from .cells import Cell, text_of
from .files import ReadOptions
from .table import Table, read_table
from .write import Style, as_lines


def write_extended(
    copy: Path, table: Table, options: ReadOptions, rows: list[list[Cell]], style: Style
) -> None:
    """`table` was read with `options`, and `rows` have its columns."""
    path = Path(table.source)
    try:
        if table.sheet is None:
            copy.write_bytes(_extended_text(path.read_bytes(), rows, style))
        else:
            from .workbook_rows import extend_workbook  # openpyxl is slow to import

            extend_workbook(path, copy, table.sheet, rows)
        if not _reads_back(copy, table, options, rows):
            raise ValueError("rows added at its end would not be read as part of its table")
    except (ValueError, ExpatError) as why:
        raise ValueError(
            f"{path} was left as it is, since {why}. Choose another --out file, and paste its "
            "rows in."
        ) from None


def _extended_text(data: bytes, rows: list[list[Cell]], style: Style) -> bytes:
    codec = style.encoding.codec if style.encoding else "utf-8"
    text, lines = data.decode(codec), as_lines(rows, style)
    body = text.rstrip("\x1a")  # DOS programs end a file with this mark, which must stay last
    ending = found[0] if (found := re.search(r"\r\n?|\n", body)) else "\n"
    lines = ending * (not body.endswith(("\r", "\n"))) + lines.replace("\r\n", ending)
    try:
        added, mark = lines.encode(codec), text[len(body) :].encode(codec)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"its encoding, {codec}, has no {lines[error.start]!r}, which UTF-8 has"
        ) from None
    return data.removesuffix(mark) + added + mark


def _reads_back(copy: Path, table: Table, options: ReadOptions, rows: list[list[Cell]]) -> bool:
    """Whether the old rows are as they were, with the new ones after them in the right columns."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given at the first reading
            longer = read_table(copy, replace(options, computed=False))
    except ValueError:
        return False
    return all(
        len(new) == len(old) + len(added)
        and list(new[: len(old)]) == list(old)
        and [bool(text_of(cell)) for cell in new[len(old) :]] == [bool(text_of(c)) for c in added]
        for old, new, *added in zip(table.columns, longer.columns, *rows, strict=False)
    )
