"""embank's policy for threads, signals and forks, and the few tools that carry it out.

Threads
    Any number of threads may look up at once. A module's locks are taken in one order: `TableSet.lock`, its
    `SharedLock`, the stores' lock, and then a cache's own. Those of several modules are taken by `holding_all`.
    Background threads are daemons that `start_thread` makes.
    They run their kernels on one core. Those that a step may wait for, to prefetch or to publish, never take the
    first two locks.

Signals
    Python runs handlers on the main thread, between any two bytecodes, and any handler may raise. So a change that
    must not stop halfway runs inside `signals_deferred`, and a wait on the main thread uses `Job`, `Condition` or a
    plain lock, none of which an exception can leave held. Only the command installs handlers that last.

Forks
    A child may read tables that are in memory. Stores, logs and background threads stay the parent's: whatever holds
    one has an `Owner`, refuses use in a child, and frees nothing there. A lock that a child's lookup takes is either
    made anew there, through `reset_after_fork`, or the fork waits for it, through `hold_across_fork`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, slowly
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from operator import attrgetter
from queue import SimpleQueue
from threading import get_ident
from typing import Any, Generic, TypeVar

import torch

_NUMBERS = tuple(_signal.valid_signals())


class signals_deferred:
    """A context that holds Python's signal handlers back until it ends. The work stays on the caller's thread.

    Any handler may raise: that of Ctrl-C, of a timeout, or a DataLoader's for a worker that died.

    Args:
        numbers: The signals to defer. By default, all.
        only_first: Whether a second signal's handler runs at once, so that a user can insist.
    """

    def __init__(self, numbers: Sequence[int] = _NUMBERS, only_first: bool = False) -> None:
        self._numbers = numbers
        self._only_first = only_first
        self._handlers: dict[int, Callable[[int, Any], object]] = {}
        self.pending: dict[int, Any] = {}  # the frame that each deferred signal met
        self._deferring = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            handlers = list(map(_signal.getsignal, self._numbers))
            self._handlers = dict(compress(zip(self._numbers, handlers, strict=True), map(callable, handlers)))
            try:
                for number in self._handlers:
                    _signal.signal(number, self._catch)
                self._deferring = True
            except BaseException:
                self._restore()
                raise

    def __exit__(self, *_: object) -> None:
        try:
            self._deferring = False
            self._restore()
        except BaseException:  # a signal has come in between
            self._restore()
            raise
        finally:
            self._deliver()

    def _catch(self, number: int, frame: Any) -> None:
        if self._deferring and not (self._only_first and self.pending):
            self.pending[number] = frame
        else:
            self._handlers[number](number, frame)

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._catch:  # or else another was set meanwhile
                _signal.signal(number, handler)

    def _deliver(self) -> None:
        if self.pending:
            number = next(iter(self.pending))
            try:
                self._handlers[number](number, self.pending.pop(number))
            finally:
                self._deliver()


class Owner:
    """Remembers the process that made it, so that an object can tell when a fork has copied it."""

    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process


_to_reset: weakref.WeakSet[Any] = weakref.WeakSet()
_to_hold: weakref.WeakSet[Any] = weakref.WeakSet()
_held = threading.local()


def reset_after_fork(holder: Any) -> None:
    """Has every forked child call `holder.after_fork()`, for as long as `holder` lives."""
    _to_reset.add(holder)


def hold_across_fork(lock: Any) -> None:
    """Has every fork wait for a reentrant `lock`, so that the child gets it free, and what it guards whole."""
    _to_hold.add(lock)


def _before_fork() -> None:
    _held.locks = []
    for lock in sorted(_to_hold.copy(), key=id):  # in one order, as two threads may fork at once
        lock.acquire()
        _held.locks.append(lock)


def _release() -> None:
    while _held.locks:
        _held.locks.pop().release()


def _in_child() -> None:
    _release()
    for holder in _to_reset:
        holder.after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)


class SharedLock:
    """A readers-writer lock that costs a reader only two set operations.

    `with lock` is for readers, and does not nest. `exclusive` nests, and waits only for the other threads' readers.
    """

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._readers, self._writing = set[int](), False
        self._turn, self._left = threading.RLock(), threading.Event()

    def __enter__(self) -> None:
        # Each side announces itself before it looks for the other, so at least one sees the other.
        self._readers.add(get_ident())
        if self._writing:
            self.__exit__(None, None, None)
            with self._turn:
                self._readers.add(get_ident())

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._readers.discard(get_ident())
        if self._writing:
            self._left.set()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._turn:
            nested = self._writing
            try:
                self._writing = True
                while self._readers - {get_ident()}:  # a signal handler may have interrupted this thread's own read
                    self._left.wait()
                    self._left.clear()
                yield
            finally:
                self._writing = nested


@contextmanager
def holding_all(locks: Iterable[Any]) -> Iterator[None]:
    """A context that holds several reentrant locks. It waits for each with none held, so their order cannot matter."""
    queue = deque(locks)
    while True:
        with ExitStack() as stack:
            for number, lock in enumerate(queue):
                if not lock.acquire(blocking=not number):
                    break
                stack.callback(lock.release)
            else:
                yield
                return
        queue.rotate(-number)


def weakly(method: Callable[[], object]) -> Callable[[], object]:
    """A bound method as a callback that does not keep its object alive."""
    reference = weakref.WeakMethod(method)
    return lambda: alive() if (alive := reference()) else None


MAX_THREADS = 256  # in one kernel


class _ThisThread(threading.local):
    in_background = False


_this_thread = _ThisThread()


def thread_count() -> int:
    """How many threads a CPU kernel may use. A background thread would get a second team, to compete with the first."""
    return 1 if _this_thread.in_background else min(torch.get_num_threads(), MAX_THREADS)


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Runs `work` on a new daemon thread, whose kernels use one core."""

    def run() -> None:
        _this_thread.in_background = True
        work()

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread


R = TypeVar("R")


class Job(Generic[R]):
    """A call that a `Worker` runs, and its outcome. Ctrl-C can leave a `Future`'s lock held for ever."""

    __slots__ = ("_call", "_done", "_error", "_result")
    _result: R

    def __init__(self, call: Callable[[], R]) -> None:
        self._call: Callable[[], R] | None = call
        self._error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def cancel(self) -> None:
        """Skips the call, unless it has begun. Nobody may ask for the result."""
        self._call = None

    def run(self) -> None:
        try:
            if call := self._call:
                self._result = call()
        except BaseException as error:
            self._error = error
        self._call = None
        self._done.release()

    def result(self) -> R:
        """Waits for it. Call this once."""
        self._done.acquire()
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback refers to this job
        return self._result


class Worker:
    """A background thread that runs jobs in order. It starts with the first job, and ends with this object.

    Unlike an executor, it goes on working for a server's threads after the main one has returned.
    """

    def __init__(self, name: str) -> None:
        self._name, self._jobs, self._starting = name, SimpleQueue[Job[Any] | None](), threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, call: Callable[[], R]) -> Job[R]:
        job = Job(call)
        if self._thread or self._start():
            self._jobs.put(job)
        else:
            job.run()
        return job

    def wait(self) -> None:
        """Waits for the jobs so far."""
        if self._thread:
            self.submit(int).result()

    def _start(self) -> bool:
        with self._starting:
            if not self._thread:
                self._jobs = SimpleQueue()  # a start that was interrupted may have left a thread on the last one
                try:
                    thread = start_thread(self._name, partial(_work, self._jobs))
                except RuntimeError:  # the process is ending, and may start no more threads
                    return False
                weakref.finalize(self, self._jobs.put, None).atexit = False
                self._thread = thread
                weakref.finalize(self, _finish, weakref.ref(self))
        return True


def _work(jobs: SimpleQueue[Job[Any] | None]) -> None:
    while job := jobs.get():
        job.run()
        del job


def _finish(reference: weakref.ref[Worker]) -> None:
    """Waits at exit, when no job may be left inside torch."""
    if (worker := reference()) and worker._thread and worker._thread.is_alive():
        worker.wait()


class Condition(threading.Condition):
    """A `threading.Condition` that Ctrl-C cannot leave locked.

    `with` calls the lock's own methods. Python runs signal handlers inside the base class's wrappers for them.
    """

    def __init__(self) -> None:
        self._own = threading.RLock()
        super().__init__(self._own)

    __enter__ = property(attrgetter("_own.__enter__"))
    __exit__ = property(attrgetter("_own.__exit__"))
