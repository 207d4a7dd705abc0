import ast

import pytest
from helpers import TESTS, python

FLOORS = {"episodes": 0, "storage": 1, "formats": 2, "collate": 2, "transforms": 2}
FLOORS |= {"datamodules": 3, "demo": 4, "cli": 5}


def nodes(folder):
    for path in (TESTS.parent / folder).glob("*.py"):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text())))


@pytest.mark.parametrize("folder", FLOORS)
def test_a_folder_imports_only_from_floors_below_it(folder):
    imports = [(name, n) for name, n in nodes(folder) if isinstance(n, ast.ImportFrom)]
    assert imports
    for name, node in imports:
        assert not (node.module or "").startswith("robofeed"), name
        if node.level == 2:
            assert FLOORS[node.module.split(".")[0]] < FLOORS[folder], (name, node.module)


def test_nothing_under_the_datamodules_imports_lightning():
    paths = [
        p for folder in FLOORS if FLOORS[folder] < 3 for p in (TESTS.parent / folder).glob("*.py")
    ]
    modules = ", ".join(f"robofeed.{path.parent.name}.{path.stem}" for path in paths)
    result = python(
        "-c", f"import sys, {modules}; print([m for m in sys.modules if 'lightning' in m])"
    )
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.parametrize("folder", [folder for folder in FLOORS if folder != "cli"])
def test_library_code_never_prints_or_exits(folder):
    for name, node in nodes(folder):
        if isinstance(node, ast.Call):
            assert ast.unparse(node.func) not in ("print", "exit", "quit", "sys.exit"), name
