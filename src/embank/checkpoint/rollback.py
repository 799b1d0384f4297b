"""Rolls a module's stores back to a checkpoint. Each store changes in one commit."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embank.checkpoint.shards import Mismatch
from embank.checkpoint.stores import FileRows, SavedStore, was_deleted
from embank.errors import StoreError
from embank.formats.tensor_file import FileTensor
from embank.stores import Disk, metadata
from embank.stores.metadata import (
    WEIGHT,
    Field,
    InitSpec,
    StoredTable,
    map_name,
    packed,
    part,
    ranks_with_parts,
    spans,
)
from embank.stores.record_store import RecordStore, empty
from embank.tables.commits import rolling_back
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.storage import Location, TableStorage
from embank.tables.table_set import TableSet

Sources = Mapping[int, Mapping[str, Any]]  # by table: its saved weights and, if that is loaded, its optimizer's state


class Rollback:
    """Making one changes nothing, and raises `Mismatch` if a table would be lost."""

    def __init__(self, tables: TableSet, sources: Sources, seed: int) -> None:
        stored = [number for number in range(len(tables.declared)) if tables.storage(number).location is Location.STORE]
        if hidden := [tables.declared[number].name for number in stored if number not in sources]:
            raise Mismatch(f"table {hidden[0]!r} is in a store, but not in the model's state dict")
        self._tables = tables
        self._refills = [_Refill(tables, store, sources, seed) for store in tables.stores_in_use()]

    def apply(self) -> None:
        with rolling_back(self._tables):
            for refill in self._refills:
                refill.apply()
        for refill in self._refills:
            refill.empty_parts()


class _Refill:
    """What one store is to hold, and where that comes from."""

    def __init__(self, tables: TableSet, target: RecordStore, sources: Sources, seed: int) -> None:
        self._target = target
        self._entries: dict[str, StoredTable] = {}  # as saved, but for the columns that come and go
        self._copied: dict[str, tuple[Field, ...]] = {}
        self._origins: dict[str, SavedStore] = {}
        self._dense: dict[str, list[RowSource]] = {}  # those that come from anything but one saved store
        for table, source in sorted(sources.items()):
            if tables.storage(table).in_store.store is target:
                self._add(tables.storage(table), source, seed)
        stores, declared = list(dict.fromkeys(self._origins.values())), {table.name for table in tables.declared}
        alike = len(stores) == 1 and not self._dense and declared & {*stores[0].tables} == {*self._entries}
        self._whole = stores[0] if alike and isinstance(target.store, Disk) else None
        for name in sorted(target.tables.keys() - declared - {*map(map_name, declared)}):
            self._add_undeclared(name, stores)
        if target.parts and (undeclared := target.parts["tables"].keys() - declared):
            raise self._would_lose(min(undeclared))

    def _add(self, storage: TableStorage, source: Mapping[str, Any], seed: int) -> None:
        name, weight, update = storage.table.name, source[WEIGHT], storage.update
        initials = {column.name: column.initial for column in update.rule.columns[1:]} if update else {}

        def fields_of(columns: Mapping[str, Any]) -> tuple[Field, ...]:
            sizes = {key: math.prod(c.shape[1:]) * c.dtype.itemsize for key, c in columns.items() if key != "step"}
            return tuple(Field(key, size, initials.get(key, 0.0)) for key, size in sizes.items())

        if isinstance(weight, StoreRows) and isinstance(weight.store, SavedStore):
            self._origins[name], entry = weight.store, replace(weight.stored)
            copied = tuple(field for field in entry.fields if field.name in source)
        else:
            copied = fields_of(source)
            init = InitSpec.of(storage.table, seed)
            if isinstance(weight, RowSource) and isinstance(weight.start, InitSpec):
                starts = {key: column.start for key, column in source.items() if key not in (WEIGHT, "step")}
                init, copied = weight.start, tuple(f._replace(initial=starts.get(str(f.name), 0.0)) for f in copied)
            entry, columns = (
                StoredTable(0, weight.shape[0], init, [copied]),
                [source[str(one.name)] for one in copied],
            )
            self._dense[name] = [FileRows(one) if isinstance(one, FileTensor) else one for one in columns]
        added = tuple(field for field in fields_of(storage.state) if field.name not in source)
        entry.lay_out(copied + added, frozenset(str(field.name) for field in added))
        entry.ids = storage.index.description if storage.index else None
        entry.optimizer = update.kind if update else None
        entry.step = int(source["step"].read()) if "step" in source else 0
        self._entries[name], self._copied[name] = entry, copied

    def _add_undeclared(self, name: str, stores: list[SavedStore]) -> None:
        """Such a table is saved with its store, so it survives if it has not changed since."""
        for store in stores:
            if (entry := store.tables.get(name)) and _likeness(entry) == _likeness(self._target.tables[name]):
                self._origins[name], self._entries[name], self._copied[name] = store, entry, entry.fields
                return
        raise self._would_lose(name)

    def _would_lose(self, name: str) -> Mismatch:
        return Mismatch(
            f"{self._target.store} also holds table {name!r}, which the module does not declare and the checkpoint "
            "could not bring back. Load into another store"
        )

    def apply(self) -> None:
        self._target.adopt(self._link() or self._copy())

    def empty_parts(self) -> None:
        """Frees what a sharded module had stored. After `apply`, no note names it."""
        target = self._target
        earlier, target.parts = target.parts, None
        if earlier:
            for rank in ranks_with_parts(earlier):
                with contextlib.suppress(StoreError):  # a part that is in use only takes room
                    empty(part(target.store, earlier, rank))

    def _link(self) -> bytes | None:
        """Has a disk store take the checkpoint's own files. Returns the note that it committed, if it could."""
        if not (store := self._whole):
            return None
        note = metadata.encode({**store.tables, **self._entries})
        try:
            self._target.records.restore(store.folder, store.segments, note)  # type: ignore[attr-defined]
        except StoreError as error:
            if not was_deleted(error):
                raise
            return None
        return note

    def _copy(self) -> bytes:
        records = self._target.records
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
            for name, ids, values in store.scan({n for n, origin in self._origins.items() if origin is store}):
                places = spans(store.tables[name].fields)
                yield name, ids, [values[:, places[str(field.name)]] for field in self._copied[name]]
        for name, columns in self._dense.items():
            for rows, weights in columns[0].chunks():
                yield name, rows, [weights, *(column.read(rows) for column in columns[1:])]


def _likeness(entry: StoredTable) -> tuple[Any, ...]:
    return entry.rows, entry.init, entry.fields, entry.optimizer, entry.step, entry.revision
