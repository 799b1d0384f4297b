"""The first half of an update: sort a step's ids by row, and list each row's run by its length.

A key is a row's number among the rows of all tables. Tables of one dim and dtype form a group, and their keys are
adjacent, so a group's sorted ids are too. Its runs are listed over that same stretch: short ones from the front
and long ones from the back. The order within a list is left to chance, as no result depends on it.
"""

import triton
import triton.language as tl

from embank.kernels.gpu.common import kernel, last_at_most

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


@kernel("count", "count_step", "table_count", "table_step", "group_count")
def find_runs(
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_factors: tl.tensor,
    ranked: tl.tensor,
    first_keys: tl.tensor,
    first_ranks: tl.tensor,
    starts: tl.tensor,
    runs: tl.tensor,
    chunks: tl.tensor,
    listed: tl.tensor,
    count: tl.int32,
    count_step: tl.int32,
    table_count: tl.int32,
    table_step: tl.int32,
    group_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """`starts` has each table's first sorted position, and `listed` counts each group's short and long runs."""
    block = tl.program_id(0) * BLOCK
    at = block + tl.arange(0, BLOCK)
    inside = at < tl.load(starts + table_count)  # bad ids sort last
    origin = tl.load(order + at, inside, other=0)
    tl.store(sorted_sources + at, tl.load(sources + origin, inside), inside)
    if factors is not None:
        tl.store(sorted_factors + at, tl.load(factors + origin, inside), inside)
    key = tl.load(keys + at, inside, other=0)
    head = inside & (tl.load(keys + at - 1, inside & (at > 0), other=-1) != key)
    long = head & (tl.load(keys + at + SHORT, head & (at + SHORT < count), other=-1) == key)
    limit = tl.where(long, count, tl.where(head, tl.minimum(at + SHORT, count), at))
    length = last_at_most(keys, key, at, limit, count_step) + 1 - at
    rank = last_at_most(first_keys, key, tl.zeros_like(at), tl.where(head, table_count, 0), table_step)
    table, row, hot = tl.load(ranked + rank), key - tl.load(first_keys + rank), length > CHUNK

    group = 0
    while group < group_count:
        first = tl.load(starts + tl.load(first_ranks + group))
        end = tl.load(starts + tl.load(first_ranks + group + 1))
        if (first < block + BLOCK) & (block < end):
            mine = head & ~hot & (first <= at) & (at < end)
            # One scan and one integer atomic serve both lists: short runs count in the low half.
            ones = tl.where(mine, tl.where(long, 1 << 32, 1), 0).to(tl.int64)
            before = tl.atomic_add(listed + group, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - ones
            place = tl.where(long, end - 1 - (before >> 32), first + (before & 0xFFFFFFFF))
            _list(runs + place * RUN, at, length, table, row, mine)
        group += 1

    number, longest = 0, tl.max(tl.where(hot, length, 0))
    while number * CHUNK < longest:
        done = number * CHUNK
        _list(chunks + chunk_slot(at, number) * RUN, at + done, length - done, table, row, hot & (done < length))
        number += 1


@kernel("count", "table_count", "table_step", "shift", "width", "gap")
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


@kernel()
def sum_per_table(
    values: tl.tensor, starts: tl.tensor, ranked: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Adds up `values`, one per sorted position, in a fixed order. Each table has `num_programs(1)` sums."""
    rank, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    at, end, total = tl.load(starts + rank) + part * BLOCK, tl.load(starts + rank + 1), tl.zeros([BLOCK], tl.float64)
    while at < end:
        lanes = at + tl.arange(0, BLOCK)
        total += tl.load(values + lanes, lanes < end, other=0.0).to(tl.float64)
        at += parts * BLOCK
    tl.store(sums + tl.load(ranked + rank) * parts + part, tl.sum(total))
