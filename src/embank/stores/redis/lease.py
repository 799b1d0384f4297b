"""The right to write a store. Its owner keeps raising a counter, and loses it only to a job that sees that stop.

So no clocks are compared, and an outage of the server costs nobody their lease.
"""

import contextlib
import os
import threading
import time

from embank.errors import StoreError
from embank.stores.redis.layout import BEAT, RELEASE, REMOVE, TAKE, Layout, State
from embank.stores.redis.link import Link

BEAT_SECONDS = 0.5
MISSED_BEATS = 10  # after which an owner counts as dead
ABANDONED_SECONDS = 3600  # after which a dead job's private rows are removed
_BEAT_TIMEOUT = 2.0  # a beat that hangs must leave time for another


class Lease:
    def __init__(self, link: Link, layout: Layout) -> None:
        self._link, self._layout = link, layout
        self._process = os.getpid()
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        self._asked = False

    @property
    def taken(self) -> bool:
        """Whether it was ever taken. Only the server knows if it is still ours."""
        return self._heart is not None

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    def look(self) -> State:
        return State.of(self._link.call(self._layout.look()), self._link.address)

    def watch(self) -> tuple[State, bool]:
        """Waits until another owner leaves, beats or counts as dead. Returns the state, and whether it is alive."""
        first = state = self.look()
        for _ in range(2 * MISSED_BEATS):
            if state.owner in ("", self._layout.token):
                break
            time.sleep(BEAT_SECONDS / 2)
            state = self.look()
            if state.owner and state.beat != first.beat:
                return state, True
        return state, False

    def take(self, state: State) -> bool:
        """Fails if any job has taken or renewed the lease since `state`."""
        self._asked = True
        if not self._link.call(self._layout.script(TAKE, int(self._layout.private), state.beat)):
            return False
        if not self._heart:
            self._heart = threading.Thread(target=self._beat, name="embank-redis-lease", daemon=True)
            self._heart.start()
        return True

    def release(self) -> None:
        """Gives it up, with one try. If the server is away, it will look as if this job was killed."""
        self._released.set()
        self._link.close()
        if self._asked and not self.inherited:
            with contextlib.closing(self._brief_link()) as link, contextlib.suppress(StoreError):
                link.call(self._layout.script(REMOVE if self._layout.private else RELEASE))

    def _brief_link(self) -> Link:
        return Link(self._link.address, min(self._link.timeout, _BEAT_TIMEOUT), retries=0)

    def _beat(self) -> None:
        steady = 0
        with contextlib.closing(self._brief_link()) as link:
            while not self._released.wait(BEAT_SECONDS):
                # Just after an outage, every job looks abandoned.
                sweep = [ABANDONED_SECONDS] if steady >= MISSED_BEATS else []
                try:
                    link.call(self._layout.script(BEAT, int(self._layout.private), *sweep))
                    steady += 1
                except StoreError:
                    steady = 0
