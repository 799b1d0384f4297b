"""Quantized tables where kernels can address them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank.engine.columns import alias
from embank.engine.memory import Memory
from embank.formats.mapped import MappedFiles
from embank.ids import Finder
from embank.kernels import backend_for
from embank.kernels.arrays import TABLE
from embank.serving.codec import code_of
from embank.serving.finding import finder_over
from embank.serving.lazy import Offloaded
from embank.serving.prefetcher import Offloading
from embank.serving.table import QuantizedTable
from embank.stores.metadata import WEIGHT

if TYPE_CHECKING:
    from embank.cache.caches import Caches
    from embank.serving.depot import Depot
    from embank.serving.storage import ServedStorage


class QuantizedRows(Memory):
    """A fixed set of tables on one device, each a contiguous tensor or `Offloaded`. Only their contents change.

    Attributes:
        mapping: None unless a table has a map. Then every id is mapped to a row before a lookup, and this rises
            whenever a map changes.
        in_file: Whether the tensors lie in mapped files.
        mapped: Those files, until all their bytes are verified.
        checksums: The files' checksum of each tensor, by its `id`, until it may have changed.
        successor: The reader that has taken over, once these rows are closed.
    """

    def __init__(
        self,
        stored: Sequence[QuantizedTable],
        offloading: Offloading | None = None,
        device: torch.device | None = None,
        depot: "Depot | None" = None,
        earlier: "QuantizedRows | None" = None,
    ) -> None:
        self.stored, self.offloading, self.depot = tuple(stored), offloading or Offloading(), depot
        self.device, self.tables = device or stored[0].rows.device, tuple(one.table for one in stored)
        self.mapping = 0 if any(one.kind for one in stored) else None
        self.remapped = frozenset(table for table, one in enumerate(stored) if one.remap is not None)
        self.in_file, self.checksums = False, dict[int, str]()
        self.mapped: MappedFiles | None = None
        self.storage: ServedStorage | None = None
        self.successor: Any = None
        features = sum(len(table.poolings) for table in self.tables)
        self._backend = None if self.device.type == "meta" else backend_for(self.device, features)
        self._finders: dict[int, Finder] = {}
        for table, one in enumerate(stored) if self._backend else ():
            if earlier and one.owners is not None and one.owners is earlier.stored[table].owners:
                self._finders[table] = earlier.finder(table)
            elif one.table.ids:
                self.finder(table)
        if any(isinstance(one.rows, Offloaded) for one in stored):
            self._add_cache(earlier)

    def finder(self, table: int) -> Finder:
        """A table's map, built at first use. A remap needs one only when it is changed."""
        if table not in self._finders:
            self._finders[table] = finder_over(self.stored[table], self.device, self.backend)
        return self._finders[table]

    def _add_cache(self, earlier: "QuantizedRows | None") -> None:
        from embank.serving.storage import ServedStorage  # which imports Numba

        cache = self.offloading.prefetcher.cache if self.offloading.prefetcher else None
        before = earlier.storage if earlier else None
        self.storage = storage = ServedStorage(self.stored, self.backend, self.device, cache, self.depot, before)
        assert storage.caches  # so that a lack of memory shows now
        self.stored = tuple(
            replace(one, rows=Offloaded(rows.shelf, rows.entry, rows.in_folder, (storage, table)))
            if isinstance(rows := one.rows, Offloaded)
            else one
            for table, one in enumerate(self.stored)
        )

    def stay_in_file(self, earlier: "QuantizedRows") -> None:
        """Takes over the checksums and unverified blocks of the mapped tensors that it shares with `earlier`."""
        tensors = [tensor for one in self.stored for tensor in one.tensors.values() if isinstance(tensor, Tensor)]
        self.in_file, self.mapped = earlier.in_file, earlier.mapped.only(tensors) if earlier.mapped else None
        self.checksums = {id(one): known for one in tensors if (known := earlier.checksums.get(id(one)))}

    def close(self, successor: Any) -> None:
        """Closes the cache, and the store unless the reader `successor` uses it too."""
        self.successor, storage, self.storage = successor, self.storage, None
        if storage:
            storage.close()
        if self.depot and self.depot is not successor.rows.depot:
            self.depot.close()

    @property
    def version(self) -> int:
        return storage.version if (storage := self.storage) else 0

    @property
    def caches(self) -> "Caches | None":
        return storage.caches if (storage := self.storage) else None

    def records(self) -> np.ndarray:
        records = np.zeros(len(self.stored), TABLE)
        for table, (record, one) in enumerate(zip(records, self.stored, strict=True)):
            record["dim"], record["dtype"] = one.table.dim, code_of(one.precision)
            record["id_space"] = 0 if self.mapping is None else one.table.rows
            record["remap"] = 0 if one.remap is None else one.remap.data_ptr()
            if one.table.ids:
                self.finder(table).describe(record)
            if isinstance(one.rows, Tensor):
                record["columns"][0], record["rows"], record["strides"][0] = one.rows.data_ptr(), *one.rows.shape
            elif caches := self.caches:
                caches.describe(table, record, [WEIGHT])
        return records

    def held(self) -> object:
        return self.stored, self._finders, caches.held() if (caches := self.caches) else None

    def verified(self, tensor: Tensor) -> Tensor:
        if mapped := self.mapped:
            mapped.verify_whole(tensor)
        return tensor

    def verify(self, tensor: object, rows: Tensor) -> None:
        """Raises if these rows of a table's tensor, which are about to be used, are damaged in their file."""
        if (mapped := self.mapped) and isinstance(tensor, Tensor):
            mapped.verify_rows(tensor, alias(rows).numpy())  # or else the caller could never resize its ids

    def verify_all(self) -> None:
        if mapped := self.mapped:
            mapped.verify_all()
            self.mapped = None

    def views(self) -> list[QuantizedTable]:
        """The tables, verified, as tensors that can be handed out."""
        self.verify_all()
        self.checksums = {}
        return [one.over(alias(t) if isinstance(t, Tensor) else t for t in one.parts.values()) for one in self.stored]
