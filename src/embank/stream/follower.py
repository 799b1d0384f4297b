"""Brings a replica's rows up to the log's newest version: by deltas in place, or else by a snapshot in new memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from embank._util.threads import Condition, reset_after_fork
from embank.errors import StreamError
from embank.serving.bags import Placed, QuantizedBags
from embank.stream import target
from embank.stream.log_reader import LogReader, RunReader, Version, newest_consistent
from embank.stream.logs import StreamLog
from embank.stream.message import CommitPointer, DamagedMessageError, Label, RowBlock, Servable
from embank.stream.metadata import Description
from embank.stream.target import RowIds
from embank.tables.table_set import TableSet

Allocate = Callable[[Description], Placed]  # makes the empty tables for a snapshot

PIN_TIMEOUT = 1.0  # seconds for which a change of version waits for pins
_BRIEF_PIN = 0.25  # seconds: a new pin lets a waiting change go first, unless that waits for a pin older than this
_JOIN_PAUSE = 0.02  # seconds between tries to join
_BACKOFF = 4  # a snapshot that failed is left alone for this many times as long as the try took
_BRIEF_TRY = 0.1  # seconds: unless the try took less


class PinTimeout(Exception):
    """A pin outlasted `PIN_TIMEOUT`, so the change of version is left for a later poll."""


class VersionGate:
    """Holds a change of version back while any `Replica.pinned` block is open. Plain lookups never touch it.

    Unlike with a `SharedLock`, pins nest, a change gives up after a while, and a long pin does not hold up new ones.
    """

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._changed: threading.Condition = Condition()
        self._pins: dict[object, tuple[int, float]] = {}  # each one's thread and start, oldest first
        self._wanted = self._changing = False

    @property
    def is_pinned_by_this_thread(self) -> bool:
        return any(thread == threading.get_ident() for thread, _ in list(self._pins.values()))

    @contextlib.contextmanager
    def pin(self) -> Iterator[None]:
        token = object()
        with self._changed:
            # Without this wait, pins that overlap would keep every change out.
            while self._changing or (self._wanted and not self.is_pinned_by_this_thread and self._are_pins_brief()):
                self._changed.wait(_BRIEF_PIN / 8)
            self._pins[token] = threading.get_ident(), time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._pins.pop(token, None)
                if self._wanted:
                    self._changed.notify_all()

    @contextlib.contextmanager
    def change(self) -> Iterator[None]:
        """Waits for all pins to end, or raises `PinTimeout`, and keeps new ones out. For one thread at a time."""
        try:
            with self._changed:
                self._wanted = True
                if not self._changed.wait_for(lambda: not self._pins, PIN_TIMEOUT):
                    raise PinTimeout
                self._changing = True
            yield
        finally:
            with self._changed:
                self._wanted = self._changing = False
                self._changed.notify_all()

    def _are_pins_brief(self) -> bool:
        return all(time.monotonic() - start < _BRIEF_PIN for _, start in self._pins.values())


class _LoadedSnapshot(NamedTuple):
    """A snapshot that is loaded but not served yet. It takes the place of `replaces` once no pin is held."""

    placed: Placed
    reader: RunReader
    replaces: TableSet | None


class Follower:
    """Applies a log's versions to a replica's tables. Call `join` once and then `catch_up`, from one thread at a time.

    Attributes:
        log_reader: That of the first rank's log.
        served: The version that lookups see.
        stopped: Any thread may set it, to cut a call short.
        past_runs: Those that it has served and left. It never goes back, even if an old copy of the log turns up.
    """

    served: Version
    _reader: RunReader

    def __init__(self, log: StreamLog) -> None:
        self.log_reader = LogReader(log)
        self.gate = VersionGate()
        self.past_runs: set[str] = set()
        self.rows_applied = 0
        self.stopped = False
        self._log_readers = [self.log_reader]  # by rank, as is the next
        self._goal: list[Servable] = []  # what the logs could serve as this try began
        self._loaded: _LoadedSnapshot | None = None
        self._failed: tuple[list[Label], float, str] = [], 0, ""  # snapshots, until when to leave them, and why

    def join(self, allocate: Allocate, timeout: float | None) -> Placed:
        """Waits for the log to have a snapshot, and loads it."""
        start = time.monotonic()
        while True:
            try:
                with self._one_try():
                    placed, self._reader, _ = self._load_snapshot(allocate, None)
                self.served = self._reader.cursors[0].at
                return placed
            except StreamError as error:
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise StreamError(f"found no version to serve in {timeout:g} s: {error}") from None
            time.sleep(_JOIN_PAUSE)

    def catch_up(self, module: QuantizedBags) -> Iterator[None]:
        """Yields after each change of version. Raises `StreamError` if it cannot go on, or `PinTimeout`."""
        while True:
            try:
                with self._one_try():
                    yield from self._reach_goal(module)
                return
            except DamagedMessageError:
                if not self._was_trimmed():
                    raise

    def drop_loaded(self, serving: TableSet) -> None:
        """Frees a snapshot that is still waiting to be served, if there is one."""
        if self._loaded:
            self._loaded.placed.tables.close(successor=serving)
            self._loaded = None

    def close_logs(self) -> None:
        for log_reader in self._log_readers:
            log_reader.log.close()

    @contextlib.contextmanager
    def _one_try(self) -> Iterator[None]:
        """Sets the goal, and asks the publishers for new snapshots if the try meets damage."""
        self._goal = []
        try:
            self._goal = self._newest()
            yield
        except DamagedMessageError:
            if not self._was_trimmed():
                for log_reader, servable in zip(self._log_readers, self._goal, strict=False):
                    log_reader.request_snapshot(servable.snapshot)
            raise

    def _newest(self) -> list[Servable]:
        """What each rank's log can serve of the newest version that they all have."""
        servables = newest_consistent(self._pointer_of)
        log, pointer = self.log_reader.log, self.log_reader.pointer
        if not servables:
            raise self._no_common_version() if pointer and pointer.servable else StreamError(f"{log} has no snapshot")
        if earlier := {servable.run for servable in servables} & self.past_runs:
            raise StreamError(f"{log} has gone back to the earlier run {min(earlier)[:8]}")
        return servables

    def _pointer_of(self, rank: int) -> CommitPointer | None:
        if rank == len(self._log_readers):
            self._log_readers.append(LogReader(self.log_reader.log.of_rank(rank)))
        return self._log_readers[rank].refresh()

    def _no_common_version(self) -> StreamError:
        return StreamError(f"the ranks that publish to {self.log_reader.log} have no version in common yet")

    def _was_trimmed(self) -> bool:
        """Whether a new snapshot has come during this try. If so, a missing message was trimmed, not lost."""
        return bool(self._goal) and _snapshots(self._newest()) != _snapshots(self._goal)

    def _reach_goal(self, module: QuantizedBags) -> Iterator[None]:
        """Applies deltas, or first loads a snapshot if the run is new or a delta is missing."""
        cursors = self._reader.cursors
        if [servable.run for servable in self._goal] == self._reader.runs and not self._loaded:
            for cursor, servable in zip(cursors, self._goal, strict=True):
                cursor.servable = servable
            try:
                yield from self._apply_deltas(module)
                return
            except DamagedMessageError:
                if all(cursor.servable.base <= cursor.at.label.version + 1 for cursor in cursors):
                    raise  # the snapshot needs that delta too
        self._switch_to_snapshot(module)
        yield
        yield from self._reach_goal(module)

    def _apply_deltas(self, module: QuantizedBags) -> Iterator[None]:
        cursors = self._reader.cursors
        first = cursors[0]
        while not self.stopped and (first.at is not self.served or first.has_more):
            if first.at is self.served:
                first.advance(self._reader.description)
            if not self._reader.align():
                return
            blocks = [block for cursor in cursors for block in cursor.blocks]
            row_ids = target.row_ids_in(blocks)
            target.warm(module.engine.tables, blocks)
            with module.engine.lock, self.gate.change():
                self._write(module.engine.tables, blocks, row_ids)
                self.served = first.at
                for cursor in cursors:
                    cursor.blocks = []
            yield

    def _switch_to_snapshot(self, module: QuantizedBags) -> None:
        with module.engine.lock:
            old = module.engine.tables
            loaded = self._loaded
            if not (loaded and loaded.replaces is old and loaded.placed.tables.settings == old.settings):
                self.drop_loaded(old)
                loaded = self._loaded = self._load_snapshot(partial(target.successor, old, module.offloading), old)
            reader = loaded.reader
            with self.gate.change():
                self.past_runs |= {*self._reader.runs} - {*reader.runs}
                module.engine.use(loaded.placed.tables)
                self.served, self._reader, self._loaded = reader.cursors[0].at, reader, None  # at once, against Ctrl-C

    def _load_snapshot(self, allocate: Allocate, old: TableSet | None) -> _LoadedSnapshot:
        """Fills new tables from a snapshot, and from the deltas that make it one consistent version."""
        start = time.monotonic()
        failed_snapshots, until, why = self._failed
        if start < until and _snapshots(self._goal) == failed_snapshots:
            raise DamagedMessageError(why)
        tables = None
        try:
            reader = RunReader(self._log_readers, self._goal)
            tables, offloading = allocate(reader.description)
            row_ids = target.blank_row_ids(reader.description, offloading)
            for blocks in reader.snapshot():
                self._fill(tables, blocks, row_ids)
            if not reader.align():
                raise self._no_common_version()
            for cursor in reader.cursors:
                self._fill(tables, cursor.take_blocks(), row_ids)
            target.write(tables, [], row_ids)
        except BaseException as error:
            if tables:
                tables.close(successor=old)
            spent = time.monotonic() - start
            if isinstance(error, DamagedMessageError) and spent > _BRIEF_TRY:
                self._failed = _snapshots(self._goal), time.monotonic() + _BACKOFF * spent, str(error)
            raise
        return _LoadedSnapshot(Placed(tables, offloading), reader, old)

    def _fill(self, tables: TableSet, blocks: list[RowBlock], row_ids: dict[int, RowIds]) -> None:
        """Writes rows to tables that are not served yet, and collects their ids in `row_ids`."""
        if self.stopped:
            raise StreamError("the replica is being closed")
        self._write(tables, blocks, {})
        for block in blocks:
            if own := row_ids.get(block.table):
                own.ids[block.rows], own.used[block.rows] = block.row_ids, True
                own.ids[block.deletes], own.used[block.deletes] = 0, False

    def _write(self, tables: TableSet, blocks: list[RowBlock], row_ids: dict[int, RowIds]) -> None:
        target.write(tables, blocks, row_ids)
        self.rows_applied += sum(len(block.rows) + len(block.deletes) for block in blocks)


def _snapshots(servables: list[Servable]) -> list[Label]:
    return [servable.snapshot for servable in servables]
