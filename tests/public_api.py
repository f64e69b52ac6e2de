"""The public API as plain data. Run this file to record additions in fixtures/public-api.json."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import eluder_torch as et
from eluder_torch._cli.options import build_parser

RECORD = Path(__file__).parent / "fixtures" / "public-api.json"


def members():
    for name in et.__all__:
        member = getattr(et, name)
        if hasattr(member, "__all__"):
            yield from ((f"{name}.{inner}", getattr(member, inner)) for inner in member.__all__)
        else:
            yield name, member


def _parameters(function):
    """As "name", "name=" if it has a default, "*name" and "**name". A "*" precedes keywords."""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    listed, starred = [], False
    for parameter in (p for p in plain if p.name != "self" and not p.name.startswith("_")):
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            listed.append("*")
        starred |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        listed.append("".join(str(parameter).partition("=")[:2]))
    return listed


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("eluder_torch")


def our_bases(kind):
    return [base for base in kind.__mro__ if _is_ours(base)]


def has_public_constructor(kind):
    defined = any("__init__" in vars(base) for base in our_bases(kind))
    return defined and kind.__name__ not in RESULTS


def attributes(kind):
    """The names of a class's public methods, properties and fields."""
    names = {name for base in our_bases(kind) for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    # Hooks that torch or Lightning call are theirs to define.
    foreign = {name for base in kind.__mro__ if not _is_ours(base) for name in vars(base)}
    return sorted(name for name in names - (foreign - {"forward"}) if not name.startswith("_"))


def _class_entries(kind):
    yield "", _parameters(kind.__init__) if has_public_constructor(kind) else []
    for name in attributes(kind):
        value = getattr(kind, name, None)
        yield f".{name}", _parameters(value) if inspect.isroutine(value) else []


# Their constructors are private.
RESULTS = {
    *("Bracket", "ContinuousDesign", "Design", "EluderDimension", "Witness", "KernelAndNoise"),
    *("Bound", "Rate", "Widths", "RegretRates", "Eigendecay", "Dataset"),
    *("Run", "Comparison", "FeatureMeasurement"),
}


def current():
    found = {}
    for name, member in members():
        if inspect.isclass(member):
            found |= {name + suffix: listed for suffix, listed in _class_entries(member)}
        else:
            found[name] = _parameters(member)
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        flags = sorted(flag for action in parser._actions for flag in action.option_strings)
        found[f"eluder {name}"] = ["*", *(f"{flag}=" for flag in flags)]
    return found


def breaks(old, new):
    """Why a call that worked with the parameters `old` could fail or change with `new`."""
    ordered = old[: old.index("*")] if "*" in old else old
    if [name.rstrip("=") for name in new[: len(ordered)]] != [n.rstrip("=") for n in ordered]:
        yield f"must still start with {ordered}"
    yield from (
        f"lost {parameter}" for parameter in old if not {parameter, parameter + "="} & {*new, "*"}
    )
    for parameter in new:
        if parameter not in old and "=" not in parameter and not parameter.startswith("*"):
            yield f"now requires {parameter}"


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(listed)}" for name, listed in current().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
