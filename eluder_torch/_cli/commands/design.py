"""`eluder design`: choose points, and report how near the best they are."""

import math
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._design.api import greedy_design, maximize_gain
from ..._design.optimal import optimal_design
from ..._design.result import Design
from ..._domain.box import Box, region_of
from ..._gain.layers import VarianceGain
from ..._io.tables.cells import Cell, key_of
from ..._io.tables.write import Style, write_table
from ..closeness import judge
from ..figures import draw_gain, draw_points
from ..inputs.design_request import Request, build_request
from ..inputs.model import describe_model, on_scale
from ..inputs.source import Source
from ..output import MOST_COLUMNS_SHOWN, Report, check_destination, deliver, watch_precision

_SCALARS = "gain gain_error upper_bound certificate exact efficiency cost timed_out"


def run(options: Namespace) -> None:
    ending = ".xlsx" if Path(options.data).suffix.lower() in (".xlsx", ".xlsm") else ".csv"
    tables = [f"design{ending}", *([f"refined{ending}"] if options.refine else [])]
    rules = [*options.existing, *options.forbidden, *options.region]
    polygons = [rule.removeprefix("inside:") for rule in rules if rule.startswith("inside:")]
    inputs = [options.data, options.kernel, *options.given, options.targets, *polygons]
    check_destination(options, [*tables, "kernel.yaml", "gain.png", "points.png"], inputs)
    request = build_request(options)
    source, arguments = request.source, {**request.shared, **request.limits}
    arguments["memory_limit"] = options.memory_limit
    with watch_precision() as estimated:
        if options.greedy:
            design = greedy_design(source.points, options.size, **arguments)
        else:
            design = _search(options, source.domain, options.size, **arguments)
        if source.log and design.upper_bound == math.inf:
            design = _with_bound_in_decades(design, request, options)

    report = Report(data={"gain_is_estimate": estimated()})
    _describe_request(report, request, options)
    _describe_design(report, design, request, options)
    _add_table(report, tables[0], source, design, shown=True)
    refined = None
    if options.refine:
        box = Box(source.points.amin(0), source.points.amax(0))
        size = len(design.points) or options.size
        refined = _search(options, box, size, start=design.points, restarts=0, **request.shared)
        sentence, figures = judge(refined, request, options.criterion)
        reached = _value_in_words(refined, figures, request.shared["noise"])
        report.add("Refined", f"{reached}, by gradient ascent in the bounding box")
        report.add("  how good there", sentence)
        report.data["refined"] = _fields(refined, source) | figures
        _add_table(report, tables[1], source, refined, shown=False)
    report.data.update(_fields(design, source))
    report.files["gain.png"] = lambda path: draw_gain(
        path, design, refined, source.name, options.criterion
    )
    report.files["points.png"] = lambda path: draw_points(path, request, design, refined)
    deliver(report, options)


def _search(options: Namespace, domain: Tensor | Box, size: int, **arguments: Any) -> Design:
    if options.criterion == "gain":
        return maximize_gain(domain, size, seed=options.seed, **arguments)
    layer = VarianceGain(**{name: arguments.pop(name) for name in ("kernel", "noise", "targets")})
    del arguments["target_noise"]
    return optimal_design(layer, domain, size, seed=options.seed, **arguments)


def _with_bound_in_decades(design: Design, request: Request, options: Namespace) -> Design:
    """Nothing is proved of a kernel behind a logarithm, but much on the box of the logarithms.

    That box leaves out the limits that involve a `log` factor, so its bound holds for the real one.
    """
    source, shared = request.source, request.shared
    assert source.box is not None
    box, log = region_of(source.box).tightened(), source.log
    linear: dict[str, Any] = {}
    for name in ("equalities", "inequalities"):
        matrix, right = getattr(box, name)
        if (kept := ~matrix[:, log].any(1)).any():
            linear[name] = matrix[kept], right[kept]
    levels = {c: values.log10() if c in log else values for c, values in box.levels.items()}
    wider = Box(*source.scaled(torch.stack([box.lower, box.upper])), levels=levels, **linear)
    moved = {n: source.scaled(shared[n]) for n in ("given", "targets") if shared[n] is not None}
    arguments = shared | moved | {"kernel": on_scale(shared["kernel"]), "min_spacing": None}
    found = _search(options, wider, options.size, restarts=0, **arguments)
    return replace(
        design,
        upper_bound=found.upper_bound,
        upper_bounds=found.upper_bounds,
        certificate=found.certificate,
        timed_out=design.timed_out or found.timed_out,
    )


def _describe_request(report: Report, request: Request, options: Namespace) -> None:
    noise, given, targets = (request.shared[name] for name in ("noise", "given", "targets"))
    one_noise = None if isinstance(noise, Tensor) else noise
    request.source.describe(report)
    describe_model(report, request.model.kernel, request.model.source, one_noise)
    report.add("Noise", ("" if one_noise is None else f"{noise:.4g}; ") + request.noise_origin)
    counts = {
        "existing or pending points": len(given),
        "forbidden rows": int(request.forbidden.sum()),
        "targets": 0 if targets is None else len(targets),
    }
    if any(counts.values()):
        report.add("Given", ", ".join(f"{n:,} {what}" for what, n in counts.items() if n))
    gain = "information_gain" if targets is None else "target_gain"
    report.data["criterion"] = gain if options.criterion == "gain" else "variance_gain"
    report.data["targets"] = counts["targets"]


def _value_in_words(design: Design, figures: dict[str, Any], noise: float | Tensor) -> str:
    if (variance := figures.get("mean_variance")) is None:
        return f"{design.gain:.6g} nats"
    if "model_terms" in figures and not isinstance(noise, Tensor):
        return f"mean prediction variance {variance / noise:.4g} times the noise variance"
    before = variance * math.exp(design.gain)
    return f"mean prediction variance {variance:.4g}, down from {before:.4g}"


def _describe_design(report: Report, design: Design, request: Request, options: Namespace) -> None:
    chosen = f"{len(design.points)} points"
    status = "an estimate" if report.data["gain_is_estimate"] else "exact"
    if design.cost is not None:
        budget = f" of {options.budget:g}" if options.budget else ""
        chosen += f", costing {design.cost:g}{budget}"
    if design.timed_out:
        chosen += "; the time limit cut the search short"
    elif len(design.points) < options.size:
        chosen += f"; --size {options.size} did not fit the limits, or fewer points gave more"
    report.add("Design", chosen)
    sentence, figures = judge(design, request, options.criterion)
    aims = {"target_gain": " about the targets", "variance_gain": ", at the targets"}
    aimed = aims.get(report.data["criterion"], "")
    reached = _value_in_words(design, figures, request.shared["noise"])
    report.add("  gain", f"{reached}{aimed} ({status})")
    report.add("  how good", sentence)
    report.data.update(figures, how_good=sentence)
    if options.quota and design.indices is not None and (table := request.source.table):
        keys = request.limits["quotas"][0]
        typed = dict(zip(keys, table.labels(table.find(options.quota_column)), strict=True))
        picked = Counter(keys[index] for index in design.indices.tolist())
        listed = ", ".join(f"{typed[key]}: {count}" for key, count in sorted(picked.items()))
        report.add(f"  by {options.quota_column}", listed)


def _fields(design: Design, source: Source) -> dict[str, Any]:
    indices = None if design.indices is None else design.indices.tolist()
    numbers = source.table.row_numbers if source.table is not None else []
    return {
        "indices": source.file_indices(design.indices),
        "rows": None if indices is None else [numbers[index] for index in indices],
        "points": source.decode(design.points),
        **{name: getattr(design, name) for name in _SCALARS.split()},
        "increments": design.increments.tolist(),
        "upper_bounds": design.upper_bounds.tolist(),
    }


def _add_table(report: Report, name: str, source: Source, design: Design, *, shown: bool) -> None:
    """The design in the user's own columns, then its order, source row and added gain."""
    table = source.table
    extras: dict[str, list[Any]] = {"pick": list(range(1, len(design.points) + 1))}
    if table is None or design.indices is None:
        names = source.names
        rows: list[list[Cell]] = [
            [float(f"{cell:.12g}") if isinstance(cell, float) else cell for cell in row]
            for row in source.decode(design.points)
        ]
    else:
        indices = design.indices.tolist()
        names, rows = table.names, [[column[i] for column in table.columns] for i in indices]
        extras["source_row"] = [table.row_numbers[index] for index in indices]
    extras["added_gain"] = [float(f"{value:.6g}") for value in design.increments.tolist()]
    taken = set(map(key_of, names))
    header = [*names, *(_unused(extra, taken) for extra in extras)]
    rows = [[*row, *added] for row, *added in zip(rows, *extras.values(), strict=True)]

    report.files[name] = lambda path: write_table(path, header, rows, Style.of(table))
    if shown and rows:
        own = range(len(names)) if len(names) <= MOST_COLUMNS_SHOWN else range(0)
        kept = [len(names), *own, *range(len(names) + 1, len(header))]
        report.show([[row[i] for i in kept] for row in [header, *rows]])


def _unused(name: str, taken: set[str]) -> str:
    return name if name not in taken else _unused(name + "_", taken)
