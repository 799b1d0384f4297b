"""The disk store's Numba kernels, which loop over a segment's entries: check, append, index and read.

Numba notices edits to a kernel's own file only, so all that these kernels know of an entry is in this one.
"""

import errno
import mmap
import resource
import sys
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from embank.kernels.arrays import record
from embank.kernels.cpu.index import MISSING, find, swap, visit
from embank.kernels.cpu.intrinsics import (
    I32,
    I64,
    copy,
    declare,
    free,
    item,
    least,
    malloc,
    most,
    parallel_for,
    pointer,
)
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.lookup import copy_tasks, prefetch_row
from embank.stores.checksum import checksum

# An entry's location is a 32-bit number. A segment has a run of whole zones of them.
ZONE_BITS = 16
ZONE = np.dtype(
    [
        ("origin", np.int64),  # where location 0 would be, if the segment's mapping went back that far
        ("width", np.int64),
        ("salt", np.int64),
        ("live", np.int64),  # entries that the index points to
        ("sealed", np.int64),  # entries in all, once no more can come
    ]
)

# Reads that reach the disk raise a miss score, and others lower it. While it is high, rows are read ahead.
MAX_MISS_SCORE, _READ_AHEAD_SCORE = 1024, 256
_SCORE_PER_DISK_READ = 96  # about as many needless requests as one wait for the disk costs
_STEP, _DEPTH = 64, 256  # rows between looks at the disk's counters, and rows requested ahead
_LONGEST_REQUEST = 128 << 10  # Linux cuts a request down to the device's read-ahead size, which is this by default
_AHEAD = 12  # rows to prefetch
_BUFFER = 512 << 10
_PAGE, _WILLNEED, _EINTR, _EINVAL, _ENOMEM = mmap.PAGESIZE, mmap.MADV_WILLNEED, errno.EINTR, errno.EINVAL, errno.ENOMEM

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_pwrite = types.ExternalFunction("pwrite", types.int64(types.int32, types.int64, types.int64, types.int64))
_errno_address = types.ExternalFunction("__errno_location" if sys.platform == "linux" else "__error", types.int64())


@register_jitable
def stride_of(width: Any) -> Any:
    """An entry is a record, zeros up to a multiple of 4 bytes, and a checksum."""
    return (width + 7) & -4


@helper
def _is_intact(entry: int, width: int, key: int, salt: int) -> Any:
    words = (width + 3) >> 2
    return pointer(entry, np.uint32)[words] == checksum(entry, words, key, salt)


def count_damaged(entries: int, width: int, salt: int, keys: int, count: int) -> int:
    damaged = 0
    for at in range(count):
        damaged += not _is_intact(entries + at * stride_of(width), width, pointer(keys, np.int64)[at], salt)
    return damaged


def append(file: int, offset: int, width: int, salt: int, keys: int, records: int, count: int) -> int:
    """Writes entries at `offset`, through a buffer that stays in the CPU's cache. Returns 0, or an errno."""
    for at in range(count):
        if pointer(keys, np.int64)[at] < 0:
            return _EINVAL
    stride, words = stride_of(width), (width + 3) >> 2
    room = least(count, _BUFFER // stride + 1)
    buffer = malloc(room * stride)
    first, error = 0, 0 if buffer else _ENOMEM
    while first < count and not error:
        end, entry = least(first + room, count), buffer
        for at in range(first, end):
            pointer(entry, np.uint32)[width >> 2] = 0
            copy(entry, records + at * width, width)
            pointer(entry, np.uint32)[words] = checksum(entry, words, pointer(keys, np.int64)[at], salt)
            entry += stride
        error, first = _write_all(file, buffer, entry - buffer, offset + first * stride), end
    free(buffer)
    return error


@helper
def _write_all(file: int, data: int, size: int, offset: int) -> Any:
    while size:
        written = _pwrite(file, data, size, offset)
        error = pointer(_errno_address(), np.int32)[0]
        if written >= 0:
            data, size, offset = data + written, size - written, offset + written
        elif error != _EINTR:
            return error
    return 0


def enter(index: int, buckets: int, zones: int, keys: int, count: int, first: int) -> int:
    """Points the keys at the locations from `first`, skipping negative ones. Returns how many were new."""
    added = 0
    for at in range(count):
        key, home = visit(index, buckets, keys, at, count)
        if key >= 0:
            item(zones, ZONE, (first + at) >> ZONE_BITS).live += 1
            before = swap(index, buckets, home, key, first + at)
            if before == MISSING:
                added += 1
            else:
                item(zones, ZONE, before >> ZONE_BITS).live -= 1
    return added


# The arguments of `read`. It fills `out`, with rows of `room` bytes, `locations`, and the booleans `found`. It
# updates the miss `score`, and sets `damaged` to the location of an entry whose checksum is wrong.
READ = record("index", "buckets", "zones", "keys", "count", "locations", "found", "out", "room", "score", "damaged")


def read(job_at: int, threads: int) -> int:
    job = item(job_at, READ, 0)
    tasks = copy_tasks(job.count, job.room, threads)
    return parallel_for(least(threads, tasks), tasks, _read_share, (job.count // tasks + 1, job_at))


@helper
def _read_share(task: int, share: int, job_at: int) -> int:
    job, low = item(job_at, READ, 0), task * share
    index, buckets, zones, keys, out, room = job.index, job.buckets, job.zones, job.keys, job.out, job.room
    locations, high, score = pointer(job.locations, np.int64), least(low + share, job.count), job.score
    for at in range(low, high):
        key, home = visit(index, buckets, keys, at, high)
        locations[at] = find(index, buckets, home, key) if key >= 0 else MISSING
        pointer(job.found, np.uint8)[at] = locations[at] != MISSING
    requested, disk_reads = 0, _disk_reads()
    for first in range(low, high, _STEP):
        end = least(first + _STEP, high)
        if score > _READ_AHEAD_SCORE:
            start, requested = most(requested, first), least(end + _DEPTH, high)
            _request(zones, job.locations, start, requested)
        for at in range(first, end):
            if at + _AHEAD < high and locations[at + _AHEAD] != MISSING:
                entry, size = _entry_at(zones, locations[at + _AHEAD])
                prefetch_row(entry, size)
            if locations[at] != MISSING:
                zone, entry = item(zones, ZONE, locations[at] >> ZONE_BITS), _entry_at(zones, locations[at])[0]
                if not _is_intact(entry, zone.width, pointer(keys, np.int64)[at], zone.salt):
                    job.damaged = locations[at]
                    return 0
                copy(out + at * room, entry, least(zone.width, room))
                score -= 1
        before, disk_reads = disk_reads, _disk_reads()
        score = most(0, least(score + (disk_reads - before) * _SCORE_PER_DISK_READ, MAX_MISS_SCORE))
    job.score = score
    return 0


@helper
def _entry_at(zones: int, location: int) -> tuple[int, int]:
    zone = item(zones, ZONE, location >> ZONE_BITS)
    return zone.origin + location * stride_of(zone.width), stride_of(zone.width)


@helper
def _request(zones: int, locations: int, first: int, last: int) -> None:
    """Has the OS start to read these entries' pages. Neighbours in a file share a request."""
    start = end = 0
    for at in range(first, last):
        location = pointer(locations, np.int64)[at]
        if location != MISSING:
            entry, size = _entry_at(zones, location)
            if not start <= entry & -_PAGE <= end + _PAGE - 1:
                will_need(start, end)
                start = end = entry & -_PAGE
            end = most(end, entry + size)
    will_need(start, end)


@helper
def will_need(start: int, end: int) -> None:
    for at in range(start, end, _LONGEST_REQUEST):
        _madvise(at, least(end - at, _LONGEST_REQUEST), _WILLNEED)


@intrinsic
def _disk_reads(_: Any) -> Any:
    """How often this thread has waited for a page, plus the 4 KiB blocks that it has had the OS read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        usage = cgutils.alloca_once(builder, I64, size=18)  # struct rusage
        who = I32(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
        builder.call(declare(builder, "getrusage", I32, I32, usage.type), [who, usage])
        major_faults, sectors = (builder.load(builder.gep(usage, [I64(field)])) for field in (9, 11))
        return builder.add(major_faults, builder.lshr(sectors, I64(3)))

    return types.int64(), emit
