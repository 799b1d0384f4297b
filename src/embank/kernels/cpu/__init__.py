"""The CPU back end: Numba kernels on PyTorch's thread pool. Each dim and dtype gets its own inner loop."""

import threading
from array import array
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from embank.kernels import Updater
from embank.kernels.arrays import Fault, Gradient, Layout, Problem
from embank.kernels.cpu import memory
from embank.kernels.cpu.calls import Arrays, call_fields
from embank.kernels.cpu.faults import first_fault
from embank.kernels.cpu.fill import fill_kernel, fill_table
from embank.kernels.cpu.jit import entry
from embank.kernels.cpu.lookup import BAD_OFFSETS, pool_kernel, read_rows, weight_gradient_kernel
from embank.kernels.cpu.threads import thread_count
from embank.kernels.cpu.update import apply_kernel, count_ids, update
from embank.kernels.rules import GRADIENT, SQUARE, Program
from embank.table import DTYPES


class CpuBackend:
    allocate = staticmethod(memory.allocate)
    upload = staticmethod(torch.from_numpy)

    def __init__(self, features: int) -> None:
        self.empty = memory.Outputs().empty
        self.skip_counts = np.zeros(features, np.int64)
        self.faults: dict[int, Fault] = {}  # by thread

    def fill(self, tables: np.ndarray, program: Program) -> None:
        for index in range(len(tables)):
            entry(fill_table)(tables[index:].ctypes.data, fill_kernel(program), thread_count())

    def bind(self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None) -> "CpuTables":
        return CpuTables(self, tables, dtype, on_bad_id)

    def take_fault(self, wait: bool = False) -> Fault | None:
        return self.faults.pop(threading.get_ident(), None) if self.faults else None

    def skipped(self) -> list[int]:
        return self.skip_counts.tolist()


class _Kernels:
    """`TABLE` records with a kernel each."""

    def __init__(self, tables: np.ndarray, kernels: Sequence[int]) -> None:
        self.records = tables.copy()
        self.records["backend"] = kernels
        self.address = self.records.ctypes.data


class CpuTables:
    def __init__(self, backend: CpuBackend, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None) -> None:
        self.backend, self._tables, self._on_bad_id = backend, tables, on_bad_id
        self._kinds = list(zip(tables["dim"].tolist(), tables["dtype"].tolist(), strict=True))
        self._pool = _Kernels(tables, [pool_kernel(*kind, DTYPES.index(dtype)) for kind in self._kinds])
        self._skip_counts = 0 if on_bad_id else backend.skip_counts.ctypes.data
        self._read_rows = entry(read_rows)

    def lookup(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        keep: bool,
        base: int = 0,
    ) -> Arrays:
        batch = (self.keep if keep else self._arrays)(layout, ids, offsets, weights)
        call = array("q", call_fields(batch, out))
        bad = self._read_rows(call.buffer_info()[0], self._pool.address, base, self._skip_counts, thread_count())
        if bad == BAD_OFFSETS or (bad and self._on_bad_id):
            fault = first_fault(layout, self._tables["rows"], batch.ids, batch.offsets, self._on_bad_id)
            self.backend.faults[threading.get_ident()] = fault
        return batch

    def keep(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Arrays:
        return self._arrays(layout, ids.clone(), offsets.clone(), None if weights is None else weights.clone())

    def _arrays(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Arrays:
        return Arrays(layout, ids, offsets, weights, not self._on_bad_id)

    def weight_gradient(self, batch: Arrays, values: Tensor) -> Tensor:
        result, values = torch.zeros_like(batch.ids, dtype=torch.float32), values.float()
        call = array("q", call_fields(batch._replace(weights=result), values))
        self._read_rows(call.buffer_info()[0], self._dot.address, 0, 0, thread_count())
        return result

    @cached_property
    def _dot(self) -> _Kernels:
        return _Kernels(self._tables, [weight_gradient_kernel(*kind) for kind in self._kinds])

    def updater(self, programs: Sequence[Program | None]) -> Updater:
        chosen = frozenset(index for index, program in enumerate(programs) if program)
        return partial(_update, self._appliers(programs), chosen)

    def _appliers(self, programs: Sequence[Program | None]) -> _Kernels:
        pairs = zip(programs, self._kinds, strict=True)
        return _Kernels(self._tables, [apply_kernel(program, dim) if program else 0 for program, (dim, _) in pairs])

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        tables = frozenset().union(*(gradient.tables for gradient in gradients))
        totals = np.zeros(len(self._kinds))
        for table, (_, squares) in self._per_row(gradients, tables, SQUARE).items():
            # Rows come in an order that depends on the threads. Floats that share an exponent add up exactly.
            values = squares.numpy().ravel()
            totals[table] = np.bincount(values.view(np.uint32) >> 23, values, 512).sum()
        return torch.from_numpy(totals)

    def sums(self, gradients: Sequence[Gradient], tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        result = {}
        for table, (rows, values) in self._per_row(gradients, tables, GRADIENT).items():
            rows, order = rows.sort()
            used = rows >= 0
            result[table] = rows[used], values[order[used]]
        return result

    def _per_row(
        self, gradients: Sequence[Gradient], tables: frozenset[int], program: Program
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """Runs a program with one result on a fresh column. Gives its rows (-1 where unused) and values."""
        kernels = self._appliers([program if index in tables else None for index in range(len(self._kinds))])
        calls, counts = _Calls(gradients, tables, len(self._kinds)), np.zeros(len(self._kinds), np.int64)
        entry(count_ids)(calls.address, calls.count, counts.ctypes.data, 8)
        ((column, per_row, _),) = program.stores
        records, result = kernels.records, {}
        records["step"] = 0
        for table in tables:
            # One spare entry, since an empty tensor has no address.
            count, width = int(counts[table]) + 1, 1 if per_row else self._kinds[table][0]
            rows, values = np.full(count, -1), np.zeros((count, width), np.float32)
            result[table] = seen, found = torch.from_numpy(rows), torch.from_numpy(values)
            records["seen"][table] = seen.data_ptr()
            records["columns"][table, column], records["strides"][table, column] = found.data_ptr(), 4 * width
        calls.run(kernels, 0)
        return result


class _Calls:
    """`CALL` records for the gradients of some tables. It keeps alive what they point to."""

    __slots__ = ("_held", "_records", "address", "count")

    def __init__(self, gradients: Sequence[Gradient], tables: frozenset[int], table_count: int) -> None:
        self._records, self._held = array("q"), list[object]()
        for gradient in gradients:
            values, live = gradient.values.float(), 0
            if gradient.tables is not tables and not tables <= gradient.tables:
                mask = array("b", [index in gradient.tables for index in range(table_count)])
                self._held.append(mask)
                live = mask.buffer_info()[0]
            self._held.append(values)
            scales = 0 if gradient.scales is None else gradient.scales.data_ptr()
            self._records.extend(call_fields(gradient.batch, values, scales, live))
        self.address, self.count = self._records.buffer_info()[0], len(gradients)

    def run(self, kernels: _Kernels, base: int) -> None:
        if entry(update)(self.address, self.count, kernels.address, len(kernels.records), base, thread_count()):
            raise MemoryError("out of memory while grouping gradients; some rows may have been updated")


def _update(
    kernels: _Kernels, tables: frozenset[int], gradients: Sequence[Gradient], skip: Tensor | None = None, base: int = 0
) -> None:
    if skip is None or not skip.item():
        _Calls(gradients, tables, len(kernels.records)).run(kernels, base)
