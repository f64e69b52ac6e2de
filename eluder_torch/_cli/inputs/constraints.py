"""Constraints written as text, in which factors go by their names as typed. Nothing is run."""

import ast
import contextlib
import itertools
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._io.plain_yaml import number
from ..._util.errors import warn

_MOST_READINGS = 64
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?!\w)")
_SIGN = re.compile(r"\*\*|[<>=]=|[-+*/^=]")
_OPENING, _CLOSING = re.compile(r"[-(]"), re.compile(r"\)")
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


def read_constraints(
    rules: list[Any], names: dict[str, int], dim: int, path: Path
) -> dict[str, Any]:
    """The arguments of a `Box` that state these rules."""
    linear: dict[str, list[Tensor]] = {"equalities": [], "inequalities": []}
    curved: list[_Expression] = []
    for rule in rules:
        where = f"{path}: constraint {rule!r}"
        for excess, equal in _read(str(rule), names, where):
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


def _read(rule: str, names: dict[str, int], where: str) -> list[tuple[_Expression, bool]]:
    """A name may hold signs and brackets, so every way to split the rule into names is tried."""
    splitter, aliases = _Splitter(rule, names), {f"x{c}": c for c in names.values()}
    readings = {}
    for formula, shown in itertools.islice(splitter.splits(), _MOST_READINGS):
        with contextlib.suppress(ValueError):
            readings[shown] = _comparisons(formula, aliases, where)
    question = f"{where} is ambiguous: it can mean {' or '.join(list(readings)[:3])}."
    try:
        # A rule that is a formula in plain names has always meant that formula.
        plain = _comparisons(rule, names, where)
    except ValueError:
        if len(readings) > 1:
            raise ValueError(f"{question} Rename a factor.") from None
        if readings:
            return next(iter(readings.values()))
        if not splitter.unread or all(
            name.isidentifier() and not keyword.iskeyword(name) for name in names
        ):
            raise
        raise ValueError(
            f"{where} cannot be read from {splitter.unread!r} on. Use numbers, + - * / ^, = <= >= "
            f"and the numeric factors: {', '.join(names)}."
        ) from None
    if len(readings) > 1:
        warn(f"{question} It is read as arithmetic on one-word names. To be sure, rename a factor.")
    return plain


class _Splitter:
    """Splits a rule into terms and signs, in turn. `unread` is what follows the furthest got to."""

    def __init__(self, rule: str, names: dict[str, int]) -> None:
        self.unread, self._names = _canonical(rule), names
        self._rule = self.unread

    def splits(self) -> Iterator[tuple[str, str]]:
        """Each as a formula in x0, x1, …, and for people, with its names in square brackets."""
        stack = [(self._rule, True, "", "")]
        while stack:
            text, wants_term, formula, shown = stack.pop()
            self.unread = min(self.unread, text, key=len)
            if not text and not wants_term:
                yield formula, shown.strip()
            for typed, meant, label, then in self._next(text, wants_term):
                rest = text[len(typed) :].lstrip()
                stack.append((rest, then, f"{formula} {meant}", f"{shown} {label}"))

    def _next(self, text: str, wants_term: bool) -> Iterator[tuple[str, str, str, bool]]:
        """What can come next: as typed, in a formula, for people, and whether a term follows."""
        patterns = (
            {_NUMBER: False, _OPENING: True} if wants_term else {_SIGN: True, _CLOSING: False}
        )
        for pattern, then in patterns.items():
            if found := pattern.match(text):
                yield found[0], found[0], found[0], then
        for name, column in self._names.items() if wants_term else ():
            if (typed := _canonical(name)) and re.match(re.escape(typed) + r"(?!\w)", text):
                yield typed, f"x{column}", f"[{name}]", False


def _canonical(text: str) -> str:
    """Without the differences that nobody can see: the micro sign is the Greek letter."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u00b5", "\u03bc").split())


def _comparisons(rule: str, names: dict[str, int], where: str) -> list[tuple[_Expression, bool]]:
    """Each comparison as an expression that must be at most 0, or exactly 0."""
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
