"""`resize`, against tables that had their size from the start, and against a dict of rows by id."""

import gc
import mmap
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table
from embank.errors import CheckpointError, ConfigError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Constant, FromFile
from embank.stores import Disk, Host
from embank.stream.source import Source
from tests.support.changing import MAPS, build, by_id, train
from tests.support.id_maps import everything, first_values
from tests.support.reference import assert_same_bits
from tests.support.stores import Watched

needs_huge_pages = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="it needs Linux's huge pages"
)


def check_growth(ids, storage, device="cpu"):
    grown, large = build(12, ids, storage, device), build(40, ids, None, device)
    for one in () if isinstance(ids, Pruned) else (grown, large):  # that one lacks rows from its first step
        train(*one, range(2, 12), range(5, 10), range(9))
    assert grown[0].resize("t", 40) == 0 and grown[0].tables[0].rows == 40
    for one in grown, large:
        train(*one, range(10, 40), range(0, 40, 3), range(30))
    assert_same_bits(everything(*grown), everything(*large))
    grown[0].close()


def test_a_grown_table_trains_as_one_that_was_large_from_the_start(new_storage):
    for name, ids in MAPS.items():
        check_growth(ids, new_storage(name))


@pytest.mark.long_in_interpreter
def test_each_back_end_fills_the_new_rows_and_finds_the_moved_ones(tmp_path, device):
    bags, large = (build(rows, None, None, device)[0] for rows in (5, 9))
    bags.resize("t", 9)
    assert_same_bits(bags.read("t", range(9)), large.read("t", range(9)))
    embank.save(tmp_path, bags)
    embank.warm_start(tmp_path, mapped := build(9, Dynamic(), Host(), device)[0], only="t")
    mapped.delete("t", range(5))
    assert mapped.resize("t", 4) == 0
    assert_same_bits(mapped.read("t", range(5, 9)), large.read("t", range(5, 9)))


@pytest.mark.native
def test_training_goes_on_on_each_back_end(device):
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


def test_shrinking_keeps_the_strongest_ids(new_storage):
    for name in "lru", "lfu", "pruned":
        check_shrinking(MAPS[name], new_storage(name))


def test_a_pruned_table_gives_its_new_rows_to_the_most_used_ids(new_storage):
    bags, optimizer = build(3, Pruned(60), new_storage("t"))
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


def test_a_checkpoint_loads_into_a_larger_table(tmp_path, new_storage):
    for name, ids in MAPS.items():
        small = build(12, ids, new_storage(name))
        train(*small, range(2, 12), range(5, 10), [*range(9), *([] if ids is None else [50])])
        embank.save(tmp_path / "saved", *small)
        small[0].resize("t", 40)
        train(*small, range(10, 40), range(30))
        for storage in None, new_storage(f"{name}-large"):
            large = build(40, ids, storage, seed=1)
            embank.load(tmp_path / "saved", *large)
            train(*large, range(10, 40), range(30))
            assert_same_bits(everything(*large), everything(*small))
            large[0].close()
        small[0].close()


def test_load_refuses_a_smaller_table_or_a_hashed_one_and_names_warm_start(tmp_path):
    for ids, rows in (None, 11), (Dynamic(), 11), (Hashed(), 13):
        embank.save(tmp_path, build(12, ids)[0])
        with pytest.raises(CheckpointError, match=r"has shape \(12, 4\).*embank.warm_start"):
            embank.load(tmp_path, build(rows, ids)[0])


@pytest.mark.parametrize("name", MAPS)
def test_a_store_keeps_its_size_from_the_next_commit_and_grows_as_it_is_opened(tmp_path, name):
    (twin, twins), stored = build(12, MAPS[name]), build(12, MAPS[name], Disk(tmp_path))
    for one in (twin, twins), stored:
        train(*one, range(12), range(12), range(4))
    stored[0].close()
    for commit in False, True:
        stored = build(12, MAPS[name], Disk(tmp_path))
        assert_same_bits(everything(*stored), everything(twin, twins))
        stored[0].resize("t", 20)
        stored[0].close(commit)
    with pytest.raises(ConfigError, match="20"):
        build(12, MAPS[name], Disk(tmp_path))
    twin.resize("t", 20), twin.resize("t", 30)
    stored = build(30, MAPS[name], Disk(tmp_path))
    for one in (twin, twins), stored:
        train(*one, range(30), range(30))
    assert_same_bits(everything(*stored), everything(twin, twins))


def test_a_pretrained_table_grows_into_its_file(tmp_path, new_storage):
    np.save(tmp_path / "rows.npy", vectors := np.random.default_rng(0).random((30, 4), np.float32))

    def new(rows, name):
        table = Table("t", rows, 4, init=FromFile(tmp_path / "rows.npy"), storage=new_storage(name))
        return EmbeddingBags([table], cache=table.storage and Cache(600))

    (bags := new(30, "old")).write("t", [3], torch.ones(1, 4))
    vectors[3] = 1
    embank.save(tmp_path / "saved", bags)
    bags.resize("t", 40)
    embank.load(tmp_path / "saved", loaded := new(40, "loaded"))
    embank.warm_start(tmp_path / "saved", started := new(40, "started"))
    for one in bags, loaded, started:
        assert_same_bits(one.read("t", range(30)), torch.from_numpy(vectors))
        assert 0 < one.read("t", range(30, 40)).abs().max() <= 0.01
        one.close()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_old_rows_give_their_memory_back_once_no_view_has_them():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    bags = EmbeddingBags([Table(name, 1 << 20, 16, init=Constant()) for name in "tu"])  # in one block
    view, other = (weights.fill_(1) for weights in bags.state_dict().values())
    bags.resize("t", (1 << 20) + 1)
    gc.collect()
    assert view.min() == 1
    before = resident()
    del view
    assert resident() < before - (48 << 20) and other.min() == 1


def extra_memory(call):
    """The most bytes that the process holds during `call`, beyond those that it holds afterwards."""
    Path("/proc/self/clear_refs").write_text("5")
    call()
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return (int(fields["VmHWM"].split()[0]) - int(fields["VmRSS"].split()[0])) << 10


@needs_huge_pages
def test_growing_holds_no_second_copy_unless_a_view_needs_it():
    rows = (1 << 20) + 3  # 64 MiB
    bags, module = EmbeddingBags([Table("weight", rows, 16, init=Constant())]), embank.nn.Embedding(1, 16)
    module.resize("weight", rows)
    numbers = torch.arange(1.0, rows + 1)[:, None]
    for one in bags, module:
        view = one.state_dict()["weight.weight"] if one is bags else one.weight[1:]
        next(iter(one.state_dict().values())).copy_(numbers)
        one.resize("weight", rows + 1)
        assert view[:, 0].equal(numbers[-len(view) :, 0])
        del view
        assert extra_memory(lambda one=one: one.resize("weight", rows + 2)) < 32 << 20
        assert (next(iter(one.state_dict().values()))[:rows] == numbers).all()


@needs_huge_pages
def test_a_snapshot_under_way_keeps_the_old_rows(tmp_path, monkeypatch):
    def held_up(*args):
        started.set(), resized.wait()
        encode(*args)

    bags = EmbeddingBags([Table("t", 1 << 17, 16, init=Constant())])
    started, resized, freed, encode = threading.Event(), threading.Event(), [], Source._encode
    monkeypatch.setattr("embank.tables.resizing.give_back", freed.append)
    with Publisher(bags, tmp_path) as publisher:
        monkeypatch.setattr(Source, "_encode", held_up)
        publisher.publish(whole=True)
        try:
            assert started.wait(30)
            bags.resize("t", (1 << 17) + 1)
        finally:
            resized.set()
    assert not freed
    bags.resize("t", (1 << 17) + 2)
    assert freed


def test_counts_of_sightings_survive_growth_or_it_is_refused(tmp_path):
    default, remedy = Dynamic(admit_after=2), Dynamic(admit_after=2, sightings=65536)
    small = build(12, default, Disk(tmp_path / "store"))
    train(*small, range(10))
    before, refusal = everything(*small), r"Dynamic\(sightings=65536"
    with pytest.raises(ConfigError, match=refusal):
        small[0].resize("t", 40_000)
    assert_same_bits(everything(*small), before)
    embank.save(tmp_path / "saved", *small)
    small[0].close()
    with pytest.raises(ConfigError, match=refusal):
        build(40_000, default, Disk(tmp_path / "store"))
    with pytest.raises(CheckpointError, match=refusal):
        embank.load(tmp_path / "saved", *build(40_000, default))

    large, loaded, grown = build(40_000, remedy), build(40_000, remedy), build(12, remedy)
    train(*large, range(10)), train(*grown, range(10)), embank.load(tmp_path / "saved", *loaded)
    grown[0].resize("t", 40_000)
    opened = build(40_000, remedy, Disk(tmp_path / "store"))
    for one in large, loaded, grown, opened:
        train(*one, range(5, 30))
        assert one[0].ids_of("t").tolist() == [5, 6, 7, 8, 9]
        assert_same_bits(by_id(*one, "t"), by_id(*large, "t"))
    opened[0].close()
