"""The slots of the cache over stores: a fully associative pool for each store's tables of one shape."""

import weakref
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from embank._util.threads import new_lock, thread_count
from embank.cache.id_set import IdSet
from embank.cache.settings import Counters
from embank.kernels import Backend, allocate, cpu
from embank.kernels.arrays import ID_MASK, MAX_COLUMNS
from embank.stores.metadata import Field, StoredTable, chunks, spans, width_of
from embank.stores.record_store import RecordStore

_SAMPLE, _LEAST_SAMPLE = 8, 1024  # slots ranked for each row that is evicted, and the fewest in all
_NEVER = np.iinfo(np.int64).max
_KEEP_SCRATCH = 64  # fetches for which empty scratch slots are kept

# Lists of slots, each with its pool. A list starts with its length, which unpinning sets to 0.
Pinned = list[tuple["Pool", np.ndarray]]


class Clock:
    """A counter that numbers a cache's fetches, and knows which are under way.

    A fetch writes its number, the stamp, to each slot that it uses. No slot with such a stamp is evicted, so a lookup
    that no backward pass follows needs no pins. Fetches that overlap may overwrite each other's stamps, so each also
    protects the stamps of all that were under way when it began.
    """

    def __init__(self) -> None:
        self.now, self._lock = 0, new_lock()
        self._under_way: dict[Any, tuple[int, int]] = {}  # the oldest stamp that it holds on to, and its own

    def begin(self, holder: object) -> int:
        """Returns the stamp of a new fetch, which lasts until `end`, or until `holder` is gone."""
        with self._lock:
            self.now = stamp = self.now + 1
            others = [*self._under_way.values()]
            oldest = min(own for _, own in others) if others else stamp
            self._under_way[weakref.ref(holder, self._under_way.pop)] = oldest, stamp
        return stamp

    def end(self, holder: object) -> None:
        self._under_way.pop(weakref.ref(holder), None)

    def oldest(self) -> int:
        """Slots with this stamp or a later one may be in use."""
        return min([*self._under_way.values()], default=(self.now + 1,))[0]


class Misses(NamedTuple):
    """A batch's search of one pool, which some ids have missed. `job` has its `CALL` and `SEARCH` records."""

    pool: "Pool"
    job: array
    keys: np.ndarray  # of the distinct rows that are wanted, grouped by table. It keeps the list of misses alive
    admissions: int  # the pool's count at the time


class Pool:
    """Cache slots for tables of one store and shape, with the directory from a row's key to its slot.

    Slots from `capacity` on are scratch: they hold rows only while every other slot is in use.
    Calls must come one at a time, except a `search` that pins nothing. One that fails leaves every row either here or
    in the store.
    """

    def __init__(
        self,
        store: RecordStore,
        members: dict[int, StoredTable],
        table_count: int,
        capacity: int,
        policy: int,
        backend: Backend,
        clock: Clock,
        moving: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.store, self.members, self.capacity = store, members, capacity
        self.fields = next(iter(members.values())).fields
        self.width, self._policy, self._clock, self._moving = width_of(self.fields), policy, clock, moving
        self._members = np.zeros(table_count, cpu.slots.MEMBER)
        for table, member in members.items():
            self._members[table] = member.rows, member.first_key
        self._in_order = np.array(sorted(members, key=lambda table: members[table].number))
        self._index, self._filled, self._hand, self.in_scratch = cpu.Index(), 0, 0, 0
        self.memory = SlotMemory(backend, self.fields, max(capacity, 1))
        self._states, self._keys = _directory(self.memory.slots)
        self._keys[capacity:] = -1
        self._tables, self._scratch_until, self.admissions = frozenset(members), _NEVER, 0
        self._search, self._part_words = cpu.entry(cpu.slots.search), cpu.slots.PART_WORDS * len(members)
        self.changed: IdSet | None = None  # if changes are recorded: the keys of trained rows that have left
        self._describe()

    def _describe(self) -> None:
        """Makes a new `POOL` record, which keeps its memory alive for a search that is still using it."""
        memory, index, record = self.memory, self._index, np.zeros((), cpu.slots.POOL)
        held = index.memory, self._states, self._keys, memory, record
        directory = index.address, index.buckets, memory.slots, *map(cpu.data_ptr, held[1:3]), self._policy
        tables = cpu.data_ptr(self._members), cpu.data_ptr(self._in_order), len(self._in_order)
        columns = [*memory.arrays.values()] if memory.rows.is_cpu else []
        unused = [0] * (MAX_COLUMNS - len(columns))
        addresses, sizes = [one.data_ptr() for one in columns], [one.shape[1] for one in columns]
        record[()] = *directory, *tables, memory.rows.data_ptr() if columns else 0, addresses + unused, sizes + unused
        self._record = record.ctypes.data, held

    def search(
        self, call: tuple[int, ...], id_count: int, stamp: int, pinned: Pinned | None
    ) -> tuple[int, int, Misses | None]:
        """Finds and stamps the rows that are here, and pins them if there is a list to add them to.

        Returns the count of bad ids or `BAD_OFFSETS`, that of the distinct rows found, and the misses.
        """
        hits_at, admissions, record = 0, self.admissions, self._record
        if pinned is not None:
            hits = np.empty(id_count + 2, np.int32)
            hits[0], hits_at = 0, cpu.data_ptr(hits)
            pinned.append((self, hits))  # before the kernel fills it, so no interrupt can come between pin and record
        scratch = np.empty(cpu.slots.MISS_WORDS * id_count + self._part_words, np.int64)
        job = array("q", (*call, stamp, hits_at, cpu.data_ptr(scratch), 0, 0, 0))
        bad = self._search(job.buffer_info()[0], record[0], thread_count())
        return bad, job[-3], Misses(self, job, scratch[: job[-1]], admissions) if job[-1] else None

    def resolve(self, misses: Misses, slots: np.ndarray, counters: Counters) -> None:
        """Completes a search, given the slot of each key that it wants."""
        kernel = cpu.entries(cpu.slots.resolve)[len(slots) <= cpu.FEW]
        counters.conflict_misses += kernel(misses.job.buffer_info()[0], cpu.data_ptr(slots), self.capacity)

    def admit(
        self, keys: np.ndarray, rows: np.ndarray, since: int, stamp: int, pinned: Pinned | None, counters: Counters
    ) -> np.ndarray:
        """Takes in rows that were not here after `since` admissions, and returns their slots. It may overwrite both."""
        found = None
        if since != self.admissions:  # another fetch has come in between, and may have brought some
            found, matrix = np.empty(len(keys), np.int64), (rows.ctypes.data, rows.strides[0], self.width)
            left = self._run(
                cpu.slots.find_again, len(keys), cpu.data_ptr(keys), len(keys), *matrix, cpu.data_ptr(found), stamp
            )
            if pinned is not None:
                pinned.append((self, _listed(here := found[found >= 0])))
                self._states["pins"][here] += 1
            keys, rows = keys[:left], rows[:left]
        slots = self._make_room(len(keys), counters)
        self._put(slots, rows, keys)
        if pinned is not None:
            pinned.append((self, _listed(slots)))
        counters.conflict_unique_misses += self._enter(keys, slots, stamp, pinned is not None, counters)
        counters.unique_misses += len(keys)
        counters.bytes_read += len(keys) * self.width
        if found is None:
            return slots
        self._run(cpu.slots.fill_in, len(found), cpu.data_ptr(found), len(found), cpu.data_ptr(slots))
        return found

    def _run(self, kernel: Any, rows: int, *arguments: int) -> int:
        """Runs a kernel that works on `rows` rows of this pool."""
        return cpu.entries(kernel)[rows <= cpu.FEW](self._record[0], *arguments)

    def release(self, slots: np.ndarray, unpin: bool, trained: frozenset[int]) -> None:
        """Marks the listed slots of `trained` tables as dirty and, with `unpin`, unpins the whole list."""
        numbers = None
        if (dirty := not trained.isdisjoint(self.members)) and not trained >= self._tables:
            numbers = np.zeros(len(self.store.tables), np.uint8)
            numbers[[self.members[table].number for table in trained & self._tables]] = 1
        arrays = (0, 0) if numbers is None else (cpu.data_ptr(self._keys), cpu.data_ptr(numbers))
        threads = min(thread_count(), len(self.members))  # as in `search`, so that each core finds its own lines
        cpu.entry(cpu.slots.release)(cpu.data_ptr(self._states), cpu.data_ptr(slots), unpin, dirty, *arrays, threads)

    @property
    def wants_tidying(self) -> bool:
        return self.in_scratch > 0 or self._clock.now > self._scratch_until

    def tidy(self, counters: Counters) -> None:
        """Sends scratch rows that are no longer in use to the store, and frees scratch that has long been empty."""
        if self.in_scratch:
            states, keys = self._states[self.capacity :], self._keys[self.capacity :]
            is_idle = (keys >= 0) & (states["pins"] == 0) & (states["stamp"] < self._clock.oldest())
            idle = self.capacity + np.flatnonzero(is_idle)
            self._write_back(idle, counters)
            self._note_changed(idle)
            self._index.remove(self._keys[idle])
            self._keys[idle], self.in_scratch = -1, self.in_scratch - len(idle)
        elif self._clock.now > self._scratch_until:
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
            cpu.copy_rows(rows, here, self._get(slots[here], np.empty((len(here), self.width), np.uint8)), None)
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
            self._put(slots[here], rows[here], keys[here])
            self._states["dirty"][slots[here]] = True

    def prepare_write(self, keys: np.ndarray, rows: np.ndarray, counters: Counters) -> Callable[[], None]:
        """Makes room here for new values of these rows. The call that it returns puts them in, and cannot fail."""
        slots = self._index.find(keys)
        here, away = slots[slots >= 0], np.flatnonzero(slots < 0)
        self._states["pins"][here] += 1
        try:
            slots[away] = new = self._make_room(len(away), counters)
        finally:
            self._states["pins"][here] -= 1

        def finish() -> None:
            self._put(slots, np.ascontiguousarray(rows), keys)
            self._enter(keys[away], new, self._clock.now, False, counters)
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

    def _get(self, slots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Fills `rows` with the bytes of these slots, and returns it."""
        if self.memory.is_on_host:
            self._move(slots, rows, 0)
        else:
            self.memory.download(slots, rows)
        return rows

    def _put(self, slots: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> None:
        if self.memory.is_on_host:
            self._move(slots, rows, cpu.data_ptr(keys))
        else:
            self.memory.upload(slots, rows, keys & ID_MASK)

    def _move(self, slots: np.ndarray, rows: np.ndarray, keys_at: int) -> None:
        matrix = rows.ctypes.data, rows.strides[0]
        self._run(cpu.slots.move, len(slots), cpu.data_ptr(slots), len(slots), *matrix, keys_at, thread_count())

    def _enter(self, keys: np.ndarray, slots: np.ndarray, stamp: int, pin: bool, counters: Counters) -> int:
        """Gives `keys` the slots that `_make_room` found. Returns how many of those are scratch."""
        count, filled = len(keys), self._filled
        unused = min(count, self.capacity - filled)
        scratch = int(np.count_nonzero(slots >= self.capacity)) if count and slots[-1] >= self.capacity else 0
        if self.changed is not None:
            self._note_changed(slots[unused : count - scratch])
        self._run(cpu.slots.enter, count, cpu.data_ptr(keys), cpu.data_ptr(slots), count, filled, stamp, pin)
        self._filled, self.in_scratch = filled + unused, self.in_scratch + scratch
        self._index.count += unused + scratch
        self.admissions += 1
        counters.evictions += count - unused - scratch
        return scratch

    def _write_back(self, slots: np.ndarray, counters: Counters, all_are_dirty: bool = False) -> None:
        dirty = self._states["dirty"]
        slots = slots if all_are_dirty else slots[dirty[slots]]
        for span in chunks(len(slots), self.width):
            records, rows = self.store.blank(span.stop - span.start, self.width)
            self._get(slots[span], rows)
            self.store.write(self._keys.take(slots[span]), records)
            dirty[slots[span]] = False
            counters.bytes_written += len(rows) * self.width

    def _make_room(self, count: int, counters: Counters) -> np.ndarray:
        """Clean slots for `count` new rows: unused ones, then victims', then scratch."""
        slots, unused = np.empty(count, np.int64), min(count, self.capacity - self._filled)
        if unused:
            slots[:unused] = np.arange(self._filled, self._filled + unused)
        victims, dirty = self._choose(slots[unused:]) if count > unused else (0, 0)
        if (added := count - victims) and self._index.reserve(int(1.6 * (self._index.count + added))):
            self._describe()  # at half load, few keys are passed on
        if added > unused:
            slots[unused + victims :] = self._scratch(added - unused)
        if dirty:
            self._write_back(slots[unused : unused + victims], counters, dirty == victims)
        return slots

    def _choose(self, victims: np.ndarray) -> tuple[int, int]:
        """Fills `victims` with the coldest slots of a sample, which moves round the pool as in CLOCK.

        Returns how many slots that are not in use it has found, and how many of those are dirty.
        """
        size, clock = max(_SAMPLE * len(victims), _LEAST_SAMPLE), self._clock
        while True:
            size = min(size, self._filled)
            start, ranks = min(self._hand, self._filled - size), np.empty(size + 1, np.int32)
            sample = array("q", (start, size, clock.now, clock.oldest(), cpu.data_ptr(ranks), 0))
            found = self._run(
                cpu.slots.choose, size // _SAMPLE, sample.buffer_info()[0], len(victims), cpu.data_ptr(victims)
            )
            if found == len(victims) or size == self._filled:
                self._hand = start + size if start + size < self._filled else 0
                return found, sample[-1]
            size *= 2

    def _scratch(self, count: int) -> np.ndarray:
        if (needed := self.in_scratch + count) > self.memory.slots - self.capacity:
            # Copying costs no more than the fetch does, since here the rows in use outnumber the cache's own.
            self._resize(self.capacity + needed + needed // 2)
        self._scratch_until = self._clock.now + _KEEP_SCRATCH
        return self.capacity + np.flatnonzero(self._keys[self.capacity :] < 0)[:count]

    def _resize(self, slots: int) -> None:
        kept, (states, keys) = min(slots, self.memory.slots), _directory(slots)
        states[:kept], keys[:kept], keys[kept:] = self._states[:kept], self._keys[:kept], -1
        with self._moving():
            self.memory, self._states, self._keys = self.memory.resized(slots), states, keys
            self._describe()


def _directory(slots: int) -> tuple[np.ndarray, np.ndarray]:
    return cpu.zeros(slots * cpu.slots.SLOT.itemsize).view(cpu.slots.SLOT), cpu.zeros(slots * 8).view(np.int64)


def _listed(slots: np.ndarray) -> np.ndarray:
    return np.concatenate([[len(slots)], slots], dtype=np.int32)


class SlotMemory:
    """A pool's memory on the compute device: an array for each column, and `rows`, the row that each slot holds."""

    def __init__(self, backend: Backend, fields: tuple[Field, ...], slots: int) -> None:
        self.slots, self._backend, self._fields, self._spans = slots, backend, fields, spans(fields)
        shapes = [((slots, field.size), torch.uint8) for field in fields]
        *arrays, self.rows = allocate(backend, [*shapes, ((slots,), torch.int64)])
        self.arrays, self.is_on_host = dict(zip(self._spans, arrays, strict=True)), self.rows.is_cpu

    def download(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Fills `values` with the bytes of these slots of a GPU."""
        indices = torch.from_numpy(slots).to(self.rows.device)
        joined = torch.cat([column.index_select(0, indices) for column in self.arrays.values()], 1)
        cpu.copy_rows(values, None, self._staging(values).copy_(joined).numpy(), None)

    def upload(self, slots: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
        device, staged = self.rows.device, self._staging(values)
        cpu.copy_rows(staged.numpy(), None, values, None)
        (indices, there), joined = torch.from_numpy(np.stack([slots, rows])).to(device), staged.to(device)
        for name, tensor in self.arrays.items():
            tensor.index_copy_(0, indices, joined[:, self._spans[name]])
        self.rows.index_copy_(0, indices, there)

    def resized(self, slots: int) -> "SlotMemory":
        new, kept = SlotMemory(self._backend, self._fields, slots), min(slots, self.slots)
        for target, source in zip([*new.arrays.values(), new.rows], [*self.arrays.values(), self.rows], strict=True):
            if self.is_on_host:
                target.numpy()[:kept] = source.numpy()[:kept]  # torch would start a second team of threads
            else:
                target[:kept] = source[:kept]
        return new

    def _staging(self, values: np.ndarray) -> torch.Tensor:
        return torch.empty(values.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
