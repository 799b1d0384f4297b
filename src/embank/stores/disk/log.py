"""The disk store's append-only log: its segment files, the index over them, and compaction.

A segment file has entries of one width (a record and its checksum), then their keys, then a trailer. Once sealed, it
never changes. The index maps a key to a 32-bit location. A zone is a block of locations, and belongs to one segment.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import struct
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from ctypes import c_int, c_int64, c_size_t, c_ssize_t
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embank._util.files import explained, open_regular
from embank._util.threads import Owner, SharedLock, thread_count
from embank.errors import StoreError, UsageError
from embank.formats.manifest import SegmentEntry
from embank.kernels.arrays import zeros
from embank.kernels.cpu.index import MISSING, Index
from embank.kernels.cpu.jit import entry as kernel
from embank.kernels.cpu.lookup import data_ptr
from embank.stores.disk import VERSION, check_version, damaged, is_segment_entry, kernels
from embank.stores.disk.kernels import ZONE, ZONE_BITS, stride_of

MOST_ROWS, MOST_BYTES = 1 << 22, 1 << 30  # in one segment
LEAST_BYTES = 4 << 20  # a full segment has at least these, and otherwise one share of the live data
_SHARES = 64
_ZONES = 1 << (32 - ZONE_BITS)

_MAGIC = b"embankrs"
_TRAILER = struct.Struct("<QQQ8s")  # width, rows, version, magic
_CHUNK = 4 << 20  # bytes that are verified at once

# Dead bytes per live byte. Above the first, the deadest segment is at least 3/7 dead, so moving 4/3 of a byte for each
# byte written keeps up. Above the second, which takes rows that shrink, a write waits until it is brought down.
_TOLERATED, _NEVER_ABOVE = 0.75, 1.0
_MOVED_PER_WRITTEN = 2
_MERGED = 8  # small segments of a size that are merged at once

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = (c_ssize_t, c_size_t, c_int, c_int, c_int, c_int64), c_ssize_t
_libc.madvise.argtypes = c_ssize_t, c_size_t, c_int
_libc.munmap.argtypes = c_ssize_t, c_size_t


def new_name(suffix: str) -> str:
    return f"embank-{os.urandom(16).hex()}.{suffix}"


def salt_of(path: Path) -> int:
    return int(path.stem[-8:], 16)


def cost_of(width: Any) -> Any:
    """The bytes that a record takes in a segment."""
    return stride_of(width) + 8


def path_of(folder: Path, entry: SegmentEntry) -> Path:
    if not is_segment_entry(entry):
        raise StoreError(f"{entry!r} does not describe one of embank's segment files in {folder}")
    return folder / entry["name"]


def checked_keys(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    """`keys` as kernels take them, provided that `records` has a row of bytes for each."""
    keys = np.ascontiguousarray(keys, np.int64)
    if records.dtype != np.uint8 or records.ndim != 2 or keys.shape != records.shape[:1]:
        raise UsageError(f"keys of shape {keys.shape} need a uint8 row each, not {records.dtype} {records.shape}")
    return keys


class SegmentWriter:
    """Fills a new segment. A failed call can be repeated. It keeps no descriptor for a forked child to inherit."""

    def __init__(self, folder: Path, width: int, capacity: int) -> None:
        self.path = folder / new_name("rows")
        self.width, self.capacity = width, capacity
        self.rows = 0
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
        trailer = os.pread(file.fileno(), _TRAILER.size, size - _TRAILER.size)
        width, rows, version, magic = _TRAILER.unpack(trailer)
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
    path = path_of(folder, entry)
    width, keys = read_keys(folder, entry)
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


class ReadOnlyMapping:
    """A file's memory map, which ends with this object. Unlike Python's before 3.13, it holds no descriptor.

    `size` may reach past the end of a file that is still growing. Unless the map is `inherited`, a forked child does
    not get it, and so cannot keep a deleted file on the disk.
    """

    def __init__(self, path: Path, size: int, inherited: bool) -> None:
        with path.open("rb", buffering=0) as file:
            self.address = _libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if self.address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(self, _unmap, self.address, size, None if inherited else Owner()).atexit = False
        _libc.madvise(self.address, size, mmap.MADV_RANDOM)  # a miss reads one page, not its neighbours too
        if not inherited and hasattr(mmap, "MADV_DONTFORK"):
            _libc.madvise(self.address, size, mmap.MADV_DONTFORK)


def _unmap(address: int, size: int, owner: Owner | None) -> None:
    if owner is None or not owner.is_forked:  # a child may have put something else at this address
        _libc.munmap(address, size)


@dataclass(eq=False)
class Segment:
    """An open segment file, and the zones of locations that it has."""

    path: Path
    width: int
    zones: slice
    mapping: ReadOnlyMapping
    writer: SegmentWriter | None = None  # until it is sealed
    entry: SegmentEntry | None = None  # from then on
    order: int = 0  # in which segments were sealed
    committed: bool = False  # a manifest may name it, so only a later commit may delete it

    @property
    def first(self) -> int:
        """The location of its first entry."""
        return self.zones.start << ZONE_BITS


class SegmentLog:
    """A map from keys to records, over segment files.

    It opens the sealed segments `entries`, oldest first. Only a log that is `inherited` can be read in a forked child.
    Any number of threads may `read`, also beside the one that makes the other calls.
    """

    def __init__(self, folder: Path, entries: Iterable[SegmentEntry], inherited: bool = False) -> None:
        self.folder, self.segments = folder, list[Segment]()
        self._index, self._readers = Index(), SharedLock()
        self._inherited = inherited
        self._miss_score = kernels.MAX_MISS_SCORE
        self._zones = zeros(_ZONES * ZONE.itemsize).view(ZONE)
        self._zones_address, self._zones_used = self._zones.ctypes.data, 0
        self._filling: dict[int, Segment] = {}  # by width
        self._clock = itertools.count()
        self._read = kernel(kernels.read)
        for entry in entries:
            width, keys = read_keys(folder, entry)
            with explained(f"cannot read {folder}", StoreError):
                segment = self._place(folder / entry["name"], width, self._zones_used, len(keys))
            segment.entry, segment.order, segment.committed = entry, next(self._clock), True
            self._set_sealed(segment, len(keys))
            self._enter(keys, segment.first)

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        keys, index = checked_keys(keys, out), self._index
        if not out.flags.carray:
            raise UsageError("records can only be read into a contiguous, writable matrix")
        locations, found = np.empty(len(keys), np.int64), np.empty(len(keys), bool)
        arrays = keys.ctypes.data, len(keys), data_ptr(locations), data_ptr(found), data_ptr(out), out.shape[1]
        with self._readers:
            job = array("q", (index.address, index.buckets, self._zones_address, *arrays, self._miss_score, MISSING))
            self._read(job.buffer_info()[0], thread_count())
            if job[-1] != MISSING:
                raise damaged(self.segment_at(job[-1] >> ZONE_BITS).path, "the checksum of a row is wrong")
        self._miss_score = job[-2]
        return found

    def keys(self) -> Iterator[np.ndarray]:
        return (keys for keys, _ in self._index.items() if len(keys))

    def append(self, keys: np.ndarray, records: np.ndarray) -> int:
        """Adds as many of the records as fit in one segment, and returns that number."""
        segment = self._filling.get(width := records.shape[1])
        if segment and segment.writer and segment.writer.rows == segment.writer.capacity:
            self._seal(segment)
        if not segment or not segment.writer:
            segment = self._filling[width] = self._start(width)
        assert segment.writer
        first = segment.first + segment.writer.rows
        count = segment.writer.append(keys, records)
        self._enter(keys[:count], first)
        return count

    def sealed(self) -> list[Segment]:
        """Seals all segments and drops the dead ones. Returns the rest, oldest first."""
        for segment in list(self.segments):
            if not self.live_rows(segment):
                self.drop(segment)
            elif segment.writer:
                self._seal(segment)
        return sorted(self.segments, key=lambda segment: segment.order)

    def drop(self, segment: Segment) -> None:
        """Forgets a segment that the index no longer points to, and frees its locations."""
        if self._filling.get(segment.width) is segment:
            del self._filling[segment.width]
        with self._readers.exclusive():
            self._zones[segment.zones] = 0
            self.segments.remove(segment)
        _delete_unless_committed(segment)

    def abandon(self) -> None:
        """Deletes what was written since the last commit. The log must not be used again."""
        for segment in self.segments:
            _delete_unless_committed(segment)

    def are_live(self, keys: np.ndarray, locations: np.ndarray) -> np.ndarray:
        return self._index.find(keys) == locations

    def live_keys(self, segment: Segment) -> np.ndarray:
        """The keys whose newest entries are in a sealed segment, in the order of the file."""
        assert segment.entry
        listed = read_keys(self.folder, segment.entry)[1]
        at = np.flatnonzero(listed >= 0)
        return listed[at[self.are_live(listed[at], segment.first + at)]]

    def live_rows(self, segment: Segment | None = None) -> int:
        return int(self._zones["live"][segment.zones if segment else slice(self._zones_used)].sum())

    def sealed_rows(self, segment: Segment) -> int:
        """How many entries a sealed segment has, the replaced ones included."""
        return int(self._zones["sealed"][segment.zones].sum())

    def usage(self) -> tuple[np.ndarray, np.ndarray]:
        """Each zone's live bytes, and its dead bytes if it is sealed."""
        zones = self._zones[: self._zones_used]
        cost = cost_of(zones["width"])
        return zones["live"] * cost, np.maximum(zones["sealed"] - zones["live"], 0) * cost

    def segment_at(self, zone: int) -> Segment:
        return next(segment for segment in self.segments if segment.zones.start <= zone < segment.zones.stop)

    def _enter(self, keys: np.ndarray, first: int) -> None:
        # One kernel moves the index and the live counts together, so that Ctrl-C cannot part them.
        index = self._index
        with self._readers.exclusive():
            index.make_room(keys)
            count, index.count = index.count, index.count + len(keys)
            table = index.address, index.buckets, self._zones_address
            index.count = count + kernel(kernels.enter)(*table, keys.ctypes.data, len(keys), first)

    def _start(self, width: int) -> Segment:
        size = min(max(int(self.usage()[0].sum()) // _SHARES, LEAST_BYTES), MOST_BYTES)
        zone, rows = self._free_locations(min(size // cost_of(width) + 1, MOST_ROWS))
        writer = SegmentWriter(self.folder, width, rows)
        segment = self._place(writer.path, width, zone, rows)
        segment.writer = writer
        return segment

    def _free_locations(self, wanted: int) -> tuple[int, int]:
        """The first zone and the size of the first gap with room for `wanted` entries, or else of the largest."""
        taken = sorted((segment.zones.start, segment.zones.stop) for segment in self.segments)
        edges = [0, *itertools.chain.from_iterable(taken), _ZONES]
        gaps = (
            (start, min((end - start) << ZONE_BITS, wanted)) for start, end in zip(edges[::2], edges[1::2], strict=True)
        )
        zone, rows = max(gaps, key=lambda gap: gap[1])
        if not rows:
            raise StoreError(f"the store in {self.folder} is full: it holds about 2 billion rows at most")
        return zone, rows

    def _place(self, path: Path, width: int, zone: int, rows: int) -> Segment:
        if (zones := _zones_for(zone, rows)).stop > _ZONES:
            raise StoreError(f"the segments in {self.folder} have more entries than one store can hold")
        segment = Segment(path, width, zones, ReadOnlyMapping(path, rows * stride_of(width), self._inherited))
        self._zones[zones] = segment.mapping.address - segment.first * stride_of(width), width, salt_of(path), 0, 0
        self._zones_used = max(self._zones_used, zones.stop)
        self.segments.append(segment)
        return segment

    def _seal(self, segment: Segment) -> None:
        # Replaced entries are marked, so that the order of sealing decides which of a key's entries is the newest,
        # even if the key has gone back and forth between widths.
        assert segment.writer
        keys = segment.writer.keys[: segment.writer.rows]
        live = self.are_live(keys, np.arange(segment.first, segment.first + len(keys)))
        segment.entry, segment.order = segment.writer.seal(np.where(live, keys, ~keys)), next(self._clock)
        segment.writer = None
        del self._filling[segment.width]
        self._set_sealed(segment, len(keys))

    def _set_sealed(self, segment: Segment, rows: int) -> None:
        segment.zones = _zones_for(segment.zones.start, rows)
        self._zones["sealed"][segment.zones] = np.minimum(np.arange(rows, 0, -1 << ZONE_BITS), 1 << ZONE_BITS)


def _zones_for(first: int, rows: int) -> slice:
    return slice(first, first + -(-rows >> ZONE_BITS))


def _delete_unless_committed(segment: Segment) -> None:
    if not segment.committed:
        with contextlib.suppress(OSError):  # the next sweep tries again
            segment.path.unlink()


class Compactor:
    """Frees segments by appending their live rows again, a little with each write."""

    def __init__(self, log: SegmentLog) -> None:
        self._log, self._allowance = log, 0
        self._moves: Iterator[int] = iter(())
        self._piece = LEAST_BYTES // 4  # bytes moved at once

    def wrote(self, rows: int, width: int) -> None:
        self._allowance += _MOVED_PER_WRITTEN * rows * cost_of(width)
        if self._allowance >= self._piece:
            self._reclaim()

    def before_commit(self) -> None:
        """Merges small segments, of which each commit leaves one. Going by size moves a row only a few times."""
        self._reclaim()
        small = min(max(LEAST_BYTES // 4, self._log.usage()[0].sum() // 2048), MOST_BYTES // 4)
        widths = {segment.width for segment in self._log.segments if segment.writer}
        tiers = defaultdict(list)
        for segment in self._log.segments:
            if segment.width in widths and not segment.writer:
                size = self._log.live_rows(segment) * cost_of(segment.width)
                if 0 < size < small:
                    tiers[segment.width, size.bit_length() // 3].append(segment)
        for tier in tiers.values():
            if len(tier) >= _MERGED:
                for segment in tier[:_MERGED]:
                    sum(self._empty(segment))

    def _reclaim(self) -> None:
        while True:
            live, dead = self._log.usage()
            if dead.sum() <= (_TOLERATED if self._allowance > 0 else _NEVER_ABOVE) * live.sum():
                break
            if (moved := next(self._moves, None)) is None:
                self._moves = self._empty(self._deadest(live, dead))
            else:
                self._allowance -= moved
        self._allowance = max(-self._piece, min(self._allowance, 0))

    def _deadest(self, live: np.ndarray, dead: np.ndarray) -> Segment:
        def deadness(segment: Segment) -> float:
            return dead[segment.zones].sum() / (live[segment.zones].sum() + 1)

        return max(self._log.segments, key=deadness)

    def _empty(self, segment: Segment) -> Iterator[int]:
        return _emptied(self._log, segment, self._piece // cost_of(segment.width) + 1)


def _emptied(log: SegmentLog, segment: Segment, piece: int) -> Iterator[int]:
    """Moves a segment's live rows a piece at a time, yielding the bytes moved, and then drops it."""
    assert segment.entry
    if log.live_rows(segment):
        listed = read_keys(log.folder, segment.entry)[1]
        for start in range(0, len(listed), piece):
            at = start + np.flatnonzero(listed[start : start + piece] >= 0)
            keys = listed[at[log.are_live(listed[at], segment.first + at)]]
            records, done = np.empty((len(keys), segment.width), np.uint8), 0
            log.read(keys, records)
            while done < len(keys):
                done += log.append(keys[done:], records[done:])
            yield len(keys) * cost_of(segment.width)
            if segment not in log.segments:  # a commit has dropped it, and its locations may be another's
                return
    log.drop(segment)
    yield 0  # so that the next victim is chosen from fresh counts
