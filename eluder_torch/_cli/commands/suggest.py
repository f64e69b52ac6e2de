"""`eluder suggest`: the next runs of a campaign, from its results so far."""

import math
from argparse import Namespace
from typing import Any

from torch import Tensor

from ..._io.tables.cells import Cell, key_of, text_of
from ..._io.tables.layout import spans
from ..._util.errors import warn
from ..campaign import Campaign
from ..inputs.matching import Identifiers
from ..inputs.runs import Runs, load_domain, read_runs
from ..inputs.source import ESTIMATES, Source
from ..output import MOST_COLUMNS_SHOWN, Report, brief
from ..runs_file import open_runs_file

_MOST_WARNINGS = 5


def run(options: Namespace) -> None:
    # Written before it is shown, so that nobody starts a run that the file does not record.
    with open_runs_file(options) as out:
        source = load_domain(options)
        runs = read_runs(source, options)
        if out and out.in_place and runs.is_source:
            raise ValueError(f"--out is {out.path}, the table of candidates. Choose another file.")
        report, header, rows = _suggest(source, runs, options)
        done = out and out.write(header, rows, source.table, runs)
    print(report.json() if options.json else report.summary(), flush=True)
    if done and not options.json:
        print(f"\n{done}")


def _suggest(
    source: Source, runs: Runs, options: Namespace
) -> tuple[Report, list[str], list[list[Cell]]]:
    doubts = [f"{doubt}. It counts as written" for _, doubt in sorted(runs.placed.doubts.items())]
    for doubt in doubts[:_MOST_WARNINGS]:
        warn(f"{doubt}; correct it if that is a slip.")
    if len(doubts) > _MOST_WARNINGS:
        warn(f"The like holds for {len(doubts) - _MOST_WARNINGS} more runs, which --json lists.")

    campaign = Campaign(source, runs, minimize=options.minimize, seed=options.seed)
    for warning in campaign.warnings:
        warn(warning)
    points = campaign.suggest(options.size)
    estimates = _estimates(campaign, points)
    report = Report()
    source.notes += runs.notes
    source.describe(report)
    report.data.update(target=options.target, minimize=options.minimize)
    report.data["warnings"] = doubts + campaign.warnings
    _describe_runs(report, runs, options)
    _describe_best(report, source, runs, campaign, options)
    header, rows = _table(source, points, estimates, options.target)
    _describe_suggestions(report, source, campaign, points, estimates, options)
    if len(points) < options.size:
        hint = " An empty outcome counts as pending: delete the rows that you will not run."
        if runs.is_source:
            hint = " Empty the cells that say pending for runs that you have not started."
        warn(
            f"--size is {options.size}, but {source.name} has only {len(points)} left to try."
            + (hint if runs.pending.any() else "")
        )
    if rows:
        shown = list(range(len(header) - len(ESTIMATES) * bool(campaign.lack)))
        if source.table is not None:  # its first columns tell which candidate is meant
            del shown[MOST_COLUMNS_SHOWN : header.index(options.target)]
        report.show([[text_of(row[i]) for i in shown] for row in [header, *rows]])
    return report, header, rows


def _estimates(campaign: Campaign, points: Tensor) -> list[list[float | None]]:
    """Mean and deviation for each point, to the deviation's third digit."""
    if campaign.lack or not len(points):
        return [[None, None] for _ in points]
    pairs = zip(*(part.tolist() for part in campaign.predict(points)), strict=True)
    return [
        [round(value, 2 - math.floor(math.log10(pair[1] or 1e-12))) for value in pair]
        for pair in pairs
    ]


def _settings(source: Source, points: Tensor) -> list[list[Cell]]:
    return [
        [int(c) if isinstance(c, float) and c.is_integer() and abs(c) < 1e15 else c for c in row]
        for row in source.decode(points)
    ]


def _in_words(source: Source, point: Tensor, target: str) -> str:
    """The first settings of a point of shape (1, d), after its name if it is a candidate."""
    pairs = list(zip(source.names, _settings(source, point)[0], strict=True))
    if (table := source.table) is not None and (source.points == point).all(1).any():
        (index,), names = _indices(source, point), Identifiers(source, target).names
        pairs[:0] = [(name, table.columns[table.names.index(name)][index]) for name in names[:1]]
    words = ", ".join(f"{name} {brief(cell)}" for name, cell in pairs[:MOST_COLUMNS_SHOWN])
    return words + ", ..." * (len(pairs) > MOST_COLUMNS_SHOWN)


def _describe_runs(report: Report, runs: Runs, options: Namespace) -> None:
    kinds = {"measured": runs.measured, "pending": runs.pending, "failed": runs.failed}
    rows = {kind: [runs.rows[i] for i in mask.nonzero()[:, 0]] for kind, mask in kinds.items()}
    report.data.update(results=options.results and str(options.results), runs=rows)
    counts = [
        f"{len(own):,} {kind}" + (f" ({spans(own)})" if kind != "measured" else "")
        for kind, own in rows.items()
        if own
    ]
    said = ", ".join(counts) or "no runs yet, so this is a first round"
    report.add("Results", f"{options.results}: {said}" if options.results else said)


def _describe_best(
    report: Report, source: Source, runs: Runs, campaign: Campaign, options: Namespace
) -> None:
    """The best outcome may be luck, so the model's own choice among the runs stands beside it."""
    report.data.update(best=None, best_by_estimate=None)
    measured, sign = runs.measured.nonzero()[:, 0], -1 if options.minimize else 1
    if not len(measured):
        return

    def describe(scores: Tensor) -> tuple[dict[str, Any], str]:
        run = int(measured[(sign * scores).argmax()])
        point = runs.placed.points[run, None]
        found = {"row": runs.rows[run], "point": _settings(source, point)[0]}
        listed = bool((source.points == point).all(1).any())
        allowed = listed if source.box is None else run not in runs.placed.doubts
        found |= {"outcome": runs.outcomes[run].item(), "allowed": allowed}
        found |= dict(zip(ESTIMATES, _estimates(campaign, point)[0], strict=True))
        outside = "" if allowed else f"; not a setting of {source.name}"
        return found, f"row {runs.rows[run]}: {_in_words(source, point, options.target)}{outside}"

    best, where = describe(runs.outcomes[measured])
    extreme = "lowest" if options.minimize else "highest"
    report.add("Best so far", f"{best['outcome']:.10g}, the {extreme} {options.target}, in {where}")
    report.data["best"] = best
    if not campaign.lack:
        means = campaign.predict(runs.placed.points[measured])[0]
        likely, where = describe(means)
        mean, deviation = (likely[name] for name in ESTIMATES)
        where = "the same run" if likely["point"] == best["point"] else where
        report.add("  by estimate", f"{mean} ± {deviation}, in {where}")
        report.data["best_by_estimate"] = likely


def _describe_suggestions(
    report: Report,
    source: Source,
    campaign: Campaign,
    points: Tensor,
    estimates: list[list[float | None]],
    options: Namespace,
) -> None:
    table, indices = source.table, _indices(source, points)
    rows = None if table is None else [table.row_numbers[index] for index in indices]
    said = f"{len(points)} run{'s' * (len(points) != 1)}"
    if rows:
        said += f" (row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))} of {source.name})"
    if len(points) < options.size:
        said += f", not {options.size}: every other setting is measured, pending or has failed"
    report.add("Suggested", said)
    basis = "the mean and deviation are estimates from a fitted model, without a run's own noise"
    if campaign.lack:
        basis = f"none yet: {campaign.lack}"
    report.add("Estimates", basis)
    report.data.update(
        points=_settings(source, points),
        indices=None if table is None else table.indices(indices),
        rows=rows,
        estimates=basis,
    )
    for i, name in enumerate(ESTIMATES):
        report.data[name] = None if campaign.lack else [pair[i] for pair in estimates]


def _indices(source: Source, points: Tensor) -> list[int]:
    """The first row of the candidates that holds each point."""
    rows = () if source.table is None else points
    return [int((source.points == point).all(1).nonzero()[0]) for point in rows]


def _table(
    source: Source, points: Tensor, estimates: list[list[float | None]], target: str
) -> tuple[list[str], list[list[Cell]]]:
    """The user's own columns, an empty one for the outcome, and the estimates.

    The empty one comes first, so that a paste under the same names puts no estimate in it.
    """
    names, rows = source.names, _settings(source, points)
    if (table := source.table) is not None:
        outputs = list(map(key_of, (target, *ESTIMATES)))
        own = [c for c, name in enumerate(table.names) if key_of(name) not in outputs]
        numeric = {c: i for i, c in enumerate(source.columns) if i not in source.categories}
        names = [table.names[column] for column in own]
        rows = [
            [row[numeric[c]] if c in numeric else table.columns[c][index] for c in own]
            for row, index in zip(rows, _indices(source, points), strict=True)
        ]
    return [*names, target, *ESTIMATES], [
        [*row, None, *pair] for row, pair in zip(rows, estimates, strict=True)
    ]
