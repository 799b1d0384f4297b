import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from torch import nn

import embank
from embank import Cache, EmbeddingBags, Table
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host
from tests.support.reference import ROOT, assert_same_bits
from tests.support.serving import flip, holding

RAW = torch.tensor([-(2**63), -1, 0, 10**15, 2**63 - 1])
IDS = {"plain": torch.arange(9), "../a b": RAW, "hashed": RAW, "pruned": torch.arange(99), "empty": RAW}
FILES = {name: name for name in IDS} | {"../a b": "..%2Fa%20b"}


def module(seed):
    tables = [
        Table("plain", 9, 16, dtype=torch.bfloat16, init=Normal()),
        Table("../a b", 20, 16, ids=Dynamic(), storage=Host()),
        Table("hashed", 7, 16, ids=Hashed(), dtype=torch.float16),
        Table("pruned", 5, 16, ids=Pruned(99)),
        Table("empty", 5, 16, ids=Dynamic()),
    ]
    return EmbeddingBags(tables, seed=seed, cache=Cache("64KiB"))


def from_parquet(path, name):
    table = pq.read_table(path)
    assert table["id"].type == "int64" and table.column_names == ["id", "vector"]
    rows = np.array(table["vector"].combine_chunks().flatten()).reshape(-1, table["vector"].type.list_size)
    return np.array(table["id"]), torch.from_numpy(rows), table.schema.metadata[b"embank"]


def from_safetensors(path, name):
    with safe_open(path, "pt") as file:
        return file.get_tensor(f"{name}.ids"), file.get_tensor(f"{name}.weight"), file.metadata()["embank"]


@pytest.mark.parametrize("out", ["parquet", "safetensors", "all.safetensors"])
def test_other_libraries_read_it_and_it_can_be_written_back(command, tmp_path, out):
    bags, other, kind = module(0), module(1), out.rpartition(".")[2]
    bags.write("../a b", RAW, torch.randn(5, 16))
    embank.save(tmp_path / "run", nn.ModuleDict({"bags": bags, "head": nn.Linear(2, 2)}))
    outcome = command("export", tmp_path / "run", tmp_path / "new" / out, "--json", *["--format", kind] * (out == kind))
    assert [table["ids"] for table in json.loads(outcome.stdout)["tables"]] == [9, 5, 7, 5, 0]
    paths = {name: tmp_path / "new" / out / (f"{FILES[name]}.{kind}" if out == kind else "") for name in IDS}
    assert {path for path in (tmp_path / "new").rglob("*") if path.is_file()} == set(paths.values())
    for table in bags.tables:
        ids, rows, metadata = globals()[f"from_{kind}"](paths[name := table.name], name)
        assert rows.dtype == (torch.float32 if kind == "parquet" else table.dtype)
        assert json.loads(metadata)["version"] == 1 and json.loads(metadata)["tables"][name]["rows"] == table.rows
        other.write(name, ids, rows)
        assert_same_bits(other.read(name, IDS[name]), bags.read(name, IDS[name]))


@pytest.mark.parametrize("kind", ["parquet", "safetensors"])
def test_many_chunks_and_the_printed_table(command, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    embank.save("run", holding(values := torch.randn(70_000, 64)))
    assert f"t 70,000 64 t.{kind}" in " ".join(command("export", "run", f"t.{kind}").stdout.split())
    ids, rows, _ = globals()[f"from_{kind}"](f"t.{kind}", "t")
    assert ids.tolist() == list(range(70_000)) and torch.equal(rows, values)


def test_the_manuals_way_back(command, tmp_path):
    bags, other, blocks = module(0), module(1), (ROOT / "docs/export.md").read_text().split("```")
    bags.write("../a b", RAW, torch.randn(5, 16))
    embank.save(tmp_path / "run", bags)
    command("export", tmp_path / "run", tmp_path / "t.parquet", "--table", "../a b")
    exec(next(block for block in blocks if "def write_back" in block).removeprefix("python"), names := {"torch": torch})
    names["write_back"](other, "../a b", tmp_path / "t.parquet")
    assert_same_bits(other.read("../a b", RAW), bags.read("../a b", RAW))


def test_tables_are_chosen_by_name_and_a_refusal_leaves_nothing(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.ModuleDict({side: holding(torch.randn(3, 16)) for side in ("left", "right")})
    embank.save("run", model)
    embank.save("dense", nn.Linear(2, 2))
    embank.save("vast", vast := EmbeddingBags([Table("t", 2**47, 16, storage=Disk("rows"))]))
    vast.close()
    assert command("export", "run", "out/left.parquet", "--table", "left.t").code == 0
    assert torch.equal(from_parquet("out/left.parquet", "")[1], model["left"].read("t", range(3)))
    kept = (tmp_path / "out/left.parquet").read_bytes()
    flip(next(tmp_path.glob("run/*model*")), 3 * 64 + 1)
    for arguments, message in [
        ("run out/left.parquet --table right.t", "exists"),
        ("run out/both.parquet", "holds one table"),
        ("run out --table t", "several tables have the name 't'; there are ['left.t', 'right.t']"),
        ("run out --table u", "no table has"),
        ("run out --format csv", "parquet or safetensors"),
        ("run out/a.parquet --format safetensors", "must be parquet"),
        ("run out", "checksum"),
        ("dense out", "no embank tables"),
        ("vast out", "has room for"),
    ]:
        assert message in command("export", *arguments.split()).refusal
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [kept]


def test_a_failure_part_way_leaves_no_file(command, tmp_path):
    bags = EmbeddingBags([Table("first", 3, 16), Table("second", 3, 16, storage=Disk(tmp_path / "rows"))])
    bags.write("second", [1], torch.ones(1, 16))
    embank.save(tmp_path / "run", bags)
    bags.close()
    (segment,) = tmp_path.glob("run/*.rows")
    segment.write_bytes(segment.read_bytes().replace(np.float32([1] * 16).tobytes(), bytes(64)))
    assert command("export", tmp_path / "run", tmp_path / "out").refusal
    assert not list((tmp_path / "out").iterdir())
