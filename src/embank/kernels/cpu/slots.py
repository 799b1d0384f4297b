"""The kernels of a cache over stores: they map ids to slots, pin and release those, choose victims, and move rows."""

from typing import Any

import numpy as np

from embank.kernels.arrays import (
    BAD_ROW,
    HALF_LIFE_BITS,
    ID_BITS,
    ID_MASK,
    LFU,
    LRU,
    MAX_COLUMNS,
    MOST_WEIGHED_USES,
    PADDING,
    SEGMENT,
    record,
)
from embank.kernels.cpu.index import MISSING, add, find, home_of, remove, visit
from embank.kernels.cpu.intrinsics import (
    address,
    atomic_add,
    choice,
    copy,
    index_at,
    inside,
    item,
    least,
    most,
    parallel_for,
    pointer,
)
from embank.kernels.cpu.jit import FEW, entries, helper
from embank.kernels.cpu.lookup import (
    BAD_OFFSETS,
    CALL,
    copy_tasks,
    data_ptr,
    first_segment,
    id_range,
    offsets_are_valid,
    prefetch_row,
)
from embank.kernels.cpu.simd import new_row, prefetch

# A slot's state. `stamp` is the number of the last fetch that used it, and `uses` counts such fetches. A row is `dirty`
# until the store has it, and `changed` until the change log does.
_FLAGS = [("dirty", np.bool_), ("changed", np.bool_)]
SLOT = np.dtype([("stamp", np.int64), ("pins", np.int32), ("uses", np.uint16), *_FLAGS], align=True)

MEMBER = record("rows", "first_key")  # a table of the module. `rows` is 0 if it is not in this pool

# One pool. `tables` lists its own in the order of their keys. `row_ids` and `columns` are 0 if they lie on a GPU.
POOL = record(
    *("index", "buckets", "slots", "states", "keys", "policy", "members", "tables", "table_count", "row_ids"),
    columns=MAX_COLUMNS,
    sizes=MAX_COLUMNS,
)

# One batch's search of a pool. It follows the batch's `CALL`.
SEARCH = record(
    "stamp",
    "pinned",  # 0, or an int32 list for the slots found. It starts with its length, and has room for every id
    "scratch",  # `MISS_WORDS` int64 for each id, and `PART_WORDS` for each table
    "hits",  # the results: how many distinct rows were found,
    "missed",  # how many ids were not,
    "wanted",  # and how many distinct rows those are
)
_SEARCH_AT, _HITS_AT, _MISSED_AT = CALL.itemsize, 8 * 3, 8 * 4

# `scratch` starts with the keys that are wanted. Then come the ids that missed, and a hash table that finds repeats.
MISS_WORDS = 3
_MISS = np.dtype([("position", np.int32), ("wanted", np.int32)], align=True)
_PART = record("start", "hits", "missed", "wanted")  # one table's share of those lists
PART_WORDS = _PART.itemsize // 8

_MISSED = PADDING - 1
_AHEAD = 160  # ids to prefetch
_BLOCK, _TASK = 512, 4096  # ids


def search(call_at: int, pool_at: int, threads: int) -> int:
    """Writes each id's slot to `call.values`, stamps those slots, and lists the misses.

    Returns the number of bad ids, or `BAD_OFFSETS`. Unless it pins, it changes only stamps and counts of uses, and is
    harmless beside a change to the pool.
    """
    call, job, pool = item(call_at, CALL, 0), item(call_at + _SEARCH_AT, SEARCH, 0), item(pool_at, POOL, 0)
    if not offsets_are_valid(call.offsets, call.wide_offsets, call.bags, call.id_count):
        return BAD_OFFSETS
    ids = 0
    for number in range(pool.table_count):
        _part(call, job, number).start = ids
        low, high = _segments_of(call, pool, number)
        for index in range(low, high):
            first, end = id_range(call, item(call.segments, SEGMENT, index))
            ids += end - first
    tasks = least(ids // _TASK + 1, 4 * threads)
    threads = least(threads, tasks)
    bad = parallel_for(threads, tasks, _find_share, (ids // tasks + 1, call_at, pool_at))
    if job.pinned or job.missed:
        parallel_for(least(threads, pool.table_count), pool.table_count, _list_table, (call_at, pool_at))
        _join_lists(call, job, pool.table_count)
    return bad


@helper
def _part(call: Any, job: Any, number: int) -> Any:
    return item(job.scratch + 8 * MISS_WORDS * call.id_count, _PART, number)


@helper
def _segments_of(call: Any, pool: Any, number: int) -> tuple[int, int]:
    table, count = pointer(pool.tables, np.int64)[number], call.segment_count
    return first_segment(call.segments, count, table), first_segment(call.segments, count, table + 1)


@helper
def _find_share(task: int, share: int, call_at: int, pool_at: int) -> int:
    call, job, pool = item(call_at, CALL, 0), item(call_at + _SEARCH_AT, SEARCH, 0), item(pool_at, POOL, 0)
    ids, wide, slots = call.ids, call.wide_ids, pointer(call.values, np.int64)
    index, buckets, states = pool.index, pool.buckets, pool.states
    low, bad, hits, missed = task * share, 0, 0, 0  # `low` counts from the start of the current segment
    for number in range(call.segment_count):
        segment = item(call.segments, SEGMENT, number)
        member = item(pool.members, MEMBER, segment.table)
        if member.rows:
            rows, first_key = member.rows, member.first_key
            first, end = id_range(call, segment)
            start, stop, low = first + most(low, 0), least(first + low + share, end), low - (end - first)
            for at in range(start, least(start + _AHEAD, stop)):
                prefetch(home_of(index, buckets, first_key + index_at(ids, wide, at)), 64)
            for block in range(start, stop, _BLOCK):
                # The first loop vectorizes, and leaves each id's bucket where its slot will go.
                for at in range(block, least(block + _BLOCK + _AHEAD, stop)):
                    slots[at] = home_of(index, buckets, first_key + index_at(ids, wide, at))
                for at in range(block, least(block + _BLOCK, stop)):
                    prefetch(slots[least(at + _AHEAD, stop - 1)], 64)
                    row = index_at(ids, wide, at)
                    if inside(row, rows):
                        slot = find(index, buckets, slots[at], first_key + row)
                        prefetch(address(item(states, SLOT, slot)), 16)
                        slots[at], missed = _MISSED if slot == MISSING else slot, missed + (slot == MISSING)
                    else:
                        slots[at], bad = row if inside(row - PADDING, -PADDING) else BAD_ROW, bad + 1
                if not job.pinned:
                    hits += _stamp(pool, job.stamp, call.values, block, least(block + _BLOCK, stop))
    atomic_add(address(job) + _HITS_AT, hits)
    atomic_add(address(job) + _MISSED_AT, missed)
    return bad


@helper
def _stamp(pool: Any, stamp: int, slots: int, start: int, end: int) -> int:
    """Returns how many slots lacked the stamp. Others are not written, or cores would fight over the hot ones."""
    states, size, spare, count = pool.states, pool.slots, address(new_row(4)), 0
    item(spare, SLOT, 0).stamp = stamp
    for at in range(start, end):
        slot = pointer(slots, np.int64)[at]
        state = item(choice(inside(slot, size), address(item(states, SLOT, slot)), spare), SLOT, 0)
        is_new = state.stamp != stamp
        target = item(choice(is_new, address(state), spare), SLOT, 0)
        target.stamp, target.uses, count = stamp, least(state.uses + 1, 0xFFFF), count + is_new
    return count


@helper
def _list_table(number: int, call_at: int, pool_at: int) -> int:
    """Pins one table's slots, and lists its misses. One task owns a table, so nothing here is atomic."""
    call, job, pool = item(call_at, CALL, 0), item(call_at + _SEARCH_AT, SEARCH, 0), item(pool_at, POOL, 0)
    part, slots, states, stamp = _part(call, job, number), pointer(call.values, np.int64), pool.states, job.stamp
    hits, misses = pointer(job.pinned + 4 + 4 * part.start, np.int32), job.scratch + 8 * (call.id_count + part.start)
    spare, found, missed = address(new_row(4)), 0, 0
    item(spare, SLOT, 0).stamp = stamp
    low, high = _segments_of(call, pool, number)
    for index in range(low, high):
        first, end = id_range(call, item(call.segments, SEGMENT, index))
        for at in range(first, end if job.missed else first):
            item(misses, _MISS, missed).position = at
            missed += slots[at] == _MISSED
        for at in range(first, end if job.pinned else first):
            prefetch(address(item(states, SLOT, slots[least(at + _AHEAD, end - 1)])), 16)
            hits[found] = slot = slots[at]
            state = item(choice(slot >= 0, address(item(states, SLOT, slot)), spare), SLOT, 0)
            found, state.stamp = found + (state.stamp != stamp), stamp
    for at in range(found):
        state = item(states, SLOT, hits[at])
        state.pins, state.uses = state.pins + 1, least(state.uses + 1, 0xFFFF)
    first_key = item(pool.members, MEMBER, pointer(pool.tables, np.int64)[number]).first_key
    keys, cells = job.scratch + 8 * part.start, misses + 8 * call.id_count
    part.hits, part.missed, part.wanted = found, missed, _list_keys(call, first_key, misses, missed, keys, cells)
    return 0


@helper
def _list_keys(call: Any, first_key: int, misses: int, count: int, keys_at: int, cells_at: int) -> int:
    """Lists the distinct keys of the ids that missed, and notes which each of those wants. Returns how many."""
    keys, cells, size, wanted = pointer(keys_at, np.int64), pointer(cells_at, np.int32), 2 * count, 0
    for cell in range(size):
        cells[cell] = -1
    for at in range(count):
        miss = item(misses, _MISS, at)
        key = first_key + index_at(call.ids, call.wide_ids, np.int64(miss.position))
        cell = ((key * 0x2545F4914F6CDD1D >> 32) & 0x7FFFFFFF) * size >> 31
        while cells[cell] >= 0 and keys[cells[cell]] != key:
            cell = cell + 1 if cell + 1 < size else 0
        if cells[cell] < 0:
            cells[cell], keys[wanted], wanted = wanted, key, wanted + 1
        miss.wanted = cells[cell]
    return wanted


@helper
def _join_lists(call: Any, job: Any, tables: int) -> None:
    """Closes the gaps between the tables' parts of each list."""
    hits, keys = pointer(job.pinned + 4, np.int32), pointer(job.scratch, np.int64)
    misses, found, missed, wanted = job.scratch + 8 * call.id_count, 0, 0, 0
    for number in range(tables):
        part = _part(call, job, number)
        start = part.start
        for at in range(part.hits):
            hits[found + at] = hits[start + at]
        for at in range(part.wanted):
            keys[wanted + at] = keys[start + at]
        for at in range(part.missed):
            source, target = item(misses, _MISS, start + at), item(misses, _MISS, missed + at)
            target.position, target.wanted = source.position, source.wanted + wanted
        found, missed, wanted = found + part.hits, missed + part.missed, wanted + part.wanted
    job.wanted = wanted
    if job.pinned:
        pointer(job.pinned, np.int32)[0] = job.hits = found


def resolve(call_at: int, found: int, capacity: int) -> int:
    """Gives the ids that missed their slots, from one for each wanted key. Returns how many got a scratch slot."""
    call, job, in_scratch = item(call_at, CALL, 0), item(call_at + _SEARCH_AT, SEARCH, 0), 0
    for at in range(job.missed):
        miss = item(job.scratch + 8 * call.id_count, _MISS, at)
        pointer(call.values, np.int64)[miss.position] = slot = pointer(found, np.int64)[miss.wanted]
        in_scratch += slot >= capacity
    return in_scratch


def outdated(keys: np.ndarray, found: np.ndarray, records: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """The positions of the records that were not `found`, or that do not start with their table's uint32 in `tags`."""
    keys, listed = np.ascontiguousarray(keys), np.empty(len(keys), np.int64)
    arrays = keys.ctypes.data, found.ctypes.data, data_ptr(records), data_ptr(tags), data_ptr(listed)
    return listed[: entries(_list_outdated)[len(keys) <= FEW](*arrays, records.shape[1], len(keys))]


def _list_outdated(keys: int, found: int, records: int, tags: int, listed: int, stride: int, count: int) -> int:
    length = 0
    for at in range(count):
        tag, pointer(listed, np.int64)[length] = pointer(tags, np.uint32)[pointer(keys, np.int64)[at] >> ID_BITS], at
        length += (pointer(found, np.uint8)[at] == 0) | (pointer(records + at * stride, np.uint32)[0] != tag)
    return length


def find_again(
    pool_at: int, keys_at: int, count: int, rows: int, stride: int, width: int, found_at: int, stamp: int
) -> int:
    """Lists each key's slot or `MISSING`, and stamps it. Only the missing keep their key and row. Returns how many."""
    pool, keys, found, left = item(pool_at, POOL, 0), pointer(keys_at, np.int64), pointer(found_at, np.int64), 0
    for at in range(count):
        key, home = visit(pool.index, pool.buckets, keys_at, at, count)
        found[at] = slot = find(pool.index, pool.buckets, home, key)
        if slot != MISSING:
            item(pool.states, SLOT, slot).stamp = stamp
        elif left < at:
            keys[left] = key
            copy(rows + left * stride, rows + at * stride, width)
        left += slot == MISSING
    return left


def fill_in(_: int, found_at: int, count: int, slots: int) -> int:
    """Replaces each `MISSING` that `find_again` has listed by the next of `slots`."""
    found = pointer(found_at, np.int64)
    for at in range(count):
        if found[at] == MISSING:
            found[at], slots = pointer(slots, np.int64)[0], slots + 8
    return 0


# The search for victims among `size` slots from `start`. `ranks` is scratch memory of an int32 for each.
SAMPLE = record("start", "size", "now", "oldest", "ranks", "dirty")
_BIN_BITS = 10


def choose(pool_at: int, sample_at: int, count: int, victims_at: int) -> int:
    """Lists up to `count` of the coldest slots that are not in use. Returns how many, and counts the dirty ones."""
    pool, sample = item(pool_at, POOL, 0), item(sample_at, SAMPLE, 0)
    ranks, victims = pointer(sample.ranks, np.int32), pointer(victims_at, np.int64)
    start, size, now, oldest, policy = sample.start, sample.size, sample.now, sample.oldest, pool.policy
    states, free, highest = address(item(pool.states, SLOT, start)), 0, 0
    for at in range(size):
        state = item(states, SLOT, at)
        is_free = (state.pins == 0) & (state.stamp < oldest)
        ranks[at] = rank = choice(is_free, _coldness(policy, most(now - state.stamp, 0), np.int64(state.uses)), -1)
        free, highest = free + is_free, most(highest, rank)
    count = least(count, free)
    limit, ties = _threshold(sample.ranks, size, highest, count)
    found = at = dirty = 0
    while found < count:
        victims[found], is_tie = start + at, (ranks[at] == limit) & (ties > 0)
        found, ties, at = found + ((ranks[at] > limit) | is_tie), ties - is_tie, at + 1
    for at in range(count):
        dirty += item(pool.states, SLOT, victims[at]).dirty
    sample.dirty = dirty
    return count


@helper
def _coldness(policy: int, idle: int, uses: int) -> Any:
    """A number below 2^31. The highest is evicted first."""
    idle = least(idle, 2**26)
    if policy == LRU:
        return idle
    if policy == LFU:  # a count halves for each long spell without use, so that once-hot rows leave too
        return (0xFFFF - (uses >> least(idle >> HALF_LIFE_BITS, 16))) << 15 | least(idle, 0x7FFF)
    return np.int64(np.float32(16 * idle) / np.float32(4 * least(most(uses, 1), MOST_WEIGHED_USES) - 3))


@helper
def _threshold(ranks_at: int, size: int, high: int, count: int) -> tuple[int, int]:
    """The lowest of the `count` highest ranks, and how many of them have it. Each histogram narrows the range."""
    ranks, bins, low = pointer(ranks_at, np.int32), pointer(address(new_row(1025)), np.int32), 0
    while low < high:
        shift = 0
        while (high - low) >> shift >> _BIN_BITS:
            shift += 1
        top = (high - low) >> shift
        for index in range(top + 2):
            bins[index] = 0
        for at in range(size):
            bins[choice(inside(ranks[at] - low, high - low + 1), (ranks[at] - low) >> shift, top + 1)] += 1
        while bins[top] < count:
            count, top = count - bins[top], top - 1
        low, high = low + (top << shift), least(high, low + ((top + 1) << shift) - 1)
    return low, count


def enter(pool_at: int, keys: int, slots_at: int, count: int, filled: int, stamp: int, pins: int) -> int:
    """Gives each key its slot. Slots below `filled` lose their old keys. There must be room in the index."""
    pool, slots = item(pool_at, POOL, 0), pointer(slots_at, np.int64)
    index, buckets, held = pool.index, pool.buckets, pointer(pool.keys, np.int64)
    for at in range(count):
        prefetch(pool.keys + 8 * slots[least(at + 48, count - 1)], 8)
        prefetch(home_of(index, buckets, held[slots[least(at + 24, count - 1)]]), 64)
        (key, home), slot = visit(index, buckets, keys, at, count), slots[at]
        if slot < filled:
            remove(index, buckets, home_of(index, buckets, held[slot]), held[slot])
        add(index, buckets, home, key, slot)
        state, held[slot] = item(pool.states, SLOT, slot), key
        state.stamp, state.pins, state.uses, state.dirty, state.changed = stamp, pins, 1, False, False
    return 0


def move(pool_at: int, slots: int, count: int, rows: int, stride: int, keys: int, threads: int) -> int:
    """Copies all columns of slots in host memory to a matrix of whole `rows` or, if there are `keys`, from it."""
    tasks = copy_tasks(count, stride, threads)
    arguments = (count // tasks + 1, count, pool_at, slots, rows, stride, keys)
    return parallel_for(least(threads, tasks), tasks, _move_share, arguments)


@helper
def _move_share(task: int, share: int, count: int, pool_at: int, slots: int, rows: int, stride: int, keys: int) -> int:
    pool, end = item(pool_at, POOL, 0), least((task + 1) * share, count)
    for at in range(task * share, end):
        slot, later = pointer(slots, np.int64)[at], pointer(slots, np.int64)[least(at + 8, end - 1)]
        row, column = rows + at * stride, 0
        while column < MAX_COLUMNS and pool.sizes[column]:
            start, size = pool.columns[column], pool.sizes[column]
            prefetch_row(start + later * size, size)
            copy(start + slot * size if keys else row, row if keys else start + slot * size, size)
            row, column = row + size, column + 1
        if keys:
            prefetch(pool.row_ids + 8 * later, 8)
            pointer(pool.row_ids, np.int64)[slot] = pointer(keys, np.int64)[at] & ID_MASK
    return 0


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
