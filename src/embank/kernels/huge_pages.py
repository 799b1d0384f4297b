"""Keeps tables on huge pages in a process that forks, as every `DataLoader` with workers does.

After a fork, Linux splits a huge page at the first write to it, and takes minutes to join it again. So the updates that
follow a fork ask for that at once, at doubling intervals. Pages that nobody writes stay shared with the child.
"""

import ctypes
import math
import os
import sys
import weakref

import numpy as np

from embank._util.memory import memory_limits

HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # since Linux 6.1. Older kernels refuse it
_STRETCH = 256 << 20  # bytes between looks at the free memory

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


class HugePages:
    """The blocks of memory that should lie on huge pages.

    Attributes:
        updates: How many there were since the last fork. Whoever counts one calls `collapse` if it is `due`.
    """

    def __init__(self) -> None:
        self._blocks = weakref.WeakValueDictionary[int, np.ndarray]()
        self.updates, self.due = 0, math.inf

    def add(self, block: np.ndarray) -> None:
        self._blocks[id(block)] = block

    def stretches(self, address: int, size: int, most: int) -> list[np.ndarray]:
        """The whole huge pages within some bytes, in parts of `most` bytes. There are none outside its blocks."""
        for reference in self._blocks.valuerefs():
            if (block := reference()) is not None and 0 <= (start := address - block.ctypes.data) < block.nbytes:
                first, end = start + -address % HUGE_PAGE, start + size - (address + size) % HUGE_PAGE
                return [block[at : min(at + most, end)] for at in range(first, end, most)]
        return []

    def after_fork(self) -> None:
        self.updates, self.due = 0, 1

    def collapse(self) -> None:
        """Joins split pages. That copies what a child still shares, so it leaves a quarter of memory free."""
        self.due = 2 * self.updates
        room = 0
        for reference in self._blocks.valuerefs():
            if (block := reference()) is None:
                continue
            first = block.ctypes.data + -block.ctypes.data % HUGE_PAGE
            end = (block.ctypes.data + block.nbytes) // HUGE_PAGE * HUGE_PAGE
            for start in range(first, end, _STRETCH):
                size = min(_STRETCH, end - start)
                if room < size:
                    total, available = memory_limits()
                    if (room := available - total // 4) < size:
                        return
                _madvise(start, size, _MADV_COLLAPSE)
                room -= size


HUGE_PAGES = HugePages()

if sys.platform == "linux":
    os.register_at_fork(after_in_parent=HUGE_PAGES.after_fork)
