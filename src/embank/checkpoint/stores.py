"""Stores as a checkpoint keeps them: segment files, and a note that says what their records mean."""

import math
import mmap
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from embank.errors import StoreError
from embank.formats.manifest import NAME, StoreEntry
from embank.formats.tensor_file import FileTensor
from embank.kernels.arrays import ID_BITS
from embank.stores import Disk, metadata
from embank.stores.metadata import WEIGHT, packed, spans
from embank.stores.record_store import RecordStore
from embank.table import DTYPES
from embank.tables.commits import commit
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.table_set import TableSet


def save_stores(tables: TableSet, folder: Path) -> list[StoreEntry]:
    """Commits a module's stores, and gives `folder` their rows."""
    with tables.flushed():
        commit(tables)
        return [_save(store, folder) for store in tables.stores_in_use()]


def _save(store: RecordStore, folder: Path) -> StoreEntry:
    from embank.stores.disk.snapshots import write_segments  # which imports Numba

    note, records = store.metadata(), store.records
    if isinstance(store.store, Disk):
        segments = records.snapshot(folder)  # type: ignore[attr-defined]
    else:
        entries = {name: replace(entry, layouts=[entry.fields]) for name, entry in store.tables.items()}
        batches = (packed(entries[name], ids, [values]) for name, ids, values in store.scan(entries))
        note, segments = metadata.encode(entries), write_segments(folder, batches)
    # Only the class is named, since the repr of a user's store may show a password.
    return {"type": type(store.store).__name__, "note": note.decode(), "segments": segments}


class SavedStore(RecordStore):
    """A store's rows in a checkpoint, each verified as it is read.

    Its files are mapped, so their rows outlive the save that deletes them. With `later`, that waits for `open`.
    """

    def __init__(self, folder: Path, saved: StoreEntry, later: bool = False) -> None:
        from embank.stores.disk.snapshots import Snapshot  # which imports Numba

        self.folder, self.type = folder, saved["type"]
        self.segments = saved["segments"]
        snapshot = Snapshot(folder, self.segments, later=later)
        super().__init__(folder / NAME, snapshot, saved["note"].encode())
        self.open = snapshot.open

    def column(self, table: str, name: str, shape: list[int]) -> StoreRows:
        entry = self.tables[table]
        dtype, span = DTYPES[entry.init.dtype] if name == WEIGHT else torch.float32, spans(entry.fields)[name]
        if (shape[0], math.prod(shape[1:]) * dtype.itemsize) != (entry.rows, span.stop - span.start):
            raise ValueError(f"{name!r} of table {table!r} cannot have shape {shape}")
        return StoreRows(self, table, name, tuple(shape), dtype)

    def counts(self) -> Counter[int]:
        """How many rows were written, by each table's number."""
        counts = Counter[int]()
        for keys in self.records.keys():  # noqa: SIM118 (it is no dict)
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
            for _ in self.scan(self.tables):  # reading a row checks it
                pass


def was_deleted(error: StoreError) -> bool:
    """Whether a file has gone since it was mapped, as it does when a save replaces the checkpoint."""
    return isinstance(error.__cause__, FileNotFoundError)


class FileRows(RowSource):
    """A column of a table that was saved from memory. Verify its file first."""

    def __init__(self, tensor: FileTensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor

    def read(self, rows: np.ndarray) -> np.ndarray:
        tensor = self._tensor
        # Mapped anew each time, so that the pages read so far do not count against the process.
        pages = mmap.mmap(tensor.file.shared.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, np.uint8, tensor.nbytes, tensor.offset).reshape(len(self), -1).take(rows, 0)
