"""Keeps Ctrl-C out of a change to a map, whose arrays must agree if the user then saves or closes."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers of SIGINT and SIGTERM run afterwards. The work keeps its thread, locks and stream."""
    with contextlib.ExitStack() as later, contextlib.ExitStack() as restore:
        in_main = threading.current_thread() is threading.main_thread()  # no other thread runs handlers
        for number in (signal.SIGINT, signal.SIGTERM) if in_main else ():
            if callable(handler := signal.getsignal(number)):
                restore.callback(signal.signal, number, handler)
                signal.signal(number, lambda *args, handler=handler: later.callback(handler, *args))
        yield
