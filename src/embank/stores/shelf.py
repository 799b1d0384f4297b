"""The tables in one open store, as whole rows: those never written, and columns that a record lacks, included."""

from collections.abc import Iterator

import numpy as np

from embank.errors import ConfigError, StoreError
from embank.kernels.arrays import ID_BITS, ID_MASK
from embank.kernels.cpu.copying import copy_rows
from embank.stores import entries
from embank.stores.entries import WEIGHT, Entry, Field, Recipe, spans, width_of
from embank.stores.protocol import Records
from embank.stores.recipes import Recipes
from embank.table import DTYPES, Table

_TAG = 4  # bytes before a record's fields: the index of its layout
_MAX_TABLES = 1 << (63 - ID_BITS)


class Shelf:
    """Calls must come one at a time. Those that take keys take sorted ones, of tables that have the same fields.

    Attributes:
        store: What messages call it.
        changed: Whether a commit would keep anything new.
    """

    def __init__(self, store: object, records: Records, note: bytes | None) -> None:
        self.store, self.records = store, records
        self._recipes: Recipes | None = None  # until `_index` has followed the last change
        self.adopt(note)

    def adopt(self, note: bytes | None) -> None:
        """Takes the tables to be those of `note`."""
        self.entries, self.changed = entries.parse(note, self.store), False
        self._recipes = None

    def declare(self, table: Table, seed: int) -> Entry:
        """The table's entry. One that the store has already keeps its rows, the unwritten ones too."""
        recipe = Recipe.of(table, seed)
        if (entry := self.entries.get(table.name)) is None:
            if len(self.entries) == _MAX_TABLES:
                raise ConfigError(f"a store holds at most {_MAX_TABLES:,} tables")
            fields = (Field(WEIGHT, table.dim * table.dtype.itemsize),)
            entry = self.entries[table.name] = Entry(len(self.entries), table.rows, recipe, [fields])
            self.changed, self._recipes = True, None
        if entry.recipe[-2:] != recipe[-2:] or entry.rows > table.rows:
            raise ConfigError(
                f"table {table.name!r} is declared as {table.rows} x {table.dim}, {table.dtype}, but {self.store} "
                f"holds it as {entry.rows} x {entry.recipe.dim}, {DTYPES[entry.recipe.dtype]}"
            )
        entry.rows = table.rows
        return entry

    def lay_out(self, entry: Entry, fields: tuple[Field, ...], afresh: frozenset[str] = frozenset()) -> None:
        entry.lay_out(fields, afresh)
        self._recipes = None

    def restart(self, entry: Entry, recipe: Recipe) -> None:
        """Has every row of a table take its weights from `recipe`."""
        self.lay_out(entry, entry.fields, frozenset([WEIGHT]))
        entry.recipe, self.changed = recipe, True

    def read(self, keys: np.ndarray) -> np.ndarray:
        """A row of bytes for each of at least one key."""
        if self._recipes is None:
            self._index()
        numbers = keys >> ID_BITS
        fields = self._by_number[numbers[0]].fields
        records = np.empty((len(keys), _TAG + self._widest[numbers[0] : numbers[-1] + 1].max()), np.uint8)
        found, tags = np.asarray(self.records.read(keys, records), bool), _tags(records)
        incomplete = np.flatnonzero(~found | (tags != self._tags[numbers]))
        if len(incomplete):
            older = incomplete[found[incomplete]]
            kept = records[older]
            self._start(records[:, _TAG:], incomplete, keys[incomplete], fields)
            self._carry_over(records[:, _TAG:], older, kept, numbers[older], fields)
        return records[:, _TAG : _TAG + width_of(fields)]

    def blank(self, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Memory for `write`, and the part of it that takes the rows."""
        records = np.empty((count, _TAG + width), np.uint8)
        return records, records[:, _TAG:]

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        """`records` come from `blank`. These keys may be in any order."""
        if self._recipes is None:
            self._index()
        _tags(records)[:], self.changed = self._tags[keys >> ID_BITS], True
        self.records.write(keys, records)

    def written(self, entry: Entry) -> Iterator[np.ndarray]:
        """The ids of a table's rows that have a record, in batches."""
        for keys in self.records.keys():  # noqa: SIM118 (it is no dict)
            yield keys[keys >> ID_BITS == entry.number] & ID_MASK

    def note(self) -> bytes:
        return entries.render(self.entries)

    def commit(self) -> None:
        self.records.commit(self.note())
        self.changed = False

    def _index(self) -> None:
        self._by_number = sorted(self.entries.values(), key=lambda entry: entry.number)
        self._tags = np.array([len(entry.layouts) - 1 for entry in self._by_number], np.uint32)
        self._widest = np.array([max(map(width_of, entry.layouts)) for entry in self._by_number])
        self._recipes = Recipes([entry.recipe for entry in self._by_number])

    def _start(self, rows: np.ndarray, places: np.ndarray, keys: np.ndarray, fields: tuple[Field, ...]) -> None:
        assert self._recipes
        copy_rows(rows, places, self._recipes.weights(keys >> ID_BITS, keys & ID_MASK), None)
        if state := [np.full(field.size // 4, field.initial, np.float32) for field in fields[1:]]:
            copy_rows(rows[:, fields[0].size :], places, np.concatenate(state).view(np.uint8)[None], 0 * places)

    def _carry_over(
        self, rows: np.ndarray, places: np.ndarray, records: np.ndarray, numbers: np.ndarray, fields: tuple[Field, ...]
    ) -> None:
        """Copies what still counts of records that have an earlier layout."""
        kinds = numbers << 32 | _tags(records)
        for kind in np.unique(kinds).tolist() if len(places) else ():
            layouts, tag, chosen = self._by_number[kind >> 32].layouts, kind & 0xFFFFFFFF, np.flatnonzero(kinds == kind)
            if tag >= len(layouts):
                raise StoreError(f"{self.store} holds a record that its note does not describe")
            for name, span in spans(layouts[tag]).items():
                copy_rows(rows[:, spans(fields)[name]], places[chosen], records[:, _TAG:][:, span], chosen)


def _tags(records: np.ndarray) -> np.ndarray:
    return records[:, :_TAG].view("<u4")[:, 0]
