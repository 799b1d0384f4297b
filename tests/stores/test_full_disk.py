"""A disk that is really full. These tests need an empty file system of their own, and are skipped without one:

mount -t tmpfs -o size=4m tmpfs /mnt && EMBANK_SMALL_DISK=/mnt pytest tests/stores/test_full_disk.py
"""

import contextlib
import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.errors import CheckpointError, StoreError, StreamError
from embank.stores import Disk, Host
from embank.stores.disk import log
from embank.stores.disk.snapshots import verify_segments
from embank.stream import message, publisher_state
from tests.support.stores import Checked

SMALL_DISK = os.environ.get("EMBANK_SMALL_DISK")
IDS = torch.arange(2000)

pytestmark = pytest.mark.skipif(not SMALL_DISK, reason="needs a small file system in EMBANK_SMALL_DISK")


@pytest.fixture
def folder():
    assert shutil.disk_usage(SMALL_DISK).total <= 64 << 20, "EMBANK_SMALL_DISK is too large to be filled"
    with tempfile.TemporaryDirectory(dir=SMALL_DISK) as path:
        yield Path(path)


@contextlib.contextmanager
def full(folder, pages_left, error):
    """What runs inside must fail for want of room. Afterwards there is room again."""
    (ballast := folder / "ballast").write_bytes(bytes(shutil.disk_usage(folder).free - 4096 * pages_left))
    with pytest.raises(error, match="No space left"):
        yield
    ballast.unlink()


def start(store=None, steps=0):
    bags = EmbeddingBags([Table("t", len(IDS), 16, storage=store)], cache=store and Cache(20_000))
    optimizer = optim.Adagrad(bags, lr=0.1)
    go_on(bags, optimizer, range(steps))
    return bags, optimizer


def go_on(bags, optimizer, steps):
    for step in steps:
        bags(Batch.from_dict({"t": IDS[step % 10 :: 10]})).square().sum().backward()
        optimizer.step()


def assert_trained(module, steps):
    assert torch.equal(module.read("t", IDS), start(steps=steps)[0].read("t", IDS))


@pytest.mark.parametrize("pages_left", range(12))
def test_writes_compaction_and_commits(folder, monkeypatch, pages_left):
    monkeypatch.setattr(log, "LEAST_BYTES", 16 << 10)
    rng = np.random.default_rng(pages_left)
    with closing(Disk(folder).open()) as records:
        (opened := Checked(records)).write(range(1000), 100)
        records.commit(b"first")
        with full(folder, pages_left, StoreError):
            for turn in range(1000):
                opened.write(keys := rng.choice(1000 + 20 * turn, 50, replace=False), 100)
                if turn % 3 == 0:
                    records.commit(b"later")
        opened.write(keys, 100)
        opened.check_all()
        records.commit(b"last")
    with closing(Disk(folder).open()) as records:
        Checked(records, opened.model).check_all()
        verify_segments(folder / "embank-segments", records.segments().values())


@pytest.mark.parametrize("pages_left", [0, 1, 5])
def test_training_and_closing(folder, pages_left):
    bags, optimizer = start(Disk(folder), 3)
    with full(folder, pages_left, StoreError):
        for step in range(3, 10):
            go_on(bags, optimizer, [step])
    go_on(bags, optimizer, range(step, 12))
    with full(folder, 0, StoreError):
        bags.close()
    bags.close()
    assert_trained(start(Disk(folder))[0], 12)


@pytest.mark.parametrize("pages_left", [0, 1, 5])
@pytest.mark.parametrize("kind", ["memory", "host", "disk"])
def test_a_save(folder, kind, pages_left):
    bags, optimizer = start({"memory": None, "host": Host(), "disk": Disk(folder / "store")}[kind], 3)
    embank.save(saved := folder / "saved", bags, optimizer)
    files = sorted(saved.iterdir())
    go_on(bags, optimizer, range(3, 6))
    with full(folder, pages_left, CheckpointError):
        embank.save(saved, bags, optimizer)
    assert sorted(saved.iterdir()) == files
    for steps in (3, 6):
        embank.load(saved, *(loaded := start()))
        assert_trained(loaded[0], steps)
        embank.save(saved, bags, optimizer)


@pytest.mark.parametrize("pages_left", [0, 1, 5])
def test_a_log(folder, pages_left):
    bags, optimizer = start()
    with full(folder, pages_left, StreamError):
        Publisher(bags, folder / "log", timeout=0.1)
    with Publisher(bags, folder / "log", every=None, timeout=1) as publisher, Replica(folder / "log") as replica:
        with full(folder, pages_left, StreamError):
            go_on(bags, optimizer, range(5))
            publisher.flush()
        assert_trained(replica, 0)
        publisher.flush()
        replica.poll()
        assert_trained(replica, 5)


@pytest.mark.parametrize("pages_left", [0, 1, 5])
def test_the_temporary_file_of_a_large_delta(folder, tmp_path, monkeypatch, pages_left):
    monkeypatch.setattr(message, "PART_BYTES", 3000)
    monkeypatch.setattr(publisher_state, "IN_MEMORY", 3000)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    bags, optimizer = start()
    with Publisher(bags, tmp_path, every=None) as publisher, full(folder, pages_left, StreamError):
        go_on(bags, optimizer, range(5))
        publisher.flush()
    assert_trained(Replica(tmp_path), 5)
