"""Reads and writes whole rows in an open store, filling in unwritten rows and the columns that a record lacks."""

import contextlib
import gc
import json
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from embank.errors import ConfigError, LostRowsError, StoreError
from embank.kernels.arrays import ID_BITS, ID_MASK
from embank.protocols import Records
from embank.stores import Disk, Redis, metadata
from embank.stores.metadata import (
    TAG,
    WEIGHT,
    Field,
    InitSpec,
    RowInitializer,
    StoredTable,
    chunks,
    fresh_state,
    new_revision,
    quantize_weights,
    spans,
    width_of,
)
from embank.table import DTYPES, Table

_MAX_TABLES = 1 << (63 - ID_BITS)


class RecordStore:
    """An open store and its tables' entries.

    Calls must come one at a time. The keys in one call are sorted, and belong to entries of one `kind`.

    Attributes:
        store: The store itself, or whatever names it in messages.
        changed: Whether a commit would keep anything new.
        rows_read: How many rows were asked for, those without a record included.
        parts: What its note said of a sharded module's parts, if it did when it was opened.
        suspects: The numbers of the entries in reads that found damage.
    """

    def __init__(self, store: object, records: Records, note: bytes | None) -> None:
        self.store, self.records = store, records
        self._recipes: RowInitializer | None = None  # None after a change to the entries, until `_index` has run
        self.rows_read = self.rows_written = 0
        self.parts: dict[str, Any] | None = None
        self.suspects: set[int] = set()
        self.adopt(note)

    def adopt(self, note: bytes | None) -> None:
        """Replaces the entries by those of `note`."""
        self.tables, self.changed = metadata.decode(note, self.store), False
        self._recipes, self._fault = None, ""
        self._rewritten = np.zeros(_MAX_TABLES, bool)  # by number, since the last commit

    def poison(self, reason: str) -> None:
        """Makes it refuse all rows and commit nothing, until `adopt`."""
        self._recipes, self._fault = None, reason

    @property
    def poisoned(self) -> bool:
        return bool(self._fault)

    def declare(self, table: Table, seed: int) -> StoredTable:
        """The table's entry. One that the store has already keeps its rows, the unwritten ones too."""
        recipe = InitSpec.of(table, seed)
        if (entry := self.tables.get(table.name)) is None:
            entry = self.add(table.name, table.rows, recipe, table.dim * table.dtype.itemsize)
        if (entry.init.dim, entry.init.dtype) != (recipe.dim, recipe.dtype) or entry.rows > table.rows:
            raise ConfigError(
                f"table {table.name!r} is declared as {table.rows} x {table.dim}, {table.dtype}, but {self.store} "
                f"holds it as {entry.rows} x {entry.init.dim}, {DTYPES[entry.init.dtype]}"
            )
        entry.rows = table.rows
        return entry

    def add(self, name: str, rows: int, recipe: InitSpec, size: int) -> StoredTable:
        """A new table, whose weights take `size` bytes."""
        if len(self.tables) == _MAX_TABLES:
            raise ConfigError(f"a store holds at most {_MAX_TABLES:,} tables")
        entry = self.tables[name] = StoredTable(len(self.tables), rows, recipe, [(Field(WEIGHT, size),)])
        self.changed, self._recipes = True, None
        return entry

    def lay_out(self, entry: StoredTable, fields: tuple[Field, ...], afresh: frozenset[str] = frozenset()) -> None:
        entry.lay_out(fields, afresh)
        self._rewritten[entry.number] |= bool(afresh)
        self._recipes = None

    def reinitialize(self, entry: StoredTable, recipe: InitSpec) -> None:
        """Resets a table's weights: every row takes them from `recipe` until it is written again."""
        self.lay_out(entry, entry.fields, frozenset([WEIGHT]))
        entry.init, self.changed = recipe, True

    def read(self, keys: np.ndarray) -> np.ndarray:
        """A row of bytes for each of at least one key."""
        if self._recipes is None:
            self._index()
        numbers = keys >> ID_BITS
        fields = self._by_number[numbers[0]].fields
        records = np.empty((len(keys), TAG + self._widest[numbers].max()), np.uint8)
        try:
            found, tags = np.asarray(self.records.read(keys, records), bool), _tags(records)
        except LostRowsError:
            self.suspects.update(np.unique(numbers).tolist())
            raise
        self.rows_read += len(keys)
        incomplete = np.flatnonzero(~found | (tags != self._tags[numbers]))
        if len(incomplete):
            older = incomplete[found[incomplete]]
            kept = records[older]
            self._start(records[:, TAG:], incomplete, keys[incomplete], fields)
            self._carry_over(records[:, TAG:], older, kept, numbers[older], fields)
        return records[:, TAG : TAG + width_of(fields)]

    def blank(self, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Memory for `write`, and the part of it that takes the rows."""
        records = np.empty((count, TAG + width), np.uint8)
        return records, records[:, TAG:]

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        """`records` come from `blank`. These keys may be in any order."""
        if self._recipes is None:
            self._index()
        numbers = keys >> ID_BITS
        _tags(records)[:], self._rewritten[numbers], self.changed = self._tags[numbers], True, True
        self.records.write(keys, records)
        self.rows_written += len(keys)

    def written(self, entry: StoredTable) -> Iterator[np.ndarray]:
        """The ids of a table's rows that have a record, in batches."""
        self._check()
        for keys in self.records.keys():  # noqa: SIM118 (it is no dict)
            yield _keys_of(entry, keys) & ID_MASK

    def keys(self) -> np.ndarray:
        """The keys of all records, sorted."""
        self._check()
        keys = np.concatenate([np.empty(0, np.int64), *self.records.keys()])
        keys.sort()
        return keys

    def scan(self, names: Container[str]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """All written rows of some tables, in batches of one table's name, ids and rows."""
        wanted = {entry.number: name for name, entry in self.tables.items() if name in names}
        for batch in map(np.sort, self.records.keys()):
            for keys in np.split(batch, np.flatnonzero(np.diff(batch >> ID_BITS)) + 1):
                if len(keys) and (name := wanted.get(keys[0] >> ID_BITS)) is not None:
                    keys = _keys_of(self.tables[name], keys)
                    for span in chunks(len(keys), max(map(width_of, self.tables[name].layouts))):
                        yield name, keys[span] & ID_MASK, self.read(keys[span])

    def metadata(self) -> bytes:
        self._check()
        return metadata.encode(self.tables)

    def commit(self) -> None:
        if not self._fault:
            for entry in self.tables.values():
                entry.revision = new_revision() if self._rewritten[entry.number] else entry.revision
            self._rewritten[:] = False
            self.records.commit(self.metadata())
        self.changed = False

    def _check(self) -> None:
        if self._fault:
            raise StoreError(f"{self._fault}. Use embank.load to go back to a checkpoint")

    def _index(self) -> None:
        self._check()
        self._by_number = sorted(self.tables.values(), key=lambda entry: entry.number)
        self._tags = np.array([len(entry.layouts) - 1 for entry in self._by_number], np.uint32)
        self._widest = np.array([max(map(width_of, entry.layouts)) for entry in self._by_number])
        self._recipes = RowInitializer([entry.init for entry in self._by_number])

    def _start(self, rows: np.ndarray, places: np.ndarray, keys: np.ndarray, fields: tuple[Field, ...]) -> None:
        from embank.kernels.cpu.lookup import copy_rows  # which imports Numba

        assert self._recipes
        entry = self._by_number[keys[0] >> ID_BITS]
        if entry.quantized and entry.quantized.complete:
            raise LostRowsError(f"{self.store} has lost rows that were written to it: open or quantize them again")
        weights = self._recipes.weights(keys >> ID_BITS, keys & ID_MASK)
        copy_rows(
            rows,
            places,
            quantize_weights(weights, entry.init, entry.quantized.precision) if entry.quantized else weights,
            None,
        )
        if fields[1:]:
            copy_rows(rows[:, fields[0].size :], places, fresh_state(fields)[None], 0 * places)

    def _carry_over(
        self, rows: np.ndarray, places: np.ndarray, records: np.ndarray, numbers: np.ndarray, fields: tuple[Field, ...]
    ) -> None:
        """Copies the current columns out of records that have an earlier layout."""
        from embank.kernels.cpu.lookup import copy_rows  # which imports Numba

        kinds = numbers << 32 | _tags(records)
        for kind in np.unique(kinds).tolist() if len(places) else ():
            layouts, tag, chosen = self._by_number[kind >> 32].layouts, kind & 0xFFFFFFFF, np.flatnonzero(kinds == kind)
            if tag >= len(layouts):
                raise LostRowsError(f"{self.store} holds a record that its note does not describe")
            for name, span in spans(layouts[tag]).items():
                copy_rows(rows[:, spans(fields)[name]], places[chosen], records[:, TAG:][:, span], chosen)


def _keys_of(entry: StoredTable, keys: np.ndarray) -> np.ndarray:
    """A served table may have shrunk, and left records beyond its rows."""
    return keys[(keys >= entry.first_key) & (keys <= entry.first_key + entry.rows - 1)]


def _tags(records: np.ndarray) -> np.ndarray:
    return records[:, :TAG].view("<u4")[:, 0]


def open_records(store: Any) -> Records:
    try:
        return store.open()
    except StoreError:
        if not gc.collect():  # its last user may be garbage in a cycle
            raise
        return store.open()


def open_store(store: Any) -> RecordStore:
    records = open_records(store)
    try:
        return _shelf_of(store, records)
    except BaseException:
        records.close()
        raise


def _shelf_of(store: Any, records: Records) -> RecordStore:
    try:
        note = records.note()
    except StoreError as error:
        if not isinstance(store, Disk | Redis):
            raise
        shelf = RecordStore(
            store, records, None
        )  # its note is damaged, and only an open store can be repaired by a load
        shelf.poison(str(error))
        return shelf
    shelf = RecordStore(store, records, note)
    if note and (parts := json.loads(note).get(metadata.PARTS)) is not None:
        shelf.parts = parts
        shelf.poison(f"{store} was last used by a sharded module, whose ranks each have a part of it")
    return shelf


def opened(store: Any) -> contextlib.closing[Any]:
    return contextlib.closing(open_records(store))


def empty(store: Any) -> None:
    with opened(store) as records:
        records.clear()
        records.commit(metadata.encode({}))
