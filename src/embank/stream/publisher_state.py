"""`PublisherState`: all that a publisher's threads share, and every way in which it changes.

    trainer       submit, withdraw_request, begin_flush, stop      asks for a version, as a `CopyRequest`
    copy thread   begin_copy, enqueue, fail_copy, end_copy         encodes the changed rows, as a `StagedDelta`
    send thread   begin_send, committed, fail_send, end_send       appends deltas to the log, and commits them
    scan thread   begin_scan, advance_scan, cover_scan, end_scan   appends a snapshot, as a `Scan`, and commits it

A blocking copy takes the copy thread's steps on the trainer's thread.
"""

import os
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from torch.profiler import record_function

from embank._util.files import explained, write_all
from embank._util.threads import Condition
from embank.errors import StreamError
from embank.stream.message import CommitPointer, Label, MessageKind, PublishSequence, Servable
from embank.stream.metadata import Extra

IN_MEMORY = 256 << 20  # bytes of one delta

_QUEUED_VERSIONS, _QUEUED_BYTES = 16, 64 << 20  # past either, changes coalesce
_LEAST_DELTA, _LEAST_PERIOD = 16 << 10, 16 << 20  # bytes that a delta counts as, and that lie between snapshots
_IDLE, _TICK = 0.25, 0.05  # seconds between an idle send thread's checks, and between a waiting trainer's


class Cancelled(Exception):
    """The delta or snapshot in hand is no longer wanted."""


@dataclass(eq=False)
class CopyRequest:
    """The trainer's request for a version of the rows as they are now.

    It is valid until a row changes. Until then it can wait for room in the queue, or be copied again if the log needs
    a new run or a snapshot.

    Attributes:
        event: On a GPU, a CUDA event that marks the end of the step.
        copied: Whether its rows have been copied and queued.
    """

    extra: Extra
    sequence: PublishSequence | None
    event: Any
    time: float = field(default_factory=time.time)
    copied: bool = False
    failed: bool = False


class StagedDelta:
    """One delta's encoded messages. What exceeds `IN_MEMORY` goes to a nameless file, which is never left behind."""

    def __init__(self, label: Label, sequence: PublishSequence | None) -> None:
        self.label, self.sequence = label, sequence
        self.size = 0
        self._in_memory: list[np.ndarray] = []
        self._sizes_in_file: list[int] = []
        self._file: IO[bytes] | None = None

    def add(self, part: np.ndarray) -> None:
        self.size += len(part)
        if self.size <= IN_MEMORY:
            self._in_memory.append(part)
            return
        with explained("cannot keep a large delta in a temporary file (TMPDIR says where)", StreamError):
            if not self._file:
                # With a buffer, closing it would fail again on a full disk.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            write_all(self._file, part.data)
        self._sizes_in_file.append(len(part))

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from self._in_memory
        offset = 0
        for size in self._sizes_in_file:
            assert self._file
            yield np.frombuffer(os.pread(self._file.fileno(), size, offset), np.uint8)
            offset += size


@dataclass(eq=False)
class Scan:
    """A snapshot under way. `parts` reads the rows as it is iterated, while training goes on.

    Attributes:
        size: The bytes written so far.
        end: Once all parts are written, the first version that the snapshot can serve.
    """

    label: Label
    parts: Iterator[np.ndarray]
    size: int = 0
    end: int | None = None


class PublisherState:
    """The state machine of a publisher. Only its methods change it, or the requests and scans in it.

    One lock guards it, and is never held during a copy or a call to the log. Any thread may read one attribute without
    the lock. Ctrl-C may stop the trainer at the start of any method.

    Attributes:
        request: The trainer's last, until a row changes.
        run: That of the last delta queued. None calls for a new one, as when the log has lost data.
        pointer: The log's commit pointer. It may be an earlier publisher's, which stays servable until our run is.
        scan: The snapshot to make. The scan thread gives up on one that is no longer here.
        snapshot_size: The bytes of the last complete snapshot.
        purge_due: Whether the send thread is to remove all but the newest snapshot's run from the log.
    """

    def __init__(self, log_name: str, timeout: float, snapshot_after: int | None) -> None:
        self.log_name, self._timeout, self._snapshot_after = log_name, timeout, snapshot_after
        self._changed: threading.Condition = Condition()
        self.stopped = False

        self.request: CopyRequest | None = None
        self._copying: int | None = None  # the id of the thread that is copying

        self.run: str | None = None
        self.next_version = 0
        self.pointer: CommitPointer | None = None
        self._queue: deque[StagedDelta] = deque()
        self.purge_due = False
        self._check_due = self._checking = False  # for a flush: does the log still have our pointer?

        self.scan: Scan | None = None
        self.snapshot_size = self._bytes_since_snapshot = 0
        self._snapshot_requested = False

        self._copy_error: Exception | None = None  # each is kept until the trainer is told
        self._write_error: Exception | None = None
        self._attempts: dict[int, tuple[float, Exception | None]] = {}  # by thread: since when, and the last failure
        self._last_timeout = -timeout

    # Queries

    @property
    def has_room(self) -> bool:
        with self._changed:
            return len(self._queue) < _QUEUED_VERSIONS and sum(delta.size for delta in self._queue) < _QUEUED_BYTES

    @property
    def servable(self) -> Servable | None:
        """What replicas can have of this run."""
        pointer = self.pointer
        servable = pointer.servable if pointer else None
        return servable if servable and servable.run == self.run else None

    @property
    def wants_snapshot(self) -> bool:
        period = self._snapshot_after or max(2 * self.snapshot_size, _LEAST_PERIOD)
        return not self.scan and (self._snapshot_requested or not self.servable or self._bytes_since_snapshot >= period)

    @property
    def is_next_version_awaited(self) -> bool:
        """Whether replicas wait for a snapshot that only lacks one more delta."""
        scan = self.scan
        return bool(scan and scan.end == self.next_version and (self._snapshot_requested or not self.servable))

    def live_partitions(self) -> set[str]:
        """The log's partitions that the pointer names, or that are still being written."""
        with self._changed:
            labels = [delta.label for delta in self._queue]
            if self.run:
                labels.append(Label(MessageKind.DELTA, self.run, 0))
            if self.scan:
                labels.append(self.scan.label)
            if self.pointer:
                labels += [label for one in self.pointer.servables for label in (one.snapshot, one.delta(0))]
        return {label.partition for label in labels}

    def _can_copy(self) -> bool:
        request = self.request
        if not request or request.failed or self._copying or self.stopped or not self.has_room:
            return False
        return not request.copied or not self.run or (self._snapshot_requested and not self.scan)

    def _is_copier_idle(self) -> bool:
        """Whether no copy runs, or is about to. While the queue is full, none starts and changed rows add up."""
        return not (self._copying or self._can_copy())

    def _is_sender_idle(self) -> bool:
        return not (self._queue or self._check_due or self._checking or self.purge_due)

    def _is_delivered(self) -> bool:
        if not (self.request and self.request.copied and self._is_copier_idle() and self._is_sender_idle()):
            return False
        is_scan_ending = self.scan and self.scan.end is not None
        return bool(self.servable and not self._snapshot_requested and not is_scan_ending)

    # The trainer

    def submit(self, request: CopyRequest, blocking: bool) -> bool:
        """Replaces the last request. Returns True if it has begun a blocking copy, which the caller must now make."""
        with self._changed:
            self.wait_for_copy()
            self.request = request
            if blocking and self._can_copy():
                self._copying = threading.get_ident()
                return True
            self._changed.notify_all()
            return False

    def withdraw_request(self) -> None:
        """Lets rows change: after this, no copy runs or can start until the next `submit`."""
        with self._changed:
            self.wait_for_copy()
            self.request = None

    def begin_flush(self) -> bool:
        """Has the send thread check the log's pointer now. Returns whether a flush needs a new request."""
        with self._changed:
            self.wait_for_copy()
            self._copy_error = None  # if its cause is still there, it comes again
            self._check_due = True
            self._changed.notify_all()
            return not self.request or self.request.failed or not (self.servable or self.scan)

    def request_purge(self) -> None:
        with self._changed:
            self.purge_due = True
            self._changed.notify_all()

    def wait_for_copy(self) -> None:
        with self._changed:
            if self._copying == threading.get_ident():  # Ctrl-C came just before or after a blocking copy
                self.end_copy()
            if not self._is_copier_idle():
                with record_function("embank.publish.join"):
                    self._changed.wait_for(self._is_copier_idle)

    def wait_for_delivery(self, or_scanned_bytes: float = float("inf")) -> None:
        """Waits until replicas can have the last request, or a scan has come so far. Raises any failure meanwhile."""

        def is_done() -> bool:
            return self._is_delivered() or bool(self.scan and self.scan.size >= or_scanned_bytes)

        with self._changed:
            while not self._changed.wait_for(is_done, _TICK):
                self.raise_failure()

    def drain(self, seconds: float) -> None:
        """Gives the versions that were already made this long to reach the log."""

        def is_done() -> bool:
            awaits_first_snapshot = self.request and self.scan and not self.servable
            return self._is_copier_idle() and self._is_sender_idle() and not awaits_first_snapshot

        with self._changed:
            self._changed.wait_for(is_done, seconds)

    def raise_failure(self) -> None:
        """Raises a thread's error, once. While the log keeps failing, it raises once in each `timeout`.

        Every step calls this, so it takes no lock.
        """
        if error := self._copy_error:
            self._copy_error = None
            raise error
        if error := self._write_error:
            self._write_error = None
            raise error
        for since, failure in list(self._attempts.values()):
            now = time.monotonic()
            if now - max(since, self._last_timeout) > self._timeout:
                self._last_timeout = now
                raise StreamError(
                    f"cannot publish to {self.log_name} for {now - since:.0f} s: {failure or 'it does not answer'}. "
                    "While a publisher is open, it keeps every change and goes on when the log is back"
                )

    def stop(self) -> None:
        """Tells the threads to end, and lets go of the tables and the extra."""
        with self._changed:
            self.stopped = True
            self.request = self.scan = None
            self._changed.notify_all()

    # The copy thread

    def begin_copy(self) -> CopyRequest | None:
        """Waits for a request that can be copied. Returns None once stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self.stopped or self._can_copy())
            if self.stopped:
                return None
            self._copying = threading.get_ident()
            return self.request

    def enqueue(self, request: CopyRequest, delta: StagedDelta, scan: Scan | None, starts_run: bool) -> None:
        """Queues a delta, and any snapshot that starts with it. One of a run that was given up meanwhile is dropped."""
        with self._changed:
            if starts_run or delta.label.run == self.run:
                self.run, self.next_version = delta.label.run, delta.label.version + 1
                self._queue.append(delta)
                self._bytes_since_snapshot += max(delta.size, _LEAST_DELTA)
                if scan and not self.stopped:
                    self.scan = scan
                    self._bytes_since_snapshot = 0
            request.copied = True

    def fail_copy(self, request: CopyRequest, error: BaseException) -> None:
        with self._changed:
            request.failed = True
            if isinstance(error, Exception):
                self._copy_error = error

    def end_copy(self) -> None:
        with self._changed:
            self._copying = None
            self._changed.notify_all()

    # The send thread

    def begin_send(self) -> StagedDelta | None:
        """Waits for a delta, which stays queued until `end_send`. None means that it is time to check the log."""
        with self._changed:
            self._changed.wait_for(lambda: self.stopped or not self._is_sender_idle(), _IDLE)
            self._checking, self._check_due = self._check_due, False
            return self._queue[0] if self._queue else None

    def end_purge(self) -> None:
        with self._changed:
            self.purge_due = False

    def fail_send(self, error: Exception) -> None:
        """Gives up the run: after a failure that is not the log's, such as a lack of memory, it may have a gap."""
        with self._changed:
            self._write_error, self.purge_due = error, False
            self._abandon_run()

    def end_send(self, delta: StagedDelta | None) -> None:
        with self._changed:
            if self._queue and self._queue[0] is delta:
                self._queue.popleft()
            self._checking = False
            self._changed.notify_all()

    # The scan thread

    def begin_scan(self) -> Scan | None:
        """Waits for a snapshot to make. Returns None once stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self.stopped or self.scan)
            return self.scan

    def check_scan(self, scan: Scan) -> None:
        if self.scan is not scan:
            raise Cancelled

    def advance_scan(self, scan: Scan, size: int) -> None:
        with self._changed:
            scan.size += size
            self._changed.notify_all()

    def cover_scan(self, scan: Scan) -> int:
        """Waits until the log has the deltas for all rows that changed during the scan. Returns the last's version."""
        with self._changed:
            is_unchanged = self.request and self.request.copied  # since the last delta was queued
            end = scan.end = self.next_version - 1 if is_unchanged else self.next_version
            while not (self.pointer and self.pointer.run == scan.label.run and self.pointer.version >= end):
                self.check_scan(scan)
                self._changed.wait()
            return end

    def snapshot_lost(self) -> None:
        with self._changed:
            self._snapshot_requested = True

    def snapshot_committed(self, scan: Scan) -> None:
        with self._changed:
            self.snapshot_size = scan.size
            self._snapshot_requested = False

    def end_scan(self, scan: Scan, error: Exception | None = None) -> None:
        with self._changed:
            if self.scan is scan:
                if error:
                    self._write_error = error
                    self._snapshot_requested = False
                self.scan = None
            self._changed.notify_all()

    # The send and scan threads

    def committed(self, pointer: CommitPointer, snapshot_requested: bool) -> None:
        with self._changed:
            self.pointer = pointer
            self._snapshot_requested |= snapshot_requested
            self._changed.notify_all()

    def restart_from(self, pointer: CommitPointer | None) -> None:
        """Goes on from a pointer that is not our last, with a new run whose versions follow on from it."""
        with self._changed:
            self._abandon_run()
            self.pointer = pointer
            if pointer:
                self.next_version = max(self.next_version, pointer.version + 1)
            self._changed.notify_all()

    def attempting(self, since: float, failure: Exception | None = None) -> None:
        """Records that this thread has been waiting for the log, which counts towards the timeout."""
        self._attempts[threading.get_ident()] = since, failure

    def end_attempt(self) -> None:
        self._attempts.pop(threading.get_ident(), None)

    def pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.stopped, seconds)

    def _abandon_run(self) -> None:
        self.run = self.scan = None
        self._queue.clear()
