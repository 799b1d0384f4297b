"""Signals that stop a command, and let it clean up."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_AGAIN_AFTER = 0.1  # seconds


class Terminated(SystemExit):
    """An exit by signal `number`, with the status that a shell would give."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP raise, where they would end the process on the spot."""
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, _terminate)
        yield


def send_again(lost: KeyboardInterrupt | Terminated) -> None:
    """Repeats a signal whose exception Python dropped, as it does in a finalizer or a ctypes callback."""
    number = lost.number if isinstance(lost, Terminated) else signal.SIGINT
    timer = threading.Timer(_AGAIN_AFTER, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()


def _terminate(number: int, _: object) -> None:
    raise Terminated(number)
