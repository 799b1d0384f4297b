"""The first half of an update: sort a step's ids by row, and list each row's run by its length.

A key is a row's number among the rows of all tables. Tables of one dim and dtype form a group, and their keys are
adjacent, so a group's sorted ids are too. Its runs are listed over that same stretch: short ones from the front
and long ones from the back. The order within a list is left to chance, as no result depends on it.
"""

import triton
import triton.language as tl

from embank.kernels.gpu.common import Kernel, last_at_most

SHORT = tl.constexpr(8)  # runs up to here share a program with others
CHUNK = tl.constexpr(128)  # a longer run is hot, and is summed in chunks of this size
RUN = tl.constexpr(4)  # int32 words of a listed run: start, length, table and row


@triton.jit
def chunk_slot(start: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Where chunk `number` of the hot run at `start` is listed and summed.

    In any `CHUNK` positions, at most two chunks begin: a later one of one run, and the first of the next.
    """
    return 2 * (start // CHUNK + number) + (number == 0)


@triton.jit
def _list(
    entry: tl.tensor, start: tl.tensor, length: tl.tensor, table: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(entry, start, mask)
    tl.store(entry + 1, length, mask)
    tl.store(entry + 2, table, mask)
    tl.store(entry + 3, row.to(tl.int32), mask)


@triton.jit
def _first_at_least(keys: tl.tensor, count: tl.tensor, goal: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Where `goal` belongs among the sorted keys. All lanes probe at once, so it takes a few rounds."""
    low, high = 0, count
    while low < high:
        stride = tl.cdiv(high - low, BLOCK)
        probe = low + tl.arange(0, BLOCK) * stride
        below = tl.sum(((probe < high) & (tl.load(keys + probe, probe < high) < goal)).to(tl.int32))
        high = tl.minimum(high, low + below * stride)
        low = tl.maximum(low, low + (below - 1) * stride + 1)
    return low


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
    index: tl.tensor,
    count: tl.int32,
    count_step: tl.int32,
    table_count: tl.int32,
    table_step: tl.int32,
    group_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """`index` starts as zeros. It gets an entry per group, and after those the chunks.

    A group's entry counts its short and its long runs, and says where its stretch starts and ends.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    no_key = tl.load(group_keys + group_count)
    key = tl.load(keys + at, at < count, other=no_key)
    inside = key < no_key
    origin = tl.load(order + at, inside, other=0)
    tl.store(sorted_sources + at, tl.load(sources + origin, inside), inside)
    if factors is not None:
        tl.store(sorted_factors + at, tl.load(factors + origin, inside), inside)

    head, length = inside & (tl.load(keys + at - 1, inside & (at > 0), other=-1) != key), tl.zeros_like(at) + 1
    for ahead in tl.static_range(1, SHORT + 1):
        length += (tl.load(keys + at + ahead, head & (at + ahead < count), other=-1) == key).to(tl.int32)
    long, hot = length > SHORT, tl.load(keys + at + CHUNK, head & (at + CHUNK < count), other=-1) == key
    step = tl.max(tl.where(hot, count_step, tl.where(long, CHUNK // 2, 0)))
    limit = tl.where(hot, count, tl.where(long, tl.minimum(at + CHUNK, count), at))
    length = tl.where(long, last_at_most(keys, key, at, limit, step) + 1 - at, length)
    rank = last_at_most(first_keys, key, tl.zeros_like(at), tl.where(head, table_count, 0), table_step)
    table, row = tl.load(ranked + rank), key - tl.load(first_keys + rank)

    group, least, most = 0, tl.min(key), tl.max(key)
    while group < group_count:
        first_key, end_key = tl.load(group_keys + group), tl.load(group_keys + group + 1)
        if (first_key <= most) & (least < end_key):
            first = _first_at_least(keys, count, first_key, BLOCK) if group > 0 else 0
            end = _first_at_least(keys, count, end_key, BLOCK) if group < group_count - 1 else count
            entry, mine = index + group * RUN, head & ~hot & (first_key <= key) & (key < end_key)
            tl.store(entry + 2, first)
            tl.store(entry + 3, end)
            # One scan and one integer atomic serve both lists: short runs count in the low half.
            ones = tl.where(mine, tl.where(long, 1 << 32, 1), 0).to(tl.int64)
            before = tl.atomic_add(entry.to(tl.pointer_type(tl.int64)), tl.sum(ones), sem="relaxed")
            before += tl.cumsum(ones, 0) - ones
            place = tl.where(long, end - 1 - (before >> 32), first + (before & 0xFFFFFFFF))
            _list(runs + place * RUN, at, length, table, row, mine)
        group += 1

    if step >= CHUNK:
        number, longest, chunks = 0, tl.max(tl.where(hot, length, 0)), index + group_count * RUN
        while number * CHUNK < longest:
            done = number * CHUNK
            _list(chunks + chunk_slot(at, number) * RUN, at + done, length - done, table, row, hot & (done < length))
            number += 1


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
    values: tl.tensor, starts: tl.tensor, ranked: tl.tensor, sums: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds up `values`, one per sorted position, in a fixed order. Each table has `PARTS` sums."""
    rank, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    at, end, total = tl.load(starts + rank) + part * BLOCK, tl.load(starts + rank + 1), tl.zeros([BLOCK], tl.float64)
    while at < end:
        lanes = at + tl.arange(0, BLOCK)
        total += tl.load(values + lanes, lanes < end, other=0.0).to(tl.float64)
        at += PARTS * BLOCK
    tl.store(sums + tl.load(ranked + rank) * PARTS + part, tl.sum(total))
