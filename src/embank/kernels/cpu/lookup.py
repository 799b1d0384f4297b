"""The kernels that read rows: pooled lookups, the gradient of per-sample weights, and plain gather and scatter.

A batch arrives as a `CALL` record. `read_rows` splits it among threads, and runs each table's kernel, which is compiled
for its dim and dtype.
"""

import ctypes
from array import array
from functools import cache
from typing import Any

import numpy as np

from embank._util.threads import thread_count
from embank.kernels import precisions
from embank.kernels.arrays import MEAN, NO_ROW, PADDING, SEGMENT, TABLE, UNPOOLED, record
from embank.kernels.cpu.intrinsics import (
    address,
    atomic_add,
    copy,
    index_at,
    inside,
    invoke,
    item,
    least,
    most,
    parallel_for,
    pointer,
)
from embank.kernels.cpu.jit import address_of, entry, has_avx512, helper
from embank.kernels.cpu.quantized import add_codes, put_codes
from embank.kernels.cpu.simd import ITEM_SIZE, UNROLLED, add, clear, dot, new_row, prefetch, put

# Which ids a mean leaves out: none, those outside their table or, where ids were mapped, bad ones and padding.
NOTHING, OUTSIDE, MARKED = range(3)

# One batch, with its output or the gradient of that. `backend.call_fields` gives the fields.
CALL = record(
    "segments",
    "segment_count",
    "ids",
    "wide_ids",  # whether they are int64, and not int32
    "id_count",
    "offsets",
    "wide_offsets",
    "bags",
    "weights",
    "dropping",
    "values",  # the output, or its gradient
    "row_stride",  # replaces the segments' own, unless 0
    "scales",  # float32 per table, or 0
    "live",  # a byte per table, or 0 for all tables
)


@helper
def id_range(call: Any, segment: Any) -> tuple[int, int]:
    """The positions of a segment's first id, and of the end of its ids."""
    first = index_at(call.offsets, call.wide_offsets, segment.first_bag)
    return first, index_at(call.offsets, call.wide_offsets, segment.first_bag + segment.bags)


@helper
def first_segment(segments: int, count: int, table: int) -> int:
    """The index of the first segment whose table is `table` or later."""
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if item(segments, SEGMENT, middle).table < table:
            low = middle + 1
        else:
            count = middle
    return low


@helper
def first_bag_from(call: Any, segment: Any, goal: int, bag_cost: int) -> int:
    """The segment's first bag with `offset + bag * bag_cost >= goal`, or its end."""
    low, high = segment.first_bag, segment.first_bag + segment.bags
    while low < high:
        middle = (low + high) >> 1
        if index_at(call.offsets, call.wide_offsets, middle) + middle * bag_cost < goal:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def pooling_factor(pooling: int, length: int) -> np.float32:
    """What pooling multiplies the sum of `length` rows by."""
    return np.float32(1) / np.float32(length) if pooling == MEAN and length else np.float32(1)


@helper
def bag_factor(call: Any, pooling: int, rows: int, start: int, end: int) -> np.float32:
    """`pooling_factor` for the bag of ids `start` to `end`, without its bad ids and padding."""
    length = end - start
    while call.dropping and pooling == MEAN and start < end:
        row = index_at(call.ids, call.wide_ids, start)
        length -= row < NO_ROW if call.dropping == MARKED else not inside(row, rows)
        start += 1
    return pooling_factor(pooling, length)


@helper
def weight_at(weights: int, at: int) -> np.float32:
    return pointer(weights, np.float32)[at] if weights else np.float32(1)


@helper
def _without_rows(call: Any, table: Any, start: int, end: int) -> tuple[int, int]:
    """How many of a bag's ids a mean leaves out, and how many are bad. Apart, so that the usual loop stays short."""
    left_out, bad, is_raw = 0, 0, table.id_space == 0
    for at in range(start, end):
        row = index_at(call.ids, call.wide_ids, at)
        is_left_out = not inside(row, table.rows) and (is_raw or row != NO_ROW)
        left_out, bad = left_out + is_left_out, bad + (is_left_out and (is_raw or row != PADDING))
    return left_out, bad


BAD_OFFSETS = -1

_ROW_COST = 16  # the fixed cost of touching a row, in elements
_TASK_COST = 1 << 16  # a few microseconds: less is not worth another thread
_TASKS_PER_THREAD = 16


def _look_ahead(row_bytes: int) -> int:
    """Rows to prefetch. Hot rows are cached already, so it takes many to keep enough misses in flight."""
    return max(2, min(160 if has_avx512() else 24, 24_576 // row_bytes))  # older cores keep fewer in flight


def _column_blocks(dim: int) -> tuple[int, int]:
    """How many passes over a bag a row takes, so that each sums in registers, and their width. The last may overlap."""
    blocks = 1 if dim <= UNROLLED else -(-dim // (UNROLLED if has_avx512() else 96))
    return blocks, min(dim, -(-dim // (8 * blocks)) * 8)


@cache
def pool_kernel(dim: int, dtype: int, out_dtype: int) -> int:
    """Compiles the lookup, and returns its address.

    The kernel pools items `first` to `last` of a segment (bags, or ids if it is unpooled), and returns the number of
    bad ids.
    """
    row_bytes, out_size = precisions.row_bytes(dim, dtype), ITEM_SIZE[out_dtype]
    coded, bits = precisions.has_codes(dtype), precisions.BITS[dtype]
    blocks, width = (1, dim) if coded else _column_blocks(dim)
    block_bytes, out_bytes = precisions.row_bytes(width, dtype), width * out_size
    ahead, out_ahead = _look_ahead(row_bytes), max(1, min(16, 1024 // dim))

    def pool(call_at: int, segment_at: int, table_at: int, base: int, first: int, last: int) -> int:
        call, segment, table = item(call_at, CALL, 0), item(segment_at, SEGMENT, 0), item(table_at, TABLE, 0)
        ids, wide, offsets, wide_offsets = call.ids, call.wide_ids, call.offsets, call.wide_offsets
        weights, pooling = call.weights, segment.pooling
        rows, count, stride = base + table.columns[0], table.rows, table.strides[0]
        pooled, step = pooling != UNPOOLED, segment.stride * out_size
        out = call.values + segment.start * out_size
        out += (first - (segment.first_bag if pooled else segment.first_id)) * step
        total, bad = new_row(width), 0
        at = index_at(offsets, wide_offsets, first) if pooled else first
        coming, final = at, (index_at(offsets, wide_offsets, last) if pooled else last) - 1
        while coming < least(at + ahead, final + 1):
            prefetch(rows + index_at(ids, wide, coming) * stride, row_bytes)
            coming += 1
        while first < last:
            first += 1
            start, end = at, index_at(offsets, wide_offsets, first) if pooled else first
            for block in range(blocks):
                column = least(block * width, dim - width)
                source, target = rows + column * bits // 8, out + column * out_size
                prefetch(target + least(out_ahead, last - first) * step, out_bytes)
                clear(total)
                at, left_out, bias = start, 0, np.float32(0)
                while at < end:
                    prefetch(source + index_at(ids, wide, least(at + ahead, final)) * stride, block_bytes)
                    row = index_at(ids, wide, at)
                    if not inside(row, count):
                        left_out += 1
                    elif coded:
                        bias += add_codes(total, source + row * stride, bits, weight_at(weights, at))
                    else:
                        add(total, source + row * stride, dtype, weight_at(weights, at))
                    at += 1
                if left_out:
                    left_out, refused = _without_rows(call, table, start, end)
                    bad += refused * (block == 0)
                factor = pooling_factor(pooling, end - start - left_out)
                if coded:
                    put_codes(total, bias, bits, target, out_dtype, factor)
                else:
                    put(total, target, out_dtype, factor)
            out += step
        return bad

    return address_of(pool, dim, dtype, out_dtype)


@cache
def weight_gradient_kernel(dim: int, dtype: int) -> int:
    """Compiles the gradient of per-sample weights, and returns its address.

    The kernel takes the arguments of `pool`. It reads `call.values` and overwrites `call.weights`.
    """
    row_bytes = dim * ITEM_SIZE[dtype]
    ahead = _look_ahead(row_bytes)

    def weight_gradient(call_at: int, segment_at: int, table_at: int, base: int, first: int, last: int) -> int:
        call, segment, table = item(call_at, CALL, 0), item(segment_at, SEGMENT, 0), item(table_at, TABLE, 0)
        ids, wide, final, results = call.ids, call.wide_ids, call.id_count - 1, pointer(call.weights, np.float32)
        rows, count, stride = base + table.columns[0], table.rows, table.strides[0]
        pooled, step = segment.pooling != UNPOOLED, (call.row_stride or segment.stride) * 4
        gradient = call.values + segment.start * 4
        gradient += (first - (segment.first_bag if pooled else segment.first_id)) * step
        at = index_at(call.offsets, call.wide_offsets, first) if pooled else first
        while first < last:
            first += 1
            end = index_at(call.offsets, call.wide_offsets, first) if pooled else first
            factor = bag_factor(call, segment.pooling, count, at, end)
            while at < end:
                prefetch(rows + index_at(ids, wide, least(at + ahead, final)) * stride, row_bytes)
                row = index_at(ids, wide, at)
                if inside(row, count):
                    results[at] = factor * dot(dim, gradient, rows + row * stride, dtype)
                at += 1
            gradient += step
        return 0

    return address_of(weight_gradient, dim, dtype)


def read_rows(call_at: int, tables: int, base: int, skipped: int, threads: int) -> int:
    """Runs each table's `backend` kernel over a batch. Returns the number of bad ids, or `BAD_OFFSETS`."""
    call = item(call_at, CALL, 0)
    if not offsets_are_valid(call.offsets, call.wide_offsets, call.bags, call.id_count):
        return BAD_OFFSETS
    cost = 0
    for index in range(call.segment_count):
        segment = item(call.segments, SEGMENT, index)
        first, end = id_range(call, segment)
        if segment.ids >= 0 and (first != segment.first_id or end - first != segment.ids):
            return BAD_OFFSETS
        cost += (end - first + segment.bags) * (item(tables, TABLE, segment.table).dim + _ROW_COST)
    tasks = 1 if threads == 1 else most(1, least(cost // _TASK_COST, threads * _TASKS_PER_THREAD))
    share = cost // tasks + 1
    return parallel_for(least(threads, tasks), tasks, _read_share, (share, call_at, tables, base, skipped))


@helper
def offsets_are_valid(offsets: int, wide: int, bags: int, ids: int) -> bool:
    # No early exit, so that the loop vectorizes.
    falls = False
    for bag in range(bags):
        falls |= index_at(offsets, wide, bag) > index_at(offsets, wide, bag + 1)
    return not falls and index_at(offsets, wide, 0) == 0 and index_at(offsets, wide, bags) == ids


@helper
def _read_share(task: int, share: int, call_at: int, tables: int, base: int, skipped: int) -> int:
    """Runs one task: an equal share of the batch's cost, wherever that cuts the segments."""
    call, bad = item(call_at, CALL, 0), 0
    low = task * share  # from the start of the current segment
    for index in range(call.segment_count):
        if low + share <= 0:
            break
        segment = item(call.segments, SEGMENT, index)
        table = item(tables, TABLE, segment.table)
        first_id, end_id = id_range(call, segment)
        units, unit_cost = end_id - first_id + segment.bags, table.dim + _ROW_COST
        if low < units * unit_cost:
            first = _item_at(call, segment, most(low, 0) // unit_cost)
            last = _item_at(call, segment, (low + share) // unit_cost)
            found = invoke(table.backend, (call_at, address(segment), address(table), base, first, last))
            if found and skipped:
                atomic_add(skipped + 8 * segment.feature, found)
            bad += found
        low -= units * unit_cost
    return bad


@helper
def _item_at(call: Any, segment: Any, units: int) -> int:
    """The bag, or unpooled id, that lies `units` bags and ids into a segment."""
    first_id, end_id = id_range(call, segment)
    whole = end_id - first_id + segment.bags
    if segment.pooling == UNPOOLED:
        return end_id if units >= whole else first_id + np.int64((end_id - first_id) * (units / whole))
    if units == 0 or units >= whole:
        return segment.first_bag + (segment.bags if units else 0)
    return first_bag_from(call, segment, first_id + segment.first_bag + units, 1)


_AHEAD = 8  # rows to prefetch
_LINE, _HEAD = 64, 512  # past a row's first bytes, the hardware prefetches by itself
_TASK_BYTES = 256 << 10
_SIDE = record("matrix", "stride", "size", "rows")  # of a copy


_no_bytes, _address = (ctypes.c_char * 0).from_buffer, ctypes.addressof


def data_ptr(array: Any) -> int:
    """The address of an array that must be contiguous and writable. `array.ctypes.data` takes four times as long."""
    return _address(_no_bytes(array))


def copy_rows(
    target: np.ndarray, target_rows: np.ndarray | None, source: np.ndarray, source_rows: np.ndarray | None
) -> None:
    """Does `target[target_rows] = source[source_rows]` without the GIL, for as many bytes as the narrower has.

    Both are uint8 matrices whose rows are contiguous, at any stride. None stands for 0, 1, 2 and so on. A pair with
    a negative row is skipped. A target row that repeats may get a mixture of its sources.
    """
    if target_rows is not None:
        target_rows = np.ascontiguousarray(target_rows, np.int64)
    if source_rows is not None:
        source_rows = np.ascontiguousarray(source_rows, np.int64)
    count = len(source_rows if source_rows is not None else target_rows if target_rows is not None else source)
    if target_rows is not None and len(target_rows) != count:
        raise IndexError(f"cannot copy {count} rows to {len(target_rows)} places")
    job = array("q", (*_side(target, target_rows), *_side(source, source_rows)))
    width = min(target.shape[1], source.shape[1])
    if count and entry(_copy_all)(job.buffer_info()[0], count, width, thread_count()):
        raise IndexError("a row to copy lies outside its matrix")


def _side(matrix: np.ndarray, rows: np.ndarray | None) -> tuple[int, int, int, int]:
    return matrix.ctypes.data, matrix.strides[0], len(matrix), 0 if rows is None else rows.ctypes.data


@helper
def copy_tasks(rows: int, width: int, threads: int) -> int:
    """How many tasks share the copying of scattered rows."""
    return least(rows * (width + _LINE) // _TASK_BYTES + 1, 4 * threads)


@helper
def prefetch_row(start: int, width: int) -> None:
    for line in range(start & -_LINE, start + least(width, _HEAD), _LINE):
        prefetch(line, _LINE)


def _copy_all(sides: int, count: int, width: int, threads: int) -> int:
    tasks = copy_tasks(count, width, threads)
    return parallel_for(least(threads, tasks), tasks, _copy_share, (count // tasks + 1, sides, count, width))


@helper
def _copy_share(task: int, share: int, sides: int, count: int, width: int) -> int:
    target, source, end = item(sides, _SIDE, 0), item(sides, _SIDE, 1), least((task + 1) * share, count)
    for at in range(task * share, end):
        for side in (target, source):
            later = _row(side, least(at + _AHEAD, end - 1))
            if side.rows and later >= 0:
                prefetch_row(side.matrix + later * side.stride, width)
        to, row = _row(target, at), _row(source, at)
        if inside(to, target.size) and inside(row, source.size):
            copy(target.matrix + to * target.stride, source.matrix + row * source.stride, width)
        elif to >= 0 and row >= 0:
            return 1
    return 0


@helper
def _row(side: Any, at: int) -> int:
    return pointer(side.rows, np.int64)[at] if side.rows else at
