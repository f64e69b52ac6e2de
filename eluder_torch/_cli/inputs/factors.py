"""A Box described in a YAML file of named factors and constraints."""

import ast
import itertools
import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._domain.box import Box
from ..._io.plain_yaml import fields, listed, load_document, number
from ..._io.tables.files import read_text

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


class _Expression(NamedTuple):
    """`degree` is 0 for a constant, 1 if linear in the factors, and 2 for anything else."""

    evaluate: Callable[[Tensor], Tensor]
    degree: int


def read_factors(path: Path, encoding: str | None) -> tuple[Box, list[str], dict[int, list[str]]]:
    """The box, the factors' names, and the labels of each categorical column."""
    document = load_document(read_text(path, encoding)[0], str(path), ["factors"], ["constraints"])
    factors = document["factors"]
    if not isinstance(factors, dict) or not factors:
        raise ValueError(
            f"{path}: factors must map each name to its range, as in a: {{min: 0, max: 1}}."
        )
    names, bounds, levels, categories = list(factors), [], {}, {}
    for column, (name, description) in enumerate(factors.items()):
        where = f"{path}: factor {name!r}"
        entry = fields(description, where, (), ("min", "max", "fixed", "levels", "categories"))
        keys = sorted(entry)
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

    rules = document.get("constraints")
    rules = [] if rules is None else listed(rules, f"{path}: constraints")
    numeric = {name: column for column, name in enumerate(names) if column not in categories}
    lower, upper = zip(*bounds, strict=True)
    box = Box(lower, upper, levels=levels, **_constraints(rules, numeric, len(names), path))
    return box, names, categories


def _constraints(rules: list[Any], names: dict[str, int], dim: int, path: Path) -> dict[str, Any]:
    linear: dict[str, list[Tensor]] = {"equalities": [], "inequalities": []}
    curved: list[_Expression] = []
    for rule in rules:
        where = f"{path}: constraint {rule!r}"
        for excess, equal in _comparisons(str(rule), names, where):
            if excess.degree > 1 and equal:
                raise ValueError(f"{where} is a nonlinear equality. Use <= or >=.")
            if excess.degree > 1:
                curved.append(excess)
                continue
            with torch.enable_grad():
                origin = torch.zeros(1, dim, dtype=torch.float64, requires_grad=True)
                constant = excess.evaluate(origin) + 0 * origin.sum()
                (slopes,) = torch.autograd.grad(constant.sum(), origin)
            row = torch.cat([slopes[0], -constant.detach()])
            linear["equalities" if equal else "inequalities"].append(row)
    stacked = {name: torch.stack(rows) for name, rows in linear.items() if rows}
    options: dict[str, Any] = {name: (rows[:, :-1], rows[:, -1]) for name, rows in stacked.items()}
    if curved:
        options["constraint"] = lambda x: torch.stack([rule.evaluate(x) for rule in curved], -1)
    return options


def _comparisons(rule: str, names: dict[str, int], where: str) -> list[tuple[_Expression, bool]]:
    """Each comparison as an expression that must be at most 0, or exactly 0. Nothing is run."""
    text = rule.replace("==", "=").replace("=", "==").replace("<==", "<=").replace(">==", ">=")
    try:
        tree = ast.parse(text.replace("^", "**").strip(), mode="eval").body
    except (SyntaxError, RecursionError):
        tree = None
    if not isinstance(tree, ast.Compare) or not all(
        isinstance(sign, ast.Eq | ast.LtE | ast.GtE) for sign in tree.ops
    ):
        raise ValueError(f"{where} cannot be read. Write one like a + b = 1 or a <= 2*b.")
    found = []
    sides = itertools.pairwise([tree.left, *tree.comparators])
    for sign, (left, right) in zip(tree.ops, sides, strict=True):
        small, large = (right, left) if isinstance(sign, ast.GtE) else (left, right)
        excess = _compile(ast.BinOp(small, ast.Sub(), large), names, where)
        found.append((excess, isinstance(sign, ast.Eq)))
    return found


def _compile(node: ast.expr, names: dict[str, int], where: str) -> _Expression:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        value = number(str(node.value), where)
        return _Expression(lambda x: x.new_full((len(x),), value), 0)
    if isinstance(node, ast.Name) and node.id in names:
        column = names[node.id]
        return _Expression(lambda x: x[:, column], 1)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return _compile(ast.BinOp(ast.Constant(0), ast.Sub(), node.operand), names, where)
    if not isinstance(node, ast.BinOp) or type(node.op) not in _OPERATORS:
        raise ValueError(
            f"{where} uses {ast.unparse(node)!r}. Use numbers, + - * / ^ and the numeric factors: "
            f"{', '.join(names)}."
        )
    left, right = _compile(node.left, names, where), _compile(node.right, names, where)
    apply = _OPERATORS[type(node.op)]
    if isinstance(node.op, ast.Add | ast.Sub):
        degree = max(left.degree, right.degree)
    elif isinstance(node.op, ast.Mult) or (isinstance(node.op, ast.Div) and right.degree == 0):
        degree = min(2, left.degree + right.degree)
    else:
        degree = 2 if left.degree or right.degree else 0
    return _Expression(lambda x: apply(left.evaluate(x), right.evaluate(x)), degree)
