"""`eluder bound`: the papers' bounds for a problem that a YAML file describes."""

import dataclasses
import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import kernels, theory
from ..._dimension.api import eluder_dimension
from ..._dimension.sizes import largest_norm
from ..._io.plain_yaml import fields, load_document, number
from ..._io.tables.files import read_text
from ..._util.checks import as_count
from ...kernels._yaml import build_kernel
from ..inputs.classes import matrix_class, table_class
from ..inputs.source import load_source
from ..options import build_parser
from ..output import Report, check_destination, deliver


class _Section:
    """One mapping of the file, whose fields are checked as they are read."""

    def __init__(
        self, value: Any, where: str, required: tuple[str, ...], optional: tuple[str, ...] = ()
    ) -> None:
        self.fields, self.where = fields(value, where, required, optional), where

    def number(self, key: str, default: float | None = None) -> float:
        return number(self.fields.get(key, default), f"{self.where}.{key}")

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.number(key, default)) > 1e30:
            raise ValueError(f"{self.where}.{key} is {value:g}. Write at most 1e30.")
        return as_count(int(value) if value.is_integer() else value, f"{self.where}.{key}", least=1)

    def array(self, key: str) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            return number(value, f"{self.where}.{key}")

        return convert(self.fields[key])


def run(options: Namespace) -> None:
    path = Path(options.data)
    check_destination(options, [], [path])
    document = load_document(read_text(path), str(path), [], list(_SECTIONS))
    if not document:
        raise ValueError(f"{path} describes no problem. Add one of {', '.join(_SECTIONS)}.")
    if options.as_printed and not document.keys() & {"psrl", "eigendecay"}:
        raise ValueError(f"--as-printed is for psrl and eigendecay, which {path} lacks. Drop it.")
    report = Report()
    for name, value in document.items():
        compute, title = _SECTIONS[name]
        report.lines.append((name, title))
        report.data[name] = {}
        for label, result in compute(value, path.parent, options.as_printed).items():
            _add(report, name, label, result)
    deliver(report, options)


def _add(report: Report, section: str, label: str, result: Any) -> None:
    shown = f"{result:.6g} (an estimate)" if isinstance(result, float) else str(result)
    lines, data = [(label, shown)], result
    if isinstance(result, theory.Bound | theory.Rate):
        data = {"kind": type(result).__name__.lower(), **dataclasses.asdict(result)}
        shown = f"{result.value:.6g}" if isinstance(result, theory.Bound) else f"grows as {result}"
        status = "proved" if result.proved else "NOT PROVED"
        lines = [(label, f"{shown} ({result.source}; {status}). {result.note}".strip())]
    if isinstance(result, theory.Bound):
        data["vacuous"] = result.vacuous
        if result.vacuous and result.trivial < math.inf:
            lines.append(("", f"This is no better than the trivial bound, {result.trivial:.6g}."))
        lines += [(f"  {term}", f"{value:.6g}") for term, value in result.terms.items()]
    report.lines += [(f"  {name}", text) for name, text in lines]
    report.data[section][label.replace(" ", "_")] = data


def _points(name: Any, folder: Path, results: dict[str, Any]) -> torch.Tensor:
    """A table beside the problem file, or a built-in data set. `results` says what was used."""
    path = folder / str(name)
    options = build_parser().parse_args(
        ["measure", "--epsilon", "1", "--", str(path if path.exists() else name)]
    )
    try:
        source = load_source(options)
    except ValueError as error:
        raise ValueError(
            f"{error} `eluder bound` has no flags for tables, so edit the table to that effect."
        ) from None
    if source.box is not None:
        raise ValueError(f"{name} describes factors, but a table of points is needed here.")
    source.describe(used := Report())
    results["points"] = "; ".join(f"{label.lower()}: {text}" for label, text in used.lines)
    return source.points


def _family(
    value: Any, where: str, folder: Path, steps: int, as_printed: bool
) -> tuple[theory.Family, dict[str, Any]]:
    optional = ("radius", "outputs", "norm", "link", "dim", "feature_norm", "points", "dimension")
    section = _Section(value, where, ("class", "value_bound", "noise_std"), optional)
    given, name, outputs = section.fields, section.fields["class"], section.count("outputs", 1)
    if name not in ("linear", "quadratic", "glm", "finite"):
        raise ValueError(f"{where}.class is {name!r}. Use linear, quadratic, glm or finite.")
    if ("points" in given) == ("dim" in given) or (name == "finite" and "dim" in given):
        raise ValueError(f"{where} needs either points, a table, or (unless it is finite) dim.")
    unused = {"link": name != "glm", "feature_norm": "points" in given}
    unused |= dict.fromkeys(("radius", "norm"), name == "finite")
    for key in (key for key, idle in unused.items() if idle and key in given):
        raise ValueError(f"{where}.{key} has no meaning for this class and its inputs. Drop it.")
    results: dict[str, Any] = {}
    domain: Any = _points(given["points"], folder, results) if "points" in given else None
    if name == "finite":
        kind: Any = table_class(domain, outputs)
        domain = None
    else:
        longest = section.number("feature_norm", 1.0) if domain is None else largest_norm(domain)
        domain = theory.Ball(section.count("dim"), longest) if domain is None else domain
        norm, link = given.get("norm", "frobenius"), given.get("link", "sigmoid")
        kind = matrix_class(name, section.number("radius", 1.0), outputs, norm, link, longest)

    closed = theory.eluder_bound(kind, domain, epsilon=1 / steps, as_printed=as_printed)
    results["eluder dimension"] = closed
    dimension: Any = None
    if given.get("dimension") == "measure":
        if "points" not in given:
            raise ValueError(f"{where}.dimension is 'measure', which needs points. Add them.")
        dimension = eluder_dimension(kind, domain, epsilon=1 / steps, restarts=0)
        results["measured dimension"] = theory.Bound(
            dimension.upper, f"a bracket from {dimension.lower}"
        )
    elif "dimension" in given:
        dimension = section.number("dimension")
    results["log covering number"] = theory.log_covering_number(kind, domain, alpha=steps**-2)
    results["Kolmogorov dimension"] = theory.kolmogorov_dimension(kind, domain)
    bounds = section.number("value_bound"), section.number("noise_std")
    return theory.Family(kind, domain, *bounds, dimension), results


def _psrl(value: Any, folder: Path, as_printed: bool) -> dict[str, Any]:
    section = _Section(value, "psrl", ("steps", "horizon", "lipschitz", "rewards", "transitions"))
    steps, families, results = section.count("steps"), [], {}
    for name in ("rewards", "transitions"):
        family, own = _family(section.fields[name], f"psrl.{name}", folder, steps, as_printed)
        families.append(family)
        results.update({f"{name} {label}": result for label, result in own.items()})
    shared: dict[str, Any] = {"steps": steps, "lipschitz": section.number("lipschitz")}
    horizon = section.count("horizon")
    results["regret"] = theory.psrl_regret_bound(
        *families, horizon=horizon, as_printed=as_printed, **shared
    )
    results["regret rate"] = theory.psrl_regret_rate(*families, **shared)
    return results


def _tabular(value: Any, folder: Path, as_printed: bool) -> dict[str, Any]:
    section = _Section(value, "tabular", ("transitions", "rewards", "horizon"))
    tables = section.array("transitions"), section.array("rewards")
    return {"lipschitz": theory.tabular_lipschitz(*tables, horizon=section.count("horizon"))}


def _lqr(value: Any, folder: Path, as_printed: bool) -> dict[str, Any]:
    section = _Section(value, "lqr", ("dynamics", "cost", "horizon", "state_bound", "noise_std"))
    system = section.array("dynamics"), section.array("cost")
    sizes: dict[str, Any] = {
        "horizon": section.count("horizon"),
        "state_bound": section.number("state_bound"),
    }
    slope = theory.lqr_lipschitz(*system, **sizes)
    rate = theory.lqr_regret_rate(
        dim=len(system[0]), noise_std=section.number("noise_std"), lipschitz=slope
    )
    return {
        "lipschitz": slope,
        "measured slope": theory.measured_lqr_slope(*system, **sizes),
        "regret rate": rate,
    }


def _gp_ucb(value: Any, folder: Path, as_printed: bool) -> dict[str, Any]:
    section = _Section(value, "gp_ucb", ("arms", "kernel", "noise", "steps", "delta"))
    results: dict[str, Any] = {}
    arms = _points(section.fields["arms"], folder, results)
    kernel = build_kernel(section.fields["kernel"], "gp_ucb.kernel")
    results["regret"] = theory.gp_ucb_regret_bound(
        arms,
        kernel=kernel,
        noise=section.number("noise"),
        steps=section.count("steps"),
        delta=section.number("delta"),
    )
    if isinstance(kernel, kernels.RBF | kernels.Matern | kernels.Linear):
        results["gain rate"] = theory.gain_rate(kernel, dim=arms.shape[1])
    return results


def _eigendecay(value: Any, folder: Path, as_printed: bool) -> dict[str, Any]:
    section = _Section(value, "eigendecay", ("dim", "beta"))
    decay: dict[str, Any] = {"dim": section.count("dim"), "beta": section.number("beta")}
    rates = theory.regret_rates(**decay, as_printed=as_printed)
    return {
        "gain rate": theory.gain_rate(**decay),
        "critical gain rate": theory.critical_gain_rate(**decay),
        "covering rate": theory.covering_rate(**decay, as_printed=as_printed),
        "KOVI regret": rates.kovi,
        "F-LSVI regret": rates.f_lsvi,
        "smaller": rates.smaller,
    }


_SECTIONS: dict[str, tuple[Callable[[Any, Path, bool], dict[str, Any]], str]] = {
    "psrl": (_psrl, "Bayesian regret of posterior sampling"),
    "tabular": (_tabular, "the future value of a tabular MDP"),
    "lqr": (_lqr, "a bounded linear-quadratic system"),
    "gp_ucb": (_gp_ucb, "GP-UCB on finitely many arms"),
    "eigendecay": (_eigendecay, "a kernel with polynomial eigendecay"),
}
