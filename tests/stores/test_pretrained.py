"""`FromFile`, on files that the safetensors library and NumPy have written."""

import copy
import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, QuantizedBags, Replica, Table, checkpoint, optim
from embank.checkpoint.export import export_checkpoint
from embank.distributed import ShardedBags
from embank.errors import CheckpointError, ConfigError, PretrainedFileError, RangeError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Constant, FromFile
from embank.modules import base
from embank.serving import files
from embank.stores import Disk, Host, Redis, pretrained
from embank.table import DTYPES
from tests.support.ranks import on_ranks
from tests.support.reference import assert_near, assert_same_bits
from tests.support.stores import DictStore

ROWS, DIM, KEY = 300, 16, "embed.weight"
VALUES = torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(0))
ALL, TRAINED = torch.arange(ROWS), [3, 7, 150, 299]


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    monkeypatch.setattr(pretrained, "_last_seen", {})
    monkeypatch.delenv(pretrained.SEARCH_PATH, raising=False)


@pytest.fixture
def path(tmp_path):
    save_file({"bias": torch.ones(3), KEY: VALUES}, path := tmp_path / "model.safetensors")
    return path


def module(path, storage=None, rows=ROWS, dtype=torch.float32, ids=None, device=None):
    table = Table("t", rows, DIM, init=FromFile(path, KEY), storage=storage, dtype=dtype, ids=ids)
    return EmbeddingBags([table], cache=storage and Cache(64 * 4 * DIM), seed=0, device=device)


def step(bags, optimizer, ids=TRAINED):
    """With SGD at a rate of 1, it takes 1 from each of these rows."""
    bags(Batch.from_dict({"t": ids}).to(bags.device)).sum().backward()
    optimizer.step()


def after(*steps):
    expected = VALUES.clone()
    for ids in steps:
        expected[ids] -= 1
    return expected


def trained(path, storage):
    step(bags := module(path, storage), optim.SGD(bags, lr=1))
    return bags


def change_one_byte(path, row=151):
    with open(path, "r+b") as file:
        file.seek(file.read().index(VALUES[row].numpy().tobytes()))
        file.write(b"\x5a")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # a file system's clock may not have ticked yet


def layouts(folder, values):
    """The same rows in every form."""
    folder.mkdir()
    save_file({KEY: values}, folder / "one.safetensors")
    yield FromFile(folder / "one.safetensors")
    (shards := folder / "shards").mkdir()
    names = {"part.0": "b.safetensors", "part.1": "a.safetensors", "part.2": "b.safetensors"}
    parts = dict(zip(names, values.split([1, 200, 99]), strict=True))
    for name in set(names.values()):
        own = {key: part.clone() for key, part in parts.items() if names[key] == name}
        save_file(own | {f"odd.{name}": torch.ones(3, dtype=torch.uint8)}, shards / name, {"format": "pt"})
    yield FromFile(shards, list(names))
    names["elsewhere"] = "never-downloaded.safetensors"
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    yield FromFile(shards, list(parts))
    array = values.view(torch.int16).numpy().view("V2") if values.dtype == torch.bfloat16 else values.numpy()
    np.save(folder / "one.npy", array)
    yield FromFile(folder / "one.npy")


@pytest.mark.parametrize("saved", DTYPES)
def test_every_form_of_file_gives_its_rows_in_every_dtype(tmp_path, saved):
    fingerprints, ids = set(), torch.randperm(ROWS)
    for init in layouts(tmp_path / "files", VALUES.to(saved)):
        for dtype in DTYPES:
            tables = [
                Table(f"t{n}", ROWS, DIM, init=init, dtype=dtype, storage=s) for n, s in enumerate([None, Host()])
            ]
            bags = EmbeddingBags(tables, cache=Cache("1MiB"))
            for table in bags.tables:
                assert_same_bits(bags.read(table.name, ids), VALUES.to(saved).to(dtype)[ids])
                fingerprints.add(table.init.file.fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.long_in_interpreter
def test_it_trains_as_torch_does_in_memory_and_in_every_store(path, tmp_path, device, interpreted, redis_server):
    before, stores = path.read_bytes(), [None, Host(), Disk(tmp_path / "disk"), Redis(redis_server.url), DictStore()]
    for storage in stores[1:3] if interpreted else stores:
        bags = module(path, storage, device=device)
        dense = torch.nn.Embedding.from_pretrained(VALUES.clone(), freeze=False)
        optimizer, reference = optim.SGD(bags, lr=0.1), torch.optim.SGD(dense.parameters(), lr=0.1)
        for ids in torch.randint(ROWS, (2 if interpreted else 5, 30)):
            bags(Batch.from_dict({"t": ids}).to(device)).square().sum().backward()
            optimizer.step()
            dense(ids).square().sum().backward()
            reference.step()
            reference.zero_grad()
        assert_near(bags.read("t", ALL).cpu(), dense.weight.detach())
        bags.reset_parameters()
        assert_same_bits(bags.read("t", ALL).cpu(), VALUES)
        bags.close()
    assert path.read_bytes() == before


def test_a_store_gets_only_the_rows_that_changed_and_shares_reads_with_other_tables(path):
    store = DictStore()
    other = Table("other", 50, DIM, init=Constant(2), storage=store)
    longer = Table("t", ROWS + 20, DIM, init=FromFile(path, KEY, others=Constant(5)), storage=store)
    bags = EmbeddingBags([other, longer], cache=Cache(64 * 4 * DIM))
    bags.freeze("other")
    optimizer, expected = optim.SGD(bags, lr=1), torch.cat([VALUES, torch.full((20, DIM), 5.0)])
    with torch.no_grad():
        for ids in torch.arange(ROWS + 20).flip(0).split(15):
            out = bags(Batch.from_dict({"other": ids % 50, "t": ids}))
            assert_same_bits(out, torch.cat([torch.full((len(ids), DIM), 2.0), expected[ids]], 1))
    bags(Batch.from_dict({"other": TRAINED[:1] * 4, "t": TRAINED})).sum().backward()
    optimizer.step()
    bags.close()
    assert sorted(store.rows) == [2**47 + row for row in TRAINED] and json.loads(store.last_note)["version"] == 2


@pytest.mark.long_in_interpreter
@pytest.mark.parametrize("in_store", [False, True])
def test_an_id_that_gets_a_row_starts_from_its_own_row_of_the_file(path, tmp_path, device, in_store):
    for ids, others in (Dynamic(), [-5, 2**62]), (Pruned(ROWS, interval=1), []):
        storage = Disk(tmp_path / ids.kind) if in_store else Host()
        table = Table("t", 8, DIM, init=FromFile(path, KEY, others=Constant(5)), storage=storage, ids=ids)
        bags = EmbeddingBags([table], device=device)
        optimizer = optim.Adagrad(bags, lr=0, initial_accumulator_value=3)
        for hot in [*range(8)], [200, 299, 17, *others]:
            for _ in range(4):
                step(bags, optimizer, hot)
        assert_same_bits(bags.read("t", hot).cpu(), torch.cat([VALUES[hot[:3]], torch.full((len(others), DIM), 5.0)]))
        if ids.kind == "dynamic":
            sums = optimizer.state_dict()["state"][0]["sum"][bags.rows_of("t", hot)]
            assert sums.unique().tolist() == [3 + 4]


def test_a_store_follows_a_moved_file_and_refuses_another(path, tmp_path):
    disk = Disk(tmp_path / "disk")
    trained(path, disk).close()
    moved = path.rename(tmp_path / "moved.safetensors")
    with pytest.raises(PretrainedFileError, match=f"{path} is missing"):
        EmbeddingBags([Table("t", ROWS, DIM, storage=disk)])
    step(bags := module(moved, disk), optim.SGD(bags, lr=1), [5])
    bags.close()
    pretrained._last_seen.clear()
    bags = EmbeddingBags([Table("t", ROWS, DIM, storage=disk)])  # the store has kept the new path
    assert_same_bits(bags.read("t", ALL), after(TRAINED, [5]))
    bags.close()
    change_one_byte(moved)
    with pytest.raises(PretrainedFileError, match=f"{moved} has changed"):
        module(moved, disk)
    EmbeddingBags([Table("t", ROWS, DIM, storage=(drawn := Disk(tmp_path / "drawn")))]).close()
    with pytest.raises(PretrainedFileError, match=f"did not start from {moved}"):
        module(moved, drawn)


def test_a_large_file_is_sampled_and_its_rewriting_is_noticed(path, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "HASHED_WHOLE", 1000)
    monkeypatch.setattr(pretrained, "_MAX_SAMPLES", 4)
    trained(path, disk := Disk(tmp_path / "disk")).close()
    shutil.copyfile(path, copied := tmp_path / "copy.safetensors")
    change_one_byte(path)  # in a row that is no sample
    with pytest.raises(PretrainedFileError, match=f"{path} was written again"):
        module(path, disk)
    change_one_byte(path, ROWS - 1)
    with pytest.raises(PretrainedFileError, match="has other rows"):
        module(path.rename(tmp_path / "other.safetensors"), disk)
    assert_same_bits(module(copied, disk).read("t", ALL), after(TRAINED))


def test_a_file_may_go_while_it_is_in_use_but_not_change(path):
    in_memory, bags = module(path), module(path, Host())
    bags.read("t", [0])
    moved = path.rename(path.with_name("moved"))
    assert_same_bits(bags.read("t", ALL), VALUES)
    os.truncate(moved.rename(path), 100)
    with pytest.raises(PretrainedFileError, match=f"{path} was changed"):
        bags.read("t", ALL)
    path.unlink()
    embank.save(path.with_name("saved"), in_memory := copy.deepcopy(in_memory).half().float())
    embank.load(path.with_name("saved"), in_memory)
    assert_same_bits(in_memory.read("t", ALL), VALUES.half().float())


def test_a_checkpoint_names_the_file(path, tmp_path, monkeypatch):
    saved, expected = tmp_path / "saved", after(TRAINED)
    embank.save(saved, trained(path, Disk(tmp_path / "first")))
    assert checkpoint.describe(saved)["bytes"] < VALUES.nbytes / 10
    (tmp_path / "models").mkdir()
    moved = path.rename(tmp_path / "models" / path.name)
    plain = EmbeddingBags([Table("t", ROWS, DIM, init=Constant())])
    for refused in lambda: embank.load(saved, plain), lambda: checkpoint.verify(saved):
        with pytest.raises(PretrainedFileError, match=f"{path} is missing"):
            refused()
    assert not plain.read("t", ALL).any() and checkpoint.describe(saved)

    with monkeypatch.context() as patch:
        patch.setenv(pretrained.SEARCH_PATH, os.pathsep.join([str(tmp_path / "nothing"), str(moved.parent)]))
        with checkpoint.open_tables(saved) as tables:
            assert_same_bits(tables.weights("t.weight")[:], expected)
    for storage in None, Host(), Disk(tmp_path / "second"), DictStore():
        pretrained._last_seen.clear()
        embank.load(saved, bags := module(moved, storage))
        assert_same_bits(bags.read("t", ALL), expected)

    change_one_byte(moved)
    for storage in None, Host():
        with pytest.raises(CheckpointError, match=f"{moved} has other rows"):
            embank.load(saved, module(moved, storage))


def test_quantized_folders_and_streams_name_the_file(path, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SPARSE_FROM", 0)
    bags, whole = module(path, Host()), EmbeddingBags([Table("t", ROWS, DIM)])
    optimizer, folder, log = optim.SGD(bags, lr=1), tmp_path / "served", tmp_path / "log"
    step(bags, optimizer)
    embank.quantize(bags, "int8", prefetcher=Prefetcher(Host())).save(folder)
    whole.write("t", ALL, after(TRAINED))
    assert checkpoint.describe(folder)["tables"][0]["stored_rows"] == len(TRAINED)
    assert_same_bits(QuantizedBags.open(folder).read("t", ALL), embank.quantize(whole, "int8").read("t", ALL))
    with Publisher(bags, log, precision="fp32") as publisher:
        step(bags, optimizer, [5])
        publisher.publish()
    moved = path.rename(tmp_path / "moved.safetensors")
    for refused in lambda: QuantizedBags.open(folder), lambda: Replica(log, prefetcher=Prefetcher(Host())):
        with pytest.raises(PretrainedFileError, match=f"{path} is missing"):
            refused()
    monkeypatch.setenv(pretrained.SEARCH_PATH, str(moved))
    for prefetcher in None, Prefetcher(Disk(tmp_path / "replica")):
        with Replica(log, prefetcher=prefetcher) as replica:
            assert_same_bits(replica.read("t", ALL), after(TRAINED, [5]))
            assert replica.rows_applied < 3 * len(TRAINED)


@pytest.mark.long
@on_ranks(2)
def test_shards_start_from_their_own_rows(group, path, tmp_path):
    def sharded(storage, file=path, rows=ROWS, **options):
        table = Table("t", rows, DIM, init=FromFile(file, KEY), storage=storage, **options)
        return ShardedBags([table], group=group, plan={"t": (0, 1)}, average_gradients=False)

    own = TRAINED[group.rank() :: 2]
    for storage in None, Disk(tmp_path / "disk"):
        shutil.copyfile(path, copied := tmp_path / f"{group.rank()}.safetensors")  # each machine may have its own
        step(bags := sharded(storage, copied), optim.SGD(bags, lr=1), own)
        assert_same_bits(bags.read("t", ALL), after(TRAINED))
        assert joined(bags.items("t", changed=True))[0].tolist() == TRAINED[2 * group.rank() :][:2]
        embank.save(tmp_path / "saved", bags)
        with checkpoint.open_tables(tmp_path / "saved") as saved:
            assert joined(saved.items("t", changed=True))[0].tolist() == TRAINED
        embank.load(tmp_path / "saved", single := module(path, Host()))
        assert_same_bits(single.read("t", ALL), after(TRAINED))
        bags.close()
    for ids in Dynamic(), Pruned(ROWS, interval=1):
        optimizer = optim.SGD(bags := sharded(None, rows=20, ids=ids), lr=0)
        for _ in range(3):
            step(bags, optimizer, own)
        assert_same_bits(bags.read("t", TRAINED), VALUES[TRAINED])
    save_file({KEY: VALUES + group.rank()}, copied)
    with pytest.raises(ConfigError, match="same tables"):
        sharded(None, copied)


def test_what_cannot_be_a_table_is_refused_by_name(path, tmp_path):
    def refuses(match, init, dim=DIM, kind=PretrainedFileError, **options):
        with pytest.raises(kind, match=match):
            EmbeddingBags([Table("t", ROWS, dim, init=init, **options)])

    refuses("nothing.npy is missing", FromFile(tmp_path / "nothing.npy"))
    refuses(f"give a key: '{KEY}', 'bias'", FromFile(path))
    refuses("has no tensor 'embed'", FromFile(path, "embed"))
    refuses(r"'bias' has shape \(3,\)", FromFile(path, "bias"))
    refuses(f"has dim 8, but {path} has 300 x 16", FromFile(path, KEY), 8, ConfigError)
    refuses("another id's row", FromFile(path, KEY), kind=ConfigError, ids=Hashed())
    for match, array in ("float64", np.ones((4, DIM))), ("Fortran", VALUES.numpy().T), (">f4", np.ones((4, 4), ">f4")):
        np.save(tmp_path / "bad.npy", array)
        refuses(match, FromFile(tmp_path / "bad.npy"))
    np.save(tmp_path / "large.npy", VALUES.numpy() * 1e6)
    refuses("large.npy has NaN, or values", FromFile(tmp_path / "large.npy"), kind=RangeError, dtype=torch.float16)
    whole = path.read_bytes()
    for match, data in ("cut short", whole[:-20]), ("neither", b"version https://git-lfs"), ("neither", b""):
        (bad := tmp_path / "bad.bin").write_bytes(data)
        refuses(f"bad.bin: .*{match}", FromFile(bad, KEY))
    shutil.copyfile(path, tmp_path / "twin.safetensors")
    refuses("name one file", FromFile(tmp_path, KEY))
    for arguments in [5], ["https://example.com/model"], [path, []], [path, 3]:
        with pytest.raises(ConfigError, match="FromFile"):
            FromFile(*arguments)


def joined(chunks):
    ids, rows = zip(*chunks, strict=True)
    return torch.cat(ids).cpu(), torch.cat(rows).cpu()


@pytest.mark.parametrize("kind", ["memory", "store", "dynamic"])
def test_export_gives_the_changed_rows_alone_or_the_merged_table(path, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(base, "CHUNK", 100 * 4 * DIM)
    ids = Dynamic() if kind == "dynamic" else None
    bags, expected = module(path, None if kind == "memory" else Disk(tmp_path / "disk"), ids=ids), after(TRAINED)
    step(bags, optim.SGD(bags, lr=1))
    bags.write("t", [9], VALUES[[9]])  # written, and yet unchanged
    embank.save(saved := tmp_path / "saved", bags)
    export_checkpoint(saved, tmp_path / "changed.safetensors", changed=True)
    exported = load_file(tmp_path / "changed.safetensors")
    for found, rows in joined(bags.items("t", changed=True)), (exported["t.ids"], exported["t.weight"]):
        assert sorted(found.tolist()) == TRAINED
        assert_same_bits(rows, expected[found])
    if not ids:
        assert_same_bits(joined(bags.items("t"))[1], expected)
        export_checkpoint(saved, merged := tmp_path / "merged.safetensors")
        again = EmbeddingBags([Table("t", ROWS, DIM, init=FromFile(merged, "t.weight"))])
        assert_same_bits(again.read("t", ALL), expected)
        assert not list(again.items("t", changed=True))
    embank.save(saved, drawn := EmbeddingBags([Table("t", ROWS, DIM)]))
    with checkpoint.open_tables(saved) as tables:
        for other in drawn, embank.quantize(bags, "fp32"), tables:
            with pytest.raises(UsageError, match="FromFile"):
                other.items("t", changed=True)


def test_a_table_grows_into_the_rest_of_its_file_and_keeps_what_it_has_learned(path, tmp_path):
    for storage in None, Disk(tmp_path / "disk"):
        step(bags := module(path, storage, rows=200), optim.SGD(bags, lr=1), [3, 150])
        bags.resize("t", ROWS + 5)
        assert_same_bits(bags.read("t", ALL), after([3, 150]))
        assert_same_bits(bags.read("t", [ROWS + 4]), module(path, rows=ROWS + 5).read("t", [ROWS + 4]))


def test_a_deleted_row_is_the_files_again(path):
    for storage in None, Host():
        (bags := trained(path, storage)).delete("t", [3, 4])
        bags.purge()
        assert_same_bits(bags.read("t", ALL), after(TRAINED[1:]))


def test_a_state_dict_carries_the_file_and_cannot_replace_it(path):
    bags, drawn = trained(path, Host()), EmbeddingBags([Table("t", ROWS, DIM, storage=Host())], cache=Cache("1MiB"))
    with pytest.raises(RuntimeError, match=f"did not start from {path}"):
        bags.load_state_dict(drawn.state_dict())
    drawn.load_state_dict(bags.state_dict())
    assert_same_bits(drawn.read("t", ALL), after(TRAINED))


def test_a_warm_start_takes_a_tuned_table_into_a_larger_one(path, tmp_path):
    embank.save(saved := tmp_path / "saved", trained(path, Host()))
    for name, init in ("same", FromFile(path, KEY)), ("drawn", None):
        table = Table("t", ROWS + 5, DIM, init=init, storage=Disk(tmp_path / name))
        embank.warm_start(saved, bags := EmbeddingBags([table]))
        bags.close()
        assert_same_bits((bags := EmbeddingBags([table])).read("t", ALL), after(TRAINED))
        assert joined(bags.items("t", changed=True))[0].tolist() == TRAINED


def test_a_file_far_larger_than_memory_is_trained_without_being_read(tmp_path):
    rows, path = 5 * 10**9, tmp_path / "vast.npy"  # 160 GB, nearly all of it a hole
    np.lib.format.open_memmap(path, "w+", np.float16, (rows, DIM))[-1] = 3
    bags = EmbeddingBags([Table("t", rows, DIM, init=FromFile(path), storage=Disk(tmp_path / "disk"))])
    step(bags, optim.SGD(bags, lr=1), [2**32, rows - 1])
    embank.save(tmp_path / "saved", bags)
    with checkpoint.open_tables(tmp_path / "saved") as saved:
        ids, values = joined(saved.items("t", changed=True))
    path.unlink()
    assert (ids.tolist(), values[:, 0].tolist()) == ([2**32, rows - 1], [-1, 2])
