"""The runs of a campaign so far, from its results file."""

import difflib
import re
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..._domain.box import region_of
from ..._domain.rows import first_occurrences
from ..._io.tables.cells import PENDING, key_of, label_key, text_of
from ..._io.tables.expected import Expected
from ..._io.tables.files import ReadOptions, is_same_file
from ..._io.tables.table import Table, read_table
from .matching import Identifiers, Placed, Written, place_among_candidates, place_in_region
from .reading import from_first_row, shared_style, with_gaps
from .results import find_column, read_outcomes, read_settings
from .source import DESIGN_COLUMNS, ESTIMATES, Source, load_source


@dataclass
class Runs:
    """One entry for each run. `outcomes` is NaN for those that are pending or have failed."""

    placed: Placed
    outcomes: Tensor
    failed: Tensor
    rows: list[int] = field(default_factory=list)  # their numbers in the file
    notes: list[str] = field(default_factory=list)
    table: Table | None = None  # all its rows, as read with `style`
    style: ReadOptions = field(default_factory=ReadOptions)
    is_source: bool = False  # whether the outcomes stand in the table of candidates itself

    @property
    def measured(self) -> Tensor:
        return ~self.outcomes.isnan()

    @property
    def pending(self) -> Tensor:
        return ~self.measured & ~self.failed


def load_domain(options: Namespace) -> Source:
    """The factors or the candidates, among whose inputs the outcome never is."""
    if not key_of(options.target) or key_of(options.target) in ESTIMATES:
        raise ValueError(f"--target is {options.target!r}. Name the column of measured outcomes.")
    source = load_source(options, options.target)
    if key_of(options.target) in map(key_of, source.names):
        raise ValueError(
            f"--target is {options.target!r}, which is an input of {source.name}. Name the column "
            f"of outcomes, or take it out of {'--columns' if source.table else 'the factors'}."
        )
    if source.table is None:
        if options.skip_incomplete:
            raise ValueError(
                f"--skip-incomplete is for a table, but {source.name} describes factors. Drop it."
            )
        return source
    if options.columns is None:
        _require_no_outcome_as_input(source, source.table, options.target)
    if source.table.has(options.target):
        source.ignored.append(f"{options.target} (the outcome, read from --results alone)")
    if twins := int((~first_occurrences(source.points)).sum()):
        source.notes.append(f"{twins:,} row(s) repeat an earlier one's inputs, and count as it")
    return source


def _require_no_outcome_as_input(source: Source, table: Table, target: str) -> None:
    """The table may hold the outcome under a longer name, or --target may be mistyped."""
    names, likeness = {_without_unit(n): n for n in source.names}, 1.0 if table.has(target) else 0.8
    for key in difflib.get_close_matches(_without_unit(target), names, 1, likeness):
        raise ValueError(
            f"{table.source} has a column {names[key]!r}, which could be an input or the outcome "
            f"{target!r}. Give the two one name, or list the inputs with --columns."
        )


def _without_unit(name: str) -> str:
    return re.sub(r"[(\[].*[)\]]$|%$", "", key_of(name)).strip(" _/,")


def read_runs(source: Source, options: Namespace) -> Runs:
    path: Path | None = options.results
    if path is None:
        none = source.points[:0]
        return Runs(Placed(none, none, none), none[:, 0], none[:, 0].bool())
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        remedy = "Correct the path, or, for a first round, leave --results out."
        if options.out is not None and options.out.resolve() == path.resolve():
            remedy = (
                f"For a first round, leave --results out{', add --overwrite' * path.exists()} and "
                f"keep --out {options.out}, which starts the file. From then on, pass both."
            )
        state = "is empty" if path.exists() else "does not exist"
        raise ValueError(f"--results is {path}, which {state}. {remedy}")

    identifiers = Identifiers(source, options.target)
    categories = (label for labels in source.categories.values() for label in labels)
    expected = Expected(
        (options.target, *source.names, *identifiers.names),
        frozenset([*map(label_key, categories), *identifiers.labels]),
        ESTIMATES,
    )
    style = replace(
        shared_style(options),
        sheet=options.results_sheet,
        last_row=options.results_last_row,
        expected=expected,
        prefix="--results-",
    )
    whole = read_table(path, style)
    if options.results_sheet and whole.sheet is None:
        raise ValueError(f"--results-sheet is for a workbook, which {path} is not. Drop it.")
    own = source.table
    is_source = own is not None and is_same_file(path, own.source) and own.sheet == whole.sheet
    first_row = options.results_first_row or (options.first_row if is_source else None)
    table = with_gaps(from_first_row(whole, first_row, style), options)
    target = _target_column(table, source, options.target)
    table = _rows_of_runs(table, expected, target, is_source)

    outcomes, failed = np.full(len(table), np.nan), np.zeros(len(table), dtype=bool)
    if target is not None:
        outcomes, failed = read_outcomes(table, target)
    written = _written(table, source, any(map(table.has, identifiers.names)))
    if source.box is None:
        placed = place_among_candidates(written, source, identifiers)
        if (
            target is not None
            and not first_occurrences(torch.cat([placed.points, source.points]))[len(table) :].any()
        ):
            _require_none_marked_pending(table, target, is_source)
    else:
        placed = place_in_region(written, source, region_of(source.box))
    values, rows = (torch.from_numpy(outcomes), torch.from_numpy(failed)), list(table.row_numbers)
    return Runs(placed, *values, rows, table.notes, whole, style, is_source)


def _require_none_marked_pending(table: Table, target: int, is_source: bool) -> None:
    """For results that cover every candidate, where the word most likely means "not yet tried"."""
    rows = [row for row, cell in enumerate(table.columns[target]) if key_of(cell) == PENDING]
    if rows:
        remedy = "Empty those cells" if is_source else "Delete those rows"
        raise ValueError(
            f"{table.place(rows[0], target)}: {text_of(table.columns[target][rows[0]])!r} means "
            f"that a run is under way, and with the {len(rows):,} rows that say so, no candidate "
            f"is left. {remedy}, except for the runs that you have started."
        )


def _target_column(table: Table, source: Source, target: str) -> int | None:
    """None for a design fresh from `eluder design`, in which no column could be meant."""
    if (column := find_column(table, target)) is not None:
        return column
    known = [*(source.names if source.table is None else source.table.names), *DESIGN_COLUMNS]
    if table.has("added_gain") and set(table.names) <= set(known):
        table.notes.append(f"{table.source} has no column {target!r} yet, so its runs are pending")
        return None
    raise ValueError(
        f"--target is {target!r}, but {table.source} has no such column. It has "
        f"{', '.join(map(repr, table.names[:30]))}. Name one of them, or add the column."
    )


def _rows_of_runs(table: Table, expected: Expected, target: int | None, is_source: bool) -> Table:
    """Without rows that hold only notes or run numbers, or candidates that are yet to be run."""
    columns = list(expected.named(table.names).values())
    if is_source and target is not None:
        columns = [target]
        table.notes.append("the results stand among the candidates, so an empty cell is no run")
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    filled = np.array([any(map(text_of, cells)) for cells in rows], dtype=bool)
    return table.only(filled, None if is_source else "without settings or an outcome")


def _written(table: Table, source: Source, identified: bool) -> Written:
    """A column may be missing if the factor never varies, or the runs name their candidates."""
    lower, upper = source.bounds
    values = torch.full((len(table), len(source.names)), torch.nan, dtype=torch.float64)
    rounding, columns = torch.zeros_like(values), [find_column(table, n) for n in source.names]
    for i, column in enumerate(columns):
        if column is None:
            if lower[i] < upper[i] and not identified:
                raise ValueError(
                    f"{table.source} has no column {source.names[i]!r}, an input of "
                    f"{source.name}. It has {', '.join(map(repr, table.names[:30]))}. Add it, or "
                    f"rename one{', or list the inputs with --columns' * (source.box is None)}."
                )
        elif i in source.categories:
            codes = source.codes(table, column, source.categories[i], gaps=True)
            values[:, i] = values.new_tensor(codes)
        else:
            largest = max(abs(lower[i].item()), abs(upper[i].item()))
            numbers = read_settings(table, column, largest)
            values[:, i], rounding[:, i] = map(torch.from_numpy, numbers)
    values = torch.where(values.isnan() & (lower == upper), lower, values)
    return Written(table, columns, values, rounding)
