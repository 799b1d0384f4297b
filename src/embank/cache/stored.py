"""The cache over stores. The host keeps its directory, since only the host can talk to a store."""

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import Owner, Worker, new_lock, signals_deferred
from embank.cache.id_set import IdSet
from embank.cache.lease import Lease
from embank.cache.pool import Clock, Misses, Pinned, Pool
from embank.cache.settings import CacheStats, Counters
from embank.errors import StoreError, UsageError
from embank.kernels import Backend, cpu
from embank.kernels.arrays import Layout, Problem
from embank.stores.metadata import Field, StoredTable, chunks
from embank.stores.record_store import RecordStore

_NOTHING = contextlib.nullcontext()


class StoreCache:
    """The `RowCache` over stores: pools of slots, and the thread that prefetches into them.

    It has three locks, taken in this order:

    - the stores' is held to change which rows are cached;
    - the directory's is all that a batch without misses needs;
    - the memory lock keeps the pools' memory from moving.

    A lookup that no backward pass follows searches without a lock. It searches again, with the directory's, only if
    rows have come or gone meanwhile.

    Args:
        rows: How many every table of the module has.
        pools: For each pool, its store, its tables and its capacity in rows.
        policy: `LRU`, `LFU` or `LRFU`.
        locks: The first and the last of those three.
    """

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        rows: Sequence[int],
        pools: Sequence[tuple[RecordStore, dict[int, StoredTable], int]],
        policy: int,
        locks: tuple[Any, Any],
        on_move: Callable[[], object],
    ) -> None:
        self._device, self._rows, self._owner = device, np.array(rows), Owner()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock, self._memory_lock = locks
        self._directory, self._clock = new_lock(), Clock()
        self._changes_begun = self._changes_ended = 0  # how often the stores' lock was taken, and given back
        self._leases, self._worker, self._closed = _LiveLeases(), Worker("embank-prefetch"), False
        self._failures, self._failure = 0, ""  # how often a store has failed, and the last message
        self._total, self._counting = Counters(), new_lock()
        self._traffic = Counters()  # what belongs to no batch
        moving = partial(_moving, self._memory_lock, on_move, self._stream)  # no cycle, so a dropped cache is freed
        self._follow()
        with self._on_stream():
            self._pools = [
                Pool(store, members, len(rows), capacity, policy, backend, self._clock, moving)
                for store, members, capacity in pools
            ]
        self._pool_of = {table: pool for pool in self._pools for table in pool.members}
        self._has_all_tables = len(self._pool_of) == len(rows)
        self._has_cpu_kernels = isinstance(backend, cpu.CpuBackend)

    def fetch(
        self, lease: Lease, layout: Layout, rows: Tensor, offsets: Tensor, strict: bool, background: bool
    ) -> None:
        self._check_process()
        if self._stream and (rows.is_cuda or not background):
            self._follow()
        if background:
            lease.job = self._worker.submit(
                partial(self._prefetch, lease, layout, rows, offsets, strict, self._failures)
            )
            return
        counters, start = lease.counters, time.perf_counter()
        try:
            self._acquire(lease, layout, rows, offsets, strict, self._failures)
        finally:
            counters.stalled = time.perf_counter() - start
            with self._counting:
                if counters.unique_misses or counters.bytes_written:
                    self._total += counters
                else:  # a small request would feel the whole sum
                    self._total.unique += counters.unique
                    self._total.stalled += counters.stalled

    def _prefetch(self, lease: Lease, *batch: Any) -> None:
        try:
            self._acquire(lease, *batch)
        finally:
            self._count(lease.counters)

    def wait(self, lease: Lease) -> None:
        if job := lease.job:
            self._check_process()
            lease.job, start = None, time.perf_counter()
            job.result()
            lease.counters.stalled = time.perf_counter() - start
            with self._counting:
                self._total.stalled += lease.counters.stalled

    def looked_up(self, lease: Lease) -> None:
        self._follow()
        self._clock.end(lease)

    def fetch_again(self, lease: Lease, layout: Layout, rows: Tensor, offsets: Tensor) -> None:
        """`fetch` for a batch that was counted already, so only its traffic counts."""
        self._check_process()
        self._follow()
        self._acquire(lease, layout, rows, offsets, False, self._failures)
        self._count(lease.counters.traffic())

    def _count(self, counters: Counters) -> None:
        with self._counting:
            self._total += counters

    def _acquire(
        self, lease: Lease, layout: Layout, rows: Tensor, offsets: Tensor, strict: bool, failures: int
    ) -> None:
        """Finds a batch's slots, and reads the rows that miss. It fails at once if a store has since `failures`."""
        if self._stream:
            with self._on_stream():
                rows, offsets = rows.cpu(), offsets.cpu()
        if not self._has_cpu_kernels:
            layout = Layout(layout.segments, layout.bags, layout.shape)  # without what a GPU has prepared in it
        for pool in self._pools:
            if pool.wants_tidying:
                self._with_stores(partial(self._tidy, pool, lease.counters), failures)
        if self._closed:  # a prefetch that was dropped with its cache
            return
        slots = np.empty(rows.numel(), np.int64) if self._has_all_tables else np.from_dlpack(rows).astype(np.int64)
        lease.slots = torch.from_numpy(slots)
        call = cpu.call_fields((layout, rows, offsets, None, 0), lease.slots)
        try:
            stamp, found = self._search(lease, call, len(slots))
            for bad, hits, _ in found:
                lease.counters.unique += hits
                if bad == cpu.BAD_OFFSETS or (bad and strict):
                    problem = Problem.ID if strict else None
                    lease.bad_input = cpu.first_bad_input(layout, self._rows, rows, offsets, problem)
                    return self._unpin(lease)
            for _, _, misses in found:
                if misses:
                    self._read_misses(misses, lease, stamp, failures)
        except BaseException:
            self._unpin(lease)  # a traceback that someone keeps must not keep rows in use
            raise
        if not lease.is_brief:
            self._clock.end(lease)
        if self._stream:
            with self._on_stream():
                lease.slots = lease.slots.to(self._device)

    def _search(self, lease: Lease, call: tuple[int, ...], ids: int) -> tuple[int, list[tuple[int, int, Any]]]:
        """The lease's stamp, and what `Pool.search` gives for each pool."""
        if lease.is_brief and (changes := self._changes_ended) == self._changes_begun:
            stamp = self._clock.begin(lease)
            found = [pool.search(call, ids, stamp, None) for pool in self._pools]
            if changes == self._changes_begun:
                return stamp, found
            self._clock.end(lease)
        with self._directory:
            if not lease.is_brief:
                self._leases.add(lease)
                self._leases.unpin_ended()
            stamp, pinned = self._clock.begin(lease), None if lease.is_brief else lease.pinned
            return stamp, [pool.search(call, ids, stamp, pinned) for pool in self._pools]

    def _read_misses(self, misses: Misses, lease: Lease, stamp: int, failures: int) -> None:
        pool, counters, pinned = misses.pool, lease.counters, None if lease.is_brief else lease.pinned
        parts: list[np.ndarray] = []  # of the slots

        def admit(keys: np.ndarray, rows: np.ndarray | None) -> None:
            if not self._closed:
                rows = pool.store.read(keys) if rows is None else rows
                with self._directory:
                    self._leases.unpin_ended()
                    parts.append(pool.admit(keys, rows, misses.admissions + len(parts), stamp, pinned, counters))

        for span in chunks(len(misses.keys), pool.width):
            # No served row changes while a lookup is under way, so its read needs no lock if the store allows that.
            rows = pool.store.read_served(misses.keys[span]) if lease.is_brief else None
            self._with_stores(partial(admit, misses.keys[span], rows), failures)
        if not self._closed:
            counters.unique += len(misses.keys)
            pool.resolve(misses, parts[0] if len(parts) == 1 else np.concatenate(parts), counters)

    def _tidy(self, pool: Pool, counters: Counters) -> None:
        with self._directory:
            if not self._closed:
                self._leases.unpin_ended()
                pool.tidy(counters)

    def _unpin(self, lease: Lease) -> None:
        self._clock.end(lease)
        with self._directory:
            _release(lease.pinned, lease.trained, unpin=True)

    @contextlib.contextmanager
    def using(self, changing: bool) -> Iterator[None]:
        with self._memory_lock:
            try:
                yield
            finally:
                self._follow()

    def describe(self, table: int, record: np.void, columns: Sequence[str]) -> None:
        if table in self._pool_of:
            memory = self._pool_of[table].memory
            record["rows"], record["ids"] = memory.slots, memory.rows.data_ptr()
            record["columns"][: len(columns)] = [memory.arrays[name].data_ptr() for name in columns]
            record["strides"][: len(columns)] = [memory.arrays[name].stride(0) for name in columns]

    def memory(self) -> object:
        return [pool.memory for pool in self._pools]

    def fields_of(self, table: int) -> tuple[Field, ...]:
        return self._pool_of[table].fields

    def rows_in(self, table: int, slots: Tensor) -> Tensor:
        """The row that each of a table's pinned slots holds."""
        return self._pool_of[table].memory.rows[slots]

    def read(self, table: int, rows: np.ndarray) -> np.ndarray:
        """The bytes of all columns of sorted, distinct rows."""
        pool = self._pool_of[table]
        self._check_process()
        with self._lock, self._on_stream():
            return pool.read(rows + pool.members[table].first_key)

    def write(self, table: int, rows: np.ndarray, span: slice, values: np.ndarray) -> None:
        """Replaces the bytes `span` of those rows. Rows that are not cached go straight to their store."""
        pool = self._pool_of[table]
        keys = rows + pool.members[table].first_key

        def write() -> None:
            whole = values
            if values.shape[1] < pool.width:
                whole = pool.read(keys)
                whole[:, span] = values
            pool.write(keys, whole)

        self._alone(write)

    def write_together(self, changes: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
        """Replaces whole rows, given by table as distinct rows and their bytes. If a store fails, none has changed."""

        def write() -> None:
            finishes = []
            for pool in self._pools:
                if tables := [table for table in pool.members if table in changes]:
                    pool.tidy(self._traffic)
                    keys = np.concatenate([changes[table][0] + pool.members[table].first_key for table in tables])
                    values = np.concatenate([changes[table][1] for table in tables])
                    finishes.append(pool.prepare_write(keys, values, self._traffic))
            for finish in finishes:
                finish()

        self._alone(write)

    def record_changes(self, on: bool) -> None:
        """Starts or ends the record that `take_changed` reads."""
        with self._directory:
            self._leases.mark_trained()
            for pool in self._pools:
                pool.changed = IdSet()
                pool.take_changed()
                pool.changed = pool.changed if on else None

    def take_changed(self) -> list[tuple[int, np.ndarray]]:
        """Tables, and their sorted rows that were trained since the last call."""
        found = []
        with self._directory:
            self._leases.mark_trained()
            for pool in self._pools:
                keys = pool.take_changed()
                for table, stored in pool.members.items():
                    first, end = keys.searchsorted([stored.first_key, stored.first_key + stored.rows])
                    if first < end:
                        found.append((table, keys[first:end] - stored.first_key))
        return found

    @contextlib.contextmanager
    def flushed(self) -> Iterator[None]:
        """A context in which the stores hold every row, and are the caller's alone."""
        self._check_process()
        with self._lock:
            for pool in self._pools:
                self._alone(partial(pool.flush, self._traffic))
            yield

    def stats(self) -> CacheStats:
        if not self._closed:
            self._check_process()
            self._worker.wait()
        return CacheStats(Counters(), self.total_so_far())

    def total_so_far(self) -> Counters:
        return self._total + self._traffic

    def reset_stats(self) -> None:
        self.stats()
        self._total, self._traffic = Counters(), Counters()

    def close(self) -> None:
        with self._directory:
            self._closed = True

    def _follow(self) -> None:
        """On a GPU, makes all later work here wait for what the caller's stream holds."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def _alone(self, job: Callable[[], object]) -> None:
        """Runs `job` with the stores, and with a directory that knows of every step."""

        def run() -> None:
            with self._directory:
                self._leases.mark_trained()
                self._leases.unpin_ended()
                job()

        self._check_process()
        self._with_stores(run)

    def _with_stores(self, job: Callable[[], None], failures: int | None = None) -> None:
        with self._lock, signals_deferred():
            # Or else those who queue for a store that is down would each wait out its timeout in turn.
            if failures not in (None, self._failures):
                raise StoreError(f"a store failed while this batch waited for it: {self._failure}")
            try:
                self._changes_begun += 1
                with self._on_stream():
                    job()
            except Exception as error:
                self._failures, self._failure = self._failures + 1, str(error)
                raise
            finally:
                self._changes_ended += 1

    def _on_stream(self) -> contextlib.AbstractContextManager[None]:
        return _on(self._stream) if self._stream else _NOTHING

    def _check_process(self) -> None:
        if self._owner.is_forked:
            raise UsageError("a table in a store belongs to the process that opened it, and cannot be used in a fork")


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


@contextlib.contextmanager
def _moving(lock: Any, on_move: Callable[[], object], stream: torch.cuda.Stream | None) -> Iterator[None]:
    with lock:
        on_move()
        yield
        if stream:
            stream.synchronize()


class _LeaseRef(weakref.ref[Lease]):
    """Outlives its lease, to tell which slots that had."""

    __slots__ = ("pinned", "trained")
    pinned: Pinned
    trained: list[frozenset[int]]


class _LiveLeases:
    """The leases of one cache. A step or a dying lease only leaves a note, and so never waits for the directory.

    Call its methods under the directory's lock. An interrupted one can be repeated.
    """

    def __init__(self) -> None:
        self._all: dict[int, _LeaseRef] = {}
        self._ended: deque[_LeaseRef] = deque()

    def add(self, lease: Lease) -> None:
        reference = _LeaseRef(lease, self._ended.append)
        reference.pinned, reference.trained = lease.pinned, lease.trained
        self._all[id(reference)] = reference

    def unpin_ended(self) -> None:
        while self._ended:
            if id(reference := self._ended[0]) in self._all:
                _release(reference.pinned, reference.trained, unpin=True)
                del self._all[id(reference)]
            self._ended.popleft()

    def mark_trained(self) -> None:
        """Marks the slots that steps have updated as dirty, even those that are still pinned."""
        for reference in list(self._all.values()):
            if reference.trained:
                _release(reference.pinned, reference.trained, unpin=False)


def _release(pinned: Pinned, trained: list[frozenset[int]], unpin: bool) -> None:
    """Marks a lease's trained slots as dirty and, with `unpin`, lets go of all its slots."""
    steps = trained[:]
    tables = steps[0] if len(steps) == 1 else frozenset[int]().union(*steps)
    for pool, slots in pinned:
        pool.release(slots, unpin, tables)
    del trained[: len(steps)]
