"""Which columns are coordinates. Values decide; a name only says what they might be."""

import re

import numpy as np

from .cells import is_missing, key_of, looks_decorated, looks_numeric, parse_number
from .table import Table

_IDENTIFIER = re.compile(r"(.*[ _.-])?(id|idx|uuid|fid|objectid)|#|unnamed: ?\d+")
_COUNTER = re.compile(
    r"(column 1|row|run|site|station|plot|trial|sample|point|pick|number|name)s?"
    r"|index|nr\.?|no\.|.*[ _.-]n[or]\.?"
)
# These name measurements as often: acid, melt index, nitric oxide, nitrogen, current.
_EITHER = re.compile(r".*(id|index)|no|n|i")
# Quantities that may well go up in ones: by their first word, or by a unit at the end.
_AXIS = re.compile(
    r"([xyzt]\d*|time|year|yr|month|week|day|hour|minute|age|depth|height|elevation|altitude"
    r"|dist(ance)?|position|(east|north)(ing)?|lat(itude)?|lon(gitude)?|temp(erature)?|dose|ph)"
    r"([ _.(\[].*)?|.*[ _(\[]([kcm]?[mg]|ml|ft|s|min|h|°[cf]|%)[)\]]?|(.* )?(acid|lipid)"
)


def choose_coordinates(table: Table, free: list[int]) -> tuple[list[int], list[str]]:
    """The coordinates among the `free` columns, and the others' names with the reason."""
    if table.is_array and not table.has_header:
        return free, []
    reasons = {column: _why_no_numbers(table, column) for column in free}
    numeric = [column for column in free if reasons[column] is None]
    doubts = {}
    for column in numeric:
        verdict = _is_identifier(table, column, column == numeric[0], len(numeric) == 1)
        if verdict is True:
            reasons[column] = "an identifier"
        elif verdict or column in table.hidden_columns:
            doubts[column] = verdict or "is hidden"
    chosen = [column for column in numeric if reasons[column] is None]
    if doubts:
        said = "; ".join(f"column {table.names[c]!r} {question}" for c, question in doubts.items())
        sure = [column for column in chosen if column not in doubts]
        without = f", or --columns {_listed(table, sure)} to leave it out" if sure else ""
        raise ValueError(
            f"{table.source}: {said}. Pass --columns {_listed(table, chosen)} to use it{without}."
        )
    return chosen, [f"{table.names[column]} ({why})" for column, why in reasons.items() if why]


def _listed(table: Table, columns: list[int]) -> str:
    """As --columns takes them: by position where a name would need quoting."""
    names = (table.names[column] for column in columns)
    plain = (name if name.isidentifier() and table.names.count(name) == 1 else "" for name in names)
    return ",".join(name or str(column + 1) for name, column in zip(plain, columns, strict=True))


def _why_no_numbers(table: Table, column: int) -> str | None:
    cells = table.columns[column]
    if not isinstance(cells, list):
        return None
    if all(map(is_missing, cells)):
        return "empty"
    # A column that is mostly numbers is kept, so that its other cells are reported.
    present = [cell for cell in cells[:2000] if not is_missing(cell)]
    if 2 * sum(looks_numeric(c) or looks_decorated(c) for c in present) < len(present):
        return "text"
    return None


def _is_identifier(table: Table, column: int, first: bool, alone: bool) -> bool | str:
    """True or False if that is settled, and else the question in words."""
    name = key_of(table.names[column]) if table.has_header else ""
    labels = table.labels(column, 5000)
    present = [label for label in labels if not is_missing(label)]
    whole = all(label.isdecimal() for label in present)
    if _IDENTIFIER.fullmatch(name) or re.search("[a-z]I[Dd]$", table.names[column]):
        numbers = (parse_number(label, table.decimal or ".") for label in present)
        fractions = any(number % 1 for number in numbers if number)
        return not fractions or "is named like an identifier, but holds fractions"
    if not whole or alone or len(present) < 2:
        return False
    values = np.array([float(label) for label in present])
    gaps, rising = np.diff(np.sort(values)), bool((np.diff(values) > 0).all())
    distinct = bool(gaps.all())
    counts = distinct and len(values) > 2 and bool((gaps == 1).mean() >= 2 / 3)
    question = f"holds {', '.join(present[:3])}, ..., which could be row numbers or a coordinate"
    if _COUNTER.fullmatch(name):
        return distinct or (name != "row" and question)  # a grid's rows repeat
    if _AXIS.fullmatch(name):
        return False
    if _EITHER.fullmatch(name):
        return counts or (distinct and first and question)
    numbered = counts and rising and values[0] <= 1
    if not table.has_header:
        return numbered and column == 0 and question
    return (numbered or (counts and first)) and question
