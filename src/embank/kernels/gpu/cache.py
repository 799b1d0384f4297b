"""The kernels of a set-associative GPU cache over host memory.

A key is a table's index and a row's number, and a row lies in one of the `WAYS` slots of the set that its key hashes
to. A pool's directory is `PLANES` arrays with an int64 per slot: its key or -1, the number of the last lease that used
it, how many leases have, and whether it is dirty.

A fetch is four launches: `probe` finds a batch's cached rows, `admit` picks slots for the others, `move` copies them,
and `resolve` gives their ids addresses.
"""

import triton
import triton.language as tl

from embank.kernels import arrays
from embank.kernels.gpu.common import (
    BAD_ROW,
    CACHE_KEY,
    CACHED,
    COLUMNS,
    DIRECTORY,
    MAX_COLUMNS,
    NO_ROW,
    OF_TABLE,
    ROWS,
    SEGMENT,
    SETS,
    STRIDES,
    TABLE,
    Kernel,
    segment_at,
)

WAYS, PLANES = tl.constexpr(16), 4
STAMP, USES, DIRTY = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
ID_BITS, ID_MASK = tl.constexpr(arrays.ID_BITS), tl.constexpr(arrays.ID_MASK)


@triton.jit
def table_of(tables: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The record of a key's table, or the first record for a key of -1."""
    return tables + (tl.maximum(key, 0) >> ID_BITS) * TABLE


@triton.jit
def scramble(key: tl.tensor) -> tl.tensor:
    """32 bits that depend on all of `key`."""
    mixed = key.to(tl.uint64) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D >> 32).to(tl.int64)


@triton.jit
def set_of(table: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The directory, the length of one of its planes, and the first slot of the key's set."""
    sets = tl.load(table + SETS, live, other=0)
    directory = tl.load(table + DIRECTORY, live, other=0).to(tl.pointer_type(tl.int64))
    return directory, sets * WAYS, (scramble(key) * sets >> 32) * WAYS


@triton.jit
def find(table: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The key's slot or -1, that slot's entry in the first plane, and the distance to the next plane."""
    directory, plane, first = set_of(table, key, live)
    if len(key.shape) == 1:  # a thread for each key. Threads that shared a set would wait at a barrier for every value
        found = tl.full(key.shape, -1, tl.int32)
        for way in tl.static_range(WAYS):
            found = tl.where(live & (tl.load(directory + first + way, live) == key), way, found)
    else:  # a column of keys, beside a tile of rows
        ways = tl.arange(0, WAYS)[None, :]
        tags = tl.load(directory + first + ways, live, other=-1)
        found = tl.max(tl.where(live & (tags == key), ways, -1), 1, keep_dims=True)
    return tl.where(found < 0, -1, first + found), directory + first + found, plane


@triton.jit
def slot_of(table: tl.tensor, row: tl.tensor, live: tl.tensor, TO_WRITE: tl.constexpr) -> tl.tensor:
    """A row's slot, or -1. With `TO_WRITE`, it marks the slot dirty."""
    slot, entry, plane = find(table, tl.load(table + CACHE_KEY, live, other=0) + row, live)
    if TO_WRITE:
        tl.store(entry + DIRTY * plane, 1, slot >= 0)
    return slot


MOVE = tl.constexpr(3)  # words of a listed move: the slot, the key to fetch and the key to write back, each or else -1


@triton.jit
def list_move(
    moves: tl.tensor, at: tl.tensor, slot: tl.tensor, coming: tl.tensor, leaving: tl.tensor, live: tl.tensor
) -> None:
    tl.store(moves + at * MOVE, slot, live)
    tl.store(moves + at * MOVE + 1, coming, live)
    tl.store(moves + at * MOVE + 2, leaving, live)


@Kernel
def move(moves: tl.tensor, length: tl.tensor, tables: tl.tensor, traffic: tl.tensor) -> None:
    """Copies rows between host memory and slots: the first `length` of `moves`. It adds their bytes to `traffic`.

    This is the one kernel of a fetch that waits for the link to the host. It runs beside the model for milliseconds, so
    it must stay small: a program is one warp with one row, and all its addresses are scalars.
    """
    at, end = tl.program_id(0).to(tl.int64), tl.load(length)
    read, written = tl.zeros_like(at), tl.zeros_like(at)
    while at < end:
        entry = moves + at * MOVE
        slot, coming, leaving = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        fetch, write_back = coming >= 0, leaving >= 0
        either = table_of(tables, tl.maximum(coming, leaving))  # the tables of a pool have the same slots and strides
        column, size = 0, tl.load(either + STRIDES, fetch | write_back, other=0)
        while size > 0:
            source = tl.load(table_of(tables, coming) + COLUMNS + column) + (coming & ID_MASK) * size
            target = tl.load(table_of(tables, leaving) + COLUMNS + column) + (leaving & ID_MASK) * size
            here = tl.load(either + CACHED + column) + slot * size
            bits = size | here | tl.where(fetch, source, 0) | tl.where(write_back, target, 0)
            if bits & 15 == 0:
                _swap(source, here, target, size, fetch, write_back, tl.int32, 16)
            elif bits & 3 == 0:
                _swap(source, here, target, size, fetch, write_back, tl.int32, 4)
            else:
                _swap(source, here, target, size, fetch, write_back, tl.int16, 2)
            read, written = read + tl.where(fetch, size, 0), written + tl.where(write_back, size, 0)
            column += 1
            size = tl.load(either + STRIDES + column, column < MAX_COLUMNS, other=0)
        at += tl.num_programs(0)
    tl.atomic_add(traffic, read, read > 0, sem="relaxed")
    tl.atomic_add(traffic + 1, written, written > 0, sem="relaxed")


@triton.jit
def _swap(
    source: tl.tensor,
    here: tl.tensor,
    target: tl.tensor,
    size: tl.tensor,
    fetch: tl.tensor,
    write_back: tl.tensor,
    WORD: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Copies `size` bytes from `here` to `target`, and from `source` to `here`. `ALIGN` divides all four."""
    words: tl.constexpr = tl.pointer_type(WORD)
    # With equal widths, the compiler would give each thread four adjacent words of narrow rows too.
    width: tl.constexpr = 128 if ALIGN == 16 else 64
    # It makes one load of several words only if it can see that they share a mask.
    count, done = (size // ALIGN).to(tl.int32) * (8 * ALIGN // WORD.primitive_bitwidth), 0
    while done < count:
        word = tl.multiple_of(done + tl.arange(0, width), width)
        cached, inside = tl.multiple_of(here.to(words), ALIGN) + word, word < count
        coming = tl.load(tl.multiple_of(source.to(words), ALIGN) + word, fetch & inside)
        leaving = tl.load(cached, write_back & inside)
        tl.store(tl.multiple_of(target.to(words), ALIGN) + word, leaving, write_back & inside)
        tl.debug_barrier()
        tl.store(cached, coming, fetch & inside)
        done += width


COUNTERS = 7  # those of `Counters` from `unique` to `bytes_written`
_UNIQUE, MISSES, _CONFLICTS, _CONFLICT_IDS, _EVICTIONS, TRAFFIC = map(tl.constexpr, range(6))
_LRU, _LFU = tl.constexpr(arrays.LRU), tl.constexpr(arrays.LFU)
_HALF_LIFE_BITS, _MOST_WEIGHED_USES = tl.constexpr(arrays.HALF_LIFE_BITS), tl.constexpr(arrays.MOST_WEIGHED_USES)
_TAKEN = tl.constexpr(2**63 - 1)


@triton.jit
def _count(counts: tl.tensor, WHICH: tl.constexpr, amounts: tl.tensor) -> None:
    total = tl.sum(amounts.to(tl.int64))
    tl.atomic_add(counts + WHICH, total, total != 0, sem="relaxed")


@triton.jit
def _append(length: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Lengthens a list, and gives each element that is `wanted` its place in it."""
    ones = wanted.to(tl.int32)
    total = tl.sum(ones).to(tl.int64)
    return tl.atomic_add(length, total, total > 0, sem="relaxed") + tl.cumsum(ones, 0) - 1


@triton.jit
def _address(table: tl.tensor, key: tl.tensor, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The address of a row's weights: in its slot, or else in host memory."""
    start = tl.load(table + tl.where(slot < 0, COLUMNS, CACHED), live, other=0)
    return start + tl.where(slot < 0, key & ID_MASK, slot) * tl.load(table + STRIDES, live, other=0)


@Kernel
def probe(
    keys: tl.tensor,
    addresses: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    segments: tl.tensor,
    first_bags: tl.tensor,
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
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index, good = segment_at(offsets, segments, first_bags, at, id_count, segment_count, segment_step)
    row, which = tl.load(ids + at, good, other=-1).to(tl.int64), tl.load(segments + index * SEGMENT + OF_TABLE)
    table = tables + which * TABLE
    good &= (row >= 0) & (row < tl.load(table + ROWS))
    key = tl.where(good, which << ID_BITS | row, -1)
    slot, entry, plane = find(table, key, good)
    hit, nowhere = slot >= 0, tl.where(row == NO_ROW, NO_ROW, BAD_ROW)
    tl.store(addresses + at, tl.where(hit, _address(table, key, slot, hit), nowhere), at < id_count)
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
    _count(counts, _UNIQUE, first | (filled >= 0))
    tl.store(listed + _append(counts + MISSES, filled >= 0), filled, filled >= 0)


@Kernel
def admit(
    moves: tl.tensor,
    cells: tl.tensor,
    listed: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    number: tl.int64,
    oldest: tl.int64,
    POLICY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Gives each listed key the coldest slot of its set that no lease from `oldest` on has used, if there is one."""
    low, misses = tl.program_id(0).to(tl.int64) * TILE, tl.load(counts + MISSES)
    way = tl.arange(0, WAYS)[None, :]
    conflicts, evictions = tl.zeros([TILE, 1], tl.int32), tl.zeros([TILE, 1], tl.int32)
    while low < misses:
        at = low + tl.arange(0, TILE)[:, None]
        live = at < misses
        key = tl.load(cells + tl.load(listed + at, live, other=0), live, other=-1)
        directory, plane, first = set_of(table_of(tables, key), key, live)
        rank = tl.load(directory + first + STAMP * plane + way, live, other=0)
        free = live & (rank < oldest)
        if POLICY != _LRU:
            uses = tl.minimum(tl.load(directory + first + USES * plane + way, free, other=0), 0xFFFF)
            idle = tl.maximum(number - rank, 0)
            if POLICY == _LFU:
                rank |= uses >> tl.minimum(idle >> _HALF_LIFE_BITS, 16) << 42
            else:  # an empty slot has no uses, and goes first
                weight = 4 * tl.minimum(tl.maximum(uses, 1), _MOST_WEIGHED_USES).to(tl.int32) - 3
                coldness = 16 * tl.minimum(idle, 2**26).to(tl.int32) // weight
                rank = tl.where(uses == 0, 0, 2**30 + 1 - coldness.to(tl.int64))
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
        list_move(moves, at, slot, tl.where(placed, key, -1), tl.where(dirty, victim, -1), live)
        tl.debug_barrier()
        tl.store(entry, key, placed)
        tl.store(entry + USES * plane, 1, placed)
        tl.store(entry + DIRTY * plane, 0, placed)
        conflicts, evictions = conflicts + (live & ~placed).to(tl.int32), evictions + (victim >= 0).to(tl.int32)
        low += tl.num_programs(0) * TILE
    _count(counts, _CONFLICTS, conflicts)
    _count(counts, _EVICTIONS, evictions)


@Kernel
def resolve(
    keys: tl.tensor,
    addresses: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    id_count: tl.int32,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the address of each id that had none in the cache. After the `FIRST` time, only conflicts can be such."""
    if tl.load(counts + (MISSES if FIRST else _CONFLICTS)) != 0:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        key = tl.load(keys + at, at < id_count, other=-1)
        if tl.max(key) >= 0:
            table, live = table_of(tables, key), key >= 0
            slot, _, _ = find(table, key, live)
            tl.store(addresses + at, _address(table, key, slot, live), live)
            tl.debug_barrier()
            tl.store(keys + at, -1, slot >= 0)
            if FIRST:
                _count(counts, _CONFLICT_IDS, live & (slot < 0))


@Kernel
def select(
    moves: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    tables: tl.tensor,
    count: tl.int32,
    TO_HOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Of the `keys` that are cached, lists the dirty rows to be written back or, unless `TO_HOST`, all to be reread."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + at, at < count, other=-1)
    slot, entry, plane = find(table_of(tables, key), key, key >= 0)
    if TO_HOST:
        dirty = tl.load(entry + DIRTY * plane, slot >= 0, other=0) != 0
        list_move(moves, _append(length, dirty), slot, -1, key, dirty)
        tl.store(entry + DIRTY * plane, 0, dirty)
    else:
        list_move(moves, _append(length, slot >= 0), slot, key, -1, slot >= 0)
