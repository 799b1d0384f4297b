"""The cache over host memory. The GPU keeps its directory and moves the rows, so the host never waits.

Every lease has a number, and a slot is pinned while its stamp is that of the oldest live lease or later. A row that
finds no slot stays in host memory, where kernels use it. An update finds each row anew, so only the addresses
that lookups were given can go stale, and those are renewed after each step.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import new_lock, signals_deferred
from embank.cache.lease import MAX_DEPTH, Lease
from embank.cache.settings import CacheStats, Counters
from embank.kernels.arrays import ID_BITS, SEGMENT, TABLE, Layout
from embank.kernels.gpu import cache as kernels
from embank.kernels.gpu.cache import MOVE, PLANES, WAYS, move
from embank.kernels.gpu.common import blocks, top_step
from embank.kernels.gpu.streams import OnDevice, Streams, Upload

_IDS, _MISSES = 128, 16  # for one program that searches the directory, and for one that chooses slots
_PROGRAMS = 1024  # that share a list: rows in flight to hide the link's latency, against room for the model
_EXCHANGED = 1 << 20  # keys at a time, which bounds their list of moves
_NEVER_FREE = 2**62


class DeviceCache:
    """The `RowCache` over host memory: a set-associative cache that a GPU fills by itself.

    Args:
        rows: How many every table of the module has.
        pools: For each pool, the columns of its tables, and how many of their rows may be on the device.
        policy: `LRU`, `LFU` or `LRFU`.
    """

    def __init__(
        self,
        device: torch.device,
        rows: Sequence[int],
        pools: Sequence[tuple[Mapping[int, Sequence[Tensor]], int]],
        policy: int,
    ) -> None:
        self._device, self._policy, self._streams = device, policy, Streams(device)
        self._records, self._held = np.zeros(len(rows), TABLE), list[object]([pools])
        self._records["rows"], self._records["first_key"] = rows, np.arange(len(rows)) << ID_BITS
        with torch.inference_mode(False):
            self._directories = [self._add_pool(members, capacity) for members, capacity in pools]
            self._total = torch.zeros(kernels.COUNTERS, dtype=torch.int64, device=device)
        self._upload, self._tables = (upload := Upload(device, self._records)), upload.parts[0]
        self._streams.share(upload)
        self._number, self._live, self._lock = 0, weakref.WeakSet[Lease](), new_lock()
        self._stalls: deque[tuple[Any, Any, Counters]] = deque()
        self._used, self._stalled = False, 0.0
        self._last_counts: Tensor | None = None

    def _add_pool(self, members: Mapping[int, Sequence[Tensor]], capacity: int) -> Tensor:
        sets = max(1, capacity // WAYS.value)
        slots, tables = min(capacity, sets * WAYS.value), list(members)
        directory = torch.zeros(PLANES, sets * WAYS.value, dtype=torch.int64, device=self._device)
        directory[0], directory[1, slots:] = -1, _NEVER_FREE
        strides = [column.stride(0) * column.itemsize for column in members[tables[0]]]
        cached = [torch.empty(max(slots, 1) * stride, dtype=torch.uint8, device=self._device) for stride in strides]
        for tensor in (directory, *cached):
            self._streams.lend(tensor)
        self._held.append(cached)
        records, count = self._records, len(strides)
        records["directory"][tables], records["sets"][tables] = directory.data_ptr(), sets
        records["strides"][tables, :count], records["cached"][tables, :count] = strides, [c.data_ptr() for c in cached]
        records["columns"][tables, :count] = [[column.data_ptr() for column in members[table]] for table in tables]
        return directory

    def fetch(
        self, lease: Lease, layout: Layout, rows: Tensor, offsets: Tensor, strict: bool, background: bool
    ) -> None:
        """It always works on a side stream, and leaves bad rows for the lookup to report."""
        segments = self._segments(layout)
        with self._lock, self._aside(segments):
            ids, offsets = (self._streams.lend(array).to(self._device, non_blocking=True) for array in (rows, offsets))
            self._number, self._used = self._number + 1, True
            for old in [one for one in self._live if one.looked_up and one.number < self._number - MAX_DEPTH]:
                self._live.remove(old)  # no step has come, and its pins only save time
            oldest, count = min((one.number for one in self._live), default=self._number), ids.numel()
            keys, addresses, counts = self._words(count), self._words(count), torch.zeros_like(self._total)
            if count and (spans := segments.parts[0].nbytes // SEGMENT.itemsize):
                cells = self._words(4 * top_step(count + 1)).fill_(-1)
                listed, moves = self._words(count), self._words(count * MOVE.value)
                arrays = keys, addresses, ids, offsets, *segments.parts, self._tables, cells, listed, counts
                integers = self._number, count, spans, top_step(spans), len(cells) - 1
                kernels.probe(blocks(count, _IDS), arrays, integers, _IDS)
                programs, lists = min(_PROGRAMS, blocks(count, _MISSES)), (moves, cells, listed, self._tables, counts)
                with signals_deferred():  # the directory changes before the rows do
                    kernels.admit(programs, lists, (self._number, oldest), self._policy, _MISSES, warps=1)
                    self._move(moves, counts[kernels.MISSES.value :], counts)
                kernels.resolve(blocks(count, _IDS), (keys, addresses, self._tables, counts), (count,), True, _IDS)
                self._total.add_(counts)
            lease.number, lease.keys, lease.addresses = self._number, keys, addresses
            lease.counts = self._last_counts = counts
            lease.ready = self._streams.mark()
            self._live.add(lease)

    def wait(self, lease: Lease) -> None:
        """Has the caller's stream wait, and not the host."""
        self._stall(lease.ready, lease.counters)

    def _stall(self, event: Any, counters: Counters) -> None:
        if event and not event.query():
            stream, (start, end) = torch.cuda.current_stream(self._device), (torch.cuda.Event(True) for _ in range(2))
            start.record(stream)
            stream.wait_event(event)
            end.record(stream)
            with self._lock:
                self._stalls.append((start, end, counters))
                self._count_stalls()

    def looked_up(self, lease: Lease) -> None:
        lease.looked_up = True
        if self._device.type == "cuda":
            self._streams.follow(torch.accelerator.current_stream(self._device))

    @contextlib.contextmanager
    def using(self, changing: bool) -> Iterator[None]:
        """A context in which the caller's stream may search the directory and, if `changing`, write to rows."""
        with self._lock, OnDevice(self._streams, self._upload) as here:
            if changing:  # a step must not meet a later batch's fetch
                self._stall(self._streams.mark(), Counters())
            else:
                here.wait_for(self._streams.mark())
            try:
                yield
            finally:
                for lease in list(self._live) if changing else ():
                    if lease.looked_up:
                        self._live.remove(lease)
                    elif count := len(lease.keys):
                        arrays = lease.keys, lease.addresses, self._tables, lease.counts
                        kernels.resolve(blocks(count, _IDS), arrays, (count,), False, _IDS)
                self._streams.follow(here.stream)

    def describe(self, table: int, record: np.void, columns: Sequence[str]) -> None:
        if self._records["sets"][table]:
            for field in ("first_key", "directory", "sets", "cached"):
                record[field] = self._records[table][field]

    def memory(self) -> object:
        return self

    def exchange(self, keys: Tensor, to_host: bool) -> None:
        """Writes the dirty cached rows among distinct `keys` to the host, or else rereads all from it."""
        with self.using(changing=False), signals_deferred():
            for some in keys.split(_EXCHANGED) if len(keys) else ():
                moves, length = self._words(len(some) * MOVE.value), self._words(1).zero_()
                kernels.select(
                    blocks(len(some), _IDS), (moves, length, some, self._tables), (len(some),), to_host, _IDS
                )
                self._move(moves, length, self._total)

    def empty(self) -> None:
        """Writes every dirty row back, and forgets all rows and leases."""
        with self._lock:
            for directory in self._directories if self._used else ():
                self.exchange(directory[0], to_host=True)
                directory[0], directory[2] = -1, 0
                directory[1].masked_fill_(directory[1] < _NEVER_FREE, 0)
            self._used = False
            self._live.clear()

    def stats(self) -> CacheStats:
        with self._lock:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            self._count_stalls()
            last = Counters() if self._last_counts is None else Counters(0, 0, *self._last_counts.tolist())
            return CacheStats(last, self.total_so_far())

    def total_so_far(self) -> Counters:
        return replace(Counters(0, 0, *self._total.tolist()), stalled=self._stalled)

    def reset_stats(self) -> None:
        with self.using(changing=False):
            self._total.zero_()
            self._stalls.clear()
            self._stalled, self._last_counts = 0.0, None

    def close(self) -> None:
        """No fetch outlasts its call on the host."""

    def _move(self, moves: Tensor, length: Tensor, counts: Tensor) -> None:
        """Only the device knows the list's `length`, so programs stride over it."""
        programs = min(_PROGRAMS, blocks(len(moves) // MOVE.value, 4))
        move(programs, (moves, length, self._tables, counts[kernels.TRAFFIC.value :]), (), warps=1)

    def _words(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int64, device=self._device)

    def _count_stalls(self) -> None:
        while self._stalls and self._stalls[0][1].query():
            start, end, counters = self._stalls.popleft()
            counters.stalled += (seconds := start.elapsed_time(end) / 1e3)
            self._stalled += seconds

    def _segments(self, layout: Layout) -> Upload:
        """The segments of cached tables in the batch's order, and their first bags."""
        prepared = layout.prepared = layout.prepared or {}
        if "cached" not in prepared:
            own = np.sort(layout.segments[self._records["sets"][layout.segments["table"]] > 0], order="first_bag")
            prepared["cached"] = Upload(self._device, own, own["first_bag"])
            self._streams.share(prepared["cached"])
        return prepared["cached"]

    @contextlib.contextmanager
    def _aside(self, upload: Upload) -> Iterator[None]:
        with OnDevice(self._streams, self._upload, upload) as here:
            self._streams.follow(here.stream)
            self._streams.switch()
            try:
                yield
            finally:
                self._streams.switch(here.stream)
