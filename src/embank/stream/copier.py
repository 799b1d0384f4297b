"""Copies a step's changed rows to staging, while the trainer goes on to its next forward pass."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from embank._util.threads import work_alone
from embank.engine.changes import Cursor, Hook
from embank.engine.engine import Engine
from embank.errors import UsageError
from embank.stream.extra import Extra
from embank.stream.message import Kind, Label, Stamp
from embank.stream.scanner import Scanner
from embank.stream.sender import Scan, Sender, Stopped
from embank.stream.source import Source
from embank.stream.spool import Spool


@dataclass(eq=False)
class Request:
    """A call for a version of the rows as they are now.

    It is valid until a row changes. Until then it can wait for room in the sender's queue, or be copied again if the
    log needs a new run or a snapshot.

    Attributes:
        event: On a GPU, a CUDA event that marks the end of the step.
        met: Whether its rows have been copied and queued.
    """

    extra: Extra
    stamp: Stamp | None
    event: Any
    time: float = field(default_factory=time.time)
    met: bool = False
    failed: bool = False


class Copier:
    """Turns each `Request` into a delta for the sender, and owns a publisher's three threads: copy, scan and send.

    The lock `sender.changed` guards its attributes too.

    Attributes:
        error: Why the last copy failed, until the trainer is told. That copy's rows are marked as changed again.
    """

    def __init__(
        self, engine: Engine, precisions: Sequence[str], sender: Sender, after_step: Hook, before_close: Hook
    ) -> None:
        self._engine, self._precisions, self.sender, self._changed = engine, precisions, sender, sender.changed
        self.cursor, self._process = Cursor(self._before_change, after_step, before_close), os.getpid()
        self.request: Request | None = None
        self.error: Exception | None = None
        self._source: Source | None = None
        self._copying: int | None = None  # the id of the thread that is copying
        self._streams = dict[torch.device, torch.cuda.Stream]()
        works = {"copy": self._copy_requests, "scan": Scanner(sender).run, "send": self._send_then_close}
        self._threads = {
            name: threading.Thread(target=_alone, args=[work], name=f"embank-publish-{name}", daemon=True)
            for name, work in works.items()
        }
        for thread in self._threads.values():
            thread.start()

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_busy(self) -> bool:
        """Whether a copy runs, or is about to. While the queue is full, none starts and changed rows add up."""
        return bool(self._copying) or self._can_copy()

    def _can_copy(self) -> bool:
        request, sender = self.request, self.sender
        if not request or request.failed or self._copying or sender.stopped or not sender.has_room:
            return False
        return not request.met or not sender.run or (sender.asked and not sender.scan)

    def submit(self, extra: Extra, stamp: Stamp | None, blocking: bool) -> None:
        device = self._engine.rows.device
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        request = Request(extra, stamp, event)
        with self._changed:
            self._join()
            self.request = request
            if not (blocking and self._can_copy()):
                self._changed.notify_all()
                return
            self._copying = threading.get_ident()
        self._meet(request)

    def join(self) -> None:
        with self._changed:
            self._join()

    def _join(self) -> None:
        if self._copying == threading.get_ident():  # Ctrl-C came just before or after a blocking copy
            self._copying = None
            self._changed.notify_all()
        if self.is_busy:
            with record_function("embank.publish.join"):
                self._changed.wait_for(lambda: not self.is_busy)

    def _before_change(self) -> None:
        if self.inherited:
            return
        if self._engine.rows.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UsageError("a CUDA graph cannot hold a step that is published: its replays would go unnoticed")
        if self.request:  # without one, no copy runs or can start
            with self._changed:
                self._join()
                self.request = None

    def _copy_requests(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.sender.stopped or self._can_copy())
                if self.sender.stopped or not (request := self.request):
                    return
                self._copying = threading.get_ident()
            self._meet(request)

    def _meet(self, request: Request) -> None:
        try:
            with record_function("embank.publish.copy"), self._on_side_stream(request.event):
                self._copy(request)
        except BaseException as error:
            request.failed = True
            if not isinstance(error, Exception):
                raise
            self.error = error
        finally:
            with self._changed:
                self._copying = None
                self._changed.notify_all()

    def _copy(self, request: Request) -> None:
        changes, sender = self._engine.rows.changes, self.sender
        assert changes
        source, self._source = self._source, None  # if `take` fails, changes are lost: no source means a new run
        taken, run = changes.take(self.cursor), sender.run
        changed = {table: rows for table, rows in taken.items() if rows is not None}
        if starts_run := not (source and run and len(changed) == len(taken)):
            source, run, changed = Source(self._engine, self._precisions), uuid.uuid4().hex, {}
        assert source and run
        label, parts, scan = Label(Kind.DELTA, run, sender.next_version, request.time), Spool(), None
        try:
            for part in source.delta(label, changed, request.extra.pack(), request.stamp):
                parts.add(part)
            if starts_run or sender.wants_snapshot:
                whole = label._replace(kind=Kind.SNAPSHOT)
                scan = Scan(whole, self._scanned(source.snapshot(whole), request.event), self._covering)
        except BaseException:
            for table, rows in changed.items():
                changes.note(table, rows)
            self._source = None if starts_run else source
            raise
        with self._changed:
            sender.submit(label, request.stamp, parts, scan, starts_run)
            self._source, request.met = source, True

    def _covering(self) -> int:
        """The first version that has every change so far: the last one, unless rows have changed since."""
        return self.sender.next_version - bool(self.request and self.request.met)

    def _scanned(self, parts: Iterator[np.ndarray], event: Any) -> Iterator[np.ndarray]:
        """A snapshot's parts. Raises `Stopped` once a table is replaced, as by a load, even if that broke the scan."""
        while not self._replaced():
            try:
                with self._on_side_stream(event):
                    part = next(parts, None)
            except Exception:
                if self._replaced():
                    break
                raise
            if part is None:
                return
            yield part
        raise Stopped

    def _replaced(self) -> bool:
        return any(rows is None for rows in list(self.cursor.rows.values()))

    @contextlib.contextmanager
    def _on_side_stream(self, event: Any) -> Iterator[None]:
        if event is None:
            yield
            return
        event.synchronize()
        if (stream := self._streams.get(event.device)) is None:
            stream = self._streams[event.device] = torch.cuda.Stream(event.device)
        with torch.cuda.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()  # the flags are cleared before the next step sets any

    def _send_then_close(self) -> None:
        try:
            self.sender.send_deltas()
        finally:
            self._threads["scan"].join()
            self.sender.log.close()

    def stop(self, seconds: float) -> None:
        """Ends the threads, and lets go of the log and the tables. It waits up to `seconds` for a thread that hangs."""
        with self._changed:
            self.sender.stopped = True
            self._changed.notify_all()
        deadline = time.monotonic() + seconds
        for thread in self._threads.values():
            thread.join(max(0, deadline - time.monotonic()))
        self.request = self._source = self.sender.scan = None

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads.values()


def _alone(work: Callable[[], None]) -> None:
    work_alone()
    work()
