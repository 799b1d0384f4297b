"""The cache through which offloaded tables are served."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from embank.cache.settings import Cache
from embank.engine.storage import Storage
from embank.kernels import Backend
from embank.serving.depot import Depot
from embank.serving.lazy import Offloaded
from embank.serving.table import QuantizedTable
from embank.stores.metadata import StoredTable


class ServedStorage(Storage):
    """A `Storage` over shelves that others have opened, and so it leaves them open when it closes."""

    def __init__(
        self,
        stored: Sequence[QuantizedTable],
        backend: Backend,
        device: torch.device,
        cache: Cache | None,
        depot: Depot | None,
        earlier: Storage | None,
    ) -> None:
        tables = [replace(one.table, rows=max(len(one.rows), 1), ids=None) for one in stored]
        super().__init__(tables, [], backend, device, cache, 0, earlier)
        away = {table: one.rows for table, one in enumerate(stored) if isinstance(one.rows, Offloaded)}
        self.shelf_of, self._entries = (
            {t: rows.shelf for t, rows in away.items()},
            {t: r.entry for t, r in away.items()},
        )
        self._lock = depot.lock if depot else self._lock

    def entry(self, table: int) -> StoredTable:
        return self._entries[table]
