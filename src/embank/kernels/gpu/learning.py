"""What a training batch does to id maps: its ids are counted, and new ones are given rows.

Rows go to new ids in the order of their first positions, as on a CPU. So each new id elects that position, and a
running sum over the elected ones ranks them. No result depends on the order of atomics.
"""

import triton
import triton.language as tl

from embank.kernels import maps
from embank.kernels.gpu.common import (
    BAGS,
    CHANGED,
    FIRST_BAG,
    MAP,
    NO_ROW,
    OF_TABLE,
    REMAP,
    SEGMENT,
    TABLE,
    Kernel,
    place_in,
    segment_at,
)
from embank.kernels.gpu.row_index import (
    DYNAMIC,
    INDEX,
    KIND,
    MAP_ROWS,
    OWNERS,
    STATES,
    array_of,
    insert,
    next_cell,
    spread,
)

LISTED, ROOM, TAKEN, STARTED, _SETTLED = (
    place_in(maps.MAP, name) for name in ("listed", "room", "taken", "started", "settled")
)
_USES, _STAMPS, _CLOCK, _SEEN, _FOUND, _REFUSED = (
    place_in(maps.MAP, name) for name in ("uses", "stamps", "clock", "seen", "found", "refused")
)
_SIGHTINGS, _COUNTERS, _ADMIT_AFTER = (place_in(maps.MAP, name) for name in ("sightings", "counters", "admit_after"))
_ONE_USE, _MOST_USES, _SECOND_HASH = map(tl.constexpr, (maps.ONE_USE, maps.MOST_USES, maps.SECOND_HASH))
_IS_NEW, _IS_SETTLED = tl.constexpr(maps.NEW), tl.constexpr(maps.SETTLED)
NOBODY = tl.constexpr(2**31 - 1)  # in place of a position


@triton.jit
def _add(counter: tl.tensor, amount: tl.tensor, live: tl.tensor, INVERTED: tl.constexpr) -> None:
    """Whoever takes a count past its limit puts it back, so it ends at the limit in any order."""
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
    """The id's two counters of sightings, and whether the map has any."""
    sightings, size = array_of(record, _SIGHTINGS, tl.int32, live), tl.load(record + _COUNTERS, live, other=0)
    return sightings + spread(key, size), sightings + spread(key ^ _SECOND_HASH, size), size > 0


@Kernel
def count_uses(
    ids: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    copies: tl.tensor,
    askers: tl.tensor,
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
    """`askers` gets the table of each id that a dynamic map lacks, and else -1. After a fault nothing counts."""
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
    if askers is not None:
        missed &= entries == 0
        one, other, sketched = _counters_of(record, key, missed)
        _add(one, amount, sketched, False)
        _add(other, amount, sketched, False)
        tl.store(askers + at, tl.where(missed, which, -1), at < id_count)


@triton.jit
def _same(ids: tl.tensor, askers: tl.tensor, at: tl.tensor, other: tl.tensor, live: tl.tensor) -> tl.tensor:
    same_id = tl.load(ids + at, live, other=0) == tl.load(ids + other, live, other=0)
    return live & same_id & (tl.load(askers + at, live, other=0) == tl.load(askers + other, live, other=0))


@triton.jit
def _first_ballot(key: tl.tensor, which: tl.tensor, size: tl.tensor) -> tl.tensor:
    return spread(key ^ (which.to(tl.int64) << 40), size)


@Kernel
def stand(
    ids: tl.tensor,
    askers: tl.tensor,
    leaders: tl.tensor,
    ballots: tl.tensor,
    tables: tl.tensor,
    id_count: tl.int32,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Enters the position of each id that has been seen often enough in `ballots`, and marks it in `leaders`.

    A cell keeps the least position that comes and passes the other on, unless both have one id. So all cells before
    an id's first position hold lesser ones, which belong to other ids, and a search meets that position first.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    which = tl.load(askers + at, at < id_count, other=-1)
    live = which >= 0
    record = array_of(tables + which * TABLE, MAP, tl.int64, live)
    key = tl.load(ids + at, live, other=0).to(tl.int64)
    one, other, sketched = _counters_of(record, key, live)
    seen = tl.minimum(tl.load(one, sketched, other=1), tl.load(other, sketched, other=1))
    mine = tl.where(live & (seen >= tl.load(record + _ADMIT_AFTER, live, other=0)), at, NOBODY)
    tl.store(leaders + at, mine, at < id_count)
    cell = _first_ballot(key, which, size)
    while tl.min(mine) < NOBODY:
        old = tl.where(mine < NOBODY, tl.atomic_min(ballots + cell, mine, mine < NOBODY, sem="relaxed"), NOBODY)
        same = _same(ids, askers, mine, old, old < NOBODY)
        mine, cell = tl.where(same, NOBODY, tl.maximum(old, mine)), next_cell(cell, size)


@Kernel
def elect(
    ids: tl.tensor,
    askers: tl.tensor,
    leaders: tl.tensor,
    ballots: tl.tensor,
    firsts: tl.tensor,
    id_count: tl.int32,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Gives each id that stood its first position as leader. `firsts` is 1 just after each of those, and else 0."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    leader = tl.load(leaders + at, at < id_count, other=NOBODY)
    live = leader < NOBODY
    cell = _first_ballot(tl.load(ids + at, live, other=0).to(tl.int64), tl.load(askers + at, live, other=0), size)
    while tl.max(live.to(tl.int32)) > 0:
        held = tl.load(ballots + cell, live, other=NOBODY)
        same = _same(ids, askers, at, held, held < NOBODY)
        leader, live, cell = tl.where(same, held, leader), (held < NOBODY) & ~same, next_cell(cell, size)
    tl.store(leaders + at, leader, at < id_count)
    tl.store(firsts + at + 1, (leader == at).to(tl.int32), at < id_count)
    tl.store(firsts + at, 0, at == 0)


@Kernel
def allot(
    offsets: tl.tensor,
    ranks: tl.tensor,
    bases: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    segments: tl.tensor,
    id_count: tl.int32,
    segment_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one table's rows. A leader's place in the list is its segment's base plus its rank."""
    which = tl.program_id(0)
    if tl.load(chosen + which) != 0:
        record = tl.load(tables + which * TABLE + MAP).to(tl.pointer_type(tl.int64))
        taken, low = tl.load(record + TAKEN), 0
        while low < segment_count:
            index = low + tl.arange(0, BLOCK)
            segment = segments + index * SEGMENT
            own = tl.load(segment + OF_TABLE, index < segment_count, other=-1) == which
            first_bag, bags = tl.load(segment + FIRST_BAG, own, other=0), tl.load(segment + BAGS, own, other=0)
            before = tl.load(ranks + tl.minimum(tl.maximum(tl.load(offsets + first_bag), 0), id_count))
            count = tl.load(ranks + tl.minimum(tl.maximum(tl.load(offsets + first_bag + bags), 0), id_count)) - before
            tl.store(bases + index, taken + tl.cumsum(count, 0) - count - before, own)
            taken, low = taken + tl.sum(count), low + BLOCK
        tl.debug_barrier()
        tl.store(record + TAKEN, tl.minimum(taken, tl.load(record + ROOM)))


@Kernel
def give_rows(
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
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    leader = tl.load(leaders + at, at < id_count, other=NOBODY)
    if tl.min(leader) < NOBODY:
        index, live = segment_at(offsets, segments, first_bags, leader, id_count, segment_count, segment_step)
        address = tl.load(tables + tl.load(segments + index * SEGMENT + OF_TABLE) * TABLE + MAP, live, other=0)
        record, amount = address.to(tl.pointer_type(tl.int64)), _copies_of(copies, at, live)
        place = tl.load(bases + index, live, other=0) + tl.load(ranks + leader, live, other=0)
        given = live & (place < tl.load(record + ROOM, live, other=0))
        row = tl.load(array_of(record, LISTED, tl.int32, given) + place, given, other=-1)
        tl.store(rows + at, row, given)
        _use(record, row, amount, given)
        _tally(address, _FOUND, amount, given)
        _tally(address, _REFUSED, amount, live & ~given)
        first = given & (leader == at)
        key, capacity = tl.load(ids + at, first, other=0).to(tl.int64), tl.load(record + MAP_ROWS, first, other=1)
        tl.store(array_of(record, STATES, tl.int8, first) + row, _IS_NEW, first)
        tl.store(array_of(record, OWNERS, tl.int64, first) + row, key, first)
        insert(array_of(record, INDEX, tl.int32, first), capacity, key, tl.where(first, row, -1))


@Kernel
def end_step(tables: tl.tensor, chosen: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A program takes one table."""
    table = tables + tl.program_id(0) * TABLE
    address, changed = tl.load(table + MAP), tl.load(table + CHANGED)
    record = address.to(tl.pointer_type(tl.int64))
    if tl.load(record + KIND, address != 0, other=-1) == DYNAMIC:
        low, taken, clock = tl.load(record + _SETTLED), tl.load(record + TAKEN), tl.load(record + _CLOCK)
        listed = tl.load(record + LISTED).to(tl.pointer_type(tl.int32))
        states = tl.load(record + STATES).to(tl.pointer_type(tl.int8))
        while low < taken:
            at = low + tl.arange(0, BLOCK)
            row = tl.load(listed + at, at < taken, other=0)
            tl.store(states + row, _IS_SETTLED, at < taken)
            tl.store(changed.to(tl.pointer_type(tl.int8)) + row, 1, (at < taken) & (changed != 0))
            low += BLOCK
        tl.debug_barrier()
        tl.store(record + _SETTLED, taken)
        tl.store(record + _CLOCK, clock + tl.load(chosen + tl.program_id(0)))
