"""Trains a module's id maps: they observe ids in a forward pass, and evict cold ones at the end of a step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.cache.caches import CacheSet
from embank.errors import UsageError
from embank.ids.state import read_from_store, write_to_stores
from embank.ids.trainable import TrainableIdIndex
from embank.init import FromFile
from embank.kernels import Backend
from embank.kernels.arrays import MAX_COLUMNS, Layout
from embank.kernels.rules import initializer
from embank.stores.metadata import chunks, fresh_state, width_of
from embank.tables.changes import ChangeLog
from embank.tables.storage import KernelCache, Location, TableStorage, has_external_store


class IdMapTrainer:
    """Drives the `Pruned` and `Dynamic` indexes of a `TableSet`, under its `lock`.

    A row that gets a new id also gets that id's first weights and a fresh optimizer state, wherever it lives.

    Attributes:
        indexes: By table.
        admits: Whether any of them gives rows to new ids in a forward pass.
        admissions: How many forward passes have done so. Each may have evicted ids that its step had not yet used.
    """

    def __init__(
        self, storages: Sequence[TableStorage], backend: Backend | None, caches: CacheSet | None, on_host: Any
    ) -> None:
        self._storages, self._backend, self._caches, self._on_host = storages, backend, caches, on_host
        self.indexes = {n: one.index for n, one in enumerate(storages) if isinstance(one.index, TrainableIdIndex)}
        self.admits = any(index.admits for index in self.indexes.values())
        self.admissions = 0
        self._unlearned = frozenset[int]()  # the tables whose latest gradient came from a lookup in eval mode
        self._in_stores = [table for table in self.indexes if storages[table].location is Location.STORE]
        in_memory = [table for table in self.indexes if table not in self._in_stores]
        self._from_files = [table for table in in_memory if isinstance(storages[table].table.init, FromFile)]
        self._in_memory = [table for table in in_memory if table not in self._from_files]  # which a kernel initializes
        self.lasting = [table for table in self._in_stores if has_external_store(storages[table].table)]
        self._unread: dict[int, str] = {}  # by table, why its store could not give the index back
        self._mask = cache(partial(_mask_of, backend, len(storages)))
        # These two spare asking a GPU. The first is set before rows are given out, so an error cannot skip the work.
        self._has_uninitialized = self._has_unstepped = False

    def observe(
        self,
        kernels: KernelCache,
        tables: frozenset[int],
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        rows: Tensor,
        repeats: Callable[[], Tensor] | None,
        before_evicting: Callable[[], None] | None,
    ) -> None:
        """Counts a batch's ids in `tables` and admits new ones, which changes `rows`."""
        observing = {table: index for table, index in self.indexes.items() if table in tables}
        if observing and ids.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UsageError("a CUDA graph cannot train a Pruned or Dynamic table, whose schedule the host keeps")
        counting = frozenset(table for table, index in observing.items() if index.is_counting())
        copies = repeats() if counting and repeats else None
        for index in observing.values():
            index.on_forward(ids.shape[0])
        if before_evicting and any(index.may_evict(ids.shape[0]) for index in observing.values()):
            before_evicting()
        if not counting:
            return
        self._has_uninitialized = admits = any(observing[table].admits for table in counting)
        self._has_unstepped |= admits
        self.admissions += admits
        kernels.default.observe(layout, ids, offsets, rows, copies, self._mask(counting), admits)
        self.initialize_new_rows(kernels)

    def admit(self, kernels: KernelCache, table: int, ids: Tensor) -> None:
        """Gives rows to ids that are being written."""
        self._has_uninitialized = True
        with signals_deferred():
            self.indexes[table].admit(ids, self._storages[table].table.name)
        self.initialize_new_rows(kernels)

    def delete(self, kernels: KernelCache, changes: ChangeLog | None, table: int, ids: Tensor) -> None:
        """Takes distinct ids out of a table's map."""
        if self.admits:
            self.record_new_rows(kernels, changes, frozenset())
        with signals_deferred():
            self.indexes[table].delete(ids)

    def on_backward(self, tables: frozenset[int], training: bool) -> None:
        self._unlearned = self._unlearned - tables if training else self._unlearned | tables
        for table in tables & self.indexes.keys() if training else ():
            self.indexes[table].on_backward()

    def check_step(self, tables: frozenset[int]) -> None:
        """Raises if a table is about to be trained on ids that its map has not seen."""
        for table in sorted(self._unlearned & tables & self.indexes.keys()) if self._unlearned else ():
            if not self.indexes[table].has_observed:
                raise UsageError(
                    f"table {self._storages[table].table.name!r} was looked up in eval mode, where its id map gives no "
                    "row to a new id, so this step would not train those ids. Call train() on the embank module "
                    "before its lookup, or freeze the table"
                )

    def has_unstepped_rows(self) -> bool:
        return self._has_unstepped and any(len(index.unstepped_rows()) for index in self.indexes.values())

    def record_new_rows(self, kernels: KernelCache, changes: ChangeLog | None, stepped: frozenset[int]) -> None:
        """Makes the rows that were given or taken since the last step visible to followers of the changes."""
        self.initialize_new_rows(kernels)
        if changes:
            for table in self._in_stores:  # the kernel below flags the others
                _note(changes, table, self.indexes[table].unstepped_rows())
        kernels.default.end_step(self._mask(stepped))
        self._has_unstepped = False

    def end_step(self, kernels: KernelCache, changes: ChangeLog | None, tables: frozenset[int]) -> list[int]:
        """Follows an update of `tables`. Returns those that are due a sweep."""
        stepped = {table: index for table, index in self.indexes.items() if table in tables}
        if self.admits:
            self.record_new_rows(kernels, changes, frozenset(t for t, index in stepped.items() if index.has_observed))
        return [table for table, index in stepped.items() if index.on_step()]

    def sweep(self, kernels: KernelCache, changes: ChangeLog | None, table: int, on_evict: Callable[[], None]) -> None:
        index = self.indexes[table]
        self._has_uninitialized = not index.admits
        with signals_deferred():
            if len(rows := index.sweep()):
                on_evict()
                if changes:
                    _note(changes, table, rows)
        self.initialize_new_rows(kernels)
        index.end_sweep()

    def initialize_new_rows(self, kernels: KernelCache) -> None:
        if not self._has_uninitialized:
            return
        if self._in_memory:
            with self._caches.using(changing=False) if self._caches else contextlib.nullcontext():
                kernels.reinitializer = kernels.reinitializer or self._bind_reinitializer(kernels)
                kernels.reinitializer()
        for table in self._from_files:
            self._initialize_from_file(table)
        for table in self._in_stores:
            if not self._storages[table].in_store.store.poisoned:
                self._initialize_in_store(table)
        self._has_uninitialized = False

    @contextlib.contextmanager
    def awaiting_load(self) -> Iterator[None]:
        """A context that leaves alone the new rows which a failed store did not take, as a load is to replace them."""
        was_due, self._has_uninitialized = self._has_uninitialized, False
        try:
            yield
        finally:
            self._has_uninitialized |= was_due

    def _bind_reinitializer(self, kernels: KernelCache) -> Callable[[], object]:
        assert self._backend
        programs, options = [], np.zeros((len(self._in_memory), 1 + MAX_COLUMNS))
        unused: list[Any] = []  # kernels do not see the state of an option that is off for now, such as momentum
        for table, own in zip(self._in_memory, options, strict=True):
            storage = self._storages[table]
            for name in storage.state.keys() - storage.used_columns().keys():
                unused.append((self.indexes[table], storage.column(name), storage.initials[name]))
            rule, values = initializer(storage.table.init)
            values += [storage.initials[name] for name in list(storage.used_columns())[1:]]
            programs.append(rule.program(storage.precision))
            own[: len(values)] = values
        uploaded, records = self._backend.upload(options.ravel()), kernels.records()[self._in_memory]
        records["options"] = uploaded.data_ptr() + options.strides[0] * np.arange(len(options))
        records["key"] = [self._storages[table].init.key for table in self._in_memory]
        in_kernel = self._backend.reinitializer(records, programs)

        def reinitialize(_options: Tensor = uploaded) -> None:  # which keeps them alive
            for index, column, initial in unused:
                column.index_fill_(0, index.uninitialized_rows().to(column.device), initial)
            in_kernel()

        return reinitialize

    def _initialize_from_file(self, table: int) -> None:
        index, storage = self.indexes[table], self._storages[table]
        if len(listed := index.uninitialized_rows()):
            ids = index.row_ids(listed, latest=True)[0].cpu().numpy()
            rows, is_on_host = listed.to(storage.weight.device, torch.int64), storage.location is Location.HOST
            with self._on_host(table, rows, True) if is_on_host else contextlib.nullcontext():
                for span in chunks(len(rows), storage.width):
                    for column, values in storage.by_column(storage.first_rows(ids[span])):
                        column.index_copy_(0, rows[span], values)
            index.mark_initialized()

    def _initialize_in_store(self, table: int) -> None:
        assert self._caches
        index, storage = self.indexes[table], self._storages[table]
        if len(listed := index.uninitialized_rows()):
            rows, ids = listed.cpu().numpy(), index.row_ids(listed, latest=True)[0].cpu().numpy()
            fields, init = self._caches.store_cache().fields_of(table), storage.init
            for span in chunks(len(rows), width_of(fields)):
                values = np.empty((len(rows[span]), width_of(fields)), np.uint8)
                values[:, : fields[0].size], values[:, fields[0].size :] = init.weights(ids[span]), fresh_state(fields)
                self._caches.store_cache().write(table, rows[span], slice(None), values)
            index.mark_initialized()

    def write_to_stores(self) -> None:
        """Puts each index whose table outlasts the module into that table's store, for the next commit."""
        places = {table: self._storages[table].in_store for table in self.lasting}
        write_to_stores((self.indexes[table], rows.store, rows.table) for table, rows in places.items())

    def read_from_stores(self, tables: Iterable[int]) -> None:
        """The reverse, for `tables` that their stores held already."""
        for table in set(tables).intersection(self.lasting):
            rows = self._storages[table].in_store
            if problem := read_from_store(self.indexes[table], rows.store, rows.table):
                self._unread[table] = problem
                self.indexes[table].orphan()

    def check(self) -> None:
        """Raises if a store has a table's rows, but could not give its index back."""
        for table in self._in_stores:
            if self.indexes[table].is_orphaned:
                raise UsageError(
                    f"table {self._storages[table].table.name!r} was reopened without its id map "
                    f"({self._unread.get(table, 'it was saved so')}). Use embank.load to bring back rows and map, or "
                    "reset_parameters() to start afresh"
                )


def _note(changes: ChangeLog, table: int, rows: Tensor) -> None:
    if len(rows):
        changes.note(table, rows.cpu().numpy())


def _mask_of(backend: Any, count: int, tables: frozenset[int]) -> Tensor:
    return backend.upload(np.array([table in tables for table in range(count)], np.int64))
