"""The update: each listed run's gradient is summed in order and its rule applied. No float is added atomically."""

from functools import partial

import triton
import triton.language as tl

from embank.kernels.gpu.common import DIM as DIM_FIELD
from embank.kernels.gpu.common import ROWS, STEP, TABLE, Kernel, across
from embank.kernels.gpu.runs import CHUNK, RUN, chunk_slot

# What a program does with the entries of a list.
_APPLY, _SUM_CHUNK, _APPLY_CHUNKS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@Kernel
def prepare(
    tables: tl.tensor,
    members: tl.tensor,
    constants: tl.tensor,
    skip: tl.tensor,
    status: tl.tensor,
    SETTLE: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """Decides whether a table goes ahead. If so, counts its step and works out its rule's constants."""
    index = tl.program_id(0)
    table, own, go = tables + index * TABLE, constants + index * CONSTANTS, tl.load(members + index) != 0
    if skip is not None:
        go &= tl.load(skip) == 0
    if status is not None:
        go &= tl.load(status) == 0
    tl.store(own, go.to(tl.float32))
    if go:
        counter = tl.load(table + STEP)
        step = tl.atomic_add(counter.to(tl.pointer_type(tl.int64)), 1, counter != 0, sem="relaxed") + 1
        SETTLE(table, step, own)


@partial(Kernel, enable_fp_fusion=False)  # so that first values have the same bits as on a CPU
def fill(
    table: tl.tensor,
    constants: tl.tensor,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Runs a rule that reads no gradient on every row of one table."""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column, live, same = tl.arange(0, WIDTH)[None, :], row < tl.load(table + ROWS), tl.zeros_like(row)
    mask = live & (column < tl.load(table + DIM_FIELD))
    FINISH(FETCH(table + same, 0, row, column, live, mask), table + same, constants + same, row, column, mask, 0.0)


@Kernel
def update(
    values: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    constants: tl.tensor,
    runs: tl.tensor,
    directory: tl.tensor,
    base: tl.int64,
    group: tl.int32,
    group_count: tl.int32,
    chunk_programs: tl.int32,
    long_programs: tl.int32,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    CONSTANTS: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    SHORT_TILE: tl.constexpr,
    SHORT_UNROLL: tl.constexpr,
    LONG_TILE: tl.constexpr,
    LONG_UNROLL: tl.constexpr,
    HOT: tl.constexpr,
) -> None:
    """Updates one group's tables. The slowest work gets the first programs, so that none of it is left to the end.

    A first launch sums the chunks of hot runs into `partials`, and updates all other rows. A second, with `HOT`,
    updates the hot rows. Columns are indexed by row, or by the entry of `slots` at the run's start.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    entry, chunks = directory + group * RUN, directory + group_count * RUN
    first, end = tl.load(entry + 2), tl.load(entry + 3)
    arrays = (values, sources, partials, tables, constants, base, first, end)
    first_chunk, end_chunk = first // CHUNK * 2, tl.cdiv(end, CHUNK) * 2
    if HOT:
        _work(
            arrays, factors, slots, chunks, first_chunk + 1, end_chunk, 2, program, programs, _APPLY_CHUNKS,
            FETCH, FINISH, CONSTANTS, DIM, ALIGN, WIDTH, LONG_TILE, LONG_UNROLL,
        )  # fmt: skip
    elif program < chunk_programs:
        _work(
            arrays, factors, slots, chunks, first_chunk, end_chunk, 1, program, chunk_programs, _SUM_CHUNK,
            FETCH, FINISH, CONSTANTS, DIM, ALIGN, WIDTH, LONG_TILE, LONG_UNROLL,
        )  # fmt: skip
    elif program < chunk_programs + long_programs:
        _work(
            arrays, factors, slots, runs, end - tl.load(entry + 1), end, 1, program - chunk_programs,
            long_programs, _APPLY, FETCH, FINISH, CONSTANTS, DIM, ALIGN, WIDTH, LONG_TILE, LONG_UNROLL,
        )  # fmt: skip
    else:
        others = chunk_programs + long_programs
        _work(
            arrays, factors, slots, runs, first, first + tl.load(entry), 1, program - others, programs - others,
            _APPLY, FETCH, FINISH, CONSTANTS, DIM, ALIGN, WIDTH, SHORT_TILE, SHORT_UNROLL,
        )  # fmt: skip


@triton.jit
def _work(
    arrays: tl.tensor,
    factors: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    EVERY: tl.constexpr,
    program: tl.tensor,
    programs: tl.tensor,
    TASK: tl.constexpr,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    CONSTANTS: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Takes this program's tiles of a list. Only the device knows a list's length, so programs stride over it."""
    values, sources, partials, tables, constants, base, first, end = arrays
    column = tl.arange(0, WIDTH)[None, :]
    low += program * TILE * EVERY
    while low < high:
        place = low + tl.arange(0, TILE)[:, None] * EVERY
        entry, live = entries + place.to(tl.int64) * RUN, place < high
        start, length = tl.load(entry, live, other=0), tl.load(entry + 1, live, other=0)
        index, row = tl.load(entry + 2, live, other=0), tl.load(entry + 3, live, other=0).to(tl.uint32).to(tl.int64)
        table, own = tables + index * TABLE, constants + index * CONSTANTS
        live = (length > 0) & (first <= start) & (start < end) & (tl.load(own) != 0)
        mask = live & (column < DIM)
        if TASK != _SUM_CHUNK:
            fetched = FETCH(table, base, row if slots is None else tl.load(slots + start, live), column, live, mask)
        length = tl.where(live, tl.cdiv(length, CHUNK) if TASK == _APPLY_CHUNKS else tl.minimum(length, CHUNK), 0)
        total, done, longest = tl.zeros([TILE, WIDTH], tl.float32), 0, tl.max(length)
        while done < longest:
            for k in tl.static_range(UNROLL):
                more = done + k < length
                if TASK == _APPLY_CHUNKS:
                    source = chunk_slot(start, done + k).to(tl.int64) * DIM
                    total += tl.load(partials + source + column, more & (column < DIM), other=0.0)
                else:
                    source = across(values + tl.load(sources + start + done + k, more), column, ALIGN)
                    term = tl.load(source, more & (column < DIM), other=0.0).to(tl.float32)
                    if factors is not None:
                        term *= tl.load(factors + start + done + k, more, other=0.0)
                    total += term
            done += UNROLL
        if TASK == _SUM_CHUNK:
            tl.store(partials + place.to(tl.int64) * DIM + column, total, mask)
        else:
            FINISH(fetched, table, own, row, column, mask, total)
        low += programs * TILE * EVERY
