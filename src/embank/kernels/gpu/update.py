"""The kernels that write rows, and their launchers: the fused optimizer step, gradient norms, and initialization.

Each run's gradient is summed in order, and then its rule is applied. No float is added atomically.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embank.kernels.arrays import Gradient
from embank.kernels.gpu.common import DIM as DIM_FIELD
from embank.kernels.gpu.common import ROWS, STEP, TABLE, Kernel, Tile, alignment, blocks, row_pointers
from embank.kernels.gpu.rules import RowFunctions, UsedFields, row_functions, table_function
from embank.kernels.gpu.sorting import (
    BINS,
    CHUNK,
    RUN,
    SHORT,
    SortedGradients,
    SortKeys,
    chunk_slot,
    sort_gradients,
    sum_per_table,
)
from embank.kernels.gpu.streams import OnDevice, Upload
from embank.kernels.rules import GRADIENT, SQUARE, Program

# What a program does with the entries of a list.
_APPLY, _SUM_CHUNK, _APPLY_CHUNKS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@Kernel
def prepare(
    tables: tl.tensor,
    members: tl.tensor,
    constants: tl.tensor,
    skip: tl.tensor,
    status: tl.tensor,
    COMPUTE_CONSTANTS: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """Decides whether each table is updated. If so, it counts the step and computes the rule's constants."""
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
        COMPUTE_CONSTANTS(table, step, own)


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
                    source = row_pointers(values + tl.load(sources + start + done + k, more), column, ALIGN)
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


if TYPE_CHECKING:
    from embank.kernels.gpu import GpuBackend

_PROGRAMS = 16_384  # per list: a few times what a large GPU runs at once
_PARTS = 64  # programs that sum one table's squares


def functions_for(program: Program, tables: np.ndarray, exact: bool = False) -> RowFunctions:
    """Returns the rule's functions for `TABLE` records that have the same dim, and so the same strides."""
    strides = tables["strides"][0].tolist()
    aligns = (alignment(tables["columns"][:, column], stride) for column, stride in enumerate(strides))
    uses = UsedFields(*(bool(tables[field].any()) for field in UsedFields._fields))
    return row_functions(program, tuple(strides), tuple(aligns), uses, exact)


def detached(tables: np.ndarray) -> np.ndarray:
    """A copy of `TABLE` records on which a rule counts no step, sees no cache and records no change."""
    tables = tables.copy()
    tables["step"] = tables["sets"] = tables["changed"] = 0
    return tables


def prepare_step(
    program: Program, count: int, tables: Tensor, members: Tensor, skip: Tensor | None, status: Tensor | None
) -> Tensor:
    """Counts a step for the tables that are `members`, and returns their rule's constants for it."""
    function, width = table_function(program)
    constants = torch.empty(count, width, dtype=torch.float32, device=tables.device)
    prepare(count, (tables, members, constants, skip, status), (), function, width, warps=1)
    return constants


class _RuleTables(NamedTuple):
    """The tables that share one program."""

    program: Program
    members: Tensor
    groups: list[tuple[int, RowFunctions]]


class GpuUpdater:
    """`Updater` on a GPU. `records` replaces the tables' own, to send the results elsewhere."""

    def __init__(
        self,
        backend: "GpuBackend",
        keys: SortKeys,
        programs: Sequence[Program | None],
        records: np.ndarray | None = None,
    ) -> None:
        self._backend, self._keys = backend, keys
        self._tables = frozenset(index for index, program in enumerate(programs) if program)
        records = keys.records if records is None else records
        distinct = list({id(program): program for program in programs if program}.values())
        masks = [np.array([program is wanted for program in programs], np.int64) for wanted in distinct]
        self._upload = Upload(backend.device, records, *masks)
        self._rules = []
        for program, mask, members in zip(distinct, masks, self._upload.parts[1:], strict=True):
            chosen = [group.members[mask[group.members] != 0] for group in keys.groups]
            groups = [(n, functions_for(program, records[own])) for n, own in enumerate(chosen) if len(own)]
            self._rules.append(_RuleTables(program, members, groups))

    def __call__(self, gradients: Sequence[Gradient], skip: Tensor | None = None, base: int = 0) -> None:
        backend = self._backend
        with OnDevice(backend.streams, self._keys.upload, self._upload) as here:
            if not base:  # a step, and not the sum over the copies that `inverse` made
                backend.sort_early = len(gradients) == 1
            self.run(
                sort_gradients(self._keys, gradients, self._tables, here), skip, backend.bad_input.status, base, None
            )

    def run(
        self,
        grouped: SortedGradients | None,
        skip: Tensor | None,
        status: Tensor | None,
        base: int,
        slots: Tensor | None,
    ) -> None:
        tables = self._upload.parts[0]
        for program, members, groups in self._rules:
            constants = prepare_step(program, self._keys.count, tables, members, skip, status)
            if grouped:
                for number, functions in groups:
                    self._launch(grouped, number, functions, constants, base, slots)

    def _launch(
        self,
        grouped: SortedGradients,
        number: int,
        functions: RowFunctions,
        constants: Tensor,
        base: int,
        slots: Tensor | None,
    ) -> None:
        groups = self._keys.groups
        (keys, sources, factors), *lists = grouped.runs
        count, dim = keys.numel(), groups[number].dim
        short = Tile.of(dim, 8, 1)
        long = Tile.of(dim, 4, short.warps)
        chunks = 2 * blocks(count, CHUNK.value)
        partials = torch.empty(chunks * dim, dtype=torch.float32, device=keys.device)
        for_chunks, for_long, for_short, for_hot = (
            min(_PROGRAMS, blocks(most, tile.rows))
            for most, tile in ((chunks, long), (count // SHORT.value + 1, long), (count, short), (chunks // 2, long))
        )
        arrays = grouped.values, sources, factors, partials, slots, self._upload.parts[0], constants, *lists
        integers = base, number, len(groups), for_chunks, for_long
        in_flight = 8 if long.width <= 2048 else 2  # gradients of a long run; a very wide row lacks the registers
        shape = *functions, constants.shape[1], dim, grouped.align, short.width, short.rows, 2, long.rows, in_flight
        update(for_chunks + for_long + for_short, arrays, integers, *shape, False, warps=long.warps)
        if count > CHUNK.value:
            update(for_hot, arrays, integers, *shape, True, warps=long.warps)


class NormKernels(GpuUpdater):
    """An updater that computes the gradients' squared norms in place of changing rows."""

    def __init__(self, backend: "GpuBackend", keys: SortKeys) -> None:
        records = detached(keys.records)
        records["columns"], records["strides"] = 0, 4
        super().__init__(backend, keys, [SQUARE] * keys.count, records)
        self._units = backend.upload(2.0 ** (8 * np.arange(BINS.value) - 150)).view(torch.float64)

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        keys, device = self._keys, self._backend.device
        tables = frozenset[int]().union(*(gradient.tables for gradient in gradients))
        bins = torch.zeros(keys.count, BINS.value, dtype=torch.int64, device=device)
        beyond = torch.zeros(keys.count, _PARTS, dtype=torch.float32, device=device)
        with OnDevice(self._backend.streams, keys.upload, self._upload) as here:
            if grouped := sort_gradients(keys, gradients, tables, here):
                in_order = grouped.runs.occurrences.keys
                count = len(in_order)
                squares = torch.zeros(count, dtype=torch.float32, device=device)
                self.run(grouped, None, None, squares.data_ptr(), torch.arange(count, device=device))
                starts = torch.searchsorted(in_order, keys.first_keys.to(keys.dtype), out_int32=True)
                sum_per_table(beyond.numel(), (squares, starts, keys.ranked, bins, beyond), (), _PARTS, 128)
        return (bins * self._units).sum(1) + beyond.sum(1)


def per_row_sums(
    backend: "GpuBackend", keys: SortKeys, gradients: Sequence[Gradient], tables: frozenset[int]
) -> dict[int, tuple[Tensor, Tensor]]:
    """`Kernels.sums` on a GPU. It synchronizes, since the results' sizes depend on the ids."""
    records, result = detached(keys.records), {}
    with OnDevice(backend.streams, keys.upload) as here:
        grouped = sort_gradients(keys, gradients, tables, here)
        in_order = grouped.runs.occurrences.keys if grouped else keys.first_keys[:0]
        distinct, slots = in_order.unique_consecutive(return_inverse=True)
        bounds = torch.searchsorted(distinct, keys.first_keys.to(distinct.dtype)).tolist()
        for rank, table in enumerate(keys.order.tolist()):
            if table in tables:
                dim, rows = int(records["dim"][table]), distinct[bounds[rank] : bounds[rank + 1]].long()
                values = torch.zeros(len(rows), dim, dtype=torch.float32, device=backend.device)
                result[table] = rows - int(records["backend"][table]), values
                # Slots count through all tables.
                records["columns"][table, 0] = values.data_ptr() - bounds[rank] * 4 * dim
                records["strides"][table, 0] = 4 * dim
        programs = [GRADIENT if table in tables else None for table in range(keys.count)]
        GpuUpdater(backend, keys, programs, records).run(grouped, None, None, 0, slots)
    return result
