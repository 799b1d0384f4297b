"""The CPU's hash table, and the id-map kernels on top of it: `remap` (id to row), `observe` and `end_step`."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from embank._util.threads import signals_deferred, thread_count
from embank.kernels.arrays import (
    ANY_ID,
    BAD_ROW,
    DYNAMIC,
    FREE,
    HASHED,
    IDLE_STEPS,
    MAP,
    MOST_USES,
    NEW,
    NO_RANK,
    NO_ROW,
    ONE_USE,
    PADDING,
    SECOND_HASH,
    SEGMENT,
    TABLE,
    UNPOOLED,
    USED,
    give_back,
    record,
    zeros,
)
from embank.kernels.cpu.intrinsics import (
    I8,
    I64,
    high_product,
    index_at,
    inside,
    item,
    least,
    most,
    parallel_for,
    pointer,
)
from embank.kernels.cpu.jit import address_of, entry, helper
from embank.kernels.cpu.lookup import CALL, first_segment, id_range
from embank.kernels.cpu.simd import prefetch, splat

MISSING = -1
MAX_VALUE = 2**32 - 1

_WAYS, _BUCKET = 5, 64  # a bucket has five keys, inverted so that 0 is empty, then five values, then its count
_VALUES, _PASSED = 8 * _WAYS, 12 * _WAYS
_COUNT = 2**32 - 1  # the bits of `buckets` that count them
_AHEAD = 24  # keys to prefetch
_TASK = 4096  # fewer keys are not worth another thread
_FULLEST, _AFTER_GROWING = 0.85, 0.7
_CHUNK = 1 << 18  # buckets that are moved or listed at once


class Index:
    """A hash table from non-negative int64 keys to uint32 values, with batched operations and no lock.

    It grows by itself, to 15 to 19 bytes per key. `room` keys fit at half load, which is faster.

    A bucket is one cache line of five entries, which one vector comparison searches. A full bucket passes keys on to
    the next and counts them, so a search knows when to stop and a removal leaves no tombstone. Buckets are in the order
    of the hash, so growing reads and writes memory in sequence.

    Each table salts its hash. Otherwise the keys that one lists would crowd a single range of another that is still
    small, and copying a store would take quadratic time. Kernels get the salt in the high half of `buckets`.
    """

    def __init__(self, room: int = 0) -> None:
        self.count, self._salt = 0, int.from_bytes(os.urandom(4)) >> 1
        self._use(2 * room // _WAYS + 1)

    def _use(self, buckets: int) -> None:
        memory, self._room = zeros(buckets * _BUCKET), _FULLEST * _WAYS * buckets
        self.memory, self.address, self.buckets = memory, memory.ctypes.data, self._salt << 32 | buckets

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's value, or `MISSING`."""
        return self._run(_find_all, keys, np.empty(len(keys), np.int64), thread_count())[0]

    def put(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sets the keys' values, in order. Returns what each had before."""
        self.make_room(keys)
        before, added = self._run(_put_all, keys, values.astype(np.int64))
        self.count += added
        return before

    def make_room(self, keys: np.ndarray) -> None:
        if self.count + len(keys) > self._room:
            self.reserve(self.count + int(np.count_nonzero(self.find(keys) == MISSING)))

    def remove(self, keys: np.ndarray) -> None:
        self.count -= self._run(_remove_all, keys, keys)[1]

    def reserve(self, count: int) -> bool:
        """Makes room for `count` keys in all, and says whether it moved. The old memory is given back as it is read."""
        if moves := count > self._room:
            old = self.memory
            with signals_deferred():  # Ctrl-C must not lose keys, as a commit may follow it
                self._use(int(count / _AFTER_GROWING / _WAYS) + 1)
                for chunk in _chunks(old):
                    self._run(_put_all, *_entries(chunk))
                    give_back(chunk)
        return moves

    def items(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All keys and their values, in batches."""
        return map(_entries, _chunks(self.memory))

    def _run(self, kernel: Any, keys: np.ndarray, values: np.ndarray, *more: int) -> tuple[np.ndarray, int]:
        keys = np.ascontiguousarray(keys, np.int64)
        arrays = keys.ctypes.data, values.ctypes.data
        return values, entry(kernel)(self.address, self.buckets, *arrays, len(keys), *more)


def _chunks(memory: np.ndarray) -> Iterator[np.ndarray]:
    return (memory[at : at + _CHUNK * _BUCKET] for at in range(0, len(memory), _CHUNK * _BUCKET))


def _entries(memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys, values = np.empty((2, len(memory) // _BUCKET * _WAYS), np.int64)
    count = entry(_list_all)(memory.ctypes.data, len(memory) // _BUCKET, keys.ctypes.data, values.ctypes.data)
    return keys[:count], values[:count]


@intrinsic
def _way_of(_: Any, bucket: Any, word: Any) -> Any:
    """The first way that holds `word`, or `_WAYS`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.load(builder.inttoptr(args[0], ir.VectorType(I64, 8).as_pointer()), align=8)
        equal = builder.bitcast(builder.icmp_signed("==", words, splat(builder, args[1], 8)), I8)
        return builder.cttz(builder.or_(builder.zext(equal, I64), I64(1 << _WAYS)), ir.IntType(1)(1))

    return types.int64(types.int64, types.int64), emit


@helper
def mix(key: int) -> Any:
    """SplitMix64's finalizer, less its last shift, which leaves the high bits alone. Saved tables depend on it."""
    mixed = (np.uint64(key) ^ (np.uint64(key) >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


@helper
def home_of(memory: int, buckets: int, key: int) -> Any:
    """The address of the first bucket that `key` may be in."""
    hashed = mix(key ^ (buckets >> 32)) >> np.uint64(32)
    return memory + np.int64(hashed * np.uint64(buckets & _COUNT) >> np.uint64(32)) * _BUCKET


@helper
def _next(memory: int, buckets: int, bucket: int) -> int:
    return memory if bucket + _BUCKET == memory + (buckets & _COUNT) * _BUCKET else bucket + _BUCKET


@helper
def _value_address(memory: int, buckets: int, home: int, key: int) -> int:
    """The address of the key's value, or 0."""
    bucket = home
    while True:
        way = _way_of(bucket, ~key)
        if way < _WAYS:
            return bucket + _VALUES + 4 * way
        if not pointer(bucket + _PASSED, np.uint32)[0]:
            return 0
        bucket = _next(memory, buckets, bucket)
        if bucket == home:
            return 0


@helper
def find(memory: int, buckets: int, home: int, key: int) -> Any:
    way = _way_of(home, ~key)
    if way < _WAYS:  # on its own, the usual case takes half the time
        return np.int64(pointer(home + _VALUES, np.uint32)[way])
    value_at = _value_address(memory, buckets, home, key)
    return np.int64(pointer(value_at, np.uint32)[0]) if value_at else MISSING


@helper
def add(memory: int, buckets: int, bucket: int, key: int, value: int) -> None:
    """Adds a key that is not there yet, starting from its home. There must be room."""
    way = _way_of(bucket, 0)
    while way == _WAYS:
        pointer(bucket + _PASSED, np.uint32)[0] += 1
        bucket = _next(memory, buckets, bucket)
        way = _way_of(bucket, 0)
    pointer(bucket, np.int64)[way], pointer(bucket + _VALUES, np.uint32)[way] = ~key, value


@helper
def remove(memory: int, buckets: int, bucket: int, key: int) -> None:
    """Removes a key that is there, starting from its home."""
    while _way_of(bucket, ~key) == _WAYS:
        pointer(bucket + _PASSED, np.uint32)[0] -= 1
        bucket = _next(memory, buckets, bucket)
    pointer(bucket, np.int64)[_way_of(bucket, ~key)] = 0


@helper
def swap(memory: int, buckets: int, home: int, key: int, value: int) -> Any:
    """Sets a key's value, and returns what it had before. There must be room."""
    value_at = _value_address(memory, buckets, home, key)
    if not value_at:
        add(memory, buckets, home, key, value)
        return MISSING
    before = pointer(value_at, np.uint32)[0]
    pointer(value_at, np.uint32)[0] = value
    return np.int64(before)


@helper
def visit(memory: int, buckets: int, keys: int, at: int, count: int) -> tuple[int, int]:
    """Returns key `at` and its home bucket, and prefetches that of a later key."""
    prefetch(home_of(memory, buckets, pointer(keys, np.int64)[least(at + _AHEAD, count - 1)]), _BUCKET)
    key = pointer(keys, np.int64)[at]
    return key, home_of(memory, buckets, key)


def _find_all(memory: int, buckets: int, keys: int, values: int, count: int, threads: int) -> int:
    tasks = least(threads, count // _TASK + 1)
    return parallel_for(tasks, tasks, _find_some, (count // tasks + 1, memory, buckets, keys, values, count))


@helper
def _find_some(task: int, share: int, memory: int, buckets: int, keys: int, values: int, count: int) -> int:
    for at in range(task * share, least((task + 1) * share, count)):
        key, home = visit(memory, buckets, keys, at, count)
        pointer(values, np.int64)[at] = find(memory, buckets, home, key)
    return 0


def _put_all(memory: int, buckets: int, keys: int, values_at: int, count: int) -> int:
    values, added = pointer(values_at, np.int64), 0
    for at in range(count):
        key, home = visit(memory, buckets, keys, at, count)
        values[at] = swap(memory, buckets, home, key, values[at])
        added += values[at] == MISSING
    return added


def _remove_all(memory: int, buckets: int, keys: int, _: int, count: int) -> int:
    removed = 0
    for at in range(count):
        key, home = visit(memory, buckets, keys, at, count)
        if _value_address(memory, buckets, home, key):
            remove(memory, buckets, home, key)
            removed += 1
    return removed


def _list_all(memory: int, buckets: int, keys: int, values: int) -> int:
    count = 0
    for bucket in range(memory, memory + buckets * _BUCKET, _BUCKET):
        for way in range(_WAYS):
            word = pointer(bucket, np.int64)[way]
            pointer(keys, np.int64)[count] = ~word
            pointer(values, np.int64)[count] = pointer(bucket + _VALUES, np.uint32)[way]
            count += word != 0
    return count


_SPECIAL_ID = -1  # the one id that buckets cannot hold: inverted, it looks empty
HEADER = record("memory", "buckets", "special")  # a `CpuRowIndex` as kernels see it. `special` is that id's row


class CpuRowIndex:
    """`RowIndex` on a CPU."""

    def __init__(self, rows: int) -> None:
        self._rows, self._header = rows, np.zeros(1, HEADER)
        self.address = self._header.ctypes.data
        self.clear()

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def clear(self) -> None:
        self._index = Index(self._rows)  # which has room for all, and so never moves
        self._header[0] = self._index.address, self._index.buckets, NO_ROW

    def put(self, rows: Tensor, ids: Tensor) -> None:
        keys, values = ids.numpy(), rows.numpy()
        special = keys == _SPECIAL_ID
        if special.any():
            self._header["special"] = values[special][-1]
            keys, values = keys[~special], values[~special]
        self._index.count = 0  # kernels add and remove keys without counting, and it must never grow
        self._index.put(keys, values)

    def remove(self, rows: Tensor, ids: Tensor) -> None:
        keys, values = ids.numpy(), rows.numpy()
        special = keys == _SPECIAL_ID
        if self._header["special"][0] in values[special]:
            self._header["special"] = NO_ROW
        self._index.remove(keys[~special & (self._index.find(keys) == values)])  # an id may have a newer row


@helper
def row_of(header: Any, home: int, key: int) -> Any:
    return header.special if key == _SPECIAL_ID else find(header.memory, header.buckets, home, key)


@helper
def insert_row(header: Any, home: int, key: int, row: int) -> None:
    if key == _SPECIAL_ID:
        header.special = row
    else:
        add(header.memory, header.buckets, home, key, row)


@helper
def _remove_row(header: Any, key: int) -> None:
    if key == _SPECIAL_ID:
        header.special = NO_ROW
    else:
        remove(header.memory, header.buckets, home_of(header.memory, header.buckets, key), key)


_REMAP_AHEAD = 160  # ids to prefetch
_BLOCK = 1024  # ids whose buckets are worked out at once


@helper
def spread(key: int, size: int) -> Any:
    """Hashes `key` to a number below `size`. Hashed tables are saved under it, so it must not change."""
    kept = -1 if size >> 32 else -1 << 32  # only the high 32 bits where they suffice, as saved tables depend on that
    return high_product(np.int64(mix(key)) & kept, size)


@cache
def remap_kernel() -> int:
    """Compiles the mapping of ids to rows, and returns its address.

    The kernel takes the arguments of `pool`. It writes a row per id to `call.values`, and returns the number of bad
    ids.
    """

    def remap(call_at: int, segment_at: int, table_at: int, base: int, at: int, end: int) -> int:
        call, table = item(call_at, CALL, 0), item(table_at, TABLE, 0)
        if item(segment_at, SEGMENT, 0).pooling != UNPOOLED:
            at, end = index_at(call.offsets, call.wide_offsets, at), index_at(call.offsets, call.wide_offsets, end)
        ids, wide, rows = call.ids, call.wide_ids, pointer(call.values, np.int64)
        bad, padding_id = _map(table, ids, wide, rows, at, end), table.padding_id
        for position in range(at, end if table.padded else at):
            is_padding = index_at(ids, wide, position) == padding_id
            bad -= is_padding & (rows[position] == BAD_ROW)
            rows[position] = PADDING if is_padding else rows[position]
        return bad

    return address_of(remap)


@helper
def _map(table: Any, ids: int, wide: int, rows: Any, at: int, end: int) -> int:
    if table.id_space != ANY_ID:
        return _from_array(ids, wide, rows, at, end, table.remap, table.id_space)
    record = item(table.map, MAP, 0)
    if record.kind != HASHED:
        return _from_index(ids, wide, rows, at, end, item(record.index, HEADER, 0))
    size = record.rows
    for position in range(at, end):
        rows[position] = spread(index_at(ids, wide, position), size)
    return 0


@helper
def _from_array(ids: int, wide: int, rows: Any, at: int, end: int, entries: int, id_space: int) -> int:
    bad = 0
    for first in range(at, least(at + _REMAP_AHEAD, end) if entries else at):
        prefetch(entries + 4 * index_at(ids, wide, first), 4)
    while at < end:
        row = index_at(ids, wide, at)
        if not inside(row, id_space):
            row, bad = BAD_ROW, bad + 1
        elif entries:
            prefetch(entries + 4 * index_at(ids, wide, least(at + _REMAP_AHEAD, end - 1)), 4)
            row = most(pointer(entries, np.int32)[row], NO_ROW)
        rows[at] = row
        at += 1
    return bad


@helper
def _from_index(ids: int, wide: int, rows: Any, start: int, end: int, header: Any) -> int:
    memory, buckets = header.memory, header.buckets
    for block in range(start, end, _BLOCK):
        # The first loop vectorizes, and leaves each id's bucket where its row will go.
        for at in range(block, least(block + _BLOCK + _REMAP_AHEAD, end)):
            rows[at] = home_of(memory, buckets, index_at(ids, wide, at))
        for at in range(block, least(block + _BLOCK, end)):
            prefetch(rows[least(at + _REMAP_AHEAD, end - 1)], 64)
            rows[at] = row_of(header, rows[at], index_at(ids, wide, at))
    return 0


_OBSERVE_AHEAD = 128  # ids to prefetch


def observe(call_at: int, tables: int, table_count: int, chosen: int, copies: int, cells: int, threads: int) -> int:
    """`Kernels.observe`. The batch's rows are in `call.values`, and `copies` is 0 or an int32 count for each id.

    `cells` is scratch memory of two int32 for each id. One task owns a table's map, so nothing here is atomic.
    """
    threads = least(least(threads, table_count), item(call_at, CALL, 0).id_count // _TASK + 1)
    return parallel_for(threads, table_count, _observe_table, (call_at, tables, chosen, copies, cells))


@helper
def _observe_table(index: int, call_at: int, tables: int, chosen: int, copies: int, cells: int) -> int:
    if not pointer(chosen, np.int64)[index]:
        return 0
    call, table = item(call_at, CALL, 0), item(tables, TABLE, index)
    record, missed = item(table.map, MAP, 0), 0
    first = first_segment(call.segments, call.segment_count, index)
    last = first_segment(call.segments, call.segment_count, index + 1)
    for number in range(first, last):
        start, end = id_range(call, item(call.segments, SEGMENT, number))
        if record.kind == DYNAMIC:
            missed += _observe_dynamic(call, record, copies, start, end)
        else:
            _observe_pruned(call, record, table.remap, copies, start, end)
    free = record.room - record.taken
    if missed > free:
        lacking = _count_due(call, record, copies, cells, first, last) - free
        if lacking > 0:
            _evict(record, lacking)
    for number in range(first, last if missed else first):
        start, end = id_range(call, item(call.segments, SEGMENT, number))
        _admit(call, record, copies, start, end)
    return 0


@helper
def _copies_of(copies: int, at: int) -> Any:
    return np.int64(pointer(copies, np.int32)[at]) if copies else 1


@helper
def _add_saturating(counter: int, amount: int) -> None:
    pointer(counter, np.int32)[0] = least(pointer(counter, np.int32)[0] + amount, MOST_USES)


@helper
def _counters_of(record: Any, key: int) -> tuple[int, int]:
    sketch, size = record.sketch, record.counters
    return sketch + 4 * spread(key, size), sketch + 4 * spread(key ^ SECOND_HASH, size)


@helper
def _observe_pruned(call: Any, record: Any, entries: int, copies: int, start: int, end: int) -> None:
    """Counts uses. Ids with and without a row take one path, since a branch between them would mispredict."""
    ids, wide, rows, uses, size = call.ids, call.wide_ids, pointer(call.values, np.int64), record.uses, record.rows
    seen = found = 0
    for at in range(start, end):
        later = least(at + _OBSERVE_AHEAD, end - 1)
        prefetch(_select(rows[later] >> 63, entries + 4 * index_at(ids, wide, later), uses + 4 * rows[later]), 4)
        row = rows[at]
        if inside(row + 1, size + 1):
            amount, flip = _copies_of(copies, at), row >> 63
            count = pointer(_select(flip, entries + 4 * index_at(ids, wide, at), uses + 4 * row), np.int32)
            count[0] = least((count[0] ^ flip) + amount * ONE_USE, MOST_USES) ^ flip
            seen, found = seen + amount, found + (amount & ~flip)
    record.seen, record.found = record.seen + seen, record.found + found


@helper
def _select(mask: int, if_set: int, otherwise: int) -> int:
    return (if_set & mask) | (otherwise & ~mask)


@helper
def _observe_dynamic(call: Any, record: Any, copies: int, start: int, end: int) -> int:
    """Stamps the rows that were found, and counts the other ids in the sketch. Returns how many those were."""
    rows, stamps, uses, clock = pointer(call.values, np.int64), record.stamps, record.uses, record.clock
    sketch, found, missed = record.sketch, 0, 0
    for at in range(start, end):
        later = least(at + _OBSERVE_AHEAD, end - 1)
        if rows[later] == NO_ROW and sketch:
            for counter in _counters_of(record, index_at(call.ids, call.wide_ids, later)):
                prefetch(counter, 4)
        prefetch(stamps + 4 * most(rows[later], 0), 4)
        if uses:
            prefetch(uses + 4 * most(rows[later], 0), 4)
        row, amount = rows[at], _copies_of(copies, at)
        if row == NO_ROW:
            missed += amount
            if sketch:
                for counter in _counters_of(record, index_at(call.ids, call.wide_ids, at)):
                    _add_saturating(counter, amount)
        elif amount and row >= 0:
            pointer(stamps, np.int32)[row], found = clock, found + amount
            if uses:
                _add_saturating(uses + 4 * row, amount * ONE_USE)
    record.seen, record.found = record.seen + found + missed, record.found + found
    return missed


@helper
def _is_due(record: Any, key: int) -> Any:
    """Whether an id was seen often enough to get a row."""
    if not record.sketch:
        return True
    one, other = _counters_of(record, key)
    return least(pointer(one, np.int32)[0], pointer(other, np.int32)[0]) >= record.admit_after


@helper
def _count_due(call: Any, record: Any, copies: int, cells_at: int, first: int, last: int) -> int:
    """How many distinct ids of a table's segments are due a row. They go in its own part of `cells`, by position."""
    ids, wide, size, count = call.ids, call.wide_ids, 0, 0
    for number in range(last):
        start, end = id_range(call, item(call.segments, SEGMENT, number))
        if number < first:
            cells_at += 8 * (end - start)
        else:
            size += 2 * (end - start)
    cells = pointer(cells_at, np.int32)
    for cell in range(size):
        cells[cell] = -1
    for number in range(first, last):
        start, end = id_range(call, item(call.segments, SEGMENT, number))
        for at in range(start, end):
            key = index_at(ids, wide, at)
            if pointer(call.values, np.int64)[at] == NO_ROW and _copies_of(copies, at) and _is_due(record, key):
                cell = spread(key, size)
                while cells[cell] >= 0 and index_at(ids, wide, np.int64(cells[cell])) != key:
                    cell = cell + 1 if cell + 1 < size else 0
                count += cells[cell] < 0
                cells[cell] = at
    return count


@helper
def _rank_of(stamps: int, ranks: int, clock: int, row: int) -> Any:
    """The lowest rank is evicted first. A row that is free, or that this step has used, has none."""
    stamp, rank = pointer(stamps, np.int32)[row], pointer(ranks, np.int32)[row]
    return rank if (stamp > 0) & (stamp < clock) else NO_RANK


@helper
def _evict(record: Any, lacking: int) -> None:
    """Frees the lowest ranked rows and lists them: as many as a batch is `lacking`, or else the spare ones."""
    stamps, uses, clock, size = record.stamps, record.uses, record.clock, record.rows
    ranks, low, ranked, idle = uses if uses else stamps, NO_RANK, 0, 0
    for row in range(size):
        rank = _rank_of(stamps, ranks, clock, row)
        low, ranked = least(low, rank), ranked + (rank < NO_RANK)
        idle += (rank < NO_RANK) & (pointer(stamps, np.int32)[row] < clock - IDLE_STEPS)
    count = least(most(lacking, least(record.spare, idle)), ranked)
    if not count:
        return
    # The last rank to go is usually near the lowest, so the search widens from there.
    high, reach, ties = NO_RANK - 1, 1, count
    while low < high:
        middle, found = least(low + reach - 1, (low + high) >> 1), 0
        for row in range(size):
            found += _rank_of(stamps, ranks, clock, row) <= middle
        if found >= count:
            high = middle
        else:
            low, reach, ties = middle + 1, least(4 * reach, NO_RANK), count - found
    listed, done, header = pointer(record.listed, np.int32), record.stepped, item(record.index, HEADER, 0)
    room = record.room - done
    for at in range(room):
        listed[at] = listed[at + done]
    for row in range(size):
        rank = _rank_of(stamps, ranks, clock, row)
        if rank < low or (rank == low and ties > 0):
            _remove_row(header, pointer(record.row_ids, np.int64)[row])
            pointer(record.states, np.uint8)[row], pointer(record.row_ids, np.int64)[row] = FREE, 0
            pointer(stamps, np.int32)[row], pointer(ranks, np.int32)[row], listed[room] = 0, 0, row
            room, ties = room + 1, ties - (rank == low)
    record.taken, record.initialized, record.stepped = record.taken - done, record.initialized - done, 0
    record.room, record.freed, record.evicted = room, room, record.evicted + count


@helper
def _admit(call: Any, record: Any, copies: int, start: int, end: int) -> None:
    """Gives listed rows to the ids that have none and were seen often enough, in the batch's order."""
    ids, wide, rows, header = call.ids, call.wide_ids, pointer(call.values, np.int64), item(record.index, HEADER, 0)
    for at in range(start, end):
        later = least(at + _OBSERVE_AHEAD, end - 1)
        if rows[later] == NO_ROW:
            prefetch(home_of(header.memory, header.buckets, index_at(ids, wide, later)), 64)
        key, amount = index_at(ids, wide, at), _copies_of(copies, at)
        if rows[at] != NO_ROW or not amount or not _is_due(record, key):
            continue
        home = home_of(header.memory, header.buckets, key)
        row = row_of(header, home, key)
        if row == NO_ROW:
            if record.taken == record.room:
                record.refused += amount
                continue
            row = np.int64(pointer(record.listed, np.int32)[record.taken])
            record.taken += 1
            pointer(record.states, np.uint8)[row], pointer(record.row_ids, np.int64)[row] = NEW, key
            pointer(record.stamps, np.int32)[row] = record.clock
            insert_row(header, home, key, row)
        rows[at] = row
        record.found += amount
        if record.uses:
            _add_saturating(record.uses + 4 * row, amount * ONE_USE)


def end_step(tables: int, table_count: int, chosen: int) -> int:
    for index in range(table_count):
        table = item(tables, TABLE, index)
        if table.map and item(table.map, MAP, 0).kind == DYNAMIC:
            record = item(table.map, MAP, 0)
            for at in range(record.stepped, most(record.taken, record.freed)):
                row = pointer(record.listed, np.int32)[at]
                pointer(record.states, np.uint8)[row] = USED if at < record.taken else FREE
                if table.changed:
                    pointer(table.changed, np.uint8)[row] = 1
            record.stepped, record.freed = record.taken, 0
            record.clock += pointer(chosen, np.int64)[index]
    return 0
