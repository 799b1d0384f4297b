"""The disk store under kills, full disks, damage, rivals and forks."""

import multiprocessing
import os
import resource
import shutil
import signal
import time
from contextlib import closing
from itertools import count

import numpy as np
import pytest

from embank.errors import StoreError
from embank.stores import Disk
from embank.stores.disk import log
from embank.stores.disk.snapshots import verify_segments
from tests.support.stores import Checked, DictStore, ids, noise

forking = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(log, "LEAST_BYTES", 16 << 10)


@pytest.fixture
def model(tmp_path):
    """What a closed store in `tmp_path` holds. Key 2 has a stale row in an older segment."""
    with closing(Disk(tmp_path).open()) as records:
        opened = Checked(records)
        for keys, width in [([0, 1, 2], 5), ([2, 3 << 47], 70)]:
            opened.write(keys, width)
            records.commit(b"note")
        opened.check_all()
    return opened.model


def in_child(function, *arguments):
    (child := forking.Process(target=function, args=arguments)).start()
    return child


def succeeds(child):
    child.join(60)
    return child.exitcode == 0


def train(opened, step):
    rng = np.random.default_rng(step)
    for width in (264, 12, 264):
        keys, rows = rng.choice(600, 150, replace=False), noise(150, width, step)
        opened.records.write(keys, rows)
        opened.model.update(zip(keys.tolist(), map(bytes, rows), strict=True))
    opened.records.commit(b"%d" % step)


@pytest.mark.usefixtures("model")  # it compiles the kernels for the children
def test_a_killed_writer_leaves_its_last_commit(tmp_path):
    store, expected, done, reported = Disk(tmp_path / "killed"), Checked(DictStore()), 0, forking.RawValue("q", 0)

    def run():
        opened = Checked(store.open())
        for step in count(done + 1):
            train(opened, step)
            reported.value = step

    for turn, delay in enumerate(np.random.default_rng(0).uniform(0, 0.08, 30)):
        child = in_child(run)
        while turn % 5 == 4 and reported.value <= done and child.is_alive():  # so that a slow machine commits too
            time.sleep(0.001)
        time.sleep(delay)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        with closing(store.open()) as records:
            last = int(records.note() or 0)
            assert max(done, reported.value) <= last <= max(done, reported.value) + 1
            for step in range(done + 1, last + 1):
                train(expected, step)
            Checked(records, expected.model).check_all()
            assert set((store.path / "embank-segments").iterdir()) == records.segments().keys()
            done = last
    assert done


def test_ctrl_c_at_any_instant_loses_no_finished_write(tmp_path, model):
    def run():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        opened, rng = Checked(records := Disk(tmp_path).open(), model), np.random.default_rng(0)
        for step in range(1, 1500):
            keys = np.unique(rng.integers(10, 10 + 20 * step, 200))
            rows = noise(len(keys), 12, step)
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 5e-4))
                records.write(keys, rows)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                records.write(keys, rows)
            opened.model.update(zip(keys.tolist(), map(bytes, rows), strict=True))
        records.commit(b"")
        records.close()
        Checked(Disk(tmp_path).open(), opened.model).check_all()

    assert succeeds(in_child(run))


def test_torn_leftovers_are_swept_and_other_files_stay(tmp_path, model):
    ours = [tmp_path / "embank-segments" / f"embank-{'a' * 32}.{suffix}" for suffix in ("rows", "tmp")]
    others = [tmp_path / "notes.txt", tmp_path / ours[0].name, ours[0].with_name("embank-mine.rows")]
    for path in ours + others:
        path.write_bytes(b"half a ro")
    opened = Checked(Disk(tmp_path).open(), model)
    opened.check_all()
    assert not any(path.exists() for path in ours)
    opened.clear()
    opened.records.commit(b"")
    assert all(path.read_bytes() == b"half a ro" for path in others)


@pytest.mark.parametrize("limit", [0, 100, 268 * 40 + 7, 268 * 50 + 100])
def test_a_full_disk_is_an_error_that_passes(tmp_path, model, limit):
    rows = noise(50, 264)

    def run(with_room):
        opened = Checked(records := Disk(tmp_path).open(), model)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(StoreError, match="too large"):
            records.write(np.arange(10, 60), rows)
            records.commit(b"lost")
        opened.check(list(model), 70)
        assert records.note() == b"note"
        if with_room:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
            records.write(np.arange(10, 60), rows)
            records.commit(b"kept")

    for with_room, note in [(False, b"note"), (True, b"kept")]:
        assert succeeds(in_child(run, with_room))
        with closing(Disk(tmp_path).open()) as records:
            assert records.note() == note
            Checked(records, model | dict(enumerate(map(bytes, rows), 10)) if with_room else model).check_all()
            verify_segments(tmp_path / "embank-segments", records.segments().values())


def test_every_flipped_byte_is_noticed(tmp_path, model):
    for path in [tmp_path / "embank-store.json", *tmp_path.rglob("*.rows")]:
        original = path.read_bytes()
        stale = range(24, 36) if len(original) == 3 * 20 + 32 else ()  # key 2's first entry, which nothing reads
        for at in range(len(original)):
            path.write_bytes(original[:at] + bytes([original[at] ^ 1 << at % 8]) + original[at + 1 :])
            with pytest.raises(StoreError, match=path.name), closing(Disk(tmp_path).open()) as records:
                Checked(records, model).check_all()
                if at in stale:
                    verify_segments(path.parent, records.segments().values())
        path.write_bytes(original)
    Checked(Disk(tmp_path).open(), model).check_all()


def test_compaction_does_not_launder_damage(tmp_path):
    with closing(Disk(tmp_path).open()) as records:
        Checked(records).write(range(50), 264)
        records.commit(b"")
        (path,) = records.segments()
    with path.open("r+b") as file:
        file.write(b"flip")
    records = Disk(tmp_path).open()
    with pytest.raises(StoreError, match=path.name):
        for _ in range(5):
            records.write(np.arange(1, 50), noise(49, 264))
    with pytest.raises(StoreError, match=path.name):
        records.read(ids(0), noise(1, 264))


HARMS = {
    "deleted": os.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 8),
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["*.rows", "*.json"])
def test_a_damaged_store_is_an_error_until_it_is_restored(tmp_path, tmp_path_factory, model, harm, pattern):
    saved = tmp_path_factory.mktemp("saved")
    with closing(Disk(tmp_path).open()) as records:
        entries = list(records.segments().values())
        for path in records.segments():
            shutil.copy(path, saved)
    HARMS[harm](path := next(tmp_path.rglob(pattern)))
    files = set(tmp_path.rglob("*"))
    with closing(Disk(tmp_path).open()) as records:
        for call in (records.keys, lambda: records.read(ids(0), noise(1, 5)), lambda: records.commit(b"")):
            with pytest.raises(StoreError, match=path.name):
                call()
        assert set(tmp_path.rglob("*")) == files
        records.restore(saved, entries, b"again")
        Checked(records, model).check_all()
    assert Disk(tmp_path).open().note() == b"again"


def test_a_newer_version_is_refused(tmp_path, model):
    manifest = tmp_path / "embank-store.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    for _ in range(2):
        with pytest.raises(StoreError, match=r"version 2.*upgrade"):
            Disk(tmp_path).open()
    assert len(list(tmp_path.rglob("*.rows"))) == 2


def test_a_path_that_cannot_be_a_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StoreError, match="cannot open a store"):
        Disk(tmp_path / "file").open()
    assert (tmp_path / "file").read_text() == "mine"


def test_a_writer_whose_folder_was_replaced_cannot_commit(tmp_path):
    first = Disk(tmp_path / "rows").open()
    shutil.rmtree(first.path)
    second = Disk(first.path).open()
    with pytest.raises(StoreError, match="replaced"):
        first.commit(b"first")
    second.commit(b"second")


def refused(path):
    with pytest.raises(StoreError, match="in use"):
        Disk(path).open()


def test_one_writer_at_a_time(tmp_path):
    records = Disk(tmp_path).open()
    refused(tmp_path)
    assert succeeds(in_child(refused, tmp_path))
    records.close()
    records = Disk(tmp_path).open()
    Checked(records).write([1], 8)
    del records
    Disk(tmp_path).open().close()


def test_a_forked_child_neither_uses_nor_harms_the_store(tmp_path, model):
    opened = Checked(Disk(tmp_path).open(), model)
    opened.write([7], 8)

    def run():
        with pytest.raises(StoreError, match="forked"):
            opened.check([7], 8)
        opened.records.close()
        del opened.records

    assert succeeds(in_child(run))
    refused(tmp_path)
    opened.records.commit(b"")
    sleeper = in_child(time.sleep, 60)
    try:
        opened.records.close()
        Checked(Disk(tmp_path).open(), opened.model).check_all()
    finally:
        sleeper.kill()
        sleeper.join()


def test_an_orphan_does_not_keep_the_lock(tmp_path):
    ours, theirs = forking.Pipe()

    def run():
        ours.close()
        with closing(Disk(tmp_path).open()):
            if not os.fork():
                theirs.send("started")
                theirs.send(theirs.recv())
                os._exit(0)
            time.sleep(60)

    with closing(ours):
        parent = in_child(run)
        assert ours.poll(60) and ours.recv() == "started"
        refused(tmp_path)
        parent.kill()
        parent.join()
        Disk(tmp_path).open().close()
        ours.send("still here")
        assert ours.poll(60) and ours.recv() == "still here"
