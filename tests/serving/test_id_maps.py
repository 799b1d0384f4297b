"""A served module maps ids as its trainer does."""

import copy
import io
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, QuantizedBags, Table, optim, quantize
from embank.cli.app import app
from embank.errors import CheckpointError, ConfigError, IdError
from embank.ids import Dynamic, Hashed, Pruned
from embank.serving import files
from embank.stores import Disk, Host
from tests.support.checkpoints import file_of
from tests.support.reference import assert_same_bits, train
from tests.support.serving import ByIds, flip

RAW = torch.tensor([0, -1, 2**63 - 1, -(2**63), *range(10**12, 10**12 + 20)])
IDS = {"plain": torch.arange(24), "hashed": RAW, "pruned": torch.arange(4, 100, 4), "dynamic": RAW}
ALL = Batch.from_dict(IDS)


def trained(storage=None, steps=(0, 10, 0)):
    """Some rows of the dynamic table were freed, and some never used."""
    maps = {"hashed": Hashed(), "pruned": Pruned(100, interval=1), "dynamic": Dynamic(interval=1, max_age=1)}
    tables = [Table(name, 9 if name == "pruned" else 24, 4, ids=maps.get(name), storage=storage) for name in IDS]
    bags = EmbeddingBags(tables, cache=Cache(200) if storage else None)
    optimizer = optim.SGD(bags, lr=0.1)
    for start in steps:
        train(bags, optimizer, Batch.from_dict({name: ids[start : start + 7] for name, ids in IDS.items()}))
    return bags


def assert_serves(served, bags):
    rows = [bags.read(name, ids) for name, ids in IDS.items()]
    assert_same_bits(served(ALL.to(served.device)).cpu(), torch.cat(rows, 1))
    assert_same_bits([served.read(name, ids).cpu() for name, ids in IDS.items()], rows)


@pytest.mark.long_in_interpreter
def test_lookups_copies_and_files(device, tmp_path):
    bags = trained()
    assert 0 < len(bags.ids_of("dynamic")) < 14
    assert_serves(served := quantize(bags, "fp32", device=device), bags)
    served.save(tmp_path)
    other = quantize(trained(steps=[15]), "fp32", device=device)
    other.load_state_dict(served.state_dict())
    for one in copy.deepcopy(served), pickle.loads(pickle.dumps(served)), QuantizedBags.open(tmp_path, device=device):
        assert_serves(one, bags)
    assert_serves(other, bags)
    assert_serves(other.to("cpu"), bags)
    other.to("meta").to_empty(device=device)
    assert not other.read("dynamic", RAW).any()
    other.load_state_dict(served.state_dict())
    assert_serves(other, bags)


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("store", ["memory", "host", "disk"])
def test_stores_and_prefetchers(tmp_path, monkeypatch, store, offloaded):
    monkeypatch.setattr(files, "SPARSE_FROM", 0)
    bags = trained({"memory": None, "host": Host(), "disk": Disk(tmp_path / "trained")}[store])
    served = quantize(bags, "fp32", prefetcher=Prefetcher(Disk(tmp_path / "rows"), Cache(64)) if offloaded else None)
    served.prefetch(ALL)
    assert_serves(served, bags)
    served.save(tmp_path / "saved")
    assert_serves(opened := QuantizedBags.open(tmp_path / "saved"), bags)
    opened.register_prefetcher(Prefetcher(Host(), Cache(64)), ["dynamic", "pruned"])
    assert_serves(opened, bags)
    for one in served, opened, bags:
        one.close()


def test_ids_that_a_pending_step_has_admitted_are_served():
    bags = trained(steps=[])
    optimizer = optim.SGD(bags, lr=0.1)
    bags(ALL).sum().backward()
    assert len(bags.ids_of("dynamic")) == len(RAW)
    assert_serves(quantize(bags, "fp32"), bags)
    optimizer.step()


@pytest.mark.long_in_interpreter
def test_writes_go_by_id(device):
    bags = trained()
    served = quantize(bags, "fp32", device=device)
    for name, ids in IDS.items():
        own = ids[bags.rows_of(name, ids) >= 0].repeat(2)
        for one in bags, served:
            one.write(name, own, torch.arange(4.0 * len(own)).view(-1, 4))
        if len(own) < 2 * len(ids):
            with pytest.raises(IdError, match=f"table '{name}'"):
                served.write(name, ids, torch.ones(len(ids), 4))
    assert_serves(served, bags)


@pytest.mark.parametrize(("name", "bad"), [("plain", 24), ("pruned", 100), ("pruned", -1)])
@pytest.mark.long_in_interpreter
def test_bad_ids(device, name, bad):
    batch = Batch.from_dict({one: [[bad] if one == name else []] for one in IDS}).to(device)
    served = quantize(bags := trained(steps=[0]), "fp32", device=device, prefetcher=Prefetcher(Host(), Cache(64)))
    served.prefetch(batch)
    message = f"id {bad} .* outside table '{name}', which has {'100 ids' if name == 'pruned' else '24 rows'}"
    with pytest.raises(IdError, match=message):
        served(batch), served.check()
    with pytest.raises(IdError, match=message):
        served.read(name, [bad])
    assert not quantize(bags, "fp32", device=device, out_of_range="skip")(batch).any()


def test_compile_and_export():
    model = ByIds(quantize(trained(), "fp32"))
    assert_same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(IDS), model(IDS))
    for strict in False, True:
        torch.export.save(torch.export.export(model, (IDS,), strict=strict), file := io.BytesIO())
        assert_same_bits(torch.export.load(io.BytesIO(file.getvalue())).module()(IDS), model(IDS))


def test_what_cannot_take_a_map_says_so():
    with pytest.raises(ConfigError, match="keep cannot prune table 'pruned'"):
        quantize(trained(), "int8", keep={"pruned": [4]})
    with pytest.raises(ConfigError, match="'hashed' has a hashed id map"):
        quantize(trained(), "int8").fbgemm_weights()
    hashed, plain = (quantize(EmbeddingBags([Table("t", 4, 4, ids=ids)]), "int8") for ids in (Hashed(), None))
    with pytest.raises(RuntimeError, match=r"t\.hashed_v1\.int8"):
        plain.load_state_dict(hashed.state_dict())


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [("dynamic", "owners", 5, "id 5 owns two rows"), ("dynamic", "used", 2, "0 or 1"), ("pruned", "remap", 9, "row 9")],
)
def test_an_inconsistent_map_is_refused(tmp_path, name, part, value, message):
    served = quantize(bags := trained(), "fp32")
    stored = served.stored()
    stored[name] = bad = replace(stored[name], **{part: torch.full_like(getattr(stored[name], part), value)})
    with pytest.raises(RuntimeError, match=message):
        served.load_state_dict(served.state_dict() | bad.tensors)
    assert_serves(served, bags)
    files.save(tmp_path, list(stored.values()), served.engine.tables.settings)
    with pytest.raises(CheckpointError, match=message):
        QuantizedBags.open(tmp_path)


def test_a_damaged_map_is_refused(tmp_path):
    quantize(trained(), "int8").save(tmp_path)
    flip(file_of(tmp_path, "remaps"), 3)
    with pytest.raises(CheckpointError, match=r"checksum of 'dynamic\.dynamic_v1\.owners'"):
        QuantizedBags.open(tmp_path)


def test_version_1_still_opens():
    bags = QuantizedBags.open(Path(__file__).parent / "version_1_maps")
    out = bags(Batch.from_dict({"hashed": [[-5], [2**40]], "pruned": [[1], [9]], "dynamic": [[-(2**63)], [0]]}))
    assert out.tolist() == [[1, 3, 4], [2, 0, 0]]


@pytest.mark.parametrize("stored", [False, True])
def test_the_command_line(tmp_path, stored):
    embank.save(source := tmp_path / "checkpoint", bags := trained(Host() if stored else None))
    result = CliRunner().invoke(app, ["quantize", str(source), out := str(tmp_path / "out"), "--precision", "int4"])
    assert result.exit_code == 0, result.output
    assert_same_bits(QuantizedBags.open(out).state_dict(), quantize(bags, "int4").state_dict())
    tables = json.loads(CliRunner().invoke(app, ["inspect", out, "--json"]).output)["tables"]
    sizes = [(None, 24 * 6), ("hashed", 24 * 6), ("pruned", 9 * 6 + 100 * 4), ("dynamic", 24 * (6 + 9))]
    assert [(table["map"], table["bytes"]) for table in tables] == sizes
    assert "(dynamic)" in CliRunner().invoke(app, ["inspect", out]).output
