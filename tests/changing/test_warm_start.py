"""`warm_start`, against dicts of rows by id."""

import itertools

import pytest
import torch
from torch import nn

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.errors import CheckpointError, ConfigError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host
from tests.support.changing import MAPS, build, by_id, train
from tests.support.id_maps import everything, first_values
from tests.support.reference import assert_same_bits

HOT = [1, 3, 12, 17, 19]


def trained(path, ids, storage=None):
    """Saves a table in which the ids below 20 have rows, and returns those."""
    bags, optimizer = build(20, ids, storage, seed=5)
    train(bags, optimizer, range(20), range(20), HOT, HOT)
    embank.save(path, bags, optimizer)
    rows = by_id(bags, optimizer, "t")
    bags.close()
    return rows


def check_start(path, saved, is_ranked, rows, ids, storage, device="cpu"):
    bags, optimizer = build(rows, ids, storage, device)
    train(bags, optimizer, *[[0, 4] if ids is None else [0, 4, 33]] * 2)
    other = by_id(bags, optimizer, "u")
    report = embank.warm_start(path, bags, optimizer, only=["t"])
    kept = [key for key in (HOT if rows == 5 and ids and is_ranked else range(rows)) if key in saved]
    found = by_id(bags, optimizer, "t")
    assert_same_bits({key: found.pop(key) for key in kept}, {key: saved[key] for key in kept})
    assert (report.loaded, report.missing, report.unused, report.without_state) == (["t"], ["u"], ["u"], [])
    assert report.dropped == ({"t": 15} if rows == 5 else {})
    assert_same_bits(by_id(bags, optimizer, "u"), other)
    assert [int(state["step"]) for state in optimizer.state.values()] == [4, 2]
    train(bags, optimizer, kept)
    bags.close()
    return found, bags.tables[0]


@pytest.mark.parametrize("source", MAPS)
def test_each_id_gets_its_row_whatever_the_size_and_id_map(tmp_path, source):
    saved = trained(tmp_path / "saved", MAPS[source])
    for rows, ids in itertools.product([5, 20, 30], {None, Dynamic(), Pruned(45), MAPS[source]}):
        others, table = check_start(tmp_path / "saved", saved, source != "plain", rows, ids, None)
        assert len(others) == (0 if isinstance(ids, Dynamic) else max(0, rows - 20))
        assert_same_bits(others, {key: [first_values(table, [key])[0], torch.full((4,), 0.5)] for key in others})


def test_from_and_into_each_store(tmp_path, new_storage):
    for name in "plain", "lfu", "pruned":
        saved = trained(tmp_path / "saved", MAPS[name], new_storage(name))
        for rows, target in (5, name), (30, name), (30, "lru"):
            for storage in None, new_storage(f"{name}-{rows}-{target}"):
                check_start(tmp_path / "saved", saved, name != "plain", rows, MAPS[target], storage)


@pytest.mark.native
def test_on_each_back_end(tmp_path, device):
    saved = trained(tmp_path, Pruned(60))
    for rows, ids, storage in (5, Pruned(60), None), (30, Dynamic(), Host()):
        check_start(tmp_path, saved, True, rows, ids, storage, device)


def test_a_vast_stored_table_costs_only_its_written_rows(tmp_path):
    def new(name, rows, seed, **options):
        table = Table("t", rows, 4, storage=Disk(tmp_path / name), **options)
        return EmbeddingBags([table], cache=Cache("1MiB"), seed=seed)

    old, ids = new("old", 10**12, 0), [5, 10**11, 77]
    old.write("t", ids[:2], torch.ones(2, 4))
    embank.save(tmp_path / "saved", old)
    embank.load(tmp_path / "saved", loaded := new("loaded", 10**13, 1))
    embank.warm_start(tmp_path / "saved", bags := new("new", 10**13, 1))
    bags.close()
    for one in loaded, new("new", 10**13, 2):
        assert_same_bits(one.read("t", ids), old.read("t", ids))
    embank.warm_start(tmp_path / "saved", mapped := new("mapped", 9, 1, ids=Dynamic()))
    assert mapped.ids_of("t").tolist() == ids[:2]


def model_of(tables, head="head", bags="bags", width=4):
    layers = {bags: EmbeddingBags(tables), head: nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width))}
    model = nn.ModuleDict(layers)
    dense = torch.optim.Adam(optim.dense_parameters(model), lr=0.1)
    return model, optim.Combined(optim.Adagrad(model, lr=0.1), dense)


@pytest.fixture
def old(tmp_path):
    model, optimizer = model_of([Table("user", 9, 4, init=Normal()), Table("item", 9, 4), Table("gone", 9, 4)])
    vectors = model["bags"](Batch.from_dict({name: [1, 2] for name in model["bags"].features}))
    model["head"](vectors.view(-1, 4)).sin().sum().backward()
    optimizer.step()
    embank.save(tmp_path, model, optimizer)
    return model, optimizer


def test_dense_layers_and_their_state_go_by_name(tmp_path, old):
    tables = [Table("new", 9, 4), Table("item", 9, 4, dtype=torch.bfloat16), Table("who", 12, 4)]
    model, optimizer = model_of(tables, head="top", bags="sparse")
    optimizer.optimizers[1].param_groups[0]["lr"] = 0.5
    report = embank.warm_start(tmp_path, model, optimizer, rename={"user": "who", "head": "top"})
    assert report.loaded == ["sparse.item", "sparse.who", *(f"top.{key}" for key in model["top"].state_dict())]
    assert (report.missing, report.unused, report.without_state) == (["sparse.new"], ["bags.gone"], [])
    assert_same_bits(model["top"].state_dict(), old[0]["head"].state_dict())
    assert_same_bits(*(one.optimizers[1].state_dict()["state"] for one in (optimizer, old[1])))
    assert optimizer.optimizers[1].param_groups[0]["lr"] == 0.5
    assert_same_bits(model["sparse"].read("who", range(9)), old[0]["bags"].read("user", range(9)))
    assert_same_bits(model["sparse"].read("item", range(9)), old[0]["bags"].read("item", range(9)).bfloat16())


def test_only_takes_names_paths_patterns_and_exclusions(tmp_path, old):
    model, _ = model_of([Table("user", 9, 4), Table("item", 9, 4)])
    for only, loaded in [
        ("user", ["bags.user"]),
        (["bags"], ["bags.user", "bags.item"]),
        (["i*", "head.0.*"], ["bags.item", "head.0.weight", "head.0.bias"]),
        (["!head", "!bags.item"], ["bags.user"]),
    ]:
        assert embank.warm_start(tmp_path, model, only=only).loaded == loaded


def test_two_tables_can_swap_names(tmp_path, old):
    bags = EmbeddingBags([Table("user", 9, 4), Table("item", 9, 4)])
    embank.warm_start(tmp_path, bags, rename={"user": "item", "item": "user"})
    assert_same_bits(bags.read("item", range(9)), old[0]["bags"].read("user", range(9)))


def test_refusals_change_nothing(tmp_path, old):
    tables = [Table("user", 9, 4), Table("new", 9, 4), Table("item", 9, 16), Table("gone", 9, 4, ids=Hashed())]
    model, optimizer = model_of(tables, width=3)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    for options, problem in [
        ({}, r"'bags.item' has dim 4 in the checkpoint, and 16 .* only=\['!bags.item'\]"),
        ({"only": ["user", "head"]}, r"'head.0.weight' has shape \(4, 4\)"),
        ({"only": ["user", "gone"]}, "Hashed"),
        ({"only": ["user", "new"]}, "nothing for 'new'"),
        ({"only": ["user", "typo"]}, "model has no 'typo'"),
        ({"only": ["x*"]}, "nothing matches"),
        ({"only": []}, "nothing matches"),
        ({"rename": {"typo": "new"}}, "it has no 'typo'"),
        ({"rename": {"user": "typo"}}, "model has no 'typo'"),
    ]:
        with pytest.raises(CheckpointError, match=problem):
            embank.warm_start(tmp_path, model, optimizer, **options)
    for options in {"rename": ["user"]}, {"only": [3]}, {"rename": {"user": "new", "item": "new"}}:
        with pytest.raises(ConfigError):
            embank.warm_start(tmp_path, model, **options)
    file = next(tmp_path.glob("*-model.safetensors"))
    row = old[0]["bags"].read("user", [8]).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(CheckpointError, match="checksum"):
        embank.warm_start(tmp_path, model, only=["user"])
    assert_same_bits(dict(model.state_dict()), before)


@pytest.mark.parametrize("storage", [None, Host()])
def test_another_optimizer_starts_afresh_and_keeps_the_weights(tmp_path, storage):
    saved = trained(tmp_path, Dynamic())
    bags = EmbeddingBags([Table("t", 30, 4, ids=Dynamic(), storage=storage)], cache=storage and Cache(600))
    optimizer = optim.Ftrl(bags, lr=1e-3, beta=1.0)
    assert embank.warm_start(tmp_path, bags, optimizer).without_state == ["t"]
    train(bags, optimizer, range(20))
    weights = torch.stack([row[0] for row in saved.values()])
    torch.testing.assert_close(bags.read("t", range(20)), weights, atol=2e-3, rtol=0)


def test_between_torchs_embeddings_and_tables(tmp_path):
    stock = nn.ModuleDict({"item": nn.Embedding(9, 4)})
    embank.save(tmp_path, stock)
    model = nn.ModuleDict({"item": embank.nn.Embedding(12, 4, ids=Dynamic())})
    assert embank.warm_start(tmp_path, model, only="item").loaded == ["item.weight"]
    assert_same_bits(model.eval()["item"](torch.arange(9)), stock["item"].weight)
    optimizer = optim.Adagrad(model, lr=0.1)
    model["item"](torch.arange(3)).sum().backward()
    model.train()["item"](torch.arange(3)).sum().backward()
    optimizer.step()
    embank.save(tmp_path, model, optimizer)
    other = nn.ModuleDict({"film": embank.nn.Embedding(9, 4)})
    its = optim.Adagrad(other, lr=0.1)
    assert not embank.warm_start(tmp_path, other, its, rename={"item": "film"}).without_state
    assert_same_bits(*(next(iter(one.state.values()))["sum"][:9] for one in (its, optimizer)))


def test_replicas_follow_and_a_store_keeps_it_from_the_next_commit(tmp_path):
    trained(tmp_path / "saved", Dynamic())
    bags, optimizer = build(30, Dynamic(), Disk(tmp_path / "store"))
    train(bags, optimizer, [40])
    before = everything(bags, optimizer)
    bags.close()
    for commit in False, True:
        bags, optimizer = build(30, Dynamic(), Disk(tmp_path / "store"))
        assert_same_bits(everything(bags, optimizer), before)
        with Publisher(bags, tmp_path / "log") as publisher, Replica(tmp_path / "log") as replica:
            embank.warm_start(tmp_path / "saved", bags, optimizer)
            publisher.flush()
            replica.poll()
            assert_same_bits(replica.read("t", range(50)), bags.read("t", range(50)))
        after = everything(bags, optimizer)
        bags.close(commit)
    assert_same_bits(everything(*build(30, Dynamic(), Disk(tmp_path / "store"))), after)
