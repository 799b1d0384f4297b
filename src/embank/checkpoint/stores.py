"""Stores in a checkpoint: saving one as segment files, reading those, and rolling a live store back to them."""

import contextlib
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embank.checkpoint.shards import Mismatch, saved_rows
from embank.errors import StoreError
from embank.formats.manifest import NAME, StoreEntry
from embank.kernels.arrays import ID_BITS, ID_MASK
from embank.protocols import Records
from embank.stores import Disk, Host, Redis, metadata
from embank.stores.metadata import TAG, WEIGHT, Field, InitSpec, StoredTable, map_name, spans
from embank.stores.record_store import RecordStore
from embank.table import DTYPES
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.storage import TableStorage
from embank.tables.table_set import TableSet


class RecordRows(RowSource):
    """A table's `columns` side by side, as records in the first layout of `stored`. The weights come first."""

    def __init__(self, stored: StoredTable, columns: Sequence[RowSource]) -> None:
        super().__init__((stored.rows, TAG + sum(map(_row_bytes, columns))), torch.uint8)
        self.stored, self.columns = stored, columns

    @classmethod
    def of(cls, store: RecordStore, name: str) -> "RecordRows":
        """A table in a store, with all of its current columns."""
        stored = store.tables[name]
        columns = [StoreRows(store, name, str(f.name), (stored.rows, f.size), torch.uint8) for f in stored.fields]
        return cls(stored, columns)

    def renumbered(self, number: int) -> "RecordRows":
        """The same rows, for a new store that has none of the table's earlier layouts."""
        fields = self.stored.fields[: len(self.columns)]
        return RecordRows(replace(self.stored, number=number, layouts=[fields]), self.columns)

    def read(self, rows: np.ndarray) -> np.ndarray:
        records = np.empty((len(rows), self.shape[1]), np.uint8)
        records[:, :TAG] = 0
        fetched: dict[StoredTable, np.ndarray] = {}
        np.concatenate([column.read_beside(rows, fetched) for column in self.columns], axis=1, out=records[:, TAG:])
        return records


def written_records(tables: Iterable[RecordRows]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The keys and records of all written rows, in chunks."""
    for table, batches in _written_batches(tables):
        for rows, records in table.chunks(batches):
            yield rows + table.stored.first_key, records


def _written_batches(tables: Iterable[RecordRows]) -> Iterator[tuple[RecordRows, Iterable[np.ndarray]]]:
    """A store lists the keys of all its tables together, so those that come straight from one share a single pass."""
    by_store: dict[RecordStore, dict[int, list[RecordRows]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        weights = table.columns[0]
        if type(weights) is StoreRows:  # a `StoredColumn` may have newer rows in its cache
            by_store[weights.store][weights.stored.number].append(table)
        else:
            yield table, weights.written_rows()
    for store, by_number in by_store.items():
        for number, ids in store.ids_by_table():
            for table in by_number[number]:
                yield table, table.columns[0].batches(ids[ids < len(table)])  # a quantized table may have shrunk


def save_stores(tables: TableSet, folder: Path) -> list[StoreEntry]:
    """Links or copies the rows of a module's stores into `folder`. They must have been committed just now."""
    with tables.flushed():
        return [_save_store(store, folder) for store in tables.stores_in_use()]


def _save_store(store: RecordStore, folder: Path) -> StoreEntry:
    encoded = store.metadata()  # which raises if the store is poisoned
    kind = type(store.store).__name__  # the repr of a user's store may show a password
    if isinstance(store.store, Disk):
        return {"type": kind, "note": encoded.decode(), "segments": store.records.snapshot(folder)}  # type: ignore[attr-defined]
    tables = {name: RecordRows.of(store, name).renumbered(stored.number) for name, stored in store.tables.items()}
    return write_store(folder, kind, tables)


def write_store(folder: Path, kind: str, tables: Mapping[str, RecordRows]) -> StoreEntry:
    """Copies the written rows of `tables` to segment files, which `SavedStore` opens."""
    from embank.stores.disk.snapshots import write_segments  # it needs POSIX, and Numba

    encoded = metadata.encode({name: table.stored for name, table in tables.items()})
    segments = write_segments(folder, written_records(tables.values()))
    return {"type": kind, "note": encoded.decode(), "segments": segments}


class SavedStore(RecordStore):
    """A read-only store in a saved folder. Each row is verified as it is read.

    Its files are mapped, so their rows outlive the save that deletes them. With `later`, that waits for `open`.
    """

    def __init__(self, folder: Path, saved: StoreEntry, later: bool = False) -> None:
        from embank.stores.disk.snapshots import Snapshot  # it needs POSIX, and Numba

        self.folder, self.type, self.segments = folder, saved["type"], saved["segments"]
        self._snapshot = Snapshot(folder, self.segments, later=later)
        super().__init__(folder / NAME, self._snapshot, saved["note"].encode())
        self.open = self._snapshot.open

    def column(self, table: str, name: str, shape: list[int]) -> StoreRows:
        stored = self.tables[table]
        rows = StoreRows(self, table, name, shape, DTYPES[stored.init.dtype] if name == WEIGHT else torch.float32)
        span = spans(stored.fields)[name]
        if (shape[0], _row_bytes(rows)) != (stored.rows, span.stop - span.start):
            raise ValueError(f"{name!r} of table {table!r} cannot have shape {shape}")
        return rows

    def counts(self) -> Counter[int]:
        """How many rows were written, by each table's number."""
        counts = Counter[int]()
        for number, ids in self.ids_by_table():
            counts[number] += len(ids)
        return counts

    def verify(self) -> None:
        for stored in self.tables.values():
            if stored.init.file:
                stored.init.file.open()
        with _unless_deleted():
            return self._snapshot.verify()
        self.open()
        for _ in written_records(RecordRows.of(self, name) for name in self.tables):  # reading a row verifies it
            pass


class Rollback:
    """Replaces all that one live store holds by a checkpoint's tables. That lasts from its next commit.

    Making one changes nothing, and raises `Mismatch` if a table would be lost. `tables` are the module's tables in
    `target`, from `restored_table`. `declared` names all of its tables, wherever they live.

    Attributes:
        reads_later: Whether the store goes on reading the checkpoint, which must then stay open.
    """

    def __init__(self, target: RecordStore, tables: Mapping[str, RecordRows], declared: set[str]) -> None:
        self._target, self._tables = target, dict(tables)
        self.reads_later = not isinstance(target.store, Disk | Host | Redis)
        sources = list(dict.fromkeys(_saved_store(table.columns[0]) for table in tables.values()))
        # A disk store can take a saved store's files as they are, if the same tables shared that one.
        only = sources[0] if len(sources) == 1 and isinstance(target.store, Disk) else None
        self._linked = only if only and declared & only.tables.keys() == tables.keys() else None
        for name in sorted(target.tables.keys() - declared - set(map(map_name, declared))):
            self._tables[name] = self._undeclared(name, filter(None, sources))
        if target.parts and (undeclared := target.parts["tables"].keys() - declared):
            raise self._would_lose(min(undeclared))

    def apply(self, checkpoint: object) -> None:
        """Call it within `rolling_back`. It keeps `checkpoint` alive for as long as it reads it."""
        self._target.adopt(self._link() or self._copy(checkpoint))
        self._target.changed = True

    def _undeclared(self, name: str, sources: Iterable[SavedStore]) -> RecordRows:
        """Such a table is saved with its store, so it survives if it has not changed since."""
        for source in sources:
            if name in source.tables and _version(source.tables[name]) == _version(self._target.tables[name]):
                return RecordRows.of(source, name)
        raise self._would_lose(name)

    def _would_lose(self, name: str) -> Mismatch:
        return Mismatch(
            f"{self._target.store} also holds table {name!r}, which the module does not declare and the checkpoint "
            "could not bring back. Load into another store"
        )

    def _link(self) -> bytes | None:
        """Takes the checkpoint's own files, if it can, and returns the new metadata."""
        if source := self._linked:
            encoded = metadata.encode(source.tables | {name: table.stored for name, table in self._tables.items()})
            with _unless_deleted():
                self._target.records.restore(source.folder, source.segments)  # type: ignore[attr-defined]
                return encoded
        return None

    def _copy(self, checkpoint: object) -> bytes:
        """Takes a copy of the written rows, and returns the new metadata."""
        copies = {name: table.renumbered(number) for number, (name, table) in enumerate(self._tables.items())}
        pending = PendingRecords(self._target, list(copies.values()), checkpoint)
        if self.reads_later:
            self._target.records = pending
        else:
            pending.copied()
        for name, table in copies.items():
            table.stored.lay_out(self._tables[name].stored.fields)  # adds the state that starts afresh
        return metadata.encode({name: table.stored for name, table in copies.items()})


class PendingRecords:
    """Stands in for a store's `Records`, and reads `tables` from a checkpoint. The first change copies them there.

    A user's store may be unable to undo a write, so it must get none from a job that only evaluates.
    """

    def __init__(self, store: RecordStore, tables: list[RecordRows], checkpoint: object) -> None:
        self._store, self._tables, self._checkpoint = weakref.proxy(store), tables, checkpoint
        self._own: Records = store.records._own if isinstance(store.records, PendingRecords) else store.records

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        numbers = keys >> ID_BITS
        for number in np.unique(numbers[numbers < len(self._tables)]).tolist():
            at = np.flatnonzero(numbers == number)
            at = at[keys[at].argsort()]  # a `RowSource` needs sorted rows
            records = self._tables[number].read(keys[at] & ID_MASK)
            out[at, : records.shape[1]] = records
        return numbers < len(self._tables)

    def keys(self) -> Iterator[np.ndarray]:
        return (rows + table.stored.first_key for table, batches in _written_batches(self._tables) for rows in batches)

    def copied(self) -> Records:
        """Fills the store's own records, and gives it those back. After an error, it can be called again."""
        self._own.clear()
        for keys, records in written_records(self._tables):
            self._own.write(keys, records)
        self._store.records = self._own
        return self._own

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        self.copied().write(keys, records)

    def commit(self, note: bytes) -> None:
        self.copied().commit(note)

    def clear(self) -> None:
        self._tables = []

    def note(self) -> bytes | None:
        return self._own.note()

    def close(self) -> None:
        self._tables, self._checkpoint = [], None
        self._own.close()


def restored_table(storage: TableStorage, saved: Mapping[str, Any], init: InitSpec) -> RecordRows:
    """The metadata and rows that a table in a store is to have after a load. State that `saved` lacks starts afresh.

    `saved` has the table's weights, unread. If its optimizer is loaded, it also has that one's columns and "step".
    """
    weights, update = saved[WEIGHT], storage.update
    initials = {column.name: column.initial for column in update.rule.columns[1:]} if update else {}
    if _saved_store(weights):
        stored = replace(weights.stored, rows=len(weights))
        copied = tuple(field for field in stored.fields if field.name in saved)
    else:
        columns = {name: saved_rows(column) for name, column in saved.items() if name != "step"}
        start, starts = columns[WEIGHT].start, dict[str, Any](initials)
        if isinstance(start, InitSpec):  # only written rows are copied, and the others must read as they did
            init, starts = start, {name: column.start for name, column in columns.items() if name != WEIGHT}
        copied = _fields(columns, starts)
        stored = StoredTable(0, weights.shape[0], init, [copied])
    if problem := storage.init.other_file(stored.init):
        raise Mismatch(f"it has table {storage.table.name!r}, but {problem}")
    stored.init = stored.init._replace(file=storage.init.file or stored.init.file)  # at the path that it has now
    afresh = {name: column for name, column in storage.state.items() if name not in saved}
    stored.lay_out(copied + _fields(afresh, initials), frozenset(afresh))
    stored.ids = storage.index.description if storage.index else None
    stored.optimizer = update.kind if update else None
    stored.step = int(saved["step"].read()) if "step" in saved else 0
    return RecordRows(stored, [saved_rows(saved[str(field.name)]) for field in copied])


def _fields(columns: Mapping[str, Any], initials: Mapping[str, Any]) -> tuple[Field, ...]:
    return tuple(Field(name, _row_bytes(column), initials.get(name, 0.0)) for name, column in columns.items())


def _row_bytes(column: Any) -> int:
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def _saved_store(column: Any) -> SavedStore | None:
    return column.store if isinstance(column, StoreRows) and isinstance(column.store, SavedStore) else None


def _version(stored: StoredTable) -> tuple[Any, ...]:
    return stored.rows, stored.init, stored.fields, stored.optimizer, stored.step, stored.revision


@contextlib.contextmanager
def _unless_deleted() -> Iterator[None]:
    """Suppresses the error for a file that has gone since it was mapped, as when a save replaces the checkpoint."""
    try:
        yield
    except StoreError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
