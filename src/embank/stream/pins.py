"""Holds a replica at its version. Plain lookups know nothing of it, so they never wait for a pin."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from embank._util.threads import Condition

BRIEF = 0.25  # seconds: a new pin lets a waiting change go first, unless that waits for a pin older than this
PATIENCE = 1.0  # seconds after which a change leaves off

_all: weakref.WeakSet["Pins"] = weakref.WeakSet()


class Held(Exception):
    """A pin outlasted `PATIENCE`, so the change of version is left for a later poll."""


class Pins:
    """A readers-writer lock: any number of `pin` contexts, or one `change` of version."""

    def __init__(self) -> None:
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._changed: threading.Condition = Condition()
        self._pins: dict[object, tuple[int, float]] = {}  # each one's thread and start, oldest first
        self._wanted = self._changing = False

    @property
    def here(self) -> bool:
        """Whether this thread holds a pin."""
        return any(thread == threading.get_ident() for thread, _ in list(self._pins.values()))

    @contextmanager
    def pin(self) -> Iterator[None]:
        token = object()
        with self._changed:
            # Without this wait, pins that overlap would keep every change out.
            while self._changing or (self._wanted and not self.here and self._are_brief()):
                self._changed.wait(BRIEF / 8)
            self._pins[token] = threading.get_ident(), time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._pins.pop(token, None)
                if self._wanted:
                    self._changed.notify_all()

    @contextmanager
    def change(self) -> Iterator[None]:
        """Waits for all pins to end, or raises `Held`, and keeps new ones out. For one thread at a time."""
        try:
            with self._changed:
                self._wanted = True
                if not self._changed.wait_for(lambda: not self._pins, PATIENCE):
                    raise Held
                self._changing = True
            yield
        finally:
            with self._changed:
                self._wanted = self._changing = False
                self._changed.notify_all()

    def _are_brief(self) -> bool:
        now = time.monotonic()
        return now - next(iter(self._pins.values()), (0, now))[1] < BRIEF


def _forget_other_threads() -> None:
    for pins in _all:
        pins._reset()


os.register_at_fork(after_in_child=_forget_other_threads)
