import json
from contextlib import closing

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

import embank
from embank.cli.inspect import inspect
from embank.errors import EmbankError
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk
from tests.support.checkpoints import file_of, trained


def run(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"}, catch_exceptions=False).stdout


def test_json(tmp_path):
    embank.save(tmp_path, *trained(steps=3), extra={"epoch": 1, 2: None})
    summary = json.loads(run(tmp_path, "--json"))
    assert (summary["kind"], summary["version"], summary["extra"]) == ("checkpoint", 1, ["epoch", "2"])
    assert summary["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    assert summary["dense"]["elements"] == 4 * 8 + 1 + 8 * 8 + 2 * 8
    assert summary["optimizers"] == [{"type": name, "steps": 3} for name in ("embank.optim.Adam", "torch.optim.AdamW")]
    assert summary["tables"][2] == {
        "module": "more",
        "name": "user",
        "key": "more.user.weight",
        "rows": 30,
        "dim": 1,
        "dtype": "bfloat16",
        "features": {"user": "sum"},
        "optimizer": "embank.optim.Adam",
        "steps": 3,
    }


def test_names_are_shown_as_text(tmp_path):
    bags = embank.EmbeddingBags([embank.Table("[/bold]:x:", 1200, 2, features={"\x1b[2J": None})])
    embank.save(tmp_path, bags, embank.optim.SGD(bags, lr=1), {"[red]": 1})
    words = run(tmp_path).split()
    assert words[-8:] == ["[/bold]:x:", "1,200", "2", "float32", r"\x1b[2J", "(unpooled)", "SGD", "0"]
    assert "[red]" in words


def test_only_verify_reads_the_data(tmp_path):
    embank.save(tmp_path, nn.Linear(2, 2))
    assert "all correct" in run(tmp_path, "--verify")
    path = file_of(tmp_path, "model")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert "not checked" in run(tmp_path)
    with pytest.raises(EmbankError, match="checksum of 'bias'"):
        run(tmp_path, "--verify")


def test_a_folder_of_something_else(tmp_path):
    with pytest.raises(EmbankError, match=r"has no embank\.json"):
        run(tmp_path)


def test_a_checkpoint_shows_its_id_maps(tmp_path):
    maps = {"a": None, "b": Hashed(), "c": Dynamic(), "d": Pruned(100)}
    embank.save(tmp_path, embank.EmbeddingBags([embank.Table(name, 10, 2, ids=ids) for name, ids in maps.items()]))
    tables = json.loads(run(tmp_path, "--json"))["tables"]
    assert [table.get("map") for table in tables] == [None, "hashed", "dynamic", "pruned"]
    assert "c (dynamic)" in run(tmp_path)


def damage(path):
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)


def test_a_store_that_is_open_shows_its_last_commit(tmp_path):
    bags = embank.EmbeddingBags([embank.Table("a", 1000, 2, ids=Hashed(), storage=Disk(tmp_path))])
    bags.write("a", [3, 4, 5], torch.ones(3, 2))
    assert "none committed" in run(tmp_path)
    bags.close()
    assert run(tmp_path, "--verify").split()[-8:] == ["a", "(hashed)", "1,000", "2", "float32", "3", "24", "bytes"]
    damage(next(tmp_path.glob("*/*.rows")))
    with pytest.raises(EmbankError, match="damaged"):
        run(tmp_path, "--verify")


def test_a_stores_id_maps_are_no_tables(tmp_path):
    maps = {"a": Dynamic(), "b": Pruned(100)}
    embank.EmbeddingBags([embank.Table(n, 10, 2, ids=ids, storage=Disk(tmp_path)) for n, ids in maps.items()]).close()
    tables = json.loads(run(tmp_path, "--json", "--verify"))["tables"]
    assert [(table["name"], table["map"]) for table in tables] == [("a", "dynamic"), ("b", "pruned")]


def test_a_sharded_store_is_the_sum_of_its_parts(tmp_path):
    store = Disk(tmp_path)
    for rank, rows in enumerate([[1, 2], [0, 3, 4]]):
        bags = embank.EmbeddingBags([embank.Table("a", 5, 2, storage=store.part(f"x-{rank}"))])
        bags.write("a", rows, torch.ones(len(rows), 2))
        bags.close()
    with closing(store.open()) as records:  # as docs/formats.md has it. The third rank is on another machine
        parts = {"name": "x", "tables": {"a": [[0, 1, 2], 15]}}
        records.commit(json.dumps({"version": 1, "noise": 1, "tables": {}, "parts": parts}).encode())
    text = run(tmp_path, "--verify")
    assert "2 of 3 ranks" in text
    assert text.split()[-7:] == ["a", "15", "2", "float32", "5", "40", "bytes"]
    damage(next(tmp_path.glob("*x-1/*/*.rows")))
    with pytest.raises(EmbankError, match="damaged"):
        run(tmp_path, "--verify")


def test_a_log_that_is_open_shows_its_newest_version(tmp_path):
    bags = embank.EmbeddingBags([embank.Table("a", 10, 2, ids=Dynamic())])
    with embank.Publisher(bags, tmp_path, precision="int8") as publisher:
        publisher.publish()
        publisher.flush()
        text = run(tmp_path, "--verify")
    assert f"version 1 of run {embank.Replica(tmp_path).run[:8]}" in text
    assert text.split()[-7:] == ["a", "(dynamic)", "10", "2", "int8", "a", "(sum)"]
    damage(max(tmp_path.glob("*-deltas/*")))
    assert json.loads(run(tmp_path, "--json"))["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*/*"))
    with pytest.raises(EmbankError, match="delta 1"):
        run(tmp_path, "--verify")
