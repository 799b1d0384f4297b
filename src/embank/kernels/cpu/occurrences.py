"""The first half of an update: list where each id's gradient lies, and group that list by row."""

import numpy as np

from embank.kernels.arrays import SEGMENT, UNPOOLED
from embank.kernels.cpu.calls import CALL, bag_factor, first_bag_from, id_range, weight_at
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.raw import copy, index_at, inside, item, least, most, pointer

# The gradient of `row` gets `factor` times the floats at address `source`.
OCCURRENCE = np.dtype([("source", np.int64), ("factor", np.float32), ("row", np.uint32)], align=True)
OCCURRENCE_SIZE = OCCURRENCE.itemsize

# The occurrences of one row, once they are side by side.
RUN = np.dtype([("row", np.uint32), ("start", np.uint32), ("end", np.uint32)], align=True)
RUN_SIZE = RUN.itemsize

SCRATCH_SIZE = 28  # bytes per occurrence that `group` needs
_MIX = 0x2545F4914F6CDD1D


@helper
def list_occurrences(calls: int, call_count: int, table: int, rows: int, low: int, high: int, out: int) -> int:
    """Writes a table's occurrences `low` to `high` to `out`, and returns how many had a good id.

    They are numbered by call, then feature, then position, and that is the order in which they are summed.
    """
    written = 0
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
            source, bag = call.values + segment.start * 4, segment.first_bag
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
    return written


@helper
def first_segment(segments: int, count: int, table: int) -> int:
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if item(segments, SEGMENT, middle).table < table:
            low = middle + 1
        else:
            count = middle
    return low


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
        place = np.int64(sizes[leader])
        copy(out + place * OCCURRENCE_SIZE, occurrences + at * OCCURRENCE_SIZE, OCCURRENCE_SIZE)
        sizes[leader] = place + 1
    return found


@helper
def _slot(row: np.uint32, multiplier: int, size: int) -> np.uint64:
    return (np.uint64(np.int64(row) * multiplier) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)


@helper
def scramble(row: int) -> int:
    """Spreads rows, strided ones too, over all 64 bits."""
    mixed = row * _MIX
    return (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
