"""Where a GPU cache keeps a row: in one of the `WAYS` slots of the set that its key hashes to.

A pool's directory is `PLANES` arrays with an int64 per slot: its key or -1, the number of the last claim that used it,
how many claims have, and whether it is dirty.
"""

import triton
import triton.language as tl

from embank.kernels import arrays
from embank.kernels.gpu.common import CACHE_KEY, DIRECTORY, SETS, TABLE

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
    slot, entry, plane = find(table, tl.load(table + CACHE_KEY, live, other=0) + row, live)
    if TO_WRITE:
        tl.store(entry + DIRTY * plane, 1, slot >= 0)
    return slot
