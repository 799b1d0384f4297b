"""The update: each distinct row's gradient is summed and its rule applied, in one pass.

A task owns all occurrences of its rows, so there are no locks. A table with a small part of the work is one
task. A larger one is first dealt into buckets by row, and a hot row gets a bucket that all threads share.
None of this shows in the result: a row's gradient is always summed in chunks of `CHUNK` of its own
occurrences, and then the chunks in order.
"""

from functools import cache

import numpy as np

from embank.kernels.arrays import SEGMENT, TABLE, record
from embank.kernels.cpu.calls import CALL, id_range
from embank.kernels.cpu.jit import address_of, helper
from embank.kernels.cpu.occurrences import (
    OCCURRENCE,
    OCCURRENCE_SIZE,
    RUN,
    RUN_SIZE,
    SCRATCH_SIZE,
    group,
    list_occurrences,
    scramble,
)
from embank.kernels.cpu.raw import address, calloc, copy, free, invoke, item, least, malloc, most, pointer
from embank.kernels.cpu.rules import id_of, name_of, prefetch_columns, run_rule, settle
from embank.kernels.cpu.simd import FP32, add, clear, new_row, prefetch, put
from embank.kernels.cpu.threads import parallel_for
from embank.kernels.rules import Program

CHUNK = 1024

_ROW_COST = 32  # the fixed cost of an occurrence, in elements
_PARALLEL_COST = 1 << 16  # less is not worth another thread
_CACHED = 1 << 16  # occurrences that one task can group inside its core's cache
_BUCKET, _MAX_BUCKETS = 8192, 1024  # occurrences in a bucket, and buckets in a table
_SLICE = 4096  # occurrences that one task deals
_SAMPLES, _MAX_HOT = 64, 8  # a row is hot if it is an eighth of a sample

# One table's part of the step. `dealt` has its occurrences, slice after slice, each slice ordered by bucket,
# and `bounds` has where each bucket starts within each slice. The hot rows' buckets come last.
_PLAN = record("count", "first_task", "buckets", "hot_count", "slices", "dealt", "bounds", hot=_MAX_HOT)
_PLAN_SIZE = _PLAN.itemsize


@cache
def apply_kernel(program: Program, dim: int) -> int:
    """Sums runs and applies the rule to them. With `sums`, it writes the sums there instead.

    Columns are indexed by row or, unless `first_slot` is negative, by `first_slot` plus the run's number.
    """
    name, row_bytes, random = name_of(program), 4 * dim, program.is_random()
    ahead = max(2, min(32, 8192 // row_bytes))  # rows to prefetch

    def apply(table: int, base: int, occurrences: int, runs: int, count: int, first_slot: int, sums: int) -> int:
        settled, total, record = settle(name, table, base), new_row(dim), item(table, TABLE, 0)
        final, by_row = np.int64(item(runs, RUN, count - 1).end) - 1, first_slot < 0 and not sums
        index, changed = -ahead, record.changed if by_row else 0
        while index < count:
            if by_row and index + ahead < count:
                coming = np.int64(item(runs, RUN, index + ahead).row)
                prefetch_columns(name, total, settled, coming)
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
                    run_rule(name, total, settled, slot, id_of(record, row) if random else row, 0)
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
            failed += _deal(calls, call_count, index, table.rows, address(plan), threads)
        tasks += plan.buckets
    if not failed:
        arguments = (calls, call_count, tables, table_count, plans, base)
        failed = parallel_for(threads, tasks, _update_task, arguments)
    for index in range(table_count):
        plan = item(plans, _PLAN, index)
        for hot in range(0 if failed else plan.hot_count):
            failed += _update_bucket(calls, call_count, tables, index, plans, base, plan.buckets + hot, threads)
        free(plan.dealt)
    free(plans)
    return failed


@helper
def _deal(calls: int, call_count: int, table: int, rows: int, plan_at: int, threads: int) -> int:
    """Picks a large table's hot rows from a sample, and deals its occurrences into buckets."""
    plan = item(plan_at, _PLAN, 0)
    plan.slices = most(threads, least(plan.count // _SLICE, _MAX_BUCKETS))
    while plan.buckets < _MAX_BUCKETS and (plan.buckets * _BUCKET < plan.count or plan.buckets < 2 * threads):
        plan.buckets *= 2
    size = plan.count * OCCURRENCE_SIZE
    plan.dealt = malloc(size + plan.slices * (plan.buckets + _MAX_HOT + 2) * 8)
    if not plan.dealt:
        return 1
    plan.bounds = plan.dealt + size
    sampled = 0
    for sample in range(_SAMPLES):
        at = (scramble(sample + 1) & 0x7FFFFFFFFFFF) % plan.count
        sampled += list_occurrences(calls, call_count, table, rows, at, at + 1, plan.dealt + sampled * OCCURRENCE_SIZE)
    for sample in range(sampled):
        row, seen = item(plan.dealt, OCCURRENCE, sample).row, 0
        for earlier in range(sample + 1):
            seen += item(plan.dealt, OCCURRENCE, earlier).row == row
        if seen == _SAMPLES // _MAX_HOT:
            plan.hot[plan.hot_count] = row
            plan.hot_count += 1
    return parallel_for(threads, plan.slices, _deal_slice, (calls, call_count, table, rows, plan_at))


@helper
def _deal_slice(number: int, calls: int, call_count: int, table: int, rows: int, plan_at: int) -> int:
    plan = item(plan_at, _PLAN, 0)
    low, high = number * plan.count // plan.slices, (number + 1) * plan.count // plan.slices
    listed = malloc((high - low + 1) * (OCCURRENCE_SIZE + 2))
    if not listed:
        return 1
    homes = pointer(listed + (high - low) * OCCURRENCE_SIZE, np.int16)
    count = list_occurrences(calls, call_count, table, rows, low, high, listed)
    buckets, hot_count, dealt = plan.buckets, plan.hot_count, plan.dealt
    bounds = pointer(plan.bounds + number * (buckets + _MAX_HOT + 2) * 8, np.int64)
    for bucket in range(buckets + _MAX_HOT + 2):
        bounds[bucket] = 0
    for at in range(count):
        row = np.int64(item(listed, OCCURRENCE, at).row)
        bucket = (scramble(row) >> 24) & (buckets - 1)
        for hot in range(hot_count):
            bucket = buckets + hot if row == plan.hot[hot] else bucket
        homes[at] = bucket
        bounds[bucket + 2] += 1
    bounds[0] = bounds[1] = low
    for bucket in range(buckets + hot_count):
        bounds[bucket + 2] += bounds[bucket + 1]
    for at in range(count):
        copy(dealt + bounds[homes[at] + 1] * OCCURRENCE_SIZE, listed + at * OCCURRENCE_SIZE, OCCURRENCE_SIZE)
        bounds[homes[at] + 1] += 1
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
    """Groups one bucket's occurrences by row, and applies the rule. A table that was not dealt is one bucket."""
    table, plan = item(tables, TABLE, index), item(plans, _PLAN, index)
    count, before, width = 0 if plan.dealt else plan.count, 0, plan.buckets + _MAX_HOT + 2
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
        copy(listed + filled, plan.dealt + start * OCCURRENCE_SIZE, (end - start) * OCCURRENCE_SIZE)
        filled += (end - start) * OCCURRENCE_SIZE
    if hot:
        grouped, runs, found = listed, listed + size, 1
        run = item(runs, RUN, 0)
        run.row, run.start, run.end = plan.hot[bucket - plan.buckets], 0, count
    else:
        grouped, runs = listed + size, listed + 2 * size
        scratch = runs + count * RUN_SIZE
        if not plan.dealt:
            count = list_occurrences(calls, call_count, index, table.rows, np.int64(0), count, listed)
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
