"""Launches the kernels that read a batch."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import Gradient, Layout, Problem
from embank.kernels.gpu import learning, lookup
from embank.kernels.gpu.common import Tile, alignment, blocks, top_step
from embank.kernels.gpu.inspect import inspect_batch
from embank.kernels.gpu.plans import Keys, Plan
from embank.kernels.gpu.sorting import Inspected, Occurrences, sort
from embank.kernels.gpu.streams import OnDevice
from embank.kernels.gpu.updater import GpuUpdater, Squarer, per_row_sums
from embank.kernels.rules import Program

if TYPE_CHECKING:
    from embank.kernels.gpu import GpuBackend

_INSPECTED = 128  # ids for one program

_Batch = tuple[Tensor, Tensor, Tensor | None]  # ids, offsets and weights


class GpuTables:
    """`Tables` on a GPU."""

    def __init__(self, backend: "GpuBackend", tables: np.ndarray, on_bad_id: Problem | None, memory: object) -> None:
        self.backend, self.keys, self._on_bad_id = backend, Keys(tables, backend.device), on_bad_id
        self._memory = memory
        backend.streams.share(self.keys.upload)

    def lookup(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        keep: bool,
        base: int = 0,
        places: Tensor | None = None,
        private: bool = False,
    ) -> Inspected | None:
        plan, streams = self._plan(layout, ids), self.backend.streams
        with OnDevice(streams, self.keys.upload, plan.upload, keep=offsets) as here:
            if keep:
                streams.follow(here.stream)
            self._look_up(plan, ids, offsets, weights, out, base, places)
            if not keep:
                self._inspect(plan, layout, (ids, offsets, weights), check=True)
                return None
            streams.switch()
            try:
                kept = self._keep(plan, layout, (ids, offsets, weights), check=True)
                here.wait_for(streams.mark())  # from here on, the caller may overwrite the batch
                if self.backend.sort_early and ids.numel():
                    kept.runs, kept.sorted = sort(self.keys, kept.occurrences, plan.spacing), streams.mark()
            finally:
                streams.switch(here.stream)
            if here.capturing:  # the graph may end before the step
                here.wait_for(kept.sorted)
                kept.sorted = None
            return kept

    def rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor, check: bool = True) -> Tensor:
        plan, rows = self._plan(layout, ids), torch.empty_like(ids, dtype=torch.int64)
        with OnDevice(self.backend.streams, self.keys.upload, plan.upload):
            self._inspect(plan, layout, (ids, offsets, None), check, rows=rows)
        return rows

    def learn(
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
        programs, batch, segments = (
            blocks(count, _INSPECTED),
            (ids, offsets, rows, copies),
            (plan.by_bag, plan.first_bags),
        )
        integers, new = (count, plan.count, top_step(plan.count)), partial(torch.empty, device=ids.device)
        with OnDevice(self.backend.streams, self.keys.upload, plan.upload):
            askers = new(count, dtype=torch.int32) if admits else None
            arrays = *batch, askers, tables, chosen, *segments, self.backend.faults.status
            learning.count_uses(programs, arrays, integers, _INSPECTED)
            if admits:
                leaders, firsts = new(count, dtype=torch.int32), new(count + 1, dtype=torch.int32)
                ballots = new(2 * count, dtype=torch.int32).fill_(learning.NOBODY.value)
                learning.stand(programs, (ids, askers, leaders, ballots, tables), (count, 2 * count), _INSPECTED)
                learning.elect(programs, (ids, askers, leaders, ballots, firsts), (count, 2 * count), _INSPECTED)
                ranks = firsts.cumsum(0, dtype=torch.int32), new(plan.count, dtype=torch.int64)
                learning.allot(self.keys.count, (offsets, *ranks, tables, chosen, plan.by_bag), integers[:2], 128)
                learning.give_rows(programs, (*batch, leaders, *ranks, tables, *segments), integers, _INSPECTED)

    def end_step(self, chosen: Tensor) -> None:
        with OnDevice(self.backend.streams, self.keys.upload):
            learning.end_step(self.keys.count, (self.keys.tables, chosen), (), 4096, warps=16)

    def keep(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Inspected:
        plan = self._plan(layout, ids)
        with OnDevice(self.backend.streams, self.keys.upload, plan.upload):
            return self._keep(plan, layout, (ids, offsets, weights), check=False)

    def weight_gradient(self, batch: Inspected, values: Tensor) -> Tensor:
        keys, (ids, sources, _) = self.keys, batch.occurrences
        values, result = values.contiguous(), torch.zeros_like(ids, dtype=torch.float32)
        align = alignment(values.data_ptr(), batch.align * values.itemsize)
        arrays = result, values, ids, sources, batch.bag_factors, keys.tables, keys.ranked, keys.first_keys
        with OnDevice(self.backend.streams, keys.upload):
            for group in keys.groups if ids.numel() else ():
                rows, width, warps = Tile.of(group.dim, 16, 4)
                integers = ids.numel(), group.first_rank, group.end_rank, top_step(len(group.members))
                constants = *group.shape, group.cached, align, rows, width
                lookup.weight_gradient(blocks(ids.numel(), rows), arrays, integers, *constants, warps=warps)
        return result

    def updater(self, programs: Sequence[Program | None]) -> GpuUpdater:
        return GpuUpdater(self.backend, self.keys, programs)

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        return self._squarer.squares(gradients)

    @cached_property
    def _squarer(self) -> Squarer:
        return Squarer(self.backend, self.keys)

    def sums(self, gradients: Sequence[Gradient], tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        return per_row_sums(self.backend, self.keys, gradients, tables)

    def _plan(self, layout: Layout, ids: Tensor) -> Plan:
        plans = layout.prepared = layout.prepared or {}
        if (sparse := ids.numel() < 2 * layout.bags) not in plans:
            plans[sparse] = Plan(layout, self.keys, self.backend.device, sparse)
        return plans[sparse]

    def _look_up(
        self,
        plan: Plan,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        base: int,
        places: Tensor | None,
    ) -> None:
        count, align = ids.numel(), min(plan.align * out.itemsize, 16)
        keys, status = self.keys, self.backend.faults.status
        for group, unroll, first, end, (rows, width, warps), tiles in plan.launches:
            if tiles != 0:
                dim, kind, stride, row_align = group.shape
                named, tables, stride = (places, keys.everywhere, 1) if group.cached else (ids, keys.tables, stride)
                arrays = (
                    out,
                    named,
                    offsets,
                    weights,
                    status,
                    tables,
                    plan.by_group,
                    plan.first_tiles if tiles else None,
                )
                integers = base, count, first, end, top_step(end - first)
                constants = dim, kind, stride, row_align, group.precision, align, rows, width, unroll
                lookup.lookup(tiles or count // rows + end - first, arrays, integers, *constants, warps=warps)

    def _keep(self, plan: Plan, layout: Layout, batch: _Batch, check: bool) -> Inspected:
        (ids, _, weights), dropped = batch, None
        if plan.has_mean and not self._on_bad_id:
            dropped = torch.zeros(layout.bags, dtype=torch.int32, device=ids.device)
            self._inspect(plan, layout, batch, False, dropped)
        occurrences = Occurrences.empty(self.keys, ids.numel(), ids.device, plan.has_mean or weights is not None)
        bag_factors = None if weights is None else torch.empty_like(weights)
        self._inspect(plan, layout, batch, check, dropped, (*occurrences, bag_factors))
        return Inspected(occurrences, bag_factors, plan.align)

    def _inspect(
        self,
        plan: Plan,
        layout: Layout,
        batch: _Batch,
        check: bool,
        dropped: Tensor | None = None,
        results: tuple[Tensor | None, ...] = (None,) * 4,
        rows: Tensor | None = None,
    ) -> None:
        backend, count = self.backend, batch[0].numel()
        faults = backend.faults.status if check else None, backend.faults.alarm, backend.skip_counts
        arrays = *batch, self.keys.tables, plan.by_bag, plan.first_bags, *faults, dropped, *results, rows
        integers = count, layout.bags, plan.count, top_step(plan.count), plan.bag_step, self.keys.no_key
        programs = max(count, layout.bags, plan.count) // _INSPECTED + 1
        inspect_batch(programs, arrays, integers, int(self._on_bad_id or 0), _INSPECTED, warps=2)
