"""Serving while versions arrive."""

import copy
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, QuantizedBags, Replica, Table, optim, quantize
from embank.errors import ConfigError, IdError, StoreError, StreamError, UsageError
from embank.init import Constant
from embank.kernels import cpu
from embank.stores import Disk, Host
from embank.stream import follower
from tests.support.reference import assert_same_bits, random_batch, tensors_of, train
from tests.support.stores import DictStore
from tests.support.streams import bytes_of, eventually

ROWS = 300
EVERYTHING = Batch.from_dict({name: torch.arange(ROWS) for name in "ab"})


class Counter:
    """In version n, every number of both tables is n."""

    def __init__(self, log, **options):
        self.bags, self.count = EmbeddingBags([Table(name, ROWS, 16, init=Constant()) for name in "ab"]), 0
        self.publisher = Publisher(self.bags, log, extra=lambda: self.count, **options)

    def advance(self, whole=False):
        self.count += 1
        for name in "ab":
            self.bags.write(name, range(ROWS), torch.full((ROWS, 16), self.count))
        self.publisher.publish(whole=whole)


def value_of(output):
    (value,) = output.unique().tolist()
    return value


def check_one_version_at_a_time(log, device="cpu", **options):
    counter, batch = Counter(log), EVERYTHING.to(device)
    with counter.publisher, Replica(log, device=device, **options).follow() as replica, ThreadPoolExecutor(3) as pool:
        done = threading.Event()

        def plain():
            seen = [0]
            while not done.is_set():
                seen.append(value_of(replica(batch)))
            return seen

        def pinned():
            seen = [0]
            while not done.is_set():
                with replica.pinned() as held:
                    assert value_of(held(batch)) == value_of(held.read("b", [5])) == held.extra
                    seen.append(held.extra)
            return seen

        readers = [pool.submit(work) for work in (plain, pinned, pinned)]
        try:
            for step in range(1, 31):
                counter.advance(whole=step % 10 == 0)
                eventually(lambda: replica.extra >= counter.count - 1)
            eventually(lambda: replica.extra == 30)
        finally:
            done.set()
        for seen in (future.result() for future in readers):
            assert seen == sorted(seen) and len(set(seen)) > 3


@pytest.mark.native
@pytest.mark.parametrize("offload", [[], ["b"]])
def test_a_lookup_sees_exactly_one_version(tmp_path, monkeypatch, device, offload):
    scatter = cpu.copy_rows  # a pause between the tables gives a mixture time to show
    monkeypatch.setattr(cpu, "copy_rows", lambda *arguments: time.sleep(0.003) or scatter(*arguments))
    prefetcher = Prefetcher(Disk(tmp_path / "store"), Cache(100 * 64))
    check_one_version_at_a_time(tmp_path / "log", device, prefetcher=prefetcher, offload=offload)


@pytest.mark.parametrize("whole", [False, True])
def test_a_store_that_fails_never_shows_a_mixture(tmp_path, small_parts, whole):
    counter, store = Counter(tmp_path), DictStore()
    write = store.write

    def failing(keys, records):
        raise StoreError("the disk is full")

    with counter.publisher, Replica(tmp_path, prefetcher=Prefetcher(store, Cache(100 * 64)), offload=["b"]) as replica:
        counter.advance()
        counter.publisher.flush()
        replica.poll()
        replica(Batch.from_dict({"a": [0], "b": [0]}))
        counter.bags.write("a", range(ROWS), torch.full((ROWS, 16), 2))
        counter.bags.write("b", range(150, ROWS), torch.full((150, 16), 2))
        counter.publisher.publish(whole=whole)
        counter.publisher.flush()
        store.write = failing
        with pytest.raises(StoreError, match="full"):
            replica.poll()
        store.write = write
        assert (replica.version, value_of(replica(EVERYTHING))) == (1, 1)
        assert replica.poll() == 1
        assert_same_bits(bytes_of(replica), bytes_of(quantize(counter.bags, "fp32")))


def test_a_table_that_fits_no_memory_goes_from_store_to_store(inside, log, tmp_path):
    bags = EmbeddingBags([Table("a", 10**10, 8, storage=Disk(tmp_path / "training"))], cache=Cache(64))
    optimizer, ids = optim.SGD(bags, lr=0.1), [0, 5, 10**10 - 1, 2**32, 77]
    train(bags, optimizer, Batch.from_dict({"a": ids[:2]}))
    with Publisher(bags, log, precision="int8") as publisher:
        replica = Replica(log, prefetcher=Prefetcher(Disk(tmp_path / "serving"), Cache(24)))
        train(bags, optimizer, Batch.from_dict({"a": ids[1:4]}))
        replica.prefetch(batch := Batch.from_dict({"a": ids}))
        publisher.flush()
    assert replica.poll() == 1 and replica.rows_applied == 5 and sum(map(len, inside.messages().values())) < 4000
    assert_same_bits(replica(batch), quantize(bags, "int8", prefetcher=Prefetcher(Host()))(batch))


def test_a_replica_keeps_a_prefetcher_that_came_later(start, tmp_path):
    trainer = start(log := tmp_path / "log", precision="int4")
    with Replica(log) as replica:
        replica.register_prefetcher(Prefetcher(Disk(tmp_path / "store"), Cache(100)), ["a", "c"])
        for whole in (False, True, True, True):
            trainer.publisher.publish(whole=whole)
            trainer.train(2)
            replica.poll()
            trainer.check(replica)
        assert repr(replica).count("offloaded") == 2
    trainer.check(Replica(log, prefetcher=Prefetcher(Disk(tmp_path / "store"))))


@pytest.mark.parametrize("whole", [False, True])
def test_a_pin_holds_its_version_and_nobody_else(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(follower, "PIN_TIMEOUT", 0.05)
    counter = Counter(tmp_path)
    with counter.publisher, Replica(tmp_path) as replica, ThreadPoolExecutor(1) as other:

        def pin_too():
            with replica.pinned() as second:
                return value_of(second(EVERYTHING))

        with replica.pinned() as held:
            counter.advance(whole)
            counter.publisher.flush()
            assert replica.poll() == other.submit(replica.poll).result() == 0
            replica.follow()
            assert pin_too() == other.submit(pin_too).result() == 0
            assert value_of(other.submit(replica, EVERYTHING).result()) == 0
            replica.save(tmp_path / "saved")
            assert (value_of(held(EVERYTHING)), held.version, replica.lag.versions) == (0, 0, 1)
        eventually(lambda: replica.version == 1)
        assert value_of(replica(EVERYTHING)) == 1
        with pytest.raises(UsageError, match="no longer pinned"):
            held(EVERYTHING)


def test_a_replica_waits_for_the_first_snapshot(start, log):
    with pytest.raises(StreamError, match=r"no version to serve in 0\.05 s.*has no snapshot"):
        Replica(log, timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(Replica, log)
        start(log).check(early.result())


def test_lag_counts_versions_and_the_trainers_seconds(start, tmp_path):
    trainer = start(tmp_path)
    replica = Replica(tmp_path)
    time.sleep(0.05)
    trainer.train(2)
    assert replica.lag.versions == 2 and 0.05 <= replica.lag.seconds < 60
    assert replica.rows_applied == 60 + 45 + 30


def test_a_replica_is_a_quantized_module(start, tmp_path):
    trainer = start(tmp_path, precision="int8")
    replica = Replica(tmp_path, out_of_range="skip").half()
    compiled, batch = torch.compile(replica, backend="eager", fullgraph=True), random_batch(trainer.bags)
    for whole in (False, True):
        compiled(batch)
        trainer.publisher.publish(whole=whole)
        trainer.train()
        replica.poll()
        trainer.check(replica)
        assert_same_bits(tensors_of(compiled(batch)), tensors_of(replica(batch)))
    outside = Batch.from_dict({"a": [99], "history": [0], "b": [0], "c": [0]})
    assert replica(outside)[0].dtype == torch.float16
    with pytest.raises(IdError):
        Replica(tmp_path)(outside)
    replica.save(tmp_path / "saved")
    assert_same_bits(bytes_of(QuantizedBags.open(tmp_path / "saved")), bytes_of(replica))


def test_nothing_but_the_log_changes_a_replica(start, tmp_path):
    start(tmp_path)
    replica = Replica(tmp_path)
    with pytest.raises(UsageError, match="come from its log"):
        replica.write("a", [0], torch.ones(1, 8))
    with pytest.raises(RuntimeError, match="come from its log"):
        replica.load_state_dict(replica.state_dict())
    with pytest.raises(UsageError, match="copied"):
        copy.deepcopy(replica)
    replica.close()
    with pytest.raises(UsageError, match="closed"):
        replica.poll()
    for options in ({"timeout": -1}, {"device": "meta"}, {"out_of_range": "clamp"}):
        with pytest.raises(ConfigError):
            Replica(tmp_path, **options)


def test_a_following_replica_shows_its_trouble_and_ends_when_dropped(start, tmp_path, caplog):
    trainer = start(log := tmp_path / "log")
    trainer.publisher.close()
    replicas = [Replica(log).follow()]
    log.rename(tmp_path / "away")
    eventually(lambda: replicas[0].error)
    assert "stays at version 0" in caplog.text
    (tmp_path / "away").rename(log)
    eventually(lambda: not replicas[0].error)
    replicas.clear()
    gc.collect()
    eventually(lambda: "embank-follow" not in [thread.name for thread in threading.enumerate()])
