"""Rows that change hands."""

import signal
import time

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, QuantizedBags, Replica, Table, optim, quantize
from embank.errors import UsageError
from embank.ids import Dynamic, Hashed, Pruned, index
from embank.stores import Host
from tests.support.reference import assert_same_bits, train
from tests.support.serving import ByIds

IDS = torch.arange(200)
ALL = Batch.from_dict({"a": IDS})
MAPS = {"pruned": Pruned(200, interval=2), "dynamic": Dynamic(interval=1, max_age=2), "hashed": Hashed()}


def trainer(kind, stored=False):
    table = Table("a", 40, 4, ids=MAPS.get(kind), storage=Host() if stored else None)
    bags = EmbeddingBags([table], cache=Cache(200) if stored else None, seed=0)
    return bags, optim.SGD(bags, lr=0.1)


def step(bags, optimizer, number):
    ids = torch.randint(10 * number, 10 * number + 10, (30,), generator=torch.Generator().manual_seed(number))
    train(bags, optimizer, Batch.from_dict({"a": ids}))
    return ids


def assert_caught_up(replica, bags, precision="fp32"):
    fresh = quantize(bags, precision)
    own, wanted = ({key: part[:].cpu() for key, part in one.state_dict().items()} for one in (replica, fresh))
    assert_same_bits(own, wanted)
    expected = bags.read("a", IDS) if precision == "fp32" else fresh.read("a", IDS)
    assert_same_bits(replica.read("a", IDS).cpu(), expected)
    torch.testing.assert_close(replica(ALL.to(replica.device)).cpu(), expected)


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize(("stored", "offloaded", "precision"), [(0, 0, "fp32"), (1, 0, "int4"), (1, 1, "int4")])
def test_an_id_that_loses_its_row_is_dropped(tmp_path, small_parts, kind, stored, offloaded, precision):
    def join():
        return Replica(tmp_path / "log", prefetcher=Prefetcher(Host(), Cache(16)) if offloaded else None)

    (bags, optimizer), lost = trainer(kind, stored), 0
    with Publisher(bags, tmp_path / "log", precision=precision, snapshot_after=3_000) as publisher, join() as replica:
        for number in range(12):
            before, ids = bags.rows_of("a", IDS), step(bags, optimizer, number)
            lost += int(((before >= 0) & (bags.rows_of("a", IDS) < 0)).sum())
            if number % 2:  # a row of zeros is no delete
                bags.write("a", ids[bags.rows_of("a", ids) >= 0][:1], torch.zeros(1, 4))
            publisher.flush()
            replica.poll()
            assert_caught_up(replica, bags, precision)
            if number % 4 == 1:
                with join() as late:
                    assert_caught_up(late, bags, precision)
                embank.save(tmp_path / f"checkpoint{number}", bags, optimizer)
        assert bool(lost) == (kind != "hashed")
        embank.load(tmp_path / "checkpoint5", bags, optimizer)
        publisher.flush()
        assert replica.poll()
        assert_caught_up(replica, bags, precision)


@pytest.mark.parametrize("stored", [False, True])
def test_an_id_that_was_admitted_after_the_last_step_is_published(tmp_path, stored):
    bags, _ = trainer("dynamic", stored)
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path) as replica:
        bags(Batch.from_dict({"a": [7, 8]}))
        bags.write("a", [7], torch.ones(1, 4))
        publisher.flush()
        assert replica.poll() == 1
        assert_caught_up(replica, bags)
        bags(Batch.from_dict({"a": [8]}))
        publisher.flush()
        assert not replica.poll()


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.long_in_interpreter
def test_maps_change_on_every_device(tmp_path, device, kind):
    bags, optimizer = trainer(kind)
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path, device=device) as replica:
        for number in range(6):
            step(bags, optimizer, number)
            publisher.flush()
            replica.poll()
        assert_caught_up(replica, bags)


@pytest.mark.parametrize("kind", ["pruned", "dynamic"])
def test_a_prefetch_may_be_older_than_the_map(tmp_path, kind):
    bags, optimizer = trainer(kind)
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path) as replica:
        replica.register_prefetcher(Prefetcher(Host(), Cache(64)))
        for number in range(8):
            replica.prefetch(batch := Batch.from_dict({"a": IDS.clone()}))
            step(bags, optimizer, number)
            publisher.flush()
            replica.poll()
            assert_same_bits(replica(batch), bags.read("a", IDS))


@pytest.mark.parametrize("kind", ["pruned", "dynamic"])
def test_ctrl_c_leaves_no_half_changed_map(tmp_path, monkeypatch, kind):
    bags, optimizer = trainer(kind)
    with Publisher(bags, tmp_path, every=None) as publisher, Replica(tmp_path) as replica:
        for number in range(4, 8):
            step(bags, optimizer, number)
        publisher.flush()

        def interrupted(self, rows, ids):
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
            self._give(rows, ids)

        monkeypatch.setattr(index.KeyIndex if kind == "dynamic" else index.RemapIndex, "_give", interrupted)
        with pytest.raises(KeyboardInterrupt):
            replica.poll()
        assert_caught_up(replica, bags)


def test_another_kind_of_map_is_not_followed(tmp_path):
    bags = trainer("hashed")[0]
    Publisher(bags, tmp_path).close()
    with Replica(tmp_path) as replica:
        with Publisher(trainer("dynamic")[0], tmp_path) as publisher:
            publisher.publish()
        assert not replica.poll() and "id maps" in str(replica.error)
        assert_caught_up(replica, bags)


def test_a_dynamic_replica_is_exported_by_way_of_a_folder(tmp_path):
    bags, optimizer = trainer("dynamic")
    step(bags, optimizer, 0)
    with Publisher(bags, tmp_path / "log"), Replica(tmp_path / "log") as replica:
        with pytest.raises(UsageError, match="'a' is dynamic"):
            torch.export.export(ByIds(replica), ({"a": IDS},))
        replica.save(tmp_path / "saved")
    program = torch.export.export(ByIds(QuantizedBags.open(tmp_path / "saved")), ({"a": IDS},))
    assert_same_bits(program.module()({"a": IDS}), bags.read("a", IDS))


@pytest.mark.parametrize("kind", ["pruned", "dynamic"])
def test_a_lookup_sees_the_map_and_the_rows_of_one_version(tmp_path, kind):
    bags, optimizer = trainer(kind)
    versions, seen = {bags.read("a", IDS).numpy().tobytes()}, set()
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path).follow() as replica:
        for number in range(60):
            step(bags, optimizer, number % 20)
            versions.add(bags.read("a", IDS).numpy().tobytes())
            seen.add(replica(ALL).numpy().tobytes())
            publisher.flush()
            deadline = time.monotonic() + 30
            while replica.version < publisher.version and time.monotonic() < deadline:
                seen.add(replica(ALL).numpy().tobytes())
        assert_caught_up(replica, bags)
    assert len(seen) > 1 and seen <= versions
