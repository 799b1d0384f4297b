"""Delays Ctrl-C during a change that must not stop halfway, because the user may then save, close or serve."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, slowly
import threading
from collections.abc import Callable
from itertools import compress
from typing import Any

_NUMBERS = tuple(_signal.valid_signals())


class signals_deferred:
    """A context that holds Python's signal handlers back until it ends. The work stays on the caller's thread.

    Any handler may raise: that of Ctrl-C, of a timeout, or a DataLoader's for a worker that died.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, Any], object]] = {}
        self._caught: dict[int, Any] = {}
        self._deferring = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            handlers = list(map(_signal.getsignal, _NUMBERS))
            self._handlers = dict(compress(zip(_NUMBERS, handlers, strict=True), map(callable, handlers)))
            try:
                for number in self._handlers:
                    _signal.signal(number, self._catch)
                self._deferring = True
            except BaseException:
                self._restore()
                raise

    def __exit__(self, *_: object) -> None:
        try:
            self._deferring = False
            self._restore()
        except BaseException:  # a signal has come in between
            self._restore()
            raise
        finally:
            self._deliver()

    def _catch(self, number: int, frame: Any) -> None:
        if self._deferring:
            self._caught[number] = frame
        else:
            self._handlers[number](number, frame)

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._catch:  # or else another was set meanwhile
                _signal.signal(number, handler)

    def _deliver(self) -> None:
        if self._caught:
            number = next(iter(self._caught))
            try:
                self._handlers[number](number, self._caught.pop(number))
            finally:
                self._deliver()
