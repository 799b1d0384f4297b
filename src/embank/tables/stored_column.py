"""A live view of a column that is in a store, which stands in for a tensor in a state dict."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import uninterrupted
from embank.errors import UsageError
from embank.stores.metadata import WEIGHT
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.watched import Watcher, unwatched, watch

if TYPE_CHECKING:
    from embank.tables.table_set import TableSet


class StoredColumn(StoreRows):
    """The weights or some optimizer state of a table in a store. Index it by a slice or by rows, to read or assign.

    Indexing reads the rows once. As with a tensor, a change in place to a slice or to one row reaches the table.

    Attributes:
        number: Its table's number in `tables`.

    Example:
        >>> table = embank.Table("item", 10**9, 4, storage=embank.stores.Host())
        >>> column = embank.EmbeddingBags([table], cache=embank.Cache("1MiB")).state_dict()["item.weight"]
        >>> column[[7, 9]] = torch.ones(2, 4)
        >>> column[7].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """

    def __init__(self, tables: "TableSet", number: int, rows: StoreRows) -> None:
        super().__init__(rows.store, rows.table, rows.name, rows.shape, rows.dtype)
        self.tables, self.number = tables, number

    @uninterrupted
    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.tables.read_bytes(self.number, rows, self)

    read_beside = RowSource.read_beside  # through the cache, and not straight from the store

    @uninterrupted
    def __getitem__(self, index: Any) -> Tensor:
        rows, storage = (read := super().__getitem__)(index), self.tables.storages[self.number]
        if not isinstance(index, slice | int | np.integer):
            return rows

        def before(writes: bool) -> None:
            if writes and not torch.equal(*(one.reshape(-1).view(torch.uint8) for one in (rows, read(index)))):
                raise UsageError(f"these rows of {self} have changed since: index it again, or change a clone()")

        watcher = Watcher(before, lambda: self.__setitem__(index, rows))
        is_mapped = self.name == WEIGHT and storage.has_moving_ids
        return watch(rows.detach(), watcher.over_weights_of(storage.table) if is_mapped else watcher)

    def __create_write_items__(self, *_: Any) -> NoReturn:
        # It would pickle the column, and a load would then replace the state dict's entry and leave the table alone.
        raise UsageError("torch.distributed.checkpoint cannot load into a table in a store: use embank.save and load")

    def __setitem__(self, index: Any, values: Tensor) -> None:
        rows, which = self._distinct(index)
        values = torch.as_tensor(unwatched(values)).detach().to("cpu", self.dtype)
        values = values.expand(*(rows if which is None else which).shape, *self.shape[1:]).reshape(-1, *self.shape[1:])
        if values.numel() == 1:  # `contiguous` would leave it a stride of 0
            values = values.clone(memory_format=torch.contiguous_format)
        if which is not None:
            last = np.empty(len(rows), np.int64)
            last[which.ravel()] = np.arange(which.size)
            values = values[torch.from_numpy(last)]
        with self.tables.lock:
            self.tables.write_rows(self.number, torch.from_numpy(rows), values, self)

    def copy_(self, source: Any) -> "StoredColumn":
        """Takes all rows of a tensor, or of anything that slices like one. From a store, only written rows move."""
        if isinstance(source, StoreRows) and source.stored is self.stored and source.name == self.name:
            return self
        if not isinstance(source, RowSource) or source.start is None or source.dtype != self.dtype:
            for span in self._spans(len(self)):
                self[span] = source[span]
            return self
        written, tables = list(source.written_rows()), self.tables
        tables.before_change([self.number] if self.name == WEIGHT else [])
        with tables.without_caches():
            tables.has_edits = True
            tables.storages[self.number].restart_in_store(self.name, source.start)
        try:
            for rows, values in source.chunks(written):
                self[rows] = torch.from_numpy(values.copy()).view(self.dtype).view(len(rows), *self.shape[1:])
        except BaseException as error:
            with tables.without_caches(write_back=False):
                self.store.poison(f"{self} was only partly loaded ({error!r})")
            raise
        return self

    def _written(self) -> Iterator[np.ndarray]:
        assert self.tables.caches
        with self.tables.caches.store_cache().flushed():
            return iter(list(super()._written()))


def load_column(column: Tensor | StoredColumn, source: Any) -> None:
    """Copies in a value of a state dict: a tensor, or an object with `shape` that streams itself by `copy_into`."""
    if isinstance(column, StoredColumn):
        column.copy_(source)
    elif isinstance(source, Tensor):
        column.copy_(source.detach())
    else:
        source.copy_into(column)
