"""Takes staged versions to the log. It tries again until the log answers, and the trainer never waits for it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from torch.profiler import record_function

from embank._util.threads import Condition
from embank.engine.ranks import Ranks
from embank.errors import StreamError
from embank.stream.head import Head, Servable, Span
from embank.stream.logs import Log
from embank.stream.message import DamagedError, Label, Stamp
from embank.stream.spool import Spool

Result = TypeVar("Result")

_QUEUED_VERSIONS, _QUEUED_BYTES = 16, 64 << 20  # past either, changes coalesce
_LEAST_DELTA, _LEAST_PERIOD = 16 << 10, 16 << 20  # bytes that a delta counts as, and that lie between snapshots
_IDLE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 0.02, 0.5  # seconds


class Stopped(Exception):
    """The work in hand is no longer wanted."""


@dataclass(eq=False)
class Scan:
    """A snapshot under way.

    Attributes:
        covering: Gives the first version that has every change so far.
        size: The bytes written so far.
        end: Once all parts are written, the first version that the snapshot can serve.
    """

    label: Label
    parts: Iterator[np.ndarray]
    covering: Callable[[], int]
    size: int = 0
    end: int | None = None


class _Staged(NamedTuple):
    label: Label
    stamp: Stamp | None
    parts: Spool


class Sender:
    """The queue of deltas on their way to the log, and the state that a publisher's threads share.

    The lock `changed` guards all attributes, and is notified when one changes.

    Attributes:
        log: This rank's part of `whole_log`.
        span: For a sharded trainer, a span of only the newest stamp in the log. A new snapshot starts with it.
        run: The run of the last version submitted. None calls for a new one, as when the log has lost data.
        scan: The snapshot that the `Scanner` is to make. It gives up on one that is no longer here.
        asked: Whether a replica waits for a snapshot.
        error: What ended a scan, until the trainer is told.
    """

    def __init__(self, log: Log, ranks: Ranks | None, timeout: float, snapshot_after: int | None) -> None:
        self.rank, self._parts = (ranks.rank, ranks.size) if ranks else (0, 1)
        self.whole_log, self.log = log, log.part(self.rank) if self.rank else log
        self._timeout, self._snapshot_after = timeout, snapshot_after
        self.span: Span | None = None
        self.changed: threading.Condition = Condition()
        self._announcing = threading.Lock()
        self.run: str | None = None
        self.head: Head | None = None
        self.scan: Scan | None = None
        self.error: Exception | None = None
        self.next_version, self.asked, self.stopped = 0, False, False
        self._queue: deque[_Staged] = deque()
        self._since_snapshot = self.snapshot_size = 0
        self._looks_wanted = self._looks = 0
        self._trying: dict[int, tuple[float, Exception | None]] = {}  # by thread: since when, and the last failure
        self._complained, self._rendered = -timeout, b""  # the head, as the log has it
        try:
            self.log.claim()
            self._adopt(self.log.head())
        except OSError as error:
            self.log.close()
            raise StreamError(f"cannot publish to {self.log}: {error}") from None

    @property
    def has_room(self) -> bool:
        return len(self._queue) < _QUEUED_VERSIONS and sum(staged.parts.size for staged in self._queue) < _QUEUED_BYTES

    @property
    def servable(self) -> Servable | None:
        """What replicas can have of this run."""
        servable = self.head.servable if self.head else None
        return servable if servable and servable.run == self.run else None

    @property
    def wants_snapshot(self) -> bool:
        period = self._snapshot_after or max(2 * self.snapshot_size, _LEAST_PERIOD)
        return not self.scan and (self.asked or not self.servable or self._since_snapshot >= period)

    @property
    def is_idle(self) -> bool:
        """Whether the queue is empty, and the log has been checked since the last call of `look`."""
        return not self._queue and self._looks == self._looks_wanted

    @property
    def runs(self) -> set[str]:
        """The current run, and those of queued deltas. Their lanes must not be removed."""
        return {run for run in (self.run, *(staged.label.run for staged in self._queue)) if run}

    def look(self) -> None:
        """Has the send thread check now that the log still has our head. `is_idle` is false until it has."""
        self._looks_wanted += 1
        self.changed.notify_all()

    def submit(self, label: Label, stamp: Stamp | None, parts: Spool, scan: Scan | None, starts_run: bool) -> None:
        """Queues a delta, and any snapshot that starts with it. One of a run that was given up is dropped."""
        if starts_run or label.run == self.run:
            self.run, self.next_version = label.run, label.version + 1
            self._queue.append(_Staged(label, stamp, parts))
            self._since_snapshot += max(parts.size, _LEAST_DELTA)
            if scan:
                self.scan, self._since_snapshot = scan, 0

    def check(self) -> None:
        """Raises a thread's error in the trainer. While the log keeps failing, it raises once in each `timeout`."""
        if error := self.error:
            self.error = None
            raise error
        for since, failure in list(self._trying.values()):
            if (now := time.monotonic()) - max(since, self._complained) > self._timeout:
                self._complained = now
                raise StreamError(
                    f"cannot publish to {self.log} for {now - since:.0f} s: {failure or 'it does not answer'}. "
                    "While a publisher is open, it keeps every change and goes on when the log is back"
                )

    def send_deltas(self) -> None:
        """The send thread. When idle, it checks whether the log has lost data or a replica wants a snapshot."""
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.stopped or not self.is_idle, _IDLE)
                staged, looks = self._queue[0] if self._queue else None, self._looks_wanted
            with self._reporting():
                self._send(staged) if staged else self.announce(lambda head: head)
            with self.changed:
                if self.stopped:
                    return
                if self._queue and self._queue[0] is staged:
                    self._queue.popleft()
                self._looks, staged = looks, None
                self.changed.notify_all()

    def _send(self, staged: _Staged) -> None:
        (_, run, version, when), label, stamp = staged.label, staged.label, staged.stamp

        def append() -> None:  # all of it each time: a server that has restarted may lack the earlier parts
            for part, data in enumerate(staged.parts):
                self.log.append(label.lane, version, part, data)
                self._trying[threading.get_ident()] = time.monotonic(), None

        def advanced(head: Head | None) -> Head:
            self.span = stamp and Span(stamp.job, self._parts, stamp.number, stamp.number)
            servables = [one.extended(label, stamp) for one in head.servables] if head else []
            return Head(run, version, when, *servables)

        with record_function("embank.publish.send"):
            self.persist(append)
            self.announce(advanced)

    def announce(self, change: Callable[[Head | None], Head | None]) -> None:
        """Replaces the head by `change(head)`. If the log has lost ours, it gives up the run and raises `Stopped`."""
        with self._announcing:
            if (head := change(self.head)) is None:
                return
            rendered = self._rendered if head is self.head else head.render()
            intact, asked = self.persist(lambda: self.log.announce(rendered, self._rendered))
            found = rendered if intact else self.persist(self.log.head)
            with self.changed:
                if intact:
                    self.head, self._rendered, self.asked = head, rendered, self.asked or asked
                else:
                    self._abandon_run()
                    self._adopt(found)
                self.changed.notify_all()
        if not intact:
            raise Stopped

    def _adopt(self, rendered: bytes) -> None:
        """Goes on from a head that may be another run's, which stays servable until ours is."""
        self._rendered, self.head = rendered, None
        with contextlib.suppress(DamagedError):
            self.head = Head.parse(rendered)
            self.next_version = max(self.next_version, self.head.version + 1)

    def _abandon_run(self) -> None:
        self.run = self.scan = None
        self._queue.clear()

    def persist(self, call: Callable[[], Result], patient: bool = False) -> Result:
        """Repeats a call to the log until it works. With `patient`, only errors count towards the timeout."""
        thread, since, pause = threading.get_ident(), time.monotonic(), _FIRST_PAUSE
        if not patient:
            self._trying[thread] = since, None
        try:
            while not self.stopped:
                try:
                    return call()
                except OSError as error:
                    self._trying[thread] = since, error
                with self.changed:
                    self.changed.wait_for(lambda: self.stopped, pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            raise Stopped
        finally:
            self._trying.pop(thread, None)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """After a failure that is not the log's, such as a lack of memory, only a new run is sure to be whole."""
        try:
            yield
        except Stopped:
            pass
        except Exception as error:
            with self.changed:
                self.error = error
                self._abandon_run()
                self.changed.wait_for(lambda: self.stopped, _LONGEST_PAUSE)
