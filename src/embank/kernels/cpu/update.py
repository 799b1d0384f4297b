"""The kernels that write rows: the fused optimizer step, and initialization.

A step lists each id's *occurrence* (its row, and where its gradient lies), groups those into a *run* per row, and then
sums each run and applies the rule in one pass.

A task owns all occurrences of its rows, so there are no locks. A table with a small part of the work is one task. A
larger one is first split into buckets by row, and a hot row gets a bucket that all threads share. None of this shows in
the result: a row's gradient is always summed in chunks of `CHUNK` of its own occurrences, and then the chunks in order.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from embank._util.threads import thread_count
from embank.kernels.arrays import DYNAMIC, MAP, MAX_COLUMNS, SEGMENT, TABLE, UNPOOLED, record
from embank.kernels.cpu.intrinsics import (
    address,
    calloc,
    copy,
    free,
    index_at,
    inside,
    invoke,
    item,
    least,
    malloc,
    most,
    parallel_for,
    pointer,
)
from embank.kernels.cpu.jit import address_of, entry, helper
from embank.kernels.cpu.lookup import CALL, bag_factor, first_bag_from, first_segment, id_range, weight_at
from embank.kernels.cpu.rules import id_of, load_table, name_of, prefetch_columns, run_rule
from embank.kernels.cpu.simd import FP32, ITEM_SIZE, LANES, add, clear, new_row, prefetch, put
from embank.kernels.rules import Program

# The gradient of `row` gets `factor` times the floats at address `source`.
OCCURRENCE = np.dtype([("source", np.int64), ("factor", np.float32), ("row", np.uint32)], align=True)
OCCURRENCE_SIZE = OCCURRENCE.itemsize

# The occurrences of one row, once they are side by side.
RUN = np.dtype([("row", np.uint32), ("start", np.uint32), ("end", np.uint32)], align=True)
RUN_SIZE = RUN.itemsize

SCRATCH_SIZE = 28  # bytes per occurrence that `group` needs
_MIX = 0x2545F4914F6CDD1D


@helper
def list_occurrences(calls: int, call_count: int, table: int, tables: int, low: int, high: int, out: int) -> int:
    """Writes a table's occurrences `low` to `high` to `out`, and returns how many had a good id.

    They are numbered by call, then feature, then position, and that is the order in which they are summed.
    """
    record = item(tables, TABLE, table)
    rows, written = record.rows, 0
    for number in range(call_count):
        call = item(calls, CALL, number)
        if call.live and not pointer(call.live, np.uint8)[table]:
            continue
        scale = weight_at(call.scales, table)
        ids, wide, weights = call.ids, call.wide_ids, call.weights
        index = first_segment(call.segments, call.segment_count, table)
        while high > 0 and index < call.segment_count and item(call.segments, SEGMENT, index).table == table:
            segment = item(call.segments, SEGMENT, index)
            first_id, end_id = id_range(call, segment)
            at, stop = first_id + most(low, 0), least(first_id + high, end_id)
            low, high, index = low - (end_id - first_id), high - (end_id - first_id), index + 1
            pooling, step = segment.pooling, (call.row_stride or segment.stride) * 4
            source, bag, before = call.values + segment.start * 4, segment.first_bag, written
            if pooling == UNPOOLED:
                source += (at - segment.first_id) * step
            elif first_id < at < stop:
                bag = first_bag_from(call, segment, at + 1, 0) - 1
                source += (bag - segment.first_bag) * step
            while at < stop:
                end, factor, advance = stop, scale, step
                if pooling != UNPOOLED:
                    start = index_at(call.offsets, call.wide_offsets, bag)
                    end = index_at(call.offsets, call.wide_offsets, bag + 1)
                    factor, advance = scale * bag_factor(call, pooling, rows, start, end), 0
                    end = least(end, stop)
                while at < end:
                    row = index_at(ids, wide, at)
                    occurrence = item(out, OCCURRENCE, written)
                    occurrence.source, occurrence.row = source, row
                    occurrence.factor = factor * weight_at(weights, at)
                    written += inside(row, rows)
                    at, source = at + 1, source + advance
                bag, source = bag + 1, source + step
            if segment.frozen:
                written = _drop_row(out, before, written, record, segment.frozen - 1)
    return written


@helper
def _drop_row(occurrences: int, kept: int, end: int, table: Any, row: int) -> int:
    """Removes a row's occurrences from those between `kept` and `end`, and returns their new end."""
    for at in range(kept, end):
        source, target = item(occurrences, OCCURRENCE, at), item(occurrences, OCCURRENCE, kept)
        target.source, target.factor, target.row = source.source, source.factor, source.row
        kept += id_of(table, np.int64(source.row)) != row
    return kept


@helper
def group(occurrences: int, count: int, scratch: int, runs: int, out: int) -> int:
    """Copies occurrences to `out` so that each row's are side by side and in order. Returns how many runs.

    Unlike a sort, this costs the same for any table size, and leaves the runs in order of first use, so that
    gradients are read almost in sequence. No branch depends on the ids, where a probing hash table would mispredict.
    """
    leaders, waiting = pointer(scratch, np.uint32), pointer(scratch + 4 * count, np.uint32)
    sizes, slots = pointer(scratch + 8 * count, np.uint32), pointer(scratch + 12 * count, np.uint32)
    for at in range(count):
        waiting[at], sizes[at] = at, 0
    # Each slot elects the earliest occurrence that hashes to it. Rows that lost try again under another hash.
    left, multiplier, size = count, _MIX, 4 * count
    while left:
        for index in range(left):
            at = waiting[left - 1 - index]
            slots[_slot(item(occurrences, OCCURRENCE, at).row, multiplier, size)] = at
        losers = 0
        for index in range(left):
            at = waiting[index]
            row = item(occurrences, OCCURRENCE, at).row
            leaders[at] = leader = slots[_slot(row, multiplier, size)]
            waiting[losers] = at
            losers += item(occurrences, OCCURRENCE, leader).row != row
        left, multiplier = losers, scramble(multiplier) | 1
    for at in range(count):
        sizes[leaders[at]] += 1
    found = end = 0
    for at in range(count):
        run, start = item(runs, RUN, found), end
        end, found, sizes[at] = end + sizes[at], found + (sizes[at] != 0), start
        run.row, run.start, run.end = item(occurrences, OCCURRENCE, at).row, start, end
    for at in range(count):
        leader = leaders[at]
        target = np.int64(sizes[leader])
        copy(out + target * OCCURRENCE_SIZE, occurrences + at * OCCURRENCE_SIZE, OCCURRENCE_SIZE)
        sizes[leader] = target + 1
    return found


@helper
def _slot(row: np.uint32, multiplier: int, size: int) -> np.uint64:
    return (np.uint64(np.int64(row) * multiplier) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)


@helper
def scramble(row: int) -> int:
    """Spreads rows, strided ones too, over all 64 bits."""
    mixed = row * _MIX
    return (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D


CHUNK = 1024

_ROW_COST = 32  # the fixed cost of an occurrence, in elements
_PARALLEL_COST = 1 << 16  # less is not worth another thread
_CACHED = 1 << 16  # occurrences that one task can group inside its core's cache
_BUCKET, _MAX_BUCKETS = 8192, 1024  # occurrences in a bucket, and buckets in a table
_SLICE = 4096  # occurrences that one task puts into buckets
_SAMPLES, _MAX_HOT = 64, 8  # a row is hot if it is an eighth of a sample

# One table's part of the step. `bucketed` has its occurrences, slice after slice, each slice ordered by bucket,
# and `bounds` has where each bucket starts within each slice. The hot rows' buckets come last.
_PLAN = record("count", "first_task", "buckets", "hot_count", "slices", "bucketed", "bounds", hot=_MAX_HOT)
_PLAN_SIZE = _PLAN.itemsize


@cache
def apply_kernel(program: Program, dim: int) -> int:
    """Compiles the update for one rule and dim, and returns its address.

    The kernel sums runs and applies the rule to them or, with `sums`, writes the sums there instead. Columns are
    indexed by row or, unless `first_slot` is negative, by `first_slot` plus the run's number.
    """
    name, row_bytes, random = name_of(program), 4 * dim, program.is_random()
    ahead = max(2, min(32, 8192 // row_bytes))  # rows to prefetch

    def apply(table: int, base: int, occurrences: int, runs: int, count: int, first_slot: int, sums: int) -> int:
        loaded, total, record = load_table(name, table, base), new_row(dim), item(table, TABLE, 0)
        final, by_row = np.int64(item(runs, RUN, count - 1).end) - 1, first_slot < 0 and not sums
        index, changed = -ahead, record.changed if by_row else 0
        while index < count:
            if by_row and index + ahead < count:
                coming = np.int64(item(runs, RUN, index + ahead).row)
                prefetch_columns(name, total, loaded, coming)
                if random and record.ids:
                    prefetch(record.ids + 8 * coming, 8)
                if changed:
                    prefetch(changed + coming, 1)
            if index >= 0:
                run = item(runs, RUN, index)
                at, end, row = np.int64(run.start), np.int64(run.end), np.int64(run.row)
                clear(total)
                while at < end:
                    prefetch(item(occurrences, OCCURRENCE, least(at + ahead, final)).source, row_bytes)
                    occurrence = item(occurrences, OCCURRENCE, at)
                    add(total, occurrence.source, FP32, occurrence.factor)
                    at += 1
                if sums:
                    put(total, sums + index * row_bytes, FP32, np.float32(1))
                else:
                    slot = row if by_row else first_slot + index
                    run_rule(name, total, loaded, slot, id_of(record, row) if random else row, 0)
                    if changed:
                        pointer(changed, np.uint8)[row] = 1
            index += 1
        return 0

    return address_of(apply, name, dim)


def count_ids(calls: int, call_count: int, counts: int, stride: int) -> int:
    """Adds each table's number of ids to the int64 at `counts + table * stride`."""
    for number in range(call_count):
        call = item(calls, CALL, number)
        for index in range(call.segment_count):
            segment = item(call.segments, SEGMENT, index)
            if not call.live or pointer(call.live, np.uint8)[segment.table]:
                first, end = id_range(call, segment)
                pointer(counts + segment.table * stride, np.int64)[0] += end - first
    return 0


_count_ids = helper(count_ids)


def update(calls: int, call_count: int, tables: int, table_count: int, base: int, threads: int) -> int:
    """Runs the `backend` kernel of each table that has one. Returns non-zero if memory ran out."""
    plans = calloc(table_count + 1, _PLAN_SIZE)
    if not plans:
        return 1
    _count_ids(calls, call_count, plans, _PLAN_SIZE)
    cost = 0
    for index in range(table_count):
        table, plan = item(tables, TABLE, index), item(plans, _PLAN, index)
        if not table.backend:
            plan.count = 0
        elif table.step:
            pointer(table.step, np.int64)[0] += 1
        cost += plan.count * (table.dim + _ROW_COST)
    threads = least(threads, cost // _PARALLEL_COST + 1)
    tasks = failed = 0
    for index in range(table_count):
        table, plan = item(tables, TABLE, index), item(plans, _PLAN, index)
        plan.first_task, plan.buckets = tasks, plan.count > 0
        unbalanced = threads > 1 and plan.count * (table.dim + _ROW_COST) * threads > cost * 0.6
        if plan.count > _CACHED or (unbalanced and plan.count > CHUNK):
            failed += _bucketize(calls, call_count, index, tables, address(plan), threads)
        tasks += plan.buckets
    if not failed:
        arguments = (calls, call_count, tables, table_count, plans, base)
        failed = parallel_for(threads, tasks, _update_task, arguments)
    for index in range(table_count):
        plan = item(plans, _PLAN, index)
        for hot in range(0 if failed else plan.hot_count):
            failed += _update_bucket(calls, call_count, tables, index, plans, base, plan.buckets + hot, threads)
        free(plan.bucketed)
    free(plans)
    return failed


@helper
def _bucketize(calls: int, call_count: int, table: int, tables: int, plan_at: int, threads: int) -> int:
    """Picks a large table's hot rows from a sample, and splits its occurrences into buckets."""
    plan = item(plan_at, _PLAN, 0)
    plan.slices = most(threads, least(plan.count // _SLICE, _MAX_BUCKETS))
    while plan.buckets < _MAX_BUCKETS and (plan.buckets * _BUCKET < plan.count or plan.buckets < 2 * threads):
        plan.buckets *= 2
    size = plan.count * OCCURRENCE_SIZE
    plan.bucketed = malloc(size + plan.slices * (plan.buckets + _MAX_HOT + 2) * 8)
    if not plan.bucketed:
        return 1
    plan.bounds = plan.bucketed + size
    sampled = 0
    for sample in range(_SAMPLES):
        at = (scramble(sample + 1) & 0x7FFFFFFFFFFF) % plan.count
        out = plan.bucketed + sampled * OCCURRENCE_SIZE
        sampled += list_occurrences(calls, call_count, table, tables, at, at + 1, out)
    for sample in range(sampled):
        row, seen = item(plan.bucketed, OCCURRENCE, sample).row, 0
        for earlier in range(sample + 1):
            seen += item(plan.bucketed, OCCURRENCE, earlier).row == row
        if seen == _SAMPLES // _MAX_HOT:
            plan.hot[plan.hot_count] = row
            plan.hot_count += 1
    return parallel_for(threads, plan.slices, _bucketize_slice, (calls, call_count, table, tables, plan_at))


@helper
def _bucketize_slice(number: int, calls: int, call_count: int, table: int, tables: int, plan_at: int) -> int:
    plan = item(plan_at, _PLAN, 0)
    low, high = number * plan.count // plan.slices, (number + 1) * plan.count // plan.slices
    listed = malloc((high - low + 1) * (OCCURRENCE_SIZE + 2))
    if not listed:
        return 1
    bucket_of = pointer(listed + (high - low) * OCCURRENCE_SIZE, np.int16)
    count = list_occurrences(calls, call_count, table, tables, low, high, listed)
    buckets, hot_count, bucketed = plan.buckets, plan.hot_count, plan.bucketed
    bounds = pointer(plan.bounds + number * (buckets + _MAX_HOT + 2) * 8, np.int64)
    for bucket in range(buckets + _MAX_HOT + 2):
        bounds[bucket] = 0
    for at in range(count):
        row = np.int64(item(listed, OCCURRENCE, at).row)
        bucket = (scramble(row) >> 24) & (buckets - 1)
        for hot in range(hot_count):
            bucket = buckets + hot if row == plan.hot[hot] else bucket
        bucket_of[at] = bucket
        bounds[bucket + 2] += 1
    bounds[0] = bounds[1] = low
    for bucket in range(buckets + hot_count):
        bounds[bucket + 2] += bounds[bucket + 1]
    for at in range(count):
        copy(bucketed + bounds[bucket_of[at] + 1] * OCCURRENCE_SIZE, listed + at * OCCURRENCE_SIZE, OCCURRENCE_SIZE)
        bounds[bucket_of[at] + 1] += 1
    free(listed)
    return 0


@helper
def _update_task(task: int, calls: int, call_count: int, tables: int, table_count: int, plans: int, base: int) -> int:
    low, high = 0, table_count
    while high - low > 1:
        middle = (low + high) >> 1
        if item(plans, _PLAN, middle).first_task <= task:
            low = middle
        else:
            high = middle
    bucket = task - item(plans, _PLAN, low).first_task
    return _update_bucket(calls, call_count, tables, low, plans, base, bucket, np.int64(1))


@helper
def _update_bucket(
    calls: int, call_count: int, tables: int, index: int, plans: int, base: int, bucket: int, threads: int
) -> int:
    """Groups one bucket's occurrences by row, and applies the rule. A table that was not split is one bucket."""
    table, plan = item(tables, TABLE, index), item(plans, _PLAN, index)
    count, before, width = 0 if plan.bucketed else plan.count, 0, plan.buckets + _MAX_HOT + 2
    bounds = pointer(plan.bounds, np.int64)
    for number in range(plan.slices):
        count += bounds[number * width + bucket + 1] - bounds[number * width + bucket]
        before += bounds[number * width + bucket] - bounds[number * width]
    size, hot = count * OCCURRENCE_SIZE, bucket >= plan.buckets
    listed = malloc(size + RUN_SIZE + (0 if hot else size + count * (RUN_SIZE + SCRATCH_SIZE)))
    if not listed:
        return 1
    filled = 0
    for number in range(plan.slices):
        start, end = bounds[number * width + bucket], bounds[number * width + bucket + 1]
        copy(listed + filled, plan.bucketed + start * OCCURRENCE_SIZE, (end - start) * OCCURRENCE_SIZE)
        filled += (end - start) * OCCURRENCE_SIZE
    if hot:
        grouped, runs, found = listed, listed + size, 1
        run = item(runs, RUN, 0)
        run.row, run.start, run.end = plan.hot[bucket - plan.buckets], 0, count
    else:
        grouped, runs = listed + size, listed + 2 * size
        scratch = runs + count * RUN_SIZE
        if not plan.bucketed:
            count = list_occurrences(calls, call_count, index, tables, np.int64(0), count, listed)
        found = group(listed, count, scratch, runs, grouped)
    for number in range(found if table.seen else 0):
        pointer(table.seen, np.int64)[before + number] = item(runs, RUN, number).row
    failed = found and _apply_runs(address(table), base, grouped, runs, found, before if table.seen else -1, threads)
    free(listed)
    return failed


@helper
def _apply_runs(
    table_at: int, base: int, occurrences: int, runs: int, count: int, first_slot: int, threads: int
) -> int:
    """Replaces each run that is longer than `CHUNK` by the sums of its chunks, and then applies the rule."""
    table = item(table_at, TABLE, 0)
    row_bytes, limit = 4 * table.dim, 2 * (np.int64(item(runs, RUN, count - 1).end) // CHUNK)
    sums = malloc(limit * (row_bytes + RUN_SIZE)) if limit else 0
    if limit and not sums:
        return 1
    chunks, used = sums + limit * row_bytes, 0
    for index in range(count if limit else 0):
        run = item(runs, RUN, index)
        start, end, first = np.int64(run.start), np.int64(run.end), used
        if end - start > CHUNK:
            for at in range(start, end, CHUNK):
                chunk = item(chunks, RUN, used)
                chunk.start, chunk.end = at, least(at + CHUNK, end)
                used += 1
            arguments = (table_at, occurrences, chunks + first * RUN_SIZE, sums + first * row_bytes)
            parallel_for(least(threads, used - first), used - first, _sum_chunk, arguments)
            for number in range(used - first):
                occurrence = item(occurrences, OCCURRENCE, start + number)
                occurrence.source, occurrence.factor = sums + (first + number) * row_bytes, 1
            run.end = start + used - first
    invoke(table.backend, (table_at, base, occurrences, runs, count, first_slot, 0))
    free(sums)
    return 0


@helper
def _sum_chunk(number: int, table_at: int, occurrences: int, chunks: int, sums: int) -> int:
    table = item(table_at, TABLE, 0)
    chunk, target = chunks + number * RUN_SIZE, sums + number * 4 * table.dim
    return invoke(table.backend, (table_at, 0, occurrences, chunk, 1, -1, target))


def sum_exactly(values: int, starts: int, count: int, totals: int) -> int:
    """Sums `count` ranges of float32, whatever the order of their terms, which depends on the thread count.

    Terms that share an exponent add up exactly in float64.
    """
    memory = new_row(1024)
    bins, bounds = pointer(address(memory), np.float64), pointer(starts, np.int64)
    bits, floats = pointer(values, np.uint32), pointer(values, np.float32)
    for stretch in range(count):
        clear(memory)
        for at in range(bounds[stretch], bounds[stretch + 1]):
            if bits[at]:
                bins[np.int64(bits[at]) >> 23] += floats[at]
        total = 0.0
        for exponent in range(512):
            total += bins[exponent]
        pointer(totals, np.float64)[stretch] = total
    return 0


_TASK_ELEMENTS = 1 << 19
_SCATTERED = 16  # how much more an element costs in a row that is not cached


def fill(tables: np.ndarray, programs: Sequence[Program]) -> None:
    """Runs each `TABLE` record's program on all of its rows."""
    tables = _with_kernels(tables, programs)
    entry(_fill_tables)(tables.ctypes.data, len(tables), thread_count())


def reinitializer(tables: np.ndarray, programs: Sequence[Program]) -> Callable[[], Any]:
    """`Backend.reinitializer` on a CPU."""
    tables = _with_kernels(tables, programs)
    return lambda: entry(_reinitialize_tables)(tables.ctypes.data, len(tables), thread_count())


def _with_kernels(tables: np.ndarray, programs: Sequence[Program]) -> np.ndarray:
    tables = tables.copy()
    distinct = {id(program): program for program in programs}  # hashing one takes microseconds
    kernels = {key: _fill_kernel(name_of(program), program.dtype) for key, program in distinct.items()}
    tables["backend"] = [kernels[id(program)] for program in programs]
    return tables


@cache
def _fill_kernel(name: str, dtype: int) -> int:
    """Compiles the kernel that initializes rows `first` to `last`, and returns its address.

    It works a vector at a time, so that one kernel serves every dim. Each row gets the values of its id with the bits
    of `flip` inverted.
    """
    size = ITEM_SIZE[dtype]

    def fill(table_at: int, first: int, last: int, flip: int) -> int:
        table, piece = item(table_at, TABLE, 0), new_row(LANES)
        rows, stride, dim = table.columns[0], table.strides[0], table.dim
        loaded = load_table(name, table_at, address(piece) - rows)  # so that the rule writes to `piece`
        while first < last:
            column, row = 0, id_of(table, first) ^ flip
            while column < dim:
                run_rule(name, piece, loaded, 0, row, column)
                copy(rows + first * stride + column * size, address(piece), least(LANES, dim - column) * size)
                column += LANES
            first += 1
        return 0

    return address_of(fill, name)


def _fill_tables(tables: int, count: int, threads: int) -> int:
    for index in range(count):
        table = item(tables, TABLE, index)
        tasks = table.rows * table.dim // _TASK_ELEMENTS + 1
        parallel_for(least(threads, tasks), tasks, _fill_rows, (table.rows // tasks + 1, address(table), table.backend))
    return 0


@helper
def _fill_rows(task: int, share: int, table_at: int, kernel: int) -> int:
    return invoke(kernel, (table_at, task * share, least((task + 1) * share, item(table_at, TABLE, 0).rows), 0))


def _reinitialize_tables(tables: int, count: int, threads: int) -> int:
    for index in range(count):
        table = item(tables, TABLE, index)
        record = item(table.map, MAP, 0)
        rows = record.taken - record.initialized
        tasks = rows * table.dim * _SCATTERED // _TASK_ELEMENTS + (rows > 0)
        if tasks:
            parallel_for(least(threads, tasks), tasks, _reinitialize_rows, (rows // tasks + 1, address(table)))
        record.initialized = record.taken
    return 0


@helper
def _reinitialize_rows(task: int, share: int, table_at: int) -> int:
    table = item(table_at, TABLE, 0)
    record = item(table.map, MAP, 0)
    first = record.initialized + task * share
    for at in range(first, least(first + share, record.taken)):
        row = np.int64(pointer(record.listed, np.int32)[at])
        invoke(table.backend, (table_at, row, row + 1, row ^ index_at(record.row_ids, record.kind == DYNAMIC, row)))
        for column in range(1, MAX_COLUMNS):
            state = pointer(table.columns[column] + row * table.strides[column], np.float32)
            for element in range(table.strides[column] // 4):
                state[element] = pointer(table.options, np.float64)[1 + column]
    return 0
