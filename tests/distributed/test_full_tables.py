"""Full `Dynamic` and `Pruned` tables keep every row when they are divided anew."""

import contextlib

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, QuantizedBags, Replica, Table, optim
from embank.distributed import ShardedBags
from embank.errors import CheckpointError
from embank.ids import Dynamic, Pruned
from embank.serving.quantizing import quantize_checkpoint
from embank.stores import Disk, Host
from tests.support.ranks import run
from tests.support.reference import assert_same_bits, train
from tests.support.sharded_runs import on

IDS = torch.arange(200)
HOT = torch.tensor([*range(60, 168, 6), 61, 65])  # most of them are in one shard of a pruned table
MAPS = {"pruned": Pruned(200, interval=1), "raw": Dynamic(evict="lfu")}


def built(group, storage=None):
    declared = [Table(name, len(HOT), 16, ids=ids, storage=storage) for name, ids in MAPS.items()]
    declared.append(Table("plain", 200, 16))
    options = {"seed": 0, "cache": storage and Cache(999)}
    if group:
        bags = ShardedBags(declared, group=group, plan=dict.fromkeys(MAPS, range(group.size())), **options)
    else:
        bags = EmbeddingBags(declared, **options)
    return bags, optim.Adagrad(bags, lr=0.1, initial_accumulator_value=0.5)


def step(bags, optimizer, ids=HOT):
    train(bags, optimizer, Batch.from_dict(dict.fromkeys(bags.features, ids)))


def rows(bags):
    return {name: bags.read(name, IDS) for name in bags.features}


def full(path, ids=HOT):
    """Saves the tables, and returns their rows then and after one more step."""
    bags, optimizer = built(None)
    for _ in range(2):
        step(bags, optimizer, ids)
    embank.save(path, bags, optimizer)
    saved = rows(bags)
    step(bags, optimizer, ids)
    return saved, rows(bags)


def passed_on(group, source, target, storage):
    bags, optimizer = built(group, storage)
    with contextlib.closing(bags):
        if not isinstance(storage, Disk):  # whose parts may be for other ranks
            step(bags, optimizer, IDS)
        embank.load(source, bags, optimizer)
        embank.save(target, bags, optimizer)
        loaded, owned = rows(bags), [bags.rows_of(name, HOT).sort().values.tolist() for name in MAPS]
        assert owned == [list(range(len(HOT)))] * 2
        step(bags, optimizer)
        return loaded, rows(bags)


def reopened(group, storage):
    with contextlib.closing(built(group, storage)[0]) as bags:
        return rows(bags)


@pytest.mark.parametrize("tier", ["memory", pytest.param("host", marks=pytest.mark.long), "disk"])
def test_no_row_is_lost_on_any_number_of_ranks(tmp_path, tier):
    storage = {"memory": None, "host": Host(), "disk": Disk(tmp_path / "rows")}[tier]
    saved, later = full(tmp_path / "0")
    for number, size in enumerate([2, 2, 3, 0]):
        paths = {"source": tmp_path / str(number), "target": tmp_path / str(number + 1)}
        loaded, trained = on(size, passed_on, storage=storage, **paths)[-1]
        assert_same_bits(loaded, saved)
        torch.testing.assert_close(trained, later)
        if tier == "disk" and size == 3:
            assert_same_bits(run(size, reopened, storage=storage)[0]["raw"], trained["raw"])
    quantize_checkpoint(tmp_path / "3", tmp_path / "served", "fp32", {}, None)
    assert_same_bits(rows(QuantizedBags.open(tmp_path / "served")), saved)


def published(group, path):
    bags, optimizer = built(group)
    with Publisher(bags, path / "log") as publisher:
        step(bags, optimizer, IDS)
        publisher.flush()
        embank.load(path / "run", bags, optimizer)
        for ids in HOT, HOT.repeat(9) + 1:
            step(bags, optimizer, ids)
    return rows(bags)


def test_a_replica_has_the_rows_of_resized_shards(tmp_path):
    full(tmp_path / "run")
    expected, _ = run(2, published, path=tmp_path)
    with Replica(tmp_path / "log") as replica:
        assert_same_bits(rows(replica), expected)


def refused(group, path):
    bags, optimizer = built(group)
    before = rows(bags)
    with pytest.raises(CheckpointError, match=r"'pruned'.*no row for one of 2 shards"):
        embank.load(path, bags, optimizer)
    assert_same_bits(rows(bags), before)


def test_a_load_that_would_leave_a_shard_without_rows_is_refused(tmp_path):
    full(tmp_path, torch.arange(60, 100, 2))
    run(2, refused, path=tmp_path)
