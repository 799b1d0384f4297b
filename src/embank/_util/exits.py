"""Work for the end of a process, which is told whether that end is a normal one.

Python tells an exit handler neither the status nor the exception, so this goes by three signs: whether the program's
outermost frame has returned, the traceback that was printed, and the last call of `sys.exit`.
"""

import atexit
import builtins
import dis
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from embank._util.threads import Owner

_LAUNCHERS = "multiprocessing.process", "torch.multiprocessing.spawn"  # they catch what a worker raises


class AtExit:
    """Calls `work(is_normal)` once, when this process ends, and never in a fork. Make it while the program runs.

    An end is normal unless an uncaught exception, Ctrl-C included, or `sys.exit` with a failure has caused it.
    """

    def __init__(self, work: Callable[[bool], object]) -> None:
        self.owner, self._work = Owner(), work
        self._is_worker = multiprocessing.parent_process() is not None
        self._program: FrameType | None = _outermost_frame(self._is_worker)
        self._asked_for_success = not self._is_worker  # a worker has no traceback to go by
        for module in sys, builtins:
            if hasattr(module, "exit") and not _is_interactive():
                module.exit = self._noting(module.exit)  # type: ignore[attr-defined]
        atexit.register(self._end)
        if self._is_worker:  # a forked one runs no `atexit` handlers
            multiprocessing.util.Finalize(None, self._end, exitpriority=0)

    def _noting(self, leave: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(leave)
        def noting(code: Any = None) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._asked_for_success = code is None or (isinstance(code, int) and code == 0)
            return leave(code)

        return noting

    def _end(self) -> None:
        program, self._program = self._program, None
        if program and not self.owner.is_forked:
            has_returned = dis.opname[program.f_code.co_code[program.f_lasti]].startswith("RETURN_")
            has_raised = hasattr(sys, "last_value") and not self._is_worker
            self._work(_is_interactive() or (not has_raised and (has_returned or self._asked_for_success)))


def _is_interactive() -> bool:
    """At a prompt or in a notebook, an exception ends only one command."""
    return hasattr(sys, "ps1") and multiprocessing.parent_process() is None


def _outermost_frame(is_worker: bool) -> FrameType:
    """That of the main thread or, in a worker of multiprocessing, that of the function which it was given."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()
    while frame.f_back and not (is_worker and frame.f_back.f_globals.get("__name__") in _LAUNCHERS):
        frame = frame.f_back
    return frame
