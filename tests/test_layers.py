"""The rules of docs/architecture.md, checked against the source."""

import ast
import math
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.engine.engine import Engine
from embank.engine.trainer import Trainer
from embank.ids import Dynamic
from embank.kernels.huge_pages import HUGE_PAGES
from embank.stores import Disk
from embank.tables.row_source import RowSource
from embank.tables.table_set import TableSet
from tests.support.reference import ROOT

PACKAGE = ROOT / "src/embank"
PAGE = (ROOT / "docs/architecture.md").read_text()
CELLS = re.findall(r"^\| (`\w+(?:/|\.py)`.*?) \|", PAGE[PAGE.index("## Layers") :], re.MULTILINE)
LAYERS = [name for cell in CELLS for name in re.findall(r"`(\w+)", cell)]  # from the top
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def layer_of(path):
    return path.parts[0].removesuffix(".py")


def nodes(kind, outside=()):
    """Each node of a kind, with its file, in all layers but `outside`."""
    for path, tree in SOURCES.items():
        if layer_of(path) not in outside:
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imported_names(node):
    assert not getattr(node, "level", 0), "a relative import"
    return [(f"{node.module}." if isinstance(node, ast.ImportFrom) else "") + alias.name for alias in node.names]


def test_the_table_lists_every_package_and_module_once():
    assert sorted(LAYERS) == sorted({layer_of(path) for path in SOURCES})


def test_imports_point_down_the_table():
    """Imports inside functions and under TYPE_CHECKING count too."""
    upward = []
    for path, node in nodes(ast.Import | ast.ImportFrom):
        for package, *inside in (name.split(".") for name in imported_names(node)):
            layer = inside[0] if inside and inside[0] in LAYERS else "__init__"
            if package == "embank" and LAYERS.index(layer) < LAYERS.index(layer_of(path)):
                upward.append(f"{path}:{node.lineno} imports {layer}")
    assert not upward


# The fields that any package may read. The others are for engine/ and tables/ alone, and nobody else assigns to any.
READABLE = {
    "tables": {"declared", "device", "backend", "settings", "sharding", "steps", "lock"}
    | {"is_mapped", "is_on_device", "is_touched", "version"},
    "engine": {"tables", "schema", "lock", "lookup_lock"},
    "trainer": {"engine", "handles", "policy", "lock", "all_tables", "in_backward", "linked", "was_captured"},
}


def fields_of_the_core():
    bags = EmbeddingBags([Table("t", 1, 1)])
    objects = {"tables": bags.engine.tables, "engine": bags.engine, "trainer": bags.trainer}
    return {name: set(vars(one)) for name, one in objects.items()}


def owner_of(node):
    """Which of the core's objects an expression is, going by the names that the source gives them."""
    name = node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
    return {"current": "tables", "own": "tables"}.get(name.lstrip("_"), name.lstrip("_"))


def intrusions(trees, fields):
    for path, node in trees:
        owner, is_own = owner_of(node.value), isinstance(node.value, ast.Name) and node.value.id == "self"
        if node.attr in fields.get(owner, ()) and (
            node.attr not in READABLE[owner] or not isinstance(node.ctx, ast.Load)
        ):
            yield f"{path}:{node.lineno} uses {owner}.{node.attr}"
        elif node.attr in ("storages", "map_trainer", "caches", "_store_lock") and not is_own:
            yield f"{path}:{node.lineno} uses {node.attr}"


def test_only_the_core_reaches_into_its_fields():
    fields = fields_of_the_core()
    assert all(READABLE[name] <= fields[name] for name in fields)
    assert not list(intrusions(nodes(ast.Attribute, outside=("engine", "tables")), fields))
    for line in "bags.engine.tables.changes", "trainer.pending", "self._engine.tables = None", "anything.storages":
        assert list(intrusions([("", n) for n in ast.walk(ast.parse(line)) if isinstance(n, ast.Attribute)], fields))


def test_only_ids_knows_the_arrays_of_a_trained_id_map():
    names = {"owners", "stamps", "uses", "sightings", "counters"}
    elsewhere = nodes(ast.Subscript, outside=("ids", "kernels", "cache", "stores"))  # those have records of their own
    assert not [f"{path}:{node.lineno}" for path, node in elsewhere if getattr(node.slice, "value", None) in names]


@pytest.mark.parametrize("concept", [Engine, Trainer, TableSet])
def test_the_core_has_no_subclasses(concept):
    bases = {ast.unparse(base) for _, node in nodes(ast.ClassDef) for base in node.bases}
    assert concept.__name__ not in bases and RowSource.__name__ in bases


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for path, node in nodes(ast.ClassDef):
        files[node.name].append(str(path))
    assert not {name: paths for name, paths in files.items() if len(paths) > 1}


def test_one_file_has_torchs_private_names():
    path = Path("_util/torch_internals.py")
    hooks = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}  # which a subclass passes on to its base
    private = {node.attr for node in ast.walk(SOURCES[path]) if isinstance(node, ast.Attribute)}
    private = {name for name in private if re.match(r"_[a-zA-Z]", name)} - hooks
    found = []
    for other, node in nodes(ast.Attribute):
        is_torchs = re.match(r"(torch|dist|nn|Tensor)\.(.*\.)?_[a-zA-Z]\w*$", ast.unparse(node))
        is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
        if other != path and (is_torchs or (node.attr in private and not is_own)):
            found.append(f"{other}:{node.lineno} {ast.unparse(node)}")
    for other, node in nodes(ast.Import | ast.ImportFrom):
        found += [f"{other} {name}" for name in imported_names(node) if other != path and re.match(r"torch.*\._", name)]
    assert not found


def files_entered(bags, ids):
    """By steps in a steady state: 16 of them, so that one ends in an id map's sweep."""
    optimizer, files = optim.RowwiseAdagrad(bags, lr=0.1), set()

    def step():
        optimizer.zero_grad()
        bags(next(batches)).sum().backward()
        optimizer.step()

    HUGE_PAGES.due = math.inf  # as if no earlier test had forked
    batches = iter([Batch.from_dict({"t": ids()}) for _ in range(80)])
    for _ in range(64):
        step()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(Path(frame.f_code.co_filename)))
    try:
        for _ in range(16):
            step()
    finally:
        sys.setprofile(None)
    return sorted(str(path.relative_to(PACKAGE)) for path in files if path.is_relative_to(PACKAGE))


def test_a_plain_step_enters_few_files():
    files = files_entered(EmbeddingBags([Table("t", 100, 16)]), lambda: torch.randint(100, (8, 2)))
    assert "engine/engine.py" in files and len(files) <= 15, files


def test_a_step_over_a_store_and_an_id_map_enters_few_files(tmp_path):
    bags = EmbeddingBags([Table("t", 500, 16, storage=Disk(tmp_path), ids=Dynamic())], cache=Cache(100 * 68))
    files = files_entered(bags, lambda: torch.randint(2000, (16, 2)))
    assert bags.cache_stats().total.bytes_written and bags.id_stats()["t"].moved
    assert len(files) <= 32, files
