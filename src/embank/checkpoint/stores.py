"""Stores as a checkpoint keeps them: segment files, and a note that says what their records mean."""

import math
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from embank.engine.rows import Rows
from embank.engine.stored_column import LazyColumn, RecordColumn
from embank.errors import StoreError
from embank.formats.manifest import NAME, StoreEntry
from embank.formats.tensor_file import FileTensor
from embank.kernels.arrays import ID_BITS
from embank.stores import Disk, metadata
from embank.stores.metadata import WEIGHT, StoredTable, packed, spans
from embank.table import DTYPES

if TYPE_CHECKING:
    from embank.stores.record_store import RecordStore


def save_stores(rows: Rows, folder: Path) -> list[StoreEntry]:
    """Commits a module's stores, and gives `folder` their rows."""
    assert rows.storage
    with rows.storage.flushed():
        rows.commit()
        return [_save(shelf, folder) for shelf in rows.storage.shelves]


def _save(shelf: "RecordStore", folder: Path) -> StoreEntry:
    from embank.stores.disk.snapshots import write_segments  # which imports Numba

    note, records = shelf.metadata(), shelf.records
    if isinstance(shelf.store, Disk):
        segments = records.snapshot(folder)  # type: ignore[attr-defined]
    else:
        entries = {name: replace(entry, layouts=[entry.fields]) for name, entry in shelf.tables.items()}
        batches = (packed(entries[name], ids, [values]) for name, ids, values in shelf.scan(entries))
        note, segments = metadata.encode(entries), write_segments(folder, batches)
    # Only the class is named, since the repr of a user's store may show a password.
    return {"type": type(shelf.store).__name__, "note": note.decode(), "segments": segments}


class SavedStore:
    """Its files are mapped, so their rows outlive the save that deletes them. With `later`, that waits for `open`."""

    def __init__(self, folder: Path, saved: StoreEntry, later: bool = False) -> None:
        from embank.stores.disk.snapshots import Snapshot  # these import Numba
        from embank.stores.record_store import RecordStore

        self.folder, self.type = folder, saved["type"]
        self.segments = saved["segments"]
        snapshot = Snapshot(folder, self.segments, later=later)
        self.shelf, self.open = RecordStore(folder / NAME, snapshot, saved["note"].encode()), snapshot.open

    def column(self, table: str, name: str, shape: list[int]) -> "SavedColumn":
        entry = self.shelf.tables[table]
        dtype, span = DTYPES[entry.init.dtype] if name == WEIGHT else torch.float32, spans(entry.fields)[name]
        if (shape[0], math.prod(shape[1:]) * dtype.itemsize) != (entry.rows, span.stop - span.start):
            raise ValueError(f"{name!r} of table {table!r} cannot have shape {shape}")
        return SavedColumn(self, table, name, tuple(shape), dtype)

    def counts(self) -> Counter[int]:
        """How many rows were written, by each table's number."""
        counts = Counter[int]()
        for keys in self.shelf.records.keys():  # noqa: SIM118 (it is no dict)
            numbers, sizes = np.unique(keys >> ID_BITS, return_counts=True)
            counts.update(dict(zip(numbers.tolist(), sizes.tolist(), strict=True)))
        return counts

    def verify(self) -> None:
        from embank.stores.disk.snapshots import verify_segments

        try:
            verify_segments(self.folder, self.segments)
        except StoreError as error:
            if not was_deleted(error):
                raise
            self.open()
            for _ in self.shelf.scan(self.shelf.tables):  # reading a row checks it
                pass


def was_deleted(error: StoreError) -> bool:
    """Whether a file has gone since it was mapped, as it does when a save replaces the checkpoint."""
    return isinstance(error.__cause__, FileNotFoundError)


class SavedColumn(RecordColumn):
    """A column of a table that was saved from a store. Each row is verified as it is read."""

    def __init__(self, store: SavedStore, table: str, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(name, shape, dtype)
        self.store, self.table = store, table

    @property
    def entry(self) -> StoredTable:
        return self.store.shelf.tables[self.table]

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self.store.shelf.read(ids + self.entry.first_key)[:, self._span()]

    def _written(self) -> Iterator[np.ndarray]:
        return self.store.shelf.written(self.entry)


class DenseColumn(LazyColumn):
    """A column of a table that was saved from memory. Verify its file first."""

    def __init__(self, stored: FileTensor) -> None:
        super().__init__(stored.name, stored.shape, stored.dtype)
        self._stored = stored

    def read(self, ids: np.ndarray) -> np.ndarray:
        stored = self._stored
        # Mapped anew each time, so that the pages read so far do not count against the process.
        pages = mmap.mmap(stored.file.shared.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, np.uint8, stored.nbytes, stored.offset).reshape(len(self), -1).take(ids, 0)
