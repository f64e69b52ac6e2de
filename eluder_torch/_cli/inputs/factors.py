"""A Box described in a YAML file of named factors and constraints."""

import math
from pathlib import Path
from typing import Any

from ..._domain.box import Box
from ..._io.plain_yaml import fields, listed, load_document, number
from ..._io.tables.files import read_text
from .constraints import read_constraints

_KEYS = "min", "max", "step", "log", "fixed", "levels", "categories"
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


def read_factors(path: Path) -> tuple[Box, list[str], dict[int, list[str]]]:
    """The box, the factors' names, and the labels of each categorical column."""
    document = load_document(read_text(path), str(path), ["factors"], ["constraints", "at_most"])
    factors = document["factors"]
    if not isinstance(factors, dict) or not factors:
        raise ValueError(
            f"{path}: factors must map each name to its range, as in a: {{min: 0, max: 1}}."
        )
    names, bounds, levels, categories = list(factors), [], {}, {}
    steps, log = {}, []
    for column, (name, description) in enumerate(factors.items()):
        where = f"{path}: factor {name!r}"
        entry = fields(description, where, (), _KEYS)
        keys = sorted(entry.keys() - {"step", "log"})
        if keys == ["categories"]:
            categories[column] = list(dict.fromkeys(map(str, listed(entry["categories"], where))))
            values = levels[column] = [float(code) for code in range(len(categories[column]))]
        elif keys == ["levels"]:
            values = levels[column] = [number(v, where) for v in listed(entry["levels"], where)]
        elif keys in (["fixed"], ["max", "min"]):
            values = [number(entry[key], f"{where}, {key}") for key in reversed(keys)]
            if values[0] > values[-1]:
                raise ValueError(
                    f"{where} has min {values[0]:g} above max {values[-1]:g}. Swap them."
                )
        else:
            raise ValueError(f"{where} needs min and max, or fixed, or levels, or categories.")
        if not all(map(math.isfinite, values)):
            raise ValueError(f"{where} has the values {values}. Use finite numbers.")
        bounds.append((min(values), max(values)))
        if "step" in entry:
            steps[column] = _step(entry, *bounds[-1], where)
        if "log" in entry and _is_log(entry, min(values), where):
            log.append(column)

    rules = document.get("constraints")
    rules = [] if rules is None else listed(rules, f"{path}: constraints")
    numeric = {name: column for column, name in enumerate(names) if column not in categories}
    lower, upper = zip(*bounds, strict=True)
    limits = read_constraints(rules, numeric, len(names), path)
    if "at_most" in document:
        limits["at_most"] = _at_most(document["at_most"], numeric, f"{path}: at_most")
    return Box(lower, upper, levels=levels, steps=steps, log=log, **limits), names, categories


def _step(entry: dict[str, Any], least: float, most: float, where: str) -> float:
    if "min" not in entry:
        raise ValueError(f"{where} has a step, which goes with min and max. Drop it.")
    step = number(entry["step"], f"{where}, step")
    if not 0 < step <= (most - least) * (1 + 1e-9):
        raise ValueError(
            f"{where} has step {step:g}. Write the distance between values: above 0, and at most "
            f"max − min, {most - least:g}."
        )
    return step


def _is_log(entry: dict[str, Any], least: float, where: str) -> bool:
    if (log := _FLAGS.get(str(entry["log"]).lower())) is None:
        raise ValueError(f"{where} has log {entry['log']!r}. Write true or false.")
    if log and "categories" in entry:
        raise ValueError(f"{where} has categories, which have no scale. Drop log.")
    if log and least <= 0:
        raise ValueError(
            f"{where} goes down to {least:g}, but a log scale needs values above 0. "
            "Raise that, or drop log."
        )
    return log


def _at_most(description: Any, numeric: dict[str, int], where: str) -> tuple[list[int], int]:
    entry = fields(description, where, ("count", "of"))
    count, names = number(entry["count"], f"{where}, count"), listed(entry["of"], f"{where}, of")
    if count < 0 or not count.is_integer():
        raise ValueError(f"{where} has count {count:g}. Write a whole number, 0 or more.")
    for name in names:
        if str(name) not in numeric or names.count(name) > 1:
            raise ValueError(
                f"{where} lists {name!r}. List numeric factors, each once: {', '.join(numeric)}."
            )
    return [numeric[name] for name in names], int(count)
