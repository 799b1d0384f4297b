"""The prefetches that wait for their forward pass. Each is a hint, so one that is never used can simply lapse."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

from embank._util.threads import Job
from embank.cache.settings import Counters
from embank.origins import Origin, Snapshot

MAX_DEPTH = 64
_PATIENCE = 4  # forward passes that a prefetch may be overdue


@dataclass(eq=False, slots=True)
class Prefetch:
    """Its rows stay pinned for as long as it, or the claim that it becomes, is alive.

    Attributes:
        form: A pair: the batch's division into features, and the version of the id maps that gave its rows.
        due: How many forward passes there will have been when its turn comes.
    """

    origin: weakref.ref[Origin]
    snapshot: Snapshot | None
    form: Any
    counters: Counters
    pins: Job[Any] | None
    ticket: Any
    due: int = 0


class Prefetches:
    """Those that are waiting, oldest first."""

    def __init__(self) -> None:
        self.waiting: list[Prefetch] = []
        self._forwards, self._lock = 0, threading.Lock()

    def add(self, prefetch: Prefetch) -> None:
        with self._lock:
            prefetch.due = self._forwards + len(self.waiting)
            self.waiting.append(prefetch)

    def take(self, origin: Origin | None, form: Any) -> Prefetch | None:
        """Counts a forward pass, and returns its prefetch if there is one, under any version of the maps."""
        with self._lock:
            self._forwards += 1
            same = (one for one in self.waiting if origin and one.origin() is origin and one.form[0] == form[0])
            found = next(same, None)
            if found:
                self.waiting.remove(found)
        self.tidy()
        return found

    def tidy(self, room: int = MAX_DEPTH) -> None:
        """Drops those that are overdue or whose batch is gone, and the oldest beyond `room`."""
        with self._lock:
            wanted = [one for one in self.waiting if one.origin() and self._forwards <= one.due + _PATIENCE]
            before, self.waiting = self.waiting, wanted[max(0, len(wanted) - room) :]
            for one in before if len(before) > len(self.waiting) else ():
                if one.pins and one not in self.waiting:
                    one.pins.cancel()
