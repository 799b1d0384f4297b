"""Serving while versions arrive."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embank import Batch, EmbeddingBags, Publisher, QuantizedBags, Replica, Table
from embank.errors import ConfigError, IdError, StreamError, UsageError
from embank.init import Constant
from embank.stream import pins
from tests.reference import assert_same_bits, random_batch, tensors_of
from tests.stream.models import bytes_of, eventually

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
        for seen in (reader.result() for reader in readers):
            assert seen == sorted(seen) and len(set(seen)) > 3


@pytest.mark.native
def test_a_lookup_sees_exactly_one_version(log, device, small_parts):
    check_one_version_at_a_time(log, device)


@pytest.mark.parametrize("whole", [False, True])
def test_a_pin_holds_its_version_and_nobody_else(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(pins, "PATIENCE", 0.05)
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
    threading.Event().wait(0.05)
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
