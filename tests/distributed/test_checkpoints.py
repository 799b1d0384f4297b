"""A checkpoint of any number of ranks loads on any other number, and in one plain process."""

import copy
import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import embank
from embank import Batch, EmbeddingBags, QuantizedBags, Table, optim
from embank.checkpoint import describe, verify
from embank.distributed import ShardedBags
from embank.errors import CheckpointError, ConfigError, StoreError, UsageError
from embank.ids import Pruned
from embank.serving.quantizing import quantize_checkpoint
from embank.stores import Disk, Host, Redis
from tests.support.ranks import on_ranks, run
from tests.support.reference import assert_near, assert_same_bits, random_batch, train, weights_of
from tests.support.sharded_runs import built, declared, on, rows, steps
from tests.support.sharding import plans, tables


def first_half(group, path, storage):
    bags, optimizer = built(group, storage)
    steps(group, bags, optimizer, range(3))
    embank.save(path, bags, optimizer, extra={"rank": torch.tensor(group.rank() if group else 0)})
    saved = rows(bags)
    steps(group, bags, optimizer, range(3, 6))
    later = rows(bags)
    bags.close()
    return saved, later


def second_half(group, path, storage):
    bags, optimizer = built(group, storage, seed=5)
    extra, loaded = embank.load(path, bags, optimizer), rows(bags)
    steps(group, bags, optimizer, range(3, 6))
    later = rows(bags)
    bags.close()
    return loaded, later, int(extra["rank"])


@pytest.mark.parametrize(
    ("tiers", "before", "after"),
    [
        *((tiers, *sizes) for tiers in ("memory", "disk") for sizes in [(2, 2), (3, 2), (2, 0), (0, 2)]),
        ("disk to memory", 2, 3),
        ("disk to memory", 2, 1),
        ("memory to host", 1, 3),
        ("memory to host", 2, 2),
    ],
)
def test_training_goes_on_from_a_checkpoint_of_any_number_of_ranks(tmp_path, before, after, tiers):
    stores = {"memory": None, "disk": Disk(tmp_path / "rows"), "host": Host()}
    first, *_, second = [stores[tier] for tier in tiers.split(" to ")] * 2
    (saved, expected), *_ = on(before, first_half, path=tmp_path / "run", storage=first)
    results = on(after, second_half, path=tmp_path / "run", storage=second)
    for rank, (loaded, later, extra) in enumerate(results):
        assert_same_bits(loaded, saved)
        assert extra == (rank if before == after else 0)
        for name in expected:
            (assert_same_bits if before == after else assert_near)(later[name], expected[name])


def test_shards_in_redis_are_saved_and_dealt_out_again(tmp_path, redis_server):
    storage = Redis(redis_server.url, namespace="job")
    (saved, _), _ = run(2, first_half, path=tmp_path, storage=storage)
    for size in (3, 0, 2):
        assert_same_bits(on(size, second_half, path=tmp_path, storage=storage)[0][0], saved)


def vast(group, path, saves):
    bags = ShardedBags([Table("a", 10**13, 16, storage=Disk(path / "rows"))], group=group)
    optimizer, ids = optim.RowwiseAdagrad(bags, lr=0.1), torch.arange(10) * 10**12 + 7
    if saves:
        train(bags, optimizer, Batch.from_dict({"a": ids}))
        embank.save(path / "run", bags, optimizer)
    else:
        embank.load(path / "run", bags, optimizer)
        bags.write("a", [], torch.empty(0, 16))  # which makes the load last
    found = bags.read("a", torch.cat([ids, ids + 1]))
    bags.close()
    return found


def test_only_the_written_rows_of_a_vast_table_move(tmp_path):
    saved = run(2, vast, path=tmp_path, saves=True)[0]
    assert_same_bits(run(3, vast, path=tmp_path, saves=False)[0], saved)
    summary = describe(tmp_path / "run")
    assert (summary["ranks"], summary["tables"][0]["shards"], summary["tables"][0]["stored"]["rows"]) == (2, 2, 10)
    segments = [len(list(part.glob("*/*.rows"))) for part in (tmp_path / "rows").glob("embank-part-*")]
    assert sorted(map(bool, segments)) == [False] * 2 + [True] * 3  # the earlier parts were emptied
    bags = EmbeddingBags([Table("a", 10**13, 16, storage=Disk(tmp_path / "rows"))])
    embank.load(tmp_path / "run", bags)
    assert_same_bits(bags.read("a", torch.arange(10) * 10**12 + 7), saved[:10])
    embank.save(tmp_path / "run", bags)
    assert not list((tmp_path / "rows").glob("embank-part-*/*/*.rows"))


@pytest.mark.parametrize("stored", [False, True])
def test_a_sharded_checkpoint_is_quantized_without_a_model_and_has_no_pickle(tmp_path, stored):
    (saved, _), *_ = run(3, first_half, path=tmp_path / "run", storage=Disk(tmp_path / "rows") if stored else None)
    verify(tmp_path / "run")
    assert {path.suffix for path in (tmp_path / "run").iterdir()} <= {".json", ".safetensors", ".rows", ".lock"}
    quantize_checkpoint(tmp_path / "run", tmp_path / "served", "fp32", {}, None)
    assert_same_bits(rows(QuantizedBags.open(tmp_path / "served")), saved)


@on_ranks(2)
def test_a_failure_on_one_rank_is_raised_on_all_and_keeps_what_there_was(group, tmp_path):
    (bags, optimizer), rank = built(group), group.rank()
    embank.save(tmp_path / "run", bags, optimizer)
    files, saved = sorted((tmp_path / "run").iterdir()), rows(bags)
    steps(group, bags, optimizer, [0])
    trained = rows(bags)
    with pytest.raises(CheckpointError, match="its type is object"):
        embank.save(tmp_path / "run", bags, optimizer, extra=object() if rank else None)
    with pytest.raises(CheckpointError, match="on rank 1"):
        embank.save(tmp_path / ("missing" if rank else "run"), bags, optimizer)
    (tmp_path / "own").mkdir(exist_ok=True)
    with pytest.raises(CheckpointError, match="must share the folder"):
        embank.save(tmp_path / ("own" if rank else "run"), bags, optimizer)
    assert sorted((tmp_path / "run").iterdir()) == files

    damaged = tmp_path / "run" / json.loads((tmp_path / "run/embank.json").read_text())["files"]["model@1"]["name"]
    for refused in (True, False):
        if rank == 0:
            damaged.write_bytes((data := damaged.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
        torch.distributed.barrier(group)
        if refused:
            with pytest.raises(CheckpointError, match="checksum"):
                embank.load(tmp_path / "run", bags, optimizer)
        else:
            embank.load(tmp_path / "run", bags, optimizer)
        assert_same_bits(rows(bags), trained if refused else saved)
    for other in (replace(declared(None)[0], rows=59), replace(declared(None)[4], ids=Pruned(201))):
        changed = [other if table.name == other.name else table for table in declared(None)]
        with pytest.raises(CheckpointError, match=other.name):
            embank.load(tmp_path / "run", ShardedBags(changed, group=group, plan={other.name: 0}))


def reopened(group, path, plan, then=None):
    declared = tables(storage=Disk(path))
    bags = ShardedBags(declared, group=group, plan=plan, seed=0) if group else EmbeddingBags(declared, seed=0)
    try:
        if then == "reset":
            bags.reset_parameters()
        if then == "train":
            train(bags, optim.SGD(bags, lr=0.1), random_batch(bags))
        return weights_of(bags)
    except (UsageError, StoreError) as error:
        return str(error)
    finally:
        bags.close()


def test_stores_reopen_under_their_plan_and_never_give_fresh_rows_under_another(tmp_path):
    plan, fresh = {"a": 1, "b": (0, 1), "d": 0}, weights_of(EmbeddingBags(tables(), seed=0))
    trained = run(2, reopened, path=tmp_path, plan=plan, then="train")[0]
    for size, other in ((2, {**plan, "a": 0}), (3, {**plan, "b": (0, 1, 2)}), (0, None)):
        assert all("Use embank.load" in found for found in on(size, reopened, path=tmp_path, plan=other))
    assert_same_bits(run(3, reopened, path=tmp_path, plan=plan)[0], trained)
    for then in ("reset", None):
        assert_same_bits(run(2, reopened, path=tmp_path, plan={**plan, "a": 0}, then=then)[0], fresh)
    reopened(None, tmp_path / "plain", None, "train")
    assert "one process" in run(2, reopened, path=tmp_path / "plain", plan=plan)[0]


def test_a_note_cannot_name_a_part_outside_its_store(tmp_path):
    parts = {"name": "/../../other", "tables": {"a": [[0], 0]}}
    with closing(Disk(tmp_path).open()) as records:
        records.commit(json.dumps({"version": 1, "noise": 1, "tables": {}, "parts": parts}).encode())
    with pytest.raises(StoreError, match="an impossible part"):
        EmbeddingBags([Table("a", 9, 4, storage=Disk(tmp_path))])


def declaring(group, path, names, holder):
    tables = [Table(name, 9, 4, storage=Disk(path)) for name in names]
    try:
        ShardedBags(tables, group=group, plan=dict.fromkeys(names, holder)).close()
    except ConfigError as error:
        return str(error)


def test_a_table_in_the_parts_is_not_lost_for_being_undeclared(tmp_path):
    assert run(2, declaring, path=tmp_path / "rows", names="ab", holder=0)[0] is None
    for message in run(2, declaring, path=tmp_path / "rows", names="a", holder=1):
        assert "would lose table 'b'" in message
    embank.save(tmp_path / "run", EmbeddingBags([Table("a", 9, 4)]))
    with pytest.raises(CheckpointError, match="also holds table 'b'"):
        embank.load(tmp_path / "run", EmbeddingBags([Table("a", 9, 4, storage=Disk(tmp_path / "rows"))]))


def test_a_part_that_has_gone_is_not_taken_for_fresh_rows(tmp_path):
    options = dict(path=tmp_path, plan={"a": 1, "b": (0, 1), "d": 0})
    run(2, reopened, then="train", **options)
    shutil.rmtree(next(tmp_path.glob("embank-part-*1")))
    for _ in range(2):
        assert all("lost the part of rank 1" in found for found in run(2, reopened, **options))
    for then in ("reset", None):
        assert_same_bits(run(2, reopened, then=then, **options)[0], weights_of(EmbeddingBags(tables(), seed=0)))


@on_ranks(2)
def test_the_steps_that_one_ranks_store_has_counted_are_saved(group, tmp_path):
    for _ in range(2):
        bags = ShardedBags(tables(storage=Disk(tmp_path / "rows"))[:1], group=group, plan={"a": 1})
        train(bags, optimizer := optim.Adam(bags, lr=0.1), random_batch(bags))
        embank.save(tmp_path / "run", bags, optimizer)
        embank.load(tmp_path / "run", bags, optimizer)
        steps = int(optimizer.state_dict()["state"][0]["step"])
        bags.close()
    assert steps == 2


def through_dcp(group, path, saves):
    bags = ShardedBags(tables(), group=group, plan=plans(group)[2 if saves else 1], seed=saves)
    optimizer = optim.Adagrad(bags, lr=0.1)
    if saves:
        train(bags, optimizer, random_batch(bags))
        dcp.save({"bags": bags, "optimizer": optimizer}, checkpoint_id=path, process_group=group)
    else:
        dcp.load({"bags": bags, "optimizer": optimizer}, checkpoint_id=path, process_group=group)
    return weights_of(bags), optimizer.state_dict()["state"][1]["sum"].local


def test_the_state_dict_works_with_torchs_own_checkpoints(tmp_path):
    saved, loaded = run(2, through_dcp, path=tmp_path, saves=True), run(3, through_dcp, path=tmp_path, saves=False)
    assert_same_bits(loaded[0][0], saved[0][0])
    assert_same_bits(torch.cat([sums for _, sums in loaded]), torch.cat([sums for _, sums in saved]))


@on_ranks(2)
def test_a_state_dict_is_a_ranks_own_or_whole(group, tmp_path):
    (bags, optimizer), (other, other_optimizer) = built(group), built(group)
    steps(group, bags, optimizer, [0])
    assert list(bags.state_dict()) == list(built(None)[0].state_dict())
    other.load_state_dict({key: copy.copy(value) for key, value in bags.state_dict().items()})
    other_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for pair in ((bags, optimizer), (other, other_optimizer)):
        steps(group, *pair, [1])
    assert_same_bits(rows(other), rows(bags))
    with pytest.raises(UsageError, match="local"):
        bags.state_dict()["plain.weight"].sum()
    with pytest.raises(dcp.CheckpointException, match=r"embank\.save"):
        dcp.save(bags.state_dict(), checkpoint_id=tmp_path, process_group=group)
    with pytest.raises(RuntimeError, match="divided in another way"):
        bags.load_state_dict(built(None)[0].state_dict())

    single, sharded = EmbeddingBags(tables(), seed=3), ShardedBags(tables(), group=group, plan=plans(group)[2])
    sharded.load_state_dict(single.state_dict())
    assert_same_bits(weights_of(sharded), weights_of(single))
    with pytest.raises(RuntimeError, match="divided in another way"):
        ShardedBags(tables(), group=group, plan=plans(group)[1]).load_state_dict(sharded.state_dict())
    with pytest.raises(ConfigError, match="divided in another way"):
        another = optim.Adagrad(ShardedBags(tables(), group=group, plan=plans(group)[1]), lr=1)
        another.load_state_dict(optim.Adagrad(sharded, lr=1).state_dict())


@on_ranks(2)
def test_torch_save_has_all_of_a_tables_rows_or_refuses(group, tmp_path):
    path, rank = tmp_path / f"{group.rank()}.pt", group.rank()
    for shard_ranks in (0, 1), 0, 1:
        bags = ShardedBags([embank.Table("t", 10, 4)], group=group, plan={"t": shard_ranks})
        optimizer, expected = optim.Adagrad(bags, lr=0.1), bags.read("t", range(10))
        if rank == shard_ranks:
            torch.save(bags.state_dict(), path)
            assert_same_bits(torch.load(path)["t.weight"], expected)
            continue
        for state in bags.state_dict(), optimizer.state_dict():
            with pytest.raises(UsageError, match=r"would lose the others\. Call embank\.save"):
                torch.save(state, path)
