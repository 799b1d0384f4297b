"""What a training batch does to id maps: its ids are counted, and new ones are given rows.

One task owns a table's map, so nothing here is atomic.
"""

from typing import Any

import numpy as np

from embank.kernels.arrays import NO_ROW, SEGMENT, TABLE
from embank.kernels.cpu.calls import CALL, id_range
from embank.kernels.cpu.index import home_of
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.occurrences import first_segment
from embank.kernels.cpu.raw import index_at, inside, item, least, most, pointer
from embank.kernels.cpu.remap import spread
from embank.kernels.cpu.row_index import HEADER, give_row, row_of
from embank.kernels.cpu.simd import prefetch
from embank.kernels.cpu.threads import parallel_for
from embank.kernels.maps import DYNAMIC, MAP, MOST_USES, NEW, ONE_USE, SECOND_HASH, SETTLED

_AHEAD = 128  # ids to prefetch
_TASK = 4096  # fewer ids are not worth another thread


def learn(call_at: int, tables: int, table_count: int, chosen: int, copies: int, threads: int) -> int:
    """Counts a batch, whose rows are in `call.values`. `copies` is 0, or an int32 count for each id."""
    threads = least(least(threads, table_count), item(call_at, CALL, 0).id_count // _TASK + 1)
    return parallel_for(threads, table_count, _learn_table, (call_at, tables, chosen, copies))


@helper
def _learn_table(index: int, call_at: int, tables: int, chosen: int, copies: int) -> int:
    if not pointer(chosen, np.int64)[index]:
        return 0
    call, table = item(call_at, CALL, 0), item(tables, TABLE, index)
    record, missed = item(table.map, MAP, 0), 0
    first = first_segment(call.segments, call.segment_count, index)
    last = first_segment(call.segments, call.segment_count, index + 1)
    for number in range(first, last):
        start, end = id_range(call, item(call.segments, SEGMENT, number))
        if record.kind == DYNAMIC:
            missed += _stamp(call, record, copies, start, end)
        else:
            _count(call, record, table.remap, copies, start, end)
    for number in range(first, last if missed else first):
        start, end = id_range(call, item(call.segments, SEGMENT, number))
        _admit(call, record, copies, start, end)
    return 0


@helper
def _copies_of(copies: int, at: int) -> Any:
    return np.int64(pointer(copies, np.int32)[at]) if copies else 1


@helper
def _add(counter: int, amount: int) -> None:
    pointer(counter, np.int32)[0] = least(pointer(counter, np.int32)[0] + amount, MOST_USES)


@helper
def _counters_of(record: Any, key: int) -> tuple[int, int]:
    sightings, size = record.sightings, record.counters
    return sightings + 4 * spread(key, size), sightings + 4 * spread(key ^ SECOND_HASH, size)


@helper
def _count(call: Any, record: Any, entries: int, copies: int, start: int, end: int) -> None:
    """For a pruned map. Ids with and without a row take one path, since a branch between them would mispredict."""
    ids, wide, rows, uses, size = call.ids, call.wide_ids, pointer(call.values, np.int64), record.uses, record.rows
    seen = found = 0
    for at in range(start, end):
        later = least(at + _AHEAD, end - 1)
        prefetch(_either(rows[later] >> 63, entries + 4 * index_at(ids, wide, later), uses + 4 * rows[later]), 4)
        row = rows[at]
        if inside(row + 1, size + 1):
            amount, flip = _copies_of(copies, at), row >> 63
            count = pointer(_either(flip, entries + 4 * index_at(ids, wide, at), uses + 4 * row), np.int32)
            count[0] = least((count[0] ^ flip) + amount * ONE_USE, MOST_USES) ^ flip
            seen, found = seen + amount, found + (amount & ~flip)
    record.seen, record.found = record.seen + seen, record.found + found


@helper
def _either(mask: int, if_set: int, otherwise: int) -> int:
    return (if_set & mask) | (otherwise & ~mask)


@helper
def _stamp(call: Any, record: Any, copies: int, start: int, end: int) -> int:
    """For a dynamic map. Returns how many occurrences had no row."""
    rows, stamps, uses, clock = pointer(call.values, np.int64), record.stamps, record.uses, record.clock
    sightings, found, missed = record.sightings, 0, 0
    for at in range(start, end):
        later = least(at + _AHEAD, end - 1)
        if rows[later] == NO_ROW and sightings:
            for counter in _counters_of(record, index_at(call.ids, call.wide_ids, later)):
                prefetch(counter, 4)
        prefetch(stamps + 4 * most(rows[later], 0), 4)
        if uses:
            prefetch(uses + 4 * most(rows[later], 0), 4)
        row, amount = rows[at], _copies_of(copies, at)
        if row == NO_ROW:
            missed += amount
            if sightings:
                for counter in _counters_of(record, index_at(call.ids, call.wide_ids, at)):
                    _add(counter, amount)
        elif amount:
            pointer(stamps, np.int32)[row], found = clock, found + amount
            if uses:
                _add(uses + 4 * row, amount * ONE_USE)
    record.seen, record.found = record.seen + found + missed, record.found + found
    return missed


@helper
def _admit(call: Any, record: Any, copies: int, start: int, end: int) -> None:
    """Gives listed rows to the ids that have none and were seen often enough, in the batch's order."""
    ids, wide, rows, header = call.ids, call.wide_ids, pointer(call.values, np.int64), item(record.index, HEADER, 0)
    for at in range(start, end):
        later = least(at + _AHEAD, end - 1)
        if rows[later] == NO_ROW:
            prefetch(home_of(header.memory, header.buckets, index_at(ids, wide, later)), 64)
        key, amount = index_at(ids, wide, at), _copies_of(copies, at)
        if rows[at] != NO_ROW or not amount:
            continue
        if record.sightings:
            one, other = _counters_of(record, key)
            if least(pointer(one, np.int32)[0], pointer(other, np.int32)[0]) < record.admit_after:
                continue
        home = home_of(header.memory, header.buckets, key)
        row = row_of(header, home, key)
        if row == NO_ROW:
            if record.taken == record.room:
                record.refused += amount
                continue
            row = np.int64(pointer(record.listed, np.int32)[record.taken])
            record.taken += 1
            pointer(record.states, np.uint8)[row], pointer(record.owners, np.int64)[row] = NEW, key
            pointer(record.stamps, np.int32)[row] = record.clock
            give_row(header, home, key, row)
        rows[at] = row
        record.found += amount
        if record.uses:
            _add(record.uses + 4 * row, amount * ONE_USE)


def end_step(tables: int, table_count: int, chosen: int) -> int:
    for index in range(table_count):
        table = item(tables, TABLE, index)
        if table.map and item(table.map, MAP, 0).kind == DYNAMIC:
            record = item(table.map, MAP, 0)
            for at in range(record.settled, record.taken):
                row = pointer(record.listed, np.int32)[at]
                pointer(record.states, np.uint8)[row] = SETTLED
                if table.changed:
                    pointer(table.changed, np.uint8)[row] = 1
            record.settled = record.taken
            record.clock += pointer(chosen, np.int64)[index]
    return 0
