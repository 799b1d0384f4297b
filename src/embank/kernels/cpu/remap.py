"""Turns a batch's ids into rows."""

from functools import cache
from typing import Any

import numpy as np

from embank.kernels.arrays import ANY_ID, BAD_ROW, NO_ROW, SEGMENT, TABLE, UNPOOLED
from embank.kernels.cpu.calls import CALL
from embank.kernels.cpu.index import home_of, mix
from embank.kernels.cpu.jit import address_of, helper
from embank.kernels.cpu.raw import high_product, index_at, inside, item, least, most, pointer
from embank.kernels.cpu.row_index import HEADER, row_of
from embank.kernels.cpu.simd import prefetch
from embank.kernels.maps import HASHED, MAP

_AHEAD = 160  # ids to prefetch
_BLOCK = 1024  # ids whose buckets are worked out at once


@helper
def spread(key: int, size: int) -> Any:
    """A number below `size` that depends on all of `key`. Hashed tables are saved under it, so it must not change."""
    kept = -1 if size >> 32 else -1 << 32  # only the high 32 bits where they suffice, as saved tables depend on that
    return high_product(np.int64(mix(key)) & kept, size)


@cache
def remap_kernel() -> int:
    """Takes the arguments of a pool kernel. It writes a row per id to `call.values`, and returns the bad ids."""

    def remap(call_at: int, segment_at: int, table_at: int, base: int, at: int, end: int) -> int:
        call, table = item(call_at, CALL, 0), item(table_at, TABLE, 0)
        if item(segment_at, SEGMENT, 0).pooling != UNPOOLED:
            at, end = index_at(call.offsets, call.wide_offsets, at), index_at(call.offsets, call.wide_offsets, end)
        ids, wide, rows = call.ids, call.wide_ids, pointer(call.values, np.int64)
        if table.id_space != ANY_ID:
            return _from_array(ids, wide, rows, at, end, table.remap, table.id_space)
        record = item(table.map, MAP, 0)
        if record.kind != HASHED:
            return _from_index(ids, wide, rows, at, end, item(record.index, HEADER, 0))
        size = record.rows
        for place in range(at, end):
            rows[place] = spread(index_at(ids, wide, place), size)
        return 0

    return address_of(remap)


@helper
def _from_array(ids: int, wide: int, rows: Any, at: int, end: int, entries: int, id_space: int) -> int:
    bad = 0
    for first in range(at, least(at + _AHEAD, end) if entries else at):
        prefetch(entries + 4 * index_at(ids, wide, first), 4)
    while at < end:
        row = index_at(ids, wide, at)
        if not inside(row, id_space):
            row, bad = BAD_ROW, bad + 1
        elif entries:
            prefetch(entries + 4 * index_at(ids, wide, least(at + _AHEAD, end - 1)), 4)
            row = most(pointer(entries, np.int32)[row], NO_ROW)
        rows[at] = row
        at += 1
    return bad


@helper
def _from_index(ids: int, wide: int, rows: Any, start: int, end: int, header: Any) -> int:
    memory, buckets = header.memory, header.buckets
    for block in range(start, end, _BLOCK):
        # The first loop vectorizes, and leaves each id's bucket where its row will go.
        for at in range(block, least(block + _BLOCK + _AHEAD, end)):
            rows[at] = home_of(memory, buckets, index_at(ids, wide, at))
        for at in range(block, least(block + _BLOCK, end)):
            prefetch(rows[least(at + _AHEAD, end - 1)], 64)
            rows[at] = row_of(header, rows[at], index_at(ids, wide, at))
    return 0
