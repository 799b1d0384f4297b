"""The Numba kernel that copies rows out of a mapped file."""

import mmap

import numpy as np

from embank.kernels.cpu.intrinsics import copy, least, parallel_for, pointer
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.lookup import copy_tasks, prefetch_row
from embank.stores.disk.kernels import will_need

_PAGE, _AHEAD = mmap.PAGESIZE, 12  # rows to prefetch


def gather(addresses: int, count: int, width: int, out: int, is_cold: int, threads: int) -> int:
    """Copies `width` bytes from each address. If `is_cold`, it first asks for the pages, so that reads overlap."""
    tasks = least(copy_tasks(count, width, threads), threads)
    return parallel_for(tasks, tasks, _gather_share, (count // tasks + 1, addresses, count, width, out, is_cold))


@helper
def _gather_share(task: int, share: int, addresses: int, count: int, width: int, out: int, is_cold: int) -> int:
    rows, low, high = pointer(addresses, np.int64), task * share, least((task + 1) * share, count)
    start = end = 0
    for at in range(low, high if is_cold else low):
        if not start <= rows[at] & -_PAGE <= end + _PAGE - 1:
            will_need(start, end)
            start = rows[at] & -_PAGE
        end = rows[at] + width
    will_need(start, end)
    for at in range(low, high):
        prefetch_row(rows[least(at + _AHEAD, high - 1)], width)
        copy(out + at * width, rows[at], width)
    return 0
