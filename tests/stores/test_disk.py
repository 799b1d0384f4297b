"""The disk store against a dict, and its bounds on disk, memory and files."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from embank.errors import ConfigError, StoreError, UsageError
from embank.stores import Disk
from embank.stores.disk import log
from tests.support.stores import Checked, ids, noise

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(log, "LEAST_BYTES", 16 << 10)


@pytest.fixture
def unsynced(monkeypatch):
    """For speed only."""
    monkeypatch.setattr(os, "fsync", lambda file: None)


def sizes(folder):
    with os.scandir(folder / "embank-segments") as files:
        return {file.name: file.stat().st_size for file in files}


def test_a_disk_is_a_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("rows")
    store = Disk("rows")
    assert {store, Disk(tmp_path / "link"), Disk("x/../rows/"), pickle.loads(pickle.dumps(store))} == {store}
    assert store != Disk("other")
    assert os.listdir() == ["link"]
    for path in ("", None, 3, "a\0b"):
        with pytest.raises(ConfigError, match="path of a folder"):
            Disk(path)


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_commits_and_reopenings(tmp_path, seed, unsynced):
    rng, store = np.random.default_rng(seed), Disk(tmp_path)
    pool = rng.integers(0, 4, 1200) << 47 | np.arange(1200)
    opened, committed, note = Checked(store.open()), {}, None
    for step in range(500):
        keys, chance = rng.choice(pool, int(2 ** rng.uniform(0, 9)), replace=False), rng.random()
        if chance < 0.75:
            opened.write(keys, int(rng.choice([5, 12, 264, 1001])))
        elif chance < 0.85:
            opened.check(keys, 300)
        elif chance < 0.94:
            opened.records.commit(note := b"%d" % step)
            committed = dict(opened.model)
            assert sizes(tmp_path).keys() == {path.name for path in opened.records.segments()}
        elif chance < 0.99:
            opened.check_all()
            opened.records.close()
            opened = Checked(store.open(), committed)
            assert opened.records.note() == note
            opened.check_all()
        else:
            opened.clear()
    opened.check_all()


def test_a_key_that_goes_back_and_forth_between_widths(tmp_path):
    with closing(Disk(tmp_path).open()) as records:
        opened = Checked(records)
        for keys, width in [([1, 2, 3], 8), ([1, 2, 4], 16), ([1], 8)]:
            opened.write(keys, width)
        records.commit(b"")
    Checked(Disk(tmp_path).open(), opened.model).check_all()


@pytest.mark.parametrize("skew", [1, 4])
@pytest.mark.long
def test_disk_use_and_work_per_write_are_bounded_without_commits(tmp_path, skew):
    rng, opened, rows = np.random.default_rng(0), Checked(Disk(tmp_path).open()), 8000
    opened.write(range(rows), 264)
    before = sizes(tmp_path)
    for _ in range(600):
        opened.write(keys := np.unique((rng.random(150) ** skew * rows).astype(int)), 264)
        after = sizes(tmp_path)
        assert sum(after.values()) < 2 * rows * 264
        assert sum(size - before.get(name, 0) for name, size in after.items()) < 4 * len(keys) * 264
        before = after
    opened.check_all()


def test_space_comes_back_when_rows_shrink(tmp_path):
    opened = Checked(Disk(tmp_path).open())
    opened.write(range(4000), 1000)
    opened.write([key for key in range(4000) if key % 10], 8)
    assert sum(sizes(tmp_path).values()) < 2.2 * (400 * 1000 + 3600 * 20)
    opened.check_all()


def test_locations_are_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_ZONES", 16)
    opened = Checked(Disk(tmp_path).open())
    for step in range(200):
        opened.write(range(step % 7, 200, 3), 264)
    with pytest.raises(StoreError, match="is full"):
        opened.records.write(np.arange(1000, 9000), noise(8000, 264))
    opened.check(range(200), 264)


def test_a_segment_of_several_zones(tmp_path, monkeypatch, unsynced):
    monkeypatch.setattr(log, "LEAST_BYTES", 4 << 20)
    with closing(Disk(tmp_path).open()) as records:
        opened = Checked(records)
        for step in (1, 2, 3, 1, 5, 2):
            opened.write(range(0, 150_000, step), 5)
            records.commit(b"")
            assert sum(sizes(tmp_path).values()) < 2.01 * 150_000 * 20 + (4 << 20)
    Checked(Disk(tmp_path).open(), opened.model).check_all()


@linux
def test_small_commits_cost_little_and_leave_few_files(tmp_path, monkeypatch, unsynced):
    monkeypatch.setattr(log, "LEAST_BYTES", 4 << 20)
    opened = Checked(Disk(tmp_path).open())
    opened.write(range(20_000), 264)
    opened.records.commit(b"")
    first, descriptors, seen = sizes(tmp_path), len(os.listdir("/proc/self/fd")), {}
    for step in range(1000):
        opened.write([20_000 + step], 264)
        opened.records.commit(b"")
        seen |= (now := sizes(tmp_path))
        assert len(now) < 30
    assert first.items() <= now.items()
    assert sum(seen.values()) - sum(first.values()) < 6 * 1000 * 264
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == len(now)
    opened.check_all()
    opened.records.close()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


MEMORY = """
import os, re, sys, numpy as np, embank.stores

os.fsync = lambda file: None  # for speed only

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

store, rows, batch = embank.stores.Disk(sys.argv[1]), int(sys.argv[2]), 20_000
records, data = store.open(), np.ones((batch, 5), np.uint8)
records.write(np.arange(batch), data)
open("/proc/self/clear_refs", "w").write("5")
before = peak()
for first in range(0, rows, batch):
    records.write(np.arange(first, first + batch), data)
records.commit(b"")
records.close()
records = store.open()
assert records.read(np.array([0, rows - 1]), data[:2]).all()
print((peak() - before) / rows)
"""


@linux
@pytest.mark.long
def test_memory_per_row_while_growing_and_opening(tmp_path):
    result = subprocess.run([sys.executable, "-c", MEMORY, tmp_path, "16000000"], capture_output=True, check=True)
    assert 14 < float(result.stdout) < 24
    shutil.rmtree(tmp_path / "embank-segments")


@linux
def test_cold_rows_are_read_without_their_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LEAST_BYTES", 4 << 20)
    resource = pytest.importorskip("resource")
    with closing(Disk(tmp_path).open()) as records:
        (opened := Checked(records)).write(range(200_000), 264)
        records.commit(b"")
    opened = Checked(Disk(tmp_path).open(), opened.model)
    for _ in range(50):  # so that it has to notice the change from warm to cold
        opened.check(range(100), 264)
    for path in tmp_path.rglob("*.rows"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_THREAD)
    opened.check(np.random.default_rng(0).choice(200_000, 1500, replace=False), 264)
    after = resource.getrusage(resource.RUSAGE_THREAD)
    if after.ru_inblock == before.ru_inblock:
        pytest.skip("this file system is in memory")
    assert (after.ru_inblock - before.ru_inblock) * 512 < 1500 * 1.2 * os.sysconf("SC_PAGESIZE")


def test_bad_arguments_change_nothing(tmp_path):
    opened = Checked(records := Disk(tmp_path).open())
    opened.write([0, 1], 8)
    opened.check([-1, -2, 1], 8)
    frozen = np.frombuffer(bytes(8), np.uint8).reshape(1, 8)
    for call, keys, rows in [
        (records.write, ids(1, -1), noise(2, 8)),
        (records.write, ids(1, 2), noise(1, 8)),
        (records.write, ids(1), np.zeros((1, 8))),
        (records.read, ids(0, 1), noise(1, 8)),
        (records.read, ids(0, 1), noise(2, 16)[:, :8]),
        (records.read, ids(0), frozen),
    ]:
        with pytest.raises(UsageError):
            call(keys, rows)
    with pytest.raises(UsageError, match="pickled"):
        pickle.dumps(records)
    opened.check_all()
    records.close()
    records.close()
    with pytest.raises(StoreError, match="closed"):
        opened.check([0], 8)
