"""`eluder measure`: the eluder dimension, and the gains that go with it."""

import math
from argparse import Namespace
from typing import Any

import numpy as np

from ..._classes.rkhs_ball import RKHSBall
from ..._covariance.recognise import Kernel, as_scalar_covariance
from ..._design.critical import critical_gain
from ..._design.result import Bracket
from ..._dimension.api import eluder_dimension
from ..._dimension.function_class import FunctionClass
from ..._dimension.result import EluderDimension
from ..._dimension.width import width_unit
from ..._gain.functional import information_gain
from ..figures import draw_brackets
from ..inputs.classes import class_of
from ..inputs.model import Measured, choose_model, describe_model
from ..inputs.source import Source, load_source
from ..output import Report, check_destination, deliver, watch_precision

_MOST_ROWS_FOR_GAIN = 5000


# The classes that each of these flags applies to.
_APPLIES = {
    **dict.fromkeys(
        (
            "kernel",
            "model",
            "lengthscale",
            "outputscale",
            "noise",
            "fit",
            "critical",
            "categorical",
        ),
        ("rkhs",),
    ),
    "radius": ("rkhs", "linear", "quadratic", "glm", "network"),
    "outputs": ("linear", "quadratic", "glm", "network", "finite"),
    "norm": ("linear", "quadratic", "glm"),
    "link": ("glm",),
    "hidden": ("network",),
    "weights": ("network",),
}


def run(options: Namespace) -> None:
    for flag, classes in _APPLIES.items():
        if getattr(options, flag) and options.function_class not in classes:
            raise ValueError(
                f"--{flag} is for --class {' or '.join(classes)}. Drop it, or change the class."
            )
    options.radius = options.radius or 1.0
    inputs = [options.data, options.kernel, options.weights]
    check_destination(options, ["kernel.yaml", "bracket.png", "sequence.pt"], inputs)
    source, report = load_source(options, options.fit), Report()
    running = {"seed": options.seed, "time_limit": options.time_limit, "progress": options.progress}
    model = None
    if options.function_class == "rkhs":
        tables = [] if source.table is None else [Measured(source.table, source.points, None)]
        model = choose_model(options, source, tables)
        kind: FunctionClass = RKHSBall(model.kernel, options.radius)
        source.describe(report)
        describe_model(report, model.kernel, model.source, model.noise)
    else:
        kind = class_of(options, source.domain, len(source.names))
        source.describe(report)
        report.add("Class", repr(kind))
    report.data["class"] = options.function_class

    domain = None if options.function_class == "finite" else source.domain
    bracketing = {**running, "memory_limit": options.memory_limit}
    found = eluder_dimension(kind, domain, epsilon=options.epsilon, **bracketing)
    _describe_dimension(report, found, source)
    if model is not None:
        noise = model.noise or width_unit(options.epsilon, options.radius)
        _describe_gain(report, source, model.kernel, noise, options.kernel == "linear")
        if options.critical:
            critical = critical_gain(
                source.domain, kernel=model.kernel, noise=noise, c=options.critical, **running
            )
            words = f"{_words(critical)} at c = {options.critical:g}, noise {noise:.4g}"
            report.add("Critical gain", words)
            report.data["critical_gain"] = dict(_fields(critical), c=options.critical, noise=noise)

    others = [
        eluder_dimension(kind, domain, epsilon=epsilon, restarts=0, **bracketing)
        for epsilon in _other_epsilons(options, source, None if model is None else model.kernel)
    ]
    if others:
        _describe_sweep(report, sorted([found, *others], key=lambda result: result.epsilon))
    report.files["sequence.pt"] = found.save
    report.files["bracket.png"] = lambda path: draw_brackets(path, [found, *others], source.name)
    deliver(report, options)


def _describe_sweep(report: Report, sweep: list[EluderDimension]) -> None:
    report.data["sweep"] = [{"epsilon": r.epsilon, **_fields(r), **_theorems(r)} for r in sweep]
    columns = {
        "Theorem 3.2": "theorem_lower",
        "lower": "lower",
        "upper": "upper",
        "Theorem 3.1": "theorem_upper",
    }
    shown = {name: field for name, field in columns.items() if getattr(sweep[0], field) is not None}
    rows = [[f"{r.epsilon:.4g}", *(str(getattr(r, f)) for f in shown.values())] for r in sweep]
    report.table = [["epsilon", *shown], *rows]


def _other_epsilons(options: Namespace, source: Source, kernel: Kernel | None) -> list[float]:
    if options.sweep or options.out is None:
        return sorted(set(options.sweep or []) - {options.epsilon})
    largest = 8 * options.epsilon
    if options.function_class == "rkhs":
        prior = as_scalar_covariance(kernel, source.points).diagonal(source.points).max().item()
        largest = min(0.9 * 2 * options.radius * math.sqrt(prior), 30 * options.epsilon)
    if largest <= options.epsilon:
        return []
    return sorted({float(f"{e:.3g}") for e in np.geomspace(options.epsilon, largest, 5)[1:]})


def _words(bracket: Bracket) -> str:
    if bracket.exact:
        return f"exactly {bracket.lower:,}"
    late = " (the time limit cut the search short)" if bracket.timed_out else ""
    if bracket.upper == math.inf:
        return f"at least {bracket.lower:,}, with no upper bound proved{late}"
    return f"between {bracket.lower:,} and {bracket.upper:,}{late}"


def _fields(bracket: Bracket) -> dict[str, Any]:
    return {name: getattr(bracket, name) for name in ("lower", "upper", "exact", "timed_out")}


def _theorems(found: EluderDimension) -> dict[str, Any]:
    return {"theorem_lower": found.theorem_lower, "theorem_upper": found.theorem_upper}


def _describe_dimension(report: Report, found: EluderDimension, source: Source) -> None:
    if not found.verify():
        raise RuntimeError("The sequence failed its recheck. This is a bug: please report it.")
    radius = getattr(found.function_class, "radius", None)
    upper = f"proved by {found.certificate}" if found.upper < math.inf else "none proved"
    if found.capped_by_pool:
        upper = "the number of usable rows caps it, so more rows might give more"
    scale = f"at epsilon {found.epsilon:g}" + ("" if radius is None else f", radius {radius:g}")
    wider = f" at epsilon {found.epsilon_used:.6g}" if found.epsilon_used > found.epsilon else ""
    report.lines += [
        ("Eluder dimension", f"{_words(found)} {scale}"),
        ("  lower bound", f"a sequence of {found.lower:,} points{wider}, each step rechecked"),
        ("  upper bound", upper),
    ]
    if found.theorem_upper is not None:
        theorem = (
            f"at most {found.theorem_upper:,}" if found.theorem_upper < math.inf else "no bound"
        )
        words = f"Theorem 3.2 gives at least {found.theorem_lower:,}; Theorem 3.1, {theorem}"
        report.add("  for comparison", words)
    report.data["eluder_dimension"] = {
        **_fields(found),
        "epsilon": found.epsilon,
        "epsilon_used": found.epsilon_used,
        "radius": radius,
        "certificate": found.certificate,
        "capped_by_pool": found.capped_by_pool,
        **_theorems(found),
        "indices": source.file_indices(found.indices),
        **({"points": found.points.tolist()} if found.indices is None else {}),
    }


def _describe_gain(
    report: Report, source: Source, kernel: Kernel, noise: float, linear: bool
) -> None:
    report.data["information_gain"] = None
    if source.box is not None:
        return
    if len(source.points) > _MOST_ROWS_FOR_GAIN and (source.categories or not linear):
        report.add("Information gain", f"not computed above {_MOST_ROWS_FOR_GAIN:,} rows")
        return
    with watch_precision() as estimated:
        gain = information_gain(source.points, kernel=kernel, noise=noise).item()
    status = "an estimate" if estimated() else "exact"
    words = f"{gain:.6g} nats from all rows at noise {noise:.4g} ({status})"
    report.add("Information gain", words)
    report.data["information_gain"] = {"value": gain, "noise": noise, "is_estimate": estimated()}
