"""Starts the rows that have new owners afresh. Only the device knows how many there are."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl

from embank.kernels import arrays
from embank.kernels.gpu.common import CACHED, COLUMNS, DIM, MAP, OPTIONS, STRIDES, TABLE, Kernel, Tile
from embank.kernels.gpu.directory import slot_of
from embank.kernels.gpu.learning import LISTED, STARTED, TAKEN
from embank.kernels.gpu.row_index import DYNAMIC, KIND, OWNERS
from embank.kernels.gpu.streams import OnDevice, Streams, Upload
from embank.kernels.gpu.updater import functions_for, settle
from embank.kernels.rules import Program

_PROGRAMS, _LEAST_PROGRAMS = 2048, 64  # in a launch, and for each table
_COLUMN_COUNT = tl.constexpr(arrays.MAX_COLUMNS)


class GpuRestarter:
    """`Backend.restarter` on a GPU. Tables with the same program, dim and caching share a launch."""

    def __init__(self, streams: Streams, tables: np.ndarray, programs: Sequence[Program]) -> None:
        tables, alike = tables.copy(), defaultdict(list)
        tables["step"] = tables["changed"] = 0
        for index, (table, program) in enumerate(zip(tables, programs, strict=True)):
            alike[program, int(table["dim"]), bool(table["sets"])].append(index)
        parts = [tables[members] for members in alike.values()]
        self._streams, self._upload = streams, Upload(streams.device, tables, np.ones(len(tables), np.int64), *parts)
        self._count, self._launches = len(tables), list[Any]()
        with OnDevice(streams, self._upload):
            for (program, dim, cached), own, there in zip(alike, parts, self._upload.parts[2:], strict=True):
                constants = settle(program, len(own), there, self._upload.parts[1], None, None)
                tile, each = Tile.of(dim, 16, 4), max(_LEAST_PROGRAMS, _PROGRAMS // len(own))
                shape = *functions_for(program, own, exact=True), constants.shape[1], cached, tile.rows, tile.width
                launch = partial(restart, each * len(own), (there, constants), (each,), *shape, warps=tile.warps)
                self._launches.append(launch)

    def __call__(self) -> None:
        with OnDevice(self._streams, self._upload):
            for launch in self._launches:
                launch()
            mark_started(self._count, (self._upload.parts[0],), (), warps=1)


@partial(Kernel, enable_fp_fusion=False)  # so that first values have the same bits as on a CPU
def restart(
    tables: tl.tensor,
    constants: tl.tensor,
    programs: tl.int32,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    CONSTANTS: tl.constexpr,
    IS_CACHED: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each table has `programs`, which stride over its list."""
    which, column = tl.program_id(0) // programs, tl.arange(0, WIDTH)[None, :]
    table = tables + which * TABLE
    record = tl.load(table + MAP).to(tl.pointer_type(tl.int64))
    low, end = tl.load(record + STARTED) + tl.program_id(0) % programs * TILE, tl.load(record + TAKEN)
    while low < end:
        at = low + tl.arange(0, TILE)[:, None]
        live, same, wide = at < end, tl.zeros_like(at), tl.load(record + KIND) == DYNAMIC
        row = tl.load(tl.load(record + LISTED).to(tl.pointer_type(tl.int32)) + at, live, other=0).to(tl.int64)
        owners, mask = tl.load(record + OWNERS), live & (column < tl.load(table + DIM))
        owner = tl.load(owners.to(tl.pointer_type(tl.int64)) + row, live & wide, other=0)
        owner += tl.load(owners.to(tl.pointer_type(tl.int32)) + row, live & ~wide, other=0)
        fetched = FETCH(table + same, 0, row, column, live, mask)
        FINISH(fetched, table + same, constants + which * CONSTANTS + same, owner, column, mask, 0.0)
        starts = table + COLUMNS + same
        if IS_CACHED:
            slot = slot_of(table + same, row, live, False)
            starts, row = table + tl.where(slot < 0, COLUMNS, CACHED), tl.where(slot < 0, row, slot)
        options = tl.load(table + OPTIONS).to(tl.pointer_type(tl.float64))
        for state in tl.static_range(1, _COLUMN_COUNT):
            stride = tl.load(table + STRIDES + state)
            if stride > 0:
                first = (tl.load(starts + state) + row * stride).to(tl.pointer_type(tl.float32))
                tl.store(first + column, tl.load(options + 1 + state).to(tl.float32), live & (4 * column < stride))
        low += programs * TILE


@Kernel
def mark_started(tables: tl.tensor) -> None:
    record = tl.load(tables + tl.program_id(0) * TABLE + MAP).to(tl.pointer_type(tl.int64))
    tl.store(record + STARTED, tl.load(record + TAKEN))
