"""The Numba kernel that copies rows out of a mapped file."""

import mmap

import numpy as np
from numba import types

from embank.kernels.cpu.intrinsics import copy, least, pointer
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.simd import prefetch

_PAGE, _WILLNEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
_LONGEST_REQUEST = 128 << 10  # Linux cuts a request down to the device's read-ahead size, which is this by default
_AHEAD, _PREFETCHED = 12, 512  # rows, and bytes of each

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


def gather(addresses: int, count: int, width: int, out: int, is_cold: int) -> int:
    """Copies `width` bytes from each address. If `is_cold`, it first asks for all pages, so that reads overlap."""
    rows = pointer(addresses, np.int64)
    if is_cold:
        start = end = 0
        for at in range(count):
            if not start <= rows[at] & -_PAGE <= end + _PAGE - 1:
                _will_need(start, end)
                start = rows[at] & -_PAGE
            end = rows[at] + width
        _will_need(start, end)
    for at in range(count):
        later = rows[least(at + _AHEAD, count - 1)]
        for line in range(later & -64, later + least(width, _PREFETCHED), 64):
            prefetch(line, 64)
        copy(out + at * width, rows[at], width)
    return 0


@helper
def _will_need(start: int, end: int) -> None:
    for at in range(start, end, _LONGEST_REQUEST):
        _madvise(at, least(end - at, _LONGEST_REQUEST), _WILLNEED)
