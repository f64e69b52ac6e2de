"""Every public name is documented in full, and its examples run. Select one with `-k NAME`."""

import dataclasses
import doctest
import functools
import inspect

import griffe
import pytest
import torch

import eluder_torch as et

import public_api

MEMBERS = dict(public_api.members())
names = pytest.mark.parametrize("name", MEMBERS)


def _sections(docstring, *kinds):
    parsed = griffe.Docstring(docstring or "").parse("google", warnings=False)
    return [section.value for section in parsed if section.kind.value in kinds]


def _described(docstring, kind):
    entries = (entry for section in _sections(docstring, kind) for entry in section)
    return {entry.name.lstrip("*") for entry in entries if entry.description.strip()}


def _inherited_docstring(kind, attribute):
    """The nearest of our own: torch's text on `forward` says nothing about a layer."""
    owners = (base for base in public_api.our_bases(kind) if attribute in vars(base))
    found = (getattr(base, attribute) for base in owners)
    written = (v.__doc__ for v in found if inspect.isroutine(v) or inspect.isdatadescriptor(v))
    return next(filter(None, written), "")


def _constructor_docstring(kind):
    """A class that inherits its constructor may inherit the arguments' descriptions too."""
    for base in public_api.our_bases(kind):
        if _sections(base.__doc__, "parameters") or "__init__" in vars(base):
            return base.__doc__
    return ""


def _argument_faults(label, function, described):
    parameters = inspect.signature(function).parameters
    actual = {name for name in parameters if name != "self" and not name.startswith("_")}
    yield from (f"{label}: `Args:` lacks {name}" for name in sorted(actual - described))
    yield from (f"{label}: there is no argument {name}" for name in sorted(described - actual))


def _function_faults(label, function, docstring):
    if not _sections(docstring, "text"):
        yield f"{label}: no summary"
    yield from _argument_faults(label, function, _described(docstring, "parameters"))
    returns = inspect.signature(function).return_annotation not in (None, "None")
    if returns and not _sections(docstring, "returns", "yields"):
        yield f"{label}: no `Returns:`"


def _class_faults(label, kind):
    if not _sections(kind.__doc__, "text"):
        yield f"{label}: no summary"
    bases = public_api.our_bases(kind)
    fields = {name for base in bases for name in _described(base.__doc__, "attributes")}
    if public_api.has_public_constructor(kind):
        arguments = _described(_constructor_docstring(kind), "parameters")
        if dataclasses.is_dataclass(kind) and not arguments:
            arguments = fields & set(inspect.signature(kind).parameters)
        yield from _argument_faults(label, kind.__init__, arguments)
        fields |= arguments
    for name in public_api.attributes(kind):
        value, docstring = getattr(kind, name, None), _inherited_docstring(kind, name)
        if inspect.isroutine(value) and not isinstance(value, functools.cached_property):
            yield from _function_faults(f"{label}.{name}", value, docstring)
        elif not docstring and name not in fields:
            yield f"{label}.{name}: no docstring, and not under `Attributes:`"


@names
def test_described(name):
    member = MEMBERS[name]
    if inspect.isclass(member):
        faults = list(_class_faults(name, member))
    else:
        faults = list(_function_faults(name, member, member.__doc__))
    if not any(">>>" in str(section) for section in _sections(member.__doc__, "examples")):
        faults.append(f"{name}: no `Examples:`")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@functools.cache  # many classes inherit the same method
def _example_failures(docstring):
    examples = doctest.DocTestParser().get_doctest(docstring, {"et": et, "torch": torch}, "", "", 0)
    report = []
    torch.manual_seed(0)
    doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    return "".join(report)


@names
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    member = MEMBERS[name]
    docstrings = [member.__doc__ or ""]
    if inspect.isclass(member):
        docstrings += [_inherited_docstring(member, a) for a in public_api.attributes(member)]
    if failures := "".join(map(_example_failures, docstrings)):
        pytest.fail(failures, pytrace=False)


def test_the_check_finds_each_kind_of_fault():
    def shift(x, by) -> int:
        """Add.

        Args:
            x: A number.
            step: Another.
        """

    assert list(_function_faults("shift", shift, shift.__doc__)) == [
        "shift: `Args:` lacks by",
        "shift: there is no argument step",
        "shift: no `Returns:`",
    ]
    assert "Expected:\n    3" in _example_failures(">>> 1 + 1\n3\n")
