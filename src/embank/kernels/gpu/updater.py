"""Launches the update kernels: for a step, and for the gradient's norm and sums."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import Gradient
from embank.kernels.gpu import update
from embank.kernels.gpu.common import Tile, alignment, blocks
from embank.kernels.gpu.plans import Keys
from embank.kernels.gpu.rules import RowFunctions, Uses, row_functions, table_function
from embank.kernels.gpu.runs import BINS, CHUNK, SHORT, sum_per_table
from embank.kernels.gpu.sorting import Arranged, arrange
from embank.kernels.gpu.streams import OnDevice, Upload
from embank.kernels.rules import GRADIENT, SQUARE, Program

if TYPE_CHECKING:
    from embank.kernels.gpu import GpuBackend

_PROGRAMS = 16_384  # per list: a few times what a large GPU runs at once
_PARTS = 64  # programs that sum one table's squares


def functions_for(program: Program, tables: np.ndarray, exact: bool = False) -> RowFunctions:
    """The rule for `TABLE` records that have the same dim, and so the same strides."""
    strides = tables["strides"][0].tolist()
    aligns = (alignment(tables["columns"][:, column], stride) for column, stride in enumerate(strides))
    uses = Uses(*(bool(tables[field].any()) for field in Uses._fields))
    return row_functions(program, tuple(strides), tuple(aligns), uses, exact)


def detached(tables: np.ndarray) -> np.ndarray:
    """A copy of `TABLE` records on which a rule counts no step, sees no cache and records no change."""
    tables = tables.copy()
    tables["step"] = tables["sets"] = tables["changed"] = 0
    return tables


def settle(
    program: Program, count: int, tables: Tensor, members: Tensor, skip: Tensor | None, status: Tensor | None
) -> Tensor:
    """Counts a step for the tables that are `members`, and gives their rule's constants for it."""
    function, width = table_function(program)
    constants = torch.empty(count, width, dtype=torch.float32, device=tables.device)
    update.prepare(count, (tables, members, constants, skip, status), (), function, width, warps=1)
    return constants


class _Pass(NamedTuple):
    """The tables that share one program."""

    program: Program
    members: Tensor
    groups: list[tuple[int, RowFunctions]]


class GpuUpdater:
    """Applies each table's program. `records` replaces the tables' own, to send the results elsewhere."""

    def __init__(
        self, backend: "GpuBackend", keys: Keys, programs: Sequence[Program | None], records: np.ndarray | None = None
    ) -> None:
        self._backend, self._keys = backend, keys
        self._tables = frozenset(index for index, program in enumerate(programs) if program)
        records = keys.records if records is None else records
        distinct = list({id(program): program for program in programs if program}.values())
        masks = [np.array([program is wanted for program in programs], np.int64) for wanted in distinct]
        self._upload = Upload(backend.device, records, *masks)
        self._passes = []
        for program, mask, members in zip(distinct, masks, self._upload.parts[1:], strict=True):
            chosen = [group.members[mask[group.members] != 0] for group in keys.groups]
            groups = [(n, functions_for(program, records[own])) for n, own in enumerate(chosen) if len(own)]
            self._passes.append(_Pass(program, members, groups))

    def __call__(self, gradients: Sequence[Gradient], skip: Tensor | None = None, base: int = 0) -> None:
        backend = self._backend
        with OnDevice(backend.streams, self._keys.upload, self._upload) as here:
            if not base:  # a step, and not the sum over the copies that `inverse` made
                backend.sort_early = len(gradients) == 1
            self.run(arrange(self._keys, gradients, self._tables, here), skip, backend.faults.status, base, None)

    def run(
        self, arranged: Arranged | None, skip: Tensor | None, status: Tensor | None, base: int, slots: Tensor | None
    ) -> None:
        tables = self._upload.parts[0]
        for program, members, groups in self._passes:
            constants = settle(program, self._keys.count, tables, members, skip, status)
            for number, functions in groups if arranged else ():
                assert arranged
                self._launch(arranged, number, functions, constants, base, slots)

    def _launch(
        self,
        arranged: Arranged,
        number: int,
        functions: RowFunctions,
        constants: Tensor,
        base: int,
        slots: Tensor | None,
    ) -> None:
        groups, ((keys, sources, factors), *lists) = self._keys.groups, arranged.runs
        count, dim = keys.numel(), groups[number].dim
        short = Tile.of(dim, 8, 1)
        long = Tile.of(dim, 4, short.warps)
        chunks = 2 * blocks(count, CHUNK.value)
        partials = torch.empty(chunks * dim, dtype=torch.float32, device=keys.device)
        for_chunks, for_long, for_short, for_hot = (
            min(_PROGRAMS, blocks(most, tile.rows))
            for most, tile in ((chunks, long), (count // SHORT.value + 1, long), (count, short), (chunks // 2, long))
        )
        arrays = arranged.values, sources, factors, partials, slots, self._upload.parts[0], constants, *lists
        integers = base, number, len(groups), for_chunks, for_long
        in_flight = 8 if long.width <= 2048 else 2  # gradients of a long run; a very wide row lacks the registers
        shape = *functions, constants.shape[1], dim, arranged.align, short.width, short.rows, 2, long.rows, in_flight
        update.update(for_chunks + for_long + for_short, arrays, integers, *shape, False, warps=long.warps)
        if count > CHUNK.value:
            update.update(for_hot, arrays, integers, *shape, True, warps=long.warps)


class Squarer(GpuUpdater):
    """Measures the gradient with the update's own kernels."""

    def __init__(self, backend: "GpuBackend", keys: Keys) -> None:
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
            if arranged := arrange(keys, gradients, tables, here):
                count = len(in_order := arranged.runs.occurrences.keys)
                squares = torch.zeros(count, dtype=torch.float32, device=device)
                self.run(arranged, None, None, squares.data_ptr(), torch.arange(count, device=device))
                starts = torch.searchsorted(in_order, keys.first_keys.to(keys.dtype), out_int32=True)
                sum_per_table(beyond.numel(), (squares, starts, keys.ranked, bins, beyond), (), _PARTS, 128)
        return (bins * self._units).sum(1) + beyond.sum(1)


def per_row_sums(
    backend: "GpuBackend", keys: Keys, gradients: Sequence[Gradient], tables: frozenset[int]
) -> dict[int, tuple[Tensor, Tensor]]:
    """Waits for the device, since the results' sizes depend on the ids."""
    records, result = detached(keys.records), {}
    with OnDevice(backend.streams, keys.upload) as here:
        arranged = arrange(keys, gradients, tables, here)
        in_order = arranged.runs.occurrences.keys if arranged else keys.first_keys[:0]
        distinct, slots = in_order.unique_consecutive(return_inverse=True)
        bounds = torch.searchsorted(distinct, keys.first_keys.to(distinct.dtype)).tolist()
        for rank, table in enumerate(keys.order.tolist()):
            if table in tables:
                dim, rows = int(records["dim"][table]), distinct[bounds[rank] : bounds[rank + 1]].long()
                values = torch.zeros(len(rows), dim, dtype=torch.float32, device=backend.device)
                result[table] = rows - int(records["backend"][table]), values
                # Slots count through all tables.
                records["columns"][table, 0], records["strides"][table, 0] = (
                    values.data_ptr() - bounds[rank] * 4 * dim,
                    4 * dim,
                )
        programs = [GRADIENT if table in tables else None for table in range(keys.count)]
        GpuUpdater(backend, keys, programs, records).run(arranged, None, None, 0, slots)
    return result
