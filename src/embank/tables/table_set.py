"""`TableSet`, the one owner of a module's tables."""

import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import SharedLock, hold_across_fork, new_lock, signals_deferred, weakly
from embank.cache.caches import CacheSet, PrefetchedBatch
from embank.cache.lease import MAX_DEPTH, Lease
from embank.cache.settings import Cache, CacheStats, Counters
from embank.errors import CheckpointError, ConfigError, IdError, UsageError
from embank.formats.mapped import MappedFiles
from embank.ids.index import IdIndex, State
from embank.ids.state import flaw_in_served, served_index
from embank.ids.trainable import IdStats
from embank.kernels import Backend, cpu
from embank.kernels.arrays import ID_BITS, NO_ROW, BadInput, Layout
from embank.prefetch_token import PrefetchToken, token_of
from embank.stores.joint import outlasts_module
from embank.stores.metadata import WEIGHT, chunks, width_of
from embank.stores.record_store import RecordStore
from embank.table import Table
from embank.tables.changes import ChangeLog, Cursor, Hook
from embank.tables.id_map_trainer import IdMapTrainer
from embank.tables.inputs import batch_error, checked_ids, last_values
from embank.tables.padding import padding_as_no_row, refuse_padding
from embank.tables.row_source import StoreRows, TensorRows, bytes_of
from embank.tables.sharding import Sharding
from embank.tables.storage import (
    ON_META,
    Allocator,
    KernelCache,
    Location,
    Settings,
    TableStorage,
    alias,
    allocate_columns,
)
from embank.tables.stored_column import StoredColumn
from embank.tables.watched import Watcher, by_id_only, watch, watch_views

NO_TABLES = frozenset[int]()
LARGE = 32 << 20  # bytes. glibc recycles no larger block, so torch's CPU allocator gets fresh small pages for each

_NOTHING = contextlib.nullcontext()
_DEFAULT_CACHE = Cache("256MiB")  # rows in a store can only be used through a cache


class TableSet:
    """A module's tables on one device: their storage, id maps, caches and change log. Tables are given by number.

    Which tables it has, and where, never changes: `tables.placement` builds a new set, and `Engine.use` swaps it in.

    There is one rule for locks. Whoever reads by id holds `lookup_lock`, and whoever changes anything holds `lock`.
    With a `Pruned` or `Dynamic` map in training the two are the same, since a lookup may change the map. Otherwise
    lookups share theirs and run beside steps, and only a change that they must not see half done waits for them.

    Args:
        stores: The open stores that are its own to close.
        files: The mapped files that some weights lie in, if any part of them is not yet verified.
        previous: The set that it is to replace. The two may share stores.

    Attributes:
        declared: The tables as this process holds them. With a `sharding`, they are one rank's shards.
        steps: How many updates each table has had, on the device.
        is_on_device: Whether all weights lie in the device's own memory.
        is_mapped: Whether any table has an id map or a padding id.
        is_indirect: Whether kernels take rows or slots in place of the ids, which can then go out of date.
        generation: Rises whenever the rows or slots that a saved batch has may be out of date.
        first_generation: The one that it began with. A batch that was saved earlier is for tables of other sizes.
        has_edits: Whether any table was stepped or written since the last commit or load.
        is_provisional: Whether the stores hold a load that is not yet committed.
        version: Rises whenever weights that train are stepped, written or loaded.
        is_touched: Whether anything but a step may have changed the weights since they got their first values.
    """

    def __init__(
        self,
        storages: Sequence[TableStorage],
        device: torch.device,
        backend: Backend | None,
        settings: Settings,
        *,
        cache: Cache | None = None,
        stores: Sequence[RecordStore] = (),
        files: MappedFiles | None = None,
        sharding: Sharding | None = None,
        allocator: Allocator = allocate_columns,
        previous: "TableSet | None" = None,
    ) -> None:
        self.storages, self.declared = tuple(storages), tuple(storage.table for storage in storages)
        self.device, self._backend, self.settings, self.sharding = device, backend, settings, sharding
        self.cache, self.stores, self.allocator = cache, tuple(stores), allocator
        self.generation: int = previous.generation if previous else 0
        self.version, self.is_touched = 0, False
        self.has_edits = self.is_provisional = False
        self.changes: ChangeLog | None = None
        self._unwatched = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # see `live_column`
        self._written_maps: dict[int, State] = {}  # see `live_map`
        self.on_bad_input: Callable[[], object] | None = None
        self._store_lock: Any = previous._store_lock if previous else new_lock()
        files = files or (previous.files if previous else None)
        in_files = [one.weight for one in storages if one.location is Location.FILE and isinstance(one.weight, Tensor)]
        self.files: MappedFiles | None = files.only(in_files) if files and in_files else None
        with torch.inference_mode(False):
            self.steps = torch.zeros(len(storages), dtype=torch.int64, device=device)

        self.caches: CacheSet | None = None
        stored = {n: (storages[n].in_store.store, storages[n].in_store.table) for n in self._at(Location.STORE)}
        if backend and (stored or (cache and self._at(Location.HOST))):
            sizes = [(max(len(one.weight), 1), len(one.table.poolings)) for one in storages]
            stats = previous.cache_stats() if previous else None
            shared = self._store_lock, weakly(self.invalidate), stats
            self.caches = CacheSet(cache or _DEFAULT_CACHE, backend, device, sizes, stored, *shared)
            self._show_host_columns()

        self.is_mapped = any(storage.is_mapped for storage in storages)
        map_trainer = IdMapTrainer(self.storages, backend, self.caches, weakly(self._on_host))
        self.map_trainer = map_trainer if map_trainer.indexes else None
        self.is_on_device = not stored and not self._at(Location.HOST)
        self.is_indirect = self.is_mapped or bool(stored)
        self.use_locks(hold_across_fork(new_lock()), SharedLock())
        self.invalidate()
        self.first_generation = self.generation
        self._latest = [weakref.ref(self)]  # which its successors share, for the views that outlive it

    def successor(self, storages: Sequence[TableStorage]) -> "TableSet":
        """A set to go on in its place, where some tables have another size. No cache of this one may hold rows."""
        shared: dict[str, Any] = {name: getattr(self, name) for name in ("cache", "stores", "sharding", "allocator")}
        new = TableSet(storages, self.device, self._backend, self.settings, previous=self, **shared)
        for name in "steps", "version", "is_touched", "has_edits", "is_provisional", "on_bad_input", "_unwatched":
            setattr(new, name, getattr(self, name))
        new._latest, self._latest[0] = self._latest, weakref.ref(new)
        new.invalidate()
        for cursor in self.cursors:
            new.watch(cursor)
        return new

    def use_locks(self, lock: Any, readers: SharedLock) -> None:
        self.lock, self.readers = lock, readers
        self.lookup_lock: Any = lock if self.map_trainer else readers

    @cached_property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError(ON_META)
        return self._backend

    # A batch's way: id -> row -> slot

    def map_ids(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        observe: frozenset[int] = NO_TABLES,
        repeats: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Each id's row, or `NO_ROW`. The maps of the tables in `observe` count the ids, and may admit new ones.

        `repeats` gives how often each id counts, if the batch is de-duplicated.
        """
        if not self.is_mapped:
            return ids
        if self._written_maps:
            self.follow_maps()
        if map_trainer := self.map_trainer:
            map_trainer.check()
            map_trainer.initialize_new_rows(self.kernels)
        rows = self.kernels.default.rows_of(layout, ids, offsets)
        self.check()
        if observe and map_trainer:
            if map_trainer.admits:
                self._outdate_prefetches()
            before_evicting = self.before_change if self.changes else None
            map_trainer.observe(self.kernels, observe, layout, ids, offsets, rows, repeats, before_evicting)
        return rows

    def acquire(
        self, layout: Layout, rows: Tensor, offsets: Tensor, given: tuple[Any, Tensor, Tensor], is_brief: bool
    ) -> tuple[Tensor, Lease | None]:
        """Each row's slot, and the lease that keeps it there. A row that no cache holds is its own slot.

        So is a row under a GPU's cache over host memory, where kernels follow `Lease.addresses`.

        `given` finds the batch's prefetch: its `BatchShape`, and the caller's own ids and offsets.
        """
        if self.files:
            self._verify_batch(self.files, layout, rows, offsets)
        if not (caches := self.caches):
            return rows, None
        token = token_of(*given[1:]) if caches.prefetches.waiting else None
        key, strict = token and given[0].prefetch_key, self.settings.strict and not self.is_mapped
        lease = caches.acquire(token, key, layout, rows, offsets, strict, is_brief)
        if lease.bad_input:
            raise self._error(lease.bad_input, is_late=False)
        return lease.slots if caches.stored else rows, lease  # a prefetch's own rows may be on the host

    def looked_up(self, lease: Lease) -> None:
        """Follows the launch of a lease's lookup."""
        assert self.caches
        self.caches.looked_up(lease)
        for prefetch in self.caches.prefetches.waiting:
            if prefetch.token and not prefetch.work.lease:
                self._start_prefetch(prefetch.token, prefetch.work)

    def prefetch(self, token: PrefetchToken, shape: Any, layout: Layout) -> None:
        """Starts to bring a batch's rows into the caches."""
        assert self.caches
        self.caches.trim_prefetches(MAX_DEPTH - 1)
        prefetched = PrefetchedBatch(layout)
        # A forward pass that admits ids needs the cache, so a fetch that began just before it would hold it up.
        if not (self.map_trainer and self.map_trainer.admits and self.caches.prefetches.waiting):
            self._start_prefetch(token, prefetched)
        self.caches.prefetches.add(token, shape.prefetch_key, prefetched)

    def _start_prefetch(self, token: PrefetchToken, prefetched: PrefetchedBatch) -> None:
        assert self.caches
        rows, offsets, strict = token.ids, token.offsets, self.settings.strict and not self.is_mapped
        if self.is_mapped:  # bad input is left for the batch's own lookup to report
            ids, offsets = (array.to(self.device, non_blocking=True) for array in (rows, offsets))
            rows = self.kernels.default.rows_of(prefetched.layout, ids, offsets, check=False)
        prefetched.is_current = True
        prefetched.lease = self.caches.fetch(prefetched.layout, rows, offsets, strict, background=True)

    def check(self, wait: bool = False) -> None:
        """Raises if a batch had a bad id or offset. A GPU reports one late, unless `wait` is set."""
        if bad := self.backend.take_bad_input(wait):
            is_late = self.device.type != "cpu"
            if is_late and self.on_bad_input:
                self.on_bad_input()
            raise self._error(bad, is_late)

    def synchronize(self) -> None:
        """Waits until all batches so far are checked, and their new rows initialized."""
        if self._backend:
            self.check(wait=True)
            self.follow_maps()
            if self.map_trainer:
                with self.lock:
                    self.map_trainer.initialize_new_rows(self.kernels)

    def end_step(self, tables: frozenset[int]) -> None:
        """Follows an update of `tables`, once none has a gradient: their id maps may now evict."""
        assert self.map_trainer
        for table in self.map_trainer.end_step(self.kernels, self.changes, tables):
            self.synchronize()
            self.map_trainer.sweep(self.kernels, self.changes, table, self._on_ids_evicted)

    # Rows by id

    def number(self, name: str) -> int:
        if name not in self._numbers:
            raise ConfigError(f"there is no table {name!r}; the tables are {list(self._numbers)}")
        return self._numbers[name]

    def checked_ids(self, table: int, ids: Any) -> Tensor:
        check_has_rows(self.device)
        return checked_ids(self.declared[table], ids, self.device, self.index(table) is not None)

    def rows_of(self, table: int, ids: Any) -> Tensor:
        """Each id's row, or -1."""
        return self._find(table, self.checked_ids(table, ids).clone())

    def read(self, table: int, ids: Any) -> Tensor:
        """A copy of the ids' rows as they are stored. An id without a row reads zero bytes."""
        self._await_steps(table)
        rows = self._find(table, ids := self.checked_ids(table, ids))
        if rows is ids or len(found := (rows != NO_ROW).nonzero()[:, 0]) == len(rows):
            return self._gather(table, rows)
        values = self._gather(table, rows[found])
        return self.new_result((len(rows), values.shape[1]), values.dtype).zero_().index_copy_(0, found, values)

    def write(self, table: int, ids: Tensor, values: Tensor) -> None:
        """Replaces the rows of `checked_ids`. If an id repeats, its last value counts. A `Dynamic` map admits it."""
        self._await_steps(table)
        storage, rows = self.storages[table], self._find(table, ids)
        refuse_padding(storage.table, ids)
        if storage.index and (missing := rows == NO_ROW).any():
            if not (self.map_trainer and table in self.map_trainer.indexes and self.map_trainer.indexes[table].admits):
                at, lack = int(missing.nonzero()[0]), "has no row in" if storage.table.ids else "was pruned from"
                raise IdError(f"id {int(ids[at])} at position {at} {lack} table {storage.table.name!r}")
            self.before_change()
            self._outdate_prefetches()
            self.map_trainer.admit(self.kernels, table, ids[missing])
            rows = self._find(table, ids)
        weight = storage.weight
        values = values.to(weight.device, weight.dtype, copy=storage.is_quantized)  # they may be the table's own
        self.write_rows(table, *last_values(rows.to(weight.device), values))

    def forget_ids(self, table: int, ids: Tensor) -> None:
        """Takes distinct ids out of a `Pruned` or `Dynamic` map. `tables.erasing` sees to their rows."""
        assert self.map_trainer
        self._on_ids_evicted()
        self.map_trainer.delete(self.kernels, self.changes, table, ids)

    def _await_steps(self, table: int) -> None:
        if not self.storages[table].is_quantized:  # a served table has none, and another request's error is not ours
            self.synchronize()

    def _find(self, table: int, ids: Tensor) -> Tensor:
        rows = ids
        if index := self.storages[table].index:
            self.check_usable()
            rows = index.find(ids)
        return padding_as_no_row(self.declared[table], ids, rows)

    # Rows by number

    def read_bytes(self, table: int, rows: np.ndarray, state: StoreRows | None = None) -> np.ndarray:
        """As `RowSource.read`, for the weights wherever they live, or for stored `state`. It needs no lock held."""
        column = self.storages[table].weight if state is None else state
        if isinstance(column, StoreRows):
            assert self.caches
            with self._store_lock:
                return self.caches.store_cache().read(table, rows)[:, column.span]
        if self.storages[table].location is not Location.HOST:
            return TensorRows(column).read(rows)
        with self._store_lock, self._on_host(table, torch.from_numpy(rows), changing=False):
            return TensorRows(column).read(rows).copy()

    def read_rows(self, table: int, rows: Tensor | slice) -> Tensor:
        """Rows as they are stored, on the device. A slice may give the table's own memory: do not write to it."""
        self._await_steps(table)
        if isinstance(rows, slice):
            if self.storages[table].location in (Location.DEVICE, Location.FILE) and not self.files:
                return self.own_column(table)[rows]
            rows = torch.arange(rows.start, rows.stop, device=self.device)
        return self._gather(table, rows)

    def written_rows(self) -> dict[int, np.ndarray]:
        """Every stored table's written rows, sorted, from one pass over each store."""
        stored = {table: self.storages[table].in_store for table in self._at(Location.STORE)}
        with self.flushed():
            keys = {store: store.keys() for store in {rows.store for rows in stored.values()}}
        found = {}
        for table, rows in stored.items():
            first_key = rows.stored.first_key
            first, end = keys[rows.store].searchsorted([first_key, first_key + rows.stored.rows])
            found[table] = keys[rows.store][first:end] - first_key
        return found

    def write_rows(self, table: int, rows: Tensor, values: Tensor, state: Tensor | StoreRows | None = None) -> None:
        """Replaces sorted, distinct rows of the weights, or of `state`. All is on the column's device."""
        storage = self.storages[table]
        column = storage.weight if state is None else state
        if storage.is_quantized:
            return self.replace_rows([{table: (rows, values)}])
        self.has_edits = True
        if state is None or (isinstance(state, StoreRows) and state.name == WEIGHT):
            self.version, self.is_touched = self.version + 1, True
            if self.changes:
                self.before_change()
                self.changes.note(table, rows.cpu().numpy().copy())
        if isinstance(column, Tensor):
            with self._on_host(table, rows, changing=True) if storage.location is Location.HOST else _NOTHING:
                column.index_copy_(0, rows, values)
        else:
            assert self.caches
            for span in chunks(len(rows), width_of(column.stored.fields)):
                piece = bytes_of(values[span].contiguous())
                self.caches.store_cache().write(table, rows[span].numpy(), column.span, piece)

    def replace_rows(
        self, rounds: Iterable[Mapping[int, tuple[Tensor, Tensor]]], row_ids: Mapping[int, Any] | None = None
    ) -> None:
        """Changes served tables as one: a lookup sees all of it or none, on any stream.

        Args:
            rounds: Each has distinct rows and their bytes, by table. If a store fails, no row of that round changes.
            row_ids: By table, the arguments of `IdIndex.assign`.
        """
        with self.lock, self.readers.exclusive(), signals_deferred():
            self.wait_for_device()
            for changes in rounds:
                self._replace(changes)
            for table, assignment in (row_ids or {}).items():
                self._outdate_prefetches()
                self.storages[table].index.assign(*assignment)  # type: ignore[union-attr]
            self.wait_for_device()

    def _replace(self, changes: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        stored = {}
        for table, (rows, values) in changes.items():
            self._verify(table, rows)  # afterwards their blocks no longer match the file's digests
            if isinstance(weight := self.storages[table].weight, StoreRows) and len(rows):
                if weight.store.is_read_only:
                    raise UsageError(
                        f"table {self.declared[table].name!r} needs a prefetcher before it can be written to"
                    )
                stored[table] = np.from_dlpack(rows.cpu()), np.from_dlpack(values.cpu())
        if stored and self.caches:
            with self._store_lock:
                self.stores[0].forget_content(self.storages[table].in_store.stored for table in stored)
            self.caches.store_cache().write_together(stored)
        for table, (rows, values) in changes.items():
            if isinstance(weight := self.storages[table].weight, Tensor):
                self.storages[table].checksum = None
                rows, values = rows.to(weight.device), values.to(weight.device)
                if weight.is_cpu:  # `index_copy_` goes byte by byte, and starts a team of threads
                    cpu.copy_rows(weight.numpy(), rows.numpy(), values.contiguous().numpy(), None)
                else:
                    weight.index_copy_(0, rows, values)

    def _gather(self, table: int, rows: Tensor) -> Tensor:
        self._verify(table, rows)
        weight = self.own_column(table)
        if isinstance(weight, StoredColumn):
            return weight[rows].to(self.device)
        if self.storages[table].location is Location.HOST:
            with self._on_host(table, rows, changing=False):
                return weight[rows.cpu()].to(self.device)
        return torch.index_select(weight, 0, rows, out=self.new_result((len(rows), weight.shape[1]), weight.dtype))

    def new_result(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for rows that a caller asks for now and then. On a CPU, a large one lies on huge pages."""
        if math.prod(shape) * dtype.itemsize < LARGE:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return self.backend.allocate([(shape, dtype)])[0].data

    # Whole columns

    def own_column(self, table: int, name: str = WEIGHT) -> Any:
        """A column's own tensor, as it lies, or a `StoredColumn`. Nobody may resize it or move its storage."""
        column = self.storages[table].column(name)
        return StoredColumn(self, table, column) if isinstance(column, StoreRows) else column

    def column(self, table: int, name: str = WEIGHT) -> Any:
        """A verified view of a column, to use at once. If a GPU caches the table, that cache is emptied."""
        storage = self.storages[table]
        if storage.location is Location.HOST:
            self.write_back_to_host()
        if isinstance(column := storage.column(name), StoreRows):
            return StoredColumn(self, table, column)
        storage.checksum = None
        self.is_touched |= not self.changes
        return alias(self.verified(column) if self.files else column)

    def live_column(self, table: int, name: str = WEIGHT) -> Any:
        """A column for a state dict: a `WatchedTensor` if a cache, id map or publisher must see writes to it."""
        column, storage = self.column(table, name), self.storages[table]
        if type(column) is not Tensor:
            return column
        is_cached = self.cache and storage.location is Location.HOST
        if is_cached or (name == WEIGHT and (self.changes or (storage.index and storage.has_moving_ids))):
            return watch(column, self._watcher(table, name))
        if name == WEIGHT:  # a publisher may yet come
            self._unwatched[column.untyped_storage()] = table
        return column

    def _watcher(self, table: int, name: str = WEIGHT) -> Watcher:
        latest, storage = self._latest, self.storages[table]

        def before(writes: bool) -> None:
            if tables := latest[0]():
                if writes and name == WEIGHT:
                    tables.before_change([table])
                if tables.storages[table].location is Location.HOST:
                    tables.write_back_to_host()

        watcher = Watcher(before)
        return watcher.over_weights_of(storage.table) if name == WEIGHT and storage.has_moving_ids else watcher

    def live_map(self, table: int, arrays: State, on_write: Hook = lambda: None) -> dict[str, Tensor]:
        """Views of an id map's entries in a state dict. Only torch.distributed.checkpoint may write to them.

        It writes one array after another, so `follow_maps` indexes them at the map's next use.
        """
        latest, storage = self._latest, weakref.ref(self.storages[table])

        def before(writes: bool) -> None:
            if writes and (tables := latest[0]()) and tables.storages[table] is storage():
                on_write()
                tables.before_change([table])
                tables._written_maps[table] = {key.rpartition(".")[2]: array for key, array in arrays.items()}

        watcher = Watcher(before, refusal=by_id_only(self.declared[table].name))
        return {key: watch(alias(array), watcher) for key, array in arrays.items()}

    def follow_maps(self) -> None:
        """Rebuilds the index of each id map whose arrays were overwritten in a state dict. See `live_map`."""
        for table, state in list(self._written_maps.items()):
            storage, index = self.storages[table], self.storages[table].index
            assert index
            rows, arrays = len(storage.weight), index.served_arrays()
            if flaw := flaw_in_served(arrays, rows) if storage.is_quantized else index.flaw_in(state):
                raise CheckpointError(f"table {storage.table.name!r} was given a damaged id map ({flaw}): load another")
            if storage.is_quantized:
                storage.index = served_index(storage.table, rows, arrays, self.device, self._backend)
                self.invalidate()
            with self.lock if self.map_trainer else _NOTHING:
                self.load_index(table, state)

    def optimizer_state(self, table: int) -> dict[str, Any]:
        """Live views of the table's count of applied steps, and of its optimizer's columns."""
        return {"step": alias(self.steps[table]), **{n: self.live_column(table, n) for n in self.storages[table].state}}

    def index(self, table: int) -> IdIndex | None:
        """The table's id map, to read. Hold `lookup_lock`."""
        return self.storages[table].index

    def storage(self, table: int) -> TableStorage:
        """Where the table lives and how it is trained, to read."""
        return self.storages[table]

    def id_stats(self) -> dict[str, IdStats]:
        """Of each id map that is trained, by its table's name. It waits for a GPU, and takes no lock."""
        indexes = self.map_trainer.indexes if self.map_trainer else {}
        return {self.declared[table].name: index.stats() for table, index in indexes.items()}

    def load_index(self, table: int, state: State | None) -> None:
        """Replaces the state of a table's id map, or with None resets it."""
        if index := self.index(table):
            self._on_ids_evicted()
            if state is None:
                index.reset()
            else:
                index.load(state)
            self._written_maps.pop(table, None)

    def adopt_weights(self, weights: Sequence[Tensor]) -> None:
        """Makes a caller's memory the weights of all tables."""
        for storage, weight in zip(self.storages, weights, strict=True):
            storage.weight = weight
        self.invalidate()

    def initialize(self, everything: bool = False) -> None:
        """Gives the weights in memory their first values. With `everything`, also stored tables and id maps."""
        self.before_change(range(len(self.storages)))
        self.has_edits |= everything
        for table, storage in enumerate(self.storages if self._backend else ()):
            if isinstance(storage.weight, Tensor):
                if storage.location is Location.HOST:
                    self.write_back_to_host()
                storage.fill(self.backend, self.device)
            elif everything:
                with self.without_caches():
                    storage.restart_in_store(WEIGHT, storage.init)
            if everything:
                self.load_index(table, None)
        self.is_touched = False

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """A context whose writes are first values, which a publisher must not take for a model worth serving."""
        was_touched = self.is_touched
        try:
            yield
        finally:
            self.is_touched = was_touched

    def mark_loaded(self, tables: Iterable[int], is_loaded: bool = True) -> None:
        for table in tables:
            self.storages[table].is_loaded = is_loaded

    def is_restored(self, counting_stores: bool) -> bool:
        """Whether all of this rank's tables were loaded. With `counting_stores`, a store's earlier rows count too."""
        held = self.sharding.shards if self.sharding else range(len(self.storages))
        others = [table for table in held if not self.storages[table].is_loaded]
        if others and counting_stores and all(outlasts_module(self.declared[table].storage) for table in others):
            with self.flushed():
                return all(self.storages[table].has_own_rows() for table in others)
        return not others

    @property
    def seed(self) -> int:
        return self.storages[0].seed

    @property
    def init_keys(self) -> list[int | None]:
        """The key of each table's first values, or None where `seed` decides them."""
        return [None if storage.init_key is None else storage.init.key for storage in self.storages]

    def reseed(self, seed: int, init_keys: Sequence[int | None]) -> None:
        self.before_change()
        for storage, init_key in zip(self.storages, init_keys, strict=True):
            storage.reseed(seed, init_key)
        self.invalidate()

    def live_init_key(self, table: int) -> Tensor:
        """The key as a tensor for a state dict. Only torch.distributed.checkpoint may write to it."""
        device = "cpu" if self.device.type == "meta" else self.device  # where it has a value
        key, load = torch.tensor(self.storages[table].init.key, device=device), weakly(self.load_init_key)
        watcher = Watcher(lambda _: None, lambda: load(table, int(key)), by_id_only(self.declared[table].name))
        return watch(alias(key), watcher)

    def load_init_key(self, table: int, key: int) -> None:
        """Has new ids start as they would have in the table whose rows were just loaded."""
        storage = self.storages[table]
        if storage.location is Location.STORE and storage.in_store.stored.init.key != key:
            with self.without_caches():
                storage.in_store.store.rekey(storage.in_store.stored, key)
        storage.reseed(storage.seed, key)
        self.invalidate()

    @property
    def whole_tables(self) -> tuple[Table, ...]:
        """The tables as the user declared them, and not this rank's shards."""
        return self.sharding.tables if self.sharding else self.declared

    @property
    def whole_settings(self) -> Settings:
        """Likewise the module's settings. Shards give their vectors in the dtype in which those travel."""
        return self.settings._replace(output_dtype=self.sharding.output_dtype) if self.sharding else self.settings

    def awaiting_load(self) -> contextlib.AbstractContextManager[Any]:
        """A context for a checkpoint's load, in which rows that new ids were given are not initialized."""
        return self.map_trainer.awaiting_load() if self.map_trainer else _NOTHING

    def check_usable(self) -> None:
        """Raises if a store's rows cannot be used until a checkpoint is loaded."""
        self.follow_maps()
        if self.map_trainer:
            self.map_trainer.check()
        if self.sharding:
            self.sharding.check_stores()

    # Mapped files, which are verified block by block as they are first used

    def verified(self, tensor: Any) -> Any:
        if (files := self.files) and isinstance(tensor, Tensor):
            files.verify_whole(tensor)
        return tensor

    def verify_all(self) -> None:
        if files := self.files:
            files.verify_all()
            self.files = None

    def _verify(self, table: int, rows: Tensor) -> None:
        if (files := self.files) and isinstance(weight := self.storages[table].weight, Tensor):
            files.verify_rows(weight, np.from_dlpack(rows))

    def _verify_batch(self, files: MappedFiles, layout: Layout, rows: Tensor, offsets: Tensor) -> None:
        # Bad offsets only give odd slices here. The lookup then refuses them, before it reads a row.
        segments, bounds = layout.segments, np.from_dlpack(offsets)
        starts, ends = bounds[segments["first_bag"]], bounds[segments["first_bag"] + segments["bags"]]
        for table, start, end in zip(segments["table"].tolist(), starts.tolist(), ends.tolist(), strict=True):
            self._verify(table, rows[start:end])
        # One block more each time, so that these checks come to an end even if some rows are never read.
        if not files.verify_next():
            self.files = None

    # The change log

    def watch(self, cursor: Cursor) -> None:
        """Has `cursor` follow all changes from now on. A GPU must have finished its steps."""
        self.before_change()
        if self.changes:
            self.changes.collect()
        else:
            self.changes = ChangeLog(self.storages, self._backend, self.caches)
            self.invalidate()
        self.changes.cursors = [*self.changes.cursors, cursor]
        watch_views({memory: self._watcher(table) for memory, table in self._unwatched.items()})
        self._unwatched.clear()

    def unwatch(self, cursor: Cursor) -> None:
        if changes := self.changes:
            changes.cursors = [other for other in changes.cursors if other is not cursor]
            if not changes.cursors:
                self.changes = None
                changes.close()
                self.invalidate()

    @property
    def cursors(self) -> list[Cursor]:
        return self.changes.cursors if self.changes else []

    def take_changes(self, cursor: Cursor) -> dict[int, np.ndarray | None]:
        """See `ChangeLog.take`."""
        return self.changes.take(cursor) if self.changes else {}

    def note_changed(self, table: int, rows: np.ndarray, rising: bool = False) -> None:
        """See `ChangeLog.note`."""
        if changes := self.changes:
            changes.note(table, rows, rising)

    def before_change(self, replaced: Collection[int] = ()) -> None:
        """Call it before every change to rows. In the tables `replaced`, any row may change unrecorded."""
        if replaced:
            self.version, self.is_touched = self.version + 1, True
        if changes := self.changes:
            for cursor in changes.cursors:
                cursor.before_change()
            for table in replaced:
                changes.note(table, None)

    def record_new_rows(self) -> None:
        """Records the rows that ids were given since the last step as changed."""
        with self.lock:
            self.follow_maps()
            if self.map_trainer and self.map_trainer.has_unstepped_rows():
                self.before_change()
                self.map_trainer.record_new_rows(self.kernels, self.changes, NO_TABLES)

    # Caches and stores

    @property
    def is_cached(self) -> bool:
        return self.caches is not None

    def build_caches(self) -> None:
        """Builds them now and not at first use, so that a lack of memory shows."""
        if self.caches:
            self.caches.built()

    def cache_stats(self) -> CacheStats:
        return self.caches.stats() if self.caches else CacheStats(Counters(), Counters())

    def cache_totals(self) -> Counters | None:
        """The total so far, from any thread and without waiting. None if there is no cache."""
        return self.caches.total_so_far() if self.caches else None

    def reset_cache_stats(self) -> None:
        if self.caches:
            self.caches.reset_stats()

    def stores_in_use(self) -> list[RecordStore]:
        """`stores`, and those of a saved folder that it serves from."""
        return list(dict.fromkeys(self.storages[table].in_store.store for table in self._at(Location.STORE)))

    def flushed(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which the stores hold every row, and nothing else uses them."""
        return self.caches.flushed() if self.caches else self._store_lock

    def stores_locked(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which nothing else uses the stores."""
        return self._store_lock

    def write_back_to_host(self) -> None:
        """Empties a GPU's cache, so that the host can read or change the columns in its memory."""
        if self.caches:
            self.caches.empty_device()
        self.wait_for_device()

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def ids_held(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which training in another thread moves no id to another row."""
        return self.lock if self.map_trainer else _NOTHING

    @contextlib.contextmanager
    def no_lookups(self) -> Iterator[None]:
        """A context that holds `lock`, and in which no other thread looks up."""
        with self.lock, self.readers.exclusive():
            yield

    @contextlib.contextmanager
    def without_caches(self, write_back: bool = True) -> Iterator[None]:
        """A context in which columns may change, as no cache holds rows. If a store refuses them, the cache stays."""
        if write_back and self.changes:
            self.before_change()
            self.changes.collect()  # the cache has some of the flags
        with self.no_lookups(), self._store_lock:
            if write_back:
                self.write_back_to_host()
                with self.flushed():
                    pass
            if self.caches:
                self.caches.discard()
            try:
                yield
            finally:
                self._show_host_columns()
                self.invalidate()

    def close(self, successor: "TableSet | None" = None) -> None:
        """Closes the caches, and the stores that `successor` does not share, without a commit."""
        with self._store_lock, contextlib.ExitStack() as stack:
            for store in self.stores:
                if not successor or store not in successor.stores:
                    stack.callback(store.close)
            if self.caches:
                self.caches.discard(for_good=True)
            self.invalidate()

    @contextlib.contextmanager
    def _on_host(self, table: int, rows: Tensor, changing: bool) -> Iterator[None]:
        """A context in which the host can read, or if `changing` write, rows in its memory. The cache keeps them."""
        if cache := self.caches and self.caches.over_host:
            keys = (rows.unique() + (table << ID_BITS)).to(self.device)
            cache.exchange(keys, to_host=True)
        self.wait_for_device()
        yield
        if cache and changing:
            cache.exchange(keys, to_host=False)

    def _show_host_columns(self) -> None:
        if self.caches and self.cache:
            self.caches.host_columns = {n: [*self.storages[n].used_columns().values()] for n in self._at(Location.HOST)}

    def invalidate(self) -> None:
        """Follows a change to a column's address, to a cache or to an update rule."""
        self.kernels = KernelCache(self.storages, self._backend, self.caches, self.steps, self.settings)
        self.generation += 1  # last, so that a lookup in another thread cannot pair it with the old kernels

    def _on_ids_evicted(self) -> None:
        self.generation += 1
        self._outdate_prefetches()

    def _outdate_prefetches(self) -> None:
        if self.caches:
            self.caches.outdate_prefetches()

    def _at(self, location: Location) -> list[int]:
        return [table for table, storage in enumerate(self.storages) if storage.location is location]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {table.name: number for number, table in enumerate(self.declared)}

    def _error(self, bad: BadInput, is_late: bool) -> Exception:
        remapped = [table for table, storage in enumerate(self.storages) if storage.index]
        return batch_error(bad, self.declared, is_late, remapped)


def check_has_rows(device: torch.device) -> None:
    if device.type == "meta":
        raise UsageError("these tables are on the meta device, so they have no rows")
