"""A module's caches behind one interface: the one over stores, and a GPU's over pinned host memory."""

import contextlib
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank.cache.pins import Pins
from embank.cache.prefetches import MAX_DEPTH, Prefetch, Prefetches
from embank.cache.settings import Cache, CacheStats, Counters
from embank.cache.stored import StoredCache
from embank.errors import UsageError
from embank.kernels import Backend
from embank.kernels.arrays import Layout
from embank.origins import Origin
from embank.stores.metadata import StoredTable, width_of
from embank.stores.record_store import RecordStore
from embank.table import Table

if TYPE_CHECKING:
    from embank.cache.device import DeviceCache, Ticket

_MAX_SLOTS = 2**30  # in one pool


@dataclass(eq=False, slots=True)
class Claim:
    """A batch whose rows are pinned in the caches.

    Attributes:
        pins: Its hold on the cache over stores.
        ticket: Its hold on a GPU's cache.
        source: Layout, ids, offsets and weights, to claim it again once the tables have left `version`.
    """

    pins: Pins | None
    ticket: "Ticket | None"
    source: tuple[Layout, Tensor, Tensor, Tensor | None] | None = None
    version: int = 0

    def slots(self, ids: Tensor) -> Tensor:
        """What the kernels take for `ids`."""
        return self.pins.slots if self.pins else ids

    def remember(self, version: int, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> None:
        """Keeps the batch as `source`. Nobody may change these arrays afterwards."""
        if self.pins:
            self.source, self.version = (layout, ids, offsets, weights), version


class _Tally:
    def __init__(self, stats: CacheStats) -> None:
        self.last, self.total = stats.last, stats.total + Counters()
        self.last_on_device: Tensor | None = None
        self._lock = threading.Lock()

    def add(self, counters: Counters) -> None:
        with self._lock:
            self.total += counters

    def add_stall(self, seconds: float) -> None:
        with self._lock:
            self.total.stalled += seconds


class Caches:
    """The caches for one arrangement of columns. When that changes, a new one is built and takes over the `stats`."""

    def __init__(
        self,
        settings: Cache,
        backend: Backend,
        device: torch.device,
        tables: Sequence[Table],
        stored: Mapping[int, tuple[RecordStore, StoredTable]],
        pinned: Mapping[int, Sequence[Tensor]],
        stats: CacheStats,
        lock: Any,
    ) -> None:
        self._device, self._tally, self._prefetches = device, _Tally(stats), Prefetches()
        alike: dict[Any, list[int]] = defaultdict(list)
        widths = {table: width_of(entry.fields) for table, (_, entry) in stored.items()}
        for table, (shelf, entry) in stored.items():
            alike[shelf, entry.kind].append(table)
        for table, columns in pinned.items():
            alike[tuple(column[0].nbytes for column in columns)].append(table)
            widths[table] = sum(column[0].nbytes for column in columns)
        groups = [([tables[table] for table in members], widths[members[0]]) for members in alike.values()]
        pools = list(zip(alike.values(), _capacities(settings.size, groups), strict=True))
        rows, by_uses = [table.rows for table in tables], settings.policy == "lfu"
        self.stored: StoredCache | None = None
        self.on_device: DeviceCache | None = None
        if stored:
            own = [(stored[m[0]][0], {t: stored[t][1] for t in m}, size) for m, size in pools if m[0] in stored]
            self.stored = StoredCache(backend, device, rows, own, by_uses, lock)
        if pinned:
            from embank.cache import device as gpu  # which imports Triton

            theirs = [({t: pinned[t] for t in members}, size) for members, size in pools if members[0] in pinned]
            self.on_device = gpu.DeviceCache(device, rows, theirs, by_uses)
        self.still: Any = self.stored.still if self.stored else contextlib.nullcontext()

    @property
    def moves(self) -> int:
        return self.stored.moves if self.stored else 0

    @property
    def expects_a_batch(self) -> bool:
        return bool(self._prefetches.waiting)

    def describe(self, table: int, record: np.void, names: Sequence[str]) -> None:
        """Points a `TABLE` record at the cache's columns, given by name."""
        if self.stored and table in self.stored.pool_of:
            columns = self.stored.pool_of[table].columns
            record["rows"], record["ids"] = columns.slots, columns.ids.data_ptr()
            record["columns"][: len(names)] = [columns.arrays[name].data_ptr() for name in names]
            record["strides"][: len(names)] = [columns.arrays[name].stride(0) for name in names]
        elif self.on_device:
            for field in ("first_key", "directory", "sets", "cached"):
                record[field] = self.on_device.records[table][field]

    def by_id(self, table: int, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Turns the kernels' pinned `rows` of a table back into ids, and puts them and their `values` in order."""
        if not self.stored or table not in self.stored.pool_of:
            return rows, values
        ids, order = self.stored.pool_of[table].columns.ids[rows].sort()
        return ids, values[order]

    def held(self) -> object:
        return self.on_device, [pool.columns for pool in self.stored.pools] if self.stored else None

    def prefetch(self, form: Any, layout: Layout, ids: Tensor, offsets: Tensor, origin: Origin, strict: bool) -> None:
        """Starts to fetch a batch's rows. Nobody may change `ids` and `offsets` afterwards."""
        self._prefetches.tidy(MAX_DEPTH - 1)
        counters, ticket = self._begin(layout, ids, offsets)
        pins = None
        if stored := self.stored:
            if ids.is_cuda:
                stored.follow()
            pins = stored.in_background(
                partial(_claim, stored, self._tally, (layout, ids, offsets, strict), counters, stored.failures)
            )
        self._prefetches.add(Prefetch(weakref.ref(origin), origin.snapshot(), form, counters, pins, ticket))

    def claim(
        self, form: Any, layout: Layout, ids: Tensor, offsets: Tensor, origin: Origin | None, strict: bool
    ) -> Claim:
        """Pins a batch's rows for its forward pass. It waits for the batch's prefetch, or fetches them now.

        If the id maps have changed since the prefetch, it claims again while that still holds its rows, and so fetches
        only the others.
        """
        prefetch = self._prefetches.take(origin, form) if self._prefetches.waiting else None
        current = prefetch if prefetch and prefetch.form == form else None
        counters, ticket = (current.counters, current.ticket) if current else self._begin(layout, ids, offsets)
        pins = None
        if self.stored:
            start = time.perf_counter()
            if prefetch and prefetch.pins:
                pins = prefetch.pins.result()
            if not (current and current.pins):
                self.stored.follow()
                pins = _claim(self.stored, self._tally, (layout, ids, offsets, strict), counters, self.stored.failures)
            counters.stalled += (seconds := time.perf_counter() - start)
            self._tally.add_stall(seconds)
        if self.on_device and ticket:
            self.on_device.wait(ticket, counters)
        return Claim(pins, ticket)

    def claim_again(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Claim:
        """Pins the rows of a batch that has passed its lookup. Only rows in stores still need that."""
        if not self.stored:
            return Claim(None, None)
        self.stored.follow()
        pins = self.stored.claim(layout, ids, offsets, False, counters := Counters(), self.stored.failures)
        self._tally.add(counters.traffic())
        return Claim(pins, None)

    def looked_up(self, claim: Claim) -> None:
        """Call it after the launch of a claim's lookup."""
        if self.stored:
            self.stored.follow()
        if self.on_device and claim.ticket:
            self.on_device.looked_up(claim.ticket)

    @contextlib.contextmanager
    def using(self, changing: bool) -> Iterator[None]:
        """A context for kernels that read the rows of claimed batches or, if `changing`, update them."""
        with self.still, self.on_device.alone(changing) if self.on_device else contextlib.nullcontext():
            try:
                yield
            finally:
                if self.stored:
                    self.stored.follow()

    def empty_device(self) -> None:
        """Writes a GPU's cache back and empties it."""
        if self.on_device:
            self._prefetches.tidy(0)
            self.on_device.empty()

    def stats(self) -> CacheStats:
        """The counters, once the prefetches so far have ended."""
        tally, total, last = self._tally, Counters(), Counters()
        if self.stored:
            self.stored.wait()
            total += self.stored.traffic
        if self.on_device:
            total += self.on_device.counters()
            last = last if tally.last_on_device is None else self.on_device.counters(tally.last_on_device)
        return CacheStats(tally.last + last, tally.total + total)

    def total_so_far(self) -> Counters:
        """The total without the prefetches under way. It takes no lock, so any thread may call it."""
        total = self._tally.total + (self.stored.traffic if self.stored else Counters())
        return total + self.on_device.total_so_far() if self.on_device else total

    def reset_stats(self) -> None:
        if self.stored:
            self.stored.wait()
            self.stored.traffic = Counters()
        if self.on_device:
            self.on_device.reset()
        self._tally.last, self._tally.total, self._tally.last_on_device = Counters(), Counters(), None

    def close(self) -> None:
        """Stops all prefetches. It writes nothing back."""
        self._prefetches.tidy(0)
        if self.stored:
            self.stored.close()

    def _begin(self, layout: Layout, ids: Tensor, offsets: Tensor) -> tuple[Counters, "Ticket | None"]:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UsageError("a CUDA graph cannot hold a lookup through a cache")
        counters = Counters(1, ids.numel())
        if not self.stored:  # with stores, `_claim` adds them
            self._tally.add(counters)
        ticket = self.on_device.claim(layout, ids, offsets) if self.on_device else None
        self._tally.last, self._tally.last_on_device = counters, ticket.counts if ticket else None
        return counters, ticket


def _claim(
    stored: StoredCache, tally: _Tally, batch: tuple[Layout, Tensor, Tensor, bool], counters: Counters, failures: int
) -> Pins:
    try:
        return stored.claim(*batch, counters, failures)
    finally:
        tally.add(counters)


def _capacities(size: int, pools: Sequence[tuple[Sequence[Table], int]]) -> list[int]:
    """Rows for each pool of tables and its bytes per row: as many for every feature, unless a pool fits whole."""
    features = [sum(len(table.poolings) for table in tables) for tables, _ in pools]
    whole = [min(sum(table.rows for table in tables), _MAX_SLOTS) for tables, _ in pools]
    demand, result = sum(count * width for count, (_, width) in zip(features, pools, strict=True)), [0] * len(pools)
    for pool in sorted(range(len(pools)), key=lambda pool: whole[pool] / features[pool]):
        result[pool] = min(whole[pool], size * features[pool] // demand)
        size, demand = size - result[pool] * pools[pool][1], demand - features[pool] * pools[pool][1]
    return result
