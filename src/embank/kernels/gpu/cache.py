"""The kernels of a cache over host memory: find a batch's rows, admit the missing ones, and give each id an address.

A key is a table's index and a row's number. Values with one element per id or row are columns.
"""

import triton
import triton.language as tl

from embank.kernels import arrays
from embank.kernels.gpu.common import BAD_ROW, CACHED, COLUMNS, NO_ROW, ROWS, STRIDES, TABLE, Kernel, across
from embank.kernels.gpu.directory import DIRTY, STAMP, USES, WAYS, find, scramble, set_of

COUNTERS = 7  # those of `Counters` from `unique` to `bytes_written`
_UNIQUE, _MISSES, _CONFLICTS, _CONFLICT_IDS, _EVICTIONS, _READ, _WRITTEN = map(tl.constexpr, range(7))
_ID_BITS, _ID_MASK = tl.constexpr(arrays.ID_BITS), tl.constexpr(arrays.ID_MASK)
_HALF_LIFE_BITS, _COLUMN_COUNT = tl.constexpr(arrays.HALF_LIFE_BITS), tl.constexpr(arrays.MAX_COLUMNS)
_TAKEN = tl.constexpr(2**63 - 1)


@triton.jit
def _table_of(tables: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tables + (tl.maximum(key, 0) >> _ID_BITS) * TABLE


@triton.jit
def _count(counts: tl.tensor, WHICH: tl.constexpr, amounts: tl.tensor) -> None:
    total = tl.sum(amounts.to(tl.int64))
    tl.atomic_add(counts + WHICH, total, total != 0, sem="relaxed")


@triton.jit
def _place(table: tl.tensor, key: tl.tensor, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The address of a row's weights: in its slot, or else in host memory."""
    start = tl.load(table + tl.where(slot < 0, COLUMNS, CACHED), live, other=0)
    return start + tl.where(slot < 0, key & _ID_MASK, slot) * tl.load(table + STRIDES, live, other=0)


@Kernel
def probe(
    keys: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    segments: tl.tensor,
    tables: tl.tensor,
    cells: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    number: tl.int64,
    id_count: tl.int32,
    segment_count: tl.int32,
    segment_step: tl.int32,
    cell_mask: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Stamps the rows that are cached. Each key that is not ends in one of `cells`, and `listed` says in which."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    index, step = tl.zeros_like(at), segment_step
    while step > 0:
        inside = index + step < segment_count
        starts = tl.load(offsets + tl.load(segments + 4 * (index + step), inside, other=0))
        index = tl.where(inside & (starts <= at), index + step, index)
        step >>= 1
    segment = segments + 4 * index
    good = (
        (at < id_count) & (tl.load(offsets + tl.load(segment)) <= at) & (at < tl.load(offsets + tl.load(segment + 1)))
    )
    row, which = tl.load(ids + at, good, other=-1).to(tl.int64), tl.load(segment + 2)
    table = tables + which * TABLE
    good &= (row >= 0) & (row < tl.load(table + ROWS))
    key = tl.where(good, which << _ID_BITS | row, -1)
    slot, entry, plane = find(table, key, good)
    hit, nowhere = slot >= 0, tl.where(row == NO_ROW, NO_ROW, BAD_ROW)
    tl.store(places + at, tl.where(hit, _place(table, key, slot, hit), nowhere), at < id_count)
    key = tl.where(hit, -1, key)
    tl.store(keys + at, key, at < id_count)

    first = hit & (tl.load(entry + STAMP * plane, hit, other=0, cache_modifier=".cg") != number)
    first &= tl.atomic_xchg(entry + STAMP * plane, number + 0 * key, first, sem="relaxed") != number
    tl.atomic_add(entry + USES * plane, 1, first, sem="relaxed")

    # A cell keeps the greatest key that comes and passes the other on. All copies of a key thus end in one cell.
    cell, filled = scramble(key) & cell_mask, tl.full(key.shape, -1, tl.int64)
    while tl.max(key) >= 0:
        old = tl.where(key >= 0, tl.atomic_max(cells + cell, key, key >= 0, sem="relaxed"), -1)
        filled = tl.where((key >= 0) & (old < 0), cell, filled)
        key, cell = tl.where(old == key, -1, tl.minimum(old, key)), (cell + 1) & cell_mask
    new = (filled >= 0).to(tl.int32)
    _count(counts, _UNIQUE, first.to(tl.int32) + new)
    if tl.sum(new) > 0:
        start = tl.atomic_add(counts + _MISSES, tl.sum(new).to(tl.int64), sem="relaxed")
        tl.store(listed + start + tl.cumsum(new, 0) - 1, filled, filled >= 0)


@Kernel
def admit(
    cells: tl.tensor,
    listed: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    number: tl.int64,
    oldest: tl.int64,
    BY_USES: tl.constexpr,
    WORD: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Gives each listed key the coldest slot of its set that no claim from `oldest` on has used, if there is one."""
    low, misses = tl.program_id(0).to(tl.int64) * TILE, tl.load(counts + _MISSES)
    way = tl.arange(0, WAYS)[None, :]
    conflicts, evictions = tl.zeros([TILE, 1], tl.int32), tl.zeros([TILE, 1], tl.int32)
    read, written = tl.zeros([TILE, 1], tl.int64), tl.zeros([TILE, 1], tl.int64)
    while low < misses:
        at = low + tl.arange(0, TILE)[:, None]
        live = at < misses
        key = tl.load(cells + tl.load(listed + at, live, other=0), live, other=-1)
        table = _table_of(tables, key)
        directory, plane, first = set_of(table, key, live)
        rank = tl.load(directory + first + STAMP * plane + way, live, other=0)
        free = live & (rank < oldest)
        if BY_USES:
            uses = tl.minimum(tl.load(directory + first + USES * plane + way, free, other=0), 0xFFFF)
            rank |= uses >> tl.minimum(tl.maximum(number - rank, 0) >> _HALF_LIFE_BITS, 16) << 42
        rank = tl.where(free, rank * WAYS + way, _TAKEN)
        slot, best = tl.full([TILE, 1], -1, tl.int64), tl.min(rank, 1, keep_dims=True)
        while tl.min(best) < _TAKEN:  # other keys may want the same slots
            wanted, trying = first + best % WAYS, best < _TAKEN
            old = tl.atomic_xchg(directory + wanted + STAMP * plane, number + 0 * key, trying, sem="relaxed")
            won = trying & (old != number)
            slot, rank = tl.where(won, wanted, slot), tl.where(won | (rank == best), _TAKEN, rank)
            best = tl.min(rank, 1, keep_dims=True)
        placed, entry = slot >= 0, directory + slot
        victim = tl.load(entry, placed, other=-1)
        dirty = tl.load(entry + DIRTY * plane, placed, other=0) != 0
        size = _move(table, key, placed, _table_of(tables, victim), victim, dirty, slot, WORD, WIDTH)
        tl.debug_barrier()
        tl.store(entry, key, placed)
        tl.store(entry + USES * plane, 1, placed)
        tl.store(entry + DIRTY * plane, 0, placed)
        conflicts, evictions = conflicts + (live & ~placed).to(tl.int32), evictions + (victim >= 0).to(tl.int32)
        read, written = read + tl.where(placed, size, 0), written + tl.where(dirty, size, 0)
        low += tl.num_programs(0) * TILE
    _count(counts, _CONFLICTS, conflicts)
    _count(counts, _EVICTIONS, evictions)
    _count(counts, _READ, read)
    _count(counts, _WRITTEN, written)


@triton.jit
def _move(
    table: tl.tensor,
    key: tl.tensor,
    fetch: tl.tensor,
    old_table: tl.tensor,
    old_key: tl.tensor,
    write_back: tl.tensor,
    slot: tl.tensor,
    WORD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Writes a slot's row to the home of `old_key`, and then reads that of `key` into it. Returns a row's bytes."""
    words: tl.constexpr = tl.pointer_type(tl.int32 if WORD == 4 else tl.int16)
    lanes, size, column = tl.arange(0, WIDTH)[None, :], tl.zeros_like(slot), 0
    while column < _COLUMN_COUNT:
        stride = tl.load(table + STRIDES + column, fetch | write_back, other=0)
        widest, done = tl.max(stride), 0
        here = tl.load(table + CACHED + column) + slot * stride
        source = tl.load(table + COLUMNS + column) + (key & _ID_MASK) * stride
        target = tl.load(old_table + COLUMNS + column) + (old_key & _ID_MASK) * stride
        while done < widest:
            inside, cached = done + lanes * WORD < stride, across((here + done).to(words), lanes, WORD)
            leaving = tl.load(cached, write_back & inside)
            coming = tl.load(across((source + done).to(words), lanes, WORD), fetch & inside)
            tl.store(across((target + done).to(words), lanes, WORD), leaving, write_back & inside)
            tl.debug_barrier()
            tl.store(cached, coming, fetch & inside)
            done += WIDTH * WORD
        size, column = size + stride, tl.where(widest > 0, column + 1, _COLUMN_COUNT)
    return size


@Kernel
def resolve(
    keys: tl.tensor,
    places: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    id_count: tl.int32,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the address of each id that had none in the cache. After the `FIRST` time, only conflicts can be such."""
    if tl.load(counts + (_MISSES if FIRST else _CONFLICTS)) != 0:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
        key = tl.load(keys + at, at < id_count, other=-1)
        if tl.max(key) >= 0:
            table, live = _table_of(tables, key), key >= 0
            slot, _, _ = find(table, key, live)
            tl.store(places + at, _place(table, key, slot, live), live)
            tl.debug_barrier()
            tl.store(keys + at, -1, slot >= 0)
            if FIRST:
                _count(counts, _CONFLICT_IDS, live & (slot < 0))


@Kernel
def exchange(
    keys: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    count: tl.int64,
    TO_HOST: tl.constexpr,
    WORD: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Of the `keys` that are cached, writes the dirty rows back or, unless `TO_HOST`, reads all rows again."""
    low, written = tl.program_id(0).to(tl.int64) * TILE, tl.zeros([TILE, 1], tl.int64)
    while low < count:
        at = low + tl.arange(0, TILE)[:, None]
        key = tl.load(keys + at, at < count, other=-1)
        table = _table_of(tables, key)
        slot, entry, plane = find(table, key, key >= 0)
        dirty = (tl.load(entry + DIRTY * plane, slot >= 0, other=0) != 0) & TO_HOST
        size = _move(table, key, (slot >= 0) & (not TO_HOST), table, key, dirty, slot, WORD, WIDTH)
        tl.debug_barrier()
        tl.store(entry + DIRTY * plane, 0, dirty)
        written += tl.where(dirty, size, 0)
        low += tl.num_programs(0) * TILE
    _count(counts, _WRITTEN, written)
