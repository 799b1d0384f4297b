"""The cache over stores. The host keeps its directory, since only the host can talk to a store."""

import contextlib
import os
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import Job, Worker, signals_deferred
from embank.cache.id_set import IdSet
from embank.cache.pins import Holds, Pins, apply
from embank.cache.pool import Missed, Pool
from embank.cache.settings import Counters
from embank.errors import StoreError, UsageError
from embank.kernels import Backend
from embank.kernels.arrays import Layout, Problem
from embank.kernels.cpu.backend import Arrays, call_fields, first_bad_input
from embank.kernels.cpu.lookup import BAD_OFFSETS
from embank.stores.metadata import StoredTable, chunks
from embank.stores.record_store import RecordStore


class StoredCache:
    """Pools of slots over the stores, and the thread that prefetches into them.

    It has three locks, taken in this order:

    - `lock`, that of the stores, is held to change which rows are cached;
    - the directory's is all that a batch without misses needs;
    - `still` keeps the pools' memory from moving.

    Attributes:
        moves: How often a pool's memory has moved.
    """

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        rows: Sequence[int],
        pools: Sequence[tuple[RecordStore, dict[int, StoredTable], int]],
        by_uses: bool,
        lock: Any,
    ) -> None:
        self._device, self._rows, self._process = device, np.array(rows), os.getpid()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock, self._directory, self._still = lock, threading.RLock(), _Stillness(self._stream)
        self._holds, self._worker, self._closed = Holds(), Worker("embank-prefetch"), False
        self.failures, self._failure = 0, ""  # how often a store has failed, and the last message
        self.still, self.traffic = self._still.lock, Counters()  # the traffic that belongs to no prefetch
        self.follow()
        with self._on_stream():
            self.pools = [
                Pool(shelf, members, len(rows), capacity, by_uses, backend, self._still.moving)
                for shelf, members, capacity in pools
            ]
        self.pool_of = {table: pool for pool in self.pools for table in pool.members}

    @property
    def moves(self) -> int:
        return self._still.moves

    def in_background(self, job: Callable[[], Pins]) -> Job[Pins]:
        self._check_process()
        return self._worker.submit(job)

    def claim(
        self, layout: Layout, ids: Tensor, offsets: Tensor, strict: bool, counters: Counters, failures: int
    ) -> Pins:
        """Fetches and pins a batch's rows. It fails at once if `self.failures` has risen above `failures`."""
        self._check_process()
        if self._stream:
            with self._on_stream():
                ids, offsets = ids.cpu(), offsets.cpu()
        for pool in self.pools:
            if pool.wants_tidying:
                self._with_stores(partial(self._tidy, pool, counters), failures)
        only_ours = len(self.pool_of) == len(self._rows)
        slots = np.empty(len(ids), np.int64) if only_ours else np.from_dlpack(ids).astype(np.int64)
        layout = Layout(layout.segments, layout.bags, layout.shape)  # without what a GPU has prepared in it
        with self._directory:
            pins = self._holds.new()
            pins.slots = torch.from_numpy(slots)
            if self._closed:  # the caller will find another cache in its place
                return pins
            self._holds.release()
            call = array("q", call_fields(Arrays(layout, ids, offsets, None, False), pins.slots))
            found = [pool.claim(call, len(slots), pins.held, counters) for pool in self.pools]
        try:
            if any(bad == BAD_OFFSETS or (bad and strict) for bad, _ in found):
                pins.fault = first_bad_input(layout, self._rows, ids, offsets, Problem.ID if strict else None)
            elif missed := [one for _, one in found if one]:
                self._with_stores(partial(self._fetch, missed, slots, pins, counters), failures)
        except BaseException:
            self._drop(pins)  # a traceback that someone keeps must not keep rows pinned
            raise
        if pins.fault:
            self._drop(pins)
        elif self._stream:
            with self._on_stream():
                pins.slots = pins.slots.to(self._device)
        return pins

    def _fetch(self, missed: list[Missed], slots: np.ndarray, pins: Pins, counters: Counters) -> None:
        for pool, positions, keys, admissions in () if self._closed else missed:
            keys, which = np.unique(keys, return_inverse=True)
            places = np.full(len(keys), -1)
            if admissions != pool.admissions:  # another claim has come in between, and may have brought some
                with self._directory:
                    places = pool.pin(keys, pins.held)
            wanted = np.flatnonzero(places < 0)
            counters.unique += len(keys)
            counters.unique_misses += len(wanted)
            for part in (wanted[span] for span in chunks(len(wanted), pool.width)):
                rows = pool.shelf.read(keys[part])
                with self._directory:
                    self._holds.release()
                    places[part] = pool.admit(keys[part], rows, pins.held, counters)
            slots[positions] = places[which]
            if pool.in_scratch:
                in_scratch = np.zeros(len(keys), bool)
                in_scratch[wanted] = places[wanted] >= pool.capacity
                counters.conflict_unique_misses += int(np.count_nonzero(in_scratch))
                counters.conflict_misses += int(np.count_nonzero(in_scratch[which]))

    def _tidy(self, pool: Pool, counters: Counters) -> None:
        with self._directory:
            if not self._closed:
                self._holds.release()
                pool.tidy(counters)

    def _drop(self, pins: Pins) -> None:
        with self._directory:
            apply(pins, unpin=True)

    def read(self, table: int, ids: np.ndarray) -> np.ndarray:
        """The whole rows of sorted, distinct ids."""
        pool = self.pool_of[table]
        self._check_process()
        with self._lock, self._on_stream():
            return pool.read(ids + pool.members[table].first_key)

    def write(self, table: int, ids: np.ndarray, span: slice, values: np.ndarray) -> None:
        """Replaces some bytes of those rows. Rows that are not here go straight to their store."""
        pool = self.pool_of[table]
        keys = ids + pool.members[table].first_key

        def write() -> None:
            rows = values
            if values.shape[1] < pool.width:
                rows = pool.read(keys)
                rows[:, span] = values
            pool.write(keys, rows)

        self._alone(write)

    def write_together(self, rows: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
        """Replaces whole rows, given by table with their distinct ids. If a store fails, none has changed."""

        def write() -> None:
            finishes = []
            for pool in self.pools:
                if tables := [table for table in pool.members if table in rows]:
                    pool.tidy(self.traffic)
                    keys = np.concatenate([rows[table][0] + pool.members[table].first_key for table in tables])
                    values = np.concatenate([rows[table][1] for table in tables])
                    finishes.append(pool.prepare_write(keys, values, self.traffic))
            for finish in finishes:
                finish()

        self._alone(write)

    def record_changes(self, on: bool) -> None:
        """Starts or ends the record that `take_changed` reads."""
        with self._directory:
            self._holds.mark_trained()
            for pool in self.pools:
                pool.changed = IdSet()
                pool.take_changed()
                pool.changed = pool.changed if on else None

    def take_changed(self) -> list[tuple[int, np.ndarray]]:
        """Tables, and their rows that were trained since the last call."""
        found = []
        with self._directory:
            self._holds.mark_trained()
            for pool in self.pools:
                keys = pool.take_changed()
                for table, entry in pool.members.items():
                    first, end = keys.searchsorted([entry.first_key, entry.first_key + entry.rows])
                    found += [(table, keys[first:end] - entry.first_key)] if first < end else []
        return found

    @contextlib.contextmanager
    def flushed(self) -> Iterator[None]:
        """A context in which the stores hold every row, and are the caller's alone."""
        self._check_process()
        with self._lock:
            for pool in self.pools:
                self._alone(partial(pool.flush, self.traffic))
            yield

    def follow(self) -> None:
        """On a GPU, makes all later work here wait for what the caller's stream holds."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        """Waits for the prefetches so far."""
        if not self._closed:
            self._check_process()
            self._worker.wait()

    def close(self) -> None:
        with self._directory:
            self._closed = True

    def _alone(self, job: Callable[[], object]) -> None:
        """Runs `job` with the stores, and with a directory that knows of every step."""

        def run() -> None:
            with self._directory:
                self._holds.mark_trained()
                self._holds.release()
                job()

        self._check_process()
        self._with_stores(run)

    def _with_stores(self, job: Callable[[], None], failures: int | None = None) -> None:
        with self._lock, signals_deferred():
            # Or else those who queue for a store that is down would each wait out its timeout in turn.
            if failures not in (None, self.failures):
                raise StoreError(f"a store failed while this batch waited for it: {self._failure}")
            try:
                with self._on_stream():
                    job()
            except Exception as error:
                self.failures, self._failure = self.failures + 1, str(error)
                raise

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if not self._stream:
            yield
            return
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise UsageError("a table in a store belongs to the process that opened it, and cannot be used in a fork")


class _Stillness:
    """The lock against moves. Pools refer to it and not to their cache, so a dropped module is freed at once."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self.lock, self.moves, self._stream = threading.RLock(), 0, stream

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        with self.lock:
            self.moves += 1
            yield
            if self._stream:
                self._stream.synchronize()
