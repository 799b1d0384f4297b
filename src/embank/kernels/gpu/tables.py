"""Launches the kernels that read a batch."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import triton
from torch import Tensor

from embank.kernels.arrays import Gradient, Layout, Problem
from embank.kernels.gpu import lookup
from embank.kernels.gpu.common import Tile, alignment, top_step
from embank.kernels.gpu.inspect import inspect_batch
from embank.kernels.gpu.plans import Keys, Plan
from embank.kernels.gpu.sorting import BLOCK, Kept, Occurrences, sort
from embank.kernels.gpu.streams import capturing, join
from embank.kernels.gpu.updater import GpuUpdater, Squarer, per_row_sums
from embank.kernels.rules import Program

if TYPE_CHECKING:
    from embank.kernels.gpu import GpuBackend

POOL_UNROLL = 4


class GpuTables:
    def __init__(self, backend: "GpuBackend", tables: np.ndarray, on_bad_id: Problem | None) -> None:
        self.backend, self.keys, self._on_bad_id = backend, Keys(tables, backend.device), on_bad_id

    def lookup(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        keep: bool,
        base: int = 0,
    ) -> Kept | None:
        plan, streams = self._plan(layout), self.backend.streams
        with streams.current(self.keys.upload, plan.upload, keep=offsets) as stream:
            if not keep:
                self._look_up(plan, layout, ids, offsets, weights, out, base)
                self._inspect(plan, layout, ids, offsets, weights, check=True, keep=False)
                return None
            with streams.aside(stream, follow=True) as inspected:
                kept = self._inspect(plan, layout, ids, offsets, weights, check=True, keep=True)
            self._look_up(plan, layout, ids, offsets, weights, out, base)
            join(stream, inspected)  # from here on, the caller may overwrite the batch
            if self.backend.sort_early and ids.numel():
                with streams.aside(stream, follow=False) as kept.sorted:
                    kept.runs = sort(self.keys, kept.occurrences)
                if capturing(out):  # a graph may end before the step
                    join(stream, kept.sorted)
                    kept.sorted = []
            return kept

    def keep(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Kept:
        plan = self._plan(layout)
        with self.backend.streams.current(self.keys.upload, plan.upload):
            return self._inspect(plan, layout, ids, offsets, weights, check=False, keep=True)

    def weight_gradient(self, batch: Kept, values: Tensor) -> Tensor:
        keys, (ids, sources, _) = self.keys, batch.occurrences
        values, result = values.contiguous(), torch.zeros_like(ids, dtype=torch.float32)
        align = alignment(values.data_ptr(), batch.align * values.itemsize) // values.itemsize
        with self.backend.streams.current(keys.upload):
            for group in keys.groups if ids.numel() else ():
                tile = Tile.of(group.dim, 16, 4)
                lookup.weight_gradient[(triton.cdiv(ids.numel(), tile.rows),)](
                    *(result, values, ids, sources, batch.bag_factors, keys.tables, keys.ranked, keys.first_keys),
                    *(ids.numel(), group.first_rank, group.end_rank, top_step(len(group.members))),
                    **group.shape,
                    OUT_ALIGN=align,
                    TILE=tile.rows,
                    WIDTH=tile.width,
                    num_warps=tile.warps,
                )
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

    def _plan(self, layout: Layout) -> Plan:
        if layout.prepared is None:
            layout.prepared = Plan(layout, self.keys, self.backend.device)
        return layout.prepared

    def _look_up(
        self, plan: Plan, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None, out: Tensor, base: int
    ) -> None:
        count, align = ids.numel(), min(plan.align, 16 // out.itemsize)
        for group, pooled, first, end, tile, tiles in plan.launches:
            if tiles != 0:
                lookup.lookup[(tiles or count // tile.rows + end - first,)](
                    *(out, ids, offsets, weights, self.keys.tables, plan.by_group, plan.first_tiles if tiles else None),
                    *(base, count, first, end, top_step(end - first)),
                    **group.shape,
                    OUT_ALIGN=align,
                    TILE=tile.rows,
                    WIDTH=tile.width,
                    UNROLL=POOL_UNROLL if pooled else 0,
                    num_warps=tile.warps,
                )

    def _inspect(
        self, plan: Plan, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None, check: bool, keep: bool
    ) -> Any:
        backend, count = self.backend, ids.numel()

        def launch(check: bool, dropped: Tensor | None, *results: Tensor | None) -> None:
            inspect_batch[(max(count, layout.bags, plan.count) // BLOCK + 1,)](
                *(ids, offsets, weights, self.keys.tables, plan.by_bag, plan.first_bags),
                *(
                    backend.faults.status if check else None,
                    backend.faults.alarm,
                    backend.skip_counts,
                    dropped,
                    *results,
                ),
                *(count, layout.bags, plan.count, top_step(plan.count), plan.bag_step, self.keys.no_key),
                ON_BAD_ID=int(self._on_bad_id or 0),
                BLOCK=BLOCK,
            )

        if not keep:
            return launch(check, None, None, None, None, None)
        dropped = None
        if plan.has_mean and not self._on_bad_id:
            dropped = torch.zeros(layout.bags, dtype=torch.int32, device=ids.device)
            launch(False, dropped, None, None, None, None)
        occurrences = Occurrences.empty(self.keys, count, ids.device, plan.has_mean or weights is not None)
        bag_factors = None if weights is None else torch.empty_like(weights)
        launch(check, dropped, *occurrences, bag_factors)
        return Kept(occurrences, bag_factors, plan.align)
