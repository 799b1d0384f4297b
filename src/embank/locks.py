"""A writer's lock on a folder. It ends with the process, however that ends, and no forked child keeps it."""

import contextlib
import fcntl
import os
import weakref
from pathlib import Path

_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Holds the file at `path` until it is released or dropped. Raises BlockingIOError if another does."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, _unlock, self._descriptor)
        self.release.atexit = False  # other exit handlers may still write
        _held.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            self.release()
            raise

    def is_in_place(self) -> bool:
        """False once the file was removed or replaced, as it then keeps nobody out."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked a moment ago may still share the descriptor
    os.close(descriptor)


def _disown() -> None:
    """In a forked child: closes the copies of the locks, which leaves the parent's as they are."""
    for lock in _held:
        if lock.release.detach():
            os.close(lock._descriptor)


os.register_at_fork(after_in_child=_disown)
