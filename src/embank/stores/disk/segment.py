"""A segment file: entries of one width, then their keys, then a trailer. Once sealed, it never changes."""

import os
import re
import struct
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embank._util.files import explained, open_regular
from embank.errors import LostRowsError, StoreError, UsageError
from embank.formats.manifest import SegmentEntry
from embank.kernels.arrays import zeros
from embank.kernels.cpu.jit import entry as kernel
from embank.stores.disk import kernels
from embank.stores.disk.kernels import stride_of

VERSION = 1
MOST_ROWS, MOST_BYTES = 1 << 22, 1 << 30
OWN_FILE = re.compile(r"embank-[0-9a-f]{32}\.(rows|tmp)")  # segments, and drafts that a crash may leave

_MAGIC = b"embankrs"
_TRAILER = struct.Struct("<QQQ8s")  # width, rows, version, magic
_CHUNK = 4 << 20


def new_name(suffix: str) -> str:
    return f"embank-{os.urandom(16).hex()}.{suffix}"


def salt_of(path: Path) -> int:
    return int(path.stem[-8:], 16)


def cost_of(width: Any) -> Any:
    """The bytes that a record takes in a segment."""
    return stride_of(width) + 8


def is_entry(entry: Any) -> bool:
    complete = isinstance(entry, dict) and entry.keys() >= SegmentEntry.__required_keys__
    return complete and isinstance(entry["name"], str) and bool(OWN_FILE.fullmatch(entry["name"]))


def path_of(folder: Path, entry: SegmentEntry) -> Path:
    if not is_entry(entry):
        raise StoreError(f"{entry!r} does not describe one of embank's segment files in {folder}")
    return folder / entry["name"]


def damaged(path: Path, problem: str) -> StoreError:
    return LostRowsError(f"{path} is damaged: {problem}")


def check_version(path: Path, version: int) -> None:
    if version > VERSION:
        raise StoreError(f"{path} has format version {version}, and this embank reads {VERSION}: upgrade it")


def checked_keys(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    """`keys` as kernels take them, provided that `records` has a row of bytes for each."""
    keys = np.ascontiguousarray(keys, np.int64)
    if records.dtype != np.uint8 or records.ndim != 2 or keys.shape != records.shape[:1]:
        raise UsageError(f"keys of shape {keys.shape} need a uint8 row each, not {records.dtype} {records.shape}")
    return keys


class SegmentWriter:
    """Fills a new segment. A failed call can be repeated. It keeps no descriptor for a forked child to inherit."""

    def __init__(self, folder: Path, width: int, capacity: int) -> None:
        self.path, self.width, self.capacity, self.rows = folder / new_name("rows"), width, capacity, 0
        self.keys = zeros(8 * capacity).view(np.int64)
        self._salt = salt_of(self.path)
        self.path.touch(exist_ok=False)

    def append(self, keys: np.ndarray, records: np.ndarray) -> int:
        """Adds as many of the records as fit, and returns that number."""
        count = min(len(keys), self.capacity - self.rows)
        records, offset = np.ascontiguousarray(records[:count]), self.rows * stride_of(self.width)
        file = os.open(self.path, os.O_WRONLY)
        try:
            addresses = keys.ctypes.data, records.ctypes.data
            error = kernel(kernels.append)(file, offset, self.width, self._salt, *addresses, count)
        finally:
            os.close(file)
        if error:
            if keys.min() < 0:
                raise UsageError(f"keys cannot be negative, and one is {keys.min()}")
            raise OSError(error, os.strerror(error), str(self.path))
        self.keys[self.rows : self.rows + count] = keys[:count]
        self.rows += count
        return count

    def seal(self, keys: np.ndarray) -> SegmentEntry:
        """Ends the file with `keys`: those appended, each inverted if its entry has been replaced since."""
        trailer = _TRAILER.pack(self.width, self.rows, VERSION, _MAGIC)
        with self.path.open("r+b") as file:
            file.seek(self.rows * stride_of(self.width))
            file.writelines([keys.data, trailer])
            size = file.truncate()  # a failed append may have left more
        return {"name": self.path.name, "size": size, "checksum": _checksum(self.path, keys, trailer)}


def read_keys(folder: Path, entry: SegmentEntry) -> tuple[int, np.ndarray]:
    """A sealed segment's width and its list of keys. This checks all of the file but its entries."""
    path = path_of(folder, entry)
    with explained(f"cannot read {path}", StoreError), open_regular(path, damaged) as file:
        size = file.seek(0, os.SEEK_END)
        if size != entry["size"] or size < _TRAILER.size:
            raise damaged(path, f"it has {size} bytes, and should have {entry['size']}")
        width, rows, version, magic = _TRAILER.unpack(
            trailer := os.pread(file.fileno(), _TRAILER.size, size - _TRAILER.size)
        )
        if magic == _MAGIC:
            check_version(path, version)
        if not 0 < rows <= MOST_ROWS or rows * cost_of(width) + _TRAILER.size != size:
            raise damaged(path, "its trailer does not match its size")
        keys = np.frombuffer(os.pread(file.fileno(), 8 * rows, rows * stride_of(width)), np.int64)
    if _checksum(path, keys, trailer) != entry["checksum"]:
        raise damaged(path, "the checksum of its keys is wrong")
    return width, keys


def verify(folder: Path, entry: SegmentEntry) -> None:
    """Checks every byte of a sealed segment."""
    path, (width, keys) = path_of(folder, entry), read_keys(folder, entry)
    chunk = np.empty((min(len(keys), _CHUNK // stride_of(width) + 1), stride_of(width)), np.uint8)
    with explained(f"cannot read {path}", StoreError), BufferedReader(open_regular(path, damaged)) as file:
        for first in range(0, len(keys), len(chunk)):
            some = keys[first : first + len(chunk)]
            some = np.where(some < 0, ~some, some)
            file.readinto(chunk[: len(some)].data)
            if kernel(kernels.count_damaged)(chunk.ctypes.data, width, salt_of(path), some.ctypes.data, len(some)):
                raise damaged(path, "the checksum of a row is wrong")


def _checksum(path: Path, keys: np.ndarray, trailer: bytes) -> str:
    digest = xxhash.xxh3_64(path.name.encode())
    digest.update(keys.data)
    digest.update(trailer)
    return digest.hexdigest()
