"""Read a table as the flags describe it."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._io.tables.cells import key_of, looks_numeric, percentage, text_of
from ..._io.tables.files import ReadOptions
from ..._io.tables.layout import spans
from ..._io.tables.table import Table, read_table


def shared_style(options: Namespace) -> ReadOptions:
    """The flags that hold for every table of a run, and not for DATA alone."""
    return ReadOptions(
        decimal=options.decimal, encoding=options.encoding, hidden_rows=options.hidden_rows
    )


def read_extra(path: Path, options: Namespace) -> Table:
    """A table of given points, targets or corners, whose layout no flag describes."""
    return with_gaps(read_table(path, shared_style(options)), options)


def with_gaps(table: Table, options: Namespace) -> Table:
    return replace(table.emptied(options.missing), real=tuple(options.real))


def from_first_row(table: Table, first_row: int | None, style: ReadOptions) -> Table:
    """Without the rows above `first_row`. Words above numbers are not skipped unasked."""
    flag, numbers = f"{style.prefix}first-row", np.asarray(table.row_numbers)
    if first_row is None:
        _require_no_words_on_top(table, flag, style)
        return table
    if not (above := numbers[numbers < first_row].tolist()):
        return table
    if len(above) == len(table) and style.expected is None:
        raise ValueError(f"{flag} is {first_row}, but {table.source} ends above that.")
    return replace(
        table.only(numbers >= first_row),
        notes=[*table.notes, f"skipped {spans(above)} of {table.source}: above {flag}"],
        skipped=[number for number in table.skipped if number >= first_row],
    )


def _require_no_words_on_top(table: Table, flag: str, style: ReadOptions) -> None:
    """Units and types would pass for labels, and for faulty numbers."""
    if table.is_array:
        return
    expected, words = style.expected, 0
    top = list(zip(*(column[:20] for column in table.columns), strict=True))
    for cells in map(list, top):
        has_number = any(looks_numeric(cell) or percentage(cell) is not None for cell in cells)
        if has_number or (expected is not None and expected.is_data(cells)):
            break
        words += 1
    for column, name in enumerate(table.names if words else []):
        below = [cells[column] for cells in top[words:] if text_of(cells[column])]
        numeric = 2 * sum(map(looks_numeric, below)) > len(below)
        wanted = numeric if expected is None else key_of(name) in map(key_of, expected.names)
        if wanted and (text := text_of(top[0][column])):
            first, last = table.row_numbers[0], table.row_numbers[words - 1]
            raise ValueError(
                f"{table.place(0, column)}: {text!r} stands in a row with no number. If that is "
                f"a row of units or types, pass {flag} {last + 1}. If it is data, correct it, or "
                f"pass {flag} {first}."
            )
