"""The source against the table of packages in docs/architecture.md."""

import ast
import re

from tests.support.reference import ROOT

PACKAGE = ROOT / "src/embank"
CELLS = re.findall(r"^\| (`\w+(?:/|\.py)`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
LAYERS = [name for cell in CELLS for name in re.findall(r"`(\w+)", cell)]  # from the top


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path}:{node.lineno} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *inside = (prefix + alias.name).split(".")
                if package == "embank":
                    yield node.lineno, inside[0] if inside and inside[0] in LAYERS else "__init__"


def test_the_table_lists_every_package_and_module_once():
    assert sorted(LAYERS) == sorted({layer_of(path) for path in PACKAGE.rglob("*.py")})


def test_imports_point_down_the_table():
    upward = [
        f"{path.relative_to(ROOT)}:{line} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for line, layer in imported_layers(path)
        if LAYERS.index(layer) < LAYERS.index(layer_of(path))
    ]
    assert not upward
