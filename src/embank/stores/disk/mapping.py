"""A read-only mapping that holds no file descriptor. Python's own keeps one for each, before 3.13."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_ssize_t
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = (c_ssize_t, c_size_t, c_int, c_int, c_int, c_int64), c_ssize_t
_libc.madvise.argtypes = c_ssize_t, c_size_t, c_int
_libc.munmap.argtypes = c_ssize_t, c_size_t


class Mapping:
    """`size` may reach past the end of a file that is still growing. It is unmapped when this object dies.

    Unless it is `inherited`, a forked child does not get it, and so cannot keep a deleted file on the disk.
    """

    def __init__(self, path: Path, size: int, inherited: bool) -> None:
        with path.open("rb", buffering=0) as file:
            self.address = _libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if self.address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(self, _unmap, self.address, size, None if inherited else os.getpid()).atexit = False
        _libc.madvise(self.address, size, mmap.MADV_RANDOM)  # a miss reads one page, not its neighbours too
        if not inherited and hasattr(mmap, "MADV_DONTFORK"):
            _libc.madvise(self.address, size, mmap.MADV_DONTFORK)


def _unmap(address: int, size: int, owner: int | None) -> None:
    if owner in (None, os.getpid()):  # a child may have put something else at this address
        _libc.munmap(address, size)
