"""The cache over stores. The host keeps its directory, since only the host can talk to a store."""

import contextlib
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.cache.id_set import IdSet
from embank.cache.pool import Pool
from embank.cache.settings import Counters
from embank.errors import UsageError
from embank.kernels import Backend
from embank.kernels.arrays import Fault, Layout, Problem
from embank.kernels.cpu.calls import Arrays, call_fields
from embank.kernels.cpu.faults import first_fault
from embank.kernels.cpu.slots import BAD_OFFSETS
from embank.kernels.cpu.threads import work_alone
from embank.stores.entries import Entry
from embank.stores.shelf import Shelf

_Held = list[list[np.ndarray]]  # per pool, its pinned slots
_Release = tuple[_Held, bool, frozenset[int]]  # whether to unpin them, and the tables that trained them


class Pins:
    """A batch's hold on its slots, which ends when this object does.

    Attributes:
        slots: The batch's ids, with slots in place of those of stored tables.
        fault: What is wrong with the batch, if it was refused.
    """

    __slots__ = ("_releases", "fault", "held", "slots")
    slots: Tensor

    def __init__(self, releases: deque[_Release], pools: int) -> None:
        self._releases, self.held = releases, [list[np.ndarray]() for _ in range(pools)]
        self.fault: Fault | None = None

    def train(self, tables: frozenset[int]) -> None:
        self._releases.append((self.held, False, tables))

    def drop(self) -> None:
        held, self.held = self.held, []
        if held:
            self._releases.append((held, True, frozenset()))

    __del__ = drop


class StoredCache:
    """Whoever holds the lock works on the directory. Others only queue what they release, so a step never waits."""

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        rows: Sequence[int],
        pools: Sequence[tuple[Shelf, dict[int, Entry], int]],
        by_uses: bool,
        tally: Callable[[Counters], None],
        lock: Any,
    ) -> None:
        self._device, self._rows, self._tally = device, np.array(rows), tally
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.still, self._lock, self._process = _Stillness(self._stream), lock, os.getpid()
        self._closed = False
        self._latest: threading.Event | None = None
        self._releases: deque[_Release] = deque()
        self._worker = ThreadPoolExecutor(1, "embank-prefetch", work_alone)
        self.follow()
        with self._working(ready=False):
            self.pools = [
                Pool(shelf, members, len(rows), capacity, by_uses, backend, self.still.moving)
                for shelf, members, capacity in pools
            ]
        self.pool_of = {table: pool for pool in self.pools for table in pool.members}

    def prefetch(self, layout: Layout, ids: Tensor, offsets: Tensor, strict: bool, counters: Counters) -> Future[Pins]:
        self._check_process()
        if ids.is_cuda:
            self.follow()
        future = self._worker.submit(self.claim, layout, ids, offsets, strict, counters)
        self._latest = threading.Event()  # not the future itself, which holds pins
        self._worker.submit(self._latest.set)
        return future

    def claim(self, layout: Layout, ids: Tensor, offsets: Tensor, strict: bool, counters: Counters | None) -> Pins:
        """Brings a batch's rows in. A claim without `counters` is no prefetch, and only its traffic is counted."""
        own, pins = Counters(), Pins(self._releases, len(self.pools))
        try:
            with self._working():
                if self._closed:  # the caller will find another cache in its place
                    return pins
                for pool in self.pools:
                    pool.clear_scratch(own)
                self._claim(layout, ids.cpu(), offsets.cpu(), strict, pins, own)
        except BaseException:
            pins.drop()  # a traceback that someone keeps must not keep rows pinned
            raise
        finally:
            if counters:
                counters.take_in(own)
            self._tally(own if counters else own.traffic())
        return pins

    def _claim(self, layout: Layout, ids: Tensor, offsets: Tensor, strict: bool, pins: Pins, own: Counters) -> None:
        slots = (
            np.empty(len(ids), np.int64)
            if len(self.pool_of) == len(self._rows)
            else np.from_dlpack(ids).astype(np.int64)
        )
        pins.slots = torch.from_numpy(slots)
        layout = Layout(layout.segments, layout.bags, layout.shape)  # without what a GPU has prepared in it
        call = array("q", call_fields(Arrays(layout, ids, offsets, None, False), pins.slots))
        found = [pool.claim(call, len(slots), held) for pool, held in zip(self.pools, pins.held, strict=True)]
        if any(bad == BAD_OFFSETS or (bad and strict) for bad, _, _ in found):
            pins.drop()
            pins.fault = first_fault(layout, self._rows, ids, offsets, Problem.ID if strict else None)
            return
        for pool, held, (_, positions, keys) in zip(self.pools, pins.held, found, strict=True):
            own.unique += len(held[0])
            if len(keys):
                keys, which = np.unique(keys, return_inverse=True)
                own.unique, own.unique_misses = own.unique + len(keys), own.unique_misses + len(keys)
                new = pool.admit(keys, held, own)
                slots[positions] = per_id = new[which]
                if new[-1] >= pool.capacity:
                    own.conflict_unique_misses += int(np.count_nonzero(new >= pool.capacity))
                    own.conflict_misses += int(np.count_nonzero(per_id >= pool.capacity))
        pins.slots = pins.slots.to(self._device)

    def read(self, table: int, ids: np.ndarray) -> np.ndarray:
        """The whole rows of sorted, distinct ids."""
        pool = self.pool_of[table]
        with self._working():
            return pool.read(ids + pool.members[table].first_key)

    def write(self, table: int, ids: np.ndarray, span: slice, values: np.ndarray) -> None:
        """Replaces some bytes of those rows."""
        pool = self.pool_of[table]
        keys = ids + pool.members[table].first_key
        with self._working():
            rows = values
            if values.shape[1] < pool.width:
                rows = pool.read(keys)
                rows[:, span] = values
            pool.write(keys, rows)

    def write_together(self, rows: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
        """Replaces whole rows, given by table with their distinct ids. If a store fails, none has changed."""
        own = Counters()
        with self._working():
            finishes = []
            for pool in self.pools:
                if tables := [table for table in pool.members if table in rows]:
                    pool.clear_scratch(own)
                    keys = np.concatenate([rows[table][0] + pool.members[table].first_key for table in tables])
                    finishes.append(pool.prepare_write(keys, np.concatenate([rows[t][1] for t in tables]), own))
            for finish in finishes:
                finish()
        self._tally(own)

    def record_changes(self, on: bool) -> None:
        """Starts or ends the record that `take_changed` reads."""
        with self._working():
            for pool in self.pools:
                pool.changed = IdSet()
                pool.take_changed()
                pool.changed = pool.changed if on else None

    def take_changed(self) -> list[tuple[int, np.ndarray]]:
        """Tables, and their rows that were trained since the last call."""
        found = []
        with self._working():
            for pool in self.pools:
                keys = pool.take_changed()
                for table, entry in pool.members.items():
                    first, end = keys.searchsorted([entry.first_key, entry.first_key + entry.rows])
                    found += [(table, keys[first:end] - entry.first_key)] if first < end else []
        return found

    @contextlib.contextmanager
    def flushed(self) -> Iterator[None]:
        """A context in which the stores hold every row, and are the caller's alone."""
        own = Counters()
        with self._working():
            try:
                for pool in self.pools:
                    pool.flush(own)
            finally:
                self._tally(own)
            yield

    def follow(self) -> None:
        """Has all later work here wait for what the caller's stream holds."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        """Waits for the prefetches so far."""
        if self._latest and not self._closed:
            self._latest.wait()

    def close(self) -> None:
        self._closed = True  # the thread ends when this object does

    @contextlib.contextmanager
    def _working(self, ready: bool = True) -> Iterator[None]:
        self._check_process()
        with self._lock, torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            while ready and self._releases:
                held, unpin, tables = self._releases.popleft()
                if self._releases and self._releases[0][0] is held:  # trained, then dropped: one pass does both
                    _, unpin, more = self._releases.popleft()
                    tables |= more
                for pool, parts in zip(self.pools, held, strict=True):
                    for slots in parts:
                        pool.release(slots, unpin, tables)
            try:
                yield
            finally:
                if self._stream:
                    self._stream.synchronize()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise UsageError("a table in a store belongs to the process that opened it, and cannot be used in a fork")


class _Stillness:
    """A lock against the growth of a pool, which moves its memory."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self.lock, self.moves, self._stream = threading.RLock(), 0, stream

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        with self.lock:
            self.moves += 1
            yield
            if self._stream:
                self._stream.synchronize()
