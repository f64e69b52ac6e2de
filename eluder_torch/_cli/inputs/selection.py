"""Choose rows of a table by a flag column, by comparisons or by a polygon."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._io.tables.cells import key_of, parse_number
from ..._io.tables.table import Table
from .reading import read_extra

Mask = NDArray[np.bool_]

_COMPARISON = re.compile(r"(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*)")
_ORDERINGS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


def _terms(rule: str, table: Table) -> list[tuple[int, str | None, str]]:
    """A rule's (column, sign, value) terms. The sign is None for a flag column."""
    if rule == "all" or rule.startswith("inside:"):
        return []
    terms: list[tuple[int, str | None, str]] = []
    for part in [rule] if table.has(rule) else re.split(r"\s+and\s+", rule):
        found = None if table.has(part) else _COMPARISON.fullmatch(part.strip())
        terms.append(
            (table.find(found[1]), found[2], found[3]) if found else (table.find(part), None, "")
        )
    return terms


def label_columns(rules: Sequence[str], table: Table) -> set[int]:
    """The columns that the rules treat as labels, which are therefore no coordinates."""
    terms = (term for rule in rules for term in _terms(rule, table))
    return {column for column, sign, _ in terms if sign not in _ORDERINGS}


def select_rows(
    rules: list[str], flag: str, table: Table, coordinates: list[int], options: Namespace
) -> Tensor:
    """The rows that meet any of the rules."""
    chosen = np.zeros(len(table), dtype=bool)
    for rule in rules:
        rows = np.ones(len(table), dtype=bool)
        if rule.startswith("inside:"):
            rows = _inside(Path(rule.removeprefix("inside:")), options, table, coordinates[:2])
        for column, sign, value in _terms(rule, table):
            rows &= _compare(table, column, sign, value, f"{flag} {rule!r}")
        if not rows.any():
            table.notes.append(f"{flag} {rule!r} matches no row")
        chosen |= rows
    return torch.from_numpy(chosen)


def _compare(table: Table, column: int, sign: str | None, value: str, where: str) -> Mask:
    if sign is None:
        return table.flags(column)
    limit = parse_number(value, ".") if "," not in value else None
    if sign in _ORDERINGS:
        if limit is None:
            raise ValueError(f"{where} compares with {value!r}. Use a plain number, such as 2.5.")
        return np.asarray(_ORDERINGS[sign](table.numbers(column), limit))
    labels = [key_of(label) for label in table.labels(column)]
    equal = np.array([label == key_of(value) for label in labels])
    if limit is not None:
        equal |= np.array([parse_number(label, table.decimal or ".") == limit for label in labels])
    if not equal.any():  # most likely a typing error, and it would silently lift a restriction
        seen = ", ".join(map(repr, list(dict.fromkeys(labels))[:8]))
        raise ValueError(f"{where}: no row has {value!r}. The column holds {seen}.")
    return ~equal if sign == "!=" else equal


def _inside(path: Path, options: Namespace, table: Table, columns: list[int]) -> Mask:
    from matplotlib.path import Path as Polygon

    outline = read_extra(path, options)
    table.notes += outline.notes
    if len(columns) < 2 or len(outline) < 3:
        raise ValueError(f"inside:{path} needs two coordinates and at least three corners.")
    named = outline.has_header and table.has_header
    own = [outline.find(table.names[c] if named else str(i)) for i, c in enumerate(columns, 1)]
    corners = np.column_stack([outline.numbers(column) for column in own])
    points = np.column_stack([table.numbers(column) for column in columns])
    # A margin either way, since its sign depends on the direction: the edge counts as inside.
    margin, polygon = 1e-9 * np.ptp(corners, axis=0).max(), Polygon(corners - corners[0])
    inside = [polygon.contains_points(points - corners[0], radius=r) for r in (margin, -margin)]
    return np.asarray(inside[0] | inside[1])
