import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from helpers import TESTS, python

FLOORS = {"episodes": 0, "storage": 1, "formats": 2, "collate": 2, "transforms": 2}
FLOORS |= {"pipeline": 3, "datamodules": 4, "demo": 5, "viewer": 5, "cli": 6}
SOURCES = {
    ".".join(["robofeed", *path.relative_to(TESTS.parent).with_suffix("").parts]): path
    for folder in FLOORS
    for path in (TESTS.parent / folder).rglob("*.py")
}


def floor_of(module):
    return FLOORS[module.split(".")[1]]


@cache
def nodes(module):
    """Its imports and calls, which are all that these tests look at."""
    found = ast.walk(ast.parse(SOURCES[module].read_text()))
    return [node for node in found if isinstance(node, ast.ImportFrom | ast.Call)]


def imports_of(module):
    """Our modules that it imports, also inside its functions."""
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            assert not (node.module or "").startswith("robofeed"), module
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                candidates = (f"{base}.{alias.name}", base, f"{base}.__init__")
                yield next(name for name in candidates if name in SOURCES)


def test_a_folder_imports_only_from_floors_below_it():
    pairs = [(module, other) for module in SOURCES for other in imports_of(module)]
    across = [pair for pair in pairs if pair[0].split(".")[1] != pair[1].split(".")[1]]
    assert across
    assert [pair for pair in across if floor_of(pair[1]) >= floor_of(pair[0])] == []


def test_no_modules_import_each_other_in_a_circle():
    order = TopologicalSorter({module: set(imports_of(module)) for module in SOURCES})
    assert len(list(order.static_order())) == len(SOURCES)


def test_nothing_under_the_datamodules_imports_lightning():
    modules = ", ".join(module for module in SOURCES if floor_of(module) < FLOORS["datamodules"])
    result = python(
        "-c", f"import sys, {modules}; print([m for m in sys.modules if 'lightning' in m])"
    )
    assert result.stdout.strip() == "[]", result.stderr


def test_library_code_never_prints_or_exits():
    for module in (module for module in SOURCES if floor_of(module) < FLOORS["cli"]):
        calls = {ast.unparse(node.func) for node in nodes(module) if isinstance(node, ast.Call)}
        assert not calls & {"print", "exit", "quit", "sys.exit"}, module


def test_no_property_caches_under_a_lock():
    assert [m for m, path in SOURCES.items() if "cached_property" in path.read_text()] == []


def test_every_package_is_installed():
    settings = (TESTS.parent / "pyproject.toml").read_text()
    packages = {module.rpartition(".")[0] for module in SOURCES}
    assert [package for package in packages if f'"{package}",' not in settings] == []


def test_the_walk_through_a_batch_names_real_files_and_each_once():
    page = (TESTS.parent / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert len(named) == len(set(named)) > 20
    assert [name for name in named if not (TESTS.parent / name).is_file()] == []
