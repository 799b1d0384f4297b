"""`delete` forgets ids, and after `purge` and a save no file or server has a byte of them."""

import itertools
import os
import shutil
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.errors import ConfigError, IdError, StoreError, UsageError
from embank.ids import Dynamic, Pruned
from embank.init import FromFile, Normal
from embank.stores import Disk, Host, Redis
from embank.stores.redis import namespace
from embank.stores.redis.connection import RedisConnection
from tests.support.erasing import GONE, ID_SPACE, KEPT, among, declared, delete, in_files, in_redis, rows, traces, train
from tests.support.forks import child, watch_file_calls
from tests.support.id_maps import everything, first_values, step
from tests.support.reference import assert_same_bits
from tests.support.stores import DictStore

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def built(tables, device="cpu", cache=None):
    bags = EmbeddingBags(tables, device=device, cache=cache, seed=0)
    return bags, optim.Adagrad(bags, lr=0.1, initial_accumulator_value=0.5)


def forgotten():
    """What the ids `GONE` read in a new module."""
    return rows(built(declared())[0], GONE)


def one(*ids):
    return Batch.from_dict({"t": list(ids)})


@pytest.mark.native
@pytest.mark.parametrize("place", ["memory", "host", "disk"])
def test_a_deleted_id_starts_afresh_and_the_others_go_on(device, tmp_path, place):
    storage = {"memory": None, "host": Host(), "disk": Disk(tmp_path)}[place]
    bags, optimizer = built(declared(storage), device, storage and Cache(4096))
    twin, twin_optimizer = built(declared(), device)
    for _ in range(2):
        train(bags, optimizer, GONE, KEPT)
        train(twin, twin_optimizer, KEPT, KEPT)  # sums over as many samples
    before = rows(bags, KEPT)
    delete(bags, {name: ids * 2 + [17] for name, ids in GONE.items()})
    assert_same_bits(rows(bags, GONE), rows(twin, GONE))
    assert_same_bits(rows(bags, KEPT), before)
    assert set(bags.ids_of("dynamic").tolist()) == set(KEPT["dynamic"])
    assert not set(bags.ids_of("pruned").tolist()) & set(GONE["pruned"])
    assert [stats.used for stats in bags.id_stats().values()] == [10, 2]
    for _ in range(2):  # which shows the optimizer's state
        train(bags, optimizer, GONE)
        train(twin, twin_optimizer, GONE)
    assert_same_bits(rows(bags, GONE), rows(twin, GONE))
    assert all(own.all() for own in rows(bags, GONE).values())


def test_bad_input_and_absent_ids_change_nothing():
    bags, optimizer = built(declared())
    train(bags, optimizer, GONE)
    before = everything(bags, optimizer)
    for name, bad in ("plain", 8000), ("pruned", -1):
        with pytest.raises(IdError, match=name):
            bags.delete(name, [*GONE[name], bad])
    with pytest.raises(ConfigError, match="no table"):
        bags.delete("other", [1])
    delete(bags, dict.fromkeys(GONE, ()))
    delete(bags, KEPT)
    assert_same_bits(everything(bags, optimizer), before)
    bags.close()
    for call in bags.purge, lambda: delete(bags):
        with pytest.raises(UsageError, match="meta device"):
            call()


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_gradient_that_awaits_its_step_is_deleted_too(tmp_path, place):
    bags, optimizer = built(declared(Disk(tmp_path) if place == "disk" else None))
    twin, twin_optimizer = built(declared())
    for pair in (bags, optimizer), (twin, twin_optimizer):
        train(*pair, GONE, KEPT)
        pair[0](Batch.from_dict({name: GONE[name] + KEPT[name] for name in GONE})).sum().backward()
    delete(bags)
    optimizer.step(), twin_optimizer.step()
    assert_same_bits(rows(bags, GONE), forgotten())
    assert_same_bits(rows(bags, KEPT), rows(twin, KEPT))


def test_the_next_id_in_a_row_gets_nothing_of_a_lookup_before_the_delete():
    bags, optimizer = built([table := Table("t", 1, 4, init=Normal(), ids=Dynamic())])
    earlier = bags(one(5))
    bags.delete("t", [5])
    (earlier.sum() + 0 * bags(one(6)).sum()).backward()
    optimizer.step()
    assert_same_bits(bags.read("t", [6]), first_values(table, [6]))


@pytest.mark.long_in_interpreter
def test_a_deleted_id_must_be_seen_as_often_as_a_new_one(device):
    table = Table("t", 4, 4, init=Normal(), ids=Dynamic(admit_after=3, sightings=64), storage=Host())
    bags, optimizer = built([table], device, Cache(4096))
    step(bags, optimizer, one(5, 5, 5, 6, 6, 7, 7))
    bags.delete("t", [5, 6])
    state = everything(bags, optimizer)
    assert_same_bits([state["t.weight"], state["0.sum"]], [first_values(table, range(4)), torch.full((4, 4), 0.5)])
    step(bags, optimizer, one(5, 5, 6, 6, 7))
    assert bags.ids_of("t").tolist() == [7]


@pytest.mark.parametrize(
    "ids", [Pruned(6, interval=1), Pruned(50, interval=1), Dynamic()], ids=["all fit", "pruned", "dynamic"]
)
def test_freed_rows_are_used_again_alike_with_and_without_a_load(tmp_path, ids):
    (bags, optimizer), loaded = (built([Table("t", 6, 4, ids=ids)]) for _ in "12")
    step(bags, optimizer, one(0, 1, 2, 3, 4))
    for gone in [3], [0, 4], [1]:
        bags.delete("t", gone)
        embank.save(tmp_path, bags, optimizer)
        embank.load(tmp_path, *loaded)
        assert not embank.quantize(bags, "fp32").read("t", gone).any()
    for pair in (bags, optimizer), loaded:
        step(*pair, one(4, 2, 0))
    assert {0, 2, 4} <= set(bags.ids_of("t").tolist()) <= {0, 2, 4, 5}
    assert_same_bits(everything(*loaded), everything(bags, optimizer))


@pytest.mark.parametrize(
    "place",
    [
        "memory",
        "disk",
        "redis",
        *(pytest.param(one, marks=pytest.mark.long) for one in ("host", "private redis", "own store")),
    ],
)
def test_no_byte_is_left(tmp_path, request, place):
    server, own = request.getfixturevalue("redis_server") if "redis" in place else None, DictStore()
    storage = {"memory": None, "host": Host(), "disk": Disk(tmp_path / "store"), "own store": own}.get(place)
    storage = Redis(server.url, namespace="rows" if place == "redis" else None) if server else storage
    log = server.url if server else tmp_path / "log"

    def contents():
        records = [key.to_bytes(8, "little") + bytes(record) for key, record in own.rows.items()]
        return in_files(tmp_path) + records + (in_redis(server) if server else [])

    (bags, optimizer), gone = built(declared(storage), cache=storage and Cache(300)), set()
    with Publisher(bags, log) as publisher, Replica(log) as replica:
        for _ in range(3):
            train(bags, optimizer, GONE, KEPT)
            embank.save(tmp_path / "saved", bags, optimizer)
            publisher.flush()
            now = traces(bags, GONE, optimizer)
            assert among(now, contents()) == now
            gone |= now
        kept = rows(bags, KEPT)
        delete(bags)
        publisher.flush()
        replica.poll()
        assert_same_bits(rows(replica, GONE), forgotten())
        bags.purge()
        embank.save(tmp_path / "saved", bags, optimizer)
        assert not among(gone, contents())
        assert GONE["pruned"][0].to_bytes(4, "little") not in b"".join(contents())
        assert KEPT["pruned"][0].to_bytes(4, "little") in b"".join(contents())
        replica.poll()
        loaded = built(declared())[0]
        embank.load(tmp_path / "saved", loaded)
        for reader in bags, replica, loaded:
            assert_same_bits([rows(reader, GONE), rows(reader, KEPT)], [forgotten(), kept])
        train(bags, optimizer, KEPT)
        publisher.flush()
        replica.poll()
        assert_same_bits(rows(replica, KEPT), rows(bags, KEPT))
    delete(bags)  # which must not bring the ids back into the store
    bags.close()
    assert not among(gone, contents())


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_purge_removes_what_an_evicted_id_has_left_in_its_row(tmp_path, place):
    storage = Disk(tmp_path / "store") if place == "disk" else None
    bags, optimizer = built([Table("t", 8, 4, ids=Dynamic(max_age=1, interval=1), storage=storage)])
    step(bags, optimizer, one(5, 6))
    row = {bags.read("t", [5]).numpy().tobytes()}
    step(bags, optimizer, one(6))
    bags.delete("t", [5])
    embank.save(tmp_path / "saved", bags, optimizer)
    assert bags.ids_of("t").tolist() == [6] and among(row, in_files(tmp_path))
    bags.purge()
    embank.save(tmp_path / "saved", bags, optimizer)
    assert not among(row, in_files(tmp_path))


@pytest.mark.parametrize("ids", [Dynamic(), Pruned(ID_SPACE, interval=1)], ids=["dynamic", "pruned"])
@pytest.mark.parametrize("rows_after", [4, 500])
def test_a_purge_after_a_resize(tmp_path, ids, rows_after):
    bags, optimizer = built([Table("t", 300, 4, ids=ids, storage=Disk(tmp_path))])
    every = list(range(0x13500, 0x13500 + 300))
    for _ in range(2):
        step(bags, optimizer, one(*every))
    bags.purge()
    kept, gone = {key: bags.read("t", [key]) for key in every[149::150]}, [*every[:149], *every[150:-1]]
    wanted = {row.numpy().tobytes() for row in bags.read("t", gone)}

    def ids_in_files():
        words = [np.fromfile(path, "<i4") for path in tmp_path.rglob("*.rows")]
        return np.intersect1d(np.concatenate(words), gone).tolist()

    assert among(wanted, in_files(tmp_path)) == wanted and ids_in_files() == gone
    bags.delete("t", gone)
    assert bags.resize("t", rows_after) == 0
    bags.purge()
    assert not among(wanted, in_files(tmp_path)) and not ids_in_files()
    assert_same_bits({key: bags.read("t", [key]) for key in kept}, kept)
    bags.close()
    assert_same_bits(built(bags.tables)[0].read("t", list(kept)), torch.cat([*kept.values()]))


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_pretrained_row_goes_back_to_that_of_its_file(tmp_path, place):
    np.save(path := tmp_path / "rows.npy", values := np.random.default_rng(0).random((9, 4), np.float32))
    storage = Disk(tmp_path / "store") if place == "disk" else None
    bags, optimizer = built([Table("t", 9, 4, init=FromFile(path), storage=storage)])
    step(bags, optimizer, one(3, 4))
    row = {bags.read("t", [3]).numpy().tobytes()}
    bags.delete("t", [3])
    bags.purge()
    assert (bags.read("t", range(9)).numpy() != values).any(1).nonzero()[0].tolist() == [4]
    assert not among(row | {values[3].tobytes()}, in_files(tmp_path / "store"))


def test_the_padding_of_an_embedding_stays_zero(tmp_path):
    embedding = embank.nn.Embedding(9, 4, padding_idx=0, storage=Disk(tmp_path))
    first = embedding.read("weight", [0, 1])
    embedding.write("weight", [1], torch.ones(1, 4))
    embedding.delete("weight", [0, 1])
    assert_same_bits(embedding.read("weight", [0, 1]), first)


def test_a_later_job_can_purge_and_then_keeps_the_files_that_have_nothing_to_remove(tmp_path):
    bags, optimizer = built(declared(Disk(tmp_path)))
    train(bags, optimizer, GONE, KEPT)
    gone = traces(bags, GONE, optimizer)
    delete(bags)
    bags.close()
    assert among(gone, in_files(tmp_path))
    (bags := EmbeddingBags(declared(Disk(tmp_path)))).purge()
    assert not among(gone, in_files(tmp_path))
    files = set(tmp_path.rglob("*.rows"))
    bags.purge()
    assert files and set(tmp_path.rglob("*.rows")) == files


def test_a_store_that_cannot_purge_is_refused_before_any_commit(monkeypatch):
    monkeypatch.delattr(DictStore, "purge")
    bags, optimizer = built(declared(store := DictStore()))
    train(bags, optimizer, GONE)
    with pytest.raises(ConfigError, match=r"DictStore cannot be purged.*purge\(keys\)"):
        bags.purge()
    assert store.last_note is None


def test_a_purge_does_not_replace_a_served_model_by_first_values(tmp_path):
    bags, optimizer = built(declared())
    with Publisher(bags, tmp_path):
        train(bags, optimizer, GONE, KEPT)
    restarted = built(declared())[0]
    with pytest.raises(UsageError, match="Load the model first"), Publisher(restarted, tmp_path):
        delete(restarted)
        restarted.purge()
    assert_same_bits(rows(Replica(tmp_path), KEPT), rows(bags, KEPT))


def test_a_purge_that_cannot_remove_a_file_says_so_and_can_be_repeated(tmp_path, monkeypatch):
    def refuse(path, **_):
        raise PermissionError(13, "Permission denied", str(path))

    bags, optimizer = built(declared(Disk(tmp_path)))
    train(bags, optimizer, GONE, KEPT)
    bags.purge()
    gone, kept = traces(bags, GONE, optimizer), rows(bags, KEPT)
    delete(bags)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cannot purge"):
        patch.setattr(os, "unlink", refuse)
        bags.purge()
    bags.purge()
    assert not among(gone, in_files(tmp_path))
    assert_same_bits(rows(bags, KEPT), kept)


@pytest.mark.long
@pytest.mark.parametrize("place", ["disk", "redis"])
def test_a_kill_at_any_point(tmp_path, request, threads, monkeypatch, place):
    """The process is killed before each call that changes a file or the server, in whichever thread makes it.

    That takes minutes, so unless EMBANK_EXAMPLES is set it tries one call in 29.
    """
    threads(1)
    monkeypatch.setattr(namespace, "MISSED_BEATS", 0)  # so that a dead job's lease is taken at once
    server, live = request.getfixturevalue("redis_server") if place == "redis" else None, tmp_path / "live"
    storage = Redis(server.url, namespace="rows") if server else Disk(live / "store")
    log, absent, outcomes = server.url if server else live / "log", forgotten(), set()

    def erase(arm=lambda: None):
        bags, optimizer = built(declared(storage))
        with Publisher(bags, log):
            arm()
            delete(bags)
            bags.purge()
            embank.save(live / "saved", bags, optimizer)
        bags.close()

    def killed(point):
        calls, armed, pipeline = itertools.count(), threading.Event(), RedisConnection.pipeline

        def count(*_):
            if armed.is_set() and next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        RedisConnection.pipeline = lambda *arguments: count() or pipeline(*arguments)
        watch_file_calls(count)
        threading.setprofile(sys.getprofile())
        erase(armed.set)

    for point in itertools.count(0, 1 if os.environ.get("EMBANK_EXAMPLES") else 29):
        shutil.rmtree(live, ignore_errors=True)
        if server:
            server.call("FLUSHALL")
        bags, optimizer = built(declared(storage))
        with Publisher(bags, log):
            for _ in range(2):
                train(bags, optimizer, GONE, KEPT)
                embank.save(live / "saved", bags, optimizer)
        gone, before, kept = traces(bags, GONE, optimizer), rows(bags, GONE), rows(bags, KEPT)
        bags.close()
        with child(partial(killed, point)) as process:
            pass
        assert process.exitcode in (0, -signal.SIGKILL)
        loaded, reopened = built(declared())[0], built(declared(storage))[0]
        embank.load(live / "saved", loaded)
        with Replica(log) as replica:
            for name, reader in {"store": reopened, "checkpoint": loaded, "log": replica}.items():
                is_deleted = not reader.read("dynamic", GONE["dynamic"]).any()
                assert_same_bits([rows(reader, GONE), rows(reader, KEPT)], [absent if is_deleted else before, kept])
                outcomes.add((name, is_deleted))
        reopened.close()
        if process.exitcode:
            erase()
        assert not among(gone, in_files(live) + (in_redis(server) if server else []))
        if not process.exitcode:
            break
    assert len(outcomes) == 6
