"""Turns a batch's ids into rows."""

from functools import cache

import numpy as np

from embank.kernels.arrays import BAD_ROW, SEGMENT, TABLE, UNPOOLED
from embank.kernels.cpu.calls import CALL
from embank.kernels.cpu.jit import address_of
from embank.kernels.cpu.raw import index_at, inside, item, least, pointer
from embank.kernels.cpu.simd import prefetch

_AHEAD = 64


@cache
def remap_kernel() -> int:
    """Takes the arguments of a pool kernel. It writes a row per id to `call.values`, and returns the bad ids."""

    def remap(call_at: int, segment_at: int, table_at: int, base: int, at: int, end: int) -> int:
        call, table = item(call_at, CALL, 0), item(table_at, TABLE, 0)
        if item(segment_at, SEGMENT, 0).pooling != UNPOOLED:
            at, end = index_at(call.offsets, call.wide_offsets, at), index_at(call.offsets, call.wide_offsets, end)
        ids, wide, rows = call.ids, call.wide_ids, pointer(call.values, np.int64)
        entries, id_space, bad = table.remap, table.id_space, 0
        while at < end:
            row = index_at(ids, wide, at)
            if not inside(row, id_space):
                row, bad = BAD_ROW, bad + 1
            elif entries:
                prefetch(entries + 4 * index_at(ids, wide, least(at + _AHEAD, end - 1)), 4)
                row = pointer(entries, np.int32)[row]
            rows[at] = row
            at += 1
        return bad

    return address_of(remap)
