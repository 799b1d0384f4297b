"""A background thread, such as the one that prefetches."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

R = TypeVar("R")


class Job(Generic[R]):
    """A call and its outcome. A `Future` would do, but Ctrl-C can leave one's lock held for ever."""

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
    """One thread, which starts with the first job and ends with this object.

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
                thread = threading.Thread(target=_work, args=(self._jobs,), name=self._name, daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the process is ending, and may start no more threads
                    return False
                weakref.finalize(self, self._jobs.put, None).atexit = False
                self._thread = thread
                weakref.finalize(self, _finish, weakref.ref(self))
        return True


def _work(jobs: SimpleQueue[Job[Any] | None]) -> None:
    from embank.kernels.cpu.threads import work_alone  # which imports Numba

    work_alone()
    while job := jobs.get():
        job.run()
        del job


def _finish(reference: weakref.ref[Worker]) -> None:
    """Waits at exit, when no job may be left inside torch."""
    if (worker := reference()) and worker._thread and worker._thread.is_alive():
        worker.wait()
