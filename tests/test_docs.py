"""The code in the README and the manual runs, and their links lead somewhere."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import eluder_torch as et
from eluder_torch._cli.main import main

import public_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.slow
@pages
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, title, code in re.findall(
        r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text, re.S | re.M
    ):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                assert main(shlex.split(line)[1:]) == 0, line
    # A picture named images/FOLDER-NAME.png is FOLDER/NAME.png from the page's own commands.
    for folder, name in re.findall(r"\]\(images/(\w+)-(\w+\.png)\)", text):
        assert Path(folder, name).is_file()
        if os.environ.get("UPDATE_FIGURES"):
            shutil.copy(Path(folder, name), ROOT / "docs" / "images" / f"{folder}-{name}")


@pages
def test_links(page):
    for target, anchor in re.findall(
        r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_type_checkers_see_every_public_name():
    declared = re.findall(
        r"^from \.\S* import (\w+) as \1$", Path(et.__file__ + "i").read_text(), re.M
    )
    assert sorted(declared) == et.__all__


def test_the_theory_page_names_real_tests_and_functions():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py"))
    page = (ROOT / "docs" / "theory.md").read_text(encoding="utf-8")
    known = public_api.current()
    index = page.split("## Where each result is")[1].split("## Corrections")[0]
    for functions, tests in re.findall(r"^\|.+?\|(.+?)\|(.*)\|$", index, re.M):
        for name in re.findall(r"`(\w+)`", tests):
            assert f"def test_{name}(" in sources
        for name in re.findall(r"`([\w.]+)", functions):
            full = name[3:] if name.startswith("et.") else f"theory.{name}"
            assert full in known or f"EluderDimension.{name}" in known, name
