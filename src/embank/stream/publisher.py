"""`Publisher`: the trainer's end of a stream. It decides when a version is made, and reports failures."""

import contextlib
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from torch.profiler import record_function

from embank.engine.changes import Hook
from embank.engine.memory import check_has_rows
from embank.engine.ranks import together
from embank.engine.rows import Rows
from embank.errors import ConfigError, StreamError, UsageError
from embank.modules.bags import EmbeddingBags
from embank.serving.codec import code_of
from embank.serving.quantizing import Precision, precisions_of
from embank.stream.extra import Extra
from embank.stream.logs import Location, open_log
from embank.stream.message import Stamp
from embank.stream.sender import Sender

if TYPE_CHECKING:
    from embank.stream.copier import Copier

_AWAITED_BYTES = 256 << 20  # of the first snapshot: the constructor waits for this much
_LAST_SECONDS = 3.0  # for which a publisher that nobody has closed still tries
_TICK = 0.05


class Publisher:
    """Sends the rows of `bags` to a log: a snapshot, and then the rows that changed, every `every` steps.

    Keep it for as long as it should publish, and then close it. Call it from the thread that trains. For a
    `ShardedBags`, all ranks make one and call it alike, and the first rank's `extra` is sent.

    Args:
        log: A folder, a `redis://` URL, or an `embank.stores.Redis` to give the log a namespace.
        precision: As for `embank.quantize`.
        every: Optimizer steps between versions. With None, only `publish` and `flush` make one.
        blocking_copy: Whether the step itself copies its rows to staging. If not, another thread does.
        extra: Gives the dense state for a version, as values that `embank.save` takes. It is called as the step ends.
        timeout: The seconds for which the log may fail before a step, or any call here, raises `StreamError`.
        snapshot_after: The bytes of deltas between snapshots. By default twice a snapshot's size.

    Raises:
        StreamError: The log is out of reach, or has another publisher.
        RangeError: A row has NaN, or values that its precision cannot hold. A later step may raise it too.
    """

    def __init__(
        self,
        bags: EmbeddingBags,
        log: Location,
        *,
        precision: Precision = "fp32",
        every: int | None = 1,
        blocking_copy: bool = False,
        extra: Callable[[], Any] | None = None,
        timeout: float = 30.0,
        snapshot_after: int | None = None,
    ) -> None:
        from embank.stream.copier import Copier  # which imports Numba

        if not isinstance(bags, EmbeddingBags):
            raise ConfigError(f"expected an EmbeddingBags or Embeddings, not {type(bags).__name__}")
        check_has_rows(bags.device)
        for name, count in {"every": every, "snapshot_after": snapshot_after}.items():
            if count is not None and not (type(count) is int and count > 0):
                raise ConfigError(f"{name} must be a whole number from 1, or None, not {count!r}")
        if not (extra is None or callable(extra)):
            raise ConfigError("extra must be a function that gives the dense state, such as dense.state_dict")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError(f"timeout must be above 0 seconds, not {timeout!r}")
        for one in (precisions := precisions_of(bags.tables, precision)):
            code_of(one)
        ranks = self._ranks = bags.engine.sharding.ranks if bags.engine.sharding else None
        self._stamp = Stamp(ranks.first(uuid.uuid4().hex[:16])) if ranks else None
        self._every, self._blocking, self._extra, self._steps = every, blocking_copy, extra, 0
        with contextlib.ExitStack() as undo:
            with together(ranks):
                bags.check()
                bags.engine.check_rows()
                self._sender = Sender(open_log(log), ranks, timeout, snapshot_after)
                undo.callback(self._sender.log.close)
            undo.pop_all()
        self._engine, self._rows = bags.engine, bags.engine.rows
        self._copier = Copier(bags.engine, precisions, self._sender, _weakly(self._after_step), _weakly(self.close))
        self._finalizer = weakref.finalize(self, _abandon, self._copier, self._rows)
        try:
            with together(ranks):
                self._rows.watch(self._copier.cursor)
                self.publish()
                self._wait(lambda: self._is_delivered() or bool((s := self._sender.scan) and s.size >= _AWAITED_BYTES))
        except BaseException:
            self._stop()
            raise

    @property
    def version(self) -> int | None:
        """The newest version that replicas can have. None while a run's first snapshot is under way."""
        servable = self._sender.servable
        return servable.last if servable else None

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    @property
    def newest_time(self) -> float | None:
        """When the log's newest version was made, in seconds since 1970."""
        head = self._sender.head
        return head.time if head else None

    @property
    def queued_versions(self) -> int:
        """Those that are staged, and not yet in the log."""
        head = self._sender.head
        return self._sender.next_version - (head.version + 1 if head else 0)

    @property
    def snapshot_size(self) -> int | None:
        """The bytes of the last whole snapshot."""
        return self._sender.snapshot_size or None

    def publish(self, *, whole: bool = False) -> None:
        """Makes a version of the rows and the extra as they are now, and does not wait for the log.

        With `whole`, replicas load all rows anew. That is for changes made through the tensors of a state dict.
        """
        self._check_open()
        self._engine.settle_owners()
        if whole:
            self._rows.will_change(range(len(self._rows.tables)))
        self._stamp = self._stamp and self._stamp._replace(number=self._stamp.number + 1)
        with record_function("embank.publish"):
            extra = self._extra() if self._extra else None  # on all ranks, as it may gather from them
            self._copier.submit(Extra(None if self._sender.rank else extra), self._stamp, self._blocking)
        self._raise_failure()

    def sync(self) -> None:
        """Waits until the last version's rows have been copied to staging."""
        self._check_open()
        self._copier.join()
        self._raise_failure()

    def flush(self) -> None:
        """Publishes any change that is left, and waits until replicas can have it. A folder is synced to its disk."""
        self._check_open()
        self._engine.settle_owners()
        copier, sender = self._copier, self._sender
        with record_function("embank.publish.flush"):
            copier.join()
            copier.error = None  # if its cause is still there, it comes again
            with sender.changed:
                sender.look()
                stale = not copier.request or copier.request.failed or not (sender.servable or sender.scan)
            stale = self._ranks.any(stale) if self._ranks else stale
            with together(self._ranks):
                if stale:
                    self.publish()
                self._wait(self._is_delivered)
                try:
                    sender.log.sync(servable.base if (servable := sender.servable) else 0)
                except OSError as error:
                    raise StreamError(f"cannot sync {sender.log}: {error}") from None

    def close(self) -> None:
        """Flushes, stops tracking and lets go of the log. It is closed even if that raises."""
        if self._finalizer.alive and not self._copier.inherited:
            try:
                self.flush()
            finally:
                self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._finalizer.alive:  # the step may be half done, so what it changed is not published
            _drain(self._copier)
            self._stop()

    def __reduce__(self) -> Any:
        raise UsageError("a Publisher cannot be copied or pickled: a log has one at a time")

    def _after_step(self) -> None:
        if self._copier.inherited:
            return
        self._steps += 1
        scan = self._sender.scan
        # Replicas should not wait `every` steps for the version that makes a scan servable. One rank cannot make it.
        awaited = scan and scan.end == self._sender.next_version and (self._sender.asked or not self._sender.servable)
        if self._every and (self._steps % self._every == 0 or (awaited and not self._ranks)) and not self._must_skip():
            self.publish()
        else:
            self._raise_failure()

    def _must_skip(self) -> bool:
        """Whether any rank's queue is full. All skip the version then, or they might never have one in common."""
        if not self._ranks:
            return False
        with self._sender.changed:
            is_full = not self._sender.has_room
        return self._ranks.any(is_full)

    def _is_delivered(self) -> bool:
        request, sender = self._copier.request, self._sender
        met = request and request.met and not self._copier.is_busy
        finishing = sender.scan and sender.scan.end is not None
        return bool(met and sender.is_idle and sender.servable and not (sender.asked or finishing))

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._sender.changed:
            while not self._sender.changed.wait_for(done, _TICK):
                self._raise_failure()

    def _raise_failure(self) -> None:
        if error := self._copier.error:
            self._copier.error = None
            raise error
        self._sender.check()

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("this publisher is closed")
        if self._copier.inherited:
            raise UsageError("a publisher belongs to the process that made it, and cannot be used in a fork")

    def _stop(self) -> None:
        self._finalizer.detach()
        self._copier.stop(_LAST_SECONDS)
        self._rows.unwatch(self._copier.cursor)


def _weakly(method: Hook) -> Hook:
    """`method` as a hook that does not keep its publisher alive."""
    reference = weakref.WeakMethod(method)
    return lambda: alive() if (alive := reference()) else None


def _drain(copier: "Copier") -> None:
    """Gives the versions that were already made a short while to reach the log."""
    sender = copier.sender

    def done() -> bool:
        scanning = copier.request and sender.scan and not sender.servable
        return not copier.is_busy and sender.is_idle and not scanning

    with sender.changed:
        sender.changed.wait_for(done, _LAST_SECONDS)


def _abandon(copier: "Copier", rows: Rows) -> None:
    """Stops a publisher that is dropped, or open at exit. That may be in mid-step, so tracking ends after a step."""
    if copier.inherited:
        return
    if copier.is_own_thread():  # the garbage collector can run in any thread, and this one cannot wait for itself
        threading.Thread(target=_abandon, args=(copier, rows), name="embank-publish-end").start()
        return
    _drain(copier)
    copier.stop(_LAST_SECONDS)
    copier.cursor.after_step = lambda: rows.unwatch(copier.cursor)
    warnings.warn(f"the Publisher to {copier.sender.log} was never closed, and publishes no more", stacklevel=1)
