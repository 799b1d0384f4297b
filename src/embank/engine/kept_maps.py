"""Keeps a trained id map in its table's store, so that one commit covers the rows and their owners.

The store holds the map as one more table, whose records are the bytes of the map's arrays. Each array starts a new
record, and the entry's `ids` lists their sizes.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.errors import StoreError
from embank.ids.learner import Learner
from embank.stores.metadata import MAP_RECORD, InitSpec, StoredTable, chunks, map_name

if TYPE_CHECKING:
    from embank.stores.record_store import RecordStore


def keep(shelf: "RecordStore", table: str, learner: Learner) -> None:
    """Writes the records that differ from the store's. They last from the next commit."""
    if learner.progress.orphaned or shelf.poisoned:
        return
    arrays, name = learner.state(), map_name(table)
    entry = shelf.tables.get(name) or shelf.add(name, 0, InitSpec.zeros(MAP_RECORD // 4), MAP_RECORD)
    if entry.ids != (sizes := {key: array.nbytes for key, array in arrays.items()}):
        entry.ids, entry.rows, shelf.changed = sizes, max(entry.rows, sum(map(_records_in, sizes.values()))), True
    for keys, piece in _pieces(entry, arrays):
        with signals_deferred():
            _write(shelf, keys, piece.cpu().numpy())


def restore(shelf: "RecordStore", table: str, learner: Learner) -> str | None:
    """Loads a new map from the store. Returns the reason if it could not.

    Counts that the store lacks, as after a change from "lru" to "lfu", start at zero.
    """
    if (entry := shelf.tables.get(map_name(table))) is None:
        return "the store does not have it"
    arrays, sizes = learner.state(), entry.ids or {}
    if lacking := [name for name in arrays.keys() - learner.optional if sizes.get(name) != arrays[name].nbytes]:
        return f"the store does not have its {min(lacking)}"
    try:
        for keys, piece in _pieces(entry, arrays):
            piece.copy_(torch.from_numpy(shelf.read(keys).flatten()[: len(piece)]))
        problem = learner.flaw_in(arrays)
    except StoreError as error:  # the module must come to be, since `embank.load` repairs its store
        problem = str(error)
    learner.reset() if problem else learner.load(arrays)
    return problem


def _pieces(entry: StoredTable, arrays: Mapping[str, Tensor]) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Keys, and a view of the bytes that their records hold."""
    first = entry.first_key
    for name, size in (entry.ids or {}).items():
        if name in arrays and arrays[name].nbytes == size:
            for span in chunks(_records_in(size), MAP_RECORD):
                piece = arrays[name].view(torch.uint8)[span.start * MAP_RECORD : span.stop * MAP_RECORD]
                yield first + np.arange(span.start, span.stop), piece
        first += _records_in(size)


def _write(shelf: "RecordStore", keys: np.ndarray, piece: np.ndarray) -> None:
    records, rows = shelf.blank(len(keys), MAP_RECORD)
    rows[:] = np.pad(piece, (0, rows.size - len(piece))).reshape(rows.shape)
    if (differ := (rows != shelf.read(keys)).any(axis=1)).any():
        shelf.write(keys[differ], records[differ])


def _records_in(size: int) -> int:
    return -(-size // MAP_RECORD)
