"""Segment files as checkpoints use them, and the format as its page describes it."""

import json
import multiprocessing
import os
import pickle
import shutil
import struct
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xxhash

from embank.errors import StoreError
from embank.stores import Disk
from embank.stores.disk import log, snapshots
from embank.stores.disk.snapshots import Snapshot, verify_segments, write_segments
from tests.support.stores import Checked, checksum, ids, noise

VERSION_1 = Path(__file__).parent / "disk_version_1"
VERSION_1_ROWS = {0: b"first", 1: b"newer", 2: bytes(range(70)), 5 << 47 | 9: bytes(range(100, 170))}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LEAST_BYTES", 16 << 10)
    with closing(Disk(tmp_path / "store").open()) as records:
        opened = Checked(records)
        opened.write(range(500), 264)
        opened.write(range(400, 700), 9)
        records.commit(b"first")
        yield opened


@pytest.fixture(params=["linked", "copied"])
def saved(request, tmp_path):
    if request.param == "linked":
        yield tmp_path / "saved"
    elif os.path.isdir("/dev/shm") and os.stat("/dev/shm").st_dev != tmp_path.stat().st_dev:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder)
    else:
        pytest.skip("needs a second file system")


def test_a_snapshot_outlives_training_and_rolls_it_back(opened, saved):
    entries, model = json.loads(json.dumps(opened.records.snapshot(saved))), dict(opened.model)
    for step in range(12):
        opened.write(range(step % 3, 900, 3), 264)
        opened.records.commit(b"later")
    opened.write([5000], 264)
    verify_segments(saved, entries)
    Checked(Snapshot(saved, entries), model).check_all()
    opened.records.restore(saved, entries, b"back")
    shutil.rmtree(saved)
    saved.mkdir()
    assert set(opened.records.path.rglob("*.rows")) == opened.records.segments().keys()
    (restored := Checked(opened.records, model)).check_all()
    restored.write([1], 8)
    opened.records.close()
    with closing(Disk(opened.records.path).open()) as records:
        assert records.note() == b"back"
        Checked(records, model).check_all()


def test_a_second_snapshot_adds_only_what_changed(opened, saved):
    opened.records.snapshot(saved)
    before = {path: path.stat().st_ino for path in saved.iterdir()}
    opened.write([3], 264)
    opened.records.commit(b"")
    entries = opened.records.snapshot(saved)
    assert before == {path: path.stat().st_ino for path in before}
    assert [path.stat().st_size for path in saved.iterdir() if path not in before] == [276 + 32]
    Checked(Snapshot(saved, entries), opened.model).check_all()


def test_a_restore_that_fails_changes_nothing(opened, tmp_path):
    entries = write_segments(tmp_path / "saved", [(ids(1), noise(1, 8)), (ids(2), noise(1, 9))])
    opened.write([9000], 8)
    os.truncate(tmp_path / "saved" / entries[1]["name"], 10)
    files = set(opened.records.path.rglob("*"))
    for wrong in (entries, [entries[0] | {"name": "../" + entries[0]["name"]}], [{}], [entries[0] | {"checksum": ""}]):
        with pytest.raises(StoreError):
            opened.records.restore(tmp_path / "saved", wrong, b"no")
    assert set(opened.records.path.rglob("*")) == files
    assert opened.records.note() == b"first"
    opened.check_all()


def test_segments_from_another_store(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_ROWS", 64)
    batches = [(np.arange(100) * 6 + step, noise(100, (5, 264)[step % 2], step)) for step in range(6)]
    model = {key: bytes(row) for keys, rows in batches for key, row in zip(keys.tolist(), rows, strict=True)}
    entries = write_segments(tmp_path / "saved", [*batches, (ids(), noise(0, 7))])
    assert len(entries) == 10
    verify_segments(tmp_path / "saved", entries)
    opened.records.restore(tmp_path / "saved", entries, b"")
    Checked(opened.records, model).check_all()


def test_a_source_that_fails_leaves_no_files(tmp_path):
    def batches():
        yield ids(1), noise(1, 8)
        raise StoreError("gone")

    with pytest.raises(StoreError, match=r"^gone"):
        write_segments(tmp_path, batches())
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_snapshot_is_read_only_and_shared(opened, tmp_path):
    entries = opened.records.snapshot(saved := tmp_path / "saved")
    view = Checked(Snapshot(saved, entries, b"note"), opened.model)
    for call in (lambda: view.records.write(ids(1), noise(1, 8)), view.records.clear, lambda: view.records.commit(b"")):
        with pytest.raises(StoreError, match="read-only"):
            call()
    twin = Checked(pickle.loads(pickle.dumps(view.records)), opened.model)
    assert sorted(os.listdir(saved)) == sorted(entry["name"] for entry in entries)
    shutil.rmtree(saved)
    (child := multiprocessing.get_context("fork").Process(target=view.check_all)).start()
    child.join(60)
    assert child.exitcode == 0
    twin.check_all()
    assert twin.records.note() == b"note"


def test_version_1_opens(tmp_path):
    with closing(Disk(shutil.copytree(VERSION_1, tmp_path / "store")).open()) as records:
        assert records.note() == b"\x00version 1"
        Checked(records, VERSION_1_ROWS).check_all()
        verify_segments(records.path / "embank-segments", records.segments().values())


def parse(folder):
    """A store's rows, read as docs/formats.md says."""
    first_line, _, body = (text := (folder / "embank-store.json").read_bytes()).partition(b"\n")
    assert xxhash.xxh3_64_hexdigest(body).encode() in first_line
    rows = {}
    for entry in json.loads(text)["segments"]:
        data, salt = (folder / "embank-segments" / entry["name"]).read_bytes(), int(entry["name"][31:39], 16)
        width, count, version, magic = struct.unpack("<QQQ8s", data[-32:])
        words = -(-width // 4)
        footer = data[count * 4 * (words + 1) :]
        assert (version, magic, len(data)) == (1, b"embankrs", entry["size"])
        assert xxhash.xxh3_64_hexdigest(entry["name"].encode() + footer) == entry["checksum"]
        for at, listed in enumerate(struct.unpack(f"<{count}q", footer[:-32])):
            padded, stored = struct.unpack_from(f"<{4 * words}sI", data, at * 4 * (words + 1))
            key = max(listed, ~listed)
            assert stored == checksum(padded, key, salt)
            if listed >= 0:
                rows[key] = padded[:width]
    return rows


def test_the_format_is_as_documented(opened):
    assert parse(opened.records.path) == opened.model
    assert parse(VERSION_1) == VERSION_1_ROWS
