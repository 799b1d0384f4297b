"""Finds the row of any int64 id.

A cell holds just a row, or -1, and a search compares that row's owner. So one 32-bit atomic inserts it, and the cell
of a row that was freed is harmless: such cells stay until they are many. Their order shows in no result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from embank.kernels import maps
from embank.kernels.gpu.common import NO_ROW, Kernel, blocks, place_in
from embank.kernels.gpu.streams import OnDevice, Streams

KIND, MAP_ROWS, OWNERS, INDEX, STATES = (place_in(maps.MAP, n) for n in ("kind", "rows", "owners", "index", "states"))
DYNAMIC, FREE = tl.constexpr(maps.DYNAMIC), tl.constexpr(maps.FREE)

_CELLS = tl.constexpr(3)  # per row. At most half are filled
_BLOCK = 128


class GpuRowIndex:
    def __init__(self, owners: Tensor, states: Tensor, streams: Streams) -> None:
        self._owners, self._states, self._streams = owners, states, streams
        self._cells = torch.empty(_CELLS.value * len(owners), dtype=torch.int32, device=owners.device)
        self.address, self.nbytes = self._cells.data_ptr(), self._cells.nbytes
        self.clear()

    def clear(self) -> None:
        self._cells.fill_(-1)
        self._stale = 0

    def put(self, rows: Tensor, ids: Tensor) -> None:
        if count := len(rows):
            with OnDevice(self._streams):
                arrays = self._cells, rows.contiguous(), ids.contiguous()
                put_rows(blocks(count, _BLOCK), arrays, (count, len(self._owners)), _BLOCK)

    def remove(self, rows: Tensor, ids: Tensor) -> None:
        self._stale += len(rows)
        if self._stale > len(self._owners) // 2:
            self.clear()
            rows = self._states.nonzero()[:, 0]
            self.put(rows, self._owners[rows])


@triton.jit
def spread(key: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A number below `size` that depends on all of `key`. It is the same as on a CPU."""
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
    """For a hashed or a dynamic map."""
    rows = tl.load(record + MAP_ROWS, live, other=1)
    live &= tl.load(record + KIND, live, other=0) == DYNAMIC
    cells, owners = array_of(record, INDEX, tl.int32, live), array_of(record, OWNERS, tl.int64, live)
    states, cell = array_of(record, STATES, tl.int8, live), spread(key, tl.where(live, rows * _CELLS, rows))
    row = tl.where(live, NO_ROW, cell)
    while tl.max(live.to(tl.int32)) > 0:
        held = tl.load(cells + cell, live, other=-1)
        live &= held >= 0
        hit = live & (tl.load(owners + held, live, other=0) == key) & (tl.load(states + held, live, other=0) != FREE)
        row, live, cell = tl.where(hit, held, row), live & ~hit, next_cell(cell, rows * _CELLS)
    return row


@triton.jit
def insert(cells: tl.tensor, rows: tl.tensor, key: tl.tensor, row: tl.tensor) -> None:
    """Where `row` is not negative. A cell keeps the greatest row that comes, and passes the other on."""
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
