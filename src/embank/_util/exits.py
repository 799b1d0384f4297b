"""Work for the end of a process, which is told whether that end is a normal one.

Python tells an exit handler neither the status nor the exception, so this goes by three signs: whether the program's
outermost frame has returned, the traceback that was printed, and the last status that the program has asked for.
"""

import atexit
import builtins
import ctypes
import dis
import gc
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from types import FrameType
from typing import Any

from embank._util.threads import Owner

_LAUNCHERS = "multiprocessing.process", "torch.multiprocessing.spawn"  # they catch what a worker raises

_asked_for_success: bool | None = None  # None until a status is known


class AtExit:
    """Calls `work(is_normal)` once, when this process ends, and never in a fork. Make it while the program runs.

    An end is normal unless an uncaught exception, Ctrl-C included, or a `SystemExit` with a failure has caused it.
    """

    def __init__(self, work: Callable[[bool], object]) -> None:
        global _asked_for_success
        _asked_for_success = None  # an earlier request was caught, or was the parent's
        self.owner, self._work = Owner(), work
        self._is_worker = multiprocessing.parent_process() is not None
        self._program: FrameType | None = _outermost_frame(self._is_worker)
        _watch_calls_of(sys)
        _watch_calls_of(builtins)
        _watch_system_exit()
        atexit.register(self._end)
        if self._is_worker:  # a forked one runs no `atexit` handlers
            multiprocessing.util.Finalize(None, self._end, exitpriority=0)

    def _end(self) -> None:
        program, self._program = self._program, None
        if program and not self.owner.is_forked:
            has_returned = dis.opname[program.f_code.co_code[program.f_lasti]].startswith("RETURN_")
            has_raised = hasattr(sys, "last_value") and not self._is_worker
            # A worker has no traceback to go by, so an unknown status may be an exception's.
            is_success = not self._is_worker if _asked_for_success is None else _asked_for_success
            self._work(_is_interactive() or (not has_raised and (has_returned or is_success)))


def _note(status: object) -> None:
    global _asked_for_success
    if threading.current_thread() is threading.main_thread():
        _asked_for_success = status is None or (isinstance(status, int) and status == 0)


@cache
def _watch_calls_of(module: Any) -> None:
    """Notes the status that `module.exit` is given."""
    if hasattr(module, "exit") and not _is_interactive():
        leave = module.exit

        @wraps(leave)
        def noting(code: Any = None) -> Any:
            _note(code)
            return leave(code)

        module.exit = noting


@cache
def _watch_system_exit() -> None:
    """Notes the status of the `SystemExit` that ends the program, as the interpreter reads its `code`."""
    (attributes,) = gc.get_referents(vars(SystemExit))  # `setattr` refuses a built-in class
    code = attributes["code"]

    def read(error: SystemExit) -> Any:
        if sys._getframe().f_back is None:
            _note(code.__get__(error))
        return code.__get__(error)

    attributes["code"] = property(read, code.__set__, code.__delete__, code.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _is_interactive() -> bool:
    """At a prompt or in a notebook, an exception ends only one command."""
    return hasattr(sys, "ps1") and multiprocessing.parent_process() is None


def _outermost_frame(is_worker: bool) -> FrameType:
    """That of the main thread or, in a worker of multiprocessing, that of the function which it was given."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()
    while frame.f_back and not (is_worker and frame.f_back.f_globals.get("__name__") in _LAUNCHERS):
        frame = frame.f_back
    return frame


# Python 3.11 makes no `SystemExit` for a `sys.exit` that nothing catches, and `sys.exit(main())` has looked the
# function up before any table is made.
if sys.version_info < (3, 12):
    _watch_calls_of(sys)
