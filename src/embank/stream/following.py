"""The thread that polls for a replica. It ends when the replica does."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable

from embank.stream.logs import Log

_WAIT, _FIRST_PAUSE, _LONGEST_PAUSE, _LAST_WAIT = 0.25, 0.01, 0.5, 10.0  # seconds


class Following:
    """Calls the replica's method `turn` whenever the log's head changes.

    `turn` polls, and returns the bytes of the head that it has caught up with. After None, it is retried with pauses.
    """

    def __init__(self, turn: Callable[[], bytes | None], log: Log) -> None:
        self._turn, self._log, self._process = weakref.WeakMethod(turn), log, os.getpid()
        self.stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="embank-follow", daemon=True)
        self._thread.start()

    @property
    def runs(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        if os.getpid() == self._process:
            self.stopped.set()
            if threading.current_thread() is not self._thread:
                self._thread.join(_LAST_WAIT)

    def _run(self) -> None:
        from embank._util.threads import work_alone

        work_alone()
        pause = _FIRST_PAUSE
        with contextlib.closing(self._log):
            while not self.stopped.is_set() and (turn := self._turn()):
                head, turn = turn(), None
                with contextlib.suppress(OSError):  # the next turn reports it
                    if head is not None:
                        self._log.wait(head, _WAIT)
                        pause = _FIRST_PAUSE
                        continue
                self.stopped.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
