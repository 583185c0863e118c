"""Imports run one way: between the top-level layers, and inside every package."""

import ast
import graphlib
import importlib.util
import re
from collections import defaultdict

import pytest
from support.paths import ROOT

# A top-level module or package imports only from earlier layers.
LAYERS = [
    {"types", "redaction", "formatting"},
    {"errors"},
    {"arguments", "reports"},
    {"system"},
    {"concurrency", "kernels"},
    {"format"},
    {"imaging", "storage"},
    {"features"},
    {"shards", "tables"},
    {"imagesets", "reader"},
    {"pipeline"},
    {"analysis", "torch", "ray", "proto"},
    {"commands"},
    {"cli"},
    {"__main__", "__init__"},
]
SOURCE_PATHS = sorted((ROOT / "recordio").rglob("*.py"))


def find_imported_names(source, package):
    """Yield each name that `source` imports from recordio, as a tuple of its dotted parts.

    Imports inside functions and under `TYPE_CHECKING` are included.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (tuple(name.split(".")) for name in names if name.startswith("recordio."))


def resolve_module(name):
    """Return the parts of the path of the file that defines the dotted `name`."""
    if ROOT.joinpath(*name).is_dir():
        return (*name, "__init__")
    if ROOT.joinpath(*name).with_suffix(".py").is_file():
        return name
    return resolve_module(name[:-1])


def list_imports():
    """Return an (importing module, imported module) pair for each import in the package."""
    imports = []
    for path in SOURCE_PATHS:
        module = path.relative_to(ROOT).with_suffix("").parts
        names = find_imported_names(path.read_text("utf-8"), ".".join(module[:-1]))
        imports += [(module, resolve_module(name)) for name in names]
    return imports


def check_no_cycles(imports):
    """Raise `CycleError` if the modules and subpackages of any one package import in a cycle."""
    graph = defaultdict(set)
    for importer, imported in imports:
        for depth in range(1, min(len(importer), len(imported)) + 1):
            if importer[:depth] != imported[:depth]:
                graph[importer[:depth]].add(imported[:depth])
                break
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "statement",
    [
        "import recordio.cli",
        "from recordio import cli",
        "from recordio.cli import main",
        "from .. import cli",
        "def load():\n    from recordio.cli import main",
    ],
)
def test_every_form_of_import_is_detected(statement):
    (name,) = find_imported_names(statement, "recordio.format")
    assert resolve_module(name) == ("recordio", "cli", "__init__")


def test_cycle_between_subpackages_is_detected():
    imports = [
        (("root", "left", "a"), ("root", "right", "a")),
        (("root", "right", "b"), ("root", "left", "b")),
    ]
    with pytest.raises(graphlib.CycleError):
        check_no_cycles(imports)


def test_imports_have_no_cycles():
    check_no_cycles(list_imports())


def test_layers_import_only_from_earlier_layers():
    layer_indices = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    violations = [
        (importer, imported)
        for importer, imported in list_imports()
        if importer[1] != imported[1] and layer_indices[imported[1]] >= layer_indices[importer[1]]
    ]
    assert violations == []


def test_only_the_system_package_depends_on_the_operating_system():
    pattern = re.compile(
        r"import (fcntl|resource|msvcrt)|(has|get)attr\(os,|os\.(pread|pwrite|fsync|chown|register_at)"
    )
    packages = {
        path.parent.name for path in SOURCE_PATHS if pattern.search(path.read_text("utf-8"))
    }
    assert packages == {"system"}
