"""A readers-writer lock that costs a reader only two set operations."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

_locks: weakref.WeakSet["SharedLock"] = weakref.WeakSet()


class SharedLock:
    """`with lock` is for readers, and does not nest. A writer waits only for the readers that came before it."""

    def __init__(self) -> None:
        self._reset()
        _locks.add(self)

    def _reset(self) -> None:
        self._readers, self._writing = set[int](), False
        self._turn, self._left = threading.Lock(), threading.Event()

    def __enter__(self) -> None:
        # Each side announces itself before it looks for the other, so at least one sees the other.
        self._readers.add(get_ident())
        if self._writing:
            self.__exit__()
            with self._turn:
                self._readers.add(get_ident())

    def __exit__(self, *_: object) -> None:
        self._readers.discard(get_ident())
        if self._writing:
            self._left.set()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._turn:
            try:
                self._writing = True
                while self._readers:
                    self._left.wait()
                    self._left.clear()
                yield
            finally:
                self._writing = False


def _forget_other_threads() -> None:
    for lock in _locks:
        lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
