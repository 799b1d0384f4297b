"""Sharded tables that are resized, loaded into larger ones, or warm-started."""

import pytest
import torch
import torch.distributed as dist

import embank
from embank import Publisher, Replica
from embank.distributed import ShardedBags
from embank.errors import ConfigError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk
from tests.support.changing import MAPS, build, train
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits

HOT = [1, 3, 12, 17, 19, 8]


def sharded(group, rows, ids, storage=None, ranks=None, seed=0):
    everyone = range(group.size())
    return build(rows, ids, storage, seed=seed, kind=ShardedBags, group=group, plan={"t": ranks or everyone, "u": 0})


def rows_in(bags, count=60):
    return bags.read("t", range(min(count, bags.tables[0].id_limit or count)))


@pytest.mark.long
@on_ranks(3)
def test_a_grown_table_trains_as_one_that_was_large_from_the_start(group, tmp_path):
    cases = [("plain", None, False), ("plain", None, True), ("plain", [0, 2], False), ("lfu", None, True)]
    for number, (name, ranks, is_stored) in enumerate(cases):
        storage = Disk(tmp_path / str(number)) if is_stored else None
        first = 13 if name == "plain" else 30
        grown, large = (
            sharded(group, first, MAPS[name], storage, ranks),
            sharded(group, 100, MAPS[name], None, ranks),
        )
        for one in grown, large:
            train(*one, range(2, 12), [12, 5, 6], range(4))
        embank.save(tmp_path / "saved", *grown)
        loaded = sharded(group, 100, MAPS[name], storage and Disk(tmp_path / f"{number}-loaded"), seed=1)
        embank.load(tmp_path / "saved", *loaded)
        assert grown[0].resize("t", 100) == 0
        for one in grown, large, loaded:
            train(*one, range(40))
        assert_same_bits(rows_in(grown[0]), rows_in(large[0]))
        assert_same_bits(rows_in(loaded[0]), rows_in(large[0]))
        grown[0].close(), loaded[0].close()
        if storage:
            reopened = sharded(group, 100, MAPS[name], storage, ranks)
            train(*reopened, range(50)), train(*large, range(50))
            assert_same_bits(rows_in(reopened[0]), rows_in(large[0]))
            reopened[0].close()


@on_ranks(2)
def test_shrinking_drops_ids_only_if_the_whole_table_lacks_rows(group, tmp_path):
    for name, ids in ("dynamic", Dynamic()), ("pruned", Pruned(60)):
        bags, optimizer = sharded(group, 60, ids, Disk(tmp_path / name))
        train(bags, optimizer, range(20), HOT, HOT)
        before, log = rows_in(bags), tmp_path / f"{name}-log"
        with Publisher(bags, log) as publisher, Replica(log) as replica:
            assert bags.resize("t", 20) == (0 if name == "dynamic" else 40)
            assert_same_bits(rows_in(bags, 20), before[:20])
            assert bags.resize("t", 12) == 8
            publisher.flush()
            replica.poll()
            assert_same_bits(rows_in(replica), after := rows_in(bags))
            dist.barrier(group)
        assert_same_bits(after[HOT], before[HOT])
        assert after.any(1).sum() == 12
        bags.close()
        for rows in 12, 31:
            bags, optimizer = sharded(group, rows, ids, Disk(tmp_path / name))
            assert_same_bits(rows_in(bags)[after.any(1)], after[after.any(1)])
            embank.save(tmp_path / "saved", bags, optimizer)
            bags.close()
        embank.load(tmp_path / "saved", *(single := build(31, ids)))
        assert_same_bits(rows_in(single[0])[HOT], before[HOT])


@on_ranks(2)
def test_a_resize_that_is_not_committed_leaves_the_parts_as_they_were(group, tmp_path):
    bags, optimizer = sharded(group, 13, None, store := Disk(tmp_path / "store"))
    train(bags, optimizer, range(13))
    embank.save(tmp_path / "saved", bags, optimizer)
    before = rows_in(bags)
    bags.resize("t", 40)
    bags.close(commit=False)
    bags, _ = sharded(group, 40, None, store)
    with pytest.raises(UsageError, match="with 13 rows"):
        rows_in(bags)
    bags.close()
    bags, _ = sharded(group, 13, None, store)
    assert_same_bits(rows_in(bags), before)
    bags.close()
    embank.load(tmp_path / "saved", *(large := sharded(group, 40, None, store)))
    assert_same_bits(rows_in(large[0], 13), before)
    large[0].close()


@on_ranks(2)
def test_all_ranks_refuse_together(group):
    with pytest.raises(ConfigError, match="Hashed"):
        sharded(group, 13, Hashed())[0].resize("t", 20)
    bags, _ = sharded(group, 13, Dynamic())
    with pytest.raises(UsageError, match="same size"):
        bags.resize("t", 20 + group.rank())
    with pytest.raises(ConfigError, match="2 shards"):
        bags.resize("t", 1)


@pytest.mark.long
@on_ranks(3)
def test_a_warm_start_finds_each_id_in_any_shard(group, tmp_path):
    for number, (source, ranks) in enumerate([("plain", None), ("lfu", [0, 1]), ("pruned", None)]):
        old = sharded(group, 20 if source != "lfu" else 40, MAPS[source], Disk(tmp_path / source), ranks, seed=5)
        train(*old, range(20), range(20), HOT, HOT)
        embank.save(tmp_path / "saved", *old)
        before = rows_in(old[0], 20)
        train(*old, range(20))
        for rows, target in [(20, "lfu"), (33, "pruned"), (20, "plain")][number], (15, source):
            storage = Disk(tmp_path / f"{source}-{rows}-{target}") if (number + rows) % 2 else None
            bags, optimizer = sharded(group, rows, MAPS[target], storage)
            report = embank.warm_start(tmp_path / "saved", bags, optimizer, only="t")
            assert report.dropped == ({"t": 5} if rows == 15 else {})
            kept = range(20) if rows > 15 else range(15) if target == "plain" else HOT
            assert_same_bits(bags.read("t", kept), before[torch.tensor(kept)])
            train(bags, optimizer, kept)
            assert_same_bits(bags.read("t", kept), old[0].read("t", kept))
            bags.close()
        old[0].close()
    embank.save(tmp_path / "saved", *sharded(group, 20, None))
    replicated, _ = sharded(group, 15, None, ranks="replicated")
    assert embank.warm_start(tmp_path / "saved", replicated).dropped == {"t": 5}
