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
    plain lock, none of which an exception can leave held. Only the command installs handlers of its own.

    A handler may also save or close. So a call that changes tables or holds their locks is `uninterrupted`: the
    handlers that end a job are wrapped, and wait for it. A call that a handler may make is `between_calls`, and so
    refuses any other handler that has interrupted one.

Forks
    A child may use tables that are in memory. Stores, publishers and background threads stay the parent's: whatever
    holds one has an `Owner`, refuses use in a child, and frees nothing there. Every lock comes from `new_lock`, and is
    free in a child. If the child needs what a lock guards, the fork waits for it, through `hold_across_fork`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, slowly
import inspect
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, wraps
from itertools import compress
from operator import attrgetter
from queue import SimpleQueue
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Generic, ParamSpec, TypeVar

import filelock  # noqa: F401  # first, so that its hook for forks, which stops a save, runs after ours waits for one
import torch

from embank.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS = tuple(_signal.valid_signals())
_ENDING = _signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2  # with which schedulers end a job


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
        self._deferring = 0  # the id of the process, as a child that another thread forks never leaves the context

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            handlers = list(map(_signal.getsignal, self._numbers))
            self._handlers = dict(compress(zip(self._numbers, handlers, strict=True), map(callable, handlers)))
            try:
                for number in self._handlers:
                    _signal.signal(number, self._catch)
                self._deferring = os.getpid()
            except BaseException:
                self._restore()
                raise

    def __exit__(self, *_: object) -> None:
        try:
            self._deferring = 0
            self._restore()
        except BaseException:  # a signal has come in between
            self._restore()
            raise
        finally:
            self._deliver()

    def _catch(self, number: int, frame: Any) -> None:
        if self._deferring == os.getpid() and not (self._only_first and self.pending):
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


_uninterrupted: set[CodeType] = set()
_postponed: dict[int, Callable[[], object]] = {}  # by signal
_known_handlers: tuple[Any, ...] = ()


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Has a program's handlers of the signals that end a job wait for `function`.

    `signals_deferred` would add half to a small lookup. This wraps each handler once, in a `_WaitingHandler`.
    """
    _uninterrupted.add(function.__code__)
    handler, (term, usr1, usr2) = _signal.getsignal, _ENDING

    @wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        if (handler(term), handler(usr1), handler(usr2)) != _known_handlers:
            _wrap_handlers()
        try:
            return function(*args, **options)
        finally:
            if _postponed and threading.current_thread() is threading.main_thread():
                _run_postponed()

    return call


class _WaitingHandler:
    """Stands in for a program's signal handler, and postpones it to the end of any `uninterrupted` call."""

    def __init__(self, handler: Callable[[int, Any], object]) -> None:
        self.__wrapped__ = handler

    def __call__(self, number: int, frame: Any) -> None:
        if any(one.f_code in _uninterrupted for one in _frames()):
            _postponed[number] = partial(self, number, frame)
        else:
            self.__wrapped__(number, frame)


def _wrap_handlers() -> None:
    global _known_handlers
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for handler in filter(callable, list(map(_signal.getsignal, _ENDING))):
            if not isinstance(getattr(handler, "__self__", handler), _WaitingHandler | signals_deferred):
                for number in _NUMBERS:  # as Ctrl-C often has the same one
                    if _signal.getsignal(number) == handler:
                        _signal.signal(number, _WaitingHandler(handler))
        _known_handlers = tuple(map(_signal.getsignal, _ENDING))


def _run_postponed() -> None:
    with ExitStack() as stack:  # all run, even if one raises
        for number in list(_postponed):
            stack.callback(_postponed.pop(number, int))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def between_calls(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `function` `uninterrupted`, and refuses it to a signal handler that has interrupted any such call."""
    whole = uninterrupted(function)

    @wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        _refuse_handler("has interrupted another call of embank's", anywhere=False)
        return whole(*args, **options)

    return call


def check_ranks_in_step(ranks: int) -> None:
    """For a call that all ranks make together. A signal meets each at another place, so they would wait for ever."""
    if ranks > 1:
        _refuse_handler("does not run at the same step on all ranks", anywhere=True)


def _refuse_handler(problem: str, anywhere: bool) -> None:
    frames = list(_frames())[1:]  # with its own frame, a cycle would keep its callers' modules alive
    while frames and not anywhere and frames[-1].f_code not in _uninterrupted:
        frames.pop()
    if any(map(_is_handler, frames)):
        raise UsageError(
            f"this signal handler {problem}, so it cannot save, load, publish or close tables. Have it set a flag, "
            "and make the call in your loop, between two steps"
        )


def _is_handler(frame: FrameType) -> bool:
    """Python passes a handler the frame that it has interrupted, which is also the one below its own."""
    if frame.f_globals.get("__name__", "").startswith("embank."):
        return frame.f_code in _CALLING_HANDLERS
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *(extra if isinstance(extra := values.get(rest or ""), tuple) else ())]
    lacks_some = not values.keys() >= {*names}  # as after `del signum, frame`
    # Before Python 3.13 the frame keeps this copy of its variables, so a module would outlive the caller's `del`.
    if type(values) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(values) == 3:
        values.clear()  # a higher count means that the caller has it, from `locals()`
    if lacks_some:
        return any(getattr(_signal.getsignal(number), "__code__", None) is frame.f_code for number in _NUMBERS)
    return frame.f_back is not None and any(value is frame.f_back for value in given)


_CALLING_HANDLERS = {
    one.__code__ for one in (signals_deferred._deliver, signals_deferred._catch, _WaitingHandler.__call__)
}


class Owner:
    """Remembers the process that made it, so that an object can tell when a fork has copied it."""

    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process


# Unlike a WeakSet, these can be listed while other threads add to them.
_to_reset, _to_free, _to_hold = (weakref.WeakValueDictionary[int, Any]() for _ in range(3))
_held: dict[int, ExitStack] = {}  # by the thread that is forking


def _alive(members: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    return [one for reference in members.valuerefs() if (one := reference()) is not None]


def new_lock() -> Any:
    """A reentrant lock that no other thread holds in a forked child."""
    lock = threading.RLock()
    _to_free[id(lock)] = lock
    return lock


def reset_after_fork(holder: Any) -> None:
    """Has every forked child call `holder.after_fork()`, for as long as `holder` lives."""
    _to_reset[id(holder)] = holder


def hold_across_fork(lock: Any) -> Any:
    """Has every fork wait for a reentrant `lock`, so that the child gets what it guards whole. Returns the lock."""
    _to_hold[id(lock)] = lock
    return lock


def _before_fork() -> None:
    _held[get_ident()] = stack = ExitStack()
    stack.enter_context(holding_all(_alive(_to_hold)))


def _release() -> None:
    _held.pop(get_ident()).close()


def _in_child() -> None:
    _release()
    _postponed.clear()
    if _this_thread.has_team:  # OpenMP would wait for the parent's threads
        torch.set_num_threads(1)
    for lock in _alive(_to_free) + _property_locks():
        if not lock._is_owned():
            lock._at_fork_reinit()
    for holder in _alive(_to_reset):
        holder.after_fork()


def _property_locks() -> list[Any]:
    """Before Python 3.12, each `cached_property` has one lock for all instances."""
    modules = [module for name, module in sys.modules.items() if name.startswith("embank.")]
    kinds = [kind for module in modules for kind in vars(module).values() if issubclass(type(kind), type)]
    properties = [one for kind in kinds for one in vars(kind).values() if type(one) is cached_property]
    return [one.lock for one in properties if hasattr(one, "lock")]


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


def weakly(method: Callable[..., object]) -> Callable[..., object]:
    """A bound method as a callback that does not keep its object alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) else None


MAX_THREADS = 256  # in one kernel


class _ThisThread(threading.local):
    in_background = has_team = False


_this_thread = _ThisThread()


def thread_count() -> int:
    """How many threads a CPU kernel may use. A background thread would get a second team, to compete with the first."""
    if _this_thread.in_background or (count := torch.get_num_threads()) == 1:
        return 1
    _this_thread.has_team = True
    return min(count, MAX_THREADS)


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Runs `work` on a new daemon thread, whose kernels use one core."""

    def run() -> None:
        _this_thread.in_background = True
        work()

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread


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
        self._name, self._jobs, self._starting = name, SimpleQueue[Job[Any] | None](), new_lock()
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
