"""A prefetcher's open store, and the quantized tables in it."""

import contextlib
import os
import threading
from collections.abc import Collection

import numpy as np

from embank.errors import ConfigError, LostRowsError, StoreError
from embank.formats.tensor_file import RunningChecksum
from embank.serving.lazy import LazyRows, pieces
from embank.serving.table import QuantizedTable
from embank.stores import Store
from embank.stores.metadata import WEIGHT, Field, InitSpec, QuantizedSpec, StoredTable
from embank.stores.record_store import open_store


class Depot:
    """Each table has two entries in the store, so that new rows can go into one while the other is served."""

    def __init__(self, store: Store) -> None:
        self.store, self.lock, self.shelf = store, threading.RLock(), open_store(store)
        try:
            if trained := [name for name, entry in self.shelf.tables.items() if not entry.quantized]:
                raise ConfigError(f"{store} holds the training table {trained[0]!r}: give serving a store of its own")
            self._recover()
        except BaseException:
            self.close()
            raise

    def _recover(self) -> None:
        """Clears a store that was left half written. It holds only copies, so nothing is lost."""
        self.shelf.metadata()  # raises if it is damaged, and then the store may hold more than copies
        try:
            self.shelf.records.read(np.zeros(1, np.int64), np.empty((1, 1), np.uint8))
        except LostRowsError:
            if not self.shelf.tables:
                raise
            self.shelf.records.clear()
            self.shelf.adopt(None)

    def find(self, source: QuantizedTable, content: str | None) -> StoredTable | None:
        """An entry that holds the rows of `source` already."""
        served, shape = _served(source, content), (len(source.rows), source.table.dim)
        for entry in filter(None, map(self.shelf.tables.get, _names(source))):
            if content and entry.quantized == served and (entry.rows, entry.init.dim) == shape and self._holds(entry):
                return entry
        return None

    def write(self, source: QuantizedTable, content: str | None, in_use: Collection[StoredTable]) -> StoredTable:
        """Copies a table to whichever of its two entries is not `in_use`. `content` names the rows, if known."""
        rows, served = source.rows, _served(source, content)
        recipe = rows.recipe if isinstance(rows, LazyRows) else None
        with self.lock:
            name = next(name for name in _names(source) if self.shelf.tables.get(name) not in in_use)
            entry = self._blank(name, len(rows), rows.shape[1], recipe or InitSpec.zeros(source.table.dim))
            entry.quantized = served._replace(content=None)
            self.shelf.suspects.discard(entry.number)
            self.shelf.commit()  # so that no note can promise rows that are being overwritten
        checksum = RunningChecksum()
        for ids, piece in pieces(rows):
            records, room = self.shelf.blank(*piece.shape)
            room[:] = piece
            if not content and not recipe:
                checksum.add(np.ascontiguousarray(piece))
            with self.lock:
                self.shelf.write(ids + entry.first_key, records)
        with self.lock:
            entry.quantized = served._replace(content=content or (os.urandom(8).hex() if recipe else str(checksum)))
            self.shelf.commit()
        return entry

    def disown(self, entries: Collection[StoredTable]) -> None:
        """Removes the entries' `content` before their rows change, so that no other module adopts them."""
        if named := [(entry, entry.quantized) for entry in entries if entry.quantized and entry.quantized.content]:
            with self.lock:
                try:
                    for entry, served in named:
                        entry.quantized = served._replace(content=None)
                    self.shelf.commit()
                except BaseException:
                    for entry, served in named:
                        entry.quantized = served
                    raise

    def close(self) -> None:
        """Tables in which damage was found are copied anew by the next module."""
        with self.lock, contextlib.closing(self.shelf.records), contextlib.suppress(StoreError):
            self.disown([entry for entry in self.shelf.tables.values() if entry.number in self.shelf.suspects])

    def _holds(self, entry: StoredTable) -> bool:
        """Whether the store has the entry's rows and not just its note, going by a sample."""
        with self.lock, contextlib.suppress(LostRowsError):
            self.shelf.read(entry.first_key + np.unique(np.linspace(0, entry.rows - 1, 64).astype(np.int64)))
            return True
        return False

    def _blank(self, name: str, rows: int, width: int, recipe: InitSpec) -> StoredTable:
        if (entry := self.shelf.tables.get(name)) is None:
            return self.shelf.add(name, rows, recipe, width)
        entry.rows, entry.init = rows, recipe
        self.shelf.lay_out(entry, (Field(WEIGHT, width),), frozenset([WEIGHT]))
        return entry


def _names(source: QuantizedTable) -> list[str]:
    return [f"{side}:{source.table.name}" for side in "ab"]


def _served(source: QuantizedTable, content: str | None) -> QuantizedSpec:
    return QuantizedSpec(source.precision, not (isinstance(source.rows, LazyRows) and source.rows.recipe), content)
