"""The Python side of the CPU back end: it packs tensors' addresses into records, and calls the Numba kernels."""

import contextlib
import math
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import thread_count
from embank.kernels import Updater
from embank.kernels.arrays import ANY_ID, BadInput, Gradient, Layout, Problem, Shape, allocate_host, prefix_sums, zeros
from embank.kernels.cpu.index import CpuRowIndex, end_step, observe, remap_kernel
from embank.kernels.cpu.jit import entry
from embank.kernels.cpu.lookup import (
    BAD_OFFSETS,
    MARKED,
    NOTHING,
    OUTSIDE,
    pool_kernel,
    read_rows,
    weight_gradient_kernel,
)
from embank.kernels.cpu.update import apply_kernel, count_ids, fill, reinitializer, sum_exactly, update
from embank.kernels.huge_pages import HUGE_PAGES
from embank.kernels.rules import GRADIENT, SQUARE, Program
from embank.table import DTYPES

_RECYCLED_FROM = 1 << 20  # malloc recycles smaller blocks well by itself


class _OutputPool:
    """An allocator that reuses the memory of large, dead outputs, since fresh pages cost more than a lookup."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=2)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED_FROM:
            return torch.empty(*shape, dtype=dtype, device="cpu")
        block = self._take(size)
        part = block[:size]
        weakref.finalize(part, self._spare.append, block).atexit = False
        # Not a view, which autograd would refuse to let the caller change in place.
        return torch.from_numpy(part).view(dtype).view(shape).data

    def _take(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):  # no spare is left, or another thread took the last
            while True:
                block = self._spare.pop()
                if size <= len(block) <= 4 * size:
                    return block
        return zeros(size + size // 4)  # room for the next batch to be a little larger


class CpuBackend:
    """`Backend` on a CPU."""

    reaches_host = False
    upload = staticmethod(torch.from_numpy)
    reinitializer = staticmethod(reinitializer)

    def __init__(self, features: int) -> None:
        self.empty = _OutputPool().empty
        self.empty_rows = _OutputPool().empty  # a pool of its own, since the sizes differ
        self.skip_counts = np.zeros(features, np.int64)
        self.bad_inputs: dict[int, BadInput] = {}  # by thread

    def allocate(self, shapes: Sequence[Shape], on_host: bool = False) -> list[Tensor]:
        return allocate_host(shapes)

    def fill(self, tables: np.ndarray, program: Program) -> None:
        fill(tables, [program] * len(tables))

    def row_index(self, row_ids: Tensor, states: Tensor) -> CpuRowIndex:
        return CpuRowIndex(len(row_ids))

    def bind(
        self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object = None
    ) -> "CpuKernels":
        return CpuKernels(self, tables, dtype, on_bad_id, memory)

    def take_bad_input(self, wait: bool = False) -> BadInput | None:
        return self.bad_inputs.pop(threading.get_ident(), None) if self.bad_inputs else None

    def skipped(self) -> list[int]:
        return self.skip_counts.tolist()


class Arrays(NamedTuple):
    """A batch's tensors, as a CPU saves them for backward. `dropping` says which ids a mean leaves out."""

    layout: Layout
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    dropping: int


def call_fields(
    batch: tuple[Layout, Tensor, Tensor, Tensor | None, int], values: Tensor, scales: int = 0, live: int = 0
) -> tuple[int, ...]:
    """Returns the fields of a `CALL` record, in order. `batch` has those of `Arrays`."""
    layout, ids, offsets, weights, dropping = batch
    if layout.prepared is None:
        layout.prepared = layout.segments.ctypes.data
    return (
        layout.prepared,
        len(layout.segments),
        ids.data_ptr(),
        ids.dtype is torch.int64,
        ids.numel(),
        offsets.data_ptr(),
        offsets.dtype is torch.int64,
        layout.bags,
        0 if weights is None else weights.data_ptr(),
        dropping,
        values.data_ptr(),
        0 if values.is_contiguous() else values.stride(0),
        scales,
        live,
    )


class _TableRecords:
    """A copy of `TABLE` records, each with the address of its kernel in the field `backend`."""

    def __init__(self, tables: np.ndarray, kernels: Sequence[int] | np.ndarray) -> None:
        self.records = tables.copy()
        self.records["backend"] = kernels
        self.address = self.records.ctypes.data


class CpuKernels:
    """`Kernels` on a CPU."""

    def __init__(
        self, backend: CpuBackend, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object
    ) -> None:
        self.backend, self._tables, self._on_bad_id, self._memory = backend, tables, on_bad_id, memory
        self._kinds = list(zip(tables["dim"].tolist(), tables["dtype"].tolist(), strict=True))
        self._pool = _TableRecords(tables, [pool_kernel(*kind, DTYPES.index(dtype)) for kind in self._kinds])
        self._skip_counts = 0 if on_bad_id else backend.skip_counts.ctypes.data
        self._is_padded = bool(tables["padded"].any())
        self._dropping = NOTHING if on_bad_id else MARKED if tables["id_space"].any() else OUTSIDE
        if self._is_padded:
            self._dropping = MARKED
        self._read_rows = entry(read_rows)
        self._summaries: dict[int, _TableRecords] = {}

    def lookup(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        save: bool,
        base: int = 0,
        addresses: Tensor | None = None,
        private: bool = False,
    ) -> Arrays:
        batch = (self.save if save and not private else self._arrays)(layout, ids, offsets, weights)
        call = array("q", call_fields(batch, out))
        bad = self._read_rows(call.buffer_info()[0], self._pool.address, base, self._skip_counts, thread_count())
        if bad == BAD_OFFSETS or (bad and self._on_bad_id):
            self._report(batch, "rows")
        return batch._replace(dropping=NOTHING) if batch.dropping and not (bad or self._is_padded) else batch

    def rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor, check: bool = True) -> Tensor:
        batch = self._arrays(layout, ids, offsets, None)
        rows = self.backend.empty_rows(ids.shape, torch.int64)
        call = array("q", call_fields(batch, rows))
        bad = self._read_rows(call.buffer_info()[0], self._remap.address, 0, 0, thread_count())
        if check and (bad == BAD_OFFSETS or (bad and self._on_bad_id)):
            self._report(batch, "id_space")
        return rows

    def observe(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        rows: Tensor,
        copies: Tensor | None,
        chosen: Tensor,
        admits: bool,
    ) -> None:
        if admits:  # rows are given in the batch's order
            segments = layout.segments
            layout = Layout(segments[np.lexsort((segments["first_bag"], segments["table"]))], layout.bags, layout.shape)
        call = array("q", call_fields(self._arrays(layout, ids, offsets, None), rows))
        cells = torch.empty(2 * ids.numel() if admits else 0, dtype=torch.int32, device="cpu")
        arrays = chosen.data_ptr(), 0 if copies is None else copies.data_ptr(), cells.data_ptr()
        entry(observe)(call.buffer_info()[0], self._pool.address, len(self._tables), *arrays, thread_count())

    def end_step(self, chosen: Tensor) -> None:
        entry(end_step)(self._pool.address, len(self._tables), chosen.data_ptr())

    @cached_property
    def _remap(self) -> _TableRecords:
        return _TableRecords(self._tables, [remap_kernel()])

    def _report(self, batch: Arrays, limit: str) -> None:
        tables = self._tables
        padding = {int(table): tables["padding_id"][table] for table in np.flatnonzero(tables["padded"])}
        found = first_bad_input(batch.layout, tables[limit], batch.ids, batch.offsets, self._on_bad_id, padding)
        self.backend.bad_inputs[threading.get_ident()] = found

    def save(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Arrays:
        return self._arrays(layout, ids.clone(), offsets.clone(), None if weights is None else weights.clone())

    def _arrays(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Arrays:
        return Arrays(layout, ids, offsets, weights, self._dropping)

    def weight_gradient(self, batch: Arrays, values: Tensor) -> Tensor:
        result, values = torch.zeros_like(batch.ids, dtype=torch.float32), values.float()
        call = array("q", call_fields(batch._replace(weights=result), values))
        self._read_rows(call.buffer_info()[0], self._dot.address, 0, 0, thread_count())
        return result

    @cached_property
    def _dot(self) -> _TableRecords:
        return _TableRecords(self._tables, [weight_gradient_kernel(*kind) for kind in self._kinds])

    def updater(self, programs: Sequence[Program | None]) -> Updater:
        chosen = frozenset(index for index, program in enumerate(programs) if program)
        return partial(_update, self._appliers(programs), chosen)

    def _appliers(self, programs: Sequence[Program | None]) -> _TableRecords:
        pairs = zip(programs, self._kinds, strict=True)
        kernels = [apply_kernel(program, dim) if program else 0 for program, (dim, _) in pairs]
        return _TableRecords(self._tables, kernels)

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        tables = frozenset[int]().union(*(gradient.tables for gradient in gradients))
        _, squares, starts = self._per_row(gradients, tables, SQUARE, np.ones(len(self._kinds), np.int64))
        totals = np.zeros(len(self._kinds))
        entry(sum_exactly)(squares.ctypes.data, starts.ctypes.data, len(totals), totals.ctypes.data)
        return torch.from_numpy(totals)

    def sums(self, gradients: Sequence[Gradient], tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        dims, result, first = self._tables["dim"], {}, 0
        seen, values, starts = self._per_row(gradients, tables, GRADIENT, dims)
        for table, block in enumerate(np.split(values, starts[1:-1])):
            block = block.reshape(-1, dims[table])
            rows, first = seen[first : first + len(block)], first + len(block)
            if table in tables:
                order = rows.argsort()[np.count_nonzero(rows < 0) :]
                result[table] = torch.from_numpy(rows[order]), torch.from_numpy(block.take(order, 0))
        return result

    def _per_row(
        self, gradients: Sequence[Gradient], tables: frozenset[int], program: Program, widths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Runs a program whose one result, of `widths[table]` floats, goes to fresh memory with a slot per id.

        Returns each slot's row (-1 if it stayed unused), the results, and where each table's results start.
        """
        if id(program) not in self._summaries:
            self._summaries[id(program)] = self._appliers([program] * len(self._kinds))
        chosen, counts = np.zeros(len(widths), np.int64), np.zeros(len(widths), np.int64)
        chosen[list(tables)] = 1
        kernels = _TableRecords(self._tables, self._summaries[id(program)].records["backend"] * chosen)
        calls = _CallRecords(gradients, tables, len(widths))
        entry(count_ids)(calls.address, calls.count, counts.ctypes.data, 8)
        first_slots, starts = prefix_sums(counts * chosen), prefix_sums(counts * chosen * widths)
        seen, values = np.full(first_slots[-1], -1), np.zeros(starts[-1], np.float32)
        column, records = program.stores[0][0], kernels.records
        records["step"] = 0
        records["seen"] = seen.ctypes.data + 8 * first_slots[:-1]
        records["columns"][:, column] = values.ctypes.data + 4 * starts[:-1]
        records["strides"][:, column] = 4 * widths
        calls.run(kernels, 0)
        return seen, values, starts


class _CallRecords:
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

    def run(self, kernels: _TableRecords, base: int) -> None:
        if entry(update)(self.address, self.count, kernels.address, len(kernels.records), base, thread_count()):
            raise MemoryError("out of memory while grouping gradients; some rows may have been updated")


def _update(
    kernels: _TableRecords,
    tables: frozenset[int],
    gradients: Sequence[Gradient],
    skip: Tensor | None = None,
    base: int = 0,
) -> None:
    if skip is None or not skip.item():
        _CallRecords(gradients, tables, len(kernels.records)).run(kernels, base)
        HUGE_PAGES.updates += 1
        if HUGE_PAGES.updates >= HUGE_PAGES.due:
            HUGE_PAGES.collapse()


def first_bad_input(
    layout: Layout,
    rows: np.ndarray,
    ids: Tensor,
    offsets: Tensor,
    on_bad_id: Problem | None,
    padding_ids: Mapping[int, int] | None = None,
) -> BadInput:
    """Locates the bad id or offset in a batch that a kernel refused. Kernels only count them, which is faster."""
    values, bounds, segments = ids.numpy(), offsets.numpy(), layout.segments
    bad = (bounds < 0) | (bounds > len(values))
    bad[0] |= bounds[0] != 0
    bad[-1] |= bounds[-1] != len(values)
    bad[1:] |= bounds[1:] < bounds[:-1]
    if bad.any():
        at = int(bad.argmax())
        bag = max(at - 1, 0)
        holds_bag = (segments["first_bag"] <= bag) & (bag < segments["first_bag"] + segments["bags"])
        features = segments["feature"][holds_bag]
        return BadInput(Problem.OFFSET, int(features[0]) if len(features) else -1, at, int(bounds[at]))
    for segment in np.sort(segments, order="first_bag"):
        feature, first_bag = int(segment["feature"]), int(segment["first_bag"])
        first, end = int(bounds[first_bag]), int(bounds[first_bag + segment["bags"]])
        if segment["ids"] >= 0 and (first, end - first) != (segment["first_id"], segment["ids"]):
            return BadInput(Problem.ID_COUNT, feature, first, end - first)
        bad = (values[first:end] < 0) | (values[first:end] >= rows[segment["table"]])
        if padding_ids and segment["table"] in padding_ids:
            bad &= values[first:end] != padding_ids[segment["table"]]
        if on_bad_id and rows[segment["table"]] != ANY_ID and bad.any():
            at = first + int(bad.argmax())
            return BadInput(on_bad_id, feature, at, int(values[at]))
    raise RuntimeError("the batch was changed while it was being looked up")
