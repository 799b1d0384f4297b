"""All that the release stored opens whole, and then trains or serves as it did there."""

import base64
import contextlib
import json
import shutil

import pytest
import redis
import torch
import torch.distributed as dist

import embank
from embank import Cache, Prefetcher, QuantizedBags, Replica, checkpoint
from embank.stores import Disk, Host, Redis
from tests.released import write
from tests.released.fixtures import FULL, RELEASED, recorded
from tests.released.write import course_of, served_by, with_optimizer
from tests.support.ranks import run


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(RELEASED / name, tmp_path / name)


def restored(name, server):
    with redis.Redis.from_url(server.url, protocol=2) as client:
        for key, content in json.loads((RELEASED / name / "redis.json").read_text()).items():
            for field, value in content.get("hash", []):
                client.hset(key, bytes.fromhex(field), base64.b64decode(value))
            for member in content.get("set", []):
                client.sadd(key, member)
            for entry, field, value in content.get("stream", []):
                client.xadd(key, {field: base64.b64decode(value)}, entry)
    return Redis(server.url, namespace=write.NAMESPACE)


def is_the_extra(found):
    return repr(found) == repr(write.EXTRA)  # which tells types apart too


@pytest.mark.parametrize("storage", ["memory", "host", "disk"])
@pytest.mark.parametrize("name", ["checkpoint_1", "checkpoint_2_host", "checkpoint_2_disk"])
def test_a_checkpoint(copy, tmp_path, name, storage):
    checkpoint.verify(folder := copy(name))
    store = {"memory": None, "host": Host(), "disk": Disk(tmp_path / "store")}[storage]
    bags, optimizer = with_optimizer(write.module(store, seed=0))
    with contextlib.closing(bags):
        assert is_the_extra(embank.load(folder, bags, optimizer))
        assert course_of(bags, optimizer) == recorded(name)


def test_a_disk_store(copy):
    with contextlib.closing(write.module(Disk(copy("disk_store")))) as bags:
        assert course_of(*with_optimizer(bags)) == recorded("disk_store")


def test_a_redis_store(redis_server):
    with contextlib.closing(write.module(restored("redis_store", redis_server))) as bags:
        assert course_of(*with_optimizer(bags)) == recorded("redis_store")


@pytest.mark.parametrize("name", ["checkpoint_1", "checkpoint_2_host", "checkpoint_2_disk", "disk_store"])
def test_full_dynamic_tables_open_whole_and_then_turn_no_id_away(tmp_path, monkeypatch, name):
    monkeypatch.setattr(write, "ROWS", write.ROWS | {"lru": 8, "lfu": 8})
    folder = shutil.copytree(FULL / name, tmp_path / name)
    bags, optimizer = with_optimizer(write.module(Disk(folder) if name == "disk_store" else None))
    with contextlib.closing(bags):
        if name != "disk_store":
            embank.load(folder, bags, optimizer)
        assert write.state_of(bags, optimizer) == recorded(name, FULL)["now"]
        assert bags(embank.Batch.from_dict(dict.fromkeys(write.MAPS, [20, 21, 22, 23] * 2)))[:, -2 * write.DIM :].all()


@pytest.mark.parametrize("name", ["checkpoint_1", "checkpoint_2_disk", "disk_store", "sharded/checkpoint"])
def test_a_table_with_that_releases_default_eviction_opens_with_ours(copy, tmp_path, monkeypatch, name):
    monkeypatch.setitem(write.MAPS, "lru", embank.ids.Dynamic())
    root, _, inner = name.partition("/")
    folder = copy(root) / inner
    store = Disk(folder if name == "disk_store" else tmp_path / "new") if "disk" in name else None
    with contextlib.closing(write.module(store, seed=7)) as bags:
        if name != "disk_store":
            embank.load(folder, bags)
        assert write.rows_of(bags) == recorded("sharded_0" if inner else name)["now"]["rows"]


def resumed_on_ranks(group, folder):
    rank = dist.get_rank(group)
    for saved, store in ("checkpoint", None), ("stored", None), ("stored", Disk(folder / "new")):
        bags, optimizer = write.sharded_model(group, store)
        with contextlib.closing(bags):
            assert embank.load(folder / saved, bags, optimizer) == {"rank": rank}
            assert course_of(bags, optimizer, rank) == recorded(f"sharded_{rank}")
    bags, optimizer = write.sharded_model(group, Disk(folder / "store"))
    with contextlib.closing(bags):
        found, expected = write.state_of(bags, optimizer), recorded(f"sharded_{rank}")["now"]
        for part, key in ("rows", "plain"), ("rows", "lfu"), ("ids", "lfu"), ("optimizer", "0"), ("optimizer", "4"):
            assert found[part][key] == expected[part][key]
        write.train(bags, optimizer, write.LATER_STEPS, rank)


def test_sharded_checkpoints_and_parts_on_two_ranks(copy):
    assert run(2, resumed_on_ranks, folder=copy("sharded")) == [None, None]


@pytest.mark.parametrize("saved", ["checkpoint", "stored"])
def test_a_sharded_checkpoint_in_one_process(copy, saved):
    bags, optimizer = with_optimizer(write.module(seed=0))
    assert embank.load(copy("sharded") / saved, bags, optimizer) == {"rank": 0}
    assert write.rows_of(bags) == recorded("sharded_0")["now"]["rows"]
    assert [int(state["step"]) for state in optimizer.state_dict()["state"].values()] == [4] * 5
    write.train(bags, optimizer, write.LATER_STEPS)


def test_a_sharded_log(copy):
    with Replica(copy("sharded") / "log", timeout=0) as replica:
        assert write.rows_of(replica) == recorded("sharded_0")["now"]["rows"]
        assert replica.extra == {"rank": 0}


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("name", ["quantized", "quantized_precisions", "quantized_sparse"])
def test_a_quantized_folder(copy, name, offloaded):
    prefetcher = Prefetcher(Host(), Cache("64KiB")) if offloaded else None
    with contextlib.closing(QuantizedBags.open(copy(name), prefetcher=prefetcher)) as served:
        served.verify()
        assert served_by(served) == recorded(name)


def test_a_prefetchers_store_is_adopted_without_a_write(copy):
    store = copy("prefetcher_store")
    before = {path: path.read_bytes() for path in store.rglob("*.*")}
    with contextlib.closing(QuantizedBags.open(copy("quantized"), prefetcher=Prefetcher(Disk(store)))) as served:
        assert served_by(served) == recorded("prefetcher_store")
    assert {path: path.read_bytes() for path in store.rglob("*.*")} == before


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("name", ["folder_log", "folder_log_stored", "redis_log"])
def test_a_log_is_served_and_a_new_run_goes_on_from_it(request, copy, name, offloaded):
    log = restored(name, request.getfixturevalue("redis_server")) if name == "redis_log" else copy(name)
    with Replica(log, timeout=0, prefetcher=Prefetcher(Host(), Cache("64KiB")) if offloaded else None) as replica:
        assert {"version": replica.version, "served": served_by(replica)} == recorded(name)
        assert is_the_extra(replica.extra)
        bags, _ = write.trained()
        embank.Publisher(bags, log, precision=write.PRECISIONS).close()
        replica.poll()
        assert replica.version > recorded(name)["version"]
        assert served_by(replica) == recorded("quantized")


def argument(value):
    if isinstance(value, list):
        return [argument(item) for item in value]
    if not isinstance(value, dict):
        return value
    dtype = getattr(torch, value["dtype"].removeprefix("torch."))
    if "data" not in value:
        return dtype
    return torch.frombuffer(bytearray(base64.b64decode(value["data"])), dtype=dtype).view(value["shape"])


def test_the_calls_in_exported_programs():
    for call in recorded("exported"):
        operator = getattr(torch.ops.embank, call["operator"].removeprefix("embank::"))
        assert write.digest(operator(*argument(call["arguments"]))) == call["result"]


def test_the_command_resumes_in_its_store(copy, capsys):
    write.run_command(folder := copy("command"), epochs=2)
    assert f"Resuming from run after {recorded('command')} samples" in capsys.readouterr().err
    assert checkpoint.read_extra(folder / "run")["position"]["samples"] == 2 * recorded("command")
