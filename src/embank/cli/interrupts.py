"""Signals that stop a command, and let it clean up."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_AGAIN_AFTER = 0.1  # seconds
_TERMINATING = [
    signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]  # Windows has no SIGHUP


class Terminated(SystemExit):
    """An exit by signal `number`, with the status that a shell would give."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP raise, where they would end the process on the spot."""
    with ExitStack() as restore:
        for number in _TERMINATING:
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, _terminate)
        yield


class Postponement:
    """From `begin` to `end`, the first signal that would stop the command waits. A second one acts at once."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: int | None = None

    @property
    def has_signal(self) -> bool:
        return self._waiting is not None

    def begin(self) -> None:
        """Does nothing if it has begun."""
        for number in () if self._handlers else (signal.SIGINT, *_TERMINATING):
            if callable(handler := signal.getsignal(number)):  # one that is ignored stays so
                self._handlers[number] = handler
                signal.signal(number, self._catch)

    def end(self) -> None:
        """Raises for the signal that has waited, if any."""
        self.cancel()
        if self._waiting is not None:
            signal.raise_signal(self._waiting)

    def cancel(self) -> None:
        """Ends it without raising, which would hide an error that is on its way out."""
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}

    def _catch(self, number: int, frame: Any) -> None:
        if self._waiting is None:
            self._waiting = number
        else:
            self._handlers[number](number, frame)


def send_again(lost: KeyboardInterrupt | Terminated) -> None:
    """Repeats a signal whose exception Python dropped, as it does in a finalizer or a ctypes callback."""
    number = lost.number if isinstance(lost, Terminated) else signal.SIGINT
    timer = threading.Timer(_AGAIN_AFTER, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()


def _terminate(number: int, _: object) -> None:
    raise Terminated(number)
