"""`Publisher`, the trainer's end of a stream, and its `Copier`, which turns changed rows into deltas."""

import contextlib
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.optim import Optimizer
from torch.profiler import record_function

from embank._util.communicator import together
from embank._util.files import explained
from embank._util.threads import Owner, between_calls, check_ranks_in_step, start_thread, uninterrupted, weakly
from embank.engine.engine import Engine
from embank.engine.handles import dense_step_hooks
from embank.errors import ConfigError, StreamError, UsageError
from embank.modules.bags import EmbeddingBags
from embank.serving.codec import code_of
from embank.serving.quantizing import Precision, precisions_of
from embank.stream.dense import DenseSteps
from embank.stream.log_writer import LogWriter
from embank.stream.logs import LogLocation, open_log
from embank.stream.message import Label, MessageKind, PublishSequence
from embank.stream.metadata import Extra
from embank.stream.publisher_state import Cancelled, CopyRequest, PublisherState, Scan, StagedDelta
from embank.stream.source import Source
from embank.tables.changes import Cursor, Hook
from embank.tables.table_set import check_has_rows

_AWAITED_BYTES = 256 << 20  # of the first snapshot: the constructor waits for this much
_LAST_SECONDS = 3.0  # for which a publisher that nobody has closed still tries


class Publisher:
    """Sends the rows of `bags` to a log: a snapshot, and then the rows that changed, every `every` steps.

    Keep it for as long as it should publish, and then close it. Call it from the thread that trains. For a
    `ShardedBags`, all ranks make one and call it alike, and the first rank's `extra` is sent.

    If the log has a version already and the tables were neither trained nor loaded, the snapshot waits for their first
    step. So a restarted job may make its publisher before it loads.

    Example:
        with embank.Publisher(bags, "log", precision="int8", every=10):
            for batch in batches:
                model(batch).backward()
                optimizer.step()  # every tenth makes a version
                optimizer.zero_grad()

    Args:
        log: A folder, a `redis://` URL, or an `embank.stores.Redis` to give the log a namespace.
        precision: As for `embank.quantize`.
        every: Optimizer steps between versions. With None, only `publish` and `flush` make one.
        blocking_copy: Whether the step itself copies its rows to staging. If not, another thread does.
        extra: Gives the dense state for a version, as values that `embank.save` takes. It is called as a step ends.
        timeout: The seconds for which the log may fail before a step, or any call here, raises `StreamError`.
        snapshot_after: The bytes of deltas between snapshots. By default twice a snapshot's size.

    Raises:
        StreamError: The log is out of reach, or has another publisher.
        RangeError: A row has NaN, or values that its precision cannot hold. A later step may raise it too.
    """

    def __init__(
        self,
        bags: EmbeddingBags,
        log: LogLocation,
        *,
        precision: Precision = "fp32",
        every: int | None = 1,
        blocking_copy: bool = False,
        extra: Callable[[], Any] | None = None,
        timeout: float = 30.0,
        snapshot_after: int | None = None,
    ) -> None:
        if not isinstance(bags, EmbeddingBags):
            raise ConfigError(f"expected an EmbeddingBags or Embeddings, not {type(bags).__name__}")
        check_has_rows(bags.device)
        if bags.trainer.was_captured:
            raise UsageError("a CUDA graph holds a step of these tables, which a Publisher cannot follow: step eagerly")
        for name, count in {"every": every, "snapshot_after": snapshot_after}.items():
            if count is not None and not (type(count) is int and count > 0):
                raise ConfigError(f"{name} must be a whole number from 1, or None, not {count!r}")
        if not (extra is None or callable(extra)):
            raise ConfigError("extra must be a function that gives the dense state, such as dense.state_dict")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError(f"timeout must be above 0 seconds, not {timeout!r}")
        precisions = precisions_of(bags.tables, precision)
        for one in precisions:
            code_of(one)
        self._every, self._blocking, self._extra = every, blocking_copy, extra
        self._steps, self._trainer = 0, bags.trainer
        self._dense = DenseSteps() if extra else None
        self._awaited = set[int]()  # the dense parameters whose step a version waits for
        self._held: Extra | None = None  # and its extra so far

        engine = self._engine = bags.engine
        ranks = self._ranks = engine.tables.sharding.communicator if engine.tables.sharding else None
        self._rank = ranks.rank if ranks else 0
        self._sequence = PublishSequence(ranks.first(uuid.uuid4().hex[:16])) if ranks else None
        with contextlib.ExitStack() as undo:
            with together(ranks):
                bags.check()
                engine.tables.check_usable()
                # Rows that come from their stores say nothing of the dense state, which may be yet to load.
                is_trained = bags.trainer.has_stepped or engine.tables.is_restored(counting_stores=not extra)
                first_log = open_log(log)
                own_log = undo.enter_context(contextlib.closing(first_log.of_rank(self._rank)))
                self._state = PublisherState(str(own_log), timeout, snapshot_after)
                self._writer = LogWriter(self._state, own_log, first_log, self._rank, ranks.size if ranks else 1)
            undo.pop_all()

        hooks = map(weakly, (self._after_step, self.close, self._before_backward, self._purge))
        self._copier = Copier(engine, precisions, self._writer, *hooks)
        if extra:
            dense_step_hooks.append(hook := partial(_call_if_alive, weakref.WeakMethod(self._after_dense_step)))
            self._unhook = weakref.finalize(self, dense_step_hooks.remove, hook)
        self._owner = self._copier.owner
        self._finalizer = weakref.finalize(self, self._copier.abandon)
        try:
            pointer = self._state.pointer
            has_version = self._on_any_rank(bool(pointer and pointer.servables))
            self._is_withheld = has_version and self._on_any_rank(not is_trained)
            with together(ranks):
                engine.tables.watch(self._copier.cursor)
                if not self._is_withheld:
                    self.publish()
                    self._state.wait_for_delivery(or_scanned_bytes=_AWAITED_BYTES)
        except BaseException:
            self._stop()
            raise

    @property
    def version(self) -> int | None:
        """The newest version that replicas can have. None while a run's first snapshot is under way."""
        servable = self._state.servable
        return servable.last if servable else None

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    @property
    def newest_time(self) -> float | None:
        """When the log's newest version was made, in seconds since 1970."""
        pointer = self._state.pointer
        return pointer.time if pointer else None

    @property
    def queued_versions(self) -> int:
        """How many versions are staged, and not yet in the log."""
        pointer = self._state.pointer
        return self._state.next_version - (pointer.version + 1 if pointer else 0)

    @property
    def snapshot_size(self) -> int | None:
        """The bytes of the last complete snapshot."""
        return self._state.snapshot_size or None

    @between_calls
    def publish(self, *, whole: bool = False) -> None:
        """Makes a version of the rows and the extra as they are now, and does not wait for the log.

        With `whole`, replicas load all rows anew. That is for changes made through a table's raw memory.
        """
        self._check_open()
        self._trainer.check_handles()
        tables = self._engine.tables
        tables.record_new_rows()
        if whole:
            tables.before_change(replaced=range(len(tables.declared)))
        with record_function("embank.publish"):
            self._submit(self._take_extra())
        self._state.raise_failure()

    @between_calls
    def sync(self) -> None:
        """Waits until the last version's rows have been copied to staging."""
        self._check_open()
        self._state.wait_for_copy()
        self._state.raise_failure()

    @between_calls
    def flush(self) -> None:
        """Publishes any change that is left, and waits until replicas can have it. A folder is synced to its disk."""
        check_ranks_in_step(self._ranks.size if self._ranks else 1)
        self._check_open()
        if self._is_withheld and not self._has_own_rows():
            warnings.warn(
                f"the tables were never trained, loaded or written, so {self._state.log_name} keeps its last version. "
                "To replace that with their first values, call publish()",
                stacklevel=4,  # past the two wrappers
            )
            return
        self._trainer.check_handles()
        self._engine.tables.record_new_rows()
        with record_function("embank.publish.flush"):
            is_stale = self._on_any_rank(self._state.begin_flush()) or self._has_new_dense_weights()
            with together(self._ranks):
                if is_stale:
                    self.publish()
                self._state.wait_for_delivery()
                servable = self._state.servable
                with explained(f"cannot sync {self._writer.log}", StreamError):
                    self._writer.log.sync(servable.base if servable else 0)

    @between_calls
    def close(self) -> None:
        """Flushes, stops tracking and lets go of the log. It is closed even if that raises."""
        check_ranks_in_step(self._ranks.size if self._ranks else 1)
        if self._finalizer.alive and not self._owner.is_forked:
            try:
                self.flush()
            finally:
                self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._finalizer.alive and not self._owner.is_forked:
            # The step may be half done, so what it changed is not published.
            self._state.drain(_LAST_SECONDS)
            self._stop()

    def __reduce__(self) -> Any:
        raise UsageError("a Publisher cannot be copied or pickled: a log has one at a time")

    def _after_step(self) -> None:
        if self._owner.is_forked:
            return
        self._steps += 1
        is_due = self._every and (self._is_withheld or self._steps % self._every == 0)
        if self._ranks:
            # If any rank's queue is full, all skip the version, or they might never have one in common.
            is_due = is_due and not self._ranks.any(not self._state.has_room)
        elif self._every and not is_due and self._state.scan:
            # Replicas should not wait `every` steps for the version that makes a scan servable.
            is_due = self._state.is_next_version_awaited
        if is_due and self._dense and (awaited := self._dense.awaited()):
            self._awaited, self._held = awaited, self._take_extra()
        elif is_due:
            self.publish()
        self._state.raise_failure()

    @uninterrupted
    def _after_dense_step(self, optimizer: Optimizer) -> None:
        if self._dense and not self._owner.is_forked and (stepped := self._dense.note_step(optimizer)) & self._awaited:
            with self._engine.lock:  # the optimizer may be another thread's
                if self._awaited - stepped:
                    self._awaited, self._held = self._awaited - stepped, self._take_extra()
                elif self._awaited:
                    self._awaited = set()
                    self.publish()

    def _before_backward(self) -> None:
        """The next step begins, so a dense step that is still awaited was skipped."""
        held, self._held, self._awaited = self._held, None, set()
        if held and not self._owner.is_forked and not self._copier.is_any_replaced():  # as by a load, after `held`
            self._submit(held)

    def _purge(self) -> None:
        """Starts a new run, whose snapshot has only today's rows, and has the log drop all earlier ones."""
        self._check_open()
        if self._is_withheld and not self._has_own_rows():
            raise UsageError(
                f"the tables were never trained, loaded or written, so a purge would replace the rows in "
                f"{self._state.log_name} by first values. Load the model first, and then delete and purge"
            )
        with together(self._ranks):
            self.publish(whole=True)
        self.flush()  # until all ranks have the new run, each must keep the old one
        self._state.request_purge()
        self.flush()
        with together(self._ranks):
            self._state.raise_failure()

    def _take_extra(self) -> Extra:
        extra = self._extra() if self._extra else None  # on all ranks, as it may gather from them
        return Extra(None if self._rank else extra)

    def _submit(self, extra: Extra) -> None:
        self._held, self._is_withheld = None, False
        if self._sequence:
            self._sequence = self._sequence._replace(number=self._sequence.number + 1)
        request = CopyRequest(extra, self._sequence, _event_on(self._engine.tables.device))
        if self._state.submit(request, self._blocking):
            self._copier.copy(request)

    def _has_new_dense_weights(self) -> bool:
        """Collective. Whether a tensor of `extra` has changed since the last version, as it may without a step."""
        sent = request.extra.tensors if (request := self._state.request) else {}
        if not (self._extra and self._on_any_rank(bool(sent))):
            return False
        now = self._take_extra().tensors
        return self._on_any_rank(now.keys() != sent.keys() or not all(torch.equal(now[n], sent[n]) for n in now))

    def _has_own_rows(self) -> bool:
        """Collective. Whether the tables may hold anything but their first values."""
        tables = self._engine.tables
        is_changed = self._on_any_rank(self._trainer.has_stepped or tables.is_touched)
        return is_changed or not self._on_any_rank(not tables.is_restored(counting_stores=True))

    def _on_any_rank(self, flag: bool) -> bool:
        return self._ranks.any(flag) if self._ranks else flag

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("this publisher is closed")
        if self._owner.is_forked:
            raise UsageError("a publisher belongs to the process that made it, and cannot be used in a fork")

    def _stop(self) -> None:
        self._finalizer.detach()
        if self._extra:
            self._unhook()
        self._copier.stop()
        self._engine.tables.unwatch(self._copier.cursor)


def _call_if_alive(method: Callable[[], Any], optimizer: Optimizer) -> None:
    if alive := method():
        alive(optimizer)


def _event_on(device: torch.device) -> Any:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class Copier:
    """Tracks a module's changed rows and copies them into deltas, while the trainer goes on to its next forward pass.

    The next change to any row waits for the copy. One thread at a time copies: the one that the state has chosen.
    It also starts and stops all threads, none of which may keep the `Publisher` alive.
    """

    def __init__(self, engine: Engine, precisions: Sequence[str], writer: LogWriter, *hooks: Hook) -> None:
        self._engine, self._precisions, self._state = engine, precisions, writer.state
        self.cursor = Cursor(self._before_change, *hooks)
        self.cursor.is_reading = lambda: writer.state.scan is not None
        self.owner = Owner()
        self._source: Source | None = None  # of the current run
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._threads = [start_thread("embank-publish-copy", self._copy_requests), *writer.start()]

    def stop(self) -> None:
        """Ends the threads, and lets go of the log and the tables. It waits only a while for a thread that hangs."""
        self._state.stop()
        deadline = time.monotonic() + _LAST_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._source = None

    def abandon(self) -> None:
        """Stops for a publisher that is dropped, or open at exit. In case that is mid-step, a step ends tracking."""
        if self.owner.is_forked:
            return
        if threading.current_thread() in self._threads:  # garbage is collected in any thread, and none can join itself
            start_thread("embank-publish-end", self.abandon)
            return
        self._state.drain(_LAST_SECONDS)
        self.stop()
        self.cursor.after_step = self._after_abandoned_step
        warnings.warn(f"the Publisher to {self._state.log_name} was never closed, and publishes no more", stacklevel=1)

    def _after_abandoned_step(self) -> None:
        (tables := self._engine.tables).unwatch(self.cursor)
        if not tables.cursors:
            raise UsageError(
                f"this step was applied but not published, as the Publisher to {self._state.log_name} was dropped. "
                "Keep a reference to it for as long as it should publish, and then close() it"
            )

    def copy(self, request: CopyRequest) -> None:
        """Makes the copy that the state has let this thread begin."""
        try:
            with record_function("embank.publish.copy"), self._on_side_stream(request.event):
                self._stage(request)
        except BaseException as error:
            self._state.fail_copy(request, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._state.end_copy()

    def _copy_requests(self) -> None:
        while request := self._state.begin_copy():
            self.copy(request)

    def _before_change(self) -> None:
        if self.owner.is_forked:
            return
        if self._engine.tables.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UsageError("a CUDA graph cannot hold a step that is published: its replays would go unnoticed")
        if self._state.request:  # without one, no copy runs or can start
            self._state.withdraw_request()

    def _stage(self, request: CopyRequest) -> None:
        """Takes the changed rows, and queues their delta. If encoding fails, they are marked as changed again."""
        tables = self._engine.tables
        source, self._source = self._source, None  # a failure from here on may lose changes, so it means a new run
        taken = tables.take_changes(self.cursor)
        changed = {table: rows for table, rows in taken.items() if rows is not None}  # None: the table was replaced
        run = self._state.run
        starts_run = not (source and run and len(changed) == len(taken))
        if starts_run:
            source = Source(tables, self._precisions)
            run = uuid.uuid4().hex
            changed = {}
        assert source and run
        label = Label(MessageKind.DELTA, run, self._state.next_version, request.time)
        delta = StagedDelta(label, request.sequence)
        scan = None
        try:
            for part in source.parts(label, request.extra.encode(), changed, request.sequence):
                delta.add(part)
            if starts_run or self._state.wants_snapshot:
                snapshot = label._replace(kind=MessageKind.SNAPSHOT)
                scan = Scan(snapshot, self._until_replaced(source.snapshot(snapshot), request.event))
        except BaseException:
            for table, rows in changed.items():
                tables.note_changed(table, rows)
            self._source = None if starts_run else source
            raise
        self._state.enqueue(request, delta, scan, starts_run)
        self._source = source

    def _until_replaced(self, parts: Iterator[np.ndarray], event: Any) -> Iterator[np.ndarray]:
        """A snapshot's parts. Raises `Cancelled` once a table is replaced, as by a load, even if that broke a read."""
        while not self.is_any_replaced():
            try:
                with self._on_side_stream(event):
                    part = next(parts, None)
            except Exception:
                if self.is_any_replaced():
                    break
                raise
            if part is None:
                return
            yield part
        raise Cancelled

    def is_any_replaced(self) -> bool:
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
