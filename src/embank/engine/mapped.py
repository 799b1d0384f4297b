"""An engine with id maps. They learn in a training forward pass, and are rearranged at the end of a step."""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank import origins
from embank._util.threads import signals_deferred
from embank.cache.prefetches import MAX_DEPTH
from embank.engine import claims
from embank.engine.copies import copies_of
from embank.engine.engine import Engine
from embank.engine.inputs import Arrays
from embank.engine.pending import NO_TABLES
from embank.engine.reader import Kept
from embank.engine.restarts import Restarts
from embank.engine.schema import Form
from embank.errors import UsageError
from embank.kernels.arrays import NO_ROW, Layout


class _Source(NamedTuple):
    """What it takes to keep a batch again, should rows change hands before its backward pass."""

    epoch: int
    form: Form
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    rows: Tensor


class MappedEngine(Engine):
    """An engine in which some tables have id maps. `lock` guards the maps too."""

    def _bind(self, output_dtype: torch.dtype) -> None:
        super()._bind(output_dtype)
        self._learners = self.rows.learners()
        self._admits = any(one.admits for one in self._learners.values())
        self._unsettled = False  # whether ids may have been admitted since the last step; it spares asking a GPU
        self.restarts = Restarts(self.rows, self._learners)
        self._mask = cache(partial(_mask_of, self.rows))
        self._postponed: deque[tuple[Any, ...]] = deque(maxlen=MAX_DEPTH)

    @property
    def mapping(self) -> int:  # type: ignore[override]
        return sum(one.version for one in self._learners.values())

    @property
    def _epoch(self) -> int:
        """It rises whenever an id may have lost its row."""
        return sum(one.epoch for one in self._learners.values())

    def learn(
        self,
        form: Form,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        inverse: Tensor | None,
        tables: frozenset[int],
    ) -> Arrays:
        """Has the maps of `tables` count a batch and admit its new ids. Returns the `mapped` for `forward`."""
        layout, expansion = self._plans.route(form)
        ids, offsets, weights = self._checked(layout, ids, offsets, weights)
        learners = {table: one for table, one in self._learners.items() if table in tables}
        if learners and self.rows.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UsageError("a CUDA graph cannot train a Pruned or Dynamic table, whose schedule the host keeps")
        with self.lock:
            rows, copies = self._rows_of(layout, ids, offsets), None
            chosen = frozenset(table for table, one in learners.items() if one.counts())
            if chosen and expansion:
                inverse = self._checked(expansion.layout, inverse, expansion.offsets, None)[0]
                copies = copies_of(layout, expansion, offsets, len(ids), inverse)
                self.check()
            for one in learners.values():
                one.forward_begun()
            if chosen:
                self.restarts.needed = admits = any(learners[table].admits for table in chosen)
                self._unsettled |= admits
                self._plans.kernels().observe(layout, ids, offsets, rows, copies, self._mask(chosen), admits)
                self.restarts.finish()
        return rows, offsets, weights

    def forward(
        self,
        form: Form,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        inverse: Tensor | None,
        keep: bool,
        mapped: Arrays | None = None,
    ) -> tuple[Tensor, Kept | None]:
        if self._postponed and (origin := origins.origin_of(ids, offsets)):
            self._resume(lambda: any(origin is one[-1] for one in self._postponed))
        epoch, mapped = self._epoch, mapped or self._mapped(self._plans.route(form)[0], ids, offsets, weights)
        out, kept = super().forward(form, ids, offsets, weights, inverse, keep, mapped)
        self._resume(lambda: bool(self._postponed))
        if kept:
            rows, offsets, weights = kept.source
            source = _Source(epoch, form, ids.clone(), offsets, weights, rows) if self._learners else None
            kept = kept._replace(source=source)
        return out, kept

    def still_owned(self, form: Form, ids: Tensor, offsets: Tensor, rows: Tensor) -> Tensor:
        """`rows`, with `NO_ROW` for each id that has lost its row since they were looked up."""
        if not self._learners:
            return rows
        layout = self._plans.route(form)[0]
        now = self._rows_ahead(layout, *self._checked(layout, ids, offsets, None)[:2])
        return rows.masked_fill(now != rows, NO_ROW)

    def backward(self, kept: Kept, values: Tensor, tables: frozenset[int], for_weights: bool) -> Tensor | None:
        with self.lock:
            source, layout = kept.source, kept.layout
            if source and source.epoch != self._epoch and kept.kernels.backend is self.rows.backend:
                rows = self.still_owned(source.form, source.ids, source.offsets, source.rows)
                arrays = self._checked(layout, rows, source.offsets, source.weights)
                batch, claim = claims.keep(self._plans, layout, *arrays)
                kept = kept._replace(batch=batch, claim=claim)
            for table in tables & self._learners.keys():
                self._learners[table].backward_done()
            return super().backward(kept, values, tables, for_weights)

    def settle(self) -> None:
        super().settle()
        with self.lock:
            self.restarts.finish()

    def settle_owners(self) -> None:
        with self.lock:
            if self._unsettled and any(len(one.listed_since("stepped")) for one in self._learners.values()):
                self.rows.will_change()
                self._settle_owners(NO_TABLES)

    def _settle_owners(self, stepped: frozenset[int]) -> None:
        self.restarts.finish()
        for table in self.rows.stored.intersection(self._learners) if self.rows.changes else ():
            self._note(table, self._learners[table].listed_since("stepped"))
        self._plans.kernels().end_step(self._mask(stepped))
        self._unsettled = False

    def _end_step(self, tables: frozenset[int]) -> None:
        stepped = {table: one for table, one in self._learners.items() if table in tables}
        if self._admits:
            self._settle_owners(frozenset(table for table, one in stepped.items() if one.progress.learned))
        for table in [table for table, one in stepped.items() if one.step_done()]:
            self.settle()
            self.restarts.needed = not stepped[table].admits
            with signals_deferred():
                moved = stepped[table].rearrange()
                self._note(table, moved)
                self.restarts.clear_idle_state(table, moved)
            self.restarts.finish()
            stepped[table].drop_list()

    def _note(self, table: int, rows: Tensor) -> None:
        if self.rows.changes and len(rows):
            self.rows.changes.note(table, rows.cpu().numpy())

    def _rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        with self.lock:
            self.rows.check_maps()
            self.restarts.finish()
            rows = self._plans.kernels().rows_of(layout, ids, offsets)
        self.check()
        return rows

    def _rows_ahead(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        with self.lock:
            return self._plans.kernels().rows_of(layout, ids, offsets, check=False)

    def _start_prefetch(self, *prefetch: Any) -> None:
        # A forward pass that admits ids needs the cache, so a fetch that began just before it would hold it up.
        if self._admits and (caches := self.rows.caches) and caches.expects_a_batch:
            self._postponed.append(prefetch)
        else:
            super()._start_prefetch(*prefetch)

    def _resume(self, goes_on: Callable[[], bool]) -> None:
        """Starts postponed prefetches, the oldest first."""
        if self._postponed:
            with self.lock:
                while goes_on():
                    super()._start_prefetch(*self._postponed.popleft())


def _mask_of(rows: Any, tables: frozenset[int]) -> Tensor:
    return rows.backend.upload(np.array([table in tables for table in range(len(rows.tables))], np.int64))
