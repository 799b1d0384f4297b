"""What a Redis store keeps on the server: records with checksums, and the stores from before those."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.errors import LostRowsError, StoreError
from embank.init import Constant
from embank.stores import Redis
from tests.support.stores import Checked, checksum, ids, noise

VERSION_1 = Path(__file__).parent / "redis_version_1.json"
STATE, ROWS = "embank:named:job:state", "embank:named:job:rows"
IDS = torch.arange(12)


def start(store):
    """With a store, it has room in its cache for only a few rows."""
    tables = [Table("a", 12, 4, storage=store), Table("b", 12, 3, dtype=torch.float16, init=Constant(2), storage=store)]
    bags = EmbeddingBags(tables, cache=store and Cache(200), seed=0)
    return bags, optim.Adagrad(bags, lr=0.5)


def train(bags, optimizer, steps):
    for step in steps:
        bags(Batch.from_dict({"a": [[step, step + 2]], "b": [[step]]})).square().sum().backward()
        optimizer.step()


def write_fixture(server):
    """This made `VERSION_1`, which must never be made again."""
    bags, optimizer = start(Redis(server.url, namespace="job"))
    train(bags, optimizer, range(4))
    bags.close()
    hashes = {key: [word.hex() for word in server.call("HGETALL", key)] for key in (STATE, ROWS)}
    VERSION_1.write_text(json.dumps(hashes, indent=1) + "\n")


@pytest.fixture
def store(redis_server):
    return Redis(redis_server.url, namespace="job")


@pytest.fixture
def old_store(redis_server, store):
    for key, words in json.loads(VERSION_1.read_text()).items():
        redis_server.call("HSET", key, *map(bytes.fromhex, words))
    return store


@pytest.fixture
def job(store):
    with closing(store.open()) as records:
        yield Checked(records)


def field(key):
    return key.to_bytes(8, "little")


def assert_trained(bags, steps):
    train(*(twin := start(None)), range(steps))
    for name in "ab":
        torch.testing.assert_close(bags.read(name, IDS), twin[0].read(name, IDS))


def test_the_layout_is_as_documented_and_newer_formats_are_refused(redis_server, store, job):
    for width in range(1, 70):
        job.write([key := width << 47 | width], width)
        job.records.commit(b"first")
        record = job.model[key]
        assert redis_server.call("HGET", ROWS, field(key)) == record + checksum(record, key, width).to_bytes(
            4, "little"
        )
    assert redis_server.call("HMGET", STATE, "format", "rows", "dirty", "note") == [b"2", b"69", b"0", b"first"]
    redis_server.call("HSET", STATE, "format", 4)
    with pytest.raises(StoreError, match=r"format 4.*upgrade"):
        store.open()


def test_a_changed_cut_or_misplaced_record_is_refused_and_the_others_are_served(redis_server, job):
    job.write(range(20_000), 10)  # for several commands
    job.records.commit(b"first")
    value, other = redis_server.call("HMGET", ROWS, field(9000), field(9001))
    flipped = [value[:at] + bytes([value[at] ^ 1 << at % 8]) + value[at + 1 :] for at in range(len(value))]
    for damaged in [*flipped, *(value[:at] for at in range(len(value))), value[:10] + b"\0" + value[10:], other]:
        redis_server.call("HSET", ROWS, field(9000), damaged)
        with pytest.raises(LostRowsError, match=r"'job' at .* damaged.* key 9000 .*embank\.load"):
            job.records.read(ids(5, 9000, 10**9), noise(3, 2))  # the damage may lie beyond the bytes that are wanted
    with pytest.raises(LostRowsError, match="key 9000 "):
        job.check(range(20_000), 10)
    job.check(range(9001, 20_000), 10)
    job.write([9000], 10)
    job.check_all()


@pytest.mark.parametrize("part", ["row", "note"])
def test_damage_is_not_served_and_a_load_mends_it(redis_server, store, tmp_path, part):
    bags, optimizer = start(store)
    train(bags, optimizer, range(4))
    embank.save(tmp_path, bags, optimizer)
    bags.close()
    if part == "row":
        redis_server.call("HSET", ROWS, field(1), redis_server.call("HGET", ROWS, field(2)))
    else:  # it still parses, and would give other first weights
        redis_server.call("HSET", STATE, "note", redis_server.call("HGET", STATE, "note").replace(b"0.01", b"0.03"))
    bags, optimizer = start(store)
    with pytest.raises(StoreError, match=r"damaged.*embank\.load"):
        bags.read("a", IDS)
    embank.load(tmp_path, bags, optimizer)
    embank.save(tmp_path, bags, optimizer)
    bags.close()
    assert_trained(start(store)[0], 4)


def test_format_1_goes_on_training_and_a_load_gives_it_checksums(redis_server, old_store, tmp_path):
    bags, optimizer = start(old_store)
    assert_trained(bags, 4)
    train(bags, optimizer, range(4, 6))
    bags.close()
    assert redis_server.call("HGET", STATE, "format") == b"1"
    plain_size = redis_server.call("HSTRLEN", ROWS, field(5))

    bags, optimizer = start(old_store)
    assert_trained(bags, 6)
    embank.save(tmp_path, bags, optimizer)
    embank.load(tmp_path, bags, optimizer)
    train(bags, optimizer, range(6, 8))
    bags.close()
    assert redis_server.call("HGET", STATE, "format") == b"2"
    assert redis_server.call("HSTRLEN", ROWS, field(5)) == plain_size + 4
    assert_trained(start(old_store)[0], 8)


@pytest.mark.parametrize("undone", [False, True])
def test_a_change_of_format_that_was_cut_short_leaves_the_old_one(old_store, undone):
    with closing(old_store.open()) as records:
        records.clear()
        records.write(ids(0, 1, 2), noise(3, 36))
        if undone:
            records.commit(b"new", undoable=True)
            assert records.undo_commit() and not records.undo_commit()
    assert_trained(start(old_store)[0], 4)
