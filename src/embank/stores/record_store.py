"""Tables on top of a store's raw records: whole rows by key, with defaults for whatever was never written."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from embank.errors import ConfigError, LostRowsError, StoreError
from embank.kernels import cpu
from embank.kernels.arrays import ID_BITS, ID_MASK
from embank.protocols import Records, is_store
from embank.stores import Disk, Redis, metadata
from embank.stores.metadata import (
    MAP_RECORD,
    TAG,
    WEIGHT,
    Field,
    InitSpec,
    Joint,
    RowInitializer,
    StoredTable,
    chunks,
    fresh_state,
    map_name,
    new_revision,
    quantize_weights,
    spans,
    width_of,
)
from embank.table import DTYPES, Table

_MAX_TABLES = 1 << (63 - ID_BITS)


class RecordStore:
    """An open store of any type, with the metadata of its tables.

    Calls must come one at a time. The keys in one call belong to tables of one `kind`, in the order of their numbers.

    Attributes:
        store: The store itself, or whatever names it in messages.
        records: The store's raw records.
        tables: Each table's metadata, by name.
        changed: Whether a commit would keep anything new.
        joint: That of the last commit.
        rows_read: How many rows were asked for, those without a record included.
        parts: How a sharded module had divided the store when it was opened, or None.
        can_purge: Whether its own records have the method `purge`.
        suspects: The numbers of the tables in reads that found damage.
    """

    def __init__(self, store: object, records: Records, note: bytes | None, names: Iterable[str] = ()) -> None:
        self.store, self.records, self.is_open = store, records, True
        self._initializer: RowInitializer | None = None  # None from a change to the tables until `_index` has run
        self.rows_read = self.rows_written = 0
        self.parts: dict[str, Any] | None = None
        self.suspects: set[int] = set()
        self.can_purge = hasattr(records, "purge")
        self.adopt(note)
        self._names = list(names)  # of the tables that it is opened for
        self.joint = metadata.joint_of(note, self._names)

    @property
    def name(self) -> str:
        return name_of(self.store)

    def has_commit(self) -> bool:
        """Whether a commit would replace any table, here or in the parts of a sharded module."""
        with contextlib.suppress(StoreError):  # a damaged note is worth nothing
            return bool(self.parts or metadata.decode(self.records.note(), self.store))
        return False

    def free_parts(self) -> None:
        """Empties the parts that a sharded module had left, if a load has replaced them and was committed."""
        if (parts := self.parts) and not (self._poison or self.changed):
            self.parts = None
            for rank in metadata.ranks_with_parts(parts):
                with contextlib.suppress(StoreError):  # a part that is in use only takes room
                    empty(metadata.part(self.store, parts, rank))

    def adopt(self, note: bytes | None) -> None:
        """Replaces the tables by those of the encoded metadata `note`, and ends any poisoning."""
        self.tables = metadata.decode(note, self.store)
        self.changed = False
        self._initializer = None
        self._poison = ""
        self._rewritten = np.zeros(_MAX_TABLES, bool)  # by number, since the last commit

    def poison(self, reason: str) -> None:
        """Marks the store as unusable until `adopt`: reads and writes raise `reason`, and commits do nothing."""
        self._initializer = None
        self._poison = reason

    @property
    def poisoned(self) -> bool:
        return bool(self._poison)

    def declare(self, table: Table, init: InitSpec) -> StoredTable:
        """Finds or adds a table. One that the store has already keeps its rows and its initializer."""
        if (stored := self.tables.get(table.name)) is None:
            stored = self.add(table.name, table.rows, init, table.dim * table.dtype.itemsize)
        if (stored.init.dim, stored.init.dtype) != (init.dim, init.dtype) or stored.rows > table.rows:
            raise ConfigError(
                f"table {table.name!r} is declared as {table.rows} x {table.dim}, {table.dtype}, but {self.store} "
                f"holds it as {stored.rows} x {stored.init.dim}, {DTYPES[stored.init.dtype]}"
            )
        stored.rows = table.rows
        return stored

    def add(self, name: str, rows: int, init: InitSpec, size: int) -> StoredTable:
        """Adds a table, whose weights take `size` bytes."""
        if len(self.tables) == _MAX_TABLES:
            raise ConfigError(f"a store holds at most {_MAX_TABLES:,} tables")
        stored = self.tables[name] = StoredTable(len(self.tables), rows, init, [(Field(WEIGHT, size),)])
        self.changed = True
        self._initializer = None
        return stored

    def lay_out(self, stored: StoredTable, fields: tuple[Field, ...], afresh: frozenset[str] = frozenset()) -> None:
        """Changes a table's columns, as `StoredTable.lay_out` does. No record is rewritten."""
        stored.lay_out(fields, afresh)
        self._rewritten[stored.number] |= bool(afresh)
        self._initializer = None

    def reinitialize(self, stored: StoredTable, init: InitSpec) -> None:
        """Resets a table's weights: every row takes them from `init` until it is written again."""
        self.lay_out(stored, stored.fields, frozenset([WEIGHT]))
        stored.init = init
        self.changed = True

    def rekey(self, stored: StoredTable, key: int) -> None:
        """Gives a table's initializer another key. Only rows that were never written change."""
        stored.init, self.changed, self._initializer = stored.init._replace(key=key), True, None

    def read(self, keys: np.ndarray) -> np.ndarray:
        """Reads a uint8 row, in the current layout, for each key. There must be at least one key."""
        return self._read(keys, self._initializer or self._index())

    def read_served(self, keys: np.ndarray) -> np.ndarray | None:
        """`read` without the stores' lock, for quantized rows that nobody writes meanwhile.

        Returns None if the rows are not quantized, or the store takes only one call at a time.
        """
        initializer = self._initializer
        if (
            initializer
            and self._by_number[keys[0] >> ID_BITS].quantized
            and getattr(self.records, "reads_overlap", False)
        ):
            return self._read(keys, initializer)
        return None

    def _read(self, keys: np.ndarray, initializer: RowInitializer) -> np.ndarray:
        first, count, tags = int(keys[0]) >> ID_BITS, len(keys), self._tags
        fields = self._by_number[first].fields
        records = np.empty((count, TAG + self._widest[first]), np.uint8)
        try:
            found = np.ascontiguousarray(self.records.read(keys, records), bool).reshape(count)
        except LostRowsError:
            self.suspects.update(np.unique(keys >> ID_BITS).tolist())
            raise
        self.rows_read += count
        if len(incomplete := cpu.slots.outdated(keys, found, records, tags)):
            older = incomplete[found[incomplete]]
            old_records = records[older]
            self._initialize(records[:, TAG:], incomplete, keys[incomplete], fields, initializer)
            if len(older):
                self._upgrade(records[:, TAG:], older, old_records, keys[older] >> ID_BITS, fields)
        return records[:, TAG : TAG + width_of(fields)]

    def unwritten(self, keys: np.ndarray) -> np.ndarray:
        """What `read` would give for keys of one table, if they had no record."""
        initializer = self._initializer or self._index()
        fields = self._by_number[keys[0] >> ID_BITS].fields
        rows = np.empty((len(keys), width_of(fields)), np.uint8)
        self._initialize(rows, np.arange(len(keys)), keys, fields, initializer)
        return rows

    def blank(self, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Allocates records for `write`. Returns them, and the view of them that takes the rows."""
        records = np.empty((count, TAG + width), np.uint8)
        return records, records[:, TAG:]

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        """Writes records that come from `blank`. These keys may be in any order."""
        if self._initializer is None:
            self._index()
        numbers = keys >> ID_BITS
        _tags(records)[:] = self._tags[numbers]
        self._rewritten[numbers] = True
        self.changed = True
        self.records.write(keys, records)
        self.rows_written += len(keys)

    def written(self, stored: StoredTable) -> Iterator[np.ndarray]:
        """The ids of a table's rows that have a record, in batches."""
        self.check()
        for keys in self.records.keys():  # noqa: SIM118 (it is no dict)
            # A quantized table may have shrunk, and left records beyond its rows.
            yield keys[(keys >= stored.first_key) & (keys <= stored.first_key + stored.rows - 1)] & ID_MASK

    def keys(self) -> np.ndarray:
        """The keys of all records, sorted."""
        self.check()
        keys = np.concatenate([np.empty(0, np.int64), *self.records.keys()])
        keys.sort()
        return keys

    def ids_by_table(self) -> Iterator[tuple[int, np.ndarray]]:
        """The ids of all records, from one pass over the store. Each batch is sorted, and has its table's number."""
        for batch in map(np.sort, self.records.keys()):
            for keys in np.split(batch, np.flatnonzero(np.diff(batch >> ID_BITS)) + 1):
                if len(keys):
                    yield int(keys[0] >> ID_BITS), keys & ID_MASK

    def metadata(self) -> bytes:
        """The tables' metadata, encoded."""
        self.check()
        return metadata.encode(self.tables)

    def commit(self, joint: Joint | None = None) -> None:
        """Makes all writes and the metadata durable. Each table that has changed gets a new revision."""
        if not self._poison:
            for stored in self.tables.values():
                if self._rewritten[stored.number]:
                    stored.revision = new_revision()
            self._rewritten[:] = False
            note = metadata.encode(self.tables, joint)
            undoable = {"undoable": True} if joint and joint.awaited and isinstance(self.store, Disk | Redis) else {}
            self.records.commit(note, **undoable)
            self.joint = joint or metadata.joint_of(note, self._names)
        self.changed = False

    def purge(self) -> None:
        """Follows a commit. Removes the replaced records, and those that no read could tell from an unwritten row.

        A deleted row is one of those, so no list of deleted ids has to be kept, and a kill cannot lose one.
        """
        self.check()
        names, needless = {stored.number: name for name, stored in self.tables.items()}, [np.empty(0, np.int64)]
        for number, rows in self.ids_by_table():
            if not (stored := self.tables[names[number]]).quantized:
                end = stored.rows
                if names[number].endswith(map_name("")) and stored.ids:  # its arrays may have shrunk
                    end = sum(-(-size // MAP_RECORD) for size in stored.ids.values())
                keys, beyond = np.split(rows + stored.first_key, [rows.searchsorted(end)])
                needless.append(beyond)
                for some in (keys[span] for span in chunks(len(keys), width_of(stored.fields))):
                    needless.append(some[(self.read(some) == self.unwritten(some)).all(axis=1)])
        self.records.purge(np.concatenate(needless))  # type: ignore[attr-defined]

    def undo(self) -> bool:
        """Goes back from a commit that awaits other stores, if it can. Nothing may have used the store yet."""
        if self._poison or not (isinstance(self.store, Disk | Redis) and self.records.undo_commit()):  # type: ignore[attr-defined]
            return False
        self.adopt(note := self.records.note())
        self.joint = metadata.joint_of(note, self._names)
        return True

    @property
    def is_read_only(self) -> bool:
        """Whether it is a copy in a saved folder, and not a store that was opened."""
        return not is_store(self.store)

    def forget_content(self, tables: Iterable[StoredTable]) -> None:
        """Commits that quantized tables no longer have their `content`, so that no other module adopts their rows."""
        if named := [(stored, stored.quantized) for stored in tables if stored.quantized and stored.quantized.content]:
            try:
                for stored, quantized in named:
                    stored.quantized = quantized._replace(content=None)
                self.commit()
            except BaseException:
                for stored, quantized in named:
                    stored.quantized = quantized
                raise

    def close(self) -> None:
        """Closes it without a commit of its rows. The next module copies quantized tables anew if they were damaged."""
        self.is_open = False
        with contextlib.closing(self.records), contextlib.suppress(StoreError):
            self.forget_content(stored for stored in self.tables.values() if stored.number in self.suspects)

    def check(self) -> None:
        """Raises if it is poisoned."""
        if self._poison:
            raise StoreError(f"{self._poison}. Use embank.load to go back to a checkpoint")

    def _index(self) -> RowInitializer:
        """Builds what reads and writes look up by a table's number."""
        self.check()
        self._by_number = sorted(self.tables.values(), key=lambda stored: stored.number)
        self._tags = np.array([len(stored.layouts) - 1 for stored in self._by_number], np.uint32)
        widest: dict[Any, int] = {}  # record, of each kind of table
        for stored in self._by_number:
            widest[stored.kind] = max(widest.get(stored.kind, 0), *map(width_of, stored.layouts))
        self._widest = [widest[stored.kind] for stored in self._by_number]
        self._initializer = RowInitializer([stored.init for stored in self._by_number])
        return self._initializer

    def _initialize(
        self, rows: np.ndarray, at: np.ndarray, keys: np.ndarray, fields: tuple[Field, ...], initializer: RowInitializer
    ) -> None:
        """Fills `rows[at]` with the initial weights and optimizer state of `keys`."""
        stored = self._by_number[keys[0] >> ID_BITS]
        if stored.quantized and stored.quantized.complete:
            raise LostRowsError(f"{self.store} has lost rows that were written to it: open or quantize them again")
        weights = initializer.weights(keys >> ID_BITS, keys & ID_MASK)
        if stored.quantized:
            weights = quantize_weights(weights, stored.init, stored.quantized.precision)
        cpu.copy_rows(rows, at, weights, None)
        if fields[1:]:
            cpu.copy_rows(rows[:, fields[0].size :], at, fresh_state(fields)[None], 0 * at)

    def _upgrade(
        self, rows: np.ndarray, at: np.ndarray, records: np.ndarray, numbers: np.ndarray, fields: tuple[Field, ...]
    ) -> None:
        """Copies to `rows[at]` the columns that still exist, from `records` of earlier layouts."""
        groups = numbers << 32 | _tags(records)
        for group in np.unique(groups).tolist():
            number, tag = divmod(group, 1 << 32)
            layouts = self._by_number[number].layouts
            if tag >= len(layouts):
                raise LostRowsError(f"{self.store} holds a record that its note does not describe")
            chosen = np.flatnonzero(groups == group)
            for name, span in spans(layouts[tag]).items():
                cpu.copy_rows(rows[:, spans(fields)[name]], at[chosen], records[:, TAG:][:, span], chosen)


def name_of(store: object) -> str:
    """For messages. The repr of a user's store may show a password."""
    return str(store) if isinstance(store, Disk | Redis) else f"a {type(store).__name__}"


def _tags(records: np.ndarray) -> np.ndarray:
    return records[:, :TAG].view("<u4")[:, 0]


def open_store(store: Any, names: Iterable[str] = ()) -> RecordStore:
    """Opens a value of `Table(storage=...)`. If only a load can make it usable, the result is poisoned."""
    records = store.open()
    try:
        return _with_metadata(store, records, names)
    except BaseException:
        records.close()
        raise


def _with_metadata(store: Any, records: Records, names: Iterable[str]) -> RecordStore:
    try:
        note = records.note()
    except StoreError as error:
        if not isinstance(store, Disk | Redis):
            raise
        # The metadata is damaged, and a load can repair only a store that is open.
        result = RecordStore(store, records, None)
        result.poison(str(error))
        return result
    result = RecordStore(store, records, note, names)
    if note and (parts := json.loads(note).get(metadata.PARTS)) is not None:
        result.parts = parts
        result.poison(f"{store} was last used by a sharded module, whose ranks each have a part of it")
    return result


def opened(store: Any) -> contextlib.closing[Any]:
    """A context with a store's raw records."""
    return contextlib.closing(store.open())


def empty(store: Any) -> None:
    """Removes all of a store's tables and rows, and commits that."""
    with opened(store) as records:
        records.clear()
        records.commit(metadata.encode({}))
