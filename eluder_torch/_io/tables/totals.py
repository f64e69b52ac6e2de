"""Tell a row of totals from a last row of data, by its values."""

import math
import re

import numpy as np

from .cells import (
    Cell,
    decimal_marks,
    is_stored_number,
    key_of,
    looks_numeric,
    parse_number,
    text_of,
)

_MEAN = "mean|average|avg|mittelwert|moyenne"
_LABEL = re.compile(
    rf"((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|somme|totale|totaal|suma|{_MEAN}):?"
)


def _label(cells: list[Cell]) -> str:
    return next((key_of(cell) for cell in cells if text_of(cell) and not looks_numeric(cell)), "")


def has_total_label(cells: list[Cell]) -> bool:
    return _LABEL.fullmatch(_label(cells)) is not None


def is_subtotal(cells: list[Cell]) -> bool:
    """This label names nothing else, so it needs no check, wherever it stands."""
    mentioned = any(isinstance(cell, str) and "total" in cell.lower() for cell in cells)
    return mentioned and re.fullmatch("sub[ -]?totals?:?", _label(cells)) is not None


def is_total(rows: list[list[Cell]], numeric: list[int]) -> bool | None:
    """Whether the last row sums up the others. None if neither label nor values settle it."""
    *above, last = rows
    verdict = _sums_up(last, above, numeric)
    if verdict or not has_total_label(last):
        return verdict
    # A mean may stand below a total.
    return _sums_up(last, [c for c in above if not has_total_label(c)], numeric) or verdict


def _sums_up(last: list[Cell], rows: list[list[Cell]], numeric: list[int]) -> bool | None:
    labelled, averaged = has_total_label(last), re.search(_MEAN, _label(last))
    votes = decimal_marks(cell for cells in [*rows[:200], last] for cell in cells)
    mark = "," if votes[","] > votes["."] else "."

    def value(cells: list[Cell], column: int) -> float | None:
        cell: Cell = cells[column] if column < len(cells) else ""
        return float(cell) if is_stored_number(cell) else parse_number(text_of(cell), mark)

    sums, means, ordinary = [], [], []
    for column in numeric:
        if (own := value(last, column)) is None:
            continue
        above = np.array([v for cells in rows if (v := value(cells, column)) is not None])
        if not len(above) or not np.isfinite(above).all():
            return False
        rounding = 0.51 * 10.0 ** -len(text_of(last[column]).partition(mark)[2])
        adds_up = math.isclose(own, above.sum(), rel_tol=1e-9, abs_tol=rounding)
        # With few terms, as in (1, 0), (0, 1), (1, 1), a row is the sum of the others by chance.
        sums.append(adds_up and (labelled or (own != 0 and len(set(above) - {0}) > 2)))
        if not labelled and not sums[-1]:
            return False
        means.append(math.isclose(own, above.mean(), rel_tol=1e-9, abs_tol=rounding))
        ordinary.append(abs(own - np.median(above)) <= 2 * np.ptp(above))
    if not labelled:
        return None if len(sums) > 1 else False
    if all(map(max, sums, means)) and (any(sums) or not sums or averaged):
        return True
    return False if all(ordinary) and not any(sums) and not averaged else None
