"""The first half of an update: sort a step's ids by row, and list each row's run by its length.

A key is a row's number among the rows of all tables. Tables of one dim and dtype form a group, and their keys are
adjacent, so a group's sorted ids are too. Its runs are listed over that same stretch: short ones from the front
and long ones from the back. The order within a list is left to chance, as no result depends on it.
"""

import triton
import triton.language as tl

from embank.kernels.gpu.common import Kernel, last_at_most

SHORT = tl.constexpr(8)  # runs up to here share a program with others
CHUNK = tl.constexpr(256)  # a longer run is hot, and is summed in chunks of this size
BINS = tl.constexpr(32)  # of an exact sum: each takes eight exponents of float32
RUN = tl.constexpr(4)  # int32 words of a listed run: start, length, table and row


@triton.jit
def chunk_slot(start: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Where chunk `number` of the hot run at `start` is listed and summed.

    In any `CHUNK` positions, at most two chunks begin: a later one of one run, and the first of the next.
    """
    return 2 * (start // CHUNK + number) + (number == 0)


@triton.jit
def _list(
    entries: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
) -> None:
    words = entries.to(tl.pointer_type(tl.int64)) + place.to(tl.int64) * 2
    tl.store(words, length.to(tl.int64) << 32 | start, mask)
    tl.store(words + 1, row.to(tl.int64) << 32 | table, mask)


@triton.jit
def _first_above(keys: tl.tensor, low: tl.tensor, high: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The first sorted key from `low` that is above `goal`, or `high`. It probes `CHUNK` places in each round."""
    low += 0 * high
    while low < high:
        stride = tl.cdiv(high - low, CHUNK)
        probe = low + tl.arange(0, CHUNK) * stride
        below = tl.sum(((probe < high) & (tl.load(keys + probe, probe < high) <= goal)).to(tl.int32))
        high = tl.minimum(high, low + below * stride)
        low = tl.maximum(low, low + (below - 1) * stride + 1)
    return low


@triton.jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def _pick(values: tl.tensor, one: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(one, values, 0))


@Kernel
def find_runs(
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_factors: tl.tensor,
    ranked: tl.tensor,
    first_keys: tl.tensor,
    group_keys: tl.tensor,
    runs: tl.tensor,
    directory: tl.tensor,
    count: tl.int32,
    table_count: tl.int32,
    table_step: tl.int32,
    group_count: tl.int32,
    SPACING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`directory` starts as zeros. It gets an entry per group, and after those the chunks.

    A group's entry counts its short and its long runs, and says where its stretch starts and ends.
    `SPACING`, unless 0, says that each source is that multiple of its position, which saves gathering them.
    """
    block = tl.program_id(0) * BLOCK
    at, stop = block + tl.arange(0, BLOCK), tl.minimum(block + BLOCK, count)
    origin = tl.load(order + at, at < count, other=0)
    tl.store(sorted_sources + at, origin * SPACING if SPACING else tl.load(sources + origin), at < count)
    if factors is not None:
        tl.store(sorted_factors + at, tl.load(factors + origin), at < count)
    least, most = tl.load(keys + block), tl.load(keys + stop - 1)
    if most == tl.load(keys + block - 1, block > 0, other=-1):
        return  # the middle of a hot run

    key = tl.load(keys + at, at < count, other=-1)
    previous = tl.load(keys + at - 1, (at > 0) & (at < count), other=-1)
    head = (key != previous) & (at < count)
    # The block's last run may go on. Unless it is hot, one round of the search finds its end.
    reach = tl.where(tl.load(keys + stop + CHUNK, stop + CHUNK < count, other=-1) == most, count, stop + CHUNK)
    last_end = _first_above(keys, stop, tl.minimum(reach, count), most)
    tail = (at + 1 < stop) & (tl.load(keys + at + 1, at + 1 < stop, other=-1) != key)
    length = tl.associative_scan(tl.where(tail, at + 1, last_end), 0, _minimum, reverse=True) - at
    rank = last_at_most(first_keys, key, tl.zeros_like(at), table_count, table_step)
    table, row = tl.load(ranked + rank).to(tl.int32), (key - tl.load(first_keys + rank)).to(tl.int32)
    long, hot = length > SHORT, head & (length > CHUNK) & (key < tl.load(first_keys + table_count))

    group = 0
    while group < group_count:
        first_key, end_key = tl.load(group_keys + group), tl.load(group_keys + group + 1)
        if (first_key <= most) & (least < end_key):
            first = _first_above(keys, 0, tl.where(group > 0, stop, 0), first_key - 1)
            end = _first_above(keys, tl.where(group < group_count - 1, block, count), count, end_key - 1)
            entry, mine = directory + group * RUN, head & ~hot & (first_key <= key) & (key < end_key)
            tl.store(entry + 2, first)
            tl.store(entry + 3, end)
            # One scan and one integer atomic serve both lists: short runs count in the low half.
            ones = tl.where(mine, tl.where(long, 1 << 16, 1), 0)
            own = tl.sum(ones).to(tl.int64)
            others = tl.atomic_add(entry.to(tl.pointer_type(tl.int64)), own >> 16 << 32 | own & 0xFFFF, sem="relaxed")
            before = tl.cumsum(ones, 0) - ones
            front, back = first + others.to(tl.int32), end - 1 - (others >> 32).to(tl.int32)
            _list(runs, tl.where(long, back - (before >> 16), front + (before & 0xFFFF)), at, length, table, row, mine)
        group += 1

    chunks, start = directory + group_count * RUN, tl.min(tl.where(hot, at, count))
    while start < count:
        its = at == start
        size, its_table, its_row = _pick(length, its), _pick(table, its), _pick(row, its)
        listed = 0
        while listed * CHUNK < size:
            number = listed + tl.arange(0, 128)
            done, same = number * CHUNK, tl.zeros_like(number)
            _list(
                chunks,
                chunk_slot(start, number),
                start + done,
                size - done,
                its_table + same,
                its_row + same,
                done < size,
            )
            listed += 128
        start = tl.min(tl.where(hot & (at > start), at, count))


@Kernel
def adjust(
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    new_keys: tl.tensor,
    new_sources: tl.tensor,
    new_factors: tl.tensor,
    ranked: tl.tensor,
    first_keys: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    count: tl.int32,
    table_count: tl.int32,
    table_step: tl.int32,
    shift: tl.int64,
    width: tl.int64,
    gap: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Applies what was unknown in the forward pass: where the gradient lies, its scale, and its live tables."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    key, source = tl.load(keys + at, inside, other=0), tl.load(sources + at, inside, other=0)
    if gap != 0:
        source += source // width * gap
    tl.store(new_sources + at, source + shift, inside)
    table = tl.load(ranked + last_at_most(first_keys, key, tl.zeros_like(at), table_count, table_step))
    if new_factors is not None:
        factor = tl.full([BLOCK], 1, tl.float32) if factors is None else tl.load(factors + at, inside)
        if scales is not None:
            factor *= tl.load(scales + table)
        tl.store(new_factors + at, factor, inside)
    if new_keys is not None:
        if live is not None:
            key = tl.where(tl.load(live + table) != 0, key, tl.load(first_keys + table_count))
        tl.store(new_keys + at, key, inside)


@Kernel
def sum_per_table(
    values: tl.tensor,
    starts: tl.tensor,
    ranked: tl.tensor,
    bins: tl.tensor,
    beyond: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up `values`, which are not negative, as integers: their order follows the slots that rows happen to have.

    Bin `i` of a table counts units of 2 ** (8 * i - 150). Values that are not finite go to its `PARTS` of `beyond`.
    """
    rank, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    at, end, table = tl.load(starts + rank) + part * BLOCK, tl.load(starts + rank + 1), tl.load(ranked + rank)
    own, totals, rest = tl.arange(0, BINS), tl.zeros([BLOCK, BINS], tl.int64), tl.zeros([BLOCK], tl.float32)
    while at < end:
        lanes = at + tl.arange(0, BLOCK)
        value = tl.load(values + lanes, lanes < end, other=0.0)
        bits = value.to(tl.int32, bitcast=True)
        exponent = bits >> 23 & 0xFF
        mantissa = (bits & 0x7FFFFF | tl.minimum(exponent, 1) << 23).to(tl.int64)
        rest, exponent = rest + tl.where(exponent == 0xFF, value, 0.0), tl.maximum(exponent, 1)
        totals += tl.where((exponent >> 3)[:, None] == own[None, :], (mantissa << (exponent & 7))[:, None], 0)
        at += PARTS * BLOCK
    total = tl.sum(totals, 0)
    tl.atomic_add(bins + table * BINS + own, total, total != 0, sem="relaxed")
    tl.store(beyond + table * PARTS + part, tl.sum(rest))
