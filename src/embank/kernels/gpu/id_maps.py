"""The id-map kernels: finding an id's row, observing a batch, and reinitializing the rows of new ids.

Rows go to new ids in the order of their first positions in the batch, as on a CPU, whatever the order of atomics. So
`count_uses` marks the missing ids, `insert_positions` and `find_leaders` find each one's first position (its *leader*),
a running sum ranks the leaders, and `reserve_rows` and `assign_rows` give out free rows by rank. If there are too few,
`reserve_rows` evicts first.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embank.kernels import arrays
from embank.kernels.gpu.cache import slot_of
from embank.kernels.gpu.common import (
    BAGS,
    CACHED,
    CHANGED,
    COLUMNS,
    DIM,
    FIRST_BAG,
    MAP,
    MAX_COLUMNS,
    NO_ROW,
    OF_TABLE,
    OPTIONS,
    REMAP,
    SEGMENT,
    STRIDES,
    TABLE,
    Kernel,
    Tile,
    blocks,
    field_index,
    segment_at,
)
from embank.kernels.gpu.streams import OnDevice, Streams, Upload
from embank.kernels.gpu.update import functions_for, prepare_step
from embank.kernels.rules import Program

KIND, MAP_ROWS, ROW_IDS, INDEX, STATES = (
    field_index(arrays.MAP, n) for n in ("kind", "rows", "row_ids", "index", "states")
)
DYNAMIC, FREE = tl.constexpr(arrays.DYNAMIC), tl.constexpr(arrays.FREE)

_CELLS = tl.constexpr(3)  # per row. At most two are filled
_BLOCK = 128


class GpuRowIndex:
    """`RowIndex` on a GPU: an open-addressing hash table from any int64 id to its row.

    A cell holds just a row, or -1, and a search compares that row's id. So one 32-bit atomic inserts it, and the cell
    of a freed row is harmless: such cells stay until they are many. Their order shows in no result. `remove` and the
    kernel that evicts each count the cells that they leave behind.
    """

    def __init__(self, row_ids: Tensor, states: Tensor, streams: Streams) -> None:
        self._row_ids, self._states, self._streams = row_ids, states, streams
        self._cells = torch.empty(_CELLS.value * len(row_ids), dtype=torch.int32, device=row_ids.device)
        self.address, self.nbytes = self._cells.data_ptr(), self._cells.nbytes
        self.clear()

    def clear(self) -> None:
        self._cells.fill_(-1)
        self._stale = 0

    def put(self, rows: Tensor, ids: Tensor) -> None:
        if count := len(rows):
            with OnDevice(self._streams):
                arrays = self._cells, rows.contiguous(), ids.contiguous()
                put_rows(blocks(count, _BLOCK), arrays, (count, len(self._row_ids)), _BLOCK)

    def remove(self, rows: Tensor, ids: Tensor) -> None:
        self._stale += len(rows)
        if self._stale > len(self._row_ids) // 2:
            self.clear()
            rows = self._states.nonzero()[:, 0]
            self.put(rows, self._row_ids[rows])


@triton.jit
def spread(key: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Hashes `key` to a number below `size`, the same one as on a CPU."""
    mixed = key.to(tl.uint64)
    mixed = (mixed ^ (mixed >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    mixed = (mixed ^ (mixed >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    size = tl.zeros_like(mixed) + size.to(tl.uint64)
    return tl.umulhi(tl.where(size >> 32 == 0, mixed >> 32 << 32, mixed), size).to(tl.int64)


@triton.jit
def array_of(record: tl.tensor, FIELD: tl.constexpr, TYPE: tl.constexpr, live: tl.tensor) -> tl.tensor:
    return tl.load(record + FIELD, live, other=0).to(tl.pointer_type(TYPE))


@triton.jit
def next_cell(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(cell + 1 < size, cell + 1, 0)


@triton.jit
def row_of(record: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Each id's row in a hashed or a dynamic map, or `NO_ROW`."""
    rows = tl.load(record + MAP_ROWS, live, other=1)
    live &= tl.load(record + KIND, live, other=0) == DYNAMIC
    cells, row_ids = array_of(record, INDEX, tl.int32, live), array_of(record, ROW_IDS, tl.int64, live)
    states, cell = array_of(record, STATES, tl.int8, live), spread(key, tl.where(live, rows * _CELLS, rows))
    row = tl.where(live, NO_ROW, cell)
    while tl.max(live.to(tl.int32)) > 0:
        held = tl.load(cells + cell, live, other=-1)
        live &= held >= 0
        hit = live & (tl.load(row_ids + held, live, other=0) == key) & (tl.load(states + held, live, other=0) != FREE)
        row, live, cell = tl.where(hit, held, row), live & ~hit, next_cell(cell, rows * _CELLS)
    return row


@triton.jit
def insert(cells: tl.tensor, rows: tl.tensor, key: tl.tensor, row: tl.tensor) -> None:
    """Inserts the rows that are not negative. A cell keeps the greatest row that comes, and passes the other on."""
    cell = spread(key, rows * _CELLS)
    while tl.max(row) >= 0:
        old = tl.where(row >= 0, tl.atomic_max(cells + cell, row, row >= 0, sem="relaxed"), -1)
        row, cell = tl.where(old == row, -1, tl.minimum(old, row)), next_cell(cell, rows * _CELLS)


@Kernel
def put_rows(
    cells: tl.tensor, rows: tl.tensor, ids: tl.tensor, count: tl.int64, capacity: tl.int64, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + at, at < count, other=-1).to(tl.int32)
    insert(cells, capacity.to(tl.int64), tl.load(ids + at, at < count, other=0), row)


LISTED, ROOM, TAKEN, INITIALIZED, _STEPPED = (
    field_index(arrays.MAP, name) for name in ("listed", "room", "taken", "initialized", "stepped")
)
_USES, _STAMPS, _CLOCK, _SEEN, _FOUND, _REFUSED = (
    field_index(arrays.MAP, name) for name in ("uses", "stamps", "clock", "seen", "found", "refused")
)
_SKETCH, _COUNTERS, _ADMIT_AFTER = (field_index(arrays.MAP, name) for name in ("sketch", "counters", "admit_after"))
_SPARE, _FREED, _EVICTED = (field_index(arrays.MAP, name) for name in ("spare", "freed", "evicted"))
_NO_RANK, _IDLE_STEPS = tl.constexpr(arrays.NO_RANK), tl.constexpr(arrays.IDLE_STEPS)
_ONE_USE, _MOST_USES, _SECOND_HASH = map(tl.constexpr, (arrays.ONE_USE, arrays.MOST_USES, arrays.SECOND_HASH))
_IS_NEW, _IS_USED = tl.constexpr(arrays.NEW), tl.constexpr(arrays.USED)
NO_POSITION = tl.constexpr(2**31 - 1)  # in place of a position


@triton.jit
def _add(counter: tl.tensor, amount: tl.tensor, live: tl.tensor, INVERTED: tl.constexpr) -> None:
    """A saturating add. Whoever takes a count past its limit puts it back, so the order does not matter."""
    limit = tl.full(amount.shape, _MOST_USES, tl.int32)
    if INVERTED:
        old = tl.atomic_add(counter, -amount, live, sem="relaxed")
        tl.atomic_max(counter, ~limit, live & (~old > limit - amount), sem="relaxed")
    else:
        old = tl.atomic_add(counter, amount, live, sem="relaxed")
        tl.atomic_min(counter, limit, live & (old > limit - amount), sem="relaxed")


@triton.jit
def _tally(address: tl.tensor, FIELD: tl.constexpr, amount: tl.tensor, live: tl.tensor) -> None:
    """Adds to a field of the maps at `address`, with one atomic for each."""
    left = tl.where(live, address, 0)
    one = tl.max(left)
    while one > 0:
        total = tl.sum(tl.where(left == one, amount, 0).to(tl.int64))
        tl.atomic_add(one.to(tl.pointer_type(tl.int64)) + FIELD, total, sem="relaxed")
        left = tl.where(left == one, 0, left)
        one = tl.max(left)


@triton.jit
def _copies_of(copies: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    amount = live.to(tl.int32)
    if copies is not None:
        amount = tl.load(copies + at, live, other=0)
    return amount


@triton.jit
def _use(record: tl.tensor, row: tl.tensor, amount: tl.tensor, live: tl.tensor) -> None:
    uses, stamps = tl.load(record + _USES, live, other=0), tl.load(record + _STAMPS, live, other=0)
    _add(uses.to(tl.pointer_type(tl.int32)) + row, _fixed_point(amount), uses != 0, False)
    tl.store(stamps.to(tl.pointer_type(tl.int32)) + row, tl.load(record + _CLOCK, live, other=0), stamps != 0)


@triton.jit
def _fixed_point(amount: tl.tensor) -> tl.tensor:
    return tl.minimum(amount.to(tl.int64) * _ONE_USE, _MOST_USES).to(tl.int32)


@triton.jit
def _counters_of(record: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The id's two counters in the sketch, and whether the map has a sketch."""
    sketch, size = array_of(record, _SKETCH, tl.int32, live), tl.load(record + _COUNTERS, live, other=0)
    return sketch + spread(key, size), sketch + spread(key ^ _SECOND_HASH, size), size > 0


@Kernel
def count_uses(
    ids: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    copies: tl.tensor,
    missing: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    segments: tl.tensor,
    first_bags: tl.tensor,
    status: tl.tensor,
    id_count: tl.int32,
    segment_count: tl.int32,
    segment_step: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Counts and stamps a batch's ids, unless there was bad input.

    `missing` gets the table of each id that a dynamic map lacks, and else -1.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index, live = segment_at(offsets, segments, first_bags, at, id_count, segment_count, segment_step)
    which = tl.load(segments + index * SEGMENT + OF_TABLE)
    live &= (tl.load(status) == 0) & (tl.load(chosen + which) != 0)
    address = tl.load(tables + which * TABLE + MAP, live, other=0)
    record, amount = address.to(tl.pointer_type(tl.int64)), _copies_of(copies, at, live)
    key, row = tl.load(ids + at, live, other=0).to(tl.int64), tl.load(rows + at, live, other=0)
    live &= (amount > 0) & (row >= NO_ROW) & (row < tl.load(record + MAP_ROWS, live, other=0))
    found, missed = live & (row >= 0), live & (row == NO_ROW)
    _use(record, row, amount, found)
    entries = tl.load(tables + which * TABLE + REMAP, missed, other=0)
    _add(entries.to(tl.pointer_type(tl.int32)) + key, _fixed_point(amount), entries != 0, True)
    _tally(address, _SEEN, amount, live)
    _tally(address, _FOUND, amount, found)
    if missing is not None:
        missed &= entries == 0
        one, other, sketched = _counters_of(record, key, missed)
        _add(one, amount, sketched, False)
        _add(other, amount, sketched, False)
        tl.store(missing + at, tl.where(missed, which, -1), at < id_count)


@triton.jit
def _same(ids: tl.tensor, missing: tl.tensor, at: tl.tensor, other: tl.tensor, live: tl.tensor) -> tl.tensor:
    same_id = tl.load(ids + at, live, other=0) == tl.load(ids + other, live, other=0)
    return live & same_id & (tl.load(missing + at, live, other=0) == tl.load(missing + other, live, other=0))


@triton.jit
def _first_cell(key: tl.tensor, which: tl.tensor, size: tl.tensor) -> tl.tensor:
    return spread(key ^ (which.to(tl.int64) << 40), size)


@Kernel
def insert_positions(
    ids: tl.tensor,
    missing: tl.tensor,
    leaders: tl.tensor,
    cells: tl.tensor,
    tables: tl.tensor,
    id_count: tl.int32,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Inserts the position of each id that was seen often enough in the hash table `cells`, and in `leaders`.

    A cell keeps the least position that comes and passes the other on, unless both have one id. So all cells before an
    id's first position hold lesser ones, which belong to other ids, and a search meets that position first.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    which = tl.load(missing + at, at < id_count, other=-1)
    live = which >= 0
    record = array_of(tables + which * TABLE, MAP, tl.int64, live)
    key = tl.load(ids + at, live, other=0).to(tl.int64)
    one, other, sketched = _counters_of(record, key, live)
    seen = tl.minimum(tl.load(one, sketched, other=1), tl.load(other, sketched, other=1))
    mine = tl.where(live & (seen >= tl.load(record + _ADMIT_AFTER, live, other=0)), at, NO_POSITION)
    tl.store(leaders + at, mine, at < id_count)
    cell = _first_cell(key, which, size)
    while tl.min(mine) < NO_POSITION:
        old = tl.where(
            mine < NO_POSITION, tl.atomic_min(cells + cell, mine, mine < NO_POSITION, sem="relaxed"), NO_POSITION
        )
        same = _same(ids, missing, mine, old, old < NO_POSITION)
        mine, cell = tl.where(same, NO_POSITION, tl.maximum(old, mine)), next_cell(cell, size)


@Kernel
def find_leaders(
    ids: tl.tensor,
    missing: tl.tensor,
    leaders: tl.tensor,
    cells: tl.tensor,
    firsts: tl.tensor,
    id_count: tl.int32,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Sets each inserted id's leader to its first position. `firsts` is 1 just after each of those, and else 0."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    leader = tl.load(leaders + at, at < id_count, other=NO_POSITION)
    live = leader < NO_POSITION
    cell = _first_cell(tl.load(ids + at, live, other=0).to(tl.int64), tl.load(missing + at, live, other=0), size)
    while tl.max(live.to(tl.int32)) > 0:
        held = tl.load(cells + cell, live, other=NO_POSITION)
        same = _same(ids, missing, at, held, held < NO_POSITION)
        leader, live, cell = tl.where(same, held, leader), (held < NO_POSITION) & ~same, next_cell(cell, size)
    tl.store(leaders + at, leader, at < id_count)
    tl.store(firsts + at + 1, (leader == at).to(tl.int32), at < id_count)
    tl.store(firsts + at, 0, at == 0)


@triton.jit
def _ranks_of(record: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Each row's rank for eviction, and its stamp."""
    stamps, uses, inside = tl.load(record + _STAMPS), tl.load(record + _USES), row < tl.load(record + MAP_ROWS)
    stamp = tl.load(stamps.to(tl.pointer_type(tl.int32)) + row, inside, other=0)
    value = tl.load(tl.where(uses != 0, uses, stamps).to(tl.pointer_type(tl.int32)) + row, inside, other=0)
    return tl.where((stamp > 0) & (stamp < tl.load(record + _CLOCK)), value, _NO_RANK), stamp


@triton.jit
def _choose(record: tl.tensor, lacking: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """How many rows to evict, the highest rank among them, and how many of them have that rank."""
    size, lane, idle_below = tl.load(record + MAP_ROWS), tl.arange(0, BLOCK), tl.load(record + _CLOCK) - _IDLE_STEPS
    lowest, ranked, idle, first = tl.full([BLOCK], _NO_RANK, tl.int32), 0 * lane, 0 * lane, 0 * size
    while first < size:
        rank, stamp = _ranks_of(record, first + lane)
        lowest, ranked = tl.minimum(lowest, rank), ranked + (rank < _NO_RANK).to(tl.int32)
        idle, first = idle + ((rank < _NO_RANK) & (stamp < idle_below)).to(tl.int32), first + BLOCK
    count = tl.minimum(tl.maximum(lacking, tl.minimum(tl.load(record + _SPARE), tl.sum(idle))), tl.sum(ranked))
    low, high, reach, ties = tl.min(lowest).to(tl.int64), 0 * size + (_NO_RANK - 1), 0 * size + 1, count
    while low < high:
        middle, below, first = tl.minimum(low + reach - 1, (low + high) >> 1), 0 * lane, 0 * size
        while first < size:
            below, first = below + (_ranks_of(record, first + lane)[0] <= middle).to(tl.int32), first + BLOCK
        found = tl.sum(below)
        if found >= count:
            high = middle
        else:
            low, reach, ties = middle + 1, tl.minimum(4 * reach, _NO_RANK), count - found
    return count, low, ties


@triton.jit
def _evict(record: tl.tensor, lacking: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Frees and lists the same rows as `cpu.index._evict`. All threads of one program call it."""
    count, limit, ties = _choose(record, lacking, BLOCK)
    if count > 0:
        size, done, evicted = tl.load(record + MAP_ROWS), tl.load(record + _STEPPED), tl.load(record + _EVICTED)
        taken, initialized = tl.load(record + TAKEN) - done, tl.load(record + INITIALIZED) - done
        listed, uses = array_of(record, LISTED, tl.int32, count > 0), tl.load(record + _USES)
        room, lane, first = tl.load(record + ROOM) - done, tl.arange(0, BLOCK), 0 * size
        while first < room:
            moved = tl.load(listed + done + first + lane, first + lane < room, other=0)
            tl.debug_barrier()
            tl.store(listed + first + lane, moved, first + lane < room)
            first += BLOCK
        first = 0 * size
        while first < size:
            row = first + lane
            rank = _ranks_of(record, row)[0]
            tl.debug_barrier()
            tied = (rank == limit).to(tl.int32)
            goes = (rank < limit) | ((rank == limit) & (tl.cumsum(tied, 0) <= ties))
            tl.store(uses.to(tl.pointer_type(tl.int32)) + row, 0, goes & (uses != 0))
            tl.store(array_of(record, STATES, tl.int8, count > 0) + row, FREE, goes)
            tl.store(array_of(record, ROW_IDS, tl.int64, count > 0) + row, 0, goes)
            tl.store(array_of(record, _STAMPS, tl.int32, count > 0) + row, 0, goes)
            tl.store(listed + room + tl.cumsum(goes.to(tl.int32), 0) - 1, row.to(tl.int32), goes)
            room, ties, first = room + tl.sum(goes.to(tl.int32)), ties - tl.sum(tied), first + BLOCK
        tl.debug_barrier()
        tl.store(record + TAKEN, taken)
        tl.store(record + INITIALIZED, initialized)
        tl.store(record + _STEPPED, 0)
        tl.store(record + ROOM, room)
        tl.store(record + _FREED, room)
        tl.store(record + _EVICTED, evicted + count)
        if (evicted + count) // (size // 2 + 1) > evicted // (size // 2 + 1):
            _index_again(record, size, BLOCK)
        tl.debug_barrier()


@triton.jit
def _index_again(record: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Rids the hash table of the cells of freed rows."""
    cells, lane, first = array_of(record, INDEX, tl.int32, size > 0), tl.arange(0, BLOCK), 0 * size
    while first < size * _CELLS:
        tl.store(cells + first + lane, -1, first + lane < size * _CELLS)
        first += BLOCK
    tl.debug_barrier()
    first = 0 * size
    while first < size:
        row = first + lane
        used = tl.load(array_of(record, STATES, tl.int8, size > 0) + row, row < size, other=FREE) != FREE
        key = tl.load(array_of(record, ROW_IDS, tl.int64, size > 0) + row, row < size, other=0)
        insert(cells, size, key, tl.where(used, row, -1).to(tl.int32))
        first += BLOCK


@Kernel
def reserve_rows(
    offsets: tl.tensor,
    ranks: tl.tensor,
    bases: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    segments: tl.tensor,
    id_count: tl.int32,
    segment_count: tl.int32,
    BLOCK: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Takes free rows for one table per program.

    `bases` gets a number for each segment, and then one for each table. A leader's index in the list is the sum of
    those two and its rank.
    """
    which = tl.program_id(0)
    if tl.load(chosen + which) != 0:
        record = tl.load(tables + which * TABLE + MAP).to(tl.pointer_type(tl.int64))
        due, low = tl.zeros([], tl.int64), 0
        while low < segment_count:
            index = low + tl.arange(0, BLOCK)
            segment = segments + index * SEGMENT
            own = tl.load(segment + OF_TABLE, index < segment_count, other=-1) == which
            first_bag, bags = tl.load(segment + FIRST_BAG, own, other=0), tl.load(segment + BAGS, own, other=0)
            before = tl.load(ranks + tl.minimum(tl.maximum(tl.load(offsets + first_bag), 0), id_count))
            count = tl.load(ranks + tl.minimum(tl.maximum(tl.load(offsets + first_bag + bags), 0), id_count)) - before
            tl.store(bases + index, due + tl.cumsum(count, 0) - count - before, own)
            due, low = due + tl.sum(count), low + BLOCK
        lacking = tl.load(record + TAKEN) + due - tl.load(record + ROOM)
        if lacking > 0:
            _evict(record, lacking, SCAN)
        taken = tl.load(record + TAKEN)
        tl.debug_barrier()
        tl.store(bases + segment_count + which, taken)
        tl.store(record + TAKEN, tl.minimum(taken + due, tl.load(record + ROOM)))


@Kernel
def assign_rows(
    ids: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    copies: tl.tensor,
    leaders: tl.tensor,
    ranks: tl.tensor,
    bases: tl.tensor,
    tables: tl.tensor,
    segments: tl.tensor,
    first_bags: tl.tensor,
    id_count: tl.int32,
    segment_count: tl.int32,
    segment_step: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Gives each admitted id its leader's row, and enters that row in the map."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    leader = tl.load(leaders + at, at < id_count, other=NO_POSITION)
    if tl.min(leader) < NO_POSITION:
        index, live = segment_at(offsets, segments, first_bags, leader, id_count, segment_count, segment_step)
        which = tl.load(segments + index * SEGMENT + OF_TABLE)
        address = tl.load(tables + which * TABLE + MAP, live, other=0)
        record, amount = address.to(tl.pointer_type(tl.int64)), _copies_of(copies, at, live)
        place = tl.load(bases + index, live, other=0) + tl.load(ranks + leader, live, other=0)
        place += tl.load(bases + segment_count + which, live, other=0)
        given = live & (place < tl.load(record + ROOM, live, other=0))
        row = tl.load(array_of(record, LISTED, tl.int32, given) + place, given, other=-1)
        tl.store(rows + at, row, given)
        _use(record, row, amount, given)
        _tally(address, _FOUND, amount, given)
        _tally(address, _REFUSED, amount, live & ~given)
        first = given & (leader == at)
        key, capacity = tl.load(ids + at, first, other=0).to(tl.int64), tl.load(record + MAP_ROWS, first, other=1)
        tl.store(array_of(record, STATES, tl.int8, first) + row, _IS_NEW, first)
        tl.store(array_of(record, ROW_IDS, tl.int64, first) + row, key, first)
        insert(array_of(record, INDEX, tl.int32, first), capacity, key, tl.where(first, row, -1))


@Kernel
def end_step(tables: tl.tensor, chosen: tl.tensor, BLOCK: tl.constexpr) -> None:
    """`Kernels.end_step`, with a program for each table."""
    table = tables + tl.program_id(0) * TABLE
    address, changed = tl.load(table + MAP), tl.load(table + CHANGED)
    record = address.to(tl.pointer_type(tl.int64))
    if tl.load(record + KIND, address != 0, other=-1) == DYNAMIC:
        low, taken, clock = tl.load(record + _STEPPED), tl.load(record + TAKEN), tl.load(record + _CLOCK)
        listed = tl.load(record + LISTED).to(tl.pointer_type(tl.int32))
        states = tl.load(record + STATES).to(tl.pointer_type(tl.int8))
        end = tl.maximum(taken, tl.load(record + _FREED))
        while low < end:
            at = low + tl.arange(0, BLOCK)
            row = tl.load(listed + at, at < end, other=0)
            tl.store(states + row, _IS_USED, at < taken)
            tl.store(changed.to(tl.pointer_type(tl.int8)) + row, 1, (at < end) & (changed != 0))
            low += BLOCK
        tl.debug_barrier()
        tl.store(record + _STEPPED, taken)
        tl.store(record + _FREED, 0)
        tl.store(record + _CLOCK, clock + tl.load(chosen + tl.program_id(0)))


_PROGRAMS, _LEAST_PROGRAMS = 2048, 64  # in a launch, and for each table


class GpuReinitializer:
    """`Backend.reinitializer` on a GPU. Tables with the same program, dim and caching share a launch."""

    def __init__(self, streams: Streams, tables: np.ndarray, programs: Sequence[Program]) -> None:
        tables, alike = tables.copy(), defaultdict(list)
        tables["step"] = tables["changed"] = 0
        for index, (table, program) in enumerate(zip(tables, programs, strict=True)):
            alike[program, int(table["dim"]), bool(table["sets"])].append(index)
        parts = [tables[members] for members in alike.values()]
        self._streams, self._upload = streams, Upload(streams.device, tables, np.ones(len(tables), np.int64), *parts)
        self._count, self._launches = len(tables), list[Any]()
        with OnDevice(streams, self._upload):
            for (program, dim, cached), own, uploaded in zip(alike, parts, self._upload.parts[2:], strict=True):
                constants = prepare_step(program, len(own), uploaded, self._upload.parts[1], None, None)
                tile, each = Tile.of(dim, 16, 4), max(_LEAST_PROGRAMS, _PROGRAMS // len(own))
                shape = *functions_for(program, own, exact=True), constants.shape[1], cached, tile.rows, tile.width
                launch = partial(
                    reinitialize, each * len(own), (uploaded, constants), (each,), *shape, warps=tile.warps
                )
                self._launches.append(launch)

    def __call__(self) -> None:
        with OnDevice(self._streams, self._upload):
            for launch in self._launches:
                launch()
            mark_initialized(self._count, (self._upload.parts[0],), (), warps=1)


@partial(Kernel, enable_fp_fusion=False)  # so that first values have the same bits as on a CPU
def reinitialize(
    tables: tl.tensor,
    constants: tl.tensor,
    programs: tl.int32,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    CONSTANTS: tl.constexpr,
    IS_CACHED: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Resets the rows that have new ids. Only the device knows how many, so `programs` per table stride over them."""
    which, column = tl.program_id(0) // programs, tl.arange(0, WIDTH)[None, :]
    table = tables + which * TABLE
    record = tl.load(table + MAP).to(tl.pointer_type(tl.int64))
    low, end = tl.load(record + INITIALIZED) + tl.program_id(0) % programs * TILE, tl.load(record + TAKEN)
    while low < end:
        at = low + tl.arange(0, TILE)[:, None]
        live, same, wide = at < end, tl.zeros_like(at), tl.load(record + KIND) == DYNAMIC
        row = tl.load(tl.load(record + LISTED).to(tl.pointer_type(tl.int32)) + at, live, other=0).to(tl.int64)
        row_ids, mask = tl.load(record + ROW_IDS), live & (column < tl.load(table + DIM))
        row_id = tl.load(row_ids.to(tl.pointer_type(tl.int64)) + row, live & wide, other=0)
        row_id += tl.load(row_ids.to(tl.pointer_type(tl.int32)) + row, live & ~wide, other=0)
        fetched = FETCH(table + same, 0, row, column, live, mask)
        FINISH(fetched, table + same, constants + which * CONSTANTS + same, row_id, column, mask, 0.0)
        starts = table + COLUMNS + same
        if IS_CACHED:
            slot = slot_of(table + same, row, live, False)
            starts, row = table + tl.where(slot < 0, COLUMNS, CACHED), tl.where(slot < 0, row, slot)
        options = tl.load(table + OPTIONS).to(tl.pointer_type(tl.float64))
        for state in tl.static_range(1, MAX_COLUMNS):
            stride = tl.load(table + STRIDES + state)
            if stride > 0:
                first = (tl.load(starts + state) + row * stride).to(tl.pointer_type(tl.float32))
                tl.store(first + column, tl.load(options + 1 + state).to(tl.float32), live & (4 * column < stride))
        low += programs * TILE


@Kernel
def mark_initialized(tables: tl.tensor) -> None:
    record = tl.load(tables + tl.program_id(0) * TABLE + MAP).to(tl.pointer_type(tl.int64))
    tl.store(record + INITIALIZED, tl.load(record + TAKEN))
