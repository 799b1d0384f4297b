"""Rolls a module's stores back to a checkpoint. Each store changes in one commit."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from embank.checkpoint.stores import DenseColumn, SavedColumn, SavedStore, was_deleted
from embank.engine.rows import Rows
from embank.engine.stored_column import LazyColumn, RecordColumn
from embank.errors import StoreError
from embank.formats.tensor_file import FileTensor
from embank.stores import Disk, metadata
from embank.stores.metadata import (
    WEIGHT,
    Field,
    InitSpec,
    StoredTable,
    chunks,
    holders,
    map_name,
    packed,
    part,
    spans,
    width_of,
)
from embank.stores.record_store import empty

if TYPE_CHECKING:
    from embank.stores.record_store import RecordStore

Sources = Mapping[int, Mapping[str, Any]]  # by table: its saved weights and, if that is loaded, its optimizer's state


class Mismatch(Exception):
    """Why a checkpoint does not fit. `load` adds the path."""


class Rollback:
    """Making one changes nothing, and raises `Mismatch` if a table would be lost."""

    def __init__(self, rows: Rows, sources: Sources, seed: int) -> None:
        assert rows.storage
        if hidden := rows.stored - sources.keys():
            raise Mismatch(f"table {rows.tables[min(hidden)].name!r} is in a store, but not in the model's state dict")
        self._rows, self._storage = rows, rows.storage
        self._refills = [_Refill(rows, shelf, sources, seed) for shelf in rows.storage.shelves]

    def apply(self) -> None:
        with self._storage.rearranging(write_back=False):
            for shelf in self._storage.shelves:  # without the cache's rows, theirs are of mixed steps
                shelf.poison(f"a load into {shelf.store} did not finish")
            for refill in self._refills:
                refill.apply()
            for table in self._rows.stored:
                self._rows.steps[table].fill_(self._storage.entry(table).step)
        for refill in self._refills:
            refill.empty_parts()


class _Refill:
    """What one store is to hold, and where that comes from."""

    def __init__(self, rows: Rows, shelf: "RecordStore", sources: Sources, seed: int) -> None:
        assert rows.storage
        self._shelf = shelf
        self._entries: dict[str, StoredTable] = {}  # as saved, but for the columns that come and go
        self._copied: dict[str, tuple[Field, ...]] = {}
        self._origins: dict[str, SavedStore] = {}
        self._dense: dict[str, list[LazyColumn]] = {}  # those that come from anything but one saved store
        for table, own in rows.storage.shelf_of.items():
            if own is shelf:
                self._add(rows, table, sources[table], seed)
        stores, declared = list(dict.fromkeys(self._origins.values())), {table.name for table in rows.tables}
        alike = len(stores) == 1 and not self._dense and declared & {*stores[0].shelf.tables} == {*self._entries}
        self._whole = stores[0] if alike and isinstance(shelf.store, Disk) else None
        for name in sorted(shelf.tables.keys() - declared - {*map(map_name, declared)}):
            self._add_undeclared(name, stores)
        if shelf.parts and (undeclared := shelf.parts["tables"].keys() - declared):
            raise self._would_lose(min(undeclared))

    def _add(self, rows: Rows, table: int, source: Mapping[str, Any], seed: int) -> None:
        name, weight, update = rows.tables[table].name, source[WEIGHT], rows.update_of(table)
        initials = {column.name: column.initial for column in update.rule.columns[1:]} if update else {}

        def fields_of(columns: Mapping[str, Any]) -> tuple[Field, ...]:
            sizes = {key: math.prod(c.shape[1:]) * c.dtype.itemsize for key, c in columns.items() if key != "step"}
            return tuple(Field(key, size, initials.get(key, 0.0)) for key, size in sizes.items())

        if isinstance(weight, SavedColumn):
            self._origins[name], entry = weight.store, replace(weight.entry)
            copied = tuple(field for field in entry.fields if field.name in source)
        else:
            copied = fields_of(source)
            recipe = InitSpec.of(rows.tables[table], seed)
            if isinstance(weight, RecordColumn):
                recipe, copied = weight.entry.init, tuple(one for one in weight.entry.fields if one.name in source)
            entry, columns = (
                StoredTable(0, weight.shape[0], recipe, [copied]),
                [source[str(one.name)] for one in copied],
            )
            self._dense[name] = [DenseColumn(one) if isinstance(one, FileTensor) else one for one in columns]
        added = tuple(field for field in fields_of(rows.state(table)) if field.name not in source)
        entry.lay_out(copied + added, frozenset(str(field.name) for field in added))
        entry.ids = rows.maps[table].description if table in rows.maps else None
        entry.optimizer = update.kind if update else None
        entry.step = int(source["step"].read()) if "step" in source else 0
        self._entries[name], self._copied[name] = entry, copied

    def _add_undeclared(self, name: str, stores: list[SavedStore]) -> None:
        """Such a table is saved with its store, so it survives if it has not changed since."""
        for store in stores:
            if (entry := store.shelf.tables.get(name)) and _likeness(entry) == _likeness(self._shelf.tables[name]):
                self._origins[name], self._entries[name], self._copied[name] = store, entry, entry.fields
                return
        raise self._would_lose(name)

    def _would_lose(self, name: str) -> Mismatch:
        return Mismatch(
            f"{self._shelf.store} also holds table {name!r}, which the module does not declare and the checkpoint "
            "could not bring back. Load into another store"
        )

    def apply(self) -> None:
        self._shelf.adopt(self._link() or self._copy())

    def empty_parts(self) -> None:
        """Frees what a sharded module had stored. After `apply`, no note names it."""
        shelf = self._shelf
        earlier, shelf.parts = shelf.parts, None
        if earlier:
            for rank in holders(earlier):
                with contextlib.suppress(StoreError):  # a part that is in use only takes room
                    empty(part(shelf.store, earlier, rank))

    def _link(self) -> bytes | None:
        """Has a disk store take the checkpoint's own files. Returns the note that it committed, if it could."""
        if not (store := self._whole):
            return None
        note = metadata.encode({**store.shelf.tables, **self._entries})
        try:
            self._shelf.records.restore(store.folder, store.segments, note)  # type: ignore[attr-defined]
        except StoreError as error:
            if not was_deleted(error):
                raise
            return None
        return note

    def _copy(self) -> bytes:
        records = self._shelf.records
        entries = {
            name: replace(entry, number=number, layouts=[self._copied[name]])
            for number, (name, entry) in enumerate(self._entries.items())
        }
        records.clear()
        for name, ids, columns in self._batches():
            records.write(*packed(entries[name], ids, columns))
        for name, entry in entries.items():
            entry.lay_out(self._entries[name].fields)
        records.commit(note := metadata.encode(entries))
        return note

    def _batches(self) -> Iterator[tuple[str, np.ndarray, list[np.ndarray]]]:
        """A table's name, some of its ids, and their bytes in each column that is copied."""
        for store in dict.fromkeys(self._origins.values()):
            for name, ids, values in store.shelf.scan({n for n, origin in self._origins.items() if origin is store}):
                places = spans(store.shelf.tables[name].fields)
                yield name, ids, [values[:, places[str(field.name)]] for field in self._copied[name]]
        for name, columns in self._dense.items():
            for ids in _rows_in(columns[0], width_of(self._copied[name])):
                yield name, ids, [column.read(ids) for column in columns]


def _rows_in(column: LazyColumn, width: int) -> Iterator[np.ndarray]:
    if isinstance(column, RecordColumn):
        return (ids.numpy() for ids in column.written())
    return (np.arange(span.start, span.stop) for span in chunks(len(column), width))


def _likeness(entry: StoredTable) -> tuple[Any, ...]:
    return entry.rows, entry.init, entry.fields, entry.optimizer, entry.step, entry.revision
