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
        index = _first_segment(call.segments, call.segment_count, table)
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
def _first_segment(segments: int, count: int, table: int) -> int:
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if item(segments, SEGMENT, middle).table < table:
            low = middle + 1
        else:
            count = middle
    return low


@helper
def slot_bits(count: int, rows: int) -> int:
    """The size of the hash table for `count` occurrences, as a power of two."""
    bits = 1
    while 1 << bits < least(3 * count, rows):
        bits += 1
    return bits


@helper
def group(occurrences: int, count: int, rows: int, slots_at: int, owners_at: int, runs: int, out: int) -> int:
    """Copies occurrences to `out` so that each row's are side by side and in order. Returns the runs.

    Hashing takes one pass whatever the table's size, where a sort takes one per digit. It also leaves the runs
    in order of first use, so gradients are read almost in sequence. Run 0 is a spare, and runs count from 1.
    """
    slots, owners = pointer(slots_at, np.uint32), pointer(owners_at, np.uint32)
    bits = slot_bits(count, rows)
    mask, direct, found = (1 << bits) - 1, 1 << bits >= rows, 0
    for slot in range(mask + 1):
        slots[slot] = 0
    for at in range(count):
        row = np.int64(item(occurrences, OCCURRENCE, at).row)
        slot = row if direct else (scramble(row) >> (64 - bits)) & mask
        while (slots[slot] != 0) & (item(runs, RUN, slots[slot]).row != row):
            slot = (slot + 1) & mask
        # New and known rows share one path, as no predictor could tell them apart.
        item(runs, RUN, found + 1).end = 0
        known = np.int64(slots[slot])
        found += known == 0
        owner = known if known else found
        slots[slot] = owners[at] = owner
        run = item(runs, RUN, owner)
        run.row = row
        run.end += 1
    start = 0
    for owner in range(1, found + 1):
        run = item(runs, RUN, owner)
        start, run.start, run.end = start + np.int64(run.end), start, start
    for at in range(count):
        run = item(runs, RUN, owners[at])
        copy(out + np.int64(run.end) * OCCURRENCE_SIZE, occurrences + at * OCCURRENCE_SIZE, OCCURRENCE_SIZE)
        run.end += 1
    return found


@helper
def scramble(row: int) -> int:
    """Spreads rows, strided ones too, over all 64 bits."""
    mixed = row * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
