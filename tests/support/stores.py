"""A store as a user would write it, and what the stores' tests share."""

import threading

import numpy as np

from embank.errors import StoreError


class DictStore:
    """It is its own open store, and keeps its rows when it is closed."""

    def __init__(self):
        self.rows, self.last_note = {}, None

    def open(self):
        return self

    def read(self, keys, out):
        for key, row in zip(keys.tolist(), out, strict=True):
            record = self.rows.get(key, row)[: len(row)]
            row[: len(record)] = record
        return np.array([key in self.rows for key in keys.tolist()], bool)

    def write(self, keys, records):
        self.rows.update(zip(keys.tolist(), records.copy(), strict=True))

    def keys(self):
        yield np.array(list(self.rows), np.int64)

    def commit(self, note):
        self.last_note = note

    def note(self):
        return self.last_note

    def clear(self):
        self.rows.clear()

    def purge(self, keys):
        for key in keys.tolist():
            del self.rows[key]

    def close(self):
        pass


def ids(*keys):
    return np.array(keys, np.int64)


def noise(count, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, width), np.uint8)


def all_keys(records):
    return sorted(key for batch in records.keys() for key in batch.tolist())  # noqa: SIM118


def mix(word):
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        word = (word ^ word >> shift) * factor % 2**32
    return word


def checksum(record, key, salt):
    """As docs/formats.md says."""
    seed = mix(mix(key % 2**32 ^ salt) ^ key >> 32)
    words = np.frombuffer(record + bytes(-len(record) % 4), "<u4").tolist()
    return sum(mix(word ^ (seed + at * 0x9E3779B9) % 2**32) for at, word in enumerate(words)) % 2**32


class Checked:
    """Writes to an open store and to a dict of bytes, and compares what they hold."""

    UNTOUCHED = b"\xa5"

    def __init__(self, records, model=()):
        self.records, self.model, self.writes = records, dict(model), 0

    def write(self, keys, width):
        self.writes += 1
        keys, rows = np.array(keys, np.int64), noise(len(keys), width, (self.writes, len(self.model)))
        self.model.update(zip(keys.tolist(), map(bytes, rows), strict=True))
        self.records.write(keys, rows)
        assert [self.model[key] for key in keys.tolist()] == list(map(bytes, rows)), "an argument was changed"
        keys[:], rows[:] = 0, 0  # no argument may be kept

    def clear(self):
        self.records.clear()
        self.model.clear()

    def check(self, keys, width):
        keys = np.array(keys, np.int64)
        out = np.full((len(keys), width), ord(self.UNTOUCHED), np.uint8)
        found = self.records.read(keys, out)
        assert found.dtype == bool
        assert found.tolist() == [key in self.model for key in keys.tolist()]
        expected = [self.model.get(key, b"")[:width].ljust(width, self.UNTOUCHED) for key in keys.tolist()]
        assert np.array_equal(out.ravel(), np.frombuffer(b"".join(expected), np.uint8))

    def check_all(self):
        assert all_keys(self.records) == sorted(self.model)
        self.check(list(self.model), max(map(len, self.model.values()), default=1))


class Watched(DictStore):
    """It counts rows, and can be made to wait or to fail."""

    def __init__(self):
        super().__init__()
        self.go, self.failing, self.rows_read, self.rows_written = threading.Event(), set(), 0, 0
        self.go.set()

    def read(self, keys, out):
        assert self.go.wait(20)
        if "read" in self.failing:
            raise StoreError("the store is down")
        self.rows_read += len(keys)
        return super().read(keys, out)

    def write(self, keys, records):
        if "write" in self.failing:
            raise OSError("the store is full")
        self.rows_written += len(keys)
        super().write(keys, records)
