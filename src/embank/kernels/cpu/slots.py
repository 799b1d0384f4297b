"""The kernels of a cache over stores: they map a batch's ids to slots, pin those slots, and release them."""

import numpy as np

from embank.kernels.arrays import BAD_ROW, ID_BITS, PADDING, SEGMENT, record
from embank.kernels.cpu.index import MISSING, find, home_of
from embank.kernels.cpu.intrinsics import address, copy, index_at, inside, item, least, most, parallel_for, pointer
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.lookup import BAD_OFFSETS, CALL, id_range, offsets_are_valid
from embank.kernels.cpu.simd import prefetch

# A slot's state. `stamp` is the number of the last lease that used it, and `uses` counts such leases. A row is `dirty`
# until the store has it, and `changed` until the change log does.
_FLAGS = [("dirty", np.bool_), ("changed", np.bool_)]
SLOT = np.dtype([("stamp", np.int64), ("pins", np.int32), ("uses", np.uint16), *_FLAGS], align=True)

# A table of the module. `rows` is 0 if it is not in this pool. The other fields are the kernel's own.
MEMBER = record("rows", "first_key", "first_segment", "end_segment", "start", "hits", "misses")

# The arguments of `acquire`. `hits` gets the number of distinct slots found and then those, as int32. `missed` and
# `keys` get the position and the key of each id that was not, as int64. Each has room for every id.
REQUEST = record(
    "index", "buckets", "slots", "stamp", "members", "member_count", "hits", "missed", "keys", "hit_count", "miss_count"
)

_MISSED = PADDING - 1
_AHEAD = 160  # ids to prefetch
_TASK = 4096  # ids


def acquire(call_at: int, request_at: int, threads: int) -> int:
    """Writes each id's slot to `call.values`, or a negative number, and pins the slots that it finds.

    Returns the number of bad ids, or `BAD_OFFSETS`.
    """
    call, request = item(call_at, CALL, 0), item(request_at, REQUEST, 0)
    if not offsets_are_valid(call.offsets, call.wide_offsets, call.bags, call.id_count):
        return BAD_OFFSETS
    for table in range(request.member_count):
        member = item(request.members, MEMBER, table)
        member.first_segment = member.end_segment = member.hits = member.misses = 0
    ids = 0
    for index in range(call.segment_count):
        segment = item(call.segments, SEGMENT, index)
        member = item(request.members, MEMBER, segment.table)
        if member.rows:
            if not member.end_segment:
                member.first_segment, member.start = index, ids
            first, end = id_range(call, segment)
            member.end_segment, ids = index + 1, ids + end - first
    tasks = least(ids // _TASK + 1, 4 * threads)
    threads = least(threads, tasks)
    bad = parallel_for(threads, tasks, _find_share, (ids // tasks + 1, call_at, request_at))
    parallel_for(least(threads, request.member_count), request.member_count, _pin_table, (call_at, request_at))
    for table in range(request.member_count):
        member = item(request.members, MEMBER, table)
        _compact(request.hits + 4, 4, request.hit_count, member.start, member.hits)
        _compact(request.missed, 8, request.miss_count, member.start, member.misses)
        _compact(request.keys, 8, request.miss_count, member.start, member.misses)
        request.hit_count, request.miss_count = request.hit_count + member.hits, request.miss_count + member.misses
    pointer(request.hits, np.int32)[0] = request.hit_count
    return bad


@helper
def _find_share(task: int, share: int, call_at: int, request_at: int) -> int:
    call, request = item(call_at, CALL, 0), item(request_at, REQUEST, 0)
    ids, wide, slots = call.ids, call.wide_ids, pointer(call.values, np.int64)
    index, buckets = request.index, request.buckets
    low, bad = task * share, 0  # from the start of the current segment
    for number in range(call.segment_count):
        segment = item(call.segments, SEGMENT, number)
        member = item(request.members, MEMBER, segment.table)
        if member.rows:
            rows, first_key = member.rows, member.first_key
            first, end = id_range(call, segment)
            start, stop, low = first + most(low, 0), least(first + low + share, end), low - (end - first)
            for at in range(start, least(start + _AHEAD, stop)):
                prefetch(home_of(index, buckets, first_key + index_at(ids, wide, at)), 64)
            for block in range(start, stop, 512):
                # The first loop vectorizes, and leaves each id's bucket where its slot will go.
                for at in range(block, least(block + 512 + _AHEAD, stop)):
                    slots[at] = home_of(index, buckets, first_key + index_at(ids, wide, at))
                for at in range(block, least(block + 512, stop)):
                    prefetch(slots[least(at + _AHEAD, stop - 1)], 64)
                    row = index_at(ids, wide, at)
                    if inside(row, rows):
                        slot = find(index, buckets, slots[at], first_key + row)
                        slots[at] = _MISSED if slot == MISSING else slot
                    else:
                        slots[at], bad = row if inside(row - PADDING, -PADDING) else BAD_ROW, bad + 1
    return bad


@helper
def _pin_table(table: int, call_at: int, request_at: int) -> int:
    """Pins one table's slots, and lists its misses. One task owns a table, so nothing here is atomic."""
    call, request = item(call_at, CALL, 0), item(request_at, REQUEST, 0)
    member, slots = item(request.members, MEMBER, table), pointer(call.values, np.int64)
    states, stamp = request.slots, request.stamp
    hits, count, misses = pointer(request.hits + 4 + 4 * member.start, np.int32), 0, member.start
    for number in range(member.first_segment, member.end_segment):
        first, end = id_range(call, item(call.segments, SEGMENT, number))
        for at in range(first, end):
            prefetch(address(item(states, SLOT, slots[least(at + _AHEAD, end - 1)])), 16)
            slot = slots[at]
            if slot >= 0:
                state = item(states, SLOT, slot)
                hits[count] = slot
                count, state.stamp = count + (state.stamp != stamp), stamp
            elif slot == _MISSED:
                pointer(request.missed, np.int64)[misses] = at
                pointer(request.keys, np.int64)[misses] = member.first_key + index_at(call.ids, call.wide_ids, at)
                misses += 1
    for at in range(count):
        state = item(states, SLOT, hits[at])
        state.pins, state.uses = state.pins + 1, least(state.uses + 1, 0xFFFF)
    member.hits, member.misses = count, misses - member.start
    return 0


@helper
def _compact(array: int, size: int, to: int, start: int, count: int) -> None:
    """Moves `count` elements of `size` bytes from index `start` down to `to`."""
    while count and to < start:
        piece = least(count, start - to)  # so that the two do not overlap
        copy(array + to * size, array + start * size, piece * size)
        to, start, count = to + piece, start + piece, count - piece


def release(states: int, slots_at: int, unpin: int, dirty: int, keys: int, numbers: int, threads: int) -> int:
    """Marks a list of slots dirty, or unpins and empties it, or both. `numbers` has a byte for each table to mark."""
    count = np.int64(pointer(slots_at, np.int32)[0])
    pointer(slots_at, np.int32)[0] = 0 if unpin else count
    tasks = least(threads, count // _TASK + 1)
    return parallel_for(
        tasks, tasks, _release_share, (count // tasks + 1, count, states, slots_at + 4, unpin, dirty, keys, numbers)
    )


@helper
def _release_share(
    task: int, share: int, count: int, states: int, slots_at: int, unpin: int, dirty: int, keys: int, numbers: int
) -> int:
    slots, end = pointer(slots_at, np.int32), least((task + 1) * share, count)
    for at in range(task * share, end):
        prefetch(address(item(states, SLOT, slots[least(at + _AHEAD, end - 1)])), 16)
        state = item(states, SLOT, slots[at])
        state.pins -= unpin
        if dirty and (not numbers or pointer(numbers, np.uint8)[pointer(keys, np.int64)[slots[at]] >> ID_BITS]):
            state.dirty = state.changed = True
    return 0
