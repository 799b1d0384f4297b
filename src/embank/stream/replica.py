"""`Replica`: the serving end of a stream."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from embank._util.threads import between_calls, hold_across_fork, new_lock, reset_after_fork, start_thread, weakly
from embank.batch import Batch
from embank.errors import ConfigError, PretrainedFileError, StreamError, UsageError
from embank.modules.base import settings_with
from embank.serving.bags import Device, OutOfRange, Placed, QuantizedBags
from embank.serving.codec import Ids
from embank.serving.placement import Offloading, Prefetcher
from embank.stream import target
from embank.stream.follower import Follower, PinTimeout
from embank.stream.log_reader import Version
from embank.stream.logs import LogLocation, StreamLog, open_log
from embank.stream.metadata import Description
from embank.tables.storage import Settings

_logger = logging.getLogger("embank.stream")

_WAIT, _FIRST_PAUSE, _LONGEST_PAUSE, _LAST_WAIT = 0.25, 0.01, 0.5, 10.0  # seconds


class Lag(NamedTuple):
    """How far the version that is served lies behind the log's newest. The seconds are by the trainer's clock."""

    versions: int
    seconds: float


class Pinned:
    """One version of a replica, for as long as its `with` block lasts."""

    def __init__(self, replica: "Replica", version: Version) -> None:
        self._replica: Replica | None = replica
        self.version, self.extra, self.run = version.label.version, version.extra, version.label.run

    def __call__(self, batch: Batch, *, features: Sequence[str] | None = None) -> Any:
        return self._held()(batch, features=features)

    def read(self, name: str, ids: Ids) -> Tensor:
        return self._held().read(name, ids)

    def items(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        return self._held().items(name)

    def topk(self, name: str, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self._held().topk(name, queries, k)

    def _held(self) -> "Replica":
        if self._replica is None:
            raise UsageError(f"version {self.version} is no longer pinned: use it inside its `with` block")
        return self._replica


class Replica(QuantizedBags):
    """Quantized tables that follow a `Publisher`'s log. Every lookup sees exactly one published version.

    It starts at the log's newest version, and moves on when you `poll`, or by itself after `follow`.

    Example:
        with embank.Replica("log").follow() as replica:
            pooled = replica(batch)
            with replica.pinned() as served:  # one version for several calls
                head.load_state_dict(served.extra)
                scores = head(served(batch))

    Args:
        timeout: The seconds to wait for the log to have a version. None waits for ever.
        out_of_range: By default the trainer's, as is `output_dtype`.
        prefetcher: As for `embank.quantize`, with `offload`. Tables that fit no memory need one.

    Attributes:
        error: Why the last poll could not catch up, or None. The last good version is served meanwhile.

    Raises:
        StreamError: There was no version to serve within `timeout`.
        MemoryError: The log's tables do not fit.
    """

    _maps_change = True

    def __init__(
        self,
        log: LogLocation,
        *,
        timeout: float | None = 30.0,
        device: Device = None,
        out_of_range: OutOfRange | None = None,
        output_dtype: torch.dtype | None = None,
        prefetcher: Prefetcher | None = None,
        offload: Iterable[str] | None = None,
    ) -> None:
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise ConfigError(f"timeout must be 0 or more seconds, or None, not {timeout!r}")
        settings_with(Settings(), out_of_range, output_dtype)
        place = torch.get_default_device() if device is None else torch.device(device)
        if place.type == "meta":
            raise ConfigError("a replica needs a device that has memory, not the meta device")
        names = list(offload) if isinstance(offload, Iterator) else offload  # joining may take several tries

        def allocate(description: Description) -> Placed:
            offloading = Offloading().extended([table.declared for table in description.tables], prefetcher, names)
            settings = settings_with(description.settings, out_of_range, output_dtype)
            return target.blank(description, place, settings, offloading)

        follower = Follower(open_log(log))
        try:
            super().__init__(follower.join(allocate, timeout))
        except BaseException:
            follower.close_logs()
            raise
        self._follower = follower
        self._polling = hold_across_fork(new_lock())
        self._poll_thread: threading.Thread | None = None
        self._stop_thread: Callable[[], object] = lambda: None
        self.error: Exception | None = None
        self.poll()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Has a child go on following, unless its tables are of no use there."""
        if self._poll_thread and self.device.type == "cpu" and not (self.offloaded or self._follower.stopped):
            self.follow()

    @property
    def version(self) -> int:
        return self._follower.served.label.version

    @property
    def version_time(self) -> float:
        """When `version` was made, in seconds since 1970 by the trainer's clock."""
        return self._follower.served.label.time

    @property
    def run(self) -> str:
        """The id of the run that is served. It changes when the trainer restarts or loads a checkpoint."""
        return self._follower.served.label.run

    @property
    def extra(self) -> Any:
        """The dense state of `version`. Use `pinned` to be sure that a lookup has the same."""
        return self._follower.served.extra

    @property
    def rows_applied(self) -> int:
        """How many rows it has applied so far, from snapshots and deltas."""
        return self._follower.rows_applied

    @property
    def lag(self) -> Lag:
        """How far it is behind the log, as of the log's last answer. If that is long ago, `error` says why."""
        follower = self._follower
        if not (follower.stopped or (self._poll_thread and self._poll_thread.is_alive())):
            with contextlib.suppress(StreamError):
                follower.log_reader.refresh()
        own, newest = follower.served.label, follower.log_reader.pointer
        if not newest or newest.run in follower.past_runs or (newest.run == own.run and newest.version <= own.version):
            return Lag(0, 0.0)
        return Lag(max(1, newest.version - own.version), max(0.0, newest.time - own.time))

    @between_calls
    def poll(self) -> int:
        """Applies all that has arrived, unless a pin stays in the way. Returns how many times the version changed.

        Trouble with the log does not raise. It is logged, and `error` has it until a poll catches up.
        """
        self._check_open()
        changes = 0
        if not self._follower.gate.is_pinned_by_this_thread:
            with self._polling, contextlib.suppress(PinTimeout):
                try:
                    self._check_open()
                    for _ in self._follower.catch_up(self):
                        changes += 1
                    self._report(None)
                except (StreamError, PretrainedFileError, target.TooLargeError) as error:
                    self._report(error)
        return changes

    def follow(self) -> Self:
        """Has a thread poll as soon as a version arrives, until `close`. Any failure of it goes to `error`."""
        self._check_open()
        if not (self._poll_thread and self._poll_thread.is_alive()):
            stopping, log = threading.Event(), self._follower.log_reader.log.of_rank(0)
            work = partial(_keep_polling, weakly(self._poll_in_background), log, stopping)
            self._poll_thread = start_thread("embank-follow", work)
            self._stop_thread = weakref.finalize(self, _stop, self._follower, self._poll_thread, stopping)
        return self

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Pinned]:
        """Holds the version for several calls. Newer ones wait meanwhile, and other lookups do not."""
        with self._follower.gate.pin():
            held = Pinned(self, self._follower.served)
            try:
                yield held
            finally:
                held._replica = None

    @between_calls
    def close(self) -> None:
        """Stops following, closes the prefetcher's store and frees the tables' memory."""
        self._follower.stopped = True
        self._stop_thread()
        with self._polling:
            self._follower.close_logs()
            self._follower.drop_loaded(self.engine.tables)
            super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, name: str, ids: Ids, values: Tensor) -> NoReturn:
        raise UsageError("a replica's rows come from its log: write to the trainer's tables")

    def _chunks(self, name: str, size: int, copy: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """All from one version: it is pinned from the first chunk until the iterator ends or is dropped."""
        chunks = partial(super()._chunks, name, size, copy)
        chunks()  # which refuses a bad name at once

        def pinned() -> Iterator[tuple[Tensor, Tensor]]:
            with self.pinned():
                yield from chunks()

        return pinned()

    def _load(self, *_: Any) -> NoReturn:
        raise UsageError("a replica's rows come from its log, so it cannot load others.")

    def __getstate__(self) -> NoReturn:
        raise UsageError("a Replica cannot be copied or pickled: make another on the same log, or use save()")

    def _poll_in_background(self) -> bytes | None:
        """Polls, and reports any failure. Returns the commit pointer's bytes if it has caught up with that."""
        try:
            self.poll()
        except Exception as error:
            self._report(error)
        log_reader = self._follower.log_reader
        servable = log_reader.pointer.servable if log_reader.pointer else None
        caught_up = servable and servable.run == self.run and servable.last <= self.version
        return log_reader.encoded_pointer if caught_up and not self.error else None

    def _report(self, error: Exception | None) -> None:
        if self._follower.stopped:
            return
        if error and str(error) != str(self.error):
            _logger.warning("the replica stays at version %d: %s", self.version, error)
        if error:  # its frames, and those of its causes, would keep half-loaded tables alive
            error.__traceback__ = error.__context__ = error.__cause__ = None
        self.error = error

    def _check_open(self) -> None:
        if self._follower.stopped or self.device.type == "meta":
            raise UsageError("this replica is closed")


def _keep_polling(poll: Callable[[], object], log: StreamLog, stopping: threading.Event) -> None:
    """The thread behind `Replica.follow`. It calls `poll` whenever the log's commit pointer changes.

    `poll` returns the bytes of the pointer that it has caught up with. After None, it is tried again with pauses.
    """
    pause = _FIRST_PAUSE
    with contextlib.closing(log):
        while not stopping.is_set():
            pointer = poll()
            with contextlib.suppress(OSError):  # the next poll reports it
                if isinstance(pointer, bytes):
                    log.wait(pointer, _WAIT)
                    pause = _FIRST_PAUSE
                    continue
            stopping.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _stop(follower: Follower, thread: threading.Thread, stopping: threading.Event) -> None:
    follower.stopped = True
    if thread.is_alive():  # in a forked child it is not, and the event may be locked for ever
        stopping.set()
        if threading.current_thread() is not thread:
            thread.join(_LAST_WAIT)
