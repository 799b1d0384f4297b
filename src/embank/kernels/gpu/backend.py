"""The Python side of the GPU back end: it plans and launches the Triton kernels that read a batch."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import MEAN, SEGMENT, UNPOOLED, BadInput, Gradient, Layout, Problem, Shape
from embank.kernels.gpu import id_maps, lookup
from embank.kernels.gpu.common import BadInputReport, Tile, alignment, blocks, top_step
from embank.kernels.gpu.id_maps import GpuReinitializer, GpuRowIndex
from embank.kernels.gpu.sorting import GpuBatch, Occurrences, SortKeys, TableGroup, sort
from embank.kernels.gpu.streams import OnDevice, Streams, Upload, allocate_pinned
from embank.kernels.gpu.update import GpuUpdater, NormKernels, detached, fill, functions_for, per_row_sums, prepare_step
from embank.kernels.precisions import BITS
from embank.kernels.rules import Program


class GpuBackend:
    """`Backend` on a GPU."""

    reaches_host = True

    def __init__(self, device: torch.device, features: int) -> None:
        self.skip_counts = torch.zeros(features, dtype=torch.int64, device=device)
        self.device = self.skip_counts.device
        self.bad_input, self.streams = BadInputReport(self.device), Streams(self.device)
        self.sort_early = True  # unless the last step joined several batches, and so had to sort them again

    def allocate(self, shapes: Sequence[Shape], on_host: bool = False) -> list[Tensor]:
        if on_host and shapes:
            return allocate_pinned(shapes, self.device)
        return [self.empty(shape, dtype) for shape, dtype in shapes]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, array: np.ndarray) -> Tensor:
        return Upload(self.device, array).whole[: len(array)]

    def fill(self, tables: np.ndarray, program: Program) -> None:
        for index in range(len(tables)):
            table = detached(tables[index : index + 1])
            tile, upload = Tile.of(int(table["dim"][0]), 16, 4), Upload(self.device, table, np.ones(1, np.int64))
            with OnDevice(self.streams, upload):
                arrays = upload.parts[0], prepare_step(program, 1, upload.parts[0], upload.parts[1], None, None)
                constants = *functions_for(program, table, exact=True), tile.rows, tile.width
                fill(blocks(int(table["rows"][0]), tile.rows), arrays, (), *constants, warps=tile.warps)

    def reinitializer(self, tables: np.ndarray, programs: Sequence[Program]) -> GpuReinitializer:
        return GpuReinitializer(self.streams, tables, programs)

    def row_index(self, row_ids: Tensor, states: Tensor) -> GpuRowIndex:
        return GpuRowIndex(row_ids, states, self.streams)

    def bind(
        self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object = None
    ) -> "GpuKernels":
        return GpuKernels(self, tables, on_bad_id, memory)

    def take_bad_input(self, wait: bool = False) -> BadInput | None:
        return self.bad_input.take(wait)

    def skipped(self) -> list[int]:
        return self.skip_counts.tolist()


# Elements per thread, warps per program, and ids in flight per bag.
_LONG_BAGS = (8, 1, 4)
_SHORT_BAGS = (16, 1, 1)
_UNPOOLED = (16, 4, 0)


class Launch(NamedTuple):
    """One launch of `lookup`: a group's pooled, or unpooled, segments, as a range of `DeviceLayout.by_group`."""

    group: TableGroup
    unroll: int
    first: int
    end: int
    tile: Tile
    tiles: int | None  # None where only the device knows how many ids each segment has


class DeviceLayout:
    """A `Layout` uploaded to the device, with its launches. `sparse` tunes those for bags of about one id."""

    def __init__(self, layout: Layout, keys: SortKeys, device: torch.device, sparse: bool) -> None:
        segments = layout.segments
        by_bag = segments[np.lexsort((segments["bags"], segments["first_bag"]))]
        kinds = keys.group_of[by_bag["table"]] * 2 + (by_bag["pooling"] == UNPOOLED)
        order = kinds.argsort(kind="stable")
        by_group, first_tiles = by_bag[order], np.zeros(len(segments), np.int64)
        self.launches, first = [], 0
        for kind, count in enumerate(np.bincount(kinds).tolist()):
            if count:
                group, pooled = keys.groups[kind // 2], kind % 2 == 0
                *size, unroll = _UNPOOLED if not pooled else _SHORT_BAGS if sparse else _LONG_BAGS
                tile = Tile.of(max(group.dim, 8 // BITS[group.precision]), *size, group.vector)
                items = by_group["bags" if pooled else "ids"][first : first + count]
                ends = blocks(items, tile.rows).cumsum()
                first_tiles[first + 1 : first + count] = ends[:-1]
                tiles = None if items[0] < 0 else int(ends[-1])
                self.launches.append(Launch(group, unroll, first, first + count, tile, tiles))
                first += count
        # With no segment at all, offsets are still checked. A stand-in then gives the searches something to read.
        by_bag = by_bag if len(segments) else np.zeros(1, SEGMENT)
        self.upload = Upload(device, by_bag, by_bag["first_bag"], by_group, first_tiles)
        self.by_bag, self.first_bags, self.by_group, self.first_tiles = self.upload.parts
        self.count, pooled_bags = len(by_bag), by_bag["bags"][by_bag["pooling"] != UNPOOLED]
        self.bag_step = top_step(int(pooled_bags.max(initial=0)))
        self.has_mean, self.has_frozen = bool((by_bag["pooling"] == MEAN).any()), bool(by_bag["frozen"].any())
        self.align = alignment(by_bag["start"], by_bag["stride"])  # in elements
        self.spacing = layout.shape[1] if layout.shape[0] < 0 else 0  # where id i simply goes to row i


_BLOCK = 128  # ids for one program

_Batch = tuple[Tensor, Tensor, Tensor | None]  # ids, offsets and weights


class GpuKernels:
    """`Kernels` on a GPU."""

    def __init__(self, backend: GpuBackend, tables: np.ndarray, on_bad_id: Problem | None, memory: object) -> None:
        self.backend, self.keys, self._on_bad_id = backend, SortKeys(tables, backend.device), on_bad_id
        self._memory, self._is_padded = memory, bool(tables["padded"].any())
        backend.streams.share(self.keys.upload)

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
    ) -> GpuBatch | None:
        plan, streams = self._plan(layout, ids), self.backend.streams
        with OnDevice(streams, self.keys.upload, plan.upload, keep=offsets) as here:
            if save:
                streams.follow(here.stream)
            self._look_up(plan, ids, offsets, weights, out, base, addresses)
            if not save:
                self._inspect(plan, layout, (ids, offsets, weights), check=True)
                return None
            streams.switch()
            try:
                saved = self._save(plan, layout, (ids, offsets, weights), check=True)
                here.wait_for(streams.mark())  # from here on, the caller may overwrite the batch
                if self.backend.sort_early and ids.numel():
                    saved.runs, saved.sorted = sort(self.keys, saved.occurrences, plan.spacing), streams.mark()
            finally:
                streams.switch(here.stream)
            if here.capturing:  # the graph may end before the step
                here.wait_for(saved.sorted)
                saved.sorted = None
            return saved

    def rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor, check: bool = True) -> Tensor:
        plan, rows = self._plan(layout, ids), torch.empty_like(ids, dtype=torch.int64)
        with OnDevice(self.backend.streams, self.keys.upload, plan.upload):
            self._inspect(plan, layout, (ids, offsets, None), check, rows=rows)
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
        plan, tables, count = self._plan(layout, ids), self.keys.tables, ids.numel()
        if not count:
            return
        programs, new = blocks(count, _BLOCK), partial(torch.empty, device=ids.device)
        batch, segments = (ids, offsets, rows, copies), (plan.by_bag, plan.first_bags)
        integers = count, plan.count, top_step(plan.count)
        with OnDevice(self.backend.streams, self.keys.upload, plan.upload):
            missing = new(count, dtype=torch.int32) if admits else None
            arrays = *batch, missing, tables, chosen, *segments, self.backend.bad_input.status
            id_maps.count_uses(programs, arrays, integers, _BLOCK)
            if admits:
                leaders, firsts = new(count, dtype=torch.int32), new(count + 1, dtype=torch.int32)
                cells = new(2 * count, dtype=torch.int32).fill_(id_maps.NO_POSITION.value)
                id_maps.insert_positions(programs, (ids, missing, leaders, cells, tables), (count, 2 * count), _BLOCK)
                id_maps.find_leaders(programs, (ids, missing, leaders, cells, firsts), (count, 2 * count), _BLOCK)
                ranks = firsts.cumsum(0, dtype=torch.int32), new(plan.count + self.keys.count, dtype=torch.int64)
                reserving = offsets, *ranks, tables, chosen, plan.by_bag
                id_maps.reserve_rows(self.keys.count, reserving, integers[:2], 128, 2048, warps=16)
                id_maps.assign_rows(programs, (*batch, leaders, *ranks, tables, *segments), integers, _BLOCK)

    def end_step(self, chosen: Tensor) -> None:
        with OnDevice(self.backend.streams, self.keys.upload):
            id_maps.end_step(self.keys.count, (self.keys.tables, chosen), (), 4096, warps=16)

    def save(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> GpuBatch:
        plan = self._plan(layout, ids)
        with OnDevice(self.backend.streams, self.keys.upload, plan.upload):
            return self._save(plan, layout, (ids, offsets, weights), check=False)

    def weight_gradient(self, batch: GpuBatch, values: Tensor) -> Tensor:
        keys, (ids, sources, _) = self.keys, batch.occurrences
        values, result = values.contiguous(), torch.zeros_like(ids, dtype=torch.float32)
        align = alignment(values.data_ptr(), batch.align * values.itemsize)
        arrays = result, values, ids, sources, batch.bag_factors, keys.tables, keys.ranked, keys.first_keys
        if not ids.numel():
            return result
        with OnDevice(self.backend.streams, keys.upload):
            for group in keys.groups:
                rows, width, warps = Tile.of(group.dim, 16, 4)
                integers = ids.numel(), group.first_rank, group.end_rank, top_step(len(group.members))
                constants = *group.shape, group.cached, align, rows, width
                lookup.weight_gradient(blocks(ids.numel(), rows), arrays, integers, *constants, warps=warps)
        return result

    def updater(self, programs: Sequence[Program | None]) -> GpuUpdater:
        return GpuUpdater(self.backend, self.keys, programs)

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        return self._norms.squares(gradients)

    @cached_property
    def _norms(self) -> NormKernels:
        return NormKernels(self.backend, self.keys)

    def sums(self, gradients: Sequence[Gradient], tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        return per_row_sums(self.backend, self.keys, gradients, tables)

    def _plan(self, layout: Layout, ids: Tensor) -> DeviceLayout:
        plans = layout.prepared = layout.prepared or {}
        sparse = ids.numel() < 2 * layout.bags
        if sparse not in plans:
            plans[sparse] = DeviceLayout(layout, self.keys, self.backend.device, sparse)
        return plans[sparse]

    def _look_up(
        self,
        plan: DeviceLayout,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        base: int,
        addresses: Tensor | None,
    ) -> None:
        count, align = ids.numel(), min(plan.align * out.itemsize, 16)
        keys, status = self.keys, self.backend.bad_input.status
        for group, unroll, first, end, (rows, width, warps), tiles in plan.launches:
            if tiles != 0:
                dim, kind, stride, row_align = group.shape
                indices: Tensor | None = ids
                tables = keys.tables
                if group.cached:
                    indices, tables, stride = addresses, keys.by_address, 1
                first_tiles = plan.first_tiles if tiles else None
                arrays = out, indices, offsets, weights, status, tables, plan.by_group, first_tiles
                integers = base, count, first, end, top_step(end - first)
                constants = dim, kind, stride, row_align, group.precision, align, rows, width, unroll
                lookup.lookup(tiles or count // rows + end - first, arrays, integers, *constants, warps=warps)

    def _save(self, plan: DeviceLayout, layout: Layout, batch: _Batch, check: bool) -> GpuBatch:
        ids, _, weights = batch
        dropped = None
        if plan.has_mean and (self._is_padded or not self._on_bad_id):
            dropped = torch.zeros(layout.bags, dtype=torch.int32, device=ids.device)
            self._inspect(plan, layout, batch, False, dropped)
        occurrences = Occurrences.empty(self.keys, ids.numel(), ids.device, plan.has_mean or weights is not None)
        bag_factors = None if weights is None else torch.empty_like(weights)
        self._inspect(plan, layout, batch, check, dropped, (*occurrences, bag_factors))
        return GpuBatch(occurrences, bag_factors, plan.align)

    def _inspect(
        self,
        plan: DeviceLayout,
        layout: Layout,
        batch: _Batch,
        check: bool,
        dropped: Tensor | None = None,
        results: tuple[Tensor | None, ...] = (None,) * 4,
        rows: Tensor | None = None,
    ) -> None:
        backend, count = self.backend, batch[0].numel()
        reports = backend.bad_input.status if check else None, backend.bad_input.host_flag, backend.skip_counts
        arrays = *batch, self.keys.tables, plan.by_bag, plan.first_bags, *reports, dropped, *results, rows
        integers = count, layout.bags, plan.count, top_step(plan.count), plan.bag_step, self.keys.no_key
        programs = max(count, layout.bags, plan.count) // _BLOCK + 1
        constants = int(self._on_bad_id or 0), self._is_padded, plan.has_frozen, _BLOCK
        lookup.inspect_batch(programs, arrays, integers, *constants, warps=2)
