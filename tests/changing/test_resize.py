"""`resize`, against tables that had their size from the start, and against a dict of rows by id."""

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.errors import CheckpointError, ConfigError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host, Redis
from tests.support.changing import by_id, first_values, train
from tests.support.id_maps import everything
from tests.support.reference import assert_same_bits
from tests.support.stores import Watched

MAPS = {"plain": None, "lru": Dynamic(), "lfu": Dynamic(admit_after=2, evict="lfu"), "pruned": Pruned(60)}


@pytest.fixture(params=[None, "host", "disk", "redis"])
def storage(request, tmp_path):
    if request.param == "redis":
        return Redis(request.getfixturevalue("redis_server").url, namespace="rows")
    return {None: None, "host": Host(), "disk": Disk(tmp_path / "store")}[request.param]


def build(rows, ids, storage=None, device="cpu", seed=0):
    tables = [Table(name, size, 4, ids=ids, init=Normal(), storage=storage) for name, size in [("t", rows), ("u", 50)]]
    bags = EmbeddingBags(tables, device=device, cache=Cache(600) if storage else None, seed=seed)
    return bags, optim.Adagrad(bags, lr=0.1, initial_accumulator_value=0.5)


def check_growth(ids, storage, device="cpu"):
    grown, large = build(12, ids, storage, device), build(40, ids, None, device)
    for one in () if isinstance(ids, Pruned) else (grown, large):  # that one lacks rows from its first step
        train(*one, range(2, 12), range(5, 10), range(9))
    assert grown[0].resize("t", 40) == 0 and grown[0].tables[0].rows == 40
    for one in grown, large:
        train(*one, range(10, 40), range(0, 40, 3), range(30))
    assert_same_bits(everything(*grown), everything(*large))
    grown[0].close()


def test_a_grown_table_trains_as_one_that_was_large_from_the_start(storage):
    for name, ids in MAPS.items():
        check_growth(ids, storage and (storage if isinstance(storage, Host) else storage.part(name)))


@pytest.mark.long_in_interpreter
def test_on_each_back_end(device):
    check_growth(None, None, device)
    check_growth(Dynamic(), Host(), device)
    check_shrinking(Pruned(60, interval=1), None, device)


def check_shrinking(ids, storage, device="cpu"):
    bags, optimizer = build(20, ids, storage, device)
    train(bags, optimizer, range(20), range(20), *[[1, 3, 12, 17, 19]] * 2)
    before = by_id(bags, optimizer, "t")
    assert bags.resize("t", 5) == 15
    assert_same_bits(by_id(bags, optimizer, "t"), {key: before[key] for key in [1, 3, 12, 17, 19]})
    assert bags.rows_of("t", [1, 3]).tolist() == [1, 3] and not bags.read("t", [0, 18]).any()
    assert (bags.id_stats()["t"].rows, bags.id_stats()["t"].moved) == (5, 15)
    train(bags, optimizer, [12, 19])
    bags.close()


def test_shrinking_keeps_the_strongest_ids(storage):
    for name in "lru", "lfu", "pruned":
        check_shrinking(MAPS[name], storage and (storage if isinstance(storage, Host) else storage.part(name)))


def test_a_pruned_table_gives_its_new_rows_to_the_most_used_ids(storage):
    bags, optimizer = build(3, Pruned(60), storage)
    train(bags, optimizer, [0, 1, 2] * 4 + [50, 50, 50, 40, 40, 30])
    before = by_id(bags, optimizer, "t")
    bags.resize("t", 5)
    fresh = {key: [first_values(bags.tables[0], [key])[0], torch.full((4,), 0.5)] for key in (40, 50)}
    assert_same_bits(by_id(bags, optimizer, "t"), before | fresh)
    bags.resize("t", 70)
    assert sorted(bags.ids_of("t").tolist()) == list(range(60))


def test_replicas_follow(tmp_path):
    bags, optimizer = build(12, Dynamic(), Disk(tmp_path / "store"))
    with Publisher(bags, tmp_path / "log") as publisher, Replica(tmp_path / "log") as replica:
        for rows in 30, 4, 9:
            train(bags, optimizer, range(10))
            bags.prefetch(Batch.from_dict({"t": [1], "u": [2]}))
            bags.resize("t", rows)
            train(bags, optimizer, range(rows, 2 * rows))
            publisher.flush()
            replica.poll()
            assert replica.tables[0].rows == rows
            assert_same_bits(*([one.read(name, range(60)) for name in "tu"] for one in (replica, bags)))


def test_a_state_dict_of_the_other_tables_stays_live(tmp_path):
    bags, _ = build(12, None)
    other = bags.state_dict()["u.weight"]
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path) as replica:
        bags.resize("t", 20)
        publisher.flush()
        other.fill_(3)
        publisher.flush()
        replica.poll()
        assert replica.read("u", [7]).tolist() == [[3] * 4]


def test_refusals_change_nothing():
    bags, optimizer = build(12, None)
    before, batch = everything(bags, optimizer), Batch.from_dict({"t": [1], "u": [2]})
    for name, rows, problem in [("t", 11, "warm_start"), ("t", 0, "integer"), ("t", 2**33, "memory"), ("x", 9, "no t")]:
        with pytest.raises(ConfigError, match=problem):
            bags.resize(name, rows)
    with pytest.raises(ConfigError, match="Hashed"):
        build(12, Hashed())[0].resize("t", 13)
    with pytest.raises(UsageError, match="meta"):
        build(12, None, device="meta")[0].resize("t", 13)
    bags(batch).sum().backward()
    with pytest.raises(UsageError, match="zero_grad"):
        bags.resize("t", 13)
    optimizer.zero_grad()
    assert_same_bits(everything(bags, optimizer), before)
    output = bags(batch)
    bags.resize("t", 13)
    with pytest.raises(UsageError, match="resized between"):
        output.sum().backward()


def test_a_store_that_fails_midway_commits_nothing(tmp_path):
    bags, optimizer = build(20, Dynamic(), store := Watched())
    train(bags, optimizer, range(20), range(15, 20))
    embank.save(tmp_path, bags, optimizer)
    before, note = by_id(bags, optimizer, "t"), store.note()
    store.failing.add("write")
    with pytest.raises(OSError, match="full"):
        bags.resize("t", 5)
    store.failing.clear()
    with pytest.raises(CheckpointError, match="partly resized"):
        embank.save(tmp_path, bags, optimizer)
    assert store.note() == note
    embank.load(tmp_path, bags, optimizer)
    assert_same_bits(by_id(bags, optimizer, "t"), before)
