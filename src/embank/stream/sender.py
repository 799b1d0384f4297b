"""Takes staged versions to the log, and keeps the log bounded.

One thread sends deltas and another scans snapshots, so that a snapshot holds no delta up. Both try again until the log
answers, and the trainer never waits for either.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from torch.profiler import record_function

from embank.errors import StreamError
from embank.stream.head import Head, Servable
from embank.stream.logs import Log
from embank.stream.message import DamagedError, Kind, Label
from embank.stream.spool import Spool

Result = TypeVar("Result")

_QUEUED_VERSIONS, _QUEUED_BYTES = 16, 64 << 20  # past either, changes coalesce
_LEAST_DELTA, _LEAST_PERIOD = 16 << 10, 16 << 20  # bytes that a delta counts as, and that lie between snapshots
_SYNC_BYTES = 256 << 20  # of a snapshot, so that little waits to be written at its end
_IDLE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 0.02, 0.5  # seconds


class Stopped(Exception):
    """The work in hand is no longer wanted."""


@dataclass(eq=False)
class Scan:
    """A snapshot under way.

    Attributes:
        covering: Gives the first version that has every change so far.
        end: What that gave once all parts were made.
    """

    label: Label
    parts: Iterator[np.ndarray]
    covering: Callable[[], int]
    size: int = 0
    end: int | None = None


class _Staged(NamedTuple):
    label: Label
    parts: Spool


class Sender:
    """`changed` guards all attributes, and is notified when one changes.

    Attributes:
        run: That of the last version submitted. None calls for a new one, as when the log has lost data.
        asked: Whether a replica waits for a snapshot.
        error: What ended a scan, until the trainer is told.
    """

    def __init__(self, log: Log, timeout: float, snapshot_after: int | None) -> None:
        self.log, self._timeout, self._snapshot_after = log, timeout, snapshot_after
        self.changed, self._announcing = threading.Condition(), threading.Lock()
        self.run: str | None = None
        self.head: Head | None = None
        self.scan: Scan | None = None
        self.error: Exception | None = None
        self.next_version, self.asked, self.stopped = 0, False, False
        self._queue: deque[_Staged] = deque()
        self._since_snapshot = self._snapshot_size = 0
        self._looks_wanted = self._looks = 0
        self._trying: dict[int, tuple[float, Exception | None]] = {}  # by thread: since when, and the last failure
        self._complained, self._rendered = -timeout, b""  # the head, as the log has it
        try:
            log.claim()
            self._adopt(log.head())
        except OSError as error:
            log.close()
            raise StreamError(f"cannot publish to {log}: {error}") from None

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
        period = self._snapshot_after or max(2 * self._snapshot_size, _LEAST_PERIOD)
        return not self.scan and (self.asked or not self.servable or self._since_snapshot >= period)

    @property
    def is_idle(self) -> bool:
        """Whether the log had all that was submitted, at a look that began after the last `look`."""
        return not self._queue and self._looks == self._looks_wanted

    def look(self) -> None:
        self._looks_wanted += 1
        self.changed.notify_all()

    def submit(self, label: Label, parts: Spool, scan: Scan | None, starts_run: bool) -> None:
        if starts_run or label.run == self.run:
            self.run, self.next_version = label.run, label.version + 1
            self._queue.append(_Staged(label, parts))
            self._since_snapshot += max(parts.size, _LEAST_DELTA)
            if scan:
                self.scan, self._since_snapshot = scan, 0

    def check(self) -> None:
        """Raises once for each `timeout` that the log fails for."""
        if error := self.error:
            self.error = None
            raise error
        for since, failure in list(self._trying.values()):
            if (now := time.monotonic()) - max(since, self._complained) > self._timeout:
                self._complained = now
                raise StreamError(
                    f"cannot publish to {self.log} for {now - since:.0f} s: {failure or 'it does not answer'}. "
                    "No change is lost: publishing goes on when the log is back"
                )

    def send_deltas(self) -> None:
        """A thread's work. While there is nothing to send, it still sees a loss, or that a replica has asked."""
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.stopped or not self.is_idle, _IDLE)
                staged, looks = self._queue[0] if self._queue else None, self._looks_wanted
            with self._reporting():
                self._send(staged) if staged else self._announce(lambda head: head)
            with self.changed:
                if self.stopped:
                    return
                if self._queue and self._queue[0] is staged:
                    self._queue.popleft()
                self._looks, staged = looks, None
                self.changed.notify_all()

    def _send(self, staged: _Staged) -> None:
        _, run, version, when = label = staged.label

        def append() -> None:  # all of it each time: a server that has restarted may lack the earlier parts
            for part, data in enumerate(staged.parts):
                self.log.append(label.lane, version, part, data)
                self._trying[threading.get_ident()] = time.monotonic(), None

        def advanced(head: Head | None) -> Head:
            servable = head.servable if head else None
            return Head(
                run, version, when, servable._replace(last=version) if servable and servable.run == run else servable
            )

        with record_function("embank.publish.send"):
            self._persist(append)
            self._announce(advanced)

    def _announce(self, change: Callable[[Head | None], Head | None]) -> None:
        with self._announcing:
            if (head := change(self.head)) is None:
                return
            rendered = self._rendered if head is self.head else head.render()
            intact, asked = self._persist(lambda: self.log.announce(rendered, self._rendered))
            found = rendered if intact else self._persist(self.log.head)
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

    def scan_snapshots(self) -> None:
        """A thread's work."""
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.stopped or self.scan)
                if self.stopped or not (scan := self.scan):
                    return
            try:
                with record_function("embank.publish.snapshot"):
                    self._scan(scan)
            except Exception as error:
                with self.changed:
                    if self.scan is scan and not isinstance(error, Stopped):
                        self.error, self.asked = error, False
            with self.changed:
                self.scan, scan = None if self.scan is scan else self.scan, None
                self.changed.notify_all()

    def _scan(self, scan: Scan) -> None:
        (_, run, base, _), lane, count = scan.label, scan.label.lane, 0

        def go_on() -> None:
            if self.stopped or self.scan is not scan:
                raise Stopped

        def committed(head: Head | None) -> Head:
            go_on()
            assert head and scan.end is not None
            return head._replace(servable=Servable(run, base, scan.end, head.version))

        self._sweep()
        for data in scan.parts:
            go_on()
            self._persist(lambda: self.log.append(lane, base, count, data))  # noqa: B023
            if (scan.size + len(data)) // _SYNC_BYTES > scan.size // _SYNC_BYTES:
                self._sync(base)
            with self.changed:
                count, scan.size = count + 1, scan.size + len(data)
                self.changed.notify_all()
        with self.changed:
            scan.end = scan.covering()
            while not (self.head and self.head.run == run and self.head.version >= scan.end):
                go_on()
                self.changed.wait()
        self._sync(base)
        if self._persist(lambda: self.log.count(lane)) != count:  # the log has lost some
            self.asked = True
            raise Stopped
        earlier = self.servable
        self._announce(committed)
        self._snapshot_size, self.asked = scan.size, False
        self._sweep()
        if earlier:  # a replica that is a little behind still finds its deltas
            self._persist(lambda: self.log.trim(earlier.delta(0).lane, earlier.base), patient=True)

    def _sweep(self) -> None:
        """Removes the lanes that no replica can use: older runs and snapshots, and those that were left unfinished."""
        lanes = self._persist(self.log.lanes)
        with self.changed:
            head, scan, runs = self.head, self.scan, {self.run, *(staged.label.run for staged in self._queue)}
        live = {Label(Kind.DELTA, run, 0).lane for run in runs if run} | ({scan.label.lane} if scan else set())
        if head and head.servable:
            live |= {head.servable.snapshot.lane, head.servable.delta(0).lane}
        if dead := set(lanes) - live:
            self._sync(self.next_version)  # or a power cut could leave a head that names them
            for lane in dead:
                self._persist(lambda: self.log.trim(lane), patient=True)  # noqa: B023

    def _sync(self, since: int) -> None:
        self._persist(lambda: self.log.sync(since), patient=True)

    def _persist(self, call: Callable[[], Result], patient: bool = False) -> Result:
        """Tries until it works. With `patient`, slowness alone does not count as a failure."""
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
