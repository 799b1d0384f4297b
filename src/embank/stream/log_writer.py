"""`LogWriter`: a publisher's two threads that write to the log."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch.profiler import record_function

from embank._util.threads import new_lock, start_thread
from embank.errors import StreamError
from embank.stream.log_reader import newest_consistent
from embank.stream.logs import StreamLog
from embank.stream.message import CommitPointer, DamagedMessageError, Label, SequenceRange, Servable
from embank.stream.publisher_state import Cancelled, PublisherState, Scan, StagedDelta

R = TypeVar("R")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # seconds between tries
_SYNC_BYTES = 256 << 20  # of a snapshot, so that little waits to be written at its end


class LogWriter:
    """Appends deltas and snapshots to one rank's log, commits them, and trims what they make needless.

    Deltas and snapshots each have a thread, so that a snapshot holds no delta up. Both try again until the log answers.

    Args:
        log: This rank's log. The constructor becomes its one publisher.
        first_log: The first rank's log, through which the others are found.
    """

    def __init__(self, state: PublisherState, log: StreamLog, first_log: StreamLog, rank: int, ranks: int) -> None:
        self.state, self.log, self._first_log = state, log, first_log
        self._rank, self._ranks = rank, ranks
        self._committing = new_lock()  # taken before the state's lock; it guards the next two
        self._encoded_pointer = b""  # as the log has it
        self._sequences: SequenceRange | None = None  # a sharded trainer's newest only: a new snapshot starts with it
        try:
            log.acquire()
            self._restart_from(log.pointer())
        except OSError as error:
            raise StreamError(f"cannot publish to {log}: {error}") from None

    def start(self) -> list[threading.Thread]:
        """Starts the threads. They end, and close the log, once the state is stopped."""
        scanner = start_thread("embank-publish-scan", self._write_snapshots)

        def send_then_close() -> None:
            try:
                while not self.state.stopped:
                    self._send_or_check(self.state.begin_send())
            finally:
                scanner.join()
                self.log.close()

        return [scanner, start_thread("embank-publish-send", send_then_close)]

    def _send_or_check(self, delta: StagedDelta | None) -> None:
        try:
            if delta:
                self._write_delta(delta)
            else:  # this finds out if the log has lost data, or a replica wants a snapshot
                self._commit(lambda pointer: pointer)
                if self.state.purge_due:
                    self._purge()
        except Cancelled:
            pass
        except Exception as error:
            self.state.fail_send(error)
            self.state.pause(_LONGEST_PAUSE)
        self.state.end_send(delta)

    def _write_delta(self, delta: StagedDelta) -> None:
        label, sequence = delta.label, delta.sequence

        def append() -> None:  # all of it each time: a server that has restarted may lack the earlier parts
            for part, data in enumerate(delta):
                self.log.append(label.partition, label.version, part, data)
                self.state.attempting(time.monotonic())

        def with_delta(pointer: CommitPointer | None) -> CommitPointer:
            if sequence:
                self._sequences = SequenceRange(sequence.job, self._ranks, sequence.number, sequence.number)
            servables = [one.extended(label, sequence) for one in pointer.servables] if pointer else []
            return CommitPointer(label.run, label.version, label.time, *servables)

        with record_function("embank.publish.send"):
            self._retry(append)
            self._commit(with_delta)

    def _write_snapshots(self) -> None:
        while scan := self.state.begin_scan():
            try:
                with record_function("embank.publish.snapshot"), contextlib.suppress(Cancelled):
                    self._write_snapshot(scan)
                self.state.end_scan(scan)
            except Exception as error:
                self.state.end_scan(scan, error)
            del scan  # it holds the tables' memory

    def _write_snapshot(self, scan: Scan) -> None:
        """Makes room, appends the parts, waits for the deltas that cover the scan, commits the snapshot, and trims."""
        state, log = self.state, self.log
        run, base, partition = scan.label.run, scan.label.version, scan.label.partition

        self._make_room()
        count = 0
        for data in scan.parts:
            state.check_scan(scan)
            self._retry(partial(log.append, partition, base, count, data))
            if (scan.size + len(data)) // _SYNC_BYTES > scan.size // _SYNC_BYTES:
                self._sync(base)
            state.advance_scan(scan, len(data))
            count += 1
        first = state.cover_scan(scan)
        self._sync(base)
        if self._retry(partial(log.count, partition)) != count:
            state.snapshot_lost()
            return

        previous = state.servable
        needed = self._needed_snapshot() if self._sequences else None

        def with_snapshot(pointer: CommitPointer | None) -> CommitPointer:
            state.check_scan(scan)
            assert pointer
            servable = Servable(run, base, first, pointer.version, self._sequences)
            earlier = next((one for one in pointer.servables if one.snapshot == needed), None)
            return pointer._replace(servable=servable, earlier=earlier)

        self._commit(with_snapshot)
        state.snapshot_committed(scan)
        self._remove_dead_partitions()
        if previous:  # a replica that is a little behind still finds its deltas
            oldest = needed.version if needed and needed.run == run else previous.base
            self._retry(partial(log.trim, previous.delta(0).partition, oldest), may_be_slow=True)

    def _make_room(self) -> None:
        pointer = self.state.pointer
        if pointer and pointer.earlier and self._needed_snapshot() != pointer.earlier.snapshot:
            self._commit(lambda pointer: pointer and pointer._replace(earlier=None))
        self._remove_dead_partitions()

    def _purge(self) -> None:
        """Follows a new run that all ranks have. The first one also empties the logs that a larger job has left."""
        self._make_room()
        for rank in self._retry(self.log.other_ranks, may_be_slow=True) if self._rank == 0 else ():
            if rank >= self._ranks:
                self._retry(partial(self._empty_log_of, rank), may_be_slow=True)
        self.state.end_purge()

    def _empty_log_of(self, rank: int) -> None:
        with contextlib.closing(self._first_log.of_rank(rank)) as log:
            log.acquire()
            for partition in log.partitions():
                log.trim(partition)
            log.sync(0)

    def _needed_snapshot(self) -> Label | None:
        """This rank's snapshot that must stay: that of the newest version which all ranks have, or else its oldest."""
        pointer = self.state.pointer
        if not (pointer and pointer.servables):
            return None
        by_rank = self._retry(partial(newest_consistent, self._pointer_of), may_be_slow=True)
        return (by_rank[self._rank] if self._rank < len(by_rank) else pointer.servables[-1]).snapshot

    def _pointer_of(self, rank: int) -> CommitPointer | None:
        with contextlib.closing(self._first_log.of_rank(rank)) as log:
            return _decode_if_sound(log.pointer())

    def _remove_dead_partitions(self) -> None:
        """Removes what no replica can use: older runs and snapshots, and those that were left unfinished."""
        partitions = set(self._retry(self.log.partitions))  # listed first, so that a newer one cannot count as dead
        if dead := partitions - self.state.live_partitions():
            self._sync(self.state.next_version)  # or a power cut could leave a pointer that names them
            for partition in dead:
                self._retry(partial(self.log.trim, partition), may_be_slow=True)

    def _commit(self, change: Callable[[CommitPointer | None], CommitPointer | None]) -> None:
        """Replaces the pointer by `change(pointer)`. If the log has lost ours, ends the run and raises `Cancelled`."""
        with self._committing:
            old = self.state.pointer
            new = change(old)
            if new is None:
                return
            encoded = self._encoded_pointer if new is old else new.encode()
            result = self._retry(partial(self.log.commit, encoded, self._encoded_pointer))
            if not result.succeeded:
                self._restart_from(self._retry(self.log.pointer))
                raise Cancelled
            self._encoded_pointer = encoded
            self.state.committed(new, result.snapshot_requested)

    def _restart_from(self, encoded_pointer: bytes) -> None:
        self._encoded_pointer = encoded_pointer
        self.state.restart_from(_decode_if_sound(encoded_pointer))

    def _sync(self, since: int) -> None:
        self._retry(partial(self.log.sync, since), may_be_slow=True)

    def _retry(self, call: Callable[[], R], may_be_slow: bool = False) -> R:
        """Repeats a call to the log until it works. With `may_be_slow`, only errors count towards the timeout."""
        state = self.state
        since = time.monotonic()
        pause = _FIRST_PAUSE
        if not may_be_slow:
            state.attempting(since)
        try:
            while not state.stopped:
                try:
                    return call()
                except OSError as error:
                    state.attempting(since, error)
                state.pause(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            raise Cancelled
        finally:
            state.end_attempt()


def _decode_if_sound(encoded: bytes) -> CommitPointer | None:
    try:
        return CommitPointer.decode(encoded)
    except DamagedMessageError:
        return None
