"""The layout of the tests: what two files share is in tests/support/."""

import ast

import pytest

from tests.support.reference import ROOT


def imported_test_files(source):
    """The test files and conftests that some code imports, as dotted names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if getattr(node, "module", None) else ""
            for alias in node.names:
                parts = (prefix + alias.name).split(".")
                for count, part in enumerate(parts, 1):
                    if part.startswith("test_") or part == "conftest":
                        yield ".".join(parts[:count])
                        break


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from tests.a.test_b import c", ["tests.a.test_b"]),
        ("from tests.a import test_b", ["tests.a.test_b"]),
        ("def f(): import tests.conftest", ["tests.conftest"]),
        ("from . import test_b", ["test_b"]),
        ("from tests.support.twins import Twins", []),
    ],
)
def test_every_form_of_import_is_seen(source, expected):
    assert list(imported_test_files(source)) == expected


def test_nothing_imports_a_test_file_or_a_conftest():
    found = {
        f"{path.relative_to(ROOT).as_posix()} imports {module}"
        for folder in ("tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        for module in imported_test_files(path.read_text())
    }
    assert not found, "move what they share to tests/support/"
