"""No two files import each other, even in a function or only for their types."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import eluder_torch


def imports_of(root):
    """For each module under the folder `root`, the modules there that it imports."""
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    graph = {}
    for name, path in files.items():
        own, found = name.removesuffix(".__init__"), set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                named = (f"{base}.{alias.name}" for alias in node.names)
                found |= {module if module in modules else base for module in named}
        graph[own] = found & modules - {own}
    return graph


@pytest.mark.slow
def test_no_files_import_in_a_circle():
    graph = imports_of(Path(eluder_torch.__file__).parent)
    assert "eluder_torch._domain.region" in graph["eluder_torch._domain.box"]
    graphlib.TopologicalSorter(graph).prepare()  # its error names the files of a circle


@pytest.mark.parametrize(
    "closing",
    [
        "if TYPE_CHECKING:\n    from ..first import A",
        "def late():\n    from .. import first",
        "import package.first",
    ],
)
def test_every_kind_of_import_can_close_a_circle(closing, tmp_path):
    (tmp_path / "package/inner").mkdir(parents=True)
    (tmp_path / "package/first.py").write_text("from .inner import B")
    (tmp_path / "package/inner/__init__.py").write_text("from .second import B")
    (tmp_path / "package/inner/second.py").write_text(closing)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(tmp_path / "package")).prepare()
