"""The tables of one module that live off the compute device: their open stores, and the cache over them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.cache.caches import Caches
from embank.cache.settings import Cache, CacheStats, Counters
from embank.cache.stored import StoredCache
from embank.errors import ConfigError, UsageError
from embank.kernels import Backend
from embank.kernels.arrays import ID_BITS
from embank.stores import Host
from embank.stores.metadata import WEIGHT, Field, InitSpec, StoredTable, map_name
from embank.stores.record_store import RecordStore, open_store
from embank.table import Table

_DEFAULT = Cache("256MiB")  # rows in a store can only be used through a cache


class Storage:
    """It opens the stores of the tables `stored`, and takes over those that `earlier` has open.

    Attributes:
        pinned: The columns of each table that a GPU reads from host memory. Set it while `rearranging`.
        reopened: The tables that their stores held already.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        stored: Sequence[int],
        backend: Backend,
        device: torch.device,
        settings: Cache | None,
        seed: int,
        earlier: "Storage | None" = None,
    ) -> None:
        self.tables, self._backend, self._device, self._settings = tables, backend, device, settings
        self._caches: Caches | None = None
        self._lock = threading.RLock()  # guards the stores
        self._stats = earlier.stats() if earlier else CacheStats(Counters(), Counters())
        self.pinned: Mapping[int, Sequence[Tensor]] = {}
        self._version, self._closed, self._recording = 0, False, False
        self.shelves: list[RecordStore] = []
        self._inherited = [shelf for shelf in earlier.shelves if not isinstance(shelf.store, Host)] if earlier else []
        try:
            self.shelf_of = {table: self._shelf(tables[table].storage) for table in stored}
            self.reopened = {table for table, shelf in self.shelf_of.items() if tables[table].name in shelf.tables}
            for table, shelf in self.shelf_of.items():
                _declare(shelf, tables[table], seed)
        except BaseException:
            self.close(but=earlier)
            raise

    def _shelf(self, store: Any) -> RecordStore:
        if (shelf := next((shelf for shelf in self.shelves if shelf.store == store), None)) is None:
            shelf = next((shelf for shelf in self._inherited if shelf.store == store), None) or open_store(store)
            self.shelves.append(shelf)
        return shelf

    @property
    def version(self) -> int:
        """It rises whenever a cached column's address changes."""
        caches = self._caches
        return self._version + (caches.moves if caches else 0)

    def entry(self, table: int) -> StoredTable:
        return self.shelf_of[table].tables[self.tables[table].name]

    @property
    def caches(self) -> Caches | None:
        """They are built at first use, since setting up an optimizer would only replace them."""
        if (caches := self._caches) or not (self.shelf_of or self._settings):
            return caches
        with self._lock:
            if self._closed:
                raise UsageError("these tables were closed or moved: take a new state_dict(), or look them up again")
            if self._caches is None:
                stored = {table: (shelf, self.entry(table)) for table, shelf in self.shelf_of.items()}
                tables = self.tables, stored, self.pinned if self._settings else {}
                settings = self._settings or _DEFAULT
                self._caches = Caches(settings, self._backend, self._device, *tables, self._stats, self._lock)
                self.record_changes(self._recording)
            return self._caches

    @contextlib.contextmanager
    def rearranging(self, write_back: bool = True) -> Iterator[None]:
        """A context without a cache, in which columns can change. If a store refuses its rows, the cache stays."""
        with self._lock:
            if write_back:
                self.expose()
                with self.flushed():
                    pass
            if caches := self._caches:
                caches.close()
                self._stats, self._version, self._caches = caches.stats(), self.version + 1, None
            yield

    def expose(self) -> None:
        """Writes a GPU's cache back and empties it, so that the host can read or change the pinned columns."""
        if self._caches:
            self._caches.empty_device()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @contextlib.contextmanager
    def exposed(self, table: int, ids: Tensor, changing: bool) -> Iterator[None]:
        """A context in which the host can read, or if `changing` write, some pinned rows. The cache keeps them."""
        cache = self._caches.on_device if self._caches else None
        if cache:
            keys = (ids.unique() + (table << ID_BITS)).to(self._device)
            cache.exchange(keys, to_host=True)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        yield
        if cache and changing:
            cache.exchange(keys, to_host=False)

    def flushed(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which the stores hold every row, and nothing else uses them."""
        return self._caches.stored.flushed() if self._caches and self._caches.stored else self._lock

    def read(self, table: int, ids: np.ndarray) -> np.ndarray:
        return self._cache().read(table, ids)

    def write(self, table: int, ids: np.ndarray, span: slice, values: np.ndarray) -> None:
        self._cache().write(table, ids, span, values)

    def written(self, table: int) -> list[np.ndarray]:
        with self._cache().flushed():
            return list(self.shelf_of[table].written(self.entry(table)))

    def all_written(self) -> dict[int, np.ndarray]:
        """Every stored table's written rows, sorted, from one pass over each store."""
        with self._cache().flushed():
            keys = {shelf: shelf.keys() for shelf in self.shelves}
        found = {}
        for table, shelf in self.shelf_of.items():
            entry = self.entry(table)
            first, end = keys[shelf].searchsorted([entry.first_key, entry.first_key + entry.rows])
            found[table] = keys[shelf][first:end] - entry.first_key
        return found

    def steady(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which no other thread rearranges or closes anything. Steps go on."""
        return self._lock

    def restart(self, table: int, column: str, start: InitSpec | float) -> None:
        """Resets one column: every row reads as `start` until it is written again."""
        with self.rearranging():
            shelf, entry = self.shelf_of[table], self.entry(table)
            if isinstance(start, InitSpec):
                shelf.reinitialize(entry, start)
            else:
                fields = tuple(one._replace(initial=start) if one.name == column else one for one in entry.fields)
                shelf.lay_out(entry, fields, frozenset([column]))
                shelf.changed = True

    def abandon(self, table: int, reason: str) -> None:
        """Makes a table's store refuse all rows and commit nothing, so that its last commit stays."""
        with self.rearranging(write_back=False):
            self.shelf_of[table].poison(reason)

    def lay_out(self, table: int, state: Sequence[Field], afresh: bool) -> None:
        """Adds columns of state or, with `afresh`, has them replace all that there was. Call it while `rearranging`."""
        entry = self.entry(table)
        kept = [field for field in entry.fields if field.name == WEIGHT or not afresh]
        kept = [field for field in kept if all(new.name != field.name or new.size == field.size for new in state)]
        added = [new for new in state if all(new.name != field.name for field in kept)]
        self.shelf_of[table].lay_out(entry, (*kept, *added), frozenset(str(field.name) for field in added))

    def record_changes(self, on: bool) -> None:
        with self._lock:
            self._recording = on
            if self._caches and self._caches.stored:
                self._caches.stored.record_changes(on)

    def take_changed(self) -> list[tuple[int, np.ndarray]]:
        """Stored tables, and their rows that were trained since the last call. Call it before `rearranging`."""
        return self._caches.stored.take_changed() if self._caches and self._caches.stored else []

    def stats(self) -> CacheStats:
        return self._caches.stats() if self._caches else self._stats

    def total_so_far(self) -> Counters:
        return caches.total_so_far() if (caches := self._caches) else self._stats.total

    def close(self, but: "Storage | None" = None) -> None:
        """Closes the stores that `but` does not use, without a commit."""
        with self.rearranging(write_back=False), contextlib.ExitStack() as stack:
            self._closed, self.pinned = True, {}
            for shelf in self.shelves:
                if not but or shelf not in but.shelves:
                    stack.callback(shelf.records.close)

    def _cache(self) -> StoredCache:
        caches = self.caches
        assert caches and caches.stored
        return caches.stored


def _declare(shelf: RecordStore, table: Table, seed: int) -> None:
    if table.name.endswith(map_name("")):
        raise ConfigError(f"table {table.name!r} has a name that stores reserve for id maps")
    ids, held = table.ids.describe(table.rows) if table.ids else None, shelf.tables.get(table.name)
    if held and held.ids != ids:
        raise ConfigError(f"table {table.name!r} has the id map {ids}, but {shelf.store} holds it under {held.ids}")
    shelf.declare(table, seed).ids = ids
