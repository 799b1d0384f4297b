"""Deletes ids, and purges what is left of them from stores.

A delete only gives rows their first values and a fresh optimizer state, and frees them in the id map. A purge needs no
list of what was deleted: it resets every row that has no id, and has the stores drop what equals an unwritten row.
"""

import numpy as np
import torch
from torch import Tensor

from embank.errors import ConfigError
from embank.stores.metadata import chunks
from embank.tables.padding import without_padding
from embank.tables.storage import Location
from embank.tables.table_set import TableSet, check_has_rows


def rows_with_ids(tables: TableSet, table: int, ids: Tensor) -> Tensor:
    """The sorted, distinct rows that checked `ids` have."""
    tables.synchronize()
    rows = tables.rows_of(table, ids)
    return rows[rows >= 0].unique()


def delete(tables: TableSet, table: int, ids: Tensor, rows: Tensor) -> None:
    """Forgets checked `ids`, which have `rows`. Hold `lock`."""
    tables.before_change()
    tables.has_edits = True
    if tables.storages[table].has_moving_ids:
        tables.note_changed(table, rows.cpu().numpy())
        tables.forget_ids(table, without_padding(tables.declared[table], ids.unique()))
    _reset(tables, table, rows.cpu().numpy())


def check_purgeable(tables: TableSet) -> None:
    check_has_rows(tables.device)
    tables.check_usable()
    for store in tables.stores:
        store.check()
        if not store.can_purge:
            raise ConfigError(
                f"{store.name} cannot be purged until its open store has a method purge(keys), as only that knows "
                "where it keeps old records. See embank.stores.Records"
            )


def prepare_purge(tables: TableSet) -> None:
    """Resets the free rows, as evicted ids have left their values there, and has every store take the next commit."""
    tables.synchronize()
    mapped = tables.map_trainer.indexes if tables.map_trainer else {}
    written = tables.written_rows() if any(tables.storages[n].location is Location.STORE for n in mapped) else {}
    for table, index in mapped.items():
        free = ~index.row_ids(latest=True)[1].cpu().numpy()
        _reset(tables, table, written[table][free[written[table]]] if table in written else np.flatnonzero(free))
    for store in tables.stores:  # the last commit may still keep the one before it, to go back to
        store.changed = True


def purge_stores(tables: TableSet) -> None:
    """Follows that commit."""
    with tables.flushed():
        for store in tables.stores:
            store.purge()


def _reset(tables: TableSet, table: int, rows: np.ndarray) -> None:
    """Makes sorted, distinct rows as they are in a new table."""
    storage = tables.storages[table]
    with tables.initializing():
        for some in (rows[span] for span in chunks(len(rows), storage.width)):
            if storage.location is Location.STORE:
                _reset_in_store(tables, table, some)
                continue
            for column, values in storage.by_column(storage.first_rows(some)):
                state = None if column is storage.weight else column
                tables.write_rows(table, torch.from_numpy(some).to(column.device), values, state)


def _reset_in_store(tables: TableSet, table: int, rows: np.ndarray) -> None:
    """It passes over rows that are as new, since a record or a delta for one would hold its id."""
    assert tables.caches
    cache, column = tables.caches.store_cache(), tables.storages[table].in_store
    with tables.stores_locked():
        fresh = column.store.unwritten(rows + column.stored.first_key)
    if (differ := (cache.read(table, rows) != fresh).any(axis=1)).any():
        tables.before_change()
        tables.note_changed(table, rows[differ])
        tables.version += 1
        cache.write(table, rows[differ], slice(None), fresh[differ])
