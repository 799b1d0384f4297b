"""Copies rows between host memory and a cache's slots.

This is the one kernel of a fetch that waits for the link to the host. It runs beside the model for milliseconds, so it
must stay small: a program is one warp with one row, and all its addresses are scalars.
"""

import triton
import triton.language as tl

from embank.kernels import arrays
from embank.kernels.gpu.common import CACHED, COLUMNS, STRIDES, Kernel
from embank.kernels.gpu.directory import ID_MASK, table_of

MOVE = tl.constexpr(3)  # words of a listed move: the slot, the key to fetch and the key to write back, each or else -1
_COLUMN_COUNT = tl.constexpr(arrays.MAX_COLUMNS)


@triton.jit
def note_move(
    moves: tl.tensor, at: tl.tensor, slot: tl.tensor, coming: tl.tensor, leaving: tl.tensor, live: tl.tensor
) -> None:
    tl.store(moves + at * MOVE, slot, live)
    tl.store(moves + at * MOVE + 1, coming, live)
    tl.store(moves + at * MOVE + 2, leaving, live)


@Kernel
def move(moves: tl.tensor, length: tl.tensor, tables: tl.tensor, traffic: tl.tensor) -> None:
    """Carries out the first `length` moves, and adds the bytes read and written to `traffic`."""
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
            size = tl.load(either + STRIDES + column, column < _COLUMN_COUNT, other=0)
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
