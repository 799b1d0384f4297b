"""Segments as one map from keys to records: the index, the locations that it holds, and the segments being filled."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embank._util.files import explained
from embank.errors import StoreError, UsageError
from embank.formats.manifest import SegmentEntry
from embank.kernels.arrays import zeros
from embank.kernels.cpu.index import MISSING, Index
from embank.kernels.cpu.jit import entry as kernel
from embank.stores.disk import kernels
from embank.stores.disk.kernels import ZONE, ZONE_BITS, stride_of
from embank.stores.disk.mapping import Mapping
from embank.stores.disk.segment import (
    MOST_BYTES,
    MOST_ROWS,
    SegmentWriter,
    checked_keys,
    cost_of,
    damaged,
    read_keys,
    salt_of,
)

LEAST_BYTES = 4 << 20  # a full segment has at least these, and otherwise one share of the live data
_SHARES = 64
_ZONES = 1 << (32 - ZONE_BITS)


@dataclass(eq=False)
class Segment:
    path: Path
    width: int
    zones: slice
    mapping: Mapping
    writer: SegmentWriter | None = None  # until it is sealed
    entry: SegmentEntry | None = None  # from then on
    order: int = 0  # in which segments were sealed
    committed: bool = False  # a manifest may name it, so only a later commit may delete it

    @property
    def first(self) -> int:
        return self.zones.start << ZONE_BITS


class Log:
    """Opens sealed segments, oldest first. Only a log that is `inherited` can be read in a forked child."""

    def __init__(self, folder: Path, entries: Iterable[SegmentEntry], inherited: bool = False) -> None:
        self.folder, self.segments = folder, list[Segment]()
        self._index, self._inherited, self._chill = Index(), inherited, kernels.COLDEST
        self._zones = zeros(_ZONES * ZONE.itemsize).view(ZONE)
        self._zones_address, self._zones_used = self._zones.ctypes.data, 0
        self._filling: dict[int, Segment] = {}  # by width
        self._clock, self._read = itertools.count(), kernel(kernels.read)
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
        found = np.empty(len(keys), np.int64)
        lookup = index.address, index.buckets, self._zones_address, keys.ctypes.data, len(keys), found.ctypes.data
        result = self._read(*lookup, out.ctypes.data, out.shape[1], self._chill)
        if result < 0:
            raise damaged(self.segment_at(~result >> ZONE_BITS).path, "the checksum of a row is wrong")
        self._chill = result
        return found != MISSING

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
        first, count = segment.first + segment.writer.rows, segment.writer.append(keys, records)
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
        self._zones[segment.zones] = 0
        self.segments.remove(segment)
        _delete_unless_committed(segment)

    def abandon(self) -> None:
        """Deletes what was written since the last commit. The log must not be used again."""
        for segment in self.segments:
            _delete_unless_committed(segment)

    def are_live(self, keys: np.ndarray, locations: np.ndarray) -> np.ndarray:
        return self._index.find(keys) == locations

    def live_rows(self, segment: Segment | None = None) -> int:
        return int(self._zones["live"][segment.zones if segment else slice(self._zones_used)].sum())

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
        segment = Segment(path, width, zones, Mapping(path, rows * stride_of(width), self._inherited))
        self._zones[zones] = segment.mapping.address - segment.first * stride_of(width), width, salt_of(path), 0, 0
        self._zones_used = max(self._zones_used, zones.stop)
        self.segments.append(segment)
        return segment

    def _seal(self, segment: Segment) -> None:
        # Replaced entries are marked, so that the order of sealing settles which of a key's entries is the newest,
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
