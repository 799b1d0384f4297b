"""The slots of the cache over stores: a fully associative pool for each store's tables of one shape."""

from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch

from embank._util.threads import thread_count
from embank.cache.id_set import IdSet
from embank.cache.settings import Counters
from embank.kernels import Backend, allocate, cpu
from embank.kernels.arrays import HALF_LIFE_BITS, ID_MASK
from embank.stores.metadata import Field, StoredTable, chunks, spans, width_of
from embank.stores.record_store import RecordStore

_SAMPLE, _LEAST_SAMPLE = 8, 1024  # slots ranked for each row that is evicted, and the fewest in all
_NEVER = np.iinfo(np.int64).max
_KEEP_SCRATCH = 64  # fetches for which empty scratch slots are kept

# Lists of slots, each with its pool. A list starts with its length, which unpinning sets to 0.
Pinned = list[tuple["Pool", np.ndarray]]


class Misses(NamedTuple):
    """The position and key of each id whose row was not in `pool`, and its count of `admissions` at the time."""

    pool: "Pool"
    positions: np.ndarray
    keys: np.ndarray
    admissions: int


class Pool:
    """Cache slots for tables of one store and shape, with the directory from a row's key to its slot.

    Slots from `capacity` on are scratch: they hold rows only while every other slot is pinned.
    Calls must come one at a time. One that fails leaves every row either here or in the store.
    """

    def __init__(
        self,
        store: RecordStore,
        members: dict[int, StoredTable],
        table_count: int,
        capacity: int,
        by_uses: bool,
        backend: Backend,
        moving: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.store, self.members, self.capacity = store, members, capacity
        self.fields = next(iter(members.values())).fields
        self.width, self._by_uses, self._backend, self._moving = width_of(self.fields), by_uses, backend, moving
        self._members = np.zeros(table_count, cpu.slots.MEMBER)
        for table, member in members.items():
            self._members["rows"][table], self._members["first_key"][table] = member.rows, member.first_key
        self._index, self._stamp, self._filled, self._hand, self.in_scratch = cpu.Index(), 0, 0, 0, 0
        self.memory = SlotMemory(backend, self.fields, max(capacity, 1))
        self._states, self._keys = _directory(self.memory.slots)
        self._keys[capacity:] = -1
        self._missed, self._tables = np.empty((2, 0), np.int64), frozenset(members)
        self._scratch_until, self.admissions = _NEVER, 0
        self.changed: IdSet | None = None  # if changes are recorded: the keys of trained rows that have left

    def pin_hits(self, call: array, id_count: int, pinned: Pinned, counters: Counters) -> tuple[int, Misses | None]:
        """Finds and pins the rows that are here. Returns the count of bad ids or `BAD_OFFSETS`, and the misses."""
        if id_count > self._missed.shape[1]:
            self._missed = np.empty((2, id_count + id_count // 4), np.int64)
        hits, missed = np.empty(id_count + 2, np.int32), self._missed
        hits[0], self._stamp = 0, self._stamp + 1
        pinned.append((self, hits))  # before the kernel fills it, so that no interrupt can come between pin and record
        directory = self._index.address, self._index.buckets, self._states.ctypes.data, self._stamp
        results = hits.ctypes.data, (first := missed.ctypes.data), first + missed.strides[0]
        job = array("q", (*directory, self._members.ctypes.data, len(self._members), *results, 0, 0))
        bad = cpu.entry(cpu.slots.acquire)(call.buffer_info()[0], job.buffer_info()[0], thread_count())
        counters.unique += job[-2]
        if not (count := job[-1]):
            return bad, None
        return bad, Misses(self, missed[0, :count].copy(), missed[1, :count].copy(), self.admissions)

    def pin(self, keys: np.ndarray, pinned: Pinned) -> np.ndarray:
        """The slot of each of distinct `keys`, or -1. It pins those that it finds."""
        slots = self._index.find(keys)
        self._pin_slots(slots[slots >= 0], pinned)
        return slots

    def admit(self, keys: np.ndarray, rows: np.ndarray, pinned: Pinned, counters: Counters) -> np.ndarray:
        """Takes in rows from the store, pins them, and returns their slots."""
        slots = self._choose(len(keys))
        self._write_back(slots[slots < self._filled], counters)
        self.memory.put(slots, rows, keys & ID_MASK)
        self._enter(keys, slots, counters)
        self._pin_slots(slots, pinned)
        counters.bytes_read += len(keys) * self.width
        return slots

    def release(self, slots: np.ndarray, unpin: bool, trained: frozenset[int]) -> None:
        """Marks the listed slots of `trained` tables as dirty and, with `unpin`, unpins the whole list."""
        numbers = None
        if (dirty := not trained.isdisjoint(self.members)) and not trained >= self._tables:
            numbers = np.zeros(len(self.store.tables), np.uint8)
            numbers[[self.members[table].number for table in trained & self._tables]] = 1
        arrays = (0, 0) if numbers is None else (self._keys.ctypes.data, numbers.ctypes.data)
        threads = min(thread_count(), len(self.members))  # as in `pin_hits`, so that each core finds its own lines
        cpu.entry(cpu.slots.release)(self._states.ctypes.data, slots.ctypes.data, unpin, dirty, *arrays, threads)

    @property
    def wants_tidying(self) -> bool:
        return bool(self.in_scratch) or self._stamp > self._scratch_until

    def tidy(self, counters: Counters) -> None:
        """Sends scratch rows that are no longer pinned to the store, and frees scratch that has long been empty."""
        if self.in_scratch:
            scratch = slice(self.capacity, None)
            idle = self.capacity + np.flatnonzero((self._keys[scratch] >= 0) & (self._states["pins"][scratch] == 0))
            self._write_back(idle, counters)
            self._forget(idle)
            self._keys[idle], self.in_scratch = -1, self.in_scratch - len(idle)
        elif self._stamp > self._scratch_until:
            self._resize(max(self.capacity, 1))
            self._scratch_until = _NEVER

    def flush(self, counters: Counters) -> None:
        dirty = self._states["dirty"]
        self._write_back(np.flatnonzero(dirty[: self._filled]), counters)
        self._write_back(self.capacity + np.flatnonzero(dirty[self.capacity :]), counters)

    def read(self, keys: np.ndarray) -> np.ndarray:
        """The current rows of sorted `keys`. It admits none of them."""
        slots, rows = self._index.find(keys), np.empty((len(keys), self.width), np.uint8)
        here, away = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        if len(here):
            cpu.copy_rows(rows, here, self.memory.get(slots[here], np.empty((len(here), self.width), np.uint8)), None)
        if len(away):
            cpu.copy_rows(rows, away, self.store.read(keys[away]), None)
        return rows

    def write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Replaces rows wherever they are now, so that every lease sees them."""
        slots = self._index.find(keys)
        here, away = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        if len(away):
            records, room = self.store.blank(len(away), self.width)
            cpu.copy_rows(room, None, rows, away)
            self.store.write(keys[away], records)
        if len(here):
            self.memory.put(slots[here], rows[here], keys[here] & ID_MASK)
            self._states["dirty"][slots[here]] = True

    def prepare_write(self, keys: np.ndarray, rows: np.ndarray, counters: Counters) -> Callable[[], None]:
        """Makes room here for new values of these rows. The call that it returns puts them in, and cannot fail."""
        slots = self._index.find(keys)
        here, away = slots[slots >= 0], np.flatnonzero(slots < 0)
        self._states["pins"][here] += 1
        try:
            slots[away] = new = self._choose(len(away))
        finally:
            self._states["pins"][here] -= 1
        self._write_back(new[new < self._filled], counters)

        def finish() -> None:
            self.memory.put(slots, rows, keys & ID_MASK)
            self._enter(keys[away], new, counters)
            self._states["dirty"][slots] = True

        return finish

    def take_changed(self) -> np.ndarray:
        """The sorted keys of the rows that were trained since the last call."""
        assert self.changed
        flags = self._states["changed"]
        slots = np.append(np.flatnonzero(flags[: self._filled]), self.capacity + np.flatnonzero(flags[self.capacity :]))
        self._note_changed(slots)
        keys, self.changed = self.changed.sorted(), IdSet()
        return keys

    def _note_changed(self, slots: np.ndarray) -> None:
        if self.changed is not None:
            self.changed.add(self._keys[slots[self._states["changed"][slots]]])
        self._states["changed"][slots] = False

    def _enter(self, keys: np.ndarray, slots: np.ndarray, counters: Counters) -> None:
        """Gives `keys` the slots that `_choose` found, whose rows are clean."""
        victims, scratch = slots[slots < self._filled], int(np.count_nonzero(slots >= self.capacity))
        self._forget(victims)
        self._index.put(keys, slots)
        self._keys[slots], self._states[slots] = keys, np.array((self._stamp, 0, 1, False, False), cpu.slots.SLOT)
        self._filled += len(keys) - len(victims) - scratch
        self.in_scratch += scratch
        self.admissions += 1
        counters.evictions += len(victims)

    def _pin_slots(self, slots: np.ndarray, pinned: Pinned) -> None:
        pinned.append((self, np.concatenate([[len(slots)], slots], dtype=np.int32)))
        self._states["pins"][slots] += 1

    def _forget(self, slots: np.ndarray) -> None:
        self._note_changed(slots)
        self._index.remove(self._keys[slots])

    def _write_back(self, slots: np.ndarray, counters: Counters) -> None:
        slots = slots[self._states["dirty"][slots]]
        for span in chunks(len(slots), self.width):
            records, rows = self.store.blank(span.stop - span.start, self.width)
            self.memory.get(slots[span], rows)
            self.store.write(self._keys[slots[span]], records)
            self._states["dirty"][slots[span]] = False
            counters.bytes_written += len(rows) * self.width

    def _choose(self, count: int) -> np.ndarray:
        """Slots for `count` new rows: unused ones, then victims', then scratch."""
        unused = np.arange(self._filled, min(self._filled + count, self.capacity))
        victims = self._victims(count - len(unused)) if count > len(unused) else unused[:0]
        left = count - len(unused) - len(victims)
        self._index.reserve(int(1.6 * (self._index.count + len(unused) + left)))  # at half load, few keys are passed on
        return np.concatenate([unused, victims, self._scratch(left) if left else unused[:0]])

    def _victims(self, count: int) -> np.ndarray:
        """Up to `count` unpinned slots to evict: the coldest of a sample, which moves round the pool as in CLOCK."""
        size = max(_SAMPLE * count, _LEAST_SAMPLE)
        while True:
            size = min(size, self._filled)
            start = self._hand if self._hand + size <= self._filled else self._filled - size
            states = self._states[start : start + size]
            ranks = states["stamp"].copy()
            if self._by_uses:  # a count halves for each long spell without use, so that once-hot rows leave too
                ranks |= (states["uses"] >> ((self._stamp - ranks) >> HALF_LIFE_BITS)) << 46
            ranks[states["pins"] > 0] = _NEVER
            coldest = np.argpartition(ranks, count - 1)[:count] if count < size else np.arange(size)
            coldest = coldest[ranks[coldest] < _NEVER]
            if len(coldest) == count or size == self._filled:
                self._hand = start + size if start + size < self._filled else 0
                return start + coldest
            size *= 2

    def _scratch(self, count: int) -> np.ndarray:
        if (needed := self.in_scratch + count) > self.memory.slots - self.capacity:
            # Copying costs no more than the fetch does, since here the pinned rows outnumber the cache's own.
            self._resize(self.capacity + needed + needed // 2)
        self._scratch_until = self._stamp + _KEEP_SCRATCH
        return self.capacity + np.flatnonzero(self._keys[self.capacity :] < 0)[:count]

    def _resize(self, slots: int) -> None:
        kept, (states, keys) = min(slots, self.memory.slots), _directory(slots)
        states[:kept], keys[:kept], keys[kept:] = self._states[:kept], self._keys[:kept], -1
        with self._moving():
            self.memory, self._states, self._keys = self.memory.resized(slots), states, keys


def _directory(slots: int) -> tuple[np.ndarray, np.ndarray]:
    return cpu.zeros(slots * cpu.slots.SLOT.itemsize).view(cpu.slots.SLOT), cpu.zeros(slots * 8).view(np.int64)


class SlotMemory:
    """A pool's memory on the compute device: an array for each column, and `rows`, the row that each slot holds."""

    def __init__(self, backend: Backend, fields: tuple[Field, ...], slots: int) -> None:
        self.slots, self._backend, self._fields, self._spans = slots, backend, fields, spans(fields)
        shapes = [((slots, field.size), torch.uint8) for field in fields]
        *arrays, self.rows = allocate(backend, [*shapes, ((slots,), torch.int64)])
        self.arrays = dict(zip(self._spans, arrays, strict=True))
        self._on_host = [column.numpy() for column in arrays] if self.rows.is_cpu else None

    def get(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Fills `values` with the bytes of these slots, and returns it."""
        if self._on_host:
            for column, span in zip(self._on_host, self._spans.values(), strict=True):
                cpu.copy_rows(values[:, span], None, column, slots)
        else:
            indices = torch.from_numpy(slots).to(self.rows.device)
            joined = torch.cat([column.index_select(0, indices) for column in self.arrays.values()], 1)
            cpu.copy_rows(values, None, self._staging(values).copy_(joined).numpy(), None)
        return values

    def put(self, slots: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
        if self._on_host:
            for column, span in zip(self._on_host, self._spans.values(), strict=True):
                cpu.copy_rows(column, slots, values[:, span], None)
            self.rows.numpy()[slots] = rows
        else:
            device, staged = self.rows.device, self._staging(values)
            cpu.copy_rows(staged.numpy(), None, values, None)
            (indices, there), joined = torch.from_numpy(np.stack([slots, rows])).to(device), staged.to(device)
            for name, tensor in self.arrays.items():
                tensor.index_copy_(0, indices, joined[:, self._spans[name]])
            self.rows.index_copy_(0, indices, there)

    def resized(self, slots: int) -> "SlotMemory":
        new, kept = SlotMemory(self._backend, self._fields, slots), min(slots, self.slots)
        for target, source in zip([*new.arrays.values(), new.rows], [*self.arrays.values(), self.rows], strict=True):
            if self._on_host:
                target.numpy()[:kept] = source.numpy()[:kept]  # torch would start a second team of threads
            else:
                target[:kept] = source[:kept]
        return new

    def _staging(self, values: np.ndarray) -> torch.Tensor:
        return torch.empty(values.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
